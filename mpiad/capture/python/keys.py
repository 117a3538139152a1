"""Dicts, sets and caches whose keys hold tracked data: a number, or its bytes, text or hash.

A lookup compares values, so it may find an entry that an earlier call left, or that was stored for
another variable with an equal value. Then the program goes on with a result that has the wrong
derivative, or none. So on each hit the key is compared with the one that the entry was stored
under, by `sameness`. If they differ, the numbers in the entry are in doubt. If it has none, the hit
itself is refused. Either is an error only if one of the two keys is active.
"""

import functools
import operator
from collections import OrderedDict
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MappingView,
    Sequence,
    Set,
    ValuesView,
)
from gc import get_referents
from typing import Any, TypeVar

from numpy import ndarray

from mpiad.capture.decisions.statements import Role, role_of
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.sameness import are_same
from mpiad.capture.session import Call, Handler, Session
from mpiad.errors import Site

T = TypeVar("T")
Equal = Callable[[object, object], object]  # Records that two things were found equal.

_FIX = (
    "Empty the cache at the start of the function, and key it by an index, "
    "or by mpiad.constant(...) if it only logs."
)
_FOUND = (
    "it was found under a key that holds active data, "
    "but was stored in an earlier call or for another variable\n"
    f"with an equal value, so it has the wrong derivative.\n{_FIX}"
)
_MATCHED = (
    "A key that holds active data matches one from an earlier call, "
    "or from another variable with an equal value.\n"
    f"What was kept for that key has the wrong derivative.\n{_FIX}"
)
_MERGED = (
    "it comes from a dict or a set that has merged active keys, "
    "which are equal here and have different derivatives.\n"
    "Keep the numbers in a list or an array."
)
_ABSENT = object()
_SIMPLE = frozenset({int, str, bytes, bool, type(None), *SCALAR_TYPES})


class _Record:
    """What is known of one container, beyond the keys that it holds."""

    def __init__(self, container: object) -> None:
        self.container = container  # So that no other takes its identity.
        # The key that each entry was last stored under, if it holds another.
        self.latest: dict[Hashable, object] = {}
        self.merged: Lineage | None = None  # How the equal keys that it has merged differ.
        # The numbers in the keys that have merged since its length was last taken.
        self.pairs: list[tuple[object, object]] = []


class _Containers:
    """What one recording knows of the dicts, sets and caches with tracked keys."""

    def __init__(self) -> None:
        self.records: dict[int, _Record] = {}
        self.doubts: dict[int, tuple[object, Lineage]] = {}  # For each entry that is in doubt, why.
        self.refusals: dict[Site, Lineage] = {}
        self.offered: list[object] = []  # The keys for the dicts and sets that are being built.

    def record(self, container: object) -> _Record:
        if id(container) not in self.records:
            self.records[id(container)] = _Record(container)
        return self.records[id(container)]


class _SpyKey:
    """Stands in for a key in a lookup, and learns which equal key the container holds."""

    __array_ufunc__ = None  # So that NumPy's numbers leave the comparison to it.

    def __init__(self, key: object) -> None:
        self.key = key
        self.held: object = _ABSENT

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if is_equal := bool(other is self.key or other == self.key):
            self.held = other
        return is_equal


def _made_from(session: Session, part: Any) -> Lineage | None:
    """The lineage of a part of a key, other than a tuple.

    A word that was cut from a text with numbers has none.
    """
    if type(part) in _SIMPLE or lineage.is_integer(part) or isinstance(part, ndarray):
        found = lineage.of_one(session.shadow, part)
        return None if found and type(part) is str and not any(map(str.isdigit, part)) else found
    if type(part).__eq__ is object.__eq__ or callable(part):  # It is compared by identity.
        return None
    return lineage.of(session, [part])


def _lineage(session: Session, part: object) -> Lineage | None:
    """The lineage of a part of a key, unless the part is the same for all arguments nearby."""
    found = _made_from(session, part)
    return None if found and found.is_coarse else found


def is_watched(session: Session, key: object) -> bool:
    """Whether the key holds tracked data, or may find the entry of one that does."""
    shadow = session.shadow
    for part in key if type(key) is tuple else (key,):
        if type(part) not in (int, str) or id(part) in shadow.derived:
            for leaf in _parts(part):
                if _made_from(session, leaf):
                    return True
    try:
        return bool(shadow.key_hashes) and hash(key) in shadow.key_hashes
    except TypeError:
        return False


def decides(session: Session, key: object, site: Site) -> None:
    """Note that the program's path depends on the key, in a way that no guard describes."""
    if not session.keeps_guards:
        return
    if found := lineage.joined([_made_from(session, part) for part in _parts(key)]):
        session.tape.site = site
        session.unguardable([lineage.value(session, found)])


def _differences(
    session: Session, a: object, b: object, with_floats: bool = True
) -> Iterator[Lineage]:
    """The tracked parts of two equal keys that are not the same."""
    if a is b:
        return
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        for x, y in zip(a, b):
            yield from _differences(session, x, y, with_floats)
    elif isinstance(a, dict) and isinstance(b, dict):
        for name in a.keys() & b.keys():
            yield from _differences(session, a[name], b[name], with_floats)
    elif with_floats or isinstance(a, lineage.TEXT) or lineage.is_integer(a):
        first, second = _lineage(session, a), _lineage(session, b)
        if not (first and second and are_same(session, first, second)):
            yield from filter(None, (first, second))


def _held(session: Session, container: Any, key: object) -> object:
    """The key that the container's entry for this one was stored under.

    `_ABSENT` if it is none of this recording's.
    """
    record = session.kept(_Containers).records.get(id(container))
    if record and key in record.latest:
        return record.latest[key]
    base = next((kind for kind in (dict, set, frozenset) if isinstance(container, kind)), None)
    if base is None:
        return _ABSENT
    spy = _SpyKey(key)
    try:
        base.__contains__(container, spy)  # type: ignore[operator]
    except AttributeError:  # The key's class compares itself only with its own kind.
        return _equal_item(container, key)
    return spy.held


def _equal_item(items: Iterable[object], key: object) -> object:
    return next((item for item in items if item is key or item == key), _ABSENT)


def _mismatch(session: Session, key: object, held: object) -> list[Lineage]:
    """The tracked parts in which a key may differ from the one that its entry was stored under."""
    if held is not _ABSENT:
        return list(_differences(session, key, held))
    return [found for part in _parts(key) if (found := _lineage(session, part))]


def _parts(key: object) -> Iterator[object]:
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, tuple):
            yield from _parts(part)
        else:
            yield part


def stored(session: Session, container: object, key: object) -> None:
    """Note that an entry has been stored under a key that is watched."""
    session.shadow.key_hashes.add(hash(key))
    if (held := _held(session, container, key)) is key:
        return
    record = session.kept(_Containers).record(container)
    record.latest[key] = key
    if held is not _ABSENT and (differences := list(_differences(session, key, held))):
        record.merged = record.merged or Lineage([])
        record.merged.parts += differences
        pairs = zip(_parts(key), _parts(held))
        record.pairs += [pair for pair in pairs if type(pair[0]) in SCALAR_TYPES]


def _distrust(session: Session, entry: object, differences: list[Lineage], site: Site) -> None:
    """Put the entry of a hit in doubt, if the keys differ. It is None for a container of keys."""
    if not differences:
        return
    state = session.kept(_Containers)
    data = _data(entry)
    session.tape.site = site
    if not data:
        if site not in state.refusals:
            state.refusals[site] = Lineage([])
            if role_of(site) is not Role.REPORTS:
                session.tape.refuse(lineage.value(session, state.refusals[site]), _MATCHED)
        state.refusals[site].parts += differences
    for thing in data:
        if id(thing) not in state.doubts:
            state.doubts[id(thing)] = thing, Lineage([])
            lineage.doubt(session, thing, state.doubts[id(thing)][1], _FOUND)
        state.doubts[id(thing)][1].parts += differences


def _data(entry: object) -> list[object]:
    """The floats and arrays of an entry that has only those and labels.

    Another object could hide what it holds.
    """
    parts = list(lineage.exposed(list(entry.values()) if type(entry) is dict else [entry]))
    is_plain = all(lineage.is_inexact(part) or isinstance(part, int | str | None) for part in parts)
    return list(filter(lineage.is_inexact, parts)) if is_plain else []


def compared(session: Session, a: object, b: object, site: Site) -> None:
    """Note that `a == b` has held. Floats are left to the guard on the comparison."""
    _distrust(session, None, list(_differences(session, a, b, with_floats=False)), site)


def get(session: Session, container: Any, key: object, site: Site, lookup: Callable[[], T]) -> T:
    """Call `lookup()`, which may also add or remove the entry."""
    if not is_watched(session, key):
        return lookup()
    decides(session, key, site)
    is_hit = key in container
    differences = _mismatch(session, key, _held(session, container, key)) if is_hit else []
    entry = lookup()
    _distrust(session, entry, differences, site)
    if not is_hit and key in container:
        stored(session, container, key)
    return entry


def contained(
    session: Session, container: Any, key: object, is_in: bool, equal: Equal, site: Site
) -> None:
    """Note the outcome of a test with `in`.

    A test among plain numbers, such as output times, is a comparison for `equal` to record.
    """
    if isinstance(container, ndarray) and is_in and session.touches(container, key):
        equal(container, key)
    if isinstance(container, (*lineage.TEXT, range, ndarray)):
        return
    if is_tracked := is_watched(session, key):
        decides(session, key, site)
    if not is_in or not (is_tracked or isinstance(key, int | float | tuple)):
        return
    container = _owner(container) if isinstance(container, KeysView) else container
    if isinstance(container, Sequence | ValuesView):
        held = _equal_item(container, key)
    elif is_tracked and isinstance(container, Mapping | Set):
        held = _held(session, container, key)
    else:
        return
    if isinstance(container, Mapping):
        _distrust(session, container[key], _mismatch(session, key, held), site)
    elif not is_tracked or (type(key) in SCALAR_TYPES and held is not _ABSENT):
        if session.touches(held, key):
            equal(held, key)
    else:
        _distrust(session, None, _mismatch(session, key, held), site)


def _owner(view: object) -> object:
    return next((thing for thing in get_referents(view) if isinstance(thing, Mapping)), view)


def offered(session: Session, key: T) -> T:
    """Note a key for a dict or a set that is about to be `built`."""
    if is_watched(session, key) and isinstance(key, Hashable):
        session.shadow.key_hashes.add(hash(key))
        session.kept(_Containers).offered.append(key)
    return key


def building(session: Session) -> int:
    """Begin a dict or a set. The result is for `built`."""
    return len(session.kept(_Containers).offered)


def built(session: Session, container: Any, start: int) -> Any:
    """Note that the container has got the keys offered since `building` gave `start`."""
    pending = session.kept(_Containers).offered
    for key in pending[start:]:
        if key in container:
            stored(session, container, key)
    del pending[start:]
    return container


def merged(session: Session, container: Any, site: Site) -> Iterator[object] | None:
    """The items of a dict, a view of one or a set, if it has merged keys that are not the same."""
    owner = _owner(container) if isinstance(container, MappingView) else container
    record = session.kept(_Containers).records.get(id(owner))
    if not record or not (causes := record.merged):
        return None

    def doubted(item: object) -> object:
        if type(item) is tuple:
            return tuple(map(doubted, item))
        if type(item) in SCALAR_TYPES:
            return lineage.doubt_copy(session, item, causes, _MERGED)
        return item

    def items() -> Iterator[object]:
        for item in container:
            session.tape.site = site
            yield doubted(item)

    return items()


def counted(session: Session, container: object) -> list[tuple[object, object]]:
    """The pairs of numbers that have to be equal for the container's length to be what it is."""
    if not (record := session.kept(_Containers).records.get(id(container))):
        return []
    pairs, record.pairs = record.pairs, []
    return pairs


def cached(session: Session, call: Call) -> object:
    """The handler of a `functools` cache around a function of the user's."""
    cache: Any = call.function
    key = (*call.args, *call.kwargs.items())
    if not is_watched(session, key):
        return call.run()
    decides(session, key, call.site)
    misses = cache.cache_info().misses
    result = call.run()
    if cache.cache_info().misses == misses:
        _distrust(session, result, _mismatch(session, key, _held(session, cache, key)), call.site)
    else:
        session.shadow.key_hashes.add(hash(key))
        session.kept(_Containers).record(cache).latest[key] = key
    return result


def _hash(session: Session, call: Call) -> object:
    result = call.run()
    made_from = lineage.joined([_lineage(session, part) for part in _parts(call.args[0])], "hash")
    if not made_from:
        return result
    session.depends_on(call.args, call.site)
    made_from.is_digest = True
    return lineage.pass_on(session, result, made_from, to_small_integers=True)


def _lookup(session: Session, call: Call) -> object:
    if not call.args[1:]:
        return call.run()
    return get(session, call.args[0], call.args[1], call.site, call.run)


def found_equal(session: Session, site: Site, a: object, b: object) -> None:
    """Note an equality for `contained`, where there is no hook to record the comparison."""
    _distrust(session, None, list(_differences(session, a, b)), site)


def _contains(session: Session, call: Call) -> object:
    result = call.run()
    equal = functools.partial(found_equal, session, call.site)
    contained(session, call.args[0], call.args[1], result, equal, call.site)
    return result


def _store(session: Session, call: Call) -> None:
    call.run()
    if is_watched(session, call.args[1]):
        stored(session, call.args[0], call.args[1])


# They run as they are in any thread.
HANDLERS: dict[object, Handler] = {
    **dict.fromkeys((dict.get, dict.pop, dict.setdefault, dict.__getitem__), _lookup),
    **dict.fromkeys((OrderedDict.pop, OrderedDict.setdefault), _lookup),
    **dict.fromkeys(
        (dict.__contains__, set.__contains__, frozenset.__contains__, operator.contains), _contains
    ),
    **dict.fromkeys((dict.__setitem__, OrderedDict.__setitem__), _store),
    hash: _hash,
}
