"""The JAX function behind each of NumPy's elementwise functions."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpiad import functions

_SMOOTH = """
    add subtract multiply true_divide power float_power remainder fmod negative positive reciprocal
    square cbrt absolute fabs conjugate copysign maximum minimum fmax fmin exp exp2 expm1 log log2
    log10 log1p sin cos tan arctan arctan2 sinh cosh tanh arctanh deg2rad rad2deg degrees radians
    matmul vecdot matvec vecmat
"""
# Their derivative is zero, so their results are guarded and go on as passive data.
_STEPWISE = """
    floor ceil trunc rint sign floor_divide heaviside less less_equal greater greater_equal equal
    not_equal isnan isinf isfinite signbit logical_and logical_or logical_not logical_xor spacing
"""


def _ldexp(x: Array, exponent: Array) -> Array:
    return x * 2 ** lax.stop_gradient(exponent)


def _exponent(x: Array) -> Array:
    return jnp.frexp(lax.stop_gradient(x))[1]


def _mantissa(x: Array) -> Array:
    return _ldexp(x, -_exponent(x).astype(x.dtype))


def _fraction(x: Array) -> Array:
    return x - jnp.trunc(lax.stop_gradient(x))


def _nextafter(x: Array, towards: Array) -> Array:
    neighbour = jnp.nextafter(lax.stop_gradient(x), lax.stop_gradient(towards))
    return x + lax.stop_gradient(neighbour - x)


def _with_signed_zeros(
    function: Callable[[Array], Array], is_cut_real: bool
) -> Callable[[Array], Array]:
    """Make a complex function take the side of its branch cut that a zero's sign names.

    NumPy does so, while XLA always takes the positive side.
    """

    def mirrored(z: Array, flips: Array) -> Array:
        return jnp.where(flips, jnp.conj(z) if is_cut_real else -z, z)

    def sided(z: Array) -> Array:
        if not jnp.iscomplexobj(z):
            return function(z)
        flips = jnp.signbit(z.imag if is_cut_real else z.real)
        return mirrored(function(mirrored(z, flips)), flips)

    return sided


def _arccosh(x: Array) -> Array:
    """`arccosh` with no kink along its cut, where JAX's tests the sign of the real part."""
    y = lax.acosh(x)
    return jnp.where(lax.stop_gradient(y).real < 0, -y, y) if jnp.iscomplexobj(x) else y


def direction(z: Array) -> Array:
    """The sign of a complex number."""
    return z / jnp.abs(jnp.where(z == 0, 1, z))


JAX: dict[np.ufunc, Callable[..., Array]] = {
    **{
        getattr(np, name): getattr(jnp, name)
        for name in (_SMOOTH + _STEPWISE).split()
        if hasattr(np, name)
    },
    **{
        getattr(np, name): _with_signed_zeros(getattr(jnp, name), is_cut_real=name != "arcsinh")
        for name in ("arccos", "arcsin", "arcsinh", "sqrt")
    },
    np.arccosh: _with_signed_zeros(_arccosh, is_cut_real=True),
    np.hypot: functions.hypot,
    np.ldexp: _ldexp,
    np.logaddexp: functions.logaddexp,
    np.logaddexp2: functions.logaddexp2,
    np.nextafter: _nextafter,
}
IS_STEPWISE = frozenset(getattr(np, name) for name in _STEPWISE.split())
# For each of two results, its function and whether that is stepwise.
PAIRS: dict[np.ufunc, tuple[tuple[Callable[..., Array], bool], ...]] = {
    np.divmod: ((jnp.floor_divide, True), (jnp.remainder, False)),
    np.frexp: ((_mantissa, False), (_exponent, True)),
    np.modf: ((_fraction, False), (jnp.trunc, True)),
}
