"""Replayed loops which run as one array tape."""

import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, random, right, score, weighted
from test_tiers import by_columns, by_entries, eliminating, of_many_kinds, scrambling

import mpiad
from mpiad.execute.arrays.joining import Joining
from mpiad.execute.interpreter import sweeps
from mpiad.gradient.replay import cache
from mpiad.runtime import native

pytestmark = pytest.mark.tiers


@pytest.fixture
def tapes(monkeypatch):
    made, make = [], Joining._as_one
    monkeypatch.setattr(Joining, "_as_one", lambda *args: made.append(len(args[1])) or make(*args))
    return made


def assert_replays(fn, *shapes, **options):
    gradient = mpiad.value_and_grad(fn, tuple(range(len(shapes))), **options)
    for seed in range(4):
        args, directions = (
            [random(*shape, seed=n + k) for k, shape in enumerate(shapes)] for n in (seed, 9)
        )
        value, bars = gradient(*args)
        ahead, behind = (
            fn(*(x + h * (d - 1) for x, d in zip(args, directions))) for h in (1e-6, -1e-6)
        )
        slope = comm.allreduce(sum(np.sum(bar * (d - 1)) for bar, d in zip(bars, directions)))
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)
        np.testing.assert_allclose(value, fn(*args), rtol=1e-12)
    assert mpiad.stats(gradient).recorded == 1


def levinson(r):
    r, y = r / 100, np.zeros(len(r))
    alpha, beta, y[0] = -r[0], 1.0, -r[0]
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return weighted(y)


def rows_and_elements(a):
    a = a.copy()
    for i in range(1, len(a) - 1):
        a[i, 1:-1] += a[i - 1, :-2] + a[i + 1, 2:] ** 3 / 9
        for j in range(1, len(a) - 1):
            a[i, j] = (a[i, j] + np.sin(a[i, j - 1])) / 3
    return weighted(a)


def moved_about(a):
    order, mask, rows = np.random.default_rng(0).permutation(len(a)), np.arange(len(a)) % 3 == 0, []
    for i in range(1, len(a)):
        block = np.concatenate(
            [a[:i, order], np.stack([a[i] * np.arange(len(a)), np.roll(a[0], i)])]
        )
        row = (
            np.where(mask, block.mean(0), 2.0)
            + (block.T @ block).sum(1) / 1e3
            + a[:i, 0] @ a[:i] / 9
            + a[:0].sum()
        )
        a = a + np.maximum(row, 2.05)[:, None] / 99
        a[order[:i], i] = abs(row[:i]) ** -2
        rows.append(row)
    return weighted(a, *rows)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        *((fn, (30,)) for fn in (by_columns, eliminating, levinson)),
        *((fn, (14, 14)) for fn in (by_entries, rows_and_elements, moved_about)),
    ],
)
def test_loops_over_short_slices(fn, shape, tapes, compilations):
    assert_replays(fn, shape)
    assert tapes
    assert not compilations


def test_blocks_that_have_no_rows_stay():
    assert_replays(of_many_kinds, (14, 14))


@pytest.mark.sanitized
@pytest.mark.parametrize("is_cut_by_tests", [False, True])
@pytest.mark.parametrize(("seed", "n"), [(0, 6), (1, 6), (2, 6), (3, 24), (4, 40)])
def test_writes_in_place_leave_what_is_still_needed(seed, n, is_cut_by_tests, tapes, all_joined):
    assert_replays(scrambling(seed, n, is_cut_by_tests), (n, n), (n, n))
    assert tapes


def looking_back(x):
    """It reads, and writes to, copies of an array that has since been overwritten."""
    a, total = x * x, 0.0
    for i in range(1, len(x)):
        old, row = a.copy(), a[i].copy()
        a[i] = a[i - 1] * a[:, i] / 9
        a[1:] = np.sin(a[:-1])
        old[0, :i] *= row[::-1][:i]
        row[i] = old[i, i] * a[0, 0]
        total = total + old[i - 1] @ row + np.sum(old * a)
    return total


def with_masks_and_indices(x):
    rng, a = np.random.default_rng(0), x.copy()
    for i in range(1, len(x)):
        at = rng.integers(-len(x), len(x), 2 * i)
        np.add.at(a[0], at, a[i, at] * a[at, i] / 99)
        is_between = (a[i] > 0.8) & ~(a[i] >= 1.2) | (a[0] < 0.6)
        a[i] = np.where(is_between, 1 / a[i - 1], np.roll(a[:2], (1, i), (0, 1))[0])
        a[:i, :2] += np.subtract.outer(a[i, :i], a[-1, :2]) ** 2 / 99
        a[-1] += np.bincount(at % len(x), np.sqrt(a[at, 0]), len(x)) / 99
    return weighted(a)


@pytest.mark.sanitized
@pytest.mark.parametrize("fn", [looking_back, with_masks_and_indices, by_entries])
def test_a_pullback_that_is_called_again(fn, tapes, all_joined):
    x = random(9, 9)
    assert_gradient(fn, x, rtol=1e-5)
    expected, pullback = mpiad.grad(fn)(x), mpiad.vjp(fn, x)[1]
    for factor in (1.0, 2.0, 3.0):
        np.testing.assert_allclose(pullback(factor)[0], factor * expected, rtol=1e-12)
    assert tapes


def test_a_branch_that_changes_inside_a_tape_is_noticed(tapes):
    def fn(x):
        total = 0.0
        for i in range(1, len(x)):
            part = x[:i] @ x[:i]
            total = total + (part if x[i] > 0 else 3 * part)
        return total

    x, gradient = np.linspace(1, 2, 60), mpiad.grad(fn)
    for sign in (1, 1, 1, -1):
        x[40] *= sign
        weights = np.cumsum(np.where(x > 0, 1, 3)[:0:-1])[::-1]
        np.testing.assert_allclose(gradient(x), 2 * x * np.append(weights, 0))
    assert max(tapes) > 50
    assert mpiad.stats(gradient).recorded == 2


def test_kinks_that_cancel_inside_a_tape(tapes):
    def fn(x):
        total = 0.0
        for i in range(1, len(x)):
            total = total + np.sum(np.maximum(x[:i], 0) - abs(x[:i]) / 2 + x[:i] * x[i])
        return total

    gradient = mpiad.grad(fn)
    for x in (random(40), random(40, seed=1), *[np.zeros(40)] * 3):
        np.testing.assert_allclose(gradient(x), np.arange(40)[::-1] / 2 + x.sum() - x, atol=1e-6)
    assert tapes


def test_a_short_stencil_compiles_nothing(tapes, compilations):
    def fn(start):
        a, b = start.copy(), start.copy()
        for _ in range(1500):
            b[1:-1] = (a[:-2] + a[1:-1] + a[2:]) / 3
            a, b = b, a
        return weighted(a)

    assert_replays(fn, (2000,))
    assert not compilations


def test_an_infinity_that_only_the_auxiliary_data_has_leaves_the_replay_alone(tapes):
    def fn(x):
        a, note = x.copy(), 0.0
        for i in range(1, len(x)):
            a[:i] += 0.01 * a[i] * x[:i]
            with np.errstate(all="ignore"):
                note = note + np.sum(np.log(x[:i] - x[0]))
        return np.sum(a * a), note

    gradient = mpiad.grad(fn, has_aux=True, jit=True)
    first, *later = (gradient(np.linspace(0.1, 0.9, 40))[0] for _ in range(4))
    np.testing.assert_allclose(later, [first] * 3)
    assert tapes
    assert mpiad.stats(gradient).recorded == 1


def with_halos(a):
    u, total, row = a.copy(), 0.0, np.empty(a.shape[1])
    for step in range(30):
        receives = [comm.Irecv(u[0], left, MPI.ANY_TAG), comm.Irecv(row[:0], right, 99)]
        sends = [comm.Issend(u[-2], right, step), comm.Isend(u[1, :0], left, 99)]
        u[2:-2] = np.sin(u[1:-3] + a[2:-2] ** 2)
        MPI.Request.Waitall(sends + receives)
        u[1] += u[0] / comm.allreduce(np.sum(u * u))
        total = total + comm.sendrecv(u[2, step % 3], left, source=right)
    return score(u) + comm.allreduce(total)


def eliminating_by_ranks(a):
    a, row, n = a / 9 + np.eye(a.shape[1])[comm.rank :: comm.size], np.empty(a.shape[1]), a.shape[1]
    for k in range(n - 1):
        owner, place = k % comm.size, k // comm.size
        row[:] = a[place] if comm.rank == owner else 0
        comm.Bcast(row, owner)
        rest = a[place + (comm.rank <= owner) :]
        rest[:, k:] -= np.outer(rest[:, k] / row[k], row[k:])
        column = np.empty(n)
        comm.Allgather(a[:, k].copy(), column)
        a[-1] += column[::-1] / 99
    return score(a)


@pytest.mark.sanitized
@pytest.mark.on_each_mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize(("fn", "shape"), [(with_halos, (7, 5)), (eliminating_by_ranks, (8, 24))])
@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_messages_beside_a_rank_that_has_no_tape(fn, shape, is_short_of_memory, tapes):
    is_short = is_short_of_memory and comm.rank == 0
    assert_replays(fn, shape, memory=1e5 if is_short else 1e9)
    assert bool(tapes) != is_short
    assert is_short or max(tapes) > 20


def waves(x):
    psi = np.exp(1j * x[0]) * x[1] + np.linspace(0, 1j, x.shape[1])
    for step in range(12):
        psi[0] = comm.sendrecv(psi[-1], right, source=left)
        comm.Sendrecv(psi[1:3].copy(), left, 0, psi[-2:], right, 0)
        psi[1:-1] += 0.02j * (psi[2:] - 2 * psi[1:-1] + np.roll(psi, step)[2:] * x[2, 1:-1])
        psi = np.where(
            np.arange(7) % 2, psi * np.exp(-0.1j * abs(psi) - psi / 99), psi.conj() / 1.1
        )
        psi.real[::2] += (psi[::2] ** 2).imag / 99
        psi[[3, 1]] += (x[:2] @ psi - np.vdot(psi, psi[::-1]) + comm.allreduce(psi.sum())) / 999
    return score(psi.real + 2 * psi.imag)


@pytest.mark.sanitized
@pytest.mark.ranks(3)
def test_complex_numbers_beside_a_rank_that_has_no_tape(tapes, monkeypatch):
    monkeypatch.setattr("mpiad.execute.choosing.repays_joining", lambda *_: comm.rank > 0)
    assert_replays(waves, (4, 7))
    assert sum(tapes) > 10 if comm.rank else not tapes


def test_a_chain_that_needs_checkpoints_gives_up_its_tapes(tapes):
    def fn(u):
        for _ in range(100):
            u = np.sqrt(0.01 + u * (u + u[::-1] / 99))
        return weighted(u)

    assert_replays(fn, (4000,), memory=2e6)
    assert tapes


def test_work_that_no_pass_changes_may_be_overwritten(tapes):
    def fn(u, k):
        for _ in range(200):
            weights = k * k / 9
            weights[0] = u[1] / 2
            u = u / 2 + u[::-1] * (k**2 / 9) + weights
        return weighted(u)

    assert_replays(fn, (50,), (50,))
    assert tapes


def test_a_replayed_triangle_takes_as_few_calls_at_any_size(monkeypatch):
    counts = []
    for n in (10, 20):
        gradient = mpiad.grad(by_entries)
        for seed in range(2):
            gradient(random(n, n, seed=seed))
        with monkeypatch.context() as patch:
            calls, run = [], sweeps._ForwardSweep.run
            patch.setattr(
                sweeps._ForwardSweep,
                "run",
                lambda *args, calls=calls, run=run: calls.append(0) or run(*args),
            )
            gradient(random(n, n, seed=2))
        counts.append(len(calls))
    assert counts[1] == counts[0] < 5


def triangle(x):
    return sum(x[:i] @ x[:i] for i in range(1, len(x)))


def test_an_infinity_of_the_auxiliary_data_may_pass_through_a_tape(tapes):
    def fn(x):
        with np.errstate(all="ignore"):
            note = np.log(x - x[0])
        sums, total = np.cumsum(x), 0.0
        for i in range(1, len(x)):
            total, note = total + sums[:i] @ x[:i], note + x[i]
        return total, note

    gradient = mpiad.grad(fn, has_aux=True, jit=True)
    first, *later = (gradient(np.linspace(0.1, 0.9, 60))[0] for _ in range(3))
    np.testing.assert_allclose(later, [first] * 2)
    assert tapes
    assert mpiad.stats(gradient).recorded == 1


@pytest.mark.parametrize(
    "root", [lambda x: (x**4) ** 0.25, lambda x: (x**4 * x**4) ** 0.125], ids=["one", "product"]
)
def test_a_replay_meets_the_kink_of_the_root_of_a_power(root, tapes):
    def fn(x):
        return triangle(x) + np.sum(root(x[:2]))

    x, gradient = random(60), mpiad.grad(fn)
    gradient(x), gradient(x)
    x[:2] = 0
    np.testing.assert_allclose(abs(gradient(x)[:2]), 1, rtol=1e-6)
    assert tapes


def test_slopes_near_the_ends_of_their_domains(tapes, all_joined):
    gradient = mpiad.grad(lambda x: np.sum(np.arcsin(x[:2]) + 1e-30 * np.log(x[2:])))
    gradient(random(4) / 9)
    near = 1 - 2.0**-27
    expected = [(2.0**-27 * (1 + near)) ** -0.5] * 2 + [1e280] * 2
    np.testing.assert_allclose(gradient(np.repeat([near, 1e-310], 2)), expected, rtol=1e-12)
    assert tapes
    assert mpiad.stats(gradient).recorded == 1


def rolled_by_nothing(a):
    a, total = a * a, 0.0
    for i in range(3):
        old = a.copy()
        a[i] = np.sin(a[i - 1])
        total = total + np.roll(old, 0, 0)[i] @ np.roll(old[::-1], 0, 0)[i]
    return total


def with_many_axes(x):
    a = np.sin(x)
    for i in range(40):
        a[(i % 2,) * 10] = a[(0,) * 9 + (1,)] * x[(1,) * 10] / 9
    return weighted(np.stack([a[(i % 2,) * 2] * i for i in range(12)]))


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("fn", "shape"), [(rolled_by_nothing, (16, 64)), (with_many_axes, (2,) * 10)]
)
def test_parts_with_no_elements_or_too_many_axes(fn, shape, all_joined):
    assert_replays(fn, shape)


def mostly_unchanged(x):
    """It is cheaper to undo its writes than to save what it reads."""
    a = x * x
    for i in range(12):
        a[i : i + 2] = a @ a + x[:2]
    return weighted(a)


def test_a_pullback_that_was_interrupted(monkeypatch, all_joined):
    x, library = random(200) / 9, native.library()
    expected, pullback = mpiad.grad(mostly_unchanged)(x), mpiad.vjp(mostly_unchanged, x)[1]

    def interrupted(*args, run=library.mpiad_arrays_run):
        run(*args)
        raise KeyboardInterrupt  # Python acts on a signal when the native call returns.

    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(library, "mpiad_arrays_run", interrupted)
            with pytest.raises(KeyboardInterrupt):
                pullback(1.0)
        np.testing.assert_allclose(pullback(1.0)[0], expected, rtol=1e-12)


MASKS = np.random.default_rng(0).random((200, 10_000)) < 0.5


def with_many_masks(x):
    for mask in MASKS:
        x = np.where(mask, x, x[::-1] / 2)
    return x @ x


def repeating_its_work(x):
    total = np.zeros(9000)
    for i in [*range(200)] * 2:
        total = total / 2 + (x[i : i + 9000] + x[:9000])
    return total @ total


def reading_a_transpose_in_many_tapes(x):
    a = np.cumsum(np.outer(x, x / 400), 0).T.copy()
    for _ in range(10):
        x = np.cumsum(x) / 400
        for i in range(1, 40):
            x = x / 2 + a[i, :i] @ x[:i] / 99
    return x @ x


@pytest.mark.parametrize(
    ("fn", "n"),
    [
        (with_many_masks, 10_000),
        (repeating_its_work, 10_000),
        (reading_a_transpose_in_many_tapes, 400),
    ],
)
def test_tapes_keep_to_the_budget(fn, n, tapes):
    x, gradient = random(n), mpiad.grad(fn, memory=8e6)
    first = gradient(x)
    tracemalloc.start()
    try:
        gradient(x)
        tracemalloc.reset_peak()
        later = gradient(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(later, first)
    assert peak < 8e6
    assert tapes


def test_recordings_make_room_for_the_tapes_of_another(monkeypatch, tapes):
    monkeypatch.setattr(cache, "memory_share", lambda: 4e5)
    gradient = mpiad.grad(triangle)
    for n in (60, 60, 300, 60):
        gradient(random(n))
    assert mpiad.stats(gradient).recorded == 2
    for n in (300, 60):
        gradient(random(n))
    assert len(tapes) == 2
    assert mpiad.stats(gradient).recorded == 3
