"""JAX versions of the NumPy functions that `jax.numpy` lacks, or defines in another way.

A function takes the parameters that its entry in `numpy_table` passes on, under NumPy's names.
Operands arrive as JAX arrays, and static sequences as tuples. The last few functions are tests on
the real call's arguments.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from mpiad import typing
from mpiad.trace import tape_ops
from mpiad.typing import Shape

Shapes = tuple[Shape, ...]
_Axes = int | tuple[int, ...] | None
_Widths = int | tuple[int, ...] | tuple[tuple[int, ...], ...]

# For each family of polynomials, (a, b, c) in P[n + 1] = (a x + b) P[n] - c P[n - 1].
RECURRENCES = {
    "polynomial.polyval": lambda n: (1, 0, 0),
    "chebyshev.chebval": lambda n: (2 if n else 1, 0, 1),
    "legendre.legval": lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1)),
    "laguerre.lagval": lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1)),
    "hermite.hermval": lambda n: (2, 0, 2 * n),
    "hermite_e.hermeval": lambda n: (1, 0, n),
}


def series(family: str, x: Array, c: Array, tensor: bool = True) -> Array:
    """The value at `x` of a series with the coefficients `c`, in one of `RECURRENCES`."""
    c = jnp.atleast_1d(c)
    c = c.reshape(c.shape + (1,) * x.ndim) if tensor else c
    previous = jnp.zeros_like(x)
    current = jnp.ones_like(x)
    total = c[0] * current
    for n in range(len(c) - 1):
        a, b, weight = RECURRENCES[family](n)
        previous, current = current, (a * x + b) * current - weight * previous
        total += c[n + 1] * current
    return total


def pad(
    array: Array,
    pad_width: _Widths,
    mode: str = "constant",
    constant_values: Array | None = None,
    **options: Any,
) -> Array:
    if mode == "empty":
        raise NotImplementedError(mode)
    widths = _pairs(pad_width, array.ndim)
    options = {
        name: _pairs(x, array.ndim) if type(x) is tuple else x for name, x in options.items()
    }
    if constant_values is None or constant_values.ndim == 0:
        return jnp.pad(array, widths, mode, **options, **_given(constant_values=constant_values))
    values = jnp.broadcast_to(constant_values, (array.ndim, 2))
    for axis in range(array.ndim):
        shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in widths[axis]]
        before, after = (jnp.full(shape, values[axis, side]) for side, shape in enumerate(shapes))
        array = jnp.concatenate([before, array, after], axis)
    return array


def _pairs(numbers: ArrayLike, ndim: int) -> tuple[tuple[int, ...], ...]:
    """A number for each side of each axis.

    JAX takes only some of the shapes that NumPy broadcasts to that.
    """
    return tuple(map(tuple, np.broadcast_to(numbers, (ndim, 2)).tolist()))


def _given(**options: object) -> dict[str, Any]:
    return {name: option for name, option in options.items() if option is not None}


def gradient(f: Array, *spacings: Array, axis: _Axes = None, edge_order: int = 1) -> list[Array]:
    axes = range(f.ndim) if axis is None else np.atleast_1d(axis).tolist()
    if len(spacings) != len(axes):
        spacings = (spacings or (jnp.ones((), f.real.dtype),)) * len(axes)
    results = []
    for along, spacing in zip(axes, spacings):
        y = jnp.moveaxis(f, along, -1)
        h = jnp.diff(spacing) if spacing.ndim else jnp.full(y.shape[-1] - 1, spacing)
        slope = jnp.diff(y) / h
        bend = jnp.diff(slope) / (h[:-1] + h[1:])
        first, last = slope[..., :1], slope[..., -1:]
        if edge_order == 2:
            first, last = first - h[0] * bend[..., :1], last + h[-1] * bend[..., -1:]
        if spacing.ndim:
            inner = slope[..., :-1] + h[:-1] * bend
        else:
            inner = (y[..., 2:] - y[..., :-2]) / (2 * spacing)
        results.append(jnp.moveaxis(jnp.concatenate([first, inner, last], -1), -1, along))
    return results


def nan_to_num(
    x: Array, nan: Array | float = 0.0, posinf: Array | None = None, neginf: Array | None = None
) -> Array:
    return jnp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def select(
    condlist: Sequence[Array], choicelist: Sequence[Array], default: Array | float = 0
) -> Array:
    return jnp.select([condition != 0 for condition in condlist], list(choicelist), default)


def full(shape: int | Shape, fill_value: Array) -> Array:
    lengths = tuple(np.atleast_1d(shape).tolist())
    return tape_ops.convert(fill_value, shape=lengths, dtype=fill_value.dtype)


def arange(
    start: Array, stop: Array | None = None, step: Array | float = 1, *, shapes: Shapes
) -> Array:
    return (0 if stop is None else start) + step * jnp.arange(shapes[0][0], dtype=start.dtype)


def bincount(x: Array, weights: Array, *, shapes: Shapes) -> Array:
    return jnp.zeros(shapes[0], weights.dtype).at[x].add(weights)


def average(
    a: Array,
    axis: _Axes = None,
    weights: Array | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Array | tuple[Array, Array]:
    return jnp.average(a, axis, weights, returned, keepdims)


def cov(
    m: Array,
    y: Array | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    **weights: Array | None,
) -> Array:
    return jnp.cov(m, y, rowvar, bias, ddof, **weights)


def corrcoef(x: Array, y: Array | None = None, rowvar: bool = True) -> Array:
    """`corrcoef` without the clipping to 1, which would remove the curvature with the rounding."""
    c = jnp.cov(x, y, rowvar)
    deviations = jnp.sqrt(jnp.diagonal(jnp.atleast_2d(c)).real)
    return (c / deviations[:, None] / deviations).reshape(c.shape)


def histogram2d(
    x: Array,
    y: Array,
    bins: int | list[Array] = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Array | None = None,
) -> tuple[Array, ...]:
    return jnp.histogram2d(x, y, bins, range, weights, density)


def histogram(
    a: Array,
    bins: int | Array = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Array | None = None,
) -> tuple[Array, ...]:
    return jnp.histogram(a, bins, range, weights, density)


def interp(
    x: Array,
    xp: Array,
    fp: Array,
    left: Array | None = None,
    right: Array | None = None,
    period: Array | None = None,
) -> Array:
    """`interp` with a comparison at each knot, which shows that there is a kink."""
    y = jnp.interp(x, xp, fp, left, right, period)
    if period is not None:
        x, xp = x % jnp.abs(period), jnp.sort(xp % jnp.abs(period))
    knot = xp[jnp.maximum(jnp.searchsorted(xp, x, "right") - 1, 0)]
    return jnp.where(x < knot, y, y)


def sort(a: Array, axis: int | None = -1) -> Array:
    return jnp.sort(a, axis)


def hermitian(a: Array, lower: bool) -> Array:
    """The matrix that LAPACK sees when it reads one triangle."""
    half = jnp.tril(a, -1) if lower else jnp.triu(a, 1)
    return half + half.mT.conj() + jnp.where(jnp.eye(a.shape[-1], dtype=bool), a.real, 0)


def cholesky(a: Array, upper: bool = False) -> Array:
    factor = lax.linalg.cholesky(hermitian(a, not upper))
    return factor.mT.conj() if upper else factor


def cutoff(a: typing.Array, rcond: float | None) -> float:
    """Where `lstsq` takes singular values for zero, relative to the largest."""
    epsilon = float(np.finfo(np.result_type(a.dtype, np.float32)).eps)
    if rcond is None:
        return epsilon * max(a.shape[-2:])
    return epsilon if rcond < 0 else rcond


def pinv(a: Array, rcond: float | None = None, rtol: float | None = 1e-15) -> Array:
    return jnp.linalg.pinv(a, cutoff(a, rtol) if rcond is None else rcond)


def lstsq(a: Array, b: Array, rcond: float | None = None, *, shapes: Shapes) -> list[Array]:
    """`lstsq` through the pseudoinverse, whose derivative allows equal singular values."""
    x = jnp.linalg.pinv(a, cutoff(a, rcond)) @ b
    s = jnp.linalg.svdvals(a)
    error = b - a @ x
    squares = jnp.sum((error * error.conj()).real, 0)
    residuals = jnp.zeros(shapes[1]) if 0 in shapes[1] else squares.reshape(shapes[1])
    return [x, residuals, jnp.sum(s > cutoff(a, rcond) * s[0]), s][: len(shapes)]


def polyfit(x: Array, y: Array, deg: int, w: Array | None = None) -> Array:
    matrix = jnp.stack([lax.integer_pow(x, power) for power in range(deg, -1, -1)], -1)
    if w is not None:
        matrix = matrix * w[:, None]
        y = (y.T * w).T
    q, r = jnp.linalg.qr(matrix)
    return jnp.linalg.solve(r, q.T.conj() @ y)


def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    """`vander` with a derivative where x is zero, which JAX's version lacks."""
    powers = [lax.integer_pow(x, power) for power in range(len(x) if N is None else N)]
    return jnp.stack(powers if increasing else powers[::-1], -1)


def _singular_values(a: ArrayLike) -> np.ndarray:
    """The singular values, relative to the largest."""
    s = np.linalg.svd(np.asarray(a), compute_uv=False)
    return s / np.maximum(s[..., :1], np.finfo(s.dtype).tiny)


def drops_only_noise(
    a: ArrayLike, rcond: float | None = None, hermitian: object = None, rtol: float | None = 1e-15
) -> bool:
    """Whether the singular values that `pinv` drops are zero, as its derivative requires."""
    s = _singular_values(a)
    is_kept = s > (cutoff(np.asarray(a), rtol) if rcond is None else rcond)
    smallest = np.min(s, axis=-1, where=is_kept, initial=1, keepdims=True)
    is_noise = s < np.sqrt(np.finfo(s.dtype).eps) * smallest
    return bool(np.all(is_kept | is_noise) and is_kept[..., 0].all())


def fits_with_all_but_noise(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> bool:
    return drops_only_noise(a, cutoff(np.asarray(a), rcond))


def has_kink(a: ArrayLike, order: int | str) -> bool:
    """Whether a matrix norm has no derivative, since singular values meet each other or zero."""
    s = _singular_values(a)
    gaps = -np.diff(s, append=0) <= np.finfo(s.dtype).eps ** (2 / 3)
    relevant = {2: slice(1), -2: slice(-2, None), "nuc": slice(-1, None)}[order]
    return bool(np.any(gaps[..., relevant]))
