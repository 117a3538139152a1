"""`jit=True` notices the decisions that Python or a library makes from active numbers."""

import bisect
import heapq
import itertools
import math
import statistics

import jax
import numpy as np
import pytest
from mpi4py import MPI

import mpiad


def assigned_to_integers(x):
    cells = np.zeros(2, int)
    cells[:] = x
    return cells[0]


def from_a_heap(x):
    events = []
    for number, time in enumerate(x):
        heapq.heappush(events, (time, number))
    return heapq.heappop(events)[1]


def inserted_in_order(x):
    events = [(1.0, 0)]
    bisect.insort(events, (x[0], 1))
    return events[0][1]


def failing(attempt):
    def decide(x):
        try:
            attempt(x)
        except (ArithmeticError, ValueError):
            return 1
        return 0

    return decide


def matched(x):
    match mpiad.constant(x[0]):
        case 0.5:
            return 1
    return 0


DECISIONS = {
    "match": matched,
    "key": lambda x: {"0.5": 1}.get(f"{x[0]:.1f}", 0),
    "text": lambda x: int(f"{x[0]:.0f}"),
    "assigned to integers": assigned_to_integers,
    "heap": from_a_heap,
    "insort": inserted_in_order,
    "sorted by key": lambda x: sorted(range(2), key=lambda i: x[i])[0],
    "sorted by a library's key": lambda x: sorted([x[0] - 1.25, 0.5], key=abs)[0] > 0.4,
    "extreme by key": lambda x: max(range(2), key=x.__getitem__),
    "set": lambda x: len(set(np.maximum(x[:1], 1)).union([1.0])) == 1,
    "set display": lambda x: len({*np.maximum(x[:1], 1), 1.0}) == 1,
    "set comprehension": lambda x: len({v for v in (np.maximum(x[0], 1), 1.0)}) == 1,  # noqa: C416, RUF100
    "filter": lambda x: len(list(filter(None, np.maximum(x[:1] - 1, 0)))) == 1,
    "any": lambda x: any(v for v in np.maximum(x[:1] - 1, 0)),
    "compress": lambda x: list(itertools.compress([1], np.maximum(x[:1] - 1, 0))),
    "groupby": lambda x: len(list(itertools.groupby([0.5, x[0]], abs))) == 1,
    "chosen by a library": lambda x: statistics.median_low([x[0], x[1]]) < 0.75,
    "constant in JAX": lambda x: int(jax.numpy.argmax(mpiad.constant(x))),
    "error in math": failing(lambda x: math.sqrt(x[0] - 1)),
    "error in an operator": failing(lambda x: 1 / float(x[0] - 0.5)),
    "error in a library": failing(lambda x: np.linalg.cholesky(np.diag(x - 0.75))),
}


@pytest.mark.parametrize(
    ("name", "firsts"),
    [*((name, (0.5, 1.5)) for name in DECISIONS), ("error in a library", (1.5, 0.5))],
)
def test_a_decision_that_changes_is_made_again(name, firsts):
    def fn(x):
        return np.sum(x * (2.0 if DECISIONS[name](x) else 3.0))

    replayed, points = (
        mpiad.value_and_grad(fn, jit=True, comm=MPI.COMM_SELF),
        [np.array([a, 1.0]) for a in firsts],
    )
    assert DECISIONS[name](points[0]) != DECISIONS[name](points[1])
    for x in points:
        value, gradient = replayed(x)
        assert value == fn(x)
        np.testing.assert_array_equal(gradient, fn(x) / x.sum())


def test_the_program_raises_where_a_replay_would_give_nan():
    gradient = mpiad.grad(lambda x: math.sqrt(x[0]), jit=True, comm=MPI.COMM_SELF)
    gradient(np.ones(2))
    with pytest.raises(ValueError, match="math domain error"):
        gradient(-np.ones(2))
