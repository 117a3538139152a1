"""Lengths of axes that stand for any integer, so that one code serves arrays of many sizes.

A code is made as usual, from shapes that hold `Length` objects. Arithmetic on one gives another,
which is a *term*. Whatever needs a real answer, such as a comparison or a conversion to `int`, gets
that of the *sample*, and leaves a *condition*: this term has to have this value. So for any lengths
that meet the conditions, making the code again would take the same steps.

While the code runs, its lengths are bound to real ones, and act as those integers. NumPy takes them
in shapes and slices through `__index__`.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_Operation = Callable[[Any, Any], Any]


class _LengthBinding(threading.local):
    values: list[Any] | None = None  # Those of all terms, while the code runs on this thread.


class Lengths:
    """The terms and the conditions of one code, whose `given` lengths have the sample's values."""

    def __init__(self, sample: Sequence[int]) -> None:
        self.binding = _LengthBinding()
        self.given = [Length(self, number) for number in range(len(sample))]
        self._sample: list[Any] = list(sample)  # By the number of the term.
        # The terms after the given ones: an operation, a term, and a term or else a number.
        self._terms: list[tuple[_Operation, int, int | None, float]] = []
        self._known: dict[tuple[object, ...], Length] = {}
        self._conditions: dict[int, Any] = {}
        self._lock = threading.RLock()  # Two threads may plan sweeps of the code.

    def term(self, operation: _Operation, a: "Length", b: "Length | float") -> "Length":
        other, number = (b.number, 0) if isinstance(b, Length) else (None, b)
        term = operation, a.number, other, number
        key = *term, type(b)
        with self._lock:
            if key not in self._known:
                self._known[key] = Length(self, len(self._sample))
                self._terms.append(term)
                self._extend(self._sample)
        return self._known[key]

    def value(self, length: "Length") -> Any:
        """The bound value, or else the sample's, which is then a condition."""
        if (values := self.binding.values) is not None:
            return values[length.number]
        with self._lock:
            self._conditions[length.number] = value = self._sample[length.number]
        return value

    def admit(self, values: list[Any]) -> bool:
        """Whether the code holds for the given lengths that `values` begins with.

        The list is extended to all terms. Ask again after any more planning.
        """
        with self._lock:
            try:
                self._extend(values)
            except ZeroDivisionError:
                return False
            conditions = self._conditions
            return list(map(values.__getitem__, conditions)) == list(conditions.values())

    def bound(self, values: list[Any], function: Callable[..., T], *args: object) -> T:
        """Call a function with the lengths bound to values that have been admitted."""
        self.binding.values = values
        try:
            return function(*args)
        finally:
            self.binding.values = None

    def _extend(self, values: list[Any]) -> None:
        for operation, a, b, number in self._terms[len(values) - len(self.given) :]:
            values.append(operation(values[a], number if b is None else values[b]))


def _arithmetic(operation: _Operation) -> Callable[["Length", Any], Any]:
    def method(self: "Length", other: Any) -> Any:
        lengths = self.lengths
        if lengths.binding.values is None and type(other) in (int, float, Length):
            return lengths.term(operation, self, other)
        return operation(lengths.value(self), plain(other))

    return method


def _reflected(operation: _Operation) -> Callable[["Length", Any], Any]:
    return _arithmetic(lambda a, b: operation(b, a))


def _comparison(operation: _Operation) -> Callable[["Length", Any], Any]:
    outcome = _arithmetic(operation)
    return lambda self, other: plain(outcome(self, other))


class Length:
    """One term, in the place of a number."""

    __slots__ = ("lengths", "number")

    def __init__(self, lengths: Lengths, number: int) -> None:
        self.lengths = lengths
        self.number = number

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _reflected(operator.sub)
    __mod__, __rmod__ = _arithmetic(operator.mod), _reflected(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _reflected(operator.floordiv)
    __pow__ = _arithmetic(operator.pow)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.lengths.value(self))

    def __float__(self) -> float:
        return float(self.lengths.value(self))

    def __hash__(self) -> int:
        return hash(self.lengths.value(self))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.lengths.value(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(plain, inputs), **kwargs)


def plain(thing: Any) -> Any:
    """The value of a `Length`. Anything else stays as it is."""
    return thing.lengths.value(thing) if type(thing) is Length else thing
