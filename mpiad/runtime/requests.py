"""Posts and waits on NumPy's memory, for programs that are not compiled.

They match those of a compiled peer, and a request may be posted here and waited for in compiled
code, or the other way.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import NoReturn, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mpiad.abi import ARRAY_CALLS
from mpiad.compat.numpy import DATA_FIELD
from mpiad.errors import Error
from mpiad.mpi_table import KINDS, MODES
from mpiad.rules import Collective, Context
from mpiad.rules.agreement import checksums
from mpiad.runtime import native
from mpiad.typing import Shape

PACKED = struct.Struct("10q")  # As `Packed` in native/packed.h.
_MODES = {mode: number for number, mode in enumerate(MODES)}
_SMALLEST_LOAN = 1 << 14  # Bytes. A shorter operand is copied in no time.

_Loans = dict[int, tuple[np.ndarray, np.ndarray]]
# By tape and request, the operands and results that MPI works on in place. Those of a sweep that
# has failed stay for good, since a collective cannot be cancelled.
_loans: dict[int, _Loans] = {}
_NO_LOANS: _Loans = {}


def end_loans(tape: int) -> None:
    """Let go of a tape's arrays, once a sweep has succeeded. Compiled code may have waited."""
    _loans.pop(tape, None)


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
    ) -> int:
        """The rows must not change until the wait."""

    def wait_send(self, tape: int, request: int) -> None: ...

    def wait_recv(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        """The message in an array of this shape. A short one leaves zeros."""

    def wait_collective(self, tape: int, request: int, shape: Shape) -> np.ndarray: ...


class NativeRequests(Requests):
    """Each method is one call of the native library, with its arguments packed.

    An array is passed as the place of its own field for its address, so it must outlive the call.
    """

    def __init__(self, context: Context, dtype: np.dtype) -> None:
        self._rank, self._dtype = context.comm.rank, dtype
        self._site = ctypes.create_string_buffer(str(context.site).encode(errors="replace"))
        line = ctypes.addressof(self._site), context.comm.number, native.datatype_number(dtype)
        self._pack = functools.partial(PACKED.pack, *line)
        self._library = native.library()
        self._described: dict[tuple[Collective, Shape], bytes] = {}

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
        place = id(data) + DATA_FIELD
        packed = self._pack(tape, reverses, place, data.nbytes, dest, tag, _MODES[mode])
        request: int = self._library.mpiad_isend(packed)
        return request if request >= 0 else fail()

    def irecv(
        self, tape: int, count: int = 0, source: int = 0, tag: int = 0, reverses: int = 0
    ) -> int:
        packed = self._pack(tape, reverses, 0, count * self._dtype.itemsize, source, tag, 0)
        request: int = self._library.mpiad_irecv(packed)
        return request if request >= 0 else fail()

    def wait_send(self, tape: int, request: int) -> None:
        if self._library.mpiad_wait_send(self._pack(tape, request, 0, 0, 0, 0, 0)):
            fail()

    def wait_recv(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        data = np.zeros(shape, self._dtype)
        packed = self._pack(tape, request, id(data) + DATA_FIELD, data.nbytes, 0, 0, 0)
        return fail() if self._library.mpiad_wait_recv(packed) else data

    def icollective(
        self, tape: int, rows: ArrayLike, collective: Collective, reverses: int = 0
    ) -> int:
        data = np.ascontiguousarray(rows, self._dtype)
        key = collective, data.shape[1:]
        if (described := self._described.get(key)) is None:
            described = self._described[key] = self._description(*key)
        packed = self._pack(tape, reverses, id(data) + DATA_FIELD, data.nbytes, 0, 0, 0)
        if data.nbytes < _SMALLEST_LOAN or not tape:
            request: int = self._library.mpiad_icollective(packed, described, None)
            return request if request >= 0 else fail()
        result = np.empty((sum(collective.receive), *data.shape[1:]), self._dtype)
        # The loan comes first, since MPI may have the memory even if the call fails.
        loans = _loans.setdefault(tape, {})
        loans[0] = data, result
        lent = ctypes.c_void_p(id(result) + DATA_FIELD)
        if (request := self._library.mpiad_icollective(packed, described, lent)) < 0:
            fail()
        loans[-request if reverses > 0 else request] = loans.pop(0)
        return request

    def prepared(
        self,
        function: str,
        sign: int,
        count: int = 0,
        envelope: Sequence[int] = (0, 0),
        mode: str = "standard",
        collective: Collective | None = None,
    ) -> bytes:
        """A call that an array tape makes by itself, as long as this object lives.

        It is a `PreparedCall` of native/array_steps.cc. The function is given `count` elements, and
        the request times `sign`.
        """
        packed = self._pack(0, 0, 0, count * self._dtype.itemsize, *envelope, _MODES[mode])
        described = self._description(collective, ()) if collective else b""
        return struct.pack("2q", ARRAY_CALLS.index(function), sign) + packed + described

    def _description(self, collective: Collective, row: Shape) -> bytes:
        width = row[0] if row else 1
        kind, op = list(KINDS).index(collective.kind), native.operator_number(collective.op)
        send, receive = collective.send, collective.receive
        sums = checksums(collective, self._rank, (self._dtype.name, row))
        fields = [kind, op, collective.root, len(send), len(receive), *sums]
        fields += [width * count for count in (*send, *receive)]
        return struct.pack(f"{len(fields)}q", *fields)

    def wait_collective(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        loans = _loans.get(tape, _NO_LOANS)
        loan = loans.get(request)
        data = loan[1].reshape(shape) if loan else np.empty(shape, self._dtype)
        packed = self._pack(tape, request, id(data) + DATA_FIELD, data.nbytes, 0, 0, 0)
        if self._library.mpiad_wait_collective(packed):
            fail()
        if loan:
            del loans[request]
        return data


def fail() -> NoReturn:
    """Raise the error of a post or a wait that has failed."""
    raise Error(native.take_error())
