"""What a survey found, in a form that later changes to the program's objects leave as it is."""

import bisect
import hashlib
import operator
from collections.abc import Collection

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import TRACKED_DTYPES, origin
from mpiad.capture.outside.survey import Allocation, Survey

MOST_COPIED = 1 << 28  # Bytes. Beyond that there is only a digest, which is slower to compare.


class Snapshot:
    """The marks of a survey, and the contents of its memories.

    The memories are numbered in the survey's order. Those that are `variables` may hold anything.
    """

    def __init__(self, survey: Survey, variables: Collection[int]) -> None:
        self._marks = survey.marks
        self._held = survey.held  # So that nothing else takes the identities among the marks.
        self._aside = survey.aside.marks
        self.variables = sorted(variables)
        self._contents: dict[int, bytearray | bytes] = {}
        self.nbytes = 0
        for number, array in enumerate(arrays(survey)):
            if number not in variables:
                is_copied = self.nbytes + array.nbytes <= MOST_COPIED
                self._contents[number] = bytearray(_bytes(array)) if is_copied else _digest(array)
                self.nbytes += len(self._contents[number])

    def other_name(self, survey: Survey) -> str | None:
        """A name that stands for something else now, apart from what is in arrays."""
        if survey.marks == self._marks:
            return None
        is_same = [*map(operator.eq, survey.marks, self._marks), False]
        count = bisect.bisect(survey.labels, is_same.index(False), key=operator.itemgetter(0))
        _, name = survey.labels[count - 1]
        return name

    def changed(self, survey: Survey) -> list[int]:
        """The memories with other contents, for a survey that has no `other_name`."""
        found = arrays(survey)
        changed = []
        for number, content in self._contents.items():
            array = found[number]
            if content != (_bytes(array) if type(content) is bytearray else _digest(array)):
                changed.append(number)
        return changed

    def has_same_aside(self, survey: Survey) -> bool:
        return self._aside is not None and survey.aside.marks == self._aside


def can_vary(survey: Survey, number: int) -> bool:
    """Whether a recording could take the memory as an input."""
    key, memory = list(survey.memories.items())[number]
    array = _whole(memory)
    is_plain = type(array) is ndarray and array.dtype in TRACKED_DTYPES and origin(array)[1] is None
    is_alike = all(each.dtype == array.dtype for each in memory.arrays) and array.flags.c_contiguous
    is_alone = key not in survey.shared and (array.base is None or "base" not in survey.names)
    return is_plain and is_alike and is_alone and memory.is_direct


def size(survey: Survey) -> int:
    """The bytes that have to be compared."""
    return sum(array.nbytes for array in arrays(survey))


def arrays(survey: Survey) -> list[ndarray]:
    """One array for each memory, which shows all that the function can see of it."""
    return list(map(_whole, survey.memories.values()))


def _whole(memory: Allocation) -> ndarray:
    first = memory.arrays[0]
    if len(memory.arrays) == 1:
        return first
    owner, lender = origin(first)
    if lender is None:
        return owner
    return np.concatenate([np.frombuffer(_bytes(x), np.uint8) for x in memory.arrays])


def _bytes(array: ndarray) -> memoryview:
    return np.ndarray.view(np.asarray(array).ravel("K"), np.uint8).data


def _digest(array: ndarray) -> bytes:
    return hashlib.sha1(_bytes(array), usedforsecurity=False).digest()
