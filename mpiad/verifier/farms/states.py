"""The state of a run at one of the master's choices, as far as any later call can depend on it.

A rank's part is where it is, what `demands` wants of its variables, the messages and collectives of
its that are outstanding, and the steps that it has made since the oldest of those. The steps tell
where it would be if MPI buffered nothing.
"""

import ast
import builtins
import collections
import enum
import hashlib
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mpiad.mpi_model import PICKLED, Operation, World
from mpiad.runtime.mpi import MPI
from mpiad.verifier.farms import notes
from mpiad.verifier.farms.demands import DATA, Analysis
from mpiad.verifier.farms.needs import NAMES, UNFOLLOWED, Demand, Need
from mpiad.verifier.farms.outline import Function, NotShown, PathLink, ScopedName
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
_MISSING = object()


class FarmState(NamedTuple):
    key: bytes
    kinds: Mapping[int, Hashable]  # By worker. Those of one kind can stand for each other.


class _RankPart(NamedTuple):
    text: str
    peers: Sequence[int]  # The workers to which it refers, in the order of the text's mentions.
    names_workers: bool  # Whether their numbers matter.


class States:
    """Takes the states of one run."""

    def __init__(
        self, analysis: Analysis, master: int, processes: Callable[[int], Process], path: str
    ) -> None:
        self._analysis = analysis
        self._master = master
        self._processes = processes
        self._path = path
        self._parts: dict[int, tuple[Hashable, _RankPart]] = {}  # Each rank's latest.
        self._positions: dict[int, Sequence[object]] = {}  # By the id of the script's code.

    def take(self, world: World) -> FarmState:
        outstanding: dict[int, list[Operation]] = {rank: [] for rank in world.ranks}
        rounds = world.matching.rounds.open.values()
        shares = [operation for round in rounds for operation in round.operations.values()]
        for operation in (*world.matching.unreceived(), *shares):
            outstanding[operation.rank].append(operation)
        parts = {rank: self._part(world, rank, outstanding[rank]) for rank in world.ranks}
        workers = dict(parts)
        master = workers.pop(self._master)
        kinds: dict[int, Hashable]
        if master.names_workers or any(p.names_workers or p.peers for p in workers.values()):
            kinds = {rank: rank for rank in workers}
            description: object = list(parts.values())
        else:
            kinds = {
                rank: (part.text, *(n for n, peer in enumerate(master.peers) if peer == rank))
                for rank, part in workers.items()
            }
            description = master.text, sorted(map(repr, kinds.values()))
        return FarmState(hashlib.blake2b(repr(description).encode()).digest(), kinds)

    def _part(self, world: World, rank: int, outstanding: list[Operation]) -> _RankPart:
        state = world.ranks[rank]
        outstanding.sort(key=lambda operation: operation.number)
        version = len(state.steps), *outstanding
        if rank in self._parts and self._parts[rank][0] == version:
            return self._parts[rank][1]
        view = _View(self._processes(rank), self._master, len(world.ranks))
        assert state.step
        frames = [] if state.step.wants == "end" else list(self._frames(view.process))
        demands = {demand for frame in frames for demand in self._demands(frame)}
        since = min((operation.posted for operation in outstanding), default=len(state.steps) - 1)
        description = (
            [self._position(frame) for frame in frames],
            [self._shown(view, frames, demand) for demand in sorted(demands, key=_order)],
            [self._described(view, operation) for operation in outstanding],
            [
                (step.site.line, [(op.kind, view.peer(op.peer)) for op in step.operations])
                for step in state.steps[since:]
            ],
            [op.tag for op in state.step.operations if op.kind != "send"],
        )
        part = _RankPart(repr(description), view.peers, view.names_workers)
        self._parts[rank] = version, part
        return part

    def _frames(self, process: Process) -> Iterator[FrameType]:
        """A waiting rank's frames, from the innermost to the script's own."""
        frame = process.frame
        while frame and frame.f_code.co_filename == self._path:
            yield frame
            if frame.f_code.co_name == "<module>":
                return
            frame = frame.f_back
        raise NotShown(f"the call at {process.site} is not made by the script alone")

    def _position(self, frame: FrameType) -> object:
        """Where a frame's call is in the source. Its instruction changes as Python warms up."""
        code = frame.f_code
        if id(code) not in self._positions:
            self._positions[id(code)] = list(code.co_positions())
        return self._positions[id(code)][frame.f_lasti // 2]

    def _demands(self, frame: FrameType) -> frozenset[Demand]:
        if frame.f_lineno not in self._analysis.demands:
            raise NotShown(f"line {frame.f_lineno} has a call that cannot be followed")
        return self._analysis.demands[frame.f_lineno]

    def _shown(self, view: "_View", frames: Sequence[FrameType], demand: Demand) -> object:
        variable, need = demand
        if variable == UNFOLLOWED:
            raise NotShown(str(need.constant))
        if variable == NAMES:
            is_worker = need.constant in range(view.size) and need.constant != self._master
            view.names_workers |= need.constant is None or is_worker
            return None
        try:
            return [view.shown(value, need) for value in _values(variable, frames)]
        except NotShown as error:
            name = variable.name or "a loop"
            raise NotShown(f"later calls may depend on {name}, which involves {error}") from None

    def _described(self, view: "_View", operation: Operation) -> object:
        parts: list[object] = []
        for need in sorted(self._analysis.sent([operation.site.line]), key=repr):
            inner = need._replace(path=need.path[1:])
            if operation.share:
                parts.append(repr(operation.share.gives))
            elif need.path[0] == DATA:
                parts.append(view.shown(_contents(operation), inner))
            else:
                parts.append(view.shown(operation.tag, inner))
        root = operation.share and operation.share.root
        peer = view.peer(operation.peer if root is None else root)
        return operation.site.line, operation.call, operation.context.key, peer, parts


def _order(demand: Demand) -> str:
    scope, name = demand.variable
    return repr((id(scope), name, demand.need))


def _contents(send: Operation) -> object:
    if send.amount.types == PICKLED:
        return MPI.pickle.loads(send.data)
    if len(send.amount.types) != 1:
        return send.data
    return np.frombuffer(send.data, send.amount.types[0])


def _values(variable: ScopedName, frames: Sequence[FrameType]) -> list[object]:
    """What a variable holds: nothing if it is unbound, and more if a comprehension hides it."""
    scope, name = variable
    if isinstance(scope, ast.For | ast.comprehension):
        iterators = frames[0].f_globals[notes.HOOKS].iterators
        return [iterators.get(notes.position(scope.iter))]
    found, inner = [], []
    for frame in frames:
        code = frame.f_code
        inner.append(frame)
        if code.co_name.startswith("<") and code.co_name != "<module>":
            continue
        if isinstance(scope, Function):
            is_own = (code.co_name, code.co_firstlineno) == (scope.name, scope.lineno)
            is_own |= name in code.co_freevars
        else:
            is_own = code.co_name == "<module>"
        found += [own.f_locals[name] for own in inner if is_own and name in own.f_locals]
        inner = []
    if not found and scope is None and hasattr(builtins, name):
        return [getattr(builtins, name)]
    return found


class _View:
    """Turns what one rank's values are needed for into plain data, running none of its code."""

    def __init__(self, process: Process, master: int, size: int) -> None:
        self.process = process
        self._master = master
        self.size = size
        self.peers: list[int] = []
        self.names_workers = False

    def peer(self, rank: object) -> object:
        if not isinstance(rank, int | float | np.number) or rank not in range(self.size):
            return self.whole(rank)
        if rank in (self._master, self.process.rank):
            return "master" if rank == self._master else "itself"
        self.peers.append(int(rank))
        return "a worker"

    def shown(self, value: Any, need: Need) -> object:
        if isinstance(value, _ITERATORS):
            if need == Need((), "length") and hasattr(value, "__length_hint__"):
                return operator.length_hint(value)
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
            return self.whole(value.__reduce__()[1:], depth - 1)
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
            return [op.partner is not None or self.peer(op.peer) for op in operations]
        return value.handle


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
