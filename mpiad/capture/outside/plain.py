"""The kinds of plain data, and reading an object without running any of its class's code."""

from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import jax
import numpy as np

EXACT = frozenset({int, bool, str, bytes, type(None), type(...), range, type(NotImplemented)})
INEXACT = frozenset({float, complex, np.float64, np.float32})
ATOMS = EXACT | INEXACT
CONTAINERS = frozenset({list, tuple, set, deque, dict, defaultdict, OrderedDict, Counter})
FEW = 16  # So many items of a container are looked at one by one.


def is_data(thing: Any, depth: int = 2) -> bool:
    if type(thing) in CONTAINERS and depth:
        parts = thing.values() if isinstance(thing, dict) else thing
        return all(is_data(part, depth - 1) for part in parts)
    return type(thing) in ATOMS or isinstance(thing, np.ndarray | jax.Array)


def fields(thing: object, kind: type) -> list[tuple[str, object]]:
    """An object's attributes and slots."""
    found = list(object.__getattribute__(thing, "__dict__").items()) if kind.__dictoffset__ else []
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # It is not set.
                    found.append((name, slot.__get__(thing)))
    return found


def members(kind: type) -> list[str]:
    """The names of a class's attributes, with the inherited ones and without the special ones."""
    return [name for base in kind.__mro__ for name in vars(base) if name[:2] != "__"]
