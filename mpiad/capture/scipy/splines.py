"""B-splines in JAX, on which the rules of `spline_calls` and `grid_calls` rest.

A spline of degree k has its `knots`, and a coefficient for each of its `len(knots) - k - 1` basis
functions along the first axis. A table is the tensor product of several, and linear interpolation
is that of degree 1. Everything is differentiable in the points, the coefficients and the knots.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpiad.capture.scipy import host

_LARGEST_DENSE = 256


def basis(knots: Array, degree: int, x: Array, order: int = 0) -> tuple[Array, Array]:
    """The basis functions that are not zero at each point: their numbers, and their derivatives.

    Both results have a row for each point. Beyond the knots, the outermost pieces go on.
    """
    following = jnp.searchsorted(knots, x, "right")
    interval = jnp.clip(following - 1, degree, len(knots) - degree - 2)[:, None]
    values = jnp.full((len(x), 1), float(order <= degree), x.dtype)
    for level in range(1, degree + 1):
        left = knots[interval + np.arange(1 - level, 1)]
        right = knots[interval + np.arange(1, level + 1)]
        shares = values / (right - left)
        if level > degree - order:
            falling, rising = -level * shares, level * shares
        else:
            falling, rising = shares * (right - x[:, None]), shares * (x[:, None] - left)
        values = jnp.pad(falling, ((0, 0), (0, 1))) + jnp.pad(rising, ((0, 0), (1, 0)))
    return interval + np.arange(-degree, 1), values


def evaluate(
    knots: Sequence[Array],
    degrees: Sequence[int],
    coefficients: Array,
    points: Sequence[Array],
    orders: Sequence[int],
) -> Array:
    """A tensor-product spline or one of its derivatives. `points` has a vector for each axis."""
    rank = len(knots)
    indices, weights = [], jnp.ones(())
    for axis, parts in enumerate(zip(knots, degrees, points, orders)):
        numbers, values = basis(*parts)
        others = [1 + other for other in range(rank) if other != axis]
        indices.append(jnp.expand_dims(numbers, others))
        weights = weights * jnp.expand_dims(values, others)
    terms = coefficients[tuple(indices)]
    weights = jnp.expand_dims(weights, range(weights.ndim, terms.ndim))
    return jnp.sum(weights * terms, tuple(range(1, 1 + rank)))


def nearest(grid: Sequence[Array], values: Array, points: Sequence[Array]) -> Array:
    """The table's values at the nodes that are nearest to the points, or else the lower."""
    indices = []
    for nodes, x in zip(grid, points):
        below = jnp.clip(jnp.searchsorted(nodes, x, "right") - 1, 0, len(nodes) - 2)
        indices.append(below + ((x - nodes[below]) / (nodes[below + 1] - nodes[below]) > 0.5))
    return values[tuple(indices)]


def fit(
    knots: Array,
    degree: int,
    sites: Array,
    values: Array,
    conditions: Sequence[tuple[int | None, int]] = (),
) -> Array:
    """The coefficients of the spline that takes the values at the sites.

    Each condition gives one more row of `values` its meaning. It is the position of a site and the
    order of the derivative there. With None for the site, the row is the difference of that
    derivative between the first site and the last.
    """
    columns, data = basis(knots, degree, sites)
    entries = [(np.arange(len(sites)), columns, data)]
    for row, (site, order) in enumerate(conditions, len(sites)):
        for position, sign in ((0, 1), (-1, -1)) if site is None else ((site, 1),):
            columns, data = basis(knots, degree, sites[position, None], order)
            entries.append((np.array([row]), columns, sign * data))
    rows = np.concatenate([part[0] for part in entries]).repeat(degree + 1)
    columns = jnp.concatenate([part[1] for part in entries]).ravel()
    data = jnp.concatenate([part[2] for part in entries]).ravel()
    size = len(values)
    right = values.reshape(size, -1)
    if size > _LARGEST_DENSE:
        return host.solve(jnp.asarray(rows), columns, data, right).reshape(values.shape)
    matrix = jnp.zeros((size, size), data.dtype).at[rows, columns].add(data)
    return jnp.linalg.solve(matrix, right).reshape(values.shape)


def fit_table(values: Array, *axes: Array, degrees: tuple[int, ...]) -> Array:
    """The coefficients of a tensor product. `axes` has the knots and the sites of each in turn."""
    for axis, degree in enumerate(degrees):
        knots, sites = axes[2 * axis : 2 * axis + 2]
        fitted = fit(knots, degree, sites.ravel(), jnp.moveaxis(values, axis, 0))
        values = jnp.moveaxis(fitted, 0, axis)
    return values


def differentiated(knots: Array, coefficients: Array, degree: int, order: int) -> Array:
    """The coefficients of a spline's derivative, whose knots lack `order` at each end."""
    coefficients = coefficients[: len(knots) - degree - 1]
    for level in range(degree, degree - order, -1):
        knots = knots[1:-1]
        widths = jnp.expand_dims(knots[level:] - knots[:-level], range(1, coefficients.ndim))
        coefficients = level * jnp.diff(coefficients, axis=0) / widths
    return coefficients


def integrated(knots: Array, coefficients: Array, degree: int) -> Array:
    """The coefficients of a spline's integral, whose knots have one more at each end."""
    widths = knots[degree + 1 :] - knots[: -degree - 1]
    areas = coefficients[: len(widths)] * jnp.expand_dims(widths, range(1, coefficients.ndim))
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(areas[:1]), areas]), 0) / (degree + 1)


def integral(knots: Array, coefficients: Array, degree: int, ends: Array, clips: bool) -> Array:
    """A spline's integral between two ends. If it `clips`, the spline is zero beyond its knots."""
    ends = jnp.clip(ends, knots[degree], knots[-degree - 1]) if clips else ends
    rising = integrated(knots, coefficients, degree)
    start, stop = evaluate([jnp.pad(knots, 1, "edge")], [degree + 1], rising, [ends], [0])
    return stop - start


def least_squares(knots: Array, degree: int, sites: Array, values: Array, weights: Array) -> Array:
    """The coefficients of the spline that comes closest to the values, which are vectors."""
    columns, data = basis(knots, degree, sites)
    shape = len(sites), len(knots) - degree - 1
    matrix = jnp.zeros(shape, data.dtype).at[np.arange(len(sites))[:, None], columns].add(data)
    q, r = jnp.linalg.qr(weights[:, None] * matrix)
    return jnp.linalg.solve(r, q.T @ (weights[:, None] * values))
