"""Finding all objects of a class among those that the garbage collector knows."""

import gc
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any


def instances(*classes: type) -> list[list[Any]]:
    """All objects of each of the classes.

    One pass over the heap takes tens of milliseconds, so it serves all the classes.
    """
    return instances_among(on_heap(*classes)[0], *classes)


def on_heap(*classes: type, generations: Iterable[int | None] = (None,)) -> tuple[list[Any], int]:
    """The objects of any of these classes, and how many objects were looked at.

    It is all one call of `list`, in which no other thread runs. One that is building a tuple fails
    with SystemError if anything else refers to that tuple.
    """
    things, sizes = list[Any](), list[int]()
    fill = map(things.extend, map(gc.get_objects, generations))
    empty = chain(map(sizes.append, map(len, [things])), map(list.clear, [things]))
    return list(
        chain(filter(None, fill), _of_classes(things, classes), filter(None, empty))
    ), sizes[0]


def instances_among(things: list[Any], *classes: type) -> list[list[Any]]:
    return [list(_of_classes(things, [kind])) for kind in classes]


def _of_classes(things: list[Any], classes: Iterable[type]) -> Iterator[Any]:
    family = list(classes)
    for kind in family:
        family += kind.__subclasses__()
    return compress(things, map(frozenset(family).__contains__, map(type, things)))
