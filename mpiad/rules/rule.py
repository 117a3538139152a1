"""What a rule is, and the table that holds them.

A rule makes one primitive, and says how to reverse it, how to push tangents through it and how to
batch it. JAX's own differentiation is refused, since it would drop messages that peers wait for:
`ops/linear.py` has the two calls that it may pass through.

Every primitive takes the number of its tape as operand 0, which is zero unless the call will be
reversed or is itself an adjoint, and has the parameters `comm`, `site`, `adjoint` and `dtype`. At
most one operand is *data*, which can have a derivative. The others are peers, tags and requests.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import ArrayLike, DTypeLike

from mpiad import compat
from mpiad.errors import Error, Site, located
from mpiad.typing import PyTree, Shape

INTEGER = jax.core.ShapedArray((), np.dtype(np.int32))

Params: TypeAlias = dict[str, Any]  # An equation's. Each primitive has its own.
Operands: TypeAlias = Sequence[jax.Array]
# Tangents and cotangents, with None for zero. A list of results' tangents may stop early.
Derivatives: TypeAlias = Sequence[jax.Array | None]
Pushed: TypeAlias = tuple[list[jax.Array], list[jax.Array | None]]  # Results and their tangents.

_ONE_RANK_ONLY = (
    "JAX's own differentiation sees one rank only: "
    "it would drop messages that other ranks wait for.\n"
    "Use mpiad.grad, mpiad.vjp or mpiad.jvp, or wrap the function in mpiad.differentiable.\n"
    "lax.custom_root and odeint always use JAX's own: "
    "write such a solver as a plain loop, or with jax.custom_vjp."
)
_NO_TRANSPOSE = (
    "JAX cannot transpose communication other than a summing allreduce and a sendrecv.\n"
    "Use mpiad.vjp for jax.linear_transpose. gmres, bicgstab and a complex cg transpose too: "
    "use a real cg, write\n"
    "the solver as a plain loop, or give it a jax.custom_vjp."
)
_ONLY_DATA_VARIES = "Under jax.vmap only the data may vary: not peers, tags or requests."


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
    tape: ArrayLike = 0
    adjoint: bool = False


class Reversal(NamedTuple):
    """A forward call, as its adjoint rule sees it."""

    context: Context  # For the adjoint's own calls.
    operands: Operands  # Less the tape.
    results: Sequence[jax.Array]
    result_bars: Derivatives  # None where nothing depends on the result.
    params: Params
    is_printed: bool = False  # Whether the adjoint will become Python source.

    def data_bar(self) -> jax.Array:
        """The cotangent of the first result.

        Zeros must travel too: the peer cannot know that they are.
        """
        bar = self.result_bars[0]
        return jnp.zeros_like(self.results[0]) if bar is None else bar


@dataclass
class Rule:
    """A primitive and its transformations. Making one registers it in `RULES`."""

    name: str
    # From the operands' avals, less the tape's, and the parameters to the results' avals.
    shape: Callable[..., Sequence[jax.core.ShapedArray]]
    # Makes the adjoint's calls and returns the cotangent of operand `data`. None if there is
    # nothing to reverse.
    adjoint: Callable[[Reversal], jax.Array | None] | None = None
    data: int | None = None  # The operand that can have a derivative, counted without the tape.
    # False if that operand only gives a shape, or is there for the adjoint.
    reads_data: bool = True
    returns_data: bool = False  # Whether the first result is data.
    returns_count: bool = False  # Whether the last result is the number of elements in a message.
    # Forward mode, if that is not `paired`.
    tangent: Callable[["Rule", Operands, Derivatives, Params, Shape], Pushed] | None = None
    # Gives the results for operands whose data has the batch as its first axis. Without it, the
    # primitive is bound to those as they are.
    batched: Callable[["Rule", Operands, Params], Sequence[jax.Array]] | None = None
    is_storage: bool = False  # Whether it reads or writes the store of `storage`, and not MPI.
    primitive: Primitive = field(init=False)

    def __post_init__(self) -> None:
        self.primitive = Primitive(f"mpi_{self.name}")
        self.primitive.multiple_results = True
        self.primitive.def_effectful_abstract_eval(
            lambda tape, *avals, **params: (self.shape(*avals, **params), {compat.ORDERED})
        )
        compat.refuse_jax_differentiation(
            self.primitive, refuse_differentiation, even_if_passive=is_in_the_transformer
        )
        compat.set_batching_rule(self.primitive, self._batch)
        RULES[self.primitive] = self

    def bind(
        self, context: Context, dtype: DTypeLike, *operands: ArrayLike, **params: object
    ) -> Sequence[jax.Array]:
        """Bind the primitive, with the tape and the parameters that every one has."""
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
        """Whether the equation has an adjoint.

        Both ends of a message must agree on this without talking, so it depends on the dtype alone.
        """
        if self.is_storage:
            return True
        return self.adjoint is not None and is_differentiable(eqn.params["dtype"])

    def push(self, operands: Operands, dots: Derivatives, params: Params, batch: Shape) -> Pushed:
        """Run the primitive in forward mode. The operands include the tape.

        Each tangent has the shape `batch` before its value's: `()` for one direction, else `(n,)`.
        """
        if not self.is_storage and not is_differentiable(params["dtype"]):
            return self.primitive.bind(*operands, **params), []
        return (self.tangent or Rule.paired)(self, operands, dots, params, batch)

    def paired(self, operands: Operands, dots: Derivatives, params: Params, batch: Shape) -> Pushed:
        """The usual forward mode, in which each value travels beside its tangents.

        They lie along the last axis. On any other, a short message would mix them up.
        """
        operands, count = list(operands), math.prod(batch)
        if self.data is not None:
            x, dot = jnp.asarray(operands[1 + self.data]), dots[1 + self.data]
            dot = zero_tangent(x, batch) if dot is None else dot
            beside = jnp.moveaxis(dot, 0, -1) if batch else jnp.expand_dims(dot, -1)
            operands[1 + self.data] = jnp.concatenate([x[..., None], beside], -1)
        results = self._counted_for_one(1 + count, self.primitive.bind(*operands, **params))
        if not self.returns_data:
            return results, []
        joined, *others = results
        dot = jnp.moveaxis(joined[..., 1:], -1, 0) if batch else joined[..., 1]
        return [joined[..., 0], *others], [dot]

    def _batch(
        self, size: int, operands: Operands, axes: Sequence[int | None], **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        """The rule for `jax.vmap`, which gives the results and their batch axes.

        The members travel one after another, so a peer that is not under `jax.vmap` sees them as a
        first axis.
        """
        if any(axis is not None for position, axis in enumerate(axes, -1) if position != self.data):
            raise Error(located(_ONLY_DATA_VARIES, params["site"]))
        operands = list(operands)
        if self.data is not None:
            x, axis = jnp.asarray(operands[1 + self.data]), axes[1 + self.data]
            if axis is None:
                operands[1 + self.data] = jnp.broadcast_to(x, (size, *x.shape))
            else:
                operands[1 + self.data] = jnp.moveaxis(x, axis, 0)
        if self.batched:
            results = self.batched(self, operands, params)
        else:
            results = self.primitive.bind(*operands, **params)
        result_axes: list[int | None] = [None] * len(results)
        if self.returns_data:
            result_axes[0] = 0
        return self._counted_for_one(size, results), result_axes

    def _counted_for_one(self, width: int, results: Sequence[jax.Array]) -> list[jax.Array]:
        """The results, with a message's count divided among the `width` values that shared it."""
        return [*results[:-1], results[-1] // width] if self.returns_count else list(results)


RULES: dict[Primitive, Rule] = {}


def is_differentiable(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def zero_tangent(x: ArrayLike, batch: Shape) -> jax.Array:
    return jnp.zeros((*batch, *jnp.shape(x)), jnp.result_type(x))


def batched_jvp(function: Callable[..., PyTree], batch: Shape) -> Callable[..., PyTree]:
    """Make `function(*tangents) -> (results, their tangents)` take a batch of each tangent."""
    return jax.vmap(function, out_axes=(None, 0)) if batch else function


def is_key(value: object) -> bool:
    """Whether this is an array of JAX's random keys, or the type of one."""
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def integer(value: ArrayLike) -> jax.Array | np.int32:
    """A peer, a tag or a request as an operand."""
    if isinstance(value, jax.Array):
        return value.astype(np.int32)
    return np.int32(value)  # type: ignore[arg-type]


def strong(aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
    """The same shape and dtype, and not weakly typed."""
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def is_in_the_transformer() -> bool:
    """Whether it is mpiad that has called JAX's differentiation, for what it takes to be local."""
    return compat.is_called_from("mpiad.transform")


def refuse_differentiation(*args: object, site: Site, **params: object) -> NoReturn:
    """What JAX finds in place of a JVP or a transpose rule."""
    raise Error(located(_NO_TRANSPOSE if compat.is_transposing() else _ONE_RANK_ONLY, site))
