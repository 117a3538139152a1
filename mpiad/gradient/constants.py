"""The values of `mpiad.constant`. Finite differences must hold them fixed, as the gradient does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from mpiad.capture import passive_copy
from mpiad.runtime.backend import PerRank

_noted = PerRank[list[Any] | None](lambda: None)
_held = PerRank[Iterator[Any] | None](lambda: None)


def constant(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.lax.stop_gradient(leaf)
    if isinstance(leaf, float | complex | np.ndarray | np.inexact):
        if _noted.value is not None:
            _noted.value.append(passive_copy(leaf))
        elif _held.value is not None and type(earlier := next(_held.value, None)) is type(leaf):
            leaf = earlier if getattr(earlier, "shape", ()) == getattr(leaf, "shape", ()) else leaf
    return passive_copy(leaf)


@contextmanager
def noting(values: list[Any]) -> Iterator[None]:
    _noted.value = values
    try:
        yield
    finally:
        _noted.value = None


@contextmanager
def holding(values: list[Any]) -> Iterator[None]:
    """The calls in the block return what the same calls did while `values` was noted."""
    _held.value = iter(values)
    try:
        yield
    finally:
        _held.value = None
