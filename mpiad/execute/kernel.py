"""A block that is one call of a numba kernel, with the derivatives from `mpiad.kernels`."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsInt

import numpy as np

from mpiad import transform
from mpiad.errors import Error, Site, located
from mpiad.execute.block import Block, Flags, ForwardBackward, InPlace, Tangent
from mpiad.execute.cotangents import owned, plus, wide
from mpiad.runtime.tape import MessageTape
from mpiad.transform import Care
from mpiad.typing import Shape

if TYPE_CHECKING:
    from mpiad.kernels import CompiledAdjoint, Kernel, Notes

Type = tuple[Shape, np.dtype]
# The arrays whose memory a result shares: the number of each among the inputs and the earlier
# results, with the result's offset in it and its strides.
Lenders = tuple[tuple[int, tuple[int, tuple[int, ...]]], ...]
Cotangent = np.ndarray | None  # As `cotangents` describes them.

_FAILURES = ValueError, IndexError, MemoryError, OverflowError  # As `kernels.FAILURES`.
_TOO_LARGE = (
    "The adjoint of {} would store more than the {:,.0f} bytes that memory= allows, even with"
    " checkpoints.\n"
    "It needs what one pass of an outermost loop overwrites,"
    " and a few copies of that loop's arrays. Raise memory=."
)


class KernelParameter(NamedTuple):
    """How one of a kernel's parameters is made from an input of its block."""

    input: int
    is_array: bool
    # If it is a view of the input: its shape, and its offset and strides in elements.
    view: tuple[Shape, int, tuple[int, ...]] | None = None

    def of(self, inputs: Sequence[Any]) -> object:
        x = inputs[self.input]
        if not self.view:
            return x if self.is_array else x.item()
        shape, offset, strides = self.view
        return np.ndarray(
            shape, x.dtype, x, offset * x.itemsize, [stride * x.itemsize for stride in strides]
        )


class KernelCall(Block):
    """One call of a kernel, for inputs and results of certain types.

    The block's results are the inputs that the kernel writes, then what it returns, and last a
    guard. That says whether the kernel has run as it did when it was recorded: without raising, and
    with results of the same shapes, which share the same memory.
    """

    def __init__(
        self,
        kernel: "Kernel",
        parameters: Sequence[KernelParameter],
        inputs: Sequence[Type],
        results: Sequence[Type],
        lenders: Sequence[Lenders],
        site: Site,
    ) -> None:
        self.kernel, self.parameters, self._site = kernel, parameters, site
        self.inputs, self.results, self.lenders = inputs, results, list(lenders)
        self.epsilon = kernel.epsilon
        # The numbers of the inputs that the kernel writes, and of those that have a derivative.
        self.written = inputs_among(parameters, kernel.writes)
        self.active_inputs = inputs_among(parameters, kernel.is_active)
        self._active = list(compress(parameters, kernel.is_active))
        self._count = len(self.written) + len(results) + 1

    def shaken(self) -> Block:
        alike = self.parameters, self.inputs, self.results, self.lenders, self._site
        return KernelCall(self.kernel.shaken, *alike)

    def useful(self, seeded: Flags) -> Flags:
        return (any(seeded),) * len(self.inputs)

    def replication(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return [functools.reduce(transform.shared_by_both, inputs)] * self._count

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return frozenset([f"{self.kernel.name} {list(results)}", *range(len(self.inputs))])

    def _arrays(self, inputs: Sequence[object], copied: Sequence[int]) -> list[np.ndarray]:
        """The inputs as contiguous arrays, of which the `copied` ones may be changed."""
        return [
            np.array(x, dtype, order="C", copy=number in copied or None)
            for number, (x, (_, dtype)) in enumerate(zip(inputs, self.inputs))
        ]

    def _values(self, arrays: Sequence[np.ndarray]) -> list[object]:
        return [parameter.of(arrays) for parameter in self.parameters]

    def _finished(
        self, arrays: list[np.ndarray], found: Sequence[object] | None
    ) -> list[np.ndarray]:
        """The block's results, from what the kernel has returned, or from None if it has failed.

        The other ranks must not be left waiting then, so the sweep goes on, and the guard ends it.
        """
        given = [np.zeros(*type) for type in self.results] if found is None else found
        lenders = lenders_of(given, arrays)
        results = [
            np.array(x, dtype, order="C", copy=bool(lent) or None)
            for x, (_, dtype), lent in zip(given, self.results, lenders)
        ]
        is_alike = found is not None and lenders == self.lenders
        return [*(arrays[number] for number in self.written), *results, np.array(is_alike)]

    def _has_recorded_shapes(self, found: Sequence[Any]) -> bool:
        return [*map(np.shape, found)] == [shape for shape, _ in self.results]

    def _run(self, arrays: list[np.ndarray]) -> Sequence[object] | None:
        """What the kernel returns, or None if it does not run as it did when recorded."""
        if self.kernel.ties.matter(arrays, self.parameters):
            return None  # A new recording will follow the tied test in Python.
        try:
            found = self.kernel.sweep(self._values(arrays))
        except _FAILURES:
            return None
        return found if self._has_recorded_shapes(found) else None

    def _is_in_doubt(self, tape: SupportsInt, notes: "Notes", care: Care) -> bool:
        """Hand a derivative's notes on to the tape, and say whether it has met a kink."""
        record = MessageTape.of(tape)
        if notes.shortcut and not record.shortcuts:
            record.shortcuts.append(notes.shortcut)
        if notes.divisors:
            record.divisors.append(notes.divisors)
        if notes.outcomes:
            record.outcomes.append(notes.outcomes)
        if not notes.has_fitted:
            record.fault = Error(
                located(_TOO_LARGE.format(self.kernel.name, record.budget), self._site)
            )
        return notes.is_tied and care is Care.WATCHFUL

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        gives = range(self._count)
        if not any(active) or not any(seeded) or not self._active:

            def sweep(tape: SupportsInt, inputs: list[Any]) -> tuple[list[Any], None]:
                arrays = self._arrays(inputs, ())
                return self._finished(arrays, self._run(arrays)), None

            return ForwardBackward(
                sweep,
                lambda tape, kept, given: given[sum(seeded) :],
                in_place=InPlace(self.written, (), gives),
            )
        adjoint = self.kernel.adjoint(care)
        read = inputs_among(self.parameters, adjoint.reads)
        changed = inputs_among(self.parameters, adjoint.writes)
        copied = [number for number in self.written if number in read]

        def forward(tape: SupportsInt, inputs: list[Any]) -> tuple[list[Any], Any]:
            arrays = self._arrays(inputs, copied)
            found = self._run(arrays)
            kept = None if found is None else [inputs[number] for number in read]
            return self._finished(arrays, found), kept

        def reverse(tape: SupportsInt, kept: list[Any] | None, given: list[Any]) -> list[Any]:
            remaining = iter(given)
            bars = [next(remaining) if flag else None for flag in seeded]
            totals = [next(remaining) if flag else None for flag in active]
            if any(bar is not None for bar in bars):
                notes = None
                if kept is not None:
                    known = dict(zip(read, kept))
                    inputs = [
                        known[n] if n in known else np.empty(*type)
                        for n, type in enumerate(self.inputs)
                    ]
                    arrays = functools.partial(self._arrays, inputs, changed)
                    notes = self._pull(adjoint, arrays, bars, totals, MessageTape.of(tape).budget)
                if not notes or self._is_in_doubt(tape, notes, care):
                    totals = [np.full(shape, math.nan, wide(dtype)) for shape, dtype in self.inputs]
            return list(compress(totals, active))

        in_place = InPlace([number for number in self.written if number not in read], read, gives)
        return ForwardBackward(
            forward, reverse, [number in read for number in range(len(active))], in_place=in_place
        )

    def _pull(
        self,
        adjoint: "CompiledAdjoint",
        arrays: Callable[[], list[np.ndarray]],
        bars: list[Cotangent],
        totals: list[Cotangent],
        limit: float,
    ) -> "Notes":
        """Run the adjoint from the results' `bars`, and add to the inputs' `totals`.

        The cotangent of a written array turns into that of what it held before.
        """

        def changeable(bar: Cotangent, type: Type) -> np.ndarray:
            return np.asarray(owned(bar, *type), wide(type[1]), order="C")

        ends = dict(zip(self.written, bars))
        of_arrays = [parameter for parameter in self._active if parameter.is_array]
        of_numbers = [parameter.input for parameter in self._active if not parameter.is_array]
        twins: list[Cotangent] = [None] * len(self.inputs)
        for number in {parameter.input for parameter in of_arrays}:
            twins[number] = changeable(ends.get(number, totals[number]), self.inputs[number])
        results = zip(bars[len(ends) :], self.results, self.kernel.returns_array)
        seeds = [
            KernelParameter(0, is_array).of([changeable(bar, type)])
            for bar, type, is_array in results
        ]
        shares, notes = adjoint.run(
            lambda: self._values(arrays()),
            [parameter.of(twins) for parameter in of_arrays],
            list(compress(seeds, self.kernel.has_derivative)),
            limit,
        )
        for number, twin in enumerate(twins):
            if twin is not None:
                totals[number] = plus(totals[number], twin) if number in ends else twin
        for number, share in zip(of_numbers, shares):
            totals[number] = plus(totals[number], np.array(share, wide(self.inputs[number][1])))
        return notes

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent:
        run = self.kernel.tangent(care)

        def push(
            tape: SupportsInt, inputs: list[Any], given: list[Any]
        ) -> tuple[list[Any], list[Any]]:
            arrays, remaining = self._arrays(inputs, self.written), iter(given)
            dots = [np.zeros(shape, wide(dtype)) for shape, dtype in self.inputs]
            for dot in compress(dots, active):
                dot[...] = next(remaining)
            found = None
            moved: list[object] = [math.nan] * self._count
            if not self.kernel.ties.matter(arrays, self.parameters):
                with suppress(*_FAILURES):
                    moving = [parameter.of(dots) for parameter in self._active]
                    returned, of_returned, notes = run(self._values(arrays), moving)
                    found = returned if self._has_recorded_shapes(returned) else None
            results = self._finished(arrays, found)
            if found is not None and not self._is_in_doubt(tape, notes, care):
                moved = [*(dots[number] for number in self.written), *of_returned]
            pairs = compress(zip(results, moved), seeded)
            return results, [np.full_like(result, dot) for result, dot in pairs]

        return push


def inputs_among(parameters: Sequence[KernelParameter], flags: Sequence[bool]) -> list[int]:
    """The numbers of the inputs behind the flagged parameters."""
    return sorted({parameter.input for parameter in compress(parameters, flags)})


def lenders_of(results: Sequence[object], inputs: Sequence[object]) -> list[Lenders]:
    """For each result, the inputs and the earlier results whose memory it shares.

    A part of a strided input lies elsewhere in a sweep's contiguous copy, so its replay fails.
    """
    found: list[Lenders] = []
    for count, result in enumerate(results):
        others = enumerate([*inputs, *results[:count]])
        found.append(
            tuple(
                (number, (result.ctypes.data - other.ctypes.data, result.strides))
                for number, other in others
                if isinstance(result, np.ndarray)
                and isinstance(other, np.ndarray)
                and np.shares_memory(result, other)
            )
        )
    return found
