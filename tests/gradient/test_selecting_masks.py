"""Masks that only select are computed anew by a replay, and all others are guarded."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.sparse
import scipy.special
from support import comm, left, random, right, score, weighted

import mpiad

N = 40


def signed(seed):
    return random(N, seed=seed) - 1


def recordings(fn, points=None):
    """How many the calls take. Each must give what a new recording gives."""
    gradient = mpiad.value_and_grad(fn, replicated=())
    points = points or list(map(signed, range(5)))
    found = [gradient(x) for x in points]
    count = mpiad.stats(gradient).recorded
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPIAD_REPLAY", "0")
        for x, (value, bar) in zip(points, found):
            expected = gradient(x)
            np.testing.assert_allclose(value, expected[0], rtol=1e-12)
            np.testing.assert_allclose(bar, expected[1], rtol=1e-7, atol=1e-7)
    return count


def upwind(u):
    for _ in range(12):
        u = u - 0.1 * u * np.where(u > 0, u - np.roll(u, 1), np.roll(u, -1) - u)
    return weighted(u)


def limited(u):
    a, b = u[1:], np.sin(u[:-1])
    is_alike = a * b > 0
    is_first = is_alike & ~(abs(a) >= abs(b))
    return weighted(np.where(is_first | (np.arange(N - 1) < 3), a, np.where(is_alike, b, 0.0)))


def as_factors(u):
    is_up = u > 0.1
    v = (u < 0) * u**2 + np.cos(u) * is_up
    v *= is_up
    return weighted(v, np.where(is_up[:, None], u[:3], u[:, None] ** 2))


def clamped(u):
    v = u * u
    v[u < 0.2] = 0.5
    return weighted(v * u)


def beside_a_wall(u):
    """Some entries are tied in every call."""
    u = u * (np.arange(N) > 4)
    is_up = u > 0
    return weighted(np.where(is_up & (u < 0.3), np.sin(u), u * u), u * is_up)


def with_passive_values(u):
    is_up = u > 0
    return weighted(np.where(is_up, u, 0.0) + np.where(is_up, 2.0, 3.0) * u)


def combined_with_passive_values(u):
    is_up = u > 0
    return weighted(u * is_up + u * (0.5 * (is_up & (u < 0.3))))


@pytest.mark.parametrize(
    "fn",
    [
        *(upwind, limited, as_factors, clamped, beside_a_wall),
        *(with_passive_values, combined_with_passive_values),
    ],
)
def test_a_mask_that_only_selects_needs_no_new_recording(fn):
    assert recordings(fn) == 1


def counted(u):
    is_up = u > 0
    return weighted(np.where(is_up, u, u * u)) / is_up.sum()


def indexing(u):
    is_up = u > 0
    return weighted(u * is_up) + np.sum(u[is_up] ** 2)


def by_another_name(u):
    is_up = u > 0
    other = is_up
    return weighted(u * is_up) * len(other.nonzero()[0])


def by_its_weights(u):
    weights = 0.5 * (u > 0)
    return weighted(u * weights) * len(weights.nonzero()[0])


def with_weights_as_text(u):
    return weighted(u * u) * str(1.0 * (u > 0)).count("1")


def with_weights_in_a_message(u):
    return weighted(u * comm.sendrecv(np.where(u > 0, 2.0, 3.0), comm.rank, source=comm.rank))


def updating(u):
    v = u * u
    v[u == u.max()] += 1
    v[u > np.sort(u)[-2] + np.zeros(N)] *= 3
    return weighted(v)


def changed(u):
    is_up = u > 0
    is_up &= np.roll(u, 1) > 0
    return weighted(u * is_up)


def in_a_closure(u):
    is_up = u > 0
    return weighted(u * is_up) * (lambda: is_up.tolist().count(True))()


class Counting:
    def __init__(self, u):
        self.u = u

    def __mul__(self, mask):
        return self.u * mask * mask.tolist().count(True)


def given_to_an_object(u):
    return weighted(Counting(u) * (u > 0))


def given_to_a_function(u):
    def where(mask, a, b):
        return np.where(mask, a, b) * mask.tolist().count(True)

    return weighted(where(u > 0, u, u * u))


def as_an_order(u):
    return weighted(scipy.special.jv(np.where(u > 0, 2.0, 3.0), u))


def as_a_width(u):
    return weighted(scipy.ndimage.gaussian_filter(u, np.mean(1.0 * (u > 0))))


def as_a_pattern(u):
    return weighted(u) * scipy.sparse.csr_array(np.where(u > 0, 1.0, 0.0)[None]).nnz


def as_bits(u):
    return weighted(u * (np.where(u > 0, 2.0, 8.0).view(np.int64) >> 52))


def through_locals(u):
    is_up = u > 0
    return weighted(u * is_up) * locals()["is_up"].tolist().count(True)


@pytest.mark.parametrize(
    "fn",
    [
        *(counted, indexing, by_another_name),
        *(by_its_weights, with_weights_as_text, with_weights_in_a_message),
        *(updating, changed, in_a_closure, given_to_an_object, given_to_a_function, through_locals),
        *(as_an_order, as_a_width, as_a_pattern, as_bits),
    ],
)
def test_a_mask_with_any_other_use_is_guarded(fn):
    assert recordings(fn) > 3


def test_two_generators_that_pause_within_one_expression():
    def selected(v):
        yield v * ((v > 0) & (yield))

    def fn(u):
        first, second, everywhere = selected(u * u + 1), selected(u), np.ones(N, bool)
        next(first), next(second)
        return weighted(first.send(everywhere), second.send(everywhere))

    assert recordings(fn) == 1


def test_a_new_tie_is_settled():
    def fn(u):
        return np.sum(np.where(u > 0, u, 0.0) + u * (u < 0))

    gradient, points = mpiad.grad(fn), [signed(0), signed(1), signed(2) * (np.arange(N) != 7)]
    for x in [*points, np.zeros(N), signed(3)]:
        np.testing.assert_allclose(gradient(x), 1)


def test_a_tie_that_moves_is_settled_beside_entries_that_change():
    def fn(u):
        return np.sum(np.where(u > 0, u, 0.0) + np.where(u < 0, u, 0.0) + u * u * (u > 0.2))

    gradient = mpiad.grad(fn)
    for seed in range(4):
        x = signed(seed) * (np.arange(N) > 3)
        np.testing.assert_allclose(gradient(x), 1 + 2 * x * (x > 0.2), atol=1e-6)


def test_a_tolerance_is_still_seen():
    def fn(u):
        return np.sum(np.where(abs(u) < 1e-8, 0, np.sin(u)))

    gradient = mpiad.grad(fn)
    for x in (signed(0), signed(1), np.zeros(N)):
        np.testing.assert_allclose(gradient(x), np.cos(x), atol=1e-5)


@pytest.mark.ranks(3)
def test_in_a_loop_with_messages_that_ends_by_a_test():
    def fn(b):
        u, change = np.zeros(N), 1.0
        while change > 1e-13:
            halo = comm.sendrecv(u, right, source=left) + b
            u, old = b + np.where(halo > 0, 0.01 * halo, 0.02 * u * b), u
            change = comm.allreduce(np.linalg.norm(u - old))
        return score(u)

    assert recordings(fn) < 4


@pytest.mark.ranks(3)
def test_a_mask_that_is_only_printed_needs_no_messages():
    def fn(u):
        print(np.sum(u * (comm.allreduce(u) > 0.1)))
        return score(np.where(u > 0, u, u * u))

    assert recordings(fn) == 1


def test_tangents_follow_the_masks():
    points, direction = list(map(signed, range(4))), random(N)
    found = [mpiad.jvp(upwind, (x,), (direction,))[1] for x in points]
    differences = [
        (upwind(x + 1e-7 * direction) - upwind(x - 1e-7 * direction)) / 2e-7 for x in points
    ]
    np.testing.assert_allclose(found, differences, rtol=1e-6)
    assert mpiad.stats(upwind).recorded == 1
