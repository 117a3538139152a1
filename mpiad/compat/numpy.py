"""The layout of NumPy's objects in memory, and the variables behind its random numbers.

The public ways to an array's address take five times as long as reading its field, or longer.
"""

import ctypes
from collections.abc import Callable
from types import ModuleType

import numpy as np

from mpiad.compat.cpython import HEADER_BYTES, fields_of, replaced
from mpiad.compat.versions import Installed

# The address of an array's elements is its first field, this many bytes after its `id`.
DATA_FIELD = HEADER_BYTES
# All memory as words, shifted so that `FIRST_FIELDS[id(array) >> WORD_BITS]` is that address.
FIRST_FIELDS = ctypes.cast(DATA_FIELD, ctypes.POINTER(ctypes.c_size_t))
WORD_BITS = ctypes.sizeof(ctypes.c_size_t).bit_length() - 1


def view_of_number(number: complex | np.generic) -> np.ndarray:
    """A writable view of a float's or a NumPy scalar's value. The caller keeps the number alive."""
    dtype = np.asarray(number).dtype
    return np.ndarray((), dtype, fields_of(number, dtype.itemsize))


def global_random() -> np.random.RandomState:
    """The generator behind the functions of `np.random`."""
    return vars(np.random.mtrand)["_rand"]


def drawing_from(generator: np.random.RandomState) -> dict[ModuleType, dict[str, object]]:
    """By module, the values that make the functions of `np.random` draw from this generator."""
    names = [name for name in np.random.__all__ if hasattr(generator, name)]
    functions = {name: getattr(generator, name) for name in names}
    return {np.random: functions, np.random.mtrand: {"_rand": generator}}


def seeding_from(bits: Callable[[int], int]) -> dict[ModuleType, dict[str, object]]:
    """By module, the values that give an unseeded generator so many bits from this function."""
    return {np.random.bit_generator: {"randbits": bits}}


def check() -> None:
    installed = Installed("numpy", np.__version__)
    array = np.zeros(2)[1:]
    installed.require(
        "an array's first field is the address of its elements",
        FIRST_FIELDS[id(array) >> WORD_BITS] == array.ctypes.data,
    )
    numbers = np.float32(0.1), np.float64(0.1), np.complex128(0.1 + 0.2j)
    installed.require(
        "a scalar's value follows its header",
        all(view_of_number(number) == number for number in numbers),
    )
    assumption = "np.random draws through mtrand._rand, and is seeded by bit_generator.randbits"
    with installed.expecting(assumption), replaced(np.random.bit_generator, randbits=abs):
        is_seeded = np.random.SeedSequence().entropy == np.random.SeedSequence().entropy
        is_global = isinstance(global_random(), np.random.RandomState)
        installed.require(assumption, is_seeded and is_global)


check()
