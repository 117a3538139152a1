"""The reverse sweep: from the cotangents of a jaxpr's results to those of its inputs.

A cotangent is None where nothing depends on the value. It is never made up of zeros for local work,
since 0 * inf is NaN; but the adjoint of every active message is emitted, since the peer waits for
it.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from mpiad import compat, rules
from mpiad.compat import Call, Cond, CustomVjp, LinearSolve, Scan, While
from mpiad.errors import Error, located
from mpiad.rules import RULES, Context, Reversal
from mpiad.transform import checkpoints, loop_totals, solves, sums
from mpiad.transform.analysis.activity import useful_inputs, useful_loop_inputs, useful_while_inputs
from mpiad.transform.analysis.dataflow import has_derivative
from mpiad.transform.forward import Taped, forward_scan, restore
from mpiad.transform.plan import LocalWork, Plan, Values, exactly
from mpiad.transform.special.singularities import bind_safely


def backward(
    plan: Plan, tape: jax.Array, args: Sequence[Any], residuals: list[Taped], bars: Sequence[Any]
) -> list[Any]:
    values, entries = Values.entering(plan.program, args), iter(residuals)
    inside = {}
    for step in plan.steps:
        if isinstance(step, LocalWork):
            values.run(step)
        else:
            results, inside[id(step)] = next(entries)
            values.write(step.outvars, results)

    cotangents: dict[Var, Any] = {}

    def accumulate(atoms: Iterable[Any], contributions: Iterable[Any]) -> None:
        for atom, bar in zip(atoms, contributions):
            if bar is not None and plan.is_active(atom):
                cotangents[atom] = cotangents[atom] + bar if atom in cotangents else bar

    accumulate(plan.program.jaxpr.outvars, bars)
    for step in reversed(plan.steps):
        if isinstance(step, LocalWork):
            accumulate(*_backward_stretch(step, plan, values, cotangents))
            continue
        taped = Taped(values.read(step.outvars), inside[id(step)])
        result_bars = [cotangents.pop(variable, None) for variable in step.outvars]
        with compat.origin(step):
            accumulate(
                step.invars,
                _backward_equation(step, plan, tape, values.read(step.invars), taped, result_bars),
            )
    return [cotangents.get(variable) for variable in plan.program.jaxpr.invars]


def _backward_stretch(
    stretch: LocalWork, plan: Plan, values: Values, cotangents: dict[Var, Any]
) -> tuple[list[Var], Sequence[Any]]:
    seeded = [
        variable for eqn in stretch.eqns for variable in eqn.outvars if variable in cotangents
    ]
    # Only the active equations on the way to a seeded result are differentiated. The rest are
    # constants here.
    needed: dict[Any, None] = dict.fromkeys(seeded)
    eqns = []
    for eqn in reversed(stretch.eqns):
        if any(variable in needed for variable in eqn.outvars):
            eqns.append(eqn)
            needed.update(dict.fromkeys(atom for atom in eqn.invars if plan.is_active(atom)))
    made = {variable for eqn in eqns for variable in eqn.outvars}
    inputs = [variable for variable in needed if variable not in made]
    outside = [
        atom
        for eqn in eqns
        for atom in eqn.invars
        if not isinstance(atom, Literal) and atom not in made
    ]

    def recompute(*args: Any) -> list[Any]:
        local = Values(zip(outside, values.read(outside)))
        local.write(inputs, args)
        for eqn in reversed(eqns):
            with compat.origin(eqn):
                local.write(eqn.outvars, bind_safely(eqn, local.read(eqn.invars), plan.care))
        return local.read(seeded)

    if not seeded:
        return [], []
    _, pullback = jax.vjp(recompute, *values.read(inputs))
    return inputs, sums.pulled_back(
        pullback, [cotangents.pop(variable) for variable in seeded], eqns
    )


def _backward_equation(
    eqn: JaxprEqn, plan: Plan, tape: jax.Array, operands: list[Any], taped: Taped, bars: list[Any]
) -> list[Any]:
    plans = plan.inside(eqn)
    match compat.structure(eqn):
        case Call():
            return backward(plans[0], tape, operands, taped.inside, bars)
        case Cond():
            return _backward_cond(plans, tape, operands, taped.inside, bars)
        case Scan() as scan:
            return _backward_scan(scan, plan.levels, plans[0], tape, operands, taped.inside, bars)
        case While() as loop:
            return _backward_while(loop, plans, tape, operands, taped, bars)
        case CustomVjp():
            # Zeros too: the rule's messages have peers.
            given = exactly(list(map(has_derivative, eqn.outvars)), bars, taped.results)
            return list(taped.inside([bar for bar in given if bar is not None])[0])
        case LinearSolve() as solve:
            return _backward_solve(solve, plans[0], tape, operands, taped, bars)
    operand_bars: list[Any] = [None] * len(operands)
    rule = RULES.get(eqn.primitive)
    if rule and rule.adjoint and rule.is_active(eqn):
        context = Context(eqn.params["comm"], eqn.params["site"], tape, adjoint=True)
        data_bar = rule.adjoint(Reversal(context, operands[1:], taped.results, bars, eqn.params))
        if rule.data is not None:
            operand_bars[1 + rule.data] = data_bar
    elif any(bar is not None for bar in bars):
        raise Error(
            located(
                f"The objective depends on active data that passed through {eqn.primitive.name},"
                " which has no derivative.\nWrap its operands in mpiad.constant if its result"
                " should count as fixed."
            )
        )
    return operand_bars


def _backward_cond(
    plans: list[Plan], tape: jax.Array, operands: list[Any], inside: Any, bars: list[Any]
) -> list[Any]:
    (index, residuals), args = inside, operands[1:]
    seeded = [bar is not None for bar in bars]
    wanted = list(
        map(any, zip(*(_active_among(plan, useful_inputs(plan.program, seeded)) for plan in plans)))
    )

    def branch(taken: int) -> list[Any]:
        return exactly(wanted, backward(plans[taken], tape, args, residuals[taken], bars), args)

    return [
        None,
        *lax.switch(index, [lambda taken=taken: branch(taken) for taken in range(len(plans))]),
    ]


def _backward_scan(
    scan: Scan,
    levels: int,
    plan: Plan,
    tape: jax.Array,
    operands: list[Any],
    inside: Any,
    bars: list[Any],
) -> list[Any]:
    consts, initial, xs = scan.split(operands)
    wanted = _active_among(plan, useful_loop_inputs(scan, [bar is not None for bar in bars]))
    wanted_consts, wanted_carries, _ = scan.split(wanted)
    zeros = exactly(wanted_consts, [None] * len(consts), consts)

    def opened(length: int, levels: int) -> list[Any]:
        return loop_totals.opened(
            zeros, sum(count for count, _ in checkpoints.intervals(length, levels)) or length
        )

    def body(state: Any, sliced: Any) -> tuple[Any, list[Any]]:
        (totals, carry_bars), (x, (carries, residuals), y_bars) = state, sliced
        args = consts + carries + x
        arg_bars = exactly(wanted, backward(plan, tape, args, residuals, carry_bars + y_bars), args)
        const_bars, carry_bars, x_bars = scan.split(arg_bars)
        return (loop_totals.added(totals, const_bars), carry_bars), x_bars

    def run(
        length: int, levels: int, state: Any, x: list[Any], inside: Any, y_bars: list[Any]
    ) -> tuple[Any, Any]:
        if not (parts := checkpoints.intervals(length, levels)):
            return lax.scan(body, state, (x, inside, y_bars), length, not scan.reverse, scan.unroll)

        def interval(length: int, state: Any, sliced: Any) -> tuple[Any, Any]:
            carries, (x, earlier, y_bars) = sliced
            again = forward_scan(
                scan._replace(length=length), levels - 1, plan, tape, consts + carries + x, earlier
            )
            start = opened(length, levels - 1), state[1]
            (totals, carry_bars), x_bars = run(length, levels - 1, start, x, again.inside, y_bars)
            return (
                loop_totals.added(state[0], loop_totals.closed(totals, zeros)),
                carry_bars,
            ), x_bars

        x_bars, order = [], 1 if scan.reverse else -1
        slices = zip(inside[0], checkpoints.cut((x, inside[1], y_bars), parts))
        for (count, stride), sliced in list(zip(parts, slices))[::order]:
            state, part = lax.scan(
                partial(interval, stride), state, sliced, count, not scan.reverse
            )
            x_bars.append(part)
        return state, checkpoints.joined(x_bars[::order])

    state = opened(scan.length, levels), exactly(wanted_carries, bars, initial)
    (const_bars, carry_bars), x_bars = run(
        scan.length, levels, state, xs, inside, bars[scan.carries :]
    )
    return list(loop_totals.closed(const_bars, zeros) + carry_bars + x_bars)


def _backward_while(
    loop: While,
    plans: list[Plan],
    tape: jax.Array,
    operands: list[Any],
    taped: Taped,
    bars: list[Any],
) -> list[Any]:
    (test, body), first, (run, last_test) = plans, loop.test_consts, taped.inside
    consts = loop.loop.split(operands[first:])[0]
    fixed = first + len(consts)
    active = [
        *map(test.is_active, loop.test.jaxpr.invars[:first]),
        *map(body.is_active, body.program.jaxpr.invars),
    ]
    wanted = list(
        map(operator.and_, active, useful_while_inputs(loop, [bar is not None for bar in bars]))
    )

    def added(totals: list[Any], more: list[Any]) -> list[Any]:
        return jax.tree.map(jnp.add, totals, exactly(wanted, more, operands))

    def through_test(totals: list[Any], carries: list[Any], residuals: list[Taped]) -> list[Any]:
        tested = backward(test, tape, operands[:first] + carries, residuals, [None])
        return added(totals, [*tested[:first], *[None] * len(consts), *tested[first:]])

    def through_iteration(
        totals: list[Any], carries: list[Any], test_residuals: Any, body_residuals: Any
    ) -> list[Any]:
        arg_bars = backward(body, tape, consts + carries, body_residuals, totals[fixed:])
        totals = added(
            exactly(wanted, totals[:fixed] + [None] * len(carries), operands),
            [None] * first + arg_bars,
        )
        return through_test(totals, carries, test_residuals)

    def from_the_list(state: loop_totals.State) -> loop_totals.State:
        previous, *record = rules.load(tape, state[0], run.layout.shapes)
        return previous, through_iteration(state[1], *record)

    def from_the_store(state: loop_totals.State) -> tuple[Any, loop_totals.State]:
        is_whole, (_, *record) = run.layout.recall(tape, run.loop)
        return is_whole, (state[0] - 1, through_iteration(state[1], *record))

    totals = through_test(
        exactly(wanted, [None] * fixed + bars, operands), taped.results, last_test
    )
    if body.is_printed:
        return loop_totals.counted_down(from_the_list, (run.loop, totals), fixed)
    return loop_totals.in_stages(
        partial(restore, loop, plans, operands, run),
        from_the_store,
        (run.iterations - 1, totals),
        fixed,
    )


def _backward_solve(
    solve: LinearSolve,
    plan: Plan,
    tape: jax.Array,
    operands: list[Any],
    taped: Taped,
    bars: list[Any],
) -> list[Any]:
    """For A x = b: the cotangent of b solves the transposed system, and that of A x is its
    negative.
    """
    count, consts = len(solve.rhs), solve.system.operator_consts
    x_bar = exactly([True] * count, bars, taped.results)
    b_bar = solves.transposed(solve, operands, x_bar)
    arg_bars = backward(
        plan,
        tape,
        solve.operator_inputs(operands, taped.results),
        taped.inside,
        [-bar for bar in b_bar],
    )
    reached = exactly([True] * count, arg_bars[len(consts) :], x_bar)
    solves.check_transposed(solve, x_bar, [-bar for bar in reached])
    operand_bars = dict(zip(consts, arg_bars)) | dict(zip(solve.rhs, b_bar))
    return [operand_bars.get(position) for position in range(len(operands))]


def _active_among(plan: Plan, flags: Sequence[bool]) -> list[bool]:
    return [
        flag and plan.is_active(variable)
        for flag, variable in zip(flags, plan.program.jaxpr.invars)
    ]
