"""Where a script's own output goes.

Descriptors are redirected, so that this holds for compiled code too.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress


@contextmanager
def no_output() -> Iterator[None]:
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
    with suppress(ValueError):  # The script may have closed it.
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)
