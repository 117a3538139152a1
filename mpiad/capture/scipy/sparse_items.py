"""Reading and writing the items of sparse matrices."""

from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.signatures import with_parameters
from mpiad.capture.memory import variables
from mpiad.capture.memory.shadow import TRACKED_DTYPES
from mpiad.capture.scipy import sparse_entries
from mpiad.capture.scipy.sparse_calls import assign_dense, joined, move
from mpiad.capture.scipy.sparse_entries import OF_NUMBERS, Entries, is_sparse, read, write
from mpiad.capture.session import Call, Session, Unsupported, fresh
from mpiad.trace.tape import Value

_NOTHING = -1
_LARGEST_BLOCK = 1 << 12  # The most elements that are read one by one.


def _positions(matrix: Any, key: Any) -> tuple[ndarray, ndarray]:
    if is_sparse(key):
        raise Unsupported
    indices = np.arange(matrix.shape[0])[:, None], np.arange(matrix.shape[1])
    try:
        rows, columns = (np.asarray(np.broadcast_to(index, matrix.shape)[key]) for index in indices)
    except IndexError:
        raise Unsupported from None
    return rows, columns


def _is_one_entry(matrix: Any, key: Any) -> bool:
    is_pair = (
        type(key) is tuple and len(key) == 2 and all(isinstance(k, int | np.integer) for k in key)
    )
    return is_pair and matrix.format in OF_NUMBERS and matrix.ndim == 2


def get_item(session: Session, call: Call) -> Any:
    matrix, key = call.args
    is_intact = sparse_entries.is_intact(session, matrix)
    if is_intact and _is_one_entry(matrix, key):
        result, value = call.run(), _tracked(session, matrix, *np.mod(key, matrix.shape).tolist())
        return assign_dense(session, fresh(result), value) if value else result
    if is_intact and _is_small_block(matrix, key):
        result = call.run()
        for place in np.ndindex(result.shape):
            row, column = (int(index.flat[k]) % n for index, k, n in zip(key, place, matrix.shape))
            if value := _tracked(session, matrix, row, column):
                sparse_entries.put(session, result, place[0], place[1], value)
        return result
    return move(session, call) if session.touches(matrix) else call.run()


def _is_small_block(matrix: Any, key: Any) -> bool:
    """As in `K[np.ix_(nodes, nodes)] += element`, which must not cost as much as the whole matrix."""
    if (
        matrix.format not in OF_NUMBERS
        or type(key) is not tuple
        or len(key) != 2
        or matrix.ndim != 2
    ):
        return False
    if not all(
        type(index) is ndarray and index.ndim == 2 and index.dtype.kind in "iu" for index in key
    ):
        return False
    return bool(
        key[0].shape[1] == key[1].shape[0] == 1 and key[0].size * key[1].size <= _LARGEST_BLOCK
    )


def _tracked(session: Session, matrix: Any, row: int, column: int) -> Value | None:
    container, where = sparse_entries.slot(matrix, row, column)
    return (
        None
        if container is None or not session.touches(container[where])
        else session.operand(container[where])
    )


def set_item(session: Session, call: Call) -> Any:
    matrix, key, new = call.args
    variables.release(session, call._replace(args=(new,)))
    # `lil` and `dok` leave their other numbers alone, and looking at all of them would make
    # assembly quadratic.
    if not session.touches(new) and (matrix.format in OF_NUMBERS or not session.touches(matrix)):
        return call.run()
    if matrix.ndim != 2:
        raise Unsupported
    rows, columns = (
        np.mod(key, matrix.shape) if _is_one_entry(matrix, key) else _positions(matrix, key)
    )
    if not is_sparse(new):
        return _store(session, call, matrix, rows, columns, session.operand(new))
    if np.prod(new.shape) != rows.size:
        raise Unsupported
    block, sources = (
        sparse_entries.summed(session, read(session, new), new.shape[1]),
        np.full(new.shape, _NOTHING),
    )
    sources[block.rows, block.columns] = np.arange(len(block.rows))
    with sparse_entries.reordering(session, [new]):
        return _store(session, call, matrix, rows, columns, block.data, sources)


def _store(
    session: Session,
    call: Call,
    matrix: Any,
    rows: Any,
    columns: Any,
    value: Value,
    sources: ndarray | None = None,
) -> Any:
    """`sources` says which element of the value each position gets.

    By default the value is broadcast.
    """
    if matrix.dtype not in TRACKED_DTYPES:
        raise Unsupported
    old = None if matrix.format in OF_NUMBERS else read(session, matrix)
    result = call.run()
    if old is None and np.ndim(rows) == 0 and not value.type[0]:
        return sparse_entries.put(session, matrix, int(rows), int(columns), value)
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
            sparse_entries.put(
                session,
                matrix,
                row,
                column,
                sparse_entries.gathered(session, new.data, np.array(position)),
            )
        return result
    if new.data.data is not None:
        new = new.taken(session, np.flatnonzero(new.data.data))
    kept = old.taken(session, np.flatnonzero(~np.isin(old.rows * width + old.columns, keys)))
    write(session, matrix, joined(session, kept, new))
    return result


@with_parameters
def setdiag(session: Session, call: Call, matrix: Any, values: Any, k: int = 0) -> Any:
    value, start = session.operand(values), np.array([max(0, -k), max(0, k)])
    count = max(0, min((*(matrix.shape - start), *value.type[0])))
    value = sparse_entries.gathered(session, value, np.arange(count)) if value.type[0] else value
    return _store(
        session, call, matrix, start[0] + np.arange(count), start[1] + np.arange(count), value
    )
