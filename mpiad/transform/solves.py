"""Running the solver of a `lax.custom_linear_solve` that communicates, and checking it.

The same solver gives the solution and its derivatives.

A solver whose every decision follows from shared results works on any right-hand side, so the ranks
may each hold a part of the vectors. One that decides from local data, as
`jax.scipy.sparse.linalg.cg` does from its dot products, works only if all ranks hold the same
vectors, and is called *replicated*. Neither is taken on trust: each solution is put back into its
system.
"""

import operator
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from mpiad import compat, rules
from mpiad.compat import Cond, LinearSolve, PlainCall, Program, Scan, System, While
from mpiad.errors import Error, located
from mpiad.transform.analysis.dataflow import Flow, equations, shares_result
from mpiad.transform.plan import Values
from mpiad.typing import Array

Vector = Sequence[Array]  # The leaves of a right-hand side or of a solution.

_RESIDUAL = 1e-3
_NOT_REPLICATED = (
    "This call is in a linear solve whose solver decides from local data,"
    " as JAX's cg does from its dot products.\n"
    "That is right only if all ranks hold the same system:"
    " its active data must come from an allreduce or a bcast,\n"
    "or be named in replicated=. For distributed vectors,"
    " give lax.custom_linear_solve a solver that sums its dot\n"
    "products with ops.allreduce."
)
_NO_COLLECTIVE = (
    "This call is in a linear solve with no collective call among all its ranks,"
    " so mpiad cannot tell that it has\n"
    "converged. Sum the residual with ops.allreduce,"
    " or call the solver without lax.custom_linear_solve."
)
_UNSOLVED = (
    "This call is in a linear solve that did not converge,"
    " and only a solution has the implicit derivative.\n"
    "Tighten the solver's tolerance or allow it more iterations."
)
_UNSYMMETRIC = (
    "This call is in a linear solve whose operator, taken over all ranks, is not symmetric,"
    " or whose transpose_solve\n"
    "solves another system. Correct that, or write the solver as a plain loop."
)
_NOT_TRANSPOSABLE = (
    "This call is in a linear solve that cannot be transposed."
    " Pass symmetric=True if its operator is."
)


class _RankDependence(Flow[bool]):
    """Whether a value may differ by rank because the right-hand side does."""

    def follows(self, variable: Var) -> bool:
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
            case PlainCall(body):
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
                positions = *system.solver_consts, *rhs
                return self.any_is_local(system.solver, [operands[n] for n in positions])
        return False


_RANK_DEPENDENCE = _RankDependence(
    passive=False, join=operator.or_, communicated=lambda eqn, operands: not shares_result(eqn)
)


class SolveLayout:
    """The ranks of a solve, and how they hold its vectors.

    The methods that take vectors are collective.
    """

    def __init__(self, solve: LinearSolve) -> None:
        system = solve.system
        calls = [eqn.params for eqn in equations(system.solver) if eqn.primitive in rules.RULES]
        ranks = {member for call in calls for member in call["comm"].members}
        inputs = [False] * len(system.solver_consts) + [True] * len(solve.rhs)
        self.size = len(ranks)
        self.is_replicated = self.size > 1 and _RANK_DEPENDENCE.any_is_local(system.solver, inputs)
        # Only a collective call shows that every rank of a communicator takes part.
        spanning = [
            call
            for call in calls
            if len(call["comm"].members) == self.size and ("collective" in call or self.size == 1)
        ]
        if not spanning:
            text = _NOT_REPLICATED if self.is_replicated else _NO_COLLECTIVE
            raise Error(located(text, calls[0]["site"]))
        self.context = rules.Context(spanning[0]["comm"], spanning[0]["site"])

    def not_replicated(self) -> Error:
        return Error(located(_NOT_REPLICATED, self.context.site))

    def reduced(self, x: Array, op: str) -> jax.Array:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        data = jnp.ravel(x).astype(jnp.promote_types(x.dtype, jnp.float32) if is_float else x.dtype)
        call = rules.Collective("allreduce", (x.size,), (x.size,), op)
        return rules.collect(self.context, data, call).reshape(x.shape).astype(x.dtype)

    def mean(self, vector: Vector) -> list[Array]:
        return [self.reduced(leaf, "SUM") / self.size for leaf in vector]

    def norms(self, *vectors: Vector) -> jax.Array:
        """The largest magnitude in each vector, over all ranks.

        NaN counts as infinite, since MPI's maximum may lose it on some ranks.
        """

        def largest(vector: Vector) -> jax.Array:
            return jnp.array([jnp.abs(leaf).max(initial=0) for leaf in vector]).max()

        local = jnp.array(list(map(largest, vectors)))
        return self.reduced(jnp.where(jnp.isnan(local), jnp.inf, local), "MAX")

    def require_close(
        self, got: Vector, wanted: Vector, relative: float, text: str, absolute: float = 0
    ) -> None:
        error, size = self.norms([a - b for a, b in zip(got, wanted)], wanted)
        rules.require(self.context, error <= relative * size + absolute, text)

    def require_replicated(self, vector: Vector) -> None:
        sizes = jnp.array([len(vector), sum(leaf.size for leaf in vector)], jnp.int32)
        have_one_size = (self.reduced(sizes, "MAX") == self.reduced(sizes, "MIN")).all()
        rules.require(self.context, have_one_size, _NOT_REPLICATED)
        self.require_close(self.mean(vector), vector, _noise(vector), _NOT_REPLICATED)


def as_called(solve: LinearSolve, operands: Sequence[Array]) -> list[Array]:
    """The results of the user's own call."""
    return _bind(solve, operands)


def again(solve: LinearSolve, operands: Sequence[Array], rhs: Vector) -> list[Array]:
    """The solution for another right-hand side.

    The user's own follows it among the operands, to show what size the solver is used to.
    """
    original = operands[solve.rhs.stop :] or operands[solve.rhs.start :]
    return _bind(solve, [*operands[: solve.rhs.start], *rhs, *original])


def transposed(solve: LinearSolve, operands: Sequence[Array], x_bar: Vector) -> list[Array]:
    """The cotangent of the right-hand side.

    Ranks that hold the same vectors each get an equal share of it.
    """
    layout = SolveLayout(solve)
    if solve.transposed is None:
        raise Error(located(_NOT_TRANSPOSABLE, layout.context.site))
    rhs = layout.mean(x_bar) if layout.is_replicated else x_bar
    return again(LinearSolve(solve.transposed, solve.system, solve.rhs), operands, rhs)


def check_transposed(solve: LinearSolve, x_bar: Vector, reached: Vector) -> None:
    """Require that `reached` is close to `x_bar`.

    It is the true adjoint of the operator, applied to what `transposed` gave.
    """
    layout = SolveLayout(solve)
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


def _bind(solve: LinearSolve, operands: Sequence[Array]) -> list[Array]:
    layout = SolveLayout(solve)
    program, _ = compat.trace(lambda *given: _checked(solve, layout, given), *operands)
    return list(_SOLVE.bind(*operands, solve=solve, program=compat.lowered(program)))


def _checked(solve: LinearSolve, layout: SolveLayout, operands: Sequence[Array]) -> list[Array]:
    """Solve the system, and require that the solution solves it."""
    rhs, original = operands[solve.rhs.start : solve.rhs.stop], operands[solve.rhs.stop :]
    if layout.is_replicated:
        layout.require_replicated(rhs)

    def solved(b: Vector, absolute: float) -> list[Array]:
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

    def scaled() -> list[Array]:
        x = solved([(leaf / size * jnp.maximum(usual, 1)).astype(leaf.dtype) for leaf in rhs], 0)
        return [
            (leaf / jnp.maximum(usual, 1) * size).astype(like.dtype) for leaf, like in zip(x, rhs)
        ]

    return lax.cond(size > 0, scaled, lambda: [jnp.zeros(leaf.shape, leaf.dtype) for leaf in rhs])


def _run(system: System, layout: SolveLayout, operands: Sequence[Array], b: Vector) -> list[Array]:
    args = [*(operands[position] for position in system.solver_consts), *b]
    if layout.is_replicated:
        return _in_step(system.solver, layout, args)
    return compat.run(system.solver, *args)


def _in_step(program: Program, layout: SolveLayout, args: Sequence[Array]) -> list[Array]:
    """Run a program in which all ranks must make the same decisions.

    If they do not, that is an error, not a hang.
    """
    values = Values.entering(program, args)
    for eqn in program.jaxpr.eqns:
        with compat.origin(eqn):
            values.write(eqn.outvars, _equation_in_step(eqn, layout, values.read(eqn.invars)))
    return values.read(program.jaxpr.outvars)


def _equation_in_step(eqn: JaxprEqn, layout: SolveLayout, operands: list[Array]) -> list[Array]:
    def agreed(decision: Array) -> Array:
        most, least = layout.reduced(jnp.array([1, -1], jnp.int32) * jnp.int32(decision), "MAX")
        rules.require(layout.context, most == -least, _NOT_REPLICATED)
        return decision

    match compat.structure(eqn) if compat.ORDERED in eqn.effects else None:
        case PlainCall(body):
            return _in_step(body, layout, operands)
        case Cond(branches):
            taken = [partial(_in_step, branch, layout, operands[1:]) for branch in branches]
            return lax.switch(agreed(operands[0]), taken)
        case Scan() as scan:
            consts, initial, xs = scan.split(operands)

            def step(carries: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
                results = _in_step(scan.body, layout, consts + carries + x)
                return results[: scan.carries], results[scan.carries :]

            final, ys = lax.scan(step, initial, xs, scan.length, scan.reverse, scan.unroll)
            return final + ys
        case While(test, first, loop):
            consts, initial, _ = loop.split(operands[first:])

            def tested(carries: list[Array]) -> tuple[Array, list[Array]]:
                return agreed(_in_step(test, layout, operands[:first] + carries)[0]), carries

            def iterate(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
                return tested(_in_step(loop.body, layout, consts + state[1]))

            return lax.while_loop(lambda state: state[0], iterate, tested(initial))[1]
    return compat.bind(eqn, operands)


def _inline(*operands: Array, solve: LinearSolve, program: Program) -> list[Array]:
    return compat.run(program, *operands)


# A solve with its checks. It stays one equation so that second order can apply the implicit rule to
# it in turn.
_SOLVE = Primitive("mpiad_solve")
_SOLVE.multiple_results = True
_SOLVE.def_effectful_abstract_eval(
    lambda *avals, solve, program: (program.out_avals, {compat.ORDERED})
)
mlir.register_lowering(_SOLVE, mlir.lower_fun(_inline, multiple_results=True), cacheable=False)
