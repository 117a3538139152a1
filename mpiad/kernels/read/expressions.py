"""The expressions of a function that is being inlined."""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, EnumType
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol

import numpy as np

from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import arrays, fields, functions, numbers
from mpiad.kernels.read.arrays import Lazy, NumberList, stored
from mpiad.kernels.read.building import FALSE, MIXED, FormBuilder, Names, constant
from mpiad.kernels.read.definitions import Tree
from mpiad.kernels.read.stencils import Relative

OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: np.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
# The function that stands for each attribute of an array.
_PROPERTIES = {
    "shape": np.shape,
    "size": np.size,
    "ndim": np.ndim,
    "T": np.transpose,
    "real": np.real,
    "imag": np.imag,
    "flat": np.flatiter,
}
_METHODS = {"astype", "fill", "flatten", "item", "sort"}  # No function of NumPy's does the same.


@dataclass
class Inner:
    """A function that is defined in a kernel, or a method with its owner."""

    call: Callable[..., object]


class Callees(Protocol):
    """What reading one function needs from the reader of the whole kernel."""

    builder: FormBuilder

    def value(self, thing: object) -> object: ...

    def call(self, function: object, /, *args: object, **kwargs: object) -> Any: ...


class Expressions:
    """Evaluates syntax trees to values, and adds the statements that this takes.

    `names` has the function's variables, and `outside` its globals and closure.
    """

    def __init__(self, reader: Callees, outside: Names, names: Names) -> None:
        self._reader, self._builder = reader, reader.builder
        self._outside, self.names = outside, names

    def _inner(self, tree: Tree) -> Inner:
        raise NotImplementedError

    def _collected(self, comprehension: ast.ListComp | ast.GeneratorExp) -> NumberList:
        raise NotImplementedError

    def _named(self, name: str) -> object:
        return self.names[name] if name in self.names else self._reader.value(self._outside[name])

    def _test(self, expression: ast.expr) -> Var:
        return numbers.truth(self._builder, self._value(expression))

    def _value(self, expression: ast.expr) -> Any:
        """Evaluate an expression. An array is stored."""
        return stored(self._builder, self._lazily(expression))

    def _values(
        self, expressions: Sequence[ast.expr], evaluate: Callable[[ast.expr], object]
    ) -> list[object]:
        """Evaluate several expressions in turn, and unpack the starred ones."""
        owners, written = self._builder.owners, self._builder.written
        found: list[object] = []
        for expression in expressions:
            start = len(written)
            pending = {owners.get(x) for y in found if isinstance(y, Lazy) for x in y.sources}
            found += (
                self._value(expression.value)
                if isinstance(expression, ast.Starred)
                else [evaluate(expression)]
            )
            # Whether numba computes the earlier array before the write depends on what it fuses.
            if (pending - {None}).intersection(written[start:]):
                raise Unknown("a call that writes to an array which the same expression reads")
        return found

    def _lazily(self, expression: ast.expr) -> object:
        """Evaluate an expression. An array may be a `Lazy`."""
        builder, call = self._builder, self._reader.call
        match expression:
            case ast.Constant(value):
                return self._reader.value(value)
            case ast.Name(name) if self.names.get(name) is not MIXED and (
                name in self.names or name in self._outside
            ):
                return self._named(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._values(items, self._value))
            case ast.ListComp() | ast.GeneratorExp():
                return self._collected(expression)
            case ast.Lambda():
                return self._inner(expression)
            case ast.BinOp(ast.List([item]), ast.Mult(), count):
                return NumberList(
                    call(np.full, call(max, self._value(count), constant(0)), self._value(item))
                )
            case ast.Slice(lower, upper, step):
                return slice(*(x and self._value(x) for x in (lower, upper, step)))
            case ast.Subscript(owner, key):
                return self._item(self._value(owner), self._value(key))
            case ast.Attribute(owner, name):
                return self._attribute(self._lazily(owner), name)
            case ast.UnaryOp(ast.Not(), operand):
                return call(operator.not_, self._test(operand))
            case ast.UnaryOp(symbol, operand):
                return call(OPERATORS[type(symbol)], self._lazily(operand))
            case ast.BinOp(a, symbol, b):
                left, right = self._values((a, b), self._lazily)
                return self._binary(OPERATORS[type(symbol)], left, right)
            case ast.Compare(first, symbols, others):
                return self._compared(self._lazily(first), symbols, others)
            case ast.BoolOp(symbol, [first, *others]):
                rest = ast.BoolOp(symbol, others) if len(others) > 1 else others[0]
                found = self._value(first)
                ways = [lambda: self._value(rest), lambda: found]
                if isinstance(symbol, ast.Or):
                    ways.reverse()
                return builder.choose(numbers.truth(builder, found), *ways)
            case ast.IfExp(test, a, b):
                return builder.choose(
                    self._test(test), lambda: self._value(a), lambda: self._value(b)
                )
            case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
                if (callee := self._value(function)) is print:
                    args = [x for x in args if not isinstance(x, ast.JoinedStr)]
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                return call(callee, *self._values(args, self._lazily), **named)
        raise Unknown(f"`{ast.unparse(expression)}`")

    def _binary(self, function: object, a: object, b: object) -> object:
        if function is operator.add and isinstance(a, tuple) and isinstance(b, tuple):
            return (*a, *b)
        return self._reader.call(function, a, b)

    def _compared(
        self, a: object, symbols: Sequence[ast.cmpop], others: Sequence[ast.expr]
    ) -> object:
        """A chain of comparisons that begins with `a`."""
        b = self._lazily(others[0])
        found = self._related(a, type(symbols[0]), b)
        if not symbols[1:]:
            return found
        return self._builder.choose(
            found, lambda: self._compared(b, symbols[1:], others[1:]), lambda: FALSE
        )

    def _related(self, a: object, kind: type, b: object) -> Any:
        """One comparison, whose operator has this class of syntax."""
        either = functools.partial(self._reader.call, operator.or_)
        both = functools.partial(self._reader.call, operator.and_)
        if kind in (ast.Is, ast.IsNot) and (a is None or b is None):
            return constant((a is b) == (kind is ast.Is))
        if kind in (ast.In, ast.NotIn) and isinstance(b, tuple):
            found = functools.reduce(either, (self._related(a, ast.Eq, item) for item in b), FALSE)
            return found if kind is ast.In else self._reader.call(operator.not_, found)
        if kind not in OPERATORS:
            raise Unknown("`in` or `is`")
        if isinstance(a, str | Enum | np.dtype) and isinstance(b, str | Enum | np.dtype | type):
            return constant(OPERATORS[kind](a, b))
        if (
            isinstance(a, tuple)
            and isinstance(b, tuple)
            and len(a) == len(b)
            and kind in (ast.Eq, ast.NotEq)
        ):
            return functools.reduce(
                both if kind is ast.Eq else either, map(self._related, a, [kind] * len(a), b)
            )
        return self._reader.call(OPERATORS[kind], a, b)

    def _item(self, owner: Any, key: object) -> object:
        if isinstance(owner, tuple):
            return functions.picked(self._builder, owner, key)
        if isinstance(owner, Relative):
            return owner.item(self._builder, key)
        if isinstance(owner, NumberList) and not isinstance(key, slice):
            owner = owner.array
        if not arrays.is_array(owner):
            raise Unknown(f"an item of a {type(owner).__name__}")
        return arrays.item(self._builder, owner, key)

    def _method(self, function: object, owner: object) -> Inner:
        return Inner(functools.partial(self._reader.call, function, owner))

    def _attribute(self, owner: object, name: str) -> object:
        if isinstance(owner, Var | Lazy):
            if name == "dtype":
                return owner.dtype
            if name in _PROPERTIES:
                return self._reader.call(_PROPERTIES[name], owner)
            return self._method(getattr(np.ndarray if name in _METHODS else np, name), owner)
        if isinstance(owner, SimpleNamespace):  # An instance of a jitclass.
            if (key := fields.key(owner, name)) in self.names:
                return self.names[key]
            if hasattr(owner, name):
                return getattr(owner, name)
            if name in owner.__numba__.jit_props:
                return self._reader.call(owner.__numba__.jit_props[name]["get"], owner)
            return self._method(owner.__numba__.jit_methods[name], owner)
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if not isinstance(owner, ModuleType | np.dtype | np.finfo | np.iinfo | Enum | EnumType):
            raise Unknown(f"`.{name}` of a {type(owner).__name__}")
        return self._reader.value(getattr(owner, name))
