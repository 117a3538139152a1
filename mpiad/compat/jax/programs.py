"""Making, running and editing jaxprs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from mpiad.compat.jax.internals import SOFTMAX_FILES, lower_jaxpr2
from mpiad.errors import Error, Site, located
from mpiad.typing import PyTree, UserFunction

Program = core.ClosedJaxpr

# These flags move sub-jaxprs, and their effects, to where the transformer does not look.
_UNSUPPORTED_FLAGS = ("jax_scan3", "jax_remat3", "jax_custom_vjp3")
_JAX = os.path.dirname(jax.__file__) + os.sep
_MPIAD = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def trace(fn: UserFunction, *args: PyTree) -> tuple[Program, PyTree]:
    """The jaxpr of `fn`, traced afresh, and the shapes of its result."""
    for flag in _UNSUPPORTED_FLAGS:
        if getattr(jax.config, flag, False):
            text = f"mpiad cannot read the jaxprs that JAX makes under {flag}. Turn that flag off."
            raise Error(located(text))
    return jax.make_jaxpr(lambda *operands: fn(*operands), return_shape=True)(*args)


def run(program: Program, *args: object) -> list[Any]:
    return jax.core.eval_jaxpr(program.jaxpr, program.consts, *args)


def bind(eqn: core.JaxprEqn, operands: Sequence[object]) -> list[Any]:
    """Apply the equation's primitive to other operands."""
    if eqn.primitive.name == "custom_vjp_call":
        # Or the user's backward rule would get a jaxpr's constants as NumPy's and Python's values.
        operands = list(map(jnp.asarray, operands))
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def closed(jaxpr: core.Jaxpr | Program) -> Program:
    return jaxpr if isinstance(jaxpr, Program) else Program(jaxpr, ())


def shape_of(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def lowered(program: Program) -> Program:
    """The program without JAX's high-level primitives, which XLA cannot be given as they are.

    `searchsorted` has one, for example.
    """
    return lower_jaxpr2(program) if program.jaxpr.is_high else program


def with_consts_as_inputs(program: Program) -> Program:
    """The program with its constants as its last inputs, so that compiled code embeds none."""
    jaxpr = program.jaxpr
    if not jaxpr.constvars:
        return program
    info = jaxpr.debug_info._replace(arg_names=None)
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    return closed(core.Jaxpr((), inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info))


def with_jit_literals_as_consts(program: Program) -> Program:
    """The program with a constant for each literal that it passes to a user's jitted function.

    Such numbers are data to JAX, and so they are to mpiad.
    """
    lifted: dict[core.Var, object] = {}

    def variable(atom: core.Var | core.Literal) -> core.Var:
        if not isinstance(atom, core.Literal):
            return atom
        made = core.Var(atom.aval)
        lifted[made] = atom.val
        return made

    old, eqns = program.jaxpr, []
    for eqn in old.eqns:
        if eqn.primitive.name == "jit" and not is_of_jax(closed(eqn.params["jaxpr"])):
            eqn = eqn.replace(invars=list(map(variable, eqn.invars)))
        eqns.append(eqn)
    jaxpr = core.Jaxpr(
        [*old.constvars, *lifted], old.invars, old.outvars, eqns, old.effects, old.debug_info
    )
    return Program(jaxpr, [*program.consts, *lifted.values()]) if lifted else program


def without_dead_code(program: Program) -> tuple[Program, list[bool]]:
    """The program less what its results and effects do not need, and which inputs remain."""
    jaxpr, used = partial_eval.dce_jaxpr(
        with_consts_as_inputs(program).jaxpr, [True] * len(program.out_avals)
    )
    count = len(program.in_avals)
    consts = [const for const, keep in zip(program.consts, used[count:]) if keep]
    inputs = [aval for aval, keep in zip(program.in_avals, used) if keep]
    pruned, _ = trace(lambda *args: run(closed(jaxpr), *args, *consts), *map(shape_of, inputs))
    return pruned, used[:count]


@contextmanager
def origin(eqn: core.JaxprEqn) -> Iterator[None]:
    """Give what is traced inside the source line and the names of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def site_of(eqn: core.JaxprEqn) -> Site | None:
    """The innermost line of the user's that was running when the equation was traced."""
    for frame in _frames(eqn):
        if not frame.file_name.startswith((_JAX, _MPIAD)):
            return Site(frame.file_name, frame.line_num)
    return None


def user_frames(eqn: core.JaxprEqn) -> list[tuple[str, Site]]:
    """The innermost run of the user's frames when the equation was traced, from outside to inside.

    Each is its function's name and its line.
    """
    found: list[tuple[str, Site]] = []
    for frame in _frames(eqn):
        if not frame.file_name.startswith((_JAX, _MPIAD)):
            name = frame.function_name.rpartition(".")[2]
            found.insert(0, (name, Site(frame.file_name, frame.line_num)))
        elif found:
            break
    return found


def is_from_softmax(eqn: core.JaxprEqn) -> bool:
    """Whether the equation was traced within the files that hold JAX's softmax and logsumexp."""
    return any(frame.file_name.endswith(SOFTMAX_FILES) for frame in _frames(eqn))


def _frames(eqn: core.JaxprEqn) -> Sequence[Any]:
    return eqn.source_info.traceback.frames if eqn.source_info.traceback else ()


def is_of_jax(program: Program) -> bool:
    """Whether the program was traced from one of JAX's own functions."""
    return (program.jaxpr.debug_info.func_filename or "").startswith(_JAX)


def only_prints(program: Program) -> bool:
    """Whether the program has no effects but those of `jax.debug`."""
    return all(type(effect).__module__.endswith(".debugging") for effect in program.effects)


def is_jitted(fn: object) -> bool:
    return isinstance(fn, jax.stages.Wrapped)


def is_tracing() -> bool:
    """Whether the caller runs under `jax.jit`, `jax.vmap` or another transformation."""
    with core.take_current_trace() as current:
        return type(current).__name__ != "EvalTrace"
