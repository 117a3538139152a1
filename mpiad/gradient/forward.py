"""Forward mode, alone and over a gradient, along one direction or many.

Many directions run in batches, which compute the values once and share each message. The result for
one direction is a *column*. Each column is settled and checked by itself, exactly as if it had been
the only one. If the program is one jaxpr, a batch's columns share the runs at moved arguments that
this needs.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient import audit
from mpiad.gradient.arguments import Objective, like
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.flat import FlatLayout
from mpiad.gradient.special.differences import Claim
from mpiad.gradient.special.limit import Derivatives
from mpiad.gradient.special.probing import Probing
from mpiad.gradient.special.settling import Compute
from mpiad.rules import is_differentiable
from mpiad.transform import Care
from mpiad.typing import Array, PyTree, Shape

_WIDEST_BATCH = 16  # A run's memory and its messages grow with the batch.

# From a direction's number to its tangent for each leaf.
Directions = Callable[[int], list[Array]]


class Linearised(ABC):
    """A derivative at one call's arguments, as a linear map of the leaves' tangents.

    Making one and applying it are collective.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        captured = evaluation.captured
        # The program's inputs whose derivatives were lost. Their tangents are zero.
        self._lost = [x for x, loss in zip(captured.inputs, captured.losses) if loss]
        self._is_by_entries = False  # Whether each direction is that of a single entry.

    def along(self, dots: list[Array]) -> list[Array]:
        """The column for one direction."""
        return self._checked(self._first(dots, ()), dots, partial(self._run, dots, ()))

    def along_each(self, count: int, directions: Directions) -> Iterator[list[Array]]:
        """The columns for `count` directions, in their order."""
        if count <= 1 or not self._takes_batches():
            yield from (self.along(directions(number)) for number in range(count))
            return
        # All batches have one width, and so one executable.
        width = -(-count // -(-count // _WIDEST_BATCH))
        for start in range(0, count, width):
            yield from self._batch([*map(directions, range(count)[start : start + width])], width)

    def along_entries(self, layout: FlatLayout) -> Iterator[list[Array]]:
        """The columns of the matrix itself: one for each entry of the leaves."""
        self._is_by_entries = True
        return self.along_each(layout.size, lambda number: list(layout.unit(number)))

    def _batch(self, directions: list[list[Array]], width: int) -> Iterator[list[Array]]:
        group, usual = self.evaluation.group, self.evaluation.captured.inputs
        padded = directions + directions[-1:] * (width - len(directions))
        dots: list[Array] = list(map(np.stack, zip(*padded)))
        runs: dict[tuple[object, ...], Derivatives] = {}

        def column(batch: Derivatives, number: int) -> Derivatives:
            return batch._replace(arrays=[np.asarray(x)[number, ...] for x in batch.arrays])

        def compute(number: int, inputs: list[Array], care: Care) -> Derivatives:
            key = care, *(x is not old and _digest(x) for x, old in zip(inputs, usual))
            # One rank's inputs may be as in an earlier run where another's are not.
            if not all(group.gather(key in runs)):
                runs[key] = self._run(dots, (width,), inputs, care)
            return column(runs[key], number)

        first = self._first(dots, (width,))
        # A kernel leaves notes on the tape of each run, which a shared one would keep from all
        # columns but the first. It takes one direction at a time anyway.
        shares_runs = all(group.gather(bool(self.evaluation.chain.only)))
        for number, direction in enumerate(directions):
            again = partial(compute, number) if shares_runs else partial(self._run, direction, ())
            yield self._checked(column(first, number), direction, again)

    @cached_property
    def _probing(self) -> Probing | None:
        """What checks each column, if a loop may have stopped too early for it.

        The probe for a single entry moves all the others too. So if a solver is cleared along
        one such direction, as it is for a gradient, that stands for all of those columns.
        """
        probing = self.evaluation.probing()
        if probing and self._is_by_entries and probing.clears_every_entry():
            return None
        return probing

    def _takes_batches(self) -> bool:
        """Whether several directions can run together. Collective."""
        return True

    def _with_lost(self, dots: list[Array], batch: Shape) -> list[Array]:
        return [*dots, *(np.zeros((*batch, *x.shape), x.dtype) for x in self._lost)]

    @abstractmethod
    def _first(self, dots: list[Array], batch: Shape) -> Derivatives:
        """Run at the call's own arguments, for tangents that begin with the shape `batch`."""

    @abstractmethod
    def _run(self, dots: list[Array], batch: Shape, inputs: list[Array], care: Care) -> Derivatives:
        """Run at any inputs."""

    @abstractmethod
    def _checked(self, first: Derivatives, dots: list[Array], compute: Compute) -> list[Array]:
        """Settle and check one column. `compute` takes it again at other inputs."""


class Pushforward(Linearised):
    """The Jacobian. A column has an array for each of the output's inexact leaves."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__(evaluation)
        captured = evaluation.captured
        self.seeded = [is_differentiable(output.dtype) for output in captured.outputs]
        self._results: list[Array] | None = None  # The program's, once it has run.
        if captured.is_recorded and not captured.is_replayed:
            self._audit()

    def finish(self) -> list[Array]:
        """Return the program's results, once the columns are sure to serve. Collective.

        If the function has to run beside a replay, it does so now, and the two are compared.
        """
        evaluation, captured = self.evaluation, self.evaluation.captured
        if self._results is None:
            self._results, _ = evaluation.sweep(self.seeded)
        evaluation.run()
        if captured.is_replayed and captured.real is not None:
            doubt = audit.doubt_about((), captured.real, self._results, evaluation.epsilon)
            if any(evaluation.group.gather(doubt)):
                self._audit()
        return self._results

    def _audit(self) -> None:
        """Run a reverse sweep for its checks.

        Only that shows whether the output depends on a value whose derivative was lost, and how far
        rounding may take it from the function's own.
        """
        _, reverse = self.evaluation.sweep(self.seeded)
        reverse(self.evaluation.random_bars(), is_a_check=True)

    def _pushed(
        self, dots: list[Array], batch: Shape, inputs: list[Array], care: Care
    ) -> tuple[list[Array], list[Array]]:
        evaluation, captured = self.evaluation, self.evaluation.captured
        with evaluation.group.together(), captured.semantics():
            chain, spec = evaluation.chain.serving(evaluation.spec(self.seeded, care))
            forward = chain.tangent(spec, batch)
            assert forward, "a call with no forward mode is refused as it is recorded"
        tape = evaluation.new_tape()
        given = self._with_lost(evaluation.taken(dots, care), batch)
        with captured.semantics():
            results, result_dots = tape.run(forward, inputs, given)
        if not captured.is_recorded:
            tape.compare()
        return results, result_dots

    def _first(self, dots: list[Array], batch: Shape) -> Derivatives:
        evaluation = self.evaluation
        results, found = self._pushed(dots, batch, evaluation.captured.inputs, evaluation.care)
        evaluation.check_guards(results)
        self._results = results
        return Derivatives(list(compress(results, self.seeded)), found)

    def _run(self, dots: list[Array], batch: Shape, inputs: list[Array], care: Care) -> Derivatives:
        results, found = self._pushed(dots, batch, inputs, care)
        return Derivatives(list(compress(results, self.seeded)), found)

    def _checked(self, first: Derivatives, dots: list[Array], compute: Compute) -> list[Array]:
        evaluation, seeded = self.evaluation, self.seeded
        settled = evaluation.settled(first, dots, compute, is_of_inputs=False)
        found: list[Array] = list(map(np.array, settled))
        if probing := self._probing:
            outputs_at = probing.outputs
            probing.check_tangents(
                dots, found, lambda at: list(compress(outputs_at(at), seeded)), evaluation.has_moved
            )
        evaluation.check_shortcut(
            seeded,
            found,
            compute,
            lambda near, outputs, slopes: Claim.of_tangents(
                evaluation.group, near, dots, outputs, slopes
            ),
        )
        return [dot.astype(old.dtype, copy=False) for dot, old in zip(found, first.arrays)]


class Curvature(Linearised):
    """The objective's Hessian. A column has an array for each leaf, as a gradient does."""

    def __init__(self, evaluation: Evaluation, chosen: Objective) -> None:
        super().__init__(evaluation)
        # This settles the objective and makes every check of a gradient.
        _, self.aux, _ = evaluation.value_and_grad(chosen)
        if any(evaluation.group.gather(bool(self._lost))):
            self._check_losses()

    def _takes_batches(self) -> bool:
        return all(self.evaluation.group.gather(bool(self.evaluation.chain.only)))

    def _check_losses(self) -> None:
        """A lost value's cotangent is zero here, as at a minimum. It must also stay zero nearby."""
        evaluation, group = self.evaluation, self.evaluation.group
        leaves = leaf_types(evaluation)
        dots: list[Array] = list(audit.random_like(group, [*leaves, *self._lost]))

        def compute(inputs: list[Array], care: Care) -> Derivatives:
            return Derivatives(self._outputs(inputs, care), self._products(dots, (), inputs, care))

        products = self._products(dots, (), evaluation.captured.inputs, evaluation.care)
        moved = evaluation.settled(Derivatives(evaluation.outputs, products), dots, compute)
        with group.together():
            losses = [loss for loss in evaluation.captured.losses if loss]
            audit.check_losses(losses, moved[len(leaves) :])

    def _products(
        self, dots: list[Array], batch: Shape, inputs: list[Array], care: Care
    ) -> list[Array]:
        """The tangents of the cotangents. Those of the lost values follow those of the leaves."""
        evaluation, captured = self.evaluation, self.evaluation.captured
        seeded, bars = evaluation.seeds
        with evaluation.group.together(), captured.semantics():
            chain, spec = evaluation.chain.serving(evaluation.spec(seeded, care))
            product = chain.second_order(spec, batch)
        with captured.semantics():
            seeds = evaluation.taken(bars, care), evaluation.taken(dots, care)
            return list(evaluation.new_tape().run(product, inputs, *seeds))

    def _outputs(self, inputs: list[Array], care: Care) -> list[Array]:
        seeded, bars = self.evaluation.seeds
        results, _ = self.evaluation.both_sweeps(inputs, care, seeded, bars)
        return list(compress(results, seeded))

    def _first(self, dots: list[Array], batch: Shape) -> Derivatives:
        evaluation, given = self.evaluation, self._with_lost(dots, batch)
        products = self._products(given, batch, evaluation.captured.inputs, evaluation.care)
        return Derivatives(evaluation.outputs, products, is_of_second_order=True)

    def _run(self, dots: list[Array], batch: Shape, inputs: list[Array], care: Care) -> Derivatives:
        outputs = self._outputs(inputs, care)
        products = self._products(self._with_lost(dots, batch), batch, inputs, care)
        return Derivatives(outputs, products)

    def _checked(self, first: Derivatives, dots: list[Array], compute: Compute) -> list[Array]:
        evaluation, captured = self.evaluation, self.evaluation.captured
        settled = evaluation.settled(first, dots, compute)[: len(dots)]
        products: list[Array] = list(map(np.array, settled))

        def gradients(leaves: Sequence[Array]) -> list[Array]:
            inputs = [*leaves, *captured.inputs[len(leaves) :]]
            _, cotangents = evaluation.both_sweeps(inputs, evaluation.care, *evaluation.seeds)
            return cotangents[: len(leaves)]

        if probing := self._probing:
            probing.check_tangents(dots, products, gradients, evaluation.has_moved)
        return evaluation.delivered(products)


def jvp(evaluation: Evaluation, tangents: PyTree, is_batched: bool) -> tuple[PyTree, PyTree]:
    """The output and its tangent, settled and checked as a gradient is. Collective."""
    captured = evaluation.captured
    dots, batch = _dots(evaluation, tangents, is_batched)
    derivative = Pushforward(evaluation)
    types = list(compress(captured.outputs, derivative.seeded))
    remaining = iter(_applied(derivative, dots, batch, types))
    results = derivative.finish()
    outputs = captured.real or captured.as_returned(results)
    leaves: list[Array] = []
    for output, kind, is_seeded in zip(outputs, captured.outputs, derivative.seeded):
        leaf = next(remaining) if is_seeded else np.zeros((*batch, *kind.shape), kind.dtype)
        if not captured.is_recorded:
            leaves.append(jnp.asarray(leaf))
        else:
            leaves.append(leaf if isinstance(output, np.ndarray) else leaf[()])
    output = jax.tree.unflatten(captured.structure, outputs)
    return output, jax.tree.unflatten(captured.structure, leaves)


def hvp(
    evaluation: Evaluation, chosen: Objective, tangents: PyTree, is_batched: bool
) -> list[PyTree]:
    """The Hessian times the tangents, as a product for each argument. Collective."""
    dots, batch = _dots(evaluation, tangents, is_batched)
    products = _applied(Curvature(evaluation, chosen), dots, batch, leaf_types(evaluation))
    if not evaluation.captured.is_recorded:
        products = list(map(jnp.asarray, products))
    return evaluation.invocation.structure.unflatten(products)


def leaf_types(evaluation: Evaluation) -> list[jax.ShapeDtypeStruct]:
    """The shapes and dtypes that the program takes the leaves in."""
    captured = evaluation.captured
    with captured.semantics():
        types = map(jax.typeof, captured.inputs[: len(evaluation.invocation.leaves)])
        return [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in types]


def stacked(
    columns: Iterator[list[Array]], count: int, types: Sequence[jax.ShapeDtypeStruct]
) -> list[np.ndarray]:
    """For each of the types, an array whose first axis has its entry in each column."""
    arrays = [np.empty((count, *kind.shape), kind.dtype) for kind in types]
    for number, column in enumerate(columns):
        for array, entry in zip(arrays, column):
            array[number] = entry
    return arrays


def _applied(
    derivative: Linearised, dots: list[Array], batch: Shape, types: Sequence[jax.ShapeDtypeStruct]
) -> list[Array]:
    if not batch:
        return derivative.along(dots)
    arrays = list(map(np.asarray, dots))
    columns = derivative.along_each(batch[0], lambda number: [x[number, ...] for x in arrays])
    return list(stacked(columns, batch[0], types))


def _dots(evaluation: Evaluation, tangents: PyTree, is_batched: bool) -> tuple[list[Array], Shape]:
    """A tangent for each leaf, checked against it, and the shape that they all begin with."""
    invocation, types = evaluation.invocation, leaf_types(evaluation)
    batch = (_count(evaluation, tangents),) if is_batched else ()
    with evaluation.group.together(), evaluation.captured.semantics():
        primals = [jax.ShapeDtypeStruct((*batch, *kind.shape), kind.dtype) for kind in types]
        name = "batch of primals" if is_batched else "primal"
        dots = like(primals, invocation.structure, tangents, "tangent", name)
    evaluation.check_replicated(dots)
    return dots, batch


def _count(evaluation: Evaluation, tangents: PyTree) -> int:
    """The number of directions in batched tangents, on which all leaves and ranks must agree."""
    invocation, group = evaluation.invocation, evaluation.group
    try:
        shapes = list(map(np.shape, invocation.structure.flatten_up_to(tangents)))
    except (TypeError, ValueError):
        shapes = []  # `like` has the message for that.
    with group.together():
        for name, leaf, shape in zip(invocation.names, invocation.leaves, shapes):
            if not shape or shape[1:] != np.shape(leaf):
                message = (
                    f"{name} has shape {np.shape(leaf)}, and its tangent has {shape}.\n"
                    "With batched=True, stack the directions along a new first axis."
                )
                raise Error(located(message))
    counts = sorted(set[int]().union(*group.gather({shape[0] for shape in shapes})))
    if len(counts) > 1:
        message = (
            f"Some tangents have {counts[0]} directions, and some have {counts[-1]}.\n"
            "Give every tangent on every rank a first axis of the same length."
        )
        raise Error(located(message))
    return counts[0] if counts else 0


def _digest(x: Array) -> bytes:
    return hashlib.blake2b(np.asarray(x).tobytes(), digest_size=16).digest()
