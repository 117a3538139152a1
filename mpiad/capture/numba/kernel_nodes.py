"""A call of a numba kernel as one node, whose block has the kernel's generated derivatives."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numba.core import types
from numba.core.dispatcher import Dispatcher
from numpy import ndarray

from mpiad.capture.dispatch import properties
from mpiad.capture.numba import jitclasses, trials
from mpiad.capture.numba.kernel_arguments import (
    FlatArguments,
    Thing,
    as_inputs,
    filled,
    numba_type,
)
from mpiad.capture.numba.numba_kinds import with_source
from mpiad.capture.session import Call, Session, type_of
from mpiad.capture.solvers import nodes
from mpiad.compat import numba as compat_numba
from mpiad.execute import KernelCall, KernelParameter, inputs_among, lenders_of
from mpiad.kernels import (
    FAILURES,
    Assigning,
    Kernel,
    KernelPart,
    Leaf,
    Pattern,
    Unknown,
    Values,
    generators,
)
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value
from mpiad.trace.whole_blocks import as_block


class KernelNode:
    """A call that is about to become a node. Making one may raise `Unknown`."""

    def __init__(self, session: Session, call: Call) -> None:
        self._session, self._call = session, call
        self._flat = flat = FlatArguments(call)
        self._inputs, self._parameters = as_inputs(flat)
        leaves = tuple(
            Leaf(numba_type(thing, bool(parameter.view)), parameter.input, session.touches(thing))
            for thing, parameter in zip(flat.things, self._parameters)
        )
        self.kernel, self._block_for = _translated(with_source(call.function), flat.pattern, leaves)
        for generator in self.kernel.generators:
            self._parameters.append(KernelParameter(len(self._inputs), is_array=True))
            self._inputs.append(generators.live_state(generator))
        self._written = inputs_among(self._parameters, self.kernel.writes)
        self.has_instances = bool(flat.instances)
        self._assigned: list[tuple[object, str]] = []  # The fields that the kernel assigns to.
        if isinstance(self.kernel.result, Assigning):
            for instance, values in zip(call.args, self.kernel.result.fields):
                names = jitclasses.names_in(instance)
                self._assigned += [(instance, name) for name, x in zip(names, values) if x]
        if self._assigned and len(set(flat.instances)) < len(flat.instances):
            raise Unknown("an assignment to a field of an instance that it is given twice")

    def check_inputs(self) -> None:
        """Make sure that sweeps will get through at these inputs, or raise `Unknown`."""
        if self.kernel.has_open_loops:
            self._allow_passes()
        if self.kernel.ties.matter(self._inputs, self._parameters):
            raise Unknown("a test that is tied here, and that decides an output with no derivative")

    def _allow_passes(self) -> None:
        def run(is_sure_to_end: bool) -> None:
            self.kernel.allow_passes_at(self._values(self._copies()), is_sure_to_end)

        with suppress(*FAILURES):  # The real call is about to raise.
            try:
                run(is_sure_to_end=isinstance(self._call.function, KernelPart))
            except OverflowError:
                # The user's kernel goes first, since it may raise where the translation goes on.
                with trials.aside(self._session), suppress(Exception):
                    self._run_original(self._copies())
                    run(is_sure_to_end=True)

    def _copies(self) -> list[ndarray]:
        return [np.array(x, order="C") for x in self._inputs]

    def _moved_copies(self) -> list[ndarray]:
        generator = np.random.default_rng(0)
        moved = (trials.moved(self._session, generator, x) for x in self._inputs)
        return [np.array(x, order="C") for x in moved]

    def _values(self, inputs: Sequence[ndarray]) -> Values:
        return [parameter.of(inputs) for parameter in self._parameters]

    def is_faithful(self) -> bool:
        """Whether the translation computes what the compiled kernel does, on moved copies."""
        judge = trials.Judge(self._session, self._call)
        for make in (self._moved_copies, self._copies):  # The moved inputs may not be valid ones.
            ours = make()
            given = [x.copy() for x in ours]
            with trials.aside(self._session), suppress(Exception):
                # The translation goes first, since it checks its indices and limits its loops.
                found = self.kernel.forward(self._values(ours))
                true, theirs = self._run_original(given)
                return judge.are_close([*found, *ours], [*true, *theirs])
        with trials.aside(self._session), suppress(Exception):
            self._run_original(self._copies())
            return False
        return True  # The real call is about to raise.

    def _run_original(self, inputs: Sequence[ndarray]) -> tuple[list[object], list[ndarray]]:
        """What the user's kernel returns for copies of other inputs, and what becomes of those."""
        copies = [_laid_out(x, whole) for x, whole in zip(inputs, self._inputs)]
        tracked = (number for number, x in enumerate(self._inputs) if self._session.touches(x))
        replaced = {*self._written, *tracked}
        others = [
            _like(thing, parameter.of(copies)) if parameter.input in replaced else None
            for thing, parameter in zip(self._flat.things, self._parameters)
        ]
        with ExitStack() as undo:
            for instance, name in self._assigned:
                undo.callback(setattr, instance, name, getattr(instance, name))
            results = _returned(self._flat.with_others(others, undo).run())
            results += [getattr(instance, name) for instance, name in self._assigned]
        return results, copies

    def sweep_with_original(self) -> None:
        """Make the user's compiled kernel the forward sweep, if that can serve."""
        function, flat = self._call.function, self._flat
        is_plain = isinstance(function, Dispatcher) and not (flat.instances or flat.has_lists)
        if is_plain and self.kernel.original_may_sweep and (entry := _entry_point(self._call)):
            signature = inspect.signature(function.py_func)  # type: ignore[attr-defined]
            self.kernel.sweep = functools.partial(_sweep, entry, signature, flat.pattern)

    def record(self, run: Callable[[], object]) -> object:
        """Make the real call with `run`, and put its node on the tape."""
        session, kernel, site = self._session, self.kernel, self._call.site
        session.tape.site = site
        operands = list(map(session.operand, self._inputs))
        spared = self._left_to_receives()
        truth = run()
        results = _returned(truth)
        for instance, name in self._assigned:
            results.append(getattr(instance, name))
            properties.keep(session, instance, name, results[-1])
        lenders = lenders_of(results, self._inputs)
        block = self._block_for(
            tuple(self._parameters),
            tuple([value.type for value in operands]),
            tuple(map(type_of, results)),
            tuple(lenders),
            site,
        )
        outputs = [*(self._inputs[number] for number in self._written), *results]
        session.tape.site = site
        node = session.tape.add(
            Op.of(as_block, block=block), operands, *map(type_of, outputs), nodes.BOOLEAN
        )
        session.guard(node.outputs[-1], True)

        active = inputs_among(self._parameters, kernel.is_active)
        for number, value in zip(self._written, node.outputs):
            self._assign(self._inputs[number], value, number in active, spared.get(number))
        returned = zip(results, node.outputs[len(self._written) :], kernel.has_derivative, lenders)
        for result, value, has_derivative, own in returned:
            if all(number >= len(operands) for number, _ in own):  # It is no view of an input.
                self._assign(result, value, has_derivative, None)
        return truth

    def _left_to_receives(self) -> dict[int, ndarray]:
        """The elements of each written input that a receive fills and the kernel leaves alone.

        The message may arrive at any time, so only a run on copies shows what the kernel writes.
        """
        filling = {}
        for number in self._written:
            array = self._inputs[number]
            assert isinstance(array, ndarray)
            buffer = self._session.shadow.find(array)
            overlaps = (transit.overlap(array) for transit in (buffer.transits if buffer else ()))
            if masks := [mask for mask in overlaps if mask is not None]:
                filling[number] = np.any(masks, axis=0)
        if not filling:
            return {}
        copies, generator = self._copies(), np.random.default_rng(0)
        for number, mask in filling.items():  # The kernel might write the very values they have.
            np.copyto(copies[number], trials.shifted(generator, copies[number]), "unsafe", mask)
        before = {number: copies[number].copy() for number in filling}
        with suppress(*FAILURES):
            self.kernel.forward(self._values(copies))
        return {
            number: mask & ((copies[number] == before[number]) | np.isnan(before[number]))
            for number, mask in filling.items()
        }

    def _assign(
        self, thing: Any, value: Value, has_derivative: bool, spared: ndarray | None
    ) -> None:
        """Note that a thing holds an output of the node, except in the `spared` elements."""
        session, tape = self._session, self._session.tape
        if not has_derivative and value.type[1].kind in "fc":
            value = tape.emit(Op(tape_ops.stopped), (value,), value.type)
        if spared is None:
            session.assign(thing, value)
            return
        positions = tape.constant(np.flatnonzero(~spared), is_private=True)
        part = tape.emit(
            Op(tape_ops.gather), (value, positions), (positions.type[0], value.type[1])
        )
        session.shadow.write(thing, part, ~spared)


@functools.lru_cache(maxsize=256)
def _translated(
    function: object, pattern: Pattern, leaves: tuple[Leaf, ...]
) -> tuple[Kernel, Callable[..., KernelCall]]:
    """A translation, with what makes its blocks. Calls that are alike get the same block."""
    kernel = Kernel(function, pattern, leaves)
    return kernel, functools.lru_cache(maxsize=64)(functools.partial(KernelCall, kernel))


def _entry_point(call: Call) -> Callable[..., object] | None:
    """The machine code that a call runs. Unlike its dispatcher, that never compiles anything."""
    dispatcher: Dispatcher = call.function
    versions = dispatcher.overloads
    if not compat_numba.may_compile(dispatcher) and len(versions) == 1:
        return next(iter(versions.values())).entry_point
    bound = inspect.signature(dispatcher.py_func).bind(*call.args, **call.kwargs)
    given = set(bound.arguments)
    bound.apply_defaults()
    key = tuple(
        dispatcher.typeof_pyval(x) if name in given else types.Omitted(x)
        for name, x in bound.arguments.items()
    )
    return versions[key].entry_point if key in versions else None


def _sweep(
    entry: Callable[..., object], signature: inspect.Signature, pattern: Pattern, values: Values
) -> Values:
    """Call the user's machine code as `Kernel.forward` is called."""
    args, kwargs = filled((pattern.args, pattern.kwargs), iter(values))
    bound = signature.bind(*args, **dict(kwargs))
    bound.apply_defaults()
    try:
        return _returned(entry(*bound.arguments.values()))
    except Exception as error:  # If the program gets there too, it raises when it is recorded.
        raise ValueError from error


def _laid_out(x: ndarray, like: Thing) -> ndarray:
    """A copy of `x` that is contiguous only if the other array is."""
    copy = np.empty((*x.shape, 1 + (not np.asarray(like).flags.c_contiguous)), x.dtype)[..., 0]
    copy[...] = x
    return copy


def _like(thing: Any, other: Any) -> object:
    """`other` with the type that numba gives `thing`.

    For a new type numba would compile the kernel again, with its globals as they are now.
    """
    if not isinstance(thing, ndarray):
        return type(thing)(other)
    other = other.view()
    other.flags.writeable = thing.flags.writeable
    return other


def _returned(result: object) -> list[object]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _returned(item)]
    return [] if result is None else [result]
