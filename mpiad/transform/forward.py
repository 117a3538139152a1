"""The forward sweep: run a jaxpr, and keep what the backward sweep cannot compute again.

The *residuals* are a list with a `Taped` for each taped step of the plan. They hold what effects
returned, and the carries of loops. Dead-code elimination later drops all that the backward sweep
never reads.

What a sweep has *received* is the part of its residuals that came from effects. Given that as
`earlier`, the same sweep runs again with no effect, which is how checkpoints work.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat, rules
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Scan, While
from mpiad.rules import RULES
from mpiad.transform import checkpoints, solves
from mpiad.transform.analysis.dataflow import has_derivative
from mpiad.transform.plan import LocalWork, Plan, Values
from mpiad.transform.records import LoopRecords, RecordLayout
from mpiad.typing import Array, PyTree


class Taped(NamedTuple):
    """What one taped equation leaves behind. It is a pytree, so a loop stacks it."""

    results: list[Any]
    inside: PyTree  # The residuals of its bodies, in a form that depends on the kind of equation.


class _WhileState(NamedTuple):
    """The carries of a while loop's forward sweep, just after a test."""

    goes_on: Array
    place: jax.Array  # As `LoopRecords.loop`.
    iteration: Any  # None in a printed adjoint.
    carries: list[Array]
    test_residuals: list[Taped]


def forward(
    plan: Plan, tape: jax.Array, args: Sequence[Array], earlier: PyTree = None
) -> tuple[list[Array], list[Taped]]:
    """Run a plan, and return the program's results and its residuals.

    `tape` numbers the runtime's record of the messages. Given what an `earlier` sweep has
    `received`, no effect runs again.
    """
    values = Values.entering(plan.program, args)
    residuals: list[Taped] = []
    for step in plan.steps:
        if isinstance(step, LocalWork):
            values.run(step)
            continue
        own_earlier = earlier and earlier[len(residuals)]
        with compat.origin(step):
            taped = _forward_equation(step, plan, tape, values.read(step.invars), own_earlier)
        residuals.append(taped)
        values.write(step.outvars, taped.results)
    return values.read(plan.program.jaxpr.outvars), residuals


def received(plan: Plan, residuals: list[Taped]) -> list[PyTree]:
    """The part of the residuals that cannot be computed again."""
    parts: list[PyTree] = []
    taped_steps = (step for step in plan.steps if not isinstance(step, LocalWork))
    for eqn, taped in zip(taped_steps, residuals):
        plans = plan.inside(eqn)
        match compat.structure(eqn):
            case PlainCall():
                parts.append(received(plans[0], taped.inside))
            case Cond():
                parts.append(list(map(received, plans, taped.inside[1])))
            case Scan() as scan:
                kept = taped.inside[1]
                is_checkpointed = checkpoints.intervals(scan.length, plan.levels)
                parts.append(kept if is_checkpointed else received(plans[0], kept))
            case While():
                parts.append((taped.inside[0], received(plans[0], taped.inside[1])))
            case _:
                parts.append(taped)
    return parts


def _forward_equation(
    eqn: JaxprEqn, plan: Plan, tape: jax.Array, operands: list[Array], earlier: PyTree
) -> Taped:
    plans = plan.inside(eqn)
    match compat.structure(eqn):
        case PlainCall():
            return Taped(*forward(plans[0], tape, operands, earlier))
        case Cond():
            return _forward_cond(plans, tape, operands, earlier)
        case Scan() as scan:
            return forward_scan(scan, plan.levels, plans[0], tape, operands, earlier)
        case While() as loop if earlier is None:
            return _forward_while(loop, plan, plans, tape, operands)
        case While() as loop:
            return _repeat_while(loop, plans, operands, *earlier)
        case _ if earlier is not None:
            return cast(Taped, earlier)
        case CustomVjp(_, consts):
            # The user's rules may communicate, so the forward one runs here, once, and its pullback
            # is the residuals.
            moving = [
                has_derivative(atom) and (n >= consts or plan.is_active(atom))
                for n, atom in enumerate(eqn.invars)
            ]
            return Taped(*compat.pulled_back(eqn, operands, moving))
        case LinearSolve() as solve:
            # The solver leaves nothing on the tape. The operator's data get their cotangents from
            # one more product.
            results = solves.as_called(solve, operands)
            _, residuals = forward(plans[0], tape, solve.operator_inputs(operands, results))
            return Taped(results, residuals)
    if (rule := RULES.get(eqn.primitive)) and rule.is_active(eqn):
        operands = [tape, *operands[1:]]
    return Taped(compat.bind(eqn, operands), None)


def forward_scan(
    scan: Scan, levels: int, plan: Plan, tape: jax.Array, operands: list[Array], earlier: PyTree
) -> Taped:
    """Sweep a scan, with checkpoints if it is long and has several `levels`.

    Without checkpoints, `inside` has the carries and the residuals of each iteration. With them, it
    has the carries at the start of each interval, and what each iteration received.
    """
    consts, initial, xs = scan.split(operands)

    def body(carries: list[Array], sliced: PyTree) -> tuple[list[Array], PyTree]:
        x, own_earlier = sliced
        results, residuals = forward(plan, tape, consts + carries + x, own_earlier)
        return results[: scan.carries], (results[scan.carries :], (carries, residuals))

    if not (parts := checkpoints.intervals(scan.length, levels)):
        final, (ys, inside) = lax.scan(
            body, initial, (xs, earlier), scan.length, scan.reverse, scan.unroll
        )
        return Taped(final + ys, inside)

    def interval(length: int, carries: list[Array], sliced: PyTree) -> tuple[list[Array], PyTree]:
        final, (ys, (_, residuals)) = lax.scan(
            body, carries, sliced, length, scan.reverse, scan.unroll
        )
        return final, (carries, (ys, received(plan, residuals)))

    state, swept = initial, []
    order = -1 if scan.reverse else 1
    for (count, length), sliced in list(zip(parts, checkpoints.cut((xs, earlier), parts)))[::order]:
        state, left = lax.scan(partial(interval, length), state, sliced, count, scan.reverse)
        swept.append(left)
    starts, rest = zip(*swept[::order])
    ys, arrived = checkpoints.joined(list(rest))
    return Taped(state + ys, (starts, arrived))


def _forward_while(
    loop: While, plan: Plan, plans: list[Plan], tape: jax.Array, operands: list[Array]
) -> Taped:
    """Sweep a while loop, and put a record of each iteration in the runtime's store.

    `inside` has the place of those records, and the residuals of the last test.
    """
    test, body = plans
    test_consts = operands[: loop.test_consts]
    consts, initial, _ = loop.loop.split(operands[loop.test_consts :])
    layout = RecordLayout(plan.depth)
    swept_test = _TracedOnce(test, tape, test_consts + initial)

    def tested(place: Any, iteration: jax.Array | None, carries: list[Array]) -> _WhileState:
        (goes_on,), residuals = swept_test(test_consts + carries)
        return _WhileState(goes_on, place, iteration, carries, residuals)

    def iterate(state: _WhileState) -> _WhileState:
        _, place, iteration, carries, test_residuals = state
        results, residuals = forward(body, tape, consts + carries)
        arrived = received(test, test_residuals), received(body, residuals)
        # A printed adjoint's records are a linked list, and never computed again.
        record = place if plan.is_printed else arrived, carries, test_residuals, residuals
        layout.describe(record)
        if plan.is_printed:
            return tested(rules.append(tape, record), None, results)
        return tested(layout.keep(tape, place, iteration, record), iteration + 1, results)

    start = tested(rules.NEW_LOOP, None if plan.is_printed else jnp.int32(0), initial)
    end = lax.while_loop(lambda state: state.goes_on, iterate, start)
    records = LoopRecords(None if plan.is_printed else tape, end.place, end.iteration, layout)
    return Taped(end.carries, (records, end.test_residuals))


def _repeat_while(
    loop: While, plans: list[Plan], operands: list[Array], records: LoopRecords, last_test: PyTree
) -> Taped:
    """Run a while loop again on what its records say it received. The store stays as it is."""
    test, body = plans
    tape, number, iterations, layout = records
    consts, initial, _ = loop.loop.split(operands[loop.test_consts :])

    def iterate(iteration: jax.Array, carries: list[Array]) -> list[Array]:
        _, earlier = layout.received(tape, number, iteration)
        return forward(body, tape, consts + carries, earlier)[0]

    final = lax.fori_loop(jnp.int32(0), iterations, iterate, initial)
    _, test_residuals = forward(test, tape, operands[: loop.test_consts] + final, last_test)
    return Taped(final, (records, test_residuals))


def restore(
    loop: While, plans: list[Plan], operands: list[Array], records: LoopRecords, due: jax.Array
) -> None:
    """Make the record of iteration `due` whole, and the next to be read.

    The loop runs again from the latest record that is still whole, or else from its start.
    """
    test, body = plans
    first = loop.test_consts
    tape, number, _, layout = records
    consts, initial, _ = loop.loop.split(operands[first:])
    latest = rules.seek(tape, number, layout.depth, due)

    def checkpoint() -> list[Array]:
        rules.seek(tape, number, layout.depth, latest)
        _, (_, carries, _, _) = layout.recall(tape, number)
        return carries

    def iterate(iteration: jax.Array, carries: list[Array]) -> list[Array]:
        earlier = layout.received(tape, number, iteration)
        _, test_residuals = forward(test, tape, operands[:first] + carries, earlier[0])
        results, residuals = forward(body, tape, consts + carries, earlier[1])
        layout.keep(tape, number, iteration, (earlier, carries, test_residuals, residuals))
        return results

    def advance() -> None:
        start = jnp.maximum(latest, 0)
        lax.fori_loop(start, due + 1, iterate, lax.cond(latest < 0, lambda: initial, checkpoint))

    lax.cond(latest < due, advance, lambda: None)


def _forward_cond(
    plans: list[Plan], tape: jax.Array, operands: list[Array], earlier: PyTree
) -> Taped:
    """Sweep a branch. The residuals have a place for each, with zeros in those not taken."""
    index, *args = operands
    swept = [_TracedOnce(plan, tape, args, earlier and earlier[n]) for n, plan in enumerate(plans)]

    def branch(taken: int) -> Taped:
        results, residuals = swept[taken](args)
        blanks = [jax.tree.map(jnp.zeros_like, other.shapes[1]) for other in swept]
        return Taped(results, [*blanks[:taken], residuals, *blanks[taken + 1 :]])

    branches = [partial(branch, taken) for taken in range(len(plans))]
    results, residuals = lax.switch(index, branches)
    return Taped(results, (index, residuals))


class _TracedOnce:
    """A forward sweep whose residuals have the very same structure wherever it is used."""

    def __init__(
        self, plan: Plan, tape: jax.Array, args: list[Array], earlier: PyTree = None
    ) -> None:
        self._program, self.shapes = compat.trace(
            lambda tape, args: forward(plan, tape, args, earlier), tape, args
        )
        self._tape = tape

    def __call__(self, args: list[Array]) -> tuple[list[Array], list[Taped]]:
        leaves = compat.run(self._program, self._tape, *args)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)
