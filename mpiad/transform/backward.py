"""The backward sweep: from the cotangents of a jaxpr's results to those of its inputs.

It first computes the local work again, with the taped results taken from the residuals, and then
walks the steps from last to first. Local work goes through `jax.vjp`, and each kind of taped
equation has a function here.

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
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Scan, While
from mpiad.errors import Error, located
from mpiad.rules import RULES, Context, Reversal
from mpiad.transform import checkpoints, loop_totals, solves, sums
from mpiad.transform.analysis.activity import useful_inputs, useful_loop_inputs, useful_while_inputs
from mpiad.transform.analysis.dataflow import Derivative, has_derivative
from mpiad.transform.forward import Taped, forward_scan, restore
from mpiad.transform.plan import LocalWork, Plan, Values, exactly
from mpiad.transform.special.singularities import bind_safely
from mpiad.typing import Array, PyTree

# The totals for a scan's constants, and the cotangents of its carries.
_ScanState = tuple[list[loop_totals.Total], list[Derivative]]
_ScanResult = tuple[_ScanState, list[Derivative]]  # With the cotangents of the scanned arrays.


def backward(
    plan: Plan,
    tape: jax.Array,
    args: Sequence[Array],
    residuals: list[Taped],
    bars: Sequence[Derivative],
) -> list[Derivative]:
    """The cotangents of the program's inputs, given `bars` for its results."""
    values = Values.entering(plan.program, args)
    entries = iter(residuals)
    inside = {}
    for step in plan.steps:
        if isinstance(step, LocalWork):
            values.run(step)
        else:
            results, inside[id(step)] = next(entries)
            values.write(step.outvars, results)

    cotangents: dict[Var, Array] = {}

    def accumulate(atoms: Iterable[Any], contributions: Iterable[Derivative]) -> None:
        for atom, bar in zip(atoms, contributions):
            if bar is not None and plan.is_active(atom):
                cotangents[atom] = cotangents[atom] + bar if atom in cotangents else bar

    accumulate(plan.program.jaxpr.outvars, bars)
    for step in reversed(plan.steps):
        if isinstance(step, LocalWork):
            accumulate(*_backward_local(step, plan, values, cotangents))
            continue
        taped = Taped(values.read(step.outvars), inside[id(step)])
        result_bars = [cotangents.pop(variable, None) for variable in step.outvars]
        operands = values.read(step.invars)
        with compat.origin(step):
            operand_bars = _backward_equation(step, plan, tape, operands, taped, result_bars)
            accumulate(step.invars, operand_bars)
    return [cotangents.get(variable) for variable in plan.program.jaxpr.invars]


def _backward_local(
    work: LocalWork, plan: Plan, values: Values, cotangents: dict[Var, Array]
) -> tuple[list[Var], Sequence[Array]]:
    """The active inputs of local work and their shares. It removes its results' cotangents."""
    seeded = [variable for eqn in work.eqns for variable in eqn.outvars if variable in cotangents]
    # Only the active equations on the way to a seeded result are differentiated. The rest are
    # constants here.
    needed: dict[Any, None] = dict.fromkeys(seeded)
    eqns = []
    for eqn in reversed(work.eqns):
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

    def recompute(*args: Array) -> list[Array]:
        local = Values(zip(outside, values.read(outside)))
        local.write(inputs, args)
        for eqn in reversed(eqns):
            with compat.origin(eqn):
                local.write(eqn.outvars, bind_safely(eqn, local.read(eqn.invars), plan.care))
        return local.read(seeded)

    if not seeded:
        return [], []
    _, pullback = jax.vjp(recompute, *values.read(inputs))
    bars = [cotangents.pop(variable) for variable in seeded]
    return inputs, sums.pulled_back(pullback, bars, eqns)


def _backward_equation(
    eqn: JaxprEqn,
    plan: Plan,
    tape: jax.Array,
    operands: list[Any],
    taped: Taped,
    bars: list[Any],
) -> list[Derivative]:
    plans = plan.inside(eqn)
    match compat.structure(eqn):
        case PlainCall():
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
    operand_bars: list[Derivative] = [None] * len(operands)
    rule = RULES.get(eqn.primitive)
    if rule and rule.adjoint and rule.is_active(eqn):
        context = Context(eqn.params["comm"], eqn.params["site"], tape, adjoint=True)
        call = Reversal(context, operands[1:], taped.results, bars, eqn.params, plan.is_printed)
        data_bar = rule.adjoint(call)
        if rule.data is not None:
            operand_bars[1 + rule.data] = data_bar
    elif any(bar is not None for bar in bars):
        text = (
            f"The objective depends on active data that passed through {eqn.primitive.name},"
            " which has no derivative.\n"
            "Wrap its operands in mpiad.constant if its result should count as fixed."
        )
        raise Error(located(text))
    return operand_bars


def _backward_cond(
    plans: list[Plan],
    tape: jax.Array,
    operands: list[Array],
    inside: PyTree,
    bars: list[Derivative],
) -> list[Derivative]:
    index, residuals = inside
    args = operands[1:]
    seeded = [bar is not None for bar in bars]
    by_branch = [_active_among(plan, useful_inputs(plan.program, seeded)) for plan in plans]
    wanted = list(map(any, zip(*by_branch)))

    def branch(taken: int) -> list[Derivative]:
        return exactly(wanted, backward(plans[taken], tape, args, residuals[taken], bars), args)

    return [None, *lax.switch(index, [partial(branch, taken) for taken in range(len(plans))])]


def _backward_scan(
    scan: Scan,
    levels: int,
    plan: Plan,
    tape: jax.Array,
    operands: list[Array],
    inside: PyTree,
    bars: list[Derivative],
) -> list[Derivative]:
    """Reverse a scan with a scan in the other direction.

    Its state is the running totals of the constants' cotangents, and the carries' cotangents. With
    checkpoints, each interval is swept again with one level fewer, and then reversed.
    """
    consts, initial, xs = scan.split(operands)
    wanted = _active_among(plan, useful_loop_inputs(scan, [bar is not None for bar in bars]))
    wanted_consts, wanted_carries, _ = scan.split(wanted)
    zeros = exactly(wanted_consts, [None] * len(consts), consts)

    def opened(length: int, levels: int) -> list[loop_totals.Total]:
        intervals = sum(count for count, _ in checkpoints.intervals(length, levels))
        return loop_totals.opened(zeros, intervals or length)

    def body(state: _ScanState, sliced: PyTree) -> _ScanResult:
        totals, carry_bars = state
        x, (carries, residuals), y_bars = sliced
        args = consts + carries + x
        arg_bars = exactly(wanted, backward(plan, tape, args, residuals, carry_bars + y_bars), args)
        const_bars, carry_bars, x_bars = scan.split(arg_bars)
        return (loop_totals.added(totals, const_bars), carry_bars), x_bars

    def run(
        length: int,
        levels: int,
        state: _ScanState,
        x: list[Array],
        inside: PyTree,
        y_bars: list[Derivative],
    ) -> _ScanResult:
        if not (parts := checkpoints.intervals(length, levels)):
            return lax.scan(body, state, (x, inside, y_bars), length, not scan.reverse, scan.unroll)

        def interval(length: int, state: _ScanState, sliced: PyTree) -> _ScanResult:
            outer_totals, carry_bars = state
            carries, (x, earlier, y_bars) = sliced
            shorter = scan._replace(length=length)
            again = forward_scan(shorter, levels - 1, plan, tape, consts + carries + x, earlier)
            start = opened(length, levels - 1), carry_bars
            (totals, carry_bars), x_bars = run(length, levels - 1, start, x, again.inside, y_bars)
            outer_totals = loop_totals.added(outer_totals, loop_totals.closed(totals, zeros))
            return (outer_totals, carry_bars), x_bars

        x_bars = []
        order = 1 if scan.reverse else -1
        starts, arrived = inside
        slices = zip(starts, checkpoints.cut((x, arrived, y_bars), parts))
        for (count, stride), sliced in list(zip(parts, slices))[::order]:
            state, part = lax.scan(
                partial(interval, stride), state, sliced, count, not scan.reverse
            )
            x_bars.append(part)
        return state, checkpoints.joined(x_bars[::order])

    state = opened(scan.length, levels), exactly(wanted_carries, bars, initial)
    y_bars = bars[scan.carries :]
    (const_bars, carry_bars), x_bars = run(scan.length, levels, state, xs, inside, y_bars)
    return loop_totals.closed(const_bars, zeros) + carry_bars + x_bars


def _backward_while(
    loop: While,
    plans: list[Plan],
    tape: jax.Array,
    operands: list[Array],
    taped: Taped,
    bars: list[Derivative],
) -> list[Derivative]:
    """Reverse a while loop, one record at a time. Its tests are reversed too: they may communicate.

    `totals` has a cotangent for each operand: the test's constants, the body's, and the carries.
    """
    test, body = plans
    records, last_test = taped.inside
    first = loop.test_consts
    consts = loop.loop.split(operands[first:])[0]
    fixed = first + len(consts)
    active = [
        *map(test.is_active, loop.test.jaxpr.invars[:first]),
        *map(body.is_active, body.program.jaxpr.invars),
    ]
    useful = useful_while_inputs(loop, [bar is not None for bar in bars])
    wanted = list(map(operator.and_, active, useful))

    def added(totals: list[Derivative], more: list[Derivative]) -> list[Derivative]:
        return jax.tree.map(jnp.add, totals, exactly(wanted, more, operands))

    def through_test(
        totals: list[Derivative], carries: list[Array], residuals: list[Taped]
    ) -> list[Derivative]:
        tested = backward(test, tape, operands[:first] + carries, residuals, [None])
        return added(totals, [*tested[:first], *[None] * len(consts), *tested[first:]])

    def through_iteration(
        totals: list[Derivative],
        carries: list[Array],
        test_residuals: list[Taped],
        body_residuals: list[Taped],
    ) -> list[Derivative]:
        arg_bars = backward(body, tape, consts + carries, body_residuals, totals[fixed:])
        # The cotangents of the body's results are used up, and those of its inputs take their
        # place.
        totals = exactly(wanted, [*totals[:fixed], *[None] * len(carries)], operands)
        totals = added(totals, [None] * first + arg_bars)
        return through_test(totals, carries, test_residuals)

    def from_the_list(state: loop_totals.State) -> loop_totals.State:
        previous, *record = rules.load(tape, state[0], records.layout.shapes)
        return previous, through_iteration(state[1], *record)

    def from_the_store(state: loop_totals.State) -> tuple[jax.Array, loop_totals.State]:
        is_whole, (_, *record) = records.layout.recall(tape, records.loop)
        return is_whole, (state[0] - 1, through_iteration(state[1], *record))

    seeds = exactly(wanted, [None] * fixed + bars, operands)
    totals = through_test(seeds, taped.results, last_test)
    if body.is_printed:
        return loop_totals.counted_down(from_the_list, (records.loop, totals), fixed)
    prepare = partial(restore, loop, plans, operands, records)
    return loop_totals.in_stages(prepare, from_the_store, (records.iterations - 1, totals), fixed)


def _backward_solve(
    solve: LinearSolve,
    plan: Plan,
    tape: jax.Array,
    operands: list[Array],
    taped: Taped,
    bars: list[Derivative],
) -> list[Derivative]:
    """Reverse a linear solve, A x = b.

    The cotangent of b solves the transposed system, and the cotangent of A x is its negative.
    """
    count = len(solve.rhs)
    consts = solve.system.operator_consts
    x_bar = exactly([True] * count, bars, taped.results)
    b_bar = solves.transposed(solve, operands, x_bar)
    args = solve.operator_inputs(operands, taped.results)
    arg_bars = backward(plan, tape, args, taped.inside, [-bar for bar in b_bar])
    reached = exactly([True] * count, arg_bars[len(consts) :], x_bar)
    solves.check_transposed(solve, x_bar, [-bar for bar in reached])
    operand_bars = dict(zip(consts, arg_bars)) | dict(zip(solve.rhs, b_bar))
    return [operand_bars.get(position) for position in range(len(operands))]


def _active_among(plan: Plan, flags: Sequence[bool]) -> list[bool]:
    return [
        flag and plan.is_active(variable)
        for flag, variable in zip(flags, plan.program.jaxpr.invars)
    ]
