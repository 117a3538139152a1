"""A numba kernel means what it was compiled to mean."""

import math

import numba
import numpy as np
import pytest
from leaking import POINT, assert_each_is_lost, assert_each_is_right, assert_refused
from numba.experimental import jitclass
from support import comm, left, line_of, rank, right

import mpiad

RATE = 0.1
PIXELS, TABLE = np.full(3, 200, np.uint8), np.ones(1)


@numba.njit
def frozen(x, out):
    for i in range(len(x)):
        out[i] = RATE * x[i]


@numba.njit
def widening(x, pixels):
    return x[0] * (pixels[0] + pixels[1])


@numba.njit
def in_a_dict(x, pixels):
    return x[0] * {0: pixels[0] + pixels[1]}[0]


@numba.njit
def tabled(x):
    return x * TABLE[0]


@numba.njit
def seed(number):
    np.random.seed(number)


@numba.njit
def noisy(x):
    return x * np.random.random()


@numba.njit(error_model="numpy")
def without_exceptions(x, zero, calls):
    calls[0] += 1
    root = math.sqrt(zero - 1)
    return x * min(1 / zero, 2.0) if math.isnan(root) else x * root


@numba.njit("f4(f4)")
def narrowed(x):
    return x * x


@numba.njit
def tail(x):
    return x[1:]


@numba.njit
def drawn_from(x, generator):
    return x * generator.random()


def stale(x):
    frozen(x, out := np.zeros(3))
    return out


def overflowing(x):
    return widening(x, PIXELS)


@numba.njit
def to_nine_digits(x):
    return np.floor(x * 1e9) / 1e9


@jitclass([("scale", numba.float64)])
class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def tabled(self, x):
        return self.scale * x * TABLE[0]


def by_a_method(x):
    return Scaler(2.0).tabled(x)


def outdated(x):
    return tabled(x)


def keyed(x):
    return in_a_dict(x, PIXELS)


def random(x):
    return noisy(x[0])


@pytest.fixture
def changed_rate(monkeypatch):
    frozen(POINT, np.zeros(3))
    monkeypatch.setitem(globals(), "RATE", 0.5)
    tabled(POINT)
    by_a_method(POINT)
    TABLE[0] = 2
    yield
    TABLE[0] = 1


@pytest.mark.parametrize("point", [POINT, np.zeros(3)], ids=["generic", "zeros"])
def test_a_kernel_that_differs_from_its_source(changed_rate, point):
    assert_each_is_right([stale, overflowing], point=point)
    assert_each_is_lost([outdated, keyed, by_a_method], point=point)


def test_rounding_to_many_digits():
    with pytest.raises(mpiad.LostDerivative, match="rounded to many digits"):
        mpiad.grad(to_nine_digits)(math.pi)


def test_a_global_that_is_active(changed_rate):
    def fn(x):
        global RATE
        RATE = x[0]
        frozen(POINT.copy(), out := np.zeros(3))
        return out

    assert_refused(fn, text="active global")


def test_results_and_effects_are_those_of_the_compiled_kernel(changed_rate):
    def passive(x):
        seed(7)
        return x * stale(POINT) * overflowing(POINT) * random(POINT)

    def only_shown(x):
        seed(7)
        state = np.random.get_state()[1:3]
        print(stale(x), overflowing(x), random(x))
        assert (state[0] == np.random.get_state()[1]).all() and state[1] == np.random.get_state()[2]
        return x * random(POINT)

    def counted(x):
        result = without_exceptions(x[0], 0.0, calls := np.zeros(1, int))
        return (
            result
            * calls[0]
            * drawn_from(x[1], generator := np.random.default_rng(0))
            * generator.random()
        )

    def through_a_view(x):
        view = tail(y := np.zeros(3))
        y[:] = x
        return view**2

    def made_inside(x):
        return numba.njit("f8(f8)")(lambda v: v * v + 1)(x[0])

    assert_each_is_right([passive, only_shown, counted, through_a_view, made_inside])
    assert mpiad.value_and_grad(narrowed)(0.1) == (narrowed(0.1), pytest.approx(0.2))


@pytest.mark.ranks(2)
def test_what_was_received_may_be_passive():
    def fn(x, sent):
        theirs = comm.sendrecv(x if sent else POINT, right, source=left)
        return comm.allreduce(x[0] * in_a_dict(theirs, PIXELS))  # <-

    np.testing.assert_allclose(mpiad.grad(fn)(POINT + rank, False), [600, 0, 0])
    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.grad(fn)(POINT + rank, True)
