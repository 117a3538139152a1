"""Reading one call of a kernel, from a description of its arguments."""

import inspect
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from mpiad.compat import numba as compat_numba
from mpiad.kernels.form import Block, ElementStore, SideEffect, Unknown, Var, sliced
from mpiad.kernels.read.arrays import stored
from mpiad.kernels.read.building import leaves, like
from mpiad.kernels.read.frozen import FrozenGlobals
from mpiad.kernels.read.reading import KernelReader


class Leaf(NamedTuple):
    """A number or an array among the arguments."""

    type: types.Type
    memory: int  # The same for arrays that overlap.
    is_active: bool


class Instance(NamedTuple):
    """An instance of a jitclass among the arguments."""

    type: types.ClassInstanceType
    fields: tuple[object, ...]


class Pattern(NamedTuple):
    """The arguments of a call, with `...` for each leaf and a tuple for each list."""

    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...]
    # The classes of the tuples, without which two named tuples with other names would be equal.
    tuple_classes: tuple[type, ...]


class Outline(NamedTuple):
    """A call that has been read.

    Its parameters are the leaves, the states of the random `generators`, and then the global arrays
    in `tables`.
    """

    parameters: list[Var]
    generators: list[str]
    tables: list[np.ndarray]
    body: Block
    result: object
    prints: bool
    frozen: FrozenGlobals


@global_compiler_lock  # type: ignore[untyped-decorator]
def read(function: object, pattern: Pattern, flat: Sequence[Leaf]) -> Outline:
    """Bring a call and all that it calls into one form, or raise `Unknown`."""
    reader, given = KernelReader(), list[Var]()
    builder = reader.builder

    def entered(thing: object, name: str) -> object:
        if thing is ...:
            leaf = flat[len(given)]
            variable = builder.variable(leaf.type, name)
            given.append(variable)
            builder.owners[variable] = leaf.memory
            return variable
        if isinstance(thing, Instance):
            fields = {own: entered(x, own) for own, x in zip(thing.type.struct, thing.fields)}
            return SimpleNamespace(__numba__=thing.type, **fields)
        if isinstance(thing, tuple):
            return like(thing, map(entered, thing, getattr(thing, "_fields", [name] * len(thing))))
        return thing

    try:
        args = list(map(entered, pattern.args, _parameter_names(function, len(pattern.args))))
        kwargs = {key: entered(x, key) for key, x in pattern.kwargs}
        result = stored(builder, reader.call(function, *args, **kwargs))
        body = sliced(
            builder.block, set(_results(result)), lambda x: isinstance(x, ElementStore | SideEffect)
        )
    except Unknown as error:
        raise Unknown(str(error), builder.site) from None
    except Exception as error:
        # What is read was written for numba, and may ask anything of the reader.
        raise Unknown(
            "a call or an attribute in a form that has no translation", builder.site
        ) from error
    outside = reader.outside.values()
    parameters = [*given, *builder.states.values(), *(variable for variable, _ in outside)]
    tables = [table for _, table in outside]
    return Outline(
        parameters, list(builder.states), tables, body, result, builder.prints, reader.frozen
    )


def _parameter_names(function: object, count: int) -> list[str]:
    python = getattr(compat_numba.dispatcher_of(function), "py_func", None)
    return [*(inspect.signature(python).parameters if python else ()), *["x"] * count][:count]


def _results(value: object) -> Iterator[Var]:
    if isinstance(value, tuple):
        for item in value:
            yield from _results(item)
    elif value is not None and not isinstance(value, Var):
        raise Unknown(f"a {type(value).__name__} as its result")
    else:
        yield from leaves(value)
