"""JAX versions of the SciPy functions that `jax.scipy` lacks, or defines in another way.

A function takes the parameters that its entry in `scipy_table` passes on, under SciPy's names.
Operands arrive as JAX arrays, and static sequences as tuples.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import linalg, ndimage, signal, special
from jax.typing import ArrayLike

from mpiad import functions
from mpiad.capture.numpy import numpy_functions
from mpiad.capture.numpy.numpy_functions import Shapes, hermitian
from mpiad.capture.scipy import host

_Axes: TypeAlias = int | tuple[int, ...] | None

# SciPy's names for the ways to extend an array beyond its edges, and those of `jnp.pad`.
_PADDING = {
    "circular": "wrap",
    "grid-mirror": "symmetric",
    "grid-wrap": "wrap",
    "mirror": "reflect",
    "nearest": "edge",
    "reflect": "symmetric",
    "symm": "symmetric",
    "symmetric": "symmetric",
    "wrap": "wrap",
}

# Likewise, with the names of JAX's `map_coordinates`.
_EXTENSIONS = {"grid-wrap": "wrap", "reflect": "reflect", "mirror": "mirror", "nearest": "nearest"}


def beta(a: Array, b: Array) -> Array:
    signs = (special.gammasgn(lax.stop_gradient(x)) for x in (a, b, a + b))
    return math.prod(signs) * jnp.exp(functions.betaln(a, b))


def logsumexp(
    a: Array, axis: _Axes = None, b: Array | None = None, keepdims: bool = False
) -> Array:
    """`logsumexp` with a derivative in weights that are zero, whose terms JAX's version drops."""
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


def norm(
    a: Array, ord: float | str | None = None, axis: _Axes = None, keepdims: bool = False
) -> Array:
    """A norm that scales a vector first, as BLAS does, so that no square overflows or vanishes."""
    if a.ndim == 1 and ord in (None, 2) and axis is None and not keepdims:
        return functions.norm(a)
    return jnp.linalg.norm(a, ord, axis, keepdims)


def solve(
    a: Array, b: Array, lower: bool = False, assume_a: str | None = None, transposed: bool = False
) -> Array:
    """Solve with the part of `a` that SciPy reads for this kind of matrix."""
    kind = (assume_a or "gen")[:3]
    if kind in ("pos", "her"):
        a = hermitian(a, lower)
    elif kind == "sym":
        a = jnp.tril(a) + jnp.tril(a, -1).mT if lower else jnp.triu(a) + jnp.triu(a, 1).mT
    elif kind not in ("gen", "ban"):
        size = a.shape[-1]
        bands = {"dia": (0, 0), "tri": (1, 1), "upp": (0, size), "low": (size, 0)}
        below, above = bands[kind]
        a = jnp.triu(jnp.tril(a, above), -below)
    return jnp.linalg.solve(a.mT if transposed else a, b)


def cholesky(a: Array, lower: bool = False) -> Array:
    return numpy_functions.cholesky(a, not lower)


def cho_factor(a: Array, lower: bool = False) -> tuple[Array, Array]:
    return cholesky(a, lower), jnp.array(lower)


def cho_solve(c_and_lower: tuple[Array, Array], b: Array) -> Array:
    c, lower = c_and_lower
    return linalg.cho_solve((jnp.where(lower != 0, jnp.tril(c), jnp.triu(c).mT.conj()), True), b)


def lu_solve(lu_and_piv: tuple[Array, Array], b: Array, trans: int = 0) -> Array:
    return linalg.lu_solve((lu_and_piv[0], lu_and_piv[1].real.astype(np.int32)), b, trans)


def solve_banded(l_and_u: tuple[int, int], ab: Array, b: Array) -> Array:
    band, columns = jnp.indices(ab.shape).reshape(2, -1)
    rows = columns + band - l_and_u[1]
    is_inside = (rows >= 0) & (rows < ab.shape[1])
    rows = jnp.where(is_inside, rows, columns)
    return host.solve(rows, columns, jnp.where(is_inside, ab.ravel(), 0), b)


def solveh_banded(ab: Array, b: Array, lower: bool = False) -> Array:
    half = ab if lower else ab[::-1]  # The diagonal comes first.
    mirrored = [jnp.roll(half[k].conj(), k if lower else -k) for k in range(len(half) - 1, 0, -1)]
    rows = jnp.stack([*mirrored, half[0].real.astype(ab.dtype), *half[1:]])
    return solve_banded((len(ab) - 1, len(ab) - 1), rows if lower else rows[::-1], b)


def givens(f: Array, g: Array) -> tuple[Array, Array, Array]:
    """LAPACK's `dlartg`: the cosine and sine of a plane rotation, and the length that it leaves."""
    r = jnp.where((f < 0) | ((f == 0) & (g < 0)), -1, 1) * functions.hypot(f, g)
    return f / r, g / r, r


def lstsq(a: Array, b: Array, cond: float | None = None, *, shapes: Shapes) -> list[Array]:
    return numpy_functions.lstsq(a, b, -1 if cond is None else cond, shapes=shapes)


def trigonometric(
    is_sine: bool,
    is_inverse: bool,
    x: Array,
    type: int = 2,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
) -> Array:
    """A discrete cosine or sine transform of type 1 to 4, or its inverse.

    Each of the eight transforms sums cos or sin(pi (k + a) (j + b) / m) x[j] over j, which is an
    FFT of length 2 m with a factor before it and one after.
    """
    if jnp.iscomplexobj(x):
        real, imag = (
            trigonometric(is_sine, is_inverse, part, type, n, axis, norm)
            for part in (x.real, x.imag)
        )
        return real + 1j * imag
    x = jnp.moveaxis(x, axis, -1)[..., :n]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (n or x.shape[-1]) - x.shape[-1])])
    type = {2: 3, 3: 2}.get(type, type) if is_inverse else type
    j = np.arange(x.shape[-1])
    a, b = {1: (is_sine, is_sine), 2: (is_sine, 0.5), 3: (0.5, is_sine), 4: (0.5, 0.5)}[type]
    m = len(j) + (type == 1) * (1 if is_sine else -1)
    before = np.where((j + b) % m == 0, 1.0, 2.0)
    after = np.ones(len(j))
    if norm == "ortho":
        before = np.sqrt(2 * before)
        after = np.where((j + a) % m == 0, 0.5**0.5, 1)
    powers: dict[str | None, float] = {"ortho": 0.5, "forward": not is_inverse, "none": 0}
    scale = (2 * m) ** powers.get(norm, is_inverse)
    dtype = np.promote_types(x.dtype, np.complex64)
    twist_before = (before * np.exp(-1j * np.pi * a * j / m)).astype(dtype)
    twist_after = (after * np.exp(-1j * np.pi * (j + a) * b / m) / scale).astype(dtype)
    sums = jnp.fft.fft(x * twist_before, 2 * m)[..., : len(j)] * twist_after
    return jnp.moveaxis(-sums.imag if is_sine else sums.real, -1, axis)


def unscaled(
    is_sine: bool, is_inverse: bool, x: Array, type: int = 2, *args: Any, **options: Any
) -> Array:
    """`trigonometric` for `fftpack`, which does not scale its inverse transforms."""
    options = dict(zip(("n", "axis", "norm"), args)) | options
    options["norm"] = options.get("norm") or "none"
    return trigonometric(is_sine, is_inverse, x, type, **options)


def along_axes(
    transform: Callable[..., Array],
    x: Array,
    type: int = 2,
    s: _Axes = None,
    axes: _Axes = None,
    norm: str | None = None,
) -> Array:
    """Apply a one-dimensional transform along several axes, as `dctn` does."""
    sizes = None if s is None else np.atleast_1d(s).tolist()
    along = range(-len(sizes or x.shape), 0) if axes is None else np.atleast_1d(axes).tolist()
    for axis, n in zip(along, sizes or [None] * len(along)):
        x = transform(x, type, None if n == -1 else n, axis, norm)
    return x


def _padded(x: Array, widths: np.ndarray, mode: str, fill: ArrayLike) -> Array:
    if mode in ("constant", "grid-constant", "fill"):
        return jnp.pad(x, widths, constant_values=fill)
    return jnp.pad(x, widths, _PADDING[mode])


def _valid_correlation(x: Array, weights: Array) -> Array:
    """Correlate where the weights lie wholly inside `x`. A few weights become a sum of slices."""
    if weights.size > 64:
        return signal.convolve(x, jnp.flip(weights), "valid")
    shape = np.subtract(x.shape, weights.shape) + 1
    terms = (
        weights[at] * lax.slice(x, at, (at + shape).tolist()) for at in np.ndindex(weights.shape)
    )
    return jnp.asarray(sum(terms))


def filtered(
    flips: bool,
    input: Array,
    weights: Array,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int | tuple[int, ...] | np.ndarray = 0,
) -> Array:
    """`ndimage.convolve` if it `flips` the weights, and otherwise `ndimage.correlate`."""
    sizes = np.array(weights.shape)
    before = sizes // 2 + np.broadcast_to(origin, sizes.shape)
    widths = np.stack([before, sizes - 1 - before], 1)
    kernel = jnp.flip(weights) if flips else weights.conj()
    padded = _padded(input, widths[:, ::-1] if flips else widths, mode, cval)
    return _valid_correlation(padded, kernel)


def filtered1d(
    flips: bool,
    input: Array,
    weights: Array | np.ndarray,
    axis: int = -1,
    origin: int = 0,
    **options: Any,
) -> Array:
    """`filtered` along one axis."""
    is_along = np.arange(input.ndim) == axis % input.ndim
    shape = np.where(is_along, len(weights), 1)
    kernel = jnp.asarray(weights, jnp.result_type(input, weights)).reshape(shape)
    return filtered(flips, input, kernel, origin=origin * is_along, **options)


def gaussian_filter1d(
    input: Array,
    sigma: float,
    axis: int = -1,
    truncate: float = 4.0,
    radius: int | None = None,
    **options: Any,
) -> Array:
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return filtered1d(False, input, (weights / weights.sum()).astype(input.dtype), axis, **options)


def uniform_filter1d(input: Array, size: int, axis: int = -1, **options: Any) -> Array:
    return filtered1d(False, input, np.full(size, 1 / size, input.dtype), axis, **options)


def separable(
    filter1d: Callable[..., Array],
    input: Array,
    size: float | tuple[float, ...] = 3,
    **options: Any,
) -> Array:
    """Apply a one-dimensional filter along each axis whose size is not zero."""
    for axis, width in enumerate(np.broadcast_to(size, input.ndim).tolist()):
        input = filter1d(input, width, axis, **options) if width else input
    return input


def laplace(input: Array, **options: Any) -> Array:
    stencil = np.array([1, -2, 1], input.dtype)
    terms = (filtered1d(False, input, stencil, axis, **options) for axis in range(input.ndim))
    return jnp.asarray(sum(terms))


def sobel(input: Array, axis: int = -1, **options: Any) -> Array:
    result = filtered1d(False, input, np.array([-1, 0, 1], input.dtype), axis, **options)
    for other in sorted(set(range(input.ndim)) - {axis % input.ndim}):
        result = filtered1d(False, result, np.array([1, 2, 1], input.dtype), other, **options)
    return result


def map_coordinates(
    input: Array, coordinates: Array, order: int = 3, mode: str = "constant", cval: ArrayLike = 0.0
) -> Array:
    if order != 1:
        raise NotImplementedError(order)
    if mode != "constant":
        return ndimage.map_coordinates(input, list(coordinates), order, _EXTENSIONS[mode])
    within = [(c >= 0) & (c <= n - 1) for c, n in zip(coordinates, input.shape)]
    is_inside = jnp.all(jnp.stack(within), 0)
    return jnp.where(is_inside, map_coordinates(input, coordinates, order, "nearest"), cval)


def convolve(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: ArrayLike = 0
) -> Array:
    if mode == "valid" and in1.size < in2.size:
        in1, in2 = in2, in1
    reach = np.array(in2.shape) - 1
    widths = {
        "full": (reach, reach),
        "same": (reach - reach // 2, reach // 2),
        "valid": (0 * reach, 0 * reach),
    }[mode]
    padded = _padded(in1, np.transpose(widths), boundary, fillvalue)
    return _valid_correlation(padded, jnp.flip(in2))


def correlate(in1: Array, in2: Array, mode: str = "full") -> Array:
    return convolve(in1, jnp.flip(in2).conj(), mode)


def correlate2d(in1: Array, in2: Array, *args: Any, **options: Any) -> Array:
    """`correlate2d`, which centres a kernel of even size on the other side than `correlate`."""
    return jnp.flip(convolve(jnp.flip(in1), in2.conj(), *args, **options))


def lfilter(b: Array, a: Array, x: Array, axis: int = -1, zi: Array | None = None) -> list[Array]:
    x = jnp.moveaxis(x, axis, -1)
    count = max(a.size, b.size)
    b, a = (jnp.pad(c.ravel(), (0, count - c.size)) / a.ravel()[0] for c in (b, a))

    def step(delays: Array, sample: Array) -> tuple[Array, Array]:
        sums = jnp.pad(delays, [(0, 0)] * sample.ndim + [(0, 1)]) + b * sample[..., None]
        return sums[..., 1:] - a[1:] * sums[..., :1], sums[..., 0]

    delays = jnp.zeros((*x.shape[:-1], count - 1), jnp.result_type(a, b, x))
    if zi is not None:
        delays = delays + jnp.moveaxis(zi, axis, -1)
    delays, y = lax.scan(step, delays, jnp.moveaxis(x, -1, 0))
    return [jnp.moveaxis(y, 0, axis), *([] if zi is None else [jnp.moveaxis(delays, -1, axis)])]


def _steps(y: Array, x: Array | None, dx: ArrayLike, axis: int) -> tuple[Array, Array]:
    """The samples with `axis` last, and the distances between them."""
    y = jnp.moveaxis(y, axis, -1)
    if x is None:
        return y, jnp.full(y.shape[-1] - 1, dx, y.real.dtype)
    return y, jnp.diff(x if x.ndim == 1 else jnp.moveaxis(x, axis, -1))


def cumulative_trapezoid(
    y: Array,
    x: Array | None = None,
    dx: ArrayLike = 1.0,
    axis: int = -1,
    initial: float | None = None,
) -> Array:
    y, h = _steps(y, x, dx, axis)
    areas = h * (y[..., 1:] + y[..., :-1]) / 2
    sums = jnp.cumulative_sum(areas, axis=-1, include_initial=initial is not None)
    return jnp.moveaxis(sums, -1, axis)


def simpson(y: Array, x: Array | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    y, h = _steps(y, x, dx, axis)
    slope, areas = jnp.diff(y) / h, h * (y[..., 1:] + y[..., :-1]) / 2
    if h.shape[-1] < 2:
        return areas.sum(-1)
    # Each pair of intervals shares a parabola. One that is left over takes that of the last three
    # points.
    bend = jnp.diff(slope) / (h[..., 1:] + h[..., :-1])
    steps = np.arange(h.shape[-1])
    return (areas - bend[..., np.minimum(steps // 2 * 2, steps[-2])] * h**3 / 6).sum(-1)


def gemm(
    alpha: ArrayLike,
    a: Array,
    b: Array,
    beta: ArrayLike = 0,
    c: ArrayLike = 0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Array:
    return alpha * (a.T if trans_a else a) @ (b.T if trans_b else b) + beta * c


def gemv(
    alpha: ArrayLike, a: Array, x: Array, beta: ArrayLike = 0, y: ArrayLike = 0, trans: int = 0
) -> Array:
    return gemm(alpha, a, x, beta, y, trans)


def _distances(a: Array, b: Array, metric: str) -> Array:
    if metric == "cosine":
        return 1 - jnp.vecdot(a, b) / (jnp.linalg.norm(a, axis=-1) * jnp.linalg.norm(b, axis=-1))
    if metric in ("cityblock", "chebyshev"):
        return (jnp.sum if metric == "cityblock" else jnp.max)(jnp.abs(a - b), -1)
    squares = jnp.sum((a - b) ** 2, -1)
    # The distance of a point from itself stays zero however the point moves.
    roots = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    return {"euclidean": roots, "sqeuclidean": squares}[metric]


def cdist(a: Array, b: Array, metric: str = "euclidean") -> Array:
    return _distances(a[:, None], b, metric)


def pdist(points: Array, metric: str = "euclidean") -> Array:
    first, second = np.triu_indices(len(points), 1)
    return _distances(points[first], points[second], metric)


def squareform(x: Array, *, shapes: Shapes) -> Array:
    if x.ndim == 2:
        return x[np.triu_indices(len(x), 1)]
    upper = jnp.zeros(shapes[0], x.dtype).at[np.triu_indices(shapes[0][0], 1)].set(x)
    return upper + upper.T


def piecewise_polynomial(
    c: Array, breaks: Array, x: Array, order: int, extrapolates: bool
) -> Array:
    """The derivative of this order of a `PPoly`, whose coefficients `c` start at the top power."""
    direction = jnp.sign(breaks[-1] - breaks[0])
    following = jnp.searchsorted(direction * breaks, direction * x, "right")
    interval = jnp.clip(following - 1, 0, len(breaks) - 2)
    offset = (x - breaks[interval])[:, None]
    total = jnp.zeros((len(x), c.shape[2]), c.dtype)
    for power in range(len(c) - 1, order - 1, -1):
        total = total * offset + math.perm(power, order) * c[-1 - power, interval]
    is_inside = (x >= breaks.min()) & (x <= breaks.max())
    return total if extrapolates else jnp.where(is_inside[:, None], total, np.nan)


def orthogonal(family: str, n: int, x: Array) -> Array:
    """The polynomial of degree `n` in one of `numpy.polynomial`'s families."""
    return numpy_functions.series(family, x, np.eye(n + 1, dtype=x.dtype)[n])


def bessel(name: str, order: int | None = None) -> Callable[..., Array]:
    """A Bessel function of `x`, or of the order and `x` if no order is given here."""
    if order is None:
        return functools.partial(host.bessel, name)
    return functools.partial(host.bessel, name, float(order))
