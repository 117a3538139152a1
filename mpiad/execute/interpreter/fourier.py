"""Instructions for Fourier transforms along one axis.

The matrix of a complex one is its own transpose.
"""

from typing import Any

import numpy as np

from mpiad.execute.interpreter import moves
from mpiad.execute.interpreter.code import Code, NoRule, Shape, Variable

_OPPOSITE: dict[Any, Any] = {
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
    function: Any, code: Code, x: Variable, n: Any = None, axis: int = -1, norm: Any = None
) -> Variable:
    """`function` is `np.fft.fft` or `np.fft.ifft`."""
    if n not in (None, x.shape[axis]):
        raise NoRule

    def transformed(z: Any) -> Any:
        return function(z, None, axis, norm)

    def back(bar: Any) -> Any:
        return function(
            bar, None, axis, norm, bar if bar.flags.carray and bar.dtype.kind == "c" else None
        )

    return code.linear(transformed, moves.cast(code, x, _complex(x)), x.shape, back, work=0)


def from_real(code: Code, x: Variable, n: Any = None, axis: int = -1, norm: Any = None) -> Variable:
    length = x.shape[axis]
    if n not in (None, length):
        raise NoRule

    def back(bar: Any) -> Any:
        return np.fft.fft(bar, length, axis, norm).real

    shape = _with_length(x, axis, length // 2 + 1)
    return code.linear(
        lambda x: np.fft.rfft(x, None, axis, norm), x, shape, back, dtype=_complex(x), work=0
    )


def to_real(code: Code, z: Variable, n: Any = None, axis: int = -1, norm: Any = None) -> Variable:
    modes, z = z.shape[axis], moves.cast(code, z, _complex(z))
    length = 2 * (modes - 1) if n is None else n
    if length // 2 + 1 != modes:
        raise NoRule

    def back(bar: Any) -> Any:
        part = np.conjugate(np.fft.rfft(bar, None, axis, _OPPOSITE[norm]))
        # These modes stand for their mirror images too.
        np.moveaxis(part, axis, 0)[1 : (length + 1) // 2] *= 2
        return part

    shape, dtype = _with_length(z, axis, length), np.finfo(z.dtype).dtype
    return code.linear(
        lambda z: np.fft.irfft(z, length, axis, norm), z, shape, back, dtype=dtype, work=0
    )
