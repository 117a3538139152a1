"""`eigsh` and `expm_multiply`: SciPy computes the values, and the derivative follows from them.

An eigenvalue has the derivative of its Rayleigh quotient. An eigenvector has that of Newton steps
on the equations that define it, which cost a sparse solve only if the objective depends on it.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.scipy import host
from mpiad.capture.scipy.slopes import unnoticed
from mpiad.capture.scipy.sparse_entries import Matrix, is_sparse, read, reordering
from mpiad.capture.session import Call, Handler, Session, Unsupported, type_of
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused, watched
from mpiad.capture.solvers.unrecorded import (
    Unrecorded,
    takes_results_as_constants,
    with_derivative_of,
)
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

# A Taylor series of this many terms is exact for a matrix whose norm is within the reach. The
# steps are chosen for a smaller norm, so that a replay has room.
_TERMS, _REACH, _PLANNED_REACH = 36, 5.0, 3.5
_BOOLEAN = ((), np.dtype(bool))

_BY_PRODUCT = "mpiad has a derivative only for what eigsh returns, not for what else it computes."
_REPEATED = (
    "this eigenvalue of eigsh is repeated, so neither it nor its vector has a derivative.\n"
    "Break the symmetry that repeats it. For the sum of a whole cluster, use np.linalg.eigvalsh."
)
_VECTORS = (
    "the eigenvectors of eigsh have a derivative only for a real matrix, "
    "not for a complex one or a LinearOperator.\n"
    "Pass a real sparse matrix, or put mpiad.implicit on the call."
)
_SECOND_ORDER = (
    "The eigenvalues of a complex matrix or a LinearOperator have no second derivative in mpiad.\n"
    "Pass a real sparse matrix to eigsh, or take a difference of two gradients."
)
_OPERATOR = (
    "expm_multiply has a derivative only for a matrix times a dense array.\n"
    "Pass those, or integrate y' = A @ y with solve_ivp."
)


def _is_matrix(thing: object) -> bool:
    return is_sparse(thing) or type(thing) is ndarray


@with_parameters
def _eigsh(
    session: Session,
    call: Call,
    A: "Matrix | LinearOperator",
    k: int = 6,
    M: "Matrix | LinearOperator | None" = None,
    sigma: float | None = None,
    which: str = "LM",
    **options: Any,
) -> object:
    from scipy import sparse

    footprint = Footprint(None, *call.things)
    if options.get("mode") == "buckling" or footprint.comms:
        raise Unsupported
    if not session.touches(*footprint.things):
        return unknown.call_unknown(session, call)
    mass = sparse.eye_array(A.shape[0], format="csr") if M is None else M
    has_vectors = _is_matrix(A) and _is_matrix(mass) and "c" not in (A.dtype.kind, mass.dtype.kind)
    pencil = [x for each in (A, mass) if has_vectors for x in read(session, each).operands(session)]
    with reordering(session, call.things):
        run = Unrecorded(session, call, again=A)
        result = jax.tree.map(lambda x: run.separate(x, None), run.result)
        w, v = result if type(result) is tuple else (result, None)
        with unnoticed(session, Footprint(None, *filter(callable, call.things))), paused():
            vectors, is_simple = _confirmed(call, w, v, options.get("tol", 0))
        run.lose_the_rest(run.causes, _BY_PRODUCT)
    takes_results_as_constants(session)
    if session.is_one_jaxpr and not has_vectors:
        session.refuse(call, run.causes, _SECOND_ORDER)

    for number, vector in enumerate(map(np.array, vectors.T)):
        value, column = w[number, ...], None if v is None else v[:, number]
        if not is_simple[number]:
            give_up(session, call, [value, column], run.causes, _REPEATED)
        elif has_vectors:
            _note_pair(session, pencil, value, vector, column)
        else:
            products = (watched(call, each.dot)(vector) for each in (A, mass))
            forms = (watched(call, np.real)(watched(call, np.vdot)(vector, x)) for x in products)
            with_derivative_of(session, value, watched(call, np.divide)(*forms))
            give_up(session, call, column, run.causes, _VECTORS)
    return result


def _confirmed(call: Call, w: ndarray, v: ndarray | None, tol: float) -> tuple[ndarray, ndarray]:
    """The eigenvectors, and for each eigenvalue whether it is simple.

    Lanczos' method may return only one copy of a repeated eigenvalue. But its vector is then the
    part of the start that lies in the eigenspace, so another start gives another vector.
    """
    size = (call.args[0] if call.args else call.kwargs["A"]).shape[0]
    generator = np.random.default_rng(0x5EED)

    def again() -> ndarray:
        options = {"v0": generator.normal(size=size), "return_eigenvectors": True}
        values, vectors = call.function(*call.args, **call.kwargs | options)
        return vectors[:, np.abs(values - w[:, None]).argmin(1)]

    vectors = again() if v is None else v
    a, b = (x / np.linalg.norm(x, axis=0) for x in (vectors, again()))
    sines = np.linalg.norm(b - a * np.sum(a.conj() * b, 0), axis=0)
    accuracy = max(tol, float(np.finfo(w.dtype).eps))
    is_close = np.abs(w - w[:, None]) <= 1e3 * np.finfo(w.dtype).eps * np.abs(w).max()
    return vectors, (sines < min(1e-2, 100 * accuracy**0.5)) & (is_close.sum(1) == 1)


def _note_pair(
    session: Session, pencil: list[Value], value: ndarray, vector: ndarray, column: ndarray | None
) -> None:
    """Note an eigenvalue of real matrices, and the `column` of the result that has its vector."""
    tape = session.tape
    w, v = session.operand(np.array(value)), session.operand(vector)
    # A second derivative needs one more step for the vector, and a moving vector for the value.
    steps = 2 if session.is_one_jaxpr else 1
    moving = tape.emit(Op.of(_eigenvector, steps=steps), [*pencil, w, v], v.type)
    operands = [*pencil, w, moving if session.is_one_jaxpr else v]
    session.assign(value, tape.emit(Op(_eigenvalue), operands, w.type))
    if column is not None:
        session.assign(column, moving)


def _with_value(real: Array, x: Array) -> Array:
    return real + tape_ops.cast(x - lax.stop_gradient(x), real.dtype)


def _products(pencil: list[Array], v: Array) -> tuple[Array, Array]:
    rows, columns, data, mass_rows, mass_columns, masses = pencil
    return (
        host.product(rows, columns, data, v, len(v)),
        host.product(mass_rows, mass_columns, masses, v, len(v)),
    )


def _eigenvalue(*operands: Array) -> Array:
    *pencil, w, v = operands
    a, m = _products(pencil, v)
    return _with_value(w, (v @ a) / (v @ m))


def _eigenvector(*operands: Array, steps: int) -> Array:
    """Newton steps on `A v = w M v` and `v M v = 1`, with the Jacobian held at the solution."""
    *pencil, w, real = operands
    rows, columns, data, mass_rows, mass_columns, masses = pencil
    size = len(real)
    border = -_products(pencil, real)[1]
    inside, last = np.arange(size), np.full(size, size)
    jacobian = (
        jnp.concatenate([rows, mass_rows, inside, last]),
        jnp.concatenate([columns, mass_columns, last, inside]),
        lax.stop_gradient(jnp.concatenate([data, -w * masses, border, border])),
    )
    v = real
    for _ in range(steps):
        a, m = _products(pencil, v)
        change = host.solve(*jacobian, jnp.append(a - w * m, (1 - v @ m) / 2))
        v, w = v - change[:-1], w - change[-1]
    return _with_value(real, v)


@with_parameters
def _expm_multiply(
    session: Session,
    call: Call,
    A: "Matrix | LinearOperator",
    B: Matrix,
    start: float | None = None,
    stop: float | None = None,
    num: int | None = None,
    endpoint: bool | None = None,
    traceA: float | None = None,
) -> object:
    if not _is_matrix(A) or type(B) is not ndarray:
        result = unknown.call_unknown(session, call)
        causes = session.causes([result])
        return give_up(session, call, result, causes, _OPERATOR) if causes else result
    is_series = any(x is not None for x in (start, stop, num, endpoint))
    times = (start, stop) if is_series else (1.0, 1.0)
    matrix = read(session, A).operands(session)
    given = list(map(session.operand, (*times, B)))
    with reordering(session, [A]):
        result = call.run()

    count = len(result) if is_series else 1
    intervals = max(1, count - (endpoint is None or bool(endpoint)))
    first, last = np.asarray(times, float)
    norm = _shifted_norm(A)
    lengths = abs(first), abs(last - first) / intervals
    steps = tuple(math.ceil(length * norm / _PLANNED_REACH) or 1 for length in lengths)
    form = {"steps": steps, "intervals": intervals}
    in_reach = Op.of(_is_in_reach, size=len(B), **form)
    session.guard(session.tape.emit(in_reach, [*matrix, *given[:2]], _BOOLEAN), True)
    op = Op.of(_propagated, count=count, type=type_of(result), **form)
    return session.define(result, op, [*matrix, *given])


def _shifted_norm(matrix: Matrix) -> float:
    """The 1-norm of a matrix less the mean of its diagonal."""
    from scipy import sparse

    matrix = sparse.csr_array(matrix, copy=True)
    size = matrix.shape[0]
    return float(abs(matrix - matrix.trace() / size * sparse.eye_array(size)).sum(0).max())


def _mean_diagonal(rows: Array, columns: Array, data: Array, size: int) -> Array:
    return lax.stop_gradient(jnp.sum(jnp.where(rows == columns, data, 0)) / size)


def _is_in_reach(*operands: Array, size: int, steps: tuple[int, int], intervals: int) -> Array:
    """Whether the recorded numbers of steps still suit the matrix and the times."""
    rows, columns, data, start, stop = operands
    is_diagonal = rows == columns
    diagonal = jnp.zeros(size, data.dtype).at[columns].add(jnp.where(is_diagonal, data, 0))
    sums = jnp.zeros(size).at[columns].add(jnp.where(is_diagonal, 0, jnp.abs(data)))
    norm = jnp.max(sums + jnp.abs(diagonal - diagonal.mean()))
    longest = jnp.maximum(jnp.abs(start) / steps[0], jnp.abs(stop - start) / intervals / steps[1])
    return longest * norm <= _REACH


def _propagated(
    *operands: Array,
    steps: tuple[int, int],
    intervals: int,
    count: int,
    type: tuple[tuple[int, ...], np.dtype],
) -> Array:
    """`expm(t A) @ b` at `count` times, with `steps` to the first and between any two."""
    shape, dtype = type
    rows, columns, *numbers = operands
    data, start, stop, b = (tape_ops.cast(x, np.promote_types(dtype, float)) for x in numbers)
    shift = _mean_diagonal(rows, columns, data, len(b))

    @jax.checkpoint
    def step(length: Array, y: Array) -> Array:
        def horner(total: Array, term: Array) -> tuple[Array, None]:
            product = host.product(rows, columns, data, total, len(y)) - shift * total
            return y + length / term * product, None

        return jnp.exp(length * shift) * lax.scan(horner, y, jnp.arange(_TERMS, 0.0, -1))[0]

    def advanced(y: Array, time: Array, steps: int) -> Array:
        short = functools.partial(step, time / steps)
        return lax.scan(lambda y, _: (short(y), None), y, length=steps)[0]

    def following(y: Array, _: None) -> tuple[Array, Array]:
        y = advanced(y, (stop - start) / intervals, steps[1])
        return y, y

    y = advanced(b, start, steps[0])
    if count > 1:
        y = jnp.concatenate([y[None], lax.scan(following, y, length=count - 1)[1]])
    return tape_ops.cast(y, dtype).reshape(shape)


FUNCTIONS: dict[str, Handler] = {"eigsh": _eigsh, "expm_multiply": _expm_multiply}
