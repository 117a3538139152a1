"""Python's own ways to make text from numbers, to cut it up, to write it, and to parse it.

Making and writing text only hands on a lineage. Libraries' ways go through `unknown`.
"""

import contextlib
import io
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.losing import THROUGH_TEXT
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, storage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.lineage import A_NUMBER, TEXT
from mpiad.capture.memory.reach import is_opaque, reachable
from mpiad.capture.session import Call, Handler, Session
from mpiad.errors import user_site

T = TypeVar("T")

# As for `round`, at most five decimals are a step on purpose, and more only tidy a number.
_COARSE_FORMAT = re.compile(r"\.[0-5][eEfFgG%]")
_GENERATED = (
    "This module's source has active data written into it, "
    "and a number in a text has no derivative.\n"
    "Pass the data to the module's functions as arguments."
)
_MAY_HOLD_BYTES = frozenset({list, tuple, ndarray, bytearray})
_PRINTING = ("__str__", "__repr__", "__format__")
_NUMPY_MAKERS = (
    np.array2string,
    np.array_str,
    np.array_repr,
    np.format_float_positional,
    np.format_float_scientific,
)


def _shown(session: Session, things: Iterable[object], template: str = "") -> Lineage | None:
    """The lineage of a text that shows these things. `template` has their formats."""
    shadow = session.shadow
    parts: list[Lineage | None] = []
    for thing in things:
        if type(thing) in (int, str):
            parts.append(shadow.derived.about(thing))
        elif type(thing) in SCALAR_TYPES:
            parts.append(lineage.of_one(shadow, thing))
        elif _has_a_librarys_text(type(thing)):
            parts.append(lineage.of(session, [thing]))
    found = lineage.joined(parts)
    if found and template:
        precise = sum(not part.is_coarse for part in parts if part)
        if len(_COARSE_FORMAT.findall(template)) >= precise:
            found.is_coarse = True
    return found


def _has_a_librarys_text(kind: type) -> bool:
    """Whether code that is not instrumented may show what the class's objects hold.

    Python's default shows no content, and the user's own method gives its result a lineage by
    itself.
    """
    names = (name for name in _PRINTING if getattr(kind, name) is not getattr(object, name))
    return not all(sources.is_instrumented(getattr(kind, name)) for name in names)


def _made(session: Session, result: T, found: Lineage | None, given: Iterable[object]) -> T:
    """Give the lineage, if there is one, to what is new in the result."""
    if not found:
        return result
    if type(result) is str:  # As below, for the commonest case.
        return result if id(result) in map(id, given) else lineage.give(session, result, found)
    return lineage.pass_on(session, result, found, given)


def field(session: Session, thing: object, text: str, spec: str) -> str:
    """Note that `text` is the thing as a part of an f-string."""
    return text if text is thing else _made(session, text, _shown(session, [thing], spec), ())


def joined(session: Session, text: str, parts: tuple[object, ...]) -> str:
    derived = session.shadow.derived
    if not derived:
        return text
    return _made(session, text, lineage.joined(map(derived.about, parts)), parts)


def operated(
    session: Session, name: str, a: str | bytes | PurePath, b: object, result: Any
) -> object:
    """Hand on the operands' lineage to the result of an operator on text."""
    if name.endswith("mod"):
        items = b if type(b) is tuple else (b,)
        if type(b) is dict:
            items = tuple(b.values())
        template = a if isinstance(a, str) else ""
        return _made(session, result, _shown(session, [a, *items], template), (a, b))
    if isinstance(result, PurePath) and (found := lineage.inherited(session, [a, b])):
        return lineage.give(session, result, found)
    return joined(session, result, (a, b)) if type(result) in TEXT else result


def item(session: Session, text: str, key: int | slice) -> str:
    found = session.shadow.derived.about(text)
    return _made(session, text[key], found and Lineage([found], repr(key)), [text])


def characters(session: Session, text: str) -> Iterator[str]:
    return (item(session, text, index) for index in range(len(text)))


def _make(session: Session, call: Call) -> object:
    template = call.args[1] if call.function is format and call.args[1:] else ""
    return _made(session, call.run(), _shown(session, call.things, template), call.things)


def _format(session: Session, call: Call) -> object:
    return _made(session, call.run(), _shown(session, call.things, call.args[0]), call.things)


def join(session: Session, call: Call, elements: Callable[[object], Iterable[object]]) -> object:
    """The handler of `str.join`, given a function that iterates over its argument."""
    if len(call.args) != 2 or not isinstance(call.args[1], Iterable):
        return call.run()
    parts = tuple(elements(call.args[1]))
    return joined(session, call.function(call.args[0], parts), (call.args[0], *parts))


def _method(session: Session, call: Call) -> object:
    derived = session.shadow.derived
    return _made(session, call.run(), lineage.joined(map(derived.about, call.things)), call.things)


def _compile(session: Session, call: Call) -> object:
    found = lineage.inherited(session, call.args[:1])
    code = call.run()
    return lineage.give(session, code, found) if found else code


def _print(session: Session, call: Call) -> None:
    stream = sys.stdout if call.kwargs.get("file") is None else call.kwargs["file"]
    if stream is sys.__stdout__ or not (found := _shown(session, call.args)):
        call.run()
    elif _is_users(stream):  # Its `write` gets strings that `print` makes.

        def write(part: str) -> None:
            if A_NUMBER.search(part):
                part = lineage.give(session, "".join((part, "")), found)
            stream.write(part)

        proxy = SimpleNamespace(write=write, flush=lambda: stream.flush())
        call._replace(kwargs=call.kwargs | {"file": proxy}).run()
    else:
        call.run()
        storage.write_text(session, stream, found)


def _is_users(stream: object) -> bool:
    return sources.is_instrumented(getattr(type(stream), "write", None))


def _write(session: Session, call: Call) -> object:
    if call.function.__name__ == "writelines" and len(call.args) == 2:
        call = call._replace(args=(call.args[0], list(call.args[1])))
    result = call.run()
    _written(session, call.args[:1], call.args[1:])
    return result


def log(session: Session, call: Call) -> object:
    """The handler of the functions of `logging` and `pprint`."""
    result = call.run()
    if isinstance(result, str):
        return _made(session, result, _shown(session, call.things), call.things)
    if result is None:
        shown = [thing for thing in call.things if not _is_an_outlet(thing)]
        _written(session, _streams_of(call), shown)
    return result


def _is_an_outlet(thing: object) -> bool:
    return isinstance(thing, logging.Logger | logging.LoggerAdapter | logging.Handler | io.IOBase)


def _streams_of(call: Call) -> Iterator[object]:
    if call.function.__module__ == "pprint":
        yield next(filter(_is_an_outlet, call.things), sys.stdout)
        return
    given = (getattr(x, "logger", x) for x in call.args[:1] if _is_an_outlet(x))
    logger = next(given, logging.root)
    while isinstance(logger, logging.Logger):
        yield from filter(None, (getattr(handler, "stream", None) for handler in logger.handlers))
        logger = logger.parent if logger.propagate else None


def _written(session: Session, streams: Iterable[object], things: Iterable[object]) -> None:
    if found := _shown(session, things):
        for stream in streams:
            parts = reachable([stream]) if _is_users(stream) else ()
            inner = [part for part in parts if isinstance(part, io.IOBase)]
            for each in (stream, *inner):
                storage.write_text(session, each, found)


def lines(session: Session, stream: io.IOBase) -> Iterable[object]:
    """Something that iterates as the stream does."""
    is_named = storage.is_only_a_name(session, stream)
    in_file = storage.content(session, [stream])
    found = lineage.joined([in_file, None if is_named else lineage.of(session, [stream])])
    if found is None:
        return stream
    numbered = enumerate(stream)
    return (lineage.pass_on(session, line, Lineage([found], number)) for number, line in numbered)


def loading(session: Session, path: str) -> None:
    """Refuse a module that is about to run from this file, if active data was written there."""
    if found := storage.content(session, [path]):
        session.tape.site = user_site()
        session.tape.refuse(lineage.value(session, found), _GENERATED)


def parsing(handler: Handler) -> Handler:
    """Wrap the handler of a conversion, which may read numbers from text, or make text of them."""

    def parse(session: Session, call: Call) -> object:
        result = handler(session, call)
        if not session.shadow.derived:
            return result
        exact = [thing for thing in call.things if not lineage.is_inexact(thing)]
        found = lineage.inherited(session, filter(_may_be_parsed, exact)) if exact else None
        return converted(session, result, found, call) if found else result

    return parse


def _may_be_parsed(thing: object) -> bool:
    """Whether a conversion runs unseen. The user's own classes convert themselves."""
    names = ("__float__", "__complex__", "__int__", "__array__")
    return not any(sources.is_instrumented(getattr(type(thing), name, None)) for name in names)


def converted(session: Session, result: object, found: Lineage, call: Call) -> object:
    """Note that a call has converted text or integers with this lineage."""
    session.tape.site = call.site
    if any(result is thing for thing in call.things):
        return result
    if type(result) in SCALAR_TYPES or (isinstance(result, ndarray) and lineage.is_numeric(result)):
        return lineage.doubt(session, result, found, THROUGH_TEXT)
    if session.keeps_guards and not isinstance(result, TEXT):
        session.unguardable([lineage.value(session, found)])
    return lineage.pass_on(session, result, found, reachable(call.things, with_exact=True))


def communicate(handler: Handler, session: Session, call: Call) -> object:
    """Run the handler of a call of mpi4py, and follow the text in its messages.

    A receiver cannot tell what a text was made from, so it asks once the function has run.
    """
    name = getattr(call.function, "__name__", "")
    shadow = session.shadow
    is_pickled = name[:1].islower()
    things = (call.things if call.kwargs else call.args)[1:]
    if shadow.derived:
        _sent(session, things, name)
    result = handler(session, call)
    if not is_pickled:
        for buffer in () if name.lower().endswith("send") else _raw_buffers(things):
            if not lineage.own(shadow, buffer):
                lineage.give(session, buffer, storage.received(session, storage.BUFFERS))
    elif not (lineage.is_inexact(result) or isinstance(result, int | None)):
        _received(session, result)
    return result


def _sent(session: Session, things: Iterable[object], name: str) -> None:
    """Note the text with a lineage that the call with this name is given."""
    for thing in reachable(things, through_functions=False, with_exact=True):
        is_text = isinstance(thing, TEXT)
        if (is_text or _is_raw(thing)) and (found := lineage.own(session.shadow, thing)):
            is_pickled = is_text and name[:1].islower()
            storage.send(session, storage.checksum(thing) if is_pickled else storage.BUFFERS, found)
            if "write" in name.lower():  # It is a file's.
                storage.write_elsewhere(session, found)


def _raw_buffers(things: Iterable[Any]) -> list[object]:
    found = []
    for thing in things:
        kind = type(thing)
        if kind not in _MAY_HOLD_BYTES or (kind is ndarray and thing.dtype.kind in "fc"):
            continue
        if kind is list or kind is tuple:
            found += _raw_buffers(thing)
        elif _is_raw(thing):
            found.append(thing)
    return found


def _is_raw(thing: object) -> bool:
    if type(thing) is ndarray:
        return thing.dtype.kind in "SU" or thing.dtype.char in "bB"
    return type(thing) is bytearray


def _received(session: Session, result: Any) -> None:
    if is_opaque(result) and str(type(result).__module__).startswith("mpi4py"):
        return
    is_a_sequence = type(result) in (list, tuple)
    if is_a_sequence and all(type(x) is ndarray and x.dtype.kind in "fc" for x in result):
        return
    for thing in reachable([result], through_functions=False, with_exact=True):
        if _is_raw(thing):
            lineage.give(session, thing, storage.received(session, storage.BUFFERS))
        elif type(thing) is bytes or (type(thing) is str and any(map(str.isdigit, thing))):
            lineage.give(session, thing, storage.received(session, storage.checksum(thing)))


def _methods(kind: type, *names: str) -> Iterator[object]:
    for name in names:
        with contextlib.suppress(KeyError):
            yield vars(kind)[name]


_OF_TEXT = """
    capitalize casefold center encode expandtabs ljust lower lstrip partition removeprefix
    removesuffix replace rjust rpartition rsplit rstrip split splitlines strip swapcase title
    translate upper zfill __add__ __getitem__
"""
_WRITERS = (*_methods(io.TextIOWrapper, "write"), *_methods(io.StringIO, "write"))
# They run as they are in any thread, and record nothing.
HANDLERS: dict[object, Handler] = {
    **dict.fromkeys((str, repr, ascii, format, hex, oct, bin, *_NUMPY_MAKERS), _make),
    **dict.fromkeys(_methods(str, *_OF_TEXT.split()), _method),
    **dict.fromkeys((str.format, str.format_map, str.__mod__), _format),
    **dict.fromkeys(_WRITERS, _write),
    io.IOBase.writelines: _write,
    compile: _compile,
    print: _print,
}
