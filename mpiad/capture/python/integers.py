"""Integers that hold the digits of floats: their bits, hashes, and numbers rounded by hand.

Coarse rounding and a cell's index have a slope of zero, and are passive. But `int(x * 1e9) / 1e9`
is meant to be `x`. So a rounded number gets a lineage if it is large, or if the source shows that
it is scaled back by a fine step.

Few programs have such integers. The hooks look for them only from the moment that the first is
made.
"""

import functools
import math
import operator
import re
import struct
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.losing import THROUGH_TEXT
from mpiad.capture.dispatch.numbers import FLOATS
from mpiad.capture.dispatch.packages import package_of
from mpiad.capture.dispatch.unknown import call_unknown
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES, origin
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.lineage import MANY_DIGITS
from mpiad.capture.python import keys
from mpiad.capture.session import Call, Handler, Session
from mpiad.errors import Site
from mpiad.typing import UserFunction

T = TypeVar("T")

_COARSEST_FINE_STEP = 0.99e-5
_ROUNDED = (
    "it is active data that is rounded to many digits, so zero is not the slope that was meant.\n"
    "Leave the rounding out, or write x + mpiad.constant(rounded - x)."
)
_SENT = (
    "{} is given integers that hold the digits of active data, and have no derivative.\n"
    "Send floats, or make the integers from mpiad.constant(...) if they should count as fixed."
)
# These take integers as indices, counts or shapes, or return such.
_INDEXING = re.compile(
    r"arg|take|sorted$|digitize|nonzero|bincount|^(at|put|zeros|ones|empty|reshape|lexsort)$"
)


class _Roundings(list[Lineage]):
    """The lineages of the roundings that have given integers during the running sum."""

    is_wanted = False  # Whether a sum is running.


def expect_step(
    session: Session, unscaled: Any, scale: Any, is_reciprocal: bool, site: Site
) -> None:
    """Note that the line is about to round to multiples of a step, and then to scale back.

    `x * 1e9` asks for nine decimals, whatever x is. But `x / 1e-9` may be the index of a cell of a
    small grid, so then it takes a large result, or the zero at which an optimiser starts.
    """
    lines = session.shadow.fine_lines
    is_real = isinstance(scale, int | float | np.integer | np.floating)
    size = abs(float(scale)) if is_real else 0
    if size and (1 / size if is_reciprocal else size) < _COARSEST_FINE_STEP:
        is_zero = lineage.is_inexact(unscaled) and not np.any(unscaled)
        lines[site[:2]] = 0 if is_reciprocal or is_zero else 1 / _COARSEST_FINE_STEP
    else:
        lines.pop(site[:2], None)


def rounded(session: Session, run: Callable[[], T], x: Any, site: Site, step: Any = 1) -> T:
    """Call `run()`, which rounds x to multiples of the step, or gives what is left of it."""
    least = session.shadow.fine_lines.get(site[:2], MANY_DIGITS)
    if isinstance(x, float) and isinstance(step, int | float) and abs(x) < least * abs(step):
        return run()
    if type(x) is np.ndarray and type(step) is int and step == 1 and lineage.is_small(x, least):
        return run()
    numbers = [*lineage.exposed([x]), step]
    are_numbers = all(lineage.is_inexact(n) or lineage.is_integer(n) for n in numbers)
    if not are_numbers or not session.touches(x, step):
        return run()
    with np.errstate(all="ignore"):
        steps = x if type(step) is int and step == 1 else np.divide(x, step)
        is_fine = lineage.is_large(steps, least)
    found = lineage.of(session, [x, step], "rounded") if is_fine else None
    result = run()
    if found is None:
        return result
    session.tape.site = site
    roundings = session.kept(_Roundings)
    if roundings.is_wanted:
        roundings.append(found)
    for part in filter(lineage.is_inexact, lineage.exposed([result])):
        lineage.doubt(session, part, found, _ROUNDED)
    return lineage.pass_on(session, result, found, to_small_integers=True)


def rounding_numbers(session: Session, called: UserFunction, site: Site) -> UserFunction:
    """Wrap the short way for a function that rounds a single number."""

    def rounds(*args: Any, **kwargs: object) -> object:
        if len(args) != 1 or kwargs or type(x := args[0]) not in FLOATS:
            return called(*args, **kwargs)
        if -MANY_DIGITS < x < MANY_DIGITS and not session.shadow.fine_lines:
            return called(x)
        return rounded(session, functools.partial(called, x), x, site)

    return rounds


def rounding(handler: Handler) -> Handler:
    """Wrap the handler of a function that rounds."""

    def checked(session: Session, call: Call) -> object:
        name = call.function.__name__
        run = functools.partial(handler, session, call)
        named_digits = call.kwargs.get("decimals", call.kwargs.get("ndigits"))
        digits = call.args[1] if call.args[1:] else named_digits
        if not call.args or (name in ("round", "around") and digits):
            return run()
        step = call.args[1:2] if name in _DIVIDING else ()
        return rounded(session, run, call.args[0], call.site, *step)

    return checked


def casting(handler: Handler) -> Handler:
    """Wrap the handler of a conversion, which rounds if it gives integers."""

    def checked(session: Session, call: Call) -> object:
        result = handler(session, call)
        is_cast = lineage.is_integer(result) and call.args and not lineage.is_integer(call.args[0])
        return rounded(session, lambda: result, call.args[0], call.site) if is_cast else result

    return checked


def summing(handler: Handler) -> Handler:
    """Wrap the handler of a function that consumes an iterator, whose items no hook sees."""

    def checked(session: Session, call: Call) -> object:
        held = lineage.inherited(session, call.args[:1]) if session.shadow.has_digits else None
        roundings = session.kept(_Roundings)
        start, was_wanted = len(roundings), roundings.is_wanted
        roundings.is_wanted = True
        try:
            result = handler(session, call)
        finally:
            found = lineage.joined([held, *roundings[start:]])
            roundings.is_wanted = was_wanted
            if not was_wanted:  # Otherwise an outer sum needs them too.
                del roundings[start:]
        if found and lineage.is_integer(result):
            return lineage.pass_on(session, result, found, to_small_integers=True)
        return result

    return checked


def _taking_apart(is_digest: bool = False) -> Handler:
    """A handler for a function that gives the bits of floats or of bytes as integers."""

    def handler(session: Session, call: Call) -> object:
        found = lineage.of(session, call.things, getattr(call.function, "__name__", ""))
        return taken_apart(session, call_unknown(session, call), found, is_digest)

    return handler


def _from_buffer(session: Session, call: Call) -> object:
    """The handler of `np.frombuffer`, which may only make a view of what the shadow follows."""
    if session.shadow.lends(call.args[0] if call.args else call.kwargs.get("buffer")):
        return viewing(lambda session, call: call.run())(session, call)
    return _taking_apart()(session, call)


def taken_apart(session: Session, result: T, found: Lineage | None, is_digest: bool = False) -> T:
    """Give the lineage to the integers in a result, however small they are."""
    if found is None or not any(map(lineage.is_integer, lineage.exposed([result]))):
        return result
    # The bytes of a text, in an array, are mostly on their way to a log.
    found = Lineage([found])
    found.is_digest = is_digest or (isinstance(result, ndarray) and result.itemsize == 1)
    return lineage.pass_on(session, result, found, to_small_integers=True)


def from_bytes(session: Session, source: object, item: T) -> T:
    """An item that has been taken from the source, which may be the bytes of floats."""
    is_raw = isinstance(source, bytes | bytearray | memoryview) and type(item) is int
    return taken_apart(session, item, lineage.of(session, [source])) if is_raw else item


def viewing(handler: Handler) -> Handler:
    """Wrap the handler of `ndarray.view`, which may show floats as integers."""

    def view(session: Session, call: Call) -> object:
        result = handler(session, call)
        if isinstance(result, ndarray) and session.shadow.is_bits(result):
            session.shadow.watch_digits()
            session.depends_on([origin(result)[0]], call.site)
        return result

    return view


def among(session: Session, things: Sequence[object]) -> list[object]:
    """The integers and the arrays of text that have a lineage."""
    parts = lineage.exposed(things)
    candidates = (x for x in parts if lineage.is_integer(x) or isinstance(x, ndarray | np.str_))
    return [thing for thing in candidates if lineage.own(session.shadow, thing)]


def computing(
    session: Session,
    function: Callable[[], T],
    things: Sequence[object],
    site: Site,
    label: Hashable = None,
) -> T:
    """Call `function()`, which computes with the things, and hand on their integers' lineage."""
    if not (carriers := among(session, things)):
        return function()
    shadow = session.shadow
    found = Lineage([*filter(None, (lineage.own(shadow, thing) for thing in carriers))], label)
    # What is left of a large number once it is small, such as a bucket or a cell, is coarse.
    were_large = any(lineage.is_integer(thing) and lineage.is_large(thing) for thing in carriers)
    result = function()
    session.tape.site = site
    return _computed(session, result, found, things, were_large)


def _computed(
    session: Session, result: Any, found: Lineage, things: Sequence[object], were_large: bool
) -> Any:
    if type(result) in (list, tuple):
        is_given = {id(thing) for thing in lineage.exposed(things)}.__contains__
        items = [
            x if is_given(id(x)) else _computed(session, x, Lineage([found], n), (), were_large)
            for n, x in enumerate(result)
        ]
        return result if all(map(operator.is_, items, result)) else type(result)(items)
    if isinstance(result, ndarray):
        owner = origin(result)[0]
        has_same_owner = (isinstance(x, ndarray) and origin(x)[0] is owner for x in things)
        is_view = result is not owner and any(has_same_owner)
        if is_view and not any(result is thing for thing in things):
            if lineage.is_inexact(result) and owner.dtype.kind in "iu":  # Integers seen as floats.
                return lineage.doubt(session, result, found, THROUGH_TEXT)
            return result
        return stored(session, result, found, were_large)
    if type(result) in SCALAR_TYPES:
        return lineage.doubt_copy(session, result, found, THROUGH_TEXT)
    return lineage.pass_on(session, result, found, things, to_small_integers=not were_large)


def stored(session: Session, array: ndarray, found: Lineage, were_large: bool = False) -> ndarray:
    """Note that the array has been filled from text or integers with this lineage."""
    if lineage.is_numeric(array):
        return lineage.doubt(session, array, found, THROUGH_TEXT)
    if array.dtype.kind in "iu" and origin(array)[0].dtype.kind in "fc":
        lineage.doubt(session, origin(array)[0], found, THROUGH_TEXT)
    else:
        lineage.pass_on(session, array, found, to_small_integers=not were_large)
    return array


def operate(
    session: Session, name: str, run: Callable[[], T], operands: tuple[object, ...], site: Site
) -> T:
    """Call `run()`, which applies an operator."""
    if not any(isinstance(x, ndarray) or id(x) in session.shadow.derived for x in operands):
        return run()
    if name not in ("eq", "ne", "array_equal"):
        label = (name, *(x for x in operands if type(x) in (int, float)))
        return computing(session, run, operands, site, label)
    result = run()
    if among(session, operands):
        outcomes: Any = result
        if not np.any(outcomes) if name == "ne" else np.all(outcomes):
            keys.compared(session, operands[0], operands[1], site)
    return result


def calling(session: Session, call: Call, run: Callable[[], T]) -> T:
    """Call `run()`, which makes and records the call."""
    name, things = getattr(call.function, "__name__", ""), call.things
    if _INDEXING.search(name) or not (carriers := among(session, things)):
        return run()
    if package_of(call.function) == "mpi4py":
        _refuse_to_send(session, call, carriers)
        return run()
    if name == "array_equal":
        return operate(session, name, run, things, call.site)
    return computing(session, run, things, call.site, name)


def _refuse_to_send(session: Session, call: Call, carriers: list[object]) -> None:
    shadow = session.shadow
    causes = []
    for thing in filter(lineage.is_integer, carriers):
        # A view of floats as bytes is followed as the floats are.
        if isinstance(thing, ndarray) and thing.itemsize == 1 and shadow.is_bits(thing):
            continue
        found = lineage.own(shadow, thing)
        if found and not found.is_digest:
            causes.append(lineage.value(session, found))
    session.refuse(call, causes, _SENT)


def filling(handler: Handler) -> Handler:
    """Wrap the handler of a function that stores its last argument in its first.

    That parses text and converts integers.
    """

    def fill(session: Session, call: Call) -> object:
        result = handler(session, call)
        if call.args[1:] and (found := lineage.inherited(session, call.args[1:][-1:])):
            stored(session, call.args[0], found)
        return result

    return fill


def items(session: Session, array: ndarray, site: Site) -> Iterator[object]:
    """The items of a vector with a lineage."""
    for index in range(len(array)):
        item = functools.partial(operator.getitem, array, index)
        yield computing(session, item, [array], site, index)


_DIVIDING = {"divmod", "floor_divide", "mod", "remainder", "fmod"}
_IN_NUMPY = ("floor", "ceil", "trunc", "rint", "fix", "round", "around", "modf", *_DIVIDING)
ROUNDING_FUNCTIONS: set[object] = {
    *(int, round, divmod, np.ndarray.round),
    *(math.floor, math.ceil, math.trunc, math.modf, math.fmod, math.remainder),
    *(getattr(np, name) for name in _IN_NUMPY),
}
_TAKING_APART = (
    *(struct.unpack, struct.unpack_from, struct.Struct.unpack, struct.Struct.unpack_from),
    *(int.from_bytes, memoryview.tolist),
    *(kind.as_integer_ratio for kind in (float, np.float64, np.float32, np.float16)),
)
HANDLERS: dict[object, Handler] = {
    **dict.fromkeys(_TAKING_APART, _taking_apart()),
    np.frombuffer: _from_buffer,
    **dict.fromkeys((zlib.crc32, zlib.adler32), _taking_apart(is_digest=True)),
}
