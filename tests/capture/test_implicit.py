"""Solvers that run unrecorded, and functions with a rule of the user's, against dense solves and
closed forms.
"""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, cg, spsolve
from support import above, below, comm, line_of, rank, size

import mpiad

N = 3
MINE = slice(rank * N, rank * N + N)
CELLS = (np.arange(N * size) + 0.5) / (N * size)
K, B = (1.5 + np.sin(9 * CELLS))[MINE], (1 + CELLS)[MINE]


def whole(x):
    return np.concatenate(comm.allgather(x))


def jacobian(k, u):
    """That of the residual below, which is not symmetric. The arguments are whole."""
    return np.diag(3 + 3 * k * u**2) - np.eye(len(u), k=1) - 0.5 * np.eye(len(u), k=-1)


def newton(k, b, start):
    k, b, u = whole(k), whole(b), whole(start)
    while np.abs(r := jacobian(k / 3, u) @ u - b).max() > 1e-13:
        u = u - np.linalg.solve(jacobian(k, u), r)
    return u[MINE]


def pullback(k, u, bar):
    """The cotangents of k and b."""
    x = np.linalg.solve(jacobian(whole(k), whole(u)).T, whole(bar))[MINE]
    return -x * u**3, x


def interior_residual(padded, k, b):
    comm.Sendrecv(padded[-2:-1], above, recvbuf=padded[:1], source=below)
    comm.Sendrecv(padded[1:2], below, recvbuf=padded[-1:], source=above)
    return 3 * padded[1:-1] + k * padded[1:-1] ** 3 - padded[2:] - 0.5 * padded[:-2] - b


def residual(u, k, b):
    return interior_residual(np.pad(u, 1), k, b)


solve = mpiad.implicit(residual)(newton)


def total(u):
    return comm.allreduce(B @ u)


@pytest.mark.ranks(3)
def test_a_warm_start_in_every_mode():
    u = newton(K, B, B)
    expected, _ = pullback(K, u, B)

    def fn(k):
        return total(solve(k, B, u))  # <-

    np.testing.assert_allclose(mpiad.grad(fn)(K), expected, rtol=1e-9)
    np.testing.assert_allclose(
        mpiad.vjp(lambda k: solve(k, B, start=u), K)[1](B)[0], expected, rtol=1e-9
    )
    np.testing.assert_allclose(mpiad.jvp(fn, (K,), (B,))[1], total(expected), rtol=1e-9)
    with pytest.raises(mpiad.Error, match=f"(?s){line_of(fn)}.*cannot be printed"):
        mpiad.adjoint_source(fn, K)


@pytest.mark.ranks(3)
def test_a_method_that_steps_in_place_with_ghost_cells():
    class Model:
        def residual(self, padded):
            return interior_residual(padded, self.k, self.padded[1:-1])

        @mpiad.implicit(residual, unknowns=lambda _, self: self.padded)
        def step(self):
            self.padded[1:-1] = newton(self.k, self.padded[1:-1], B)
            interior_residual(self.padded, 0, 0)

        def run(self, k):
            self.k, self.padded = k, np.pad(B, 1)
            for _ in range(2):
                self.step()
            return total(self.padded[2:])

    first = newton(K, B, B)
    late, first_bar = pullback(K, newton(K, first, B), np.append(0, whole(B)[:-1])[MINE])
    np.testing.assert_allclose(
        mpiad.grad(Model().run)(K), late + pullback(K, first, first_bar)[0], rtol=1e-9
    )


def assert_hvp(fn, x, direction, **options):
    """Compare with central differences of the gradient, which the other tests vouch for."""
    gradient, h = mpiad.grad(fn, **options), 1e-4
    expected = (gradient(x + h * direction) - gradient(x - h * direction)) / (2 * h)
    (product,) = mpiad.hvp(fn, (x,), (direction,), **options)
    np.testing.assert_allclose(product, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.ranks(3)
def test_second_order_through_ghost_cells_a_loop_and_an_open_request():
    @mpiad.implicit(lambda padded, k, b: interior_residual(padded, k, b))
    def step(k, b):
        padded = np.pad(newton(k, b, B), 1)
        interior_residual(padded, 0, 0)
        return padded

    def fn(k):
        u, theirs = B, np.zeros(N)
        request = comm.Irecv(theirs, below, 5)
        for _ in range(2):
            u = np.sin(step(k * k, u + k)[2:]) + 1
        comm.Send(u, above, 5)
        request.Wait()
        return total(u * theirs * k)

    assert_hvp(fn, K, B)


@pytest.mark.ranks(3)
def test_the_hessian_of_a_fixed_point_that_only_some_ranks_solve():
    pair = comm.Split(rank < 2)
    fixed_point = mpiad.implicit(lambda u, k: u - 1 - pair.allreduce(k * u) / 20)(
        lambda k: 1 / (1 - pair.allreduce(k) / 20)
    )

    def misfit(p, solver):
        k = p[0] * K + p[1] ** 2
        u = solver(k) if rank < 2 else k
        return total(np.array([u[n % N] ** 2 for n in range(4 * N)])[-N:])

    hessian, p = mpiad.hessian(misfit, replicated=0), np.array([1.2, 0.7])
    np.testing.assert_allclose(hessian(p, fixed_point), hessian(p, fixed_point.__wrapped__), 1e-8)
    pair.Free()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_right", [True, False])
def test_a_transposed_solver_changes_only_the_work(is_right):
    calls = []

    def transposed(bar, u, k):
        calls.append(bar)
        return pullback(k, u, bar)[1] if is_right else bar * B

    preconditioned = mpiad.implicit(residual, transposed=transposed)(newton)
    gradient = mpiad.grad(lambda k: total(preconditioned(k, B, B)))(K)
    np.testing.assert_allclose(gradient, pullback(K, newton(K, B, B), B)[0], rtol=1e-9)
    assert len(calls) == 1 if is_right else len(calls) > 1


@pytest.mark.ranks(3)
def test_a_fault_on_one_rank_is_raised_on_all():
    sloppy = mpiad.implicit(residual)(lambda k, b, start: newton(k, b, start) + 0.01 * (rank == 1))

    def fn(k):
        return total(sloppy(k, B, B))  # <-

    with pytest.raises(mpiad.Error, match=f"(?s){line_of(fn)}.*does not solve the residual.*tol="):
        mpiad.grad(fn)(K)


@pytest.mark.ranks(3)
def test_a_fixed_point_that_every_rank_holds():
    @mpiad.implicit(lambda u, k: u - 1 - comm.allreduce(k * u) / 20)
    def fixed_point(k):
        return 1 / (1 - comm.allreduce(k) / 20)

    gradient = mpiad.grad(lambda k: total(fixed_point(k)))(K)
    np.testing.assert_allclose(gradient, comm.allreduce(B) * fixed_point(K) ** 2 / 20, rtol=1e-9)


@pytest.mark.ranks(3)
def test_an_adjoint_that_communicates():
    def applied(u, scale):
        return scale * residual(u, 0, 0)

    def adjoint(bar, result, u, scale):
        return scale * (jacobian(0, whole(u)).T @ whole(bar))[MINE], bar @ result / scale

    mpiad.register(applied, adjoint=adjoint)
    matrix = jacobian(0, CELLS)
    u_bar, scale_bar = mpiad.grad(lambda u, scale: total(applied(u, scale)), (0, 1), replicated=1)(
        K, 2.0
    )
    np.testing.assert_allclose(u_bar, 2 * (matrix.T @ whole(B))[MINE])
    np.testing.assert_allclose(scale_bar, whole(B) @ matrix @ whole(K))
    mpiad.register(applied, adjoint=lambda bar, *_: (bar[rank == 1 :], None))
    with pytest.raises(mpiad.Error, match="a cotangent for each of the 2"):
        mpiad.grad(lambda u: total(applied(u, 2.0)))(K)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_collective", [False, True])
def test_a_message_from_a_solver_to_recorded_code_is_refused(is_collective):
    def shared(u):
        return comm.bcast(u) if is_collective else comm.sendrecv(u, above, source=below)  # <-

    @mpiad.implicit(lambda u, k: u - k)
    def telling(k):
        shared(k)
        return k

    with pytest.raises(
        mpiad.LostDerivative, match=f"(?s){line_of(shared)}.*runs\nunrecorded there"
    ):
        mpiad.grad(lambda k: B @ (shared(B) if rank else telling(k)), objective="sum")(K)


W = np.array([1.0, 2.0, 4.0])


def cubed(u, a):
    return u**3 - a


cube_root = mpiad.implicit(cubed)(np.cbrt)


def test_second_order_through_a_solver_inside_a_residual():
    ninth_root = mpiad.implicit(lambda u, a: u**3 - cube_root(a))(lambda a: a ** (1 / 9))
    np.testing.assert_allclose(
        mpiad.hessian(lambda a: W @ ninth_root(a))(W), np.diag(-8 / 81 * W ** (-8 / 9)), atol=1e-12
    )


def test_second_order_with_checkpoints(monkeypatch):
    def fn(a):
        u = np.linspace(1, 2, 3000)
        for _ in range(12):
            u = cube_root(a[0] * u + a[1]) ** 2
        return u.mean()

    monkeypatch.setattr("mpiad.gradient.arguments.memory_share", lambda: 600_000)
    assert_hvp(fn, W[:2], W[1:])


def test_a_replay_solves_again():
    replayed = mpiad.grad(lambda a: W @ cube_root(a), jit=True)
    for a in (W, 8 * W):
        np.testing.assert_allclose(replayed(a), W * a ** (-2 / 3) / 3)


def test_a_recorded_loop_around_a_solver_is_checked():
    def fn(a, x):
        while np.max(np.abs(cube_root(a * x) - x)) > 1e-7:
            x = cube_root(a * x)
        return W @ x

    np.testing.assert_allclose(mpiad.grad(fn)(W, W), W**0.5 / 2, rtol=1e-4)
    with pytest.raises(mpiad.Error, match="its derivative had not"):
        mpiad.grad(fn)(W, W**0.5)


def test_an_absolute_tolerance_in_a_decay():
    @mpiad.implicit(lambda u, old, k: u - k * old)
    def step(old, k):
        return k * old if old.max() > 1e-7 else old

    def fn(k, sizes):
        return sum(W @ step(size * W, k) for size in sizes)

    np.testing.assert_allclose(mpiad.grad(fn)(W, (1, 1e-8)), W**2, rtol=1e-7)
    with pytest.raises(mpiad.Error, match="does not solve the residual"):
        mpiad.grad(fn)(W, (1e-8,))


def test_kinks_that_cancel_in_a_residual():
    halved = mpiad.implicit(lambda u, b: u + np.maximum(u, 0) + np.minimum(u, 0) - b)(
        lambda b: b / 2
    )
    np.testing.assert_allclose(mpiad.grad(lambda b: W @ halved(b))(0 * W), W / 2)


def test_memory_does_not_grow_with_the_iterations():
    @mpiad.implicit(cubed)
    def slowly(a, count):
        u = a
        for _ in range(count):
            u = (u + np.cbrt(a)) / 2
        return u

    def peak(count):
        tracemalloc.start()
        try:
            mpiad.grad(lambda a: W @ slowly(a, count))(W)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    mpiad.grad(lambda a: W @ slowly(a, 60))(W)
    assert peak(5000) < peak(60) + 100_000


def test_a_singular_system_needs_an_objective_that_ignores_what_is_open():
    matrix = 3 * np.eye(3) - 1
    centred = mpiad.implicit(lambda u, b: matrix @ (u - b / 3))(lambda b: (b - b.mean()) / 3)
    np.testing.assert_allclose(
        mpiad.grad(lambda b: (W - W.mean()) @ centred(b))(W), (W - W.mean()) / 3
    )
    with pytest.raises(mpiad.Error, match="adjoint system of this solve did not converge"):
        mpiad.grad(lambda b: W @ centred(b))(W)


@pytest.mark.parametrize("skew", [0, 0.05])
def test_an_adjoint_system_that_needs_many_products(skew):
    matrix, b = (
        2 * np.eye(80) - np.eye(80, k=1) - (1 - skew) * np.eye(80, k=-1),
        np.linspace(1, 2, 80),
    )
    linear = mpiad.implicit(lambda u, b: matrix @ u - b)(lambda b: np.linalg.solve(matrix, b))
    np.testing.assert_allclose(
        mpiad.grad(lambda x: b @ linear(x))(b), np.linalg.solve(matrix.T, b), rtol=1e-7
    )


def test_unknowns_in_very_different_units():
    matrix, units = np.array([[3, 1, 0], [0.2, 4, 0.5], [0, 0.5, 2]]), np.array([1e-8, 1, 1e8])
    linear = mpiad.implicit(lambda u, b: matrix @ (u / units) - b)(
        lambda b: units * np.linalg.solve(matrix, b)
    )
    np.testing.assert_allclose(
        mpiad.grad(lambda b: W @ (linear(b) / units))(W), np.linalg.solve(matrix.T, W)
    )


def test_a_tiny_result_passes_only_if_zero_is_the_solution():
    stuck = mpiad.implicit(lambda u, b: u - b)(lambda b: 1e-12 * W)
    np.testing.assert_allclose(mpiad.grad(lambda b: W @ stuck(b))(0 * W), W)
    with pytest.raises(mpiad.Error, match="does not solve the residual"):
        mpiad.grad(lambda b: W @ stuck(b))(2e-12 * W)


def test_a_result_in_fortran_order():
    a, root = np.outer(W, W[1:]), mpiad.implicit(cubed)(lambda a: np.asfortranarray(np.cbrt(a)))
    np.testing.assert_allclose(mpiad.grad(lambda x: np.sum(a * root(x)))(a), np.cbrt(a) / 3)


def test_a_boundary_value_must_be_set_in_the_residual():
    def unset(u, a):
        return np.append(0, u[1:] - 2 * u[:-1])

    def with_boundary(u, a):
        u[0] = a
        return unset(u, a)

    def marched(a):
        return a * W

    assert mpiad.grad(lambda a: W @ mpiad.implicit(with_boundary)(marched)(a))(
        1.0
    ) == pytest.approx(W @ W)
    for a in (0.0, 1.0):
        with pytest.raises(mpiad.Error, match=r"entry \[0\].*neither has an equation"):
            mpiad.grad(lambda a: W @ mpiad.implicit(unset)(marched)(a))(a)


@pytest.mark.parametrize("fails", [False, True])
def test_what_else_a_solver_leaves_behind_is_lost(fails):
    kept = {}

    @mpiad.implicit(cubed)
    def keeping(a):
        kept["twice"] = 2 * a
        if fails:
            raise ArithmeticError
        return np.cbrt(a)

    def fn(a):
        try:
            u = keeping(a)  # <-
        except ArithmeticError:
            u = a
        return W @ (u + kept["twice"])

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*unrecorded"):
        mpiad.grad(fn)(W)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: mpiad.implicit(W), "takes a function as residual"),
        (lambda: mpiad.implicit(cubed, tol=0), "tol must be a positive number"),
        (lambda: mpiad.implicit(lambda u, a, b: u)(np.cbrt), "then the solver's arguments"),
        (
            lambda: mpiad.implicit(lambda u, a: a - W)(np.cbrt),
            "does not depend on its first argument",
        ),
        (lambda: mpiad.implicit(cubed)(lambda a: np.copyto(a, 0)), "returns None"),
    ],
)
def test_misuse_of_implicit(make, text):
    with pytest.raises(mpiad.Error, match=text):
        mpiad.grad(lambda a: W @ make()(a))(W)


def test_a_jax_version_holds_for_a_function_of_the_users():
    def root(a):
        return brentq(lambda t: t**3 - a, 0, 3, xtol=1e-15)

    mpiad.register(root, lambda a: a ** (1 / 3))
    assert mpiad.grad(root)(8.0) == pytest.approx(1 / 12)


def test_a_registered_adjoint_cannot_cover_hidden_data_or_forward_mode():
    def fn(a):
        def scaled(u):
            return a * u

        mpiad.register(scaled, adjoint=lambda bar, result, u: a * bar)
        return W @ scaled(W)

    with pytest.raises(mpiad.LostDerivative, match="not among its positional arguments"):
        mpiad.grad(fn)(W)
    with pytest.raises(mpiad.LostDerivative, match="not jvp"):
        mpiad.jvp(fn, (W,), (W,))


def test_scipys_solver_on_an_operator_that_has_nothing_to_do():
    def fn(k, b, start):
        matrix = LinearOperator((3, 3), lambda v: k * v, dtype=float)
        return W @ cg(matrix, b, start, rtol=1e-12)[0]  # <-

    np.testing.assert_allclose(mpiad.grad(fn, (0, 1))(W, 0 * W, None), [0 * W, np.ones(3)])
    np.testing.assert_allclose(mpiad.grad(fn, (0, 1))(W, W**2, W), [-W, np.ones(3)])
    with pytest.raises(mpiad.Error, match=f"(?s){line_of(fn)}.*its derivative had not"):
        mpiad.hvp(lambda k: fn(k, W**2, W), (W,), (W,))


def test_a_sparse_matrix_keeps_active_zeros():
    gradient = mpiad.grad(
        lambda p: W @ spsolve(sparse.eye(3, format="csr") + sparse.diags(p, 1), W)
    )(np.zeros(2))
    np.testing.assert_allclose(gradient, -W[:-1] * W[1:])
