"""Whether a recording may patch a formula by a test that its log of decisions does not have.

A kernel, a JAX call and a registered function make their tests anew wherever they run, and so does
`np.sign`. Such a test may guard a quotient that is computed elsewhere, even on another rank.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter

import jax.numpy as jnp
import numpy as np

from mpiad.capture.jax import programs
from mpiad.capture.numpy.ufunc_table import JAX
from mpiad.execute import KernelCall, staged
from mpiad.execute.solvers import Custom
from mpiad.trace import tape_ops
from mpiad.trace.stretches import stretch_of
from mpiad.trace.tape import Node, Op
from mpiad.trace.whole_blocks import as_block, block_of

_MAY_TEST = {as_block, programs.run, tape_ops.elementwise}
_STEPS = {JAX[ufunc] for ufunc in (np.sign, np.heaviside, np.copysign)}
# The functions whose slopes have a divisor, each with the operand that it is made from.
_DIVIDING = {
    function: int(ufunc is np.divide)
    for ufunc in (np.divide, np.reciprocal, np.power, np.sqrt, np.arccos, np.arccosh)
    for function in (JAX[ufunc], getattr(jnp, ufunc.__name__))
}


def has_unlogged_tests(nodes: Sequence[Node]) -> bool:
    # By their identities, since operations are slow to hash.
    ops = {id(op): op for op in map(attrgetter("op"), nodes) if op.function in _MAY_TEST}
    return any(map(_tests, ops.values()))


def divides(nodes: Sequence[Node]) -> bool:
    """Return whether a divisor may be active. A kernel's derivative notes its own divisors."""
    return any(_divides(node) for node in nodes if node.is_active)


def _tests(op: Op) -> bool:
    params = dict(op.params)
    if isinstance(block := params.get("block"), KernelCall):
        return block.kernel.has_tests
    if op.function is programs.run:
        return staged.has_a_test(params["traced"].program)
    return isinstance(block, Custom) or params.get("apply") in _STEPS


def _divides(node: Node) -> bool:
    params = dict(node.op.params)
    if node.op.function is programs.run:
        return staged.divides(params["traced"].program)
    function = params.get("apply")
    if isinstance(function, functools.partial):  # A power with a fixed exponent.
        return bool(function.keywords.get("y", 0) < 0)
    if function in _DIVIDING:
        return node.inputs[_DIVIDING[function]].is_active
    return isinstance(block_of(node), Custom) or bool(stretch_of(node))
