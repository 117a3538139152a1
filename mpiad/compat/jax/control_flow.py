"""Reading the equations that hold programs, whose parameters differ between JAX's versions."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from mpiad.compat.jax.ordering import ORDERED
from mpiad.compat.jax.programs import Program, bind, closed, is_of_jax, shape_of, trace
from mpiad.typing import PyTree

T = TypeVar("T")

# By primitive, the parameter that has the function which it calls.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "mpiad_objective": "body",
    "mpiad_linear": "body",
}
# Likewise for calls that have derivative or batching rules of their own.
_CUSTOMISED = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
    "composite": "jaxpr",
    "mpiad_solve": "program",
    "mpiad_wide": "program",
}
# From jax 0.12 on these functions have rules of their own, which would hide a zero weight and a
# root of zero from the passes.
_BETTER_AS_CODE = ("hypot", "logsumexp")
# The primitives whose programs JAX differentiates as they are.
_WITH_BODIES = {*_CALLS, "cond", "custom_linear_solve", "scan", "while"}

_communicating_rules: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


class PlainCall(NamedTuple):
    """A call that may be inlined, such as that of a jitted function."""

    body: Program


class Scan(NamedTuple):
    """A loop whose operands are so many constants, so many carries, and the scanned arrays."""

    body: Program
    consts: int
    carries: int
    length: int
    reverse: bool
    unroll: int

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Divide a list with an item for each operand into those three parts."""
        end = self.consts + self.carries
        return (
            list(operands[: self.consts]),
            list(operands[self.consts : end]),
            list(operands[end:]),
        )


class Cond(NamedTuple):
    """A choice among branches, by the first operand."""

    branches: tuple[Program, ...]


class While(NamedTuple):
    """A loop that runs for as long as its test holds."""

    test: Program
    test_consts: int
    loop: Scan  # The body, which takes the operands that follow the test's constants.

    @property
    def is_batched(self) -> bool:
        """Whether the test gives a flag for each member of a `jax.vmap`.

        Members that are done keep their values while the others go on.
        """
        return bool(self.test.out_avals[0].shape)


class CustomVjp(NamedTuple):
    """A function with a reverse rule of its own, where the function or the rule communicates."""

    body: Program
    consts: int  # The leading operands, which it closes over.


class System(NamedTuple):
    """The operator and the solver of a linear system.

    Each program takes the operands at its `consts`, and then a vector's leaves.
    """

    operator: Program
    operator_consts: range
    solver: Program
    solver_consts: range


class LinearSolve(NamedTuple):
    """A `lax.custom_linear_solve` that communicates.

    Its results are the solution's leaves, and then other data.
    """

    system: System
    transposed: System | None
    rhs: range  # Among the operands.

    def operator_inputs(self, operands: Sequence[T], vector: Sequence[T]) -> list[T]:
        return [
            *(operands[position] for position in self.system.operator_consts),
            *vector[: len(self.rhs)],
        ]


def structure(
    eqn: core.JaxprEqn,
) -> PlainCall | Scan | Cond | While | CustomVjp | LinearSolve | None:
    """The control flow that an equation stands for."""
    name, params = eqn.primitive.name, eqn.params
    if name.startswith("vjp_node["):  # In a program that is to be transposed, after jax 0.10.
        name = name.removeprefix("vjp_node[").removesuffix("]")
    if name == "while":
        loop = Scan(params["body_jaxpr"], params["body_nconsts"], len(eqn.outvars), 0, False, 1)
        return While(params["cond_jaxpr"], params["cond_nconsts"], loop)
    if name == "custom_vjp_call" and (ORDERED in eqn.effects or _rules_communicate(eqn)):
        return CustomVjp(closed(params["call_jaxpr"]), params["num_consts"])
    if name == "custom_linear_solve" and ORDERED in eqn.effects:
        return _linear_solve(params["jaxprs"], params["const_lengths"], len(eqn.invars))
    if name == "mpiad_solve":
        return params["solve"]
    if name in _CALLS and not library_function(eqn):
        return PlainCall(closed(params[_CALLS[name]]))
    if name == "custom_jvp_call":
        body = closed(params["call_jaxpr"])
        return PlainCall(body) if _name_in_jax(body) in _BETTER_AS_CODE else None
    if name == "cond":
        return Cond(tuple(params["branches"]))
    if name == "scan":
        if "ft_in" in params:
            consts, carries = map(len, params["ft_in"].unpack()[:2])
        else:
            consts, carries = params["num_consts"], params["num_carry"]
        return Scan(
            params["jaxpr"], consts, carries, params["length"], params["reverse"], params["unroll"]
        )
    return None


def inlined(eqn: core.JaxprEqn) -> tuple[Program, Sequence[int]] | None:
    """A program that computes the equation's results, and the positions of its operands."""
    name, params = eqn.primitive.name, eqn.params
    if name == "custom_linear_solve":
        system, _, rhs = _linear_solve(params["jaxprs"], params["const_lengths"], len(eqn.invars))
        return system.solver, [*system.solver_consts, *rhs]
    if name == "call_hi_primitive":  # After jax 0.10, some of its own functions are such.
        expand = functools.partial(eqn.primitive.to_lojax, **params)
        program, _ = trace(expand, *(shape_of(atom.aval) for atom in eqn.invars))
        return program, range(len(eqn.invars))
    key = _CALLS.get(name) or _CUSTOMISED.get(name)
    return (closed(params[key]), range(len(eqn.invars))) if key else None


def sub_programs(eqn: core.JaxprEqn) -> Iterator[Program]:
    """Every program among the equation's parameters."""
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | Program):
                yield closed(item)


def bodies(eqn: core.JaxprEqn) -> Iterator[Program]:
    """The programs of a call, a loop, a branch or a linear solve."""
    return sub_programs(eqn) if eqn.primitive.name in _WITH_BODIES else iter(())


def with_bodies(eqn: core.JaxprEqn, change: Callable[[Program], Program]) -> core.JaxprEqn:
    """The equation with each of its programs changed to one of the same type.

    `change` must not add constants to a jaxpr that was not closed.
    """

    def changed(value: Any) -> Any:
        if isinstance(value, Program):
            return change(value)
        if isinstance(value, core.Jaxpr):
            return change(closed(value)).jaxpr
        if isinstance(value, tuple) and any(isinstance(item, Program) for item in value):
            return getattr(value, "_make", tuple)(map(changed, value))
        return value

    return eqn.replace(params={name: changed(value) for name, value in eqn.params.items()})


def library_function(eqn: core.JaxprEqn) -> tuple[str, Program] | None:
    """The name and the body of a function of JAX's that has a rule of its own, or needs one.

    A call of such a function is one operation, which no pass inlines. None for other equations.
    """
    name, params = eqn.primitive.name, eqn.params
    if name != "custom_jvp_call" and (name != "jit" or params["name"] != "sinc"):
        return None
    (body,) = sub_programs(eqn)
    known = _name_in_jax(body) if len(eqn.outvars) == 1 else None
    return (known, body) if known else None


def own_custom_rules(program: Program) -> Iterator[bool]:
    """For each custom derivative that is not JAX's, whether its function closes over a tracer."""
    for eqn in program.jaxpr.eqns:
        inner = list(sub_programs(eqn))
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") and not is_of_jax(inner[0]):
            yield eqn.params["num_consts"] > 0
        for body in inner:
            yield from own_custom_rules(body)


def _name_in_jax(body: Program) -> str | None:
    if not is_of_jax(body):
        return None
    return body.jaxpr.debug_info.func_name.removeprefix("_").removesuffix("_impl")


def _linear_solve(programs: Any, lengths: Sequence[int], operands: int) -> LinearSolve:
    matvec, vecmat, solve, transpose_solve = (
        range(sum(lengths[:n]), sum(lengths[: n + 1])) for n in range(4)
    )
    transposed = programs.transpose_solve and System(
        programs.vecmat, vecmat, programs.transpose_solve, transpose_solve
    )
    return LinearSolve(
        System(programs.matvec, matvec, programs.solve, solve),
        transposed,
        range(sum(lengths), operands),
    )


def _rules_communicate(eqn: core.JaxprEqn) -> bool:
    """Whether the rules of a `jax.custom_vjp` communicate.

    Its effects are only those of its body, so the rules have to be traced.
    """
    key = eqn.params["out_trees"]
    if key not in _communicating_rules:
        rules = traced_rules(eqn)
        _communicating_rules[key] = rules is not None and ORDERED in rules.effects
    return _communicating_rules[key]


def traced_rules(eqn: core.JaxprEqn) -> Program | None:
    """What the rules of a `jax.custom_jvp` or a `jax.custom_vjp` compute in reverse mode.

    None for other equations.
    """
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    moving = [
        n >= eqn.params["num_consts"] and _is_inexact(atom) for n, atom in enumerate(eqn.invars)
    ]

    def both_ways(operands: list[jax.Array], bars: list[jax.Array]) -> PyTree:
        results, pullback = pulled_back(eqn, operands, moving)
        return results, pullback(bars)

    bars = [shape_of(variable.aval) for variable in eqn.outvars if _is_inexact(variable)]
    try:
        return trace(both_ways, [shape_of(atom.aval) for atom in eqn.invars], bars)[0]
    except Exception:
        return None  # The rules may never be needed. If they are, they fail again then.


def pulled_back(
    eqn: core.JaxprEqn, operands: Sequence[Any], moving: Sequence[bool]
) -> tuple[list[Any], Any]:
    """The equation's results, and JAX's pullback.

    The pullback takes the cotangents of the inexact results. It gives a list with an item for each
    operand, which is None if that is not `moving`.
    """

    def apply(given: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bind(eqn, [operand if x is None else x for x, operand in zip(given, operands)])
        inexact = [x for x, variable in zip(results, eqn.outvars) if _is_inexact(variable)]
        return inexact, results

    _, pullback, results = jax.vjp(
        apply, [x if flag else None for x, flag in zip(operands, moving)], has_aux=True
    )
    return results, pullback


def _is_inexact(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))
