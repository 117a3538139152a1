"""A traced call as the function of a node, and the comparison of its results with the real ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad import compat
from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.session import is_representable
from mpiad.rules import is_key
from mpiad.typing import Array

_ROUNDINGS = 100


class TracedCall:
    """A jaxpr without constants, equal to any other that computes and differentiates the same.

    That lets the iterations of a loop share a block, and a later recording find what was compiled.
    """

    def __init__(self, program: compat.Program) -> None:
        self.program = program
        self._key = compat.fingerprint(program)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TracedCall) and self._key == other._key)

    def __repr__(self) -> str:
        return f"a JAX call of {len(self.program.jaxpr.eqns)} equations"


def run(*operands: Array, traced: TracedCall) -> list[jax.Array]:
    """The node's function. The tape has NumPy's dtypes, which are narrowed as JAX did on entry."""
    avals = traced.program.in_avals
    inputs = [
        jax.random.wrap_key_data(x, dtype=aval.dtype) if is_key(aval) else x.astype(aval.dtype)
        for x, aval in zip(map(jnp.asarray, operands), avals, strict=True)
    ]
    results = compat.run(traced.program, *inputs)
    return [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in results]


@functools.lru_cache(maxsize=256)
def compiled(traced: TracedCall) -> Callable[..., list[jax.Array]]:
    return jax.jit(functools.partial(run, traced=traced))


def as_numpy(thing: Any) -> ndarray:
    """A copy of an array or a number. An array of random keys gives its integers."""
    return np.array(jax.random.key_data(thing) if is_key(thing) else thing)


def difference(
    results: Sequence[Any], computed: Sequence[ndarray], inputs: Sequence[ndarray]
) -> str:
    """How what a jaxpr has `computed` differs from the real results, or "" if they agree."""
    if not all(map(is_representable, results)):
        return "cannot stand for a result that is not made of numbers and arrays."
    shapes = [x.shape for x in computed]
    wanted = [np.shape(x) for x in results]
    if shapes != wanted:
        return f"returns results of the shapes {shapes}, and the function {wanted}."
    inexact = [x for x in (*inputs, *map(np.asarray, results)) if x.dtype in TRACKED_DTYPES]
    epsilon = max((float(np.finfo(x.dtype).eps) for x in inexact), default=0.0)
    # A result that is nearly zero may be what is left of terms as large as the arguments.
    largest = max((_size(x) for x in inputs if x.dtype in TRACKED_DTYPES), default=0.0)
    noise = _ROUNDINGS * epsilon * largest
    for real, theirs in zip(map(np.asarray, results), computed):
        tolerance = np.sqrt(epsilon) * _size(real) + noise
        differs = ~np.isclose(theirs, real, 0, tolerance, equal_nan=True)
        if differs.any():
            wrong = theirs[differs][0].item()
            right = real[differs][0].item()
            return f"gives {wrong!r} where the function gives {right!r}."
    return ""


def _size(x: ndarray) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))
