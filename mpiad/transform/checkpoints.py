"""Checkpoints in a jaxpr's scans, by which the residuals fit a budget of bytes.

A long scan is cut into equal intervals, and keeps its carries only at the start of each. The
backward sweep runs one interval again, which is cut in the same way if there are levels left, and
then reverses it. With L levels, a scan of n iterations has about n^(1/L) intervals on each level.
So it holds about L n^(1/L) states at a time, and its body runs L times.

One number of levels serves the whole program: the smallest whose estimate fits.

Invariants:

- What effects returned is kept for every iteration, and read back when it runs again. So nothing is
  sent twice, and each rank may checkpoint in its own way.
- The intervals of a level have one length, apart from a remainder, so they are one `lax.scan`, and
  the compiled code does not grow with n. The steps of a chain differ in size and need no such
  regularity, which is why `execute/segments.py` plans in another way.

A while loop has no length to plan with. The runtime's store thins out its records instead.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from mpiad import compat
from mpiad.compat import Cond, PlainCall, Program, Scan, While
from mpiad.errors import Error, located
from mpiad.typing import PyTree

_SHORTEST_LOOP = 8
_MOST_LEVELS = 5
_RUN = 12  # The bytes that say where a while loop has left its records.


def intervals(length: int, levels: int) -> list[tuple[int, int]]:
    """How a loop is cut, as pairs of a count and a length: equal intervals, then any remainder.

    The list is empty if the loop keeps every iteration.
    """
    if levels <= 1 or length < _SHORTEST_LOOP:
        return []
    ideal = math.ceil(length ** (1 - 1 / levels))
    # A stride that divides the length is best, since a remainder is compiled apart.
    near = range(ideal - ideal // 4, ideal + ideal // 4 + 1)
    stride = min(near, key=lambda n: (length % n > 0, abs(n - ideal)))
    count, remainder = divmod(length, stride)
    return [(count, stride), (1, remainder)] if remainder else [(count, stride)]


def cut(tree: PyTree, parts: list[tuple[int, int]]) -> list[PyTree]:
    """Divide the rows of a tree's arrays among the parts that `intervals` gave.

    Each part's arrays have an axis for its intervals, and one for their iterations.
    """

    def rows(start: int, count: int, stride: int, x: jax.Array) -> jax.Array:
        return x[start : start + count * stride].reshape((count, stride, *x.shape[1:]))

    trees = []
    start = 0
    for count, stride in parts:
        trees.append(jax.tree.map(partial(rows, start, count, stride), tree))
        start += count * stride
    return trees


def joined(trees: list[PyTree]) -> PyTree:
    """The inverse of `cut`."""

    def join(*arrays: jax.Array) -> jax.Array:
        return jnp.concatenate([jax.lax.collapse(x, 0, 2) for x in arrays])

    return jax.tree.map(join, *trees)


def choose_levels(program: Program, budget: float, is_needed: Callable[[], bool]) -> int:
    """The fewest levels of intervals that fit, or zero if there is room to spare.

    The estimate counts carries that the backward sweep never reads. So before anything is run
    twice, `is_needed` is asked whether the true size exceeds the budget.
    """
    if _estimate(program, 1)[0] <= budget:
        return 0
    if not is_needed():
        return 1
    estimates = {levels: _estimate(program, levels)[0] for levels in range(2, _MOST_LEVELS + 1)}
    for levels, estimate in estimates.items():
        if estimate <= budget:
            return levels
    raise too_large(min(estimates.values()), budget)


def too_large(needed: float, budget: float) -> Error:
    text = (
        f"Even with checkpoints the tape needs about {needed:.3g} bytes on this rank,"
        f" and it may take {budget:.3g}.\n"
        "Raise memory= if the node has room, or use more ranks or fewer steps."
    )
    return Error(located(text))


def size_of(arrays: Iterable[Any]) -> int:
    """The bytes of these arrays or abstract values. A token has none."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))


def _estimate(program: Program, levels: int) -> tuple[int, int]:
    """The most bytes that the residuals take at one time, and the bytes that effects return."""
    held = received = 0
    for eqn in program.jaxpr.eqns:
        results = size_of(variable.aval for variable in eqn.outvars)
        inner = []
        match compat.structure(eqn):
            case PlainCall(body):
                inner = [_estimate(body, levels)]
            case Cond(branches):
                inner = [_estimate(branch, levels) for branch in branches]
            case Scan() as scan:
                inner = [_loop_estimate(scan, levels, *_estimate(scan.body, levels))]
            case While(test):
                inner = [(results + _RUN, _RUN), _estimate(test, levels)]
            case _ if eqn.effects:
                inner = [(results, results)]
        for inner_held, inner_received in inner:
            held += inner_held
            received += inner_received
    return held, received


def _loop_estimate(scan: Scan, levels: int, held: int, received: int) -> tuple[int, int]:
    """The estimate for a scan, given that for one run of its body."""
    carries = size_of(scan.split(scan.body.in_avals)[1])
    length = scan.length
    total = 0
    while parts := intervals(length, levels):
        total += sum(count for count, _ in parts) * carries + length * received
        _, length = parts[0]
        levels -= 1
    return total + length * (carries + held), scan.length * received
