"""Waiting for other ranks from Python, as native/polling.cc does from compiled code."""

import math
import os
import sys
import time
from collections.abc import Callable

from mpiad.errors import Error, located, user_site
from mpiad.runtime import backend
from mpiad.runtime.mpi import MPI

REPORT_AFTER_SECONDS = 60.0
ASK_EVERY_SECONDS = 0.5
STOP_TOGETHER = (
    "Make the same calls on every rank. If each rank runs an optimiser, name the variables that"
    " they share in\nreplicated=, so that all get the same gradient and stop together."
)
_YIELD_SECONDS = 0.02
_NAP_SECONDS = 1e-4


def timeout() -> float:
    """MPIAD_TIMEOUT, or zero for none."""
    text = os.environ.get("MPIAD_TIMEOUT") or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise Error(
            located(f"MPIAD_TIMEOUT is {text!r}. Set it to a number of seconds, or unset it.")
        )
    return seconds


def completes(request: MPI.Request, seconds: float) -> bool:
    """Poll for at most so long, leaving the core to ranks that have work."""
    if backend.model:
        return backend.model.completes(request)
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited < _YIELD_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)
    return True


def wait(
    request: MPI.Request, what: str, absentee: Callable[[], int | None] = lambda: None
) -> None:
    """Wait for a request, but never in silence.

    `absentee` gives a rank that has finished although it is needed.
    """
    if backend.model:  # Which reports a wait that cannot end.
        request.Wait()
        return
    limit, start, has_reported = timeout() or math.inf, time.monotonic(), False
    while not completes(request, min(limit, ASK_EVERY_SECONDS)):
        waited = time.monotonic() - start
        if (rank := absentee()) is not None:
            raise Error(
                located(f"Rank {rank} has finished, and will never reach {what}.\n{STOP_TOGETHER}")
            )
        if waited > REPORT_AFTER_SECONDS and not has_reported:
            has_reported = True
            print(
                f"mpiad: rank {MPI.COMM_WORLD.rank}, {user_site()}: still waiting after"
                f" {waited:.0f} s for the other ranks to reach {what}. MPIAD_TIMEOUT=SECONDS ends"
                " such a job.",
                file=sys.stderr,
                flush=True,
            )
        if waited > limit:
            raise Error(located(f"Gave up at MPIAD_TIMEOUT: the other ranks did not reach {what}."))


def duplicate(
    comm: MPI.Intracomm, what: str, absentee: Callable[[], int | None] = lambda: None
) -> MPI.Intracomm:
    """A communicator with the same ranks and none of the attributes, whose errors are exceptions."""
    wait(comm.Ibarrier(), what, absentee)
    copy = MPI.Intracomm(comm.Split(0, comm.rank))
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy
