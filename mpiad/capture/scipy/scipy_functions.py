"""JAX versions of the SciPy functions that `jax.scipy` lacks, or defines in another way."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, ndimage, signal, special

from mpiad import functions
from mpiad.capture.numpy import numpy_functions
from mpiad.capture.numpy.numpy_functions import Shapes, hermitian
from mpiad.capture.scipy import host

_PADDING = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "symm": "symmetric",
}
_PADDING |= {
    "grid-mirror": "symmetric",
    "grid-wrap": "wrap",
    "circular": "wrap",
    "symmetric": "symmetric",
}

# In JAX's words.
_EXTENSIONS = {"grid-wrap": "wrap", "reflect": "reflect", "mirror": "mirror", "nearest": "nearest"}


def beta(a: Any, b: Any) -> Any:
    signs = (special.gammasgn(lax.stop_gradient(x)) for x in (a, b, a + b))
    return math.prod(signs) * jnp.exp(functions.betaln(a, b))


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    """JAX's drops the terms whose weight is zero, and with them the derivative in that weight."""
    if b is None:
        return special.logsumexp(a, axis, keepdims=keepdims)
    a, b = jnp.broadcast_arrays(a, b)
    shift = lax.stop_gradient(jnp.max(a.real, axis, keepdims=True, initial=-jnp.inf, where=b != 0))
    shift = jnp.where(jnp.isfinite(shift), shift, 0)
    # A term with no weight may be NaN, or too large for exp. The slope in its weight is then as
    # large as can be.
    exponents, largest = a - shift, math.log(jnp.finfo(a.dtype).max) - 1
    exponents = jnp.where((b != 0) | (exponents.real < largest), exponents, largest)
    result = jnp.log(jnp.sum(b * jnp.exp(exponents), axis, keepdims=True)) + shift
    return result if keepdims else jnp.squeeze(result, axis)


def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """BLAS scales a vector, so that its squares neither overflow nor vanish."""
    if a.ndim == 1 and ord in (None, 2) and axis is None and not keepdims:
        return functions.norm(a)
    return jnp.linalg.norm(a, ord, axis, keepdims)


def solve(
    a: Any, b: Any, lower: bool = False, assume_a: str | None = None, transposed: bool = False
) -> Any:
    kind = (assume_a or "gen")[:3]
    if kind in ("pos", "her"):
        a = hermitian(a, lower)
    elif kind == "sym":
        a = jnp.tril(a) + jnp.tril(a, -1).mT if lower else jnp.triu(a) + jnp.triu(a, 1).mT
    elif kind not in ("gen", "ban"):
        below, above = {
            "dia": (0, 0),
            "tri": (1, 1),
            "upp": (0, a.shape[-1]),
            "low": (a.shape[-1], 0),
        }[kind]
        a = jnp.triu(jnp.tril(a, above), -below)
    return jnp.linalg.solve(a.mT if transposed else a, b)


def cholesky(a: Any, lower: bool = False) -> Any:
    return numpy_functions.cholesky(a, not lower)


def cho_factor(a: Any, lower: bool = False) -> Any:
    return cholesky(a, lower), jnp.array(lower)


def cho_solve(c_and_lower: Any, b: Any) -> Any:
    c, lower = c_and_lower
    return linalg.cho_solve((jnp.where(lower != 0, jnp.tril(c), jnp.triu(c).mT.conj()), True), b)


def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0) -> Any:
    return linalg.lu_solve((lu_and_piv[0], lu_and_piv[1].real.astype(np.int32)), b, trans)


def solve_banded(l_and_u: Any, ab: Any, b: Any) -> Any:
    band, columns = jnp.indices(ab.shape).reshape(2, -1)
    rows = columns + band - l_and_u[1]
    is_inside = (rows >= 0) & (rows < ab.shape[1])
    return host.solve(
        jnp.where(is_inside, rows, columns), columns, jnp.where(is_inside, ab.ravel(), 0), b
    )


def solveh_banded(ab: Any, b: Any, lower: bool = False) -> Any:
    half = ab if lower else ab[::-1]  # The diagonal comes first.
    mirrored = [jnp.roll(half[k].conj(), k if lower else -k) for k in range(len(half) - 1, 0, -1)]
    rows = jnp.stack([*mirrored, half[0].real.astype(ab.dtype), *half[1:]])
    return solve_banded((len(ab) - 1,) * 2, rows if lower else rows[::-1], b)


def givens(f: Any, g: Any) -> Any:
    r = jnp.where((f < 0) | ((f == 0) & (g < 0)), -1, 1) * functions.hypot(f, g)
    return f / r, g / r, r


def lstsq(a: Any, b: Any, cond: Any = None, *, shapes: Shapes) -> Any:
    return numpy_functions.lstsq(a, b, -1 if cond is None else cond, shapes=shapes)


def trigonometric(
    is_sine: bool,
    is_inverse: bool,
    x: Any,
    type: int = 2,
    n: Any = None,
    axis: int = -1,
    norm: Any = None,
) -> Any:
    """Each of the eight transforms sums cos or sin(pi (k + a) (j + b) / m) x[j], which is an FFT of
    length 2 m.
    """
    if jnp.iscomplexobj(x):
        real, imag = (
            trigonometric(is_sine, is_inverse, part, type, n, axis, norm)
            for part in (x.real, x.imag)
        )
        return real + 1j * imag
    x = jnp.moveaxis(x, axis, -1)[..., :n]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (n or x.shape[-1]) - x.shape[-1])])
    type, j = {2: 3, 3: 2}.get(type, type) if is_inverse else type, np.arange(x.shape[-1])
    a, b = {1: (is_sine, is_sine), 2: (is_sine, 0.5), 3: (0.5, is_sine), 4: (0.5, 0.5)}[type]
    m = len(j) + (type == 1) * (1 if is_sine else -1)
    before, after = np.where((j + b) % m == 0, 1.0, 2.0), np.ones(len(j))
    if norm == "ortho":
        before, after = np.sqrt(2 * before), np.where((j + a) % m == 0, 0.5**0.5, 1)
    power = {"ortho": 0.5, "forward": not is_inverse, "none": 0}.get(norm, is_inverse)
    dtype = np.promote_types(x.dtype, np.complex64)
    spectrum = jnp.fft.fft(x * (before * np.exp(-1j * np.pi * a * j / m)).astype(dtype), 2 * m)[
        ..., : len(j)
    ]
    sums = spectrum * (after * np.exp(-1j * np.pi * (j + a) * b / m) / (2 * m) ** power).astype(
        dtype
    )
    return jnp.moveaxis(-sums.imag if is_sine else sums.real, -1, axis)


def unscaled(
    is_sine: bool, is_inverse: bool, x: Any, type: int = 2, *args: Any, **options: Any
) -> Any:
    """`fftpack` does not scale its inverse transforms."""
    options = dict(zip(("n", "axis", "norm"), args)) | options
    options["norm"] = options.get("norm") or "none"
    return trigonometric(is_sine, is_inverse, x, type, **options)


def along_axes(
    transform: Callable[..., Any],
    x: Any,
    type: int = 2,
    s: Any = None,
    axes: Any = None,
    norm: Any = None,
) -> Any:
    sizes = None if s is None else np.atleast_1d(s).tolist()
    axes = range(-len(sizes or x.shape), 0) if axes is None else np.atleast_1d(axes).tolist()
    for axis, n in zip(axes, sizes or [None] * len(axes)):
        x = transform(x, type, None if n == -1 else n, axis, norm)
    return x


def _padded(x: Any, widths: Any, mode: str, fill: Any) -> Any:
    if mode in ("constant", "grid-constant", "fill"):
        return jnp.pad(x, widths, constant_values=fill)
    return jnp.pad(x, widths, _PADDING[mode])


def _valid_correlation(x: Any, weights: Any) -> Any:
    if weights.size > 64:
        return signal.convolve(x, jnp.flip(weights), "valid")
    shape = np.subtract(x.shape, weights.shape) + 1
    return sum(
        weights[at] * lax.slice(x, at, (at + shape).tolist()) for at in np.ndindex(weights.shape)
    )


def filtered(
    flips: bool, input: Any, weights: Any, mode: str = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    sizes = np.array(weights.shape)
    before = sizes // 2 + np.broadcast_to(origin, sizes.shape)
    widths = np.stack([before, sizes - 1 - before], 1)
    kernel = jnp.flip(weights) if flips else weights.conj()
    return _valid_correlation(
        _padded(input, widths[:, ::-1] if flips else widths, mode, cval), kernel
    )


def filtered1d(
    flips: bool, input: Any, weights: Any, axis: int = -1, origin: int = 0, **options: Any
) -> Any:
    is_along = np.arange(input.ndim) == axis % input.ndim
    kernel = jnp.asarray(weights, jnp.result_type(input, weights)).reshape(
        np.where(is_along, len(weights), 1)
    )
    return filtered(flips, input, kernel, origin=origin * is_along, **options)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    truncate: float = 4.0,
    radius: Any = None,
    **options: Any,
) -> Any:
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return filtered1d(False, input, (weights / weights.sum()).astype(input.dtype), axis, **options)


def uniform_filter1d(input: Any, size: int, axis: int = -1, **options: Any) -> Any:
    return filtered1d(False, input, np.full(size, 1 / size, input.dtype), axis, **options)


def separable(filter1d: Callable[..., Any], input: Any, size: Any = 3, **options: Any) -> Any:
    for axis, width in enumerate(np.broadcast_to(size, input.ndim).tolist()):
        input = filter1d(input, width, axis, **options) if width else input
    return input


def laplace(input: Any, **options: Any) -> Any:
    return sum(
        filtered1d(False, input, np.array([1, -2, 1], input.dtype), axis, **options)
        for axis in range(input.ndim)
    )


def sobel(input: Any, axis: int = -1, **options: Any) -> Any:
    result = filtered1d(False, input, np.array([-1, 0, 1], input.dtype), axis, **options)
    for other in sorted(set(range(input.ndim)) - {axis % input.ndim}):
        result = filtered1d(False, result, np.array([1, 2, 1], input.dtype), other, **options)
    return result


def map_coordinates(
    input: Any, coordinates: Any, order: int = 3, mode: str = "constant", cval: Any = 0.0
) -> Any:
    if order != 1:
        raise NotImplementedError(order)
    if mode != "constant":
        return ndimage.map_coordinates(input, list(coordinates), order, _EXTENSIONS[mode])
    is_inside = jnp.all(
        jnp.stack([(c >= 0) & (c <= n - 1) for c, n in zip(coordinates, input.shape)]), 0
    )
    return jnp.where(is_inside, map_coordinates(input, coordinates, order, "nearest"), cval)


def convolve(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    if mode == "valid" and in1.size < in2.size:
        in1, in2 = in2, in1
    reach = np.array(in2.shape) - 1
    widths = {
        "full": (reach, reach),
        "same": (reach - reach // 2, reach // 2),
        "valid": (0 * reach, 0 * reach),
    }[mode]
    return _valid_correlation(
        _padded(in1, np.transpose(widths), boundary, fillvalue), jnp.flip(in2)
    )


def correlate(in1: Any, in2: Any, mode: str = "full") -> Any:
    return convolve(in1, jnp.flip(in2).conj(), mode)


def correlate2d(in1: Any, in2: Any, *args: Any, **options: Any) -> Any:
    """It centres a kernel of even size on the other side than `correlate` does."""
    return jnp.flip(convolve(jnp.flip(in1), in2.conj(), *args, **options))


def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    x, count = jnp.moveaxis(x, axis, -1), max(a.size, b.size)
    b, a = (jnp.pad(c.ravel(), (0, count - c.size)) / a.ravel()[0] for c in (b, a))

    def step(delays: Any, sample: Any) -> tuple[Any, Any]:
        sums = jnp.pad(delays, [(0, 0)] * sample.ndim + [(0, 1)]) + b * sample[..., None]
        return sums[..., 1:] - a[1:] * sums[..., :1], sums[..., 0]

    delays = jnp.zeros((*x.shape[:-1], count - 1), jnp.result_type(a, b, x))
    delays, y = lax.scan(
        step, delays if zi is None else delays + jnp.moveaxis(zi, axis, -1), jnp.moveaxis(x, -1, 0)
    )
    return [jnp.moveaxis(y, 0, axis), *([] if zi is None else [jnp.moveaxis(delays, -1, axis)])]


def _steps(y: Any, x: Any, dx: Any, axis: int) -> tuple[Any, Any]:
    y = jnp.moveaxis(y, axis, -1)
    if x is None:
        return y, jnp.full(y.shape[-1] - 1, dx, y.real.dtype)
    return y, jnp.diff(x if x.ndim == 1 else jnp.moveaxis(x, axis, -1))


def cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    y, h = _steps(y, x, dx, axis)
    areas = h * (y[..., 1:] + y[..., :-1]) / 2
    return jnp.moveaxis(
        jnp.cumulative_sum(areas, axis=-1, include_initial=initial is not None), -1, axis
    )


def simpson(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, h = _steps(y, x, dx, axis)
    slope, areas = jnp.diff(y) / h, h * (y[..., 1:] + y[..., :-1]) / 2
    if h.shape[-1] < 2:
        return areas.sum(-1)
    # Each pair of intervals shares a parabola. One that is left over takes that of the last three
    # points.
    bend, steps = jnp.diff(slope) / (h[..., 1:] + h[..., :-1]), np.arange(h.shape[-1])
    return (areas - bend[..., np.minimum(steps // 2 * 2, steps[-2])] * h**3 / 6).sum(-1)


def gemm(
    alpha: Any, a: Any, b: Any, beta: Any = 0, c: Any = 0, trans_a: int = 0, trans_b: int = 0
) -> Any:
    return alpha * (a.T if trans_a else a) @ (b.T if trans_b else b) + beta * c


def gemv(alpha: Any, a: Any, x: Any, beta: Any = 0, y: Any = 0, trans: int = 0) -> Any:
    return gemm(alpha, a, x, beta, y, trans)


def _distances(a: Any, b: Any, metric: str) -> Any:
    if metric == "cosine":
        return 1 - jnp.vecdot(a, b) / (jnp.linalg.norm(a, axis=-1) * jnp.linalg.norm(b, axis=-1))
    if metric in ("cityblock", "chebyshev"):
        return (jnp.sum if metric == "cityblock" else jnp.max)(jnp.abs(a - b), -1)
    squares = jnp.sum((a - b) ** 2, -1)
    # The distance of a point from itself stays zero however the point moves.
    roots = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    return {"euclidean": roots, "sqeuclidean": squares}[metric]


def cdist(a: Any, b: Any, metric: str = "euclidean") -> Any:
    return _distances(a[:, None], b, metric)


def pdist(points: Any, metric: str = "euclidean") -> Any:
    first, second = np.triu_indices(len(points), 1)
    return _distances(points[first], points[second], metric)


def squareform(x: Any, *, shapes: Shapes) -> Any:
    if x.ndim == 2:
        return x[np.triu_indices(len(x), 1)]
    upper = jnp.zeros(shapes[0], x.dtype).at[np.triu_indices(shapes[0][0], 1)].set(x)
    return upper + upper.T


def piecewise_polynomial(c: Any, breaks: Any, x: Any, order: int, extrapolates: bool) -> Any:
    direction = jnp.sign(breaks[-1] - breaks[0])
    piece = jnp.clip(
        jnp.searchsorted(direction * breaks, direction * x, "right") - 1, 0, len(breaks) - 2
    )
    offset, total = (x - breaks[piece])[:, None], jnp.zeros((len(x), c.shape[2]), c.dtype)
    for power in range(len(c) - 1, order - 1, -1):
        total = total * offset + math.perm(power, order) * c[-1 - power, piece]
    is_inside = (x >= breaks.min()) & (x <= breaks.max())
    return total if extrapolates else jnp.where(is_inside[:, None], total, np.nan)


def orthogonal(family: str, n: int, x: Any) -> Any:
    return numpy_functions.series(family, x, np.eye(n + 1, dtype=x.dtype)[n])


def bessel(name: str, order: Any = None) -> Callable[..., Any]:
    return (
        functools.partial(host.bessel, name)
        if order is None
        else functools.partial(host.bessel, name, float(order))
    )
