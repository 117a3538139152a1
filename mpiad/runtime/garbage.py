"""Keeping Python's collector of reference cycles off large, growing logs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 10_000  # About as many steps of a recorded program as Python's own threshold is of a plain one.
_RARELY = 1000


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """A log is millions of objects that all stay alive, and visiting them again and again doubles the time.

    In the block, the collector visits each new object once. A log that has no cycles, and is dropped within the block,
    is never visited again.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS), _RARELY, _RARELY)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def catch_up() -> None:
    """Collect the young generations, which such a block puts off, unless the program has turned the collector off."""
    if gc.isenabled() and gc.get_threshold()[0]:
        gc.collect(1)
