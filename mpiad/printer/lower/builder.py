"""Adding operations to a graph. Constants are folded, and nothing is computed twice."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mpiad.printer import support
from mpiad.printer.graph import GraphOp, GraphValue, Kind, Origin, Suite, Type

# Arithmetic on a larger array of the user's stays in the text, where it says more than its result
# would.
_MOST_FOLDED = 4


class Builder:
    """Appends operations to the current `block`, and gives them the current `origin`."""

    def __init__(self) -> None:
        self.block = Suite()
        self.origin = Origin()
        # What has been computed in this suite and in those around it, by its text and arguments.
        self._known: ChainMap[Hashable, GraphValue] = ChainMap()
        # The forward sweep computes these again, as the program did, so that each run of a solver
        # reads the same.
        self._before_a_loop: set[GraphValue] = set()
        self._constants: dict[Hashable, GraphValue] = {}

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

    def constant(
        self, given: ArrayLike, dtype: DTypeLike | None = None, name: str = ""
    ) -> GraphValue:
        """The value of a constant. Equal constants are one value."""
        data = np.asarray(given, dtype)
        first = data.flat[0] if data.size else data.dtype.type(0)
        is_uniform = (
            not any(data.strides) or not data.size or data.tobytes() == first.tobytes() * data.size
        )
        key = data.shape, data.dtype, (first if is_uniform else data).tobytes()
        if key not in self._constants:
            if is_uniform:
                strides = (0,) * data.ndim
                data = np.lib.stride_tricks.as_strided(np.array([first]), data.shape, strides)
            value = GraphValue(data.shape, data.dtype, data=data, name="" if is_uniform else name)
            if data.dtype.kind in "biu" and data.size:
                value.bounds = int(data.min()), int(data.max())
            self._constants[key] = value
        return self._constants[key]

    def filled(self, number: ArrayLike, type: Type) -> GraphValue:
        return self.constant(np.broadcast_to(np.asarray(number, type.dtype), type.shape))

    def add(
        self, kind: Kind, text: str, args: Sequence[GraphValue], *types: Type, **fields: Any
    ) -> list[GraphValue]:
        """Append an operation without simplifying it, and return its results of these `types`."""
        origin = self.origin
        if origin.place is None and kind in ("compute", "update"):
            # A sum of cotangents belongs to the statement of its last term.
            origins = (arg.op.origin for arg in reversed(args) if arg.op and arg.op.origin.place)
            origin = next(origins, origin)
        op = GraphOp(
            kind, text, list(args), [GraphValue(*type) for type in types], origin, **fields
        )
        for result in op.results:
            result.op = op
        if kind == "loop":
            self._before_a_loop.update(self._known.maps[0].values())
        ops = self.block.ops
        # A loop's running total takes each term as soon as that exists.
        is_total = origin != self.origin and op.rule == "add" and args[0] in self.block.params
        term = args[1].op if is_total else None
        ops.insert(ops.index(term) + 1 if term and term in ops else len(ops), op)
        return op.results

    def effect(
        self, text: str, args: Sequence[GraphValue], *types: Type, note: str = ""
    ) -> list[GraphValue]:
        return self.add("call", text, args, *types, has_effect=True, note=note)

    def compute(
        self,
        text: str,
        args: Sequence[GraphValue],
        type: Type,
        rule: str = "",
        detail: object = None,
        kind: Kind = "compute",
    ) -> GraphValue:
        """The result of an operation with no effect: a constant, an earlier value or a new one."""
        if kind != "update" and "special." not in text and all(map(_is_foldable, args)):
            names = {f"x{position}": arg.data for position, arg in enumerate(args)}
            with np.errstate(all="ignore"):
                data = eval(text.format(*names), vars(support.arrays), names)
            name = args[0].name if args else ""
            return self.constant(np.broadcast_to(data, type.shape), type.dtype, name)
        key = text, tuple(args), type
        known = self._known.get(key)
        if known is None or (self.origin.phase == "forward" and known in self._before_a_loop):
            (self._known[key],) = self.add(kind, text, args, type, rule=rule, detail=detail)
        return self._known[key]


def _is_foldable(value: GraphValue) -> bool:
    if not isinstance(value.data, np.ndarray):
        return False
    return (
        value.is_uniform
        or value.dtype.kind in "biu"
        or (value.data.size <= _MOST_FOLDED and not value.name)
    )
