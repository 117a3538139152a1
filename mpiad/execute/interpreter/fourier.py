"""Instructions for Fourier transforms along one axis.

The matrix of a complex one is its own transpose.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy import ndarray

from mpiad.execute.interpreter import moves
from mpiad.execute.interpreter.code import SUMS, Code, NoRule, Shape, Variable

Norm = Literal["backward", "forward", "ortho"] | None
Transform = Callable[..., ndarray]  # `np.fft.fft` or `np.fft.ifft`.

_OPPOSITE: dict[Norm, Norm] = {
    None: "forward",
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


def _with_length(x: Variable, axis: int, length: int) -> Shape:
    return tuple([length if n == axis % x.ndim else old for n, old in enumerate(x.shape)])


def _complex(x: Variable) -> np.dtype:
    if x.dtype.char not in "fdFD":
        raise NoRule
    return np.promote_types(x.dtype, np.complex64)


def transform(
    function: Transform,
    code: Code,
    x: Variable,
    n: int | None = None,
    axis: int = -1,
    norm: Norm = None,
) -> Variable:
    """A complex transform, or its inverse."""
    if n not in (None, x.shape[axis]):
        raise NoRule

    def transformed(z: ndarray) -> ndarray:
        return function(z, None, axis, norm)

    def back(bar: ndarray) -> ndarray:
        out = bar if bar.flags.carray and bar.dtype.kind == "c" else None
        return function(bar, None, axis, norm, out)

    return code.linear(
        transformed, moves.cast(code, x, _complex(x)), x.shape, back, work=0, form=SUMS
    )


def from_real(
    code: Code, x: Variable, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Variable:
    length = x.shape[axis]
    if n not in (None, length):
        raise NoRule

    def back(bar: ndarray) -> ndarray:
        return np.fft.fft(bar, length, axis, norm).real

    def transformed(x: ndarray) -> ndarray:
        return np.fft.rfft(x, None, axis, norm)

    shape = _with_length(x, axis, length // 2 + 1)
    return code.linear(transformed, x, shape, back, dtype=_complex(x), work=0, form=SUMS)


def to_real(
    code: Code, z: Variable, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Variable:
    modes = z.shape[axis]
    z = moves.cast(code, z, _complex(z))
    length = 2 * (modes - 1) if n is None else n
    if length // 2 + 1 != modes:
        raise NoRule

    def back(bar: ndarray) -> ndarray:
        part = np.conjugate(np.fft.rfft(bar, None, axis, _OPPOSITE[norm]))
        # These modes stand for their mirror images too.
        np.moveaxis(part, axis, 0)[1 : (length + 1) // 2] *= 2
        return part

    def transformed(z: ndarray) -> ndarray:
        return np.fft.irfft(z, length, axis, norm)

    shape = _with_length(z, axis, length)
    return code.linear(
        transformed, z, shape, back, dtype=np.finfo(z.dtype).dtype, work=0, form=SUMS
    )
