"""Methods of masked arrays and tables, written again for the plain arrays inside.

Each function takes `PlainTools` and then the arguments of the library's call. It returns numbers
that are right wherever the library's result is not missing, or raises `Unsupported`. Since labels
are not lined up here, operands that have any must have the same.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.memory import wrapped
from mpiad.capture.session import Unsupported
from mpiad.typing import UserFunction

_BOUNDS = {"lower": "min", "min": "min", "upper": "max", "max": "max"}


class PlainTools(NamedTuple):
    follow: Callable[[object], UserFunction]  # Gives the recorded version of a function.
    numbers: Callable[[object], Any]  # Gives the plain array or the number inside an operand.
    touches: Callable[..., bool]  # Whether any of the things holds tracked data.

    def filled(self, thing: object) -> Any:
        """The numbers of an operand, with zeros for those that a wrapper lacks."""
        numbers = self.numbers(thing)
        if wrapped.is_wrapper(thing) and (is_missing := wrapped.missing(thing)).any():
            return self.follow(np.where)(is_missing, 0.0, numbers)
        return numbers


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _require_same_labels(*things: Any) -> None:
    tables = [x for x in things if wrapped.is_wrapper(x) and not wrapped.is_masked(x)]
    for a, b in itertools.pairwise(tables):
        _require(type(a) is type(b) and a.shape == b.shape)
        if hasattr(type(a), "dims"):
            _require(a.dims == b.dims)
            shared = a.indexes.keys() & b.indexes.keys()
            _require(all(a.indexes[name].equals(b.indexes[name]) for name in shared))
        else:
            _require(all(mine.equals(theirs) for mine, theirs in zip(a.axes, b.axes)))


def _axes(field: Any, dim: object) -> Any:
    """The axis or the axes of an xarray that `dim` names. With None, all."""
    return field.get_axis_num(field.dims if dim is None or dim is ... else dim)


def _dot(tools: PlainTools, a: Any, b: Any) -> object:
    _require_same_labels(a, b)
    is_contracted_whole = np.ndim(a) == np.ndim(b) == 1 or hasattr(type(a), "dims")
    _require(is_contracted_whole and np.shape(a) == np.shape(b))
    return tools.follow(np.sum)(tools.follow(np.multiply)(tools.filled(a), tools.filled(b)))


def _weighted_sum(tools: PlainTools, a: Any, weights: Any, axes: Any, is_a_mean: bool) -> object:
    _require(not tools.touches(weights))
    weights = np.where(wrapped.missing(a) | wrapped.missing(weights), 0.0, weights)
    total = tools.follow(np.sum)(tools.follow(np.multiply)(tools.filled(a), weights), axes)
    shares = np.sum(weights, axes) if is_a_mean else np.ones(())
    return tools.follow(np.divide)(total, np.where(shares == 0, 1, shares))


def _average(tools: PlainTools, a: Any, axis: int | None = None, weights: Any = None) -> object:
    _require(wrapped.is_masked(a))
    weights = np.ones(a.shape) if weights is None else np.asanyarray(weights)
    if weights.shape != a.shape and axis is not None:
        weights = np.moveaxis(weights.reshape(-1, *[1] * (a.ndim - 1)), 0, axis)
    return _weighted_sum(tools, a, weights, axis, is_a_mean=True)


def _of_weighted(is_a_mean: bool) -> UserFunction:
    """The rule of `field.weighted(weights).mean(dim)`, or that of its sum."""

    def rule(tools: PlainTools, weighted: Any, dim: object = None) -> object:
        _require(type(weighted).__name__ == "DataArrayWeighted")
        field, weights = weighted.obj, weighted.weights
        _require(not tools.touches(weights))
        weights = weights.broadcast_like(field).transpose(*field.dims)
        _require_same_labels(field, weights)
        return _weighted_sum(tools, field, weights.values, _axes(field, dim), is_a_mean)

    return rule


def _where(tools: PlainTools, condition: Any, a: Any, b: Any) -> object:
    """The rule of the functions. The methods of that name take their object first."""
    _require_same_labels(condition, a, b)
    _require(np.asarray(condition).dtype == bool)
    return tools.follow(np.where)(tools.numbers(condition), tools.filled(a), tools.filled(b))


def _clip(tools: PlainTools, a: Any, *bounds: Any, **named: Any) -> object:
    given = dict(zip(("min", "max"), bounds))
    given |= {_BOUNDS[name]: bound for name, bound in named.items()}
    _require(len(bounds) <= 2 and not any(map(np.ndim, given.values())))
    return tools.follow(np.clip)(tools.filled(a), given.get("min"), given.get("max"))


def _cumsum(tools: PlainTools, a: Any, axis: Any = None, *, dim: object = None) -> object:
    if isinstance(dim := dim or axis, str):
        axis = _axes(a, dim)
    _require(axis is not None or a.ndim == 1)
    return tools.follow(np.cumsum)(tools.filled(a), axis)


def _diff(tools: PlainTools, a: Any, dim: object = None, *, axis: int | None = None) -> object:
    if hasattr(type(a), "dims"):
        return tools.follow(np.diff)(tools.filled(a), axis=_axes(a, dim))
    _require(dim is None)
    if wrapped.is_masked(a):
        return tools.follow(np.diff)(tools.filled(a), axis=-1 if axis is None else axis)
    return tools.follow(np.diff)(tools.filled(a), axis=axis or 0, prepend=0.0)


def _interp(
    tools: PlainTools, field: Any, coords: Any = None, method: str = "linear", **options: Any
) -> object:
    """The rule of xarray's linear interpolation to points that are passive.

    Interpolating the entries' numbers along an axis shows where each point lies on that axis.
    """
    _require(hasattr(type(field), "dims") and method in ("linear", "nearest"))
    _require(not tools.touches(coords, options, *(x.variable for x in field.coords.values())))

    def interpolated(numbers: ndarray) -> ndarray:
        return np.asarray(wrapped.with_numbers(field, numbers).interp(coords, method, **options))

    neighbours = []
    for length, numbers in zip(field.shape, np.indices(field.shape, float)):
        places = np.nan_to_num(interpolated(numbers))
        below = np.clip(np.floor(places), 0, max(length - 2, 0)).astype(int)
        sides = (below, 1 - (places - below)), (np.minimum(below + 1, length - 1), places - below)
        neighbours.append([side for side in sides if side[1].any()])
    corners = [tuple(zip(*corner)) for corner in itertools.product(*neighbours)]
    positions = np.array([np.ravel_multi_index(indices, field.shape) for indices, _ in corners])
    weights = np.array([np.prod(shares, 0) for _, shares in corners])
    # Unsorted labels or a fill value would make this another function, which a uniform field hides.
    trial = np.random.default_rng(0).random(field.shape)
    real = interpolated(trial)
    _require((np.isnan(real) | np.isclose(real, np.sum(weights * trial.take(positions), 0))).all())
    terms = tools.follow(np.multiply)(
        weights, tools.follow(np.take)(tools.filled(field), positions)
    )
    return tools.follow(np.sum)(terms, 0)


# By the name of the library's function or method.
RULES: dict[str, UserFunction] = {
    "average": _average,
    "clip": _clip,
    "cumsum": _cumsum,
    "diff": _diff,
    "dot": _dot,
    "interp": _interp,
    "mean": _of_weighted(is_a_mean=True),
    "sum": _of_weighted(is_a_mean=False),
    "where": _where,
}
