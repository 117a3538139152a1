"""The Jacobian and the Hessian at one call's arguments, as SciPy's linear operators.

An operator acts on this rank's leaves as one vector, and each product is collective. Like a
pullback, it belongs to its own call: the function does not run again.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient import dense
from mpiad.gradient.arguments import Objective, refuse_transformations
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.flat import FlatLayout
from mpiad.gradient.forward import Curvature, Linearised, Pushforward
from mpiad.gradient.objective import nearly_equal
from mpiad.runtime.group import Group
from mpiad.typing import Array

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_Product = Callable[[np.ndarray], np.ndarray]  # With a matrix, whose columns are the vectors.

_NOT_REPLICATED = (
    "The ranks' outputs differ, so each would have an operator of its own.\n"
    "Return the same output on all ranks, as np.concatenate(comm.allgather(...)) does."
    " If each rank should have\n"
    "its own rows, pass replicated_output=False."
)
_OTHER_VECTOR = (
    "The vector for the transposed Jacobian differs from rank 0's, though the output is the same on"
    " all ranks.\n"
    "Pass the same vector on all, or replicated_output=False to sum what the ranks' vectors give."
)


def jacobian(evaluation: Evaluation, is_output_replicated: bool) -> "LinearOperator":
    """The Jacobian of this rank's output. Collective."""
    group, captured = evaluation.group, evaluation.captured
    columns = dense.layout_of(evaluation)
    derivative = Pushforward(evaluation)
    _, _, pullback = evaluation.vjp()
    with group.together():
        rows = FlatLayout(captured.outputs, ["The output"] * len(captured.outputs))
    if is_output_replicated and not dense.has_replicated_output(derivative):
        raise Error(located(_NOT_REPLICATED))
    if captured.is_replayed and captured.real is not None:
        derivative.finish()

    def as_output(column: list[Array]) -> np.ndarray:
        vector = np.zeros(rows.size)  # The rows of integers stay zero.
        vector[np.repeat(np.array(derivative.seeded, bool), rows.sizes)] = rows.joined(column)
        return vector

    def transposed(matrix: np.ndarray) -> np.ndarray:
        _check(group, matrix)
        if is_output_replicated:
            first = group.comm.bcast(matrix)
            with group.together():
                if not nearly_equal(first, matrix):
                    raise Error(located(_OTHER_VECTOR))
            matrix = matrix if group.rank == 0 else np.zeros_like(matrix)  # It counts once.
        products = np.empty((columns.size, matrix.shape[1]))
        for number, vector in enumerate(matrix.T):
            gradients = pullback(jax.tree.unflatten(captured.structure, rows.split(vector)))
            leaves = evaluation.invocation.structure.flatten_up_to(gradients)
            products[:, number] = columns.joined(leaves)
        return products

    times = partial(_times, derivative, columns, rows.size, as_output)
    return _operator((rows.size, columns.size), times, transposed)


def hessian(evaluation: Evaluation, chosen: Objective) -> "LinearOperator":
    """This rank's rows of the objective's Hessian. Collective."""
    captured, count = evaluation.captured, len(evaluation.invocation.leaves)
    layout = dense.layout_of(evaluation)
    if not captured.is_recorded:
        # The user may overwrite what the function closes over before a product.
        captured.inputs[count:] = [
            np.array(x) if isinstance(x, np.ndarray) else x for x in captured.inputs[count:]
        ]
    derivative = Curvature(evaluation, chosen)
    if captured.is_replayed and not captured.may_meet_kinks:
        # Once the call has returned, it is too late to record it because of a kink.
        derivative.along(dense.random_direction(evaluation))
    captured.may_meet_kinks = True
    times = partial(_times, derivative, layout, layout.size, layout.joined)
    return _operator((layout.size, layout.size), times, times)


def _times(
    derivative: Linearised,
    layout: FlatLayout,
    rows: int,
    as_vector: Callable[[list[Array]], np.ndarray],
    matrix: np.ndarray,
) -> np.ndarray:
    """The derivative times a matrix, whose columns have the `layout`."""
    evaluation = derivative.evaluation
    _check(evaluation.group, matrix)

    def direction(number: int) -> list[Array]:
        dots: list[Array] = list(layout.split(matrix[:, number]))
        evaluation.check_replicated(dots)
        return dots

    products = np.empty((rows, matrix.shape[1]))
    for number, column in enumerate(derivative.along_each(matrix.shape[1], direction)):
        products[:, number] = as_vector(column)
    return products


def _check(group: Group, matrix: np.ndarray) -> None:
    """Raise unless the ranks can multiply by their matrices together."""
    group.check_alive()
    with group.together():
        refuse_transformations()
        if matrix.dtype.kind not in "biuf":
            problem = f"The operator is real, and the vector has dtype {matrix.dtype}."
            raise Error(located(f"{problem} Multiply by its real and imaginary parts in turn."))
    counts = group.gather(matrix.shape[1])
    if len(set(counts)) > 1:
        problem = f"Some ranks multiply by {min(counts)} vectors, and some by {max(counts)}."
        raise Error(located(f"{problem} Pass as many on every rank."))


def _operator(shape: tuple[int, int], times: _Product, transposed: _Product) -> "LinearOperator":
    from scipy.sparse.linalg import LinearOperator  # Not at the top: mpiad does not need SciPy.

    return LinearOperator(
        shape,
        matvec=lambda vector: times(np.asarray(vector).reshape(shape[1], 1)),
        rmatvec=lambda vector: transposed(np.asarray(vector).reshape(shape[0], 1)),
        matmat=lambda matrix: times(np.asarray(matrix)),
        rmatmat=lambda matrix: transposed(np.asarray(matrix)),
        dtype=float,
    )
