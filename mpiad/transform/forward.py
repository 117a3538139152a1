"""The forward sweep: run a jaxpr, and keep what reverse must not or cannot compute again.

That is what effects returned, and the carries of loops. Dead-code elimination later drops all that
reverse never reads.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat, rules
from mpiad.compat import Call, Cond, CustomVjp, LinearSolve, Scan, While
from mpiad.rules import RULES
from mpiad.transform import checkpoints, solves
from mpiad.transform.analysis.dataflow import has_derivative
from mpiad.transform.plan import LocalWork, Plan, Values
from mpiad.transform.records import Layout, Run


class Taped(NamedTuple):
    """What one taped equation leaves behind. It is a pytree, so a loop stacks it."""

    results: list[Any]
    inside: Any


def forward(
    plan: Plan, tape: jax.Array, args: Sequence[Any], earlier: Any = None
) -> tuple[list[Any], list[Taped]]:
    """The program's results and its residuals. `tape` numbers the runtime's record of the messages.

    Given what an `earlier` sweep has `received`, it runs no effect again.
    """
    values, residuals = Values.entering(plan.program, args), list[Taped]()
    for step in plan.steps:
        if isinstance(step, LocalWork):
            values.run(step)
            continue
        with compat.origin(step):
            residuals.append(
                _forward_equation(
                    step, plan, tape, values.read(step.invars), earlier and earlier[len(residuals)]
                )
            )
        values.write(step.outvars, residuals[-1].results)
    return values.read(plan.program.jaxpr.outvars), residuals


def received(plan: Plan, residuals: list[Taped]) -> list[Any]:
    """The part of a residuals that cannot be computed again."""
    parts: list[Any] = []
    for eqn, taped in zip(
        (step for step in plan.steps if not isinstance(step, LocalWork)), residuals
    ):
        plans = plan.inside(eqn)
        match compat.structure(eqn):
            case Call():
                parts.append(received(plans[0], taped.inside))
            case Cond():
                parts.append(list(map(received, plans, taped.inside[1])))
            case Scan() as scan:
                is_checkpointed = checkpoints.intervals(scan.length, plan.levels)
                parts.append(
                    taped.inside[1] if is_checkpointed else received(plans[0], taped.inside[1])
                )
            case While():
                parts.append((taped.inside[0], received(plans[0], taped.inside[1])))
            case _:
                parts.append(taped)
    return parts


def _forward_equation(
    eqn: JaxprEqn, plan: Plan, tape: jax.Array, operands: list[Any], earlier: Any
) -> Taped:
    plans = plan.inside(eqn)
    match compat.structure(eqn):
        case Call():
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
            return Taped(
                results, forward(plans[0], tape, solve.operator_inputs(operands, results))[1]
            )
    if (rule := RULES.get(eqn.primitive)) and rule.is_active(eqn):
        operands = [tape, *operands[1:]]
    return Taped(compat.bind(eqn, operands), None)


def forward_scan(
    scan: Scan, levels: int, plan: Plan, tape: jax.Array, operands: list[Any], earlier: Any
) -> Taped:
    """Inside are the carries and the residuals of each iteration, or those of each interval and what
    was received.
    """
    consts, initial, xs = scan.split(operands)

    def body(carries: list[Any], sliced: Any) -> tuple[list[Any], Any]:
        results, residuals = forward(plan, tape, consts + carries + sliced[0], sliced[1])
        return results[: scan.carries], (results[scan.carries :], (carries, residuals))

    if not (parts := checkpoints.intervals(scan.length, levels)):
        final, (ys, inside) = lax.scan(
            body, initial, (xs, earlier), scan.length, scan.reverse, scan.unroll
        )
        return Taped(final + ys, inside)

    def interval(length: int, carries: list[Any], sliced: Any) -> tuple[list[Any], Any]:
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
    loop: While, plan: Plan, plans: list[Plan], tape: jax.Array, operands: list[Any]
) -> Taped:
    """Each iteration goes into the runtime's store.

    Inside are the place of those, and the residuals of the last test.
    """
    (test, body), first = plans, loop.test_consts
    consts, initial, _ = loop.loop.split(operands[first:])
    layout = Layout(plan.depth)
    swept = _TracedOnce(test, tape, operands[:first] + initial)

    def tested(place: Any, count: Any, carries: list[Any]) -> tuple[Any, ...]:
        (goes_on,), residuals = swept(operands[:first] + carries)
        return goes_on, place, count, carries, residuals

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, place, count, carries, test_residuals = state
        results, residuals = forward(body, tape, consts + carries)
        lead = (
            place
            if plan.is_printed
            else (received(test, test_residuals), received(body, residuals))
        )
        layout.describe(record := (lead, carries, test_residuals, residuals))
        if plan.is_printed:
            return tested(rules.append(tape, record), None, results)
        return tested(layout.keep(tape, place, count, record), count + 1, results)

    start = tested(rules.NEW_LOOP, None if plan.is_printed else jnp.int32(0), initial)
    _, place, count, final, last_test = lax.while_loop(lambda state: state[0], iterate, start)
    return Taped(final, (Run(None if plan.is_printed else tape, place, count, layout), last_test))


def _repeat_while(
    loop: While, plans: list[Plan], operands: list[Any], run: Run, last_test: Any
) -> Taped:
    """The store stays as it is."""
    (test, body), first = plans, loop.test_consts
    consts, initial, _ = loop.loop.split(operands[first:])

    def iterate(iteration: Any, carries: list[Any]) -> list[Any]:
        return forward(
            body, run.tape, consts + carries, run.layout.received(run.tape, run.loop, iteration)[1]
        )[0]

    final = lax.fori_loop(jnp.int32(0), run.iterations, iterate, initial)
    return Taped(final, (run, forward(test, run.tape, operands[:first] + final, last_test)[1]))


def restore(loop: While, plans: list[Plan], operands: list[Any], run: Run, due: jax.Array) -> None:
    """Make this iteration's record whole and the next to be read, by going on from the last that is
    whole.
    """
    (test, body), first, (tape, number, _, layout) = plans, loop.test_consts, run
    consts, initial, _ = loop.loop.split(operands[first:])
    latest = rules.seek(tape, number, layout.depth, due)

    def checkpoint() -> Any:
        rules.seek(tape, number, layout.depth, latest)
        return layout.recall(tape, number)[1][1]

    def iterate(iteration: Any, carries: list[Any]) -> list[Any]:
        earlier = layout.received(tape, number, iteration)
        _, test_residuals = forward(test, tape, operands[:first] + carries, earlier[0])
        results, residuals = forward(body, tape, consts + carries, earlier[1])
        layout.keep(tape, number, iteration, (earlier, carries, test_residuals, residuals))
        return results

    def advance() -> None:
        lax.fori_loop(
            jnp.maximum(latest, 0),
            due + 1,
            iterate,
            lax.cond(latest < 0, lambda: initial, checkpoint),
        )

    lax.cond(latest < due, advance, lambda: None)


def _forward_cond(plans: list[Plan], tape: jax.Array, operands: list[Any], earlier: Any) -> Taped:
    """The residuals has a place for every branch. Those not taken fill theirs with zeros."""
    index, *args = operands
    swept = [_TracedOnce(plan, tape, args, earlier and earlier[n]) for n, plan in enumerate(plans)]

    def branch(taken: int) -> Taped:
        results, residuals = swept[taken](args)
        blanks = [jax.tree.map(jnp.zeros_like, other.shapes[1]) for other in swept]
        return Taped(results, [*blanks[:taken], residuals, *blanks[taken + 1 :]])

    results, residuals = lax.switch(
        index, [lambda taken=taken: branch(taken) for taken in range(len(plans))]
    )
    return Taped(results, (index, residuals))


class _TracedOnce:
    """A sweep whose residuals has the very same structure wherever it is used."""

    def __init__(self, plan: Plan, tape: jax.Array, args: list[Any], earlier: Any = None) -> None:
        self._program, self.shapes = compat.trace(
            lambda tape, args: forward(plan, tape, args, earlier), tape, args
        )
        self._tape = tape

    def __call__(self, args: list[Any]) -> tuple[list[Any], list[Taped]]:
        return jax.tree.unflatten(
            jax.tree.structure(self.shapes), compat.run(self._program, self._tape, *args)
        )
