"""From what `--wrt` and `--of` name to a place in the script.

A name is looked for at the top level first, then in `main`, and then in the one other function that
has it. `@LINE` says which scope is meant, and for `--wrt` also after which statement.
"""

import ast
import difflib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mpiad.errors import WrongCall
from mpiad.scripts import syntax
from mpiad.scripts.references import Reference, parse_reference, reference_of, split_line
from mpiad.scripts.script import Script
from mpiad.scripts.syntax import Function, Scope

_MOST_NAMES_SHOWN = 30


class ScriptVariable(NamedTuple):
    """A variable or a part of one, as it stands after one statement.

    If that statement is the `def` of its own function, it is a parameter as it is passed.
    """

    label: str  # What the results call it.
    name: str  # As it was typed, without its line.
    reference: Reference
    scope: int  # The line of its function's `def`, or 0 for the top level.
    line: int  # The statement's first.
    is_compound: bool
    is_parameter: bool
    filled_at: tuple[int, ...] = ()  # The lines after it that assign to its elements.


class ScriptResult(NamedTuple):
    """A variable as it stands when the script ends, or when its function does."""

    name: str
    scope: int = 0  # As for a `ScriptVariable`.
    function: str = ""

    @property
    def qualified(self) -> str:
        """The name, as in `main.cost` for that of a function's variable."""
        return f"{self.function}.{self.name}" if self.function else self.name


def find_variable(script: Script, text: str) -> ScriptVariable:
    name, line = split_line(text)
    if (reference := parse_reference(name)) is None:
        raise WrongCall(
            "--wrt takes a variable or a part of one, "
            f"as in nu, args.nu, config['nu'] or nu@LINE, and got {text!r}."
        )
    _check_exists(script, reference.root, "--wrt")
    if line is None:
        scope, statement = _only_assignment(script, name, reference)
    else:
        scope = _scope_with(script, f"--wrt {name}@{line}", reference.root, line)
        statement = _statement_at(script, scope, name, line)
    if not isinstance(scope, ast.Module) and "jit" in "".join(map(ast.dump, scope.decorator_list)):
        raise WrongCall(
            f"--wrt {name}: that is in {scope.name}, which is compiled. "
            "Assign the value outside that function, and pass it in."
        )
    later = [s for s in syntax.statements(scope) if s.lineno > statement.lineno]
    return ScriptVariable(
        label=name,
        name=name,
        reference=reference,
        scope=getattr(scope, "lineno", 0),
        line=statement.lineno,
        is_compound=syntax.is_compound(statement),
        is_parameter=statement is scope,
        filled_at=tuple(s.lineno for s in later if _fills(s, reference)),
    )


def find_result(script: Script, text: str) -> ScriptResult:
    name, line = split_line(text)
    if not name.isidentifier():
        raise WrongCall(
            f"--of takes the name of a variable, and got {text!r}. "
            "For anything else, add a line that gives it a name."
        )
    _check_exists(script, name, "--of")
    scopes: Sequence[Scope]
    if line is not None:
        scopes = [_scope_with(script, f"--of {name}@{line}", name, line)]
    else:
        scopes = _scopes_of(script, Reference(name))
    functions = [s for s in scopes if isinstance(s, Function) and _is_local(s, name)]
    if len(functions) < len(scopes) or not functions:
        return ScriptResult(name)
    if len(functions) > 1:
        choices = _choices(script, "--of", name, functions)
        raise WrongCall(f"{len(functions)} functions of {script.name} have a {name}. {choices}")
    return ScriptResult(name, functions[0].lineno, functions[0].name)


def near_matches(name: str, names: Collection[str]) -> str:
    """A sentence to end an error with, which suggests some of the names."""
    near = [other for other in names if other.lower() == name.lower()]
    near += difflib.get_close_matches(name, names, 4, 0.5)
    if near:
        return f"Did you mean {' or '.join(dict.fromkeys(near))}?"
    shown = ", ".join(sorted(names)[:_MOST_NAMES_SHOWN]) or "none"
    return f"It has {shown}{' and more' * (len(names) > _MOST_NAMES_SHOWN)}."


def _check_exists(script: Script, name: str, option: str) -> None:
    scopes: list[Scope] = [script.tree, *syntax.functions_in(script.tree)]
    names = {name for scope in scopes for name in syntax.own_names(scope)}
    is_used = any(getattr(node, "id", "") == name for node in ast.walk(script.tree))
    if name in names or ("*" in names and is_used):
        return
    imports = (node for node in ast.walk(script.tree) if isinstance(node, ast.Import))
    modules = {name for statement in imports for name in syntax.bound(statement)}
    near = near_matches(name, names - modules - {"*"})
    if option == "--wrt" and (parts := _parts_called(script, name)):
        near = f"Did you mean {' or '.join(map(_quoted, parts))}?"
    raise WrongCall(f"{option} {name}: {script.name} has no such variable. {near}")


def _parts_called(script: Script, name: str) -> list[str]:
    """The parts of variables that the script spells with this last key, such as `args.NAME`."""
    nodes = (x for x in ast.walk(script.tree) if isinstance(x, ast.Attribute | ast.Subscript))
    parts = (x for x in map(reference_of, nodes) if x and x.steps[-1].key == name)
    return sorted({part.root + "".join(map(str, part.steps)) for part in parts})


def _scopes_of(script: Script, reference: Reference) -> Sequence[Scope]:
    """The scopes that a reference with no line may mean."""
    if _assignments(script.tree, reference):
        return [script.tree]
    having = [f for f in syntax.functions_in(script.tree) if _assignments(f, reference)]
    main = [function for function in having if function.name == "main"]
    assigning = [f for f in having if _assignments(f, reference) != [f]]
    return main or assigning or having


def _assignments(scope: Scope, reference: Reference) -> list[ast.stmt]:
    """The statements that assign the reference or what holds it. A parameter's is its `def`."""
    found: list[ast.stmt] = []
    for statement in syntax.statements(scope):
        assigned = filter(None, map(reference_of, syntax.targets(statement)))
        if isinstance(statement, ast.Import | ast.ImportFrom | ast.ClassDef):
            assigned = filter(None, map(Reference, syntax.bound(statement)))
        if any(target.holds(reference) for target in assigned):
            found.append(statement)
    if reference.steps:  # After `config = {}` the entry does not exist yet.
        found = [statement for statement in found if not _assigns_an_empty_dict(statement)] or found
    is_passed = reference.root in syntax.parameters(scope) and not (reference.steps and found)
    return [scope, *found] if is_passed and not isinstance(scope, ast.Module) else found


def _assigns_an_empty_dict(statement: ast.stmt) -> bool:
    value = getattr(statement, "value", None)
    return isinstance(value, ast.Dict) and not value.keys


def _only_assignment(script: Script, name: str, reference: Reference) -> tuple[Scope, ast.stmt]:
    scopes = _scopes_of(script, reference)
    found = [(scope, s) for scope in scopes for s in _assignments(scope, reference)]
    if not found:
        raise WrongCall(
            f"No line of {script.name} assigns {name}. "
            f"Say when it has its value: --wrt {_quoted(f'{name}@LINE')}."
        )
    if len(found) > 1:
        choices = _choices(script, "--wrt", name, [statement for _, statement in found])
        raise WrongCall(f"{script.name} assigns {name} on {len(found)} lines. {choices}")
    ((scope, statement),) = found
    # The variable would be taken after the body that uses it.
    is_a_block = syntax.is_compound(statement) and not isinstance(statement, syntax.DEFINITIONS)
    if is_a_block:
        raise WrongCall(
            f"--wrt {name}: {script.name}:{statement.lineno} assigns it in the head of a block. "
            "Assign it on a line of its own, "
            f"or write {name}@{statement.lineno} for the value that the block leaves."
        )
    return scope, statement


def _scope_with(script: Script, option: str, name: str, line: int) -> Scope:
    """The scope of a line, in which the name has to be its own or a top-level one."""
    scope = syntax.scope_at(script.tree, line)
    if isinstance(scope, ast.Module) and name in syntax.own_names(scope):
        return scope
    owners = [f for f in syntax.functions_in(script.tree) if _is_local(f, name)]
    is_enclosed = any(f.lineno <= line <= (f.end_lineno or 0) for f in owners)
    is_top_level = name in syntax.own_names(script.tree) or not owners
    if name in syntax.own_names(scope) or (is_top_level and not is_enclosed):
        return scope
    raise WrongCall(
        f"{option}: {name} is a local variable of {owners[0].name}, "
        f"at {script.name}:{owners[0].lineno}. Name a line of that function itself."
    )


def _is_local(function: Function, name: str) -> bool:
    declared = (s for s in syntax.statements(function) if isinstance(s, ast.Global))
    return name in syntax.own_names(function) and not any(name in s.names for s in declared)


def _statement_at(script: Script, scope: Scope, name: str, line: int) -> ast.stmt:
    """The statement after which `NAME@LINE` is taken."""
    around = [s for s in syntax.statements(scope) if s.lineno <= line <= (s.end_lineno or 0)]
    if not isinstance(scope, ast.Module) and (line < scope.body[0].lineno or line == scope.lineno):
        return scope
    if not around:
        raise WrongCall(f"--wrt {name}@{line}: {script.name} has no statement on that line.")
    if isinstance(around[-1], syntax.DEFINITIONS):
        raise WrongCall(
            f"--wrt {name}@{line}: that line is in the definition of {around[-1].name}. "
            "Name a line after it."
        )
    loop = next((s for s in around if isinstance(s, ast.For | ast.While)), None)
    if loop is None:
        return around[-1]
    if line != loop.lineno and around[-1].end_lineno != loop.end_lineno:
        raise WrongCall(
            f"--wrt {name}@{line}: that line runs again and again. "
            f"Name one before the loop at {script.name}:{loop.lineno}, "
            f"or {name}@{loop.end_lineno} for the value that the loop leaves."
        )
    return loop


def _fills(statement: ast.stmt, reference: Reference) -> bool:
    """Whether the statement assigns to elements of the variable."""
    items = (node for node in syntax.targets(statement) if isinstance(node, ast.Subscript))
    return any(reference_of(item.value) == reference for item in items)


def _choices(script: Script, option: str, name: str, statements: Sequence[ast.stmt]) -> str:
    width = len(_quoted(f"{name}@")) + 6
    lines = (
        f"\n  {option} {_quoted(f'{name}@{s.lineno}'):<{width}}{script.line(s.lineno)}"
        for s in statements
    )
    return "Choose one:" + "".join(lines)


def _quoted(word: str) -> str:
    """The word as it is typed in a shell."""
    if "[" not in word:
        return word
    return f'"{word}"' if "'" in word else f"'{word}'"
