"""A block that is a flat tape of operations on single numbers, which native/scalars.cc runs.

As a jaxpr, the adjoint of each element's read or write would cost the size of its array, and every
pattern of branches would be another program. Here an operation costs the same whatever the arrays,
and nothing is compiled.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpiad import transform
from mpiad.abi import SCALAR_OPERATIONS as OPERATIONS
from mpiad.execute import choosing, cotangents
from mpiad.execute.arrays.writing import Operand, Writer
from mpiad.execute.block import Block, Flags, ForwardBackward, InPlace, OnATape
from mpiad.runtime import native
from mpiad.transform.special import shaking
from mpiad.typing import Array, TapeNumber

T = TypeVar("T")


class Load(NamedTuple):
    """What the tape takes from one input."""

    shape: tuple[int, ...]
    dtype: np.dtype
    slots: Any
    positions: Any  # In the flattened input, and distinct.


class Decision(NamedTuple):
    """A function of some slots, and what it gave in the recorded run."""

    function: Callable[..., object]
    slots: list[int]
    outcome: object
    chosen: int | None  # If the outcome was one of the operands itself, its slot.

    def holds(self, values: list[float]) -> bool:
        try:
            outcome = self.function(*[values[slot] for slot in self.slots])
        except (ArithmeticError, TypeError, ValueError):
            return False
        return bool(outcome == (self.outcome if self.chosen is None else values[self.chosen]))


class Store(NamedTuple):
    """One result of the tape.

    It is a number, an array of them, the input `base` with the elements at `positions` replaced, or
    whether the `decisions` hold.
    """

    dtype: np.dtype
    slots: Any  # An array with the result's shape, if it has no base.
    base: int | None = None
    positions: Sequence[int] = ()
    decisions: Sequence[Decision] = ()


class Scalars(Block):
    """A flat tape. Row n of `code` is an operation and its operands' slots, and makes slot n.

    A given slot, which is a constant or is loaded from an input, names itself. There is a load for
    each input and a store for each result. The residuals are the values of all slots.
    """

    def __init__(
        self, code: np.ndarray, constants: dict[int, float], loads: list[Load], stores: list[Store]
    ) -> None:
        self._code = code
        self._constants = constants
        self._loads = loads
        self._stores = stores
        # Of the results that are made from one input, the last takes its memory.
        self._heirs = {
            store.base: number for number, store in enumerate(stores) if store.base is not None
        }
        if not any(store.decisions for store in stores):
            moves = len(loads) + len(stores)
            self.on_an_array_tape = OnATape(2 * moves + 2, choosing.gain_by_joining_moves(moves))
        if (code[:, 0] == OPERATIONS.index("single")).any():
            self.epsilon = float(np.finfo(np.float32).eps)

    def spread(self, inputs: Sequence[T], passive: T, join: Callable[[T, T], T]) -> list[T]:
        """Carry a fact from the inputs to the results."""
        if all(fact == inputs[0] for fact in inputs):
            return [inputs[0]] * len(self._stores)
        facts = [passive] * len(self._code)
        for fact, load in zip(inputs, self._loads):
            for slot in load.slots:
                facts[slot] = fact
        operands = zip(self._code[:, 1].tolist(), self._code[:, 2].tolist())
        for slot, (first, second) in enumerate(operands):
            a, b = facts[first], facts[second]
            if a is b or b is passive:
                facts[slot] = a
            else:
                facts[slot] = b if a is passive else join(a, b)
        results = []
        for store in self._stores:
            joined = passive if store.base is None else inputs[store.base]
            for fact in {facts[slot] for slot in np.ravel(store.slots).tolist()}:
                joined = join(joined, fact)
            results.append(joined)
        return results

    def shaken(self) -> Block:
        return _ShakenScalars(self._code, self._constants, self._loads, self._stores)

    def useful(self, seeded: Flags) -> Flags:
        return (any(seeded),) * len(self._loads)

    def replication(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return self.spread(inputs, None, transform.shared_by_both)

    def tail(self, results: Sequence[int]) -> transform.Tail:
        stores = [self._stores[result] for result in results]
        reached: set[int] = set()
        found: set[str | int] = set()
        pending = [slot for store in stores for slot in np.ravel(store.slots).tolist()]
        while pending:
            if (slot := pending.pop()) not in reached:
                reached.add(slot)
                operation, *operands = self._code[slot].tolist()
                found.add(repr(self._constants.get(slot, OPERATIONS[operation])))
                pending += operands
        for number, load in enumerate(self._loads):
            positions = [at for slot, at in zip(load.slots, load.positions) if slot in reached]
            if positions:
                found |= {number, f"read {positions}"}
        for store in stores:
            if store.base is not None:
                found |= {store.base, f"write {store.positions}"}
        return frozenset(found)

    def forward_backward(
        self, active: Flags, seeded: Flags, care: transform.Care
    ) -> ForwardBackward:
        stores = [store for store, flag in zip(self._stores, seeded) if flag]
        numbers = [number for number, flag in enumerate(active) if flag]
        return ForwardBackward(
            self._forward,
            lambda tape, values, bars: self._backward(numbers, stores, care, values, bars),
            residual_bytes=8 * len(self._code),
            in_place=InPlace(list(self._heirs), (), range(len(self._stores))),
        )

    def _forward(
        self, tape: TapeNumber, inputs: list[Array]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        arrays = list(map(np.asarray, inputs))
        values = np.zeros(len(self._code))
        values[list(self._constants)] = list(self._constants.values())
        for array, load in zip(arrays, self._loads):
            if len(load.slots):
                flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
                values[load.slots] = flat[load.positions]
        self._evaluate(values)
        return self._results(values, arrays), values

    def _evaluate(self, values: np.ndarray) -> None:
        """Fill in the slots that are not given."""
        _call("forward", self._code, values)

    def write(self, writer: Writer, inputs: list[Operand]) -> list[Operand]:
        values, numbers = writer.new((len(self._code),)), np.array([*self._constants.values()])
        writer.pick(values, list(self._constants), numbers, np.arange(len(numbers)))
        for x, load in zip(inputs, self._loads):
            writer.pick(values, load.slots, x, load.positions)
        writer.run_flat_tape(values, self._code)
        results: list[Operand] = []
        for _, slots, base, positions, _ in self._stores:
            stored = writer.picked(values, slots)
            if base is not None:
                stored = writer.scattered(inputs[base], stored, positions, adds=False)
            results.append(stored)
        return results

    def _results(self, values: np.ndarray, arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = []
        for number, (dtype, slots, base, positions, decisions) in enumerate(self._stores):
            if decisions:
                numbers = values.tolist()
                results.append(np.array(all(decision.holds(numbers) for decision in decisions)))
            elif base is None:
                results.append(np.asarray(values[slots], dtype))
            else:
                is_heir = self._heirs[base] == number
                results.append(arrays[base] if is_heir else np.array(arrays[base], order="C"))
                results[-1].flat[positions] = values[slots]
        return results

    def _backward(
        self,
        active: list[int],
        stores: list[Store],
        care: transform.Care,
        values: np.ndarray,
        given: list[cotangents.Cotangent],
    ) -> list[cotangents.Cotangent]:
        bars = np.zeros(len(values))
        totals = dict(zip(active, given[len(stores) :]))
        is_reached = np.zeros(len(values), bool)
        for (dtype, slots, base, positions, _), bar in zip(stores, given):
            if bar is None:
                continue
            is_reached[slots] = True
            if base is None:
                np.add.at(bars, np.ravel(slots), np.ravel(bar))
                continue
            np.add.at(bars, slots, bar.flat[positions])
            if base in totals:
                left = cotangents.owned(bar, bar.shape, dtype)
                left.flat[positions] = 0
                totals[base] = cotangents.plus(totals[base], left)
        if care is transform.Care.WATCHFUL:
            _call("reverse_watchfully", self._code, values, bars, is_reached)
        else:
            _call("reverse", self._code, values, bars)
        for number in active:
            shape, dtype, slots, positions = self._loads[number]
            total = np.asarray(cotangents.owned(totals[number], shape, dtype), order="C")
            totals[number] = total
            total.reshape(-1)[positions] += bars[slots]
        return list(totals.values())


class _ShakenScalars(Scalars):
    """A flat tape with exaggerated rounding errors, which come from a plain sweep."""

    def _evaluate(self, values: np.ndarray) -> None:
        super()._evaluate(values)
        # Each row becomes three: the operation, its error, which is given, and their sum.
        own = 3 * np.arange(len(values))
        code = np.empty((len(values), 3, 3), self._code.dtype)
        code[:, :, 0] = [0, OPERATIONS.index("given"), OPERATIONS.index("add")]
        code[:, 0, 0] = self._code[:, 0]
        is_given = self._code[:, :1] == OPERATIONS.index("given")
        code[:, 0, 1:] = np.where(is_given, own[:, None], 3 * self._code[:, 1:] + 2)
        code[:, 1, 1:] = own[:, None] + 1
        code[:, 2, 1:] = own[:, None] + [0, 1]
        errors = np.where(np.isfinite(values), values, 0) * (self._factors(values) - 1)
        tripled = np.stack([values, errors, values], axis=1)
        _call("forward", code.reshape(-1, 3), tripled)
        values[:] = tripled[:, 2]

    def _factors(self, values: np.ndarray) -> np.ndarray:
        """An operation in single precision is one in double, and then a row that rounds it."""
        factors = np.ones(len(values))
        is_single = self._code[:, 0] == OPERATIONS.index("single")
        rounded = self._code[np.where(is_single, self._code[:, 1], np.arange(len(values)))]
        for number, name in enumerate(OPERATIONS):
            for dtype, is_alike in ((np.float64, ~is_single), (np.float32, is_single)):
                rows = np.flatnonzero(is_alike & (rounded[:, 0] == number))
                if len(rows) and shaking.rounds(name, np.dtype(dtype)):
                    operands = list(values[rounded[rows, 1:].T].astype(dtype))
                    factors[rows] = shaking.factor(np, name, operands, values[rows].astype(dtype))
        return factors


def _call(direction: str, code: np.ndarray, *arrays: np.ndarray) -> None:
    rows, *others = (ctypes.c_void_p(array.ctypes.data) for array in (code, *arrays))
    getattr(native.library(), f"mpiad_scalars_{direction}")(
        rows, ctypes.c_int64(len(code)), *others
    )
