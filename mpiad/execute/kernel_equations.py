"""A kernel's call as one equation of a jaxpr, whose transpose is one too.

They are only printed, and never run.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from mpiad import compat
from mpiad.execute.kernel import Described, inputs_among

CALL = Primitive("mpiad_kernel")  # It has the inputs and the results of its block.
# From the inputs and the cotangents of the results that have a derivative, to those of the active
# inputs.
ADJOINT = Primitive("mpiad_kernel_adjoint")
_LINEAR = Primitive("mpiad_kernel_tangent")


def staged(*inputs: Any, call: Described) -> list[Any]:
    return list(CALL.bind(*inputs, call=call))


def active_inputs(call: Described) -> list[int]:
    return inputs_among(call.parameters, call.kernel.is_active)


def written_inputs(call: Described) -> list[int]:
    return inputs_among(call.parameters, call.kernel.writes)


def _differentiated(call: Described) -> list[bool]:
    """For each result."""
    return [
        *(n in active_inputs(call) for n in written_inputs(call)),
        *call.kernel.has_derivative,
        False,
    ]


def _results(call: Described) -> list[Any]:
    types = *(call.inputs[n] for n in written_inputs(call)), *call.results, ((), np.dtype(bool))
    return [jax.core.ShapedArray(*type) for type in types]


def _jvp(
    inputs: Sequence[Any], dots: Sequence[Any], call: Described
) -> tuple[list[Any], list[Any]]:
    results, moving = (
        staged(*inputs, call=call),
        tuple(n for n in active_inputs(call) if dots[n] is not None),
    )
    moved = iter(
        _LINEAR.bind(*inputs, *(dots[n] for n in moving), call=call, moving=moving)
        if moving
        else ()
    )
    flags = _differentiated(call)
    return results, [
        next(moved) if flag and moving else compat.zero_tangent(x)
        for x, flag in zip(results, flags)
    ]


def _transposed(
    bars: Sequence[Any], *operands: Any, call: Described, moving: Sequence[int]
) -> list[Any]:
    inputs = operands[: len(call.inputs)]
    found = dict(
        zip(active_inputs(call), ADJOINT.bind(*inputs, *map(compat.instantiated, bars), call=call))
    )
    return [*[None] * len(inputs), *(found[n] for n in moving)]


CALL.multiple_results = ADJOINT.multiple_results = _LINEAR.multiple_results = True
CALL.def_abstract_eval(lambda *_, call: _results(call))
ADJOINT.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(*call.inputs[n]) for n in active_inputs(call)]
)
_LINEAR.def_abstract_eval(
    lambda *_, call, moving: list(compress(_results(call), _differentiated(call)))
)
compat.set_jvp(CALL, _jvp)
compat.set_transposition(_LINEAR, _transposed)
