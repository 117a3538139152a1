"""Writing a flat tape an array at a time.

An array of numbers is stood for by an array of their slots.
"""

from typing import Any, NamedTuple

import numpy as np

from mpiad.abi import SCALAR_OPERATIONS

OPERATIONS = SCALAR_OPERATIONS

_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
_GIVEN = _NUMBERS["given"]


class Written(NamedTuple):
    code: np.ndarray
    constants: dict[int, float]
    # What each of the writer's has become, or -1 for a given one that nothing reads.
    slots: np.ndarray


class Writer:
    def __init__(self) -> None:
        self._count = 0
        self._operations: list[Any] = []  # For each batch of rows, one or an array of them.
        self._operands: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._constants: dict[int, float] = {}

    def _next(self, count: int) -> np.ndarray:
        return np.arange(self._count, self._count + count, dtype=np.int32)

    def _add(self, operations: Any, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        slots = self._next(first.size).reshape(first.shape)
        self._count += first.size
        self._operations.append(operations)
        self._operands[0].append(first.flatten())
        self._operands[1].append(second.flatten())
        return slots

    def given(self, shape: tuple[int, ...]) -> np.ndarray:
        own = self._next(int(np.prod(shape))).reshape(shape)
        return self._add(_GIVEN, own, own)

    def constant(self, numbers: Any) -> np.ndarray:
        slots = self.given(np.shape(numbers))
        self._constants.update(
            zip(slots.ravel().tolist(), np.ravel(numbers).astype(float).tolist())
        )
        return slots

    def apply(self, operation: str, *operands: Any) -> np.ndarray:
        first, second = np.asarray(operands[0]), np.asarray(operands[-1])
        if first.shape != second.shape:
            first, second = first + 0 * second, second + 0 * first
        return self._add(_NUMBERS[operation], first, second)

    def summed(self, terms: np.ndarray) -> np.ndarray:
        """Along the first axis."""
        if len(terms) < 2:
            return np.array(terms[0]) if len(terms) else self.constant(np.zeros(terms.shape[1:]))
        totals = self._next(terms[1:].size).reshape(terms[1:].shape)
        return np.array(
            self._add(_NUMBERS["add"], np.concatenate([terms[:1], totals[:-1]]), terms[1:])[-1]
        )

    def copy(
        self, code: np.ndarray, constants: dict[int, float], known: list[tuple[Any, Any]]
    ) -> np.ndarray:
        """The slots of another tape's rows.

        Each pair has some of its given slots, and what they are here.
        """
        slots = self._next(len(code))
        self._constants.update({int(slots[slot]): number for slot, number in constants.items()})
        for theirs, ours in known:
            slots[theirs] = ours
        is_given = code[:, 0] == _GIVEN
        self._add(
            code[:, 0],
            *(np.where(is_given, self._next(len(code)), slots[code[:, n]]) for n in (1, 2)),
        )
        return slots

    def finish(self, results: list[np.ndarray]) -> Written:
        first, second = map(np.concatenate, self._operands)
        operations, start = np.empty_like(first), 0
        for operation, batch in zip(self._operations, self._operands[0]):
            operations[start : (start := start + len(batch))] = operation
        is_kept = operations != _GIVEN
        for read in (first[is_kept], second[is_kept], *results):
            is_kept[read] = True
        slots = np.where(is_kept, np.cumsum(is_kept, dtype=np.int32) - 1, -1)
        code = np.stack([operations[is_kept], slots[first[is_kept]], slots[second[is_kept]]], 1)
        return Written(
            code, {int(slots[n]): x for n, x in self._constants.items() if is_kept[n]}, slots
        )
