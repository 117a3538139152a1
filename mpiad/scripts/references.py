"""What the command line may call a variable: `nu`, `args.kappa` or `config["nu"]`, and a line."""

import ast
import re
import unicodedata
from collections.abc import Hashable
from typing import NamedTuple


class Accessor(NamedTuple):
    """One step into a variable: an attribute by its name, or an item by its key."""

    key: Hashable
    is_attribute: bool

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


class Reference(NamedTuple):
    root: str
    steps: tuple[Accessor, ...] = ()

    def holds(self, other: "Reference") -> bool:
        """Whether the other is this, or a part of it."""
        return self.root == other.root and other.steps[: len(self.steps)] == self.steps


def split_line(text: str) -> tuple[str, int | None]:
    """The name in `NAME@LINE`, spelled as Python reads it, and the line if there is one."""
    text = unicodedata.normalize("NFKC", text)
    if match := re.fullmatch(r"(.*)@(\d+)", text):
        return match[1].strip(), int(match[2])
    return text.strip(), None


def parse_reference(text: str) -> Reference | None:
    """The reference that the text spells, if any.

    A shell strips the quotes from `config["nu"]`, so a key that is no literal counts as a string.
    """

    def quoted(match: re.Match[str]) -> str:
        try:
            ast.literal_eval(match[1].strip())
        except (SyntaxError, ValueError):
            return match[0] if ":" in match[1] else f"[{match[1]!r}]"
        return match[0]

    try:
        tree = ast.parse(re.sub(r"\[([^][\"']+)\]", quoted, text), mode="eval")
    except (SyntaxError, ValueError):
        return None
    return reference_of(tree.body)


def reference_of(node: ast.expr) -> Reference | None:
    """The reference that an expression is, if it has only attributes and literal keys."""
    steps = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            steps.append(Accessor(node.attr, is_attribute=True))
        else:
            try:
                key = ast.literal_eval(node.slice)
                hash(key)
            except (ValueError, TypeError):
                return None
            steps.append(Accessor(key, is_attribute=False))
        node = node.value
    return Reference(node.id, tuple(reversed(steps))) if isinstance(node, ast.Name) else None
