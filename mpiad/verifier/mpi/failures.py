"""Blaming the exception that has ended a rank: on a call's arguments, the program, or mpiad."""

import textwrap
import traceback
from types import FrameType

from mpiad.errors import Error, Site, without_own_frames
from mpiad.mpi_model import NOWHERE, Fault, Mention
from mpiad.runtime.mpi import MPI
from mpiad.scripts import is_library


class Invalid(MPI.Exception):
    """What MPI would raise, in better words."""

    __module__ = MPI.__name__

    def __init__(self, code: int, text: str) -> None:
        super().__init__(code)
        self.text = text

    def __str__(self) -> str:
        return self.text


def blame(error: BaseException, call: str, site: Site) -> None:
    """Note that an exception is MPI's answer to the arguments of a call."""
    # It may come from an operator of the user's, or from a class that is pickled.
    if users_site(error) == NOWHERE:
        vars(error).setdefault("_rejected", (call, site))


def is_rejection(error: BaseException) -> bool:
    """Whether `mpiad.ops` has refused a call's arguments."""
    return isinstance(error, Error) and _raiser(error).startswith("mpiad.ops")


def is_mpiads(error: BaseException) -> bool:
    """Whether mpiad did not mean to raise an exception, which says nothing of the program."""
    if isinstance(error, Error | SystemExit | RecursionError) or "_rejected" in vars(error):
        return False
    return users_site(error) == NOWHERE or _raiser(error).startswith("mpiad.verifier")


def gap(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error)).rstrip()
    heading = "mpiad itself has failed, so the rest of the run is unchecked:\n"
    return heading + textwrap.indent(text, "    ")


def rejection(rank: int, call: str, site: Site, text: str, sweep: str = "forward") -> Fault:
    problem, _, fix = text.partition("\n")
    mention = Mention(rank, call, site, remark=problem.rstrip("."), sweep=sweep)
    headline = "MPI rejects the arguments of a call."
    return Fault("invalid-argument", headline, [mention], fix, sweep=sweep)


def fault(rank: int, error: BaseException) -> Fault:
    if rejected := vars(error).get("_rejected"):
        return rejection(rank, rejected[0], rejected[1], str(error))
    site = users_site(error)
    if is_rejection(error):
        text = str(error).split("\n")[-1].replace(". ", ".\n", 1)
        return rejection(rank, "mpiad.ops", site, text)
    if isinstance(error, SystemExit):
        mention = Mention(rank, f"sys.exit({error.code!r})", site)
        return Fault("exception", "The script ends with an error.", [mention])
    frames = None if site == NOWHERE else without_own_frames(error.__traceback__)
    text = "".join(traceback.format_exception(type(error), error, frames))
    details = [f"On rank {rank}:", *(f"    {line}" for line in text.splitlines())]
    is_refused = isinstance(error, Error)
    headline = "mpiad refuses the program." if is_refused else "The program raises an exception."
    return Fault("exception", headline, [Mention(rank, type(error).__name__, site)], "", details)


def users_site(error: BaseException) -> Site:
    """The innermost of the program's lines that an exception has passed."""
    found = NOWHERE
    for frame, line in traceback.walk_tb(error.__traceback__):
        if _is_users(frame):
            found = Site(frame.f_code.co_filename, line)
    return found


def _raiser(error: BaseException) -> str:
    """The innermost module that an exception has passed, of the program's, mpiad's and mpi4py's."""
    found = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = str(frame.f_globals.get("__name__"))
        if _is_users(frame) or name.startswith(("mpiad.", "mpi4py.")):
            found = name
    return found


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not is_library(file) and not file.endswith((".pyx", ".pxi"))
