"""Forward mode, alone and over a gradient."""

from itertools import compress
from typing import Any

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


def jvp(evaluation: Evaluation, tangents: Any) -> tuple[Any, Any]:
    group, captured = evaluation.group, evaluation.captured
    seeded = [is_differentiable(output.dtype) for output in captured.outputs]
    dots = _dots(evaluation, tangents)
    if captured.real is not None or captured.run:
        # Only a reverse sweep shows whether the output depends on a value whose derivative was
        # lost.
        _, reverse = evaluation.sweep(seeded)
        reverse(evaluation.random_bars(), is_a_check=True)

    def pushed(inputs: list[Any], care: Care) -> tuple[list[Any], list[Any]]:
        with group.together(), captured.semantics():
            chain, spec = evaluation.chain.serving(evaluation.spec(seeded, care))
            forward = chain.tangent(spec)
            assert forward, "a call with no forward mode is refused as it is recorded"
        tape, zeros = evaluation.new_tape(), list(map(np.zeros_like, _lost(evaluation)))
        with captured.semantics():
            results, result_dots = tape.run(forward, inputs, evaluation.taken(dots, care) + zeros)
        if not captured.is_recorded:
            tape.compare()
        return results, result_dots

    def derivative(results: list[Any], result_dots: list[Any]) -> Derivatives:
        return Derivatives(list(compress(results, seeded)), result_dots)

    def compute(inputs: list[Any], care: Care) -> Derivatives:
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
    outputs, remaining = captured.real or captured.as_returned(results), iter(result_dots)
    zeros = (np if captured.is_recorded else jnp).zeros_like
    leaves = [next(remaining) if seed else zeros(output) for output, seed in zip(outputs, seeded)]
    if captured.is_recorded:
        leaves = [
            leaf if isinstance(output, np.ndarray) else leaf[()]
            for leaf, output in zip(leaves, outputs)
        ]
    return jax.tree.unflatten(captured.structure, outputs), jax.tree.unflatten(
        captured.structure, leaves
    )


def hvp(evaluation: Evaluation, chosen: Objective, tangents: Any) -> list[Any]:
    group, captured = evaluation.group, evaluation.captured
    dots, lost = _dots(evaluation, tangents), _lost(evaluation)
    evaluation.value_and_grad(chosen)  # It settles the objective and makes every check.
    seeded, bars = evaluation.seeds

    def run(dots: list[Any]) -> list[Any]:
        def products(inputs: list[Any], care: Care) -> list[Any]:
            with group.together(), captured.semantics():
                chain, spec = evaluation.chain.serving(evaluation.spec(seeded, care))
                product = chain.staged.second_order(spec)
            with captured.semantics():
                return list(
                    evaluation.new_tape().run(
                        product, inputs, *(evaluation.taken(x, care) for x in (bars, dots))
                    )
                )

        def compute(inputs: list[Any], care: Care) -> Derivatives:
            results, _ = evaluation.both_sweeps(inputs, care, seeded, bars)
            return Derivatives(list(compress(results, seeded)), products(inputs, care))

        first = Derivatives(evaluation.outputs, products(captured.inputs, evaluation.care))
        return evaluation.settled(first, dots, compute)

    if any(group.gather(bool(lost))):
        # A lost value's cotangent is zero here, as at a minimum. It must also stay zero nearby.
        moved = run(audit.random_like(group, [*dots, *lost]))[len(dots) :]
        with group.together():
            audit.check_losses([loss for loss in captured.losses if loss], moved)
    products = run(dots + list(map(np.zeros_like, lost)))[: len(dots)]
    if captured.is_recorded:
        products = list(map(np.array, products))
    if probing := evaluation.probing():

        def gradients(leaves: list[Any]) -> list[Any]:
            inputs = [*leaves, *captured.inputs[len(leaves) :]]
            return evaluation.both_sweeps(inputs, evaluation.care, seeded, bars)[1][: len(leaves)]

        probing.check_tangents(dots, products, gradients, evaluation.has_moved)
    return evaluation.invocation.structure.unflatten(evaluation.delivered(products))


def _dots(evaluation: Evaluation, tangents: Any) -> list[Any]:
    invocation = evaluation.invocation
    with evaluation.group.together(), evaluation.captured.semantics():
        primals = list(map(jax.typeof, evaluation.captured.inputs[: len(invocation.leaves)]))
        dots = like(primals, invocation.structure, tangents, "tangent", "primal")
    evaluation.check_replicated(dots)
    return dots


def _lost(evaluation: Evaluation) -> list[np.ndarray]:
    return [
        value for value, loss in zip(evaluation.captured.inputs, evaluation.captured.losses) if loss
    ]
