"""Fences in a long run of messages, without which compiling it would take quadratic time.

XLA:CPU computes a cheap value anew in every kernel that needs it, and so each message's operand
from the start of the program. It drops `optimization_barrier` before it decides that. A fence is a
custom call that does nothing.
"""

from collections import defaultdict
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.interpreters import mlir

from mpiad import compat
from mpiad.compat import Program
from mpiad.transform.analysis.dataflow import equations, has_derivative
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array

_MOST_ROUNDS = 16  # A round is some work and the messages that follow it.

FENCE = Primitive("mpiad_fence")
FENCE.def_impl(lambda x: x)
FENCE.def_abstract_eval(lambda x: x)
mlir.register_lowering(FENCE, lambda ctx, x: [x])  # `runtime/lowering.py` has that for the CPU.


def fenced(program: Program) -> Program:
    """The program with fences, or itself if it needs none. A short loop body never does."""
    if sum(bool(eqn.effects) for eqn in equations(program)) < _MOST_ROUNDS:
        return program
    flat = Rewriter().rewritten(program)
    bodies = [flat, *(body for eqn in equations(flat) for body in compat.sub_programs(eqn))]
    return _Fences().rewritten(flat) if any(map(_places, bodies)) else program


class _Fences(Rewriter):
    """The pass that puts them in. The program's calls must have been inlined."""

    def _inlined(self, program: Program, args: Sequence[Array]) -> list[Array]:
        self._places = _places(program)
        return super()._inlined(program, args)

    def equation(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        results = super().equation(eqn, operands)
        return [
            FENCE.bind(y) if variable in self._places else y
            for variable, y in zip(eqn.outvars, results)
        ]


def _places(program: Program) -> set[Var]:
    """The variables to fence: those that too many rounds would compute again.

    A variable counts the rounds that need it, and those that need anything which it is computed
    from since the last fence.
    """
    rounds = defaultdict[Var, set[int]](set)  # The rounds that read each variable.
    number = 0
    has_worked = False
    for eqn in program.jaxpr.eqns:
        if not eqn.effects and not has_worked and any(map(has_derivative, eqn.outvars)):
            number += 1
            has_worked = True
        has_worked &= not eqn.effects
        for variable in _variables(eqn):
            rounds[variable].add(number)
    places: set[Var] = set()
    reach: dict[Var, set[int]] = {}
    for eqn in program.jaxpr.eqns:
        if eqn.effects or compat.structure(eqn):
            continue  # Its results are in memory.
        inherited = set[int]().union(*(reach.get(variable, ()) for variable in _variables(eqn)))
        for variable in filter(has_derivative, eqn.outvars):
            if len(own := inherited | rounds[variable]) > _MOST_ROUNDS:
                places.add(variable)
            else:
                reach[variable] = own
    return places


def _variables(eqn: JaxprEqn) -> list[Var]:
    return [atom for atom in eqn.invars if not isinstance(atom, Literal)]
