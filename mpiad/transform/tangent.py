"""Forward mode: a jaxpr's results and their tangents.

A tangent is None where no derivative reaches.

A value and its tangent travel in one message. A separate receive for the tangent could learn a
wildcard's envelope only at the wait, which is too late for a message that is not buffered.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Scan, While
from mpiad.errors import Error, located
from mpiad.rules import RULES
from mpiad.transform import slopes, solves
from mpiad.transform.analysis.dataflow import Atom, Derivative
from mpiad.transform.plan import LocalWork, Plan, Values, exactly
from mpiad.typing import Array

Pairs = tuple[list[Array], list[Derivative]]  # Values, and their tangents.


def tangent(
    plan: Plan, tape: jax.Array | None, args: Sequence[Array], dots: Sequence[Derivative]
) -> Pairs:
    """Run a plan on the arguments and their tangents, `dots`.

    With a `tape`, active messages are put on it. With None, each stays on the one that it names.
    """
    values = Values.entering(plan.program, args)
    tangents = dict(zip(plan.program.jaxpr.invars, dots))

    def read(atoms: Sequence[Atom]) -> list[Derivative]:
        return [None if isinstance(atom, Literal) else tangents.get(atom) for atom in atoms]

    for step in plan.steps:
        for eqn in step.eqns if isinstance(step, LocalWork) else [step]:
            operands, operand_dots = values.read(eqn.invars), read(eqn.invars)
            with compat.origin(eqn):
                if isinstance(step, LocalWork):
                    results, result_dots = _local(eqn, plan, operands, operand_dots)
                else:
                    results, result_dots = _taped(eqn, plan, tape, operands, operand_dots)
            values.write(eqn.outvars, results)
            tangents.update(
                (v, dot) for v, dot in zip(eqn.outvars, result_dots) if plan.is_active(v)
            )
    return values.read(plan.program.jaxpr.outvars), read(plan.program.jaxpr.outvars)


def _local(eqn: JaxprEqn, plan: Plan, operands: list[Array], dots: list[Derivative]) -> Pairs:
    moving = [position for position, dot in enumerate(dots) if dot is not None]
    if not moving or not any(map(plan.is_active, eqn.outvars)):
        return compat.bind(eqn, operands), []

    def apply(*given: Array) -> list[Array]:
        replaced = dict(zip(moving, given))
        return slopes.bind(eqn, [replaced.get(n, operand) for n, operand in enumerate(operands)])

    return jax.jvp(apply, [operands[n] for n in moving], [dots[n] for n in moving])


def _taped(
    eqn: JaxprEqn, plan: Plan, tape: jax.Array | None, operands: list[Any], dots: list[Any]
) -> tuple[list[Any], list[Any]]:
    plans = plan.inside(eqn)
    active = list(map(plan.is_active, eqn.outvars))
    match compat.structure(eqn):
        case PlainCall():
            return tangent(plans[0], tape, operands, dots)
        case Cond():
            branches = [partial(_filled, branch, tape, active) for branch in plans]
            return lax.switch(operands[0], branches, operands[1:], dots[1:])
        case Scan() as scan:
            return _scan(scan, plans[0], tape, operands, dots, active)
        case While() as loop:
            return _while(loop, plans, tape, operands, dots)
        case CustomVjp(body) if tape is None:
            # In second order the rules have been applied already, and what they call counts as
            # ordinary code.
            inner = Plan(body, list(map(plan.is_active, eqn.invars)), plan.care)
            return tangent(inner, None, operands, dots)
        case CustomVjp():
            text = "A jax.custom_vjp function has no forward mode. Use mpiad.vjp or mpiad.grad."
            raise Error(located(text))
        case LinearSolve() as solve:
            return _solve(eqn, solve, plans[0], operands, dots)
    if rule := RULES.get(eqn.primitive):
        if tape is not None and rule.is_active(eqn):
            operands = [tape, *operands[1:]]
        return rule.push(operands, dots, eqn.params)
    if any(active):
        text = f"{eqn.primitive.name} has no derivative. Wrap its operands in mpiad.constant."
        raise Error(located(text))
    return compat.bind(eqn, operands), []


def _filled(
    plan: Plan,
    tape: jax.Array | None,
    wanted: Sequence[bool],
    args: Sequence[Array],
    dots: Sequence[Derivative],
) -> Pairs:
    """Run `tangent`, and return tangents for exactly the wanted results."""
    results, result_dots = tangent(plan, tape, args, dots)
    return results, exactly(wanted, result_dots, results)


def _solve(
    eqn: JaxprEqn, solve: LinearSolve, plan: Plan, operands: list[Array], dots: list[Derivative]
) -> Pairs:
    """Differentiate a linear solve, A x = b, by solving A x_dot = b_dot - A_dot x."""
    is_checked = solves.is_checked(eqn)
    results = compat.bind(eqn, operands) if is_checked else solves.as_called(solve, operands)
    every = [True] * len(solve.rhs)
    args = solve.operator_inputs(operands, results)
    arg_dots = solve.operator_inputs(dots, [None] * len(solve.rhs))
    _, moved = _filled(plan, None, every, args, arg_dots)
    b_dot = exactly(every, [dots[position] for position in solve.rhs], results)
    rhs = [b - product for b, product in zip(b_dot, moved)]
    return results, list(solves.again(solve, operands, rhs))


def _carried(scan: Scan, plan: Plan) -> list[bool]:
    """Whether each of a loop's carries is active."""
    return scan.split(list(map(plan.is_active, plan.program.jaxpr.invars)))[1]


def _scan(
    scan: Scan,
    plan: Plan,
    tape: jax.Array | None,
    operands: list[Array],
    dots: list[Derivative],
    active: list[bool],
) -> Pairs:
    consts, initial, xs = scan.split(operands)
    const_dots, initial_dots, x_dots = scan.split(dots)
    count = scan.carries
    wanted = _carried(scan, plan) + active[count:]

    def body(carry: Pairs, x: Pairs) -> tuple[Pairs, Pairs]:
        args = consts + carry[0] + x[0]
        arg_dots = const_dots + carry[1] + x[1]
        results, result_dots = _filled(plan, tape, wanted, args, arg_dots)
        return (results[:count], result_dots[:count]), (results[count:], result_dots[count:])

    start = initial, exactly(wanted, initial_dots, initial)
    final, ys = lax.scan(body, start, (xs, x_dots), scan.length, scan.reverse, scan.unroll)
    return final[0] + ys[0], final[1] + ys[1]


def _while(
    loop: While,
    plans: list[Plan],
    tape: jax.Array | None,
    operands: list[Array],
    dots: list[Derivative],
) -> Pairs:
    test, body = plans
    first = loop.test_consts
    consts, initial, _ = loop.loop.split(operands[first:])
    const_dots, initial_dots, _ = loop.loop.split(dots[first:])
    wanted = _carried(loop.loop, body)

    def tested(carry: Pairs) -> tuple[Array, Pairs]:
        (goes_on,), _ = tangent(test, tape, operands[:first] + carry[0], dots[:first] + carry[1])
        return goes_on, carry

    def iterate(state: tuple[Array, Pairs]) -> tuple[Array, Pairs]:
        _, (carries, carry_dots) = state
        return tested(_filled(body, tape, wanted, consts + carries, const_dots + carry_dots))

    start = tested((initial, exactly(wanted, initial_dots, initial)))
    return lax.while_loop(lambda state: state[0], iterate, start)[1]
