"""Kinds of kernels that take another way than a plain translation."""

import numba
import numba_mpi
import numpy as np
import pytest
from numba.experimental import jitclass
from support import assert_gradient, comm, random, weighted

import mpiad

GAINS = np.ones(1)


@numba.guvectorize(["void(f8[:], f8, f8[:], f8[:])"], "(n),()->(n),()")
def keyed_rows(x, weight, out, last):
    table = {0: weight * x[0]}
    for i in range(len(x)):
        out[i] = x[i] * table[0]
    last[0] = out[-1] ** 2


def test_a_gufunc_with_no_translation(capsys):
    assert_gradient(lambda a, w: weighted(*keyed_rows(a, w)), random(2, 3), random(2, seed=1))
    assert capsys.readouterr().err.count("keyed_rows is recorded as Python") == 1


@numba.vectorize(["f8(f8, f8)"], target="parallel")
def mixed(a, b):
    return a * a * b


@numba.guvectorize(["void(f8[:], f8, f8[:])"], "(n),()->()", target="parallel")
def scaled_norm(x, weight, out):
    out[0] = weight * np.sum(x * x)


def test_parallel_ufuncs(generated):
    assert_gradient(lambda a, x: weighted(mixed(a, x), scaled_norm(a, x)), random(3, 3), random(3))


@jitclass([("u", numba.float64[:]), ("rate", numba.float64)])
class Field:
    def __init__(self, u, rate):
        self.u, self.rate = u, rate

    @property
    def energy(self):
        return self.rate * self.u[0] ** 2

    @energy.setter
    def energy(self, value):
        self.rate = value / self.u[0] ** 2

    def __mul__(self, factor):
        return self.u[1] * factor * self.rate

    def __getitem__(self, index):
        return self.u[index] * self.rate

    def __setitem__(self, index, value):
        self.u[index] = value * self.rate
        self.rate += value

    def amplify(self):
        self.u[0] *= GAINS[0]
        self.rate *= GAINS[0]


def test_properties_and_operators_of_a_jitclass(generated):
    def fn(x):
        field = Field(x, x[2])
        field.energy = field.energy * x[1]
        return field * x[0] + field[2]

    assert_gradient(fn, random(3))


def test_an_item_of_a_jitclass_is_assigned(generated):
    def fn(x):
        field = Field(x.copy(), x[2])
        field[0] = x[1] ** 2
        field[1] = 3.0
        field[2] += x[0]
        return weighted(field.u) * field.rate

    assert_gradient(fn, random(3))


@pytest.mark.parametrize("x", [np.ones(3), np.zeros(3)], ids=["generic", "zeros"])
def test_a_method_that_writes_its_instance_is_compared(x):
    def fn(x):
        (field := Field(x, x[2])).amplify()
        return field.u[0] + field.rate

    fn(x.copy())
    GAINS[0] = 2
    try:
        with pytest.raises(mpiad.LostDerivative, match="the compiled amplify"):
            mpiad.grad(fn)(x)
    finally:
        GAINS[0] = 1


@numba.njit
def exchanged(u, pixels):
    peers = {0: (numba_mpi.rank() + 1) % numba_mpi.size()}
    theirs, total = np.empty(len(u)), np.empty(1)
    _, arriving = numba_mpi.irecv(theirs, peers[0], 3)
    numba_mpi.send(u * (pixels[0] + pixels[1]), peers[0], 3)
    numba_mpi.wait(arriving)
    numba_mpi.allreduce(np.sum(theirs * u * u), total)
    return total[0]


@pytest.mark.ranks(2)
def test_a_kernel_that_communicates_and_has_no_translation():
    assert_gradient(lambda u: exchanged(u, np.array([1, 2], np.uint8)), random(3))
    overflowing = mpiad.grad(lambda u: exchanged(u, np.array([200, 200], np.uint8)))
    with np.errstate(over="ignore"), pytest.raises(mpiad.Error, match="does not compute what"):
        overflowing(np.zeros(3) * comm.rank)
