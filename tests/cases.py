"""Checks many small expressions against finite differences.

They share a compilation, but each has its own inputs.
"""

import functools
import itertools
import warnings
from typing import NamedTuple

import numpy as np
from interpreting import IS_THOROUGH, quickly
from support import random

import mpiad

BATCH = 40


def by_name(module, arguments):
    """Cases from names that are separated by spaces, and what to call each with."""

    def case(name, make):
        function = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), module
        )

        def expression(a, v):
            args = make(a, v)
            *positional, keywords = args if isinstance(args[-1], dict) else (*args, {})
            return [function(*positional, **keywords), a, v]

        return function and expression

    cases = {name: case(name, make) for names, make in arguments.items() for name in names.split()}
    return {name: expression for name, expression in cases.items() if expression}


def inputs(seed=0):
    return [random(3, 3, seed=seed), random(3, seed=seed)]


def arrays(item):
    """Without a loop, whose iterations would become blocks that each compile."""
    if isinstance(item, list | tuple):
        return list(itertools.chain(*map(arrays, item)))
    return [] if item is None or np.asarray(item).dtype.kind not in "fc" else [np.asarray(item)]


def outputs(expression, a, v):
    return arrays(expression(a, v))


def weights(arrays):
    rng = np.random.default_rng(1)
    pairs = [rng.normal(size=(2, *x.shape)) for x in arrays]
    return [
        np.asarray(p[0] + 1j * p[1] if x.dtype.kind == "c" else p[0], x.dtype)
        for x, p in zip(arrays, pairs)
    ]


def dot(xs, ys):
    return np.sum(np.concatenate([[0], *map(np.ravel, map(np.multiply, xs, ys))])).real


def special_inputs():
    """Zeros, units, ties, singular matrices, negative numbers, and tiny and huge ones.

    With each, its scale.
    """
    a, v = inputs()
    return {
        "zeros": ([0 * a, 0 * v], 1),
        "ones": ([a**0, v**0], 1),
        "units": ([np.eye(3, k=1) - np.eye(3, k=-2), np.array([1.0, 0, -1])], 1),
        "some zeros": ([a * [0, 1, -1], v * [-1, 1, 0]], 1),
        "tiny": ([1e-20 * a, 1e-20 * v], 1e-20),
        "huge": ([1e8 * a, 1e8 * v], 1e8),
    }


def direction(seed=7):
    return [x - 1 for x in inputs(seed)]


class Expected(NamedTuple):
    """The first two derivatives of a weighted sum of the results along `direction`, and how well
    they are known.
    """

    inputs: list
    direction: list
    bars: list
    derivatives: np.ndarray
    errors: np.ndarray


def differences(expression, at, along, bars, step):
    """The value, and the first two derivatives by central differences."""
    ahead, here, behind = (
        dot(bars, outputs(expression, *(x + h * dx for x, dx in zip(at, along))))
        for h in (step, 0, -step)
    )
    return np.array([here, (ahead - behind) / (2 * step), (ahead - 2 * here + behind) / step**2])


def ordinary(expression):
    bars = weights(outputs(expression, *inputs()))
    (value, slope, _), (_, _, bend) = (
        differences(expression, inputs(), direction(), bars, h) for h in (1e-6, 1e-4)
    )
    errors = [
        2e-6 * abs(slope) + 1e-8 * (1 + abs(value)),
        1e-3 * abs(bend) + 2e-5 * (1 + abs(value)),
    ]
    return Expected(inputs(), direction(), bars, np.array([slope, bend]), np.array(errors))


def special(expression, at, scale, like):
    """None unless the expression is smooth there, and has results like the ordinary ones."""
    along, other = ([scale * x for x in direction(seed)] for seed in (7, 8))
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            results = outputs(expression, *(x.copy() for x in at))
            if [(y.shape, y.dtype) for y in results] != [(bar.shape, bar.dtype) for bar in like]:
                return None
            # Each result counts alike, whatever its size.
            nearby = outputs(expression, *(x + dx for x, dx in zip(at, along)))
            bars = [
                bar / (np.abs([y, z]).max(initial=0) or 1)
                for bar, y, z in zip(like, results, nearby)
            ]
            fine, coarse = (differences(expression, at, along, bars, step) for step in (1e-4, 2e-4))
            both = list(map(np.add, along, other))
            across, diagonal = (differences(expression, at, d, bars, 1e-4) for d in (other, both))
        except (ArithmeticError, LookupError, RuntimeError, ValueError, Warning):
            return None
    errors = np.array([1e-6, 1e-4]) * (1 + np.abs(fine).max())
    # Along one line a median is straight, even at a tie.
    is_smooth = (np.abs(fine - coarse)[1:] < errors / 2).all() and abs(fine + across - diagonal)[
        1
    ] < errors[0]
    return Expected(at, along, bars, fine[1:], errors) if is_smooth else None


class Cases:
    """Each expression takes a 3 by 3 matrix and a vector of three."""

    def __init__(self, expressions, all_modes=IS_THOROUGH, is_swept=False):
        """Those that are swept are checked at special inputs too, wherever they are smooth."""
        self.expressions, self._all_modes, self._is_swept, self._faults = (
            expressions,
            all_modes,
            is_swept,
            {},
        )

    def __iter__(self):
        return iter(self.expressions)

    def check(self, name):
        names = list(self)
        batch = names[names.index(name) // BATCH * BATCH :][:BATCH]
        if name not in self._faults:
            try:
                self._faults |= self._compare(batch)
            except Exception as error:
                self._faults |= dict.fromkeys(batch, error)
        if isinstance(fault := self._faults[name], Exception):
            self._compare([name])  # If this one is to blame, it shows its own exception.
            raise AssertionError("This case passes alone, but its batch fails.") from fault
        assert not fault, "\n".join(fault)

    def _compare(self, names):
        usual = {name: ordinary(self.expressions[name]) for name in names}
        faults = list(self._faults_at("ordinary", usual))
        for kind, (at, scale) in special_inputs().items() if self._is_swept else ():
            found = {
                name: special(self.expressions[name], at, scale, usual[name].bars) for name in names
            }
            faults += self._unless_refused(
                kind, [(name, known) for name, known in found.items() if known]
            )
        return {name: [text for owner, text in faults if owner == name] for name in names}

    def _faults_at(self, kind, expected):
        expressions = [self.expressions[name] for name in expected]
        for mode, found in derivatives(
            expressions, list(expected.values()), self._all_modes
        ).items():
            order = int(mode == "hvp")
            for (name, known), got in zip(expected.items(), found, strict=True):
                if not abs(got - known.derivatives[order]) <= known.errors[order]:
                    yield (
                        name,
                        f"{mode} at {kind} inputs: {got}, expected {known.derivatives[order]}",
                    )

    def _unless_refused(self, kind, pairs):
        """At a special input an error is a fair answer. The rest of its batch is still checked."""
        try:
            return list(self._faults_at(kind, dict(pairs))) if pairs else []
        except mpiad.Error:
            halves = (pairs[::2], pairs[1::2]) if len(pairs) > 1 else ()
            return [fault for half in halves for fault in self._unless_refused(kind, half)]


def derivatives(expressions, expected, all_modes):
    """By mode, each expression's derivative along its direction.

    Forward mode and second order come from one program. In the Hessian of t f(x), the row of t is
    the tangent of f.
    """
    primals, bars = (
        [[x.copy() for x in known.inputs] for known in expected],
        [known.bars for known in expected],
    )
    directions = [known.direction for known in expected]

    def fn(all_inputs):
        return list(map(outputs, expressions, *zip(*all_inputs)))

    def objective(all_inputs, factors):
        return factors @ np.array([*map(dot, bars, fn(all_inputs))])

    with quickly(has_slices_pass=True):
        found = {"vjp": list(map(dot, mpiad.vjp(fn, primals)[1](bars)[0], directions))}
    if all_modes:
        with quickly():
            ones = np.ones(len(primals))
            products, found["jvp"] = mpiad.hvp(objective, (primals, ones), (directions, 0 * ones))
        found["hvp"] = list(map(dot, products, directions))
    return found
