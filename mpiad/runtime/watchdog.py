"""Speaking for a rank that is stuck in a blocking mpi4py call, which nothing else can break into.

The recorder notes each such call before it is made. A thread looks at the note four times a second.
It reports a long wait, and ends the job on Ctrl-C, at MPIAD_TIMEOUT, or if another rank has left.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol, TypeVar

from mpiad.runtime import failure, native, waiting
from mpiad.runtime.departures import Company, Notices
from mpiad.runtime.mpi import MPI

T = TypeVar("T")
Describe = Callable[..., str]  # From a call's arguments to its rank, its line and its name.

_TICK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 2.0  # Within a streak.
# How long to wait once a rank has raised an exception. The wait may be for one that is merely slow.
PATIENCE_SECONDS = 20.0

_RAISE_TOGETHER = (
    "To catch an exception and go on, raise it on all ranks, for example after an allreduce of a"
    " flag."
)


class WatchedGroup(Protocol):
    """The ranks of a gradient. None may finish before the function has returned on all."""

    company: Company
    notices: Notices


@dataclass
class PollingStreak:
    """A program's tests and probes, with no pause and no other MPI call between them.

    The program may be working meanwhile, so MPIAD_TIMEOUT does not end a streak.
    """

    since: float = -math.inf
    last: float = -math.inf
    reviewed: float = -math.inf
    is_reported: bool = False


class Watchdog:
    """What the recorder tells of the program's MPI calls. This base class watches nothing."""

    def watched(
        self, group: WatchedGroup, function: Callable[..., T], describe: Describe, *args: object
    ) -> T:
        """Call `function(*args)`, which may block. Only one thread at a time may do so."""
        return function(*args)

    @contextmanager
    def unrecorded(self, group: WatchedGroup, describe: Describe) -> Iterator[None]:
        """Run code whose mpi4py calls are not seen.

        It may be working, so only another rank's leaving ends the job.
        """
        yield

    def polled(
        self, group: WatchedGroup, streak: PollingStreak, describe: Describe, *args: object
    ) -> None:
        """Add a test or a probe to the streak."""


class _Wait(NamedTuple):
    since: float
    interrupts: int  # How many there had been by then.
    group: WatchedGroup
    describe: Describe
    args: tuple[object, ...]


class ThreadWatchdog(Watchdog):
    """A watchdog with a thread, which starts with the first call that is watched."""

    def __init__(self) -> None:
        self._is_running = False
        # The fields of a `_Wait`. A plain tuple is quicker to make, and there is one for each call.
        self._wait: tuple[float, int, WatchedGroup, Describe, tuple[object, ...]] | None = None
        self._work: _Wait | None = None
        # Waits are known by their start, since keeping one would keep the program's arrays alive.
        self._reported: float | None = None
        self._interrupted: float | None = None
        self._last_quiet = -math.inf  # When there was last no notice.

    def watched(
        self, group: WatchedGroup, function: Callable[..., T], describe: Describe, *args: object
    ) -> T:
        if not self._is_running:
            self._start()
        self._wait = time.monotonic(), native.interrupts(), group, describe, args
        try:
            return function(*args)
        finally:
            self._wait = None

    @contextmanager
    def unrecorded(self, group: WatchedGroup, describe: Describe) -> Iterator[None]:
        if not self._is_running:
            self._start()
        outer = self._work
        self._work = _Wait(time.monotonic(), 0, group, describe, ())
        try:
            yield
        finally:
            self._work = outer

    def polled(
        self, group: WatchedGroup, streak: PollingStreak, describe: Describe, *args: object
    ) -> None:
        now = time.monotonic()
        if now - streak.last > _LONGEST_PAUSE_SECONDS:
            streak.since = streak.reviewed = now
            streak.is_reported = False
        streak.last = now
        if now - streak.reviewed > waiting.ASK_EVERY_SECONDS:
            streak.reviewed = now
            wait = _Wait(streak.since, 0, group, describe, args)
            _end_job_if_left_alone(wait)
            if now - streak.since > waiting.REPORT_AFTER_SECONDS and not streak.is_reported:
                streak.is_reported = True
                _say(wait, f"still polling after {now - streak.since:.0f} s.")

    def _start(self) -> None:
        threading.Thread(target=self._run, name="mpiad watchdog", daemon=True).start()
        self._is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._review_wait()
            self._review_work()

    def _review_wait(self) -> None:
        if (fields := self._wait) is None:
            return
        wait = _Wait(*fields)
        seconds = time.monotonic() - wait.since
        if wait.interrupts != native.interrupts():
            # A call that ends within a tick raises KeyboardInterrupt as usual.
            if self._interrupted == wait.since:
                _end_job(wait, "interrupted.", 128 + signal.SIGINT)
            self._interrupted = wait.since
        if _may_ask_the_others(seconds):
            _end_job_if_left_alone(wait)
        if 0 < waiting.timeout() < seconds:
            advice = "Check that the other ranks make the matching call."
            _end_job(wait, f"gave up at MPIAD_TIMEOUT. {advice}")
        if seconds > waiting.REPORT_AFTER_SECONDS and self._reported != wait.since:
            self._reported = wait.since
            advice = "MPIAD_TIMEOUT=SECONDS ends such a job."
            _say(wait, f"still waiting after {seconds:.0f} s. {advice}")

    def _review_work(self) -> None:
        work, now = self._work, time.monotonic()
        if work and _may_ask_the_others(now - work.since):
            if not work.group.notices.current():
                self._last_quiet = now
            _end_job_if_left_alone(work._replace(since=max(work.since, self._last_quiet)))


def _may_ask_the_others(waited: float) -> bool:
    return waited > waiting.ASK_EVERY_SECONDS and MPI.Query_thread() == MPI.THREAD_MULTIPLE


def _end_job_if_left_alone(wait: _Wait) -> None:
    rank = wait.group.company.absentee(all_needed=True)
    if rank is not None:
        text = f"rank {rank} has finished, though the function has not returned on all ranks."
        _end_job(wait, text)
    notice = wait.group.notices.current()
    if notice and time.monotonic() - wait.since > PATIENCE_SECONDS:
        _end_job(wait, f"{notice}, and has left the function. {_RAISE_TOGETHER}")


def _say(wait: _Wait, text: str) -> None:
    sys.stderr.write(f"mpiad: {wait.describe(*wait.args)}: {text}\n")
    sys.stderr.flush()


def _end_job(wait: _Wait, text: str, status: int = 1) -> NoReturn:
    try:
        _say(wait, text)
    finally:
        failure.abort(status)
