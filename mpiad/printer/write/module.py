"""Putting the module together with libcst: its functions, their comments, and its helpers."""

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import libcst as cst

from mpiad.printer import support
from mpiad.printer.write.merging import STRING
from mpiad.printer.write.writing import Line
from mpiad.runtime.mpi import MPI

_WIDTH, _INDENT = 120, 4
_TARGETS = r"[\w, ]+ [-+*/]?= (?:\w+\[\w+\] = )*+"
_STANDARD = "argparse cmath collections contextlib dataclasses functools itertools math runpy types"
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
# A file gets the numbers that these have where it is printed.
_OF_THE_LIBRARY = ("PROC_NULL", "ANY_SOURCE", "ANY_TAG")
_OF_THE_SUPPORT = (
    "General code for the adjoints in this folder, printed by mpiad. Keep it beside them."
)
_BLANK = cst.EmptyLine(indent=False)

_Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement


class _Helper(NamedTuple):
    definition: cst.FunctionDef | cst.ClassDef
    uses: set[str]
    is_apart: bool
    may_be_apart: bool  # If there is a second file anyway.


def module(
    summary: str, about: str, functions: Sequence[Line], constants: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """The text of a module with these functions and constants, and all that they need.

    `summary` is the module's docstring, and `about` the first function's. If it needs long helpers,
    the helpers' file is returned too, by its name.
    """
    bodies = [list(_Statements().of(function.bodies[0], 1)) for function in functions]
    bodies[0].insert(0, _docstring(about, 1))
    own = [
        _compound(function.text, [body]).with_changes(leading_lines=[_BLANK] * 2)
        for function, body in zip(functions, bodies)
    ]
    helpers = _helpers()
    used = _names(cst.Module(own).code)
    called = [name for name in helpers if name in used]
    if not any(helpers[name].is_apart for name in called):
        return _file(summary, own, constants, used), {}
    apart = [name for name in called if helpers[name].is_apart or helpers[name].may_be_apart]
    text = _file(_OF_THE_SUPPORT, [], {}, set(apart))
    # By its name, the module cannot meet the file of another version or of another MPI library.
    name = f"adjoint_support_{hashlib.blake2b(text.encode(), digest_size=4).hexdigest()}.py"
    loaded = {"SUPPORT": f"runpy.run_path(str(Path(__file__).with_name({name!r})))"}
    loaded |= {helper: f"SUPPORT[{helper!r}]" for helper in apart}
    if "Nearby" in apart:  # It reads the sweeps' source, and the file may change once it is loaded.
        loaded["__source__"] = "Path(__file__).read_text('utf-8')"
    return _file(summary, own, {**loaded, **constants}, used - set(apart)), {name: text}


def _file(
    summary: str, own: Sequence[_Statement], constants: Mapping[str, str], used: set[str]
) -> str:
    """A text with its `own` definitions, and the imports and helpers for the `used` names."""
    needed = _with_their_helpers(used | _names("\n".join(constants.values())))
    assigned = {name: str(getattr(MPI, name)) for name in _OF_THE_LIBRARY if name in needed}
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

    A statement that is reversed heads its block, once for whichever ranks. The line that a
    statement computes, and a note that the heading has no room for, follow the code if they fit.
    """

    def __init__(self) -> None:
        self._heading = ""
        self._site = ""  # The last that has followed a statement.

    def of(self, lines: Sequence[Line], depth: int) -> Iterator[_Statement]:
        comments: list[cst.EmptyLine] = []
        for line in lines:
            if line.text.startswith(("#", "for ", "while ")):
                self._heading = self._site = ""
            if line.text.startswith("#"):
                comments = [_BLANK, cst.EmptyLine(comment=cst.Comment(line.text))]
                continue
            text = "" if line.bodies else _wrapped(_tidy(line.text), depth)
            room = _WIDTH - _INDENT * depth - 2
            above, after = self._comments(line, room, room - len(text) - 2 if text else 0)
            comments += [cst.EmptyLine(comment=cst.Comment(f"# {words}")) for words in above]
            if line.bodies:
                bodies = [list(self.of(body, depth + 1)) for body in line.bodies]
                node = _compound(_without_idle_parts(line), bodies)
            else:
                node = cst.parse_statement(f"{text}  # {after}" if after else text)
            yield node.with_changes(leading_lines=comments)
            comments = []

    def _comments(self, line: Line, room: int, room_after: int) -> tuple[list[str], str]:
        """The comments above a statement, and the one after it.

        The user's text cannot end them, or hide anything.
        """
        heading, note = (
            "".join(c if c.isprintable() else "?" for c in text)
            for text in (line.heading, line.note)
        )
        site, _, source = heading.partition("  ")
        above = []
        if source and heading != self._heading:
            self._heading, self._site = heading, ""
            if len(heading + note) <= room:
                return [heading + note], ""
            shortened = f"{heading[: room - 3].rsplit(' ', 1)[0]} ..."
            above.append(heading if len(heading) <= room else shortened)
        if source:
            after = _as_sentence(note)
        else:
            is_known = site == self._site or f"{site!r}" in line.text
            after = site + note if note or not is_known else ""
            self._site = site or self._site
        if len(after) <= room_after:
            return above, after
        return above + textwrap.wrap(after, max(room, 40)), ""


def _as_sentence(note: str) -> str:
    """A note that was to follow its heading, such as ", a send, becomes a wait", on its own."""
    text = re.sub(r"^, (which \w+ )?", "", note).replace(", ", " ", 1)
    return text and f"{text[0].upper()}{text[1:]}."


def _without_idle_parts(line: Line) -> str:
    """A compound statement's heads, without a counter that nothing reads or an empty `else`."""
    loop = re.match(r"for (\w+) in ", line.text)
    if loop and not re.search(rf"\b{loop[1]}\b", code(line.bodies[0])):
        return f"for _ in {line.text[loop.end() :]}"
    return line.text if line.bodies[-1] else line.text.removesuffix("\nelse:")


def code(lines: Sequence[Line]) -> str:
    """The text of all the lines without its structure and comments, to look up names in."""
    statements = (line for line in lines if not line.text.startswith("#"))
    return "\n".join(text for line in statements for text in (line.text, *map(code, line.bodies)))


def _compound(heads: str, bodies: Sequence[Sequence[_Statement]]) -> _Statement:
    """A compound statement, from a line of `heads` and a body for each of its clauses."""

    def filled(node: Any, body: Sequence[_Statement], *others: Sequence[_Statement]) -> _Statement:
        changes: dict[str, object] = {"body": cst.IndentedBlock(body)}
        for clause in ("orelse", "finalbody"):
            if getattr(node, clause, None):
                changes[clause] = filled(getattr(node, clause), *others)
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
    if assignment := re.match(rf"({_TARGETS}|return )(?![\w.]+\()", text):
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
    helpers = {}
    for source in support.MODULES:
        for node in cst.parse_module(inspect.getsource(source)).visit(_WithoutTypes()).body:
            if isinstance(node, cst.FunctionDef | cst.ClassDef):
                uses = _names(cst.Module([node]).code)
                may_be_apart = source is support.arguments and "__file__" not in uses
                helpers[node.name.value] = _Helper(
                    node, uses, source in support.APART, may_be_apart
                )
    return helpers
