"""Running a master and its workers until every state has been left by every kind of message."""

import functools
import math
import random
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType

from mpiad.mpi_model import ANY, Operation, RankStep, World
from mpiad.mpi_model.polling import Success
from mpiad.mpi_table import COLLECTIVE_METHODS
from mpiad.scripts import Script
from mpiad.verifier.farms import notes
from mpiad.verifier.farms.demands import DATA, Analysis, LineFacts
from mpiad.verifier.farms.outline import NotShown, ScriptOutline
from mpiad.verifier.farms.states import FarmState, States
from mpiad.verifier.mpi import Process
from mpiad.verifier.ranks import Main
from mpiad.verifier.search import RunSearch

Preference = Callable[[Sequence[int]], int]  # From the senders that have a message, to one of them.

_FEWEST_RUNS = 50  # A smaller budget is left to the plain search.
_SHARE_OF_THE_BUDGET = 0.3  # With fewer orders than this, the plain search will finish.
_SECONDS_FACTOR = 2  # On the budget of time.
_MOST_STATES = 4000
_FAVOURITES = _SHUFFLES = 8
_BLOCKING = {"recv", "Recv", "sendrecv", "Sendrecv", "Sendrecv_replace", "probe", "Probe"}
_SENDS = {"send", "Send", "ssend", "Ssend", "isend", "Isend", "issend", "Issend"}


class _NewFacts(Exception):
    """A run has shown something that the analysis did not know."""


class _Over(Exception):
    """The search has a finding or a gap, so that there is nothing left to show."""


def master_of(first: World, runs: int) -> int | None:
    """The one rank that had a choice of senders, if there are too many orders to run them all."""
    open_ones = [choice for choice in first.choices if len(choice.options) > 1]
    choosers = {choice.rank for choice in open_ones}
    orders = sum(math.log(len(choice.options)) for choice in open_ones)
    is_worthwhile = runs >= _FEWEST_RUNS and orders > math.log(runs * _SHARE_OF_THE_BUDGET)
    takes_messages = all(choice.subject.call in _BLOCKING for choice in open_ones)
    return choosers.pop() if is_worthwhile and takes_messages and len(choosers) == 1 else None


class _StateGraph:
    """The states that runs have reached, and where each kind of message has led from them."""

    def __init__(self) -> None:
        self.untried: dict[bytes, set[Hashable]] = {}  # Only for states that have any.
        self.paths: dict[bytes, tuple[int, ...]] = {}  # The senders that first led to each.
        self.successors: dict[tuple[bytes, Hashable], bytes] = {}

    def reach(self, state: FarmState, senders: Sequence[int], path: Sequence[int]) -> None:
        if state.key not in self.paths:
            self.paths[state.key] = tuple(path)
            self.untried[state.key] = {state.kinds[sender] for sender in senders}
        if len(self.paths) > _MOST_STATES:
            raise NotShown(f"the ranks can be in more than {_MOST_STATES:,} states that differ")

    def promising(self, state: FarmState, senders: Sequence[int]) -> Sequence[int]:
        """The senders whose message leads to something new, at once or after one more."""
        untried = self.untried.get(state.key, ())
        return [s for s in senders if state.kinds[s] in untried] or [
            s for s in senders if self.successors.get((state.key, state.kinds[s])) in self.untried
        ]

    def leave(self, key: bytes, kind: Hashable) -> None:
        if key in self.untried:
            self.untried[key].discard(kind)
            if not self.untried[key]:
                del self.untried[key]

    def connect(self, move: tuple[bytes, Hashable] | None, key: bytes) -> None:
        if move and self.successors.setdefault(move, key) != key:
            raise NotShown("the order of the messages reaches a later call in a way that is hidden")


class _Schedule:
    """Steers one run: along a path, then by a preference, or else towards what is untried."""

    def __init__(
        self, farm: "Farm", path: Sequence[int] = (), preference: Preference | None = None
    ) -> None:
        self.master = farm.master
        self._farm = farm
        self._path = path
        self._preference = preference
        self.world = World(farm.ranks, {}, self)
        self.states: States | None = None
        self.doubt: NotShown | None = None
        self.move: tuple[bytes, Hashable] | None = None  # The latest state, and the kind taken.
        self._taken: list[int] = []
        self._early: set[Operation] = set()  # What was over before the master's first choice.

    def operations(self) -> list[Operation]:
        """The run's operations that may depend on the order, or that an order may find pending."""
        steps = [step for rank in self.world.ranks.values() for step in rank.steps]
        return [op for step in steps for op in step.posts if op not in self._early]

    def pick(self, subject: Operation | RankStep, options: Sequence[Hashable]) -> int:
        if subject.call not in _BLOCKING:
            return 0
        outcomes = [option.outcome if isinstance(option, Success) else option for option in options]
        senders = [outcome for outcome in outcomes if isinstance(outcome, int)]
        if not self._taken:
            self._early = set(filter(_is_over, self.operations()))
        state = self._state(senders)
        place = len(self._taken)
        if place < len(self._path) and self._path[place] in senders:
            sender = self._path[place]
        elif place > self._farm.longest:  # A favourite could keep the others waiting for ever.
            sender = senders[0]
        elif self._preference:
            sender = self._preference(senders)
        else:
            promising = state and self._farm.graph.promising(state, senders)
            sender = self._farm.random.choice(promising or senders)
        self._taken.append(sender)
        if state:
            self.move = state.key, state.kinds[sender]
            self._farm.graph.leave(*self.move)
        return senders.index(sender)

    def _state(self, senders: Sequence[int]) -> FarmState | None:
        if not self.states or self.doubt:
            return None
        try:
            if self.master in senders:
                raise NotShown("the master sends to itself")
            state = self.states.take(self.world)
            self._farm.graph.connect(self.move, state.key)
            self._farm.graph.reach(state, senders, self._taken)
        except NotShown as doubt:
            self.doubt = doubt
            return None
        return state


class Farm:
    """The reduced search. `run` takes a world to its end, with each rank calling the `Main`."""

    def __init__(
        self,
        script: Script,
        master: int,
        search: RunSearch,
        run: Callable[[World, Main], None],
        processes: Callable[[int], Process],
    ) -> None:
        self._script = script
        self.master = master
        self.ranks = search.ranks
        self._search = search
        self._run_world = run
        self._processes = processes
        self.random = random.Random(0)
        self.graph = _StateGraph()
        self.longest = 0  # Of the choices in a run that is steered.
        self._facts = LineFacts()
        self._witnessed: set[tuple[int, Hashable]] | None = None

    def explore(self, first: World) -> None:
        """Settle the search, or else leave in it why that could not be done."""
        self.longest = 4 * len(first.choices) + 100
        try:
            try:
                outline = ScriptOutline(self._script.tree)
                while not self._covers(Analysis(outline, self._facts)):
                    pass
                self._search.settle_by_reduction()
            except NotShown as doubt:
                self._search.doubt = str(doubt)
                # Lopsided orders find what the plain search would reach only much later.
                code = compile(self._script.tree, self._script.path, "exec", dont_inherit=True)
                for preference in self._preferences():
                    self._run(_Schedule(self, (), preference), code)
        except _Over:
            pass

    def _covers(self, analysis: Analysis) -> bool:
        """Explore every state. Returns False if the analysis must be made again first."""
        code = notes.instrumented(self._script, analysis)
        self.graph = _StateGraph()
        self._witnessed = None
        try:
            for preference in self._preferences():
                self._examined(_Schedule(self, (), preference), analysis, code)
            while self.graph.untried:
                key = next(iter(self.graph.untried))
                count = len(self.graph.successors)
                self._examined(_Schedule(self, self.graph.paths[key]), analysis, code)
                if len(self.graph.successors) == count:
                    raise NotShown("the script does not do the same when it is run again")
        except _NewFacts:
            return False
        return True

    def _preferences(self) -> Iterator[Preference]:
        """Orders in which one worker or another gets most of the work, and random ones."""
        workers = [rank for rank in self.ranks if rank != self.master]
        yield max
        for place in range(min(len(workers), _FAVOURITES)):
            yield functools.partial(_first_of, workers[place:] + workers[:place])
        yield from [self.random.choice] * _SHUFFLES

    def _run(self, schedule: _Schedule, code: CodeType) -> set[tuple[int, Hashable]]:
        """Make one run, and return the values that it has witnessed."""
        search = self._search
        seconds = time.monotonic() - search.start
        if search.runs >= search.budget.runs or seconds > _SECONDS_FACTOR * search.budget.seconds:
            search.doubt = search.doubt or "there are too many states for the budget"
            raise _Over
        witnessed: set[tuple[int, Hashable]] = set()

        def main(namespace: dict[str, object]) -> None:
            namespace[notes.HOOKS] = notes.RankNotes(witnessed)
            exec(code, namespace)

        self._run_world(schedule.world, main)
        search.add(schedule.world)
        if search.found or search.gaps:
            raise _Over
        return witnessed

    def _examined(self, schedule: _Schedule, analysis: Analysis, code: CodeType) -> None:
        schedule.states = States(analysis, self.master, self._processes, self._script.path)
        witnessed = self._run(schedule, code)
        if self._learn(schedule):
            raise _NewFacts
        if schedule.doubt:
            raise schedule.doubt
        self.graph.connect(schedule.move, b"")
        for operation in schedule.operations():
            _check_against(analysis, operation)
            size = None if operation.call.islower() else operation.amount.size
            witnessed.add((operation.site.line, ("call", operation.tag, size)))
        if self._witnessed is None:
            self._witnessed = witnessed
        elif differing := witnessed ^ self._witnessed:
            line = min(line for line, _ in differing)
            raise NotShown(f"what line {line} checks or sends differs from one order to another")

    def _learn(self, schedule: _Schedule) -> bool:
        """Check that a run is that of a master and workers. Returns whether it has new facts."""
        facts = self._facts
        known = len(facts.links) + len(facts.selective)
        for choice in schedule.world.choices:
            is_steered = choice.rank == self.master and choice.subject.call in _BLOCKING
            if choice.has_raced or (len(choice.options) > 1 and not is_steered):
                raise NotShown(f"the {choice.subject.call} at {choice.subject.site} races too")
        operations = schedule.operations()
        picky = {op.rank for op in operations if op.kind != "send" and op.tag != ANY}
        for operation in operations:
            self._check_shape(operation)
            line = operation.site.line
            if operation.round:
                others = operation.round.operations.values()
                facts.links.update((other.site.line, line) for other in others)
            elif operation.kind == "send":
                facts.selective.update([line] * (operation.peer in picky))
            elif operation.partner:
                facts.links.add((operation.partner.site.line, line))
        return len(facts.links) + len(facts.selective) > known

    def _check_shape(self, operation: Operation) -> None:
        what = f"the {operation.call} at {operation.site}"
        method = COLLECTIVE_METHODS.get(operation.call)
        is_collective = method and method.form == "blocking" and not method.row.among_neighbours
        if operation.call not in {*_BLOCKING, *_SENDS, "Free"} and not is_collective:
            raise NotShown(f"{what} is no plain send, blocking receive or blocking collective")
        if operation.site.file != self._script.path:
            raise NotShown(f"{what} is not in the script itself")
        if list(operation.context.members) != list(self.ranks):
            raise NotShown(f"{what} is on a communicator without all ranks in their order")
        if not operation.round and self.master not in _ends(operation):
            raise NotShown(f"{what} is between two workers")


def _ends(message: Operation) -> tuple[int, int]:
    return message.rank, message.partner.rank if message.partner else message.peer


def _is_over(operation: Operation) -> bool:
    if operation.round:
        shares = operation.round.operations.values()
        return operation.round.is_full and all(share.waited is not None for share in shares)
    partner = operation.partner
    return operation.waited is not None and partner is not None and partner.waited is not None


def _first_of(order: Sequence[int], senders: Sequence[int]) -> int:
    return next((worker for worker in order if worker in senders), senders[0])


def _check_against(analysis: Analysis, operation: Operation) -> None:
    """Check what the analysis has taken for granted about a call."""
    line = operation.site.line
    if operation.call.lower() not in {name.lower() for name in analysis.methods.get(line, ())}:
        raise NotShown(f"line {line} has a call that cannot be followed")
    if operation.kind == "receive" and operation.partner and not operation.call.islower():
        is_demanded = any(need.path[0] == DATA for need in analysis.received.get(line, ()))
        if is_demanded and operation.partner.amount.size != operation.amount.size:
            raise NotShown(f"line {line} may leave a part of its buffer as it was")
