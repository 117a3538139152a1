"""What mpiad reads of numba's objects in memory.

numba is optional and slow to load, so this imports nothing of it, and checks as it reads.
"""

import ctypes
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mpiad.compat.versions import Installed

# A position, the Mersenne Twister's 624 words, and a flag for the spare normal number that follows.
_STATE_WORDS = 628
# In LLVM's text: an array's contents, an instruction, and a number that is an operand. An integer
# of ten digits or more may be an address.
_ARRAY = re.compile(r'^@"?\.const\.array\.data.*? x i8\] (.*), align', re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:%\S+ = )?([a-z]+)(.*)", re.MULTILINE)
_OPERAND = re.compile(r"(?<=[ (<])-?(?:0x[0-9A-F]+|\d\.\d+e[-+]\d+|\d{1,9})(?=[,)> ]|$)")


def address_of_fields(instance: object) -> int:
    """Where an instance of a jitclass has its fields. Several Python objects may share them."""
    box = sys.modules.get("numba.experimental.jitclass._box")
    offset = getattr(box, "box_dataptr_offset", None)
    if offset is None:
        raise _installed().misfit("jitclass._box has a box_dataptr_offset")
    return ctypes.c_size_t.from_address(id(instance) + offset).value


def constants_in_code(version: Any) -> list[tuple[str, str]]:
    """The arrays and numbers in a kernel's compiled version, each with the instruction that has it.

    Unlike the code's names and order, they are the same whenever the same function is compiled.
    """
    with _installed().expecting("a compiled library keeps its LLVM module for linking"):
        text = str(version.library._get_module_for_linking())
    found = {("array", contents) for contents in _ARRAY.findall(text)}
    for operation, rest in _INSTRUCTION.findall(text):
        found.update((operation, number) for number in _OPERAND.findall(rest))
    return sorted(found)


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
