"""Threads that were already running the user's code, uninstrumented, when the function began.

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
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from numpy import ndarray

from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.identities import Identities
from mpiad.capture.memory.reach import nested_code, reachable
from mpiad.capture.session import Session
from mpiad.errors import Site
from mpiad.runtime import backend
from mpiad.trace.tape import Value
from mpiad.typing import UserFunction

PACKAGES = {"threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing"}
_FILLING = {"fill", "copyto", "at", "sort", "out"}
_MADE = (
    "it may come from the thread {!r}, "
    "which was started before the function and can reach active data.\n"
    "mpiad records only the thread that called it, so do the work there."
)
_UNSEEN = (
    "The thread {!r} was started before the function, can reach active data, "
    "and has stored numbers meanwhile.\n"
    "mpiad records only the thread that called it, so do the work there."
)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


class _Accesses(NamedTuple):
    """What a code object, and those nested in it, may do."""

    names: frozenset[str]  # The globals and attributes that it mentions.
    stored: frozenset[str]  # Those that it assigns to, and the cells.
    writes_to_arrays: bool


class _Contents(NamedTuple):
    """The state of an array, in memory and on the tape."""

    checksum: int
    cause: Value | None


class _Thread:
    def __init__(self, name: str, frames: list[FrameType]) -> None:
        self.name = name
        self.frames = frames
        self.reached: Lineage | None = None  # The tracked data that has been within its reach.
        self.seen = Identities[_Contents | None]()  # All that has been. Only arrays have contents.


class _Threads(dict[int, _Thread]):
    """The threads that are watched, by their identifiers."""


def begin(session: Session) -> None:
    """Find the threads that are running the user's code, and note what they can reach."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in _other_frames(session).items():
        # The verifier's ranks are threads, and share nothing.
        if not backend.current.may_share_process and (frames := _unseen(frame)):
            thread = session.kept(_Threads)[ident] = _Thread(names.get(ident, ""), frames)
            _remember(session, thread, _within_reach(frames))


def _other_frames(session: Session) -> dict[int, FrameType]:
    """The current frame of each other thread.

    The recording's own would make a cycle, which would keep all that its callers hold.
    """
    frames = sys._current_frames()
    frames.pop(session.thread, None)
    return frames


def are_any(session: Session) -> bool:
    return bool(session.kept(_Threads))


def synchronising(
    session: Session, called: UserFunction, bound: tuple[object, ...], site: Site
) -> UserFunction:
    """What to call in place of a function that may hand data to another thread, or wait for one."""

    def synchronise(*args: object, **kwargs: object) -> object:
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
    """Refuse the recording if a thread has stored numbers since the function last synchronised.

    The function may have polled for a result, and taken it with no call in between.
    """
    for thread, frames in _running(session):
        stored = {id(thing) for thing, is_stored in _named(frames) if is_stored}
        made = _made(session, thread, frames, [], only_changed=True)
        is_fetchable = any(id(thing) in stored or id(thing) in thread.seen for thing in made)
        if is_fetchable and thread.reached:
            code = frames[0].f_code
            session.tape.site = Site(code.co_filename, code.co_firstlineno)
            session.tape.refuse(lineage.value(session, thread.reached), _UNSEEN.format(thread.name))


def _running(session: Session) -> Iterator[tuple[_Thread, list[FrameType]]]:
    """Each watched thread with its frames.

    A thread that has ended keeps its last ones, since what it left may still be fetched.
    """
    frames = _other_frames(session)
    for ident, thread in session.kept(_Threads).items():
        thread.frames = _unseen(frames.get(ident)) or thread.frames
        yield thread, thread.frames


def _unseen(frame: FrameType | None) -> list[FrameType]:
    """The frames on a stack that run the user's code uninstrumented."""
    frames = []
    while frame:
        if sources.is_unseen(frame.f_code):
            frames.append(frame)
        frame = frame.f_back
    return frames


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> _Accesses:
    codes = list(nested_code(code))
    steps = [step for inner in codes for step in dis.get_instructions(inner)]
    names = frozenset(name for inner in codes for name in inner.co_names)
    stored = frozenset(step.argval for step in steps if step.opname in _STORES)
    tuples = (x for inner in codes for x in inner.co_consts if type(x) is tuple)
    keywords = {name for constant in tuples for name in constant if type(name) is str}
    writes = any(map(_may_write_to_an_array, steps)) or not _FILLING.isdisjoint(names | keywords)
    return _Accesses(names, stored, writes)


def _may_write_to_an_array(step: dis.Instruction) -> bool:
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_in_place or step.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _within_reach(frames: list[FrameType]) -> Iterator[object]:
    return reachable([thing for thing, _ in _named(frames)], through_functions=False)


def _named(frames: list[FrameType]) -> Iterator[tuple[object, bool]]:
    """What the frames can get at, and whether their code assigns to its name."""
    for frame in frames:
        code = _read(frame.f_code)
        seen: set[int] = set()
        scope = {name: frame.f_globals[name] for name in code.names if name in frame.f_globals}
        if frame.f_locals is not frame.f_globals:
            scope |= dict(frame.f_locals)
        pending = list(scope.items())
        while pending:
            name, thing = pending.pop()
            if not _is_a_namespace(thing):
                yield thing, name in code.stored
            elif id(thing) not in seen:
                seen.add(id(thing))
                attributes = list(vars(thing).items())
                pending += [(key, part) for key, part in attributes if key in code.names]


def _is_a_namespace(thing: object) -> bool:
    """Whether only the attributes that the code mentions count.

    A library's object may use any of its own.
    """
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(type(thing).__module__)
    is_a_bag = type(thing).__name__ in ("SimpleNamespace", "Namespace")
    is_plain = (sources.is_users_module(module) or is_a_bag) and hasattr(thing, "__dict__")
    return is_plain and not isinstance(thing, queue.Queue | ndarray | list | dict)


def _look(session: Session, thread: _Thread, frames: list[FrameType]) -> list[object]:
    """What is within the thread's reach. The tracked data among it is noted."""
    things = list(_within_reach(frames))
    parts = [lineage.of_one(session.shadow, thing) for thing in things]
    if any(parts):
        thread.reached = lineage.joined([thread.reached, *parts])
    return things


def _made(
    session: Session,
    thread: _Thread,
    frames: list[FrameType],
    arrived: list[object],
    only_changed: bool = False,
) -> list[object]:
    """The numbers and arrays that the thread may have computed from tracked data."""
    _look(session, thread, frames)
    if not thread.reached:
        return []
    writes = not only_changed and any(_read(frame.f_code).writes_to_arrays for frame in frames)
    # A number under a name that the thread only reads is the function's own.
    roots = [x for x, is_stored in _named(frames) if is_stored or type(x) not in SCALAR_TYPES]
    made: list[object] = []
    for thing in filter(lineage.is_inexact, reachable([*roots, *arrived], through_functions=False)):
        before = thread.seen.about(thing)
        if not isinstance(thing, ndarray):
            is_made = id(thing) not in thread.seen and not session.shadow.knows(thing)
        elif session.shadow.knows(thing):
            # The thread has written to it if its bytes have changed, and nothing was recorded.
            now = _contents(session, thing)
            is_made = before is not None and before.cause is now.cause and before != now
            thread.seen.note(thing, now)
        elif before is None:
            is_made = True
        else:
            is_made = thing.flags.writeable and (
                writes or before.checksum != _contents(session, thing).checksum
            )
        if is_made:
            made.append(thing)
    return made


def _contents(session: Session, array: ndarray) -> _Contents:
    return _Contents(zlib.crc32(array.tobytes()), session.shadow.cause(array))


def _remember(session: Session, thread: _Thread, things: Iterable[object]) -> None:
    for thing in things:
        if isinstance(thing, ndarray) and lineage.is_inexact(thing):
            thread.seen.note(thing, _contents(session, thing))
        else:
            thread.seen.note(thing, None)
