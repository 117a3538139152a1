"""Making a call that has no rule, and marking as lost what it could have made from tracked data.

A lost value is an error only if the objective turns out to depend on it. The caller says what the
call may reach and write to, and `unknown` works that out for a library's functions.
"""

import re
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from mpiad.capture.dispatch.packages import STORES, TABLES, package_of
from mpiad.capture.memory import lineage, storage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.reach import is_opaque, newness, reachable
from mpiad.capture.session import Call, Session, fresh
from mpiad.trace.tape import Value

# The functions with these names may read a file.
LOADERS = re.compile(r"load|read|open|from(file|txt|regex|buffer)|memmap")
NO_DERIVATIVE = "mpiad has no derivative for {}."
_IN_A_TABLE = (
    "\nThe {} holds active data, and only arithmetic and common statistics of it are followed."
    "\nTake the array out with .values, and compute with NumPy."
)
_MAY_HAVE_WRITTEN = (
    "mpiad has no derivative for {}, which may have written to it.\n"
    "If it changes no argument, say so with mpiad.register(..., reads_only=True)."
)
_FROM_A_FILE = (
    "it is read from a file to which active data may have been written.\n"
    "Keep active data in arrays, and read inputs before saving, or from a file of their own."
)
THROUGH_TEXT = (
    "it was made from text or integers that hold the digits of active data, "
    "which have no derivative.\n"
    "Pass the data on as floats and arrays."
)


def follow(
    session: Session,
    call: Call,
    what: str,
    written: Sequence[object] = (),
    extra: Sequence[Value] = (),
    keepers: Sequence[object] = (),
    read: Lineage | None = None,
    is_parser: bool = False,
    reads_a_file: bool = False,
) -> Any:
    """Make the call, and mark as lost whatever it could have made from tracked data.

    If the call reaches only text or integers with a lineage, then just the numbers that it makes
    are lost, and all else gets that lineage.

    Args:
        what: The name of the call in messages.
        written: What the call may have written to, besides its result.
        extra: Causes that the call may reach other than through its arguments.
        keepers: Objects that may store what the call is given. They and whatever is new in them
            are lost, but not the arrays that they held before.
        read: The lineage of text that the call reads from elsewhere, such as a file.
        is_parser: Whether the call computes nothing, so that a float which it returns is one of
            those in its text.
        reads_a_file: Whether the `extra` causes are those of a file's content.
    """
    shadow = session.shadow
    given = list(reachable(call.things, with_exact=True))
    inexact = (thing for thing in given if type(thing) not in (int, str))
    causes = [*extra, *filter(None, map(shadow.cause, inexact))]
    carriers = [thing for thing in given if lineage.own(shadow, thing)] if shadow.derived else []
    start = session.tape.position()
    result = call.run()
    # A callback may have fetched tracked data from anywhere.
    causes += session.tape.touched_since(start)
    if not (causes or carriers or read):
        return result

    session.tape.site = call.site
    if is_parser and type(result) is float:
        carriers = [thing for thing in carriers if type(thing) is not str or _shows(thing, result)]
    text = _text_used(session, call, what, carriers)
    if read:
        text = lineage.joined([text, read])
    changed = [*written, *keepers]
    if not causes:
        return _made_from_text(session, result, text, given, changed) if text else result

    if text:
        causes.append(lineage.value(session, text))
    places = tuple(shadow.place(thing) for thing in given if isinstance(thing, ndarray))
    causes = [shadow.depend(causes, (what, places))]
    reason = NO_DERIVATIVE.format(what) + _hidden_in(session, call.things)
    if reads_a_file and extra:
        reason = _FROM_A_FILE
    known = {id(thing) for thing in given}
    is_new = newness(given)
    if not _are_uses_seen(result, known, what) or _may_hold_a_decision(written):
        session.unguardable(causes)

    for thing in reachable(written, through_functions=False):
        is_old_number = type(thing) in SCALAR_TYPES and id(thing) in known
        if not is_old_number and (not isinstance(thing, ndarray) or thing.flags.writeable):
            # Neither an assignment nor a table's method is a function to register.
            is_sure = thing is result or what.startswith(("this assignment", *TABLES))
            why = reason if is_sure else _MAY_HAVE_WRITTEN.format(what)
            session.lose(thing, causes, why)
    # An object that is lost already, such as an iterator, may have computed a number that it will
    # hand out later.
    tainted = [thing for thing in given if id(thing) in shadow.tainted]
    for thing in reachable(tainted, through_functions=False):
        if type(thing) in SCALAR_TYPES and id(thing) not in known:
            session.lose(thing, causes, reason)
    # Even an argument that comes back may have been chosen by its value, but then its derivative is
    # right.
    if type(result) in SCALAR_TYPES and id(result) not in known:
        result = fresh(result)
    for thing in reachable([result, *keepers], through_functions=False):
        if is_new(thing) or any(thing is keeper for keeper in keepers):
            session.lose(thing, causes, reason)
    return _with_lineage(session, result, Lineage([*causes]), given, changed)


def _text_used(session: Session, call: Call, what: str, carriers: list[object]) -> Lineage | None:
    """The lineage of the call's text and integers, unless these only name files."""
    text = lineage.joined([lineage.own(session.shadow, thing) for thing in carriers], what)
    if not text or lineage.inherited(session, storage.without_names(session, call.things)):
        return text
    # A replay would not read another file.
    if session.keeps_guards and text.is_coarse and LOADERS.search(what):
        session.unguardable([lineage.value(session, text)])
    return None


def _are_uses_seen(result: object, known: set[int], what: str) -> bool:
    """Whether a decision on a call's result would be noticed.

    A saver's result is only a count or a part of the file.
    """
    if type(result) in SCALAR_TYPES or type(result) is str:
        return id(result) not in known
    is_a_count = type(result) is int and "write" in what
    return result is None or package_of(type(result)) in STORES or is_a_count


def _with_lineage(
    session: Session, result: object, found: Lineage, given: list[object], written: list[object]
) -> object:
    """Give the lineage to the text and the large integers that a call has made."""
    shadow = session.shadow
    for holder in filter(is_opaque, written):
        lineage.pass_on(session, holder, found, given)
    if type(result) is str and any(result is thing for thing in given):
        # An object that has swallowed a text hands out parts of it, which Python may share with
        # other code.
        holders = (thing for thing in given if thing is result or is_opaque(thing))
        held = lineage.joined(lineage.of_one(shadow, holder) for holder in holders)
        return lineage.pass_on(session, "".join((result, "")), held) if held else result
    lost = [x for x in lineage.exposed([result]) if type(x) is bytes and shadow.knows(x)]
    return lineage.pass_on(session, result, found, [*given, *lost])


def _made_from_text(
    session: Session, result: object, text: Lineage, given: list[object], written: list[object]
) -> object:
    """Mark what a call has made from no tracked number, but from text with a lineage."""
    is_new = newness(given)
    result = fresh(result) if type(result) in SCALAR_TYPES and is_new(result) else result
    made = filter(is_new, reachable([result], through_functions=False))
    parts = reachable(written, through_functions=False)
    filled = (part for part in parts if is_new(part) or _is_writable(part))
    for thing in filter(lineage.is_numeric, [*made, *filled]):
        lineage.doubt(session, thing, text, THROUGH_TEXT)
    # An object that is given the text, and does not hold it as it is, may have converted it.
    holders = [*filter(is_new, lineage.exposed([result]))]
    holders += [x for x in written if not lineage.is_textual(x) and not _holds(session, x, text)]
    for holder in filter(is_opaque, holders):
        lineage.give(session, holder, text)
    return _with_lineage(session, result, text, given, written)


def _holds(session: Session, thing: object, text: Lineage) -> bool:
    held = lineage.inherited(session, [thing])
    return held is not None and set(text.parts) <= set(held.parts)


def _is_writable(thing: object) -> bool:
    return isinstance(thing, ndarray) and thing.flags.writeable


def _shows(text: str, number: float) -> bool:
    numerals = re.findall(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text)
    return abs(number) in map(float, numerals)


def _hidden_in(session: Session, things: Sequence[object]) -> str:
    """A remark for the message, if a table among the things hides active data.

    A call such as `np.sum` has a rule, and fails only because of what it is given.
    """
    held = (type(thing) for thing in things if id(thing) in session.shadow.tainted)
    return next(
        (_IN_A_TABLE.format(kind.__name__) for kind in held if package_of(kind) in TABLES), ""
    )


def _may_hold_a_decision(written: Sequence[object]) -> bool:
    """Whether the call may have written what cannot be marked as lost.

    That is integers, booleans, and the order of a container's items.
    """
    arrays = (x for x in reachable(written, through_functions=False) if isinstance(x, ndarray))
    is_exact = any(array.dtype.kind not in "fcV" and array.flags.writeable for array in arrays)
    return is_exact or any(isinstance(thing, list | set | dict) for thing in written)
