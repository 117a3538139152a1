"""SciPy's iterative linear solvers: one that has converged gets the exact solution's derivative.

The solver runs unrecorded. For a regular matrix the adjoint is then a direct solve, and for a
`LinearOperator` it is that of `mpiad.implicit`. A call that stops at its limit without converging
is another function than the solution: it is made again, and its iterations are recorded.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jax import lax
from numpy import ndarray

from mpiad.capture.decisions.log import Test
from mpiad.capture.decisions.statements import Role
from mpiad.capture.dispatch import following, operators, unknown
from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.scipy import host
from mpiad.capture.scipy.sparse_entries import Entries, Matrix, is_sparse, read
from mpiad.capture.session import Call, Handler, Session, type_of
from mpiad.capture.solvers import implicit
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused, watched
from mpiad.capture.solvers.unrecorded import Unrecorded, frozen
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_Operator: TypeAlias = "Matrix | LinearOperator"
_Outcome: TypeAlias = tuple[Any, ...]  # The solution, a status, and what else the solver reports.
_Transposed: TypeAlias = Callable[[ndarray, ndarray], ndarray]

_LOOSEST_RESIDUAL = 1e-4
_DEFAULT_RTOL = 1e-5
_SOLVED = (0, 1, 2, 4, 5)  # The reasons for which lsqr and lsmr stop, other than a limit.
_ITERATES = (
    "mpiad has no derivative for the iterates of {}, "
    "nor for what else it computes beside its solution."
)


@with_parameters
def _krylov(
    session: Session,
    call: Call,
    A: _Operator,
    b: ndarray,
    x0: ndarray | None = None,
    **options: Any,
) -> _Outcome:
    """The handler of `cg`, `gmres` and the other solvers of a square system."""
    is_matrix = (is_sparse(A) or type(A) is np.ndarray) and not options.get("shift")
    if not is_matrix and not _can_be_implicit(session, A):
        return _checked(session, call, _followed(session, call, b), A, b, options)
    operands = [*read(session, A).operands(session), session.operand(b)] if is_matrix else []
    run = Unrecorded(session, call, again=A)
    x, status = run.result
    operator = _as_operator(A)
    right = np.ravel(b)
    shift, preconditioner = options.get("shift", 0), options.get("M")
    with paused():
        misfit = operator.matvec(x) - shift * x - right
    if status == 0:
        relative = max(10 * options.get("rtol", 0), _LOOSEST_RESIDUAL)
        absolute = 10 * options.get("atol", 0)
    else:
        relative = _LOOSEST_RESIDUAL if is_matrix else np.sqrt(np.finfo(x.dtype).eps)
        absolute = 0
    has_converged = np.linalg.norm(misfit) <= max(relative * np.linalg.norm(right), absolute)

    if has_converged and is_matrix and _is_regular(A, read(session, A), x.dtype):
        x = run.separate(x, None)
        run.lose_the_rest(run.causes, _ITERATES.format(name_of(call.function)))
        session.unguardable(run.causes)
        operands.append(session.operand(frozen(session, misfit, run.causes)))
        return session.assign(x, session.tape.emit(Op(_solution), operands, type_of(x))), status
    if not has_converged or session.is_one_jaxpr:
        run.lose_the_rest(run.causes, _ITERATES.format(name_of(call.function)))
        result = _followed(session, call._replace(kwargs=call.kwargs | {"callback": None}), b)
        return _checked(session, call, result, A, b, options)

    def residual(u: ndarray) -> ndarray:
        misfit = _misfit(session, call, operator, u, b)
        if shift or session.touches(shift):
            return _minus(
                session, call, misfit, operators.binary(session, "mul", shift, u, call.site)
            )
        return misfit

    is_preconditioned = any(options.get(name) is not None for name in ("M", "M1", "M2"))
    is_plain = not is_preconditioned and not isinstance(x0, str)
    transposed = None if preconditioner is None else _transposed(_as_operator(preconditioner))
    return _solved(session, call, run, residual, x0 if is_plain else None, is_plain, transposed)


@with_parameters
def _least_squares(
    session: Session,
    call: Call,
    A: _Operator,
    b: ndarray,
    damp: float = 0.0,
    *rest: object,
    x0: ndarray | None = None,
    **options: Any,
) -> _Outcome:
    """The handler of `lsqr` and `lsmr`, whose residual is that of the normal equations.

    Without damping, the normal equations of a wide matrix do not say how its solution moves with
    the matrix, so then the iterations are recorded.
    """
    is_wide = np.shape(A)[0] < np.shape(A)[-1] and not damp
    if (
        len(rest) > 4
        or not _can_be_implicit(session, A)
        or (is_wide and session.causes(Footprint(None, A).things))
    ):
        return _followed(session, call, b)
    run = Unrecorded(session, call, again=A)
    operator = _as_operator(A)
    if run.result[1] not in _SOLVED:
        run.lose_the_rest(run.causes, _ITERATES.format(name_of(call.function)))
        return _followed(session, call, b)

    def residual(u: ndarray) -> ndarray:
        misfit = _misfit(session, call, operator, u, b)
        pull = _minus(session, call, 0.0 if x0 is None else x0, u)
        for _ in range(2):
            pull = operators.binary(session, "mul", damp, pull, call.site)
        return _minus(session, call, watched(call, operator.rmatvec)(misfit), pull)

    return _solved(session, call, run, residual, x0, True, None)


def _solved(
    session: Session,
    call: Call,
    run: Unrecorded,
    residual: Callable[[ndarray], ndarray],
    x0: ndarray | None,
    is_krylov: bool,
    transposed: _Transposed | None,
) -> _Outcome:
    """Give an unrecorded solve the derivative that follows from its residual.

    The residual's size is not checked, since SciPy has judged it by its own tolerance.
    """
    x = run.separate(run.result[0], None)
    run.result = x, *run.result[1:]
    start = []
    if session.touches(x0):
        start.append(session.converted(session.reshaped(session.operand(x0), x.shape), type_of(x)))
    equation = implicit.Equation(
        residual, lambda result: result[0], transposed, np.inf, None, is_krylov, start
    )
    return implicit.record(session, call, run, equation)


def _can_be_implicit(session: Session, operator: _Operator) -> bool:
    return not session.is_one_jaxpr and not Footprint(None, operator).may_give_orders


def _followed(session: Session, call: Call, b: ndarray) -> _Outcome:
    """Record the solver's iterations. With b = 0 there are none, and so no derivative."""
    if np.any(b):
        return following.run(session, call, partial(watched, call))
    causes = session.causes(call.things)
    x, *others = unknown.call_unknown(session, call)
    return give_up(session, call, np.array(x), causes), *others  # SciPy has returned b itself.


def _checked(
    session: Session,
    call: Call,
    result: _Outcome,
    A: _Operator,
    b: ndarray,
    options: dict[str, Any],
) -> _Outcome:
    """Log a first and a last residual of recorded iterations that have converged.

    Their derivative's convergence is then judged like that of a loop of the user's.
    """
    x, status = result
    series = session.decisions.series
    if status or not np.any(b) or options.get("shift"):
        return result
    position = max((tests[-1].position for tests in series.values()), default=0)
    tolerance = max(options.get("atol", 0), options.get("rtol", _DEFAULT_RTOL) * np.linalg.norm(b))
    for u in (frozen(session, 2 * x, session.causes([x])), x):
        misfit = _misfit(session, call, _as_operator(A), u, b)
        norm = watched(call, np.linalg.norm)(misfit)
        if not session.touches(norm):
            break
        # The solver's own residual is a recurrence.
        limit = max(tolerance, 2 * norm) if u is x else tolerance
        test = Test(position, float(norm), float(limit), (session.operand(norm), None))
        series.setdefault((call.site, Role.ENDS_LOOP), []).append(test)
    return result


def _misfit(
    session: Session, call: Call, operator: "LinearOperator", u: ndarray, b: ndarray
) -> ndarray:
    """Record `operator @ u - b`."""
    return _minus(session, call, watched(call, operator.matvec)(u), watched(call, np.ravel)(b))


def _minus(session: Session, call: Call, a: object, b: object) -> ndarray:
    return operators.binary(session, "sub", a, b, call.site)


def _as_operator(thing: _Operator) -> "LinearOperator":
    from scipy.sparse.linalg import aslinearoperator

    with paused():
        return aslinearoperator(thing)


def _transposed(preconditioner: "LinearOperator") -> _Transposed:
    """Apply a preconditioner's transpose, or the preconditioner itself if it has none.

    Most have no transpose, and are about symmetric.
    """

    def apply(b: ndarray, u: ndarray) -> ndarray:
        try:
            return preconditioner.rmatvec(b.conj()).conj()
        except NotImplementedError:
            return preconditioner.matvec(b)

    return apply


def _solution(
    rows: jax.Array, columns: jax.Array, data: jax.Array, b: jax.Array, misfit: jax.Array
) -> jax.Array:
    """The solver's result, as the exact solution for a right-hand side that is off by `misfit`."""
    right = b.reshape(misfit.shape) + lax.stop_gradient(misfit)
    return tape_ops.cast(host.solve(rows, columns, data, right), misfit.dtype)


def _is_regular(matrix: Matrix, entries: Entries, dtype: np.dtype) -> bool:
    """Whether the matrix is far enough from singular for a direct solve."""
    from scipy import sparse

    size = matrix.shape[0]
    data = np.asarray(sparse.csr_array(matrix)[entries.rows, entries.columns]).astype(dtype)
    _, firsts = np.unique(entries.rows * size + entries.columns, return_index=True)
    once = np.where(np.isin(np.arange(len(data)), firsts), data, 0)
    factors = host.factorised(entries.rows, entries.columns, once, size)
    if factors is None:
        return False
    # A singular matrix leaves a pivot that is only rounding, and so amplifies some vector beyond
    # all measure.
    probe = factors.solve(np.random.default_rng(0).uniform(0.5, 1.5, size).astype(dtype))
    return bool(np.abs(probe).max() * np.abs(data).max() * np.finfo(dtype).eps < 1e-2)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(
        ("bicg", "bicgstab", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "minres", "qmr", "tfqmr"),
        _krylov,
    ),
    **dict.fromkeys(("lsmr", "lsqr"), _least_squares),
}
