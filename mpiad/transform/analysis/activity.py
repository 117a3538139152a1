"""Which values a derivative reaches, and which a cotangent reaches.

A value is *active* if it may depend on a differentiated argument of any rank. It is *useful* if a
seeded output or an active message may depend on it.
"""

import operator
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Program, Scan, While
from mpiad.rules import RULES
from mpiad.transform.analysis.dataflow import Flow, has_derivative


class _ActivityFlow(Flow[bool]):
    """Custom rules and solves that communicate count as active, whatever their operands."""

    def customised(self, fact: bool) -> bool:
        return True

    def solved(self, solve: LinearSolve, operands: list[bool]) -> bool:
        return True


# Whatever arrives from another rank may depend on that rank's arguments.
ACTIVITY = _ActivityFlow(passive=False, join=operator.or_, communicated=lambda eqn, operands: True)


def useful_inputs(program: Program, outputs: Sequence[bool]) -> list[bool]:
    """The inputs that reach one of these outputs, or a message."""
    useful = {
        atom
        for atom, flag in zip(program.jaxpr.outvars, outputs)
        if flag and not isinstance(atom, Literal)
    }
    for eqn in reversed(program.jaxpr.eqns):
        flags = _useful_operands(eqn, [variable in useful for variable in eqn.outvars])
        for atom, flag in zip(eqn.invars, flags):
            if flag and not isinstance(atom, Literal) and has_derivative(atom):
                useful.add(atom)
    return [variable in useful for variable in program.jaxpr.invars]


def useful_loop_inputs(scan: Scan, results: Sequence[bool]) -> list[bool]:
    """The body's inputs that have a cotangent in some iteration."""
    carries, ys = list(results[: scan.carries]), list(results[scan.carries :])
    while True:
        consts, through_body, xs = scan.split(useful_inputs(scan.body, carries + ys))
        joined = list(map(operator.or_, carries, through_body))
        if joined == carries:
            return consts + carries + xs
        carries = joined


def useful_while_inputs(loop: While, results: Sequence[bool]) -> list[bool]:
    """The operands of a while loop that have a cotangent in some iteration or test."""
    tested = useful_inputs(loop.test, [False])
    carries = list(map(operator.or_, results, tested[loop.test_consts :]))
    return tested[: loop.test_consts] + useful_loop_inputs(loop.loop, carries)


def _useful_operands(eqn: JaxprEqn, results: list[bool]) -> list[bool]:
    match compat.structure(eqn):
        case PlainCall(body):
            return useful_inputs(body, results)
        case Cond(branches):
            return [False, *map(any, zip(*(useful_inputs(branch, results) for branch in branches)))]
        case Scan() as scan:
            return useful_loop_inputs(scan, results)
        case While() as loop:
            return useful_while_inputs(loop, results)
        case CustomVjp() | LinearSolve():
            return [True] * len(eqn.invars)
    if rule := RULES.get(eqn.primitive):
        return [rule.is_active(eqn) and rule.reads_data] * len(eqn.invars)
    return [any(results) and eqn.primitive.name != "stop_gradient"] * len(eqn.invars)
