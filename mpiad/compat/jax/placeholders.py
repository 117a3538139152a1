"""Tracers that belong to no transformation, for the data that a function closes over.

JAX bakes a closure's arrays into the innermost jaxpr, but passes a tracer that it does not know
outward, through every `jit` and loop. So a `Placeholder` that the function uses comes out as a
constant of the outermost jaxpr, where it can be told by its class.
"""

from contextlib import AbstractContextManager
from typing import Any

import jax

from mpiad.compat.jax.internals import JAX

with JAX.expecting("it has make_user_context, and a Trace needs no arguments"):
    _GENERATION = jax.make_user_context(default_value=None)
    _NO_TRANSFORMATION = jax.core.Trace()


class Placeholder(jax.core.Tracer):
    """Stands for an array while a function is traced. `meaning` is for whoever has made it."""

    __slots__ = ("meaning",)

    def __init__(self, aval: Any, meaning: Any) -> None:
        super().__init__(_NO_TRANSFORMATION, aval)
        self.meaning = meaning

    def full_lower(self) -> "Placeholder":
        return self


def own_traces(generation: int) -> AbstractContextManager[object]:
    """In the block, JAX uses only the cached traces that were made with the same `generation`.

    Any others have baked in what placeholders now stand for. And those that are made here hold
    placeholders, so the program itself must never meet them.
    """
    return _GENERATION(generation)
