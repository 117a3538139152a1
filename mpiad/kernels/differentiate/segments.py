"""Checkpoints within a kernel: an outermost loop is reversed a segment at a time.

The forward sweep saves nothing in such a loop. A checkpoint has its carries, and copies of the
arrays that it uses and that change. It has the carried arrays themselves too, so whatever shared
memory does so again when it is restored. A segment is as long as half the limit allows, and the
checkpoints are placed among the segments as Revolve places them.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from numba.core import types

from mpiad.kernels.form import (
    Block,
    Carry,
    ElementStore,
    KernelLoop,
    SideEffect,
    Statement,
    Var,
    sliced,
    within,
)
from mpiad.kernels.write.writing import element, indented, lines

# How often one pass may be run again. With only a few checkpoints, the time would be quadratic.
_MOST_REPEATS = 10
_FROM_ZERO = Var("0", types.int64, 0), None, Var("1", types.int64, 1)  # A while loop's range.


@dataclass(eq=False)
class Save(SideEffect):
    """A statement that keeps something for the backward sweep."""


def stored(saved: Sequence[Var]) -> str:
    """An expression for the bytes in these variables' lists, and in whatever else is held."""
    return " + ".join(
        ["held", *(f"len({x}_saved) * {64 if x.is_array else x.dtype.itemsize}" for x in saved)]
    )


def segment(loop: KernelLoop, end: str = "end") -> KernelLoop:
    """A loop over the passes from `start` to `end`, which takes the carries as they are."""
    first, _, step = loop.bounds if len(loop.bounds) > 1 else _FROM_ZERO
    bounds = [Var(f"({first} + {place} * {step})", types.int64) for place in ("start", end)]
    carries = [carry._replace(first=carry.inner, result=carry.inner) for carry in loop.carries]
    return replace(loop, bounds=[*bounds, step], carries=carries, again=None)


class Segments:
    """The two sweeps of one outermost loop that is reversed in segments."""

    def __init__(
        self, loop: KernelLoop, changes: Callable[[Var], bool], twins: Container[Var]
    ) -> None:
        """`loop` saves what its backward version needs.

        `changes` says whether the adjoint writes an array. `twins` has the cotangents among the
        arrays that the loop carries.
        """
        self._loop, self._twins = loop, [carry for carry in loop.carries if carry.inner in twins]
        used = {carry.inner for carry in loop.carries}
        sliced([segment(loop)], used, _has_effect)
        outer = sorted(used.difference(within([loop])), key=format)
        self._state = [
            x
            for x in (*outer, *(carry.inner for carry in loop.carries))
            if x.is_array and changes(x)
        ]
        self._marks = [(f"{carry.inner}_marks", carry.inner) for carry in loop.carries]
        self._copies = [(f"{x}_in_{loop.index}_copies", x) for x in self._state]
        self._starts, self._helds = f"{loop.index}_starts", f"{loop.index}_helds"
        self.lists = [
            self._starts,
            self._helds,
            *(name for name, _ in (*self._marks, *self._copies)),
        ]
        self._size = " + ".join([str(64 * len(self.lists)), *(f"{x}.nbytes" for x in self._state)])

    def _checkpoint(self, place: str) -> list[str]:
        return [
            f"{self._starts}.append({place})",
            f"{self._helds}.append(held)",
            *(f"{name}.append({x})" for name, x in self._marks),
            *(f"{name}.append({x}.copy())" for name, x in self._copies),
            f"held += {self._size}",
        ]

    def _without_saves(self, loop: KernelLoop) -> Block:
        live = {carry.result for carry in loop.carries} | {loop.count}
        return sliced(
            [loop],
            live,
            lambda statement: _has_effect(statement) and not isinstance(statement, Save),
        )

    def forward(self, failure: str) -> Block:
        """The loop with one checkpoint before it, and no saves. `failure` gives up."""
        entry = [f"{carry.inner} = {carry.first}" for carry in self._loop.carries]
        entry += [f"if held + {self._size} > limit:", *indented([failure]), *self._checkpoint("0")]
        return [SideEffect("\n".join(entry)), *self._without_saves(self._loop)]

    def reverse(self, backward: Sequence[str], saved: Sequence[Var], failure: str) -> list[str]:
        """The lines that reverse the whole loop.

        `backward` reverses the passes from `start` to `end`, and empties the lists of the `saved`
        variables. A segment that outgrows its room is run again, shorter.
        """
        loop, used = self._loop, f"{stored(saved)} - before"
        count = loop.count if loop.again else "len(range({}, {}, {}))".format(*loop.bounds)
        restore = [f"start = {self._starts}[-1]", *(f"{x} = {name}[-1]" for name, x in self._marks)]
        for name, x in self._copies:
            restore += [f"{name}_last = {name}[-1]", *_each(x, f"{x}{{0}} = {name}_last{{0}}")]
        advance = [
            f"slots = 1 + int(max(limit - held - room, 0) / ({self._size}))",
            "reach, stride, repeats = 1.0, 1.0, 0",
            f"while reach * length < end - start and repeats <= {_MOST_REPEATS}:",
            "    repeats += 1",
            "    stride, reach = reach, reach * (slots + repeats) / repeats",
            f"if repeats > {_MOST_REPEATS}:",
            *indented([failure]),
            "middle = start + int(stride) * length",
            *lines(self._without_saves(segment(loop, "middle"))),
            "if slots > 1:",
            *indented([*self._checkpoint("middle"), "continue"]),
            "start = middle",
        ]
        check = SideEffect(f"made += 1\nif {used} > room and end - start > 1:\n    break")
        saving = lines([replace(segment(loop), body=[*loop.body, check])])
        retry = [f"length, room = max(made - 1, 1), max(room, ({used}) * (made == 1))"]
        retry += [*(f"{x}_saved.clear()" for x in saved), "held = before", "continue"]
        body = [
            *restore,
            "if end - start > length:",
            *indented(advance),
            *(f"{carry.inner}_begun = {carry.inner}" for carry in self._twins),
            "made, before = 0, held",
            *saving,
            f"if {stored(saved)} > limit and made == 1:",
            *indented([failure]),
            f"if {used} > room and end - start > 1:",
            *indented(retry),
            *(line for carry in self._twins for line in _handed_over(carry)),
            *(f"{carry.result} = {carry.inner}_begun" for carry in self._twins),
            *backward,
            "held, end = before, start",
            f"if {self._starts}[-1] == start:",
            *indented([f"held = {self._helds}[-1]", *(f"{name}.pop()" for name in self.lists)]),
        ]
        return [
            f"end = {count}",
            "length, room = end, (limit - held) / 2",
            "while end > 0:",
            *indented(body),
        ]


def _has_effect(statement: Statement) -> bool:
    return isinstance(statement, ElementStore | SideEffect)


def _handed_over(twin: Carry) -> list[str]:
    """Move a carried cotangent to the array that the segment's new run has made."""
    old, new = twin.result, twin.inner
    return _each(old, f"{old}_moved = {old}{{0}}", f"{old}{{0}} = 0", f"{new}{{0}} += {old}_moved")


def _each(array: Var, *statements: str) -> list[str]:
    """Run statements for each element. numba takes seconds to compile an assignment to a slice."""
    indices = [Var(f"axis{axis}", types.int64) for axis in range(array.type.ndim)]
    found = [statement.format(element("", indices)) for statement in statements]
    for axis in reversed(range(len(indices))):
        found = [f"for {indices[axis]} in range({array}.shape[{axis}]):", *indented(found)]
    return found
