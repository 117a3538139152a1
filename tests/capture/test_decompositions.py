"""Decompositions, whose signs, phases and orders are LAPACK's choice, and which have no derivative
at some matrices.
"""

import numpy as np
import pytest
import scipy.linalg
from cases import Cases
from numpy.linalg import eig, eigh, eigvalsh, qr, svd
from support import line_of, random, weighted

import mpiad

TURN = np.linalg.qr(np.sin(np.arange(25.0).reshape(5, 5) ** 2))[0]


def tall(a, v):
    return np.vstack([a, v, v**2 - a[0]])


def twisted(a, v):
    return tall(a, v) + 1j * np.cos(3 * tall(a.T, v))


def near(spectrum, a, v):
    """A matrix with this spectrum, which any change of the arguments breaks up."""
    change = tall(a, v) - tall(random(3, 3), random(3))
    return (TURN * spectrum) @ TURN.T + change @ TURN[:3]


def leading(u, s, vh):
    return s[0], np.outer(u[:, 0], vh[0])


def top(w, v):
    return w[-1], np.outer(v[:, -1], v[:, -1])


def thin(u, s, vh):
    return u[:, : len(s)], s, vh[: len(s)]


CASES = Cases(
    {
        "svd": lambda a, v: [thin(*svd(tall(a, v))), thin(*svd(tall(a, v).T))],
        "complex_svd": lambda a, v: [svd(twisted(a, v), False), thin(*svd(twisted(a, v).T))],
        "eigh_of_one_triangle": lambda a, v: [
            eigh(a + 1j * a.T * v, "U"),
            eigh(np.stack([a, a.T * v])),
        ],
        "eig": lambda a, v: [eig(a - 2 * a.T), eig(twisted(a, v)[1:4])],
        "qr": lambda a, v: [
            qr(twisted(a, v)),
            qr(tall(a, v).T),
            qr(tall(a, v), "complete")[1],
            qr(a, "r"),
        ],
        "beside_repeated_eigenvalues": lambda a, v: top(*eigh(near([1, 1, 2, 2, 4], a, v))),
        "beside_zero_singular_values": lambda a, v: leading(
            *svd(near([3, 1, 0, 0, 0], a, v)[:, :4])
        ),
        "generalised": lambda a, v: scipy.linalg.eigh(
            a, a.T + np.diag(4 * v), lower=False, subset_by_index=[1, 2]
        ),
    }
)


@pytest.mark.parametrize("name", list(CASES))
def test_gradient(name):
    CASES.check(name)


def test_all_modes():
    Cases({"": lambda a, v: [svd(a[:2], False), eigh(a * v)]}, all_modes=True).check("")


def test_a_symmetric_function_of_repeated_or_zero_values():
    def fn(a, b):
        return np.sum(np.exp(eigvalsh(a))) + np.sum(svd(b, compute_uv=False) ** 2)

    a, b = (TURN * [1, 1, 1, 2, 2]) @ TURN.T, (TURN * [2, 2, 1, 0, 0]) @ TURN.T
    a_bar, b_bar = mpiad.grad(fn, (0, 1))(a, b)
    np.testing.assert_allclose((a_bar + a_bar.T) / 2, scipy.linalg.expm(a), atol=1e-12)
    np.testing.assert_allclose(b_bar, 2 * b, atol=1e-12)


def vector_of_a_repeated_eigenvalue(a):
    w, v = eigh(a)  # <-
    return (v * np.exp(w)) @ v.T


def one_of_two_equal_eigenvalues(a):
    return eigvalsh(a)[-1]  # <-


def nuclear_norm_at_low_rank(a):
    return np.linalg.norm(a, "nuc")  # <-


def beyond_the_rank(a):
    return svd(a[:, :2])[0][:, 3]  # <-


def qr_at_low_rank(a):
    return qr(a)[0]  # <-


def truncated_pseudoinverse(a):
    return np.linalg.pinv(a, 0.6)  # <-


def defective(a):
    return np.linalg.eigvals(np.triu(a[0, 0] * np.ones((2, 2))))  # <-


UNDEFINED = [
    vector_of_a_repeated_eigenvalue,
    one_of_two_equal_eigenvalues,
    nuclear_norm_at_low_rank,
    beyond_the_rank,
]


@pytest.mark.parametrize("fn", [*UNDEFINED, qr_at_low_rank, truncated_pseudoinverse, defective])
def test_what_has_no_derivative_is_an_error(fn):
    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.grad(lambda a: weighted(fn(a)))((TURN * [0, 0, 1, 2, 2]) @ TURN.T)
