"""What mpiad reads of numba's objects in memory.

numba is optional and slow to load, so this imports nothing of it, and checks as it reads.
"""

import ctypes
import functools
import sys
from collections.abc import Callable

import numpy as np

from mpiad.compat.versions import Installed

# A position, the Mersenne Twister's 624 words, and a flag for the spare normal number that follows.
_STATE_WORDS = 628


def address_of_fields(instance: object) -> int:
    """Where an instance of a jitclass has its fields. Several Python objects may share them."""
    box = sys.modules.get("numba.experimental.jitclass._box")
    offset = getattr(box, "box_dataptr_offset", None)
    if offset is None:
        raise _installed().misfit("jitclass._box has a box_dataptr_offset")
    return ctypes.c_size_t.from_address(id(instance) + offset).value


def random_state(module: str) -> np.ndarray:
    """A view of the state from which this thread's kernels draw, for "np.random" or "random"."""
    return _words_at(_state_finder(module)())


@functools.cache
def _state_finder(module: str) -> Callable[[], int]:
    """What gives the address of the calling thread's state."""
    assumption = "a generator's state is its position and then its words"
    with _installed().expecting(assumption):
        helpers = sys.modules["numba._helperlib"]
        is_numpys = module == "np.random"
        find = helpers.rnd_get_np_state_ptr if is_numpys else helpers.rnd_get_py_state_ptr
        position, words = helpers.rnd_get_state(find())
        _installed().require(assumption, _words_at(find())[:625].tolist() == [position, *words])
    return find


def _words_at(address: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint32 * _STATE_WORDS).from_address(address))


def _installed() -> Installed:
    return Installed("numba", sys.modules["numba"].__version__)
