"""A printed adjoint's sweeps with exaggerated rounding errors, made from their source.

`transform/special/shaking.py` has the idea. Here only sums and functions are shaken, which is
enough to see that a formula has no digits. Compiled kernels stay as they are.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np


class ShakenSweeps:
    """The sweeps, with an error of up to 32 roundings in each inexact sum and function.

    The errors follow from the operands and a salt, so equal computations stay equal.
    """

    def __init__(self, sweeps: Callable[..., Any]) -> None:
        self.salt = 0
        self.runs: dict[int, int] = {}  # Of each operation in a while loop.
        self.name = sweeps.__name__
        self.names: dict[str, Any] = sweeps.__globals__ | {"_shaken": self.apply}
        pending = [sweeps]
        while pending:
            function = pending.pop()
            if self.names.get(function.__name__) is function:
                exec(shaken_source(function), self.names)
                for callee in map(sweeps.__globals__.get, function.__code__.co_names):
                    if (
                        type(callee) is types.FunctionType
                        and callee.__module__ == sweeps.__module__
                    ):
                        pending.append(callee)

    def __call__(self, *args: object) -> Any:
        self.salt += 1
        self.runs.clear()
        return self.names[self.name](*args)

    def apply(self, place: int, name: str, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply a function and shake its result. `place` is zero outside while loops."""
        # A solver might never reach its tolerance, so a while loop is shaken only at first.
        self.runs[place] = self.runs.get(place, 0) + bool(place)
        is_overwritten = name.startswith("i") and isinstance(operands[0], np.ndarray)
        key = operands[0].copy() if is_overwritten else operands[0]
        y = function(*operands)
        if getattr(y, "dtype", np.dtype(int)).char not in "fdFD" or self.runs[place] > 100:
            return y
        salt = self.salt
        if name.endswith(("add", "sub")):
            other = operands[1] if name.endswith("add") else -1.0 * operands[1]
            key = (key - (y - other)) + (other - (y - key))  # About what rounding has dropped.
        else:
            salt += sum(name.lstrip("i").encode())
        mantissa = np.frexp(np.real(key) + np.pi * np.imag(key))[0].astype(float)
        wave = np.nan_to_num(np.sin(1e9 * salt * mantissa))
        y *= (1 + 16 * np.finfo(y.dtype).eps * (np.sign(wave) + wave)).astype(y.real.dtype)
        return y


@functools.lru_cache(maxsize=1024)
def shaken_source(function: Callable[..., Any]) -> types.CodeType:
    """Return code that defines the function with its operations routed through `_shaken`.

    It defines nothing if the function's source is in no file.
    """
    import ast
    import inspect
    import re

    rounding = r"np\.(exp(2|m1)?|log(2|10|1p)?|(arc)?(sin|cos|tan)h?|sqrt|cbrt|hypot)|special\.\w+"
    operators = {ast.Add: "add", ast.Sub: "sub", ast.Pow: "pow"}

    class Routing(ast.NodeTransformer):
        place = 0

        def call(self, name: str, function: str, *operands: ast.expr) -> ast.expr:
            self.place += bool(self.place)
            known = [ast.Constant(self.place), ast.Constant(name), ast.Name(function)]
            return ast.Call(ast.Name("_shaken"), [*known, *operands], [])

        def visit_While(self, node: ast.While) -> ast.AST:
            outer = self.place
            self.place = 10_000 * (function.__code__.co_firstlineno + node.lineno)
            self.generic_visit(node)
            self.place = outer
            return node

        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            self.generic_visit(node)
            name = operators.get(type(node.op))
            if not name or (name == "pow" and ast.unparse(node.right) == "2"):
                return node
            return self.call(name, f"_operator.{name}", node.left, node.right)

        def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
            self.generic_visit(node)
            if not (name := operators.get(type(node.op))):
                return node
            new = self.call(f"i{name}", f"_operator.i{name}", node.target, node.value)
            return ast.Assign([node.target], new, lineno=0)

        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            name = ast.unparse(node.func)
            is_shaken = re.fullmatch(rounding, name) and not node.keywords
            return self.call(name, name, *node.args) if is_shaken else node

    try:
        text = ast.unparse(Routing().visit(ast.parse(inspect.getsource(function))))
    except OSError:
        text = ""
    return compile(f"import operator as _operator\n{text}", "<shaken>", "exec")
