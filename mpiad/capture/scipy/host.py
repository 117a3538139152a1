"""What JAX cannot compute, and so has SciPy compute during the replay: sparse solves and Bessel
functions.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from mpiad.errors import Error, located
from mpiad.runtime import devices

_FACTORISATIONS_KEPT = 6
_factorisations: list[tuple[tuple[Any, ...], Any]] = []
_lock = threading.Lock()

# The derivative of each is a times the function of the order below, plus b times that of the order
# above.
_BESSEL = {"jv": (0.5, -0.5), "yv": (0.5, -0.5), "iv": (0.5, 0.5), "kv": (-0.5, -0.5)}


@functools.cache
def _on_host(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A JAX function whose result is like its last operand, and which a jaxpr shows as
    `scipy_<name>`.

    `jax.pure_callback` would run on a thread where JAX is limited to single precision.
    """

    def callback(context: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = function(*map(np.asarray, buffers))

    def call(*operands: Any) -> Any:
        if devices.for_recordings().platform != "cpu":
            raise Error(
                located(
                    "Sparse solves and Bessel functions need the CPU for a gradient. Unset"
                    " MPIAD_DEVICE."
                )
            )
        result = jax.ShapeDtypeStruct(operands[-1].shape, operands[-1].dtype)
        return buffer_callback(callback, result, vmap_method="sequential")(*operands)

    call.__name__ = f"scipy_{name}"
    return jax.jit(call)


def factorised(rows: Any, columns: Any, data: Any, size: int, is_triangular: bool = False) -> Any:
    """None for a singular matrix. A loop's matrix is factorised once, for both sweeps."""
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
            factors = linalg.splu(
                sparse.csc_array((data, (rows, columns)), (size, size)), **options
            )
        except RuntimeError:
            factors = None
        _factorisations[:] = [
            (tuple(map(np.array, key)), factors),
            *_factorisations[: _FACTORISATIONS_KEPT - 1],
        ]
        return factors


@functools.cache
def _solver(trans: str, is_triangular: bool) -> Callable[..., Any]:
    def solve(rows: Any, columns: Any, data: Any, b: Any) -> Any:
        factors = factorised(rows, columns, data, len(b), is_triangular)
        return np.nan if factors is None else factors.solve(b, trans)

    return solve


def product(rows: Any, columns: Any, data: Any, x: Any, size: int) -> Any:
    """A sparse matrix with `size` rows times a dense vector or matrix."""
    terms = data.reshape(-1, *(1,) * (x.ndim - 1)) * jnp.asarray(x).at[columns].get(
        mode="promise_in_bounds"
    )
    return (
        jnp.zeros((size, *x.shape[1:]), terms.dtype).at[rows].add(terms, mode="promise_in_bounds")
    )


def solve(rows: Any, columns: Any, data: Any, b: Any, is_triangular: bool = False) -> Any:
    dtype = jnp.result_type(data, b, np.float32)
    data, b = data.astype(dtype), b.astype(dtype)

    def solver(trans: str) -> Callable[..., Any]:
        call = _on_host(_solver(trans, is_triangular), f"solve_{trans}")
        return lambda _, y: call(rows, columns, lax.stop_gradient(data), y)

    return lax.custom_linear_solve(
        lambda x: product(rows, columns, data, x, len(b)), b, solver("N"), solver("T")
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def bessel(name: str, order: Any, x: Any) -> Any:
    from scipy import special

    order, x = jnp.broadcast_arrays(order, x)
    return _on_host(getattr(special, name), name)(order, x)


@bessel.defjvp
def _bessel_jvp(name: str, primals: Any, tangents: Any) -> Any:
    (order, x), (below, above) = primals, _BESSEL[name]
    slope = below * bessel(name, order - 1, x) + above * bessel(name, order + 1, x)
    return bessel(name, order, x), slope * tangents[1]
