"""Adding operations to a graph. Constants are folded, and nothing is computed twice."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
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
        self._known_in: dict[Suite, MutableMapping[Hashable, GraphValue]] = {}
        # Constants that are made of several of the recording's, such as an array and its halo.
        self._assembled: set[GraphValue] = set()

    @contextmanager
    def inside(self, block: Suite, mirrored: Suite | None = None) -> Iterator[Suite]:
        """Append to a suite. What the body of a `mirrored` loop has computed counts as known."""
        outer = self.block, self._known, self.origin
        known = self._known.new_child(self._known_in[mirrored]) if mirrored else self._known
        self.block, self._known = block, known.new_child()
        yield block
        self._known_in[block] = self._known.maps[0]
        self.block, self._known, self.origin = outer

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, self._in_this_sweep(origin)
        yield
        self.origin = outer

    def _in_this_sweep(self, origin: Origin) -> Origin:
        """The origin for new work that is modelled on an operation of either sweep."""
        is_late = origin.phase == "forward" and self.origin.phase != "forward"
        return origin._replace(phase="again") if is_late else origin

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

    def spelled(self, number: GraphValue, spelling: str) -> GraphValue:
        """A constant number as a value of its own, which is printed as the user's expression."""
        if not spelling:
            return number
        made = GraphValue((), number.dtype, data=number.data.flat[0][...], spelling=spelling)
        made.bounds = number.bounds
        return self._constants.setdefault((number.dtype, spelling), made)

    def add(
        self, kind: Kind, text: str, args: Sequence[GraphValue], *types: Type, **fields: Any
    ) -> list[GraphValue]:
        """Append an operation without simplifying it, and return its results of these `types`."""
        origin = self.origin
        if origin.place is None and kind in ("compute", "update"):
            # A sum of cotangents belongs to the statement of its last term.
            origins = (arg.op.origin for arg in reversed(args) if arg.op and arg.op.origin.place)
            origin = self._in_this_sweep(next(origins, origin))
        op = GraphOp(
            kind, text, list(args), [GraphValue(*type) for type in types], origin, **fields
        )
        for result in op.results:
            result.op = op
        if kind == "loop":
            self._before_a_loop.update(self._known.maps[0].values())
        ops = self.block.ops
        position = len(ops)
        if origin != self.origin and op.rule in ("add", "sub"):
            # Such a sum comes as soon as its terms exist, so that it can take in the last.
            terms = {arg.op for arg in args}
            position = next((n + 1 for n in reversed(range(position)) if ops[n] in terms), position)
        ops.insert(position, op)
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
        if "special." not in text and all(isinstance(arg.data, np.ndarray) for arg in args):
            is_update = kind == "update"
            if not is_update and all(map(_is_foldable, args)):
                name = args[0].name if args else ""
                return self.constant(_folded(text, args, type), type.dtype, name)
            # A passive message leaves its receiver an array to update, and all that follows.
            if (is_update and not args[0].is_uniform) or not self._assembled.isdisjoint(args):
                folded = self.constant(_folded(text, args, type, is_update), type.dtype)
                self._assembled.update([] if folded.is_uniform else [folded])
                return folded
        key = text, tuple(args), type
        known = self._known.get(key)
        if known is None or (self.origin.phase == "forward" and known in self._before_a_loop):
            (self._known[key],) = self.add(kind, text, args, type, rule=rule, detail=detail)
        return self._known[key]


def _folded(
    text: str, args: Sequence[GraphValue], type: Type, is_update: bool = False
) -> np.ndarray:
    """The result of an operation on constants."""
    names = {f"x{position}": arg.data for position, arg in enumerate(args)}
    code = text.format(*names)
    with np.errstate(all="ignore"):
        if not is_update:
            return np.broadcast_to(eval(code, vars(support.arrays), names), type.shape)
        names["x0"] = np.array(names["x0"])
        exec(code, vars(support.arrays), names)
    return np.broadcast_to(names["x0"], type.shape)


def _is_foldable(constant: GraphValue) -> bool:
    is_small = constant.data.size <= _MOST_FOLDED and not constant.name
    return is_small or constant.is_uniform or constant.dtype.kind in "biu"
