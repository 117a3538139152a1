"""Sparse solves and Bessel functions, which JAX lacks and so has SciPy compute during a replay.

A sparse matrix is given as three arrays: the `rows`, the `columns` and the `data` of its entries.
Entries at the same position add up.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import Buffer, buffer_callback
from numpy import ndarray

from mpiad.errors import Error, located
from mpiad.runtime import devices

if TYPE_CHECKING:
    from scipy.sparse.linalg import SuperLU

_FACTORISATIONS_KEPT = 6
# The latest matrices and their factors, the most recently used first.
_factorisations: list[tuple[tuple[ndarray, ...], "SuperLU | None"]] = []
_lock = threading.Lock()

# The derivative of each is a times the function of the order below, plus b times that of the order
# above.
_BESSEL = {"jv": (0.5, -0.5), "yv": (0.5, -0.5), "iv": (0.5, 0.5), "kv": (-0.5, -0.5)}


@functools.cache
def _on_host(function: Callable[..., ndarray | float], name: str) -> Callable[..., jax.Array]:
    """Wrap a NumPy function as a JAX function whose result is like its last operand.

    A jaxpr shows it as `scipy_<name>`. `jax.pure_callback` would not do, since it runs on a thread
    where JAX is limited to single precision.
    """

    def callback(context: object, out: Buffer, *buffers: Buffer) -> None:
        np.asarray(out)[...] = function(*map(np.asarray, buffers))

    def call(*operands: jax.Array) -> jax.Array:
        if devices.for_recordings().platform != "cpu":
            text = "Sparse solves and Bessel functions need the CPU for a gradient. "
            raise Error(located(text + "Unset MPIAD_DEVICE."))
        result = jax.ShapeDtypeStruct(operands[-1].shape, operands[-1].dtype)
        return buffer_callback(callback, result, vmap_method="sequential")(*operands)

    call.__name__ = f"scipy_{name}"
    return jax.jit(call)


def factorised(
    rows: ndarray, columns: ndarray, data: ndarray, size: int, is_triangular: bool = False
) -> "SuperLU | None":
    """The LU factors of a sparse matrix, or None if it is singular.

    The last few are remembered, so a loop's matrix is factorised once for both sweeps.
    """
    from scipy import sparse
    from scipy.sparse import linalg

    key = data, rows, columns, np.array([size, is_triangular, data.dtype.num])
    with _lock:
        for position, (known, factors) in enumerate(_factorisations):
            if all(map(np.array_equal, known, key)):
                _factorisations.insert(0, _factorisations.pop(position))
                return factors
        options = {"permc_spec": "NATURAL", "diag_pivot_thresh": 0} if is_triangular else {}
        try:
            matrix = sparse.csc_array((data, (rows, columns)), (size, size))
            factors = linalg.splu(matrix, **options)
        except RuntimeError:
            factors = None
        _factorisations.insert(0, (tuple(map(np.array, key)), factors))
        del _factorisations[_FACTORISATIONS_KEPT:]
        return factors


@functools.cache
def _solver(trans: str, is_triangular: bool) -> Callable[..., ndarray | float]:
    """A host function that solves with a matrix (`trans` is "N") or with its transpose ("T")."""

    def solve(rows: ndarray, columns: ndarray, data: ndarray, b: ndarray) -> ndarray | float:
        factors = factorised(rows, columns, data, len(b), is_triangular)
        return np.nan if factors is None else factors.solve(b, trans)

    return solve


def product(
    rows: jax.Array, columns: jax.Array, data: jax.Array, x: jax.Array, size: int
) -> jax.Array:
    """A sparse matrix with `size` rows times a dense vector or matrix."""
    coefficients = data.reshape(-1, *(1,) * (x.ndim - 1))
    terms = coefficients * jnp.asarray(x).at[columns].get(mode="promise_in_bounds")
    zeros = jnp.zeros((size, *x.shape[1:]), terms.dtype)
    return zeros.at[rows].add(terms, mode="promise_in_bounds")


def solve(
    rows: jax.Array, columns: jax.Array, data: jax.Array, b: jax.Array, is_triangular: bool = False
) -> jax.Array:
    """Solve a sparse system, with derivatives in `data` and `b`. A singular matrix gives NaN."""
    dtype = jnp.result_type(data, b, np.float32)
    data = data.astype(dtype)
    b = b.astype(dtype)

    def solver(trans: str) -> Callable[[object, jax.Array], jax.Array]:
        call = _on_host(_solver(trans, is_triangular), f"solve_{trans}")
        return lambda _, y: call(rows, columns, lax.stop_gradient(data), y)

    return lax.custom_linear_solve(
        lambda x: product(rows, columns, data, x, len(b)), b, solver("N"), solver("T")
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def bessel(name: str, order: jax.Array, x: jax.Array) -> jax.Array:
    """SciPy's `jv`, `yv`, `iv` or `kv`, with derivatives in `x` and none in the order."""
    from scipy import special

    order, x = jnp.broadcast_arrays(order, x)
    return _on_host(getattr(special, name), name)(order, x)


@bessel.defjvp
def _bessel_jvp(
    name: str, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    order, x = primals
    below, above = _BESSEL[name]
    slope = below * bessel(name, order - 1, x) + above * bessel(name, order + 1, x)
    return bessel(name, order, x), slope * tangents[1]
