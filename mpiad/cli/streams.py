"""Where a command's output goes, and a script's own.

Descriptors are redirected, so that this holds for compiled code too.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress


@contextmanager
def no_output() -> Iterator[None]:
    """Discard standard output in the block."""
    flush()
    original = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            os.dup2(nowhere.fileno(), 1)
            yield
    finally:
        flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def nothing_printed() -> Iterator[None]:
    """Discard standard output and Python's standard error in the block."""
    with open(os.devnull, "w") as nowhere, no_output(), redirect_stderr(nowhere):
        yield


def reserve_output() -> int:
    """Return a descriptor for standard output.

    All else goes to standard error for good, even at exit.
    """
    flush()
    reserved = os.dup(1)
    os.dup2(2, 1)
    return reserved


def flush() -> None:
    """Flush Python's standard output and the C library's streams."""
    with suppress(ValueError):  # The script may have closed it.
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)


def show(subject: str, text: str) -> None:
    """Print one line of the report of `mpiad doctor`."""
    print(f"{subject + ':':<11}{text}", flush=True)
