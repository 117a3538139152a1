"""Generated derivatives of numba kernels, against differences of the compiled kernels."""

import math
import random as draws
import re

import kernels
import numba
import numba_mpi
import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, right, weighted

import mpiad
from mpiad.kernels.write import compiling


def assert_both_modes(fn, *args):
    assert_gradient(fn, *args)
    dots = tuple(random(*np.shape(x), seed=5) for x in args)
    bars = mpiad.grad(fn, tuple(range(len(args))))(*map(np.copy, args))
    assert mpiad.jvp(fn, args, dots)[1] == pytest.approx(sum(map(np.vdot, bars, dots)), rel=1e-10)


@pytest.mark.parametrize("name", kernels.CALLS)
def test_a_kernel(generated, name):
    assert_both_modes(lambda a, x: weighted(kernels.CALLS[name](a, x)), random(6, 6), random(6))


def random_kernel(seed):
    """Loops, jumps and updates in place, on numbers that stay bounded."""
    choice, names = draws.Random(seed).choice, ["s", "t"]

    def place(depth):
        return f"{choice('abw')}[({choice(['0', *'ijk'[:depth]])} + {choice([0, 0, 1, 3])}) % 5]"

    def term(depth):
        a, b = (choice([place(depth), place(depth), *names]) for _ in range(2))
        return choice(
            [
                f"{a} * {b}",
                f"{a} - {b}",
                f"{a} / (2 + {b} ** 2)",
                f"math.cos({a})",
                f"max({a}, 0.3 * {b})",
            ]
        )

    def block(depth, level):
        for _ in range(choice([2, 3])):
            kind = choice(
                ["set", "set", *["if", "for", "while"] * (level < 3), *["jump"] * bool(depth)]
            )
            test, index = f"if {term(depth)} > 0.37:", "ijkl"[depth]
            if kind == "set":
                yield (
                    f"{choice([place(depth), *names])} {choice(['=', '+=', '*='])} math.sin(1 +"
                    f" {term(depth)})"
                )
            elif kind == "jump":
                yield from (
                    test,
                    f"    {choice(['break', 'continue', 'continue', 'return s * t'])}",
                )
            elif kind == "if":
                for head in (test, "else:"):
                    yield from (head, *(f"    {line}" for line in block(depth, level + 1)))
            else:
                counted = [f"for {index} in range({choice(['3', '1, 4', '4, 0, -2'])}):"]
                yield from (
                    counted
                    if kind == "for"
                    else [f"{index} = 0", f"while {index} < 2:", f"    {index} += 1"]
                )
                yield from (f"    {line}" for line in block(depth + 1, level + 1))

    body = [
        "t, w = b[0], a * s",
        "for i in range(4):",
        *(f"    {line}" for line in block(1, 1)),
        "return s + t * w[1]",
    ]
    return "\n    ".join(["import math\n\n\ndef kernel(a, b, s):", *body]) + "\n"


@pytest.mark.parametrize("seed", range(6))
def test_a_random_kernel(generated, tmp_path, seed):
    (path := tmp_path / "drawn.py").write_text(random_kernel(seed))
    exec(compile(path.read_text(), path, "exec"), names := {"__name__": "drawn"})
    kernel = numba.njit(names["kernel"])
    assert_gradient(
        lambda a, b, s: weighted(kernel(a, b, s), a, b) + s, random(5), random(5, seed=1), 0.8
    )


@numba.njit
def diffused(u, new, rate):
    for i in range(1, len(u) - 1):
        new[i] = u[i] + rate * u[i] * (u[i - 1] - 2 * u[i] + u[i + 1])


def ring(u, rate):
    u, new = np.pad(u, 1), np.zeros(len(u) + 2)
    for _ in range(40):
        comm.Sendrecv(u[-2:-1], right, recvbuf=u[:1], source=left)
        comm.Sendrecv(u[1:2], left, recvbuf=u[-1:], source=right)
        diffused(u, new, rate)
        u, new = new, u
    return comm.allreduce(np.sum(u[1:-1] ** 3))


@pytest.mark.ranks(3)
def test_a_stencil_is_replayed_and_checkpointed(generated):
    assert_gradient(ring, random(200), 0.1, replicated=())
    full, tight = (mpiad.grad(ring, memory=budget) for budget in (10**9, 30_000))
    for seed in range(3):
        np.testing.assert_allclose(
            tight(u := random(200, seed=seed), 0.1), full(u, 0.1), rtol=1e-12
        )
    assert mpiad.stats(tight).recorded == 1


@numba.njit
def relaxed(u, source, tolerance):
    """Jacobi's method on a ring of ranks."""
    after, before = (
        (numba_mpi.rank() + 1) % numba_mpi.size(),
        (numba_mpi.rank() - 1) % numba_mpi.size(),
    )
    new, change, edges = u.copy(), np.ones(1), np.empty((numba_mpi.size(), 2))
    while change[0] > tolerance:  # <-
        _, arriving = numba_mpi.irecv(u[:1], before, 7)
        _, leaving = numba_mpi.isend(u[-2:-1], after, 7)
        numba_mpi.sendrecv(u[1:2], before, u[-1:], after)
        numba_mpi.waitall((arriving, leaving))
        for i in range(1, len(u) - 1):
            new[i] = np.sin(u[i - 1] + u[i + 1]) / 8 + source[i]
        numba_mpi.allreduce(np.abs(new - u)[1:-1].max(), change, numba_mpi.Operator.MAX)
        u, new = new, u
    numba_mpi.allgather(u[1:3], edges, 2)
    numba_mpi.bcast(u[2:4], 1)
    return u * edges[0, 1]


@pytest.mark.ranks(2)
def test_numba_mpi(generated):
    def fn(source):
        total = np.empty(1)
        numba_mpi.allreduce(np.sum(relaxed(np.zeros(6), source, 1e-13)[1:-1] ** 2), total)
        return total[0]

    assert_gradient(fn, random(6))
    with pytest.raises(mpiad.Error, match=line_of(relaxed.py_func)):
        mpiad.grad(lambda source: relaxed(np.zeros(6), source - 1, 1e-9).sum(), objective="sum")(
            np.ones(6)
        )


@numba.njit
def polled(x):
    other = 1 - numba_mpi.rank()
    first, second, third = np.empty(1), np.empty(1), np.empty(1)
    arriving = np.hstack(
        (numba_mpi.irecv(first, other, 1)[1], numba_mpi.irecv(second, other, 2)[1])
    )
    _, last = numba_mpi.irecv(third, other, 3)
    for tag in range(1, 4):
        numba_mpi.send(x[tag - 1 : tag], other, tag)
    indices = numba_mpi.waitany(arriving)[1] + numba_mpi.waitany(arriving)[1]
    while not numba_mpi.test(last)[1]:
        pass
    _, is_complete, index = numba_mpi.testany(arriving)  # None is open any more.
    return (first[0] * second[0] + x[0] * third[0] ** 2) * (indices + is_complete + (index < 0))


@pytest.mark.ranks(2)
def test_numba_mpi_tests_and_waits_for_any(generated):
    x = random(3)
    y = comm.sendrecv(x, 1 - comm.rank)
    value, gradient = mpiad.value_and_grad(polled, objective="sum")(x)
    assert value == pytest.approx(comm.allreduce(3 * (y[0] * y[1] + x[0] * y[2] ** 2)))
    np.testing.assert_allclose(gradient, 3 * np.array([x[1] + y[2] ** 2, x[0], 2 * y[0] * x[2]]))


@pytest.mark.ranks(2)
def test_a_kernel_between_a_post_and_its_wait(generated):
    def fn(x):
        u, new = np.pad(x, 1), np.zeros(len(x) + 2)
        requests = [
            comm.Irecv(new[:1], left),
            comm.Irecv(u[-1:], left),
            comm.Isend(x[:1], right),
            comm.Isend(x[1:2], right),
        ]
        diffused(u[:-1], new[:-1], 0.1)
        MPI.Request.Waitall(requests)
        return comm.allreduce(weighted(new, u))

    assert_gradient(fn, random(5))


def test_single_precision(generated):
    x = random(200)
    single = mpiad.grad(
        lambda u: kernels.after(diffused, u, u * 0, np.float32(0.1)).sum() + ring(u, 0.1)
    )
    gradient = single(x.astype(np.float32))
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, single(x), rtol=1e-4)


@numba.njit
def special(x, which):
    if which == 0:
        return max(x, 0.0) + min(x, 0.0)
    if which == 1:
        return math.sin(x) if x != 0 else 0.0
    if which == 2:
        return math.sqrt(abs(x)) ** 2 * np.sign(x)
    return 0.0 if abs(x - 1) < 1e-6 else math.log(x)  # <-


@pytest.mark.parametrize("which", range(3))
def test_ties_have_the_slope_of_the_function(generated, which):
    assert mpiad.grad(special)(0.0, which) == pytest.approx(1)
    assert mpiad.jvp(lambda x: special(x, which), (0.0,), (1.0,))[1] == pytest.approx(1)


def test_a_shortcut_within_a_tolerance_is_refused(generated):
    with pytest.raises(mpiad.Error, match=line_of(special.py_func)):
        mpiad.grad(special)(1 + 1e-8, 3)


@numba.njit
def root(a, x):
    while abs(x * x - a) > 1e-12:  # <-
        x = (x + a / x) / 2
    return x


def test_a_solver_has_its_derivative_or_is_refused(generated):
    assert mpiad.grad(root)(4.0, 1.0) == pytest.approx(0.25)
    with pytest.raises(mpiad.Error, match=rf"(?s){line_of(root.py_func)}.*mpiad\.implicit"):
        mpiad.grad(root)(4.0, 2.0)
    solved = mpiad.implicit(lambda x, a, start: x * x - a)(root)
    assert mpiad.grad(solved)(4.0, 2.0) == pytest.approx(0.25)


@numba.njit
def leading(x):
    assert x[0] > 0
    count = int(x[0]) // int(x[1])
    return x[:count] ** 2, count


def test_a_replay_notices_other_counts_and_exceptions(generated):
    def fn(x):
        squares, count = leading(x)
        return squares.sum() * count

    gradient = mpiad.grad(fn)
    for first, expected in ((1.5, [3, 0, 0]), (1.25, [2.5, 0, 0]), (2.5, [10, 4, 0])):
        np.testing.assert_allclose(gradient(np.array([first, 1, 1])), expected)
    assert mpiad.stats(gradient).recorded == 2
    with pytest.raises(AssertionError):
        gradient(np.array([-1.0, 1, 1]))
    gradient(np.array([0.5, 1, 1]))
    with pytest.raises(ZeroDivisionError):
        gradient(np.array([0.5, 0.5, 1]))


@numba.njit
def deposited(x, cells):
    last = 0.0
    for position in x:
        cells[int(position * len(cells))] += position * position + 0 * last
        last = position


def test_moved_arguments_and_stale_paths_stay_within_bounds(generated):
    def fn(x):
        deposited(x if x.max() < 1 else x / 1e9, (padded := np.zeros(5))[:4])
        return padded.sum()

    gradient = mpiad.grad(fn)
    np.testing.assert_allclose(gradient(np.array([0.1, 0.99999])), [0.2, 1.99998])
    np.testing.assert_allclose(gradient(np.array([0.0, 5e8])), [0, 1e-9])
    assert mpiad.jvp(fn, (np.full(2, 0.5),), (np.ones(2),))[1] == pytest.approx(2)


@numba.njit
def any_moves(x):
    count = 0
    for value in x:
        if value != 0 and value >= value:  # <-
            count += 1
    return count


def test_a_tie_that_decides_a_count_is_noticed(capsys):
    gradient = mpiad.grad(lambda x: x.sum() * any_moves(x) / 2)
    np.testing.assert_allclose(gradient(np.ones(2)), 1)
    assert "recorded as Python" not in capsys.readouterr().err
    with pytest.raises(mpiad.Error, match=line_of(any_moves.py_func)):
        mpiad.grad(lambda x: x.sum() if any_moves(x) else 0 * x.sum())(np.zeros(2))


def test_an_unknown_construct_is_recorded_with_one_notice(capsys):
    @numba.njit
    def collected(x):
        squares = {0: x[0] * x[0], 1: x[1] * x[1]}  # <-
        return squares[0] + squares[1]

    for _ in range(2):
        np.testing.assert_allclose(
            mpiad.grad(lambda x: collected(x) + collected(x))(np.ones(3)), [4, 4, 0]
        )
    notices = capsys.readouterr().err
    assert notices.count("is recorded as Python") == 1 and re.search(
        line_of(collected.py_func), notices
    )


def test_compiled_code_comes_back_from_the_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("MPIAD_CACHE", str(tmp_path))
    given = "def f(x):\n    return (np.sin(x).sum(),)\n", (numba.float64[::1],), False
    compiling.compiled.__wrapped__(*given)
    monkeypatch.setattr(numba, "njit", None)
    assert compiling.compiled.__wrapped__(*given)(np.ones(2)) == (2 * math.sin(1),)
