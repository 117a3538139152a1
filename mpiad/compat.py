"""Everything that depends on JAX's version or on its internals."""

import functools
import inspect
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax._src import effects
from jax._src.interpreters.partial_eval import lower_jaxpr2
from jax.experimental import io_callback
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir, partial_eval

from mpiad.errors import Error, Site, located

Program = core.ClosedJaxpr

VERSIONS = jax.__version__, jaxlib.__version__

# XLA:CPU's options for the shortest compilation. The emitters that jax 0.10 can do without take
# most of its time.
FAST_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jaxlib.__version__.startswith("0.10."):
    FAST_COMPILE["xla_cpu_use_fusion_emitters"] = False

# The flag that lists the GPUs that JAX takes when its backend starts. CUDA still sees the others,
# which MPI may need.
VISIBLE_GPUS = "jax_cuda_visible_devices"

# The effect of an ordered `io_callback`, borrowed: it is the one public way to have XLA keep calls
# in order.
(ORDERED,) = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects


class _OrderedOnce(type(ORDERED)):  # type: ignore[misc]
    """Equal to `ORDERED`, so it has the same token.

    But JAX's AD keeps such a call, and allows it in a checkpoint.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(ORDERED))

    def __hash__(self) -> int:
        return hash(ORDERED)


ORDERED_ONCE = _OrderedOnce()
effects.remat_allowed_effects.add_type(_OrderedOnce)
effects.partial_eval_kept_effects.add_type(_OrderedOnce)

# FFI lowering knows this by identity, and jax 0.10 has no public name for it.
(_TOKEN,) = jax.make_jaxpr(jax.lax.create_token)().out_avals

# These move sub-jaxprs, and their effects, to where the transformer does not look.
_UNSUPPORTED_FLAGS = ("jax_scan3", "jax_remat3", "jax_custom_vjp3")
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}
_CALLS |= {"mpiad_objective": "body", "mpiad_group": "body"}
# Calls with derivative or batching rules of their own, and the parameter that has the function
# itself.
_CUSTOMISED = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_CUSTOMISED |= {"remat_opt": "fwd_jaxpr", "composite": "jaxpr", "mpiad_solve": "program"}
_CUSTOMISED |= {"mpiad_wide": "program"}
# From jax 0.12 on these have rules of their own, which would hide a zero weight and a root of zero
# from the passes.
_BETTER_AS_CODE = ("hypot", "logsumexp")
# Those whose programs JAX differentiates as they are.
_WITH_BODIES = {*_CALLS, "cond", "custom_linear_solve", "scan", "while"}
_JAX, _MPIAD = (os.path.dirname(file) + os.sep for file in (jax.__file__, __file__))


class Call(NamedTuple):
    body: Program


class Scan(NamedTuple):
    body: Program
    consts: int
    carries: int
    length: int
    reverse: bool
    unroll: int

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Something per operand, as constants, carries and scanned arrays."""
        end = self.consts + self.carries
        return (
            list(operands[: self.consts]),
            list(operands[self.consts : end]),
            list(operands[end:]),
        )


class Cond(NamedTuple):
    branches: tuple[Program, ...]


class While(NamedTuple):
    test: Program
    test_consts: int
    loop: Scan  # The body, which takes the operands that follow the test's constants.

    @property
    def is_batched(self) -> bool:
        """Under `jax.vmap` the test may give a flag for each member.

        Those that are done keep their values.
        """
        return bool(self.test.out_avals[0].shape)


class CustomVjp(NamedTuple):
    """A function with a reverse rule of its own, where the function or the rule communicates."""

    body: Program
    consts: int  # The leading operands, which it closes over.


class System(NamedTuple):
    """Each program takes the operands at its `consts`, and then a vector's leaves."""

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

    def operator_inputs(self, operands: Sequence[Any], vector: Sequence[Any]) -> list[Any]:
        return [
            *(operands[position] for position in self.system.operator_consts),
            *vector[: len(self.rhs)],
        ]


def structure(eqn: core.JaxprEqn) -> Call | Scan | Cond | While | CustomVjp | LinearSolve | None:
    """The control flow that an equation stands for."""
    name, params = eqn.primitive.name, eqn.params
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
        return Call(closed(params[_CALLS[name]]))
    if (
        name == "custom_jvp_call"
        and _name_in_jax(body := closed(params["call_jaxpr"])) in _BETTER_AS_CODE
    ):
        return Call(body)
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
    """A program that computes the equation's results, and the positions of the operands that it
    takes.
    """
    name, params = eqn.primitive.name, eqn.params
    if name == "custom_linear_solve":
        system, _, rhs = _linear_solve(params["jaxprs"], params["const_lengths"], len(eqn.invars))
        return system.solver, [*system.solver_consts, *rhs]
    if name == "call_hi_primitive":  # After jax 0.10, some of its own functions are such.
        expand = functools.partial(eqn.primitive.to_lojax, **params)
        return trace(expand, *(shape_of(atom.aval) for atom in eqn.invars))[0], range(
            len(eqn.invars)
        )
    key = _CALLS.get(name) or _CUSTOMISED.get(name)
    return (closed(params[key]), range(len(eqn.invars))) if key else None


def site_of(eqn: core.JaxprEqn) -> Site | None:
    """The innermost line of the user's that was running when the equation was traced."""
    frames: Sequence[Any] = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    return next(
        (
            Site(f.file_name, f.line_num)
            for f in frames
            if not f.file_name.startswith((_JAX, _MPIAD))
        ),
        None,
    )


def is_of_jax(program: Program) -> bool:
    """Whether it was traced from one of JAX's own functions."""
    return (program.jaxpr.debug_info.func_filename or "").startswith(_JAX)


def library_function(eqn: core.JaxprEqn) -> tuple[str, Program] | None:
    """For a call of one of JAX's functions that has a rule of its own, or needs one, its name and
    its body.

    Such a call is one operation, which no pass inlines.
    """
    name, params = eqn.primitive.name, eqn.params
    if name != "custom_jvp_call" and (name != "jit" or params["name"] != "sinc"):
        return None
    (body,) = sub_programs(eqn)
    return (known, body) if len(eqn.outvars) == 1 and (known := _name_in_jax(body)) else None


def _name_in_jax(body: Program) -> str | None:
    return (
        body.jaxpr.debug_info.func_name.removeprefix("_").removesuffix("_impl")
        if is_of_jax(body)
        else None
    )


def _linear_solve(programs: Any, lengths: Any, operands: int) -> LinearSolve:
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


_communicating_rules: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _rules_communicate(eqn: core.JaxprEqn) -> bool:
    """The effects of a `jax.custom_vjp` are only those of its body, so its rules have to be traced."""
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

    def both_ways(operands: list[Any], bars: list[Any]) -> Any:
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
    """The results, and JAX's pullback from the inexact ones to a list for the operands, with None
    if not `moving`.
    """

    def apply(given: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bind(eqn, [operand if x is None else x for x, operand in zip(given, operands)])
        return [
            result for result, variable in zip(results, eqn.outvars) if _is_inexact(variable)
        ], results

    _, pullback, results = jax.vjp(
        apply, [x if flag else None for x, flag in zip(operands, moving)], has_aux=True
    )
    return results, pullback


def _is_inexact(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def closed(jaxpr: Any) -> Program:
    return jaxpr if isinstance(jaxpr, Program) else Program(jaxpr, ())


def sub_programs(eqn: core.JaxprEqn) -> Iterator[Program]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | Program):
                yield closed(item)


def bodies(eqn: core.JaxprEqn) -> Iterator[Program]:
    """The programs of a call, a loop, a branch or a linear solve."""
    return sub_programs(eqn) if eqn.primitive.name in _WITH_BODIES else iter(())


def with_bodies(eqn: core.JaxprEqn, change: Callable[[Program], Program]) -> core.JaxprEqn:
    """The equation with each of its programs changed to one of the same type.

    An open one must get no constants.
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


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Program, Any]:
    """The jaxpr of `fn`, traced afresh, and the shapes of its result."""
    for flag in _UNSUPPORTED_FLAGS:
        if getattr(jax.config, flag, False):
            raise Error(
                located(
                    f"mpiad cannot read the jaxprs that JAX makes under {flag}. Turn that flag off."
                )
            )
    return jax.make_jaxpr(lambda *operands: fn(*operands), return_shape=True)(*args)


def lowered(program: Program) -> Program:
    """Without JAX's high-level primitives, such as that of `searchsorted`, which have no way to XLA
    of their own.
    """
    return lower_jaxpr2(program) if program.jaxpr.is_high else program


def run(program: Program, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(program.jaxpr, program.consts, *args)


def with_consts_as_inputs(program: Program) -> Program:
    """The same program with its constants as its last inputs, so that compiled code does not embed
    them.
    """
    jaxpr = program.jaxpr
    if not jaxpr.constvars:
        return program
    info = jaxpr.debug_info._replace(arg_names=None)
    return closed(
        core.Jaxpr(
            (), [*jaxpr.invars, *jaxpr.constvars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info
        )
    )


def with_jit_literals_as_consts(program: Program) -> Program:
    """The numbers that are passed to the user's jitted functions are data, as they are to JAX."""
    lifted: dict[core.Var, Any] = {}

    def variable(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        lifted[made := core.Var(atom.aval)] = atom.val
        return made

    eqns = [
        (
            eqn.replace(invars=list(map(variable, eqn.invars)))
            if eqn.primitive.name == "jit" and not is_of_jax(closed(eqn.params["jaxpr"]))
            else eqn
        )
        for eqn in program.jaxpr.eqns
    ]
    old = program.jaxpr
    jaxpr = core.Jaxpr(
        [*old.constvars, *lifted], old.invars, old.outvars, eqns, old.effects, old.debug_info
    )
    return Program(jaxpr, [*program.consts, *lifted.values()]) if lifted else program


def without_dead_code(program: Program) -> tuple[Program, list[bool]]:
    """The program less what its results and effects do not need, and which of its inputs remain."""
    jaxpr, used = partial_eval.dce_jaxpr(
        with_consts_as_inputs(program).jaxpr, [True] * len(program.out_avals)
    )
    count = len(program.in_avals)
    consts = [const for const, keep in zip(program.consts, used[count:]) if keep]
    inputs = [aval for aval, keep in zip(program.in_avals, used) if keep]
    pruned, _ = trace(lambda *args: run(closed(jaxpr), *args, *consts), *map(shape_of, inputs))
    return pruned, used[:count]


def shape_of(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


@contextmanager
def origin(eqn: core.JaxprEqn) -> Iterator[None]:
    """Give what is traced inside the source line and the names of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    if eqn.primitive.name == "custom_vjp_call":
        # A jaxpr's constants are NumPy's and Python's, and the user's backward rule may get them as
        # they are.
        operands = list(map(jnp.asarray, operands))
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def is_jitted(fn: Any) -> bool:
    return isinstance(fn, jax.stages.Wrapped)


def is_tracing() -> bool:
    """Whether the caller runs under `jax.jit`, `jax.vmap` or another transformation."""
    with core.take_current_trace() as current:
        return type(current).__name__ != "EvalTrace"


def refuse_jax_differentiation(primitive: core.Primitive, refuse: Callable[..., Any]) -> None:
    ad.primitive_jvps[primitive] = refuse
    # Without this, JAX's AD treats a call with no active operand as a constant and may hoist it out
    # of a loop.
    partial_eval.custom_partial_eval_rules[primitive] = refuse


def set_transposition(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    ad.primitive_transposes[primitive] = rule


def set_jvp(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(operands, dots, **params)` gets None for a tangent that is known to be zero."""
    ad.primitive_jvps[primitive] = lambda operands, dots, **params: rule(
        operands, [None if type(dot) is ad.Zero else dot for dot in dots], **params
    )


def zero_tangent(x: Any) -> Any:
    """What a rule for `set_jvp` gives for a result that does not move."""
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def instantiated(bar: Any) -> Any:
    """The cotangent that a transposition rule gets, as an array."""
    return ad.instantiate_zeros(bar)


def keep_in_loops(primitive: core.Primitive) -> None:
    """JAX's AD moves a call out of a scan if its operands do not change, which may be so on only
    some ranks.
    """

    def rule(trace: Any, *operands: Any, **params: Any) -> Any:
        # Only the caller tells this partial evaluation from the one that splits values from
        # tangents.
        if _is_called_by("_scan_known_hoisting"):
            operands = tuple(
                trace.instantiate_const(trace.to_jaxpr_tracer(operand)) for operand in operands
            )
        return trace.default_process_primitive(primitive, operands, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def refuse_dropping(primitive: core.Primitive, refuse: Callable[..., Any]) -> None:
    """JAX drops the backward pass of a checkpoint whose results have no tangent, whatever its
    effects.
    """

    def rule(used: list[bool], *others: Any) -> Any:
        eqn = others[-1]  # After jax 0.10, the live inputs come before it.
        if not any(used) and _is_called_by("remat_partial_eval"):
            refuse(**eqn.params)
        return [True] * len(eqn.invars), eqn

    partial_eval.dce_rules[primitive] = rule


def is_transposing() -> bool:
    return _is_called_by("linear_transpose")


def _is_called_by(function: str) -> bool:
    return any(
        frame.f_code.co_name == function
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def set_batching_rule(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(size, operands, axes, **params)` runs even if no operand is batched, since the peer's
    may be.
    """
    batching.fancy_primitive_batchers[primitive] = lambda axis, *args, **params: rule(
        axis.size, *args, **params
    )


def lowered_integer(value: Any) -> int | None:
    """What an int32 operand is, if that is known as it is lowered."""
    if (
        getattr(value.owner, "name", None) != "stablehlo.constant"
        or str(value.type) != "tensor<i32>"
    ):
        return None
    return int(np.asarray(mlir.ir.DenseElementsAttr(value.owner.attributes["value"])))


def lower_ordered_call(
    ctx: Any,
    target: str,
    operands: Sequence[Any],
    read: Sequence[int],
    attributes: dict[str, Any],
    aliases: dict[int, int] | None = None,
) -> Sequence[Any]:
    """A custom call with the ordering token after the operands that it reads, and after its
    results.
    """
    with_token = ctx.replace(
        avals_in=[*(ctx.avals_in[index] for index in read), _TOKEN],
        avals_out=[*ctx.avals_out, _TOKEN],
    )
    lowering = jax.ffi.ffi_lowering(target, has_side_effect=True, operand_output_aliases=aliases)
    *results, token_out = lowering(
        with_token, *(operands[index] for index in read), ctx.tokens_in.get(ORDERED), **attributes
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token_out})))
    return results


@contextmanager
def interpreting_ordered(
    interpret: Callable[[Program, Sequence[Any]], list[Any]],
) -> Iterator[None]:
    """Have `interpret` run every program with the ordered effect that XLA would, from `jax.jit` or
    an eager loop.
    """
    from jax._src import pjit

    compile_and_run = pjit._pjit_call_impl_python

    def run(*args: Any, jaxpr: Any, **params: Any) -> Any:
        if ORDERED in jaxpr.effects:
            return interpret(jaxpr, args), None, None, []
        return compile_and_run(*args, jaxpr=jaxpr, **params)

    pjit._pjit_call_impl_python = run
    try:
        yield
    finally:
        pjit._pjit_call_impl_python = compile_and_run


def callback_of(eqn: core.JaxprEqn) -> Any:
    """For an `io_callback`, the function from its operands to a list of its results."""
    return eqn.params["callback"] if eqn.primitive.name == "io_callback" else None


def module_of(callback: Any) -> str:
    return str(getattr(callback.callback_func, "__module__", ""))


def lower_with_own_token(ctx: Any, token: Any, *operands: Any, program: Program) -> Sequence[Any]:
    """The program in line, its ordered calls chained to this token and not to that of JAX's
    runtime.
    """
    inside = ctx.replace(
        avals_in=ctx.avals_in[1:], tokens_in=mlir.TokenSet({ORDERED: token}), tokens_out=None
    )
    return mlir.lower_fun(lambda *args: run(program, *args), multiple_results=True)(
        inside, *operands
    )


def forget_failed_effects() -> None:
    """After a custom call has failed, its token would fail every later call too."""
    from jax._src.dispatch import runtime_tokens

    runtime_tokens.clear()
