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
from mpiad.compat import Call, Cond, CustomVjp, LinearSolve, Scan, While
from mpiad.errors import Error, located
from mpiad.rules import RULES
from mpiad.transform import slopes, solves
from mpiad.transform.plan import LocalWork, Plan, Values, exactly

Pairs = tuple[list[Any], list[Any]]


def tangent(plan: Plan, tape: Any, args: Sequence[Any], dots: Sequence[Any]) -> Pairs:
    """With a `tape`, active messages are put on it. With None, each keeps the one that it has."""
    values = Values.entering(plan.program, args)
    tangents = dict(zip(plan.program.jaxpr.invars, dots))

    def read(atoms: Sequence[Any]) -> list[Any]:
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


def _local(eqn: JaxprEqn, plan: Plan, operands: list[Any], dots: list[Any]) -> Pairs:
    moving = [position for position, dot in enumerate(dots) if dot is not None]
    if not moving or not any(map(plan.is_active, eqn.outvars)):
        return compat.bind(eqn, operands), []

    def apply(*given: Any) -> list[Any]:
        replaced = dict(zip(moving, given))
        return slopes.bind(
            eqn, [replaced.get(position, operand) for position, operand in enumerate(operands)]
        )

    return jax.jvp(
        apply, [operands[position] for position in moving], [dots[position] for position in moving]
    )


def _taped(eqn: JaxprEqn, plan: Plan, tape: Any, operands: list[Any], dots: list[Any]) -> Pairs:
    plans, active = plan.inside(eqn), list(map(plan.is_active, eqn.outvars))
    match compat.structure(eqn):
        case Call():
            return tangent(plans[0], tape, operands, dots)
        case Cond():
            return lax.switch(
                operands[0],
                [partial(_filled, p, tape, active) for p in plans],
                operands[1:],
                dots[1:],
            )
        case Scan() as scan:
            return _scan(scan, plans[0], tape, operands, dots, active)
        case While() as loop:
            return _while(loop, plans, tape, operands, dots)
        case CustomVjp(body) if tape is None:
            # In second order the rules have been applied already, and what they call counts as
            # ordinary code.
            return tangent(
                Plan(body, list(map(plan.is_active, eqn.invars)), plan.care), None, operands, dots
            )
        case CustomVjp():
            raise Error(
                located(
                    "A jax.custom_vjp function has no forward mode. Use mpiad.vjp or mpiad.grad."
                )
            )
        case LinearSolve() as solve:
            return _solve(eqn, solve, plans[0], operands, dots)
    if rule := RULES.get(eqn.primitive):
        if tape is not None and rule.is_active(eqn):
            operands = [tape, *operands[1:]]
        return rule.push(operands, dots, eqn.params)
    if any(active):
        raise Error(
            located(f"{eqn.primitive.name} has no derivative. Wrap its operands in mpiad.constant.")
        )
    return compat.bind(eqn, operands), []


def _filled(
    plan: Plan, tape: Any, wanted: Sequence[bool], args: Sequence[Any], dots: Sequence[Any]
) -> Pairs:
    results, result_dots = tangent(plan, tape, args, dots)
    return results, exactly(wanted, result_dots, results)


def _solve(
    eqn: JaxprEqn, solve: LinearSolve, plan: Plan, operands: list[Any], dots: list[Any]
) -> Pairs:
    """For A x = b: A x_dot = b_dot - A_dot x."""
    results = (
        compat.bind(eqn, operands) if solves.is_checked(eqn) else solves.as_called(solve, operands)
    )
    every, still = [True] * len(solve.rhs), [None] * len(solve.rhs)
    _, moved = _filled(
        plan,
        None,
        every,
        solve.operator_inputs(operands, results),
        solve.operator_inputs(dots, still),
    )
    b_dot = exactly(every, [dots[position] for position in solve.rhs], results)
    return results, solves.again(solve, operands, [b - product for b, product in zip(b_dot, moved)])


def _carried(scan: Scan, plan: Plan) -> list[bool]:
    return scan.split(list(map(plan.is_active, plan.program.jaxpr.invars)))[1]


def _scan(
    scan: Scan, plan: Plan, tape: Any, operands: list[Any], dots: list[Any], active: list[bool]
) -> Pairs:
    (consts, initial, xs), (const_dots, initial_dots, x_dots) = (
        scan.split(operands),
        scan.split(dots),
    )
    wanted, count = _carried(scan, plan) + active[scan.carries :], scan.carries

    def body(carry: Pairs, x: Pairs) -> tuple[Pairs, Pairs]:
        results, result_dots = _filled(
            plan, tape, wanted, consts + carry[0] + x[0], const_dots + carry[1] + x[1]
        )
        return (results[:count], result_dots[:count]), (results[count:], result_dots[count:])

    start = initial, exactly(wanted, initial_dots, initial)
    final, ys = lax.scan(body, start, (xs, x_dots), scan.length, scan.reverse, scan.unroll)
    return final[0] + ys[0], final[1] + ys[1]


def _while(
    loop: While, plans: list[Plan], tape: Any, operands: list[Any], dots: list[Any]
) -> Pairs:
    test, body = plans
    first = loop.test_consts
    (consts, initial, _), (const_dots, initial_dots, _) = (
        loop.loop.split(operands[first:]),
        loop.loop.split(dots[first:]),
    )
    wanted = _carried(loop.loop, body)

    def tested(carry: Pairs) -> tuple[Any, Pairs]:
        return tangent(test, tape, operands[:first] + carry[0], dots[:first] + carry[1])[0][
            0
        ], carry

    def iterate(state: tuple[Any, Pairs]) -> tuple[Any, Pairs]:
        return tested(_filled(body, tape, wanted, consts + state[1][0], const_dots + state[1][1]))

    return lax.while_loop(
        lambda state: state[0], iterate, tested((initial, exactly(wanted, initial_dots, initial)))
    )[1]
