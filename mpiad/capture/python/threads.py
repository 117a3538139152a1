"""Threads that were already running the user's code when the function began.

That code is not instrumented.

Such a thread can get at what its frames name: their variables, and the attributes that their code
mentions. Each time that the function synchronises with other threads, this is searched. Once
tracked data has been within a thread's reach, whatever is new there, or may have been written, is
lost. A thread that only logs or saves what it is given, or only supplies passive data, does no
harm.
"""

import dis
import functools
import queue
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from numpy import ndarray

from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.identities import Identities
from mpiad.capture.memory.reach import reachable
from mpiad.capture.session import Session
from mpiad.errors import Site
from mpiad.runtime import backend
from mpiad.trace.tape import Value

PACKAGES = {"threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing"}
_FILLING = {"fill", "copyto", "at", "sort", "out"}
_MADE = (
    "it may come from the thread {!r}, which was started before the function and can reach active"
    " data.\nmpiad records only the thread that called it, so do the work there."
)
_UNSEEN = (
    "The thread {!r} was started before the function, can reach active data, and has stored numbers"
    " meanwhile.\nmpiad records only the thread that called it, so do the work there."
)


class _Code(NamedTuple):
    names: frozenset[str]
    stored: frozenset[str]
    writes_to_arrays: bool


class _Thread:
    def __init__(self, name: str, frames: list[FrameType]) -> None:
        self.name, self.frames = name, frames
        self.reached: Lineage | None = None
        # What has been within its reach. For an array, its checksum and its value.
        self.seen = Identities[Any]()


class _Threads(dict[int, _Thread]):
    pass


def begin(session: Session) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in _other_frames(session).items():
        # The verifier's ranks are threads, and share nothing.
        if not backend.model and (frames := _unseen(frame)):
            thread = session.kept(_Threads)[ident] = _Thread(names.get(ident, ""), frames)
            _remember(
                session,
                thread,
                reachable([thing for thing, _ in _named(frames)], through_functions=False),
            )


def _other_frames(session: Session) -> dict[int, FrameType]:
    """With the recording's own they would be in a cycle, and keep all that its callers hold."""
    frames = sys._current_frames()
    frames.pop(session.thread, None)
    return frames


def are_any(session: Session) -> bool:
    return bool(session.kept(_Threads))


def synchronising(
    session: Session, called: Callable[..., Any], bound: tuple[Any, ...], site: Site
) -> Any:
    """What to call in place of a function that may hand data to another thread, or wait for one."""

    def synchronise(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        for thread, frames in _running(session):
            things = _look(session, thread, frames)
            if any(thing is channel for thing in things for channel in bound):
                thread.reached = lineage.joined([thread.reached, lineage.of(session, given)])
                _remember(session, thread, reachable(given, through_functions=False))
                _remember(session, thread, bound)
        result = called(*args, **kwargs)
        session.tape.site = site
        for thread, frames in _running(session):
            arrived = [result] if any(id(channel) in thread.seen for channel in bound) else []
            for thing in _made(session, thread, frames, arrived):
                assert thread.reached
                lineage.doubt(session, thing, thread.reached, _MADE.format(thread.name))
                _remember(session, thread, [thing])
        return result

    return synchronise


def end(session: Session) -> None:
    """The function may have polled for a result, and taken it with no call in between."""
    for thread, frames in _running(session):
        stored = {id(thing) for thing, is_stored in _named(frames) if is_stored}
        made = _made(session, thread, frames, [], only_changed=True)
        if (
            any(id(thing) in stored or id(thing) in thread.seen for thing in made)
            and thread.reached
        ):
            session.tape.site = Site(frames[0].f_code.co_filename, frames[0].f_code.co_firstlineno)
            session.tape.refuse(lineage.value(session, thread.reached), _UNSEEN.format(thread.name))


def _running(session: Session) -> Iterator[tuple[_Thread, list[FrameType]]]:
    """One that has ended has no frames, but what it left may still be fetched."""
    frames = _other_frames(session)
    for ident, thread in session.kept(_Threads).items():
        thread.frames = _unseen(frames.get(ident)) or thread.frames
        yield thread, thread.frames


def _unseen(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames += [frame] if sources.is_unseen(frame.f_code) else []
        frame = frame.f_back
    return frames


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> _Code:
    inner = [_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = list(dis.get_instructions(code))
    stored = {
        step.argval
        for step in steps
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
    }
    keywords = {
        name
        for constant in code.co_consts
        if type(constant) is tuple
        for name in constant
        if type(name) is str
    }
    writes = any(
        step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )
    return _Code(
        frozenset(code.co_names).union(*(each.names for each in inner)),
        frozenset(stored).union(*(each.stored for each in inner)),
        writes
        or not _FILLING.isdisjoint({*code.co_names, *keywords})
        or any(each.writes_to_arrays for each in inner),
    )


def _named(frames: list[FrameType]) -> Iterator[tuple[Any, bool]]:
    """What the frames can get at, and whether their code assigns to its name."""
    for frame in frames:
        code, seen = _read(frame.f_code), set[int]()
        scope = {name: frame.f_globals[name] for name in code.names if name in frame.f_globals}
        pending = list(
            (scope if frame.f_locals is frame.f_globals else scope | dict(frame.f_locals)).items()
        )
        while pending:
            name, thing = pending.pop()
            if not _is_a_namespace(thing):
                yield thing, name in code.stored
            elif id(thing) not in seen:
                seen.add(id(thing))
                pending += [
                    (key, part) for key, part in list(vars(thing).items()) if key in code.names
                ]


def _is_a_namespace(thing: Any) -> bool:
    """Whether only the attributes that the code mentions count.

    A library's object may use any of its own.
    """
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(type(thing).__module__)
    is_plain = sources.is_users_module(module) or type(thing).__name__ in (
        "SimpleNamespace",
        "Namespace",
    )
    return (
        is_plain
        and hasattr(thing, "__dict__")
        and not isinstance(thing, queue.Queue | ndarray | list | dict)
    )


def _look(session: Session, thread: _Thread, frames: list[FrameType]) -> list[Any]:
    """What is within the thread's reach. The tracked data among it is noted."""
    things = list(reachable([thing for thing, _ in _named(frames)], through_functions=False))
    parts = [lineage.of_one(session.shadow, thing) for thing in things]
    thread.reached = lineage.joined([thread.reached, *parts]) if any(parts) else thread.reached
    return things


def _made(
    session: Session,
    thread: _Thread,
    frames: list[FrameType],
    arrived: list[Any],
    only_changed: bool = False,
) -> list[Any]:
    """The numbers and arrays that the thread may have computed from tracked data."""
    _look(session, thread, frames)
    if not thread.reached:
        return []
    writes = not only_changed and any(_read(frame.f_code).writes_to_arrays for frame in frames)
    # A number under a name that the thread only reads is the function's own.
    roots = [
        thing for thing, is_stored in _named(frames) if is_stored or type(thing) not in SCALAR_TYPES
    ]
    made = []
    for thing in filter(lineage.is_inexact, reachable([*roots, *arrived], through_functions=False)):
        before = thread.seen.get(id(thing))
        if not isinstance(thing, ndarray):
            is_made = before is None and not session.shadow.knows(thing)
        elif session.shadow.knows(thing):  # Its bytes have changed, and nothing was recorded.
            state = _state(session, thing)
            is_made = before is not None and before[1][1] is state[1] and before[1][0] != state[0]
            thread.seen.note(thing, state)
        else:
            is_made = before is None or (
                thing.flags.writeable and (writes or before[1][0] != _state(session, thing)[0])
            )
        made += [thing] if is_made else []
    return made


def _state(session: Session, array: ndarray) -> tuple[int, Value | None]:
    return zlib.crc32(array.tobytes()), session.shadow.cause(array)


def _remember(session: Session, thread: _Thread, things: Iterable[Any]) -> None:
    for thing in things:
        is_array = isinstance(thing, ndarray) and lineage.is_inexact(thing)
        thread.seen.note(thing, _state(session, thing) if is_array else None)
