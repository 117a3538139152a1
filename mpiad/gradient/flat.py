"""Leaves as one vector of doubles, which is how optimisers and linear algebra want them."""

import math
from collections.abc import Sequence
from itertools import accumulate

import jax
import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import Error, located


class FlatLayout:
    """The places of real arrays in one vector: one after another, each in C's order."""

    def __init__(self, types: Sequence[jax.ShapeDtypeStruct], names: Sequence[str]) -> None:
        for kind, name in zip(types, names):
            if kind.dtype.kind == "c":
                message = (
                    f"{name} is complex, and this call works on real numbers.\n"
                    "Hold its real part and its imaginary part as two real arrays."
                )
                raise Error(located(message))
        self.types = types
        self.sizes = [math.prod(kind.shape) for kind in types]
        self.size = sum(self.sizes)

    def joined(self, arrays: Sequence[ArrayLike]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(np.asarray(x, float).ravel() for x in arrays)])

    def split(self, vector: ArrayLike) -> list[np.ndarray]:
        """New arrays, in their own dtypes."""
        given = np.asarray(vector)
        if given.shape != (self.size,) or given.dtype.kind not in "biuf":
            message = (
                f"Expected a real vector of {self.size} entries, "
                f"and got shape {given.shape} and dtype {given.dtype}."
            )
            raise Error(located(message))
        places = zip(accumulate(self.sizes), self.sizes, self.types)
        return [
            given[end - size : end].reshape(kind.shape).astype(kind.dtype)
            for end, size, kind in places
        ]

    def unit(self, number: int) -> list[np.ndarray]:
        """The arrays of the vector that is one in this place, and zero in all others."""
        return self.split(np.arange(self.size) == number)
