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
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpiad import cache, compat, transform
from mpiad.rules import FUSED, RULES

# A program that touches fewer elements spends its time being called, and XLA's optimisations would
# never pay.
_LEAST_WORK = 50_000

# A program whose MPI calls keep their order without JAX's ordered effect, which costs twenty times
# a plain call.
_SEALED = Primitive("mpiad_sealed")
_SEALED.multiple_results = True
_SEALED.def_abstract_eval(lambda *avals, program: program.out_avals)
mlir.register_lowering(_SEALED, compat.lower_with_own_token, cacheable=False)


def compile_ahead(function: Callable[..., Any], shapes: tuple[Any, ...]) -> Callable[..., Any]:
    """The result returns only once its messages have been passed, unless it has other effects too."""
    # The flag is there to be waited for, even if there is no other result.
    program, results = compat.trace(lambda *args: (function(*args), jnp.bool(True)), *shapes)
    program, structure = transform.optimised(compat.lowered(program)), jax.tree.structure(results)
    (device,) = jax.device_put(np.int32(0)).devices()
    options = (
        compat.FAST_COMPILE
        if device.platform == "cpu" and transform.work(program) < _LEAST_WORK
        else {}
    )
    equations = list(transform.equations(program))
    calls_python = any("callback" in eqn.params for eqn in equations)
    if calls_python or any(
        eqn.effects and eqn.primitive not in (*RULES, FUSED) and not compat.structure(eqn)
        for eqn in equations
    ):
        jitted = jax.jit(
            lambda *args: compat.run(program, *jax.tree.leaves(args)), compiler_options=options
        )
        # This fills the cache of `jitted`. What `compile` returns cannot itself be called with an
        # ordered effect.
        jitted.trace(*shapes).lower().compile()
        compiled: Callable[..., Any] = jitted
    else:
        sealed = jax.jit(
            lambda *args: _SEALED.bind(
                jax.lax.create_token(), *jax.tree.leaves(args), program=program
            )
        )
        compiled = _through_the_cache(sealed.trace(*shapes).lower(), options, device)

    def run(*args: Any) -> Any:
        outputs, done = jax.tree.unflatten(structure, compiled(*args))
        done.block_until_ready()
        return outputs

    return run


def _through_the_cache(lowered: Any, options: dict[str, Any], device: Any) -> Any:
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
        processor = {
            line
            for line in lines
            if line.startswith(("flags", "Features", "model name", "CPU part"))
        } or processor
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "PJRT_NPROC")]
    return repr((compat.VERSIONS, platform.python_version(), sorted(processor), settings))
