"""numba-mpi's calls that complete requests, and what they return.

mpiad makes such a call itself. It hands the kernel an *outcome*: an array of whether the call has
completed anything, and the index of that request. The functions here make numba-mpi's results of
it. They are inlined into a translation, and compiled into a replica's stubs.
"""

import numpy as np


def _waited_for_any(outcome: np.ndarray) -> tuple[np.intc, np.intc]:
    return np.intc(0), np.intc(outcome[1])


def _tested(outcome: np.ndarray) -> tuple[np.intc, bool]:
    return np.intc(0), outcome[0] != 0


def _tested_any(outcome: np.ndarray) -> tuple[np.intc, bool, np.intc]:
    return np.intc(0), outcome[0] != 0, np.intc(outcome[1])


RESULTS = {"waitany": _waited_for_any, "test": _tested, "testall": _tested, "testany": _tested_any}
NAMES = ("wait", "waitall", *RESULTS)
