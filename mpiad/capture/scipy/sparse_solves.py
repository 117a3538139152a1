"""SciPy's direct sparse solvers. The adjoint of each is a solve with the transposed matrix.

The incomplete factors of `spilu` have no derivative, and a preconditioner needs none: what an
iteration converges to does not depend on it. To see that this holds, each entry that such a solve
returns is scaled by one plus a lost zero, whose cotangent must turn out to be negligible.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.handler_tools import give_up, overwriting, with_parameters
from mpiad.capture.scipy import host
from mpiad.capture.scipy.sparse_calls import assign_dense
from mpiad.capture.scipy.sparse_entries import Entries, Matrix, is_sparse, read, reordering
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.capture.solvers.unrecorded import takes_results_as_constants
from mpiad.trace.tape import PRECONDITIONER, Op, Value

if TYPE_CHECKING:
    from scipy.sparse.linalg import SuperLU


class _Factors(NamedTuple):
    owner: object  # Kept alive, since it is known by its identity.
    operands: list[Value]  # Those of the matrix, or of its triangles and permutations.
    slack: Value | None = None  # The lost zeros of incomplete factors.


class _Factorisations(dict[int, _Factors]):
    """The `SuperLU` objects that a recording has seen, by identity."""


def _solve(
    rows: jax.Array, columns: jax.Array, data: jax.Array, b: jax.Array, *, trans: str = "N"
) -> jax.Array:
    rows, columns = (rows, columns) if trans == "N" else (columns, rows)
    return host.solve(rows, columns, data.conj() if trans == "H" else data, b)


def _substitute(*operands: jax.Array, trans: str) -> jax.Array:
    """Solve with LU factors. The operands are L's entries, U's, both permutations and `b`."""
    lower = operands[:3]
    upper = operands[3:6]
    before, after, b = operands[6:]
    if trans != "N":
        lower, upper = (
            (columns, rows, x.conj() if trans == "H" else x) for rows, columns, x in (upper, lower)
        )
        before, after = after, before
    y = jnp.zeros_like(b).at[before].set(b, unique_indices=True)
    for rows, columns, data in (lower, upper):
        y = host.solve(rows, columns, data, y, is_triangular=True)
    return y[after]


def _solved(session: Session, result: ndarray, op: Op, operands: list[Value]) -> object:
    value = session.tape.emit(op, operands, (operands[-1].type[0], result.dtype))
    return assign_dense(session, result, value)


@with_parameters
def _spsolve(
    session: Session,
    call: Call,
    A: Matrix,
    b: ndarray,
    permc_spec: str | None = None,
    use_umfpack: bool = True,
) -> object:
    operands = [*read(session, A).operands(session), session.operand(b)]
    with reordering(session, [A]):
        result = call.run()
    return _solved(session, result, Op(_solve), operands)


@with_parameters
def _spsolve_triangular(
    session: Session,
    call: Call,
    A: Matrix,
    b: ndarray,
    lower: bool = True,
    *,
    overwrite_b: bool = False,
) -> object:
    entries = read(session, A)
    rows, columns = entries.rows, entries.columns
    inside = np.flatnonzero(rows >= columns if lower else rows <= columns)
    operands = [*entries.taken(session, inside).operands(session), session.operand(b)]
    with reordering(session, [A]), overwriting(session, call, overwrite_b):
        result = call.run()
    return _solved(session, result, Op(_solve), operands)


def _factorise(session: Session, call: Call) -> object:
    """The handler of `splu` and `factorized`, which notes the matrix for later solves."""
    if not call.args:
        raise Unsupported
    entries = read(session, call.args[0])
    with reordering(session, call.args[:1]):
        result = call.run()
    owner = getattr(result, "__self__", result)
    if not is_factorisation(type(owner)):
        captured = [cell.cell_contents for cell in result.__closure__]
        give_up(session, call, [result, *captured], [entries.data])
        return result
    session.kept(_Factorisations)[id(owner)] = _Factors(owner, entries.operands(session))
    session.lose(owner, [entries.data], "")  # Its attributes are copies of the factors.
    return result


@with_parameters
def _spilu(session: Session, call: Call, A: Matrix, *rest: object, **options: object) -> object:
    entries = read(session, A)
    with reordering(session, [A]):
        lu = call.run()
    session.unguardable([entries.data])  # The values decide what is dropped.
    if _are_complete(lu, A, entries):
        factors = _Factors(lu, entries.operands(session))
    else:
        takes_results_as_constants(session)
        zeros = np.zeros(lu.shape[0], np.finfo(lu.U.dtype).dtype)
        slack = session.shadow.lose(zeros, [entries.data], PRECONDITIONER)
        factors = _Factors(lu, _triangles(session, lu), slack)
    session.kept(_Factorisations)[id(lu)] = factors
    return session.lose(lu, [entries.data], "")


def _are_complete(lu: "SuperLU", matrix: Matrix, entries: Entries) -> bool:
    """Whether `spilu` has dropped nothing, and would not if the entries moved a little."""
    if not is_sparse(matrix) or np.count_nonzero(matrix.tocoo().data) < len(entries.rows):
        return False
    dtype = lu.U.dtype
    probe = np.random.default_rng(0).uniform(0.5, 1.5, lu.shape[0]).astype(dtype)
    return bool(np.abs(lu.solve(matrix @ probe) - probe).max() < 1e3 * np.finfo(dtype).eps)


def _triangles(session: Session, lu: "SuperLU") -> list[Value]:
    """The factors as constants, in the order of `_substitute`."""
    entries = [x for triangle in (lu.L, lu.U) for x in read(session, triangle).operands(session)]
    return [*entries, session.operand(lu.perm_r), session.operand(lu.perm_c)]


def _loosely_substitute(slack: jax.Array, *operands: jax.Array, trans: str) -> jax.Array:
    x = _substitute(*operands, trans=trans)
    return x * (1 + slack.reshape(-1, *(1,) * (x.ndim - 1)))


def is_factorisation(kind: type) -> bool:
    return kind.__name__ == "SuperLU"


@with_parameters
def solve_factorised(
    session: Session, call: Call, lu: "SuperLU", rhs: ndarray, trans: str = "N"
) -> object:
    """The handler of `SuperLU.solve`.

    Of a passive matrix, which may have been factorised before the recording, only the factors are
    known.
    """
    known = session.kept(_Factorisations)
    if id(lu) not in known:
        if session.touches(lu):
            raise Unsupported
        known[id(lu)] = _Factors(lu, _triangles(session, lu))
    _, matrix, slack = known[id(lu)]
    right = session.operand(rhs)
    if slack:
        operands = [slack, *matrix, session.converted(right, (right.type[0], matrix[2].type[1]))]
        op = Op.of(_loosely_substitute, trans=trans)
    else:
        operands = [*matrix, right]
        op = Op.of(_solve if len(operands) == 4 else _substitute, trans=trans)
    return _solved(session, call.run(), op, operands)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("factorized", "splu"), _factorise),
    "spilu": _spilu,
    "spsolve": _spsolve,
    "spsolve_triangular": _spsolve_triangular,
}
