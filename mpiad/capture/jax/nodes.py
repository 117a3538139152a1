"""Recording a call of JAX as one node.

The call is made as the program has written it, so its results and errors are the original's. It is
then traced, and the jaxpr goes on the tape. Its inputs are the *operands*, which are the arrays and
floats among the leaves of the function and its arguments, and then the jaxpr's constants. Tracked
data that the call reaches in any other way is among those, as a placeholder (see `closures`).

Where tracing runs the user's code, the jaxpr's results are compared with the real ones. A result
that cannot be accounted for is lost. Inexact results are tracked, and all others are guarded, since
NumPy and Python take an index from JAX unseen.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from mpiad import compat
from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.jax import libraries, programs
from mpiad.capture.jax.closures import Closure
from mpiad.capture.jax.programs import TracedCall
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.session import ARRAY_TYPES, Call, Session, fresh, is_representable, type_of
from mpiad.execute.staged import ends_a_while_loop
from mpiad.rules import is_key
from mpiad.tables import Recent
from mpiad.trace.tape import Op, Value

_TRACES_KEPT = 512
_INERT = (int, str, type(None), type(...), type, np.dtype, np.integer, np.bool_)
_generations = itertools.count()

_UNSEEN = (
    "Active data reaches {} inside a JAX transformation, by a way that mpiad has not found.\n"
    "Pass it to the transformed function as an argument."
)
_COMMUNICATES = (
    "{} communicates with mpiad.ops, in a function that is being recorded.\n"
    "Use mpi4py outside it, or write the whole function with JAX and mpiad.ops."
)
_MESSAGES = "makes MPI calls, which tracing would repeat.\nMake them outside it."
_UNTRACEABLE = (
    "cannot be traced: {}\n"
    "Inside a JAX transformation, compute with jax.numpy on what is active, also in a closure."
)
_OUT_OF_REACH = (
    "reaches active data in a {}, where mpiad cannot follow it.\nPass that as an array argument."
)
_OTHER_RESULT = (
    "gives other results when it is traced again: the trace {}\n"
    "jax.jit keeps what a closure or a global held at its first call, "
    "so pass weights and keys as arguments."
)
_OTHER_LEAVES = "returns something else when it is traced.\nReturn arrays of a type that NumPy has."
_CHANGES_STATE = "changes the objects that it is given.\nReturn the new state instead."
_HAS_EFFECTS = "has effects, such as those of io_callback.\nMove them out of it."
_RULE_CLOSES_OVER = (
    "has a custom derivative that closes over active data.\nPass that to it as an argument."
)
_STOPS_BY_ITS_DATA = (
    "has a while loop that its data ends, perhaps before its derivative has converged.\n"
    "Write the loop in Python, give it a fixed count, or put mpiad.implicit around the solver."
)
_HIDDEN_RESULT = "has put its result in an object that is no pytree.\nReturn arrays."


class _Untraceable(Exception):
    """The call has no jaxpr. The text says why, as a sentence whose subject is the call."""


class _Input(NamedTuple):
    """A value of the tape, and what it is in this run. It is the meaning of a placeholder."""

    value: Value
    data: ndarray


class _CallTrace(NamedTuple):
    """A traced call, and how its jaxpr's inputs and results belong to the real call's."""

    op: Op
    operands: list[int]  # The positions of the leaves that are its first inputs.
    constants: list[_Input]  # Its other inputs.
    computed: list[int]  # The positions of its results among the leaves of the real result.
    leaves: int  # How many leaves that has.


class _JaxCalls:
    """What one recording knows about its calls of JAX."""

    def __init__(self) -> None:
        # By the structure and types of the arguments, for calls that need not be traced again.
        self.traces = Recent[Hashable, _CallTrace](_TRACES_KEPT)
        self.passive = Recent[Hashable, bool](_TRACES_KEPT)  # Calls with nothing in a closure.
        self.generation = next(_generations)
        # Whether the calls that JAX makes now are part of one that is about to be traced.
        self.is_covered = False

    @contextmanager
    def covering(self, is_covered: bool) -> Iterator[None]:
        was_covered, self.is_covered = self.is_covered, is_covered
        try:
            yield
        finally:
            self.is_covered = was_covered


def record(session: Session, call: Call) -> Any:
    """The handler of a traceable call."""
    state = session.kept(_JaxCalls)
    if compat.is_tracing():
        if not state.is_covered:
            session.refuse(call, session.causes([*call.things, call.function]), _UNSEEN)
        return call.run()
    return _Recorded(session, state, call).result()


def value_of(session: Session, thing: Any) -> Value:
    """The value of any array or float that JAX takes."""
    shadow = session.shadow
    if is_key(thing):
        return session.tape.constant(programs.as_numpy(thing))
    if (cause := shadow.tainted.about(thing)) and id(thing) not in shadow.jax_arrays:
        return shadow.lose(thing, [cause], "a call with no rule has made this JAX array.")
    return session.operand(thing)


def track(session: Session, array: Any, value: Value) -> None:
    """Note that a new array or number, of JAX's or of NumPy's, holds the value."""
    if value.type[1] not in TRACKED_DTYPES:
        session.guard(value, programs.as_numpy(array))
    elif libraries.is_array(array):
        session.shadow.track_jax_array(array, value)
    else:
        session.assign(array, value)


class _Recorded:
    """One call, on its way to the tape."""

    def __init__(self, session: Session, state: _JaxCalls, call: Call) -> None:
        self.session, self.state, self.call = session, state, call
        self.leaves, self.structure = _flattened(call)
        self.operands = [n for n, leaf in enumerate(self.leaves) if _is_operand(leaf)]
        self.key = self.structure, tuple(map(_kind, self.leaves))

    @functools.cached_property
    def closure(self) -> Closure:
        return Closure(*self._roots())

    def _roots(self) -> list[object]:
        others = (x for x in self.leaves if not isinstance(x, _INERT) and not _is_operand(x))
        function = self.call.function
        constructors = [getattr(function, name, None) for name in ("__init__", "__post_init__")]
        return [self.structure, *others, *(constructors if isinstance(function, type) else ())]

    @property
    def is_fixed(self) -> bool:
        """Whether the same arguments' types will give the same jaxpr, as under `jax.jit`."""
        if compat.is_jitted(self.call.function):
            return True
        return not (self.closure.functions or self.closure.arrays or self.hidden)

    @functools.cached_property
    def hidden(self) -> list[Any]:
        return self.closure.tracked(self.session.shadow)

    def result(self) -> Any:
        session, state, call = self.session, self.state, self.call
        is_given_any = any(session.touches(self.leaves[n]) for n in self.operands)
        trace = state.traces.get(self.key)
        if not is_given_any and not trace and (state.passive.get(self.key) or not self.hidden):
            if not state.passive.get(self.key) and self.is_fixed:
                state.passive[self.key] = True
            return call.run()

        # The call may donate its operands.
        values = {n: value_of(session, self.leaves[n]) for n in self.operands}
        data = {} if trace else {n: programs.as_numpy(self.leaves[n]) for n in self.operands}
        hidden = [] if trace else self.hidden
        messages = len(session.log.messages)
        with state.covering(True):
            # JAX may read NumPy's memory after it has returned, when the program overwrites that.
            result = jax.block_until_ready(call.run())
        session.tape.site = call.site
        results, structure = jax.tree.flatten(result)
        try:
            if len(session.log.messages) != messages:
                raise _Untraceable(_MESSAGES)
            if not _are_same(self.leaves, _flattened(call)[0]):
                raise _Untraceable(_CHANGES_STATE)
            is_a_wrapper = bool(results) and all(map(callable, results))
            if not trace and (not is_a_wrapper or compat.is_jitted(call.function)):
                trace = self._traced(results, values, data)
            if trace and trace.leaves != len(results):
                raise _Untraceable(_OTHER_LEAVES)
        except _Untraceable as problem:
            self._lose([result, *_flattened(call)[0]], values, hidden, str(problem))
            return result
        session.tape.site = call.site
        if opaque := [x for x in results if not isinstance(x, _INERT) and not _has_numbers(x)]:
            self._lose(opaque, values, hidden, _HIDDEN_RESULT)
        if not trace or not trace.computed:
            return result

        owned = list(results)
        for n in trace.computed:
            owned[n] = self._own(results[n], [*results[:n], *self.leaves, *hidden])
        inputs = [*map(values.__getitem__, trace.operands), *(x.value for x in trace.constants)]
        node = session.tape.add(trace.op, inputs, *(_type(owned[n]) for n in trace.computed))
        for n, value in zip(trace.computed, node.outputs):
            track(session, owned[n], value)
        is_as_it_was = all(new is old for new, old in zip(owned, results))
        return result if is_as_it_was else jax.tree.unflatten(structure, owned)

    def _own(self, leaf: Any, others: Sequence[object]) -> Any:
        """A result, or a copy of it if it is not new: `stop_gradient` returns its argument."""
        if type(leaf) in SCALAR_TYPES:
            return fresh(leaf)
        if isinstance(leaf, float):  # JAX has subclasses of its own, also of ndarray.
            return fresh(float(leaf))
        if isinstance(leaf, ndarray):
            return np.array(leaf)
        if not libraries.is_array(leaf) or is_key(leaf):
            return leaf
        is_old = self.session.shadow.knows(leaf) or any(leaf is other for other in others)
        return leaf.copy() if is_old else leaf

    def _traced(
        self, results: list[Any], values: dict[int, Value], data: dict[int, ndarray]
    ) -> _CallTrace:
        """Trace with all operands abstract, or else with only the tracked ones.

        The first serves for other values too, but the call may need some of them as they are.
        """
        tracked = [n for n in self.operands if values[n].data is None]
        try:
            trace = self._attempt(self.operands, results, data)
        except _Untraceable:
            if tracked == self.operands:
                raise
            return self._attempt(tracked, results, data)
        if self.is_fixed:
            self.state.traces[self.key] = trace
        return trace

    def _attempt(
        self, operands: list[int], results: list[Any], data: dict[int, ndarray]
    ) -> _CallTrace:
        computed: list[int] = []

        def flat(*tracers: jax.Array) -> list[jax.Array]:
            given = dict(zip(operands, tracers))
            leaves = [given.get(n, leaf) for n, leaf in enumerate(self.leaves)]
            function, args, kwargs = jax.tree.unflatten(self.structure, leaves)
            twins, _ = jax.tree.flatten(function(*args, **kwargs))
            if len(twins) != len(results):
                raise _Untraceable(_OTHER_LEAVES)
            for n, (twin, real) in enumerate(zip(twins, results)):
                is_passed_on = any(twin is x and real is self.leaves[m] for m, x in given.items())
                if isinstance(twin, jax.core.Tracer) and not is_passed_on:
                    if not (
                        _is_operand(real) or isinstance(real, int | float | np.generic | ndarray)
                    ):
                        raise _Untraceable(_OTHER_LEAVES)
                    computed.append(n)
            return [twins[n] for n in computed]

        shapes = [compat.shape_of(jax.typeof(self.leaves[n])) for n in operands]
        with self.state.covering(False), self._with_placeholders():
            try:
                program, _ = compat.trace(flat, *shapes)
            except _Untraceable:
                raise
            except Exception as error:  # The other ranks must reach the point where errors are due.
                first_line = str(error).partition("\n")[0]
                problem = f"{type(error).__name__}: {first_line}"
                raise _Untraceable(_UNTRACEABLE.format(problem)) from None
        self.session.tape.site = self.call.site
        program = compat.with_jit_literals_as_consts(program)
        constants = list(map(self._constant, program.consts))
        traced = TracedCall(compat.with_consts_as_inputs(program))
        self._check_equations(program, operands, constants)
        real = [results[n] for n in computed]
        if self.closure.functions and not program.effects and real:
            inputs = [*map(data.__getitem__, operands), *(x.data for x in constants)]
            again = list(map(np.asarray, programs.compiled(traced)(*inputs)))
            if problem := programs.difference(list(map(programs.as_numpy, real)), again, inputs):
                raise _Untraceable(_OTHER_RESULT.format(problem))
        elif [aval.shape for aval in program.out_avals] != list(map(np.shape, real)):
            raise _Untraceable(_OTHER_LEAVES)
        return _CallTrace(
            Op.of(programs.run, traced=traced), operands, constants, computed, len(results)
        )

    @contextmanager
    def _with_placeholders(self) -> Iterator[None]:
        session = self.session
        stand_ins: dict[int, object] = {
            id(x): compat.Placeholder(
                jax.typeof(x), _Input(value_of(session, x), programs.as_numpy(x))
            )
            for x in self.hidden
            if _is_operand(x)
        }
        traces = compat.own_traces(self.state.generation) if stand_ins else nullcontext()
        with self.closure.replaced(stand_ins), traces:
            if self.hidden and (left := Closure(*self._roots()).tracked(session.shadow)):
                raise _Untraceable(_OUT_OF_REACH.format(type(left[0]).__name__))
            yield

    def _constant(self, const: Any) -> _Input:
        if isinstance(const, compat.Placeholder):
            meaning: _Input = const.meaning
            return meaning
        if isinstance(const, jax.core.Tracer):
            raise _Untraceable(_OUT_OF_REACH.format("tracer of an outer transformation"))
        data = programs.as_numpy(const)
        return _Input(self.session.tape.constant(data, is_private=True), data)

    def _check_equations(
        self, program: compat.Program, operands: list[int], constants: list[_Input]
    ) -> None:
        """Refuse effects, and the custom derivatives that a closure's data would get past."""
        session = self.session
        if compat.ORDERED in program.effects:
            causes = session.causes([*(self.leaves[n] for n in operands), *self.hidden])
            session.refuse(self.call, causes, _COMMUNICATES)
        if not compat.only_prints(program):
            raise _Untraceable(_HAS_EFFECTS)
        if _stops_by_its_data(program, constants):
            raise _Untraceable(_STOPS_BY_ITS_DATA)
        rules = list(compat.own_custom_rules(program))
        if any(x.value.data is None for x in constants) and any(rules):
            raise _Untraceable(_RULE_CLOSES_OVER)
        if rules and self.hidden:
            # A rule is traced later, and would keep for good whatever its closure holds then.
            session.unguardable(session.causes(self.hidden))

    def _lose(
        self, made: list[object], values: dict[int, Value], hidden: list[Any], problem: str
    ) -> None:
        """Mark as lost all that is new in what the call has `made`."""
        session = self.session
        known = {*map(id, self.leaves), *map(id, self.closure.things)}
        new = [x for x in Closure(*made).things if id(x) not in known]
        new = [x for x in new if _has_numbers(x) and not session.shadow.knows(x)]
        causes = [*(x for x in values.values() if x.data is None), *session.causes(hidden)]
        if new or problem is not _HIDDEN_RESULT:
            session.unguardable(causes)
        reason = f"{name_of(self.call.function)} {problem}"
        for thing in new:
            if libraries.is_array(thing) and not is_key(thing) and thing.dtype in TRACKED_DTYPES:
                session.shadow.track_jax_array(thing, session.shadow.lose(thing, causes, reason))
            elif isinstance(thing, ndarray) and not thing.flags.writeable:
                session.refuse(self.call, causes, reason.replace("{", "{{").replace("}", "}}"))
            elif not libraries.is_array(thing) or jax.numpy.issubdtype(thing.dtype, np.inexact):
                session.lose(thing, causes, reason)


class _Same:
    """A key that is equal only for the same object."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def _kind(leaf: Any) -> Hashable:
    """All that a trace takes from a leaf."""
    if type(leaf) is slice:
        return slice, _literal(leaf.start), _literal(leaf.stop), _literal(leaf.step)
    if not _is_operand(leaf):
        return _literal(leaf)
    kind: Hashable = (
        jax.typeof(leaf) if libraries.is_array(leaf) else (id(type(leaf)), type_of(leaf))
    )
    return kind


def _literal(thing: object) -> Hashable:
    return (type(thing), thing) if isinstance(thing, _INERT) else _Same(thing)


def _flattened(call: Call) -> tuple[list[Any], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten((call.function, call.args, call.kwargs))


def _are_same(before: Sequence[object], after: Sequence[object]) -> bool:
    """Whether two flattenings have the same arrays. Flattening may make other leaves anew."""
    pairs = zip(before, after)
    return len(before) == len(after) and all(a is b for a, b in pairs if libraries.is_array(a))


def _is_operand(leaf: Any) -> bool:
    """Whether this is a float, or an array of a dtype that the tape can hold."""
    if libraries.is_array(leaf):
        return is_key(leaf) or leaf.dtype in TRACKED_DTYPES or leaf.dtype.kind in "biu"
    return type(leaf) in SCALAR_TYPES or (type(leaf) in ARRAY_TYPES and is_representable(leaf))


def _has_numbers(thing: object) -> bool:
    return isinstance(thing, float | complex | np.inexact | ndarray) or libraries.is_array(thing)


def _type(result: Any) -> tuple[tuple[int, ...], np.dtype]:
    if is_key(result):
        result = jax.random.key_data(result)
    return (result.shape, result.dtype) if libraries.is_array(result) else type_of(result)


def _stops_by_its_data(program: compat.Program, constants: Sequence[_Input]) -> bool:
    """Whether a while loop's end depends on a float operand or on a tracked constant."""
    active = [jax.dtypes.issubdtype(aval.dtype, np.inexact) for aval in program.in_avals]
    active += [x.value.data is None for x in constants]
    return ends_a_while_loop(compat.with_consts_as_inputs(program), active)
