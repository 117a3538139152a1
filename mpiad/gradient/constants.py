"""The values of `mpiad.constant`. Finite differences must hold them fixed, as the gradient does."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from mpiad.capture import passive_copy
from mpiad.gradient import containers
from mpiad.runtime.backend import PerRank

_noted = PerRank[list[object] | None](lambda: None)
_held = PerRank[Iterator[object] | None](lambda: None)


def constant(leaf: object) -> object:
    """A copy with no derivative, or while values are held, the copy that an earlier run made."""
    if isinstance(leaf, jax.Array):
        # Outside a trace, that returns the very array, by whose identity a recording knows it.
        return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf.copy()
    if containers.opened(leaf):  # A dataclass or a namespace, which JAX takes for a leaf.
        return containers.mapped(constant, leaf)
    if isinstance(leaf, float | complex | np.ndarray | np.inexact):
        if _noted.value is not None:
            _noted.value.append(passive_copy(leaf))
        elif _held.value is not None:
            earlier = next(_held.value, None)
            has_its_shape = getattr(earlier, "shape", ()) == getattr(leaf, "shape", ())
            if type(earlier) is type(leaf) and has_its_shape:
                leaf = earlier
    return passive_copy(leaf)


@contextmanager
def noting(values: list[object]) -> Iterator[None]:
    """Append to `values` what each call of `constant` in the block returns."""
    _noted.value = values
    try:
        yield
    finally:
        _noted.value = None


@contextmanager
def holding(values: list[object]) -> Iterator[None]:
    """The calls in the block return what the same calls did while `values` was noted."""
    _held.value = iter(values)
    try:
        yield
    finally:
        _held.value = None
