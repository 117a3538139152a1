"""From the syntax tree of a kernel to its form.

A jump sets flags, which are variables like any other, and what it would skip goes into a branch on them.
"""

import ast
import builtins
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, EnumType
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.core import ir

from mpiad.errors import Site
from mpiad.kernels import arrays, functions, library, numbers, signatures
from mpiad.kernels.arrays import stored
from mpiad.kernels.building import FALSE, MIXED, TRUE, Builder, Names, constant, like
from mpiad.kernels.form import Unknown, Var
from mpiad.runtime.mpi import MPI

_SKIPS, _BREAKS, _RETURNS, _RESULT = "$skips", "$breaks", "$returns", "$result"
_JUMPS = {ast.Continue: (_SKIPS,), ast.Break: (_SKIPS, _BREAKS), ast.Return: (_SKIPS, _BREAKS, _RETURNS)}
_NAMES = "Add Sub Mult Div FloorDiv Mod Pow LShift RShift BitAnd BitOr BitXor Lt LtE Gt GtE Eq NotEq USub UAdd Invert"
_OPERATORS = {getattr(ast, name): f for name, f in zip(_NAMES.split(), numbers.OPERATORS)} | {ast.MatMult: np.matmul}
_PROPERTIES = {"shape": np.shape, "size": np.size, "ndim": np.ndim, "T": np.transpose, "real": np.real, "imag": np.imag}
_DEEPEST = 40
MESSAGES = {"send", "recv", "sendrecv", "isend", "irecv", "wait", "waitall", "barrier", "bcast", "allreduce", "reduce"}
MESSAGES |= {"scatter", "gather", "allgather"}


@dataclass
class _Method:
    function: Any
    owner: Any


class Reader:
    def __init__(self) -> None:
        self.builder = Builder()
        self.outside: dict[int, tuple[Var, np.ndarray]] = {}  # The global arrays, which become parameters.
        self._depth = 0

    def value(self, thing: Any) -> Any:
        """For an object from outside the function."""
        if isinstance(thing, bool | int | float | complex | np.number | np.bool_) and not isinstance(thing, Enum):
            return constant(thing)
        if isinstance(thing, tuple):
            return like(thing, map(self.value, thing))
        if not isinstance(thing, np.ndarray):
            return thing
        if thing.dtype.kind not in "biufc":
            raise Unknown(f"an array of {thing.dtype}")
        if id(thing) not in self.outside:
            copy = np.array(thing, order="C")
            array = self.builder.variable(numba.typeof(copy), "table")
            self.outside[id(thing)], self.builder.owners[array] = (array, copy), array
        return self.outside[id(thing)][0]

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        builder = self.builder
        if isinstance(function, _Method):
            return self.call(function.function, function.owner, *args, **kwargs)
        if isinstance(function, np.ufunc) and len(args) + ("out" in kwargs) > function.nin:
            out = kwargs.pop("out", args[-1])
            arrays.assign(builder, out, ..., self.call(function, *args[: function.nin], **kwargs))
            return out
        if str(getattr(function, "__module__", "")).startswith("numba_mpi."):
            return self._message(getattr(function, "py_func", function), *args, **kwargs)
        if signatures.is_compiled(function):
            return signatures.call(builder, self._inlined, function, args, kwargs)
        if isinstance(function, FunctionType) and function.__module__ == library.__name__:
            return self._inlined(function, None, *args, **kwargs)
        if function in library.FUNCTIONS:
            return self._inlined(library.FUNCTIONS[function], None, *args, **kwargs)
        if handler := functions.FUNCTIONS.get(function):
            return handler(builder, *args, **kwargs)
        if (dtype := numbers.dtype_of(function)) is not None and len(args) == 1:
            return numbers.cast(builder, args[0], dtype)
        if numbers.is_elementwise(function) and not kwargs:
            return arrays.elementwise(builder, function, *args)
        if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_make"):
            return function(*(stored(builder, x) for x in args), **{k: stored(builder, x) for k, x in kwargs.items()})
        raise Unknown(getattr(function, "__name__", f"a call of a {type(function).__name__}"))

    def _message(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        if (name := function.__name__) in ("rank", "size"):
            return constant(np.intc(getattr(MPI.COMM_WORLD, name)))
        if name not in MESSAGES:
            raise Unknown(f"numba_mpi.{name}")
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = tuple(self.value(stored(self.builder, x)) for x in bound.arguments.values())
        request, status = self.builder.send(name, given, posts=name in ("isend", "irecv")), constant(np.intc(0))
        return (status, request) if request else status

    def _inlined(self, function: FunctionType, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth > _DEEPEST:
            raise Unknown("recursion")
        builder, bound = self.builder, inspect.signature(function).bind(*args, **kwargs)
        given = {name: stored(builder, x) for name, x in bound.arguments.items()}
        bound.apply_defaults()
        names = {name: given[name] if name in given else self.value(x) for name, x in bound.arguments.items()}
        outer, self._depth = (builder.site, builder.hint), self._depth + 1
        frame = _Frame(self, function, compiled, names | dict.fromkeys(_JUMPS[ast.Return], FALSE))
        frame.read(_definition(function).body)
        (builder.site, builder.hint), self._depth = outer, self._depth - 1
        if (result := frame.names.get(_RESULT)) is MIXED:
            raise Unknown("results with no common type")
        return result


def _definition(function: FunctionType) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        (tree,) = ast.parse(textwrap.dedent("".join(lines))).body
    except (OSError, SyntaxError, ValueError):
        tree = None
    if not isinstance(tree, ast.FunctionDef) or tree.name != function.__code__.co_name:
        raise Unknown("a lambda, or a function whose source is missing")
    return ast.increment_lineno(tree, first - 1)


def _jumps(statements: Sequence[ast.stmt]) -> bool:
    """Whether they always end with a jump."""
    last = statements[-1] if statements else None
    return type(last) in _JUMPS or (isinstance(last, ast.If) and _jumps(last.body) and _jumps(last.orelse))


def _frozen(compiled: Any) -> Names:
    """The globals as numba saw them. Code from its cache on disk does not say."""
    blocks = getattr(getattr(compiled, "type_annotation", None), "blocks", {})
    values = (statement.value for block in blocks.values() for statement in block.find_insts(ir.Assign))
    return {x.name: x.value for x in values if isinstance(x, ir.Global | ir.FreeVar)}


class _Frame:
    """One call that is being inlined."""

    def __init__(self, reader: Reader, function: FunctionType, compiled: Any, names: Names) -> None:
        self._reader, self._builder, self._function, self.names = reader, reader.builder, function, names
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        self._outside = vars(builtins) | function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        numeric = int | float | complex | np.generic | tuple | np.ndarray
        self._outside |= {name: x for name, x in _frozen(compiled).items() if isinstance(x, numeric)}

    def read(self, statements: Sequence[ast.stmt]) -> None:
        for number, statement in enumerate(statements):
            rest = statements[number + 1 :]
            if self._function.__module__ != library.__name__:
                self._builder.site = Site(self._function.__code__.co_filename, statement.lineno)
            self._builder.hint = "t"
            if isinstance(statement, ast.If) and (_jumps(statement.body) or _jumps(statement.orelse)):
                arms = (arm if _jumps(arm) else [*arm, *rest] for arm in (statement.body, statement.orelse))
                return self._branch(self._test(statement.test), *arms)
            self._statement(statement)
            if self.names[_SKIPS] != FALSE:
                return self._branch(self.names[_SKIPS], [], rest, running=True) if rest else None

    def _branch(self, test: Var, *arms: Sequence[ast.stmt], running: bool = False) -> None:
        """With `running`, no jump has been made in the second arm."""
        before = self.names

        def way(arm: Sequence[ast.stmt], flags: Sequence[str]) -> Names:
            self.names = before | dict.fromkeys(flags, FALSE)
            self.read(arm)
            return self.names

        flags = _JUMPS[ast.Return] * running
        self.names = self._builder.branch(test, lambda: way(arms[0], ()), lambda: way(arms[1], flags))

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                self._builder.hint = targets[0].id if isinstance(targets[0], ast.Name) else "t"
                is_stored_once = len(targets) == 1 and isinstance(targets[0], ast.Subscript)
                found = self._lazily(value) if is_stored_once else self._value(value)
                for target in targets:
                    self._bind(target, found)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._bind(target, self._value(value))
            case ast.AugAssign(target, symbol, value):
                self._update(target, _OPERATORS[type(symbol)], value)
            case ast.If(test, body, orelse):
                self._branch(self._test(test), body, orelse)
            case ast.For(target, items, _, []):
                found = functions.counted(self._builder, self._value(items))
                self._loop(statement, found.bounds, lambda index: self._bind(target, found.item(index)), None)
            case ast.While(test, _, []):
                self._loop(statement, [self._test(test)], lambda _: None, test)
            case ast.Return() | ast.Break() | ast.Continue():
                if isinstance(statement, ast.Return):
                    self.names[_RESULT] = statement.value and self._value(statement.value)
                self.names |= dict.fromkeys(_JUMPS[type(statement)], TRUE)
            case ast.Raise():
                self._builder.fail()
            case ast.Assert(test):
                self._builder.choose(self._test(test), lambda: None, self._builder.fail)
            case ast.Expr(value):
                self._value(value)
            case ast.Pass():
                pass
            case _:
                raise Unknown(f"`{ast.unparse(statement).splitlines()[0]}`")

    def _loop(
        self, loop: ast.For | ast.While, bounds: Sequence[Var], begin: Callable[[Var], None], test: ast.expr | None
    ) -> None:
        builder, before, nodes = self._builder, self.names, list(ast.walk(loop))
        site = builder.site
        bound = [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        if returns := any(isinstance(x, ast.Return) for x in nodes):
            bound += _RETURNS, _RESULT
        updated = [x.target.id for x in nodes if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name)]
        # An array that is only updated stays the same one.
        bound = [x for x in bound if not (arrays.is_array(before.get(x)) and bound.count(x) == updated.count(x))]

        def body(index: Var, carried: Names) -> tuple[Names, Var]:
            self.names = before | carried | {_RETURNS: FALSE}
            begin(index)
            self.read(loop.body)
            builder.site = site
            again = builder.choose(self.names[_BREAKS], lambda: FALSE, lambda: self._test(test) if test else TRUE)
            return {name: self.names[name] for name in bound if name in self.names}, again

        self.names = before | builder.loop(bounds, {name: before[name] for name in bound if name in before}, body)
        if returns:
            self.names |= dict.fromkeys(_JUMPS[ast.Return], self.names[_RETURNS])

    def _bind(self, target: ast.expr, value: Any) -> None:
        builder = self._builder
        match target:
            case ast.Name(name):
                self.names[name] = value = stored(builder, value)
                if isinstance(value, Var) and value.value is None:
                    value.names.append(name)
            case ast.Tuple(targets) | ast.List(targets):
                items = [self._item(value, constant(number)) for number in range(len(targets))]
                for pair in zip(targets, items):
                    self._bind(*pair)
            case ast.Subscript(owner, key) if arrays.is_array(array := self._value(owner)):
                arrays.assign(builder, array, self._value(key), value)
            case _:
                raise Unknown(f"an assignment to `{ast.unparse(target)}`")

    def _update(self, target: ast.expr, function: Any, change: ast.expr) -> None:
        builder = self._builder
        builder.hint = target.id if isinstance(target, ast.Name) else "t"
        if not isinstance(target, ast.Subscript):
            old = self._value(target)
        elif arrays.is_array(array := self._value(target.value)):
            old = arrays.item(builder, array, key := self._value(target.slice))
        else:
            raise Unknown(f"an assignment to `{ast.unparse(target)}`")
        if isinstance(old, Var) and old.is_array:
            arrays.assign(builder, old, ..., self._lazily(change), function)
        elif isinstance(target, ast.Subscript):
            arrays.assign(builder, array, key, self._binary(function, old, self._lazily(change)))
        else:
            self._bind(target, self._binary(function, old, self._lazily(change)))

    def _test(self, expression: ast.expr) -> Var:
        return numbers.truth(self._builder, self._value(expression))

    def _value(self, expression: ast.expr) -> Any:
        return stored(self._builder, self._lazily(expression))

    def _values(self, expressions: Sequence[ast.expr], evaluate: Callable[[ast.expr], Any]) -> list[Any]:
        parts = (self._value(x.value) if isinstance(x, ast.Starred) else [evaluate(x)] for x in expressions)
        return [item for part in parts for item in part]

    def _lazily(self, expression: ast.expr) -> Any:
        builder, call = self._builder, self._reader.call
        match expression:
            case ast.Constant(value):
                return self._reader.value(value)
            case ast.Name(name) if self.names.get(name) is not MIXED and (name in self.names or name in self._outside):
                return self.names[name] if name in self.names else self._reader.value(self._outside[name])
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._values(items, self._value))
            case ast.Slice(lower, upper, step):
                return slice(*(x and self._value(x) for x in (lower, upper, step)))
            case ast.Subscript(owner, key):
                return self._item(self._value(owner), self._value(key))
            case ast.Attribute(owner, name):
                return self._attribute(self._lazily(owner), name)
            case ast.UnaryOp(ast.Not(), operand):
                return call(operator.not_, self._test(operand))
            case ast.UnaryOp(symbol, operand):
                return call(_OPERATORS[type(symbol)], self._lazily(operand))
            case ast.BinOp(a, symbol, b):
                return self._binary(_OPERATORS[type(symbol)], self._lazily(a), self._lazily(b))
            case ast.Compare(first, symbols, others):
                return self._compared(self._lazily(first), symbols, others)
            case ast.BoolOp(symbol, [first, *others]):
                found, rest = self._value(first), ast.BoolOp(symbol, others) if others[1:] else others[0]
                ways = [lambda: self._value(rest), lambda: found][:: 1 if isinstance(symbol, ast.And) else -1]
                return builder.choose(numbers.truth(builder, found), *ways)
            case ast.IfExp(test, a, b):
                return builder.choose(self._test(test), lambda: self._value(a), lambda: self._value(b))
            case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
                if (callee := self._value(function)) is print:
                    args = [x for x in args if not isinstance(x, ast.JoinedStr)]
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                return call(callee, *self._values(args, self._lazily), **named)
        raise Unknown(f"`{ast.unparse(expression)}`")

    def _binary(self, function: Any, a: Any, b: Any) -> Any:
        is_joined = function is operator.add and isinstance(a, tuple) and isinstance(b, tuple)
        return (*a, *b) if is_joined else self._reader.call(function, a, b)

    def _compared(self, a: Any, symbols: Sequence[ast.cmpop], others: Sequence[ast.expr]) -> Any:
        b, kind = self._lazily(others[0]), type(symbols[0])
        if kind in (ast.Is, ast.IsNot) and (a is None or b is None):
            found = constant((a is b) == (kind is ast.Is))
        elif kind not in _OPERATORS:
            raise Unknown("`in` or `is`")
        elif isinstance(a, str) and isinstance(b, str):
            found = constant(_OPERATORS[kind](a, b))
        elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b) and kind in (ast.Eq, ast.NotEq):
            join, call = operator.and_ if kind is ast.Eq else operator.or_, self._reader.call
            found = functools.reduce(functools.partial(call, join), (call(_OPERATORS[kind], *x) for x in zip(a, b)))
        else:
            found = self._reader.call(_OPERATORS[kind], a, b)
        if not symbols[1:]:
            return found
        return self._builder.choose(found, lambda: self._compared(b, symbols[1:], others[1:]), lambda: FALSE)

    def _item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, tuple):
            return functions.picked(self._builder, owner, key)
        if not arrays.is_array(owner):
            raise Unknown(f"an item of a {type(owner).__name__}")
        return arrays.item(self._builder, owner, key)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Var | arrays.Lazy):
            if name == "dtype":
                return owner.dtype
            if name in _PROPERTIES:
                return self._reader.call(_PROPERTIES[name], owner)
            is_its_own = name in ("astype", "fill", "flatten", "sort")  # No function of NumPy's does the same.
            return _Method(getattr(np.ndarray if is_its_own else np, name), owner)
        if isinstance(owner, SimpleNamespace):  # An instance of a jitclass.
            if hasattr(owner, name):
                return getattr(owner, name)
            if name in owner.__numba__.jit_props:
                return self._reader.call(owner.__numba__.jit_props[name]["get"], owner)
            return _Method(owner.__numba__.jit_methods[name], owner)
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if not isinstance(owner, ModuleType | np.dtype | EnumType):
            raise Unknown(f"`.{name}` of a {type(owner).__name__}")
        return self._reader.value(getattr(owner, name))
