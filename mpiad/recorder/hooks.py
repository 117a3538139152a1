"""What instrumented code calls. Every hook performs the real operation, and with no recording on it does no more.

The last argument of each is the number of a site in `sources.SITES`.
"""

import builtins
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from mpiad.errors import Site
from mpiad.recorder import calls, indexing, iteration, numbers, operators, properties, reach, registry, sources
from mpiad.recorder.numbers import FAILURES, REALS, Numbers
from mpiad.recorder.session import Call, Session
from mpiad.recorder.sources import SITES
from mpiad.recorder.tape import Marker
from mpiad.runtime.mpi import MPI

_PLAIN_CONTAINERS = frozenset({list, tuple, dict, str, range})
_COUNTS_EVERY_REFERENCE = sys.version_info < (3, 14)
_CALLERS_IN_A_LOOP_KEY = 8
_ON_NUMBERS = frozenset(map(id, (*numbers.FUNCTIONS, *numbers.DECISIONS, *numbers.CONVERSIONS)))

_session: Session | None = None
_numbers: Numbers | None = None
_swap: sources.Swap = sources.Swap(None)


def current() -> Session | None:
    return _session


@contextmanager
def recording(session: Session, swap: sources.Swap) -> Iterator[None]:
    global _session, _numbers, _swap
    # For good: a closure that is made during a recording keeps its instrumented code.
    builtins.__mpiad__ = sys.modules[__name__]  # type: ignore[attr-defined]
    try:
        functions, session.log.windows = reach.instances(FunctionType, MPI.Win)
        swap.everything(functions)
        _session, _numbers, _swap = session, session.numbers, swap
        sys.meta_path.insert(0, swap)
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not swap]
        _session, _numbers, session.is_over = None, None, True
        swap.undo()


@contextmanager
def paused() -> Iterator[None]:
    """Nothing is recorded in the block, which may make a recording of its own."""
    global _session, _numbers, _swap
    held, _session, _numbers = (_session, _numbers, _swap), None, None
    try:
        yield
    finally:
        _session, _numbers, _swap = held


def _binary(name: str) -> Callable[[Any, Any, int], Any]:
    real, operation = getattr(operator, name), numbers.OPERATORS.get(name)
    decides = name in operators.COMPARISONS or name.endswith("floordiv")
    in_place = f"i{name}" if name in ("add", "sub", "mul", "truediv") and _COUNTS_EVERY_REFERENCE else None

    def hook(a: Any, b: Any, site: int) -> Any:
        first, second = type(a), type(b)
        if _session is None or (first is int and second is int):
            return real(a, b)
        try:
            if first in REALS and second in REALS and _numbers:
                if decides:
                    return _numbers.decided(real, (a, b), site)
                if operation and _numbers.computed(operation, result := real(a, b), a, b, site):
                    return result
            # Like NumPy, reuse a temporary. The hook's own reference to it would keep NumPy from doing so.
            if in_place and first is np.ndarray and sys.getrefcount(a) == 2 and operators.can_hold_result(a, b):
                return operators.binary(_session, in_place, a, b, SITES[site])
            return operators.binary(_session, name, a, b, SITES[site])
        except FAILURES:
            _session.depends_on([a, b], SITES[site])
            raise

    return hook


def _unary(name: str) -> Callable[[Any, int], Any]:
    real, operation = getattr(operator, name), numbers.OPERATORS.get(name)

    def hook(a: Any, site: int) -> Any:
        if _numbers and operation and type(a) in REALS and _numbers.computed(operation, result := real(a), a, a, site):
            return result
        return real(a) if _session is None else operators.unary(_session, name, a, SITES[site])

    return hook


globals().update({name: _binary(name) for name in operators.BINARY}, neg=_unary("neg"), pos=_unary("pos"))


def call(function: Any, site: int) -> Any:
    if _session is None or (sources.is_instrumented(function) and not registry.is_registered(function)):
        return function
    if _numbers and id(function) in _ON_NUMBERS:
        return _numbers.call(function, partial(calls.intercept, _session, _swap, function, SITES[site]), site)
    return calls.intercept(_session, _swap, function, SITES[site])


def truth(value: Any, site: int) -> Any:
    if _numbers and type(value) in REALS:
        _numbers.decided(bool, (value,), site)
    elif _session is not None and type(value) not in (bool, np.bool_):
        operators.truth(_session, value, SITES[site])
    return value


def pinned(value: Any, site: int) -> Any:
    """An operand of `in`."""
    if _session is not None:
        operators.pin(_session, value, SITES[site])
    return value


def unpack(value: Any, pattern: Any, site: int) -> Any:
    return value if _session is None else iteration.unpack(_session, value, pattern, SITES[site])


def entries(mapping: Any, site: int) -> Any:
    """The operand of `**`."""
    return mapping if _session is None else indexing.entries(_session, mapping, SITES[site])


def loop(iterable: Any, pattern: Any, site: int) -> Any:
    if _session is None:
        return iterable
    return iteration.loop(_session, iterable, pattern, SITES[site], is_counted=type(iterable) is range)


def fixed_loop(iterable: Any, pattern: Any, site: int) -> Any:
    """One over a range of literals."""
    return iterable if _session is None else iteration.loop(_session, iterable, pattern, SITES[site])


class entered:
    """A context manager whose `as` target unpacks."""

    def __init__(self, manager: Any, pattern: Any, site: int) -> None:
        self.manager, self.pattern, self.site = manager, pattern, site

    def __enter__(self) -> Any:
        return unpack(self.manager.__enter__(), self.pattern, self.site)

    def __exit__(self, *error: Any) -> Any:
        return self.manager.__exit__(*error)


def again(site: int) -> bool:
    """The head of a `while` loop. Its callers tell this run of the loop from one in another part of the program."""
    if _session is not None and not (_session.tape.stretch and _session.tape.stretch.is_flat):
        key: list[int] = [site]
        frame: FrameType | None = sys._getframe(1)
        while frame and (frame := frame.f_back) and len(key) <= _CALLERS_IN_A_LOOP_KEY:
            key.append(frame.f_lasti)
        _session.tape.mark(Marker(tuple(key), is_counted=True))
    return True


def at(container: Any, key: Any, site: int) -> Any:
    """`container[key]`."""
    kind = type(container)
    if _session is None or kind in _PLAIN_CONTAINERS:
        return container[key]
    if kind is np.ndarray:
        if (buffer := _session.shadow.find(container)) is None:
            return container[key]
        if _numbers and (number := _numbers.read(container, buffer, key, site)) is not None:
            return number
    return _perform(indexing.get_item, operator.getitem, SITES[site], container, key)


def item(container: Any, site: int) -> Any:
    return container if _session is None or type(container) in _PLAIN_CONTAINERS else _Items(container, site)


def sliced(container: Any, site: int) -> Any:
    return container if _session is None else _Items(container, site)


def attribute(thing: Any, site: int) -> Any:
    if _session is None:
        return thing
    shadow = _session.shadow
    is_watched = id(thing) in shadow.scalars or id(thing) in shadow.tainted or type(thing) in (np.recarray, np.record)
    return _Attributes(thing, SITES[site]) if is_watched or properties.has_any(thing) else thing


def interior(thing: Any, site: int) -> Any:
    is_array = _session is not None and isinstance(thing, np.ndarray)
    return _Attributes(thing, SITES[site]) if is_array else attribute(thing, site)


def updated_item(container: Any, site: int) -> Any:
    return container if _session is None else _UpdatedItems(container, site)


def updated_attribute(thing: Any, site: int) -> Any:
    return thing if _session is None else _UpdatedAttributes(thing, site)


def _perform(handler: Callable[[Session, Call], Any], real: Callable[..., Any], site: Site, *args: Any) -> Any:
    """A stand-in can outlive its recording, in a generator that is suspended in the middle of a statement."""
    if _session is None:
        return real(*args)
    _session.tape.site = site
    return handler(_session, Call(real, args, {}, site))


class _Items:
    __slots__ = ("container", "site")

    def __init__(self, container: Any, site: int) -> None:
        self.container, self.site = container, site

    def __getitem__(self, key: Any) -> Any:
        return at(self.container, key, self.site)

    def __setitem__(self, key: Any, value: Any) -> None:
        container = self.container
        is_number = type(container) is np.ndarray and type(value) in REALS
        if not (is_number and _numbers and _numbers.write(container, key, value, self.site)):
            _perform(indexing.set_item, operator.setitem, SITES[self.site], container, key, value)

    def __delitem__(self, key: Any) -> None:
        del self.container[key]


class _Holder:
    """Has no attributes of its own that could hide those of the thing that it stands for."""

    __slots__ = ("_held",)

    def __init__(self, *held: Any) -> None:
        object.__setattr__(self, "_held", held)


def _held(holder: _Holder) -> Any:
    return object.__getattribute__(holder, "_held")


class _Attributes(_Holder):
    def __getattribute__(self, name: str) -> Any:
        thing, site = _held(self)
        return _perform(indexing.get_attribute, getattr, site, thing, name)

    def __setattr__(self, name: str, value: Any) -> None:
        thing, site = _held(self)
        _perform(indexing.set_attribute, setattr, site, thing, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_held(self)[0], name)


class _UpdatedItems(_Items):
    __slots__ = ()

    def __getitem__(self, key: Any) -> "_Operand":
        return _Operand(at(self.container, key, self.site), self.site)


class _UpdatedAttributes(_Holder):
    def __getattribute__(self, name: str) -> "_Operand":
        thing, site = _held(self)
        return _Operand(getattr(interior(thing, site), name), site)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(interior(*_held(self)), name, value)


class _Operand:
    """The left side of an augmented assignment, or a link in a chain of comparisons."""

    __slots__ = ("site", "value")

    def __init__(self, value: Any, site: int) -> None:
        self.value, self.site = value, site


def _operand_method(hook: Callable[[Any, Any, int], Any]) -> Callable[[_Operand, Any], Any]:
    return lambda self, other: hook(self.value, other.value if type(other) is _Operand else other, self.site)


for _name in operators.BINARY:
    setattr(_Operand, f"__{_name}__", _operand_method(globals()[_name]))

chained = _Operand
