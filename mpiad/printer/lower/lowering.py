"""From a jaxpr to a graph.

Calls are inlined. A scan becomes a `for` loop, and its stacked inputs and outputs become arrays
that the counter indexes. Each operation gets the origin of the marked equation behind it.

The transformer's reverse loop computes each iteration again, from the carries and messages that
were kept. Here it *mirrors* the forward loop instead: it takes what that loop's body has computed,
as if it could see it. `residuals` then keeps just the values that are read in this way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mpiad import compat
from mpiad.compat import Cond, Program, Scan, While
from mpiad.execute.kernel_equations import ADJOINT, CALL
from mpiad.printer import graph, literals, marks
from mpiad.printer.graph import BORDER, GraphOp, GraphValue, Origin, Suite
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower import arrays, elementwise, indices, kernel_calls, residuals
from mpiad.printer.lower.builder import Builder
from mpiad.printer.lower.indices import At
from mpiad.printer.lower.primitives import PRIMITIVES
from mpiad.printer.lower.step import LoweringStep, Unprintable, is_of_numpy
from mpiad.printer.passive import PassiveNames
from mpiad.rules import RULES

GUARD, FAILING_GUARD = "guard", "failing_guard"  # The recorder's functions.
_OF_SCIPY = {f"scipy_{kind}v": f"special.{kind}v({{0}}, {{1}})" for kind in "jyik"}
_OF_SCIPY |= {
    "scipy_solve_N": "solve_sparse({0}, {1}, {2}, {3})",
    "scipy_solve_T": "solve_sparse({1}, {0}, {2}, {3})",
}
UNREPEATABLE = (
    "mpiad cannot print this line. "
    "It takes a result from the real run, which printed code could not compute again\n"
    "for other arguments. "
    "Write it with other NumPy functions, or give its function to mpiad.register."
)
# They only show something. A printed adjoint is silent.
_DROPPED = ("debug_print", "debug_callback", "inspect_sharding")
# Their passive operands are printed as the user's expressions.
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "max", "min", "lt", "le", "gt", "ge")


def _are_one_constant(values: Sequence[GraphValue]) -> bool:
    return values[0].data is not None and values[0] is values[1]


def _as_recorded(value: GraphValue, recorded: GraphValue) -> tuple[str, list[GraphValue]]:
    """The text of a test that a guard holds, and its operands, which it numbers from 1."""
    if value.shape or recorded.shape or value.dtype.kind not in "biu":
        return "np.array_equal({1}, {2}, equal_nan=True)", [value, recorded]
    if value.dtype == bool and recorded.is_uniform:
        return "not {1}" if recorded.equals(0) else "{1}", [value]
    return "{1} == {2}", [value, recorded]


class Lowering:
    """Lowers a marked program, or its sweeps, into the builder `b`.

    `communicate` lowers the MPI primitives. Without `kernels`, a kernel's call gets no text.
    """

    def __init__(
        self,
        marked: marks.Marked,
        communicate: Callable[[LoweringStep], Sequence[GraphValue]],
        is_recorded: bool,
        kernels: Kernels | None = None,
        passive: PassiveNames | None = None,
    ) -> None:
        self.b = Builder()
        self.decisions: GraphValue | None = None  # What guards report to.
        self._places, self._calls, self._messages = marked.places, marked.calls, marked.messages
        self._passive = passive
        self._spellings: dict[tuple[int | None, bytes], str] = {}  # By equation and number.

        # For each stacked output of a loop: that loop, and the row as its body has it.
        self._rows: dict[GraphValue, tuple[GraphOp, GraphValue]] = {}
        self._communicate, self._is_recorded, self._kernels = communicate, is_recorded, kernels
        self._number: int | None = None

    def run(self, program: Program, args: Sequence[GraphValue]) -> list[GraphValue]:
        """Emit a program's operations, and return its results."""
        jaxpr, b = program.jaxpr, self.b
        values = dict(zip(jaxpr.constvars, map(self.constant, program.consts)))
        values.update(zip(jaxpr.invars, args))

        def read(atom: Var | Literal) -> GraphValue:
            if isinstance(atom, Literal):
                return b.constant(atom.val, compat.shape_of(atom.aval).dtype)
            return values[atom]

        outer, outer_number = b.origin, self._number
        for eqn in jaxpr.eqns:
            number = marks.number_of(eqn)
            self._number = outer_number if number is None else number
            with b.at(self._origin(eqn, outer)):
                operands = list(map(read, eqn.invars))
                if eqn.primitive.name in _ARITHMETIC:
                    operands = list(map(self._spelled, operands))
                step = LoweringStep(b, eqn, operands, self._number, self._passive)
                values.update(zip(eqn.outvars, self._equation(step), strict=True))
        self._number = outer_number
        return list(map(read, jaxpr.outvars))

    def constant(self, data: Any) -> GraphValue:
        if isinstance(data, jax.Array) and not isinstance(data.dtype, np.dtype):  # A random key.
            return GraphValue(data.shape, data.dtype, data=data)
        return self.b.constant(data)

    def _spelled(self, x: GraphValue) -> GraphValue:
        """An operand with the user's expression for it, which its statement's reverse uses too."""
        if not x.is_uniform or not x.data.size or x.dtype.kind != "f" or not self._passive:
            return x
        number = np.asarray(x.data.flat[0])
        key = self._number, number.tobytes()
        statement, phase, _ = self.b.origin
        if key not in self._spellings and statement and phase == "forward":
            self._spellings[key] = self._passive.operand(statement, number)
        return self.b.spelled(x, self._spellings.get(key, ""))

    def _origin(self, eqn: JaxprEqn, outer: Origin) -> Origin:
        place = None if self._number is None else self._places[self._number]
        calls = outer.calls if self._number is None else self._calls[self._number]
        if outer.phase != "again":
            return Origin(place, outer.phase, calls)
        # Adjoint messages and the sums of cotangents are made by the transformer itself, without
        # JAX's transposition.
        is_message = self._number in self._messages
        is_sum = place is None and eqn.primitive.name == "add"
        is_reverse = is_sum or is_message or "transpose(" in str(eqn.source_info.name_stack)
        return Origin(place, "reverse" if is_reverse else "again", calls)

    def _equation(self, step: LoweringStep) -> Sequence[GraphValue]:
        eqn, args, params = step.eqn, step.args, step.eqn.params
        name = eqn.primitive.name
        if eqn.primitive is marks.NAMED:
            return [self._named(step)]
        if eqn.primitive in RULES:
            return self._communicate(step)
        if eqn.primitive in (CALL, ADJOINT):
            return kernel_calls.lower(step, self._kernels) if self._kernels else step.several("")
        if name in _DROPPED:
            return []
        called = params["name"] if self._is_recorded and name == "jit" else ""
        if called in (GUARD, FAILING_GUARD):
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
            return [results] if isinstance(results, GraphValue) else results
        except Unprintable as reason:
            return self._unprintable(step, str(reason))

    def _named(self, step: LoweringStep) -> GraphValue:
        (x,), name = step.args, step.param("name")
        match step.param("kind"):
            case "name" if not x.is_uniform:
                x.name = x.name or name
            case "role" if x.data is None:
                x.role = x.role or name
            case "alias" if x.data is None and self.b.origin.phase != "reverse":
                return self.b.compute("{0}", [x], x.type, kind="view")
            case "border" if x.data is None:
                # No simplification sees through this, so none reaches across calls.
                return self.b.compute(f"{{0}} at {step.number}", [x], x.type, BORDER, kind="view")
        return x

    def _unprintable(self, step: LoweringStep, what: str) -> Sequence[GraphValue]:
        """Refuse an equation, unless JAX can compute it now, as random numbers from a fixed key."""
        eqn = step.eqn
        is_pure = not eqn.effects and "callback" not in eqn.primitive.name
        if is_pure and all(x.data is not None for x in step.args):
            results = compat.bind(eqn, [arg.data for arg in step.args])
            if all(is_of_numpy(x.dtype) or not isinstance(x.dtype, np.dtype) for x in results):
                return list(map(self.constant, results))
        odd = [f"on {dtype}" for dtype in step.foreign_dtypes]
        name = " ".join(filter(None, [eqn.primitive.name, what, *odd[:1]]))
        text = (
            f"mpiad cannot print the operation {name} as NumPy. "
            "Write this line another way, or use mpiad.grad."
        )
        return self.b.add("refused", text, step.args, *step.types, has_effect=bool(eqn.effects))

    def _guard(self, step: LoweringStep) -> list[GraphValue]:
        holds, *compared = step.args
        origin = self.b.origin
        if not compared:
            self.b.add("refused", UNREPEATABLE, [], has_effect=True)
        elif self.decisions and origin.phase == "forward" and not _are_one_constant(compared):
            line = literals.string(str(origin.place and origin.place.site))
            test, operands = _as_recorded(*compared)
            self.b.effect(f"{{0}}.append(({line}, {test}))", [self.decisions, *operands])
        return [holds]

    def _cond(
        self, branches: Sequence[Program], index: GraphValue, args: list[GraphValue]
    ) -> list[GraphValue]:
        if index.data is not None:
            return self.run(branches[int(index.data)], args)
        blocks = []
        for branch in branches:
            with self.b.inside(Suite()) as block:
                block.outputs = self.run(branch, args)
            blocks.append(block)
        if (flag := index.made_by("convert")) and flag.args[0].dtype == bool and len(blocks) == 2:
            heads = ["if {0}:"]
            index = flag.args[0]
            blocks.reverse()
        else:
            heads = [f"{'elif' if n else 'if'} {{0}} == {n}:" for n in range(len(blocks) - 1)]
            index = arrays.as_number(index)
        outputs = list(zip(*(block.outputs for block in blocks)))
        types = [first.type for first, *_ in outputs]
        results = self.b.add("branch", "\n".join([*heads, "else:"]), [index], *types, blocks=blocks)
        for result, values in zip(results, outputs):
            result.hint = next((value.label for value in values if value.label), "")
        return [
            values[0] if len(set(values)) == 1 else result
            for result, values in zip(results, outputs)
        ]

    def _scan(self, scan: Scan, step: LoweringStep) -> list[GraphValue]:
        b = self.b
        consts, initial, xs = scan.split(step.args)
        stacked = step.types[scan.carries :]
        if not scan.length:
            return [*initial, *(b.filled(0, type) for type in stacked)]

        sources = [self._rows[x][0] for x in xs if x in self._rows and b.origin.phase != "forward"]
        source = sources[-1] if sources else None
        mirrored = source.blocks[0] if source else None
        counter = GraphValue((), np.dtype(np.int64), bounds=(0, scan.length - 1))
        counter = (mirrored and mirrored.counter) or counter
        body = Suite([GraphValue(*value.type) for value in initial], counter=counter)
        with b.inside(body, mirrored):
            rows = [self._row(x, counter, source) for x in xs]
            results = self.run(scan.body, [*consts, *body.params, *rows])
        body.outputs = results[: scan.carries]
        for x, row in zip(xs, rows):
            x.hint = x.hint or (row.label and f"{row.label}_history")
        steps = f"reversed(range({scan.length}))" if scan.reverse else f"range({scan.length})"
        loop = self._loop(f"for {{0}} in {steps}:", body, initial)
        loop.detail = source
        final = list(loop.results)
        inner = {counter, *graph.own(body)}
        for y, type in zip(results[scan.carries :], stacked):
            counting = arrays.as_number(y).made_by("counting")
            if counting and counting.args[0] is counter:
                final.append(b.constant(counting.detail[: scan.length], type.dtype))
            elif y in inner or (mirrored and y.data is None):
                final.append(residuals.history(b.block, loop, y, y.label))
                self._rows[final[-1]] = loop, y
            else:  # All rows are equal.
                final.append(arrays.broadcast(b, y, type.shape))
        return final

    def _row(self, x: GraphValue, counter: GraphValue, source: GraphOp | None) -> GraphValue:
        """An iteration's row of a scanned array, which the loop `source` may have made."""
        loop, row = self._rows.get(x, (None, x))
        if source and loop is source:
            return row
        return arrays.get(self.b, x, indices.along(x.shape, At(counter)))

    def _while(self, loop: While, args: list[GraphValue]) -> list[GraphValue]:
        """Emit a while loop. Its test runs before it and at the end of its body, and is a carry."""
        b = self.b
        tested = args[: loop.test_consts]
        consts, initial, _ = loop.loop.split(args[loop.test_consts :])
        initial = [*self.run(loop.test, tested + initial), *initial]
        members = initial[0].shape  # Of a batch, under jax.vmap.
        with b.inside(Suite([GraphValue(*value.type) for value in initial])) as body:
            goes_on, *carries = body.params
            results = self.run(loop.loop.body, consts + carries)
            for n, old in enumerate(carries if members else ()):
                # A member that has ended keeps its values.
                which = arrays.reshape(b, goes_on, members + (1,) * (len(old.shape) - len(members)))
                results[n] = elementwise.apply(b, "select", [which, old, results[n]], old.type)
            body.outputs = [*self.run(loop.test, tested + results), *results]
        goes_on.hint = "goes_on"
        head = "while {0}.any():" if members else "while {0}:"
        return self._loop(head, body, initial, rule="while").results[1:]

    def _loop(self, head: str, body: Suite, initial: list[GraphValue], rule: str = "") -> GraphOp:
        b = self.b
        types = [value.type for value in initial]
        with b.at(b.origin._replace(place=None)):
            final = b.add("loop", head, initial, *types, rule=rule, blocks=[body])
        for first, param, output, last in zip(initial, body.params, body.outputs, final):
            last.hint = param.hint = param.name or output.label or param.hint or first.label
        return b.block.ops[-1]
