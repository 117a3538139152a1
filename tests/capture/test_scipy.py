"""The SciPy that the recorder follows, against finite differences."""

import launching
import numpy as np
import pytest
import scipy
import test_slopes
from cases import Cases, by_name
from interpreting import IS_THOROUGH
from scipy import sparse
from scipy.sparse import linalg as solvers
from support import assert_gradient, comm, line_of, random, score, weighted

import mpiad
from mpiad.capture.scipy import (
    grid_calls,
    lsoda,
    roots,
    scipy_calls,
    sparse_calls,
    spectral,
    spline_calls,
)

LAPLACIAN = sparse.diags([-1.0, 2.5, -0.5], [-1, 0, 1], shape=(3, 3), format="csr")
FACTORS = solvers.splu(sparse.csc_array([[0, 2.0, 1], [3, 0, 1], [0, 1, 4]]))
FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
WHERE = ([0, 2, 0, 1, 2, 0], [1, 2, 1, 0, 0, 2])


def strong(a):
    return a + 4 * np.eye(3)


def grid(a, v):
    return np.outer(a, v)[:5] + a[0]


def system(a, v):
    return (LAPLACIAN + sparse.diags([v, a[0, :2] / 4], [0, 1])).tocsc()


def symmetric(a, v):
    return system(a, v) + system(a, v).T


DENSE = {
    "special": {  # The elementwise ones are in test_slopes.py.
        "softmax log_softmax": lambda a, v: (a,),
        "logsumexp": lambda a, v: (a, 1, v),
    },
    "linalg": {
        "det inv expm norm pinv lu lu_factor cholesky eig eigvals eigvalsh svd svdvals qr":
            lambda a, v: (strong(a),),
        # The signs of the default driver's vectors flip with the rounding, which finite differences
        # cannot bear.
        "eigh": lambda a, v: (strong(a), {"driver": "evd"}),
        "block_diag solve_triangular": lambda a, v: (a, v),
        "cho_factor": lambda a, v: (np.tril(strong(a)), True),
        "cho_solve": lambda a, v: (scipy.linalg.cho_factor(strong(a)), v),
        "circulant": lambda a, v: (v,),
        "eigh_tridiagonal eigvalsh_tridiagonal": lambda a, v: (v, a[0, :2]),
        "lstsq": lambda a, v: (a[:, :2], v),
        "lu_solve": lambda a, v: (scipy.linalg.lu_factor(a), v, 1),
        "solve": lambda a, v: (strong(a), v, {"assume_a": "pos"}),
        "solve_banded": lambda a, v: ((1, 1), a, v),
        "solveh_banded": lambda a, v: ([v, a[0] + 4], a[1]),
        "toeplitz": lambda a, v: (v, a[0]),
    },
    "fft": {
        "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn":
            lambda a, v: (a,),
        "fftshift ifftshift dct idct dst idst dctn idctn dstn idstn": lambda a, v: (a,),
    },
    "fftpack": {
        "fft ifft fft2 ifft2 fftn ifftn dct idct dst idst dctn idctn dstn idstn": lambda a, v: (a,)
    },
    "ndimage": {
        "convolve correlate": lambda a, v: (grid(a, v), a[:2], {"mode": "constant", "cval": v[0]}),
        "convolve1d correlate1d":
            lambda a, v: (grid(a, v), np.r_[v, 1], 0, {"mode": "wrap", "origin": 1}),
        "gaussian_filter gaussian_filter1d": lambda a, v: (a, 0.9),
        "uniform_filter uniform_filter1d": lambda a, v: (a, 2, {"mode": "mirror"}),
        "map_coordinates": lambda a, v: (a, [2 * v, v - 0.1], {"order": 1, "cval": v[0]}),
        "laplace sobel": lambda a, v: (a, {"mode": "nearest", "output": np.empty((3, 3))}),
    },
    "signal": {
        "convolve correlate fftconvolve": lambda a, v: (grid(a, v), a[:2], "same"),
        "lfilter": lambda a, v: (v, v[1:], a, 0, a[1:]),
        "convolve2d correlate2d": lambda a, v: (grid(a, v), a[:2, :2], "same", "symm"),
    },
    "integrate": {
        "cumulative_trapezoid simpson trapezoid": lambda a, v: (np.r_[v, a[0]], np.cumsum(a[1:])),
    },
    "linalg.blas": {
        "ddot": lambda a, v: (a[0], v),
        "dgemm": lambda a, v: (v[0], a, a**2, v[1], a, {"trans_b": 1}),
        "dgemv": lambda a, v: (2.0, a, v, {"trans": 1}),
        "dnrm2": lambda a, v: (v,),
    },
    "linalg.lapack": {"dlartg": lambda a, v: (-v[0], v[1])},
    "spatial.distance": {
        "cdist": lambda a, v: (a, [a[0], v]),
        "pdist": lambda a, v: (a, "cosine"),
        "squareform": lambda a, v: (v,),
    },
    "sparse.linalg": {
        "spsolve": lambda a, v: (system(a, v), a),
        "spsolve_triangular": lambda a, v: (sparse.tril(system(a, v), format="csr"), v),
        "bicg bicgstab cg cgs gmres lgmres minres qmr":
            lambda a, v: (symmetric(a, v), a[1], v, {"rtol": 1e-13}),
        "gcrotmk tfqmr": lambda a, v: (symmetric(a, v), a[1], v, {"rtol": 1e-13}),
    },
}  # fmt: skip
MATRICES = {
    " ".join(
        f"{kind}_{flavour}" for kind in FORMATS for flavour in ("array", "matrix")
    ): lambda a, v: (np.triu(a),),
    "diags": lambda a, v: ([v[0], v, [1, a[0, 0]]], [-1, 0, 1], (3, 3)),
    "diags_array": lambda a, v: (v, {"offsets": 1}),
    "spdiags": lambda a, v: (a, [-1, 0, 2], 3, 3),
    "tril triu": lambda a, v: (system(a, v),),
    "hstack vstack block_diag": lambda a, v: ([system(a, v), LAPLACIAN],),
    "bmat block_array": lambda a, v: ([[system(a, v), None], [LAPLACIAN, sparse.csr_array(a)]],),
    "kron kronsum": lambda a, v: (system(a, v), sparse.csr_array(a[:2, :2])),
}


def dense(thing):
    if isinstance(thing, list | tuple):
        return list(map(dense, thing))
    return thing.toarray() if sparse.issparse(thing) else thing


def densely(expression):
    return lambda a, v: dense(expression(a, v))


TABLE = {
    f"{part}.{name}": make
    for part, table in DENSE.items()
    for names, make in table.items()
    for name in names.split()
}
TABLE |= {f"sparse.{name}": make for names, make in MATRICES.items() for name in names.split()}
FUNCTIONS = {name: densely(expression) for name, expression in by_name(scipy, TABLE).items()} | {
    "integrate.quad": lambda a, v: scipy.integrate.quad(
        lambda t, k: np.sin(k * t * t), v[0], 5, (a[0, 0],)
    )[0],
    "interpolate._ppoly.evaluate": lambda a, v: scipy.interpolate.PPoly(a, np.cumsum([0, *v]))(
        3 * v, 1
    ),
    "sparse.linalg.factorized": lambda a, v: solvers.factorized(system(a, v))(v),
    "sparse.linalg.splu": lambda a, v: solvers.splu(system(a, v) * (1 + 1j * v[0])).solve(a, "H"),
}
# Sparse matrices have no slopes of their own. Their solvers are checked in all modes further down.
OF_SPARSE = Cases({name: f for name, f in FUNCTIONS.items() if name.startswith("sparse.")})
OF_DENSE = Cases(
    {name: f for name, f in FUNCTIONS.items() if name not in OF_SPARSE},
    all_modes=True,
    is_swept=IS_THOROUGH,
)


def test_every_function_of_the_table_has_a_case():
    names = {f"{part}.{name}" for part in scipy_calls.PARTS for name in scipy_calls.by_name(part)}
    elsewhere = {name.replace("scipy", "special") for name in test_slopes.of_modules("scipy")}
    elsewhere |= {"sparse.linalg.lsqr", "sparse.linalg.lsmr", "sparse.linalg.spilu"}
    # These have test files of their own.
    interpolators = spline_calls.FUNCTIONS | grid_calls.FUNCTIONS
    tables = {"interpolate": interpolators, "sparse.linalg": spectral.FUNCTIONS}
    tables |= {"integrate": lsoda.FUNCTIONS, **roots.FUNCTIONS}
    elsewhere |= {f"{part}.{name}" for part, table in tables.items() for name in table}
    assert {*FUNCTIONS, *elsewhere} == {name for name in names if not name.startswith("sparse.is")}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", list(FUNCTIONS))
def test_function(name):
    (OF_SPARSE if name in OF_SPARSE else OF_DENSE).check(name)


def method(name):
    arguments = {
        "asformat": ("csr",),
        "astype": (complex,),
        "getcol": (1,),
        "getrow": (1,),
        "reshape": (1, 9),
    }
    arguments |= {
        "dot": (np.arange(3),),
        "multiply": (np.arange(3),),
        "power": (3,),
        "sum": (0,),
        "mean": (1,),
    }

    def expression(a, v):
        matrix = sparse.csr_matrix((a[:2].ravel() * (1 + 1j), [2, 0, 2, 1, 0, 2], [0, 3, 5, 6]))
        return dense([getattr(matrix, name)(*arguments.get(name, ())), matrix])

    return expression


def assembled(kind, a, v):
    matrix = kind((3, 3))
    for i in range(3):
        matrix[i, i] += v[i]
        matrix[i, i - 1] = a[i, 0] - random(3, 3)[i, 0]
        matrix[i, i] += a[i, i] * matrix[0, 0]
    matrix[2, :] = 0
    matrix[2, 1:] = a[1, :2]
    matrix.setdiag(v[:1], 2)
    return [matrix.T.tocsr(), matrix @ v]


def assembled_in_blocks(kind, a, v):
    matrix = kind((3, 3))
    for first, nodes in enumerate(([1, 0], [1, -1])):
        matrix[np.ix_(nodes, nodes)] += v[first] * a[1:, :2]
    matrix[:2, 1:] = sparse.diags(v[1:], format="csr")
    return matrix


def filled_later(a, v):
    matrix = sparse.eye(3, k=1)
    matrix.data[0] = v
    return [matrix.T, sparse.bsr_array(a).T]


def scaled_in_place(a, v):
    matrix = sparse.coo_array((a[:2].ravel(), WHERE))
    matrix *= v[0]
    matrix = matrix.tocsr()
    matrix.data[:2] *= v[1]
    matrix += LAPLACIAN
    return matrix


def zero(v):
    """Zero, with a derivative."""
    return v - random(3)


EXPRESSIONS = {
    "products": lambda a, v: [
        LAPLACIAN @ v,
        LAPLACIAN * a,
        v @ LAPLACIAN,
        a[:2] * LAPLACIAN,
        LAPLACIAN.T @ list(v),
        LAPLACIAN.todia().dot(v),
        sparse.csr_array(LAPLACIAN) * v,
        LAPLACIAN @ system(a, v) @ system(a.T, v),
    ],
    "sums": lambda a, v: [
        sparse.eye(3) - v[0] * LAPLACIAN / v[1],
        -system(a, v) + a,
        sum([system(a, v)] * 2),
    ],
    "triplets": lambda a, v: [
        sparse.csr_array(([*v, *a[0]], WHERE), shape=(3, 3)),
        sparse.dia_array((a, [0, 1, -1]), shape=(3, 3)).T,
        abs(system(a, v)).multiply(system(a.T, v)),
    ],
    "dropped_zeros": lambda a, v: [
        sparse.diags(zero(v), format="csr"),
        sparse.csr_array(np.diag(zero(v))).tolil(),
        sparse.kron(sparse.eye(2), sparse.diags(zero(v)[:2], 1)) + sparse.eye(6),
        solvers.spsolve(sparse.eye(3, format="csr") + zero(v)[0] * LAPLACIAN, a[0]),
    ],
    "items": lambda a, v: [(m := system(a, v))[0, 1], m[1:, :2], m[[0, 2]], m[:, 1]],
    "lil": lambda a, v: assembled(sparse.lil_matrix, a, v),
    "dok": lambda a, v: assembled(sparse.dok_array, a, v),
    "csr": lambda a, v: assembled(sparse.csr_array, a, v),
    "blocks": lambda a, v: [
        assembled_in_blocks(kind, a, v) for kind in (sparse.lil_matrix, sparse.csr_array)
    ],
    "transposed_copies": filled_later,
    "in_place": scaled_in_place,
    "factorised_before": lambda a, v: [FACTORS.solve(v), FACTORS.solve(a, "T")],
    "overwritten": lambda a, v: [
        scipy.linalg.solve(np.asfortranarray(a), v * 1, overwrite_a=True, overwrite_b=True),
        scipy.fft.fft(a * 1j, overwrite_x=True),
    ],
    "transforms": lambda a, v: [
        function(a.ravel(), kind, 5, norm=norm)
        for function, norm in (
            (scipy.fft.dct, "ortho"),
            (scipy.fft.idst, None),
            (scipy.fft.dst, "ortho"),
        )
        for kind in (1, 2, 3, 4)
    ],
}
OTHERS = Cases(
    {name: method(name) for name in sparse_calls.METHODS}
    | {k: densely(f) for k, f in EXPRESSIONS.items()}
)


@pytest.mark.filterwarnings(
    "ignore::scipy.sparse.SparseEfficiencyWarning", "ignore::DeprecationWarning"
)
@pytest.mark.parametrize("name", list(OTHERS))
def test_expression(name):
    OTHERS.check(name)


def test_solves_and_bessel_functions_in_all_modes():
    def expression(a, v):
        return (
            solvers.spsolve(system(a, v), scipy.special.j0(v)),
            solvers.cg(symmetric(a, v), v, rtol=1e-13)[0],
        )

    Cases({"": expression}, all_modes=True).check("")


@pytest.mark.ranks(2)
def test_matrices_in_messages():
    def fn(v):
        arrived = comm.bcast([sparse.diags(v, 1, format=kind) for kind in ("coo", "dia")], 1)
        return score(*((matrix.T @ np.arange(4)) for matrix in arrived))

    assert_gradient(fn, random(3))


def test_implicit_steps_on_a_grid_too_large_for_a_dense_matrix():
    n = 100_000

    def fn(nu, u):
        matrix = sparse.identity(n) - nu * sparse.diags([1.0, -2, 1], [-1, 0, 1], shape=(n, n))
        solve = solvers.factorized(matrix.tocsc())
        for _ in range(6):
            u = solve(u)
        return u @ u / n

    assert_gradient(fn, 0.7, random(n), rtol=1e-5)


def property_that_copies(v):
    return sparse.diags(v + 1j, 1).tolil().real.toarray()  # <-


def rows(v):
    return np.array([row.data for row in sparse.csr_matrix(np.diag(v))])  # <-


def no_rule(v):
    return solvers.expm(sparse.diags(v, format="csc")) @ np.ones(3)  # <-


def singular(v):
    neumann = sparse.csr_array([[0.1, -0.1, 0], [-0.1, 0.8, -0.7], [0, -0.7, 0.7]])
    return solvers.cg(neumann, v - v.mean(), v**2)[0]


SOLVES = {
    "unconverged": lambda v: solvers.cg(LAPLACIAN + LAPLACIAN.T, v, maxiter=1)[0],
    "singular": singular,
    "lsqr": lambda v: solvers.lsqr(LAPLACIAN, v, damp=v[0], atol=1e-14, btol=1e-14)[0],
    "lsmr": lambda v: solvers.lsmr(LAPLACIAN, v, damp=v[0], atol=1e-14, btol=1e-14)[0],
    "singular_integrand": lambda v: scipy.integrate.quad(lambda t: v[0] / t**0.5, 0, 1)[0],
}


@pytest.mark.parametrize("name", list(SOLVES))
def test_a_call_with_no_direct_solve_for_its_adjoint(name):
    assert_gradient(lambda v: weighted(SOLVES[name](v)), random(3), rtol=1e-5)


@pytest.mark.parametrize("fn", [property_that_copies, rows, no_rule])
def test_a_loss_names_its_line(fn):
    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.grad(lambda v: weighted(fn(v)))(random(3))


def test_scipy_is_loaded_only_by_the_program(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import sys, mpiad\n"
        "assert 'scipy' not in sys.modules\n"
        "def fn(x):\n"
        "    from scipy.special import expit\n"
        "    return expit(x)\n"
        "assert mpiad.grad(fn)(0.0) == 0.25\n"
    )
    status, output = launching.run(1, script)
    assert status == 0, output
