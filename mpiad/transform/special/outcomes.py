"""A traced program that also gives a checksum of the sides that its kinks and tests have taken.

Where the checksum differs between two points, a kink lies between them, however little it does to
the function's values. Tolerances are left out, since the slope that counts is the one beyond them.
A tiny floor, as in `maximum(r, 1e-12)`, is one too.
"""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import Program
from mpiad.thresholds import WIDEST_TIE
from mpiad.transform.rewriting import Rewriter
from mpiad.transform.special import kinks

_MIXER = np.uint32(0x9E3779B1)
_ORDERINGS = {"lt", "le", "gt", "ge"}
# Their last result says which side they took.
_TELLING = {"eq", "ne", "floor", "ceil", "round", "sign", "argmax", "argmin", "top_k"}


def with_outcomes(program: Program) -> Program:
    """Return the program with the checksum as a new last result."""

    def run(*args: jax.Array) -> list[jax.Array]:
        summing = _Summing()
        summing.state = (jnp.uint32(0),)
        return [*summing.body(program, args), *summing.state]

    return compat.trace(run, *map(compat.shape_of, program.in_avals))[0]


class _Summing(Rewriter):
    """The pass whose state is the checksum so far."""

    keeps_checkpoints = True

    def equation(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        results = super().equation(eqn, operands)
        if eqn.invars and results and not eqn.effects and kinks.is_real(eqn.invars[0]):
            for outcome in _outcomes(eqn, operands, results[-1]):
                self._add(outcome)
        return results

    def _results(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        if eqn.params.get("name") == "isclose":
            return compat.bind(eqn, operands)
        return super()._results(eqn, operands)

    def _add(self, outcome: jax.Array) -> None:
        numbers = lax.stop_gradient(outcome).ravel().astype(np.int32).astype(np.uint32)
        weights = (lax.iota(np.uint32, numbers.size) + 1) * _MIXER
        weights ^= weights >> 15
        self.state = (self.state[0] * _MIXER + jnp.sum(numbers * weights, dtype=np.uint32),)


def _outcomes(eqn: JaxprEqn, operands: Sequence[jax.Array], y: jax.Array) -> list[jax.Array]:
    """Return arrays of whole numbers that change where the equation has a kink or a step."""
    name, x = eqn.primitive.name, operands[0]
    is_a_cast = name == "convert_element_type" and jnp.issubdtype(y.dtype, jnp.integer)
    if name in _TELLING or is_a_cast:
        return [y]
    if name in _ORDERINGS:
        return [y & _has_no_tolerance(list(map(jnp.abs, operands)))]
    if name == "max":
        return [jnp.greater(*operands) & _has_no_tolerance(operands)]
    if name in ("min", "clamp"):
        return [jnp.greater(a, b) for a, b in pairwise(operands)]
    if name in ("reduce_max", "reduce_min"):
        return [x == jnp.expand_dims(y, eqn.params["axes"])]
    if name in ("cummax", "cummin"):
        return [x == y]
    if name == "sort":
        return [jnp.argsort(lax.stop_gradient(x), eqn.params["dimension"])]
    if name == "rem":
        return [jnp.round((x - y) / operands[1])]
    return [jnp.greater(x, bend) for bend in ((0,) if name == "abs" else kinks.bends(eqn))]


def _has_no_tolerance(operands: Sequence[jax.Array]) -> jax.Array:
    bounds = jnp.array([x for x in operands if not jnp.ndim(x)])
    return ~jnp.any((bounds > 0) & (bounds <= WIDEST_TIE))
