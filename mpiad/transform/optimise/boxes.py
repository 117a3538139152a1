"""Recognising reads and writes of a fixed box of an array, in whichever form JAX wrote them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad.typing import Array, Shape

# What JAX builds the starts of a box with.
_ON_INTEGERS: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": lambda x, *, shape, **params: np.broadcast_to(x, shape),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "convert_element_type": lambda x, **params: x,
}


class FixedBox(NamedTuple):
    """A dense part of an array, at a place that is known while tracing."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.starts, self.shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def around(boxes: Sequence["FixedBox"]) -> "FixedBox":
        """The smallest box that holds all of these."""
        starts = np.min([box.starts for box in boxes], 0)
        ends = np.max([box.ends for box in boxes], 0)
        return FixedBox(tuple(starts.tolist()), tuple((ends - starts).tolist()))

    def overlaps(self, other: "FixedBox") -> bool:
        return all(
            a < d and c < b for a, b, c, d in zip(self.starts, self.ends, other.starts, other.ends)
        )

    def read(self, x: Array) -> jax.Array:
        return lax.slice(x, self.starts, self.ends)

    def padded(self, x: Array, frame: Sequence[int]) -> jax.Array:
        """An array of the shape `frame`, with `x` in the box and zeros around it."""
        margins = [
            (start, length - end, 0) for start, end, length in zip(self.starts, self.ends, frame)
        ]
        return lax.pad(x, np.zeros((), x.dtype), margins)

    def mask(self, frame: Sequence[int]) -> jax.Array:
        inside = lax.full(frame, True)
        for axis, (start, end) in enumerate(zip(self.starts, self.ends)):
            if end - start < frame[axis]:
                index = lax.broadcasted_iota(np.int32, frame, axis)
                inside &= (index >= start) & (index < end)
        return inside


def is_known(value: object) -> bool:
    """Whether a value is known while tracing."""
    return np.isscalar(value) or (
        hasattr(value, "__array__") and not isinstance(value, jax.core.Tracer)
    )


def folded(eqn: JaxprEqn, operands: Sequence[object]) -> np.ndarray | None:
    """The equation's result, if that is a few integers which are known now."""
    function = _ON_INTEGERS.get(eqn.primitive.name)
    if function is None:
        return None
    result: Any = eqn.outvars[0].aval
    if not jax.dtypes.issubdtype(result.dtype, np.integer) or result.weak_type:
        return None
    if result.size > 32 or result.ndim > 1 or not all(map(is_known, operands)):
        return None
    return function(*map(np.asarray, operands), **eqn.params).astype(result.dtype)


def box_of(eqn: JaxprEqn, operands: Sequence[object]) -> FixedBox | None:
    """The box that a slice, an update, a gather or a scatter reaches, or that a pad fills.

    It lies within the array.
    """
    name, params = eqn.primitive.name, eqn.params
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    frame: Any = getattr(eqn.outvars[0].aval if name == "pad" else avals and avals[0], "shape", ())
    starts: Any = None
    shape: Any
    match name:
        case "slice" if set(params["strides"] or [1]) == {1}:
            starts = params["start_indices"]
            shape = np.subtract(params["limit_indices"], starts)
        case "pad" if not any(gap for _, _, gap in params["padding_config"]):
            starts, shape = [low for low, _, _ in params["padding_config"]], avals[0].shape
        case "dynamic_slice":
            starts, shape = operands[1:], params["slice_sizes"]
        case "dynamic_update_slice":
            starts, shape = operands[2:], avals[1].shape
        case "gather" if _has_one_start(avals[1].shape, eqn):
            starts = _starts(operands[1], params["dimension_numbers"].start_index_map, frame)
            shape = params["slice_sizes"]
        case "scatter" if params["update_jaxpr"] is not None:  # `.at[...].apply(function)`
            return None
        case "scatter" | "scatter-add" if _has_one_start(avals[1].shape, eqn):
            numbers = params["dimension_numbers"]
            lengths = iter(avals[2].shape)
            starts = _starts(operands[1], numbers.scatter_dims_to_operand_dims, frame)
            shape = [
                1 if axis in numbers.inserted_window_dims else next(lengths)
                for axis in range(len(frame))
            ]
    if starts is None or not all(map(is_known, starts)):
        return None
    box = FixedBox(tuple(map(int, starts)), tuple(map(int, shape)))
    is_inside = all(a >= 0 and b <= n for a, b, n in zip(box.starts, box.ends, frame))
    return box if box.size and is_inside else None


def _has_one_start(indices: Shape, eqn: JaxprEqn) -> bool:
    """Whether a gather or a scatter, whose indices have this shape, reaches just one box."""
    return len(indices) == 1 and not eqn.params["dimension_numbers"].operand_batching_dims


def _starts(indices: object, axes: Sequence[int], frame: Sequence[int]) -> list[int] | None:
    if not is_known(indices):
        return None
    given = dict(zip(axes, np.asarray(indices).tolist()))
    return [given.get(axis, 0) for axis in range(len(frame))]
