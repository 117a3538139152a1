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
from support import comm, rank, size

import mpiad
from mpiad.gradient import front_ends
from mpiad.gradient.special import traced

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
        "rint": lambda s: xp.rint(s - 0.5).astype(int),
        "round": lambda s: xp.round(s - 0.5).astype(int),
        "trunc": lambda s: xp.trunc(s).astype(int),
        "count": lambda s: xp.sum(s[:, None] >= KNOTS, axis=1),
        "first": lambda s: xp.argmax(s[:, None] < KNOTS, axis=1),
    }


def by_an_assignment(s):
    cell = np.zeros(1, int)
    cell[:] = s
    return cell


RECORDED = cells(np) | {
    "assignment": by_an_assignment,
    "divmod": lambda s: np.divmod(s, 1)[0].astype(int),
    "Python's round": lambda s: round(s[0] - 0.5),
    "math.trunc": lambda s: math.trunc(s[0]),
    "int": lambda s: int(s[0]),
    "math.floor": lambda s: math.floor(s[0]),
    "quotient of a number": lambda s: int(s[0] // 1),
    "remainder": lambda s: (s - s % 1 + 0.25).astype(int),
    "remainder of a number": lambda s: int(s[0] - s[0] % 1 + 0.25),
    "fmod": lambda s: np.searchsorted(KNOTS, s - np.fmod(s, 1) + 0.25),
    "math.fmod": lambda s: round(s[0] - math.fmod(s[0], 1)),
    "math.remainder": lambda s: int(s[0] - math.remainder(s[0] - 0.5, 1) - 0.25),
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


@numba.njit
def triangle_wave(x):
    return abs((2 + x) % 1 - 0.5)


def test_a_kink_where_a_remainder_jumps():
    for xp in (np, jnp):
        found = gradient(
            lambda x, xp=xp: abs(xp.fmod(2 + x, 1) - 0.5) - abs(xp.fmod(2 - x, 1) - 0.5),
            xp.zeros(()),
        )
        assert found == 0
    assert gradient(lambda x: triangle_wave(x) - triangle_wave(-x), 0.0) == 0


def test_a_branch_on_a_remainder_that_wraps_is_a_tie():
    def wave(x):
        y = (2 + x) % 1
        return y if y < 0.5 else 1 - y

    assert gradient(wave, 0.0) == 1
    with pytest.raises(mpiad.Error, match="a remainder"):
        gradient(lambda x: wave(x) - wave(-x), 0.0)


def test_remainders_that_wrap_are_free_if_no_decision_sees_it():
    def energy(x):
        x = x % 6
        cells = np.bincount((x / 2.5).astype(int))
        squares = ((x[:, None] - x + 3) % 6 - 3) ** 2
        return len(cells) * np.sum(np.where(squares < 5, np.exp(-squares), 0) * np.arange(6))

    x = np.arange(6.0)
    steps = 1e-7 * np.eye(6)
    expected = [(energy(x + step) - energy(x)) / 1e-7 for step in steps]
    np.testing.assert_allclose(gradient(energy, x), expected, atol=1e-4)


def test_rounding_in_a_value_of_zero_is_no_jump():
    def wave(x):
        return abs(x + 0.5 - jnp.round(x + 0.5))

    with jax.enable_x64():
        assert gradient(lambda x: wave(x) - wave(-x), jnp.zeros(())) == 0


def test_a_traced_lookup_between_its_knots_meets_no_tie(monkeypatch):
    monkeypatch.setattr(traced, "settled", None)
    for cell in cells(jnp).values():
        assert gradient(lambda x, cell=cell: lookup(cell, jnp)(x).sum(), jnp.full(1, 0.3)) == 1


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
    elif which == 3:
        i = round(s - 0.5) - 1
    else:
        i = math.floor(s) - 1
    return VALUES[i] + (s - KNOTS[i]) * (VALUES[i + 1] - VALUES[i])


@pytest.mark.parametrize("which", range(5))
def test_a_lookup_in_a_kernel(which):
    def fn(x):
        return in_a_kernel(x, which) - in_a_kernel(-x, which)

    assert gradient(fn, 0.0) == pytest.approx(1)
    assert mpiad.jvp(fn, (0.0,), (1.0,), comm=MPI.COMM_SELF)[1] == pytest.approx(1)


def from_a_table(xp, table, points, cell=None):
    i = (cell or cells(xp)["floor"])(points)
    return table[i] + (points - i.astype(points.dtype)) * (table[i + 1] - table[i])


@pytest.mark.parametrize("reach", [0.97, 1.9], ids=["outermost", "inner"])
def test_two_ties_among_many_points_in_single_precision(reach):
    grid = np.append(np.linspace(-reach, reach, 98), [-1, 1]).astype(np.float32)
    table = np.float32([0, 0, 0, 1, 2, 2, 2])  # Its kinks at the last two points cancel.

    def fn(scale, xp):
        return xp.sum(from_a_table(xp, xp.asarray(table), 3 + scale * xp.asarray(grid)))

    expected = np.diff(table)[(3 + 1.001 * grid.astype(float)).astype(int)] @ grid
    assert gradient(lambda s: fn(s, jnp), jnp.float32(1)) == pytest.approx(expected, abs=1e-3)
    for cell in (cells(np)["floor"], lambda s: np.searchsorted(np.arange(1, 7), s, "right")):
        with pytest.raises(mpiad.Error, match="edge of a cell"):
            gradient(lambda s: np.sum(from_a_table(np, table, 3 + s * grid, cell)), np.float32(1))  # noqa: B023


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_one_tie_in_each_pass_of_a_loop_is_no_chance(loop):
    ramp = lookup(cells(jnp)["floor"], jnp)
    offsets = jnp.linspace(0, 0.9, 50)

    def step(x, total):
        both = jax.checkpoint(lambda: ramp(x + offsets) - ramp(-x - offsets))
        return total + jax.lax.cond(total.size > 0, both, lambda: 0 * offsets).sum()

    def fn(x):
        if loop == "scan":
            return jax.lax.fori_loop(0, 1000, lambda _, total: step(x, total), 0.0)
        return jax.lax.while_loop(
            lambda s: s[0] < 1000, lambda s: (s[0] + 1, step(x, s[1])), (0, 0.0)
        )[1]

    assert gradient(fn, jnp.float32(0)) == pytest.approx(50 * 1000, rel=1e-3)


@pytest.mark.parametrize(("count", "steps"), [(1000, 600), (200_000, 3)])
@pytest.mark.parametrize("xp", [np, jnp])
def test_ties_by_chance_cost_nothing(xp, count, steps, monkeypatch):
    monkeypatch.setattr(traced, "settled", None)
    monkeypatch.setattr(front_ends, "Probing", None)
    generator = np.random.default_rng(0)
    starts = generator.uniform(100, 400, (steps, count)).astype(np.float32)
    speeds = generator.normal(size=count).astype(np.float32)
    table = np.sin(np.arange(512, dtype=np.float32) / 40)
    points = starts + np.float32(0.5) * speeds
    assert np.sum(points % 1 == 0) > 4

    def fn(time):
        def energy(start):
            return xp.sum(from_a_table(xp, xp.asarray(table), start + time * speeds))

        return sum(map(energy, starts)) if xp is np else jax.lax.map(energy, starts).sum()

    expected = np.sum(np.diff(table)[points.astype(int)] * speeds, dtype=float)
    assert gradient(fn, xp.float32(0.5)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("form", ["floor and ceil", "mirrored"])
def test_a_tie_by_chance_counts_if_two_lookups_put_it_on_opposite_sides(form):
    points = np.random.default_rng(0).uniform(100, 400, 100_000).astype(np.float32)
    assert np.sum(points % 1 == 0) > 1

    def fn(x, xp):
        if form == "mirrored":
            table = xp.arange(1024, dtype=np.float32) % 2
            return xp.sum(x + from_a_table(xp, table, x) - from_a_table(xp, table, 512 - x))
        below, above = xp.floor(x), xp.ceil(x)
        return xp.sum(below + (x - below) * (above - below))

    np.testing.assert_allclose(gradient(lambda x: fn(x, jnp), jnp.asarray(points)), 1, atol=1e-3)
    with pytest.raises(mpiad.Error, match="edge of a cell"):
        gradient(lambda x: fn(x, np), points)


def test_points_that_a_clip_holds_do_not_make_chance_ties_count(monkeypatch):
    monkeypatch.setattr(traced, "settled", None)
    points = np.random.default_rng(0).uniform(100, 400, 400_000).astype(np.float32)
    table = np.sin(np.arange(512, dtype=np.float32) / 40)
    assert np.sum(points % 1 == 0) > 4
    found = gradient(
        lambda x: from_a_table(jnp, jnp.asarray(table), jnp.clip(x, 104, 396)).sum(),
        jnp.asarray(points),
    )
    is_free = (points > 104) & (points < 396)
    np.testing.assert_allclose(found, np.diff(table)[points.astype(int)] * is_free, atol=1e-6)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("by", ["cells", "a mask"])
def test_one_pair_that_needs_opposite_sides_among_many_ties_is_refused(by):
    def ramps(u):
        return np.sum(lookup(cells(np)["floor"])(u) if by == "cells" else u[u > 0])

    def fn(x, sign):
        other = comm.sendrecv(x[12_345], (rank + 1) % size, source=(rank - 1) % size)
        u = np.append(x[1::2] - x[::2], [x[12_345] / 1000, sign * other / 999])
        return comm.allreduce(ramps(u))

    assert np.isfinite(mpiad.grad(fn)(np.zeros(30_000), 1)).all()
    with pytest.raises(mpiad.Error, match="edge of a cell"):
        mpiad.grad(fn)(np.zeros(30_000), -1)


def test_one_entry_of_a_mask_that_breaks_is_seen_among_many_that_move_more():
    def fn(x):
        u = np.append(-x, [x[7] / 1000, -x[7] / 1000])
        return np.where(u > 0, u, 0) @ np.append(np.zeros(1000), [1000, -1000])

    np.testing.assert_allclose(gradient(fn, np.zeros(1000)), np.arange(1000) == 7, atol=1e-9)


def test_neighbouring_entries_of_a_mask_that_need_opposite_sides_are_refused():
    def fn(x):
        u = np.append(np.ones(100), [x, -x])
        return np.sum((u * np.sign(100.5 - np.arange(102)))[u > 0])

    with pytest.raises(mpiad.Error, match="This test is tied"):
        gradient(fn, 0.0)
