"""The block that runs an array tape."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from mpiad.compat.numpy import DATA_FIELD
from mpiad.execute.arrays.writing import WrittenTape
from mpiad.execute.block import Block, Flags, ForwardBackward, InPlace, Link
from mpiad.execute.cotangents import Cotangent, owned, wide
from mpiad.runtime import native, requests
from mpiad.transform import Care, Replication, Tail
from mpiad.typing import Array, Shape, TapeNumber

_Type = tuple[Shape, np.dtype]

_DOUBLE = np.dtype(float)
_SPARE = 8  # Doubles, with which the native library aligns its memory.
_STEPS_TO_ROWS = 3  # A plan takes about so many times the memory of its rows.
_UNUSED = np.empty(0)
_ONLY_RECORDED = "the analyses read the blocks that were recorded"


class _Request(ctypes.Structure):
    """The `Request` of native/array_plan.cc."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rows", "sizes", "table", "calls", "flags")),
        *((name, ctypes.c_int64) for name in ("words", "buffers", "inputs", "outputs")),
        *((name, ctypes.c_int64) for name in ("is_watchful", "kept", "scratch")),
    )


class ArrayTape(Block):
    """A written tape, whose inputs and outputs have these slots and types.

    It stands for the `links`, whose blocks own what its messages refer to.
    """

    def __init__(
        self,
        tape: WrittenTape,
        inputs: Mapping[int, _Type],
        outputs: Mapping[int, _Type],
        links: Sequence[Link],
    ) -> None:
        self._inputs, self._outputs, self._links = inputs, outputs, links
        types = list(inputs.values()), list(outputs.values())
        self._plan = cache(lambda *flags: _Plan(tape, *types, *flags).sweeps())
        self.comms = list(dict.fromkeys(comm for link in links for comm in link.block.comms))
        self.nbytes = sum([x.nbytes for x in tape]) + _STEPS_TO_ROWS * tape.rows.nbytes

    def useful(self, seeded: Flags) -> Flags:
        # Any other input would get a cotangent of zero, which an infinite slope turns into NaN.
        useful = set(compress(self._outputs, seeded))
        for block, inputs, results in reversed(self._links):
            flags = block.useful(tuple([slot in useful for slot in results]))
            useful.update(compress(inputs, flags))
        return tuple([slot in useful for slot in self._inputs])

    def replication(
        self, inputs: tuple[Replication, ...], members: tuple[int, ...]
    ) -> Sequence[Replication]:
        raise AssertionError(_ONLY_RECORDED)

    def tail(self, results: Sequence[int]) -> Tail:
        raise AssertionError(_ONLY_RECORDED)

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        return self._plan(active, seeded, care is Care.WATCHFUL)

    def forward_only(self, inputs: int, results: int) -> ForwardBackward:
        sweeps = super().forward_only(inputs, results)
        # Its messages go on no tape.
        return sweeps._replace(forward=lambda tape, given: sweeps.forward(0, given))


class _Kept(NamedTuple):
    memory: np.ndarray
    # Those that are still needed, as they were given. As doubles, a mask would be much larger.
    inputs: list[Array]


class _Plan:
    """The two sweeps, for one choice of active inputs, seeded results and care."""

    def __init__(
        self,
        tape: WrittenTape,
        inputs: list[_Type],
        outputs: list[_Type],
        active: Flags,
        seeded: Flags,
        is_watchful: bool,
    ) -> None:
        self._tape = tape
        self._inputs = inputs
        self._outputs = outputs
        self._active = active
        self._seeded = seeded
        flags = np.array([False, *active, *seeded])
        addresses = (x.ctypes.data for x in (tape.rows, tape.sizes, tape.table, tape.calls, flags))
        counts = len(tape.rows), len(tape.sizes), len(active), len(seeded)
        self._needs = _Request(*addresses, *counts, is_watchful)
        library = native.library()
        self._handle = ctypes.c_void_p(library.mpiad_arrays_plan(ctypes.byref(self._needs)))
        if not self._handle:
            raise MemoryError
        weakref.finalize(self, library.mpiad_arrays_free, self._handle)
        self._reads = flags[1 : 1 + len(active)].tolist()

    def sweeps(self) -> ForwardBackward:
        held = [*compress(range(len(self._reads)), self._reads)]
        in_place = InPlace((), held, range(len(self._seeded)))
        return ForwardBackward(
            self._forward,
            self._backward,
            self._reads,
            residual_bytes=_DOUBLE.itemsize * self._needs.kept,
            in_place=in_place,
            scratch_bytes=_DOUBLE.itemsize * self._needs.scratch,
            needs_c_order=True,
        )

    def _forward(self, tape: TapeNumber, given: list[Array]) -> tuple[list[np.ndarray], _Kept]:
        inputs = [_dense(x, dtype) for x, (_, dtype) in zip(given, self._inputs)]
        outputs = [np.empty(shape, wide(dtype)) for shape, dtype in self._outputs]
        memory = np.empty(self._needs.kept + _SPARE)
        self._run(tape, memory, [*inputs, *outputs], is_backward=False)
        kept = _Kept(memory, [x if flag else _UNUSED for x, flag in zip(given, self._reads)])
        return [x.astype(dtype, copy=False) for x, (_, dtype) in zip(outputs, self._outputs)], kept

    def _backward(self, tape: TapeNumber, kept: _Kept, given: list[Cotangent]) -> list[Cotangent]:
        inputs = [_dense(x, dtype) for x, (_, dtype) in zip(kept.inputs, self._inputs)]
        remaining = iter(given)
        bars = [
            _dense(np.zeros(shape) if (bar := next(remaining)) is None else bar, dtype)
            if flag
            else _UNUSED
            for (shape, dtype), flag in zip(self._outputs, self._seeded)
        ]
        totals = [
            _dense(owned(next(remaining), shape, dtype), dtype) if flag else _UNUSED
            for (shape, dtype), flag in zip(self._inputs, self._active)
        ]
        # The outputs and the constants' cotangent have their places, and are not touched.
        unused = [_UNUSED] * (len(bars) + 1)
        self._run(tape, kept.memory, [*inputs, *unused, *totals, *bars], is_backward=True)
        return [*compress(totals, self._active)]

    def _run(
        self, tape: TapeNumber, memory: np.ndarray, others: list[np.ndarray], is_backward: bool
    ) -> None:
        bases = [memory, np.empty(self._needs.scratch + _SPARE), self._tape.constants, *others]
        holders = (ctypes.c_void_p * len(bases))(*map(id, bases))
        run = native.library().mpiad_arrays_run
        if not run(self._handle, is_backward, int(tape), holders, len(bases), DATA_FIELD):
            requests.fail()


def _dense(x: Array, dtype: np.dtype) -> np.ndarray:
    """Doubles, or pairs of them, in C order, as the native library reads them."""
    dense = np.asarray(x, wide(dtype), "C")
    return dense if dense.flags.aligned else dense.copy()
