"""Which functions, classes and objects belong to JAX or to a library that is written in it."""

from types import FunctionType
from typing import Any, TypeGuard

import jax
from jax.tree_util import PyTreeDef

from mpiad import compat
from mpiad.capture.dispatch.packages import names, package_of

_JAX = names("jax jaxlib")
# Their functions compute from their arguments alone, and can be traced.
_PURE = _JAX | names("equinox optax flax lineax optimistix diffrax interpax")
# The modules of those that do something else, as a part of their names.
_IMPURE = names(
    """
    config debugging callback profiler distributed monitoring compilation_cache
    serialisation serialization training
    """
)
_TREES = names("tree tree_util")


def is_array(thing: object) -> TypeGuard[jax.Array]:
    """Whether this is an array of JAX's with a value, and so no tracer."""
    return isinstance(thing, jax.Array) and not isinstance(thing, jax.core.Tracer)


def is_traceable(function: Any) -> bool:
    """Whether a call of this is one of JAX's, whoever has written the code inside.

    A transformation's result takes the module's name from the function that it wraps, so a function
    is known by its globals.
    """
    if type(function) is FunctionType:
        return _is_pure(str(function.__globals__.get("__name__")))
    if isinstance(function, type):
        return _is_pure(str(function.__module__)) or _is_pure(type(function).__module__)
    is_of_a_class = any(_is_pure(str(base.__module__)) for base in type(function).__mro__)
    return is_of_a_class or package_of(function) == "jaxlib"


def is_a_print(function: object) -> bool:
    return function is jax.debug.print


def only_rearranges(function: Any) -> bool:
    """Whether this hands on the very leaves that it is given, as `jax.tree.map` does."""
    if function is jax.block_until_ready:
        return True
    if type(function) is FunctionType:
        module = str(function.__globals__.get("__name__"))
        return module.startswith("jax.") and module.rpartition(".")[2] in _TREES
    return function is jax.tree_util.Partial


def parts_of(thing: Any) -> list[object]:
    """All that decides what a traceable object or a tree's structure does, or else nothing."""
    if compat.is_jitted(thing) and "__wrapped__" in vars(thing):
        return [thing.__wrapped__]
    if isinstance(thing, PyTreeDef):
        return [thing.node_data(), thing.children()]
    if not hasattr(thing, "__dict__") or not is_traceable(thing):
        return []
    if package_of(type(thing)) not in _JAX:
        return [vars(thing)]
    if not callable(thing):  # It may be mutable, as a reference is.
        return []
    # A wrapper such as `custom_jvp` has copied the settings of the jitted function in it.
    return [[part for part in vars(thing).values() if not _is_a_setting(part)]]


def _is_a_setting(thing: object) -> bool:
    return package_of(type(thing)) in _JAX and not (callable(thing) or is_array(thing))


def _is_pure(module: str) -> bool:
    package, *inner = (part.lstrip("_") for part in module.split("."))
    return package in _PURE and _IMPURE.isdisjoint(inner)
