"""How a tape fits its budget: a long loop keeps its carries only at intervals, and reverse runs
each interval again.

What effects returned is kept for every iteration and read back then. So nothing is sent twice, and
each rank may checkpoint in its own way.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from mpiad import compat
from mpiad.compat import Call, Cond, Program, Scan, While
from mpiad.errors import Error, located

_SHORTEST_LOOP = 8
_MOST_LEVELS = 5
_RUN = 12  # The bytes that say where a while loop has left its records.


def intervals(length: int, levels: int) -> list[tuple[int, int]]:
    """The number and the length of a loop's equal intervals, and then of any remainder.

    Empty if it keeps all.
    """
    if levels <= 1 or length < _SHORTEST_LOOP:
        return []
    ideal = math.ceil(length ** (1 - 1 / levels))
    # A remainder would be compiled apart.
    stride = min(
        range(ideal - ideal // 4, ideal + ideal // 4 + 1),
        key=lambda n: (length % n > 0, abs(n - ideal)),
    )
    return [(length // stride, stride), *[(1, length % stride)] * (length % stride > 0)]


def cut(tree: Any, parts: list[tuple[int, int]]) -> list[Any]:
    """For each part, its rows of the tree's arrays, with an axis for its intervals and one for
    their iterations.
    """
    trees, start = [], 0
    for count, stride in parts:
        rows, start = slice(start, start + count * stride), start + count * stride
        trees.append(
            jax.tree.map(
                lambda x, at=rows, axes=(count, stride): x[at].reshape(axes + x.shape[1:]), tree
            )
        )
    return trees


def joined(trees: list[Any]) -> Any:
    """The inverse of `cut`."""
    return jax.tree.map(
        lambda *arrays: jnp.concatenate([jax.lax.collapse(x, 0, 2) for x in arrays]), *trees
    )


def choose_levels(program: Program, budget: float, is_needed: Callable[[], bool]) -> int:
    """The fewest levels of intervals that fit, or zero if there is room to spare and nothing needs
    to change.

    The estimate counts carries that reverse never reads, so `is_needed` is asked before anything is
    run twice.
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
    return Error(
        located(
            f"Even with checkpoints the tape needs about {needed:.3g} bytes on this rank, and it"
            f" may take {budget:.3g}.\nRaise memory= if the node has room, or use more ranks or"
            " fewer steps."
        )
    )


def size_of(arrays: Iterable[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))


def _estimate(program: Program, levels: int) -> tuple[int, int]:
    """The most bytes that the residuals takes at one time, and those of what effects return."""
    held = received = 0
    for eqn in program.jaxpr.eqns:
        results, inner = size_of(variable.aval for variable in eqn.outvars), []
        match compat.structure(eqn):
            case Call(body):
                inner = [_estimate(body, levels)]
            case Cond(branches):
                inner = [_estimate(branch, levels) for branch in branches]
            case Scan() as scan:
                inner = [_loop_estimate(scan, levels, *_estimate(scan.body, levels))]
            case While(test):
                inner = [(results + _RUN, _RUN), _estimate(test, levels)]
            case _ if eqn.effects:
                inner = [(results, results)]
        held, received = held + sum(a for a, _ in inner), received + sum(b for _, b in inner)
    return held, received


def _loop_estimate(scan: Scan, levels: int, held: int, received: int) -> tuple[int, int]:
    carries, length, total = size_of(scan.split(scan.body.in_avals)[1]), scan.length, 0
    while parts := intervals(length, levels):
        total += sum(count for count, _ in parts) * carries + length * received
        length, levels = parts[0][1], levels - 1
    return total + length * (carries + held), scan.length * received
