"""The JAX functions behind the tape's basic nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.runtime import devices


class Row(NamedTuple):
    """What one iteration of a loop produced.

    It stays unsliced until needed, so that rows can be restacked at once.
    """

    stacked: jax.Array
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


def concrete(value: Any) -> Any:
    return (
        lax.index_in_dim(value.stacked, value.number, keepdims=False)
        if isinstance(value, Row)
        else value
    )


def cast(x: Any, dtype: np.dtype) -> jax.Array:
    """As NumPy assigns: a complex number that is stored as a real one drops its imaginary part."""
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = jnp.real(x)
    return lax.convert_element_type(x, dtype)


def convert(x: Any, *, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """What `target[...] = x` stores."""
    return jnp.broadcast_to(cast(x.reshape(x.shape[max(0, x.ndim - len(shape)) :]), dtype), shape)


def reshape(x: Any, *, shape: tuple[int, ...]) -> jax.Array:
    return jnp.reshape(x, shape)


def as_matrices(*operands: Any, op: Any, shapes: tuple[tuple[int, ...], ...]) -> Any:
    """An np.matrix keeps two axes where an array would be left with one."""
    results, structure = jax.tree.flatten(op.function(*operands, **dict(op.params)))
    matrices = [
        x.reshape(shape) if x.ndim < 2 else x for x, shape in zip(results, shapes, strict=True)
    ]
    return jax.tree.unflatten(structure, matrices)


def elementwise(*operands: Any, apply: Callable[..., Any], dtype: np.dtype) -> Any:
    return apply(*(cast(operand, dtype) for operand in operands))


def stack(*items: Any, dtype: np.dtype) -> jax.Array:
    """Takes `Row`s as they are, so that its size in the jaxpr does not grow with their number."""
    by_source: dict[int, list[int]] = {}
    for position, item in enumerate(items):
        by_source.setdefault(id(item.stacked if isinstance(item, Row) else item), []).append(
            position
        )
    parts = []
    for positions in by_source.values():
        first = items[positions[0]]
        if isinstance(first, Row):
            parts.append(
                first.stacked[np.array([items[position].number for position in positions])]
            )
        else:
            parts.append(jnp.broadcast_to(first, (len(positions), *first.shape)))
    joined, order = (
        jnp.concatenate([cast(part, dtype) for part in parts]),
        np.concatenate(list(by_source.values())),
    )
    return joined if (np.diff(order) > 0).all() else joined[np.argsort(order)]


def join(*parts: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def gather(x: Any, positions: Any) -> jax.Array:
    return jnp.ravel(x).at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter(x: Any, update: Any, positions: Any) -> jax.Array:
    """The positions are distinct."""
    target = jnp.ravel(x).at[positions]
    return target.set(update, mode="promise_in_bounds", unique_indices=True).reshape(x.shape)


def to_pairs(z: Any) -> jax.Array:
    return jnp.stack([jnp.real(z), jnp.imag(z)], axis=-1)


def from_pairs(pairs: Any) -> jax.Array:
    return lax.complex(pairs[..., 0], pairs[..., 1])


def stopped(x: Any) -> jax.Array:
    """Its result is passive, though it changes with the arguments."""
    return lax.stop_gradient(x)


# The guards are jitted so that a jaxpr shows them by name.


@jax.jit
def guard(holds: Any, value: Any, expected: Any) -> jax.Array:
    """Whether all guards so far hold: the program still takes the branches that were recorded."""
    return holds & jnp.array_equal(value, expected, equal_nan=True)


@jax.jit
def failing_guard(holds: Any) -> jax.Array:
    """Stands for a decision that the tape cannot make again, such as one based on a library's
    result.
    """
    return jnp.zeros_like(holds)


def dependence(*causes: Any) -> NoReturn:
    """Marks a node that only passes activity on. Pruning removes it."""
    raise AssertionError("a dependence is never staged")


def lost(*causes: Any, reason: str) -> NoReturn:
    """Marks a result that mpiad could not follow. Pruning turns it into a constant."""
    raise AssertionError("a lost value is never staged")
