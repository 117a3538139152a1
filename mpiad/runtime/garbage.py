"""Keeping Python's collector of reference cycles off large, growing logs."""

import functools
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# About as many steps of a recorded program as Python's own threshold is of a plain one.
YOUNG_OBJECTS = 10_000
MOST_YOUNG_OBJECTS = 100_000
_SPARE_PAGES = 4096
_OVERDUE = 500_000
_RARELY = 1000
_SOONEST = 10  # Calls of `catch_up` between two full collections.
_GROWTH = 1.5  # Of the process's memory, after which a full collection is due.

# For each open block, oldest first, the thresholds to put back.
_before: dict[object, tuple[int, int, int]] = {}
_lock = threading.RLock()
_least_resident = sys.maxsize  # Since `catch_up` last made a full collection.
_catch_ups = 0  # Likewise.
_last_look = 0, 0  # When `collect_young` last looked: the young objects, and the resident pages.


@contextmanager
def rare_full_collections(young_objects: int = YOUNG_OBJECTS) -> Iterator[None]:
    """Have the collector visit each object that is made in the block only once.

    A log is millions of objects that all stay alive, and visiting them again and again doubles the
    time. A log that has no cycles, and is dropped within the block, is never visited again.
    """
    block = object()
    with _lock:
        young, *_ = _before[block] = gc.get_threshold()
        gc.set_threshold(young and max(young, young_objects), _RARELY, _RARELY)
    try:
        yield
    finally:
        with _lock:
            blocks = list(_before)
            # If another thread has opened a block since, that one puts the thresholds back.
            if later := blocks[blocks.index(block) + 1 :]:
                _before[later[0]] = _before.pop(block)
            else:
                gc.set_threshold(*_before.pop(block))


@contextmanager
def collections_on_request() -> Iterator[None]:
    """Like `rare_full_collections`, but the block has to call `collect_young` itself.

    The collector steps in only when that is long overdue.
    """
    with rare_full_collections(_OVERDUE):
        yield


def collect_young() -> None:
    """Collect the young objects if that is due, and the program has not turned it off.

    While the process's memory does not grow, there is no garbage worth the search.
    """
    global _last_look
    young, middle, _ = gc.get_count()
    seen, pages = _last_look
    is_due = young > YOUNG_OBJECTS + (seen if seen < young else 0)
    if not is_due or not gc.isenabled() or not gc.get_threshold()[0]:
        return
    resident = _resident()
    if 0 < resident <= pages + _SPARE_PAGES and young < MOST_YOUNG_OBJECTS:
        _last_look = young, min(pages, resident)
    else:
        gc.collect(int(middle > _RARELY))
        _last_look = 0, _resident()


def catch_up() -> None:
    """Collect the young generations, unless the program has turned the collector off.

    That makes all that is alive old, and restarts the count which would bring on a collection. So
    in a loop of calls nothing else would free the cycles that the caller drops, and now and then
    this collects them too.
    """
    global _least_resident, _catch_ups
    if not gc.isenabled() or not gc.get_threshold()[0]:
        return
    since_a_full_one, resident = gc.get_count()[2], _resident()
    _least_resident = min(_least_resident, resident)
    _catch_ups += 1
    has_grown = _catch_ups > _SOONEST and resident > _GROWTH * _least_resident
    if since_a_full_one > _RARELY or has_grown:
        gc.collect()
        _least_resident, _catch_ups = _resident(), 0
    else:
        gc.collect(1)


@functools.cache
def collect_imports() -> None:
    """Make, once, the full collection that importing JAX has made due.

    It takes as long as a short call. Left to Python, it comes after a few recordings, in another
    call on each rank, and all the other ranks wait each time.
    """
    global _least_resident, _catch_ups
    if gc.isenabled() and gc.get_threshold()[0]:
        gc.collect()
        _least_resident, _catch_ups = _resident(), 0


def _resident() -> int:
    """The process's pages that are in memory. Zero if the system does not say."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(64).split()[1])
    except OSError:
        return 0
