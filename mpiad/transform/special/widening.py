"""A program that computes in half precision, as one that computes in single.

Half precision has too few digits for a limit or for differences, so those are taken of the wide
program. Its messages are wide too. An operation that depends on the bits, or that calls code which
cannot be traced, stays as it is. So does what is made from passive data in half precision, such as
random numbers.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import Program
from mpiad.transform.analysis.dataflow import equations, has_derivative
from mpiad.transform.rewriting import Rewriter

_SINGLE = np.dtype(np.float32)
_OF_BITS = {
    "bitcast_convert_type",
    "nextafter",
    "ffi_call",
    "call_hi_primitive",
    "custom_vmap_call",
    "remat_opt",
}


def wide_dtype(dtype: Any) -> Any:
    return (
        _SINGLE
        if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < _SINGLE.itemsize
        else dtype
    )


def widened(program: Program, inputs: Sequence[bool] | None = None) -> Program:
    """Its results are wide, and so are these of its `inputs`, or all."""
    atoms = (atom for eqn in equations(program) for atom in (*eqn.invars, *eqn.outvars))
    if not any(map(_is_narrow, (*program.jaxpr.invars, *atoms))):
        return program
    shapes = map(compat.shape_of, program.in_avals)
    flags = inputs or [True] * len(program.in_avals)
    given = [
        shape.update(dtype=wide_dtype(shape.dtype)) if flag else shape
        for shape, flag in zip(shapes, flags)
    ]
    return compat.trace(lambda *args: _run(program, args), *given)[0]


def _run(program: Program, args: Sequence[Any]) -> list[Any]:
    return _Widening().body(program, args)


class _Widening(Rewriter):
    def concrete(self, values: Sequence[Any]) -> list[Any]:
        return [
            _converted(x, wide_dtype(jax.typeof(x).dtype)) if _is_array(x) else x for x in values
        ]

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if _is_passive(eqn, operands):
            return compat.bind(eqn, operands)
        name, operands = eqn.primitive.name, self.concrete(operands)
        has_rules = name in ("custom_jvp_call", "custom_vjp_call")
        is_rule_collective = has_rules and (eqn.effects or compat.structure(eqn))
        if name in _OF_BITS or "callback" in eqn.params or is_rule_collective:
            return self.concrete(compat.bind(eqn, _narrowed(eqn, operands)))
        if has_rules and any(map(_is_narrow, (*eqn.invars, *eqn.outvars))):
            return _with_wide_rules(eqn, operands)
        if has_rules:
            return compat.bind(eqn, operands)
        params = {
            key: wide_dtype(x) if isinstance(x, np.dtype) else x for key, x in eqn.params.items()
        }
        return compat.bind(compat.with_bodies(eqn.replace(params=params), widened), operands)

    def _results(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "remat2" and not eqn.effects:  # Inlined, it would save no memory.
            (body,), options = (
                compat.sub_programs(eqn),
                {name: eqn.params[name] for name in ("policy", "prevent_cse")},
            )
            return list(jax.checkpoint(lambda *args: self.body(body, args), **options)(*operands))
        return super()._results(eqn, operands)


def _with_wide_rules(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """For a `jax.custom_jvp` or a `jax.custom_vjp`, whose rules have been traced for narrow
    operands.
    """
    (body,) = compat.sub_programs(eqn)
    shapes = [compat.shape_of(atom.aval) for atom in eqn.invars]
    moving = [
        n
        for n, atom in enumerate(eqn.invars)
        if n >= eqn.params["num_consts"] and has_derivative(atom)
    ]
    inexact = [n for n, variable in enumerate(eqn.outvars) if has_derivative(variable)]

    function: Any

    def of_moving(args: Sequence[Any]) -> Any:
        def call(*given: Any) -> list[Any]:
            changed = dict(zip(moving, given))
            results = compat.bind(eqn, [changed.get(n, x) for n, x in enumerate(args)])
            return [results[n] for n in inexact]

        return call, [args[n] for n in moving]

    def pushed(args: list[Any], dots: list[Any]) -> Any:
        call, primals = of_moving(args)
        return jax.jvp(call, primals, dots)[1]

    def pulled(args: list[Any], bars: list[Any]) -> Any:
        call, primals = of_moving(args)
        return jax.vjp(call, *primals)[1](bars)

    def tangents(args: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        rule, _ = compat.trace(pushed, shapes, [shapes[n] for n in moving])
        found = dict(zip(inexact, _run(rule, [*args, *(dots[n] for n in moving)])))
        results = list(function(*args))
        return results, [
            found.get(n, np.zeros(jnp.shape(y), jax.dtypes.float0)) for n, y in enumerate(results)
        ]

    def cotangents(args: Sequence[Any], bars: Sequence[Any]) -> tuple[Any, ...]:
        rule, _ = compat.trace(
            pulled, shapes, [compat.shape_of(eqn.outvars[n].aval) for n in inexact]
        )
        found = dict(zip(moving, _run(rule, [*args, *(bars[n] for n in inexact)])))
        return tuple(map(found.get, range(len(args))))

    if eqn.primitive.name == "custom_jvp_call":
        (function := jax.custom_jvp(lambda *args: _run(body, args))).defjvp(tangents)
    else:
        (function := jax.custom_vjp(lambda *args: _run(body, args))).defvjp(
            lambda *a: (function(*a), a), cotangents
        )
    return list(function(*operands))


def _is_passive(eqn: JaxprEqn, operands: Sequence[Any]) -> bool:
    """Active values are wide. A message has to be wide on all ranks, whatever it holds."""
    floats = [
        x
        for atom, x in zip(eqn.invars, operands)
        if has_derivative(atom) and type(atom) is not Literal
    ]
    are_narrow = all(wide_dtype(jax.typeof(x).dtype) != jax.typeof(x).dtype for x in floats)
    return are_narrow and not eqn.effects and not list(compat.sub_programs(eqn))


def _narrowed(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    variables: Sequence[Any] = eqn.invars
    return [
        _converted(x, atom.aval.dtype) if _is_narrow(atom) else x
        for x, atom in zip(operands, variables)
    ]


def _converted(x: Any, dtype: Any) -> Any:
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)


def _is_array(x: Any) -> bool:
    return hasattr(jax.typeof(x), "dtype")


def _is_narrow(atom: Any) -> bool:
    return has_derivative(atom) and wide_dtype(atom.aval.dtype) != atom.aval.dtype
