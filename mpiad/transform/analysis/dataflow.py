"""Walking a jaxpr through its calls, loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mpiad import compat
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Program, Scan, While
from mpiad.rules import RULES, Communicator, is_differentiable
from mpiad.typing import Array

T = TypeVar("T")
Atom: TypeAlias = Var | Literal  # An operand of an equation.
Derivative: TypeAlias = Array | None  # A tangent or a cotangent, or None where none arrives.


def equations(program: Program) -> Iterator[JaxprEqn]:
    """All equations, at any depth."""
    for eqn in program.jaxpr.eqns:
        yield eqn
        for inner in compat.sub_programs(eqn):
            yield from equations(inner)


def communicators(program: Program) -> list[Communicator]:
    """The communicators that an adjoint needs, and those on which the program has a barrier.

    With a barrier, users can help to tell communicators apart.
    """
    calls = [(eqn, RULES[eqn.primitive]) for eqn in equations(program) if eqn.primitive in RULES]
    used = (eqn.params["comm"] for eqn, rule in calls if rule.is_active(eqn) or _is_barrier(eqn))
    return list(dict.fromkeys(used))


def _is_barrier(eqn: JaxprEqn) -> bool:
    return "collective" in eqn.params and not eqn.params["collective"].row.moves_data


def shares_result(eqn: JaxprEqn) -> bool:
    """Whether an MPI call gives all its ranks the same result."""
    return "collective" in eqn.params and eqn.params["collective"].row.shares_result


def coarsest_epsilon(program: Program) -> float:
    """The rounding error of the least precise dtype that the program computes in."""
    results: Iterator[Any] = (variable for eqn in equations(program) for variable in eqn.outvars)
    dtypes = {variable.aval.dtype for variable in results if has_derivative(variable)}
    return max(float(jnp.finfo(dtype).eps) for dtype in (*dtypes, np.float64))


def largest_array(eqn: JaxprEqn) -> int:
    """The number of elements in the largest of an equation's operands and results."""
    return max((getattr(atom.aval, "size", 0) for atom in (*eqn.invars, *eqn.outvars)), default=0)


def has_derivative(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and is_differentiable(atom.aval.dtype)


@dataclass(frozen=True)
class Flow(Generic[T]):
    """An analysis that carries a fact about each value forward, as a derivative could travel.

    The facts about an equation's operands are joined, and the methods below say what follows for
    its results. A loop's body is visited until the facts about its carries stop changing, so `join`
    must be monotone and have no endless chain.
    """

    passive: T  # The fact about a value that no derivative reaches.
    join: Callable[[T, T], T]
    # The fact about the result of an active MPI call, given the joined fact about its operands.
    communicated: Callable[[JaxprEqn, T], T]

    def follows(self, variable: Var) -> bool:
        """Whether facts are kept for this variable. Any other is passive."""
        return has_derivative(variable)

    def constant(self, value: Array) -> T:
        return self.passive

    def computed(self, eqn: JaxprEqn, operands: T) -> T:
        """The fact about the results of a local equation."""
        return self.passive if eqn.primitive.name == "stop_gradient" else operands

    def customised(self, fact: T) -> T:
        """The fact about a result of a `custom_vjp` function, given what its body says."""
        return fact

    def solved(self, solve: LinearSolve, operands: list[T]) -> T:
        """The fact about the solution of a linear system.

        It follows from the system alone, whatever the solver does.
        """
        fact = reduce(self.join, (operands[position] for position in solve.rhs), self.passive)
        while True:
            inputs = solve.operator_inputs(operands, [fact] * len(solve.rhs))
            joined = reduce(self.join, self.outputs(solve.system.operator, inputs), fact)
            if joined == fact:
                return fact
            fact = joined

    def repeated(self, eqn: JaxprEqn, fact: T, operands: list[T]) -> T:
        """The fact about a result of a while loop, whose test may look at any operand."""
        return fact

    def variables(self, program: Program, inputs: Sequence[T]) -> Callable[[Atom], T]:
        """Analyse a program, and return a function that gives the fact about each atom."""
        facts = dict(zip(program.jaxpr.invars, inputs))
        facts |= zip(program.jaxpr.constvars, map(self.constant, program.consts))

        def read(atom: Atom) -> T:
            if isinstance(atom, Literal):
                return self.constant(atom.val)
            return facts.get(atom, self.passive)

        for eqn in program.jaxpr.eqns:
            results = self._results(eqn, [read(atom) for atom in eqn.invars])
            for variable, fact in zip(eqn.outvars, results):
                if self.follows(variable):
                    facts[variable] = fact
        return read

    def outputs(self, program: Program, inputs: Sequence[T]) -> list[T]:
        return list(map(self.variables(program, inputs), program.jaxpr.outvars))

    def loop_inputs(self, scan: Scan, operands: Sequence[T]) -> list[T]:
        """What holds of the body's inputs in every iteration."""
        consts, carries, xs = scan.split(operands)
        while True:
            joined = list(map(self.join, carries, self.outputs(scan.body, consts + carries + xs)))
            if joined == carries:
                return consts + carries + xs
            carries = joined

    def _results(self, eqn: JaxprEqn, operands: list[T]) -> list[T]:
        match compat.structure(eqn):
            case PlainCall(body):
                return self.outputs(body, operands)
            case CustomVjp(body):
                return [self.customised(fact) for fact in self.outputs(body, operands)]
            case LinearSolve() as solve:
                inputs = [
                    operands[position] for position in (*solve.system.solver_consts, *solve.rhs)
                ]
                others = self.outputs(solve.system.solver, inputs)[len(solve.rhs) :]
                return [self.solved(solve, operands)] * len(solve.rhs) + others
            case While(_, consts, loop):
                carries = loop.split(self.loop_inputs(loop, operands[consts:]))[1]
                return [self.repeated(eqn, fact, operands) for fact in carries]
            case Cond(branches):
                by_branch = [self.outputs(branch, operands[1:]) for branch in branches]
                return [reduce(self.join, facts, operands[0]) for facts in zip(*by_branch)]
            case Scan() as scan:
                results = self.outputs(scan.body, self.loop_inputs(scan, operands))
                return results if scan.length else scan.split(operands)[1] + results[scan.carries :]
        fact = reduce(self.join, operands, self.passive)
        rule = RULES.get(eqn.primitive)
        is_message = rule and rule.is_active(eqn)
        result = self.communicated(eqn, fact) if is_message else self.computed(eqn, fact)
        return [result] * len(eqn.outvars)
