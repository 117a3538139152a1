"""Decisions by which a traced program may skip work that its derivative needs.

They are a while loop's test, a choice by one flag such as `jnp.any(u != 0)`, and a choice by a tiny tolerance, each
only if it depends on the differentiated arguments. A plain elementwise choice is left to `kinks`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import Call, CustomVjp, LinearSolve, Program, While
from mpiad.rules import RULES
from mpiad.transform.dataflow import Flow, equations, has_derivative

_WIDEST_TOLERANCE = 1e-4
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Fact(IntEnum):
    PASSIVE = 0
    ACTIVE = 1
    DECIDED = 2  # A boolean or an integer that comes from such a decision.


@dataclass(frozen=True)
class _Dependence(Flow[_Fact]):
    """As activity, but through integers and booleans too."""

    found: list[JaxprEqn] = field(default_factory=list)

    def follows(self, variable: Any) -> bool:
        return True

    def computed(self, eqn: JaxprEqn, operands: _Fact) -> _Fact:
        return _Fact.DECIDED if operands and _decides(eqn) else super().computed(eqn, operands)

    def _results(self, eqn: JaxprEqn, operands: list[_Fact]) -> list[_Fact]:
        before, structure = len(self.found), compat.structure(eqn)
        if isinstance(structure, CustomVjp | LinearSolve):  # Their derivatives are not those of their code.
            return [_Fact.ACTIVE] * len(eqn.outvars)
        facts = super()._results(eqn, operands)
        if eqn.primitive in RULES and RULES[eqn.primitive].is_active(eqn):
            return [_Fact(has_derivative(variable)) for variable in eqn.outvars]  # Not its request or its status.
        inexact = [fact for fact, variable in zip(facts, eqn.outvars) if has_derivative(variable)]
        if isinstance(structure, While) and any(inexact):
            if self.outputs(structure.test, operands[: structure.test_consts] + facts)[0]:
                self.found.append(eqn)
        elif _Fact.DECIDED in inexact:
            self.found.append(eqn)
        elif isinstance(structure, Call) and compat.is_of_jax(structure.body):
            self.found[before:] = [eqn] * (len(self.found) > before)  # The lines inside are not the user's.
            facts = [_Fact.DECIDED] if any(facts) and eqn.params.get("name") == "isclose" else facts
        return [min(fact, _Fact.ACTIVE) if has_derivative(v) else fact for fact, v in zip(facts, eqn.outvars)]


def _decides(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name not in _COMPARISONS or eqn.invars[0] is eqn.invars[1]:
        return name in ("reduce_or", "reduce_and")
    tolerances = (abs(atom.val) for atom in eqn.invars if isinstance(atom, Literal))
    return not getattr(eqn.outvars[0].aval, "shape", ()) or any(0 < x <= _WIDEST_TOLERANCE for x in tolerances)


def first_shortcut(program: Program, active: Sequence[bool]) -> JaxprEqn | None:
    dependence = _Dependence(passive=_Fact.PASSIVE, join=max, communicated=lambda eqn, operands: _Fact.ACTIVE)
    dependence.variables(program, list(map(_Fact, active)))
    return next(iter(dependence.found), None)


def may_be_patched(program: Program) -> bool:
    """Whether it both compares floats and divides by a variable, as `where(x == 0, 1, sin(x) / x)` does."""
    named = [(eqn.primitive.name, eqn.invars, eqn.params) for eqn in equations(program)]
    compares = any(name in _COMPARISONS and has_derivative(xs[0]) and xs[0] is not xs[1] for name, xs, _ in named)
    return compares and any(
        name in ("pow", "rsqrt") or (not isinstance(xs[1], Literal) if name == "div" else params.get("y", 0) < 0)
        for name, xs, params in named
    )
