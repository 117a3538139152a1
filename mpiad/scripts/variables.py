"""From `nu` or `u@LINE` on the command line to a place in the script."""

import ast
import difflib
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mpiad.errors import WrongCall
from mpiad.scripts.script import Script

HOOK = "__mpiad_variable__"

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.While)


class Variable(NamedTuple):
    """A name, as it stands after one statement."""

    label: str  # What the results call it.
    name: str
    line: int  # The statement's first.
    is_compound: bool
    filled_at: tuple[int, ...] = ()  # The lines after it that assign to its elements.


def find_variable(script: Script, text: str) -> Variable:
    name, at, line = unicodedata.normalize("NFKC", text).partition("@")
    if not name.isidentifier() or (at and not line.isdecimal()):
        raise WrongCall(
            f"--wrt takes a top-level variable, as NAME or NAME@LINE, and got {text!r}."
        )
    _check_exists(script, name, "--wrt")
    if at:
        statement = _statement_at(script, name, int(line))
    else:
        statements = [s for s in _statements(script.tree) if name in _bound(s)]
        if not statements:
            raise WrongCall(
                f"No top-level line of {script.name} assigns {name}. Say when it has its value:"
                f" --wrt {name}@LINE."
            )
        if len(statements) > 1:
            choices = "".join(
                f"\n  --wrt {name}@{s.lineno:<6}{script.line(s.lineno)}" for s in statements
            )
            raise WrongCall(
                f"{script.name} assigns {name} on {len(statements)} lines. Choose one:{choices}"
            )
        (statement,) = statements
        if _is_compound(statement):  # The variable would be taken after the body that uses it.
            raise WrongCall(
                f"--wrt {name}: {script.name}:{statement.lineno} assigns it in the head of a block."
                f" Assign it on a line of its own, or write {name}@{statement.lineno} for the value"
                " that the block leaves."
            )
    filled_at = [
        s.lineno
        for s in _statements(script.tree)
        if s.lineno > statement.lineno and _fills(s, name)
    ]
    return Variable(name, name, statement.lineno, _is_compound(statement), tuple(filled_at))


def check_result(script: Script, text: str) -> str:
    name = unicodedata.normalize("NFKC", text)
    if not name.isidentifier():
        raise WrongCall(f"--of takes the name of a top-level variable, and got {text!r}.")
    _check_exists(script, name, "--of")
    return name


def with_hooks(tree: ast.Module, variables: Sequence[Variable]) -> ast.Module:
    """Add a call of `HOOK`, with the variable's number, after each one's statement.

    The tree may be instrumented.
    """
    for number, variable in enumerate(variables):
        found = [
            (block, statement)
            for block in _blocks(tree)
            for statement in block
            if statement.lineno == variable.line and _is_compound(statement) == variable.is_compound
        ]
        # Of several on one line, the last that assigns the name, or else the last.
        block, statement = ([pair for pair in found if variable.name in _bound(pair[1])] or found)[
            -1
        ]
        call = ast.parse(f"{HOOK}({number})").body[0]
        block.insert(block.index(statement) + 1, ast.increment_lineno(call, variable.line - 1))
    return tree


def near_matches(name: str, names: Collection[str]) -> str:
    """A sentence to end an error with."""
    near = [other for other in names if other.lower() == name.lower()] + difflib.get_close_matches(
        name, names, 4, 0.5
    )
    if near:
        return f"Did you mean {' or '.join(dict.fromkeys(near))}?"
    return f"It has {', '.join(sorted(names)[:30]) or 'none'}{' and more' * (len(names) > 30)}."


def _check_exists(script: Script, name: str, option: str) -> None:
    names = {bound for statement in _statements(script.tree) for bound in _bound(statement)}
    names |= {
        bound
        for node in ast.walk(script.tree)
        if isinstance(node, ast.Global)
        for bound in node.names
    }
    if name in names or (
        "*" in names and any(getattr(node, "id", "") == name for node in ast.walk(script.tree))
    ):
        return
    for function in (node for node in ast.walk(script.tree) if isinstance(node, ast.FunctionDef)):
        if any(name in _bound(statement) for statement in _statements(function)):
            raise WrongCall(
                f"{option} {name}: that is a local variable of {function.name}, at"
                f" {script.name}:{function.lineno}.\nName a top-level variable, or take the"
                " gradient of that function with mpiad.grad."
            )
    modules = {
        bound for s in _statements(script.tree) if isinstance(s, ast.Import) for bound in _bound(s)
    }
    near = near_matches(name, names - modules - {"*"})
    raise WrongCall(f"{option} {name}: {script.name} has no such top-level variable. {near}")


def _statement_at(script: Script, name: str, line: int) -> ast.stmt:
    around = [s for s in _statements(script.tree) if s.lineno <= line <= (s.end_lineno or 0)]
    if not around:
        raise WrongCall(f"--wrt {name}@{line}: {script.name} has no statement on that line.")
    if isinstance(around[-1], _SCOPES):
        raise WrongCall(
            f"--wrt {name}@{line}: that line is in the definition of {around[-1].name}. Name the"
            " line that calls it."
        )
    loop = next((statement for statement in around if isinstance(statement, _LOOPS)), None)
    if loop is None:
        return around[-1]
    if line != loop.lineno and around[-1].end_lineno != loop.end_lineno:
        raise WrongCall(
            f"--wrt {name}@{line}: that line runs again and again. Name one before the loop at"
            f" {script.name}:{loop.lineno}, or {name}@{loop.end_lineno} for the value that the loop"
            " leaves."
        )
    return loop


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements that run in the node's own scope."""
    for _, children in ast.iter_fields(node):
        if isinstance(children, list) and children:
            if isinstance(children[0], ast.stmt):
                yield children
            for child in children:
                if isinstance(
                    child, ast.stmt | ast.ExceptHandler | ast.match_case
                ) and not isinstance(child, _SCOPES):
                    yield from _blocks(child)


def _statements(node: ast.AST) -> list[ast.stmt]:
    return sorted(
        (s for block in _blocks(node) for s in block), key=lambda s: (s.lineno, s.col_offset)
    )


def _is_compound(statement: ast.stmt) -> bool:
    return next(_blocks(statement), None) is not None


def _bound(statement: ast.stmt) -> list[str]:
    """The names that a statement itself gives a new value. An update such as `u += du` does not."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    if (
        isinstance(statement, (ast.AugAssign, *_SCOPES))
        or getattr(statement, "value", True) is None
    ):
        return []
    return [
        node.id
        for node in _own(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def _fills(statement: ast.stmt, name: str) -> bool:
    stores = (
        node
        for node in _own(statement)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    )
    return isinstance(statement, ast.Assign) and any(
        getattr(store.value, "id", "") == name for store in stores
    )


def _own(node: ast.AST) -> Iterator[ast.AST]:
    """Without recursion, since a formula may have thousands of terms."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        if not isinstance(child := pending.pop(), (ast.stmt, *_SCOPES, *_COMPREHENSIONS)):
            yield child
            pending += ast.iter_child_nodes(child)
