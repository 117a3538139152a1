"""The variables and attributes that some functions assign or write to, read from their source.

Comparing memory before and after a call misses a write of the value that was there, and that is
what a solver does when an optimiser asks for the gradient where it has just asked for the value.
Places go by name alone: `self.k`, `other.k`, `fields["k"]` and a global `k` are all "k". Local
names are followed to the places that they are views of.
"""

import ast
import functools
import linecache
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS

# Attributes and methods that may give a view of their array, and functions that may.
_VIEWS = {"T", "flat", "real", "imag", "data", "ravel", "reshape", "view", "squeeze", "transpose"}
_CONVERTERS = {"asarray", "asanyarray", "ascontiguousarray", "atleast_1d"}
_FILLING_METHODS = {"fill", "put", "sort", "setdiag"}
_MPI_FILLERS = {
    name: method.parameters.index(filled)
    for name, method in (TRANSFER_METHODS | COLLECTIVE_METHODS).items()
    if (filled := method.filled) and method.form != "persistent"
}
# For functions and methods that write to an argument, its position.
_FILLERS = {
    **dict.fromkeys(("copyto", "at", "place", "putmask", "fill_diagonal"), 0),
    **dict.fromkeys(("exp", "log", "sqrt", "square", "negative"), 1),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "power", "dot", "matmul"), 2),
    **_MPI_FILLERS,
}
_FILLED_KEYWORDS = ("out", "output", "recvbuf")

_Definition = ast.FunctionDef | ast.Lambda
_Places = frozenset[str | int]  # Names, and the positions of a function's own parameters.


class Stores(NamedTuple):
    assigned: frozenset[str]
    written: frozenset[str]  # In place.
    parameters: frozenset[str]  # The parameters of the first function that it writes to.


@functools.lru_cache(maxsize=256)
def of(codes: tuple[CodeType, ...]) -> Stores:
    """What these functions store, together. Code whose source cannot be found is left out."""
    found = [
        _definitions(code.co_filename).get((code.co_name, code.co_firstlineno)) for code in codes
    ]
    nodes = [
        node
        for top in filter(None, found)
        for node in ast.walk(top)
        if isinstance(node, _Definition)
    ]
    functions = list(map(_FunctionStores, dict.fromkeys(nodes)))
    while any([function.follow_calls(functions) for function in functions]):  # noqa: C419, RUF100
        pass
    assigned = frozenset(name for function in functions for name in function.assigned)
    places = (place for function in functions for place in function.written)
    written = frozenset(place for place in places if isinstance(place, str))
    if not found or found[0] is None:
        return Stores(assigned, written, frozenset())
    first = functions[0]
    filled = (first.parameters[place] for place in first.written if isinstance(place, int))
    return Stores(assigned, written, frozenset(filled))


def _definitions(filename: str) -> dict[tuple[str, int], _Definition]:
    return _parsed("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> dict[tuple[str, int], _Definition]:
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _Definition)]
    except (SyntaxError, RecursionError):
        return {}
    return {(getattr(node, "name", "<lambda>"), _first_line(node)): node for node in nodes}


def _first_line(node: _Definition) -> int:
    """The line that the code object gives, which is that of the first decorator."""
    return (getattr(node, "decorator_list", None) or [node])[0].lineno


class _FunctionStores:
    """The places that one function assigns and writes to, and the places that its calls pass on."""

    def __init__(self, node: _Definition) -> None:
        self.name = getattr(node, "name", "")
        self.parameters = [
            x.arg for x in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        ]
        self.assigned = set[str]()
        self.written = set[str | int]()
        self._calls: list[tuple[str, list[_Places], dict[str | None, _Places]]] = []
        self._outer = {
            name
            for x in ast.walk(node)
            if isinstance(x, ast.Global | ast.Nonlocal)
            for name in x.names
        }
        self._locals: dict[str, _Places] = {
            name: frozenset({number}) for number, name in enumerate(self.parameters)
        }
        self._block(node.body if isinstance(node.body, list) else [ast.Expr(node.body)])

    def follow_calls(self, functions: Iterable["_FunctionStores"]) -> bool:
        """Add the places that this function passes to a parameter which its callee writes to.

        Returns whether any was new.
        """
        before = len(self.written)
        for name, args, kwargs in self._calls:
            for callee in (function for function in functions if function.name == name):
                has_self = callee.parameters[:1] in (["self"], ["cls"])
                given = dict(zip(callee.parameters[has_self:], args)) | kwargs
                for position in [place for place in callee.written if isinstance(place, int)]:
                    self.written |= given.get(callee.parameters[position], frozenset())
        return len(self.written) > before

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                continue
            blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
            blocks += [
                part.body for name in ("handlers", "cases") for part in getattr(statement, name, [])
            ]
            for child in ast.iter_child_nodes(statement):
                for node in ast.walk(child) if isinstance(child, ast.expr | ast.withitem) else ():
                    if isinstance(node, ast.Call):
                        self._call(node)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                targets = (
                    statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                )
                for target in targets:
                    self._assign(target, statement.value)
            elif isinstance(statement, ast.AugAssign):
                is_indexed = isinstance(statement.target, ast.Subscript)
                self.written |= self._places(statement.target, is_indexed)
            elif isinstance(statement, ast.For):
                self._assign(statement.target, None)
            for block in filter(None, blocks):  # It may not run.
                before = dict(self._locals)
                self._block(block)
                self._locals |= {
                    name: places | self._locals[name] for name, places in before.items()
                }

    def _assign(self, target: ast.expr, value: ast.expr | None) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            values: list[ast.expr | None] = [None] * len(target.elts)
            if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
                values = list(value.elts)
            for part, given in zip(target.elts, values):
                self._assign(part, given)
        elif isinstance(target, ast.Name) and target.id not in self._outer:
            self._locals[target.id] = self._places(value)
        elif name := _name(target):
            self.assigned.add(name)
        elif isinstance(target, ast.Subscript):
            self.written |= self._places(target.value, is_indexed=True)

    def _call(self, call: ast.Call) -> None:
        name = _name(call.func)
        args = list(map(self._places, call.args))
        kwargs = {keyword.arg: self._places(keyword.value) for keyword in call.keywords}
        self._calls.append((name, args, kwargs))
        if name in _FILLERS and isinstance(call.func, ast.Attribute):
            position = _FILLERS[name]
            self.written.update(*args[position : position + 1])
        self.written.update(*(kwargs.get(key, ()) for key in _FILLED_KEYWORDS))
        if name in _FILLING_METHODS and isinstance(call.func, ast.Attribute):
            self.written |= self._places(call.func.value)

    def _places(self, node: ast.expr | None, is_indexed: bool = False) -> _Places:
        """The places that an expression may be a view of.

        An element is a view only if it `is_indexed` in turn.
        """
        match node:
            case ast.Name(name) if name in self._locals:
                return self._locals[name]
            case ast.Attribute(owner, name) | ast.Call(ast.Attribute(owner, name)) if (
                name in _VIEWS
            ):
                places = self._places(owner, is_indexed)
                return places | {name} if isinstance(node, ast.Attribute) else places
            case ast.Call(ast.Attribute(_, name), [first, *_]) if name in _CONVERTERS:
                return self._places(first, is_indexed)
            case ast.IfExp(_, first, second):
                return self._places(first, is_indexed) | self._places(second, is_indexed)
            case ast.List([first, *_]):  # A buffer with its datatype.
                return self._places(first, is_indexed)
            case ast.Subscript(owner, index) if not _name(node):
                is_view = is_indexed or any(isinstance(part, ast.Slice) for part in ast.walk(index))
                return self._places(owner, is_indexed=True) if is_view else frozenset()
        return frozenset(filter(None, [_name(node)]))


def _name(node: ast.expr | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""
