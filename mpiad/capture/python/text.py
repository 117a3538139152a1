"""Python's own ways to make text from numbers, to cut it up, to write it, and to read numbers from
it.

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
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.unknown import THROUGH_TEXT
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, storage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.lineage import A_NUMBER, TEXT
from mpiad.capture.memory.reach import is_opaque, reachable
from mpiad.capture.session import Call, Handler, Session
from mpiad.errors import user_site

# As for `round`, at most five decimals are a step on purpose, and more only tidy a number.
_COARSE_FORMAT = re.compile(r"\.[0-5][eEfFgG%]")
_GENERATED = (
    "This module's source has active data written into it, and a number in a text has no"
    " derivative.\nPass the data to the module's functions as arguments."
)
_PRINTING = ("__str__", "__repr__", "__format__")
_NUMPY_MAKERS = (
    np.array2string,
    np.array_str,
    np.array_repr,
    np.format_float_positional,
    np.format_float_scientific,
)


def _shown(session: Session, things: Iterable[Any], template: str = "") -> Lineage | None:
    """The lineage of a text that shows these things. `template` has their formats."""
    shadow, parts = session.shadow, list[Lineage | None]()
    for thing in things:
        if type(thing) in (int, str):
            parts.append(shadow.derived.about(thing))
        elif type(thing) in SCALAR_TYPES:
            parts.append(lineage.of_one(shadow, thing))
        elif _has_a_librarys_text(type(thing)):
            parts.append(lineage.of(session, [thing]))
    found = lineage.joined(parts)
    if (
        found
        and template
        and len(_COARSE_FORMAT.findall(template))
        >= sum(not part.is_coarse for part in parts if part)
    ):
        found.is_coarse = True
    return found


def _has_a_librarys_text(kind: type) -> bool:
    """Python's default shows no content, and the user's own method gives its result a lineage by
    itself.
    """
    methods = (
        getattr(kind, name)
        for name in _PRINTING
        if getattr(kind, name) is not getattr(object, name)
    )
    return not all(map(sources.is_instrumented, methods))


def _made(session: Session, result: Any, found: Lineage | None, given: Iterable[Any]) -> Any:
    if not found:
        return result
    if type(result) is str:  # As below, for the commonest case.
        return result if id(result) in map(id, given) else lineage.give(session, result, found)
    return lineage.pass_on(session, result, found, given)


def field(session: Session, thing: Any, text: str, spec: str) -> str:
    """`text` is the thing as a part of an f-string."""
    return text if text is thing else _made(session, text, _shown(session, [thing], spec), ())


def joined(session: Session, text: str, parts: tuple[Any, ...]) -> str:
    derived = session.shadow.derived
    return (
        _made(session, text, lineage.joined(map(derived.about, parts)), parts) if derived else text
    )


def operated(session: Session, name: str, a: str | bytes | PurePath, b: Any, result: Any) -> Any:
    """`result` is that of an operator on text."""
    if name.endswith("mod"):
        items = b if type(b) is tuple else b.values() if type(b) is dict else (b,)
        return _made(
            session, result, _shown(session, [a, *items], a if isinstance(a, str) else ""), (a, b)
        )
    if isinstance(result, PurePath) and (found := lineage.inherited(session, [a, b])):
        return lineage.give(session, result, found)
    return joined(session, result, (a, b)) if type(result) in TEXT else result


def item(session: Session, text: str, key: Any) -> str:
    found = session.shadow.derived.about(text)
    return _made(session, text[key], found and Lineage([found], repr(key)), [text])


def characters(session: Session, text: str) -> Iterator[str]:
    return (item(session, text, index) for index in range(len(text)))


def _make(session: Session, call: Call) -> Any:
    template = call.args[1] if call.function is format and call.args[1:] else ""
    return _made(session, call.run(), _shown(session, call.things, template), call.things)


def _format(session: Session, call: Call) -> Any:
    return _made(session, call.run(), _shown(session, call.things, call.args[0]), call.things)


def join(session: Session, call: Call, elements: Callable[[Any], Iterable[Any]]) -> Any:
    """`elements` iterates over the argument."""
    if len(call.args) != 2 or not isinstance(call.args[1], Iterable):
        return call.run()
    parts = tuple(elements(call.args[1]))
    return joined(session, call.function(call.args[0], parts), (call.args[0], *parts))


def _method(session: Session, call: Call) -> Any:
    derived = session.shadow.derived
    return _made(session, call.run(), lineage.joined(map(derived.about, call.things)), call.things)


def _compile(session: Session, call: Call) -> Any:
    found, code = lineage.inherited(session, call.args[:1]), call.run()
    return lineage.give(session, code, found) if found else code


def _print(session: Session, call: Call) -> None:
    stream = sys.stdout if call.kwargs.get("file") is None else call.kwargs["file"]
    if stream is sys.__stdout__ or not (found := _shown(session, call.args)):
        call.run()
    elif _is_users(stream):  # Its `write` gets strings that `print` makes.

        def write(piece: str) -> None:
            stream.write(
                lineage.give(session, "".join((piece, "")), found)
                if A_NUMBER.search(piece)
                else piece
            )

        call._replace(
            kwargs=call.kwargs
            | {"file": SimpleNamespace(write=write, flush=lambda: stream.flush())}
        ).run()
    else:
        call.run()
        storage.write_text(session, stream, found)


def _is_users(stream: Any) -> bool:
    return sources.is_instrumented(getattr(type(stream), "write", None))


def _write(session: Session, call: Call) -> Any:
    if call.function.__name__ == "writelines" and len(call.args) == 2:
        call = call._replace(args=(call.args[0], list(call.args[1])))
    result = call.run()
    _written(session, call.args[:1], call.args[1:])
    return result


def log(session: Session, call: Call) -> Any:
    """For a call of `logging` or `pprint`."""
    result = call.run()
    if isinstance(result, str):
        return _made(session, result, _shown(session, call.things), call.things)
    if result is None:
        _written(
            session, _streams_of(call), [thing for thing in call.things if not _is_an_outlet(thing)]
        )
    return result


def _is_an_outlet(thing: Any) -> bool:
    return isinstance(thing, logging.Logger | logging.LoggerAdapter | logging.Handler | io.IOBase)


def _streams_of(call: Call) -> Iterator[Any]:
    if call.function.__module__ == "pprint":
        yield next(filter(_is_an_outlet, call.things), sys.stdout)
        return
    logger = next(
        (getattr(x, "logger", x) for x in call.args[:1] if _is_an_outlet(x)), logging.root
    )
    while isinstance(logger, logging.Logger):
        yield from filter(None, (getattr(handler, "stream", None) for handler in logger.handlers))
        logger = logger.parent if logger.propagate else None


def _written(session: Session, streams: Iterable[Any], things: Iterable[Any]) -> None:
    if found := _shown(session, things):
        for stream in streams:
            inner = (
                [part for part in reachable([stream]) if isinstance(part, io.IOBase)]
                if _is_users(stream)
                else []
            )
            for each in (stream, *inner):
                storage.write_text(session, each, found)


def lines(session: Session, stream: io.IOBase) -> Any:
    """Something that iterates as the stream does."""
    is_named = storage.is_only_a_name(session, stream)
    found = lineage.joined(
        [storage.content(session, [stream]), None if is_named else lineage.of(session, [stream])]
    )
    if found is None:
        return stream
    return (
        lineage.pass_on(session, line, Lineage([found], number))
        for number, line in enumerate(stream)
    )


def loading(session: Session, path: str) -> None:
    """A module is about to run from this file."""
    if found := storage.content(session, [path]):
        session.tape.site = user_site()
        session.tape.refuse(lineage.value(session, found), _GENERATED)


def parsing(handler: Handler) -> Handler:
    """For a conversion, which may read numbers from text, or turn them into text."""

    def parse(session: Session, call: Call) -> Any:
        result = handler(session, call)
        sources = (
            [thing for thing in call.things if not lineage.is_inexact(thing)]
            if session.shadow.derived
            else ()
        )
        if not sources or not (
            found := lineage.inherited(session, filter(_may_be_parsed, sources))
        ):
            return result
        return converted(session, result, found, call)

    return parse


def _may_be_parsed(thing: Any) -> bool:
    """The user's own classes convert themselves, in code that is recorded."""
    methods = (
        getattr(type(thing), name, None)
        for name in ("__float__", "__complex__", "__int__", "__array__")
    )
    return not any(map(sources.is_instrumented, methods))


def converted(session: Session, result: Any, found: Lineage, call: Call) -> Any:
    session.tape.site = call.site
    if any(result is thing for thing in call.things):
        return result
    if type(result) in SCALAR_TYPES or (isinstance(result, ndarray) and lineage.is_numeric(result)):
        return lineage.doubt(session, result, found, THROUGH_TEXT)
    if session.keeps_guards and not isinstance(result, TEXT):
        session.unguardable([lineage.value(session, found)])
    return lineage.pass_on(session, result, found, reachable(call.things, with_exact=True))


def communicate(handler: Handler, session: Session, call: Call) -> Any:
    """For a call of mpi4py.

    A receiver cannot tell what a text was made from, so it asks once the function has run.
    """
    name, shadow = getattr(call.function, "__name__", ""), session.shadow
    is_pickled, things = name[:1].islower(), (call.things if call.kwargs else call.args)[1:]
    for thing in (
        reachable(things, through_functions=False, with_exact=True) if shadow.derived else ()
    ):
        if (_is_raw(thing) or isinstance(thing, TEXT)) and (found := lineage.own(shadow, thing)):
            is_named = is_pickled and isinstance(thing, TEXT)
            storage.send(session, storage.checksum(thing) if is_named else storage.BUFFERS, found)
            if "write" in name.lower():  # It is a file's.
                storage.write_elsewhere(session, found)
    result = handler(session, call)
    if not is_pickled:
        for buffer in _raw_buffers(things):
            if not name.lower().endswith("send") and not lineage.own(shadow, buffer):
                lineage.give(session, buffer, storage.received(session, storage.BUFFERS))
    elif not (lineage.is_inexact(result) or isinstance(result, int | None)):
        _received(session, result)
    return result


_MAY_HOLD_BYTES = frozenset({list, tuple, ndarray, bytearray})


def _raw_buffers(things: Iterable[Any]) -> list[Any]:
    found = []
    for thing in things:
        if (kind := type(thing)) not in _MAY_HOLD_BYTES or (
            kind is ndarray and thing.dtype.kind in "fc"
        ):
            continue
        if kind is list or kind is tuple:
            found += _raw_buffers(thing)
        elif _is_raw(thing):
            found.append(thing)
    return found


def _is_raw(thing: Any) -> bool:
    if type(thing) is ndarray:
        return thing.dtype.kind in "SU" or thing.dtype.char in "bB"
    return type(thing) is bytearray


def _received(session: Session, result: Any) -> None:
    if is_opaque(result) and type(result).__module__.startswith("mpi4py"):
        return
    if type(result) in (list, tuple) and all(
        type(x) is ndarray and x.dtype.kind in "fc" for x in result
    ):
        return
    for thing in reachable([result], through_functions=False, with_exact=True):
        if _is_raw(thing):
            lineage.give(session, thing, storage.received(session, storage.BUFFERS))
        elif type(thing) is bytes or (type(thing) is str and any(map(str.isdigit, thing))):
            lineage.give(session, thing, storage.received(session, storage.checksum(thing)))


def _methods(kind: type, *names: str) -> Iterator[Any]:
    for name in names:
        with contextlib.suppress(KeyError):
            yield vars(kind)[name]


_OF_TEXT = """
    capitalize casefold center encode expandtabs ljust lower lstrip partition removeprefix removesuffix replace rjust
    rpartition rsplit rstrip split splitlines strip swapcase title translate upper zfill __add__ __getitem__
"""
# They run as they are in any thread, and record nothing.
HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys((str, repr, ascii, format, hex, oct, bin, *_NUMPY_MAKERS), _make),
    **dict.fromkeys(_methods(str, *_OF_TEXT.split()), _method),
    **dict.fromkeys((str.format, str.format_map, str.__mod__), _format),
    **dict.fromkeys(
        (f for kind in (io.TextIOWrapper, io.StringIO) for f in _methods(kind, "write")), _write
    ),
    io.IOBase.writelines: _write,
    compile: _compile,
    print: _print,
}
