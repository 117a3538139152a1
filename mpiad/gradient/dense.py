"""Whole Jacobians and Hessians. All of it is collective.

A rank gets the derivative of its own output. For a replicated leaf that is a complete block of the
Jacobian. For a leaf that is each rank's own it is complete only if the output is the same on all
ranks. Otherwise the ranks' blocks would leave out how one rank's leaf moves another's output, so
that is an error, and so is a Hessian of such leaves.

A Jacobian is taken by columns, which run in batches. It is taken by rows, with a backward sweep for
each, if some leaf is each rank's own or if the rows are far fewer.
"""

import copy
import math
import zlib
from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.errors import Error, Site, located
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.flat import FlatLayout
from mpiad.gradient.forward import Curvature, Pushforward, leaf_types, stacked
from mpiad.gradient.special.nearby import Vicinity
from mpiad.runtime.group import Group
from mpiad.typing import Array, PyTree

_COLUMNS_A_ROW = 8  # A row costs about as much as this many columns.

_OWN_BY_OWN = (
    "{} is each rank's own, and so is the output. That Jacobian couples the ranks, and no rank\n"
    "has a whole block of it. Name the argument in replicated= if all ranks share it, return the"
    " same output on all\n"
    "ranks, or use mpiad.jacobian_operator with replicated_output=False."
)


def jacobian(evaluation: Evaluation, is_of_one_argument: bool) -> tuple[PyTree, object]:
    """The output's structure with the arguments' in place of each leaf, and the auxiliary data."""
    group, captured, invocation = evaluation.group, evaluation.captured, evaluation.invocation
    layout = layout_of(evaluation)
    derivative = Pushforward(evaluation)
    types = list(compress(captured.outputs, derivative.seeded))
    rows = group.gather(sum(math.prod(kind.shape) for kind in types))
    if own := _first_own(group, invocation):
        if not has_replicated_output(derivative):
            raise Error(located(_OWN_BY_OWN.format(own)))
        matrices = _by_rows(derivative, layout, owners=[0], rows=rows)
    elif _COLUMNS_A_ROW * sum(rows) < layout.size:
        matrices = _by_rows(derivative, layout, owners=range(group.size), rows=rows)
    else:
        columns = derivative.along_entries(layout)
        matrices = [np.moveaxis(x, 0, -1) for x in stacked(columns, layout.size, types)]
    remaining, blocks = iter(matrices), []
    for kind, is_seeded in zip(captured.outputs, derivative.seeded):
        matrix = next(remaining) if is_seeded else np.zeros((*kind.shape, layout.size))
        blocks.append(_by_argument(evaluation, layout, matrix, is_of_one_argument))
    results = derivative.finish()
    return jax.tree.unflatten(captured.structure, blocks), captured.aux(results)


def hessian(
    evaluation: Evaluation, chosen: Objective, is_of_one_argument: bool
) -> tuple[PyTree, object]:
    """The arguments' structure with the same in place of each leaf, and the auxiliary data."""
    invocation = evaluation.invocation
    if own := _first_own(evaluation.group, invocation):
        message = (
            f"{own} is each rank's own, so its Hessian couples the ranks, and no rank has a whole"
            " block of it.\n"
            "Name it in replicated= if all ranks share it, or use mpiad.hessian_operator."
        )
        raise Error(located(message))
    layout = layout_of(evaluation)
    derivative = Curvature(evaluation, chosen)
    columns = derivative.along_entries(layout)
    blocks = [
        _by_argument(evaluation, layout, np.moveaxis(x, 0, -1), is_of_one_argument)
        for x in stacked(columns, layout.size, layout.types)
    ]
    outer = copy.copy(invocation.structure)
    outer.for_jax = set()  # Its leaves are not arrays, but whole arguments.
    arguments = outer.unflatten(blocks)
    return (arguments[0] if is_of_one_argument else tuple(arguments)), derivative.aux


def layout_of(evaluation: Evaluation) -> FlatLayout:
    """The layout of this rank's leaves."""
    with evaluation.group.together():
        return FlatLayout(leaf_types(evaluation), evaluation.invocation.names)


def random_direction(evaluation: Evaluation) -> list[Array]:
    """A tangent for each leaf, of about its size. Those of replicated leaves are alike."""
    invocation = evaluation.invocation
    near = Vicinity(evaluation.group, invocation.leaves, invocation.names, invocation.is_replicated)
    pairs = zip(near.random(seed=0), leaf_types(evaluation))
    return [np.asarray(change, kind.dtype) for change, kind in pairs]


def has_replicated_output(derivative: Pushforward) -> bool:
    """Whether the ranks' outputs have one and the same Jacobian, as a random column shows.

    Equal values would not show it: each rank's own residuals may all be zero.
    """
    evaluation, group = derivative.evaluation, derivative.evaluation.group
    if group.size == 1:
        return True
    if len(set(group.gather(tuple(x.shape for x in evaluation.captured.outputs)))) > 1:
        return False
    mine = [np.asarray(x, complex) for x in derivative.along(random_direction(evaluation))]
    first, tolerance = group.comm.bcast(mine), math.sqrt(evaluation.epsilon)

    def is_alike(a: np.ndarray, b: np.ndarray) -> bool:
        size = np.abs(a[np.isfinite(a)]).max(initial=0)
        return np.allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True)

    return all(group.gather(len(first) == len(mine) and all(map(is_alike, first, mine))))


def require_declared(group: Group, invocation: Invocation, site: Site) -> None:
    """Raise if a leaf is equal on all ranks. `replicated=` was not given at the `site`."""
    arrays = zip(invocation.names, map(np.asarray, invocation.leaves))
    first, *others = group.gather([(name, zlib.crc32(x.tobytes())) for name, x in arrays if x.size])
    for name, digest in first:
        if others and all((name, digest) in theirs for theirs in others):
            message = (
                f"{name} is equal on all ranks.\n"
                "If it is one variable that they share, name it in replicated=, as in replicated=0."
                " If each rank has its\n"
                "own, pass replicated=()."
            )
            raise Error(located(message, site))


def _first_own(group: Group, invocation: Invocation) -> str | None:
    """The name of a leaf that is some rank's own, if there are other ranks."""
    if group.size == 1:
        return None
    own = (name for name, shared in zip(invocation.names, invocation.is_replicated) if not shared)
    return next(filter(None, group.gather(next(own, None))), None)


def _by_rows(
    derivative: Pushforward, layout: FlatLayout, owners: Sequence[int], rows: list[int]
) -> list[np.ndarray]:
    """For each inexact output, its derivative along a last axis of the layout's size.

    The `owners` seed their `rows` in turn. A single owner's output stands for that of all ranks.
    """
    evaluation, group = derivative.evaluation, derivative.evaluation.group
    types = list(compress(evaluation.captured.outputs, derivative.seeded))
    sizes = [math.prod(kind.shape) for kind in types]
    starts = np.cumsum(sizes, dtype=int)[:-1]
    is_complex = any(group.gather(any(kind.dtype.kind == "c" for kind in types)))
    _, reverse = evaluation.sweep(derivative.seeded)

    def row(owner: int, number: int, weight: complex) -> np.ndarray:
        seed = weight * (np.arange(sum(sizes)) == number) * (owner == group.rank)
        bars = [
            (part if kind.dtype.kind == "c" else part.real).reshape(kind.shape).astype(kind.dtype)
            for part, kind in zip(np.split(seed, starts), types)
        ]
        return layout.joined(reverse(bars))

    matrix = np.zeros((sum(sizes), layout.size), complex if is_complex else float)
    for owner in owners:
        for number in range(rows[owner]):
            found = row(owner, number, 1.0)
            if is_complex:
                found = found + 1j * row(owner, number, -1j)
            if owner == group.rank or len(owners) == 1:
                matrix[number] = found
    return [
        (part if kind.dtype.kind == "c" else part.real)
        .reshape(*kind.shape, layout.size)
        .astype(kind.dtype)
        for part, kind in zip(np.split(matrix, starts), types)
    ]


def _by_argument(
    evaluation: Evaluation, layout: FlatLayout, matrix: np.ndarray, is_of_one_argument: bool
) -> PyTree:
    """Cut a matrix along its last axis into a block for each leaf, in the arguments' structure."""
    blocks: list[Array] = []
    for part, kind in zip(np.split(matrix, np.cumsum(layout.sizes, dtype=int), -1), layout.types):
        block = np.array(part, order="C").reshape((*matrix.shape[:-1], *kind.shape))
        blocks.append(block[()] if evaluation.captured.is_recorded else jnp.asarray(block))
    arguments = evaluation.invocation.structure.unflatten(blocks)
    return arguments[0] if is_of_one_argument else tuple(arguments)
