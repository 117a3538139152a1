"""Recording a kernel that has no translation as Python.

The compiled kernel always runs, and its result and effects are the truth. Its Python function is
then recorded on the same inputs. That is another program, with other integers and globals, so
wherever the two disagree the result is lost. The first call from each line also compares them on
inputs that are slightly moved.
"""

import contextlib
import copy
import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import properties
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES, owned
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.numba import jitclasses, surroundings, trials
from mpiad.capture.numba.numba_kinds import is_kernel, with_source
from mpiad.capture.numba.python_versions import stand_in
from mpiad.capture.numba.state import KernelState
from mpiad.capture.session import Call, Session, type_of
from mpiad.kernels import generators
from mpiad.typing import UserFunction

_DIFFERS = (
    "the compiled {} does not compute what its Python source does, which is all that mpiad can"
    " record.\n"
    "Pass it random numbers and globals that change as arguments,"
    " and give its integers a type that cannot overflow."
)
_RESULT = -1  # It stands among the numbers of a call's arrays for what the call returns.
_FAILED = object()  # The result of a Python function that has raised or cannot be trusted.
_PLAIN = ndarray | np.generic | int | float | complex | str | None

# NumPy's and Python's generators, in the states that numba's have.
_RandomStates = tuple[tuple[Any, ...], tuple[Any, ...]]


def record(session: Session, call: Call, python: UserFunction) -> object:
    """Make the call, and give its results the derivatives of `python` where the two agree."""
    state, place = session.kept(KernelState), (id(call.function), call.site)
    draws = surroundings.remembered(session, with_source(call.function), call.things).draws
    randoms = _like_numbas() if draws else None
    nearby = None if place in state.differences else _MovedTrial(session, call, randoms)
    spare = trials.mapped(call, _spare)
    arrays = trials.writable_arrays(spare)
    adoption = _Adoption(session, call, arrays)
    before = [array.copy() for array in arrays]
    causes = list(map(session.shadow.peek, arrays))

    truth = owned(call.run())
    after = [array.copy() for array in arrays]
    trials.refill(arrays, before)
    start, recorded = time.monotonic(), _FAILED
    with trials.aside(session):
        with contextlib.suppress(Exception):
            recorded = _run(python, spare, randoms)
        has_drawn = randoms is not None and _has_drawn(randoms)
    if nearby:
        differences = nearby.differences(python, time.monotonic() - start)
        # Draws that cannot be compared nearby may have agreed by chance, as when they meet zeros.
        state.differences[place] = set() if differences is None and not has_drawn else differences

    is_wrong = recorded is _FAILED or state.differences[place] is None
    differences = state.differences[place] or set()
    wrong = [
        array
        for number, (array, old, true, cause) in enumerate(zip(arrays, before, after, causes))
        if number in differences
        or not adoption.judge.are_close(array, true)
        or (is_wrong and ((old != true).any() or session.shadow.cause(array) is not cause))
    ]
    trials.refill(arrays, after)
    session.tape.site = call.site
    for array in wrong:
        adoption.lost(array)
    for original, used in zip(call.things, spare.things):
        if used is not original and type(original) is list:
            original[:] = adoption.adopted(original, used)
        elif jitclasses.names_in(original):
            adoption.adopted(original, _FAILED if is_wrong else used)
        elif used is not original and session.touches(*filter(newness(arrays), reachable([used]))):
            adoption.lost(original)
    return adoption.adopted(truth, _FAILED if is_wrong or _RESULT in differences else recorded)


class _Adoption:
    """Gives the true results of a call the derivatives of the recorded ones. Make it first."""

    def __init__(self, session: Session, call: Call, arrays: Sequence[ndarray]) -> None:
        self._session, self._arrays = session, arrays
        self._lineage = lineage.of(session, call.things)
        self._reason = _DIFFERS.format(call.function.__name__)
        self.judge = trials.Judge(session, call)

    def lost(self, thing: object) -> object:
        assert self._lineage
        causes = [lineage.value(self._session, self._lineage)]
        return self._session.lose(thing, causes, self._reason)

    def adopted(self, true: Any, twin: object) -> Any:
        """The true result, with the derivative of its recorded twin."""
        session = self._session
        if isinstance(true, tuple | list):
            twins: Sequence[object] = [_FAILED] * len(true)
            if isinstance(twin, tuple | list) and len(twin) == len(true):
                twins = twin
            return getattr(type(true), "_make", type(true))(map(self.adopted, true, twins))
        if jitclasses.names_in(true):
            self._adopt_fields(true, twin)
            return true
        if not newness(self._arrays)(true) or isinstance(true, int | np.integer | str | None):
            return true
        if not lineage.is_inexact(true) or not self.judge.are_close(twin, true):
            return self.lost(true)
        if type(true) in SCALAR_TYPES and type(twin) in SCALAR_TYPES:
            return session.copied(true, twin)
        return session.assign(true, session.converted(session.operand(twin), type_of(true)))

    def _adopt_fields(self, instance: object, twin: object) -> None:
        for name in jitclasses.names_in(instance):
            own, other = getattr(instance, name), getattr(twin, name, _FAILED)
            is_numeric = isinstance(own, ndarray | np.generic | int | float | complex)
            if is_numeric or jitclasses.names_in(own):
                properties.keep(self._session, instance, name, self.adopted(own, other))
            elif other is _FAILED or self._session.touches(other):
                self.lost(instance)


class _MovedTrial:
    """A comparison on moved copies of a call's inputs. Make it before the call changes those."""

    def __init__(self, session: Session, call: Call, randoms: _RandomStates | None) -> None:
        self._session, self._randoms = session, randoms
        self._judge = trials.Judge(session, call)
        self._states = {name: generators.live_state(name).copy() for name in generators.STATES}
        can_be_copied = all(
            isinstance(x, _PLAIN) or is_kernel(x) for x in lineage.exposed(call.things)
        )
        # One more run would advance the generators of numba's other threads.
        is_threaded = randoms and getattr(call.function, "targetoptions", {}).get("parallel")
        copies = 2 if can_be_copied and not is_threaded else 0
        self._calls = [trials.moved_call(session, call) for _ in range(copies)]

    def differences(self, python: UserFunction, usual_seconds: float) -> set[int] | None:
        """The numbers of the arrays, and `_RESULT`, in which the two versions differ.

        None if they cannot be compared.
        """
        if not self._calls:
            return None
        ours, theirs = self._calls
        with trials.aside(self._session):
            try:
                with trials.deadline(usual_seconds):
                    recorded = _run(python, ours, self._randoms)
                for name, state in self._states.items():
                    generators.live_state(name)[:] = state
                true = theirs.run()
            except Exception:  # The moved inputs are not valid ones.
                return None
        arrays = zip(trials.writable_arrays(ours), trials.writable_arrays(theirs))
        pairs = {**dict(enumerate(arrays)), _RESULT: (recorded, true)}
        return {number for number, pair in pairs.items() if not self._judge.are_close(*pair)}


def _like_numbas() -> _RandomStates:
    """All are Mersenne Twisters, and most distributions use their words in the same way."""
    words, position, spare = generators.unpacked("np.random")
    numpys = "MT19937", words, position, spare is not None, spare or 0.0
    words, position, spare = generators.unpacked("random")
    return numpys, (random.Random.VERSION, (*words.tolist(), position), spare)


def _has_drawn(randoms: _RandomStates) -> bool:
    """Whether NumPy's or Python's generator has left these states."""
    numpys, pythons = randoms
    is_as_it_was = all(map(np.array_equal, np.random.get_state(), numpys))
    return not is_as_it_was or random.getstate() != pythons


def _run(python: UserFunction, call: Call, randoms: _RandomStates | None) -> object:
    if randoms:
        np.random.set_state(randoms[0])
        random.setstate(randoms[1])
    return python(*call.args, **call.kwargs)


def _spare(thing: Any) -> object:
    """A copy of a container or a generator, for a second run to change. Arrays are not copied."""
    if jitclasses.names_in(thing):
        fields = {name: _spare(x) for name, x in jitclasses.fields(thing).items()}
        return stand_in(jitclasses.type_of(thing), **fields)
    if str(type(thing).__module__).startswith("numba.typed"):
        return dict(thing) if hasattr(thing, "keys") else list(thing)
    if isinstance(thing, np.random.Generator):
        return copy.deepcopy(thing)
    return thing.copy() if type(thing) in (list, set) else thing
