"""What a rule is, and the table that holds them.

Every primitive takes the number of its tape as operand 0, which is zero unless the call will be
reversed or is itself an adjoint, and has the parameters `comm`, `site`, `adjoint` and `dtype`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from mpiad import compat
from mpiad.errors import Error, Site, located

INTEGER = jax.core.ShapedArray((), np.dtype(np.int32))

_ONE_RANK_ONLY = (
    "JAX's own differentiation sees one rank only: it would drop messages that other ranks wait"
    " for.\nUse mpiad.grad, mpiad.vjp or mpiad.jvp, or wrap the function in"
    " mpiad.differentiable.\nlax.custom_root and odeint always use JAX's own: write such a solver"
    " as a plain loop, or with jax.custom_vjp."
)
_NO_TRANSPOSE = (
    "JAX cannot transpose communication, which gmres, bicgstab, a complex cg and a transpose_solve"
    " ask of it.\nUse cg or symmetric=True if the operator is real and symmetric. Otherwise write"
    " the solver as a plain loop,\nor give it a jax.custom_vjp."
)


class Communicator(NamedTuple):
    """A communicator as a jaxpr names it."""

    number: int  # Its place in the runtime's table.
    rank: int
    members: tuple[int, ...]  # Their ranks in the world.

    def __repr__(self) -> str:
        return f"comm{self.number}"


class Context(NamedTuple):
    """What every call is made with."""

    comm: Communicator
    site: Site
    tape: Any = 0
    adjoint: bool = False


class Reversal(NamedTuple):
    """A forward call, as its adjoint rule sees it."""

    context: Context  # For the adjoint's own calls.
    operands: Sequence[Any]  # Less the tape.
    results: Sequence[Any]
    result_bars: Sequence[Any]  # None where nothing depends on the result.
    params: dict[str, Any]

    def data_bar(self) -> jax.Array:
        """The cotangent of the first result.

        Zeros must travel too: the peer cannot know that they are.
        """
        return (
            jnp.zeros_like(self.results[0]) if self.result_bars[0] is None else self.result_bars[0]
        )


@dataclass
class Rule:
    name: str
    prose: str  # Empty for one that is no MPI operation.
    # From the operands' avals, less the tape's, and the parameters to the results' avals.
    shape: Callable[..., Sequence[jax.core.ShapedArray]]
    # Makes the adjoint's calls and returns the cotangent of operand `data`. None if there is
    # nothing to reverse.
    adjoint: Callable[[Reversal], jax.Array | None] | None = None
    data: int | None = None  # The operand that can have a derivative, counted without the tape.
    # False if that operand only gives a shape, or is there for the adjoint.
    reads_data: bool = True
    returns_data: bool = False  # Whether the first result is data.
    counts_bytes: bool = False  # Whether the last result is the size of a message.
    # From the rule, the operands, their tangents and the parameters to the results and theirs, if
    # not `paired`.
    tangent: Callable[..., Any] | None = None
    # From the rule, the operands with the batch as the data's first axis, and the parameters to the
    # results.
    batched: Callable[..., Sequence[Any]] | None = None
    is_storage: bool = False
    primitive: Primitive = field(init=False)

    def __post_init__(self) -> None:
        self.primitive = Primitive(f"mpi_{self.name}")
        self.primitive.multiple_results = True
        self.primitive.def_effectful_abstract_eval(
            lambda tape, *avals, **params: (self.shape(*avals, **params), {compat.ORDERED})
        )
        compat.refuse_jax_differentiation(self.primitive, refuse_differentiation)
        compat.set_batching_rule(self.primitive, self._batch)
        RULES[self.primitive] = self

    def bind(
        self, context: Context, dtype: Any, *operands: Any, **params: Any
    ) -> Sequence[jax.Array]:
        comm, site, tape, adjoint = context
        return self.primitive.bind(
            integer(tape),
            *operands,
            comm=comm,
            site=site,
            adjoint=adjoint,
            dtype=np.dtype(dtype),
            **params,
        )

    def is_active(self, eqn: JaxprEqn) -> bool:
        """Both ends must agree on this without talking, so it depends on the dtype alone."""
        return self.is_storage or (
            self.adjoint is not None and is_differentiable(eqn.params["dtype"])
        )

    def push(self, operands: Sequence[Any], dots: Sequence[Any], params: dict[str, Any]) -> Any:
        """Forward mode. The operands include the tape."""
        if not self.is_storage and not is_differentiable(params["dtype"]):
            return self.primitive.bind(*operands, **params), []
        return (self.tangent or Rule.paired)(self, operands, dots, params)

    def paired(self, operands: Sequence[Any], dots: Sequence[Any], params: dict[str, Any]) -> Any:
        """Each value travels beside its tangent.

        On any axis but the last, a short message would mix them up.
        """
        operands = list(operands)
        if self.data is not None:
            x, dot = jnp.asarray(operands[1 + self.data]), dots[1 + self.data]
            operands[1 + self.data] = jnp.stack([x, jnp.zeros_like(x) if dot is None else dot], -1)
        results = self._counted_for_one(2, self.primitive.bind(*operands, **params))
        if not self.returns_data:
            return results, []
        return [results[0][..., 0], *results[1:]], [results[0][..., 1]]

    def _batch(
        self, size: int, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
    ) -> Any:
        """The members travel one after another, so a peer that is not under `jax.vmap` sees them as
        a first axis.
        """
        if any(axis is not None for position, axis in enumerate(axes, -1) if position != self.data):
            raise Error(
                located(
                    "Under jax.vmap only the data may vary: not peers, tags or requests.",
                    params["site"],
                )
            )
        operands = list(operands)
        if self.data is not None:
            x, axis = jnp.asarray(operands[1 + self.data]), axes[1 + self.data]
            operands[1 + self.data] = (
                jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
            )
        results = (
            self.batched(self, operands, params)
            if self.batched
            else self.primitive.bind(*operands, **params)
        )
        return self._counted_for_one(size, results), [
            0 if self.returns_data and not n else None for n in range(len(results))
        ]

    def _counted_for_one(self, width: int, results: Sequence[Any]) -> list[Any]:
        return [*results[:-1], results[-1] // width] if self.counts_bytes else list(results)


RULES: dict[Primitive, Rule] = {}


def is_differentiable(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def integer(value: Any) -> Any:
    """A peer, a tag or a request as an operand."""
    return value.astype(np.int32) if isinstance(value, jax.Array) else np.int32(value)


def strong(aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def refuse_differentiation(*args: Any, site: Site, **params: Any) -> NoReturn:
    raise Error(located(_NO_TRANSPOSE if compat.is_transposing() else _ONE_RANK_ONLY, site))
