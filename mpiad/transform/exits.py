"""While loops whose trip count depends on the differentiated arguments, as a solver's does."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import CustomVjp, LinearSolve, Program, While
from mpiad.transform.dataflow import Flow, has_derivative


@dataclass(frozen=True)
class _Dependence(Flow[bool]):
    """As activity, but through integers and booleans too."""

    loops: list[JaxprEqn] = field(default_factory=list)

    def follows(self, variable: Any) -> bool:
        return True

    def _results(self, eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        match compat.structure(eqn):
            case CustomVjp() | LinearSolve():  # Their derivatives are not those of their loops.
                return [True] * len(eqn.outvars)
            case While(test, consts, loop):
                carries = loop.split(self.loop_inputs(loop, operands[consts:]))[1]
                is_active = any(fact and has_derivative(variable) for fact, variable in zip(carries, eqn.outvars))
                if is_active and self.outputs(test, operands[:consts] + carries)[0]:
                    self.loops.append(eqn)
                return carries
        return super()._results(eqn, operands)


def deciding_loop(program: Program, active: Sequence[bool]) -> JaxprEqn | None:
    """The first such loop."""
    dependence = _Dependence(passive=False, join=operator.or_, communicated=lambda eqn, operands: True)
    dependence.variables(program, active)
    return next(iter(dependence.loops), None)
