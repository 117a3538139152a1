"""What the messages of a function's own run have brought, for a sweep to read in their place.

Such a sweep is *muted*. It counts only if it would have sent what the function did:

- Its sends must have the very bytes that their receivers were given, which the ranks find out by
  comparing digests.
- Its collectives must have the operands that the function's had, which each rank checks by itself.
  MPI adds in an order of its own, so the terms of a short sum may differ by rounding.

A chaotic program amplifies such rounding, so a later sweep with real messages would go astray. The
backward sweep therefore adds up each sum times its cotangent. That *leverage* bounds the effect.
"""

import ctypes
import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mpiad.compat.numpy import DATA_FIELD
from mpiad.rules import Collective
from mpiad.runtime import backend

_LONGEST_SUM = 1 << 12  # Bytes. Of a longer operand only a digest is kept.
_WIDTHS = {"f": 4, "F": 4, "d": 8, "D": 8}
_DIGEST = np.dtype(np.uint64)


class Muting(IntEnum):
    """Which messages a sweep reads instead of sending them."""

    NOTHING = 0
    POINT_TO_POINT = 1
    ALL = 2

    @staticmethod
    def within(room: float, received: int, shared: int | None) -> "Muting":
        """The most that fits, given the bytes of the receives and, if known, of the collectives."""
        if shared is not None and received + shared <= room:
            return Muting.ALL
        return Muting.POINT_TO_POINT if received <= room else Muting.NOTHING


class Operand(NamedTuple):
    """What a sweep's operand of a collective is compared with."""

    data: np.ndarray  # A copy of a short sum's terms, or else a digest.
    width: int  # For a sum, the bytes of each real number. Otherwise zero.

    @staticmethod
    def of(sent: ArrayLike, collective: Collective) -> "Operand":
        array = np.ascontiguousarray(sent)
        is_a_sum = collective.is_linear and collective.row.combines == "all"
        width = _WIDTHS.get(array.dtype.char, 0) if is_a_sum else 0
        if width and array.nbytes <= _LONGEST_SUM:
            return Operand(array.copy(), width)
        digest = np.zeros(1, _DIGEST)
        places = (ctypes.c_void_p(id(x) + DATA_FIELD) for x in (array, digest))
        backend.current.call("digest", *places, ctypes.c_size_t(array.nbytes))
        return Operand(digest, width)


class Share(NamedTuple):
    """One rank's part in a collective."""

    operand: Operand
    result: np.ndarray


class Arrivals(NamedTuple):
    """The active messages of a run, in the order of their posts. Each array is contiguous."""

    receives: list[np.ndarray]
    shares: list[Share] | None  # None if that of some collective is not known.

    def muting(self, room: float = math.inf) -> Muting:
        """The most that a sweep can read, if that may take so many bytes."""
        shared = None if self.shares is None else sum([x.result.nbytes for x in self.shares])
        return Muting.within(room, sum([x.nbytes for x in self.receives]), shared)

    def table(self, muting: Muting) -> np.ndarray:
        """A row for each message that is muted, as `PackedArrival` in native/exports.cc."""
        shares = self.shares if self.shares and muting is Muting.ALL else []
        results = [*self.receives, *(share.result for share in shares)]
        rows = np.zeros((len(results), 6), np.uintp)
        rows[:, 0] = [id(x) + DATA_FIELD for x in results]
        rows[:, 1] = [x.nbytes for x in results]
        if shares:
            rows[len(self.receives) :, 2:] = [
                (id(data) + DATA_FIELD, data.nbytes, data.dtype == _DIGEST, width)
                for (data, width), _ in shares
            ]
        return rows
