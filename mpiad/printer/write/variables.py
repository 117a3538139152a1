"""Which expression stands for each value at a point of the text, and which names are free there.

No two variables share memory. A view is never given a variable: its text is repeated wherever it is
used, and it is copied if the array behind it is about to change.
"""

import builtins
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from mpiad.printer import literals, support
from mpiad.printer.graph import GraphValue, Origin

_RESERVED = {
    *keyword.kwlist,
    *vars(builtins),
    # Not the type variables, which are left out of the copies.
    *(name for module in support.MODULES for name in vars(module) if len(name) > 1),
    "rank",
    "size",
    "special",
    "constants",
    "sweeps",
    "value_and_grad",
    "runpy",
    "contextlib",
    "SUPPORT",
}


class Expression(NamedTuple):
    """The text that stands for a value, and the variables that it reads.

    A "variable" owns its memory, a "view" shares another's, and a "fresh" one makes new memory.
    """

    text: str
    kind: Literal["variable", "view", "fresh"]  # A constant is a view, since it must not change.
    reads: frozenset[str] = frozenset()
    origin: Origin = Origin()
    # A variable, and the rest of a statement that makes it this value.
    augments: tuple[str, str] = ("", "")

    @staticmethod
    def of(name: str) -> "Expression":
        return Expression(name, "variable", frozenset({name}))


class Variables:
    """The expressions of the values that are `live`: those that a statement has yet to read."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.live: dict[GraphValue, Expression] = {}
        self.uses = Counter[GraphValue]()  # Those that are still to come.
        self.constants: dict[GraphValue, str] = {}
        self.stems: dict[str, str] = {}  # For each name, the one that was asked for.
        self.reserved = _RESERVED | set(reserved)

    def bind(self, value: GraphValue, expression: Expression) -> None:
        if self.uses[value] > 0:
            self.live[value] = expression

    def peek(self, value: GraphValue) -> Expression:
        if value.data is None:
            return self.live[value]
        if value in self.constants:
            return Expression(self.constants[value], "view")
        return Expression(short_form(value) or "", "fresh")

    def take(self, value: GraphValue) -> Expression:
        """The value's expression, for one of its uses. After the last, its variable is free."""
        expression = self.peek(value)
        self.uses[value] -= 1
        if not self.uses[value]:
            self.live.pop(value, None)
        return expression

    def readers(self, name: str) -> list[GraphValue]:
        return [value for value, expression in self.live.items() if name in expression.reads]

    def name(self, stem: str, taken: Iterable[str] = ()) -> str:
        """A name like `stem` that no statement still to come reads."""
        busy = {*taken, *(name for expression in self.live.values() for name in expression.reads)}
        word = identifier(stem)
        candidates = itertools.chain([word], (f"{word}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in busy and name not in self.reserved)
        self.stems[name] = stem
        return name


def identifier(text: str) -> str:
    words = text if text.isidentifier() else re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return words if words.isidentifier() and words.strip("_") else f"x_{words}".rstrip("_")


def short_form(constant: GraphValue) -> str | None:
    """The text of a constant that needs no name."""
    data = constant.data
    if not constant.shape:
        return literals.scalar(data[()])
    if constant.is_uniform:
        return literals.uniform(data)
    if data.ndim == 1 and data.dtype.kind in "iuf" and np.array_equal(data, np.arange(len(data))):
        given = "" if data.dtype == np.int64 else f", dtype={literals.dtype(data.dtype)}"
        return f"np.arange({len(data)}{given})"
    return None
