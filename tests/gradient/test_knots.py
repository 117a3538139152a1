"""Lookups at a table's knots. With r(x) = max(x, 0) as the table, r(x) - r(-x) is x."""

import math

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates
from mpi4py import MPI
from scipy import interpolate

import mpiad

KNOTS, VALUES = np.array([1.0, 2, 3, 4]), np.array([0.0, 0, 1, 2])


def gradient(fn, x):
    return mpiad.grad(fn, comm=MPI.COMM_SELF)(x)


def lookup(cell, xp=np):
    knots, values = xp.asarray(KNOTS), xp.asarray(VALUES)

    def ramp(x):
        i = cell(2 + x) - 1
        return values[i] + (2 + x - knots[i]) * (values[i + 1] - values[i])

    return ramp


def cells(xp):
    return {
        "astype": lambda s: s.astype(int),
        "floor": lambda s: xp.floor(s).astype(int),
        "ceil": lambda s: xp.ceil(s).astype(int) - 1,
        "quotient": lambda s: (s // 1).astype(int),
        "searchsorted": lambda s: xp.searchsorted(KNOTS, s),
        "digitize": lambda s: xp.digitize(s, KNOTS),
    }


RECORDED = cells(np) | {
    "divmod": lambda s: np.divmod(s, 1)[0].astype(int),
    "int": lambda s: int(s[0]),
    "math.floor": lambda s: math.floor(s[0]),
    "quotient of a number": lambda s: int(s[0] // 1),
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_lookup_has_one_side_or_is_refused(name):
    ramp = lookup(RECORDED[name])
    is_from_the_left = name in ("ceil", "searchsorted")
    slope = gradient(lambda x: np.sum(ramp(x) + 2 * ramp(3 * x)), np.zeros(1))
    assert slope == pytest.approx(0 if is_from_the_left else 7)
    with pytest.raises(mpiad.Error, match="edge of a cell"):
        gradient(lambda x: np.sum(ramp(x) - ramp(-x)), np.zeros(1))


def test_points_that_a_clip_holds_on_an_edge_are_free():
    ramp = lookup(cells(np)["astype"])

    def fn(x):
        return np.sum(ramp(np.clip(x, -1, 1)) - ramp(np.clip(-x, -1, 1)))

    np.testing.assert_allclose(gradient(fn, np.array([5.0, -5, 0.5])), [0, 0, 1])


TRACED = {
    "relu": jax.nn.relu,
    "interp": lambda x: jnp.interp(2 + x, KNOTS, VALUES),
    "map_coordinates": lambda x: map_coordinates(VALUES, [1 + x], order=1),
}


@pytest.mark.parametrize("name", [*cells(jnp), *TRACED])
def test_a_traced_lookup(name):
    ramp = TRACED.get(name) or lookup(cells(jnp)[name], jnp)
    fn = jax.jit(lambda x: jnp.sum(ramp(x) - ramp(-x)))
    assert gradient(fn, jnp.zeros(1)) == pytest.approx(1)


@pytest.mark.parametrize(
    "ramp",
    [
        lambda x: interpolate.RegularGridInterpolator([KNOTS], VALUES)(2 + x[:, None]),
        lambda x: interpolate.make_interp_spline(KNOTS, VALUES, k=1)(2 + x),
    ],
)
def test_scipys_interpolators(ramp):
    assert gradient(lambda x: np.sum(ramp(x) - ramp(-x)), np.zeros(1)) == pytest.approx(1)


@numba.njit
def in_a_kernel(x, which):
    s = 2 + x
    if which == 0:
        i = int(s) - 1
    elif which == 1:
        i = int(s // 1.0) - 1
    elif which == 2:
        i = np.searchsorted(KNOTS, s) - 1
    else:
        i = math.floor(s) - 1
    return VALUES[i] + (s - KNOTS[i]) * (VALUES[i + 1] - VALUES[i])


@pytest.mark.parametrize("which", range(4))
def test_a_lookup_in_a_kernel(which):
    def fn(x):
        return in_a_kernel(x, which) - in_a_kernel(-x, which)

    assert gradient(fn, 0.0) == pytest.approx(1)
    assert mpiad.jvp(fn, (0.0,), (1.0,), comm=MPI.COMM_SELF)[1] == pytest.approx(1)
