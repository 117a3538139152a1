"""The user's own expressions for passive numbers: `h**2` and `west`, and not what they came to.

A recording has only the value of such an operand. Its statement has a few expressions that could
have been that operand, and the recording has the numbers that their names stood for. An expression
is printed only if evaluating it gives exactly the recorded value, so none can change a result.

Each name in it becomes a constant of the module. That too is defined by the user's expression if it
gives the right value, and otherwise by the number. Only arithmetic is ever evaluated or printed.
"""

import ast
import contextlib
import copy
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mpiad.printer import literals
from mpiad.printer.places import Scope, UserStatement
from mpiad.printer.write.variables import Variables
from mpiad.runtime.mpi import MPI

NOBODY = "MPI.PROC_NULL"  # Its number differs among MPI libraries, so no text may have that.

_OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.USub
_COMPARISONS = ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq
_FUNCTION = re.compile(r"(?:np|numpy|math)\.(sqrt|exp|log|sin|cos|tan)")
_OF_THE_GROUP = re.compile(r"(?i)[\w.]*comm(?:_world)?\.(?:(rank|size)|Get_(rank|size)\(\))")
_OF_LIBRARIES = {"np.pi": "np.pi", "numpy.pi": "np.pi", "math.pi": "np.pi"}
_OF_LIBRARIES[NOBODY] = NOBODY
_LARGEST_EXPONENT = 400
# The position of the peer among the arguments of mpi4py's methods, if it is not 1.
_SOURCE_POSITIONS = {"sendrecv": 4, "sendrecv_replace": 3}
_METHODS = {
    "dest": re.compile(r"(?i)i?[bsr]?send|sendrecv(_replace)?"),
    "source": re.compile(r"(?i)i?recv|sendrecv(_replace)?"),
}


class Definition(NamedTuple):
    """A named constant, as one rank has it."""

    text: str
    value: float


class _NotPassive(Exception):
    """The expression is no arithmetic on numbers that stay as they are."""


def evaluated(text: str, rank: int, size: int, numbers: Mapping[str, float]) -> float | None:
    """The value of an expression that this module has made, or None if it has none on that rank."""
    names = {"rank": rank, "size": size, "np": np, "math": math, "MPI": MPI, **numbers}
    try:
        value = eval(text, {"__builtins__": {}}, names)
    except (ArithmeticError, NameError, TypeError, ValueError):
        return None
    return value if type(value) in (int, float) else None


def number_text(value: float) -> str:
    return str(value) if isinstance(value, int) else literals.bare(value)


class PassiveNames:
    """Finds expressions for one rank's passive numbers, and collects the constants in those."""

    def __init__(self, rank: int, size: int, reserved: Iterable[str]) -> None:
        self.definitions: dict[str, Definition] = {}  # Each comes after those that it uses.
        self._group = {"rank": rank, "size": size}
        self._variables = Variables(reserved)
        self._names: dict[tuple[str, str], str] = {}  # By the user's name and the value's text.
        # The expressions of each line that may be passive, with their values.
        self._candidates: dict[Hashable, list[tuple[ast.expr, float | None]]] = {}
        self._turns = Counter[Hashable]()

    def operand(self, statement: UserStatement, number: np.ndarray) -> str:
        """The statement's expression for an operand that was this number, if it has one."""
        return self._chosen(statement, "operand", number)

    def peer(self, statement: UserStatement, keyword: str, peer: int) -> str:
        """The statement's expression for a "dest" or a "source" that was this rank, if any."""
        text = self._chosen(statement, keyword, np.asarray(peer))
        is_integer = bool(text) and type(self._evaluated(text)) is int
        if peer == MPI.PROC_NULL:
            return text if is_integer and self._names_nobody(text) else NOBODY
        return text if is_integer and not text.isdecimal() else ""

    def _names_nobody(self, text: str) -> bool:
        """Whether an expression for PROC_NULL is that in every MPI. A bare number is made so."""
        if text not in self.definitions:
            return NOBODY in text
        given, value = self.definitions[text]
        if given == number_text(value):
            self.definitions[text] = Definition(NOBODY, value)
        return self._names_nobody(self.definitions[text].text)

    def _chosen(self, statement: UserStatement, use: str, number: np.ndarray) -> str:
        """The text of a candidate. If several fit, as `dx` and `dy` may, they take turns."""
        line = statement.site, tuple(call.caller for call in statement.calls), use
        if line not in self._candidates:
            self._candidates[line] = []
            with contextlib.suppress(RecursionError):  # A formula of hundreds of terms has none.
                found = self._expressions(statement, use)
                self._candidates[line] = [(x, self._value(x, statement)) for x in found]
        fitting = [node for node, value in self._candidates[line] if _equals(value, number)]
        if not fitting:
            return ""
        key = statement.site, statement.calls, use, number.tobytes()
        chosen = fitting[self._turns[key] % len(fitting)]
        self._turns[key] += 1
        text = self._text(chosen, statement)
        return text if _equals(self._evaluated(text), number) else ""

    def _expressions(self, statement: UserStatement, use: str) -> list[ast.expr]:
        """The statement's expressions that may be an "operand", a "dest" or a "source"."""
        node = statement.node
        head = node.test if isinstance(node, ast.If | ast.While) else node
        if head is None or isinstance(getattr(head, "body", None), list):
            return []
        if use == "operand":
            return list(self._operands(head, statement))
        return [peer for call in ast.walk(head) for peer in _peers(call, use)]

    def _operands(self, node: ast.AST, statement: UserStatement) -> Iterator[ast.expr]:
        """The largest passive expressions in a node, from left to right, but not in subscripts."""
        if isinstance(node, ast.expr) and self._value(node, statement) is not None:
            yield node
        elif isinstance(node, ast.Subscript):
            yield from self._operands(node.value, statement)
        elif isinstance(node, ast.BinOp) and _has_a_literal_exponent(node):
            yield from self._operands(node.left, statement)
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._operands(child, statement)

    def _value(self, node: ast.expr, statement: UserStatement) -> float | None:
        def number(leaf: ast.expr, value: float) -> str:
            return f"({number_text(value)})"

        try:
            return self._evaluated(self._rewritten(node, statement, number))
        except _NotPassive:
            return None

    def _evaluated(self, text: str) -> float | None:
        numbers = {name: definition.value for name, definition in self.definitions.items()}
        return evaluated(text, self._group["rank"], self._group["size"], numbers)

    def _text(self, node: ast.expr, statement: UserStatement, within: tuple[str, ...] = ()) -> str:
        """The text of a passive expression. `within` has the names that are being defined."""
        named = functools.partial(self._name, statement=statement, within=within)
        text = self._rewritten(node, statement, named)
        return ast.unparse(ast.parse(text, mode="eval"))

    def _name(
        self, leaf: ast.expr, value: float, statement: UserStatement, within: tuple[str, ...]
    ) -> str:
        """The constant for one of the user's names, which is defined if it is new."""
        stem = _stem(leaf)
        if type(value) is int and self._group.get(stem) == value:
            return stem
        key = stem, number_text(value)
        if key not in self._names:
            text = key[1]
            bindings = _bindings(ast.unparse(leaf), statement.scopes)
            given = bindings[0][0] if len(bindings) == 1 and stem not in within else None
            is_renaming = given is not None and _stem(given) == stem  # As in `self.dt = dt`.
            if given and not is_renaming and repr(self._value(given, statement)) == repr(value):
                text = self._text(given, statement, (*within, stem))
            self._names[key] = self._variables.name(stem, self.definitions)
            self.definitions[self._names[key]] = Definition(text, value)
        return self._names[key]

    def _rewritten(
        self, node: ast.expr, statement: UserStatement, leaf: Callable[[ast.expr, float], str]
    ) -> str:
        """An arithmetic expression with what `leaf` gives for each name. Any other raises."""

        def part(node: ast.expr) -> ast.expr:
            return ast.Name(f"({self._rewritten(node, statement, leaf)})")

        made = copy.copy(node)
        match made:
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                return number_text(value)
            case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
                exponent = self._value(right, statement) if isinstance(operator, ast.Pow) else 0
                if exponent is None or abs(exponent) > _LARGEST_EXPONENT:
                    raise _NotPassive
                made.left, made.right = part(left), part(right)
            case ast.UnaryOp(operator, operand) if isinstance(operator, _OPERATORS):
                made.operand = part(operand)
            case ast.IfExp(test, body, orelse):
                made.test, made.body, made.orelse = part(test), part(body), part(orelse)
            case ast.Compare(left, [comparison], [right]) if isinstance(comparison, _COMPARISONS):
                made.left, made.comparators = part(left), [part(right)]
            case ast.Call(function, [x], []) if found := _FUNCTION.fullmatch(ast.unparse(function)):
                return f"math.{found[1]}({self._rewritten(x, statement, leaf)})"
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call(_, [], []):
                return _leaf(node, statement, leaf)
            case _:
                raise _NotPassive
        return ast.unparse(made)


def _leaf(node: ast.expr, statement: UserStatement, leaf: Callable[[ast.expr, float], str]) -> str:
    text = ast.unparse(node)
    if found := _OF_THE_GROUP.fullmatch(text):
        return (found[1] or found[2]).lower()
    if text in _OF_LIBRARIES:
        return _OF_LIBRARIES[text]
    if text not in statement.numbers:
        raise _NotPassive
    if any(is_in_loop for _, is_in_loop in _bindings(text, statement.scopes)):
        raise _NotPassive
    return leaf(node, statement.numbers[text])


def _has_a_literal_exponent(node: ast.BinOp) -> bool:
    """Whether it is like `u**2`, whose 2 is no operand and must not stand for another's."""
    is_whole = isinstance(node.right, ast.Constant) and isinstance(node.right.value, int)
    return isinstance(node.op, ast.Pow) and is_whole


def _equals(value: float | None, number: np.ndarray) -> bool:
    """Whether NumPy makes just this number of the value, if it meets an array of that dtype."""
    if value is None or abs(value) > (2**53 if isinstance(value, int) else math.inf):
        return False
    if number.dtype.kind == "i":
        return value == int(number)
    with np.errstate(all="ignore"):
        return np.asarray(value, number.dtype).tobytes() == number.tobytes()


def _stem(leaf: ast.expr) -> str:
    match leaf:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return "number"


def _peers(node: ast.AST, keyword: str) -> list[ast.expr]:
    """The expression for the "dest" or the "source", if the node is a call that has one."""
    match node:
        case ast.Call(ast.Attribute(_, method), args, named) if _METHODS[keyword].fullmatch(method):
            position = _SOURCE_POSITIONS.get(method.lower(), 1) if keyword == "source" else 1
            by_name = [argument.value for argument in named if argument.arg == keyword]
            return by_name or args[position : position + 1]
    return []


@functools.lru_cache(maxsize=256)
def _bindings(target: str, scopes: tuple[Scope, ...]) -> list[tuple[ast.expr | None, bool]]:
    """Each binding of a name or an attribute: its expression, if any, and whether it is in a loop.

    A name's are those of the innermost scope that has any. An attribute's are those of the file.
    """
    if not target.isidentifier():
        return list(_stores(scopes[0], target, is_deep=True)) if scopes else []
    for scope in reversed(scopes):
        if not isinstance(scope, ast.ClassDef) and (found := list(_stores(scope, target))):
            return found
    return []


def _stores(
    node: ast.AST, target: str, is_deep: bool = False, is_in_loop: bool = False
) -> Iterator[tuple[ast.expr | None, bool]]:
    def is_target(node: ast.AST) -> bool:
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        return is_stored and ast.unparse(node) == target

    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Assign([left], value) | ast.AnnAssign(left, _, value) if is_target(left):
                yield value, is_in_loop
            case ast.Assign([ast.Tuple(left)], ast.Tuple(right)) if len(left) == len(right):
                yield from ((value, is_in_loop) for x, value in zip(left, right) if is_target(x))
            case ast.AugAssign(left) if is_target(left):
                yield None, True  # It may well run many times.
            case ast.arg(name) if name == target:
                yield None, False
            case _ if is_target(child):
                yield None, is_in_loop
            case _ if is_deep or not isinstance(child, ast.FunctionDef | ast.ClassDef):
                is_loop = isinstance(child, ast.For | ast.While | ast.comprehension)
                yield from _stores(child, target, is_deep, is_in_loop or is_loop)
