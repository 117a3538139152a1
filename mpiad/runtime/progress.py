"""Telling the user what a long call is doing.

The work only notes where it is. A thread prints that, and only once the call has turned out to be
long.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from mpiad.runtime.backend import PerRank

T = TypeVar("T")

QUIET_SECONDS = 5.0
_BETWEEN_LINES_SECONDS = 10.0
_BETWEEN_UPDATES_SECONDS = 0.5

_state = PerRank[Callable[[], str]](lambda: lambda: "preparing")


@contextmanager
def doing(state: Callable[[], str]) -> Iterator[None]:
    """Have `state()` say what the block is doing, whenever a line is printed."""
    before, _state.value = _state.value, state
    try:
        yield
    finally:
        _state.value = before


def counted(what: str, items: Collection[T]) -> Iterator[T]:
    """Iterate over the items, and have the part that is done shown as a percentage."""
    done = 0
    with doing(lambda: f"{what}, {100 * done // max(1, len(items))}%"):
        for item in items:
            yield item
            done += 1


@contextmanager
def shown(is_wanted: bool, call: int = 1) -> Iterator[None]:
    """Print the block's progress if it takes long. `call` counts the function's calls.

    On a terminal one line is kept up to date. Under mpiexec, which passes text through a pipe,
    lines are added.
    """
    if not is_wanted or os.environ.get("MPIAD_PROGRESS") == "0":
        yield
        return
    finished = threading.Event()
    what = "first call" if call == 1 else f"call {call}"
    thread = threading.Thread(target=_report, args=(finished, what), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _report(finished: threading.Event, what: str) -> None:
    start, in_place = time.monotonic(), sys.stderr.isatty()
    if finished.wait(QUIET_SECONDS):
        return
    while True:
        line = f"mpiad: {what}, {time.monotonic() - start:.0f} s: {_state.value()}"
        print(f"\r{line}\033[K" if in_place else f"{line}\n", end="", file=sys.stderr, flush=True)
        if finished.wait(_BETWEEN_UPDATES_SECONDS if in_place else _BETWEEN_LINES_SECONDS):
            break
    if in_place:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
