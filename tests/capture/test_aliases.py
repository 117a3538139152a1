"""Arguments whose memory the function also reaches by another name."""

import numpy as np
import pytest
from mpi4py import MPI
from support import line_of

import mpiad

U, W = np.array([1.0, 2.0, 4.0]), np.array([1.0, -3.0, 5.0])
ALONE = {"comm": MPI.COMM_SELF}


class Solver:
    def __init__(self):
        self.fields = np.stack([U, W])
        self.u = self.fields[0]

    def from_a_copy(self, start):
        self.u[:] = start
        self.u *= 3
        return self.u @ self.u

    def by_elements(self, start):
        for i in range(3):
            self.u[i] = start[i]
        self.u[0] *= 2
        return W @ self.u

    def as_a_prior(self, start):
        return W @ (start - self.u) + start @ self.u

    def against_the_last_state(self, start):
        total = W @ (start - self.u)
        self.u[:] = 0
        return total

    def writes_the_state(self, start):
        self.u *= 3
        return start @ start

    def writes_the_parameter(self, start):
        start *= start
        return W @ self.u

    def writes_both(self, start):
        start *= 2
        self.u[1] = 0
        return W @ start

    def reads_the_other_field(self, start):
        start *= 2
        return self.fields[1] @ start


GRADIENTS = {
    "from_a_copy": 18 * U,
    "by_elements": W * [2, 1, 1],
    "as_a_prior": W + U,
    "against_the_last_state": W,
    "writes_the_state": 18 * U,
    "writes_the_parameter": 2 * U * W,
    "writes_both": W * [2, 0, 2],
    "reads_the_other_field": 2 * W,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_value_is_the_plain_calls_and_the_gradient_is_at_the_argument_as_passed(name):
    plain, solver = Solver(), Solver()
    value, gradient = mpiad.value_and_grad(getattr(solver, name), **ALONE)(solver.u)
    assert value == getattr(plain, name)(plain.u)
    np.testing.assert_allclose(gradient, GRADIENTS[name])
    only_writes_its_parameter = name in ("writes_the_parameter", "reads_the_other_field")
    np.testing.assert_array_equal(solver.u, U if only_writes_its_parameter else plain.u)


def test_the_other_modes():
    a, b = Solver(), Solver()
    np.testing.assert_allclose(mpiad.vjp(a.from_a_copy, a.u, **ALONE)[1](1.0)[0], 18 * U)
    np.testing.assert_allclose(mpiad.jvp(b.from_a_copy, (b.u,), (b.u,), **ALONE)[1], 18 * U @ U)


@pytest.mark.parametrize(
    ("name", "elsewhere"), [("as_a_prior", W + U), ("writes_the_parameter", 0 * U)]
)
def test_a_replay_at_another_array(name, elsewhere):
    solver = Solver()
    gradient = mpiad.grad(getattr(solver, name), jit=True, **ALONE)
    np.testing.assert_allclose(gradient(solver.u), GRADIENTS[name])
    np.testing.assert_allclose(gradient(U + 1), elsewhere)


def test_one_array_as_two_arguments():
    def overwriting(a, b):
        a *= 2
        return a @ b  # <-

    with pytest.raises(mpiad.Error, match=f"{line_of(overwriting)}(?s:.*)Pass a copy"):
        mpiad.grad(overwriting, (0, 1), **ALONE)(U, U)
    np.testing.assert_allclose(
        mpiad.grad(lambda a, b: a @ b**2, (0, 1), **ALONE)(U, U), [U**2, 2 * U**2]
    )
    columns = np.stack([U, W], 1)
    np.testing.assert_allclose(mpiad.grad(overwriting, (0, 1), **ALONE)(*columns.T), [2 * W, 2 * U])
