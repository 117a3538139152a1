"""SciPy's direct sparse solvers. The adjoint of each is a solve with the transposed matrix."""

import weakref
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpiad.capture.dispatch.signatures import give_up, overwriting, with_parameters
from mpiad.capture.scipy import host
from mpiad.capture.scipy.sparse_calls import assign_dense
from mpiad.capture.scipy.sparse_entries import read, reordering
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.trace.tape import Op, Value


class _Factors(NamedTuple):
    owner: Any  # Kept alive, since it is known by its identity.
    operands: list[Value]  # Those of the matrix, or of its triangles and permutations.


_factors: weakref.WeakKeyDictionary[Session, dict[int, _Factors]] = weakref.WeakKeyDictionary()


def _solve(rows: Any, columns: Any, data: Any, b: Any, *, trans: str = "N") -> Any:
    rows, columns = (rows, columns) if trans == "N" else (columns, rows)
    return host.solve(rows, columns, data.conj() if trans == "H" else data, b)


def _substitute(*operands: Any, trans: str) -> Any:
    lower, upper, (before, after, b) = operands[:3], operands[3:6], operands[6:]
    if trans != "N":
        lower, upper = (
            (columns, rows, x.conj() if trans == "H" else x) for rows, columns, x in (upper, lower)
        )
        before, after = after, before
    y = jnp.zeros_like(b).at[before].set(b, unique_indices=True)
    for rows, columns, data in (lower, upper):
        y = host.solve(rows, columns, data, y, is_triangular=True)
    return y[after]


def _solved(session: Session, result: Any, op: Op, operands: list[Value]) -> Any:
    return assign_dense(
        session, result, session.tape.emit(op, operands, (operands[-1].type[0], result.dtype))
    )


@with_parameters
def _spsolve(
    session: Session, call: Call, A: Any, b: Any, permc_spec: Any = None, use_umfpack: Any = True
) -> Any:
    operands = [*read(session, A).operands(session), session.operand(b)]
    with reordering(session, [A]):
        result = call.run()
    return _solved(session, result, Op(_solve), operands)


@with_parameters
def _spsolve_triangular(
    session: Session, call: Call, A: Any, b: Any, lower: Any = True, *, overwrite_b: Any = False
) -> Any:
    entries = read(session, A)
    inside = np.flatnonzero(
        entries.rows >= entries.columns if lower else entries.rows <= entries.columns
    )
    operands = [*entries.taken(session, inside).operands(session), session.operand(b)]
    with reordering(session, [A]), overwriting(session, call, overwrite_b):
        result = call.run()
    return _solved(session, result, Op(_solve), operands)


def _factorise(session: Session, call: Call) -> Any:
    if not call.args:
        raise Unsupported
    entries = read(session, call.args[0])
    with reordering(session, call.args[:1]):
        result = call.run()
    owner = getattr(result, "__self__", result)
    if not is_factorisation(type(owner)):
        return give_up(
            session,
            call,
            [result, *(cell.cell_contents for cell in result.__closure__)],
            [entries.data],
        )[0]
    _factors.setdefault(session, {})[id(owner)] = _Factors(owner, entries.operands(session))
    session.lose(owner, [entries.data], "")  # Its attributes are copies of the factors.
    return result


def is_factorisation(kind: type) -> bool:
    return kind.__name__ == "SuperLU"


@with_parameters
def solve_factorised(session: Session, call: Call, lu: Any, rhs: Any, trans: str = "N") -> Any:
    """Of a passive matrix, which may have been factorised before the recording, only the factors
    are known.
    """
    known = _factors.setdefault(session, {})
    if id(lu) not in known:
        if session.touches(lu):
            raise Unsupported
        triangles = [
            value
            for triangle in (lu.L, lu.U)
            for value in read(session, triangle).operands(session)
        ]
        known[id(lu)] = _Factors(
            lu, [*triangles, session.operand(lu.perm_r), session.operand(lu.perm_c)]
        )
    operands = [*known[id(lu)].operands, session.operand(rhs)]
    return _solved(
        session,
        call.run(),
        Op.of(_solve if len(operands) == 4 else _substitute, trans=trans),
        operands,
    )


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("factorized", "splu"), _factorise),
    "spsolve": _spsolve,
    "spsolve_triangular": _spsolve_triangular,
}
