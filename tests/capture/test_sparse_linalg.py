"""`spilu`, `eigsh` and `expm_multiply`."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg
from support import assert_gradient, comm, random, rank, size

import mpiad

LINE = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(4, 4))
SQUARE = sparse.kronsum(LINE, LINE, "csc")


def operator(x):
    return sparse.csc_array(SQUARE + sparse.diags_array(x))


def relaxed(x, passes):
    matrix, u = operator(x), np.zeros(16)
    precondition = linalg.spilu(matrix, drop_tol=0.1).solve
    for _ in range(passes):
        beside = comm.sendrecv(u, (rank + 1) % size)
        u += precondition(1 + 0.1 * beside - matrix @ u)
    return comm.allreduce(u @ u)


@pytest.mark.ranks(2)
def test_an_incomplete_factorisation_needs_an_iteration_that_converges():
    assert_gradient(lambda x: relaxed(x, 30), random(16), replicated=())
    with pytest.raises(mpiad.LostDerivative, match="Iterate further"):
        mpiad.grad(relaxed, replicated=())(random(16), 2)


def test_an_incomplete_factorisation_preconditions_gmres():
    def fn(x):
        matrix = operator(x)
        inverse = linalg.LinearOperator(matrix.shape, linalg.spilu(matrix, 0.1).solve)
        return linalg.gmres(matrix, x, M=inverse, rtol=1e-13)[0].sum()

    assert_gradient(fn, random(16))


def modes(x):
    w, v = linalg.eigsh(operator(x), 2, sparse.diags_array(1 + x[::-1]), sigma=0)
    return w[1] + np.arange(16) @ v[:, 0] ** 2


def of_an_operator(x):
    product = linalg.LinearOperator((16, 16), lambda u: SQUARE @ u + x * u, dtype=float)
    return linalg.eigsh(product, 1, return_eigenvectors=False)[0]


@pytest.mark.parametrize("fn", [modes, of_an_operator])
def test_eigenvalues_and_vectors(fn):
    assert_gradient(fn, random(16))


def test_the_second_derivative_of_an_eigenvalue():
    x = random(16)
    lanczos = mpiad.hessian(lambda a: linalg.eigsh(operator(a * x), 1, which="SA")[0][0])
    w, v = np.linalg.eigh(operator(x).toarray())
    np.testing.assert_allclose(
        lanczos(1.0), 2 * np.sum(((x * v[:, 0]) @ v[:, 1:]) ** 2 / (w[0] - w[1:]))
    )


def test_a_repeated_eigenvalue_is_refused_even_if_one_copy_is_returned():
    def fn(x, number):
        return np.sort(linalg.eigsh(operator(x), 2, sigma=0, return_eigenvectors=False))[number]

    assert mpiad.grad(fn)(np.zeros(16), 0).sum() == pytest.approx(1)
    with pytest.raises(mpiad.LostDerivative, match="repeated"):
        mpiad.grad(fn)(np.zeros(16), 1)


def test_a_matrix_exponential_at_several_times():
    def fn(x):
        return linalg.expm_multiply(1j * operator(x), x, start=0.1, stop=x[0], num=3).real.sum()

    assert_gradient(fn, random(16))


def test_a_matrix_exponential_that_needs_more_steps_than_were_recorded():
    gradient = mpiad.grad(lambda x: linalg.expm_multiply(-np.diag(x), np.ones((2, 2))).sum())
    for x in (np.array([0.5, 1.0]), np.array([0.5, 60.0])):
        np.testing.assert_allclose(gradient(x), -2 * np.exp(-x), atol=1e-12)
