"""From a function that stages a program to one that runs it, through the cache on disk.

It is compiled ahead of the call, so that the ranks can agree that all have succeeded before any
starts to communicate.
"""

import functools
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from mpiad import cache, compat, transform
from mpiad.rules import FUSED, RULES
from mpiad.typing import PyTree

# XLA's optimisations never pay for a program that touches fewer elements than this.
_LEAST_WORK = 50_000

# Wraps a program so that its MPI calls keep their order without JAX's ordered effect. Calling a
# program with that effect costs twenty times as much.
_SEALED = Primitive("mpiad_sealed")
_SEALED.multiple_results = True
_SEALED.def_abstract_eval(lambda *avals, program: program.out_avals)
mlir.register_lowering(_SEALED, compat.lower_with_own_token, cacheable=False)


def compile_ahead(
    function: Callable[..., PyTree], shapes: tuple[PyTree, ...]
) -> Callable[..., PyTree]:
    """Compile the function for arguments of these shapes.

    The result returns only once its messages have been passed, unless it has other effects too.
    """
    # The flag is there to be waited for, even if there is no other result.
    traced, results = compat.trace(lambda *args: (function(*args), jnp.bool(True)), *shapes)
    program = transform.optimised(compat.lowered(traced))
    structure = jax.tree.structure(results)
    (device,) = jax.device_put(np.int32(0)).devices()
    is_small = device.platform == "cpu" and transform.work(program) < _LEAST_WORK
    options = compat.FAST_COMPILE if is_small else {}

    def plain(*args: PyTree) -> list[jax.Array]:
        return compat.run(program, *jax.tree.leaves(args))

    def sealed(*args: PyTree) -> list[jax.Array]:
        return _SEALED.bind(jax.lax.create_token(), *jax.tree.leaves(args), program=program)

    if any(map(_needs_jax_runtime, transform.equations(program))):
        jitted = jax.jit(plain, compiler_options=options)
        # This only fills the cache of `jitted`. What `compile` returns cannot be called with an
        # ordered effect.
        jitted.trace(*shapes).lower().compile()
        compiled: Callable[..., list[jax.Array]] = jitted
    else:
        compiled = _through_the_cache(jax.jit(sealed).trace(*shapes).lower(), options, device)

    def run(*args: PyTree) -> PyTree:
        outputs, done = jax.tree.unflatten(structure, compiled(*args))
        done.block_until_ready()
        return outputs

    return run


def _needs_jax_runtime(eqn: JaxprEqn) -> bool:
    """Whether the equation calls Python, or has an effect of its own that is not an MPI call."""
    if "callback" in eqn.params:
        return True
    return bool(eqn.effects) and eqn.primitive not in (*RULES, FUSED) and not compat.structure(eqn)


def _through_the_cache(
    lowered: jax.stages.Lowered, options: dict[str, Any], device: Any
) -> jax.stages.Compiled:
    target = device, device.device_kind, device.client.platform_version
    key = (
        "executable",
        lowered.as_text(),
        repr((options, target, lowered.in_avals, lowered.out_info)),
        _surroundings(),
    )
    if entry := cache.load(*key):
        with suppress(jax.errors.JaxRuntimeError):
            trees = lowered.in_tree, lowered.out_tree
            return serialize_executable.deserialize_and_load(entry, *trees, device.client, [device])
    compiled = lowered.compile(options)
    # Not every executable can be saved.
    with suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        cache.save(serialize_executable.serialize(compiled)[0], *key)
    return compiled


@functools.cache
def _surroundings() -> str:
    """What else machine code depends on.

    A cluster's nodes share the folder, and may have different processors.
    """
    processor = {platform.machine(), platform.node()}
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        headings = "flags", "Features", "model name", "CPU part"
        processor = {line for line in lines if line.startswith(headings)} or processor
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "PJRT_NPROC")]
    return repr((compat.VERSIONS, platform.python_version(), sorted(processor), settings))
