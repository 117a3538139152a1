"""Watching a recorded run for what a survey cannot find: files, clocks, randomness, messages.

The witness sees each call that the program makes, and sorts it by its `CallEffect`. A pure call is
checked for what it may do with its arguments. A query or a loaded file becomes an answer that must
be the same before a replay. What a clock gives is lost, so the recording can serve only if nothing
depends on it. Anything else that reads from outside is an obstacle.

If the function has effects, it will run beside every replay. What decides only its output then
needs no guard, and may come from anywhere (`showing`).

After the run, a second survey shows whether the function has changed what it reads.
"""

import functools
import io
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
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from mpiad.capture.dispatch import registry
from mpiad.capture.dispatch.packages import name_of, package_of
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, variables
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.reach import nested_code
from mpiad.capture.mpi import comms, persistent
from mpiad.capture.numba import numba_kinds
from mpiad.capture.numba.state import KernelState
from mpiad.capture.outside import libraries, snapshot
from mpiad.capture.outside.libraries import CallEffect
from mpiad.capture.outside.showing import SHOWN_COLLECTIVES
from mpiad.capture.outside.snapshot import Snapshot
from mpiad.capture.outside.survey import Survey
from mpiad.capture.outside.testimony import Files, Testimony
from mpiad.capture.session import Call, Session, fresh, type_of
from mpiad.compat.cpython import replaced
from mpiad.errors import Site
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value
from mpiad.typing import UserFunction

_NUMPY, _PYTHON = range(2)  # The global generators of random numbers.
_MOST_INSPECTED = 32  # Items of one container.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ONLY_WARNING = frozenset({"ignore", "warn", None})
_SEEDING = frozenset({"seed", "Random", "RandomState"})
_READ_BY_NAME = frozenset({"getattr", "hasattr", "attrgetter", "methodcaller"})
_WRITE_BY_NAME = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})
_OUTSIDERS = "The function communicates with ranks that are not in comm="
_DATA = frozenset({np.ndarray, int, float, np.float64, str, bool, type(None), range, slice})


class Witness:
    """Watches one run: `watching` goes around it, and then all ranks call `finish`.

    The survey must just have been taken. If it `trusts`, the calls of unknown libraries count as
    pure.
    """

    def __init__(self, survey: Survey, before: Snapshot) -> None:
        self.testimony = Testimony()
        self.seconds = 0.0  # How long a survey takes.
        # The passive arrays that a replay takes as inputs, and what they are on the tape at first.
        self.variables = [snapshot.arrays(survey)[number] for number in before.variables]
        self.starts = [Value(type_of(array)) for array in self.variables]
        # The cause of whatever a clock or an open file gives.
        self.changing = Value(((), np.dtype(bool)))
        self._survey = survey
        self._before = before
        self._codes = {sources.plain_code(function.__code__) for function in survey.functions}
        # By a function's identity. The function is held, so that it keeps that.
        self._effects: dict[int, tuple[CallEffect, object]] = {}
        self._comms: dict[int, MPI.Comm] = {}  # Those that have been checked.
        self._generators = _generators()
        self._seeded: set[int] = set()  # The global generators that the run has seeded.
        self._scratch = [(place, x) for place, x in survey.floats if place in survey.hints.scratch]
        self.has_effects = False  # On any rank, once the run has ended.
        self._touched = {(file, n) for file, found in survey.found for n in found.touched}
        self.shown_lines = {(file, n) for file, found in survey.found for n in found.shown}
        if survey.trusts:  # The function will not run, so nothing could check a replay.
            self.shown_lines.clear()
        self._collectives = SHOWN_COLLECTIVES - survey.hints.distrusted
        self._shown_messages = Counter[tuple[str, int]]()  # Their calls on the touched lines.
        self._shows_the_world: Site | None = None  # A shown line that reads from outside.

    @contextmanager
    def watching(self, session: Session) -> Iterator[None]:
        """Watch the calls in the block. The user's code must be instrumented by now."""
        self._session = session
        self._files = Files(self.testimony, session.started)
        session.on_call, session.shown_lines = self._seen, self.shown_lines
        for array, value in zip(self.variables, self.starts):
            session.shadow.track_alone(array, value)
        for _, number in self._scratch:
            session.lose(number, [self.changing], "")
        leftovers = session.causes(number for _, number in self._scratch)
        variables.begin(session, [*self.starts, *leftovers])
        for code in [f.__code__ for f in self._survey.functions if not sources.is_instrumented(f)]:
            site = Site(code.co_filename, code.co_firstlineno)
            self.testimony.refuse(f"mpiad cannot see what {code.co_qualname} does", site)
        with replaced(random, _urandom=self._entropy):
            yield

    def finish(self, group: Group) -> None:
        """Complete the testimony. All ranks of the group call this, before the tape is linked."""
        start = time.process_time()
        after = self._survey.again()
        self.seconds = time.process_time() - start
        testimony = self.testimony
        if any(self._has_drawn(number) for number in {_NUMPY, _PYTHON} - self._seeded):
            testimony.refuse(
                "The function draws from the global generator of random numbers, "
                "without seeding it first"
            )
        if site := self._session.kept(KernelState).draws_at:
            testimony.refuse("This kernel draws random numbers", site)
        self._check_messages(group, after)
        if after.obstacle:
            self.testimony.refuse(*after.obstacle)
        else:
            self._compare(after)
        self._agree_on_output(group)

    def _compare(self, after: Survey) -> None:
        testimony, before = self.testimony, self._before
        testimony.keeps_state = before.other_name(after) or self._written_to(after)
        self._note_leftovers(after)
        are_same_containers = all(map(operator.is_, self._survey.containers, after.containers))
        is_as_it_was = before.has_same_aside(after) and are_same_containers
        testimony.keeps_records |= not is_as_it_was or any(map(self._is_active, after.things))
        self._session.on_call = None

    def _note_leftovers(self, after: Survey) -> None:
        """Note where the run has left tracked data, which the next call will find changed."""
        shadow, hints, testimony = self._session.shadow, after.hints, self.testimony
        old = {(place, id(number)) for place, number in self._scratch}
        for place, number in after.floats:
            if (place, id(number)) in old:
                hints.scratch.discard(place)
            elif id(number) in shadow.scalars or place in hints.scratch:
                hints.scratch.add(place)
                testimony.keeps_state = testimony.keeps_state or place[0]
        for (key, memory), array in zip(after.memories.items(), snapshot.arrays(after)):
            if key not in after.shared and shadow.cause(array) not in (None, *self.starts):
                hints.written.add(memory.label)

    def _agree_on_output(self, group: Group) -> None:
        """Check that the ranks show the same collectives, and drop the guards of shown lines."""
        testimony = self.testimony
        has_effects = bool(testimony.output or testimony.keeps_state or testimony.keeps_records)
        effects, messages = zip(*group.gather((has_effects, self._shown_messages)))
        self.has_effects = any(effects)
        if any(theirs != messages[0] for theirs in messages):
            self._survey.hints.distrusted |= SHOWN_COLLECTIVES
            testimony.refuse("One rank may use what another only shows", will_pass=True)
        if self._shows_the_world and not self.shown_lines:
            testimony.refuse("This reads from outside the program", self._shows_the_world)
        if not self.has_effects:
            self.shown_lines.clear()
        elif self.shown_lines:
            for node in self._session.shown_guards:
                node.op = Op(tape_ops.dependence)

    def _has_drawn(self, number: int) -> bool:
        return self._generators[number] != _generators()[number]

    def _written_to(self, after: Survey) -> str | None:
        """The name of an array that the run has written to, if there is one."""
        shadow = self._session.shadow
        changed = self._before.changed(after)
        starts = dict(zip(self._before.variables, zip(self.starts, self.variables)))
        arrays = snapshot.arrays(after)
        for number, (key, memory) in enumerate(after.memories.items()):
            array = arrays[number]
            value, old = starts.get(number, (None, array))
            is_written = key not in after.shared and shadow.cause(array) is not value
            if number in changed or is_written or (value and old is not array):
                return memory.label
        return None

    def _is_active(self, thing: object) -> bool:
        shadow, key = self._session.shadow, id(thing)
        return key in shadow.scalars or key in shadow.derived or key in shadow.tainted

    def _check_messages(self, group: Group, after: Survey) -> None:
        """Check that every message begins and ends within the function.

        A replay sends only the active ones.
        """
        counts = Counter((m.kind, m.used, m.peer, m.tag) for m in self._session.log.messages)
        sent = {member: Counter[Hashable]() for member in group.members}
        received = {member: Counter[Hashable]() for member in group.members}
        for (kind, used, peer, tag), count in counts.items():
            if not group.includes(used.members):
                self.testimony.refuse(_OUTSIDERS)
            elif kind != "collective" and peer is not None and peer >= 0:
                by_peer = sent if kind == "send" else received
                by_peer[used.members[peer]][used.members, tag] += count
        if group.exchange(list(sent.values())) != list(received.values()) or has_messages(after):
            self.testimony.refuse("A message begins or ends outside the function")

    def _entropy(self, count: int) -> bytes:
        """Stands in for the source of seeds that NumPy uses when it is given none."""
        reason = "The function makes a generator of random numbers without a seed"
        self.testimony.refuse(reason, self._session.tape.site)
        return os.urandom(count)

    def _seen(self, target: Any, called: UserFunction, site: Site) -> UserFunction:
        """What to call in place of `called`, which stands for `target`."""
        obstacle = self.testimony.obstacle
        if (obstacle and not obstacle.will_pass) or sources.has_twins(site.file):
            return called
        if threading.get_ident() != self._session.thread:
            return called
        function, bound = unbound(target)
        effect = self._effect(function, site)
        if effect is None or (effect is CallEffect.PURE and _takes_only_arrays(function, bound)):
            return called
        if effect is CallEffect.MESSAGE:
            return self._communicating(function, bound, called, site)
        return functools.partial(self._call, effect, target, called, site)

    def _communicating(
        self, function: object, bound: tuple[object, ...], called: UserFunction, site: Site
    ) -> UserFunction:
        if getattr(function, "__name__", "") in self._collectives and site[:2] in self._touched:
            self._shown_messages[site[:2]] += 1
        for comm in bound:
            if id(comm) not in self._comms and isinstance(comm, MPI.Comm):
                self._comms[id(comm)] = comm
                if comm and _has_outsiders(comm):
                    self.testimony.refuse(_OUTSIDERS, site)
        is_pickled, source = _of_a_message(function)

        def communicate(*args: object, **kwargs: object) -> object:
            if is_pickled:
                self._inspect(function, args, kwargs, site)
            if source is not None:
                given = (*bound, *args)
                named = kwargs.get("source", MPI.ANY_SOURCE)
                rank = given[source] if source < len(given) else named
                self.testimony.is_racy |= rank == MPI.ANY_SOURCE
            return called(*args, **kwargs)

        return communicate if is_pickled or source is not None else called

    def _effect(self, function: object, site: Site) -> CallEffect | None:
        """The effect of a call, or None for the user's own code, which is watched call by call."""
        if registry.is_registered(function):
            return CallEffect.UNKNOWN
        if known := self._effects.get(id(function)):
            return known[0]
        is_users = self._survey.is_users
        if isinstance(function, FunctionType | type) and is_users(function):
            methods = [getattr(function, name, None) for name in _CONSTRUCTORS]
            for each in methods if isinstance(function, type) else [function]:
                if type(each) is FunctionType and is_users(each):
                    self._check_surveyed(each, site)
            return None
        is_python = type(function) is FunctionType
        if type(function) is FunctionType and function.__code__.co_filename == "<string>":
            return None
        if numba_kinds.is_kernel(function) or (not is_python and hasattr(function, "cache_info")):
            inner = getattr(function, "py_func", None) or getattr(function, "__wrapped__", function)
            return None if type(inner) is FunctionType and is_users(inner) else CallEffect.UNKNOWN
        effect = libraries.effect_of(function)
        self._effects[id(function)] = effect, function
        return effect

    def _check_surveyed(self, function: FunctionType, site: Site) -> None:
        code = sources.plain_code(function.__code__)
        # A function that was defined during the run is a part of the function around it.
        inner_codes = (inner for outer in self._codes for inner in nested_code(outer))
        if code not in self._codes and code not in inner_codes:
            self._survey.hints.names.add(function.__name__)
            reason = f"mpiad had not found {function.__qualname__} before the run"
            self.testimony.refuse(reason, site, will_pass=True)
        self._codes.add(code)

    def _call(
        self,
        effect: CallEffect,
        target: UserFunction,
        called: UserFunction,
        site: Site,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Make a library's call, and note its effect."""
        testimony = self.testimony
        function, bound = unbound(target)
        given, named = (*bound, *args), kwargs
        if type(target) is functools.partial:
            given, named = (*bound, *target.args, *args), target.keywords | kwargs
        if effect is CallEffect.PURE:
            passed = (*given[len(bound) :], *named.values())
            if any(map(libraries.is_a_stream_to_write, passed)):
                effect = CallEffect.OUTPUT
        if effect is CallEffect.PURE or effect is CallEffect.OUTPUT or effect is CallEffect.UNKNOWN:
            self._inspect(function, given, named, site)

        if effect is CallEffect.PURE:
            return self._computing(function, given, named, site, lambda: called(*args, **kwargs))
        if effect is CallEffect.OPEN:
            if self._files.opening(Call(function, given, named, site)):
                return self._session.lose(called(*args, **kwargs), [self.changing], "")
        elif effect is CallEffect.OUTPUT:
            testimony.shows(site)
            if any(isinstance(x, io.StringIO | io.BytesIO) for x in (*given, *named.values())):
                self.shown_lines.clear()  # The function may read that back.
            if given and isinstance(given[0], str | os.PathLike):
                self._files.writing(os.fspath(given[0]))
        elif effect is CallEffect.LOAD:
            self._files.loading(given, site, must_exist=True)
        elif effect is CallEffect.QUERY:
            subject = f"{getattr(function, '__name__', '')}({', '.join(map(str, given))})"
            testimony.ask(subject, functools.partial(target, *args, **kwargs))
        elif effect is CallEffect.CLOCK:
            self._session.tape.site = site
            return self._session.lose(fresh(called(*args, **kwargs)), [self.changing], "")
        elif effect is CallEffect.WORLD and site[:2] in self.shown_lines:
            testimony.shows(site)
            self._shows_the_world = site
        elif effect is CallEffect.WORLD:
            testimony.refuse(f"{name_of(function)} reads from outside the program", site)
        elif not self._survey.trusts:
            testimony.refuse(f"{name_of(function)} may have a state or effects of its own", site)
        return called(*args, **kwargs)

    def _computing(
        self,
        function: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        site: Site,
        run: Callable[[], object],
    ) -> object:
        """Make a pure call, which may still seed or use a generator, or describe a text."""
        name = getattr(function, "__name__", "")
        session, testimony = self._session, self.testimony
        generator = _global_generator(function, args)
        if name in _SEEDING and package_of(function) in ("numpy", "random"):
            things = (*args, *kwargs.values())
            if all(isinstance(x, random.Random | np.random.RandomState | None) for x in things):
                testimony.refuse("This seeds random numbers from outside the program", site)
            if generator is not None:
                if not self._has_drawn(generator):
                    self._seeded.add(generator)
                testimony.shows(site)
            # A `RandomState` asks for a seed even if it is given one.
            with replaced(random, _urandom=os.urandom):
                return run()
        testimony.keeps_records |= name in _WRITE_BY_NAME
        if generator is not None and generator not in self._seeded:
            reason = "This uses the global generator of random numbers, without seeding it first"
            testimony.refuse(reason, site)
        elif name in ("errstate", "seterr") and not _ONLY_WARNING.issuperset(kwargs.values()):
            testimony.shows(site)
        result = run()
        # What describes a text, such as its length or its words, has no guard.
        may_describe = args and not isinstance(result, lineage.TEXT)
        if may_describe and (found := _shown_in(session, function, args)):
            session.tape.site = site
            session.unguardable([lineage.value(session, found)])
        return result

    def _inspect(
        self, function: object, args: tuple[object, ...], kwargs: dict[str, object], site: Site
    ) -> None:
        """Find what a library may do with its arguments: call them, or read their attributes."""
        name = getattr(function, "__name__", "")
        survey = self._survey
        if name in _READ_BY_NAME:
            words = {word for x in args if isinstance(x, str) for word in x.split(".")}
            if not words <= survey.names:
                survey.hints.names |= words
                reason = "This reads an attribute that mpiad had not found before the run"
                self.testimony.refuse(reason, site, will_pass=True)
        only_holds = package_of(function).lstrip("_") in ("builtins", "itertools", "collections")
        reads_attributes = not only_holds or name.startswith("format")
        for thing in _parts((*args, *kwargs.values()), 3 if reads_attributes else 0):
            kind = type(thing)
            is_predefined = kind is MPI.Op and thing.is_predefined
            if callable(thing) and not isinstance(thing, type) and not is_predefined:
                self._check_callback(thing, site)
            is_named = survey.is_users(kind) or libraries.is_a_namespace(kind)
            if reads_attributes and is_named and kind not in survey.hints.opened:
                survey.hints.opened.add(kind)
                reason = "This reads attributes that mpiad had not found before the run"
                self.testimony.refuse(reason, site, will_pass=True)

    def _check_callback(self, callback: object, site: Site) -> None:
        """Check that a function is harmless, since no hook sees a library call it."""
        function, bound = unbound(callback)
        harmless = [None, CallEffect.PURE]
        if self._survey.trusts:
            harmless += CallEffect.OUTPUT, CallEffect.UNKNOWN
        is_fine = self._effect(function, site) in harmless
        is_fine = is_fine and function not in (getattr, vars, setattr)
        if not is_fine or any(map(libraries.is_global_generator, bound)):
            self.testimony.refuse(f"{name_of(function)} is called where mpiad cannot see it", site)


def are_warnings_errors() -> bool:
    """Whether an overflow or an invalid operation would now do more than warn.

    A replay has neither.
    """
    filters = warnings.filters
    actions = (action for action, _, kind, *_ in filters if issubclass(RuntimeWarning, kind))
    return next(actions, "") == "error" or not {"ignore", "warn"}.issuperset(np.geterr().values())


def has_messages(survey: Survey) -> bool:
    """Whether a message is waiting on a communicator that the function can reach."""
    return any(MPI.Comm.Iprobe(comm) for comm in survey.comms)


def _has_outsiders(comm: MPI.Comm) -> bool:
    return not Group.running().includes(comms.members_of(comm))


def _global_generator(function: object, args: tuple[object, ...]) -> int | None:
    """Which global generator of random numbers the call uses, if any."""
    if function is np.random.seed:
        return _NUMPY
    if not args or not libraries.is_global_generator(args[0]):
        return None
    return _PYTHON if isinstance(args[0], random.Random) else _NUMPY


def unbound(target: Any) -> tuple[Any, tuple[Any, ...]]:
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


def _takes_only_arrays(function: object, bound: tuple[object, ...]) -> bool:
    """Whether this is one of the commonest calls, which need no closer look."""
    is_an_array_method = bool(bound) and type(bound[0]) is np.ndarray
    return is_an_array_method or type(function) is np.ufunc or function is range


def _parts(things: Iterable[Any], depth: int) -> Iterator[Any]:
    """The things other than plain data. Of a long container, the first few stand for all."""
    for thing in things:
        if type(thing) in (list, tuple, dict):
            if depth:
                items = thing.values() if type(thing) is dict else thing
                yield from _parts(tuple(islice(items, _MOST_INSPECTED)), depth - 1)
        elif type(thing) not in _DATA:
            yield thing


def _shown_in(session: Session, function: object, args: tuple[object, ...]) -> Lineage | None:
    """The lineage of the text that a call describes, if it is one that does."""
    if function is len and id(args[0]) in session.shadow.tainted and not hasattr(args[0], "shape"):
        return lineage.of_one(session.shadow, args[0])
    owner = getattr(function, "__objclass__", None)
    is_a_method = owner in (*lineage.TEXT, list, tuple, re.Pattern)
    is_a_method &= getattr(function, "__name__", "") not in ("append", "insert")
    is_of_text = is_a_method or function is len or function is ord or package_of(function) == "re"
    texts = [x for x in args if isinstance(x, lineage.TEXT)] if is_of_text else []
    return lineage.inherited(session, texts) if texts else None


@functools.lru_cache(maxsize=512)
def _of_a_message(function: Any) -> tuple[bool, int | None]:
    """Whether a call of mpi4py pickles, and at which position it takes a source.

    A call that depends on timing has a source past its end, which counts as a wildcard.
    """
    name = function.__name__.lower()
    if name.startswith(("test", "waitany", "waitsome", "get_status", "cancel")):
        return False, sys.maxsize
    names = persistent.parameters(function) if "recv" in name or "probe" in name else []
    source = names.index("source") + 1 if "source" in names else None
    return function.__name__[0].islower(), source


def _generators() -> list[bytes]:
    """The states of the global generators: NumPy's, and then Python's."""
    return [pickle.dumps(np.random.get_state(legacy=False)), pickle.dumps(random.getstate())]
