"""Whether a function only computes its result, so that calls of it leave nothing behind.

Such a function can run unrecorded, and more often than the program would call it, with no copy made
of what it reaches. That matters for a solver that is called for every cell of a field. The test
knows only what is plainly harmless, and `unrecorded` deals with all else.
"""

import dis
import functools
import math
from types import CodeType, FunctionType

import numpy as np

from mpiad.capture.dispatch.packages import names
from mpiad.capture.memory.reach import nested_code
from mpiad.capture.solvers.footprint import Footprint

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_", "IMPORT_")
_HARMLESS_NAMES = names(
    """
    abs float int len max min pow range sum zip enumerate
    array asarray clip dot interp mean polyval prod where linalg norm
    """
).union(dir(math), (name for name, x in vars(np).items() if isinstance(x, np.ufunc)))
_HARMLESS_OBJECTS = frozenset(map(id, (*vars(math).values(), functools.partial)))


def only_computes(footprint: Footprint) -> bool:
    """Whether the functions of a footprint are sure to store, print, draw and send nothing."""
    bindings = footprint.bindings.values()
    is_of_library = (
        type(binding.value) is FunctionType and binding.value not in footprint.functions
        for binding in bindings
    )
    return (
        all(map(_stores_nothing, footprint.codes))
        and _HARMLESS_OBJECTS.issuperset(footprint.objects)
        and _HARMLESS_NAMES.issuperset(footprint.names - {binding.name for binding in bindings})
        and not any(is_of_library)
    )


@functools.lru_cache(maxsize=1024)
def _stores_nothing(code: CodeType) -> bool:
    for inner in nested_code(code):
        if any(x == "out" or (type(x) is tuple and "out" in x) for x in inner.co_consts):
            return False
        for instruction in dis.get_instructions(inner):
            name = instruction.opname
            is_in_place = name == "BINARY_OP" and instruction.argrepr.endswith("=")
            is_nonlocal = name == "STORE_DEREF" and instruction.argval in code.co_freevars
            if is_in_place or is_nonlocal or name.startswith(_STORES):
                return False
    return True
