"""The derivatives of JAX's primitives, for both modes."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from mpiad import compat


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """As `compat.bind`, for use under `jax.jvp` or `jax.vjp`."""
    return compat.bind(eqn, operands)
