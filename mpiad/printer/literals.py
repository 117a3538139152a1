"""Numbers, shapes and dtypes as source."""

import numpy as np
from numpy.typing import ArrayLike

from mpiad.printer.graph import Type
from mpiad.typing import Shape

_OF_PYTHON = frozenset(map(np.dtype, (bool, np.int64, float, complex)))


def dtype(of: np.dtype) -> str:
    return f"np.{of.name}"


def shape(of: Shape) -> str:
    return str(of[0] if len(of) == 1 else of)


def making(function: str, type: Type) -> str:
    """A call such as `np.zeros(3)`."""
    given = "" if type.dtype == float else f", {dtype(type.dtype)}"
    return f"np.{function}({shape(type.shape)}{given})"


def bare(number: ArrayLike) -> str:
    """A number as Python's own, which takes on the dtype of what it is combined with."""
    x = np.asarray(number)[()]
    if x.dtype.kind == "c":
        return f"complex({bare(x.real)}, {bare(x.imag)})"
    if x.dtype.kind != "f":
        return str(x)
    if np.isfinite(x):
        return repr(float(str(x)))
    if np.isnan(x):
        return "np.nan"
    return "np.inf" if x > 0 else "-np.inf"


def typed(number: np.ndarray | np.generic) -> str:
    """A number with its dtype spelled out, such as `np.float32(0.5)`."""
    return f"{dtype(number.dtype)}({bare(number)})"


def scalar(number: np.ndarray | np.generic) -> str:
    """A number in the shortest form that has its dtype."""
    return bare(number) if number.dtype in _OF_PYTHON else typed(number)


def uniform(data: np.ndarray) -> str:
    """An array that has the same number everywhere."""
    type = Type(data.shape, data.dtype)
    if not data.any():
        return making("zeros", type)
    if data.flat[0] == 1:
        return making("ones", type)
    return f"np.full({shape(data.shape)}, {scalar(data.flat[0])})"


def array(data: np.ndarray) -> str:
    def nested(part: np.ndarray) -> str:
        return f"[{', '.join(map(nested, part))}]" if part.ndim else bare(part)

    if not data.size:
        return uniform(data)
    given = "" if data.dtype in _OF_PYTHON else f", {dtype(data.dtype)}"
    return f"np.array({nested(data)}{given})"


def string(text: str) -> str:
    """A string literal without braces, which an operation's text would take for holes."""
    return ascii(text).replace("{", r"\x7b").replace("}", r"\x7d")
