"""What instrumented code calls.

Every hook performs the real operation, and with no recording on it does no more.

The last argument of each is the number of a site in `sites.SITES`. While integers have a lineage,
an operator goes to `integers` first, which calls it again with `is_seen`.
"""

import builtins
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from gc import get_count
from pathlib import Path, PurePath
from types import FrameType, FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import (
    calls,
    indexing,
    interruptions,
    iteration,
    numbers,
    operators,
    properties,
    registry,
)
from mpiad.capture.dispatch.numbers import FAILURES, FLOATS, REALS, Numbers
from mpiad.capture.dispatch.operators import SMALLEST_REUSED
from mpiad.capture.instrument import census, sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.lineage import MANY_DIGITS
from mpiad.capture.numba import numba_calls
from mpiad.capture.numpy.ufuncs import DIRECT, NUMERIC, direct
from mpiad.capture.python import bitwise, integers, keys, patterns, text, threads
from mpiad.capture.session import Call, Session
from mpiad.errors import Site
from mpiad.runtime.garbage import YOUNG_OBJECTS
from mpiad.runtime.mpi import MPI
from mpiad.trace.sites import SITES
from mpiad.trace.tape import Marker

_SEQUENCES = frozenset({list, tuple, range})
_RECORDS = frozenset({np.recarray, np.record})
_MAY_HOLD_TEXT = frozenset({str, bytes, np.str_, tuple, list, dict, type(Path()), type(PurePath())})
_CONVERSIONS: dict[str, Callable[[Any], str]] = {"s": str, "r": repr, "a": ascii}
_COUNTS_EVERY_REFERENCE = sys.version_info < (3, 14)
_CALLERS_IN_A_LOOP_KEY = 8
_ON_NUMBERS = frozenset(map(id, (*numbers.FUNCTIONS, *numbers.DECISIONS, *numbers.CONVERSIONS)))
_ROUNDING = frozenset(map(id, integers.ROUNDING_FUNCTIONS))

_session: Session | None = None
_numbers: Numbers | None = None
_swap: sources.CodePatcher = sources.CodePatcher(None)
# Those in which integers have a lineage. The verifier's ranks record in turns.
_digits: set[Session] = set()

# For good: a closure that is made during a recording keeps its instrumented code.
builtins.__mpiad__ = sys.modules[__name__]  # type: ignore[attr-defined]


def current() -> Session | None:
    return _session


@contextmanager
def recording(session: Session, swap: sources.CodePatcher) -> Iterator[None]:
    global _session, _numbers, _swap
    try:
        functions, windows = census.take(swap)
        session.log.windows = [window for window in windows if window is not MPI.WIN_NULL]
        swap.everything(functions)
        _session, _numbers, _swap = session, session.numbers, swap
        session.shadow.on_digits = partial(_digits.add, session)
        numba_calls.prepare(session, swap)
        threads.begin(session)
        with swap.loading_modules(_loading), interruptions.postponed():
            yield
        threads.end(session)
    finally:
        _session, _numbers, session.is_over = None, None, True
        session.shadow.on_digits = lambda: None
        _digits.discard(session)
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


def _loading(path: str) -> None:
    if _session is not None:
        text.loading(_session, path)


def _binary(name: str) -> Callable[[Any, Any, int], Any]:
    real, operation = getattr(operator, name), numbers.OPERATORS.get(name)
    decides = name in operators.COMPARISONS or name.endswith("floordiv")
    ufunc = operators.BINARY[name] if operators.BINARY[name] in DIRECT else None
    in_place = (
        f"i{name}" if name in ("add", "sub", "mul", "truediv") and _COUNTS_EVERY_REFERENCE else None
    )

    def hook(a: Any, b: Any, site: int, is_seen: bool = False) -> Any:
        if _digits and _session and not is_seen:
            return integers.operate(
                _session, name, partial(hook, a, b, site, True), (a, b), SITES[site]
            )
        first, second = type(a), type(b)
        if _session is None or (first is int and second is int):
            return real(a, b)
        try:
            if first in REALS and second in REALS and _numbers:
                if decides:
                    return _numbers.decided(real, (a, b), site)
                if operation and _numbers.computed(operation, result := real(a, b), a, b, site):
                    return result
            # Like NumPy, reuse a temporary. The hook's own reference to it would keep NumPy from
            # doing so.
            is_large = first is ndarray and a.nbytes >= SMALLEST_REUSED
            if (
                is_large
                and in_place
                and sys.getrefcount(a) == 2
                and operators.can_hold_result(a, b)
            ):
                return _OPERATORS[in_place](a, b, site, True)
            is_plain = ufunc and first in NUMERIC and second in NUMERIC
            if (
                is_plain
                and (result := direct(_session, ufunc, real, SITES[site], a, b)) is not None
            ):
                return result
            if first in _MAY_HOLD_TEXT:
                return _on_text(_session, name, a, b, SITES[site])
            return operators.binary(_session, name, a, b, SITES[site])
        except FAILURES:
            _session.depends_on([a, b], SITES[site])
            if twin := numba_calls.without_exceptions(_session, real, partial(call, site=site)):
                return twin(a, b)
            raise

    def dividing(a: Any, b: Any, site: int) -> Any:
        if _session is None or (type(a) is int and type(b) is int and not _digits):
            return real(a, b)
        if (
            type(a) in FLOATS
            and type(b) in FLOATS
            and -b < a / MANY_DIGITS < b
            and not _session.shadow.fine_lines
        ):
            return hook(a, b, site)
        return integers.rounded(_session, partial(hook, a, b, site), a, SITES[site], b)

    return dividing if name.endswith(("floordiv", "mod")) else hook


def _on_text(session: Session, name: str, a: Any, b: Any, site: Site) -> Any:
    result = operators.binary(session, name, a, b, site)
    if name in operators.COMPARISONS:
        lineage.decides(session, [a, b], site)
    if name in ("eq", "ne"):
        if result is (name == "eq"):
            keys.compared(session, a, b, site)
        return result
    return (
        result if isinstance(a, tuple | list | dict) else text.operated(session, name, a, b, result)
    )


def _bitwise(name: str) -> Callable[[Any, Any, int], Any]:
    real = bitwise.BINARY[name]

    def hook(a: Any, b: Any, site: int) -> Any:
        if _session is None or (type(a) is int and type(b) is int and not _digits):
            return real(a, b)
        return bitwise.apply(_session, name, (a, b), SITES[site])

    return hook


def invert(a: Any, site: int) -> Any:
    return ~a if _session is None else bitwise.apply(_session, "invert", (a,), SITES[site])


def scaled(number: Any, scale: Any, is_reciprocal: bool, is_literal: bool, site: int) -> Any:
    """A number that is about to be scaled, rounded at the site, and scaled back."""
    if _session is not None:
        integers.expect_step(
            _session, number if is_literal else None, scale, is_reciprocal, SITES[site]
        )
    return number


def _unary(name: str) -> Callable[[Any, int], Any]:
    real, operation = getattr(operator, name), numbers.OPERATORS.get(name)

    def hook(a: Any, site: int, is_seen: bool = False) -> Any:
        if _digits and _session and not is_seen:
            return integers.operate(_session, name, partial(hook, a, site, True), (a,), SITES[site])
        if (
            _numbers
            and operation
            and type(a) in REALS
            and _numbers.computed(operation, result := real(a), a, a, site)
        ):
            return result
        return real(a) if _session is None else operators.unary(_session, name, a, SITES[site])

    return hook


_OPERATORS: dict[str, Callable[..., Any]] = {name: _binary(name) for name in operators.BINARY}
_OPERATORS |= {name: _bitwise(name) for name in bitwise.BINARY}
globals().update(_OPERATORS, neg=_unary("neg"), pos=_unary("pos"))


def call(function: Any, site: int) -> Any:
    if _session is None:
        return function
    if (
        type(function) is FunctionType
        and sources.is_instrumented(function)
        and not registry.is_registered(function)
    ):
        return function
    if _numbers and id(function) in _ON_NUMBERS:
        called = _numbers.call(
            function, partial(calls.intercept, _session, _swap, function, SITES[site]), site
        )
        return (
            integers.rounding_numbers(_session, called, SITES[site])
            if id(function) in _ROUNDING
            else called
        )
    called = calls.intercept(_session, _swap, function, SITES[site])
    return _session.on_call(function, called, SITES[site]) if _session.on_call else called


def truth(value: Any, site: int) -> Any:
    if _numbers and type(value) in REALS:
        _numbers.decided(bool, (value,), site)
    elif _session is not None and type(value) not in (bool, np.bool_):
        operators.truth(_session, value, SITES[site])
    return value


def pinned(value: Any, site: int) -> Any:
    """An operand of a comparison that no guard describes."""
    if _session is not None:
        operators.pin(_session, value, SITES[site])
        if isinstance(value, str | bytes | list | tuple):
            lineage.decides(_session, [value], SITES[site])
    return value


def contains(part: Any, container: Any, site: int) -> bool:
    is_in = pinned(part, site) in pinned(container, site)
    if _session is not None:
        keys.contained(
            _session, container, part, is_in, partial(_OPERATORS["eq"], site=site), SITES[site]
        )
    return is_in


def building(site: int) -> int:
    """Before a display or a comprehension whose keys pass through `key` or `member`, and which goes
    to `built`.
    """
    return 0 if _session is None else keys.building(_session)


def key(thing: Any, site: int) -> Any:
    return thing if _session is None else keys.offered(_session, thing)


def member(thing: Any, site: int) -> Any:
    return key(pinned(thing, site), site)


def members(things: Any, site: int) -> list[Any]:
    return [member(thing, site) for thing in things]


def built(start: int, container: Any, site: int) -> Any:
    return container if _session is None else keys.built(_session, container, start)


def field(thing: Any, conversion: str, spec: str, site: int) -> str:
    """A part of an f-string."""
    shown = format(_CONVERSIONS[conversion](thing) if conversion else thing, spec)
    return shown if _session is None else text.field(_session, thing, shown, spec)


def joined(parts: tuple[str, ...], site: int) -> str:
    return "".join(parts) if _session is None else text.joined(_session, "".join(parts), parts)


def subject(thing: Any, site: int) -> Any:
    """That of a `match` whose patterns compare values."""
    if _session is not None:
        keys.decides(_session, thing, SITES[site])
    return thing


def matched(thing: Any, values: tuple[Any, ...], site: int) -> None:
    if _session is not None:
        patterns.matched(_session, thing, values, partial(_OPERATORS["eq"], site=site), SITES[site])


def bound(thing: Any, part: Any, attribute: str, site: int) -> Any:
    return (
        part if _session is None else patterns.bound(_session, thing, part, attribute, SITES[site])
    )


def unpack(value: Any, pattern: Any, site: int) -> Any:
    return value if _session is None else iteration.unpack(_session, value, pattern, SITES[site])


def entries(mapping: Any, site: int) -> Any:
    """The operand of `**`."""
    return mapping if _session is None else indexing.entries(_session, mapping, SITES[site])


def loop(iterable: Any, pattern: Any, site: int) -> Any:
    if _session is None:
        return iterable
    return iteration.loop(
        _session, iterable, pattern, SITES[site], is_counted=type(iterable) is range
    )


def fixed_loop(iterable: Any, pattern: Any, site: int) -> Any:
    """One over a range of literals."""
    return (
        iterable if _session is None else iteration.loop(_session, iterable, pattern, SITES[site])
    )


class entered:
    """A context manager whose `as` target unpacks."""

    def __init__(self, manager: Any, pattern: Any, site: int) -> None:
        self.manager, self.pattern, self.site = manager, pattern, site

    def __enter__(self) -> Any:
        return unpack(self.manager.__enter__(), self.pattern, self.site)

    def __exit__(self, *error: Any) -> Any:
        return self.manager.__exit__(*error)


def again(site: int) -> bool:
    """The head of a `while` loop.

    Its callers tell this run of the loop from one in another part of the program.
    """
    if _session is not None and (get_count()[0] > YOUNG_OBJECTS or interruptions.PENDING):
        interruptions.safe_point()
    if _session is not None and not (_session.tape.stretch and _session.tape.stretch.is_flat):
        callers: list[int] = [site]
        frame: FrameType | None = sys._getframe(1)
        while frame and (frame := frame.f_back) and len(callers) <= _CALLERS_IN_A_LOOP_KEY:
            callers.append(frame.f_lasti)
        _session.tape.mark(Marker(tuple(callers), is_counted=True))
    return True


def at(container: Any, key: Any, site: int) -> Any:
    """`container[key]`."""
    kind = type(container)
    if _session is None or kind in _SEQUENCES:
        return container[key]
    if kind is np.ndarray:
        if (buffer := _session.shadow.find(container)) is None and not _digits:
            return container[key]
        if type(key) is int and container.ndim > 1 and not _digits:
            return container[key]
        if (
            type(key) is ndarray
            and buffer
            and not _digits
            and container.dtype is buffer.cell_dtype
            and key.ndim
        ):
            _session.tape.site = SITES[site]
            return indexing.select(_session, container, buffer, key)
        if (
            buffer
            and _numbers
            and (number := _numbers.read(container, buffer, key, site)) is not None
        ):
            return number
        if not _digits and indexing.is_basic(key) and type(view := container[key]) is np.ndarray:
            return view
    elif kind is dict:
        is_plain = (
            type(key) in (str, int)
            and id(key) not in _session.shadow.derived
            and not _session.shadow.key_hashes
        )
        if is_plain or not keys.is_watched(_session, key):
            return container[key]
    elif kind is str:
        return text.item(_session, container, key)
    return _perform(indexing.get_item, operator.getitem, SITES[site], container, key)


def item(container: Any, site: int) -> Any:
    return (
        container if _session is None or type(container) in _SEQUENCES else _Items(container, site)
    )


def viewed(container: Any, site: int) -> Any:
    """For a read whose index has only slices and literal integers.

    A view of an array records nothing.
    """
    if _session is None:
        return container
    if type(container) is not ndarray or _digits:
        return _Items(container, site)
    base = container.base
    is_direct = base is None or (type(base) is ndarray and base.base is None)
    if id(container if base is None else base) in _session.shadow.watched or not is_direct:
        _session.shadow.find(container)  # It may be an argument's other name.
    return container


def sliced(container: Any, site: int) -> Any:
    return container if _session is None else _Items(container, site)


def attribute(thing: Any, site: int) -> Any:
    if _session is None:
        return thing
    shadow = _session.shadow
    is_watched = (
        id(thing) in shadow.scalars or id(thing) in shadow.tainted or type(thing) in _RECORDS
    )
    return _Attributes(thing, SITES[site]) if is_watched or properties.has_any(thing) else thing


def interior(thing: Any, site: int) -> Any:
    is_array = _session is not None and isinstance(thing, np.ndarray)
    return _Attributes(thing, SITES[site]) if is_array else attribute(thing, site)


def updated_item(container: Any, site: int) -> Any:
    return container if _session is None else _UpdatedItems(container, site)


def updated_attribute(thing: Any, site: int) -> Any:
    return thing if _session is None else _UpdatedAttributes(thing, site)


def _perform(
    handler: Callable[[Session, Call], Any], real: Callable[..., Any], site: Site, *args: Any
) -> Any:
    """A stand-in can outlive its recording, in a generator that is suspended in the middle of a
    statement.
    """
    if _session is None:
        return real(*args)
    _session.tape.site = site
    return handler(_session, Call(real, args, {}, site))


class _Items:
    __slots__ = ("container", "site")

    def __init__(self, container: Any, site: int) -> None:
        self.container, self.site = container, site

    def __getitem__(self, key: Any) -> Any:
        """For an index that has a slice in it."""
        if (
            type(self.container) is ndarray
            and not _digits
            and (type(key) is slice or indexing.is_basic(key))
        ):
            return viewed(self.container, self.site)[key]
        return at(self.container, key, self.site)

    def __setitem__(self, key: Any, value: Any) -> None:
        container = self.container
        if type(container) is dict and not (_session and keys.is_watched(_session, key)):
            container[key] = value
            return
        are_arrays = type(container) is ndarray is type(value)
        if (
            are_arrays
            and _session
            and indexing.store_in_view(_session, container, key, value, SITES[self.site])
        ):
            return
        is_number = type(container) is np.ndarray and (
            type(value) in FLOATS or (type(value) in REALS and not _digits)
        )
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

    def __contains__(self, part: "_Operand") -> bool:
        return contains(part.value, self.value, self.site)


def _operand_method(hook: Callable[[Any, Any, int], Any]) -> Callable[[_Operand, Any], Any]:
    return lambda self, other: hook(
        self.value, other.value if type(other) is _Operand else other, self.site
    )


for _name, _hook in _OPERATORS.items():
    setattr(_Operand, f"__{_name.rstrip('_')}__", _operand_method(_hook))

chained = _Operand


class term:
    """An operand of a long formula, and the operator before it.

    `<` applies that to the result so far.
    """

    __slots__ = ("name", "site", "value")

    def __init__(self, value: Any, name: str, site: int) -> None:
        self.value, self.name, self.site = value, name, site

    def __lt__(self, following: "term") -> "term":
        following.value = _OPERATORS[following.name](self.value, following.value, following.site)
        return following


def total(last: term, site: int) -> Any:
    return last.value
