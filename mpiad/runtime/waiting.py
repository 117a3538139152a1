"""Waiting for other ranks from Python, as native/polling.cc does from compiled code.

This is for real ranks. Code that may run under the verifier waits through `backend.current`.
"""

import math
import os
import sys
import time
from collections.abc import Callable

from mpiad.errors import Error, located, user_site
from mpiad.runtime.mpi import MPI

# Gives a rank that has finished although it is needed, if there is one.
Absentee = Callable[[], int | None]

REPORT_AFTER_SECONDS = 60.0
ASK_EVERY_SECONDS = 0.5
STOP_TOGETHER = (
    "Make the same calls on every rank. If each rank runs an optimiser, name the variables that"
    " they share in\n"
    "replicated=, so that all get the same gradient and stop together."
)
_YIELD_SECONDS = 0.02
_NAP_SECONDS = 1e-4


def nobody() -> None:
    """The `Absentee` of a wait that cannot tell who has finished."""


def timeout() -> float:
    """MPIAD_TIMEOUT, or zero for none."""
    text = os.environ.get("MPIAD_TIMEOUT") or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        advice = "Set it to a number of seconds, or unset it."
        raise Error(located(f"MPIAD_TIMEOUT is {text!r}. {advice}"))
    return seconds


def completes(request: MPI.Request, seconds: float) -> bool:
    """Poll for at most so long, leaving the core to ranks that have work."""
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


def wait(request: MPI.Request, what: str, absentee: Absentee = nobody) -> None:
    """Wait for a request, but never in silence. `what` names the call that the others miss."""
    limit = timeout() or math.inf
    start = time.monotonic()
    has_reported = False
    while not completes(request, min(limit, ASK_EVERY_SECONDS)):
        waited = time.monotonic() - start
        if (rank := absentee()) is not None:
            text = f"Rank {rank} has finished, and will never reach {what}.\n{STOP_TOGETHER}"
            raise Error(located(text))
        if waited > REPORT_AFTER_SECONDS and not has_reported:
            has_reported = True
            report = (
                f"mpiad: rank {MPI.COMM_WORLD.rank}, {user_site()}: "
                f"still waiting after {waited:.0f} s for the other ranks to reach {what}. "
                "MPIAD_TIMEOUT=SECONDS ends such a job."
            )
            print(report, file=sys.stderr, flush=True)
        if waited > limit:
            raise Error(located(f"Gave up at MPIAD_TIMEOUT: the other ranks did not reach {what}."))


def duplicate(comm: MPI.Intracomm, what: str) -> MPI.Intracomm:
    """A `bare_copy`, made once all ranks have come. Collective."""
    wait(comm.Ibarrier(), what)
    return bare_copy(comm)


def bare_copy(comm: MPI.Intracomm) -> MPI.Intracomm:
    """A communicator with the same ranks and no attributes, whose errors are exceptions.

    This blocks until all ranks have called it.
    """
    copy = MPI.Intracomm(comm.Split(0, comm.rank))
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy
