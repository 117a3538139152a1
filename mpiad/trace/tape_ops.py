"""The JAX functions behind the tape's basic nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.runtime import devices
from mpiad.trace.tape import Op
from mpiad.typing import Array, PyTree


class StackedRow(NamedTuple):
    """What one iteration of a loop produced.

    It stays unsliced until needed, so that rows can be restacked at once.
    """

    stacked: Array
    number: int


@contextmanager
def numpy_semantics() -> Iterator[None]:
    """JAX's settings for staging and running what was recorded, whatever the user's are."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        devices.as_for_recordings(),
    ):
        yield


def concrete(value: Array | StackedRow) -> Array:
    if isinstance(value, StackedRow):
        return lax.index_in_dim(value.stacked, value.number, keepdims=False)
    return value


def cast(x: Array, dtype: np.dtype) -> jax.Array:
    """Convert as NumPy assigns: a complex number stored as a real one drops its imaginary part."""
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = jnp.real(x)
    return lax.convert_element_type(x, dtype)


def convert(x: Array, *, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """What `target[...] = x` stores."""
    return jnp.broadcast_to(cast(x.reshape(x.shape[max(0, x.ndim - len(shape)) :]), dtype), shape)


def reshape(x: Array, *, shape: tuple[int, ...]) -> jax.Array:
    return jnp.reshape(x, shape)


def as_matrices(*operands: Array, op: Op, shapes: tuple[tuple[int, ...], ...]) -> PyTree:
    """Apply `op` to `np.matrix` operands, whose results keep two axes where an array has one."""
    results, structure = jax.tree.flatten(op.function(*operands, **dict(op.params)))
    matrices = [
        x.reshape(shape) if x.ndim < 2 else x for x, shape in zip(results, shapes, strict=True)
    ]
    return jax.tree.unflatten(structure, matrices)


def elementwise(*operands: Array, apply: Callable[..., Array], dtype: np.dtype) -> Array:
    return apply(*(cast(operand, dtype) for operand in operands))


def stack(*items: Array | StackedRow, dtype: np.dtype) -> jax.Array:
    """Stack the items. Rows of one loop are gathered at once, so the jaxpr stays small."""
    by_source: dict[int, list[int]] = {}
    numbers = {}
    for position, item in enumerate(items):
        if isinstance(item, StackedRow):
            item, numbers[position] = item
        by_source.setdefault(id(item), []).append(position)
    parts = []
    for positions in by_source.values():
        first = items[positions[0]]
        if isinstance(first, StackedRow):
            parts.append(first.stacked[np.array([numbers[position] for position in positions])])
        else:
            parts.append(jnp.broadcast_to(first, (len(positions), *first.shape)))
    joined = jnp.concatenate([cast(part, dtype) for part in parts])
    order = np.concatenate(list(by_source.values()))
    return joined if (np.diff(order) > 0).all() else joined[np.argsort(order)]


def join(*parts: Array) -> jax.Array:
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def gather(x: Array, positions: Array) -> jax.Array:
    return jnp.ravel(x).at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select(x: Array, key: Array, *, shape: tuple[int, ...]) -> jax.Array:
    """`x[key]`, for a mask of its rows or for indices that may be negative and narrow."""
    positions = jnp.nonzero(key, size=shape[0])[0] if key.dtype == bool else key.astype(np.int64)
    return jnp.asarray(x)[positions]


def scatter(x: Array, update: Array, positions: Array) -> jax.Array:
    """Write at distinct positions of the flattened array."""
    target = jnp.ravel(x).at[positions]
    return target.set(update, mode="promise_in_bounds", unique_indices=True).reshape(x.shape)


def to_pairs(z: Array) -> jax.Array:
    return jnp.stack([jnp.real(z), jnp.imag(z)], axis=-1)


def from_pairs(pairs: Array) -> jax.Array:
    return lax.complex(pairs[..., 0], pairs[..., 1])


def stopped(x: Array) -> Array:
    """Make a value passive, though it changes with the arguments."""
    return lax.stop_gradient(x)


# The guards are jitted so that a jaxpr shows them by name.


@jax.jit
def guard(holds: Array, value: Array, expected: Array) -> Array:
    """Whether all guards so far hold: the program still takes the branches that were recorded.

    One number may be expected of all entries.
    """
    expected = expected if np.ndim(expected) else jnp.broadcast_to(expected, np.shape(value))
    return holds & jnp.array_equal(value, expected, equal_nan=True)


@jax.jit
def failing_guard(holds: Array) -> jax.Array:
    """Stands for a decision that the tape cannot make again, as on a library's result."""
    return jnp.zeros_like(holds)


def dependence(*causes: object) -> NoReturn:
    """Marks a node that only passes activity on. Pruning removes it."""
    raise AssertionError("a dependence is never staged")


def lost(*causes: object, reason: str) -> NoReturn:
    """Marks a result that mpiad could not follow. Pruning turns it into a constant."""
    raise AssertionError("a lost value is never staged")
