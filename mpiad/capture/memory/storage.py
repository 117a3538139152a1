"""Tracked data that has left for a file, a library or another rank as text, and may come back.

Each rank keeps a ledger of what it has written, by the name of the *place*. A read gets the lineage
of what this rank wrote there before. If the file is new, the read also gets a *question*, an empty
lineage that `link` answers once the function has run: did another rank write active data there
earlier?
"""

import bisect
import contextlib
import io
import math
import operator
import os
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

from numpy import ndarray

from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import origin
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.reach import reachable
from mpiad.capture.session import Session
from mpiad.runtime.group import Group
from mpiad.trace.tape import Value

# Places other than a file's path or a message's checksum.
ANY_FILE = "any file"
BUFFERS = "raw messages"
_UNKNOWN_FILE = "a file that mpiad has no name for"

_Path = str | os.PathLike[str]
_CLOCK_SLACK_SECONDS = 1
# Where open files and the arrays in them have their path.
_PATH_ATTRIBUTES = tuple(map(operator.attrgetter, ("filename", "file.filename", "name")))
_ADDED_SUFFIXES = ("", ".npy", ".npz", ".mat", ".mtx")


class _Question(Lineage):
    """Stands for what other ranks have written to a place before a time."""

    __slots__ = ("place", "time")

    def __init__(self, place: str, time: float) -> None:
        super().__init__([])
        self.place, self.time = place, time


class _Ledger(dict[str, list[tuple[float, Lineage]]]):
    """The writes to each place: the time of each, and the lineage of all writes up to it."""

    def add(self, place: str, made_from: Lineage) -> None:
        writes = self.setdefault(place, [])
        writes.append((time.time(), Lineage([writes[-1][1], made_from]) if writes else made_from))

    def before(self, place: str, moment: float = math.inf) -> Lineage | None:
        writes = self.get(place, [])
        count = bisect.bisect(writes, moment, key=operator.itemgetter(0))
        return writes[count - 1][1] if count else None


def link(session: Session, group: Group) -> None:
    """Complete the lineages on the tape with what the other ranks have written.

    All ranks of the group call this. What a rank wrote may have come from a third, so an answer can
    raise more questions.
    """
    ledger = session.kept(_Ledger)
    answered: set[Lineage] = set()
    while True:
        questions = [
            q for q in lineage.connect(session) if isinstance(q, _Question) and q not in answered
        ]
        asked = group.gather(_latest((question.place, question.time) for question in questions))
        if not any(asked):
            return
        elsewhere = (theirs for rank, theirs in enumerate(asked) if rank != group.rank)
        others = _latest(pair for theirs in elsewhere for pair in theirs.items())
        written: dict[str, list[Lineage]] = {}
        for place, moment in others.items():
            if found := ledger.before(place, moment):
                written[place] = [found]
        places = sorted(set[str]().union(*group.gather(set(written))))
        answers = {place: Lineage([*written.get(place, ())]) for place in places}
        session.log.shared += [lineage.node(session, answer) for answer in answers.values()]
        for question in questions:
            question.parts += filter(None, [answers.get(question.place)])
        answered.update(questions)


def _latest(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The latest of the times for each place."""
    return dict(sorted(times, key=operator.itemgetter(1)))


def escape(session: Session, place: str, causes: list[Value]) -> None:
    """Note that tracked data has gone to a package, or to "storage".

    Either may put it in a file of its own choice.
    """
    if causes:
        _keep(session, place, causes)
        if place not in sys.stdlib_module_names:
            write_elsewhere(session, Lineage([*causes]))


def _keep(session: Session, place: str, causes: list[Value]) -> None:
    earlier = filter(None, [session.escaped.get(place)])
    session.escaped[place] = session.shadow.depend([*causes, *earlier])


def _write(session: Session, places: Sequence[str], made_from: Lineage) -> None:
    for place in (*places, ANY_FILE) if places else ():
        session.kept(_Ledger).add(place, made_from)


def write_elsewhere(session: Session, made_from: Lineage) -> None:
    """Note a write that may have gone to any file that is new."""
    _write(session, [_UNKNOWN_FILE], made_from)


def save(
    session: Session,
    things: Sequence[object],
    fetched: Sequence[Value] = (),
    *,
    is_sure: bool = True,
) -> None:
    """Note that a call has written the things, and what it `fetched`, to the files among them.

    Streams count as files. Unless it `is_sure` to have written, a call that names no file has not.
    """
    causes = session.causes(things)
    data = [thing for thing in things if not (lineage.is_textual(thing) and _saved_files([thing]))]
    made_from = lineage.joined([*causes, *fetched, lineage.inherited(session, data)])
    if not made_from:
        return
    parts = reachable(things, through_functions=False)
    streams = [part for part in parts if isinstance(part, io.IOBase)]
    places = _saved_files([*things, *streams])
    if causes and (is_sure or places):
        _keep(session, "storage", causes)
    for stream in streams:
        if causes and isinstance(stream, io.BytesIO):
            session.lose(stream, causes, "")
        else:
            write_text(session, stream, made_from)
    if (is_sure and not places and not streams) or _has_a_folder(things):
        places.append(_UNKNOWN_FILE)
    _write(session, places, made_from)


def write_text(session: Session, stream: object, made_from: Lineage) -> None:
    """Note that text has been written to a stream. This leaves the tape as it is."""
    name = getattr(stream, "name", "<")
    if places := _saved_files([stream]):
        _write(session, places, made_from)
    elif stream is not sys.__stdout__ and stream is not sys.__stderr__:
        lineage.give(session, stream, made_from)
        if not str(name).startswith("<"):  # It was opened by descriptor, or in another folder.
            write_elsewhere(session, made_from)


def run_a_program(session: Session, things: Sequence[object]) -> list[Value]:
    """Note a call that starts another process, and return the causes of what that may read.

    The process may read any file, and write any other.
    """
    ledger = session.kept(_Ledger)
    given = lineage.of(session, [*things, os.environ])
    earlier = filter(None, [given, ledger.before(ANY_FILE)])
    read = Lineage([*earlier, _Question(ANY_FILE, time.time())])
    ledger.add(_UNKNOWN_FILE, read)
    return [lineage.value(session, read)]


def send(session: Session, place: str, made_from: Lineage) -> None:
    """Note that a text with this lineage has been sent in a message."""
    session.kept(_Ledger).add(place, made_from)


def received(session: Session, place: str) -> Lineage:
    """The lineage of what this rank or another may have sent."""
    from_here = filter(None, [session.kept(_Ledger).before(place)])
    return Lineage([*from_here, _Question(place, math.inf)])


def checksum(text: str | bytes) -> str:
    """The place of a text that travels in a message."""
    return f"message {zlib.crc32(text.encode(errors='replace') if isinstance(text, str) else text)}"


def lend(session: Session, package: str, result: object) -> None:
    """Note an array over a library's own memory.

    What the program writes there, the library's next call may read.
    """
    if isinstance(result, ndarray) and not session.touches(result):
        owner, lender = origin(result)
        if lender is not None or not owner.flags.owndata:
            session.lent.setdefault(package, WeakValueDictionary())[id(owner)] = owner


def lent(session: Session, packages: set[str]) -> list[Value]:
    """The causes of what the program has written to these libraries' own memory."""
    arrays = (array for package in packages for array in session.lent.get(package, {}).values())
    return session.causes(arrays)


def on_any_rank(session: Session) -> list[Value]:
    """The causes of all that has escaped from this rank, or been saved by any."""
    return [*session.escaped.values(), *session.log.saved.outputs]


def content(session: Session, things: Sequence[object]) -> Lineage | None:
    """The lineage of what is in the files among the things."""
    ledger = session.kept(_Ledger)
    parts: list[Lineage | None] = []
    for path in files(things):
        place = os.path.realpath(path)
        parts.append(ledger.before(place))
        changed = os.path.getmtime(path)
        # Some file systems keep whole seconds.
        started = math.floor(session.started) if changed.is_integer() else session.started
        is_new = changed >= started
        if changed > session.started - _CLOCK_SLACK_SECONDS:
            # Both the file server's clock and the nodes' must be wrong for another rank's write to
            # be missed.
            parts.append(_Question(place, math.inf if is_new else time.time()))
        if is_new:
            parts += ledger.before(_UNKNOWN_FILE), _Question(_UNKNOWN_FILE, time.time())
    return lineage.joined(parts)


def in_files(session: Session, things: Sequence[object]) -> list[Value]:
    """The causes of what is in the files among the things."""
    found = content(session, things)
    return [lineage.value(session, found)] if found else []


def stored(session: Session, things: Sequence[object]) -> list[Value]:
    """The causes of what a call that reads may get back.

    Text, bytes and streams have their own record of what they hold.
    """
    source = next((thing for thing in things if not callable(thing)), None)
    package = str(type(source).__module__).partition(".")[0]
    is_a_store = package != "numpy" and package not in sys.stdlib_module_names
    is_unknown = not files(things) and (is_a_store or _has_a_folder(things))
    return list(session.escaped.values()) if is_unknown else in_files(session, things)


def is_only_a_name(session: Session, thing: object) -> bool:
    """Whether the thing stands for a file, and the numbers in its name do not matter.

    They do if they pick out a file that an earlier call has left, which is then a cache of results.
    """
    if not (paths := _saved_files([thing])):
        return False
    made_from = lineage.inherited(session, [thing])
    return not made_from or made_from.is_coarse or os.path.getmtime(paths[0]) >= session.started


def without_names(session: Session, things: Sequence[object]) -> list[object]:
    return [thing for thing in things if not is_only_a_name(session, thing)]


def files(things: Sequence[object]) -> list[_Path]:
    """The paths of the existing files that the things name or have open."""
    return list(filter(os.path.isfile, _paths(things)))


def _has_a_folder(things: Sequence[object]) -> bool:
    return any(map(os.path.isdir, _paths(things)))


def _saved_files(things: Sequence[object]) -> list[str]:
    """The real paths of the files, also with a suffix that NumPy or SciPy adds on saving."""
    names = (os.fsdecode(path) + suffix for path in _paths(things) for suffix in _ADDED_SUFFIXES)
    return [os.path.realpath(name) for name in names if os.path.isfile(name)]


def _paths(things: Sequence[object]) -> Iterator[_Path]:
    for thing in things:
        if isinstance(thing, str | os.PathLike):
            yield thing
            continue
        for attribute in _PATH_ATTRIBUTES:
            with contextlib.suppress(Exception):  # A closed file may raise anything.
                if isinstance(path := attribute(thing), str | os.PathLike):
                    yield path
                    break
