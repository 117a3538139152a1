"""Reductions by an operator from `MPI.Op.Create`, which have no derivative here.

MPI would call the operator's Python function from inside the native library. So the operands are
gathered instead, and a callback applies the operator to them in the order of the ranks.
"""

import functools
import itertools
from dataclasses import dataclass, field
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.errors import Error, Site, located
from mpiad.runtime.mpi import MPI

_NO_DERIVATIVE = (
    "A reduction with an operator of your own has no derivative in mpiad.ops.\n"
    "Combine the rows of ops.allgather with JAX's functions, "
    "or wrap the result in mpiad.constant(...) if it should count as fixed."
)


def is_the_users(op: object) -> bool:
    return isinstance(op, MPI.Op) and bool(op) and not op.is_predefined


@dataclass(frozen=True)
class OwnReduction:
    """What turns all ranks' operands into one rank's result."""

    op: MPI.Op = field(compare=False)
    handle: int
    ranks: int
    combined: int  # The result combines the operands of so many ranks, from the first.
    cut: range  # The elements of the whole result that this rank gets.
    site: Site = field(compare=False)

    def apply(self, gathered: jax.Array) -> jax.Array:
        terms = gathered.reshape(self.ranks, len(gathered) // self.ranks)[: self.combined]
        if not terms.size:
            return jnp.zeros(len(self.cut), gathered.dtype)
        return _reduced(self, terms)[self.cut.start : self.cut.stop]

    def on_the_host(self, terms: np.ndarray) -> np.ndarray:
        rows = np.array(terms, order="C")
        for first, second in itertools.pairwise(rows):
            self.op.Reduce_local(first, second)
        total: np.ndarray = rows[-1]
        return total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _reduced(reduction: OwnReduction, terms: jax.Array) -> jax.Array:
    like = jax.ShapeDtypeStruct(terms.shape[1:], terms.dtype)
    total: jax.Array = jax.pure_callback(
        reduction.on_the_host, like, terms, vmap_method="sequential"
    )
    return total


@_reduced.defjvp
def _refuse(reduction: OwnReduction, *_: object) -> NoReturn:
    raise Error(located(_NO_DERIVATIVE, reduction.site))
