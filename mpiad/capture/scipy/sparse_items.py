"""Reading and writing the items of sparse matrices."""

from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import with_parameters
from mpiad.capture.memory import variables
from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.scipy import sparse_entries
from mpiad.capture.scipy.sparse_calls import assign_dense, joined, move
from mpiad.capture.scipy.sparse_entries import OF_NUMBERS, Entries, Sparse, is_sparse, read, write
from mpiad.capture.session import Call, Session, Unsupported, fresh
from mpiad.trace.tape import Value

_NOTHING = -1
_LARGEST_BLOCK = 1 << 12  # The most elements that are read one by one.


def _positions(matrix: Sparse, key: Any) -> tuple[ndarray, ndarray]:
    """The row and the column of each element that `matrix[key]` selects."""
    if is_sparse(key):
        raise Unsupported
    indices = np.arange(matrix.shape[0])[:, None], np.arange(matrix.shape[1])
    try:
        rows, columns = (np.asarray(np.broadcast_to(index, matrix.shape)[key]) for index in indices)
    except IndexError:
        raise Unsupported from None
    return rows, columns


def _is_one_entry(matrix: Sparse, key: Any) -> bool:
    """Whether the key is a pair of integers, and the matrix a `lil` or a `dok`."""
    is_pair = type(key) is tuple and len(key) == 2
    is_pair = is_pair and all(isinstance(k, int | np.integer) for k in key)
    return is_pair and matrix.format in OF_NUMBERS and matrix.ndim == 2


def get_item(session: Session, call: Call) -> object:
    matrix, key = call.args
    is_intact = sparse_entries.is_intact(session, matrix)
    if is_intact and _is_one_entry(matrix, key):
        result = call.run()
        value = _tracked(session, matrix, *np.mod(key, matrix.shape).tolist())
        return assign_dense(session, fresh(result), value) if value else result
    if is_intact and _is_small_block(matrix, key):
        result = call.run()
        for place in np.ndindex(result.shape):
            row, column = (int(index.flat[k]) % n for index, k, n in zip(key, place, matrix.shape))
            if value := _tracked(session, matrix, row, column):
                sparse_entries.put(session, result, place[0], place[1], value)
        return result
    return move(session, call) if session.touches(matrix) else call.run()


def _is_small_block(matrix: Sparse, key: object) -> bool:
    """Whether the key selects a few rows and columns of a `lil` or `dok` matrix.

    `K[np.ix_(nodes, nodes)] += element` must not cost as much as the whole matrix.
    """
    if matrix.format not in OF_NUMBERS or matrix.ndim != 2:
        return False
    if type(key) is not tuple or len(key) != 2:
        return False
    if not all(type(k) is ndarray and k.ndim == 2 and k.dtype.kind in "iu" for k in key):
        return False
    rows, columns = key
    is_outer = rows.shape[1] == columns.shape[0] == 1
    return bool(is_outer and rows.size * columns.size <= _LARGEST_BLOCK)


def _tracked(session: Session, matrix: Sparse, row: int, column: int) -> Value | None:
    """The value of an entry of a `lil` or `dok` matrix, if it is stored and tracked."""
    container, where = sparse_entries.slot(matrix, row, column)
    if container is None or not session.touches(container[where]):
        return None
    return session.operand(container[where])


def set_item(session: Session, call: Call) -> object:
    matrix, key, new = call.args
    variables.release(session, call._replace(args=(new,)))
    # `lil` and `dok` leave their other numbers alone, and looking at all of them would make
    # assembly quadratic.
    if not session.touches(new) and (matrix.format in OF_NUMBERS or not session.touches(matrix)):
        return call.run()
    if matrix.ndim != 2:
        raise Unsupported
    if _is_one_entry(matrix, key):
        rows, columns = np.mod(key, matrix.shape)
    else:
        rows, columns = _positions(matrix, key)
    if not is_sparse(new):
        return _store(session, call, matrix, rows, columns, session.operand(new))
    if np.prod(new.shape) != rows.size:
        raise Unsupported
    block = sparse_entries.summed(session, read(session, new), new.shape[1])
    sources = np.full(new.shape, _NOTHING)
    sources[block.rows, block.columns] = np.arange(len(block.rows))
    with sparse_entries.reordering(session, [new]):
        return _store(session, call, matrix, rows, columns, block.data, sources)


def _store(
    session: Session,
    call: Call,
    matrix: Sparse,
    rows: ndarray,
    columns: ndarray,
    value: Value,
    sources: ndarray | None = None,
) -> object:
    """Make a call that stores a value at these rows and columns, and note what it has done.

    `sources` says which element of the value each position gets, or `_NOTHING` for a zero. By
    default the value is broadcast. Of several writes to one position the last counts.
    """
    if matrix.dtype not in TRACKED_DTYPES:
        raise Unsupported
    old = None if matrix.format in OF_NUMBERS else read(session, matrix)
    result = call.run()
    if old is None and np.ndim(rows) == 0 and not value.type[0]:
        sparse_entries.put(session, matrix, int(rows), int(columns), value)
        return None
    if sources is None:
        sources = np.arange(np.prod(value.type[0], dtype=int)).reshape(value.type[0])
        sources = sources if sources.size == rows.size else np.broadcast_to(sources, rows.shape)
    width = matrix.shape[1]
    keys, last = np.unique((rows * width + columns).ravel()[::-1], return_index=True)
    sources = sources.ravel()[::-1][last]
    is_stored = sources != _NOTHING
    new = Entries(
        keys[is_stored] // width,
        keys[is_stored] % width,
        sparse_entries.gathered(session, value, sources[is_stored]),
    )
    if old is None:
        for position, (row, column) in enumerate(zip(new.rows.tolist(), new.columns.tolist())):
            number = sparse_entries.gathered(session, new.data, np.array(position))
            sparse_entries.put(session, matrix, row, column, number)
        return result
    if new.data.data is not None:
        new = new.taken(session, np.flatnonzero(new.data.data))
    kept = old.taken(session, np.flatnonzero(~np.isin(old.rows * width + old.columns, keys)))
    write(session, matrix, joined(session, kept, new))
    return result


@with_parameters
def setdiag(session: Session, call: Call, matrix: Sparse, values: ArrayLike, k: int = 0) -> object:
    value = session.operand(values)
    start = np.array([max(0, -k), max(0, k)])
    count = max(0, min((*(matrix.shape - start), *value.type[0])))
    value = sparse_entries.gathered(session, value, np.arange(count)) if value.type[0] else value
    rows, columns = start[:, None] + np.arange(count)
    return _store(session, call, matrix, rows, columns, value)
