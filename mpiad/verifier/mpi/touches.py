"""Which elements of which arrays a line of Python is about to read or write.

A file's source gives each line a list of events, in the order in which Python meets them. A `Touch`
is a name, an attribute or a subscript whose elements may be used. A `Pause` is a call, after which
nothing is known unless it is a plain function of NumPy's or Python's.

Events are evaluated in the line's frame without running any code of the program's. Whatever cannot
be evaluated so is passed over: a touch may go unseen, but none is made up.
"""

import array
import ast
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from mpiad.mpi_model import ByteRuns
from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS

_PICKLING = {
    name
    for name, method in (TRANSFER_METHODS | COLLECTIVE_METHODS).items()
    if method.is_pickled and method.parameters and method.parameters[0].endswith("obj")
}
_ON_BUFFERS = {name for name in TRANSFER_METHODS | COLLECTIVE_METHODS if not name.islower()}
_READING_BUILTINS = {abs, all, any, bool, bytes, complex, float, int, max, min, print, repr, sorted}
_READING_BUILTINS |= {format, round, str, sum}
_COMPLETING = "Wait", "Test", "wait", "test"
_HARMLESS_BUILTINS = {len, range, isinstance, list, tuple, zip, enumerate}
# Functions and methods of NumPy's that may return a view, or use only an array's shape and dtype.
_BLIND = {
    *("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "astype", "require"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "expand_dims", "squeeze", "view"),
    *("ravel", "reshape", "transpose", "moveaxis", "swapaxes", "flip", "flipud", "fliplr", "rot90"),
    *("split", "array_split", "hsplit", "vsplit", "diagonal", "real", "imag", "frombuffer", "fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "shape", "size", "ndim", "result_type"),
    *("shares_memory", "may_share_memory", "isscalar", "iscomplexobj", "isrealobj", "setflags"),
    *("as_strided", "sliding_window_view", "ndarray", "copyto", "nditer", "broadcast_arrays"),
}
_COPYING = {"array", "astype"}  # Unless they are given copy=.
_ARRAY_FIELDS = {"T", "real", "imag", "shape", "size", "ndim"}
_PLAIN = int, float, str, np.integer, np.bool_, type(None)
_OPERATORS: dict[type, Callable[[Any, Any], object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FAILURES = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError)

# Tests, each with the outcome that it must have for an event to happen.
Guards = tuple[tuple[ast.expr, bool], ...]
# What is done with an array as a whole: "nothing", "read", "iterate", "store" or "update". A call
# stands for passing it there, and a subscript for assigning it there.
Use = str | ast.Call | ast.Subscript


class Touch(NamedTuple):
    node: ast.expr
    use: Use
    guards: Guards


class Pause(NamedTuple):
    node: ast.Call
    guards: Guards


Event = Touch | Pause


@functools.lru_cache(maxsize=64)
def events_by_line(source: str) -> Mapping[int, Sequence[Event]]:
    """The events of each line that has a touch."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    lines: dict[int, list[Event]] = {}
    assigned: dict[int, set[str]] = {}  # So far on the line, so the frame has their old values.
    for event in _of_statements(tree.body, 0, ()):
        if isinstance(event, ast.Name):
            assigned.setdefault(event.lineno, set()).add(event.id)
        elif isinstance(event, Pause):
            lines.setdefault(event.node.func.end_lineno or 0, []).append(event)
        else:
            parts = event.node, *(test for test, _ in event.guards)
            names = {n.id for part in parts for n in ast.walk(part) if isinstance(n, ast.Name)}
            if names.isdisjoint(assigned.get(event.node.lineno, ())):
                lines.setdefault(event.node.lineno, []).append(event)
    return {n: found for n, found in lines.items() if any(isinstance(e, Touch) for e in found)}


def _of_statements(
    statements: Sequence[ast.stmt], header: int, guards: Guards | None
) -> Iterator[Event | ast.Name]:
    """A block's events. Those on its header's line have its guards, or are unknown if None."""
    for statement in statements:
        if statement.lineno != header:
            yield from _of_statement(statement, ())
        elif guards is not None:
            yield from _of_statement(statement, guards)
        if isinstance(statement, ast.Return | ast.Raise | ast.Break | ast.Continue):
            return


def _of_statement(node: ast.stmt, guards: Guards) -> Iterator[Event | ast.Name]:
    match node:
        case ast.Assign(targets, value):
            first = targets[0]
            use: Use = "iterate" if isinstance(first, ast.Tuple) else "nothing"
            yield from _of(value, first if isinstance(first, ast.Subscript) else use, guards)
            for target in targets:
                yield from _of(target, "store", guards)
        case ast.AugAssign(target, _, value):
            yield Touch(target, "read", guards)
            yield from _of(value, "read", guards)
            yield Touch(target, "update", guards)
            yield from [target] if isinstance(target, ast.Name) else ()
        case ast.If(test, body, orelse) | ast.While(test, body, orelse):
            yield from _of(test, "read", guards)
            yield from _of_statements(body, test.end_lineno or 0, ((test, True),))
            yield from _of_statements(orelse, 0, ())
        case ast.For(_, iterable, body, orelse):
            yield from _of(iterable, "iterate", guards)
            yield from _of_statements([*body], iterable.end_lineno or 0, None)
            yield from _of_statements(orelse, 0, ())
        case ast.Assert(test):
            yield from _of(test, "read", guards)
        case ast.Expr(ast.expr() as part) | ast.Return(ast.expr() as part):
            yield from _of(part, "nothing", guards)
        case ast.AnnAssign(target, _, ast.expr() as part):
            yield from _of(part, "nothing", guards)
            yield from _of(target, "store", guards)
        case _:
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                header = getattr(owner, "pattern", owner).lineno
                for field in ("body", "orelse", "finalbody"):
                    yield from _of_statements(getattr(owner, field, ()), header, None)


def _of(node: ast.expr, use: Use, guards: Guards) -> Iterator[Event | ast.Name]:
    """An expression's events, and the names that it assigns."""
    match node:
        case ast.Name(_, ast.Store()):
            yield node
        case ast.Name() | ast.Attribute():
            if use not in ("nothing", "store"):
                yield Touch(node, use, guards)
            if isinstance(node, ast.Attribute):
                yield from _of(node.value, "nothing", guards)
        case ast.Subscript(base, index):
            yield from _of(base, "nothing", guards)
            yield from _of(index, "read", guards)
            if use != "nothing" or not isinstance(index, ast.Slice):
                yield Touch(node, use, guards)
        case ast.Call(ast.Attribute(_, name), args, keywords) if name in _ON_BUFFERS:
            # `transfers` compares its buffers with those that are in use.
            for argument in (*args, *(keyword.value for keyword in keywords)):
                yield from _of(argument, "nothing", guards)
            yield Pause(node, guards)
        case ast.Call(function, args, keywords):
            if isinstance(function, ast.Attribute):
                is_of_arrays = hasattr(np.ndarray, function.attr)
                yield from _of(function.value, node if is_of_arrays else "nothing", guards)
            name = function.attr if isinstance(function, ast.Attribute) else ""
            passed: Use = "nothing" if name.startswith(_COMPLETING) else node
            for place, argument in enumerate(args):
                yield from _of(
                    argument, "read" if name in _PICKLING and not place else passed, guards
                )
            for keyword in keywords:
                yield from _of(keyword.value, "store" if keyword.arg == "out" else node, guards)
            yield Pause(node, guards)
        case ast.List(items) | ast.Tuple(items):
            is_passed_on = isinstance(use, ast.Call) or use == "store"
            for item in items:
                yield from _of(item, use if is_passed_on else "nothing", guards)
        case ast.IfExp(test, body, orelse):
            yield from _of(test, "read", guards)
            yield from _of(body, use, (*guards, (test, True)))
            yield from _of(orelse, use, (*guards, (test, False)))
        case ast.BoolOp(kind, values):
            for value in values:
                yield from _of(value, use if value is values[-1] else "read", guards)
                guards = (*guards, (value, isinstance(kind, ast.And)))
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
            yield from (event for side in (left, right) for event in _of(side, "nothing", guards))
        case ast.NamedExpr(target, value):
            yield from _of(value, use, guards)
            yield target
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            yield from _of(node.generators[0].iter, "iterate", guards)
            if any(isinstance(part, ast.Call) for part in ast.walk(node)):
                yield Pause(ast.copy_location(ast.Call(node, [], []), node), guards)
        case ast.Lambda():
            pass
        case _:
            is_computed = isinstance(
                node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.FormattedValue
            )
            for part in ast.iter_child_nodes(node):
                if isinstance(part, ast.expr):
                    yield from _of(part, "read" if is_computed else "nothing", guards)


class Selection(NamedTuple):
    """The elements of an array that an index selects."""

    array: np.ndarray
    key: Any
    is_store: bool

    def runs(self) -> ByteRuns | None:
        """The selected bytes, or None if the index is wrong."""
        try:
            if _is_basic(self.key):
                return _runs_of(self.array[_keeping_a_view(self.key)])
            starts = np.ravel(_addresses(self.array, self.array.ndim)[self.key])
        except _FAILURES:
            return None
        return ByteRuns.covering(starts, starts + self.array.itemsize)


class FrameValues:
    """Evaluates events in a frame. Its private methods raise one of `_FAILURES` if they cannot."""

    def __init__(self, frame: FrameType) -> None:
        self._namespaces = frame.f_locals, frame.f_globals, frame.f_builtins

    def lets_pass(self, pause: Pause) -> bool:
        """Whether the rest of the line is still known after a call."""
        try:
            if not self._holds(pause.guards):
                return True
            function = self._value(pause.node.func)
            return _is_numerical(function) or function in _READING_BUILTINS | _HARMLESS_BUILTINS
        except _FAILURES:
            return False

    def selection(self, touch: Touch) -> Selection | None:
        """The elements that a touch uses, if it is certain to use any."""
        try:
            return self._selection(touch) if self._holds(touch.guards) else None
        except _FAILURES:
            return None

    def _selection(self, touch: Touch) -> Selection | None:
        node, use = touch.node, touch.use
        base = _as_array(self._value(node.value)) if isinstance(node, ast.Subscript) else None
        key: Any = ...
        if base is not None and isinstance(node, ast.Subscript):
            key = self._value(node.slice)
        elif use == "store" and isinstance(getattr(node, "ctx", None), ast.Store):
            # An item of a list is replaced, and the array that it was stays as it is.
            return None
        elif (base := _as_array(self._value(node))) is None:
            return None
        if use in ("store", "update", "read") or not _is_basic(key):
            return Selection(base, key, use in ("store", "update"))
        dimensions = base[_keeping_a_view(key)].ndim
        is_element = not dimensions and key is not ...
        if is_element or (use == "iterate" and dimensions == 1) or self._reads(use):
            return Selection(base, key, False)
        return None

    def _reads(self, use: Use) -> bool:
        if isinstance(use, ast.Subscript):
            return isinstance(self._value(use.value), np.ndarray)
        if not isinstance(use, ast.Call):
            return False
        function = self._value(use.func)
        if not _is_numerical(function):
            return function in _READING_BUILTINS
        is_copied = function.__name__ in _COPYING and all(k.arg != "copy" for k in use.keywords)
        return is_copied or function.__name__ not in _BLIND

    def _holds(self, guards: Guards) -> bool:
        return all(bool(self._plain(test)) == outcome for test, outcome in guards)

    def _plain(self, node: ast.expr) -> Any:
        if not isinstance(value := self._value(node), _PLAIN):
            raise TypeError
        return value

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Name(name):
                for namespace in self._namespaces:
                    if name in namespace:
                        return namespace[name]
            case ast.Constant(value):
                return value
            case None:
                return None
            case ast.Attribute(base, name):
                owner = self._value(base)
                if type(owner) is np.ndarray and (name in _ARRAY_FIELDS or _is_method(name)):
                    return getattr(owner, name)
                return object.__getattribute__(owner, "__dict__")[name]
            case ast.Subscript(base, index):
                owner = self._value(base)
                if type(owner) in (list, tuple, dict, np.ndarray):
                    return owner[self._value(index)]
            case ast.Slice(lower, upper, step):
                return slice(self._value(lower), self._value(upper), self._value(step))
            case ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.List(items):
                return list(map(self._value, items))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._plain(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._plain(operand)
            case ast.BinOp(left, kind, right):
                return _OPERATORS[type(kind)](self._plain(left), self._plain(right))
            case ast.Compare(left, [test], [right]):
                return _OPERATORS[type(test)](self._plain(left), self._plain(right))
        raise LookupError


def _is_method(name: str) -> bool:
    return callable(getattr(np.ndarray, name, None))


def _is_numerical(function: object) -> bool:
    if isinstance(function, np.ufunc) or type(getattr(function, "__self__", None)) is np.ndarray:
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return callable(function) and package in ("numpy", "scipy", "math")


def _as_array(thing: object) -> np.ndarray | None:
    if type(thing) is np.ndarray:
        return thing
    if isinstance(thing, bytearray | array.array | memoryview):
        return np.asarray(memoryview(thing))
    return None


def _is_basic(key: object) -> bool:
    """Whether an index selects a view or one element."""
    parts = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(part, list | tuple | np.ndarray) for part in parts)


def _keeping_a_view(key: Any) -> Any:
    """An index that gives an array even for one element."""
    parts = key if isinstance(key, tuple) else (key,)
    return key if isinstance(key, str) or any(part is ... for part in parts) else (*parts, ...)


def _addresses(view: np.ndarray, dimensions: int) -> np.ndarray:
    """The address for each index along an array's first so many axes."""
    found = np.asarray(view.__array_interface__["data"][0], np.int64)
    for length, stride in zip(view.shape[:dimensions], view.strides):
        found = np.add.outer(found, np.arange(length) * stride)
    return found


def _runs_of(view: np.ndarray) -> ByteRuns:
    if not view.size:
        return ByteRuns.between(0, 0)
    dimensions, length = view.ndim, view.itemsize
    while dimensions and view.strides[dimensions - 1] == length:
        dimensions -= 1
        length *= view.shape[dimensions]
    starts = np.ravel(_addresses(view, dimensions))
    return ByteRuns.covering(starts, starts + length)
