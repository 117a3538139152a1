"""Masks that a replay computes anew.

A mask is a constant of the recording, and a guard says that it has stayed as it was. That of an
upwind scheme or a limiter hardly ever does. But if it only selects among values, both alternatives
are on the tape, and a replay can take the mask that it has computed.

The source shows which masks can do nothing else (`instrument/mask_uses.py`), and this module notes
whether each of their uses has really become a node that selects. The recording itself does not
change. `freed` makes a second tape, in which those nodes get the computed masks. There the guard
says only that the comparison has the same ties, since a new tie needs the checks of a recording.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpiad.capture.decisions.masks import Masks
from mpiad.capture.instrument.mask_uses import COMPARISON, NEW_AXIS
from mpiad.errors import Site
from mpiad.thresholds import WIDEST_TIE
from mpiad.trace import tape_ops
from mpiad.trace.tape import Marker, Node, Op, Tape, Value

_BOOLEAN = np.dtype(bool)
_ORDERINGS = {jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal}
_NEARBY = 8  # The most entries that one operation adds to the tape.


class FreedTape(NamedTuple):
    entries: list[Node | Marker]
    changing: list[Value]  # The passive values that its masks select, and so may change.


class _Comparison(NamedTuple):
    node: Node
    tied: Value | None  # A constant that has the entries whose sides are equal, if any are.


@dataclass(eq=False)
class _Selector:
    """A mask that the source lets do nothing but select."""

    mask: np.ndarray
    recorded: Value  # What the recording has for it.
    guard: Node | None
    comparison: _Comparison | None = None
    operation: str = ""  # If it is no comparison, this of its parts.
    parts: Sequence["_Selector | Value"] = ()
    open_uses: int = 0  # Those that are not known to have selected.
    # For each recorded operation that has taken it, the tape's length and the line of the use.
    taken: list[tuple[int, Site]] = field(default_factory=list)


class Selectors:
    """The masks of one recording that may only select, and what has become of them."""

    def __init__(self, tape: Tape, masks: Masks) -> None:
        self._tape = tape
        self._masks = masks
        self._all: dict[int, _Selector] = {}  # By the mask's identity, oldest first.
        self._parts: dict[Hashable, object] = {}  # The operands of operations that are under way.
        self._waiting: dict[int, list[Site]] = {}  # Uses that no operation has taken yet.
        self._taken: list[Value] = []  # The constants among them, until `newly_taken` is called.
        self._last_guard: tuple[object, Node] | None = None

    @property
    def has_any(self) -> bool:
        return bool(self._all)

    def guarded(self, outcome: object, guard: Node) -> None:
        self._last_guard = outcome, guard

    def part(self, mask: object, whole: Hashable, number: int) -> None:
        """Note an operand of the operation on masks that has this key."""
        if selector := self._all.get(id(mask)):
            selector.open_uses += 1
        self._parts[whole, number] = mask

    def made(self, mask: Any, operation: str, key: Hashable, count: int) -> None:
        """Note the result of a comparison, or of an operation with so many parts."""
        parts: list[Any] = [self._parts.pop((key, number), None) for number in range(count)]
        last, self._last_guard = self._last_guard, None
        guard = last[1] if last and last[0] is mask else None
        if not _is_a_mask(mask):
            return
        if operation == COMPARISON:
            if guard and (comparison := self._comparison(mask, guard, parts)):
                self._all[id(mask)] = _Selector(mask, self._recorded(mask), guard, comparison)
        elif all(map(_is_a_mask, parts)) and any(id(part) in self._all for part in parts):
            found = [self._all.get(id(part)) or self._recorded(part) for part in parts]
            selector = _Selector(mask, self._recorded(mask), guard, None, operation, found)
            self._all[id(mask)] = selector

    def _recorded(self, mask: np.ndarray) -> Value:
        return self._masks.value(mask) or self._tape.constant(mask)

    def _comparison(self, mask: np.ndarray, guard: Node, sides: list[Any]) -> _Comparison | None:
        """The node that the guard is for, unless a replay could not tell when it is in doubt."""
        recent = self._tape.entries[-_NEARBY:]
        node = next((x for x in recent if type(x) is Node and guard.inputs[0] in x.outputs), None)
        if not node or _elementwise(node) not in _ORDERINGS or not all(map(_is_plain, sides)):
            return None
        for x in node.inputs:
            # A single number may be a tolerance.
            may_be_small = not x.type[0] and (x.data is None or 0 < abs(x.data) <= WIDEST_TIE)
            if may_be_small or x.type[1].kind == "c":
                return None
        is_tied = sides[0] == sides[1]
        return _Comparison(node, self._tape.constant(is_tied) if is_tied.any() else None)

    def selecting(self, mask: object, site: Site) -> None:
        """Note that an operation on this line is about to select with the mask."""
        if selector := self._all.get(id(mask)):
            selector.open_uses += 1
            self._waiting.setdefault(id(mask), []).append(site)

    def is_selecting(self, mask: np.ndarray) -> bool:
        """Whether an operation on it has to be recorded, even if all else there is passive."""
        return bool(self._waiting.get(id(mask)))

    def taken(self, mask: np.ndarray) -> Value | None:
        """The value of a mask for a recorded operation, if that is the one it is to select in."""
        if not (sites := self._waiting.get(id(mask))):
            return None
        selector = self._all[id(mask)]
        selector.taken.append((self._tape.position(), sites.pop()))
        if selector.recorded.data is not None:
            self._taken.append(selector.recorded)
        return selector.recorded

    def newly_taken(self) -> list[Value]:
        """The masks that operations have taken as constants since the last call of this."""
        taken, self._taken = self._taken, []
        return taken

    def freed(self, entries: Sequence[Node | Marker]) -> FreedTape | None:
        """The linked tape with computed masks, or None if it can have none."""
        consumers: dict[Node, _Selector] = {}
        guards: dict[Node, _Selector] = {}
        free: set[_Selector] = set()
        for selector in reversed(self._all.values()):
            nodes = [self._consumer(selector.recorded, *use) for use in selector.taken]
            found = {node: selector for node in nodes if node and node not in consumers}
            if len(found) < selector.open_uses:
                continue
            consumers |= found
            free.add(selector)
            # A line that only shows has lost its guard, and maybe the messages which that needs.
            if selector.guard and selector.guard.op.function is tape_ops.guard:
                guards[selector.guard] = selector
            for part in selector.parts:
                if isinstance(part, _Selector):
                    part.open_uses -= 1
        if not any(guard.is_active and each.comparison for guard, each in guards.items()):
            return None
        changing = [value for node in consumers if not node.is_active for value in node.outputs]
        return FreedTape(
            _Freeing(free, self._masks.switch).of(entries, guards, consumers), changing
        )

    def _consumer(self, value: Value, position: int, site: Site) -> Node | None:
        """The node that has taken a mask, if that is on the line of its use and does select."""
        for node in self._tape.entries[position : position + _NEARBY]:
            if type(node) is Node and value in node.inputs:
                function = dict(node.op.params).get("function", node.op.function)
                selects = function is jnp.where or _elementwise(node) is jnp.multiply
                is_inexact = all(x.type[1].kind in "fc" for x in node.outputs)
                is_the_use = node.site[:2] == site[:2] and node.inputs.count(value) == 1
                return node if selects and is_inexact and is_the_use else None
        return None


class _Freeing:
    """Writes the tape in which the `free` masks are computed."""

    def __init__(self, free: set[_Selector], switch: Value) -> None:
        self._free = free
        self._switch = switch
        self._tape = Tape()
        self._values: dict[_Selector, Value] = {}

    def of(
        self,
        entries: Sequence[Node | Marker],
        guards: dict[Node, _Selector],
        consumers: dict[Node, _Selector],
    ) -> list[Node | Marker]:
        tape = self._tape
        for entry in entries:
            if type(entry) is not Node:
                tape.entries.append(entry)
            elif entry in guards:
                tape.site = entry.site
                if comparison := guards[entry].comparison:
                    self._guard_ties(comparison, entry.is_active)
            elif entry in consumers:
                tape.site = entry.site
                old, new = consumers[entry].recorded, self._value(consumers[entry])
                inputs = [new if x is old else x for x in entry.inputs]
                tape.entries.append(node := Node(entry.op, inputs, entry.outputs, entry.site))
                node.is_active = entry.is_active
            else:
                tape.entries.append(entry)
        return tape.flattened()

    def _guard_ties(self, comparison: _Comparison, is_active: bool) -> None:
        node, tied = comparison
        type = node.outputs[0].type
        equal = Op.of(tape_ops.elementwise, **dict(node.op.params) | {"apply": jnp.equal})
        found = self._tape.emit(equal, node.inputs, type)
        if tied:
            found = self._logical(jnp.not_equal, found, tied)
        none = self._tape.constant(np.array(False))
        self._tape.add(Op(tape_ops.guard), (found, none)).is_active = is_active

    def _value(self, selector: _Selector | Value) -> Value:
        if isinstance(selector, Value):
            return selector
        if selector not in self._free:
            return selector.recorded
        if selector not in self._values:
            self._values[selector] = self._computed(selector)
        return self._values[selector]

    def _computed(self, selector: _Selector) -> Value:
        tape, type = self._tape, (selector.mask.shape, _BOOLEAN)
        if selector.comparison:
            node, tied = selector.comparison
            if not tied:
                return node.outputs[0]
            is_kept = self._logical(
                jnp.logical_and, tied, self._logical(jnp.logical_not, self._switch)
            )
            operands = is_kept, tape.constant(selector.mask), node.outputs[0]
            return tape.emit(Op(jnp.where), operands, type)
        parts = list(map(self._value, selector.parts))
        if selector.operation == NEW_AXIS:
            return tape.emit(Op.of(tape_ops.reshape, shape=type[0]), parts, type)
        return self._logical(getattr(jnp, selector.operation), *parts)

    def _logical(self, function: Any, *masks: Value) -> Value:
        shape = np.broadcast_shapes(*[mask.type[0] for mask in masks])
        op = Op.of(tape_ops.elementwise, apply=function, dtype=_BOOLEAN)
        return self._tape.emit(op, masks, (shape, _BOOLEAN))


def _is_a_mask(thing: object) -> bool:
    return type(thing) is np.ndarray and thing.dtype == bool and thing.ndim > 0


def _is_plain(side: object) -> bool:
    return type(side) is np.ndarray or isinstance(side, int | float | np.number)


def _elementwise(node: Node) -> object:
    return dict(node.op.params)["apply"] if node.op.function is tape_ops.elementwise else None
