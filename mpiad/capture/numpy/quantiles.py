"""Quantiles by each of NumPy's methods.

Every quantile lies at some position, whole or not, among the sorted data. For the continuous
methods that position is a formula in q, and for the others NumPy is asked. `whole` is the q of the
largest value: 1 for quantiles and 100 for percentiles.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import recast, with_parameters
from mpiad.capture.dispatch.signatures import Entry, handler_of
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.trace.tape import Op

_Axes = int | tuple[int, ...] | None

# Where quantile q lies among n values, counted from zero.
_CONTINUOUS: dict[str, Callable[[Array, Array], Array]] = {
    "hazen": lambda n, q: n * q - 1 / 2,
    "interpolated_inverted_cdf": lambda n, q: n * q - 1,
    "linear": lambda n, q: (n - 1) * q,
    "median_unbiased": lambda n, q: (n + 1 / 3) * q - 2 / 3,
    "normal_unbiased": lambda n, q: (n + 1 / 4) * q - 5 / 8,
    "weibull": lambda n, q: (n + 1) * q - 1,
}


def _axes(ndim: int, axis: _Axes) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def _at(a: Array, positions: Array, axis: _Axes, keepdims: bool, skips_nan: bool) -> Array:
    """The sorted data at these positions, interpolated linearly.

    `positions` has the axes of q, and then those that the reduction leaves.
    """
    axes = _axes(a.ndim, axis)
    kept = [length for n, length in enumerate(a.shape) if n not in axes]
    unsorted = jnp.moveaxis(a, axes, range(len(kept), a.ndim)).reshape(*kept, -1)
    rows = jnp.sort(unsorted).astype(positions.dtype)
    last = jnp.sum(~jnp.isnan(rows), -1) - 1
    positions = jnp.where(positions < 0, 0, jnp.where(positions > last, last, positions))
    # The last value ends the interval before it, so that q = 1 has the slope from below.
    low = jnp.maximum(jnp.minimum(jnp.floor(positions).astype(int), last - 1), 0)
    index = jnp.ix_(*map(jnp.arange, kept))
    below, above = (
        rows[(*index, jnp.broadcast_to(n, positions.shape))]
        for n in (low, jnp.minimum(low + 1, last))
    )
    weight = positions - low
    gap = jnp.where(jnp.isinf(below) | jnp.isinf(above), 0, above - below)
    result = jnp.where(weight < 0.5, below + weight * gap, above - (1 - weight) * gap)
    if not skips_nan:
        result = jnp.where(jnp.isnan(rows[..., -1]), jnp.nan, result)
    return jnp.expand_dims(result, [n - a.ndim for n in axes]) if keepdims else result


def _continuous(
    a: Array, q: Array, method: str, whole: int, axis: _Axes, keepdims: bool, skips_nan: bool
) -> Array:
    counts = jnp.sum(~jnp.isnan(a), _axes(a.ndim, axis))
    fractions = q.astype(float).reshape(q.shape + (1,) * counts.ndim) / whole
    return _at(a, _CONTINUOUS[method](counts, fractions), axis, keepdims, skips_nan)


_by_formula = handler_of(
    Entry("$a $q method whole axis keepdims skips_nan out !overwrite_input", _continuous)
)
_by_position = handler_of(Entry("$a #positions axis keepdims skips_nan out !overwrite_input", _at))


def _quantile(
    whole: int,
    skips_nan: bool,
    session: Session,
    call: Call,
    a: ArrayLike,
    q: ArrayLike,
    axis: _Axes = None,
    out: object = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> object:
    options = axis, keepdims, skips_nan, out, overwrite_input
    if method in _CONTINUOUS:
        return _by_formula(session, recast(call, a, q, method, whole, *options))
    # The other methods jump, and the last bit of a product decides where. So NumPy is asked for the
    # quantiles of 0, 1, 2, ..., which are the positions.
    try:
        is_nan = np.isnan(a)
        counts = np.sum(~is_nan, _axes(is_nan.ndim, axis))
        kinds, inverse = np.unique(np.maximum(counts, 1), return_inverse=True)
        dtype = np.promote_types(np.asarray(a).dtype, np.float32)
        found = np.stack(
            [call.function(np.arange(count, dtype=dtype), q, method=method) for count in kinds], -1
        )
    except (TypeError, ValueError):  # The real call will say what is wrong with the arguments.
        raise Unsupported from None
    if counts.max() > 1 / np.finfo(dtype).eps:
        raise Unsupported
    session.unguardable(session.causes([q]))
    session.define(is_nan, Op(jnp.isnan), [session.operand(a)])
    positions = np.asarray(found[..., inverse.reshape(counts.shape)], float)
    return _by_position(session, recast(call, a, positions, *options))


HANDLERS: dict[str, Handler] = {
    f"{prefix}{name}": with_parameters(partial(_quantile, whole, bool(prefix)))
    for prefix in ("", "nan")
    for name, whole in (("quantile", 1), ("percentile", 100))
}
