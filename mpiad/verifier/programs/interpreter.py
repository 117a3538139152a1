"""Running a jaxpr that communicates, one MPI call at a time. The stretches in between are compiled.

Any value may be `UNKNOWN`. Then nothing is computed from it, and a call that depends on it cannot
be checked.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from mpiad import compat, transform
from mpiad.compat import Call, Cond, CustomVjp, LinearSolve, Program, Scan, While
from mpiad.errors import Site, user_site
from mpiad.rules import RULES, is_key
from mpiad.transform.analysis.dataflow import equations

UNKNOWN: Any = type("Unknown", (), {})()

_STRETCHES_KEPT = 1024


class _Stretch(NamedTuple):
    """Equations that do not communicate."""

    eqns: Sequence[JaxprEqn]
    invars: list[Any]
    outvars: list[Any]
    compiled: Callable[[], Callable[..., list[Any]]]


_plans: weakref.WeakKeyDictionary[Any, list[_Stretch | JaxprEqn]] = weakref.WeakKeyDictionary()


class Interpreter:
    def __init__(
        self,
        call: Callable[..., Sequence[Any]],
        give_up: Callable[[Site, str], NoReturn] | None = None,
    ) -> None:
        """`call` makes an MPI call.

        With `give_up` the program is only read: what arrives is unknown.
        """
        self._call, self._give_up = call, give_up

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        jaxpr = program.jaxpr
        if jaxpr not in _plans:
            _plans[jaxpr] = _planned(jaxpr)
        given = zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True)
        values = {variable: _typed(value, variable.aval) for variable, value in given}
        for item in _plans[jaxpr]:
            if isinstance(item, _Stretch) and not self._give_up:
                values.update(zip(item.outvars, item.compiled()(*_read(values, item.invars))))
                continue
            for eqn in item.eqns if isinstance(item, _Stretch) else [item]:
                values.update(zip(eqn.outvars, self._results(eqn, _read(values, eqn.invars))))
        return _read(values, jaxpr.outvars)

    def _results(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive in RULES:
            return self._communicate(eqn, operands)
        unknown, communicates = [UNKNOWN] * len(eqn.outvars), compat.ORDERED in eqn.effects
        is_known = not any(operand is UNKNOWN for operand in operands)
        if is_known and (
            not eqn.effects or (eqn.primitive.name == "mpiad_objective" and not self._give_up)
        ):
            return compat.bind(eqn, operands)
        match compat.structure(eqn):
            case Call(body) | CustomVjp(body):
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
                return self.run(
                    system.solver, [operands[place] for place in (*system.solver_consts, *rhs)]
                )
        callback = compat.callback_of(eqn)
        if not self._give_up:
            return callback(*map(jnp.asarray, operands)) if callback else compat.bind(eqn, operands)
        if communicates and (not callback or not compat.module_of(callback).startswith("mpiad.")):
            self._give_up(_first_site(eqn), "whether the program communicates")
        return unknown

    def _communicate(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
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
        xs, order = (
            [x if x is UNKNOWN or is_key(x) else np.asarray(x) for x in xs],
            -1 if scan.reverse else 1,
        )
        rows = []
        for index in range(scan.length)[::order]:
            results = self.run(
                scan.body, [*consts, *carries, *(x if x is UNKNOWN else x[index] for x in xs)]
            )
            carries, row = results[: scan.carries], results[scan.carries :]
            rows.append(row)
        avals = scan.body.out_avals[scan.carries :]
        return carries + [
            _stacked([row[place] for row in rows[::order]], aval)
            for place, aval in enumerate(avals)
        ]

    def _while(self, eqn: JaxprEqn, loop: While, operands: list[Any]) -> list[Any]:
        consts, carries, _ = loop.loop.split(operands[loop.test_consts :])
        while (
            goes_on := self.run(loop.test, [*operands[: loop.test_consts], *carries])[0]
        ) is not UNKNOWN:
            if not goes_on:
                return carries
            carries = self.run(loop.loop.body, [*consts, *carries])
        assert self._give_up
        self._give_up(_first_site(eqn), "how often the loop runs")


def _read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [
        _typed(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom] for atom in atoms
    ]


def _typed(value: Any, aval: Any) -> Any:
    """JAX would give one of Python's numbers its default dtype."""
    return (
        value if value is UNKNOWN or isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
    )


def _stacked(items: list[Any], aval: Any) -> Any:
    if any(item is UNKNOWN for item in items):
        return UNKNOWN
    if not items:
        return jnp.zeros((0, *aval.shape), aval.dtype)
    return jnp.stack(items) if is_key(items[0]) else np.array(items, aval.dtype)


def _first_site(eqn: JaxprEqn) -> Site:
    inner = (found for program in compat.sub_programs(eqn) for found in equations(program))
    return next((found.params["site"] for found in inner if found.primitive in RULES), user_site())


def _planned(jaxpr: Any) -> list[_Stretch | JaxprEqn]:
    plan: list[_Stretch | JaxprEqn] = []
    needed = set(_variables(jaxpr.outvars))
    for communicates, group in itertools.groupby(
        reversed(jaxpr.eqns), lambda eqn: compat.ORDERED in eqn.effects
    ):
        eqns = list(group)
        made = {variable: None for eqn in eqns for variable in eqn.outvars}
        used = {variable: None for eqn in eqns for variable in _variables(eqn.invars)}
        invars, outvars = [v for v in used if v not in made], [v for v in made if v in needed]
        compiled = functools.cache(functools.partial(_compiled, eqns[::-1], invars, outvars))
        plan += eqns if communicates else [_Stretch(eqns[::-1], invars, outvars, compiled)]
        needed |= used.keys()
    return plan[::-1]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _compiled(
    eqns: Sequence[JaxprEqn], invars: list[Any], outvars: list[Any]
) -> Callable[..., list[Any]]:
    """Most stretches are the same on all ranks, and share an executable."""

    def stretch(*args: Any) -> list[Any]:
        values = dict(zip(invars, args))
        for eqn in eqns:
            values.update(zip(eqn.outvars, compat.bind(eqn, _read(values, eqn.invars))))
        return _read(values, outvars)

    traced, _ = compat.trace(stretch, *(compat.shape_of(variable.aval) for variable in invars))
    program = compat.with_consts_as_inputs(traced)
    shelf = _shelf((transform.fingerprint(program), jax.enable_x64.value))
    shelf += [] if shelf else [jax.jit(functools.partial(compat.run, program))]
    return lambda *args: shelf[0](*args, *traced.consts)


@functools.lru_cache(maxsize=_STRETCHES_KEPT)
def _shelf(key: Hashable) -> list[Any]:
    return []
