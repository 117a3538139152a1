"""SciPy's direct sparse solvers. The adjoint of each is a solve with the transposed matrix."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.handler_tools import give_up, overwriting, with_parameters
from mpiad.capture.scipy import host
from mpiad.capture.scipy.sparse_calls import assign_dense
from mpiad.capture.scipy.sparse_entries import Matrix, read, reordering
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.trace.tape import Op, Value

if TYPE_CHECKING:
    from scipy.sparse.linalg import SuperLU


class _Factors(NamedTuple):
    owner: object  # Kept alive, since it is known by its identity.
    operands: list[Value]  # Those of the matrix, or of its triangles and permutations.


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
        triangles = [
            value
            for triangle in (lu.L, lu.U)
            for value in read(session, triangle).operands(session)
        ]
        permutations = [session.operand(lu.perm_r), session.operand(lu.perm_c)]
        known[id(lu)] = _Factors(lu, [*triangles, *permutations])
    operands = [*known[id(lu)].operands, session.operand(rhs)]
    op = Op.of(_solve if len(operands) == 4 else _substitute, trans=trans)
    return _solved(session, call.run(), op, operands)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("factorized", "splu"), _factorise),
    "spsolve": _spsolve,
    "spsolve_triangular": _spsolve_triangular,
}
