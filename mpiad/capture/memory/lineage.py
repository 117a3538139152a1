"""Which tracked data a string or an integer was made from.

Text and integers have no derivative, but they can hold all the digits of a number, and a number
that is made from them again has lost its own. Most text is only printed, so making some records
nothing: it gets a `Lineage`, which points at the values that it shows, and hands that on to
whatever is made from it. Only when a float comes of it does the lineage become a node on the tape,
as the cause of a lost value.

Unlike a tracked number, an object with a lineage is passive to every rule, and may be sent, saved
or used as a name.
"""

import numbers
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin
from mpiad.capture.memory.derived import Lineage, Slot
from mpiad.capture.memory.reach import reachable
from mpiad.capture.memory.shadow import Shadow
from mpiad.capture.session import Session, fresh, is_representable
from mpiad.errors import Site
from mpiad.thresholds import MANY_DIGITS
from mpiad.trace import tape_ops
from mpiad.trace.stretches import DOUBLE
from mpiad.trace.tape import Node, Op, Value

T = TypeVar("T")

# Where a number starts in a text, as opposed to the digit in a name such as "utf-8".
A_NUMBER = re.compile(r"(?<![A-Za-z\d])(?<![A-Za-z]-)\d")
TEXT = (str, bytes)
_SHARED_INTEGERS = range(-5, 257)


class OnTape(dict[Value, Lineage]):
    """The lineages that have become nodes, by their outputs."""


class _OwnInteger(int):
    """A small integer with an identity of its own.

    Python has only one of each, which could not be told from the program's other zeros and ones.
    """

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def of(session: Session, things: Iterable[object], label: Hashable = None) -> Lineage | None:
    """The lineage of what is made from these things, or None if they hold nothing tracked."""
    parts = reachable(things, through_functions=False, with_exact=True)
    return joined([of_one(session.shadow, part) for part in parts], label)


def inherited(session: Session, things: Iterable[object], label: Hashable = None) -> Lineage | None:
    """The lineage that the text and the integers among the things hand on. Floats add none."""
    if not session.shadow.derived:
        return None
    parts = reachable(things, through_functions=False, with_exact=True)
    return joined([own(session.shadow, part) for part in parts], label)


def joined(parts: Iterable[Lineage | Value | None], label: Hashable = None) -> Lineage | None:
    found: list[Lineage | Value | Slot] = [part for part in parts if part]
    return Lineage(found, label) if found else None


def of_one(shadow: Shadow, thing: object) -> Lineage | None:
    """The lineage of a text that shows this one thing, without what the thing refers to.

    This leaves the tape as it is, so any thread may ask.
    """
    if entry := shadow.scalars.get(id(thing)):
        _, value, stretch = entry
        return Lineage([value if stretch is None else (stretch, value)])
    if type(thing) in SCALAR_TYPES:
        return None
    if isinstance(thing, ndarray) and (buffer := shadow.find(thing)):
        stretch = shadow.tape.stretch
        slots = stretch.written(buffer) if stretch else []
        written = [(stretch, slot) for slot in slots]
        return Lineage([buffer.value, *written], shadow.place(thing))
    cause = shadow.peek(thing)
    return joined([own(shadow, thing), cause]) if cause else own(shadow, thing)


def own(shadow: Shadow, thing: object) -> Lineage | None:
    """The lineage that this very object, or the owner of an array's memory, has been given."""
    if not isinstance(thing, ndarray):
        return shadow.derived.about(thing)
    if thing.dtype in TRACKED_DTYPES:
        return None
    if shadow.is_bits(thing):
        return of_one(shadow, thing)
    owner = origin(thing)[0]
    found = shadow.derived.about(owner)
    return found if found is None or owner is thing else Lineage([found], shadow.place(thing))


def give(session: Session, thing: Any, lineage: Lineage) -> Any:
    """Give the lineage to a new object.

    Returns it, or an equal one where Python shares it with other code.
    """
    if type(thing) in TEXT and len(thing) <= 1:
        if not thing or type(thing) is bytes:
            return thing
        thing = "".join((thing, ""))
    elif type(thing) is int and thing in _SHARED_INTEGERS:
        thing = _OwnInteger(thing)
    shadow = session.shadow
    holder = origin(thing)[0] if isinstance(thing, ndarray) else thing
    earlier = shadow.derived.about(holder)
    shadow.derived.note(holder, Lineage([earlier, lineage]) if earlier else lineage)
    return thing


def pass_on(
    session: Session,
    result: T,
    lineage: Lineage,
    given: Iterable[object] = (),
    *,
    to_small_integers: bool = False,
) -> T:
    """Give the lineage to the text and the integers in a call's result.

    What the call was `given` is left out. Returns the result, which may have been replaced as by
    `give`.
    """
    old = {id(thing) for thing in given}
    count = 0

    def visit(thing: Any, is_exposed: bool) -> Any:
        nonlocal count
        if id(thing) in old:
            return thing
        if type(thing) in (list, tuple) and is_exposed:
            old.add(id(thing))
            items = [visit(item, is_exposed=True) for item in thing]
            if type(thing) is tuple:
                return tuple(items)
            thing[:] = items
        elif _carries_digits(thing, is_exposed, to_small_integers):
            if not isinstance(thing, TEXT):
                session.shadow.watch_digits()
            count += 1
            return give(session, thing, Lineage([lineage], count))
        elif is_exposed and not isinstance(thing, ndarray):
            for part in reachable([thing], through_functions=False, with_exact=True):
                visit(part, is_exposed=False)
        return thing

    return visit(result, is_exposed=True)


def _carries_digits(thing: object, is_exposed: bool, if_small: bool) -> bool:
    """Whether a part of a result should get a lineage.

    It `is_exposed` if only lists and tuples hold it. Deeper inside, a string or an integer may be
    one of the library's own constants.
    """
    if isinstance(thing, str):
        return is_exposed or (len(thing) > 1 and bool(A_NUMBER.search(thing)))
    if isinstance(thing, ndarray) and thing.dtype.kind in "SU":
        return True
    if isinstance(thing, bytes):
        return True
    return is_exposed and is_integer(thing) and (if_small or is_large(thing))


def is_integer(thing: object) -> bool:
    """Whether the thing is an integer or an array of them. A boolean is not."""
    if isinstance(thing, ndarray):
        return thing.dtype.kind in "iumM"
    return isinstance(thing, int | np.integer) and type(thing) is not bool


def is_small(array: ndarray, least: float) -> bool:
    """Whether all entries are real and below this size, which needs no temporary array."""
    is_real = array.dtype.kind in "fiu" and array.size > 0
    # Positive doubles are in the order of their bits, and all others come after them. So one pass
    # does for positions on a grid.
    may_be_positive = is_real and array.dtype is DOUBLE and array.item(0) > 0
    if may_be_positive and 0 < array.item(array.view(np.uint64).argmax()) < least:
        return True
    return is_real and -least < array.min().item() and array.max().item() < least


def is_large(number: Any, least: float = MANY_DIGITS) -> bool:
    """Whether a number, or one in an array, is so large. An infinity is not."""
    if isinstance(number, int):
        return abs(number) >= least
    if type(number) is ndarray and is_small(number, least):
        return False
    sizes = np.abs(np.asarray(number, None if np.iscomplexobj(number) else float))
    return bool(sizes.max(initial=0, where=np.isfinite(sizes)) >= least)


def node(session: Session, lineage: Lineage) -> Node:
    """The lineage's node, which is active if any part is, even a part that is added later."""
    if lineage.node is None:
        lineage.node = session.tape.add(Op(tape_ops.dependence), [], ((), np.dtype(bool)))
        session.kept(OnTape)[lineage.node.outputs[0]] = lineage
    return lineage.node


def value(session: Session, lineage: Lineage) -> Value:
    return node(session, lineage).outputs[0]


def decides(session: Session, things: Iterable[object], site: Site) -> None:
    """Note that the path depends on the text among these things, for which there is no guard."""
    if session.keeps_guards and (found := inherited(session, things)):
        session.tape.site = site
        session.unguardable([value(session, found)])


def connect(session: Session) -> Iterator[Lineage]:
    """Give the lineages' nodes their inputs, once the function has run.

    Yields the lineages that have no parts yet.
    """
    on_tape = session.kept(OnTape)
    session.tape.settle()
    unconnected = [lineage for lineage in on_tape.values() if not node(session, lineage).inputs]
    for root in unconnected:
        inputs: list[Value] = []
        pending = list(root.parts)
        seen: set[Lineage] = set()
        while pending:
            part = pending.pop()
            if not isinstance(part, Lineage):
                inputs.append(part if isinstance(part, Value) else part[0].value(part[1], DOUBLE))
            elif part.node or not part.parts:
                if not part.node:
                    unconnected.append(part)
                inputs.append(value(session, part))
            elif part not in seen:
                seen.add(part)
                pending += part.parts
        node(session, root).inputs = list(dict.fromkeys(inputs))
        if not root.parts:
            yield root


def doubt(session: Session, thing: T, lineage: Lineage, reason: str) -> T:
    """Note that a number or an array has lost some of its derivative, if the lineage is active.

    If the lineage turns out to be passive, the thing keeps the derivative that it has.
    """
    causes = [value(session, lineage)]
    if not session.shadow.knows(thing) or not is_representable(thing):
        return session.lose(thing, causes, reason)
    zero = session.shadow.lose(np.zeros_like(thing), causes, reason)
    return session.define(thing, Op(jnp.add), [session.operand(thing), zero])


def doubt_copy(session: Session, number: T, lineage: Lineage, reason: str) -> T:
    """Apply `doubt` to a copy of a number that other parts of the program may hold too."""
    return doubt(session, session.copied(fresh(number), number), lineage, reason)


def is_inexact(thing: object) -> bool:
    """Whether the thing is a number or an array of a type that can be tracked."""
    if type(thing) in SCALAR_TYPES:
        return True
    return isinstance(thing, ndarray) and thing.dtype in TRACKED_DTYPES


def is_numeric(thing: object) -> bool:
    """Whether an object must be lost, rather than get a lineage.

    A Decimal is, since operators compute with it.
    """
    if isinstance(thing, ndarray):
        return thing.dtype.kind in "fcV"
    return isinstance(thing, numbers.Number) and not is_integer(thing)


def is_textual(thing: object) -> bool:
    return isinstance(thing, (*TEXT, os.PathLike))


def exposed(things: Sequence[Any]) -> Iterator[Any]:
    """The things, with lists and tuples opened."""
    for thing in things:
        yield from exposed(thing) if type(thing) in (list, tuple) else [thing]
