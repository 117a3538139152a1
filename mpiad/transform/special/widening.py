"""A program that computes in half precision, as one that computes in single.

Half precision has too few digits for a limit or for differences, so those are taken of the wide
program. Its messages are wide too. An operation that depends on the bits, or that calls code which
cannot be traced, stays as it is. So does what is made from passive data in half precision, such as
random numbers.
"""

from collections.abc import Callable, Sequence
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
from mpiad.typing import PyTree

_SINGLE = np.dtype(np.float32)
_OF_BITS = {"bitcast_convert_type", "nextafter"}
_OPAQUE = {"ffi_call", "call_hi_primitive", "custom_vmap_call", "remat_opt"}

_Arrays = Sequence[jax.Array]


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """Return single precision for a narrower float, and any other type as it is."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return _SINGLE if is_float and jnp.dtype(dtype).itemsize < _SINGLE.itemsize else dtype


def widened(program: Program, inputs: Sequence[bool] | None = None) -> Program:
    """Return the wide program. Its results are wide, and so are these of its `inputs`, or all."""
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


def _run(program: Program, args: _Arrays) -> list[jax.Array]:
    return _SinglePrecision().body(program, args)


class _SinglePrecision(Rewriter):
    keeps_checkpoints = True

    def concrete(self, values: _Arrays) -> list[jax.Array]:
        return [
            _converted(x, wide_dtype(jax.typeof(x).dtype)) if _is_array(x) else x for x in values
        ]

    def equation(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        if _is_passive(eqn, operands):
            return compat.bind(eqn, operands)
        name = eqn.primitive.name
        operands = self.concrete(operands)
        has_rules = name in ("custom_jvp_call", "custom_vjp_call")
        is_rule_collective = has_rules and (eqn.effects or compat.structure(eqn))
        if name in _OF_BITS | _OPAQUE or "callback" in eqn.params or is_rule_collective:
            return self.concrete(compat.bind(eqn, _narrowed(eqn, operands)))
        if has_rules and any(map(_is_narrow, (*eqn.invars, *eqn.outvars))):
            return _with_wide_rules(eqn, operands)
        if has_rules:
            return compat.bind(eqn, operands)
        params = {
            key: wide_dtype(x) if isinstance(x, np.dtype) else x for key, x in eqn.params.items()
        }
        return compat.bind(compat.with_bodies(eqn.replace(params=params), widened), operands)


def _with_wide_rules(eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    """Bind a `jax.custom_jvp` or a `jax.custom_vjp` whose rules were traced for narrow operands."""
    (body,) = compat.sub_programs(eqn)
    shapes = [compat.shape_of(atom.aval) for atom in eqn.invars]
    moving = [
        n
        for n, atom in enumerate(eqn.invars)
        if n >= eqn.params["num_consts"] and has_derivative(atom)
    ]
    inexact = [n for n, variable in enumerate(eqn.outvars) if has_derivative(variable)]

    function: jax.custom_jvp[list[jax.Array]] | jax.custom_vjp[list[jax.Array]]

    def of_moving(args: _Arrays) -> tuple[Callable[..., list[jax.Array]], list[jax.Array]]:
        def call(*given: jax.Array) -> list[jax.Array]:
            changed = dict(zip(moving, given))
            results = compat.bind(eqn, [changed.get(n, x) for n, x in enumerate(args)])
            return [results[n] for n in inexact]

        return call, [args[n] for n in moving]

    def pushed(args: list[jax.Array], dots: list[jax.Array]) -> PyTree:
        call, primals = of_moving(args)
        return jax.jvp(call, primals, dots)[1]

    def pulled(args: list[jax.Array], bars: list[jax.Array]) -> PyTree:
        call, primals = of_moving(args)
        return jax.vjp(call, *primals)[1](bars)

    def tangents(args: _Arrays, dots: _Arrays) -> tuple[list[jax.Array], list[Any]]:
        rule, _ = compat.trace(pushed, shapes, [shapes[n] for n in moving])
        found = dict(zip(inexact, _run(rule, [*args, *(dots[n] for n in moving)])))
        results = list(function(*args))
        return results, [
            found.get(n, np.zeros(jnp.shape(y), jax.dtypes.float0)) for n, y in enumerate(results)
        ]

    def cotangents(args: _Arrays, bars: _Arrays) -> tuple[jax.Array | None, ...]:
        rule, _ = compat.trace(
            pulled, shapes, [compat.shape_of(eqn.outvars[n].aval) for n in inexact]
        )
        found = dict(zip(moving, _run(rule, [*args, *(bars[n] for n in inexact)])))
        return tuple(map(found.get, range(len(args))))

    if eqn.primitive.name == "custom_jvp_call":
        function = jax.custom_jvp(lambda *args: _run(body, args))
        function.defjvp(tangents)
    else:
        function = jax.custom_vjp(lambda *args: _run(body, args))
        function.defvjp(lambda *args: (function(*args), args), cotangents)
    return list(function(*operands))


def _is_passive(eqn: JaxprEqn, operands: _Arrays) -> bool:
    """Return whether the equation stays narrow, because no active value reaches it.

    Active values are wide. A message has to be wide on all ranks, whatever it holds.
    """
    floats = [
        x
        for atom, x in zip(eqn.invars, operands)
        if has_derivative(atom) and type(atom) is not Literal
    ]
    are_narrow = all(wide_dtype(jax.typeof(x).dtype) != jax.typeof(x).dtype for x in floats)
    return are_narrow and not eqn.effects and not list(compat.sub_programs(eqn))


def _narrowed(eqn: JaxprEqn, operands: _Arrays) -> list[jax.Array]:
    return [
        _converted(x, compat.shape_of(atom.aval).dtype) if _is_narrow(atom) else x
        for x, atom in zip(operands, eqn.invars)
    ]


def _converted(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)


def _is_array(x: object) -> bool:
    return hasattr(jax.typeof(x), "dtype")


def _is_narrow(atom: Any) -> bool:
    return has_derivative(atom) and wide_dtype(atom.aval.dtype) != atom.aval.dtype
