"""SciPy's sparse matrices as lists of entries.

A matrix needs no shadow of its own: its numbers lie in an array, or for `lil` and `dok` in Python
containers. A handler calls `read` on the arguments, makes the real call, computes the entries of
the result on the tape, and passes them to `write`, which lines them up with what the result stores.

The positions of entries are passive. A position is often held as one key, row * width + column.
"""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.memory.reach import reachable
from mpiad.capture.session import Session, Unsupported, fresh
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Sparse: TypeAlias = "sparray | spmatrix"
Matrix: TypeAlias = "Sparse | ndarray"

OF_NUMBERS = ("lil", "dok")  # The formats that hold Python numbers, and no array of them.
_UNREPRESENTABLE = "mpiad cannot follow data through this kind of sparse matrix."


class Entries(NamedTuple):
    """The entries of a matrix, with their numbers on the tape. Entries at one position add up."""

    rows: ndarray
    columns: ndarray
    data: Value

    @property
    def transposed(self) -> "Entries":
        return Entries(self.columns, self.rows, self.data)

    def operands(self, session: Session) -> list[Value]:
        return [session.tape.constant(self.rows), session.tape.constant(self.columns), self.data]

    def taken(self, session: Session, which: ndarray) -> "Entries":
        """The entries at these indices."""
        return Entries(self.rows[which], self.columns[which], gathered(session, self.data, which))


def is_sparse(thing: object) -> TypeGuard[Sparse]:
    return is_sparse_class(type(thing))


def is_sparse_class(kind: type) -> bool:
    return str(kind.__module__).startswith("scipy.sparse._") and hasattr(kind, "tocoo")


def gathered(session: Session, value: Value, which: ndarray) -> Value:
    """The elements of a value at these flat indices."""
    if value.data is not None:
        return session.tape.constant(value.data.ravel()[which])
    return session.tape.emit(
        Op(tape_ops.gather), (value, session.tape.constant(which)), (which.shape, value.type[1])
    )


def is_intact(session: Session, matrix: Sparse) -> bool:
    """Whether no unknown call has made or changed the matrix."""
    return id(matrix) not in session.shadow.tainted


def pattern(matrix: Sparse) -> tuple[ndarray, ndarray, Any]:
    """The rows and columns of the stored entries, and where their numbers are.

    That is an index into `matrix.data`, or for `lil` and `dok` a list of the numbers themselves.
    """
    kind = matrix.format
    where: Any
    if matrix.ndim != 2:
        raise Unsupported
    if kind == "coo":
        rows = matrix.row
        columns = matrix.col
        where = slice(None)
    elif kind in ("csr", "csc", "bsr"):
        where = slice(int(matrix.indptr[-1]))
        rows = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))
        columns = matrix.indices[where]
        if kind == "csc":
            rows, columns = columns, rows
        elif kind == "bsr":
            inside = np.indices(matrix.blocksize)
            rows, columns = (
                block[:, None, None] * n + i
                for block, n, i in zip((rows, columns), matrix.blocksize, inside)
            )
    elif kind == "dia":
        columns = np.arange(matrix.data.shape[1])
        rows = columns - matrix.offsets[:, None]
        where = np.nonzero((rows >= 0) & (rows < matrix.shape[0]) & (columns < matrix.shape[1]))
        rows, columns = rows[where], where[1]
    elif kind == "lil":
        rows = np.repeat(np.arange(matrix.shape[0]), list(map(len, matrix.rows)))
        columns = [column for row in matrix.rows for column in row]
        where = [x for row in matrix.data for x in row]
    else:
        rows, columns = np.array(list(matrix.keys()), int).reshape(-1, 2).T
        where = list(matrix.values())
    return np.array(rows, np.int64).ravel(), np.array(columns, np.int64).ravel(), where


def read(session: Session, matrix: Matrix) -> Entries:
    """The entries of a sparse or dense matrix, less the zeros that cannot have a derivative."""
    if not is_sparse(matrix):
        value = session.operand(matrix)
        shape = (1, 1, *value.type[0])[-2:]
        if len(value.type[0]) > 2:
            raise Unsupported
        which = np.arange(shape[0] * shape[1]) if value.data is None else np.flatnonzero(value.data)
        return Entries(*np.divmod(which, shape[1]), gathered(session, value, which))
    is_numeric = matrix.dtype in TRACKED_DTYPES or matrix.dtype.kind in "biu"
    if not is_intact(session, matrix) or not is_numeric:
        raise Unsupported
    rows, columns, where = pattern(matrix)
    if matrix.format in OF_NUMBERS:
        value = session.converted(session.operand(where), (rows.shape, matrix.dtype))
    elif isinstance(where, slice):
        value = session.reshaped(session.operand(matrix.data[where]), rows.shape)
    else:
        flat = np.ravel_multi_index(where, matrix.data.shape)
        value = gathered(session, session.operand(matrix.data), np.asarray(flat))
    return Entries(rows, columns, value)


def _accumulate(data: jax.Array, positions: jax.Array, *, size: int) -> jax.Array:
    return jnp.zeros(size, data.dtype).at[positions].add(data, mode="promise_in_bounds")


def accumulated(session: Session, data: Value, positions: ndarray, size: int) -> Value:
    """A vector of this size, in which each element of `data` is added at its position."""
    operands = data, session.tape.constant(positions)
    return session.tape.emit(Op.of(_accumulate, size=size), operands, ((size,), data.type[1]))


def summed(session: Session, entries: Entries, width: int) -> Entries:
    """The same matrix with one entry for each position, row by row."""
    keys, positions = np.unique(entries.rows * width + entries.columns, return_inverse=True)
    if np.array_equal(positions, np.arange(len(positions))):
        return entries
    data = accumulated(session, entries.data, positions, len(keys))
    return Entries(*np.divmod(keys, width), data)


def write(session: Session, result: Matrix, entries: Entries) -> Matrix:
    """Note the entries of a sparse or dense matrix that the real call has just made or changed.

    A sparse result is made to store every position among them.
    """
    if isinstance(result, ndarray) and result.ndim == 2:
        keys = entries.rows * result.shape[1] + entries.columns
        dense = session.reshaped(
            accumulated(session, entries.data, keys, result.size), result.shape
        )
        return session.assign(result, session.converted(dense, (result.shape, result.dtype)))
    if not is_sparse(result) or result.ndim != 2 or result.dtype not in TRACKED_DTYPES:
        session.unguardable([entries.data])
        if getattr(result, "dtype", np.dtype(float)).kind not in "biu":
            for thing in reachable([result]):
                session.lose(thing, [entries.data], _UNREPRESENTABLE)
        return result
    rows, columns, where = pattern(result)
    value = entries.data
    width = result.shape[1]
    if not (np.array_equal(rows, entries.rows) and np.array_equal(columns, entries.columns)):
        keys = rows * width + columns
        wanted = entries.rows * width + entries.columns
        if len(np.unique(keys)) < len(keys) or not np.isin(wanted, keys).all():
            _store_all(result, np.union1d(keys, wanted))
            rows, columns, where = pattern(result)
            keys = rows * width + columns
        order = np.argsort(keys)
        value = accumulated(session, value, order[np.searchsorted(keys[order], wanted)], len(keys))
    value = session.converted(value, (rows.shape, result.dtype))
    if result.format in OF_NUMBERS:
        numbers = session.assign(np.array(where, result.dtype), value)
        for position, (row, column) in enumerate(zip(rows.tolist(), columns.tolist())):
            put(session, result, row, column, session.operand(numbers[position, ...]))
    elif isinstance(where, slice):
        stored = result.data[where]
        session.assign(stored, session.reshaped(value, stored.shape))
    else:
        session.shadow.write(result.data, value, where)
    return result


def _store_all(matrix: Sparse, keys: ndarray) -> None:
    """Make the matrix store these positions, once each.

    SciPy drops zeros, but a zero can have a derivative.
    """
    from scipy import sparse

    width = matrix.shape[1]
    summed = sparse.coo_array(matrix, copy=True)
    summed.sum_duplicates()
    known = summed.row.astype(np.int64) * width + summed.col
    coordinates = tuple(part.astype(summed.row.dtype) for part in np.divmod(keys, width))
    full = sparse.coo_array((np.ones(len(keys), matrix.dtype), coordinates), matrix.shape)
    full = full.tobsr(matrix.blocksize) if matrix.format == "bsr" else full.asformat(matrix.format)
    rows, columns, where = pattern(full)
    order = np.argsort(rows * width + columns)
    numbers = np.zeros(len(rows), matrix.dtype)
    is_kept = summed.data != 0
    places = order[np.searchsorted((rows * width + columns)[order], known[is_kept])]
    numbers[places] = summed.data[is_kept]
    if matrix.format in OF_NUMBERS:
        for row, column, number in zip(rows.tolist(), columns.tolist(), numbers.tolist()):
            container, key = slot(full, row, column)
            container[key] = number
    else:
        full.data[where] = numbers.reshape(full.data[where].shape)
    vars(matrix).clear()
    vars(matrix).update(vars(full))


def slot(matrix: Sparse, row: int, column: int, makes: bool = False) -> tuple[Any, Any]:
    """The container and the key of an entry of a `lil` or `dok` matrix.

    The container is None if the entry is not stored, unless the caller `makes` it.
    """
    if matrix.format == "dok":
        if makes:
            matrix._dict.setdefault((row, column), matrix.dtype.type(0))
        return matrix._dict if (row, column) in matrix._dict else None, (row, column)
    columns = matrix.rows[row]
    position = bisect.bisect_left(columns, column)
    if columns[position : position + 1] != [column]:
        if not makes:
            return None, None
        columns.insert(position, column)
        matrix.data[row].insert(position, matrix.dtype.type(0).item())
    return matrix.data[row], position


def put(session: Session, matrix: Sparse, row: int, column: int, value: Value) -> None:
    """Note that an entry of a `lil` or `dok` matrix has just been given this value."""
    container, key = slot(matrix, row, column, makes=True)
    number = container[key] = fresh(container[key])
    session.assign(number, session.converted(value, ((), np.asarray(number).dtype)))


@contextmanager
def reordering(session: Session, things: Iterable[Any]) -> Iterator[None]:
    """Keep track of matrices through a call that may sort their entries and add up duplicates.

    Many of SciPy's functions do that to their arguments.
    """
    matrices = [
        thing
        for thing in things
        if is_sparse(thing) and thing.format in ("coo", "csr", "csc", "bsr")
    ]
    before = [
        (matrix, read(session, matrix)) for matrix in matrices if session.touches(matrix.data)
    ]
    yield
    for matrix, entries in before:
        if not all(map(np.array_equal, pattern(matrix)[:2], entries[:2])):
            write(session, matrix, entries)
