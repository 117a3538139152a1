"""One rank's `sweeps`: the checks of its arguments, the transformer's sweeps, and the result."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpiad import compat, transform
from mpiad.gradient.objective import Weights
from mpiad.printer import literals, parameters
from mpiad.printer.graph import OBJECT, SEED, GraphOp, GraphValue, Kind, Origin, Suite, Type
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower import (
    arrays,
    buffers,
    differences,
    elementwise,
    outlining,
    requests,
    residuals,
)
from mpiad.printer.lower.calls import Calls
from mpiad.printer.lower.lowering import Lowering
from mpiad.printer.lower.step import LoweringStep
from mpiad.printer.marks import Marked
from mpiad.printer.messages import MessageSurvey
from mpiad.printer.parameters import Parameter
from mpiad.printer.passive import PassiveNames
from mpiad.printer.write.variables import identifier
from mpiad.rules import RULES, Communicator, is_differentiable
from mpiad.typing import Array, PyTree


@dataclass
class Function:
    """All that one rank's statements are printed from."""

    marked: Marked
    parameters: Sequence[Parameter]
    are_flat: Sequence[bool]  # For each, whether all ranks have the same `flat_keys`.
    constants: Sequence[Array]  # The program's inputs after the leaves.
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
    kernels: Kernels
    passive: PassiveNames

    def graph(self) -> Suite:
        """The body of `sweeps`, in which the user's calls are functions."""
        assembly = _Assembly(self)
        block = assembly.block()
        borders = outlining.remove_borders(block)
        differences.recognise(block)
        residuals.resolve(block, assembly.reverse_start, borders)
        buffers.share_memory(block)
        outlining.outline(block, borders)
        return block


class _Assembly:
    """Builds the graph of a `Function`."""

    reverse_start: GraphOp  # The comment that heads the reverse sweep.

    def __init__(self, function: Function) -> None:
        self._function = function
        self._lowering = Lowering(
            function.marked,
            self._communicate,
            function.is_recorded,
            function.kernels,
            function.passive,
        )
        self._b = self._lowering.b
        self._calls = function.survey and Calls(function.survey, function.comms)
        self._requests = self._object("requests", "NumberedRequests()")
        self._storage = requests.LoopStorage(self._object("stored", "[]"))

    def block(self) -> Suite:
        f, b, lowering = self._function, self._b, self._lowering
        leaves = dict(itertools.chain(*map(self._checked, f.parameters, f.are_flat)))
        inputs = [leaves[number] for number in range(len(leaves))]
        inputs += map(lowering.constant, f.constants)
        wanted = sorted(n for p in f.parameters if p.role == "differentiated" for n in p.leaves)
        for leaf in (leaves[number] for number in wanted if f.replicated[number]):
            b.effect(f"check_shared(comm, {literals.string(leaf.name)}, {{0}})", [leaf])
        if f.has_guards:
            lowering.decisions = self._object("decisions", "[]")

        program = f.marked.program
        weight = f.weights.by_rank[f.rank]
        has_objective = f.returns and is_differentiable(program.out_avals[0].dtype)
        is_seeded = bool(has_objective and (f.weights.must_be_equal or weight))
        seeded = [is_seeded and not number for number in range(len(program.out_avals))]
        active = [number in wanted for number in range(len(inputs))]
        split = transform.Adjoint(program, active, seeded, f.care, is_printed=True).split()
        forward, backward = (
            compat.trace(sweep, *shapes)[0] for sweep, shapes in (split.forward, split.backward)
        )

        b.effect("# Forward sweep", [])
        tape = b.constant(1, np.int32)
        outputs = lowering.run(forward, [tape, *inputs])
        value = self._value(outputs[0] if f.returns else None)
        self._end_sweep()
        if lowering.decisions:
            b.effect("confirm(comm, {0})", [lowering.decisions])

        b.effect("# Reverse sweep", [])
        self.reverse_start = b.block.ops[-1]
        b.origin = Origin(phase="again")
        seeds = [self._seed(outputs[0], weight)] if is_seeded else []
        kept = [*itertools.compress(inputs, split.reads), *outputs[len(seeded) :]]
        bars = lowering.run(backward, [tape, *kept, *seeds])
        b.origin = Origin(phase="reverse")
        self._end_sweep()
        self._return(value, {n: self._delivered(n, leaves[n], bar) for n, bar in zip(wanted, bars)})
        return b.block

    def _object(self, name: str, text: str) -> GraphValue:
        (value,) = self._b.add("call", text, [], OBJECT)
        value.name = name
        return value

    def _communicate(self, step: LoweringStep) -> Sequence[GraphValue]:
        rule = RULES[step.eqn.primitive]
        if rule.is_storage:
            return self._storage.lower(step)
        if rule.name == "require":
            text = literals.string(step.param("text"))
            return step.b.effect(f"require({{0}}, {text})", step.args[1:])
        if self._calls:
            return self._calls.lower(step)
        return requests.lower_request(step, self._requests, self._function.comms)

    def _end_sweep(self) -> None:
        if not self._calls:
            self._b.effect("{0}.finish()", [self._requests])

    def _checked(self, parameter: Parameter, is_flat: bool) -> list[tuple[int, GraphValue]]:
        """Emit the check of an argument, and return its leaves with their places among inputs."""
        b = self._b
        name, role, example, numbers, *_ = parameter
        args = [GraphValue(*OBJECT, name=name)]
        types = map(self._type, numbers)
        b.block.params += args

        def like(leaf: PyTree) -> str:
            if leaf is ...:
                return "..."
            if isinstance(leaf, str):
                return literals.string(leaf)
            if isinstance(leaf, int):
                return str(leaf)
            if role != "fixed" and parameters.is_inexact(leaf):
                return literals.making("empty", next(types))
            args.append(b.constant(leaf, name=name))
            return f"{{{len(args) - 1}}}"

        paths = parameters.leaf_paths(example)[: len(numbers)]
        start = f"comm, {literals.string(name)}, {{0}}"
        if paths == [""]:
            shape, dtype = type = self._type(numbers[0])
            given = "" if dtype == np.float64 else f", {literals.dtype(dtype)}"
            text = f"checked({start}, {shape}{given})"
            (array,) = b.add("call", text, args, type, rule="argument", has_effect=True)
            array.name = name
            return [(numbers[0], array)]
        if is_flat:
            check = "checked_dict" if isinstance(example, dict) else "checked_list"
            shapes = [type.shape for type in types]
            remaining = iter(shapes)
            terms = parameters.rebuilt(example, lambda _: str(next(remaining)), keeps_tuples=False)
            if check == "checked_list" and shapes[1:] and len(set(shapes)) == 1:
                terms = f"[{shapes[0]}] * {len(shapes)}"
        else:
            check = "checked_in_depth"
            terms = parameters.rebuilt(example, like, keeps_tuples=False)
            terms += ", is_fixed=True" * (role == "fixed")
        (whole,) = b.effect(f"{check}({start}, {terms})", args, OBJECT)
        whole.name = name
        leaves = []
        kind: Kind = "view" if role == "data" else "call"
        for number, path in zip(numbers, paths):
            (leaf,) = b.add(kind, "{0}" + path, [whole], self._type(number), rule="argument")
            leaf.name = identifier(name + path)
            leaves.append((number, leaf))
        return leaves

    def _type(self, number: int) -> Type:
        aval = self._function.marked.program.in_avals[number]
        return Type(aval.shape, aval.dtype)

    def _value(self, output: GraphValue | None) -> GraphValue:
        """Emit the objective, so that every rank has it."""
        b, weights = self._b, self._function.weights
        weight = weights.by_rank[self._function.rank]
        own = b.constant(0.0) if output is None else arrays.reshape(b, output, ())
        if weights.must_be_equal or len(weights.by_rank) == 1:
            own.hint = own.hint or "value"
            return own
        share = b.constant(0.0)
        if weight:
            if own.dtype.kind != "f":
                own = arrays.converted(b, own, np.dtype(float))
            share = elementwise.apply(b, "mul", [b.constant(weight, own.dtype), own], own.type)
        (value,) = b.effect("comm.allreduce({0})", [share], share.type)
        value.name = "value"
        return value

    def _seed(self, output: GraphValue, weight: float) -> GraphValue:
        """Emit the output's cotangent. It is no constant, so the ranks' texts differ only here."""
        note = ""
        if self._function.weights.must_be_equal:
            note = "All ranks hold the one result, so only one seeds it."
        text = literals.scalar(np.asarray(weight, output.dtype))
        (seed,) = self._b.add("call", text, [], Type((), output.dtype), rule=SEED, note=note)
        seed.name = "value_bar"
        return arrays.reshape(self._b, seed, output.shape)

    def _delivered(self, number: int, leaf: GraphValue, bar: GraphValue) -> GraphValue:
        if self._function.replicated[number]:
            (gradient,) = self._b.effect(
                "comm.allreduce({0})", [bar], bar.type, note=f"{leaf.name} is replicated."
            )
        else:
            (gradient,) = self._b.add("own", "", [bar], bar.type)
        gradient.name = f"{leaf.name}_bar"
        return gradient

    def _return(self, value: GraphValue, gradients: Mapping[int, GraphValue]) -> None:
        args = [value]
        returned = self._function.returned

        def text(position: int) -> str:
            _, _, example, numbers, *_ = self._function.parameters[position]
            places = itertools.count(len(args))
            args.extend(gradients[number] for number in numbers)

            def gradient(leaf: object) -> str:
                return f"{{{next(places)}}}" if parameters.is_inexact(leaf) else "None"

            return parameters.rebuilt(example, gradient, keeps_tuples=True)

        if isinstance(returned, int):
            listed = text(returned)
        else:
            listed = "(" + "".join(f"{text(position)}, " for position in returned) + ")"
        self._b.effect(f"return {{0}}, {listed}", args)
