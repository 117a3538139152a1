"""What is needed of a rank's values, as plain data. None of the program's code runs for this."""

import collections
import enum
import hashlib
import operator
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mpiad.mpi_model import Operation
from mpiad.runtime.mpi import MPI
from mpiad.verifier.farms.needs import Need
from mpiad.verifier.farms.outline import ANY_ITEM, NotShown, PathLink
from mpiad.verifier.mpi import Process

_DEEPEST = 12
_COMPARISONS: dict[str, Callable[[Any, Any], object]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
}
_PURE_PACKAGES = {
    "builtins",
    "math",
    "numpy",
    "collections",
    "_collections",
    "operator",
    "_operator",
}
_IMPURE_BUILTINS = {"input", "open", "id", "hash", "getattr", "load", "loadtxt", "fromfile"}
_SCALARS = int, float, complex, str, bytes, range, slice, type(None), np.generic, np.dtype
_SEQUENCES = list, tuple, collections.deque
_ITERABLES: list[Any] = [range(1), [], (), "", {}, {}.items(), {}.values(), set(), np.zeros(1)]
_ITERATORS: tuple[type, ...] = (*(type(iter(items)) for items in _ITERABLES), enumerate, zip)
_LIST_ITERATOR: type = type(iter([]))
_TUPLE_ITERATOR: type = type(iter(()))
_MISSING = object()


class RankView:
    """Shows one rank's values, and notes the workers to which they refer."""

    def __init__(
        self, process: Process, master: int, size: int, is_needed: Callable[[Operation], bool]
    ) -> None:
        """`is_needed` says whether anything can depend on a send that has matched."""
        self._is_needed = is_needed
        self.process = process
        self._master = master
        self.size = size
        self.peers: list[int] = []
        self.names_workers = False

    def peer(self, rank: Any) -> object:
        if not _is_a_number(rank) or rank not in range(self.size):
            return self.whole(rank)
        if rank in (self._master, self.process.rank):
            return "master" if rank == self._master else "itself"
        self.peers.append(int(rank))
        return "a worker"

    def roster(self, items: dict[Any, object]) -> dict[object, object]:
        """The same dict, with keys that do not show the workers' numbers."""
        return {(place, self.peer(key)): item for place, (key, item) in enumerate(items.items())}

    def request(self, operation: Operation) -> object:
        """Which of the rank's operations one is. The states have what it will bring."""
        if operation.is_cancelled:
            return "cancelled"
        if operation.partner and (
            operation.kind == "send" or not self._is_needed(operation.partner)
        ):
            return "over"
        channel = operation.kind, _other_end(operation)
        earlier = [
            other
            for other in (transfer.operation for transfer in self.process.open.values())
            if other.number < operation.number and (other.kind, _other_end(other)) == channel
        ]
        return operation.kind, self.peer(_other_end(operation)), len(earlier)

    def shown(self, value: Any, need: Need) -> object:
        if isinstance(value, _ITERATORS):
            if need == Need((), "length") and hasattr(value, "__length_hint__"):
                return operator.length_hint(value)
            if type(value) is _TUPLE_ITERATOR and need.path[:1] == (ANY_ITEM,):
                return self.shown(_to_come(value), need)
            self.names_workers |= need.aspect == "peer"
            return self.whole(value)
        if need.path:
            return self._along(value, need.path[0], need._replace(path=need.path[1:]))
        if need.aspect == "peer":
            return self.peer(value)
        is_sized = isinstance(value, (*_SEQUENCES, dict, set, frozenset, str, bytes))
        if need.aspect in ("length", "truth") and is_sized:
            return len(value)
        if isinstance(value, np.ndarray) and need.aspect in ("length", "truth"):
            if need.aspect == "truth":
                raise NotShown("the truth of an array")
            return value.shape
        if need.aspect == "truth" and isinstance(value, _SCALARS):
            return bool(value)
        if need.aspect in ("Is", "IsNot"):
            return value is need.constant
        if need.aspect in ("Eq", "NotEq") and isinstance(value, (*_SEQUENCES, dict)):
            return False  # The constant is no container.
        if need.aspect in _COMPARISONS and isinstance(value, _SCALARS):
            try:
                return bool(_COMPARISONS[need.aspect](value, need.constant))
            except TypeError:
                return "an error"
        return self.whole(value)

    def _along(self, value: Any, link: PathLink, rest: Need) -> object:
        if link.is_attribute:
            found = self._attribute(value, str(link.key))
        elif link.key is ... and isinstance(value, dict):
            # A loop over it gets its keys, which may be ranks.
            self.names_workers |= rest.aspect == "peer" and any(map(_is_a_number, value))
            return [(self.whole(key), self.shown(item, rest)) for key, item in value.items()]
        elif link.key is ... and isinstance(value, _SEQUENCES):
            return [self.shown(item, rest) for item in value]
        elif isinstance(value, dict):
            found = value.get(link.key, _MISSING)
        elif isinstance(value, (*_SEQUENCES, np.ndarray)) and isinstance(link.key, int):
            found = value[link.key] if link.key < len(value) else None
        else:
            found = _MISSING
        if found is _MISSING:
            self.names_workers |= rest.aspect == "peer" and value is not None
            return self.whole(value)
        return self.shown(found, rest)

    def _attribute(self, value: Any, name: str) -> object:
        if isinstance(value, MPI.Comm) and value.handle in self.process.comms:
            comm = self.process.comms[value.handle]
            if name not in ("rank", "size"):
                raise NotShown(f"a communicator's {name}")
            return comm.rank if name == "rank" else len(comm.members)
        if isinstance(value, MPI.Status | ModuleType | type) or hasattr(value, "_fields"):
            return getattr(value, name, _MISSING)
        if isinstance(value, np.ndarray) and name in ("shape", "size", "dtype", "ndim"):
            return getattr(value, name)
        if isinstance(getattr(type(value), name, None), property):
            raise NotShown(f"the property {name}")
        return getattr(value, "__dict__", {}).get(name, _MISSING)

    def whole(self, value: Any, depth: int = _DEEPEST) -> object:
        """All that can be told of a value."""
        if isinstance(value, (*_SCALARS, enum.Enum)):
            return value if type(value) in (int, str, type(None)) else repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, str(value.dtype), hashlib.blake2b(value.tobytes()).digest()
        if not depth:
            raise NotShown("a structure that nests too deeply")
        if isinstance(value, (*_SEQUENCES, set, frozenset, bytearray)):
            return type(value).__name__, [self.whole(item, depth - 1) for item in value]
        if isinstance(value, dict):
            return "dict", [self.whole(item, depth - 1) for item in value.items()]
        if isinstance(value, _ITERATORS):
            return self.whole(_to_come(value), depth - 1)
        if isinstance(value, MPI.Comm | MPI.Request | MPI.Status | MPI.Op | MPI.Datatype):
            return self._of_mpi(value)
        if isinstance(value, type) and "random" not in value.__module__:
            return value.__name__
        if _is_pure(value):
            return value.__name__
        if isinstance(value, SimpleNamespace) or _is_plain_instance(value):
            return type(value).__name__, self.whole(vars(value), depth - 1)
        raise NotShown(getattr(value, "__name__", f"a {type(value).__name__}"))

    def _of_mpi(self, value: MPI.Comm | MPI.Request | MPI.Status | MPI.Op | MPI.Datatype) -> object:
        if isinstance(value, MPI.Status):
            self.names_workers = True
            return value.source, value.tag, value.count
        if isinstance(value, MPI.Comm) and value.handle in self.process.comms:
            return self.process.comms[value.handle].context.key
        if isinstance(value, MPI.Request):
            state = self.process.requests.get(value)
            operations = [t.operation for t in state.transfers if t.operation] if state else []
            return list(map(self.request, operations))
        return value.handle


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float | np.number)


def _other_end(operation: Operation) -> int:
    return operation.partner.rank if operation.partner else operation.peer


def _to_come(iterator: Any) -> object:
    """What decides the items that an iterator has yet to give."""
    _, arguments, *position = iterator.__reduce__()
    if type(iterator) is _TUPLE_ITERATOR:
        return arguments[0][position[0] :] if position else ()
    if position and type(iterator) is _LIST_ITERATOR:  # Its list may yet change.
        return position, arguments[0][position[0] :]
    return arguments, position


def _is_pure(function: object) -> bool:
    """Whether a function of a library's depends on its arguments alone."""
    if isinstance(function, np.ufunc):
        return True
    module = str(getattr(function, "__module__", ""))
    is_known = module.partition(".")[0] in _PURE_PACKAGES and "random" not in module
    is_bound = not isinstance(getattr(function, "__self__", None), ModuleType | None)
    is_function = callable(function) and hasattr(function, "__name__")
    return (
        is_function
        and is_known
        and not is_bound
        and getattr(function, "__name__", "") not in _IMPURE_BUILTINS
    )


def _is_plain_instance(value: object) -> bool:
    return (
        type(value).__module__ == "__main__" and hasattr(value, "__dict__") and not callable(value)
    )
