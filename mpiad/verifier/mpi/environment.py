"""Starting and ending MPI, and its clock."""

from mpiad.errors import user_site
from mpiad.mpi_model import Fault, Mention
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import is_initialized, real, stand_in

# On even and odd ranks, since a program must not count on its ranks' clocks agreeing.
_TICKS = 1e-3, 1.25e-3


@stand_in(MPI, "Init")
def _init(process: Process) -> None:
    if is_initialized(process) and not process.is_live:
        text = "MPI is running already.\nLeave this call out: importing MPI has started it."
        raise Invalid(MPI.ERR_OTHER, text)
    process.is_initialized = True


@stand_in(MPI, "Init_thread")
def _init_thread(process: Process, required: int = MPI.THREAD_MULTIPLE) -> int:
    _init(process)
    return required


stand_in(MPI, "Is_initialized")(is_initialized)


@stand_in(MPI, "Finalize")
def _finalize(process: Process) -> None:
    process.is_finalized = True


@stand_in(MPI, "Is_finalized")
def _is_finalized(process: Process) -> bool:
    return process.is_finalized


@stand_in(MPI, "Is_thread_main")
def _is_thread_main(process: Process) -> bool:
    return True


@stand_in(MPI, "Wtime")
def _time(process: Process) -> float:
    """A clock that ticks when it is read, so that a program does the same in every run."""
    process.ticks += _TICKS[process.rank % 2]
    return process.ticks + process.skipped_seconds


@stand_in(MPI.Comm, "Abort")
def _abort(process: Process, comm: MPI.Comm, errorcode: int = 0) -> None:
    mention = Mention(process.rank, f"Abort({errorcode})", user_site())
    process.faults.append(Fault("exception", "The program aborts the job.", [mention]))
    process.stop()


@stand_in(MPI, "_addressof", "_handleof")
def _expose(process: Process, thing: object) -> int:
    if isinstance(thing, MPI.Comm | MPI.Win) and not process.is_from_mpiad:
        what = "a communicator" if isinstance(thing, MPI.Comm) else "a window"
        process.lack(
            f"{user_site()}: {what} goes to compiled code, whose MPI calls the verifier cannot see."
        )
    return int(getattr(real, process.call)(thing))
