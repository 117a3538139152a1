"""Making, converting and computing with SciPy's sparse matrices.

A handler works on lists of entries (see `sparse_entries`). Calls that only move entries about need
no rule each: they run a second time on a twin of the matrix that holds the numbers of its entries,
as in `numpy.moves`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from mpiad.capture.dispatch.handler_tools import give_up, of_one_source, with_parameters
from mpiad.capture.numpy import ufuncs
from mpiad.capture.numpy.moves import Numbering
from mpiad.capture.scipy import host, sparse_entries
from mpiad.capture.scipy.sparse_entries import (
    OF_NUMBERS,
    Entries,
    Matrix,
    Sparse,
    is_sparse,
    read,
    reordering,
    summed,
    write,
)
from mpiad.capture.session import (
    Call,
    Handler,
    Session,
    Unsupported,
    fresh,
    is_representable,
    type_of,
)
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value
from mpiad.typing import Shape

_FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")


def _run(session: Session, call: Call) -> Matrix:
    """Make the real call, which may reorder the entries of its arguments."""
    with reordering(session, call.things):
        return call.run()


def _shape(matrix: Matrix) -> tuple[int, ...]:
    """The shape of a matrix. A number or a vector counts as a matrix of one row."""
    return matrix.shape if is_sparse(matrix) else (1, 1, *np.shape(matrix))[-2:]


def assign_dense(session: Session, result: Matrix, value: Value) -> object:
    """Give a dense result, which may be an `np.matrix`, a value of the same size."""
    shape, dtype = type_of(result)
    return session.assign(result, session.converted(session.reshaped(value, shape), (shape, dtype)))


def _mapped(session: Session, function: Callable[..., jax.Array], *values: Value) -> Value:
    """Record an elementwise function of values, whose result has the first one's shape."""
    dtype = np.result_type(np.float32, *(value.type[1] for value in values))
    return session.tape.emit(
        ufuncs.elementwise(function, dtype), values, (values[0].type[0], dtype)
    )


def _shares_numbers(session: Session, result: Matrix, call: Call) -> bool:
    """Whether the result is an argument or shares tracked memory, and so needs no `write`."""
    if any(result is thing for thing in call.things):
        return True
    has_array = is_sparse(result) and result.format not in OF_NUMBERS
    return has_array and bool(session.shadow.cause(result.data))


def _convert(session: Session, call: Call) -> object:
    """The handler of a call whose result has the entries of its first argument."""
    call = of_one_source(session, call)
    if any(isinstance(thing, ndarray) for thing in call.things[1:]):
        raise Unsupported
    entries = read(session, call.args[0])
    result = _run(session, call)
    return result if _shares_numbers(session, result, call) else write(session, result, entries)


def _construct(session: Session, call: Call) -> object:
    """The handler of a sparse class, which takes a matrix or a tuple that starts with the data."""
    if not call.args or type(parts := call.args[0]) is not tuple:
        return _convert(session, call)
    if len(parts) != 2 or call.function.__name__.startswith("dia"):
        numbering = Numbering(session)
        twin = _numbered(session, numbering, parts[0])
        return _moved(session, call, twin, numbering, parts[1:])
    data = session.operand(parts[0])
    if len(data.type[0]) != 1 or len(parts[1]) != 2:
        raise Unsupported
    entries = Entries(np.array(parts[1][0], np.int64), np.array(parts[1][1], np.int64), data)
    result = call.run()
    return result if _shares_numbers(session, result, call) else write(session, result, entries)


def _numbered(session: Session, numbering: Numbering, thing: Any) -> object:
    """A twin of a matrix, an array or nested lists of them, which holds its elements' numbers."""
    from scipy import sparse

    if is_sparse(thing):
        entries = summed(session, read(session, thing), thing.shape[1])
        kind = sparse.csr_array if isinstance(thing, sparse.sparray) else sparse.csr_matrix
        return kind((numbering.add(entries.data).astype(float), entries[:2]), thing.shape)
    is_sequence = isinstance(thing, list | tuple) or (
        isinstance(thing, ndarray) and thing.dtype.hasobject
    )
    if is_sequence and not all(map(np.isscalar, thing)):
        return [_numbered(session, numbering, item) for item in thing]
    if thing is None:
        return None
    value = session.operand(thing)
    numbers = numbering.add(value).astype(float)
    return numbers if value.data is None else numbers * (value.data != 0)


def _moved(
    session: Session,
    call: Call,
    twin: Matrix,
    numbering: Numbering,
    rest: tuple[object, ...] | None = None,
) -> object:
    """Make a call that only moves entries, and again on the twin to see where each one goes.

    The twin stands for the first argument or, if there is a `rest`, for that tuple's first item.
    """
    if session.touches(*call.things[1:]):
        raise Unsupported
    result = _run(session, call)
    if _shares_numbers(session, result, call):
        return result
    kwargs = {name: thing for name, thing in call.kwargs.items() if name != "dtype"}
    name = getattr(call.function, "__name__", "")
    function = getattr(type(twin), name) if is_sparse(twin) and name in METHODS else call.function
    moved = function(twin if rest is None else (twin, *rest), *call.args[1:], **kwargs)
    if not is_sparse(moved):
        own = result if isinstance(result, ndarray) else fresh(result)
        return assign_dense(session, own, numbering.gather(moved))
    if moved.ndim != 2 or moved.dtype != float:
        return give_up(session, call, result, session.causes(call.things))
    found = moved.tocoo()
    rows, columns, numbers = (
        part[found.data != 0].astype(np.int64) for part in (found.row, found.col, found.data)
    )
    return write(session, result, Entries(rows, columns, numbering.gather(numbers)))


def move(session: Session, call: Call) -> object:
    """The handler of a call that only moves the entries of its first argument."""
    if not call.args:
        raise Unsupported
    numbering = Numbering(session)
    return _moved(session, call, _numbered(session, numbering, call.args[0]), numbering)


def transposed(session: Session, call: Call) -> object:
    """The handler of the attribute `T`, which in the common formats is a view."""
    if _shares_numbers(session, result := call.run(), call):
        return result
    return move(session, call)


def _pairs(left: ndarray, right: ndarray) -> tuple[ndarray, ndarray]:
    """The positions of all pairs of equal keys."""
    order = np.argsort(right, kind="stable")
    starts, ends = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
    firsts = np.repeat(np.arange(len(left)), ends - starts)
    return firsts, order[np.arange(len(firsts)) + (ends - np.cumsum(ends - starts))[firsts]]


def _paired(
    session: Session, a: Entries, b: Entries, left: ndarray, right: ndarray
) -> tuple[Entries, Entries, Value]:
    """The entries of `a` and `b` for all pairs of equal keys, and the products of those pairs."""
    a, b = (entries.taken(session, which) for entries, which in zip((a, b), _pairs(left, right)))
    return a, b, _mapped(session, jnp.multiply, a.data, b.data)


def _dense_product(
    rows: jax.Array,
    columns: jax.Array,
    data: jax.Array,
    x: jax.Array,
    *,
    shape: Shape,
    dtype: np.dtype,
    is_left: bool,
) -> jax.Array:
    data, x = tape_ops.cast(data, dtype), tape_ops.cast(x, dtype)
    if is_left:
        return host.product(columns, rows, data, x.T, shape[1]).T
    return host.product(rows, columns, data, x, shape[0])


def _matmul(session: Session, call: Call, a: Matrix, b: Matrix) -> object:
    if is_sparse(a) and is_sparse(b):
        left, right = read(session, a), read(session, b)
        result = _run(session, call)
        left, right, data = _paired(session, left, right, left.columns, right.rows)
        return write(session, result, Entries(left.rows, right.columns, data))
    matrix, dense = (a, b) if is_sparse(a) else (b, a)
    operands = [*read(session, matrix).operands(session), session.operand(dense)]
    if len(operands[-1].type[0]) > 2:
        raise Unsupported
    result = call.run()
    *_, x = operands
    (m, n), dtype = matrix.shape, np.asarray(result).dtype
    op = Op.of(_dense_product, shape=matrix.shape, dtype=dtype, is_left=matrix is b)
    shape = (*x.type[0][:-1], n) if matrix is b else (m, *x.type[0][1:])
    return assign_dense(session, result, session.tape.emit(op, operands, (shape, dtype)))


def _scaled(
    session: Session, call: Call, matrix: Sparse, other: Matrix, function: Callable[..., jax.Array]
) -> object:
    """Record an elementwise product or quotient, which is zero wherever the matrix is."""
    entries = read(session, matrix)
    if is_sparse(other):
        if other.shape != matrix.shape or function is not jnp.multiply:
            raise Unsupported
        more = read(session, other)
        width = matrix.shape[1]
        keys = (each.rows * width + each.columns for each in (entries, more))
        entries, _, data = _paired(session, entries, more, *keys)
    else:
        factor = session.operand(other)
        m, n = _shape(other)
        if np.broadcast_shapes(matrix.shape, factor.type[0]) != matrix.shape:
            raise Unsupported
        if factor.type[0]:
            factor = sparse_entries.gathered(
                session, factor, entries.rows % m * n + entries.columns % n
            )
        data = _mapped(session, function, entries.data, factor)
    return write(session, _run(session, call), entries._replace(data=data))


def joined(session: Session, a: Entries, b: Entries) -> Entries:
    """The entries of both matrices, which are those of their sum."""
    rows = np.r_[a.rows, b.rows]
    columns = np.r_[a.columns, b.columns]
    dtype = np.result_type(a.data.type[1], b.data.type[1])
    data = session.tape.emit(
        ufuncs.elementwise(tape_ops.join, dtype), (a.data, b.data), (rows.shape, dtype)
    )
    return Entries(rows, columns, data)


def _added(session: Session, call: Call, a: Matrix, b: Matrix, subtracts: bool) -> object:
    shape = _shape(a if is_sparse(a) else b)
    if any(_shape(thing) != shape and not _is_zero(session, thing) for thing in (a, b)):
        raise Unsupported
    left, right = read(session, a), read(session, b)
    right = right._replace(data=_mapped(session, jnp.negative, right.data)) if subtracts else right
    return write(session, _run(session, call), joined(session, left, right))


def _is_zero(session: Session, thing: object) -> bool:
    return isinstance(thing, int | float) and thing == 0 and not session.touches(thing)


def operate(session: Session, call: Call, name: str) -> object:
    """Record a binary operator, such as "add" or "imul", that has a sparse operand."""
    from scipy import sparse

    a, b = call.args
    matrix, other = (a, b) if is_sparse(a) else (b, a)
    is_number = not is_sparse(other) and np.ndim(other) == 0
    if name.startswith("i") and isinstance(a, ndarray) and name not in ("iadd", "isub"):
        raise Unsupported
    name = name.removeprefix("i")
    if name in ("add", "sub"):
        return _added(session, call, a, b, name == "sub")
    is_matrix_product = name == "mul" and not is_number and isinstance(matrix, sparse.spmatrix)
    if name == "matmul" or is_matrix_product:
        if is_number:
            return _scaled(session, call, matrix, other, jnp.multiply)
        return _matmul(session, call, a, b)
    if name == "mul" or (name == "truediv" and matrix is a):
        return _scaled(session, call, matrix, other, jnp.multiply if name == "mul" else jnp.divide)
    raise Unsupported


def elementwise(function: Callable[..., jax.Array]) -> Handler:
    """The handler of an elementwise function that maps zero to zero."""

    def handler(session: Session, call: Call) -> object:
        matrix, *others = call.things
        if session.touches(*others) or any(
            np.ndim(other) or not is_representable(other) for other in others
        ):
            raise Unsupported
        entries = summed(session, read(session, matrix), matrix.shape[1])
        exponents = others if function is jnp.power else []
        data = _mapped(session, function, entries.data, *map(session.operand, exponents))
        return write(session, _run(session, call), entries._replace(data=data))

    return handler


@with_parameters
def _dot(session: Session, call: Call, matrix: Sparse, other: Matrix) -> object:
    return operate(session, Call(lambda *_: call.run(), (matrix, other), {}, call.site), "matmul")


@with_parameters
def _multiply(session: Session, call: Call, matrix: Sparse, other: Matrix) -> object:
    return _scaled(session, call, matrix, other, jnp.multiply)


@with_parameters
def _sum(
    session: Session,
    call: Call,
    matrix: Sparse,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
) -> object:
    """The handler of `sum` and `mean`."""
    entries = read(session, matrix)
    result = _run(session, call)
    if isinstance(axis, int | np.integer):
        groups = (entries.columns, entries.rows)[axis % 2]
    else:
        groups = np.zeros_like(entries.rows)
    total = sparse_entries.accumulated(session, entries.data, groups, np.size(result))
    if call.function.__name__ == "mean":
        weight = session.operand(np.size(result) / np.prod(matrix.shape))
        total = _mapped(session, jnp.multiply, total, weight)
    return assign_dense(session, result, total)


@with_parameters
def _trace(session: Session, call: Call, matrix: Sparse, offset: int = 0) -> object:
    entries = read(session, matrix)
    diagonal = entries.taken(session, np.flatnonzero(entries.columns - entries.rows == offset))
    return session.define(_run(session, call), Op(jnp.sum), [diagonal.data])


def _kronecker(session: Session, a: Entries, b: Entries, shape: tuple[int, ...]) -> Entries:
    a, b, data = _paired(session, a, b, np.zeros_like(a.rows), np.zeros_like(b.rows))
    return Entries(a.rows * shape[0] + b.rows, a.columns * shape[1] + b.columns, data)


@with_parameters
def _kron(session: Session, call: Call, A: Matrix, B: Matrix, format: str | None = None) -> object:
    entries = _kronecker(session, read(session, A), read(session, B), _shape(B))
    return write(session, _run(session, call), entries)


@with_parameters
def _kronsum(
    session: Session, call: Call, A: Matrix, B: Matrix, format: str | None = None
) -> object:
    identity_a, identity_b = (
        Entries(np.arange(n), np.arange(n), session.operand(np.ones(n)))
        for n in (_shape(A)[0], _shape(B)[0])
    )
    a, b = read(session, A), read(session, B)
    first = _kronecker(session, identity_b, a, _shape(A))
    second = _kronecker(session, b, identity_a, _shape(A))
    entries = joined(session, first, second)
    return write(session, _run(session, call), entries)


FUNCTIONS: dict[str, Handler] = {
    **{f"{kind}_{flavour}": _construct for kind in _FORMATS for flavour in ("array", "matrix")},
    **dict.fromkeys(("diags", "diags_array", "spdiags", "tril", "triu"), move),
    **dict.fromkeys(("hstack", "vstack", "bmat", "block_array", "block_diag"), move),
    **dict.fromkeys(
        ("issparse", "isspmatrix", *(f"isspmatrix_{kind}" for kind in _FORMATS)),
        lambda _, call: call.run(),
    ),
    "kron": _kron,
    "kronsum": _kronsum,
}
METHODS: dict[str, Handler] = {
    **dict.fromkeys(
        ("asformat", "astype", "copy", "toarray", "todense", *(f"to{kind}" for kind in _FORMATS)),
        _convert,
    ),
    **dict.fromkeys(("diagonal", "getcol", "getrow", "reshape", "transpose"), move),
    **dict.fromkeys(
        ("check_format", "eliminate_zeros", "getnnz", "prune", "sort_indices", "sum_duplicates"),
        _run,
    ),
    **dict.fromkeys(("conj", "conjugate"), elementwise(jnp.conj)),
    **dict.fromkeys(("mean", "sum"), _sum),
    "dot": _dot,
    "multiply": _multiply,
    "power": elementwise(jnp.power),
    "trace": _trace,
}
UNARY = {"neg": elementwise(jnp.negative), "abs": elementwise(jnp.abs)}
