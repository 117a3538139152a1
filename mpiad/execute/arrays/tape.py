"""The block that runs an array tape."""

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress

import numpy as np

from mpiad.compat.numpy import DATA_FIELD
from mpiad.execute.arrays.writing import WrittenTape
from mpiad.execute.block import Block, Flags, ForwardBackward, InPlace
from mpiad.execute.cotangents import Cotangent, owned, wide
from mpiad.runtime import native, requests
from mpiad.transform import Care, Replication, Tail
from mpiad.typing import Array, Shape, TapeNumber

_Type = tuple[Shape, np.dtype]

_DOUBLE = np.dtype(float)
_SPARE = 8  # Doubles, with which the native library aligns its memory.
_FORWARD, _BACKWARD, _AGAIN = range(3)  # The steps of a `Plan` in native/array_plan.cc.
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
    """A written tape, with inputs and outputs of these types.

    It stands for the `blocks`, which own what its messages refer to.
    """

    def __init__(
        self, tape: WrittenTape, inputs: list[_Type], outputs: list[_Type], blocks: list[Block]
    ) -> None:
        self._inputs = len(inputs)
        self._blocks = blocks
        self._plan = cache(lambda *flags: _Plan(tape, inputs, outputs, *flags).sweeps())
        self.comms = list(dict.fromkeys(comm for block in blocks for comm in block.comms))

    def useful(self, seeded: Flags) -> Flags:
        return (any(seeded) or bool(self.comms),) * self._inputs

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


@dataclass
class _Kept:
    memory: np.ndarray
    inputs: list[np.ndarray]  # Those that are still needed.
    is_spent: bool = False  # Whether a backward sweep has undone the writes to the memory.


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
        size = _DOUBLE.itemsize * self._needs.kept
        return ForwardBackward(self._forward, self._backward, self._reads, size, None, in_place)

    def _forward(self, tape: TapeNumber, given: list[Array]) -> tuple[list[np.ndarray], _Kept]:
        inputs = [_dense(x, dtype) for x, (_, dtype) in zip(given, self._inputs)]
        outputs = [np.empty(shape, wide(dtype)) for shape, dtype in self._outputs]
        memory = np.empty(self._needs.kept + _SPARE)
        self._run(_FORWARD, tape, memory, [*inputs, *outputs])
        kept = _Kept(memory, [x if flag else _UNUSED for x, flag in zip(inputs, self._reads)])
        return [x.astype(dtype, copy=False) for x, (_, dtype) in zip(outputs, self._outputs)], kept

    def _backward(self, tape: TapeNumber, kept: _Kept, given: list[Cotangent]) -> list[Cotangent]:
        if kept.is_spent:
            self._run(_AGAIN, tape, kept.memory, [])
        kept.is_spent = True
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
        self._run(_BACKWARD, tape, kept.memory, [*kept.inputs, *unused, *totals, *bars])
        return [*compress(totals, self._active)]

    def _run(
        self, sweep: int, tape: TapeNumber, memory: np.ndarray, others: list[np.ndarray]
    ) -> None:
        bases = [memory, np.empty(self._needs.scratch + _SPARE), self._tape.constants, *others]
        holders = (ctypes.c_void_p * len(bases))(*map(id, bases))
        run = native.library().mpiad_arrays_run
        if not run(self._handle, sweep, int(tape), holders, len(bases), DATA_FIELD):
            requests.fail()


def _dense(x: Array, dtype: np.dtype) -> np.ndarray:
    """Doubles, or pairs of them, in C order, as the native library reads them."""
    dense = np.asarray(x, wide(dtype), "C")
    return dense if dense.flags.aligned else dense.copy()
