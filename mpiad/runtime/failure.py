"""Making sure that an error on one rank ends the job, and that none goes unnoticed."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import jax

from mpiad import compat
from mpiad.compat import cpython
from mpiad.errors import Error
from mpiad.runtime import native
from mpiad.runtime.mpi import MPI

# Time for the launcher to pass on what the ranks have printed, which an abort would cut off.
_LAST_WORDS_SECONDS = 0.5
_FAILED_PROGRAM = (jax.errors.JaxRuntimeError, ValueError, ExceptionGroup)


def end_job_on_errors() -> None:
    """From now on an uncaught exception ends all ranks, and Ctrl-C breaks into native waits."""
    cpython.after_uncaught_exceptions(_end_failed_job)
    # A program with a handler of its own may want to go on.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        native.library().mpiad_count_interrupts()


def _end_failed_job() -> None:
    native.take_error()
    compat.forget_failed_effects()
    if not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        abort()


def finish_at_exit() -> None:
    """Have this rank wait for its compiled programs as it ends, and report their failure."""
    atexit.register(_finish)
    # MPI deletes the attributes of COMM_SELF first of all in MPI_Finalize, the latest first.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _finish()), True)


@contextmanager
def native_errors() -> Iterator[None]:
    """Turn the failure of a custom call into an `Error`."""
    try:
        yield
    except _FAILED_PROGRAM:
        if text := native.take_error():
            compat.forget_failed_effects()
            raise Error(text) from None
        raise
    except KeyboardInterrupt:
        # Ctrl-C has also failed the wait that it broke into, if there was one.
        if native.take_error():
            compat.forget_failed_effects()
        raise


def drain() -> None:
    """Wait until no compiled program is communicating, so that no mpi4py call races with one."""
    with native_errors():
        jax.effects_barrier()


def _finish() -> None:
    if MPI.Is_finalized():
        return
    try:
        drain()
        if text := native.take_error():
            raise Error(text)
        if native.is_started():
            native.call("settle_tape", 0)
    except (Error, *_FAILED_PROGRAM) as error:
        print(f"mpiad: a compiled program has failed: {error}", file=sys.stderr)
        abort()


def abort(status: int = 1) -> NoReturn:
    """End the whole job."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    time.sleep(_LAST_WORDS_SECONDS)
    MPI.COMM_WORLD.Abort(status)
    os._exit(status)  # MPICH's abort can return before the launcher has acted on it.
