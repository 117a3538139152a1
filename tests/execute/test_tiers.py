"""What runs a chain's blocks: NumPy at first, then XLA where that pays.

Both give the same gradient.
"""

import itertools

import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI
from support import assert_gradient, comm, left, random, rank, right, score, size, weighted

import mpiad
from mpiad.capture.lower import cutting, translation
from mpiad.capture.numpy import ufunc_table, ufuncs
from mpiad.errors import Site
from mpiad.execute import Interpreted, Staged, choosing
from mpiad.execute.interpreter import parts, slopes
from mpiad.runtime import requests as native_requests
from mpiad.trace import regions
from mpiad.trace.spans import Body, BodyStep
from mpiad.trace.tape_ops import numpy_semantics
from mpiad.transform import Care

pytestmark = pytest.mark.tiers


def migrating(v):
    x, field = rank + random(len(v)) - 0.5, np.cos(np.arange(9.0))
    for _ in range(12):
        v = v + 0.1 * field[(8 * (x - rank)).astype(int)] * (x % 1)
        x = x + 0.1 * v
        leaving = x >= rank + 1
        arriving = comm.sendrecv((x[leaving] - rank - 1, v[leaving]), right, source=left)
        x, v = (
            np.concatenate([x[~leaving], arriving[0] + rank]),
            np.append(v[~leaving], arriving[1]),
        )
    return score(x, v)


def by_columns(x):
    a = np.outer(x, x) / len(x) + 3 * np.eye(len(x))
    for j in range(len(x)):
        a[j, j] = np.sqrt(a[j, j] - a[j, :j] @ a[j, :j])
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]
    return score(np.tril(a))


def eliminating(x):
    a = np.outer(x, x[::-1]) / len(x) + 3 * np.eye(len(x))
    for k in range(len(x) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return score(a)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("fn", [migrating, by_columns, eliminating])
def test_new_shapes_compile_nothing(fn, compilations):
    for length in (40, 41):
        assert_gradient(fn, random(length))
    assert not compilations


def test_a_loop_on_small_arrays_is_compiled_once_its_shapes_have_come_back(compilations):
    def fn(u):
        for _ in range(1500):
            u = u + 1e-4 * np.sin(u) * (1 - u * u) - 1e-4 * comm.allreduce(u)
            u = u + 1e-5 * np.cumsum(u)  # No array tape can do this.
        return np.sum(u * u)

    counts = []
    for seed in range(3):
        assert_gradient(fn, random(20, seed=seed))
        counts.append(len(compilations))
    assert counts[0] == 0 < counts[1] == counts[2]


def test_a_loop_on_large_arrays_is_fused_and_never_compiled(compilations):
    def fn(u):
        for _ in range(60):
            u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2]) * u[1:-1]
        return np.sum(u * u)

    for seed in range(4):
        assert_gradient(fn, random(20_000, seed=seed))
    assert not compilations


def test_an_operation_without_a_rule_compiles_only_its_own_block(compilations):
    def fn(x):
        for n in range(1, len(x)):
            x[n] += 0.01 * x[:n] @ x[:n]
        return weighted(np.logaddexp(x, 1))

    assert_gradient(fn, random(30))
    assert len(compilations) == 2  # Its two sweeps.


def test_such_an_operation_among_large_arrays_is_compiled_by_itself(monkeypatch):
    def fn(u):
        for n in range(12):
            slope = u[2:] - u[:-2]
            u[1:-1] += 0.1 * slope * np.logaddexp(slope, u[1:-1]) + 0.01 * u[n] * (
                u[2:] - 2 * u[1:-1] + u[:-2]
            )
        return weighted(u)

    staged, make = [], Staged.__init__
    monkeypatch.setattr(
        Staged, "__init__", lambda block, program: staged.append(program) or make(block, program)
    )
    assert_gradient(fn, random(20_000))
    assert [len(program.in_avals) for program in staged] == [2]


@pytest.mark.ranks(3)
@pytest.mark.sanitized
@pytest.mark.parametrize("budget", [None, 6000])
def test_ranks_and_the_ends_of_a_request_may_be_in_different_tiers(budget, monkeypatch):
    def fn(u):
        ghost = np.zeros(len(u))
        for _ in range(12):
            sent = u * u
            requests = [comm.Irecv(ghost, MPI.ANY_SOURCE, 7), comm.Isend(sent, right, 7)]
            if u[0] > 0:  # This ends a block.
                MPI.Request.Waitall(requests)
                u = (
                    np.sin(u + ghost / 4)
                    + comm.allreduce(u[1], MPI.MAX) / 8
                    + comm.bcast(u[2], size - 1) / 8
                )
        return score(u)

    turns, chosen = itertools.count(rank), {}

    def executor(block, care, runs):
        return block._staged if chosen.setdefault(block, next(turns) % 3 == 0) else block

    monkeypatch.setattr(Interpreted, "executor", executor)
    assert_gradient(fn, random(20), **({"memory": budget} if budget else {}))


def scrambling(seed, n, is_cut_by_tests=True):
    """A program that reads, writes and updates random slices, which may overlap or stay in use."""

    def fn(x, y):
        rng = np.random.default_rng(seed)

        def part(array, shape):
            steps = [
                int(rng.choice([1, -1, 2] if 2 * length <= n else [1, 1, -1])) for length in shape
            ]
            starts = [
                rng.integers(n - abs(step) * (length - 1)) for length, step in zip(shape, steps)
            ]
            index = [
                slice(at, at + abs(step) * length, abs(step))
                for at, step, length in zip(starts, steps, shape)
            ]
            view = (array.T if rng.random() < 0.2 else array)[tuple(index)]
            return view[:: np.sign(steps[0]), :: np.sign(steps[1])]

        arrays, total = [x, y, x * y], 0.0
        for _ in range(24):
            for _ in range(rng.integers(1, 4)):
                shape = rng.choice([1, 3, n - 1, n], 2).tolist()
                a, b, c = (part(arrays[number], shape) for number in rng.integers(3, size=3))
                match rng.integers(8):
                    case 0:
                        a[...] = b
                    case 1:
                        a += 0.3 * b * np.sin(c)
                    case 2:
                        a -= b[0] if rng.random() < 0.5 else b
                    case 3:
                        a *= np.cos(b)
                    case 4:
                        arrays[rng.integers(3)] = np.sin(arrays[0] + arrays[1])
                    case 5:
                        a[...] = (b + c) / 2 + np.sin(b @ c.T).sum(1, keepdims=True) / n
                    case 6:
                        a[0] = np.concatenate([b[0, 1:], c[-1, :1]]) ** 3 / 50
                    case 7:
                        total = total + np.sum(a * b)
            if is_cut_by_tests and total < np.inf:  # This ends a block.
                total = 0.9 * total
        return total + weighted(*arrays)

    return fn


@pytest.mark.parametrize("n", [6, 24])
@pytest.mark.parametrize("seed", range(3))
def test_work_in_place_leaves_what_is_still_needed(seed, n, compilations):
    fn, x, y = scrambling(seed, n), random(n, n), random(n, n, seed=1)
    assert_gradient(fn, x, y, rtol=1e-5)
    expected = mpiad.grad(fn, (0, 1))(x, y)
    pullback = mpiad.vjp(fn, x, y)[1]
    for _ in range(2):
        np.testing.assert_allclose(pullback(1.0), expected, rtol=1e-9)
    assert not compilations


def by_entries(a):
    a = a + 20 * np.eye(len(a))
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= np.dot(a[i, :i], a[:i, j])
    return weighted(a)


def of_many_kinds(a):
    rows = np.zeros(len(a))
    for i in range(1, len(a)):
        for j in range(1, 4):
            rows[i] += a[i, j] * np.exp(-a[j, i])
        for j in range(1, i):
            block = np.triu(a[:j, :2].T @ a[:j, 2:5]) / j + np.maximum(np.roll(a[i, :3], 1), 1) ** 3
            a[i, :2] = (
                np.tanh(np.stack([block.sum(1), block.mean(0)[::-2]]) @ a[j, :2] / 20) + rows[i] / 9
            )
    return weighted(a, rows)


@pytest.mark.sanitized
@pytest.mark.parametrize("fn", [by_entries, of_many_kinds])
def test_a_replayed_loop_over_a_triangle_compiles_nothing(fn, compilations):
    gradient = mpiad.grad(fn, jit=True)
    for seed in range(3):
        x, direction = random(14, 14, seed=seed), random(14, 14, seed=9) - 1
        slope = np.sum(gradient(x) * direction)
        np.testing.assert_allclose(
            slope, (fn(x + 1e-6 * direction) - fn(x - 1e-6 * direction)) / 2e-6, rtol=1e-6
        )
        np.testing.assert_array_equal(x, random(14, 14, seed=seed))
    assert not compilations


def test_long_shifts_compile_nothing(compilations):
    assert_gradient(
        lambda x: weighted(np.roll(x, 5), np.roll(x * x, (-3, 4), (0, 1))), random(6, 7)
    )
    assert not compilations


@pytest.mark.parametrize(
    "product",
    [np.outer, lambda x, c: scipy.sparse.diags_array(c) @ x],
    ids=["outer", "sparse product"],
)
def test_an_infinity_that_is_discarded_leaves_the_gradient_alone(product):
    factors = np.array([2.0, np.inf])
    gradient = mpiad.grad(lambda x: product(x, factors).flat[0])
    np.testing.assert_array_equal(gradient(np.ones(2)), [2, 0])


def test_kinks_that_cancel_do_so_in_every_tier():
    def fn(x):
        total = 0.0
        for n in range(1, len(x) + 1):
            total = total + np.sum(np.maximum(x[:n], 0) + np.minimum(x[:n], 0))
        return total

    gradient, x = mpiad.grad(fn, jit=True), np.resize([0.0, 1, -1], 120)
    for _ in range(2):
        np.testing.assert_allclose(gradient(x), np.arange(120, 0, -1))


@pytest.mark.parametrize("care", [Care.WATCHFUL, Care.PINNED, Care.PLAIN])
def test_slopes_at_special_points_are_those_of_the_compiled_block(care, monkeypatch):
    points = [-1.0, 0.0, 0.3, 1.0, 2.0]
    a, b, bar = np.array(list(itertools.product(points, points, [0.0, 1.5]))).T.copy()
    functions, type = list(slopes.OF_REAL_NUMBERS), (a.shape, a.dtype)
    ops = [ufuncs.elementwise(ufunc_table.JAX[function], a.dtype) for function in functions]
    steps = tuple(
        BodyStep(op, Site("", 0), (-1,) * function.nin, (type,))
        for op, function in zip(ops, functions)
    )
    owners, inputs = zip(
        *[(n, x) for n, function in enumerate(functions) for x in (a, b)[: function.nin]]
    )
    numbers, types = tuple(range(len(inputs))), [type] * len(inputs)
    block = cutting._block(Body(steps, ()), numbers, tuple(range(len(steps))), tuple(types), True)
    monkeypatch.setattr(choosing, "repays", lambda *_: True)

    def derivatives(executor, totals):
        pair = executor.forward_backward((True,) * len(inputs), (True,) * len(steps), care)
        results, kept = pair.forward(np.int32(0), list(inputs))
        return results, pair.backward(np.int32(0), kept, [bar.copy() for _ in steps] + totals)

    with numpy_semantics(), np.errstate(all="ignore"):
        values, found = derivatives(block, [None] * len(inputs))
        _, expected = derivatives(block.executor(care, 1), [])
    for n, one, other in zip(owners, found, expected):
        is_defined = np.isfinite(values[n])
        np.testing.assert_allclose(
            one[is_defined], other[is_defined], rtol=1e-12, err_msg=functions[n].__name__
        )


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, h: weighted(
            *np.gradient(x), np.gradient(x, h, axis=-1), *np.gradient(x[:2], 0.5, h)
        ),
        lambda x, h: weighted(np.pad(x, 1), np.pad(x, ((0, 2), (3, 1)), constant_values=h)),
        lambda x, h: weighted(
            np.pad(x, (2, 1), "edge"), h * np.pad(x, ((4, 0), (1, 2)), mode="wrap")
        ),
        lambda x, h: weighted(x - h * np.round(3 * x / h)),
    ],
    ids=["gradient", "pad", "edges", "round"],
)
def test_functions_that_stencils_use_compile_nothing(fn, compilations):
    assert_gradient(fn, random(4, 5), random())
    assert not compilations


def with_fields(start):
    """A wave whose two time levels, and two coefficients, are parts of one array each."""
    before, now = np.zeros((2, 36, 36))
    media = np.stack([start, start**2])[:, None] * np.ones((2, 1, 1))
    now[1:-1, 1:-1] = start
    for step in range(10):
        comm.Sendrecv(now[-2], right, recvbuf=now[0], source=left)
        curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, :1:-1] - 3 * now[1:-1, 1:-1]
        before[1:-1, 1:-1] = np.sin(now[1:-1, 1:-1]) + 0.1 * media[0, step % 2] * curvature
        before[3, 4] += now[5, 6]
        before[1:-1, 1:-1] -= 0.1 * media[1, 1].T * before[2:, 2:]
        before, now = now, before
    return score(now)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_fused", [False, True])
def test_fields_that_share_an_array(is_fused, request, compilations):
    if is_fused:
        request.getfixturevalue("all_fused")
    assert_gradient(with_fields, random(34, 34))
    assert not compilations


def test_a_stencil_on_one_of_several_fields_copies_it_once(monkeypatch):
    def fn(u):
        fields = np.stack([u, u, u])
        field = fields[1]
        return np.sum(field[2:] * field[:-2] * field[1:-1])

    sources, read_box = [], parts.read_box
    monkeypatch.setitem(
        translation._RULES,
        regions.read_box,
        lambda code, x, *args, **kwargs: (
            sources.append(x.shape) or read_box(code, x, *args, **kwargs)
        ),
    )
    assert_gradient(fn, random(2000))
    assert sources == [(3, 2000), (2000,), (2000,), (2000,)]


def test_the_parts_of_a_complex_array(compilations):
    def fn(u):
        z = np.fft.fft(u * (1 + 2j) + u[::-1] ** 2)
        return score(z.real * z.imag, z.real.T, z.imag[1:], z.view(float)[:, ::2] ** 2)

    assert_gradient(fn, random(5, 6))
    assert not compilations


@pytest.mark.ranks(3)
@pytest.mark.sanitized
@pytest.mark.on_each_mpi
@pytest.mark.parametrize("compiles", [False, True])
def test_long_collectives_work_in_the_arrays_themselves(compiles, monkeypatch):
    def fn(u):
        summed, turned, copy = np.empty_like(u), np.empty_like(u), u * u
        sent = np.sin(u)
        request = comm.Iallreduce(sent, summed)
        if u[0, 0] > 0:  # This ends a block.
            comm.Bcast(copy, 1)
            comm.Alltoall(copy * u, turned)
            request.Wait()
        return score(summed * turned)

    earlier = set(native_requests._loans)  # Those of sweeps that failed.
    if compiles:  # One end of the request, on some ranks.
        turns, chosen = itertools.count(rank), {}
        monkeypatch.setattr(
            Interpreted,
            "executor",
            lambda x, care, runs: x._staged if chosen.setdefault(x, next(turns) % 2) else x,
        )
    assert_gradient(fn, random(size, 1000))
    assert native_requests._loans.keys() <= earlier


def test_the_slope_of_tanh_keeps_its_digits_in_the_tails():
    gradient = mpiad.grad(lambda x: np.tanh(x).sum())
    for x in (np.array([0.5, 3.0]), np.array([0.5, 3.0, 18.0, -30.0])):
        np.testing.assert_allclose(gradient(x), np.cosh(x) ** -2.0, rtol=1e-12)
