"""Numbers, shapes and dtypes as source."""

from typing import Any

import numpy as np

from mpiad.printer.graph import Shape, Type

_OF_PYTHON = frozenset(map(np.dtype, (bool, np.int64, float, complex)))


def dtype(of: np.dtype) -> str:
    return f"np.{of.name}"


def shape(of: Shape) -> str:
    return str(of[0] if len(of) == 1 else of)


def making(function: str, type: Type) -> str:
    """A call such as `np.zeros(3)`."""
    return f"np.{function}({shape(type.shape)}{'' if type.dtype == float else ', ' + dtype(type.dtype)})"


def bare(number: Any) -> str:
    """Python's number, which takes on the dtype of what it is combined with."""
    number = np.asarray(number)[()]
    if number.dtype.kind == "c":
        return f"complex({bare(number.real)}, {bare(number.imag)})"
    if number.dtype.kind != "f":
        return str(number)
    if np.isfinite(number):
        return repr(float(str(number)))
    return "np.nan" if np.isnan(number) else "np.inf" if number > 0 else "-np.inf"


def typed(number: Any) -> str:
    return f"{dtype(number.dtype)}({bare(number)})"


def scalar(number: Any) -> str:
    return bare(number) if number.dtype in _OF_PYTHON else typed(number)


def uniform(data: np.ndarray) -> str:
    type = Type(data.shape, data.dtype)
    if not data.any():
        return making("zeros", type)
    return (
        making("ones", type)
        if data.flat[0] == 1
        else f"np.full({shape(data.shape)}, {scalar(data.flat[0])})"
    )


def array(data: np.ndarray) -> str:
    def nested(part: np.ndarray) -> str:
        return f"[{', '.join(map(nested, part))}]" if part.ndim else bare(part)

    if not data.size:
        return uniform(data)
    return f"np.array({nested(data)}{'' if data.dtype in _OF_PYTHON else ', ' + dtype(data.dtype)})"


def string(text: str) -> str:
    """For use in an operation's text."""
    return ascii(text).replace("{", r"\x7b").replace("}", r"\x7d")
