"""A block that is one call of a numba kernel, with the derivatives that `mpiad.kernels` generates."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpiad import transform
from mpiad.errors import Error, Site, located
from mpiad.execute.block import Block, Flags, Halves, InPlace, Tangent
from mpiad.execute.cotangents import owned, plus, wide
from mpiad.runtime.tape import Tape
from mpiad.transform import Care

if TYPE_CHECKING:
    from mpiad.kernels import Kernel, Notes

Type = tuple[tuple[int, ...], np.dtype]
Lenders = tuple[tuple[int, Any], ...]  # Numbers, each with where in that array a result lies.

_FAILURES = ValueError, IndexError, MemoryError
_TOO_LARGE = (
    "The adjoint of {} would store more than the {:,.0f} bytes that memory= allows, even with"
    " checkpoints.\nIt needs what one pass of an outermost loop overwrites, and a few copies of"
    " that loop's arrays. Raise memory=."
)


class Parameter(NamedTuple):
    """Which input the kernel takes, and how.

    A view has its shape, and its offset and strides in elements.
    """

    input: int
    is_array: bool
    view: tuple[tuple[int, ...], int, tuple[int, ...]] | None = None

    def of(self, inputs: Sequence[Any]) -> Any:
        x = inputs[self.input]
        if not self.view:
            return x if self.is_array else x.item()
        shape, offset, strides = self.view
        return np.ndarray(
            shape, x.dtype, x, offset * x.itemsize, [stride * x.itemsize for stride in strides]
        )


@dataclass(frozen=True, eq=False)
class Described:
    """What a call is made from, for printing it."""

    kernel: "Kernel"
    parameters: Sequence[Parameter]
    inputs: Sequence[Type]
    results: Sequence[Type]
    lenders: Sequence[Lenders]


class KernelCall(Block):
    """Its results are the inputs that it writes, what it returns, and whether it has run as it did
    when recorded.

    `lenders` has, for each result of the kernel, the inputs and the earlier results whose memory it
    shares.
    """

    def __init__(
        self,
        kernel: "Kernel",
        parameters: Sequence[Parameter],
        inputs: Sequence[Type],
        results: Sequence[Type],
        lenders: Sequence[Lenders],
        site: Site,
    ) -> None:
        self._kernel, self._parameters, self._site, self.epsilon = (
            kernel,
            parameters,
            site,
            kernel.epsilon,
        )
        self._inputs, self._results, self._lenders = inputs, results, list(lenders)
        self.described = Described(kernel, parameters, inputs, results, lenders)
        self._written = inputs_among(parameters, kernel.writes)
        self._active = list(compress(parameters, kernel.is_active))
        self._count = len(self._written) + len(results) + 1

    def useful(self, seeded: Flags) -> Flags:
        return (any(seeded),) * len(self._inputs)

    def sharing(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return [functools.reduce(transform.shared_by_both, inputs)] * self._count

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return frozenset([f"{self._kernel.name} {list(results)}", *range(len(self._inputs))])

    def _arrays(self, inputs: Sequence[Any], copied: Sequence[int]) -> list[Any]:
        typed = enumerate(zip(inputs, self._inputs))
        return [
            np.array(x, dtype, order="C", copy=n in copied or None) for n, (x, (_, dtype)) in typed
        ]

    def _values(self, arrays: Sequence[Any]) -> list[Any]:
        return [parameter.of(arrays) for parameter in self._parameters]

    def _finished(self, arrays: list[Any], found: Sequence[Any] | None) -> list[Any]:
        """After a failure the other ranks must not be left waiting, so the sweep goes on, and a
        guard ends it.
        """
        given = [np.zeros(*type) for type in self._results] if found is None else found
        returned = zip(given, self._results, lenders := lenders_of(given, arrays))
        results = [
            np.array(x, dtype, order="C", copy=bool(lent) or None)
            for x, (_, dtype), lent in returned
        ]
        is_alike = found is not None and lenders == self._lenders
        return [*(arrays[number] for number in self._written), *results, np.array(is_alike)]

    def _fitting(self, found: Sequence[Any]) -> Sequence[Any] | None:
        return found if [*map(np.shape, found)] == [shape for shape, _ in self._results] else None

    def _run(self, arrays: list[Any]) -> Sequence[Any] | None:
        if self._kernel.ties.matter(arrays, self._parameters):
            return None  # A recording has its own way with that.
        try:
            return self._fitting(self._kernel.forward(self._values(arrays)))
        except _FAILURES:
            return None

    def _is_in_doubt(self, tape: Any, notes: "Notes", care: Care) -> bool:
        record = Tape.of(tape)
        if notes.shortcut and not record.shortcuts:
            record.shortcuts.append(notes.shortcut)
        if not notes.has_fitted:
            record.fault = Error(
                located(_TOO_LARGE.format(self._kernel.name, record.budget), self._site)
            )
        return notes.is_tied and care is Care.WATCHFUL

    def halves(self, active: Flags, seeded: Flags, care: Care) -> Halves:
        gives = range(self._count)
        if not any(active) or not any(seeded) or not self._active:

            def sweep(tape: Any, inputs: list[Any]) -> tuple[list[Any], None]:
                arrays = self._arrays(inputs, ())
                return self._finished(arrays, self._run(arrays)), None

            return Halves(
                sweep,
                lambda tape, kept, given: given[sum(seeded) :],
                in_place=InPlace(self._written, (), gives),
            )
        adjoint = self._kernel.adjoint(care)
        read, changed = (
            inputs_among(self._parameters, flags) for flags in (adjoint.reads, adjoint.writes)
        )
        copied = [number for number in self._written if number in read]

        def forward(tape: Any, inputs: list[Any]) -> tuple[list[Any], Any]:
            found = self._run(arrays := self._arrays(inputs, copied))
            return self._finished(arrays, found), (
                None if found is None else [inputs[number] for number in read]
            )

        def reverse(tape: Any, kept: list[Any] | None, given: list[Any]) -> list[Any]:
            remaining = iter(given)
            bars, totals = (
                [next(remaining) if flag else None for flag in flags] for flags in (seeded, active)
            )
            if any(bar is not None for bar in bars):
                notes = None
                if kept is not None:
                    known = dict(zip(read, kept))
                    inputs = [
                        known[n] if n in known else np.empty(*type)
                        for n, type in enumerate(self._inputs)
                    ]
                    arrays = functools.partial(self._arrays, inputs, changed)
                    notes = self._pull(adjoint.run, arrays, bars, totals, Tape.of(tape).budget)
                if not notes or self._is_in_doubt(tape, notes, care):
                    totals = [
                        np.full(shape, math.nan, wide(dtype)) for shape, dtype in self._inputs
                    ]
            return list(compress(totals, active))

        in_place = InPlace([number for number in self._written if number not in read], read, gives)
        return Halves(
            forward, reverse, [number in read for number in range(len(active))], in_place=in_place
        )

    def _pull(self, run: Any, arrays: Any, bars: list[Any], totals: list[Any], limit: float) -> Any:
        """Add to the totals.

        The cotangent of a written array turns into that of what it held before.
        """

        def changeable(bar: Any, type: Type) -> np.ndarray:
            return np.asarray(owned(bar, *type), wide(type[1]), order="C")

        ends, twins = dict(zip(self._written, bars)), list[Any]([None] * len(self._inputs))
        for number in {parameter.input for parameter in self._active if parameter.is_array}:
            twins[number] = changeable(ends.get(number, totals[number]), self._inputs[number])
        results = zip(bars[len(ends) :], self._results, self._kernel.returns_array)
        seeds = [
            Parameter(0, is_array).of([changeable(bar, type)]) for bar, type, is_array in results
        ]
        numbers, notes = run(
            lambda: self._values(arrays()),
            [parameter.of(twins) for parameter in self._active if parameter.is_array],
            list(compress(seeds, self._kernel.has_derivative)),
            limit,
        )
        for number, twin in enumerate(twins):
            if twin is not None:
                totals[number] = plus(totals[number], twin) if number in ends else twin
        for (number, _, _), share in zip((x for x in self._active if not x.is_array), numbers):
            totals[number] = plus(totals[number], np.array(share, wide(self._inputs[number][1])))
        return notes

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent:
        run = self._kernel.tangent(care)

        def push(tape: Any, inputs: list[Any], given: list[Any]) -> tuple[list[Any], list[Any]]:
            arrays, remaining = self._arrays(inputs, self._written), iter(given)
            dots = [
                (
                    np.array(next(remaining), wide(dtype), order="C")
                    if flag
                    else np.zeros(shape, wide(dtype))
                )
                for flag, (shape, dtype) in zip(active, self._inputs)
            ]
            is_undecided = self._kernel.ties.matter(arrays, self._parameters)
            try:
                found, moved, notes = run(
                    self._values(arrays), [parameter.of(dots) for parameter in self._active]
                )
            except _FAILURES:
                found = None
            results = self._finished(
                arrays, found := None if found is None or is_undecided else self._fitting(found)
            )
            if found is None or self._is_in_doubt(tape, notes, care):
                moved = [math.nan] * self._count
            else:
                moved = [*(dots[number] for number in self._written), *moved]
            return results, [
                np.full_like(x, dot) for x, dot in compress(zip(results, moved), seeded)
            ]

        return push


def inputs_among(parameters: Sequence[Parameter], flags: Sequence[bool]) -> list[int]:
    return sorted({parameter.input for parameter in compress(parameters, flags)})


def lenders_of(results: Sequence[Any], inputs: Sequence[Any]) -> list[Lenders]:
    """A result that is part of a strided input has no place that a replay could compare, so that is
    recorded again.
    """

    def place(part: np.ndarray, whole: np.ndarray) -> Any:
        return part.ctypes.data - whole.ctypes.data, part.strides

    return [
        (
            tuple(
                [
                    (n, place(result, x))
                    for n, x in enumerate([*inputs, *results[:number]])
                    if np.shares_memory(result, x)
                ]
            )
            if isinstance(result, np.ndarray)
            else ()
        )
        for number, result in enumerate(results)
    ]
