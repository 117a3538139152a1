"""The private parts of JAX that mpiad imports or knows by name, and the check that they exist.

A name that is compared with those on the stack would otherwise stop matching in silence.
"""

import inspect
import logging

import jax
import jaxlib

from mpiad.compat.versions import Installed

JAX = Installed("jax", jax.__version__)
VERSIONS = jax.__version__, jaxlib.__version__

with JAX.expecting("its private modules are where they were"):
    from jax._src import ad_checkpoint, effects, pjit
    from jax._src.dispatch import runtime_tokens
    from jax._src.interpreters import ad
    from jax._src.interpreters.partial_eval import lower_jaxpr2
    from jax._src.lax.control_flow import loops

__all__ = ["ad", "effects", "lower_jaxpr2", "pjit", "runtime_tokens"]

# XLA:CPU's options for the shortest compilation. The emitters that jax 0.10 can do without take
# most of its time.
FAST_COMPILE: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
if jaxlib.__version__.startswith("0.10."):
    FAST_COMPILE["xla_cpu_use_fusion_emitters"] = False

# The flag that lists the GPUs that JAX takes when its backend starts. CUDA still sees the others,
# which MPI may need.
VISIBLE_GPUS = "jax_cuda_visible_devices"

# The functions that rules look for on the stack.
HOISTING = "_scan_known_hoisting"  # jax 0.12 moves nothing out of a scan, and does not have it.
SPLITTING_A_CHECKPOINT = "remat_partial_eval"
TRANSPOSING = "linear_transpose"

SOFTMAX_FILES = ("jax/_src/nn/functions.py", "jax/_src/ops/special.py")


def hide_the_search_for_a_tpu() -> None:
    """Keep JAX from logging that it has found no TPU, which reads like a fault of the run.

    A TPU that was asked for and is missing is still an error.
    """

    def is_news(record: logging.LogRecord) -> bool:
        is_about_it = record.getMessage().startswith("Unable to initialize backend 'tpu'")
        return record.levelno > logging.INFO or not is_about_it

    logging.getLogger("jax._src.xla_bridge").addFilter(is_news)


def check() -> None:
    installed = Installed("jax", jax.__version__)

    hoisting = {name for name in vars(loops) if "hoist" in name}
    installed.require(
        f"only {HOISTING} moves work out of a scan",
        hoisting == {HOISTING} or not (hoisting or jax.__version__.startswith("0.10.")),
    )
    for module, name in ((ad_checkpoint, SPLITTING_A_CHECKPOINT), (jax, TRANSPOSING)):
        assumption = f"{module.__name__} has a function {name}"
        with installed.expecting(assumption):
            function = inspect.unwrap(getattr(module, name))
            installed.require(assumption, function.__code__.co_name == name)

    assumption = "jit runs its programs through _pjit_call_impl_python(*args, jaxpr=...)"
    with installed.expecting(assumption):
        parameter = inspect.signature(pjit._pjit_call_impl_python).parameters["jaxpr"]
        installed.require(assumption, parameter.kind is parameter.KEYWORD_ONLY)

    assumption = "programs are transposed by backward_pass3, whose linear inputs are GradAccums"
    with installed.expecting(assumption):
        names = list(inspect.signature(ad.backward_pass3).parameters)
        expected = ["jaxpr", "transform_stack", "consts", "primals_in", "cotangents_in"]
        installed.require(assumption, names == expected and isinstance(ad.GradAccum, type))

    installed.require("the tokens of effects can be cleared", hasattr(runtime_tokens, "clear"))
    for name in ("softmax", "logsumexp"):
        assumption = f"jax.nn.{name} is defined in {' or '.join(SOFTMAX_FILES)}"
        with installed.expecting(assumption):
            function = inspect.unwrap(getattr(jax.nn, name))
            installed.require(assumption, inspect.getfile(function).endswith(SOFTMAX_FILES))


check()
