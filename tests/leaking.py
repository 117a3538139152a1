"""Checks many small programs in one recording.

Each takes a vector of its own, and whatever else is given.
"""

import inspect
import re

import numpy as np
import pytest

import mpiad

POINT = np.array([1.5, 0.75, 2.0])
# No two of a result's numbers may cancel.
WEIGHTS = np.sqrt(np.arange(2.0, 100))


def total(result):
    numbers = np.ravel(result)
    return numbers @ WEIGHTS[: numbers.size]


def named(expressions):
    """Programs from lambdas, by name."""
    for name, expression in expressions.items():
        expression.__name__ = name
    return list(expressions.values())


def assert_inside(program, error):
    lines, first = inspect.getsourcelines(program)
    found = re.match(rf"rank \d, {program.__module__}.py:(\d+)", str(error))
    assert found and first <= int(found[1]) < first + len(lines), f"{program.__name__}: {error}"


def assert_each_is_lost(programs, *args, point=POINT):
    """Each result raises an error that names a line of its own program."""
    results, pullback = mpiad.vjp(
        lambda xs: [total(program(x, *args)) for program, x in zip(programs, xs)],
        [point.copy() for _ in programs],
    )
    for number, program in enumerate(programs):
        try:
            pullback([float(other == number) for other in range(len(results))])
        except mpiad.LostDerivative as error:
            assert_inside(program, error)
        else:
            pytest.fail(f"{program.__name__} has lost its derivative in silence")


def assert_refused(program, *args, point=POINT, text=""):
    with pytest.raises(mpiad.LostDerivative, match=text) as caught:
        mpiad.grad(lambda x: total(program(x, *args)))(point)
    assert_inside(program, caught.value)


def assert_each_is_right(programs, *args, point=POINT, step=1e-6):
    """Against central differences of the plain programs."""
    values, pullback = mpiad.vjp(
        lambda xs: [total(program(x, *args)) for program, x in zip(programs, xs)],
        [point.copy() for _ in programs],
    )
    direction = np.cos(np.arange(point.size))
    for program, value, gradient in zip(programs, values, pullback([1.0] * len(programs))[0]):
        ahead, here, behind = (
            total(program(point + h * direction, *args)) for h in (step, 0, -step)
        )
        assert ahead != behind, f"{program.__name__} does not depend on its argument"
        np.testing.assert_allclose(value, here, rtol=1e-12, err_msg=program.__name__)
        slope = (ahead - behind) / (2 * step)
        np.testing.assert_allclose(gradient @ direction, slope, rtol=1e-5, err_msg=program.__name__)
