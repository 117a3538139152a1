"""Writing a flat tape an array at a time.

An array of numbers is stood for by an array of their slots.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mpiad.abi import SCALAR_OPERATIONS

OPERATIONS = SCALAR_OPERATIONS

_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
_GIVEN = _NUMBERS["given"]


class WrittenTape(NamedTuple):
    code: np.ndarray
    constants: dict[int, float]
    # What each of the writer's slots has become, or -1 for a given one that nothing reads.
    slots: np.ndarray


class Writer:
    def __init__(self) -> None:
        self._count = 0
        self._operations: list[
            int | np.ndarray
        ] = []  # For each batch of rows, one or an array of them.
        self._operands: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._constants: dict[int, float] = {}

    def _next(self, count: int) -> np.ndarray:
        return np.arange(self._count, self._count + count, dtype=np.int32)

    def _add(
        self, operations: int | np.ndarray, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        slots = self._next(first.size).reshape(first.shape)
        self._count += first.size
        self._operations.append(operations)
        self._operands[0].append(first.flatten())
        self._operands[1].append(second.flatten())
        return slots

    def given(self, shape: tuple[int, ...]) -> np.ndarray:
        """New slots that are loaded from an input, or are constants."""
        own = self._next(int(np.prod(shape))).reshape(shape)
        return self._add(_GIVEN, own, own)

    def constant(self, numbers: ArrayLike) -> np.ndarray:
        slots = self.given(np.shape(numbers))
        self._constants.update(
            zip(slots.ravel().tolist(), np.ravel(numbers).astype(float).tolist())
        )
        return slots

    def apply(self, operation: str, *operands: ArrayLike) -> np.ndarray:
        first, second = np.asarray(operands[0]), np.asarray(operands[-1])
        if first.shape != second.shape:
            first, second = first + 0 * second, second + 0 * first
        return self._add(_NUMBERS[operation], first, second)

    def summed(self, terms: np.ndarray) -> np.ndarray:
        """The sum of the terms along their first axis, added in order."""
        if len(terms) < 2:
            return np.array(terms[0]) if len(terms) else self.constant(np.zeros(terms.shape[1:]))
        totals = self._next(terms[1:].size).reshape(terms[1:].shape)
        earlier = np.concatenate([terms[:1], totals[:-1]])
        return np.array(self._add(_NUMBERS["add"], earlier, terms[1:])[-1])

    def copy(
        self,
        code: np.ndarray,
        constants: dict[int, float],
        known: list[tuple[np.ndarray, np.ndarray]],
    ) -> np.ndarray:
        """Append another tape's rows, and return their slots here.

        Each pair in `known` has some of its given slots, and the slots that stand for them here.
        """
        slots = self._next(len(code))
        self._constants.update({int(slots[slot]): number for slot, number in constants.items()})
        for theirs, ours in known:
            slots[theirs] = ours
        is_given = code[:, 0] == _GIVEN
        own = self._next(len(code))
        first, second = (np.where(is_given, own, slots[code[:, n]]) for n in (1, 2))
        self._add(code[:, 0], first, second)
        return slots

    def finish(self, results: list[np.ndarray]) -> WrittenTape:
        """The tape, without the given slots that neither an operation nor a result reads."""
        first, second = map(np.concatenate, self._operands)
        operations = np.empty_like(first)
        start = 0
        for operation, batch in zip(self._operations, self._operands[0]):
            operations[start : start + len(batch)] = operation
            start += len(batch)
        is_kept = operations != _GIVEN
        for read in (first[is_kept], second[is_kept], *results):
            is_kept[read] = True
        slots = np.where(is_kept, np.cumsum(is_kept, dtype=np.int32) - 1, -1)
        code = np.stack([operations[is_kept], slots[first[is_kept]], slots[second[is_kept]]], 1)
        constants = {int(slots[n]): x for n, x in self._constants.items() if is_kept[n]}
        return WrittenTape(code, constants, slots)
