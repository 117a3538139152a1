"""A thread that speaks for a rank that is stuck in a blocking mpi4py call, which nothing else can
break into.
"""

import contextlib
import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from mpiad.runtime import backend, failure, native, waiting
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI

T = TypeVar("T")

_TICK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2.0
# Once a rank has raised an exception. The wait may be for another that is merely slow.
PATIENCE_SECONDS = 20.0

_RAISE_TOGETHER = (
    "To catch an exception and go on, raise it on all ranks, for example after an allreduce of a"
    " flag."
)


class _Wait(NamedTuple):
    since: float
    interrupts: int  # How many there had been by then.
    group: Group  # None of its ranks can finish before the function has returned on all.
    describe: Callable[..., str]
    args: tuple[Any, ...]


_wait: tuple[Any, ...] | None = None  # The fields of a `_Wait`.
_work: _Wait | None = None


def watched(function: Callable[..., T], describe: Callable[..., str], *args: Any) -> T:
    """`function(*args)`, on one thread at a time.

    If that lasts, `describe(*args)` names its rank, line and call.
    """
    global _wait
    if backend.model:
        return function(*args)
    _start()
    _wait = time.monotonic(), native.interrupts(), Group.running(), describe, args
    try:
        return function(*args)
    finally:
        _wait = None


@contextlib.contextmanager
def unrecorded(describe: Callable[[], str]) -> Iterator[None]:
    """For code whose mpi4py calls are not seen.

    It may be working, so only another rank's leaving ends the job.
    """
    global _work
    if backend.model:
        yield
        return
    _start()
    outer, _work = _work, _Wait(time.monotonic(), 0, Group.running(), describe, ())
    try:
        yield
    finally:
        _work = outer


class Streak:
    """A program's tests and probes, with no pause and no other MPI call between them.

    It may be working meanwhile, so MPIAD_TIMEOUT does not end a streak.
    """

    def __init__(self) -> None:
        self._since = self._last = self._reviewed = -math.inf
        self._is_reported = False

    def extend(self, describe: Callable[..., str], *args: Any) -> None:
        if backend.model:
            return
        now = time.monotonic()
        if now - self._last > _LONGEST_PAUSE_SECONDS:
            self._since, self._reviewed, self._is_reported = now, now, False
        self._last = now
        if now - self._reviewed > waiting.ASK_EVERY_SECONDS:
            self._reviewed, wait = now, _Wait(self._since, 0, Group.running(), describe, args)
            _end_job_if_left_alone(wait)
            if now - self._since > waiting.REPORT_AFTER_SECONDS and not self._is_reported:
                self._is_reported = True
                _say(wait, f"still polling after {now - self._since:.0f} s.")


@functools.cache
def _start() -> None:
    threading.Thread(target=_Watchdog().run, name="mpiad watchdog", daemon=True).start()


class _Watchdog:
    """It knows a wait by its start, since keeping the wait itself would keep the program's arrays
    alive.
    """

    def __init__(self) -> None:
        self._reported: float | None = None
        self._interrupted: float | None = None
        self._last_quiet = -math.inf  # When there was last no notice.

    def run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._review(_wait)
            self._review_work(_work)

    def _review_work(self, work: _Wait | None) -> None:
        now = time.monotonic()
        if (
            work
            and now - work.since > waiting.ASK_EVERY_SECONDS
            and MPI.Query_thread() == MPI.THREAD_MULTIPLE
        ):
            self._last_quiet = self._last_quiet if work.group.notices.current() else now
            _end_job_if_left_alone(work._replace(since=max(work.since, self._last_quiet)))

    def _review(self, fields: tuple[Any, ...] | None) -> None:
        if fields is None:
            return
        wait = _Wait(*fields)
        seconds = time.monotonic() - wait.since
        if wait.interrupts != native.interrupts():
            # A call that ends within a tick raises KeyboardInterrupt as usual.
            if self._interrupted == wait.since:
                _end_job(wait, "interrupted.", 128 + signal.SIGINT)
            self._interrupted = wait.since
        if seconds > waiting.ASK_EVERY_SECONDS and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            _end_job_if_left_alone(wait)
        if 0 < waiting.timeout() < seconds:
            _end_job(
                wait,
                "gave up at MPIAD_TIMEOUT. Check that the other ranks make the matching call.",
                1,
            )
        if seconds > waiting.REPORT_AFTER_SECONDS and self._reported != wait.since:
            self._reported = wait.since
            _say(
                wait, f"still waiting after {seconds:.0f} s. MPIAD_TIMEOUT=SECONDS ends such a job."
            )


def _end_job_if_left_alone(wait: _Wait) -> None:
    if (rank := wait.group.company.absentee(all_needed=True)) is not None:
        _end_job(
            wait, f"rank {rank} has finished, though the function has not returned on all ranks.", 1
        )
    if (
        notice := wait.group.notices.current()
    ) and time.monotonic() - wait.since > PATIENCE_SECONDS:
        _end_job(wait, f"{notice}, and has left the function. {_RAISE_TOGETHER}", 1)


def _say(wait: _Wait, text: str) -> None:
    sys.stderr.write(f"mpiad: {wait.describe(*wait.args)}: {text}\n")
    sys.stderr.flush()


def _end_job(wait: _Wait, text: str, status: int) -> NoReturn:
    try:
        _say(wait, text)
    finally:
        failure.abort(status)
