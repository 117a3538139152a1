"""What a function is made of: its syntax tree, and what it takes from outside."""

import ast
import builtins
import inspect
from types import FunctionType

import numpy as np
from numba.core import ir

from mpiad.kernels.form import Unknown
from mpiad.kernels.read.building import Names

Tree = ast.FunctionDef | ast.Lambda


def tree_of(function: FunctionType) -> Tree:
    code = function.__code__
    try:
        if code.co_name == "<lambda>":
            nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
            (found,) = (
                x for x in nodes if isinstance(x, ast.Lambda) and x.lineno == code.co_firstlineno
            )
            return found
        lines, first = inspect.getsourcelines(code)
        # A comment or a string may be indented less than the rest.
        heading = ["if True:\n"] * lines[0][0].isspace()
        tree = next(
            x
            for x in ast.walk(ast.parse("".join(heading + lines)))
            if isinstance(x, ast.FunctionDef)
        )
        if tree.name == code.co_name:
            return ast.increment_lineno(tree, first - 1 - len(heading))
    except (OSError, SyntaxError, ValueError, StopIteration):
        pass
    raise Unknown("a function whose source is missing, or one of several lambdas on a line")


def body_of(tree: Tree) -> list[ast.stmt]:
    if isinstance(tree, ast.FunctionDef):
        return tree.body
    return [ast.copy_location(ast.Return(tree.body), tree)]


def outside_of(function: FunctionType, compiled: object) -> Names:
    """The builtins, globals and closure of a function.

    Numbers and arrays are as its `compiled` version saw them, unless that came from numba's cache
    on disk, which does not say.
    """
    cells = {
        name: cell.cell_contents
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
    }
    numeric = int | float | complex | np.generic | tuple | np.ndarray
    constants = {name: x for name, x in frozen_in(compiled).items() if isinstance(x, numeric)}
    return vars(builtins) | function.__globals__ | cells | constants


def frozen_in(compiled: object) -> Names:
    """The globals and cells that a compiled version has seen. One from numba's cache has none."""
    blocks = getattr(getattr(compiled, "type_annotation", None), "blocks", {})
    values = (
        statement.value for block in blocks.values() for statement in block.find_insts(ir.Assign)
    )
    return {x.name: x.value for x in values if isinstance(x, ir.Global | ir.FreeVar)}
