"""What instrumented code calls.

`instrument/rewriting.py` turns `a + b` into `__mpiad__.add(a, b, site)`, where `__mpiad__` is this
module and `site` indexes `sites.SITES`. Every hook performs the real operation, and with no
recording on it does no more. Where Python's syntax leaves no room for a call, as in `x[i] += 1`, a
hook returns a stand-in for `x`, whose special methods do the work.

This is the hottest code of a recording. So each hook settles its commonest cases in line before it
calls a handler, and the recording in progress is in globals, which `recording` and `paused` own.

While integers have a lineage, an operator goes to `integers` first, which calls it again with
`is_seen`.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from gc import get_count
from pathlib import Path, PurePath
from types import FrameType, FunctionType
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import (
    calls,
    foreign,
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
from mpiad.capture.instrument.rewriting import HOOKS, Pattern
from mpiad.capture.memory import lineage
from mpiad.capture.memory.lineage import MANY_DIGITS
from mpiad.capture.mpi.remote import windows
from mpiad.capture.numba import numba_calls
from mpiad.capture.numba.state import KernelState
from mpiad.capture.numpy.ufuncs import DIRECT, NUMERIC, compare, direct
from mpiad.capture.python import bitwise, integers, keys, patterns, text, threads
from mpiad.capture.session import Call, Session
from mpiad.compat import cpython
from mpiad.errors import Site
from mpiad.runtime.garbage import YOUNG_OBJECTS
from mpiad.trace.sites import SITES
from mpiad.trace.tape import Marker

T = TypeVar("T")

_SEQUENCES = frozenset({list, tuple, range})
_RECORDS = frozenset({np.recarray, np.record})
_MAY_HOLD_TEXT = frozenset({str, bytes, np.str_, tuple, list, dict, type(Path()), type(PurePath())})
_CONVERSIONS: dict[str, Callable[[object], str]] = {"s": str, "r": repr, "a": ascii}
_CALLERS_IN_A_LOOP_KEY = 8
_ON_NUMBERS = frozenset(map(id, (*numbers.FUNCTIONS, *numbers.DECISIONS, *numbers.CONVERSIONS)))
_ROUNDING = frozenset(map(id, integers.ROUNDING_FUNCTIONS))

_IDLE = sources.CodePatcher(None)

# The globals that each simulated rank needs its own of, with their values outside a recording.
PER_RANK = {"_session": None, "_numbers": None, "_patcher": _IDLE}
_session: Session | None = None
_numbers: Numbers | None = None  # Those of `_session`.
_patcher = _IDLE
# The open sessions in which integers have a lineage. The verifier's ranks record in turns.
_digits: set[Session] = set()

# For good: a closure that is made during a recording keeps its instrumented code.
cpython.add_builtin(HOOKS, sys.modules[__name__])


def current() -> Session | None:
    return _session


@contextmanager
def recording(session: Session, patcher: sources.CodePatcher) -> Iterator[None]:
    """Instrument the user's functions, and record what they do in the block into the session."""
    global _session, _numbers, _patcher
    try:
        functions, older_windows = census.take(patcher)
        windows.begin(session, older_windows)
        patcher.everything(functions)
        _session, _numbers, _patcher = session, session.numbers, patcher
        session.shadow.on_digits = partial(_digits.add, session)
        session.kept(KernelState).intercept = partial(calls.intercept, session, patcher)
        numba_calls.prepare(session, patcher)
        threads.begin(session)
        with patcher.loading_modules(_loading), interruptions.postponed():
            yield
        threads.end(session)
    finally:
        _session, _numbers, _patcher = None, None, _IDLE
        session.is_over = True
        # Both callbacks refer to the session, which only the collector could then free.
        session.shadow.on_digits = lambda: None
        session.kept(KernelState).intercept = lambda function, site: function
        _digits.discard(session)
        patcher.undo()


@contextmanager
def paused() -> Iterator[None]:
    """Nothing is recorded in the block, which may make a recording of its own."""
    global _session, _numbers, _patcher
    held = _session, _numbers, _patcher
    _session = _numbers = None
    try:
        yield
    finally:
        _session, _numbers, _patcher = held


def _loading(path: str) -> None:
    if _session is not None:
        text.loading(_session, path)


def _binary(name: str) -> Callable[[Any, Any, int], Any]:
    """Make the hook of an arithmetic operator or a comparison, by its name in `operator`."""
    real, operation = getattr(operator, name), numbers.OPERATORS.get(name)
    decides = name in operators.COMPARISONS or name.endswith("floordiv")
    ufunc = operators.BINARY[name] if operators.BINARY[name] in DIRECT else None
    comparison = operators.COMPARISONS.get(name)
    may_reuse = name in ("add", "sub", "mul", "truediv") and cpython.COUNTS_EVERY_REFERENCE
    in_place = f"i{name}" if may_reuse else None

    def hook(a: Any, b: Any, site: int, is_seen: bool = False) -> Any:
        if _digits and _session and not is_seen:
            again = partial(hook, a, b, site, True)
            return integers.operate(_session, name, again, (a, b), SITES[site])
        first, second = type(a), type(b)
        if _session is None or (first is int and second is int):
            return real(a, b)
        try:
            if first in REALS and second in REALS and _numbers:
                if decides:
                    return _numbers.decided(real, (a, b), site)
                if operation and _numbers.computed(operation, result := real(a, b), a, b, site):
                    return result
            # Reuse a temporary as NumPy would, if the hook's own reference did not prevent it.
            is_large = first is ndarray and a.nbytes >= SMALLEST_REUSED
            if (
                is_large
                and in_place
                and sys.getrefcount(a) == 2
                and operators.can_hold_result(a, b)
            ):
                return _OPERATORS[in_place](a, b, site, True)
            if ufunc and first in NUMERIC and second in NUMERIC:
                result = direct(_session, ufunc, real, SITES[site], a, b)
                if result is not None:
                    return result
            elif comparison and first is ndarray and second in NUMERIC:
                result = compare(_session, comparison, real, SITES[site], a, b)
                if result is not None:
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
        """The hook of `//` or `%`, whose result may carry a float's digits into an integer."""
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


def _on_text(session: Session, name: str, a: Any, b: object, site: Site) -> object:
    """Apply an operator whose left operand is text, or a container that may hold some."""
    result = operators.binary(session, name, a, b, site)
    if name in operators.COMPARISONS:
        lineage.decides(session, [a, b], site)
    if name in ("eq", "ne"):
        if result is (name == "eq"):
            keys.compared(session, a, b, site)
        return result
    if isinstance(a, tuple | list | dict):
        return result
    return text.operated(session, name, a, b, result)


def _bitwise(name: str) -> Callable[[object, object, int], object]:
    real = bitwise.BINARY[name]

    def hook(a: object, b: object, site: int) -> object:
        if _session is None or (type(a) is int and type(b) is int and not _digits):
            return real(a, b)
        return bitwise.apply(_session, name, (a, b), SITES[site])

    return hook


def invert(a: Any, site: int) -> object:
    return ~a if _session is None else bitwise.apply(_session, "invert", (a,), SITES[site])


def scaled(number: T, scale: object, is_reciprocal: bool, is_literal: bool, site: int) -> T:
    """Note a number that is about to be scaled, rounded at the site, and scaled back."""
    if _session is not None:
        known = number if is_literal else None
        integers.expect_step(_session, known, scale, is_reciprocal, SITES[site])
    return number


def _unary(name: str) -> Callable[[object, int], object]:
    real, operation = getattr(operator, name), numbers.OPERATORS.get(name)

    def hook(a: Any, site: int, is_seen: bool = False) -> object:
        if _digits and _session and not is_seen:
            return integers.operate(_session, name, partial(hook, a, site, True), (a,), SITES[site])
        if _numbers and operation and type(a) in REALS:
            result = real(a)
            if _numbers.computed(operation, result, a, a, site):
                return result
        return real(a) if _session is None else operators.unary(_session, name, a, SITES[site])

    return hook


_OPERATORS: dict[str, Callable[..., Any]] = {name: _binary(name) for name in operators.BINARY}
_OPERATORS |= {name: _bitwise(name) for name in bitwise.BINARY}
globals().update(_OPERATORS, neg=_unary("neg"), pos=_unary("pos"))


def call(function: Any, site: int) -> Any:
    """What the program is to call in the function's place."""
    if _session is None:
        return function
    if (
        type(function) is FunctionType
        and sources.is_instrumented(function)
        and not registry.is_registered(function)
    ):
        return function
    if _numbers and id(function) in _ON_NUMBERS:
        otherwise = partial(calls.intercept, _session, _patcher, function, SITES[site])
        called = _numbers.call(function, otherwise, site)
        if id(function) in _ROUNDING:
            return integers.rounding_numbers(_session, called, SITES[site])
        return called
    called = calls.intercept(_session, _patcher, function, SITES[site])
    return _session.on_call(function, called, SITES[site]) if _session.on_call else called


def truth(value: T, site: int) -> T:
    """Note a value that a branch is about to test."""
    if _numbers and type(value) in REALS:
        _numbers.decided(bool, (value,), site)
    elif _session is not None and type(value) not in (bool, np.bool_):
        operators.truth(_session, value, SITES[site])
    return value


def mask(value: T, operation: str, parts: int, key: Hashable, site: int) -> T:
    """Note a result that can do nothing but select, if it is a mask."""
    if _session is not None and _session.selectors:
        _session.selectors.made(value, operation, _in_this_frame(key), parts)
    return value


def part_of_a_mask(value: T, key: Hashable, number: int, site: int) -> T:
    if _session is not None and _session.selectors:
        _session.selectors.part(value, _in_this_frame(key), number)
    return value


def _in_this_frame(key: Hashable) -> Hashable:
    """An expression's key in the hook's caller, since other frames may be within it too."""
    return key, id(sys._getframe(2))


def selecting(value: T, site: int) -> T:
    if _session is not None and _session.selectors:
        _session.selectors.selecting(value, SITES[site])
    return value


def managed(manager: T, site: int) -> T:
    """Note the context manager of a `with`."""
    if _session is not None:
        foreign.meets(_session, manager)
    return manager


def pinned(value: T, site: int) -> T:
    """Note an operand of a comparison that no guard describes."""
    if _session is not None:
        operators.pin(_session, value, SITES[site])
        if isinstance(value, str | bytes | list | tuple):
            lineage.decides(_session, [value], SITES[site])
    return value


def contains(part: object, container: Any, site: int) -> bool:
    is_in = pinned(part, site) in pinned(container, site)
    if _session is not None:
        equals = partial(_OPERATORS["eq"], site=site)
        keys.contained(_session, container, part, is_in, equals, SITES[site])
    return is_in


def building(site: int) -> int:
    """Begin a set or a dict, whose keys will pass through `key` or `member`. `built` ends it."""
    return 0 if _session is None else keys.building(_session)


def key(thing: object, site: int) -> object:
    return thing if _session is None else keys.offered(_session, thing)


def member(thing: object, site: int) -> object:
    return key(pinned(thing, site), site)


def members(things: Iterable[object], site: int) -> list[object]:
    return [member(thing, site) for thing in things]


def built(start: int, container: Any, site: int) -> object:
    return container if _session is None else keys.built(_session, container, start)


def field(thing: object, conversion: str, spec: str, site: int) -> str:
    """Format one field of an f-string."""
    shown = format(_CONVERSIONS[conversion](thing) if conversion else thing, spec)
    return shown if _session is None else text.field(_session, thing, shown, spec)


def joined(parts: tuple[str, ...], site: int) -> str:
    return "".join(parts) if _session is None else text.joined(_session, "".join(parts), parts)


def subject(thing: T, site: int) -> T:
    """Note the subject of a `match` whose patterns compare values."""
    if _session is not None:
        keys.decides(_session, thing, SITES[site])
    return thing


def matched(thing: object, values: tuple[object, ...], site: int) -> None:
    """Note that a `case` has matched its subject, by comparing with these values."""
    if _session is not None:
        patterns.matched(_session, thing, values, partial(_OPERATORS["eq"], site=site), SITES[site])


def bound(thing: object, part: object, attribute: str, site: int) -> object:
    """The value for a name to which a `case` has bound a part of its subject."""
    if _session is None:
        return part
    return patterns.bound(_session, thing, part, attribute, SITES[site])


def unpack(value: object, pattern: Pattern, site: int) -> object:
    return value if _session is None else iteration.unpack(_session, value, pattern, SITES[site])


def entries(mapping: object, site: int) -> object:
    """What to unpack in place of the operand of `**`."""
    return mapping if _session is None else indexing.entries(_session, mapping, SITES[site])


def loop(iterable: object, pattern: Pattern, site: int) -> object:
    if _session is None:
        return iterable
    is_counted = type(iterable) is range
    return iteration.loop(_session, iterable, pattern, SITES[site], is_counted=is_counted)


def fixed_loop(iterable: object, pattern: Pattern, site: int) -> object:
    """Like `loop`, for a range of literals."""
    if _session is None:
        return iterable
    return iteration.loop(_session, iterable, pattern, SITES[site])


class entered:
    """A context manager whose `as` target unpacks."""

    def __init__(
        self, manager: AbstractContextManager[object], pattern: Pattern, site: int
    ) -> None:
        self.manager, self.pattern, self.site = manager, pattern, site

    def __enter__(self) -> object:
        return unpack(self.manager.__enter__(), self.pattern, self.site)

    def __exit__(self, *error: Any) -> bool | None:
        return self.manager.__exit__(*error)


def again(site: int) -> bool:
    """Mark an iteration of a `while` loop.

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


def at(container: Any, key: Any, site: int) -> object:
    """Read `container[key]`."""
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
        if buffer and _numbers:
            number = _numbers.read(container, buffer, key, site)
            if number is not None:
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


def item(container: object, site: int) -> object:
    """What to index in the container's place, where `at` cannot: in a store, or with a slice."""
    if _session is None or type(container) in _SEQUENCES:
        return container
    return _Subscripts(container, site)


def viewed(container: Any, site: int) -> Any:
    """Like `item`, for a read whose index has only slices and literal integers.

    A view of an array records nothing.
    """
    if _session is None:
        return container
    if type(container) is not ndarray or _digits:
        return _Subscripts(container, site)
    base = container.base
    is_direct = base is None or (type(base) is ndarray and base.base is None)
    if id(container if base is None else base) in _session.shadow.watched or not is_direct:
        _session.shadow.find(container)  # It may be an argument's other name.
    return container


def sliced(container: object, site: int) -> object:
    """Like `item`, for an index that starts with a slice, which a list must not take unseen."""
    return container if _session is None else _Subscripts(container, site)


def attribute(thing: object, site: int) -> object:
    """What to take an attribute of in the thing's place."""
    if _session is None:
        return thing
    shadow = _session.shadow
    is_watched = (
        id(thing) in shadow.scalars or id(thing) in shadow.tainted or type(thing) in _RECORDS
    )
    return _Attributes(thing, SITES[site]) if is_watched or properties.has_any(thing) else thing


def interior(thing: object, site: int) -> object:
    """Like `attribute`, for one such as `real` or `flat`, which leads into an array's memory."""
    is_array = _session is not None and isinstance(thing, np.ndarray)
    return _Attributes(thing, SITES[site]) if is_array else attribute(thing, site)


def updated_item(container: object, site: int) -> object:
    """Like `item`, for the target of an augmented assignment."""
    return container if _session is None else _UpdatedSubscripts(container, site)


def updated_attribute(thing: object, site: int) -> object:
    """Like `attribute`, for the target of an augmented assignment."""
    return thing if _session is None else _UpdatedAttributes(thing, site)


def _perform(
    handler: Callable[[Session, Call], object],
    real: Callable[..., object],
    site: Site,
    *args: object,
) -> object:
    """Call `real(*args)`, through its handler if a recording is on.

    A stand-in can outlive its recording, in a generator that is suspended within a statement.
    """
    if _session is None:
        return real(*args)
    _session.tape.site = site
    if _session.shadow.residuals and foreign.is_foreign(args[0]):
        return foreign.watched(_session, handler, _session, Call(real, args, {}, site))
    return handler(_session, Call(real, args, {}, site))


class _Subscripts:
    """Stands in for a container that is about to be indexed."""

    __slots__ = ("container", "site")

    def __init__(self, container: Any, site: int) -> None:
        self.container, self.site = container, site

    def __getitem__(self, key: Any) -> object:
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

    def __delitem__(self, key: object) -> None:
        del self.container[key]


class _Holder:
    """A stand-in with no attributes of its own, which could hide those of the real thing."""

    __slots__ = ("_held",)

    def __init__(self, *held: object) -> None:
        object.__setattr__(self, "_held", held)


def _held(holder: _Holder) -> Any:
    return object.__getattribute__(holder, "_held")


class _Attributes(_Holder):
    def __getattribute__(self, name: str) -> object:
        thing, site = _held(self)
        return _perform(indexing.get_attribute, getattr, site, thing, name)

    def __setattr__(self, name: str, value: object) -> None:
        thing, site = _held(self)
        _perform(indexing.set_attribute, setattr, site, thing, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_held(self)[0], name)


class _UpdatedSubscripts(_Subscripts):
    __slots__ = ()

    def __getitem__(self, key: object) -> "_Operand":
        return _Operand(at(self.container, key, self.site), self.site)


class _UpdatedAttributes(_Holder):
    def __getattribute__(self, name: str) -> "_Operand":
        thing, site = _held(self)
        return _Operand(getattr(interior(thing, site), name), site)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(interior(*_held(self)), name, value)


class _Operand:
    """The left side of an augmented assignment, or a link in a chain of comparisons."""

    __slots__ = ("site", "value")

    def __init__(self, value: object, site: int) -> None:
        self.value, self.site = value, site

    def __contains__(self, part: "_Operand") -> bool:
        return contains(part.value, self.value, self.site)


def _operand_method(hook: Callable[..., object]) -> Callable[[_Operand, object], object]:
    def method(self: _Operand, other: object) -> object:
        return hook(self.value, other.value if type(other) is _Operand else other, self.site)

    return method


for _name, _hook in _OPERATORS.items():
    setattr(_Operand, f"__{_name.rstrip('_')}__", _operand_method(_hook))

chained = _Operand


class term:
    """An operand of a long formula, and the operator before it.

    `<` applies that operator to the result so far.
    """

    __slots__ = ("name", "site", "value")

    def __init__(self, value: object, name: str, site: int) -> None:
        self.value, self.name, self.site = value, name, site

    def __lt__(self, following: "term") -> "term":
        following.value = _OPERATORS[following.name](self.value, following.value, following.site)
        return following


def total(last: term, site: int) -> object:
    """The result of a long formula."""
    return last.value
