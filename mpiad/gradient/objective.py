"""Which number is differentiated.

A gradient off by the number of ranks looks plausible, so nothing is guessed.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from mpiad import transform
from mpiad.errors import Error, located
from mpiad.gradient.arguments import Objective
from mpiad.gradient.front_ends import Captured
from mpiad.runtime.group import Group

_AGREEMENT = 1e-4
_CHOOSE = (
    'Say which number you mean: objective="sum", objective="mean", '
    "or objective=RANK for what one rank returns.\n"
    "If an argument is one variable that all ranks share, name it in replicated=."
)


class Weights(NamedTuple):
    """The objective is the sum of what each rank returns times its weight."""

    by_rank: list[float]
    must_be_equal: bool = False  # Whether all ranks have to return one and the same number.


def check_output(captured: Captured, objective: Objective, rank: int) -> None:
    """Raise if this rank's output counts, and is not one real number."""
    if not captured.outputs or (isinstance(objective, int) and objective != rank):
        return
    output = captured.outputs[0]
    if captured.structure.num_nodes > 1:
        problem = "several values. To return others beside the objective, use has_aux=True"
    elif output.size != 1:
        problem = f"an array of shape {output.shape}. Sum it, or use mpiad.vjp"
    elif output.dtype.kind == "c":
        problem = "a complex number. Return its real part or its absolute value"
    else:
        return
    raise Error(
        located(f"A gradient is that of one real number, and the function returned {problem}.")
    )


def choose(
    group: Group, objective: Objective, returns: bool, replication: transform.Replication
) -> Weights:
    """The ranks' weights in the objective. Every rank comes to the same answer or error.

    `returns` says whether this rank returned a number, and `replication` among which ranks that
    number is known to be one value. Collective.
    """
    reports = group.gather((returns, replication))
    ranks = [rank for rank, (returned, _) in enumerate(reports) if returned]

    def weights(chosen: Container[int], weight: float = 1.0) -> list[float]:
        return [weight * (rank in chosen) for rank in range(group.size)]

    if isinstance(objective, int):
        if not 0 <= objective < group.size:
            raise Error(located(f"objective={objective}, but the ranks are 0 to {group.size - 1}."))
        if objective not in ranks:
            problem = f"objective={objective}, but that rank returned None."
            raise Error(located(f"{problem} Name a rank that returns it."))
        return Weights(weights([objective]))
    if not ranks:
        raise Error(
            located("The function returned None on every rank. Return the number to differentiate.")
        )
    if objective is not None or len(ranks) == 1:
        return Weights(weights(set(ranks), 1 / len(ranks) if objective == "mean" else 1.0))
    if len(ranks) < group.size:
        raise Error(located(f"{len(ranks)} of {group.size} ranks returned a number.\n{_CHOOSE}"))
    if not transform.connects([groups for _, groups in reports], group.members):
        problem = (
            "Each rank returned a number of its own: "
            "it depends on active data that no allreduce or broadcast has\n"
            "shared among all ranks."
        )
        raise Error(located(f"{problem}\n{_CHOOSE}"))
    return Weights(weights([0]), must_be_equal=True)


def evaluate(group: Group, weights: Weights, output: ArrayLike | None) -> np.ndarray:
    """The objective's value, from each rank's output. Collective."""
    is_counted = output is not None and (weights.must_be_equal or weights.by_rank[group.rank] != 0)
    outputs: list[Any] = group.gather(np.asarray(output).reshape(()) if is_counted else None)
    if weights.must_be_equal:
        for rank, other in enumerate(outputs):
            if not nearly_equal(outputs[0], other):
                problem = f"Rank 0 returned {outputs[0]} and rank {rank} returned {other}."
                raise Error(located(f"{problem}\n{_CHOOSE}"))
    return np.asarray(
        sum(weight * other for weight, other in zip(weights.by_rank, outputs) if weight)
    )


def other_weights(group: Group) -> list[float]:
    """Unequal weights that also add up to one.

    They give the same gradient only if the ranks share one function.
    """
    weights = np.sqrt(np.arange(2, group.size + 2))
    return list(weights / weights.sum())


def check_same_gradients(
    group: Group, first: Sequence[ArrayLike], second: Sequence[ArrayLike], noise: float
) -> None:
    """Raise unless two weightings of the ranks have given the same gradients. Collective."""
    pairs = [(np.asarray(a, complex), np.asarray(b, complex)) for a, b in zip(first, second)]
    sizes = [(np.nanmax(abs(a - b), initial=0), np.nanmax(abs(a), initial=0)) for a, b in pairs]
    all_sizes = [size for theirs in group.gather(sizes) for size in theirs]
    difference, scale = np.max([(0, 0), *all_sizes], axis=0)
    if difference > _AGREEMENT * scale + noise:
        problem = "The ranks returned equal numbers, but they are different functions."
        raise Error(located(f"{problem}\n{_CHOOSE}"))


def nearly_equal(a: ArrayLike, b: ArrayLike) -> bool:
    """Whether two arrays differ by no more than their last bits.

    MPI does not promise that all ranks get the same last bits from a reduction.
    """
    if np.shape(a) != np.shape(b):
        return False
    a, b = np.asarray(a), np.asarray(b)
    # To NumPy, bfloat16 and its kin are opaque.
    a, b = (x.astype(np.float32) if x.dtype.kind == "V" else x for x in (a, b))
    tolerance = 64 * max([np.finfo(x.dtype).eps for x in (a, b) if x.dtype.kind in "fc"], default=0)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))
