"""What a function is made of: its syntax tree, and what it takes from outside."""

import ast
import builtins
import inspect
from types import FunctionType
from typing import Any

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
    return (
        tree.body
        if isinstance(tree, ast.FunctionDef)
        else [ast.copy_location(ast.Return(tree.body), tree)]
    )


def outside_of(function: FunctionType, compiled: Any) -> Names:
    """Numbers and arrays are as numba saw them, except that code from its cache on disk does not
    say.
    """
    cells = {
        name: cell.cell_contents
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
    }
    blocks = getattr(getattr(compiled, "type_annotation", None), "blocks", {})
    values = (
        statement.value for block in blocks.values() for statement in block.find_insts(ir.Assign)
    )
    frozen = {x.name: x.value for x in values if isinstance(x, ir.Global | ir.FreeVar)}
    numeric = int | float | complex | np.generic | tuple | np.ndarray
    return (
        vars(builtins)
        | function.__globals__
        | cells
        | {n: x for n, x in frozen.items() if isinstance(x, numeric)}
    )
