"""Finding a recording's messages again in a plain run of the function, with no hooks in its source.

A run that takes the recorded path makes the same calls of mpi4py, so a method's name and the number
of earlier calls of it identify a call. The *itinerary* of a recording says at which such call each
active message has arrived. For the length of a plain run, a `Diary` wraps just those methods, and
copies what just those calls bring.

The diary never changes a call. If it has missed one, as of a method that was bound before the run,
or cannot tell which elements of a buffer have travelled, the sweep has to send those messages.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpiad.capture.mpi import persistent, pickles
from mpiad.capture.mpi.messages import START, Log, Message, MessagePart, NumberedCall
from mpiad.compat.mpi4py import replace_methods
from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS, MpiMethod
from mpiad.rules import Collective
from mpiad.runtime import job, specs
from mpiad.runtime.arrivals import Arrivals, Muting, Operand, Share
from mpiad.runtime.mpi import MPI
from mpiad.trace.tape import Marker, Node

T = TypeVar("T")

_METHODS: dict[str, MpiMethod[Any]] = {**TRANSFER_METHODS, **COLLECTIVE_METHODS}
_CLASSES = MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Request, MPI.Prequest
_NOTHING = np.zeros(0)
# Bytes. More leave the processor's cache, and are then slower to keep than to send within a node.
_MOST_ON_ONE_NODE = 1 << 25

_patching = threading.Lock()

_Method = Callable[..., Any]
# A part that a tape receives, after its message and its key in that.
Arriving = tuple[Message, Any, MessagePart]


class _Stop(NamedTuple):
    """Where a part of an active message arrives in a run."""

    call: NumberedCall
    path: pickles.Path  # Within what a lower-case call returns.
    dtype: np.dtype
    nbytes: int
    collective: Collective | None


class Itinerary(NamedTuple):
    """Where a recording's active receives and collectives arrive, in the order of their posts."""

    calls: Mapping[str, int]  # How often the run calls each method.
    receives: list[_Stop]
    shares: list[_Stop] | None  # None if a plain run would not show some collective.

    def muting(self, room: float) -> Muting:
        """The most that a sweep can read from a diary, if that may take so many bytes."""
        room = min(room, _MOST_ON_ONE_NODE) if job.is_on_one_node() else room
        shared = None if self.shares is None else sum([stop.nbytes for stop in self.shares])
        return Muting.within(room, sum([stop.nbytes for stop in self.receives]), shared)


def arriving(log: Log, entries: Sequence[Node | Marker]) -> list[Arriving]:
    """The parts of receives and collectives on a pruned tape, in the order of their posts."""
    by_post: dict[Node | Marker, Arriving] = {
        part.nodes[0]: (message, key, part)
        for message in log.messages
        if message.kind != "send"
        for key, part in message.parts.items()
    }
    return [*filter(None, map(by_post.get, entries))]


def arrivals_of(parts: Sequence[Arriving]) -> Arrivals:
    """What the parts have brought in the recorded run."""
    receives, shares, are_known = [], [], True
    for message, _, part in parts:
        real = part.nodes[-1].real
        if message.kind == "receive":
            receives += [] if real is None else [real]
        elif real is None or part.operand is None:
            are_known = False
        else:
            shares.append(Share(part.operand, real))
    return Arrivals(receives, shares if are_known else None)


def itinerary_of(log: Log, parts: Sequence[Arriving]) -> Itinerary | None:
    """Where the parts arrive, or None if a plain run would not show that for some receive."""
    # A lower-case collective may return a list, and has a message for each item.
    siblings = defaultdict[NumberedCall | None, list[Message]](list)
    for message in log.messages:
        if message.kind != "send" and message.call and _returns_a_list(message.call[0]):
            siblings[message.call].append(message)
    places = {message: n for each in siblings.values() for n, message in enumerate(each)}
    receives, shares, are_known = list[_Stop](), list[_Stop](), True
    for message, key, part in parts:
        stop, real = None, part.nodes[-1].real
        if message.call and real is not None and _is_as_called(message.call[0], part):
            path = (places[message], *key) if message in places else key
            stop = _Stop(message.call, path, real.dtype, real.nbytes, part.collective)
        if stop:
            (receives if message.kind == "receive" else shares).append(stop)
        elif message.kind == "receive":
            return None
        else:
            are_known = False
    return Itinerary(log.calls, receives, shares if are_known else None)


@functools.cache
def _returns_a_list(name: str) -> bool:
    method = COLLECTIVE_METHODS.get(name)
    return bool(method and method.is_pickled and method.row.receives == "each")


def _is_as_called(name: str, part: MessagePart) -> bool:
    """Whether the part is what the method itself takes and gives, and no step on the way there."""
    if name in TRANSFER_METHODS:
        return TRANSFER_METHODS[name].row.action != "match"
    if not part.collective:
        return name == START or not COLLECTIVE_METHODS[name].row.combines
    if name == START or part.operand is None:
        return False
    method = COLLECTIVE_METHODS[name]
    return part.collective.kind == (method.row.pickled_as if method.is_pickled else method.row.kind)


class Diary:
    """What the calls of an itinerary bring in one plain run."""

    def __init__(self, itinerary: Itinerary, muting: Muting) -> None:
        if muting is not Muting.ALL:
            itinerary = itinerary._replace(shares=None)
        self._itinerary = itinerary
        # By method and number, one stop of each call that has any.
        self._wanted = defaultdict[str, dict[int, _Stop]](dict)
        # The parts of each call's result that are active. No others count towards the budget.
        self._paths = defaultdict[NumberedCall, set[pickles.Path]](set)
        for stop in (*itinerary.receives, *(itinerary.shares or ())):
            self._paths[stop.call].add(stop.path)
            name, number = stop.call
            self._wanted[name][number] = stop
        self._counts = dict.fromkeys(self._wanted, 0)
        # By call: what has filled its buffer, the leaves that it has returned, and its operand.
        self._filled: dict[NumberedCall, np.ndarray | None] = {}
        self._returned: dict[NumberedCall, dict[pickles.Path, np.ndarray]] = {}
        self._operands: dict[NumberedCall, Operand] = {}
        # By the identity of an open request: that, its stop, and its buffer if it has one.
        self._open: dict[int, tuple[MPI.Request, _Stop, object]] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note the calls in the block. A wrapper that the program keeps does nothing afterwards."""
        wrappers: dict[str, Callable[[_Method], _Method]] = {
            "Wait": self._waiting,
            "wait": self._waiting,
            "Waitall": self._waiting_for_all,
            "waitall": self._waiting_for_all,
        }
        for name in self._counts:
            if name == START:
                wrappers |= {"Start": self._starting, "Startall": self._starting_all}
            else:
                wrappers[name] = functools.partial(self._posting, _METHODS[name])
        with ExitStack() as stack:
            stack.callback(self._wanted.clear)
            # If another thread is noting, this diary misses all its calls.
            if is_alone := _patching.acquire(blocking=False):
                stack.callback(_patching.release)
            for kind in _CLASSES if is_alone else ():
                if originals := {name: vars(kind)[name] for name in wrappers.keys() & vars(kind)}:
                    stack.callback(replace_methods, kind, originals)
                    replace_methods(kind, {n: _wrap(wrappers[n], x) for n, x in originals.items()})
            yield

    def take(self) -> Arrivals | None:
        """The run's arrivals, unless a receive was missed. The diary keeps none of them."""
        itinerary = self._itinerary
        missed = {name for name, count in self._counts.items() if count != itinerary.calls[name]}
        receives = self._all(self._result, itinerary.receives, missed)
        results = self._all(self._result, itinerary.shares, missed)
        operands = self._all(self._operand, itinerary.shares, missed)
        for notes in (self._filled, self._returned, self._operands, self._open):
            notes.clear()
        if receives is None:
            return None
        if results is None or operands is None:
            return Arrivals(receives, None)
        return Arrivals(receives, list(map(Share, operands, results)))

    @staticmethod
    def _all(
        find: Callable[[_Stop], T | None], stops: list[_Stop] | None, missed: set[str]
    ) -> list[T] | None:
        if stops is None or (missed and any(stop.call[0] in missed for stop in stops)):
            return None
        found = [x for x in map(find, stops) if x is not None]
        return found if len(found) == len(stops) else None

    def _result(self, stop: _Stop) -> np.ndarray | None:
        if not stop.nbytes:
            return _NOTHING
        if (leaves := self._returned.get(stop.call)) is None:
            return self._filled.get(stop.call)
        leaf = leaves.get(stop.path)
        is_alike = leaf is not None and (leaf.dtype, leaf.nbytes) == (stop.dtype, stop.nbytes)
        return leaf if is_alike else None

    def _operand(self, stop: _Stop) -> Operand | None:
        assert stop.collective
        if not any(stop.collective.send):
            return Operand.of(_NOTHING, stop.collective)
        if stop.collective.kind != "bcast":
            return self._operands.get(stop.call)
        result = self._result(stop)  # A broadcast's root gets what it gives.
        return None if result is None else Operand.of(result.ravel(order="K"), stop.collective)

    def _next(self, name: str) -> _Stop | None:
        """Count a call, and return its stop if it has one."""
        number = self._counts[name]
        self._counts[name] = number + 1
        return self._wanted[name].get(number)

    def _note(self, stop: _Stop, buffer: object, returned: object) -> None:
        """Copy what a call has brought: into its buffer, or if it has none, as an object."""
        if buffer is not None:
            self._filled[stop.call] = _copy(buffer, stop)
        else:
            leaves = pickles.leaves(returned)
            paths = self._paths[stop.call] & leaves.keys()
            self._returned[stop.call] = {path: np.array(leaves[path], order="C") for path in paths}

    # The wrappers

    def _posting(self, method: MpiMethod[Any], original: _Method) -> _Method:
        name, is_blocking = method.name, method.form == "blocking"
        filled = _argument(method, method.filled)
        operand = _argument(method, method.parameters[0])

        def post(*args: Any, **kwargs: Any) -> Any:
            if (stop := self._next(name)) is None:
                return original(*args, **kwargs)
            buffer = filled(args, kwargs)
            if stop.collective:
                self._note_operand(stop, method, args[0], operand(args, kwargs), buffer)
            result = original(*args, **kwargs)
            if is_blocking:
                self._note(stop, buffer, result)
            else:
                self._open[id(result)] = result, stop, buffer
            return result

        return post

    def _note_operand(
        self, stop: _Stop, method: MpiMethod[Any], comm: MPI.Comm, sent: Any, filled: object
    ) -> None:
        collective = stop.collective
        if not collective or collective.kind == "bcast" or not any(collective.send):
            return
        operand = sent if method.is_pickled else _operand_in(comm, collective, sent, filled)
        if isinstance(operand, float | complex | np.inexact | np.ndarray):
            self._operands[stop.call] = Operand.of(operand, collective)

    def _starting(self, original: _Method) -> _Method:
        def start(request: MPI.Prequest) -> None:
            original(request)
            self._started(request)

        return start

    def _starting_all(self, original: _Method) -> _Method:
        def start_all(kind: type, requests: Sequence[MPI.Prequest]) -> None:
            original(kind, requests)
            for request in requests:
                self._started(request)

        return start_all

    def _started(self, request: MPI.Prequest) -> None:
        if (stop := self._next(START)) and (origin := persistent.origin(request)):
            self._open[id(request)] = request, stop, origin.arguments.get("buf")

    def _waiting(self, original: _Method) -> _Method:
        def wait(request: MPI.Request, *args: Any, **kwargs: Any) -> Any:
            result = original(request, *args, **kwargs)
            if entry := self._open.pop(id(request), None):
                self._note(entry[1], entry[2], result)
            return result

        return wait

    def _waiting_for_all(self, original: _Method) -> _Method:
        def wait_all(kind: type, requests: Sequence[MPI.Request], *args: Any, **kwargs: Any) -> Any:
            results = original(kind, requests, *args, **kwargs)
            for n, request in enumerate(requests):
                if entry := self._open.pop(id(request), None):
                    self._note(entry[1], entry[2], results[n] if type(results) is list else None)
            return results

        return wait_all


def _wrap(wrapper: Callable[[_Method], _Method], original: Any) -> object:
    """What takes the place of an entry in a class's dictionary, and has its name."""
    if isinstance(original, classmethod):
        return classmethod(functools.wraps(original.__func__)(wrapper(original.__func__)))
    return functools.wraps(original)(wrapper(original))


def _argument(
    method: MpiMethod[Any], name: str | None
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """What picks the argument with this name from those of a call, or None if it is not given."""
    if name is None:
        return lambda args, kwargs: None
    position = method.parameters.index(name) + 1
    return lambda args, kwargs: args[position] if position < len(args) else kwargs.get(name)


def _operand_in(
    comm: MPI.Comm, collective: Collective, sent: object, filled: object
) -> np.ndarray | None:
    """The elements that a collective on buffers sends, if it uses its buffers in full."""
    is_in_place, row = specs.is_in_place(sent), collective.row
    array = specs.memory(filled if is_in_place else sent)
    if type(array) is not np.ndarray:
        return None
    flat = array.ravel(order="K")
    if not is_in_place or (row.sends, row.receives) != ("one", "each"):
        return flat
    # A gather in place sends this rank's block of its result.
    start, total = sum(collective.receive[: comm.Get_rank()]), sum(collective.receive)
    return flat[start * flat.size // total : (start + sum(collective.send)) * flat.size // total]


def _copy(spec: object, stop: _Stop) -> np.ndarray | None:
    """A copy of what has arrived in a buffer, if that is all of it or the start of a bare array."""
    array = spec if type(spec) is np.ndarray else specs.memory(spec)
    if type(array) is not np.ndarray:
        return None
    if array.nbytes == stop.nbytes:
        return array.copy("K")
    is_short = array is spec and not stop.collective and array.nbytes > stop.nbytes
    return array.ravel(order="K").view(np.uint8)[: stop.nbytes].copy() if is_short else None
