"""Recording a kernel that calls numba-mpi and has no translation as Python.

Such a kernel cannot run twice. So its Python function is the one that communicates, and the
messages go into a log. Then numba compiles a *replica* of the kernel, whose calls of numba-mpi read
that log. The two must send and compute the same, on the true inputs and on slightly moved ones.

A kernel that has a translation is compared with its replica too, once.
"""

import contextlib
import functools
import inspect
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.reach import names_in
from mpiad.capture.numba import surroundings, trials
from mpiad.capture.numba.kernel_messages import RECEIVES_INTO, OutlinedCall
from mpiad.capture.numba.numba_kinds import is_kernel, is_of_numba_mpi
from mpiad.capture.numba.state import KernelState, LoggedMessage
from mpiad.capture.session import Call, Session
from mpiad.compat import numba as compat_numba
from mpiad.errors import Error, located
from mpiad.kernels.form import REQUEST
from mpiad.kernels.read import completions
from mpiad.kernels.read.definitions import outside_of
from mpiad.kernels.read.frozen import FrozenGlobals
from mpiad.kernels.read.reading import MESSAGES
from mpiad.runtime.mpi import MPI
from mpiad.typing import UserFunction

_DIFFERS = (
    "The kernel {} calls numba-mpi and had to be recorded as Python,"
    " which does not compute what the compiled kernel does.\n"
    "Pass it globals that change as arguments, and give its integers a type that cannot overflow."
)
_MISTRANSLATED = (
    "The kernel {} calls numba-mpi, and its translation does not compute what it does.\n"
    "Move the computation into a kernel of its own, and send the messages from Python."
)
_PLAIN = np.ndarray | np.generic | int | float | complex | str | None
_STUB = """
def {name}({parameters}):
    with objmode({annotation}):
        request = deliver("{name}", {passed})
    return {results}
"""

# The translations that a replica has agreed with, each known by its globals.
_compared = weakref.WeakSet[FrozenGlobals]()


def is_possible(call: Call) -> bool:
    """Whether the kernel has a replica that is sure to send nothing, and can run once more."""
    things = list(lineage.exposed(call.things))
    are_plain = all(isinstance(x, _PLAIN) or is_kernel(x) for x in things)
    if not are_plain or not isinstance(call.function, Dispatcher) or is_of_numba_mpi(call.function):
        return False
    found = surroundings.of_call(_replica(call.function), call.things)
    names = {getattr(x, "__name__", "") for x in found.of_numba_mpi}
    return names <= {"rank", "size"} and not found.draws


class _LoggedRun:
    """A run in place of a call, with what a replica needs to do the same."""

    def __init__(self, session: Session, call: Call, run: Callable[[], object]) -> None:
        self._session, self._call = session, call
        self.judge, self._arrays = trials.Judge(session, call), trials.writable_arrays(call)
        self._before = [array.copy() for array in self._arrays]
        logs = session.kept(KernelState).message_logs
        logs.append([])
        try:
            self.result = run()
        finally:
            self.log = logs.pop()

    def is_matched_by(self, replica: Dispatcher) -> bool | None:
        """Whether the replica sends and computes the same. None if it does not get through."""
        after = [array.copy() for array in self._arrays]
        ours = [_copied(self.result), after, [_sent(x.name, x.arguments) for x in self.log]]
        is_matched = None
        trials.refill(self._arrays, self._before)
        with trials.aside(self._session), contextlib.suppress(Exception):
            theirs = _replayed(replica, self._call, self.log, is_moved=False)
            is_matched = _agree(self.judge, ours, theirs)
        trials.refill(self._arrays, after)
        return is_matched


def record(session: Session, call: Call, python: UserFunction) -> object:
    """Run `python` in place of the call, and raise unless the compiled kernel would do the same."""
    ours, theirs = (trials.moved_call(session, call) for _ in range(2))
    start = time.monotonic()
    run = _LoggedRun(session, call, lambda: python(*call.args, **call.kwargs))
    seconds, replica = time.monotonic() - start, _replica(call.function)
    is_the_same = bool(run.is_matched_by(replica))
    # The moved inputs may not be valid ones, or may take another way through the messages.
    with trials.aside(session), contextlib.suppress(Exception):
        with trials.deadline(seconds):
            nearby = _replayed(_silent(call.function, None), ours, run.log, is_moved=True)
        is_the_same &= _agree(run.judge, nearby, _replayed(replica, theirs, run.log, is_moved=True))
    if not is_the_same:
        raise Error(located(_DIFFERS.format(call.function.__name__), call.site))
    return run.result


def checked(session: Session, call: Call, outlined: OutlinedCall) -> object:
    """Run a translated call. The first with active data raises if a replica computes otherwise.

    Rounding may end a replica's solver after other messages, and then it shows nothing.
    """
    frozen = outlined.outline.frozen
    if frozen in _compared or not session.touches(*call.things) or not is_possible(call):
        return outlined.run()
    run = _LoggedRun(session, call, outlined.run)
    if run.is_matched_by(_replica(call.function)) is False:
        raise Error(located(_MISTRANSLATED.format(call.function.__name__), call.site))
    _compared.add(frozen)
    return run.result


def _copied(thing: object) -> object:
    if isinstance(thing, tuple | list):
        return list(map(_copied, thing))
    return thing.copy() if isinstance(thing, np.ndarray) else thing


def _sent(name: str, arguments: Sequence[object]) -> list[object]:
    """A call's name, and those of its arguments whose contents matter on this rank."""
    if name in completions.NAMES:
        return [name]
    unread = {RECEIVES_INTO.get(name)}
    if name in ("bcast", "scatter"):
        unread = unread - {0} if arguments[-1] == MPI.COMM_WORLD.rank else unread | {0}
    return [name, *(_copied(x) for place, x in enumerate(arguments) if place not in unread)]


def _agree(judge: trials.Judge, ours: Any, theirs: Any) -> bool:
    """Unlike a judge alone, this also compares integers, since the program gets ours."""
    if isinstance(theirs, list):
        are_alike = isinstance(ours, list) and len(ours) == len(theirs)
        return are_alike and all(_agree(judge, *pair) for pair in zip(ours, theirs))
    if lineage.is_inexact(theirs):
        return judge.are_close(ours, theirs)
    return np.array_equal(ours, theirs)


class _LogReader:
    """Serves a replica's calls of numba-mpi from a log, and notes what they would have sent."""

    def __init__(self, log: Sequence[LoggedMessage], is_moved: bool) -> None:
        self._remaining: Iterator[LoggedMessage] = iter(log)
        self._generator = np.random.default_rng(0) if is_moved else None
        self.sent: list[object] = []

    def deliver(self, name: str, *arguments: np.ndarray) -> np.ndarray:
        entry = next(self._remaining, None)
        if entry is None or entry.name != name:
            raise ValueError("another message than the logged one")
        self.sent.append(_sent(name, arguments))
        if (received := entry.received) is not None:
            if self._generator and lineage.is_inexact(received):
                received = trials.shifted(self._generator, received)
            arguments[RECEIVES_INTO[name]][...] = received
        return np.zeros(1, REQUEST) if entry.request is None else entry.request.copy()


_replay = ContextVar[_LogReader]("replay")


def _replayed(
    function: UserFunction, call: Call, log: Sequence[LoggedMessage], is_moved: bool
) -> list[object]:
    """What a replica returns, leaves in its arrays, and sends."""
    replay = _LogReader(log, is_moved)
    token = _replay.set(replay)
    try:
        result = function(*call.args, **call.kwargs)
    finally:
        _replay.reset(token)
    return [_copied(result), _copied(trials.writable_arrays(call)), replay.sent]


def _deliver(name: str, *arguments: np.ndarray) -> np.ndarray:
    return _replay.get().deliver(name, *arguments)


@functools.lru_cache(maxsize=len(MESSAGES))
def _stub(name: str) -> Dispatcher:
    """A kernel with the parameters of one of numba-mpi's functions, which reads the log."""
    original = getattr(sys.modules["numba_mpi"], name)
    original = getattr(original, "py_func", original)
    parameters = ", ".join(inspect.signature(original).parameters)
    posts = name in ("isend", "irecv")
    results = "np.intc(0), request" if posts else "np.intc(0)"
    names: dict[str, Any] = {"np": np, "objmode": numba.objmode, "deliver": _deliver}
    if results_of := completions.RESULTS.get(name):
        posts, results, names["results_of"] = True, "results_of(request)", numba.njit(results_of)
    source = _STUB.format(
        name=name,
        parameters=parameters,
        annotation=f"request='{REQUEST.name}[::1]'" if posts else "",
        passed="" if name in completions.NAMES else parameters,
        results=results,
    )
    exec(compile(source, __file__, "exec"), names)
    names[name].__defaults__ = original.__defaults__
    return numba.njit(names[name])


@functools.lru_cache(maxsize=64)
def _replica(kernel: Dispatcher) -> Dispatcher:
    """The kernel with its globals as numba has frozen them, and with stubs for numba-mpi."""
    function = _silent(kernel, next(iter(kernel.overloads.values()), None))
    options = kernel.targetoptions | {"locals": kernel.locals}
    if compat_numba.may_compile(kernel):
        return numba.jit(**options)(function)
    return numba.jit(kernel.nopython_signatures, **options)(function)


def _silent(kernel: Dispatcher, compiled: object) -> FunctionType:
    """A kernel's Python function, with stubs and replicas in place of whatever communicates.

    It has the globals that a `compiled` version has seen, or else the present ones.
    """
    original = kernel.py_func
    code = sources.plain_code(original.__code__)
    outside, mentioned = outside_of(original, compiled), {*names_in(code), *code.co_freevars}
    names = outside | _silenced(outside, mentioned, kernel)
    cells = tuple(CellType(names[name]) for name in code.co_freevars)
    return FunctionType(code, names, original.__name__, original.__defaults__, cells)


def _silenced(
    namespace: Mapping[str, object], mentioned: set[str], caller: object, depth: int = 0
) -> dict[str, object]:
    """What takes the place of those of a namespace's names that lead to a message."""
    found: dict[str, object] = {}
    for name in mentioned & namespace.keys():
        thing = namespace[name]
        if isinstance(thing, ModuleType):
            inner = {} if depth else _silenced(vars(thing), mentioned, caller, depth + 1)
            if inner or is_of_numba_mpi(thing):
                found[name] = module = ModuleType("silenced")
                vars(module).update(vars(thing), **inner, __name__="silenced")
        elif is_of_numba_mpi(thing):
            if (own := getattr(thing, "__name__", "")) in MESSAGES:
                found[name] = _stub(own)
        elif isinstance(thing, Dispatcher) and thing is not caller and _communicates(thing):
            found[name] = _replica(thing)
    return found


def _communicates(kernel: Dispatcher) -> bool:
    return bool(surroundings.of_call(kernel, ()).of_numba_mpi)
