"""Adding operations to a graph. Constants are folded, and nothing is computed twice."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpiad.printer import support
from mpiad.printer.graph import Kind, Op, Origin, Suite, Type, Value

# Arithmetic on a larger array of the user's stays in the text, where it says more than its result
# would.
_MOST_FOLDED = 4


class Builder:
    def __init__(self) -> None:
        self.block, self.origin = Suite(), Origin()
        self._known: ChainMap[Hashable, Value] = ChainMap()
        # The forward sweep computes these again, as the program did, so that each run of a solver
        # reads the same.
        self._before_a_loop: set[Value] = set()
        self._constants: dict[Hashable, Value] = {}

    @contextmanager
    def inside(self, block: Suite) -> Iterator[Suite]:
        outer = self.block, self._known, self.origin
        self.block, self._known = block, self._known.new_child()
        yield block
        self.block, self._known, self.origin = outer

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        yield
        self.origin = outer

    def constant(self, data: Any, dtype: Any = None, name: str = "") -> Value:
        """Equal constants are one value."""
        data = np.asarray(data, dtype)
        first = data.flat[0] if data.size else data.dtype.type(0)
        is_uniform = (
            not any(data.strides) or not data.size or data.tobytes() == first.tobytes() * data.size
        )
        key = data.shape, data.dtype, (first if is_uniform else data).tobytes()
        if key not in self._constants:
            if is_uniform:
                data = np.lib.stride_tricks.as_strided(
                    np.array([first]), data.shape, (0,) * data.ndim
                )
            value = self._constants[key] = Value(
                data.shape, data.dtype, data=data, name="" if is_uniform else name
            )
            if data.dtype.kind in "biu" and data.size:
                value.bounds = int(data.min()), int(data.max())
        return self._constants[key]

    def filled(self, number: Any, type: Type) -> Value:
        return self.constant(np.broadcast_to(np.asarray(number, type.dtype), type.shape))

    def add(
        self, kind: Kind, text: str, args: Sequence[Value], *types: Type, **fields: Any
    ) -> list[Value]:
        """Just as it is."""
        origin = self.origin
        # A sum of cotangents belongs to its last term.
        if origin.place is None and kind in ("compute", "update"):
            origin = next(
                (arg.op.origin for arg in reversed(args) if arg.op and arg.op.origin.place), origin
            )
        op = Op(kind, text, list(args), [Value(*type) for type in types], origin, **fields)
        for result in op.results:
            result.op = op
        if kind == "loop":
            self._before_a_loop.update(self._known.maps[0].values())
        ops = self.block.ops
        is_total = (
            origin != self.origin
            and op.rule == "add"
            and args[0] in self.block.params
            and args[1].op in ops
        )
        ops.insert(ops.index(args[1].op) + 1 if args and is_total and args[1].op else len(ops), op)
        return op.results

    def effect(self, text: str, args: Sequence[Value], *types: Type, note: str = "") -> list[Value]:
        return self.add("call", text, args, *types, has_effect=True, note=note)

    def compute(
        self,
        text: str,
        args: Sequence[Value],
        type: Type,
        rule: str = "",
        detail: Any = None,
        kind: Kind = "compute",
    ) -> Value:
        if kind != "update" and "special." not in text and all(map(_is_foldable, args)):
            names = {f"x{position}": arg.data for position, arg in enumerate(args)}
            with np.errstate(all="ignore"):
                data = eval(text.format(*names), vars(support.arrays), names)
            return self.constant(
                np.broadcast_to(data, type.shape), type.dtype, args[0].name if args else ""
            )
        key = text, tuple(args), type
        if key not in self._known or (
            self.origin.phase == "forward" and self._known[key] in self._before_a_loop
        ):
            (self._known[key],) = self.add(kind, text, args, type, rule=rule, detail=detail)
        return self._known[key]


def _is_foldable(value: Value) -> bool:
    if not isinstance(value.data, np.ndarray):
        return False
    return (
        value.is_uniform
        or value.dtype.kind in "biu"
        or (value.data.size <= _MOST_FOLDED and not value.name)
    )
