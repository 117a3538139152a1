"""The plain arrays inside masked arrays, and inside the tables of pandas and xarray.

Such a *wrapper* needs no shadow of its own, since the shadow knows the memory that its numbers lie
in. An entry is *missing* if it is masked or, in a table, NaN. Neither library is imported here.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import origin
from mpiad.capture.memory.reach import reachable

_TABLES = {"Series": "pandas", "DataFrame": "pandas", "DataArray": "xarray"}


def is_masked(thing: object) -> bool:
    return type(thing).__name__ == "MaskedArray" and isinstance(thing, np.ma.MaskedArray)


def is_wrapper(thing: object) -> bool:
    kind = type(thing)
    package = _TABLES.get(kind.__name__)
    return is_masked(thing) if package is None else kind.__module__.partition(".")[0] == package


def stored_numbers(wrapper: Any) -> ndarray | None:
    """A view of all the wrapper's numbers. None if it would have to copy, load or convert them."""
    if is_masked(wrapper):
        return np.asarray(wrapper)
    holder = wrapper.variable if hasattr(type(wrapper), "dims") else wrapper
    held = list(reachable([holder], through_functions=False))
    # A lazy array loads its numbers unseen, perhaps from a file with active data, and keeps them.
    if any(type(part).__module__ == "xarray.core.indexing" for part in held):
        return None
    numbers = np.asarray(wrapper)
    owners = (origin(part)[0] for part in held if isinstance(part, ndarray))
    return numbers if any(owner is origin(numbers)[0] for owner in owners) else None


def missing(thing: Any) -> ndarray:
    """Which entries of a wrapper are missing, or which of a plain array or a number are NaN."""
    if is_masked(thing):
        return np.ma.getmaskarray(thing)
    numbers = np.asarray(thing)
    return np.asarray(numbers != numbers)


def with_numbers(thing: Any, numbers: ndarray) -> Any:
    """A wrapper with the same labels or the same mask around other numbers."""
    if not is_wrapper(thing):
        return numbers
    if is_masked(thing):
        return np.ma.array(numbers, mask=missing(thing).copy(), fill_value=thing.fill_value)
    if hasattr(type(thing), "dims"):
        return thing.copy(deep=False, data=numbers)
    return type(thing)(numbers, *thing.axes)
