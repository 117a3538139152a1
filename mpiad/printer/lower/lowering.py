"""From a jaxpr to a graph: calls are inlined, and a scan's stacked inputs and outputs become
indexed arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import Cond, Program, Scan, While
from mpiad.execute.kernel_equations import ADJOINT, CALL
from mpiad.printer import literals, marks
from mpiad.printer.graph import Origin, Suite, Type, Value
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower import arrays, elementwise, indices, kernel_calls
from mpiad.printer.lower.builder import Builder
from mpiad.printer.lower.indices import At
from mpiad.printer.lower.primitives import PRIMITIVES
from mpiad.printer.lower.step import Step, Unprintable, is_of_numpy
from mpiad.rules import RULES

GUARD, FAILING_GUARD = "guard", "failing_guard"  # The recorder's functions.
_OF_SCIPY = {f"scipy_{kind}v": f"special.{kind}v({{0}}, {{1}})" for kind in "jyik"}
_OF_SCIPY |= {
    "scipy_solve_N": "solve_sparse({0}, {1}, {2}, {3})",
    "scipy_solve_T": "solve_sparse({1}, {0}, {2}, {3})",
}
UNREPEATABLE = (
    "mpiad cannot print this line. It takes a result from the real run, which printed code could"
    " not compute again\nfor other arguments. Write it with other NumPy functions, or give its"
    " function to mpiad.register."
)
# They only show something. A printed adjoint is silent.
_DROPPED = ("debug_print", "debug_callback", "inspect_sharding")


def _are_one_constant(values: Sequence[Value]) -> bool:
    return values[0].data is not None and values[0] is values[1]


class Lowering:
    def __init__(
        self,
        marked: marks.Marked,
        communicate: Callable[[Step], Sequence[Value]],
        is_recorded: bool,
        kernels: Kernels | None = None,
    ) -> None:
        self.b = Builder()
        self.decisions: Value | None = None  # What guards report to.
        self._places, self._messages = marked.places, marked.messages
        self._communicate, self._is_recorded, self._kernels = communicate, is_recorded, kernels
        self._number: int | None = None

    def run(self, program: Program, args: Sequence[Value]) -> list[Value]:
        jaxpr, b = program.jaxpr, self.b
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*map(self.constant, program.consts), *args))
        )

        def read(atom: Any) -> Value:
            return (
                b.constant(atom.val, compat.shape_of(atom.aval).dtype)
                if isinstance(atom, Literal)
                else values[atom]
            )

        outer, outer_number = b.origin, self._number
        for eqn in jaxpr.eqns:
            self._number = outer_number if (number := marks.number_of(eqn)) is None else number
            with b.at(self._origin(eqn, outer)):
                step = Step(b, eqn, list(map(read, eqn.invars)), self._number)
                values.update(zip(eqn.outvars, self._equation(step), strict=True))
        self._number = outer_number
        return list(map(read, jaxpr.outvars))

    def constant(self, data: Any) -> Value:
        if isinstance(data, jax.Array) and not isinstance(data.dtype, np.dtype):  # A random key.
            return Value(data.shape, data.dtype, data=data)
        return self.b.constant(data)

    def _origin(self, eqn: JaxprEqn, outer: Origin) -> Origin:
        place = None if self._number is None else self._places[self._number]
        if outer.phase != "again":
            return Origin(place, outer.phase)
        # Adjoint messages and the sums of cotangents are made by the transformer itself, without
        # JAX's transposition.
        is_message = self._number in self._messages
        is_sum = place is None and eqn.primitive.name == "add"
        is_reverse = is_sum or is_message or "transpose(" in str(eqn.source_info.name_stack)
        return Origin(place, "reverse" if is_reverse else "again")

    def _equation(self, step: Step) -> Sequence[Value]:
        eqn, args, params = step.eqn, step.args, step.eqn.params
        name = eqn.primitive.name
        if eqn.primitive is marks.NAMED:
            if not args[0].is_uniform:
                args[0].name = args[0].name or params["name"]
            return args
        if eqn.primitive in RULES:
            return self._communicate(step)
        if eqn.primitive in (CALL, ADJOINT):
            return kernel_calls.lower(step, self._kernels) if self._kernels else step.several("")
        if name in _DROPPED:
            return []
        if (called := params["name"] if self._is_recorded and name == "jit" else "") in (
            GUARD,
            FAILING_GUARD,
        ):
            return self._guard(step)
        if called in _OF_SCIPY:
            return self.b.add("compute", _OF_SCIPY[called], args, step.type)
        if inlined := compat.inlined(eqn):
            return self.run(inlined[0], [args[position] for position in inlined[1]])
        match compat.structure(eqn):
            case Cond(branches):
                return self._cond(branches, args[0], args[1:])
            case Scan() as scan:
                return self._scan(scan, step)
            case While() as loop:
                return self._while(loop, args)
        try:
            if name not in PRIMITIVES or step.foreign_dtypes:
                raise Unprintable
            results = PRIMITIVES[name](step)
            return [results] if isinstance(results, Value) else results
        except Unprintable as reason:
            return self._unprintable(step, str(reason))

    def _unprintable(self, step: Step, what: str) -> Sequence[Value]:
        """JAX can still compute a constant, such as random numbers from a fixed key."""
        eqn = step.eqn
        if (
            not eqn.effects
            and "callback" not in eqn.primitive.name
            and all(x.data is not None for x in step.args)
        ):
            results = compat.bind(eqn, [arg.data for arg in step.args])
            if all(is_of_numpy(x.dtype) or not isinstance(x.dtype, np.dtype) for x in results):
                return list(map(self.constant, results))
        odd = [f"on {dtype}" for dtype in step.foreign_dtypes]
        name = " ".join(filter(None, [eqn.primitive.name, what, *odd[:1]]))
        text = (
            f"mpiad cannot print the operation {name} as NumPy. Write this line another way, or use"
            " mpiad.grad."
        )
        return self.b.add("refused", text, step.args, *step.types, has_effect=bool(eqn.effects))

    def _guard(self, step: Step) -> list[Value]:
        holds, *compared = step.args
        if not compared:
            self.b.add("refused", UNREPEATABLE, [], has_effect=True)
        elif (
            self.decisions and self.b.origin.phase == "forward" and not _are_one_constant(compared)
        ):
            line = literals.string(str(self.b.origin.place and self.b.origin.place.site))
            self.b.effect(f"{{0}}.expect({{1}}, {{2}}, {line})", [self.decisions, *compared])
        return [holds]

    def _cond(self, branches: Sequence[Program], index: Value, args: list[Value]) -> list[Value]:
        if index.data is not None:
            return self.run(branches[int(index.data)], args)
        blocks = []
        for branch in branches:
            with self.b.inside(Suite()) as block:
                block.outputs = self.run(branch, args)
            blocks.append(block)
        if (flag := index.made_by("convert")) and flag.args[0].dtype == bool and len(blocks) == 2:
            heads, index, blocks = ["if {0}:"], flag.args[0], blocks[::-1]
        else:
            heads, index = (
                [f"{'el' * bool(n)}if {{0}} == {n}:" for n in range(len(blocks) - 1)],
                arrays.as_number(index),
            )
        outputs = list(zip(*(block.outputs for block in blocks)))
        types = [first.type for first, *_ in outputs]
        results = self.b.add("branch", "\n".join([*heads, "else:"]), [index], *types, blocks=blocks)
        for result, values in zip(results, outputs):
            result.hint = next((value.label for value in values if value.label), "")
        return [
            values[0] if len(set(values)) == 1 else result
            for result, values in zip(results, outputs)
        ]

    def _scan(self, scan: Scan, step: Step) -> list[Value]:
        b, (consts, initial, xs), stacked = (
            self.b,
            scan.split(step.args),
            step.types[scan.carries :],
        )
        if not scan.length:
            return [*initial, *(b.filled(0, type) for type in stacked)]
        counter = Value((), np.dtype(np.int64), bounds=(0, scan.length - 1))
        ys: dict[int, Value] = {}
        # The rows that need not be kept: they are all equal, or they count.
        known: dict[int, Value] = {}
        with b.inside(Suite([Value(*value.type) for value in initial], counter=counter)) as body:
            rows = [arrays.get(b, x, indices.along(x.shape, At(counter))) for x in xs]
            results = self.run(scan.body, [*consts, *body.params, *rows])
            body.outputs = results[: scan.carries]
            for x, row in zip(xs, rows):
                x.hint = x.hint or (row.label and f"{row.label}_history")
            inner = {counter, *body.params, *(value for op in body.ops for value in op.results)}
            for number, (y, type) in enumerate(zip(results[scan.carries :], stacked)):
                if (counting := arrays.as_number(y).made_by("counting")) and counting.args[
                    0
                ] is counter:
                    known[number] = b.constant(counting.detail[: scan.length], type.dtype)
                elif y in inner:
                    ys[number] = self._keep(y, type)
                else:
                    known[number] = y
        for history in ys.values():
            (empty,) = b.add("compute", literals.making("empty", history.type), [], history.type)
            initial.append(empty)
        steps = f"reversed(range({scan.length}))" if scan.reverse else f"range({scan.length})"
        final = self._loop(f"for {{0}} in {steps}:", body, initial)
        for number, history, kept in zip(ys, body.params[scan.carries :], final[scan.carries :]):
            history.hint = kept.hint = f"{results[scan.carries + number].label or 'term'}_history"
        ys = dict(zip(ys, final[scan.carries :]))
        return final[: scan.carries] + [
            ys.get(number) or arrays.broadcast(b, known[number], type.shape)
            for number, type in enumerate(stacked)
        ]

    def _keep(self, y: Value, type: Type) -> Value:
        """One more carry, which takes a row as soon as that exists.

        The row need not outlive an update then.
        """
        body, history = self.b.block, Value(*type)
        assert body.counter
        with self.b.at(y.op.origin if y.op else Origin()):
            (written,) = self.b.add(
                "update", "{0}[{1}] = {2}", [history, body.counter, y], type, rule="keep"
            )
        body.ops.insert(body.ops.index(y.op) + 1 if y.op else 0, body.ops.pop())
        body.params.append(history)
        body.outputs.append(written)
        return history

    def _while(self, loop: While, args: list[Value]) -> list[Value]:
        """The test runs before the loop and at the end of its body, and is one more carry."""
        tested, (consts, initial, _) = (
            args[: loop.test_consts],
            loop.loop.split(args[loop.test_consts :]),
        )
        initial = [*self.run(loop.test, tested + initial), *initial]
        with self.b.inside(Suite([Value(*value.type) for value in initial])) as body:
            results = self.run(loop.loop.body, consts + body.params[1:])
            # Under jax.vmap, a member that has ended keeps its values.
            if flags := initial[0].shape:
                for n, old in enumerate(body.params[1:]):
                    which = arrays.reshape(
                        self.b, body.params[0], flags + (1,) * (len(old.shape) - len(flags))
                    )
                    results[n] = elementwise.apply(
                        self.b, "select", [which, old, results[n]], old.type
                    )
            body.outputs = [*self.run(loop.test, tested + results), *results]
        body.params[0].hint = "goes_on"
        return self._loop(
            "while {0}.any():" if flags else "while {0}:", body, initial, rule="while"
        )[1:]

    def _loop(self, head: str, body: Suite, initial: list[Value], rule: str = "") -> list[Value]:
        with self.b.at(Origin()):
            final = self.b.add(
                "loop", head, initial, *(value.type for value in initial), rule=rule, blocks=[body]
            )
        for first, param, output, last in zip(initial, body.params, body.outputs, final):
            last.hint = param.hint = param.label or output.label or first.label
        return final
