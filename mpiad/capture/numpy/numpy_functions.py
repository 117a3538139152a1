"""JAX versions of the NumPy functions that `jax.numpy` lacks, or defines in another way."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.trace import tape_ops

Shapes = tuple[tuple[int, ...], ...]

# For each family of polynomials, (a, b, c) in P[n + 1] = (a x + b) P[n] - c P[n - 1].
RECURRENCES = {
    "polynomial.polyval": lambda n: (1, 0, 0),
    "chebyshev.chebval": lambda n: (2 if n else 1, 0, 1),
    "legendre.legval": lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1)),
    "laguerre.lagval": lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1)),
    "hermite.hermval": lambda n: (2, 0, 2 * n),
    "hermite_e.hermeval": lambda n: (1, 0, n),
}


def series(family: str, x: Any, c: Any, tensor: bool = True) -> Any:
    c = jnp.atleast_1d(c)
    c = c.reshape(c.shape + (1,) * x.ndim) if tensor else c
    previous, current = jnp.zeros_like(x), jnp.ones_like(x)
    total = c[0] * current
    for n in range(len(c) - 1):
        a, b, weight = RECURRENCES[family](n)
        previous, current = current, (a * x + b) * current - weight * previous
        total += c[n + 1] * current
    return total


def pad(
    array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None, **options: Any
) -> Any:
    if mode == "empty":
        raise NotImplementedError(mode)
    widths = _pairs(pad_width, array.ndim)
    options = {
        name: _pairs(x, array.ndim) if type(x) is tuple else x for name, x in options.items()
    }
    if constant_values is None or constant_values.ndim == 0:
        return jnp.pad(array, widths, mode, **options, **_given(constant_values=constant_values))
    values = jnp.broadcast_to(constant_values, (array.ndim, 2))
    for axis in range(array.ndim):
        shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in widths[axis]]
        before, after = (jnp.full(shape, values[axis, side]) for side, shape in enumerate(shapes))
        array = jnp.concatenate([before, array, after], axis)
    return array


def _pairs(numbers: Any, ndim: int) -> Any:
    """One for each side of each axis.

    JAX takes only some of the shapes that NumPy broadcasts to that.
    """
    return tuple(map(tuple, np.broadcast_to(numbers, (ndim, 2)).tolist()))


def _given(**options: Any) -> dict[str, Any]:
    return {name: option for name, option in options.items() if option is not None}


def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else np.atleast_1d(axis).tolist()
    spacings = (
        spacings
        if len(spacings) == len(axes)
        else (spacings or (jnp.ones((), f.real.dtype),)) * len(axes)
    )
    results = []
    for along, spacing in zip(axes, spacings):
        y = jnp.moveaxis(f, along, -1)
        h = jnp.diff(spacing) if spacing.ndim else jnp.full(y.shape[-1] - 1, spacing)
        slope = jnp.diff(y) / h
        bend = jnp.diff(slope) / (h[:-1] + h[1:])
        first, last = slope[..., :1], slope[..., -1:]
        if edge_order == 2:
            first, last = first - h[0] * bend[..., :1], last + h[-1] * bend[..., -1:]
        inner = (
            slope[..., :-1] + h[:-1] * bend
            if spacing.ndim
            else (y[..., 2:] - y[..., :-2]) / (2 * spacing)
        )
        results.append(jnp.moveaxis(jnp.concatenate([first, inner, last], -1), -1, along))
    return results


def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return jnp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    return jnp.select([condition != 0 for condition in condlist], list(choicelist), default)


def full(shape: Any, fill_value: Any) -> Any:
    return tape_ops.convert(
        fill_value, shape=tuple(np.atleast_1d(shape).tolist()), dtype=fill_value.dtype
    )


def arange(start: Any, stop: Any = None, step: Any = 1, *, shapes: Shapes) -> Any:
    return (0 if stop is None else start) + step * jnp.arange(shapes[0][0], dtype=start.dtype)


def bincount(x: Any, weights: Any = None, *, shapes: Shapes) -> Any:
    return jnp.zeros(shapes[0], weights.dtype).at[x].add(weights)


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, keepdims: bool = False
) -> Any:
    return jnp.average(a, axis, weights, returned, keepdims)


def cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, **weights: Any
) -> Any:
    return jnp.cov(m, y, rowvar, bias, ddof, **weights)


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    """Without the clipping to 1, which only removes rounding but would remove the curvature there
    too.
    """
    c = jnp.cov(x, y, rowvar)
    deviations = jnp.sqrt(jnp.diagonal(jnp.atleast_2d(c)).real)
    return (c / deviations[:, None] / deviations).reshape(c.shape)


def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    return jnp.histogram2d(x, y, bins, range, weights, density)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    return jnp.histogram(a, bins, range, weights, density)


def sort(a: Any, axis: Any = -1) -> Any:
    return jnp.sort(a, axis)


def hermitian(a: Any, lower: Any) -> Any:
    """The matrix that LAPACK sees when it reads one triangle."""
    half = jnp.tril(a, -1) if lower else jnp.triu(a, 1)
    return half + half.mT.conj() + jnp.where(jnp.eye(a.shape[-1], dtype=bool), a.real, 0)


def cholesky(a: Any, upper: bool = False) -> Any:
    factor = lax.linalg.cholesky(hermitian(a, not upper))
    return factor.mT.conj() if upper else factor


def cutoff(a: Any, rcond: Any) -> float:
    """Where `lstsq` takes singular values for zero, relative to the largest."""
    epsilon = float(np.finfo(np.result_type(a.dtype, np.float32)).eps)
    return epsilon * max(a.shape[-2:]) if rcond is None else epsilon if rcond < 0 else rcond


def pinv(a: Any, rcond: Any = None, rtol: Any = 1e-15) -> Any:
    return jnp.linalg.pinv(a, cutoff(a, rtol) if rcond is None else rcond)


def lstsq(a: Any, b: Any, rcond: Any = None, *, shapes: Shapes) -> Any:
    """Through the pseudoinverse, whose derivative does not need the singular values to differ."""
    x, s = jnp.linalg.pinv(a, cutoff(a, rcond)) @ b, jnp.linalg.svdvals(a)
    error = b - a @ x
    squares = jnp.sum((error * error.conj()).real, 0)
    residuals = jnp.zeros(shapes[1]) if 0 in shapes[1] else squares.reshape(shapes[1])
    return [x, residuals, jnp.sum(s > cutoff(a, rcond) * s[0]), s][: len(shapes)]


def polyfit(x: Any, y: Any, deg: int, w: Any = None) -> Any:
    matrix = jnp.stack([lax.integer_pow(x, power) for power in range(deg, -1, -1)], -1)
    if w is not None:
        matrix, y = matrix * w[:, None], (y.T * w).T
    q, r = jnp.linalg.qr(matrix)
    return jnp.linalg.solve(r, q.T.conj() @ y)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    """JAX's has no derivative where x is zero."""
    powers = [lax.integer_pow(x, power) for power in range(len(x) if N is None else N)]
    return jnp.stack(powers if increasing else powers[::-1], -1)


def _singular_values(a: Any) -> np.ndarray:
    s = np.linalg.svd(np.asarray(a), compute_uv=False)
    return s / np.maximum(s[..., :1], np.finfo(s.dtype).tiny)


def drops_only_noise(a: Any, rcond: Any = None, hermitian: Any = None, rtol: Any = 1e-15) -> bool:
    """The derivative of the pseudoinverse holds if the singular values that it drops are zero."""
    s = _singular_values(a)
    is_kept = s > (cutoff(np.asarray(a), rtol) if rcond is None else rcond)
    smallest = np.min(s, axis=-1, where=is_kept, initial=1, keepdims=True)
    return bool(
        np.all(is_kept | (s < np.sqrt(np.finfo(s.dtype).eps) * smallest)) and is_kept[..., 0].all()
    )


def fits_with_all_but_noise(a: Any, b: Any, rcond: Any = None) -> bool:
    return drops_only_noise(a, cutoff(np.asarray(a), rcond))


def has_kink(a: Any, order: Any) -> bool:
    """Whether the matrix norm of this order has no derivative, since singular values meet each
    other or zero.
    """
    s = _singular_values(a)
    gaps = -np.diff(s, append=0) <= np.finfo(s.dtype).eps ** (2 / 3)
    return bool(
        np.any(gaps[..., {2: slice(1), -2: slice(-2, None), "nuc": slice(-1, None)}[order]])
    )
