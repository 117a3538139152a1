"""Calls of `np.random` and `random`, which numba serves from generators of its own.

A draw has no derivative. Where a distribution's parameters only transform a standard draw, that
transformation is written out, which gives the derivative along the path of these very draws.
"""

import operator
import random
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numba.core import types

from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import arrays, functions
from mpiad.kernels.read.arrays import Operand
from mpiad.kernels.read.building import FormBuilder, constant, leaves, result_type

_MODULES = {"np.random": np.random, "random": random}
# The generator and the name of each function.
_DRAWS: dict[Hashable, tuple[str, str]] = {
    getattr(module, name): (generator, name)
    for generator, module in _MODULES.items()
    for name in module.__all__
    if not isinstance(getattr(module, name), type)
}
# numba has written these in Python that the reader follows, down to simpler draws.
_IN_PYTHON = {
    *("exponential", "gumbel", "laplace", "logistic", "lognormal", "pareto", "power", "rayleigh"),
    *("triangular", "weibull", "shuffle", "permutation"),
    *("expovariate", "lognormvariate", "paretovariate", "weibullvariate"),
}
_NORMAL, _GAMMA = ("normal", "gauss", "normalvariate"), ("gamma", "gammavariate")
# The place of each parameter of the functions that are written out here.
_PLACES = {
    **dict.fromkeys(("loc", "mu", "low", "a", "shape", "alpha"), 0),
    **dict.fromkeys(("scale", "sigma", "high", "b", "beta"), 1),
    "size": 2,
}
_ZERO, _ONE = constant(0.0), constant(1.0)


def is_a_draw(function: Hashable) -> bool:
    """Whether `call` translates a function."""
    return function in _DRAWS and _DRAWS[function][1] not in _IN_PYTHON


def call(
    builder: FormBuilder, function: Hashable, args: Sequence[object], kwargs: Mapping[str, object]
) -> Operand:
    generator, name = _DRAWS[function]
    if name == "seed":  # A statement of the form needs a result.
        return builder.draw(generator, f"({generator}.seed({{}}), 0)[1]", leaves(args), types.int64)
    if name == "choice" and args and arrays.is_array(args[0]):
        items = arrays.stored(builder, args[0])
        places = _drawn(builder, function, (functions.length(builder, items), *args[1:]), kwargs)
        return arrays.item(builder, items, places)
    if name not in (*_NORMAL, *_GAMMA, "uniform"):
        return _drawn(builder, function, args, kwargs)

    given = dict(enumerate(args)) | {_PLACES[key]: value for key, value in kwargs.items()}
    first, scale = given.get(0, _ZERO), given.get(1, _ONE)
    size = [given[2]] if 2 in given else []
    standard = _drawn(builder, function, (first if name in _GAMMA else _ZERO, _ONE, *size), {})
    if name == "uniform":
        scale = arrays.elementwise(builder, operator.sub, scale, first)
    scaled = arrays.elementwise(builder, operator.mul, scale, standard)
    return scaled if name in _GAMMA else arrays.elementwise(builder, operator.add, first, scaled)


def _drawn(
    builder: FormBuilder, function: Hashable, args: Sequence[object], kwargs: Mapping[str, object]
) -> Var:
    """Leave the call to numba."""
    generator, name = _DRAWS[function]
    values = tuple(arrays.stored(builder, x) for x in (*args, *kwargs.values()))
    labels = [""] * len(args) + [f"{key}=" for key in kwargs]
    holes = ", ".join(label + _holes(x) for label, x in zip(labels, values))
    given = [_type(x) for x in values]
    type = result_type(function, *given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
    return builder.draw(generator, f"{generator}.{name}({holes})", leaves(values), type)


def _holes(value: object) -> str:
    if isinstance(value, tuple):
        return f"({''.join(_holes(item) + ', ' for item in value)})"
    return "None" if value is None else "{}"


def _type(value: object) -> types.Type:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type(item) for item in value])
    if value is not None and not isinstance(value, Var):
        raise Unknown(f"a draw with a {type(value).__name__} as its argument")
    return value.type if value else types.none
