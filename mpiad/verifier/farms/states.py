"""The state of a run at one of the master's choices, as far as any later call can depend on it.

A rank's part is where it is, what `demands` wants of its variables, the operations of its that are
outstanding, and the steps that it has made since the oldest send or collective among those. The
steps tell where it would be if MPI buffered nothing. A message is outstanding, and part of its
sender's state, until it has matched. If anything of it is needed, it stays so until the wait for
its receive has returned.
"""

import ast
import builtins
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

import numpy as np

from mpiad.mpi_model import ANY, PICKLED, Operation, World
from mpiad.runtime.mpi import MPI
from mpiad.verifier.farms import notes
from mpiad.verifier.farms.demands import Analysis
from mpiad.verifier.farms.mpi_calls import DATA, TAG
from mpiad.verifier.farms.needs import NAMES, UNFOLLOWED, Demand, Need
from mpiad.verifier.farms.outline import Function, NotShown, ScopedName, span
from mpiad.verifier.farms.views import RankView
from mpiad.verifier.mpi import Process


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
        self._calls = analysis.calls
        self._rosters = analysis.rosters.variables
        self._master = master
        self._processes = processes
        self._path = path
        self._parts: dict[int, tuple[Hashable, _RankPart]] = {}  # Each rank's latest.
        self._positions: dict[int, Sequence[object]] = {}  # By the id of the script's code.
        self._data: dict[Operation, bytes] = {}  # Of the sends. The model drops it at a match.
        self._wanted: dict[tuple[int, ...], Sequence[Demand]] = {}  # By the lines on a stack.
        self._sent: dict[int, Sequence[Need]] = {}  # These two are by line.
        self._needed: dict[int, bool] = {}

    def note(self, operation: Operation) -> None:
        if operation.kind == "send":
            self._data[operation] = operation.data

    def take(self, world: World) -> FarmState:
        outstanding: dict[int, list[Operation]] = {rank: [] for rank in world.ranks}
        for operation in self._outstanding(world):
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

    def _outstanding(self, world: World) -> Iterator[Operation]:
        yield from world.matching.unreceived()
        yield from world.matching.unanswered()
        for round in world.matching.rounds.open.values():
            yield from round.operations.values()
        for process in map(self._processes, world.ranks):
            opened = (transfer.operation for transfer in process.open.values())
            receives = [operation for operation in opened if operation.kind == "receive"]
            yield from filter(self._is_needed, filter(None, (op.partner for op in receives)))
            filling = [receive for receive in receives if self._fills_what_matters(receive)]
            if len(filling) > 1:  # A state does not say which buffer belongs to which.
                line = filling[0].site.line
                raise NotShown(f"later calls may depend on the buffers that line {line} fills")

    def _is_needed(self, send: Operation) -> bool:
        """Whether anything can depend on a message that has matched, or on whose it is."""
        if send.site.line not in self._needed:
            self._needed[send.site.line] = bool(self._calls.taken(send.site.line))
        return self._needed[send.site.line]

    def _fills_what_matters(self, receive: Operation) -> bool:
        return not receive.call.islower() and bool(self._calls.received.get(receive.site.line))

    def _part(self, world: World, rank: int, outstanding: list[Operation]) -> _RankPart:
        state = world.ranks[rank]
        outstanding.sort(key=lambda operation: operation.number)
        version = len(state.steps), *((op, op.partner) for op in outstanding)
        if rank in self._parts and self._parts[rank][0] == version:
            return self._parts[rank][1]
        view = RankView(self._processes(rank), self._master, len(world.ranks), self._is_needed)
        assert state.step
        frames = [] if state.step.wants == "end" else list(self._frames(view.process))
        receives = [operation for operation in outstanding if operation.kind == "receive"]
        given = [operation for operation in outstanding if operation.kind != "receive"]
        since = min((op.posted for op in given if not op.partner), default=len(state.steps))
        if all(receive.peer != ANY for receive in receives):  # Only then is their order no matter.
            receives.sort(key=lambda receive: receive.peer)
        description = (
            [self._position(frame) for frame in frames],
            [self._shown(view, frames, demand) for demand in self._demands(frames)],
            [self._described(view, operation) for operation in given],
            [(op.site.line, op.context.key, view.peer(op.peer), op.tag) for op in receives],
            [
                (step.site.line, [(op.kind, view.peer(op.peer)) for op in step.operations])
                for step in state.steps[since:]
                if step.completed  # Failed polls and sleeps hold no rank up.
            ],
            [(view.request(op), op.kind == "probe" and op.tag) for op in state.step.operations],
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

    def _demands(self, frames: Sequence[FrameType]) -> Sequence[Demand]:
        lines = tuple(frame.f_lineno for frame in frames)
        if lines not in self._wanted:
            if unknown := [line for line in lines if line not in self._calls.demands]:
                raise NotShown(f"line {unknown[0]} has a call that cannot be followed")
            demands = {demand for line in lines for demand in self._calls.demands[line]}
            self._wanted[lines] = sorted(demands, key=_order)
        return self._wanted[lines]

    def _shown(self, view: RankView, frames: Sequence[FrameType], demand: Demand) -> object:
        variable, need = demand
        if variable == UNFOLLOWED:
            raise NotShown(str(need.constant))
        if variable == NAMES:
            is_worker = need.constant in range(view.size) and need.constant != self._master
            view.names_workers |= need.constant is None or is_worker
            return None
        values = _values(variable, frames)
        try:
            if variable in self._rosters and (need.path or need.aspect not in ("length", "truth")):
                values = [view.roster(value) for value in values if isinstance(value, dict)]
            return [view.shown(value, need) for value in values]
        except NotShown as error:
            name = variable.name or "a loop"
            raise NotShown(f"later calls may depend on {name}, which involves {error}") from None

    def _described(self, view: RankView, operation: Operation) -> object:
        parts: list[object] = []
        line = operation.site.line
        if line not in self._sent:
            self._sent[line] = sorted(self._calls.sent([line]), key=repr)
        for need in self._sent[line]:
            inner = need._replace(path=need.path[1:])
            if operation.share:
                parts.append(repr(operation.share.gives))
            elif need.path[0] == DATA:
                parts.append(view.shown(_contents(operation, self._data[operation]), inner))
            elif need.path[0] == TAG:
                parts.append(view.shown(operation.tag, inner))
        root = operation.share and operation.share.root
        peer = view.peer(operation.peer if root is None else root)
        receive = operation.partner
        taker = receive and self._fills_what_matters(receive) and receive.site.line
        return line, operation.call, operation.context.key, peer, taker, parts


def _order(demand: Demand) -> str:
    scope, name = demand.variable
    return repr((id(scope), name, demand.need))


def _contents(send: Operation, data: bytes) -> object:
    if send.amount.types == PICKLED:
        return MPI.pickle.loads(data)
    if len(send.amount.types) != 1:
        return data
    return np.frombuffer(data, send.amount.types[0])


def _values(variable: ScopedName, frames: Sequence[FrameType]) -> list[object]:
    """What a variable holds: nothing if it is unbound, and more if a comprehension hides it."""
    scope, name = variable
    if isinstance(scope, ast.For | ast.comprehension):
        iterators = frames[0].f_globals[notes.HOOKS].iterators
        return [iterators.get(span(scope.iter))]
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
