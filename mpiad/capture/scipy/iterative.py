"""SciPy's iterative linear solvers.

One that has converged gets the derivative of the exact solution.

The solver runs unrecorded. For a regular matrix the adjoint is then a direct solve, and for a
`LinearOperator` it is that of `mpiad.implicit`. A call that stops at its limit without converging
is another function than the solution: it is made again, and its iterations are recorded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from mpiad.capture.decisions.log import Test
from mpiad.capture.decisions.statements import Role
from mpiad.capture.dispatch import following, operators, unknown
from mpiad.capture.dispatch.signatures import give_up, with_parameters
from mpiad.capture.scipy import host
from mpiad.capture.scipy.sparse_entries import Entries, is_sparse, read
from mpiad.capture.session import Call, Handler, Session, type_of
from mpiad.capture.solvers import implicit
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused, watched
from mpiad.capture.solvers.unrecorded import Unrecorded, frozen
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op

_LOOSEST_RESIDUAL = 1e-4
_DEFAULT_RTOL = 1e-5
_SOLVED = (0, 1, 2, 4, 5)  # The reasons for which lsqr and lsmr stop, other than a limit.
_ITERATES = (
    "mpiad has no derivative for the iterates of {}, nor for what else it computes beside its"
    " solution."
)


@with_parameters
def _krylov(session: Session, call: Call, A: Any, b: Any, x0: Any = None, **options: Any) -> Any:
    is_matrix = (is_sparse(A) or type(A) is np.ndarray) and not options.get("shift")
    if not is_matrix and not _can_be_implicit(session, A):
        return _checked(session, call, _followed(session, call, b), A, b, options)
    operands = [*read(session, A).operands(session), session.operand(b)] if is_matrix else []
    run = Unrecorded(session, call, again=A)
    (x, status), operator, right = run.result, _as_operator(A), np.ravel(b)
    shift, preconditioner = options.get("shift", 0), options.get("M")
    with paused():
        misfit = operator.matvec(x) - shift * x - right
    if status == 0:
        relative, absolute = (
            max(10 * options.get("rtol", 0), _LOOSEST_RESIDUAL),
            10 * options.get("atol", 0),
        )
    else:
        relative, absolute = _LOOSEST_RESIDUAL if is_matrix else np.sqrt(np.finfo(x.dtype).eps), 0
    has_converged = np.linalg.norm(misfit) <= max(relative * np.linalg.norm(right), absolute)

    if has_converged and is_matrix and _is_regular(A, read(session, A), x.dtype):
        x = run.separate(x, None)
        run.lose_the_rest(run.causes, _ITERATES.format(unknown.name_of(call.function)))
        session.unguardable(run.causes)
        operands.append(session.operand(frozen(session, misfit, run.causes)))
        return session.assign(x, session.tape.emit(Op(_solution), operands, type_of(x))), status
    if not has_converged or session.is_one_jaxpr:
        run.lose_the_rest(run.causes, _ITERATES.format(unknown.name_of(call.function)))
        result = _followed(session, call._replace(kwargs=call.kwargs | {"callback": None}), b)
        return _checked(session, call, result, A, b, options)

    def residual(u: Any) -> Any:
        r = _minus(session, call, watched(call, operator.matvec)(u), watched(call, np.ravel)(b))
        is_shifted = shift or session.touches(shift)
        return (
            _minus(session, call, r, operators.binary(session, "mul", shift, u, call.site))
            if is_shifted
            else r
        )

    is_plain = all(options.get(name) is None for name in ("M", "M1", "M2")) and not isinstance(
        x0, str
    )
    transposed = None if preconditioner is None else _transposed(_as_operator(preconditioner))
    return _solved(session, call, run, residual, x0 if is_plain else None, is_plain, transposed)


@with_parameters
def _least_squares(
    session: Session,
    call: Call,
    A: Any,
    b: Any,
    damp: Any = 0.0,
    *rest: Any,
    x0: Any = None,
    **options: Any,
) -> Any:
    """Through the normal equations.

    Without damping, those of a wide matrix do not say how its solution moves.
    """
    is_wide = np.shape(A)[0] < np.shape(A)[-1] and not damp
    if (
        len(rest) > 4
        or not _can_be_implicit(session, A)
        or (is_wide and session.causes(Footprint(None, A).things))
    ):
        return _followed(session, call, b)
    run, operator = Unrecorded(session, call, again=A), _as_operator(A)
    if run.result[1] not in _SOLVED:
        run.lose_the_rest(run.causes, _ITERATES.format(unknown.name_of(call.function)))
        return _followed(session, call, b)

    def residual(u: Any) -> Any:
        misfit = _minus(
            session, call, watched(call, operator.matvec)(u), watched(call, np.ravel)(b)
        )
        pull = _minus(session, call, 0.0 if x0 is None else x0, u)
        for _ in range(2):
            pull = operators.binary(session, "mul", damp, pull, call.site)
        return _minus(session, call, watched(call, operator.rmatvec)(misfit), pull)

    return _solved(session, call, run, residual, x0, True, None)


def _solved(
    session: Session,
    call: Call,
    run: Unrecorded,
    residual: Callable[[Any], Any],
    x0: Any,
    is_krylov: bool,
    transposed: Callable[[Any, Any], Any] | None,
) -> Any:
    """SciPy has judged the residual by its own tolerance."""
    run.result = (x := run.separate(run.result[0], None)), *run.result[1:]
    start = (
        [session.converted(session.reshaped(session.operand(x0), x.shape), type_of(x))]
        if session.touches(x0)
        else []
    )
    equation = implicit.Equation(
        residual, lambda result: result[0], transposed, np.inf, None, is_krylov, start
    )
    return implicit.record(session, call, run, equation)


def _can_be_implicit(session: Session, operator: Any) -> bool:
    return not session.is_one_jaxpr and not Footprint(None, operator).may_give_orders


def _followed(session: Session, call: Call, b: Any) -> Any:
    """The iterations are recorded. With b = 0 there would be none."""
    if np.any(b):
        return following.run(session, call, partial(watched, call))
    causes, (x, *others) = session.causes(call.things), unknown.call_unknown(session, call)
    return give_up(session, call, np.array(x), causes), *others  # SciPy has returned b itself.


def _checked(
    session: Session, call: Call, result: Any, A: Any, b: Any, options: dict[str, Any]
) -> Any:
    """Recorded iterations that have converged are judged as a loop of the user's is, by a first and
    a last residual.
    """
    (x, status), series = result, session.decisions.series
    if status or not np.any(b) or options.get("shift"):
        return result
    position = max((tests[-1].position for tests in series.values()), default=0)
    tolerance = max(options.get("atol", 0), options.get("rtol", _DEFAULT_RTOL) * np.linalg.norm(b))
    for u in (frozen(session, 2 * x, session.causes([x])), x):
        misfit = _minus(
            session, call, watched(call, _as_operator(A).matvec)(u), watched(call, np.ravel)(b)
        )
        norm = watched(call, np.linalg.norm)(misfit)
        if not session.touches(norm):
            break
        # The solver's own residual is a recurrence.
        limit = max(tolerance, 2 * norm) if u is x else tolerance
        test = Test(position, float(norm), float(limit), (session.operand(norm), None))
        series.setdefault((call.site, Role.ENDS_LOOP), []).append(test)
    return result


def _minus(session: Session, call: Call, a: Any, b: Any) -> Any:
    return operators.binary(session, "sub", a, b, call.site)


def _as_operator(thing: Any) -> Any:
    from scipy.sparse.linalg import aslinearoperator

    with paused():
        return aslinearoperator(thing)


def _transposed(preconditioner: Any) -> Callable[[Any, Any], Any]:
    """Most have no transpose, and are about symmetric."""

    def apply(b: Any, u: Any) -> Any:
        try:
            return preconditioner.rmatvec(b.conj()).conj()
        except NotImplementedError:
            return preconditioner.matvec(b)

    return apply


def _solution(rows: Any, columns: Any, data: Any, b: Any, misfit: Any) -> Any:
    """The solver's own result, as the exact solution for a right-hand side that is off by what the
    solver left.
    """
    return tape_ops.cast(
        host.solve(rows, columns, data, b.reshape(misfit.shape) + lax.stop_gradient(misfit)),
        misfit.dtype,
    )


def _is_regular(matrix: Any, entries: Entries, dtype: np.dtype) -> bool:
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
