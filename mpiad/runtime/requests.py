"""Posts and waits on NumPy's memory, for programs that are not compiled.

They match those of a compiled peer, and a request may be posted here and waited for in compiled
code, or the other way.
"""

import ctypes
import functools
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mpiad.compat.numpy import DATA_FIELD
from mpiad.mpi_table import KINDS, MODES
from mpiad.rules import Collective, Context
from mpiad.rules.agreement import checksums
from mpiad.runtime import native
from mpiad.typing import Shape


class Requests(Protocol):
    """The posts and waits of one line of the program, for one communicator and dtype.

    Real ranks have `NativeRequests`, and the verifier has its own on the model of MPI. Both behave
    as `mpiad.request_model` says.

    A post with a positive `reverses` is the adjoint of that request. It takes its envelope from the
    tape and returns that same number, and its wait is given the negative. A negative `reverses`
    occurs only under the verifier: it is minus the id of the recorded message that is replayed.
    """

    def isend(
        self,
        tape: int,
        x: ArrayLike,
        dest: int = 0,
        tag: int = 0,
        mode: str = "standard",
        reverses: int = 0,
    ) -> int: ...

    def irecv(
        self, tape: int, count: int = 0, source: int = 0, tag: int = 0, reverses: int = 0
    ) -> int: ...

    def icollective(
        self, tape: int, rows: ArrayLike, collective: Collective, reverses: int = 0
    ) -> int: ...

    def wait_send(self, tape: int, request: int) -> None: ...

    def wait_recv(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        """The message in an array of this shape. A short one leaves zeros."""

    def wait_collective(self, tape: int, request: int, shape: Shape) -> np.ndarray: ...


class NativeRequests(Requests):
    """Each method is one call of the native library."""

    def __init__(self, context: Context, dtype: np.dtype) -> None:
        self._rank, self._dtype = context.comm.rank, dtype
        call = (
            str(context.site).encode(errors="replace"),
            context.comm.number,
            native.datatype_number(dtype),
        )
        self._isend, self._irecv, self._icollective = (
            functools.partial(native.function(name), *call)
            for name in ("isend", "irecv", "icollective")
        )
        self._wait_send, self._wait_recv, self._wait_collective = (
            functools.partial(native.function(name), *call)
            for name in ("wait_send", "wait_recv", "wait_collective")
        )
        self._described: dict[tuple[Collective, Shape], tuple[object, ...]] = {}

    def isend(
        self,
        tape: int,
        x: ArrayLike,
        dest: int = 0,
        tag: int = 0,
        mode: str = "standard",
        reverses: int = 0,
    ) -> int:
        data = np.ascontiguousarray(x, self._dtype)
        return self._isend(tape, reverses, *_span(data), dest, tag, MODES.index(mode))

    def irecv(
        self, tape: int, count: int = 0, source: int = 0, tag: int = 0, reverses: int = 0
    ) -> int:
        size = ctypes.c_size_t(count * self._dtype.itemsize)
        return self._irecv(tape, reverses, size, source, tag)

    def wait_send(self, tape: int, request: int) -> None:
        self._wait_send(tape, request)

    def wait_recv(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        data = np.zeros(shape, self._dtype)
        self._wait_recv(tape, request, *_span(data))
        return data

    def icollective(
        self, tape: int, rows: ArrayLike, collective: Collective, reverses: int = 0
    ) -> int:
        data = np.ascontiguousarray(rows, self._dtype)
        key = collective, data.shape[1:]
        if (described := self._described.get(key)) is None:
            described = self._described[key] = self._description(*key)
        return self._icollective(tape, reverses, *_span(data), *described)

    def _description(self, collective: Collective, row: Shape) -> tuple[object, ...]:
        width = row[0] if row else 1
        return (
            list(KINDS).index(collective.kind),
            native.operator_number(collective.op),
            int(collective.root),
            *native.integers([width * count for count in collective.send]),
            *native.integers([width * count for count in collective.receive]),
            *map(ctypes.c_int64, checksums(collective, self._rank, (self._dtype.name, row))),
        )

    def wait_collective(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        data = np.empty(shape, self._dtype)
        self._wait_collective(tape, request, *_span(data))
        return data


def _span(data: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    """An array's address and its size in bytes, as the library takes them.

    The pointer is the array's own field, so the array must outlive the call.
    """
    return ctypes.c_void_p.from_address(id(data) + DATA_FIELD), ctypes.c_size_t(data.nbytes)
