"""What a printed adjoint starts with: its communicators, constants and checked arguments."""

import argparse
import dataclasses
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike


def split(comm: MPI.Intracomm, groups: Sequence[Sequence[int]]) -> MPI.Comm:
    """A communicator for the rank's group, which is null if it is in none."""
    mine = [(group[0], group.index(comm.rank)) for group in groups if comm.rank in group]
    return comm.Split(*mine[0]) if mine else comm.Split(MPI.UNDEFINED)


def checked(
    comm: MPI.Intracomm, name: str, given: Any, shape: tuple[int, ...], dtype: DTypeLike = float
) -> Any:
    """A copy of an argument. All ranks raise an error if on any it has another shape or kind."""
    try:
        given = np.asarray(given).astype(dtype, "C", "same_kind")
        problem = given.shape != shape and f"has shape {given.shape} in place of {shape}"
    except (TypeError, ValueError) as error:
        problem = f"does not fit: {error}"
    for rank, why in enumerate(comm.allgather(problem)):
        if why:
            raise ValueError(f"On rank {rank}, {name} {why}. Print the adjoint again.")
    return given[()]


def checked_list(comm: MPI.Intracomm, name: str, given: Any, shapes: Sequence[Any]) -> list[Any]:
    """A checked copy of each item of an argument."""
    if not all(comm.allgather(isinstance(given, list | tuple) and len(given) == len(shapes))):
        raise ValueError(f"{name} has another structure: it must have {len(shapes)} items.")
    return [checked(comm, f"{name}[{n}]", given[n], shape) for n, shape in enumerate(shapes)]


def checked_dict(comm: MPI.Intracomm, name: str, given: Any, shapes: dict[Any, Any]) -> Any:
    """A checked copy of each item of an argument."""
    if not all(comm.allgather(isinstance(given, dict) and given.keys() == shapes.keys())):
        raise ValueError(f"{name} has another structure: it must have the keys {list(shapes)}.")
    return {key: checked(comm, f"{name}[{key!r}]", given[key], shapes[key]) for key in shapes}


def checked_in_depth(
    comm: MPI.Intracomm, name: str, given: object, like: object, is_fixed: bool = False
) -> object:
    """A copy of an argument, in the form that it had when this was printed.

    If it does not fit that form on some rank, all ranks raise an error.
    """

    def copied(given: Any, like: Any) -> Any:
        if isinstance(like, dict) and isinstance(given, dict) and like.keys() == given.keys():
            return {key: copied(given[key], like[key]) for key in like}
        if isinstance(like, list) and isinstance(given, list | tuple) and len(like) == len(given):
            return list(map(copied, given, like))
        if like is ... or (given is None and isinstance(like, types.SimpleNamespace | None)):
            return given
        if isinstance(like, types.SimpleNamespace):
            return copied({name: getattr(given, name, None) for name in vars(like)}, vars(like))
        if isinstance(like, dict | list | None):
            raise TypeError("it has another structure")
        if np.shape(given) != np.shape(like):
            raise ValueError(f"it has shape {np.shape(given)} in place of {np.shape(like)}")
        if not is_fixed and np.asarray(like).dtype.kind in "fc":
            return np.asarray(given).astype(like.dtype, "C", "same_kind")[()]
        if not np.array_equal(given, like, equal_nan=np.asarray(like).dtype.kind in "fc"):
            raise ValueError("it has another value")
        return given

    result = problem = None
    try:
        result = copied(given, like)
    except (TypeError, ValueError) as error:
        problem = f"On rank {comm.rank}, {name} is not what this adjoint was printed for: {error}."
    for first in filter(None, comm.allgather(problem)):
        raise ValueError(f"{first} Print the adjoint again for these arguments.")
    return result


def as_dicts(given: Any) -> Any:
    """The argument, with a dict of attributes in place of each dataclass and namespace."""
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        names = [field.name for field in dataclasses.fields(given) if hasattr(given, field.name)]
        names += [name for name in getattr(given, "__dict__", ()) if not hasattr(type(given), name)]
        given = {name: getattr(given, name) for name in names}
    elif isinstance(given, types.SimpleNamespace | argparse.Namespace):
        given = vars(given)
    if isinstance(given, dict):
        return {key: as_dicts(item) for key, item in given.items()}
    if isinstance(given, list | tuple):
        return (list if isinstance(given, list) else tuple)(map(as_dicts, given))
    return given


def shaped_like(given: Any, gradient: Any) -> Any:
    """The gradient in the argument's own dataclasses, namespaces and named tuples."""
    if isinstance(gradient, list | tuple):
        items = list(map(shaped_like, given, gradient))
        if hasattr(given, "_fields"):
            return tuple.__new__(type(given), items)
        return type(gradient)(items)
    if not isinstance(gradient, dict):
        return gradient
    if isinstance(given, dict):
        return {key: shaped_like(given[key], gradient[key]) for key in given}
    record = given.__new__(type(given))
    for name, item in gradient.items():
        object.__setattr__(record, name, shaped_like(getattr(given, name), item))
    return record


def check_shared(comm: MPI.Intracomm, name: str, x: np.ndarray) -> None:
    """Raise unless all ranks pass the same for a replicated argument, which is one variable."""
    first = comm.bcast(x)
    is_equal = np.allclose(x, first, 64 * np.finfo(x.dtype).eps, 0, equal_nan=True)
    if not comm.allreduce(is_equal, MPI.LAND):
        raise ValueError(f"{name} is replicated, but differs among the ranks. Broadcast it first.")


def confirm(comm: MPI.Intracomm, decisions: Sequence[tuple[str, object]]) -> None:
    """Raise on all ranks unless the program's tests have come out as when this was printed."""
    first = next((line for line, is_as_printed in decisions if not is_as_printed), None)
    for rank, line in enumerate(comm.allgather(first)):
        if line and comm.name != "unchecked":
            raise ValueError(f"On rank {rank}, {line} decides otherwise. Print the adjoint again.")


def require(condition: object, text: str) -> None:
    if not condition:
        raise ValueError(text)


def saved(rank: int, digest: str) -> types.SimpleNamespace:
    """The rank's large constants, from the file beside this one."""
    path = Path(__file__).with_suffix(".npz")
    with np.load(path) as file:
        if file["digest"] != digest:
            raise ValueError(f"{path} belongs to another adjoint. Save this one again.")
        mine = [key for key in file if key.endswith(("@", f"@{rank}"))]
        return types.SimpleNamespace(**{key.partition("@")[0]: file[key] for key in mine})
