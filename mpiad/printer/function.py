"""One rank's `value_and_grad`: the checks of its arguments, the transformer's two sweeps, and the
result.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpiad import compat, transform
from mpiad.gradient.objective import Weights
from mpiad.printer import literals, parameters
from mpiad.printer.graph import OBJECT, Origin, Suite, Type, Value
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower import arrays, elementwise, requests
from mpiad.printer.lower.calls import Calls
from mpiad.printer.lower.lowering import Lowering
from mpiad.printer.lower.step import Step
from mpiad.printer.marks import Marked
from mpiad.printer.messages import MessageSurvey
from mpiad.printer.parameters import Parameter
from mpiad.printer.write.variables import identifier
from mpiad.printer.write.writing import Line, write
from mpiad.rules import RULES, Communicator, is_differentiable


@dataclass
class Function:
    """All that is printed from."""

    marked: Marked
    parameters: Sequence[Parameter]
    constants: Sequence[Any]  # The program's inputs after the leaves.
    replicated: Sequence[bool]  # For each leaf.
    returned: int | Sequence[int]  # The parameters whose gradients are returned, like `argnums`.
    returns: bool  # Whether the program has an output on this rank.
    weights: Weights
    rank: int
    care: transform.Care
    is_recorded: bool
    has_guards: bool  # On any rank.
    survey: MessageSurvey | None
    comms: Mapping[Communicator, str]
    reserved: Sequence[str]
    kernels: Kernels

    def statements(self) -> tuple[list[Line], dict[str, Value]]:
        """With the constants that they name."""
        return write(_Assembly(self).block(), self.reserved)


class _Assembly:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._lowering = Lowering(
            function.marked, self._communicate, function.is_recorded, function.kernels
        )
        self._b = self._lowering.b
        self._calls = function.survey and Calls(function.survey, function.comms)
        self._requests = self._object("requests", "NumberedRequests()")
        self._storage = requests.LoopStorage(self._object("stored", "[]"))

    def block(self) -> Suite:
        f, b, lowering = self._function, self._b, self._lowering
        leaves = dict(pair for parameter in f.parameters for pair in self._checked(parameter))
        inputs = [
            *(leaves[number] for number in range(len(leaves))),
            *map(lowering.constant, f.constants),
        ]
        wanted = {number for p in f.parameters if p.role == "differentiated" for number in p.leaves}
        for number in sorted(number for number in wanted if f.replicated[number]):
            b.effect(
                f"check_shared(comm, {literals.string(leaves[number].name)}, {{0}})",
                [leaves[number]],
            )
        if f.has_guards:
            lowering.decisions = self._object("decisions", "Decisions(comm)")

        program, weight = f.marked.program, f.weights.by_rank[f.rank]
        is_seeded = (
            f.returns
            and is_differentiable(program.out_avals[0].dtype)
            and (f.weights.must_be_equal or weight)
        )
        seeded = [bool(is_seeded) and not number for number in range(len(program.out_avals))]
        active = [number in wanted for number in range(len(inputs))]
        split = transform.Adjoint(program, active, seeded, f.care, is_printed=True).split()
        (sweep, _), (reverse, _) = (
            compat.trace(half, *shapes) for half, shapes in (split.forward, split.backward)
        )

        b.effect("# Forward sweep", [])
        tape = b.constant(1, np.int32)
        outputs = lowering.run(sweep, [tape, *inputs])
        value = self._value(outputs[0] if f.returns else None)
        self._end_sweep()
        if lowering.decisions:
            b.effect("{0}.confirm()", [lowering.decisions])

        b.effect("# Reverse sweep", [])
        b.origin = Origin(phase="again")
        bars = [self._seed(outputs[0], weight)] if is_seeded else []
        kept = [*itertools.compress(inputs, split.reads), *outputs[len(seeded) :]]
        gradients = dict(zip(sorted(wanted), lowering.run(reverse, [tape, *kept, *bars])))
        b.origin = Origin(phase="reverse")
        self._end_sweep()
        self._return(
            value,
            {
                number: self._delivered(number, leaves[number], bar)
                for number, bar in gradients.items()
            },
        )
        return b.block

    def _object(self, name: str, text: str) -> Value:
        (value,) = self._b.add("call", text, [], OBJECT)
        value.name = name
        return value

    def _communicate(self, step: Step) -> Sequence[Value]:
        rule = RULES[step.eqn.primitive]
        if rule.is_storage:
            return self._storage.lower(step)
        if rule.name == "require":
            return step.b.effect(
                f"require({{0}}, {literals.string(step.param('text'))})", step.args[1:]
            )
        if self._calls:
            return self._calls.lower(step)
        return requests.lower_request(step, self._requests, self._function.comms)

    def _end_sweep(self) -> None:
        if not self._calls:
            self._b.effect("{0}.finish()", [self._requests])

    def _checked(self, parameter: Parameter) -> list[tuple[int, Value]]:
        """Its leaves, by their places among the inputs."""
        b, (name, role, example, numbers, _) = self._b, parameter
        args, types = [Value(*OBJECT, name=name)], map(self._type, numbers)
        b.block.params += args

        def like(leaf: Any) -> str:
            if leaf is ... or isinstance(leaf, str | int):
                return (
                    "..."
                    if leaf is ...
                    else literals.string(leaf)
                    if isinstance(leaf, str)
                    else str(leaf)
                )
            if role != "fixed" and parameters.is_inexact(leaf):
                return literals.making("empty", next(types))
            args.append(b.constant(leaf, name=name))
            return f"{{{len(args) - 1}}}"

        terms = parameters.rebuilt(example, like, keeps_tuples=False) + ", is_fixed=True" * (
            role == "fixed"
        )
        found = parameters.leaf_paths(example)[: len(numbers)]
        is_bare = bool(found) and not found[0]
        type = self._type(numbers[0]) if is_bare else OBJECT
        (whole,) = b.effect(f"checked(comm, {literals.string(name)}, {{0}}, {terms})", args, type)
        whole.name = name
        if is_bare:
            return [(numbers[0], whole)]
        leaves = [
            b.add("call", "{0}" + path, [whole], self._type(n))[0]
            for n, path in zip(numbers, found)
        ]
        for leaf, path in zip(leaves, found):
            leaf.name = identifier(name + path)
        return list(zip(numbers, leaves))

    def _type(self, number: int) -> Type:
        aval = self._function.marked.program.in_avals[number]
        return Type(aval.shape, aval.dtype)

    def _value(self, output: Value | None) -> Value:
        """The objective, on every rank."""
        b, weights, weight = (
            self._b,
            self._function.weights,
            self._function.weights.by_rank[self._function.rank],
        )
        own = b.constant(0.0) if output is None else arrays.reshape(b, output, ())
        if weights.must_be_equal or len(weights.by_rank) == 1:
            own.hint = own.hint or "value"
            return own
        if weight and own.dtype.kind != "f":
            own = arrays.converted(b, own, np.dtype(float))
        share = (
            elementwise.apply(b, "mul", [b.constant(weight, own.dtype), own], own.type)
            if weight
            else b.constant(0.0)
        )
        (value,) = b.effect("comm.allreduce({0})", [share], share.type)
        value.name = "value"
        return value

    def _seed(self, output: Value, weight: float) -> Value:
        """It is not folded, so that the ranks' texts differ only here."""
        type = Type((), output.dtype)
        (seed,) = self._b.add("call", literals.scalar(np.asarray(weight, output.dtype)), [], type)
        seed.name = "value_bar"
        if self._function.weights.must_be_equal:
            seed.op.note = "All ranks hold the one result, so only one seeds it."  # type: ignore[union-attr]
        return arrays.reshape(self._b, seed, output.shape)

    def _delivered(self, number: int, leaf: Value, bar: Value) -> Value:
        if self._function.replicated[number]:
            (gradient,) = self._b.effect(
                "comm.allreduce({0})", [bar], bar.type, note=f"{leaf.name} is replicated."
            )
        else:
            (gradient,) = self._b.add("own", "", [bar], bar.type)
        gradient.name = f"{leaf.name}_bar"
        return gradient

    def _return(self, value: Value, gradients: Mapping[int, Value]) -> None:
        args, returned = [value], self._function.returned

        def text(position: int) -> str:
            _, _, example, numbers, _ = self._function.parameters[position]
            places = itertools.count(len(args))
            args.extend(gradients[number] for number in numbers)

            def gradient(leaf: object) -> str:
                return f"{{{next(places)}}}" if parameters.is_inexact(leaf) else "None"

            return parameters.rebuilt(example, gradient, keeps_tuples=True)

        listed = (
            text(returned)
            if isinstance(returned, int)
            else f"({''.join(f'{text(n)}, ' for n in returned)})"
        )
        self._b.effect(f"return {{0}}, {listed}", args)
