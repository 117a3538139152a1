"""Remembering the arguments of persistent requests, which MPI does not show afterwards.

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
from mpiad.mpi_table import COLLECTIVE_METHODS
from mpiad.runtime.mpi import MPI


class RequestOrigin(NamedTuple):
    """The call that made a persistent request."""

    method: Callable[..., MPI.Prequest]
    comm: MPI.Comm
    # As they were then: a program may free its datatypes and reuse its lists of counts.
    arguments: dict[str, Any]
    number: int  # For a collective, its place among those made on the communicator, from 1.


class _Frozen(NamedTuple):
    """A derived datatype. A duplicate would have to be freed before MPI ends."""

    pickled: bytes


_origins: dict[int, RequestOrigin] = {}  # By a request's id, for as long as the request lives.


def origin(request: MPI.Prequest) -> RequestOrigin | None:
    return _origins.get(id(request))


@contextlib.contextmanager
def thawed(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A request's arguments with their derived datatypes made again, for the length of a block."""
    made: list[MPI.Datatype] = []

    def thaw(thing: Any) -> object:
        if type(thing) is _Frozen:
            made.append(pickle.loads(thing.pickled).Commit())
            return made[-1]
        return type(thing)(map(thaw, thing)) if type(thing) in (list, tuple) else thing

    try:
        yield {name: thaw(argument) for name, argument in arguments.items()}
    finally:
        for datatype in made:
            datatype.Free()


def _freeze(thing: object, is_buffer: bool = False) -> object:
    """A copy of an argument that the program cannot change. A buffer itself is not copied."""
    if isinstance(thing, list | tuple):
        items = [_freeze(item, is_buffer and not place) for place, item in enumerate(thing)]
        return items if isinstance(thing, list) else tuple(items)
    if isinstance(thing, MPI.Datatype) and not thing.is_predefined:
        return _Frozen(pickle.dumps(MPI.Datatype(thing)))
    return thing.copy() if isinstance(thing, np.ndarray) and not is_buffer else thing


@functools.cache
def parameters(method: Callable[..., object]) -> list[str]:
    """The names of the arguments of one of mpi4py's methods, less `self`."""
    return list(inspect.signature(method).parameters)[1:]


def _remembering(method: Callable[..., MPI.Prequest]) -> Callable[..., MPI.Prequest]:
    @functools.wraps(method)
    def remembering(self: MPI.Comm, *args: object, **kwargs: object) -> MPI.Prequest:
        request = method(self, *args, **kwargs)
        given = dict(zip(parameters(method), args)) | kwargs
        number = _next_number(self) if method.__name__ in COLLECTIVE_METHODS else 0
        # An argument that MPI ignores on this rank may be invalid.
        with contextlib.suppress(ValueError, MPI.Exception):
            arguments = {
                name: _freeze(argument, name.endswith("buf")) for name, argument in given.items()
            }
            _origins[id(request)] = RequestOrigin(method, self, arguments, number)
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
