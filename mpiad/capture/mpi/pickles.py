"""The arrays and numbers in a pickled object, by names that are the same in the copy."""

import collections
import dataclasses
import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from numpy import matrix, ndarray

from mpiad.capture.dispatch.packages import is_table
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin, word_dtype, words

# The way from an object to one of its parts. A count would not do: a hidden part may arrive as an
# array.
Path = tuple[Hashable, ...]
_Member = tuple[Hashable, object]  # One step of a path, and the part that it leads to.

_LARGEST_COPIED = 1 << 18  # Bytes.
_ARRAYS = frozenset({ndarray})
_ATOMS = (int, str, bool, type(None))  # Bytes may have been made from tracked data.
_PICKLING = (
    "__new__",
    "__reduce_ex__",
    "__reduce__",
    "__setstate__",
    "__getnewargs__",
    "__getnewargs_ex__",
)
# For each container, what else pickle calls to empty it and to fill the copy.
_MAPPING, _SEQUENCE = ("items", "__setitem__"), ("__iter__", "append", "extend")
_CONTAINERS: dict[type, tuple[str, ...]] = {
    collections.OrderedDict: _MAPPING,
    collections.defaultdict: _MAPPING,
    collections.Counter: (*_MAPPING, "__init__", "__iter__", "update"),
    collections.deque: _SEQUENCE,
    dict: _MAPPING,
    list: _SEQUENCE,
    tuple: ("__iter__",),
    types.SimpleNamespace: (),
    object: (),
}
_PICKLED_WITHOUT_ATTRIBUTES = (collections.defaultdict, collections.Counter)


def leaves(thing: object) -> dict[Path, Any]:
    """The inexact arrays, numbers and tables in an object that has arrived."""
    return take_apart(thing, has_arrived=True)[0]


def owning(thing: Any) -> Any:
    """An array that has arrived, or a sequence of them, with each moved to memory of its own.

    Unpickling leaves them in borrowed memory, where the recorder is slower and keeps them all.
    """
    kind = type(thing)
    if kind in (list, tuple) and _are_distinct_inexact_arrays(thing):
        return kind(map(owning, thing))
    is_short = kind is ndarray and thing.dtype in TRACKED_DTYPES and thing.nbytes <= _LARGEST_COPIED
    if is_short and thing.flags.writeable and origin(thing)[1] is not None:
        return thing.copy("K")
    return thing


def take_apart(thing: Any, has_arrived: bool = False) -> tuple[dict[Path, Any], list[object]]:
    """An object's inexact arrays, numbers and tables, and the parts that cannot be entered."""
    if type(thing) in (list, tuple) and _are_distinct_inexact_arrays(thing):
        return dict(zip(zip(range(len(thing))), thing)), []
    found: dict[Path, Any] = {}
    hidden: list[object] = []
    seen: dict[int, object] = {}  # It keeps them alive, so that no id is used again.
    pending: list[tuple[Path, Any]] = [((), thing)]
    while pending:
        path, thing = pending.pop()
        kind: Any = type(thing)
        if kind in SCALAR_TYPES:
            found[path] = thing
        elif kind not in _ATOMS and id(thing) not in seen:
            seen[id(thing)] = thing
            parts: list[_Member] = []
            if kind in (ndarray, matrix) and thing.dtype in TRACKED_DTYPES:
                found[path] = thing
            elif is_table(thing):
                found[(*path, "table")] = thing
            elif kind is ndarray and word_dtype(thing.dtype) is not None:
                found[path] = words(thing)
            elif kind is ndarray and thing.dtype == object:
                parts += enumerate(thing.flat)
            elif _is_pickled_as_it_is(kind):
                parts += _items(thing)
                hidden += dict.keys(thing) if isinstance(thing, dict) else ()
                is_builtin = kind in (dict, list, tuple)
                if not is_builtin and not isinstance(thing, _PICKLED_WITHOUT_ATTRIBUTES):
                    parts += _attributes(thing, has_arrived)
            else:
                hidden.append(thing)
            pending += [
                ((*path, step), part) for step, part in reversed(parts) if type(part) not in _ATOMS
            ]
    return found, hidden


def _are_distinct_inexact_arrays(things: Sequence[Any]) -> bool:
    are_arrays = _ARRAYS.issuperset(map(type, things))
    are_inexact = are_arrays and TRACKED_DTYPES.issuperset(map(attrgetter("dtype"), things))
    return are_inexact and len(set(map(id, things))) == len(things)


def _items(thing: object) -> Iterable[_Member]:
    """The items of a container.

    A dict's go by key where that can travel: a constructor may fill the copy in another order.
    """
    if isinstance(thing, dict):
        return _sorted(
            ((key,) if _is_atomic(key) else n, item) for n, (key, item) in enumerate(thing.items())
        )
    return enumerate(thing) if isinstance(thing, list | tuple | collections.deque) else ()


def _sorted(parts: Iterable[_Member]) -> list[_Member]:
    """Put parts in an order that both ends share, since their leaves replay on one channel."""
    return sorted(parts, key=lambda part: repr(part[0]))


def _is_atomic(key: object) -> bool:
    return type(key) in (*_ATOMS, bytes) or (type(key) is tuple and all(map(_is_atomic, key)))


def _attributes(thing: object, has_arrived: bool) -> list[_Member]:
    """The attributes that the copy gets, which a __getstate__ of the object's own may choose."""
    is_plain = has_arrived or (dataclasses.is_dataclass(thing) and hasattr(thing, "__slots__"))
    kind: Any = object if is_plain else type(thing)
    state = kind.__getstate__(thing)
    tables = state if isinstance(state, tuple) else (state,)  # The __dict__, and the slots.
    return _sorted(
        (str(name), value)
        for table in tables
        if isinstance(table, dict)
        for name, value in table.items()
    )


@functools.lru_cache(maxsize=1024)
def _is_pickled_as_it_is(kind: type) -> bool:
    """Whether no code of the class's own stands between the object's contents and the copy's."""
    restorer = getattr(kind, "__setstate__", None)
    if getattr(restorer, "__module__", None) in ("dataclasses", "scipy.sparse._coo"):
        return True
    base = next(base for base in _CONTAINERS if issubclass(kind, base))
    names = (*_PICKLING, *_CONTAINERS[base])
    if base is tuple:
        base = next((named for named in reversed(kind.__mro__) if "_fields" in vars(named)), tuple)
    return kind is not object and all(
        getattr(kind, name, None) is getattr(base, name, None) for name in names
    )
