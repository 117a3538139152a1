"""Watching one recorded run for what a survey cannot find: files, clocks, random numbers, output
and messages.
"""

import functools
import hashlib
import math
import operator
import os
import pickle
import random
import re
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from mpiad.capture.dispatch import registry, unknown
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, variables
from mpiad.capture.mpi import persistent
from mpiad.capture.numba import numba_kinds
from mpiad.capture.outside import libraries, snapshot
from mpiad.capture.outside.libraries import Kind
from mpiad.capture.outside.snapshot import Snapshot
from mpiad.capture.outside.survey import Obstacle, Survey
from mpiad.capture.session import Session, fresh, type_of
from mpiad.errors import Site
from mpiad.runtime import communicators
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.runtime.replacing import replaced
from mpiad.trace.tape import Value

_CLOCK_SLACK_SECONDS = 0.05  # A file's time stamp may lag behind the clock.
_MOST_READ = 1 << 28  # Bytes of a file.
_SEEDING = frozenset({"seed", "Random", "RandomState"})
_READ_BY_NAME = frozenset({"getattr", "hasattr", "attrgetter", "methodcaller"})
_WRITE_BY_NAME = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})
_OUTSIDERS = "The function communicates with ranks that are not in comm="
_DATA = frozenset({np.ndarray, int, float, np.float64, str, bool, type(None), range, slice})


@dataclass
class Testimony:
    """What one rank's run has done."""

    obstacle: Obstacle | None = None
    output: Site | None = None  # A line that prints, saves or draws.
    # A name under which it has changed something that it also reads.
    keeps_state: str | None = None
    keeps_records: bool = False  # Whether it has changed something that was put aside.
    is_racy: bool = False  # Whether messages could have matched in another way.
    # By what was asked about.
    answers: dict[Hashable, tuple[Callable[[], Any], Any]] = field(default_factory=dict)

    def other_answer(self) -> Any:
        """What a question would now get another answer about, if any would."""
        return next(
            (subject for subject, (ask, answer) in self.answers.items() if ask() != answer), None
        )


class Witness:
    """Use it once: `watching` around the run, and then `finish` on all ranks."""

    def __init__(self, survey: Survey, before: Snapshot) -> None:
        """The survey has just been taken.

        If it `trusts`, the calls of unknown libraries count as pure.
        """
        self.testimony, self.seconds = Testimony(), 0.0  # Those that a survey takes.
        self.variables = [snapshot.arrays(survey)[number] for number in before.variables]
        # The cause of whatever a clock or an open file gives.
        self.changing = Value(((), np.dtype(bool)))
        # What they are on the tape at first.
        self.starts = [Value(type_of(array)) for array in self.variables]
        self._survey, self._before, self._hints, self._trusts = (
            survey,
            before,
            survey.hints,
            survey.trusts,
        )
        self._codes = {sources.plain_code(function.__code__) for function in survey.functions}
        # Each with its function, which keeps its identity.
        self._kinds: dict[int, tuple[Kind, Any]] = {}
        self._comms: dict[int, MPI.Comm] = {}  # Those that have been checked.
        self._written: set[str] = set()
        # The global ones, and those that it has seeded.
        self._generators, self._seeded = _generators(), set[int]()

    @contextmanager
    def watching(self, session: Session) -> Iterator[None]:
        """With the user's code instrumented."""
        self._session, session.on_call = session, self._seen
        for array, value in zip(self.variables, self.starts):
            session.shadow.track_alone(array, value)
        variables.begin(session, self.starts)
        for code in [f.__code__ for f in self._survey.functions if not sources.is_instrumented(f)]:
            self._refuse(
                f"mpiad cannot see what {code.co_qualname} does",
                Site(code.co_filename, code.co_firstlineno),
            )
        with replaced(random, _urandom=self._entropy):
            yield

    def finish(self, group: Group) -> None:
        """Collective, before the tape is linked."""
        start = time.process_time()
        testimony, after, before = self.testimony, self._survey.again(), self._before
        self.seconds = time.process_time() - start
        if any(self._has_drawn(number) for number in {0, 1} - self._seeded):
            self._refuse(
                "The function draws from the global generator of random numbers, without seeding it"
                " first"
            )
        self._check_messages(group, after)
        if after.obstacle:
            self._refuse(*after.obstacle)
            return
        testimony.keeps_state = before.other_name(after) or self._written_to(after)
        is_as_it_was = before.has_same_aside(after) and all(
            map(operator.is_, self._survey.containers, after.containers)
        )
        testimony.keeps_records |= not is_as_it_was or any(map(self._is_active, after.things))
        self._session.on_call = None

    def _has_drawn(self, number: int) -> bool:
        return self._generators[number] != _generators()[number]

    def _written_to(self, after: Survey) -> str | None:
        shadow, changed = self._session.shadow, self._before.changed(after)
        starts = dict(zip(self._before.variables, zip(self.starts, self.variables)))
        for number, ((key, memory), array) in enumerate(
            zip(after.memories.items(), snapshot.arrays(after))
        ):
            value, old = starts.get(number, (None, array))
            is_written = key not in after.shared and shadow.cause(array) is not value
            if number in changed or is_written or (value and old is not array):
                return memory.label
        return None

    def _is_active(self, thing: Any) -> bool:
        shadow = self._session.shadow
        return (
            id(thing) in shadow.scalars
            or id(thing) in shadow.derived
            or id(thing) in shadow.tainted
        )

    def _check_messages(self, group: Group, after: Survey) -> None:
        """A replay sends only the active ones, so all others must begin and end within the
        function.
        """
        counts = Counter((m.kind, m.used, m.peer, m.tag) for m in self._session.log.messages)
        sent, received = (
            {member: Counter[Hashable]() for member in group.members} for _ in range(2)
        )
        for (kind, used, peer, tag), count in counts.items():
            if not group.includes(used.members):
                self._refuse(_OUTSIDERS)
            elif kind != "collective" and peer is not None and peer >= 0:
                (sent if kind == "send" else received)[used.members[peer]][used.members, tag] += (
                    count
                )
        if group.exchange(list(sent.values())) != list(received.values()) or has_messages(after):
            self._refuse("A message begins or ends outside the function")

    def _refuse(self, reason: str, site: Site | None = None, will_pass: bool = False) -> None:
        self.testimony.obstacle = self.testimony.obstacle or Obstacle(reason, site, will_pass)

    def _entropy(self, count: int) -> bytes:
        """NumPy gets its seeds here."""
        self._refuse(
            "The function makes a generator of random numbers without a seed",
            self._session.tape.site,
        )
        return os.urandom(count)

    def _seen(self, target: Any, called: Any, site: Site) -> Any:
        """What to call in place of `called`, which stands for `target`."""
        is_settled = self.testimony.obstacle and not self.testimony.obstacle.will_pass
        if (
            is_settled
            or sources.has_twins(site.file)
            or threading.get_ident() != self._session.thread
        ):
            return called
        function, bound = _unbound(target)
        kind = self._kind(function, bound, site)
        if kind is None or (kind is Kind.PURE and _takes_only_arrays(function, bound)):
            return called
        if kind is Kind.MESSAGE:
            return self._communicating(function, bound, called, site)
        return functools.partial(self._call, kind, target, called, site)

    def _communicating(self, function: Any, bound: tuple[Any, ...], called: Any, site: Site) -> Any:
        for comm in bound:
            if id(comm) not in self._comms and isinstance(comm, MPI.Comm):
                self._comms[id(comm)] = comm
                if comm and (
                    comm.Is_inter() or not Group.running().includes(communicators.members(comm))
                ):
                    self._refuse(_OUTSIDERS, site)
        is_pickled, source = _of_a_message(function)

        def communicate(*args: Any, **kwargs: Any) -> Any:
            given = (*bound, *args)
            if is_pickled:
                self._inspect(function, args, kwargs, site)
            if source is not None:
                named = (
                    given[source] if source < len(given) else kwargs.get("source", MPI.ANY_SOURCE)
                )
                self.testimony.is_racy |= named == MPI.ANY_SOURCE
            return called(*args, **kwargs)

        return communicate if is_pickled or source is not None else called

    def _kind(self, function: Any, bound: tuple[Any, ...], site: Site) -> Kind | None:
        """None for the user's own code, which is watched call by call."""
        if registry.is_registered(function):
            return Kind.UNKNOWN
        if known := self._kinds.get(id(function)):
            return known[0]
        if isinstance(function, FunctionType | type) and self._survey.is_users(function):
            methods = [
                getattr(function, name, None) for name in ("__new__", "__init__", "__post_init__")
            ]
            for each in methods if isinstance(function, type) else [function]:
                if type(each) is FunctionType and self._survey.is_users(each):
                    self._check_surveyed(each, site)
            return None
        if type(function) is FunctionType and function.__code__.co_filename == "<string>":
            return None
        if numba_kinds.is_kernel(function) or (
            type(function) is not FunctionType and hasattr(function, "cache_info")
        ):
            function = getattr(function, "py_func", None) or getattr(
                function, "__wrapped__", function
            )
            return (
                None
                if type(function) is FunctionType and self._survey.is_users(function)
                else Kind.UNKNOWN
            )
        self._kinds[id(function)] = (kind := libraries.kind_of(function)), function
        return kind

    def _check_surveyed(self, function: FunctionType, site: Site) -> None:
        code = sources.plain_code(function.__code__)
        # One that was defined during the run is a part of the function around it.
        if code not in self._codes and not any(_holds(outer, code) for outer in self._codes):
            self._hints.names.add(function.__name__)
            self._refuse(
                f"mpiad had not found {function.__qualname__} before the run", site, will_pass=True
            )
        self._codes.add(code)

    def _call(
        self, kind: Kind, target: Any, called: Any, site: Site, /, *args: Any, **kwargs: Any
    ) -> Any:
        function, bound = _unbound(target)
        given, named, name = (*bound, *args), kwargs, getattr(function, "__name__", "")
        if type(target) is functools.partial:
            given, named = (*bound, *target.args, *args), target.keywords | kwargs
        if kind is Kind.PURE and any(
            map(libraries.is_a_stream_to_write, (*given[len(bound) :], *named.values()))
        ):
            kind = Kind.OUTPUT
        if kind is Kind.PURE or kind is Kind.OUTPUT or kind is Kind.UNKNOWN:
            self._inspect(function, given, named, site)
        if kind is Kind.PURE:
            return self._computing(function, given, named, site, lambda: called(*args, **kwargs))
        if kind is Kind.OPEN:
            return self._opening(function, given, named, site, lambda: called(*args, **kwargs))
        if kind is Kind.OUTPUT:
            self.testimony.output = self.testimony.output or site
            self._written.update(
                os.path.splitext(os.fspath(x))[0]
                for x in given[:1]
                if isinstance(x, str | os.PathLike)
            )
        elif kind is Kind.LOAD:
            self._loading(given, site, must_exist=True)
        elif kind is Kind.QUERY:
            ask = functools.partial(_answer, functools.partial(target, *args, **kwargs))
            self.testimony.answers.setdefault(f"{name}({', '.join(map(str, given))})", (ask, ask()))
        elif kind is Kind.CLOCK:
            self._session.tape.site = site
            return self._session.lose(fresh(called(*args, **kwargs)), [self.changing], "")
        elif kind is Kind.WORLD or not self._trusts:
            what = (
                "reads from outside the program"
                if kind is Kind.WORLD
                else "may have a state or effects of its own"
            )
            self._refuse(f"{unknown.name_of(function)} {what}", site)
        return called(*args, **kwargs)

    def _computing(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
        run: Callable[[], Any],
    ) -> Any:
        name, session, testimony = getattr(function, "__name__", ""), self._session, self.testimony
        is_global = function is np.random.seed or (
            bool(args) and libraries.is_global_generator(args[0])
        )
        number = int(
            is_global and function is not np.random.seed and isinstance(args[0], random.Random)
        )
        if name in _SEEDING and unknown.package_of(function) in ("numpy", "random"):
            if all(
                x is None or isinstance(x, random.Random | np.random.RandomState)
                for x in (*args, *kwargs.values())
            ):
                self._refuse("This seeds random numbers from outside the program", site)
            if is_global:
                self._seeded |= set() if self._has_drawn(number) else {number}
                testimony.output = testimony.output or site
            # A `RandomState` asks for a seed even if it is given one.
            with replaced(random, _urandom=os.urandom):
                return run()
        testimony.keeps_records |= name in _WRITE_BY_NAME
        if is_global and number not in self._seeded:
            self._refuse(
                "This uses the global generator of random numbers, without seeding it first", site
            )
        elif name in ("errstate", "seterr") and not {"ignore", "warn", None}.issuperset(
            kwargs.values()
        ):
            testimony.output = testimony.output or site
        result = run()
        # What describes a text, such as its length or its words, has no guard.
        if (
            not isinstance(result, lineage.TEXT)
            and args
            and (found := _shown_in(session, function, args))
        ):
            session.tape.site = site
            session.unguardable([lineage.value(session, found)])
        return result

    def _opening(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
        run: Callable[[], Any],
    ) -> Any:
        path, mode = (
            next(iter((*args, *kwargs.values())), None),
            str(args[1] if args[1:] else kwargs.get("mode", "r")),
        )
        is_a_store = isinstance(function, type)
        if (
            "w" in mode
            or "x" in mode
            or ("a" in mode and "+" not in mode)
            or (is_a_store and mode != "r")
        ):
            self.testimony.output = self.testimony.output or site
            self._written.add(os.path.splitext(str(path))[0])
            opened = run()
            return (
                self._session.lose(opened, [self.changing], "")
                if is_a_store and mode[0] in "ar"
                else opened
            )
        if "+" in mode:
            self._refuse("This file is both read and written", site)
        self._loading(args, site)
        return run()

    def _loading(self, args: tuple[Any, ...], site: Site, must_exist: bool = False) -> None:
        """A library may look for a missing file under other names."""
        path = args[0] if args else 0
        if not isinstance(path, str | bytes | os.PathLike):
            # A stream was opened in the function, or is one that the survey refuses.
            if isinstance(path, int):
                self._refuse("mpiad cannot tell which file this reads", site)
        elif must_exist and not os.path.exists(path):
            self._refuse("mpiad cannot tell which file this reads", site, will_pass=True)
        elif (name := os.fsdecode(path)) not in self.testimony.answers:
            changed = os.path.getmtime(name) if os.path.exists(name) else -math.inf
            started = self._session.started - (1 if changed.is_integer() else _CLOCK_SLACK_SECONDS)
            if changed >= started or os.path.splitext(name)[0] in self._written:
                self._refuse(
                    "This reads a file that has only just been written", site, will_pass=True
                )
            elif "://" in name or (
                changed > 0 and not (os.path.isfile(name) and os.path.getsize(name) <= _MOST_READ)
            ):
                self._refuse(
                    "This reads something that is too large to compare, or is no plain file", site
                )
            else:
                ask = functools.partial(_answer, functools.partial(_digest, name))
                self.testimony.answers[name] = ask, ask()

    def _inspect(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> None:
        """Find what the library may do with its arguments: call a function, or read an object's
        attributes.
        """
        name, hints = getattr(function, "__name__", ""), self._hints
        if name in _READ_BY_NAME:
            words = {word for x in args if isinstance(x, str) for word in x.split(".")}
            if not words <= self._survey.names:
                hints.names |= words
                self._refuse(
                    "This reads an attribute that mpiad had not found before the run",
                    site,
                    will_pass=True,
                )
        package = unknown.package_of(function).lstrip("_")
        reads_attributes = package not in (
            "builtins",
            "itertools",
            "collections",
        ) or name.startswith("format")
        for thing in _parts((*args, *kwargs.values()), 3 if reads_attributes else 0):
            kind = type(thing)
            if (
                callable(thing)
                and not isinstance(thing, type)
                and not (kind is MPI.Op and thing.is_predefined)
            ):
                inner, bound = _unbound(thing)
                harmless = (
                    (None, Kind.PURE, Kind.OUTPUT, Kind.UNKNOWN)
                    if self._trusts
                    else (None, Kind.PURE)
                )
                is_fine = self._kind(inner, bound, site) in harmless and inner not in (
                    getattr,
                    vars,
                    setattr,
                )
                if not is_fine or any(map(libraries.is_global_generator, bound)):
                    self._refuse(
                        f"{unknown.name_of(inner)} is called where mpiad cannot see it", site
                    )
            is_named = self._survey.is_users(kind) or libraries.is_a_namespace(kind)
            if reads_attributes and is_named and kind not in hints.opened:
                hints.opened.add(kind)
                self._refuse(
                    "This reads attributes that mpiad had not found before the run",
                    site,
                    will_pass=True,
                )


def are_warnings_errors() -> bool:
    """Whether an overflow or an invalid operation would now do more than warn.

    A replay has neither.
    """
    actions = (
        action for action, _, kind, *_ in warnings.filters if issubclass(RuntimeWarning, kind)
    )
    return next(actions, "") == "error" or not {"ignore", "warn"}.issuperset(np.geterr().values())


def has_messages(survey: Survey) -> bool:
    """Whether one is waiting on a communicator that the function can reach."""
    return any(MPI.Comm.Iprobe(comm) for comm in survey.comms)


def _unbound(target: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function that a call runs, and its object if it is a method."""
    while type(target) is functools.partial:
        target = target.func
    kind = type(target)
    if kind is MethodType:
        return target.__func__, (target.__self__,)
    if kind is BuiltinMethodType or kind is MethodWrapperType:
        owner = target.__self__
        if owner is not None and not isinstance(owner, ModuleType | type):
            return getattr(type(owner), target.__name__, target), (owner,)
    elif callable(target) and not isinstance(target, FunctionType | type):
        method = type(target).__call__
        if type(method) is FunctionType and not numba_kinds.is_kernel(target):
            return method, (target,)
    return target, ()


def _takes_only_arrays(function: Any, bound: tuple[Any, ...]) -> bool:
    """For the commonest calls, which need no closer look."""
    return (
        type(function) is np.ufunc
        or function is range
        or (bool(bound) and type(bound[0]) is np.ndarray)
    )


def _parts(things: tuple[Any, ...], depth: int) -> Iterator[Any]:
    """Other than plain data. Of a long container, the first few stand for all."""
    for thing in things:
        if type(thing) in (list, tuple, dict):
            items = iter(thing.values() if type(thing) is dict else thing)
            yield from (
                _parts(tuple(item for item, _ in zip(items, range(32))), depth - 1) if depth else ()
            )
        elif type(thing) not in _DATA:
            yield thing


def _shown_in(session: Session, function: Any, args: tuple[Any, ...]) -> lineage.Lineage | None:
    if function is len and id(args[0]) in session.shadow.tainted and not hasattr(args[0], "shape"):
        return lineage.of_one(session.shadow, args[0])
    is_a_method = getattr(function, "__objclass__", None) in (
        *lineage.TEXT,
        list,
        tuple,
        re.Pattern,
    )
    is_a_method &= getattr(function, "__name__", "") not in ("append", "insert")
    is_of_text = (
        is_a_method or function is len or function is ord or unknown.package_of(function) == "re"
    )
    texts = [x for x in args if isinstance(x, lineage.TEXT)] if is_of_text else []
    return lineage.inherited(session, texts) if texts else None


@functools.lru_cache(maxsize=512)
def _of_a_message(function: Any) -> tuple[bool, int | None]:
    """Whether the call pickles, and where it takes a source.

    One that depends on timing has a source past its end.
    """
    name = function.__name__.lower()
    if name.startswith(("test", "waitany", "waitsome", "get_status", "cancel")):
        return False, sys.maxsize
    names = persistent.parameters(function) if "recv" in name or "probe" in name else []
    return function.__name__[0].islower(), names.index("source") + 1 if "source" in names else None


def _holds(outer: Any, code: Any) -> bool:
    return any(
        inner == code or _holds(inner, code)
        for inner in outer.co_consts
        if type(inner) is type(code)
    )


def _generators() -> list[bytes]:
    return [pickle.dumps(np.random.get_state(legacy=False)), pickle.dumps(random.getstate())]


def _answer(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except OSError as error:
        return type(error)


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha1").digest()
