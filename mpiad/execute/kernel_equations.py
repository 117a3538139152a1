"""A kernel's call as one equation of a jaxpr, whose transpose is one too.

They are only printed, and never run.
"""

from collections.abc import Sequence
from itertools import compress

import jax
import numpy as np
from jax.extend.core import Primitive

from mpiad import compat
from mpiad.execute.kernel import KernelCall

CALL = Primitive("mpiad_kernel")  # It has the inputs and the results of its block.
# From the inputs and the cotangents of the results that have a derivative, to those of the active
# inputs.
ADJOINT = Primitive("mpiad_kernel_adjoint")
_LINEAR = Primitive("mpiad_kernel_tangent")


def staged(*inputs: jax.Array, call: KernelCall) -> list[jax.Array]:
    return list(CALL.bind(*inputs, call=call))


def _differentiated(call: KernelCall) -> list[bool]:
    """Which of the block's results have a derivative."""
    of_written = (number in call.active_inputs for number in call.written)
    return [*of_written, *call.kernel.has_derivative, False]


def _results(call: KernelCall) -> list[jax.core.ShapedArray]:
    types = *(call.inputs[number] for number in call.written), *call.results, ((), np.dtype(bool))
    return [jax.core.ShapedArray(*type) for type in types]


def _jvp(
    inputs: Sequence[jax.Array], dots: Sequence[jax.Array | None], call: KernelCall
) -> tuple[list[jax.Array], list[object]]:
    results = staged(*inputs, call=call)
    moving = tuple(number for number in call.active_inputs if dots[number] is not None)
    if not moving:
        return results, list(map(compat.zero_tangent, results))
    moved = iter(_LINEAR.bind(*inputs, *(dots[n] for n in moving), call=call, moving=moving))
    return results, [
        next(moved) if flag else compat.zero_tangent(result)
        for result, flag in zip(results, _differentiated(call))
    ]


def _transposed(
    bars: Sequence[jax.Array], *operands: jax.Array, call: KernelCall, moving: Sequence[int]
) -> list[jax.Array | None]:
    inputs = operands[: len(call.inputs)]
    cotangents = ADJOINT.bind(*inputs, *map(compat.instantiated, bars), call=call)
    by_input = dict(zip(call.active_inputs, cotangents))
    return [*[None] * len(inputs), *(by_input[number] for number in moving)]


CALL.multiple_results = ADJOINT.multiple_results = _LINEAR.multiple_results = True
CALL.def_abstract_eval(lambda *_, call: _results(call))
ADJOINT.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(*call.inputs[n]) for n in call.active_inputs]
)
_LINEAR.def_abstract_eval(
    lambda *_, call, moving: list(compress(_results(call), _differentiated(call)))
)
compat.set_jvp(CALL, _jvp)
compat.set_transposition(_LINEAR, _transposed)
