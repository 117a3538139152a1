"""Running a jaxpr that communicates, one MPI call at a time.

The equations between two calls are compiled together. Control flow that communicates is run here,
in Python, so that its calls reach the model one by one.

A program can also be only *read*. Then its inexact inputs and what messages bring are `UNKNOWN`.
Nothing is computed from an unknown value, and where a call depends on one, the reading gives up.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from mpiad import compat
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Program, Scan, While
from mpiad.errors import Site, user_site
from mpiad.rules import RULES, is_key
from mpiad.transform.analysis.dataflow import equations

UNKNOWN: Any = type("Unknown", (), {})()

_EXECUTABLES_KEPT = 1024


@dataclass
class _Computation:
    """Consecutive equations that do not communicate."""

    eqns: Sequence[JaxprEqn]
    invars: list[Var]
    outvars: list[Var]

    @functools.cached_property
    def compiled(self) -> Callable[..., list[Any]]:
        traced, _ = compat.trace(self._evaluate, *(compat.shape_of(v.aval) for v in self.invars))
        program = compat.with_consts_as_inputs(traced)
        executable = _executable(_Keyed(compat.fingerprint(program), jax.enable_x64.value, program))
        consts = traced.consts
        return lambda *args: executable(*args, *consts)

    def _evaluate(self, *args: jax.Array) -> list[Any]:
        values = dict(zip(self.invars, args))
        for eqn in self.eqns:
            values.update(zip(eqn.outvars, compat.bind(eqn, _read(values, eqn.invars))))
        return _read(values, self.outvars)


@dataclass(frozen=True)
class _Keyed:
    """A program that is equal to any other that compiles to the same."""

    fingerprint: Hashable
    is_x64: bool
    program: Program = field(compare=False)


@functools.lru_cache(maxsize=_EXECUTABLES_KEPT)
def _executable(keyed: _Keyed) -> Callable[..., list[Any]]:
    """Compile once for all ranks, since most computations are the same on each."""
    return jax.jit(functools.partial(compat.run, keyed.program))


_plans = weakref.WeakKeyDictionary[Jaxpr, list[_Computation | JaxprEqn]]()


class Interpreter:
    """Runs or reads programs.

    Args:
        call: Makes an MPI call, from the primitive's name, operands and parameters.
        give_up: If given, programs are only read. It is called with the line that cannot be
            checked, and with what is unknown there.
    """

    def __init__(
        self,
        call: Callable[..., Sequence[object]],
        give_up: Callable[[Site, str], NoReturn] | None = None,
    ) -> None:
        self._call = call
        self._give_up = give_up

    def run(self, program: Program, args: Sequence[object]) -> list[Any]:
        jaxpr = program.jaxpr
        if jaxpr not in _plans:
            _plans[jaxpr] = _planned(jaxpr)
        given = zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True)
        values = {variable: _typed(value, variable.aval) for variable, value in given}
        for item in _plans[jaxpr]:
            if isinstance(item, _Computation) and not self._give_up:
                values.update(zip(item.outvars, item.compiled(*_read(values, item.invars))))
                continue
            for eqn in item.eqns if isinstance(item, _Computation) else [item]:
                values.update(zip(eqn.outvars, self._results(eqn, _read(values, eqn.invars))))
        return _read(values, jaxpr.outvars)

    def _results(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[object]:
        if eqn.primitive in RULES:
            return self._communicate(eqn, operands)
        communicates = compat.ORDERED in eqn.effects
        is_known = not any(operand is UNKNOWN for operand in operands)
        runs_objective = eqn.primitive.name == "mpiad_objective" and not self._give_up
        if is_known and (not eqn.effects or runs_objective):
            return compat.bind(eqn, operands)
        match compat.structure(eqn):
            case PlainCall(body) | CustomVjp(body):
                return self.run(body, operands)
            case Cond(branches) if operands[0] is not UNKNOWN:
                return self.run(branches[int(operands[0])], operands[1:])
            case Scan() as scan if communicates:
                return self._scan(scan, operands)
            case While() as loop if communicates:
                return self._while(eqn, loop, operands)
            case LinearSolve() if "program" in eqn.params:
                # The transformer's own, which also checks the solution.
                return self.run(eqn.params["program"], operands)
            case LinearSolve(system, _, rhs):
                places = *system.solver_consts, *rhs
                return self.run(system.solver, [operands[place] for place in places])
        callback = compat.callback_of(eqn)
        if not self._give_up:
            return callback(*map(jnp.asarray, operands)) if callback else compat.bind(eqn, operands)
        if communicates and (not callback or not compat.module_of(callback).startswith("mpiad.")):
            self._give_up(_first_site(eqn), "whether the program communicates")
        return [UNKNOWN] * len(eqn.outvars)

    def _communicate(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[object]:
        rule = RULES[eqn.primitive]
        if self._give_up and not (rule.is_storage and operands[0] is not UNKNOWN):
            if rule.name == "require":
                return []
            if rule.data is not None:
                aval: Any = eqn.invars[1 + rule.data].aval
                operands[1 + rule.data] = np.zeros(aval.shape, aval.dtype)
            if any(operand is UNKNOWN for operand in operands):
                self._give_up(eqn.params["site"], "the peer, the tag or the request")
        results = list(self._call(rule.name, *operands, **eqn.params))
        return [UNKNOWN, *results[1:]] if self._give_up and rule.returns_data else results

    def _scan(self, scan: Scan, operands: list[Any]) -> list[Any]:
        consts, carries, xs = scan.split(operands)
        xs = [x if x is UNKNOWN or is_key(x) else np.asarray(x) for x in xs]
        order = -1 if scan.reverse else 1
        rows = []
        for index in range(scan.length)[::order]:
            sliced = [x if x is UNKNOWN else x[index] for x in xs]
            results = self.run(scan.body, [*consts, *carries, *sliced])
            carries = results[: scan.carries]
            rows.append(results[scan.carries :])
        avals = scan.body.out_avals[scan.carries :]
        return carries + [
            _stacked([row[place] for row in rows[::order]], aval)
            for place, aval in enumerate(avals)
        ]

    def _while(self, eqn: JaxprEqn, loop: While, operands: list[Any]) -> list[Any]:
        consts, carries, _ = loop.loop.split(operands[loop.test_consts :])
        test_consts = operands[: loop.test_consts]
        while (goes_on := self.run(loop.test, [*test_consts, *carries])[0]) is not UNKNOWN:
            if not goes_on:
                return carries
            carries = self.run(loop.loop.body, [*consts, *carries])
        assert self._give_up
        self._give_up(_first_site(eqn), "how often the loop runs")


def _read(values: Mapping[Var, object], atoms: Sequence[Var | Literal]) -> list[Any]:
    return [
        _typed(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom] for atom in atoms
    ]


def _typed(value: object, aval: Any) -> object:
    """The value in its variable's dtype. JAX would give one of Python's numbers the default one."""
    if value is UNKNOWN or isinstance(value, jax.Array):
        return value
    return np.asarray(value, aval.dtype)


def _stacked(items: list[Any], aval: Any) -> object:
    if any(item is UNKNOWN for item in items):
        return UNKNOWN
    if not items:
        return jnp.zeros((0, *aval.shape), aval.dtype)
    return jnp.stack(items) if is_key(items[0]) else np.array(items, aval.dtype)


def _first_site(eqn: JaxprEqn) -> Site:
    """The line of the first MPI call inside an equation."""
    inner = (found for program in compat.sub_programs(eqn) for found in equations(program))
    return next((found.params["site"] for found in inner if found.primitive in RULES), user_site())


def _planned(jaxpr: Jaxpr) -> list[_Computation | JaxprEqn]:
    """The equations that communicate, and between them the computations, in order."""
    plan: list[_Computation | JaxprEqn] = []
    needed = set(_variables(jaxpr.outvars))
    groups = itertools.groupby(reversed(jaxpr.eqns), lambda eqn: compat.ORDERED in eqn.effects)
    for communicates, group in groups:
        eqns = list(group)
        made = dict.fromkeys(variable for eqn in eqns for variable in eqn.outvars)
        used = dict.fromkeys(variable for eqn in eqns for variable in _variables(eqn.invars))
        if communicates:
            plan += eqns
        else:
            invars = [variable for variable in used if variable not in made]
            outvars = [variable for variable in made if variable in needed]
            plan.append(_Computation(eqns[::-1], invars, outvars))
        needed |= used.keys()
    return plan[::-1]


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
