"""Running the solver of a `lax.custom_linear_solve` that communicates, for the solution and for its
derivatives.

A solver whose every decision follows from shared results works on any right-hand side, so the ranks
may each hold a part of the vectors. One that decides from local data, as
`jax.scipy.sparse.linalg.cg` does from its dot products, works only if all ranks hold the same
vectors. Neither is taken on trust: each solution is put back into its system.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from mpiad import compat, rules
from mpiad.compat import Call, Cond, LinearSolve, Program, Scan, System, While
from mpiad.errors import Error, located
from mpiad.transform.analysis.dataflow import Flow, equations, shares_result
from mpiad.transform.plan import Values

Vector = Sequence[Any]

_RESIDUAL = 1e-3
_NOT_REPLICATED = (
    "This call is in a linear solve whose solver decides from local data, as JAX's cg does from its"
    " dot products.\nThat is right only if all ranks hold the same system: its active data must"
    " come from an allreduce or a bcast,\nor be named in replicated=. For distributed vectors, give"
    " lax.custom_linear_solve a solver that sums its dot\nproducts with ops.allreduce."
)
_NO_COLLECTIVE = (
    "This call is in a linear solve with no collective call among all its ranks, so mpiad cannot"
    " tell that it has\nconverged. Sum the residual with ops.allreduce, or call the solver without"
    " lax.custom_linear_solve."
)
_UNSOLVED = (
    "This call is in a linear solve that did not converge, and only a solution has the implicit"
    " derivative.\nTighten the solver's tolerance or allow it more iterations."
)
_UNSYMMETRIC = (
    "This call is in a linear solve whose operator, taken over all ranks, is not symmetric, or"
    " whose transpose_solve\nsolves another system. Correct that, or write the solver as a plain"
    " loop."
)


class _Decisions(Flow[bool]):
    """Whether a value may differ by rank because the right-hand side does."""

    def follows(self, variable: Any) -> bool:
        return True

    def computed(self, eqn: JaxprEqn, operands: bool) -> bool:
        return not shares_result(eqn) if eqn.primitive in rules.RULES else operands

    def any_is_local(self, program: Program, inputs: Sequence[bool]) -> bool:
        """Whether such a value decides how often a rank communicates."""
        read = self.variables(program, inputs)
        return any(
            self._is_local(eqn, list(map(read, eqn.invars)))
            for eqn in program.jaxpr.eqns
            if eqn.effects
        )

    def _is_local(self, eqn: JaxprEqn, operands: list[bool]) -> bool:
        match compat.structure(eqn):
            case Call(body):
                return self.any_is_local(body, operands)
            case Cond(branches):
                return operands[0] or any(
                    self.any_is_local(branch, operands[1:]) for branch in branches
                )
            case Scan() as scan:
                return self.any_is_local(scan.body, self.loop_inputs(scan, operands))
            case While(test, consts, loop):
                inputs = self.loop_inputs(loop, operands[consts:])
                (is_local,) = self.outputs(test, operands[:consts] + loop.split(inputs)[1])
                return is_local or self.any_is_local(loop.body, inputs)
            case LinearSolve(system, _, rhs):
                return self.any_is_local(
                    system.solver, [operands[n] for n in (*system.solver_consts, *rhs)]
                )
        return False


_DECISIONS = _Decisions(
    passive=False, join=operator.or_, communicated=lambda eqn, operands: not shares_result(eqn)
)


class Layout:
    """The ranks of a solve, and how they hold its vectors.

    The methods that take vectors are collective.
    """

    def __init__(self, solve: LinearSolve) -> None:
        system = solve.system
        calls = [eqn.params for eqn in equations(system.solver) if eqn.primitive in rules.RULES]
        ranks = {member for call in calls for member in call["comm"].members}
        inputs = [False] * len(system.solver_consts) + [True] * len(solve.rhs)
        self.size = len(ranks)
        self.is_replicated = self.size > 1 and _DECISIONS.any_is_local(system.solver, inputs)
        # Only a collective call shows that every rank of a communicator takes part.
        spanning = [
            c
            for c in calls
            if len(c["comm"].members) == self.size and ("collective" in c or self.size == 1)
        ]
        if not spanning:
            raise Error(
                located(_NOT_REPLICATED if self.is_replicated else _NO_COLLECTIVE, calls[0]["site"])
            )
        self.context = rules.Context(spanning[0]["comm"], spanning[0]["site"])

    def not_replicated(self) -> Error:
        return Error(located(_NOT_REPLICATED, self.context.site))

    def reduced(self, x: Any, op: str) -> jax.Array:
        data = jnp.ravel(x).astype(
            jnp.promote_types(x.dtype, jnp.float32)
            if jnp.issubdtype(x.dtype, jnp.floating)
            else x.dtype
        )
        call = rules.Collective("allreduce", (x.size,), (x.size,), op)
        return rules.collect(self.context, data, call).reshape(x.shape).astype(x.dtype)

    def mean(self, vector: Vector) -> list[Any]:
        return [self.reduced(leaf, "SUM") / self.size for leaf in vector]

    def norms(self, *vectors: Vector) -> jax.Array:
        """The largest magnitudes.

        NaN counts as infinite, since MPI's maximum may lose it on some ranks.
        """
        local = jnp.array(
            [
                jnp.array([jnp.abs(leaf).max(initial=0) for leaf in vector]).max()
                for vector in vectors
            ]
        )
        return self.reduced(jnp.where(jnp.isnan(local), jnp.inf, local), "MAX")

    def require_close(
        self, got: Vector, wanted: Vector, relative: float, text: str, absolute: float = 0
    ) -> None:
        error, size = self.norms([a - b for a, b in zip(got, wanted)], wanted)
        rules.require(self.context, error <= relative * size + absolute, text)

    def require_replicated(self, vector: Vector) -> None:
        sizes = jnp.array([len(vector), sum(leaf.size for leaf in vector)], jnp.int32)
        rules.require(
            self.context,
            (self.reduced(sizes, "MAX") == self.reduced(sizes, "MIN")).all(),
            _NOT_REPLICATED,
        )
        self.require_close(self.mean(vector), vector, _noise(vector), _NOT_REPLICATED)


def as_called(solve: LinearSolve, operands: Sequence[Any]) -> list[Any]:
    """The results of the user's own call."""
    return _bind(solve, operands)


def again(solve: LinearSolve, operands: Sequence[Any], rhs: Vector) -> list[Any]:
    """The solution for another right-hand side. The user's own follows it among the operands."""
    original = operands[solve.rhs.stop :] or operands[solve.rhs.start :]
    return _bind(solve, [*operands[: solve.rhs.start], *rhs, *original])


def transposed(solve: LinearSolve, operands: Sequence[Any], x_bar: Vector) -> list[Any]:
    """The cotangent of the right-hand side.

    Ranks that hold the same vectors each get an equal share of it.
    """
    layout = Layout(solve)
    if solve.transposed is None:
        text = (
            "This call is in a linear solve that cannot be transposed. Pass symmetric=True if its"
            " operator is."
        )
        raise Error(located(text, layout.context.site))
    rhs = layout.mean(x_bar) if layout.is_replicated else x_bar
    return again(LinearSolve(solve.transposed, solve.system, solve.rhs), operands, rhs)


def check_transposed(solve: LinearSolve, x_bar: Vector, reached: Vector) -> None:
    """`reached` is the true adjoint of the operator, applied to what `transposed` gave."""
    layout = Layout(solve)
    if layout.is_replicated:
        x_bar, reached = layout.mean(x_bar), layout.mean(reached)
    layout.require_close(reached, x_bar, 2 * _tolerance(x_bar), _UNSYMMETRIC)


def is_checked(eqn: JaxprEqn) -> bool:
    """Whether a solve is one that this module made."""
    return eqn.primitive is _SOLVE


def _noise(vector: Vector) -> float:
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in vector) ** 0.5


def _tolerance(vector: Vector) -> float:
    return max(_RESIDUAL, 30 * _noise(vector))


def _bind(solve: LinearSolve, operands: Sequence[Any]) -> list[Any]:
    layout = Layout(solve)
    program, _ = compat.trace(lambda *given: _checked(solve, layout, given), *operands)
    return list(_SOLVE.bind(*operands, solve=solve, program=compat.lowered(program)))


def _checked(solve: LinearSolve, layout: Layout, operands: Sequence[Any]) -> list[Any]:
    rhs, original = operands[solve.rhs.start : solve.rhs.stop], operands[solve.rhs.stop :]
    if layout.is_replicated:
        layout.require_replicated(rhs)

    def solved(b: Vector, absolute: float) -> list[Any]:
        results = _run(solve.system, layout, operands, b)
        if layout.is_replicated:
            layout.require_replicated(results[: len(b)])
        product = compat.run(solve.system.operator, *solve.operator_inputs(operands, results))
        layout.require_close(product, b, _tolerance(b), _UNSOLVED, absolute)
        return results

    if not original:
        return solved(rhs, _noise(rhs))  # The solver may have an absolute tolerance.
    # The solver's first guess and absolute tolerance suit the size of the user's right-hand side,
    # and not zero.
    size, usual = layout.norms(rhs, original)

    def scaled() -> list[Any]:
        x = solved([(leaf / size * jnp.maximum(usual, 1)).astype(leaf.dtype) for leaf in rhs], 0)
        return [
            (leaf / jnp.maximum(usual, 1) * size).astype(like.dtype) for leaf, like in zip(x, rhs)
        ]

    return lax.cond(size > 0, scaled, lambda: [jnp.zeros(leaf.shape, leaf.dtype) for leaf in rhs])


def _run(system: System, layout: Layout, operands: Sequence[Any], b: Vector) -> list[Any]:
    args = [*(operands[position] for position in system.solver_consts), *b]
    return (
        _in_step(system.solver, layout, args)
        if layout.is_replicated
        else compat.run(system.solver, *args)
    )


def _in_step(program: Program, layout: Layout, args: Sequence[Any]) -> list[Any]:
    """Run a program in which all ranks must make the same decisions.

    If they do not, that is an error, not a hang.
    """
    values = Values.entering(program, args)
    for eqn in program.jaxpr.eqns:
        with compat.origin(eqn):
            values.write(eqn.outvars, _equation_in_step(eqn, layout, values.read(eqn.invars)))
    return values.read(program.jaxpr.outvars)


def _equation_in_step(eqn: JaxprEqn, layout: Layout, operands: list[Any]) -> Any:
    def agreed(decision: Any) -> Any:
        most, least = layout.reduced(jnp.array([1, -1], jnp.int32) * jnp.int32(decision), "MAX")
        rules.require(layout.context, most == -least, _NOT_REPLICATED)
        return decision

    match compat.structure(eqn) if compat.ORDERED in eqn.effects else None:
        case Call(body):
            return _in_step(body, layout, operands)
        case Cond(branches):
            taken = [
                lambda branch=branch: _in_step(branch, layout, operands[1:]) for branch in branches
            ]
            return lax.switch(agreed(operands[0]), taken)
        case Scan() as scan:
            consts, initial, xs = scan.split(operands)

            def step(carries: list[Any], x: list[Any]) -> Any:
                results = _in_step(scan.body, layout, consts + carries + x)
                return results[: scan.carries], results[scan.carries :]

            final, ys = lax.scan(step, initial, xs, scan.length, scan.reverse, scan.unroll)
            return final + ys
        case While(test, first, loop):
            consts, initial, _ = loop.split(operands[first:])

            def tested(carries: list[Any]) -> tuple[Any, list[Any]]:
                return agreed(_in_step(test, layout, operands[:first] + carries)[0]), carries

            def iterate(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
                return tested(_in_step(loop.body, layout, consts + state[1]))

            return lax.while_loop(lambda state: state[0], iterate, tested(initial))[1]
    return compat.bind(eqn, operands)


def _inline(*operands: Any, solve: LinearSolve, program: Program) -> list[Any]:
    return compat.run(program, *operands)


# A solve with its checks. It stays one equation so that second order can apply the implicit rule to
# it in turn.
_SOLVE = Primitive("mpiad_solve")
_SOLVE.multiple_results = True
_SOLVE.def_effectful_abstract_eval(
    lambda *avals, solve, program: (program.out_avals, {compat.ORDERED})
)
mlir.register_lowering(_SOLVE, mlir.lower_fun(_inline, multiple_results=True), cacheable=False)
