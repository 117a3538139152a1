"""SciPy's sparse matrices as lists of entries.

A matrix needs no shadow of its own: its numbers lie in an array, or for `lil` and `dok` in Python
containers.
"""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.memory.reach import reachable
from mpiad.capture.memory.shadow import TRACKED_DTYPES
from mpiad.capture.session import Session, Unsupported, fresh
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

OF_NUMBERS = ("lil", "dok")
_UNREPRESENTABLE = "mpiad cannot follow data through this kind of sparse matrix."


class Entries(NamedTuple):
    """Those at the same position add up."""

    rows: ndarray
    columns: ndarray
    data: Value

    @property
    def transposed(self) -> "Entries":
        return Entries(self.columns, self.rows, self.data)

    def operands(self, session: Session) -> list[Value]:
        return [session.tape.constant(self.rows), session.tape.constant(self.columns), self.data]

    def taken(self, session: Session, which: ndarray) -> "Entries":
        return Entries(self.rows[which], self.columns[which], gathered(session, self.data, which))


def is_sparse(thing: Any) -> bool:
    return is_sparse_class(type(thing))


def is_sparse_class(kind: Any) -> bool:
    return str(kind.__module__).startswith("scipy.sparse._") and hasattr(kind, "tocoo")


def gathered(session: Session, value: Value, which: ndarray) -> Value:
    if value.data is not None:
        return session.tape.constant(value.data.ravel()[which])
    return session.tape.emit(
        Op(tape_ops.gather), (value, session.tape.constant(which)), (which.shape, value.type[1])
    )


def is_intact(session: Session, matrix: Any) -> bool:
    """Whether no unknown call has made or changed it."""
    return id(matrix) not in session.shadow.tainted


def pattern(matrix: Any) -> tuple[ndarray, ndarray, Any]:
    """The rows and columns of the stored entries, and the index of `data` or the list that holds
    their numbers.
    """
    kind = matrix.format
    where: Any
    if matrix.ndim != 2:
        raise Unsupported
    if kind == "coo":
        rows, columns, where = matrix.row, matrix.col, slice(None)
    elif kind in ("csr", "csc", "bsr"):
        where = slice(int(matrix.indptr[-1]))
        rows, columns = (
            np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr)),
            matrix.indices[where],
        )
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
        columns, where = (
            [column for row in matrix.rows for column in row],
            [x for row in matrix.data for x in row],
        )
    else:
        (rows, columns), where = (
            np.array(list(matrix.keys()), int).reshape(-1, 2).T,
            list(matrix.values()),
        )
    return np.array(rows, np.int64).ravel(), np.array(columns, np.int64).ravel(), where


def read(session: Session, matrix: Any) -> Entries:
    """Of a sparse or a dense matrix. Only zeros that cannot have a derivative are left out."""
    if not is_sparse(matrix):
        value = session.operand(matrix)
        shape = (1, 1, *value.type[0])[-2:]
        if len(value.type[0]) > 2:
            raise Unsupported
        which = np.arange(shape[0] * shape[1]) if value.data is None else np.flatnonzero(value.data)
        return Entries(*np.divmod(which, shape[1]), gathered(session, value, which))
    if not is_intact(session, matrix) or not (
        matrix.dtype in TRACKED_DTYPES or matrix.dtype.kind in "biu"
    ):
        raise Unsupported
    rows, columns, where = pattern(matrix)
    if matrix.format in OF_NUMBERS:
        value = session.converted(session.operand(where), (rows.shape, matrix.dtype))
    elif isinstance(where, slice):
        value = session.reshaped(session.operand(matrix.data[where]), rows.shape)
    else:
        value = gathered(
            session, session.operand(matrix.data), np.ravel_multi_index(where, matrix.data.shape)
        )
    return Entries(rows, columns, value)


def _accumulate(data: Any, positions: Any, *, size: int) -> Any:
    return jnp.zeros(size, data.dtype).at[positions].add(data, mode="promise_in_bounds")


def accumulated(session: Session, data: Value, positions: ndarray, size: int) -> Value:
    operands = data, session.tape.constant(positions)
    return session.tape.emit(Op.of(_accumulate, size=size), operands, ((size,), data.type[1]))


def summed(session: Session, entries: Entries, width: int) -> Entries:
    """With one entry for each position, row by row."""
    keys, positions = np.unique(entries.rows * width + entries.columns, return_inverse=True)
    if np.array_equal(positions, np.arange(len(positions))):
        return entries
    return Entries(
        *np.divmod(keys, width), accumulated(session, entries.data, positions, len(keys))
    )


def write(session: Session, result: Any, entries: Entries) -> Any:
    """Note that `result`, a sparse or dense matrix that the real call has just made or changed, has
    these entries.
    """
    if isinstance(result, ndarray) and result.ndim == 2:
        flat = accumulated(
            session, entries.data, entries.rows * result.shape[1] + entries.columns, result.size
        )
        return session.assign(
            result,
            session.converted(session.reshaped(flat, result.shape), (result.shape, result.dtype)),
        )
    if not is_sparse(result) or result.ndim != 2 or result.dtype not in TRACKED_DTYPES:
        session.unguardable([entries.data])
        for thing in (
            reachable([result])
            if getattr(result, "dtype", np.dtype(float)).kind not in "biu"
            else ()
        ):
            session.lose(thing, [entries.data], _UNREPRESENTABLE)
        return result
    rows, columns, where = pattern(result)
    value, width = entries.data, result.shape[1]
    if not (np.array_equal(rows, entries.rows) and np.array_equal(columns, entries.columns)):
        keys, wanted = rows * width + columns, entries.rows * width + entries.columns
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
        session.assign(stored := result.data[where], session.reshaped(value, stored.shape))
    else:
        session.shadow.write(result.data, value, where)
    return result


def _store_all(matrix: Any, keys: ndarray) -> None:
    """Make the matrix store these positions, once each.

    SciPy drops zeros, but a zero can have a derivative.
    """
    from scipy import sparse

    width, summed = matrix.shape[1], sparse.coo_array(matrix, copy=True)
    summed.sum_duplicates()
    known = summed.row.astype(np.int64) * width + summed.col
    coordinates = tuple(part.astype(summed.row.dtype) for part in np.divmod(keys, width))
    full = sparse.coo_array((np.ones(len(keys), matrix.dtype), coordinates), matrix.shape)
    full = full.tobsr(matrix.blocksize) if matrix.format == "bsr" else full.asformat(matrix.format)
    rows, columns, where = pattern(full)
    order, numbers = np.argsort(rows * width + columns), np.zeros(len(rows), matrix.dtype)
    is_kept = summed.data != 0
    numbers[order[np.searchsorted((rows * width + columns)[order], known[is_kept])]] = summed.data[
        is_kept
    ]
    if matrix.format in OF_NUMBERS:
        for row, column, number in zip(rows.tolist(), columns.tolist(), numbers.tolist()):
            container, key = slot(full, row, column)
            container[key] = number
    else:
        full.data[where] = numbers.reshape(full.data[where].shape)
    vars(matrix).clear()
    vars(matrix).update(vars(full))


def slot(matrix: Any, row: int, column: int, makes: bool = False) -> tuple[Any, Any]:
    """The container and the key of an entry of a `lil` or `dok` matrix.

    The container is None if it is not stored.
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


def put(session: Session, matrix: Any, row: int, column: int, value: Value) -> None:
    """Note that an entry of a `lil` or `dok` matrix has just been given this value."""
    container, key = slot(matrix, row, column, makes=True)
    number = container[key] = fresh(container[key])
    session.assign(number, session.converted(value, ((), np.asarray(number).dtype)))


@contextmanager
def reordering(session: Session, things: Any) -> Iterator[None]:
    """Around a call that may sort its arguments' entries and add up their duplicates, as many of
    SciPy's do.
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
