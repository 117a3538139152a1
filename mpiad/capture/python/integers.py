"""Integers that hold the digits of floats: views of their bits, hashes, and numbers rounded to many
digits by hand.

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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.numbers import FLOATS
from mpiad.capture.dispatch.unknown import THROUGH_TEXT, call_unknown, package_of
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES, origin
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.lineage import MANY_DIGITS
from mpiad.capture.python import keys
from mpiad.capture.session import Call, Handler, Session
from mpiad.errors import Site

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


class _Made(list[Lineage]):
    """The lineages of the roundings that have given integers during the sum that is running, if one
    is.
    """

    is_wanted = False


def expect_step(
    session: Session, unscaled: Any, scale: Any, is_reciprocal: bool, site: Site
) -> None:
    """The line is about to round to multiples of a step, and will scale the result back.

    `x * 1e9` asks for nine decimals, whatever x is. But `x / 1e-9` may be the index of a cell of a
    small grid, so then it takes a large result, or the zero at which an optimiser starts.
    """
    lines, size = (
        session.shadow.fine_lines,
        abs(float(scale)) if isinstance(scale, int | float | np.integer | np.floating) else 0,
    )
    if size and (1 / size if is_reciprocal else size) < _COARSEST_FINE_STEP:
        is_zero = lineage.is_inexact(unscaled) and not np.any(unscaled)
        lines[site[:2]] = 0 if is_reciprocal or is_zero else 1 / _COARSEST_FINE_STEP
    else:
        lines.pop(site[:2], None)


def rounded(session: Session, run: Callable[[], Any], x: Any, site: Site, step: Any = 1) -> Any:
    """Call `run()`, which rounds x to multiples of the step, or gives what is left of it."""
    least = session.shadow.fine_lines.get(site[:2], MANY_DIGITS)
    if isinstance(x, float) and isinstance(step, int | float) and abs(x) < least * abs(step):
        return run()
    numbers = [*lineage.exposed([x]), step]
    if not all(
        lineage.is_inexact(n) or lineage.is_integer(n) for n in numbers
    ) or not session.touches(x, step):
        return run()
    with np.errstate(all="ignore"):
        is_fine = lineage.is_large(
            x if type(step) is int and step == 1 else np.divide(x, step), least
        )
    found = lineage.of(session, [x, step], "rounded") if is_fine else None
    result = run()
    if found is None:
        return result
    session.tape.site = site
    if (made := session.kept(_Made)).is_wanted:
        made.append(found)
    for part in filter(lineage.is_inexact, lineage.exposed([result])):
        lineage.doubt(session, part, found, _ROUNDED)
    return lineage.pass_on(session, result, found, to_small_integers=True)


def rounding_numbers(
    session: Session, called: Callable[..., Any], site: Site
) -> Callable[..., Any]:
    """Around the short way for a function that rounds a single number."""

    def rounds(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else None
        if (
            type(x) not in FLOATS
            or (-MANY_DIGITS < x < MANY_DIGITS and not session.shadow.fine_lines)
            or args[1:]
            or kwargs
        ):
            return called(*args, **kwargs)
        return rounded(session, functools.partial(called, x), x, site)

    return rounds


def rounding(handler: Handler) -> Handler:
    """For a function that rounds."""

    def checked(session: Session, call: Call) -> Any:
        name, run = call.function.__name__, functools.partial(handler, session, call)
        digits = (
            call.args[1]
            if call.args[1:]
            else call.kwargs.get("decimals", call.kwargs.get("ndigits"))
        )
        if not call.args or (name in ("round", "around") and digits):
            return run()
        return rounded(
            session, run, call.args[0], call.site, *call.args[1:2] if name in _DIVIDING else ()
        )

    return checked


def casting(handler: Handler) -> Handler:
    """For a conversion, which rounds if it gives integers."""

    def checked(session: Session, call: Call) -> Any:
        result = handler(session, call)
        is_cast = lineage.is_integer(result) and call.args and not lineage.is_integer(call.args[0])
        return rounded(session, lambda: result, call.args[0], call.site) if is_cast else result

    return checked


def summing(handler: Handler) -> Handler:
    """For a function that consumes an iterator, whose items the hooks do not see."""

    def checked(session: Session, call: Call) -> Any:
        held = lineage.inherited(session, call.args[:1]) if session.shadow.has_digits else None
        made = session.kept(_Made)
        start, was_wanted, made.is_wanted = len(made), made.is_wanted, True
        try:
            result = handler(session, call)
        finally:
            found, made.is_wanted = lineage.joined([held, *made[start:]]), was_wanted
            del made[start if not was_wanted else len(made) :]
        return (
            lineage.pass_on(session, result, found, to_small_integers=True)
            if found and lineage.is_integer(result)
            else result
        )

    return checked


def _taking_apart(is_digest: bool = False) -> Handler:
    """For a function that gives the bits of floats or of bytes as integers."""

    def handler(session: Session, call: Call) -> Any:
        found = lineage.of(session, call.things, getattr(call.function, "__name__", ""))
        return taken_apart(session, call_unknown(session, call), found, is_digest)

    return handler


def taken_apart(
    session: Session, result: Any, found: Lineage | None, is_digest: bool = False
) -> Any:
    if found is None or not any(map(lineage.is_integer, lineage.exposed([result]))):
        return result
    # The bytes of a text, in an array, are mostly on their way to a log.
    found = Lineage([found])
    found.is_digest = is_digest or (isinstance(result, ndarray) and result.itemsize == 1)
    return lineage.pass_on(session, result, found, to_small_integers=True)


def from_bytes(session: Session, source: Any, item: Any) -> Any:
    """An item that has been taken from the source, which may be the bytes of floats."""
    is_raw = isinstance(source, bytes | bytearray | memoryview) and type(item) is int
    return taken_apart(session, item, lineage.of(session, [source])) if is_raw else item


def viewing(handler: Handler) -> Handler:
    def view(session: Session, call: Call) -> Any:
        result = handler(session, call)
        if isinstance(result, ndarray) and session.shadow.is_bits(result):
            session.shadow.watch_digits()
        return result

    return view


def among(session: Session, things: Sequence[Any]) -> list[Any]:
    """The integers and the arrays of text that have a lineage."""
    candidates = (
        x
        for x in lineage.exposed(things)
        if lineage.is_integer(x) or isinstance(x, ndarray | np.str_)
    )
    return [thing for thing in candidates if lineage.own(session.shadow, thing)]


def computing(
    session: Session,
    function: Callable[..., Any],
    things: Sequence[Any],
    site: Site,
    label: Any = None,
) -> Any:
    """Call `function()`, which computes with the things, and hand on the lineage of the integers
    among them.
    """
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
    session: Session, result: Any, found: Lineage, things: Sequence[Any], were_large: bool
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
        is_view = result is not owner and any(
            isinstance(x, ndarray) and origin(x)[0] is owner for x in things
        )
        if is_view and not any(result is thing for thing in things):
            is_reinterpreted = lineage.is_inexact(result) and owner.dtype.kind in "iu"
            return (
                lineage.doubt(session, result, found, THROUGH_TEXT) if is_reinterpreted else result
            )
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
    session: Session, name: str, run: Callable[[], Any], operands: tuple[Any, ...], site: Site
) -> Any:
    """Call `run()`, which applies an operator."""
    if not any(isinstance(x, ndarray) or id(x) in session.shadow.derived for x in operands):
        return run()
    if name not in ("eq", "ne", "array_equal"):
        return computing(
            session, run, operands, site, (name, *(x for x in operands if type(x) in (int, float)))
        )
    result = run()
    if among(session, operands) and (not np.any(result) if name == "ne" else np.all(result)):
        keys.compared(session, operands[0], operands[1], site)
    return result


def calling(session: Session, call: Call, run: Callable[[], Any]) -> Any:
    """Call `run()`, which makes and records the call."""
    name, things = getattr(call.function, "__name__", ""), call.things
    if _INDEXING.search(name) or not (carriers := among(session, things)):
        return run()
    if package_of(call.function) == "mpi4py":
        # A view of floats as bytes is followed as the floats are.
        made = [
            x
            for x in carriers
            if not (isinstance(x, ndarray) and x.itemsize == 1 and session.shadow.is_bits(x))
        ]
        sent = [lineage.own(session.shadow, thing) for thing in made if lineage.is_integer(thing)]
        session.refuse(
            call,
            [lineage.value(session, found) for found in sent if found and not found.is_digest],
            _SENT,
        )
        return run()
    if name == "array_equal":
        return operate(session, name, run, things, call.site)
    return computing(session, run, things, call.site, name)


def filling(handler: Handler) -> Handler:
    """For a function that stores its last argument in its first, which parses text and converts
    integers.
    """

    def fill(session: Session, call: Call) -> Any:
        result = handler(session, call)
        if call.args[1:] and (found := lineage.inherited(session, call.args[1:][-1:])):
            stored(session, call.args[0], found)
        return result

    return fill


def items(session: Session, array: ndarray, site: Site) -> Iterator[Any]:
    """Those of a vector with a lineage."""
    for index in range(len(array)):
        yield computing(
            session, functools.partial(operator.getitem, array, index), [array], site, index
        )


_DIVIDING = {"divmod", "floor_divide", "mod", "remainder", "fmod"}
ROUNDING_FUNCTIONS = {
    *(
        int,
        round,
        divmod,
        math.floor,
        math.ceil,
        math.trunc,
        math.modf,
        math.fmod,
        math.remainder,
        np.ndarray.round,
    ),
    *(
        getattr(np, name)
        for name in ("floor", "ceil", "trunc", "rint", "fix", "round", "around", "modf", *_DIVIDING)
    ),
}
HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(
        (struct.unpack, struct.unpack_from, struct.Struct.unpack, struct.Struct.unpack_from),
        _taking_apart(),
    ),
    **dict.fromkeys((np.frombuffer, int.from_bytes, memoryview.tolist), _taking_apart()),
    **dict.fromkeys(
        (kind.as_integer_ratio for kind in (float, np.float64, np.float32, np.float16)),
        _taking_apart(),
    ),
    **dict.fromkeys((zlib.crc32, zlib.adler32), _taking_apart(is_digest=True)),
}
