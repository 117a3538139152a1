"""A printed adjoint's sweeps with exaggerated rounding errors, made from their source.

`transform/special/shaking.py` has the idea. Here each sum and function of the sweeps and their
kernels is *routed* through a helper, by its kind. Or else each test is, to see whether one is tied.
The helpers share an array of two integers, the *state*: whether to shake, and a hash of the tests'
outcomes.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np


@functools.cache
def routed_sweeps(
    sweeps: Callable[..., Any], shakes: bool
) -> tuple[Callable[..., Any], np.ndarray]:
    """Return the routed sweeps and their state.

    If they are to shake, their arithmetic is routed, and otherwise their tests are.
    """
    names: dict[str, Any] = sweeps.__globals__ | {"_state": np.zeros(2, np.int64)}
    functions, pending = {}, [sweeps.__name__]
    while pending:
        name = pending.pop()
        function: Any = getattr(names.get(name), "py_func", names.get(name))
        is_own = type(function) is types.FunctionType and function.__globals__ is sweeps.__globals__
        if is_own and name not in functions:
            functions[name] = function is not names[name]
            pending += names_in_code(function.__code__)
    exec(routed_source(names["__source__"], functions, names, shakes), names)
    return names[sweeps.__name__], names["_state"]


def names_in_code(code: types.CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for x in inner for name in names_in_code(x))]


def routed_source(
    text: str, functions: dict[str, bool], names: dict[str, Any], shakes: bool
) -> str:
    """Return the routed definitions of some of a module's functions, and add helpers to `names`.

    `functions` says for each whether it is a kernel, which takes the state as its last argument.
    """
    import ast
    import operator
    import re

    elementary = r"exp(2|m1)?|log(2|10|1p)?|(a|arc)?(sin|cos|tan)h?|sqrt|cbrt|hypot|erfc?"
    totals = r"sum|prod|cumsum|cumprod|dot|matmul|tensordot|einsum|convolve|linalg\.\w+|fft\.\w+"
    calls = {
        "function": rf"(np|c?math)\.({elementary})|special\.\w+",
        "cast": r"np\.(float32|complex64)",
        "total": rf"(?s:.*)\.({totals})",
        "test": r"(np|math)\.(isnan|isfinite|sign)",
    }
    # Its terms are shaken, since its result may arrive in a buffer.
    over_ranks = r"(?i:comm\w*\.i?(all)?reduce)\((?!.*MPI\.(?!SUM)).*"
    operators = {ast.Add: "add", ast.Sub: "sub", ast.Pow: "pow"}
    names |= {"_operator": operator, "_last": lambda *operands: operands[-1]}

    class Tests(ast.NodeTransformer):
        def __init__(self, is_kernel: bool) -> None:
            self.is_kernel = is_kernel

        def routed(self, kind: str, function: str, *operands: ast.expr) -> ast.expr:
            helper = re.sub(r"\W", "_", f"_{kind}_{function}_{self.is_kernel}")
            if helper not in names:
                make = helper_for_numba if self.is_kernel else helper_for_numpy
                names[helper] = make(kind, eval(function, names), sum(function.encode()))
            return ast.Call(ast.Name(helper), [ast.Name("_state"), *operands], [])

        def visit_Compare(self, node: ast.Compare) -> ast.expr:
            self.generic_visit(node)
            return node if shakes else self.routed("test", "_last", node)

        def visit_Call(self, node: ast.Call) -> ast.expr:
            self.generic_visit(node)
            name = ast.unparse(node.func)
            if functions.get(name):
                node.args.append(ast.Name("_state"))
            if shakes and re.fullmatch(over_ranks, ast.unparse(node)):
                node.args[0] = self.routed("total", "np.copy", node.args[0])
            kind = next((kind for kind, among in calls.items() if re.fullmatch(among, name)), "")
            if not kind or (kind == "test") == shakes:
                return node
            if kind in ("total", "test"):
                return self.routed(kind, "_last", node)
            return node if node.keywords else self.routed(kind, name, *node.args)

    class Arithmetic(Tests):
        def visit_While(self, node: ast.While) -> list[ast.stmt]:
            """Shake only the first passes, since a solver might never reach its tolerance."""
            self.generic_visit(node)
            was_on, count = f"_was_on_{node.lineno}", f"_passes_{node.lineno}"
            node.body[:0] = ast.parse(f"{count} += 1; _state[0] = {was_on} * ({count} < 100)").body
            start, end = ast.parse(f"{was_on}, {count} = _state[0], 0; _state[0] = {was_on}").body
            return [start, node, end]

        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            self.generic_visit(node)
            if isinstance(node.op, ast.MatMult):
                return self.routed("total", "_last", node)
            name = operators.get(type(node.op))
            if not name or (name == "pow" and ast.unparse(node.right) == "2"):
                return node
            kind = "function" if name == "pow" else name
            return self.routed(kind, f"_operator.{name}", node.left, node.right)

        def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
            self.generic_visit(node)
            if (name := operators.get(type(node.op))) not in ("add", "sub"):
                return node
            new = self.routed(str(name), f"_operator.i{name}", node.target, node.value)
            return self.assignment(node.target, new)

        def visit_Assign(self, node: ast.Assign) -> ast.stmt:
            self.generic_visit(node)
            return node if node.targets[1:] else self.assignment(node.targets[0], node.value)

        def assignment(self, target: ast.expr, value: ast.expr) -> ast.stmt:
            if self.is_kernel and isinstance(target, ast.Subscript):
                value = self.routed("store", "_last", target.value, value)
            return ast.Assign([target], value, lineno=0)

    definitions = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and node.name in functions:
            node.args.args += [ast.arg("_state")] * functions[node.name]
            definitions.append(
                ast.unparse((Arithmetic if shakes else Tests)(functions[node.name]).visit(node))
            )
    return "\n".join(definitions)


def made_up_roundings(key: Any, salt: int) -> Any:
    """Return a hash of the key, with a size between 16 and 32. It is zero for a key of zero."""
    size = np.fmin(np.fmax(np.abs(key) * np.float64(1), 1e-300), 1e300)
    wave = np.sin(salt + 1e12 * np.log(size))
    return 16 * (np.sign(wave) + wave) * (key != 0)


def helper_for_numpy(kind: str, function: Callable[..., Any], salt: int) -> Callable[..., Any]:
    """Return the helper that applies a function of this kind to arrays or numbers."""

    def helper(state: np.ndarray, *operands: Any) -> Any:
        if kind == "test":
            state[1] = (31 * state[1] + np.count_nonzero(operands[0])) % 1_000_000_007
        if kind == "test" or not state[0]:
            return function(*operands)
        key, is_a_sum = operands[0], kind in ("add", "sub")
        if is_a_sum and isinstance(key, np.ndarray):  # It may be overwritten.
            key = key.copy()
        y = function(*operands)
        if getattr(y, "dtype", np.dtype(int)).char not in "fdFD":
            return y
        if is_a_sum:
            other = operands[1] if kind == "add" else -1.0 * operands[1]
            key = (key - (y - other)) + (other - (y - key))  # About what rounding has dropped.
        elif kind == "cast":
            key = np.subtract(key, y)
        errors = made_up_roundings(key, salt) * np.finfo(y.dtype).eps
        y *= (1 + errors).astype(y.real.dtype)
        return y

    return helper


def helper_for_numba(kind: str, function: Callable[..., Any], salt: int) -> Callable[..., Any]:
    """Return the helper for a kernel, which shakes only single numbers."""
    from numba import extending, njit

    sign, roundings = -1 if kind == "sub" else 1, njit(made_up_roundings)
    if kind in ("test", "total", "store"):
        function = njit(function)
    dropped = {
        "add": lambda y, a, b: (a - (y - sign * b)) + (sign * b - (y - a)),
        "cast": lambda y, a, b: a - y,
        "store": lambda y, a, b: y - a.dtype.type(y),
    }
    key = njit(dropped.get("add" if kind == "sub" else kind, lambda y, a, b: a))

    def finished(state: Any, y: Any, a: Any, b: Any) -> Any: ...

    def noted(state: Any, y: Any, a: Any, b: Any) -> Any:
        state[1] = (31 * state[1] + (y != 0)) % 1_000_000_007
        return y

    def for_types(state: Any, y: Any, a: Any, b: Any) -> Callable[..., Any]:
        inexact = ("float32", "float64", "complex64", "complex128")
        target = str(getattr(a, "dtype", None) if kind == "store" else y)
        if kind == "test" and str(y) in ("bool", *inexact):
            return noted
        if str(y) not in inexact or target not in inexact:
            return lambda state, y, a, b: y
        real, epsilon = np.finfo(str(y)).dtype.type, float(np.finfo(target).eps)
        return lambda state, y, a, b: (
            y * real(1 + epsilon * roundings(key(y, a, b), salt)) if state[0] else y
        )

    def helper(state: np.ndarray, *operands: Any) -> Any:
        return finished(state, function(*operands), operands[0], operands[-1])

    extending.overload(finished, strict=False)(for_types)
    compiled: Callable[..., Any] = njit(error_model="numpy")(helper)
    return compiled
