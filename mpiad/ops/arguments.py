"""Checking the arguments of the calls."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import rules
from mpiad.errors import Error, located, user_site
from mpiad.runtime import communicators, startup
from mpiad.runtime.mpi import MPI


def context_of(comm: MPI.Comm | None) -> rules.Context:
    world = startup.private_world()
    return rules.Context(
        communicators.register(world if comm is None else communicators.checked(comm)), user_site()
    )


def as_array(x: Any) -> jax.Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise Error(
            located(f"Expected an array, and got {type(x).__name__}. Convert it with jnp.asarray.")
        )
    if rules.is_key(x):
        raise Error(located("A random key cannot travel as it is. Send jax.random.key_data(key)."))
    return jnp.asarray(x, jnp.result_type(x))


def check_status(status: Any) -> None:
    if not isinstance(status, MPI.Status | None):
        raise Error(
            located(f"status must be an MPI.Status or None, and is {type(status).__name__}.")
        )


def envelope(context: rules.Context, peer: Any, tag: Any, is_send: bool) -> tuple[Any, Any]:
    """Check what can be checked now. The runtime checks traced peers and tags."""
    role, size = "dest" if is_send else "source", len(context.comm.members)
    peer, tag = as_integer(peer, role), as_integer(tag, "tag")
    special = (MPI.PROC_NULL,) if is_send else (MPI.PROC_NULL, MPI.ANY_SOURCE)
    if isinstance(peer, int) and not 0 <= peer < size and peer not in special:
        raise Error(
            located(
                f"{role} is {peer}, but the ranks are 0 to {size - 1}. Use MPI.PROC_NULL for no"
                " neighbour."
            )
        )
    bound = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0
    if isinstance(tag, int) and not 0 <= tag <= bound and (is_send or tag != MPI.ANY_TAG):
        raise Error(
            located(
                f"tag is {tag}, but must be from 0 to {bound}. Only a receive may use MPI.ANY_TAG."
            )
        )
    return peer, tag


def as_integer(value: Any, role: str) -> Any:
    if (
        isinstance(value, jax.core.Tracer)
        and value.shape == ()
        and jnp.issubdtype(value.dtype, jnp.integer)
    ):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise Error(located(f"{role} must be one integer, and is {value!r}.")) from None
