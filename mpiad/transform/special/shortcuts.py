"""Decisions by which a traced program may skip work that its derivative needs.

They are a while loop's test, a choice by one flag such as `jnp.any(u != 0)`, and a choice by a tiny
tolerance, each only if it depends on the differentiated arguments. A plain elementwise choice is
left to `kinks`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import CustomVjp, LinearSolve, PlainCall, Program, Scan, While
from mpiad.rules import RULES
from mpiad.transform.analysis.dataflow import Flow, equations, has_derivative
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array

_WIDEST_TOLERANCE = 1e-4
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Fact(IntEnum):
    PASSIVE = 0
    ACTIVE = 1
    DECIDED = 2  # A boolean or an integer that comes from such a decision.


@dataclass(frozen=True)
class _Dependence(Flow[_Fact]):
    """What depends on the active inputs, through integers and booleans too.

    The decisions that reach an inexact value collect in `found`.
    """

    found: list[JaxprEqn] = field(default_factory=list)

    def follows(self, variable: Any) -> bool:
        return True

    def computed(self, eqn: JaxprEqn, operands: _Fact) -> _Fact:
        return _Fact.DECIDED if operands and _decides(eqn) else super().computed(eqn, operands)

    def _results(self, eqn: JaxprEqn, operands: list[_Fact]) -> list[_Fact]:
        before, structure = len(self.found), compat.structure(eqn)
        # Their derivatives are not those of their code.
        if isinstance(structure, CustomVjp | LinearSolve):
            return [_Fact.ACTIVE] * len(eqn.outvars)
        facts = super()._results(eqn, operands)
        if eqn.primitive in RULES and RULES[eqn.primitive].is_active(eqn):
            # Not its request or its status.
            return [_Fact(has_derivative(variable)) for variable in eqn.outvars]
        inexact = [fact for fact, variable in zip(facts, eqn.outvars) if has_derivative(variable)]
        if isinstance(structure, While) and any(inexact):
            if self.outputs(structure.test, operands[: structure.test_consts] + facts)[0]:
                self.found.append(eqn)
        elif _Fact.DECIDED in inexact:
            self.found.append(eqn)
        elif isinstance(structure, PlainCall) and compat.is_of_jax(structure.body):
            # The lines inside are not the user's.
            self.found[before:] = [eqn] * (len(self.found) > before)
            facts = [_Fact.DECIDED] if any(facts) and eqn.params.get("name") == "isclose" else facts
        return [
            min(fact, _Fact.ACTIVE) if has_derivative(v) else fact
            for fact, v in zip(facts, eqn.outvars)
        ]


def _decides(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name not in _COMPARISONS or eqn.invars[0] is eqn.invars[1]:
        return name in ("reduce_or", "reduce_and")
    return not getattr(eqn.outvars[0].aval, "shape", ()) or _is_a_tolerance(eqn)


def _is_a_tolerance(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in _COMPARISONS:
        return eqn.params.get("name") == "isclose"
    bounds = (abs(atom.val) for atom in eqn.invars if isinstance(atom, Literal))
    return any(0 < x <= _WIDEST_TOLERANCE for x in bounds)


def has_a_tolerance(program: Program) -> bool:
    return any(map(_is_a_tolerance, equations(program)))


def first_shortcut(program: Program, active: Sequence[bool]) -> JaxprEqn | None:
    return next(iter(_shortcuts(program, active)), None)


def ends_a_while_loop(program: Program, active: Sequence[bool]) -> bool:
    """Return whether the active inputs decide when one of the user's while loops ends."""
    return any(isinstance(compat.structure(eqn), While) for eqn in _shortcuts(program, active))


def has_a_shortcut_in_a_loop(program: Program, active: Sequence[bool]) -> bool:
    """Return whether a shortcut may end a solver, which spoils the derivatives nearby too."""
    return bool(_loops_with_shortcuts(program, active))


def _loops_with_shortcuts(program: Program, active: Sequence[bool]) -> set[int]:
    """Return the identities of the loops that are shortcuts, or have one inside."""
    found = set(map(id, _shortcuts(program, active)))

    def has_one(loop: JaxprEqn) -> bool:
        inside = (eqn for body in compat.sub_programs(loop) for eqn in equations(body))
        return not found.isdisjoint(map(id, (loop, *inside)))

    loops = (eqn for eqn in equations(program) if isinstance(compat.structure(eqn), While | Scan))
    return {id(loop) for loop in loops if has_one(loop)}


def _shortcuts(
    program: Program, active: Sequence[bool], kind: type[_Dependence] = _Dependence
) -> list[JaxprEqn]:
    dependence = kind(
        passive=_Fact.PASSIVE, join=max, communicated=lambda eqn, operands: _Fact.ACTIVE
    )
    dependence.variables(program, list(map(_Fact, active)))
    return dependence.found


def holds_values_fixed(program: Program, active: Sequence[bool]) -> bool:
    """Return whether the user's `stop_gradient` reaches a result or a message.

    Differences are then not the derivative.
    """
    sent = list[_Fact]()

    def communicated(eqn: JaxprEqn, operands: _Fact) -> _Fact:
        sent.append(operands)
        return _Fact.ACTIVE

    holding = _Holding(passive=_Fact.PASSIVE, join=max, communicated=communicated)
    facts = holding.outputs(program, [*map(_Fact, active)])
    return _Fact.DECIDED in facts + sent


@dataclass(frozen=True)
class _Holding(Flow[_Fact]):
    """Here a value counts as decided if it depends on an active one that is held fixed."""

    # The identities of the loops that start from such a value, and of those that give one.
    starting: set[int] = field(default_factory=set)
    giving: set[int] = field(default_factory=set)

    def _results(self, eqn: JaxprEqn, operands: list[_Fact]) -> list[_Fact]:
        facts = super()._results(eqn, operands)
        match compat.structure(eqn):
            case While(_, consts, loop):
                initial = loop.split(operands[consts:])[1]
            case Scan() as scan:
                initial = scan.split(operands)[1]
            case _:
                return facts
        for loops, among in ((self.starting, initial), (self.giving, facts)):
            if _Fact.DECIDED in among:
                loops.add(id(eqn))
        return facts

    def computed(self, eqn: JaxprEqn, operands: _Fact) -> _Fact:
        is_held = operands and eqn.primitive.name == "stop_gradient" and not _is_only_a_shift(eqn)
        return _Fact.DECIDED if is_held else operands


@dataclass(frozen=True)
class _Unheld(_Dependence):
    """Here a decision counts only if it tests something that has a derivative."""

    def computed(self, eqn: JaxprEqn, operands: _Fact) -> _Fact:
        is_held = eqn.primitive.name == "stop_gradient"
        return _Fact.PASSIVE if is_held else super().computed(eqn, operands)


def may_be_released(program: Program, active: Sequence[bool]) -> bool:
    """Return whether the program's loops are sound if those of its `released` form are.

    That is not so for a solver that starts from a held value, or iterates with one: its derivative
    may converge only once that is released.
    """
    holding = _Holding(
        passive=_Fact.PASSIVE,
        join=max,
        communicated=lambda eqn, operands: max(operands, _Fact.ACTIVE),
    )
    holding.outputs(program, [*map(_Fact, active)])
    solvers = map(id, _shortcuts(program, active, _Unheld))
    starts_one = holding.starting & _loops_with_shortcuts(program, active)
    return not starts_one and holding.giving.isdisjoint(solvers)


def released(program: Program) -> Program:
    """Return the program without its `stop_gradient`, whose derivative differences can check."""
    return _Released().rewritten(program)


class _Released(Rewriter):
    keeps_checkpoints = True

    def equation(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        is_held = eqn.primitive.name == "stop_gradient"
        return operands if is_held else super().equation(eqn, operands)


def _is_only_a_shift(eqn: JaxprEqn) -> bool:
    """Return whether a `stop_gradient` is that of JAX's softmax or logsumexp, which cancels."""
    return compat.is_from_softmax(eqn)


def may_be_patched(program: Program) -> bool:
    """Return whether the program both compares floats and divides by a variable.

    A patched formula, such as `where(x == 0, 1, sin(x) / x)`, does both. One may also be patched
    where it gives NaN.
    """
    return has_a_test(program) and divides(program)


def has_a_test(program: Program) -> bool:
    return any(map(_compares_floats, equations(program))) or _looks_for_nans(program)


def divides(program: Program) -> bool:
    """Return whether the program or its derivative divides by something that may cancel."""
    eqns = list(equations(program))
    differences = {id(eqn.outvars[0]) for eqn in eqns if eqn.primitive.name == "sub"}
    roots = (eqn for eqn in eqns if eqn.primitive.name == "sqrt")
    return any(map(_divides, eqns)) or any(id(eqn.invars[0]) in differences for eqn in roots)


def _looks_for_nans(program: Program) -> bool:
    """Return whether the user's code does, and not just a function such as `logaddexp`."""
    for eqn in program.jaxpr.eqns:
        name = eqn.primitive.name
        if name == "is_finite" or (name in _COMPARISONS and has_derivative(eqn.invars[0])):
            if not compat.is_from_softmax(eqn):
                return True
        elif not compat.library_function(eqn) and any(
            map(_looks_for_nans, compat.sub_programs(eqn))
        ):
            return True
    return False


def _compares_floats(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in _COMPARISONS:
        return eqn.primitive.name == "sign" and has_derivative(eqn.invars[0])
    a, b = eqn.invars
    return has_derivative(a) and a is not b


def _divides(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "div":
        return not isinstance(eqn.invars[1], Literal)
    return eqn.primitive.name in ("pow", "rsqrt", "acos", "acosh") or eqn.params.get("y", 0) < 0
