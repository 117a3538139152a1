"""Vectors of which each rank holds a part. They are flat, and in double precision."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.runtime import backend
from mpiad.runtime.mpi import MPI

_WHAT = "the derivative of a solver that they called together"


class Packing:
    """Converts between arrays of these shapes and dtypes, and one vector."""

    def __init__(self, types: Sequence[tuple[tuple[int, ...], np.dtype]], dtype: np.dtype) -> None:
        self.types, self.dtype = types, dtype
        bounds = [0, *accumulate(math.prod(shape) for shape, _ in types)]
        self.parts = [slice(*pair) for pair in pairwise(bounds)]
        self.size = bounds[-1]

    def pack(self, arrays: Sequence[ArrayLike]) -> ndarray:
        vector = np.empty(self.size, self.dtype)
        for part, array in zip(self.parts, arrays):
            vector[part] = np.asarray(array).reshape(-1)
        return vector

    def unpack(self, vector: ndarray) -> list[ndarray]:
        return [
            (vector if dtype.kind == "c" else vector.real)[part].astype(dtype).reshape(shape)
            for part, (shape, dtype) in zip(self.parts, self.types)
        ]


class Ranks:
    """The ranks that solve one system. With no communicator, this rank is alone.

    All methods are collective.
    """

    def __init__(self, comm: MPI.Intracomm | None) -> None:
        self.comm = comm
        self.size = comm.size if comm else 1

    def sum(self, numbers: ArrayLike) -> ndarray:
        return self._reduced(numbers, MPI.SUM)

    def max(self, numbers: ArrayLike) -> ndarray:
        return self._reduced(numbers, MPI.MAX)

    def any(self, flag: object) -> bool:
        return bool(self.max(bool(flag)))

    def norm(self, vector: ndarray) -> float:
        return math.sqrt(self.sum(np.vdot(vector, vector).real))

    def largest(self, vector: ndarray) -> float:
        """The size of the largest entry. It is infinite if one is NaN."""
        local = np.abs(vector).max(initial=0)
        return float(self.max(np.nan_to_num(local, nan=np.inf, posinf=np.inf)))

    def exchange(
        self, rows: ndarray, counts: ndarray, arriving: ndarray | None = None
    ) -> tuple[ndarray, ndarray]:
        """Send so many rows to each rank.

        Returns the rows that arrive, and how many are from each.
        """
        assert self.comm
        if arriving is None:
            backend.current.wait(
                self.comm.Ialltoall(counts, arriving := np.empty_like(counts)), _WHAT
            )
        sent = np.ascontiguousarray(rows)
        width = math.prod(rows.shape[1:])
        received = np.empty((arriving.sum(), *rows.shape[1:]), rows.dtype)
        backend.current.wait(
            self.comm.Ialltoallv([sent, counts * width], [received, arriving * width]), _WHAT
        )
        return received, arriving

    def _reduced(self, numbers: ArrayLike, op: MPI.Op) -> ndarray:
        array = np.array(numbers, np.result_type(np.asarray(numbers), float))
        if self.comm:
            backend.current.wait(self.comm.Iallreduce(MPI.IN_PLACE, array, op), _WHAT)
        return array
