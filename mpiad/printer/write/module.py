"""Putting the module together with libcst: its functions, their comments, and its helpers."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import libcst as cst

from mpiad.printer import support
from mpiad.printer.write.merging import STRING
from mpiad.printer.write.writing import Line

_WIDTH, _INDENT = 120, 4
_STANDARD = "argparse cmath collections contextlib dataclasses functools itertools math types"
# For each block of imports, the statement behind each name.
_IMPORTS = (
    {name: f"import {name}" for name in _STANDARD.split()} | {"Path": "from pathlib import Path"},
    {
        "numba": "import numba",
        "np": "import numpy as np",
        "MPI": "from mpi4py import MPI",
        "special": "from scipy import special",
    },
)
_BLANK = cst.EmptyLine(indent=False)

_Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement


class _Helper(NamedTuple):
    definition: cst.FunctionDef | cst.ClassDef
    uses: set[str]


def module(
    summary: str,
    about: str,
    functions: Sequence[Line],
    constants: Mapping[str, str],
    settings: Mapping[str, object],
) -> str:
    """The text of a module with these functions and constants, and all that they need.

    `summary` is the module's docstring, and `about` the first function's. Of the `settings`, only
    those that are used appear.
    """
    bodies = [list(_Statements().of(function.bodies[0], 1)) for function in functions]
    bodies[0].insert(0, _docstring(about, 1))
    own = [
        _compound(function.text, [body]).with_changes(leading_lines=[_BLANK] * 2)
        for function, body in zip(functions, bodies)
    ]
    needed = _with_their_helpers(_names("\n".join([cst.Module(own).code, *constants.values()])))
    assigned = {
        name: repr(value).replace("'", '"') for name, value in settings.items() if name in needed
    }
    assigned |= constants
    groups = [[line for name, line in block.items() if name in needed] for block in _IMPORTS]
    groups.append([_wrapped(_tidy(f"{name} = {value}"), 0) for name, value in assigned.items()])
    top = [
        cst.parse_statement(line).with_changes(leading_lines=[] if number else [_BLANK])
        for group in groups
        for number, line in enumerate(group)
    ]
    definitions = [helper.definition for name, helper in _helpers().items() if name in needed]
    return cst.Module([_docstring(summary, 0), *top, *own, *definitions]).code


def _with_their_helpers(names: set[str]) -> set[str]:
    """The names, and all that the helpers among them use in turn."""
    helpers = _helpers()
    while True:
        used = {name for found in names & helpers.keys() for name in helpers[found].uses}
        if used <= names:
            return names
        names = names | used


class _Statements:
    """Turns a function's lines into statements with comments.

    A heading is given once for consecutive statements, whichever ranks they are for.
    """

    def __init__(self) -> None:
        self._heading = ""

    def of(self, lines: Sequence[Line], depth: int) -> Iterator[_Statement]:
        comments: list[cst.EmptyLine] = []
        for line in lines:
            if line.text.startswith(("#", "for ", "while ")):
                self._heading = ""
            if line.text.startswith("#"):
                comments = [_BLANK, cst.EmptyLine(comment=cst.Comment(line.text))]
                continue
            for text in self._comment(line, depth):
                comments.append(cst.EmptyLine(comment=cst.Comment(f"# {text}")))
            if line.bodies:
                bodies = [list(self.of(body, depth + 1)) for body in line.bodies]
                node = _compound(_without_idle_parts(line), bodies)
            else:
                node = cst.parse_statement(_wrapped(_tidy(line.text), depth))
            yield node.with_changes(leading_lines=comments)
            comments = []

    def _comment(self, line: Line, depth: int) -> list[str]:
        """The lines of a statement's comment. The user's text cannot end it, or hide anything."""
        is_new = line.heading not in ("", self._heading)
        self._heading = line.heading or self._heading
        heading = "".join(c if c.isprintable() else "?" for c in line.heading)
        room = _WIDTH - _INDENT * depth - 2
        if line.note and len(heading + line.note) <= room:
            return [heading + line.note]
        texts = []
        if is_new:
            shortened = f"{heading[: room - 3].rsplit(' ', 1)[0]} ..."
            texts.append(heading if len(heading) <= room else shortened)
        if line.note:
            site = heading.partition("  ")[0]
            texts += textwrap.wrap(site + line.note, max(room, 40))
        return texts


def _without_idle_parts(line: Line) -> str:
    """A compound statement's heads, without a counter that nothing reads or an empty `else`."""
    loop = re.match(r"for (\w+) in ", line.text)
    if loop and not re.search(rf"\b{loop[1]}\b", code(line.bodies[0])):
        return f"for _ in {line.text[loop.end() :]}"
    return line.text if line.bodies[-1] else line.text.removesuffix("\nelse:")


def code(lines: Sequence[Line]) -> str:
    """The text of all the lines without its structure, to look up names in."""
    return "\n".join(text for line in lines for text in (line.text, *map(code, line.bodies)))


def _compound(heads: str, bodies: Sequence[Sequence[_Statement]]) -> _Statement:
    """A compound statement, from a line of `heads` and a body for each of its clauses."""

    def filled(node: Any, body: Sequence[_Statement], *others: Sequence[_Statement]) -> _Statement:
        changes: dict[str, object] = {"body": cst.IndentedBlock(body)}
        if getattr(node, "orelse", None):
            changes["orelse"] = filled(node.orelse, *others)
        changed: _Statement = node.with_changes(**changes)
        return changed

    skeleton = _tidy(re.sub(r":$", ": pass", heads, flags=re.MULTILINE))
    wrapped = "\n".join(_wrapped(line, 0) for line in skeleton.split("\n"))
    return filled(cst.parse_statement(wrapped), *bodies)


def _docstring(text: str, depth: int) -> _Statement:
    width = _WIDTH - _INDENT * depth - 3
    paragraphs = [textwrap.fill(re.sub(r'["\\]', "?", part), width) for part in text.split("\n\n")]
    inside = textwrap.indent("\n\n".join(paragraphs), " " * _INDENT * depth).lstrip()
    ending = "\n" + " " * _INDENT * depth if "\n" in inside else ""
    return cst.SimpleStatementLine([cst.Expr(cst.SimpleString(f'"""{inside}{ending}"""'))])


def _tidy(text: str) -> str:
    """A statement with only the parentheses that it needs, and in the usual style."""
    (statement,) = ast.parse(text).body
    text = ast.unparse(statement)
    listed = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
    if isinstance(listed, ast.Tuple) and len(listed.elts) > 1:
        start = len(text) - len(ast.unparse(listed))
        text = text[:start] + text[start + 1 : -1]

    def restyled(match: re.Match[str]) -> str:
        found = match[0]
        if found == " ** ":
            return "**"
        return found if '"' in found else f'"{found[1:-1]}"'

    return re.sub(rf"{STRING}|(?<=\w) \*\* (?=\d)", restyled, text)


def _wrapped(text: str, depth: int) -> str:
    """Break a long statement at spaces between brackets, and only after commas if that will do."""
    room = _WIDTH - _INDENT * depth
    if len(text) <= room:
        return text
    if assignment := re.match(r"([\w, ]+ [-+*/]?= |return )(?![\w.]+\()", text):
        text = f"{assignment[0]}({text[assignment.end() :]})"
        if len(text) - assignment.end() - 2 <= room - _INDENT:
            return f"{assignment[0]}(\n{' ' * _INDENT}{text[assignment.end() + 1 : -1]}\n)"
    words = _words(text, only_at_commas=True)
    if max(map(len, words)) > room - _INDENT:
        words = _words(text, only_at_commas=False)
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + 1 + len(word) > room:
            lines.append(" " * (_INDENT - 1))
        lines[-1] += f" {word}"
    return "\n".join(lines)


def _words(text: str, only_at_commas: bool) -> list[str]:
    words = [""]
    level = 0  # Of brackets.
    for token in re.findall(rf"{STRING}|.", text):
        level += (token in "([{") - (token in ")]}")
        if token == " " and level and (words[-1].endswith(",") or not only_at_commas):
            words.append("")
        else:
            words[-1] += token
    return words


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


class _WithoutTypes(cst.CSTTransformer):
    def leave_Param(self, original_node: cst.Param, updated_node: cst.Param) -> cst.Param:
        tight = cst.SimpleWhitespace("")
        equal = cst.AssignEqual(tight, tight) if updated_node.default else updated_node.equal
        on_one_line = {"comma": cst.MaybeSentinel.DEFAULT, "whitespace_after_param": tight}
        return updated_node.with_changes(annotation=None, equal=equal, **on_one_line)

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        return updated_node.with_changes(
            returns=None, whitespace_before_params=cst.SimpleWhitespace("")
        )

    def leave_ClassDef(
        self, original_node: cst.ClassDef, updated_node: cst.ClassDef
    ) -> cst.ClassDef:
        if not any(isinstance(base.value, cst.Subscript) for base in updated_node.bases):
            return updated_node
        absent = cst.MaybeSentinel.DEFAULT  # Its base is `Generic[...]`.
        return updated_node.with_changes(bases=(), lpar=absent, rpar=absent)

    def leave_AnnAssign(self, original_node: cst.AnnAssign, updated_node: Any) -> cst.Assign:
        return cst.Assign([cst.AssignTarget(updated_node.target)], updated_node.value)


@functools.cache
def _helpers() -> dict[str, _Helper]:
    """The definitions of `support.MODULES`, each with the names that it uses."""
    source = "".join(map(inspect.getsource, support.MODULES))
    statements = cst.parse_module(source).visit(_WithoutTypes()).body
    definitions = [node for node in statements if isinstance(node, cst.FunctionDef | cst.ClassDef)]
    return {node.name.value: _Helper(node, _names(cst.Module([node]).code)) for node in definitions}
