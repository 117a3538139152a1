"""Forward mode, alone and over a gradient."""

from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.gradient import audit
from mpiad.gradient.arguments import Objective, like
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.special.differences import Claim
from mpiad.gradient.special.limit import Derivatives
from mpiad.rules import is_differentiable
from mpiad.transform import Care
from mpiad.typing import Array, PyTree


def jvp(evaluation: Evaluation, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """The output and its tangent, settled and checked as a gradient is. Collective."""
    group, captured = evaluation.group, evaluation.captured
    seeded = [is_differentiable(output.dtype) for output in captured.outputs]
    dots = _dots(evaluation, tangents)
    if captured.real is not None or captured.run:
        # Only a reverse sweep shows whether the output depends on a value whose derivative was
        # lost.
        _, reverse = evaluation.sweep(seeded)
        reverse(evaluation.random_bars(), is_a_check=True)

    def pushed(inputs: list[Array], care: Care) -> tuple[list[Array], list[Array]]:
        with group.together(), captured.semantics():
            chain, spec = evaluation.chain.serving(evaluation.spec(seeded, care))
            forward = chain.tangent(spec)
            assert forward, "a call with no forward mode is refused as it is recorded"
        tape = evaluation.new_tape()
        zeros = list(map(np.zeros_like, _lost(evaluation)))
        with captured.semantics():
            results, result_dots = tape.run(forward, inputs, evaluation.taken(dots, care) + zeros)
        if not captured.is_recorded:
            tape.compare()
        return results, result_dots

    def derivative(results: list[Array], result_dots: list[Array]) -> Derivatives:
        return Derivatives(list(compress(results, seeded)), result_dots)

    def compute(inputs: list[Array], care: Care) -> Derivatives:
        return derivative(*pushed(inputs, care))

    results, result_dots = pushed(captured.inputs, evaluation.care)
    evaluation.check_guards(results)
    first = derivative(results, result_dots)
    result_dots = evaluation.settled(first, dots, compute, is_of_inputs=False)
    result_dots = list(map(np.array if captured.is_recorded else jnp.asarray, result_dots))
    if probing := evaluation.probing():
        outputs_at = probing.outputs
        probing.check_tangents(
            dots,
            result_dots,
            lambda at: list(compress(outputs_at(at), seeded)),
            evaluation.has_moved,
        )
    evaluation.check_shortcut(
        seeded,
        result_dots,
        compute,
        lambda near, outputs, found: Claim.of_tangents(group, near, dots, outputs, found),
    )
    result_dots = [dot.astype(old.dtype, copy=False) for dot, old in zip(result_dots, first.arrays)]
    outputs = captured.real or captured.as_returned(results)
    remaining = iter(result_dots)
    zeros = (np if captured.is_recorded else jnp).zeros_like
    leaves = [next(remaining) if seed else zeros(output) for output, seed in zip(outputs, seeded)]
    if captured.is_recorded:
        leaves = [
            leaf if isinstance(output, np.ndarray) else leaf[()]
            for leaf, output in zip(leaves, outputs)
        ]
    output = jax.tree.unflatten(captured.structure, outputs)
    return output, jax.tree.unflatten(captured.structure, leaves)


def hvp(evaluation: Evaluation, chosen: Objective, tangents: PyTree) -> list[PyTree]:
    """The Hessian times the tangents, as a product for each argument. Collective."""
    group, captured = evaluation.group, evaluation.captured
    dots = _dots(evaluation, tangents)
    lost = _lost(evaluation)
    evaluation.value_and_grad(chosen)  # It settles the objective and makes every check.
    seeded, bars = evaluation.seeds

    def run(dots: list[Array]) -> list[Array]:
        def products(inputs: list[Array], care: Care) -> list[Array]:
            with group.together(), captured.semantics():
                chain, spec = evaluation.chain.serving(evaluation.spec(seeded, care))
                product = chain.staged.second_order(spec)
            with captured.semantics():
                seeds = evaluation.taken(bars, care), evaluation.taken(dots, care)
                return list(evaluation.new_tape().run(product, inputs, *seeds))

        def compute(inputs: list[Array], care: Care) -> Derivatives:
            results, _ = evaluation.both_sweeps(inputs, care, seeded, bars)
            return Derivatives(list(compress(results, seeded)), products(inputs, care))

        first = Derivatives(evaluation.outputs, products(captured.inputs, evaluation.care))
        return evaluation.settled(first, dots, compute)

    if any(group.gather(bool(lost))):
        # A lost value's cotangent is zero here, as at a minimum. It must also stay zero nearby.
        moved = run(list(audit.random_like(group, [*dots, *lost])))[len(dots) :]
        with group.together():
            audit.check_losses([loss for loss in captured.losses if loss], moved)
    products = run(dots + list(map(np.zeros_like, lost)))[: len(dots)]
    if captured.is_recorded:
        products = list(map(np.array, products))
    if probing := evaluation.probing():

        def gradients(leaves: Sequence[Array]) -> list[Array]:
            inputs = [*leaves, *captured.inputs[len(leaves) :]]
            return evaluation.both_sweeps(inputs, evaluation.care, seeded, bars)[1][: len(leaves)]

        probing.check_tangents(dots, products, gradients, evaluation.has_moved)
    return evaluation.invocation.structure.unflatten(evaluation.delivered(products))


def _dots(evaluation: Evaluation, tangents: PyTree) -> list[Array]:
    """A tangent for each leaf, checked against it."""
    invocation = evaluation.invocation
    with evaluation.group.together(), evaluation.captured.semantics():
        primals = list(map(jax.typeof, evaluation.captured.inputs[: len(invocation.leaves)]))
        dots = like(primals, invocation.structure, tangents, "tangent", "primal")
    evaluation.check_replicated(dots)
    return dots


def _lost(evaluation: Evaluation) -> list[Array]:
    """The program's inputs whose derivatives were lost."""
    return [
        value for value, loss in zip(evaluation.captured.inputs, evaluation.captured.losses) if loss
    ]
