"""The calls that are added to a script, through which mpiad gets at its variables."""

import ast
from collections import defaultdict
from collections.abc import Sequence

from mpiad.scripts import syntax
from mpiad.scripts.variables import ScriptResult, ScriptVariable

# Given the numbers of some variables and their root's value, it returns the root's new value.
VARIABLE_HOOK = "__mpiad_variable__"
RESULT_HOOK = "__mpiad_result__"  # It is given the variables of the result's function, at its end.

# A rank may have skipped the assignment.
_SEEDING = """
try:
    {name}
except NameError:
    pass
else:
    {target} = {hook}({numbers}, {name})
"""


def with_hooks(
    tree: ast.Module, variables: Sequence[ScriptVariable], result: ScriptResult
) -> ast.Module:
    """Add the calls to the script's tree, which may be instrumented, and return it."""
    scopes: dict[int, syntax.Scope] = {f.lineno: f for f in syntax.functions_in(tree)}
    scopes[0] = tree
    # All places are found first, since what is added has the same lines.
    calls = defaultdict[tuple[int, str, ast.stmt | None], list[int]](list)
    blocks = {}
    for number, variable in enumerate(variables):
        block, before = _place(scopes[variable.scope], variable)
        key = variable.scope, variable.reference.root, before
        calls[key].append(number)
        blocks[key] = block
    for (scope, name, before), numbers in reversed(calls.items()):
        is_own = not scope or name in syntax.own_names(scopes[scope])
        target = name if is_own else f"globals()[{name!r}]"
        text = _SEEDING.format(name=name, target=target, hook=VARIABLE_HOOK, numbers=numbers)
        block = blocks[scope, name, before]
        position = block.index(before) + 1 if before else 0
        block.insert(position, _parsed(text, variables[numbers[0]].line))
    if result.scope:
        body = scopes[result.scope].body
        start = int(ast.get_docstring(scopes[result.scope]) is not None)
        ending = _parsed(f"try: pass\nfinally: {RESULT_HOOK}(locals())", result.scope)
        assert isinstance(ending, ast.Try)
        ending.body = body[start:] or ending.body
        body[start:] = [ending]
    return tree


def _place(scope: syntax.Scope, variable: ScriptVariable) -> tuple[list[ast.stmt], ast.stmt | None]:
    """The block that gets a variable's call, and the statement that comes before that."""
    if variable.is_parameter:
        return scope.body, None if ast.get_docstring(scope) is None else scope.body[0]
    found = [
        (block, statement)
        for block in syntax.blocks(scope)
        for statement in block
        if statement.lineno == variable.line
        and syntax.is_compound(statement) == variable.is_compound
    ]
    # Of several on one line, the last that assigns the name, or else the last.
    root = variable.reference.root
    assigning = [(block, s) for block, s in found if root in syntax.bound(s)]
    return (found if variable.reference.steps else assigning or found)[-1]


def _parsed(text: str, line: int) -> ast.stmt:
    """A statement that is all on one line of the script."""
    (statement,) = ast.parse(text).body
    place = ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
