"""What stands between the brackets of an indexing."""

from typing import NamedTuple

import numpy as np

from mpiad.printer.graph import GraphValue
from mpiad.typing import Shape


class At(NamedTuple):
    """A position that is known only when the program runs, or an array of positions."""

    value: GraphValue
    length: int | None = None  # Of the slice that starts there. None takes the axis away.


Item = int | range | At


class Index(NamedTuple):
    """An item for each axis.

    A `flat` one has a single item, which counts all elements in C order.
    """

    items: tuple[Item, ...]
    flat: bool = False

    @property
    def operands(self) -> list[GraphValue]:
        return [item.value for item in self.items if isinstance(item, At)]

    @property
    def is_basic(self) -> bool:
        """Whether it gives a view."""
        return not self.flat and not any(operand.shape for operand in self.operands)

    @property
    def shape(self) -> Shape:
        """The shape of the part that the index selects.

        An array of positions must be the only item that takes its axis away.
        """
        return tuple(length for item in self.items for length in _lengths(item))

    def covers(self, shape: Shape) -> bool:
        return not self.flat and self.items == whole(shape).items

    def is_same_region(self, other: "Index") -> bool:
        ours, theirs = (list(map(_sliced, index.items)) for index in (self, other))
        return self.flat == other.flat and ours == theirs

    def text(self, shape: Shape) -> str:
        """The subscript for an array of this shape, whose operands are holes from {1} on."""
        numbers = iter(range(1, len(self.items) + 1))
        words = [
            _moving(item, next(numbers)) if isinstance(item, At) else _fixed(item, length)
            for item, length in zip(self.items, shape)
        ]
        while len(words) > 1 and words[-1] == ":":
            words.pop()
        return f"{'.flat' * self.flat}[{', '.join(words)}]"

    def then(self, outer: "Index") -> "Index | None":
        """One index for `x[self][outer]`, if there is one."""
        if not self.is_basic or not outer.is_basic:
            return None
        remaining = iter(outer.items)
        items = [
            _composed(item, next(remaining)) if _lengths(item) else item for item in self.items
        ]
        return None if None in items else Index(tuple(item for item in items if item is not None))

    def unflattened(self, shape: Shape) -> "Index | None":
        """An index for an array of this shape, which selects what this does from it flattened.

        The two parts may differ in axes of length one.
        """
        (item,) = self.items
        if len(shape) < 2:
            return None
        if isinstance(item, At):
            return None if item.length else self._replace(flat=True)
        if isinstance(item, range) and len(item) != 1:
            return None
        position = item[0] if isinstance(item, range) else item
        return Index(tuple(map(int, np.unravel_index(position, shape))))

    def without_units(self, axes: set[int]) -> "Index | None":
        """The index that also takes away these axes of the part, which have length one."""
        return self.then(squeezing(self.shape, axes))


def whole(shape: Shape) -> Index:
    return Index(tuple(map(range, shape)))


def along(shape: Shape, item: Item, axis: int = 0) -> Index:
    return Index(tuple(item if n == axis else range(length) for n, length in enumerate(shape)))


def squeezing(shape: Shape, axes: set[int]) -> Index:
    return Index(tuple(0 if axis in axes else range(length) for axis, length in enumerate(shape)))


def unit_axes(longer: Shape, shorter: Shape) -> set[int] | None:
    """The axes of length one that the longer shape has in addition, if nothing else differs."""
    axes, remaining = set(), list(shorter)
    for axis, length in reversed(list(enumerate(longer))):
        if remaining[-1:] == [length]:
            remaining.pop()
        elif length == 1:
            axes.add(axis)
        else:
            return None
    return None if remaining else axes


def _lengths(item: Item) -> Shape:
    if isinstance(item, At):
        return item.value.shape if item.length is None else (item.length,)
    return (len(item),) if isinstance(item, range) else ()


def _sliced(item: Item) -> Item:
    if isinstance(item, At):
        return item if item.length else At(item.value, 1)
    return item if isinstance(item, range) else range(item, item + 1)


def _composed(inner: Item, outer: Item) -> Item | None:
    if outer == range(*_lengths(inner)):
        return inner
    if isinstance(inner, At):
        return At(inner.value) if outer == 0 else None
    assert isinstance(inner, range)
    if isinstance(outer, At):
        return outer if inner == range(len(inner)) else None
    return inner[outer] if isinstance(outer, int) else inner[outer.start : outer.stop : outer.step]


def _moving(item: At, number: int) -> str:
    return f"{{{number}}}" if item.length is None else f"{{{number}}}:{{{number}}} + {item.length}"


def _fixed(item: int | range, length: int) -> str:
    """The text of a known position or slice, on an axis of this length.

    Positions in the upper half count from the end, as in a stencil, to suit other lengths too.
    """

    def position(at: int) -> str:
        return str(at - length if length - at < at else at)

    if isinstance(item, int):
        return position(item)
    if not item:
        return ":0"
    stop = "" if item[-1] + item.step >= length else position(item[-1] + 1)
    step = f":{item.step}" if item.step > 1 and (len(item) > 1 or not stop) else ""
    return f"{position(item.start) if item.start else ''}:{stop}{step}"
