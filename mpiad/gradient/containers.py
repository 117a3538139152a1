"""The things in which people hold parameters: taking one apart, and making another like it.

A *record* is a dataclass or a namespace. One is made without calling its class, as is a subclass of
dict, since `__init__` may check or convert its arguments, and a gradient is no valid set of
parameters.
"""

import argparse
import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

_NEVER_CONTAINERS = frozenset({float, int, bool, str, type(None), np.ndarray, np.float64})


class Sort(Enum):
    SEQUENCE = auto()
    NAMED_TUPLE = auto()
    DICT = auto()
    DICT_OF_ATTRIBUTES = auto()  # A subclass that has set `self.__dict__ = self`.
    RECORD = auto()
    REGISTERED = auto()  # With `jax.tree_util`.


class Container(NamedTuple):
    """All that a container is, apart from its items."""

    sort: Sort
    kind: Any  # Its class.
    # The items' keys, indices or names. Those of dicts and records are sorted, so that ranks which
    # have filled theirs in different orders still agree.
    keys: Sequence[Hashable]
    labels: Sequence[str]  # How Python spells the step to each item, as `.kappa` or `['nu']`.
    order: tuple[Hashable, ...] = ()  # The keys of a dict or a record, in its own order.
    registered: PyTreeDef | None = None

    def holding(self, items: Iterable[object]) -> Any:
        """A new container like this one, with an item for each of its keys."""
        if self.sort is Sort.SEQUENCE:
            return self.kind(items)
        if self.sort is Sort.NAMED_TUPLE:
            return tuple.__new__(self.kind, items)
        if self.sort is Sort.REGISTERED:
            return jax.tree.unflatten(self.registered, items)
        by_key = dict(zip(self.keys, items))
        record = self.kind.__new__(self.kind)
        if self.sort is not Sort.RECORD:
            dict.update(record, {key: by_key[key] for key in self.order})
            if self.sort is Sort.DICT_OF_ATTRIBUTES:
                object.__setattr__(record, "__dict__", record)
            return record
        for name in self.order:
            set_attribute(record, str(name), by_key[name])
        return record


def opened(thing: Any) -> tuple[Container, list[object]] | None:
    """The container and its items, or None for anything that mpiad does not look into."""
    kind = type(thing)
    if kind in _NEVER_CONTAINERS:
        return None
    if kind is list or kind is tuple:
        indices = range(len(thing))
        return Container(Sort.SEQUENCE, kind, indices, [f"[{n}]" for n in indices]), list(thing)
    if kind is dict:
        return _by_key(Sort.DICT, kind, thing, "[{!r}]")
    if isinstance(thing, tuple) and hasattr(kind, "_fields"):
        labels = [f".{name}" for name in kind._fields]
        return Container(Sort.NAMED_TUPLE, kind, kind._fields, labels), list(thing)
    flat, registered = jax.tree.flatten_with_path(thing, is_leaf=lambda part: part is not thing)
    if not flat or flat[0][0]:
        keys = [key_of(path[0]) for path, _ in flat]
        labels = [jax.tree_util.keystr(path) for path, _ in flat]
        container = Container(Sort.REGISTERED, kind, keys, labels, registered=registered)
        return container, [item for _, item in flat]
    if dataclasses.is_dataclass(kind) or isinstance(thing, SimpleNamespace | argparse.Namespace):
        return _by_key(Sort.RECORD, kind, attributes(thing), ".{}")
    if isinstance(thing, dict) and not isinstance(thing, OrderedDict | defaultdict):
        # A subclass can be made again only if its entries are all that it holds.
        state = None if hasattr(kind, "__slots__") else vars(thing)
        if state is thing or state == {}:
            sort = Sort.DICT_OF_ATTRIBUTES if state is thing else Sort.DICT
            return _by_key(sort, kind, dict(dict.items(thing)), "[{!r}]")
    return None


def attributes(record: object) -> dict[str, object]:
    """A record's attributes, without the cached properties, which a copy will compute again."""
    kind = type(record)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = dict.fromkeys([*(field.name for field in fields), *getattr(record, "__dict__", ())])
    return {
        name: getattr(record, name)
        for name in names
        if not isinstance(getattr(kind, name, None), functools.cached_property)
        and hasattr(record, name)
    }


def set_attribute(record: object, name: str, value: object) -> None:
    """Set an attribute, even of a frozen dataclass."""
    if dataclasses.is_dataclass(type(record)):
        object.__setattr__(record, name, value)
    else:
        setattr(record, name, value)


def mapped(function: Callable[[Any], object], thing: object) -> Any:
    """The thing with `function` applied to all that its containers hold.

    A container in which nothing changes is returned as it is, and so is one inside itself.
    """

    def walk(thing: object, around: tuple[int, ...]) -> object:
        if id(thing) in around:
            return thing
        try:
            found = opened(thing)
        except ValueError:  # JAX cannot sort the keys of a defaultdict.
            return thing
        if found is None:
            return function(thing)
        container, items = found
        new = [walk(item, (*around, id(thing))) for item in items]
        return thing if all(a is b for a, b in zip(new, items)) else container.holding(new)

    return walk(thing, ())


def copied(thing: object) -> Any:
    """The thing with copies of its NumPy arrays, which a run could overwrite."""
    return mapped(lambda x: np.array(x, order="K") if type(x) is np.ndarray else x, thing)


def _by_key(
    sort: Sort, kind: type, items: dict[Any, object], spelling: str
) -> tuple[Container, list[object]]:
    keys = list(items)
    with suppress(TypeError):
        keys = sorted(keys)
    labels = list(map(spelling.format, keys))
    return Container(sort, kind, keys, labels, tuple(items)), [items[key] for key in keys]


def key_of(step: object) -> Hashable:
    """The key, index or attribute's name in one step of a path of JAX's."""
    return next((getattr(step, a) for a in ("key", "idx", "name") if hasattr(step, a)), step)
