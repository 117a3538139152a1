"""Remembering the arguments of every persistent request, which neither MPI nor mpi4py shows
afterwards.

Programs make these requests once, long before a recording begins. So mpi4py's `*_init` methods are
wrapped for good when mpiad is imported. The wrappers pass everything on unchanged.
"""

import contextlib
import functools
import inspect
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mpiad.compat.mpi4py import replace_methods
from mpiad.runtime.mpi import MPI


class Origin(NamedTuple):
    method: Callable[..., Any]
    comm: MPI.Comm
    # As they were then: a program may free its datatypes and reuse its lists of counts.
    arguments: dict[str, Any]
    number: int  # For a collective, its place among those made on the communicator, from 1.


class _Frozen(NamedTuple):
    """A derived datatype. A duplicate would have to be freed before MPI ends."""

    pickled: bytes


_origins: dict[int, Origin] = {}


def origin(request: MPI.Prequest) -> Origin | None:
    return _origins.get(id(request))


@contextlib.contextmanager
def thawed(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    made: list[MPI.Datatype] = []

    def thaw(thing: Any) -> Any:
        if type(thing) is _Frozen:
            made.append(pickle.loads(thing.pickled).Commit())
            return made[-1]
        return type(thing)(map(thaw, thing)) if type(thing) in (list, tuple) else thing

    try:
        yield {name: thaw(argument) for name, argument in arguments.items()}
    finally:
        for datatype in made:
            datatype.Free()


def _freeze(thing: Any, is_buffer: bool = False) -> Any:
    if isinstance(thing, list | tuple):
        items = [_freeze(item, is_buffer and not place) for place, item in enumerate(thing)]
        return items if isinstance(thing, list) else tuple(items)
    if isinstance(thing, MPI.Datatype) and not thing.is_predefined:
        return _Frozen(pickle.dumps(MPI.Datatype(thing)))
    return thing.copy() if isinstance(thing, np.ndarray) and not is_buffer else thing


@functools.cache
def parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _remembering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def remembering(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        request = method(self, *args, **kwargs)
        given = dict(zip(parameters(method), args)) | kwargs
        number = (
            0
            if "dest" in given or method.__name__.lower().endswith("recv_init")
            else _next_number(self)
        )
        # An argument that MPI ignores on this rank may be invalid.
        with contextlib.suppress(ValueError, MPI.Exception):
            arguments = {
                name: _freeze(argument, name.endswith("buf")) for name, argument in given.items()
            }
            _origins[id(request)] = Origin(method, self, arguments, number)
            weakref.finalize(request, _origins.pop, id(request), None)
        return request

    return remembering


def _next_number(comm: MPI.Comm) -> int:
    counter: Any = MPI.Comm.Get_attr(comm, _keyval())
    if counter is None:
        MPI.Comm.Set_attr(comm, _keyval(), counter := itertools.count(1))
    return int(next(counter))


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()


def install() -> None:
    for kind in (MPI.Comm, MPI.Intracomm, MPI.Topocomm):
        wrapped = {
            name: _remembering(method)
            for name, method in vars(kind).items()
            if name.endswith("_init")
        }
        replace_methods(kind, wrapped)
