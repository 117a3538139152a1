"""Running a master and its workers until every state has been left in every way."""

import functools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType

from mpiad.mpi_model import ANY, Operation, RankStep, World
from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS
from mpiad.scripts import Script
from mpiad.verifier.farms import notes
from mpiad.verifier.farms.demands import Analysis
from mpiad.verifier.farms.graph import THE_END, StateGraph
from mpiad.verifier.farms.mpi_calls import DATA, LineFacts, MpiCalls
from mpiad.verifier.farms.outline import NotShown, ScriptOutline
from mpiad.verifier.farms.schedules import Preference, Schedule
from mpiad.verifier.farms.states import States
from mpiad.verifier.mpi import Process
from mpiad.verifier.ranks import Main
from mpiad.verifier.search import RunSearch

_FEWEST_RUNS = 50  # A smaller budget is left to the plain search.
_SHARE_OF_THE_BUDGET = 0.3  # With fewer orders than this, the plain search will finish.
_SECONDS_FACTOR = 2  # On the budget of time.
_FAVOURITES = _SHUFFLES = 8
_FOLLOWED = {
    "Free",
    *(
        name
        for name, method in TRANSFER_METHODS.items()
        if method.form != "persistent" and method.row.name not in ("bsend", "rsend")
    ),
    *(
        name
        for name, method in COLLECTIVE_METHODS.items()
        if method.form == "blocking" and not method.row.among_neighbours
    ),
} - {"Isendrecv", "Isendrecv_replace"}


class _NewFacts(Exception):
    """A run has shown something that the analysis did not know."""


class _Over(Exception):
    """The search has a finding or a gap, so that there is nothing left to show."""


def master_of(sample: World, runs: int) -> int | None:
    """The one rank that had choices in a run, if there are too many orders to run them all."""
    open_ones = [c for c in sample.choices if len(c.options) > 1 and not c.is_void]
    choosers = {choice.rank for choice in open_ones}
    orders = sum(math.log(len(choice.options)) for choice in open_ones)
    # A master that works between its polls could have taken a message at each of them.
    orders += sum(choice.repetitions for choice in open_ones if len(choice.options) > 2)
    is_worthwhile = runs >= _FEWEST_RUNS and orders > math.log(runs * _SHARE_OF_THE_BUDGET)
    return choosers.pop() if is_worthwhile and len(choosers) == 1 else None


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
        self._random = random.Random(0)
        self._graph = StateGraph()
        self._longest = 0  # Of the choices in a run that is steered.
        self._facts = LineFacts()
        self._witnessed: dict[int, set[Hashable]] = {}  # By line, in the first run to reach it.

    def explore(self, sample: World) -> None:
        """Settle the search, or else leave in it why that could not be done."""
        self._longest = 4 * len(sample.choices) + 100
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
                    self._run(self._schedule(preference), code)
        except _Over:
            pass

    def _covers(self, analysis: Analysis) -> bool:
        """Explore every state. Returns False if the analysis must be made again first."""
        code = notes.instrumented(self._script, analysis)
        self._graph = graph = StateGraph()
        self._witnessed = {}
        try:
            for preference in self._preferences():
                self._examined(self._schedule(preference), analysis, code)
            while graph.untried:
                known = graph.moves
                schedule = self._schedule()
                schedule.path = graph.path_to_the_untried()
                self._examined(schedule, analysis, code)
                if graph.moves == known:
                    raise NotShown("the script does not do the same when it is run again")
        except _NewFacts:
            return False
        return True

    def _schedule(self, preference: Preference | None = None) -> Schedule:
        return Schedule(
            self.ranks, self.master, self._graph, self._random, self._longest, preference
        )

    def _preferences(self) -> Iterator[Preference]:
        """Orders in which one worker or another gets most of the work, and random ones."""
        workers = [rank for rank in self.ranks if rank != self.master]
        yield max
        for place in range(min(len(workers), _FAVOURITES)):
            yield functools.partial(_first_of, workers[place:] + workers[:place])
        yield from [self._random.choice] * _SHUFFLES

    def _run(self, schedule: Schedule, code: CodeType) -> set[tuple[int, Hashable]]:
        """Make one run, and return the values that it has witnessed."""
        search = self._search
        seconds = time.monotonic() - search.start
        if search.runs >= search.budget.runs or seconds > _SECONDS_FACTOR * search.budget.seconds:
            search.doubt = (
                search.doubt or "the ranks can be in too many states that differ. Try fewer ranks"
            )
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

    def _examined(self, schedule: Schedule, analysis: Analysis, code: CodeType) -> None:
        schedule.states = States(analysis, self.master, self._processes, self._script.path)
        witnessed = self._run(schedule, code)
        operations = schedule.operations()
        if self._learn(schedule.world, operations):
            raise _NewFacts
        if schedule.doubt:
            raise schedule.doubt
        self._graph.connect(schedule.move, THE_END)
        for operation in operations:
            self._check_against(analysis.calls, schedule.world, operation)
            if operation.kind != "probe":
                size = None if operation.call.islower() else operation.amount.size
                witnessed.add((operation.site.line, ("call", operation.tag, size)))
        by_line = defaultdict(set)
        for line, value in witnessed:
            by_line[line].add(value)
        for line, values in sorted(by_line.items()):
            if self._witnessed.setdefault(line, values) != values:
                what = f"what line {line} checks or sends"
                raise NotShown(f"{what} differs from one order to another")

    def _learn(self, world: World, operations: Sequence[Operation]) -> bool:
        """Check that a run is that of a master and workers. Returns whether it has new facts."""
        facts = self._facts
        known = len(facts.links) + len(facts.selective)
        for choice in world.choices:
            is_open = len(choice.options) > 1 and choice.rank != self.master
            if (choice.has_raced or is_open) and not choice.is_void:
                raise NotShown(f"the {choice.subject.call} at {choice.subject.site} races too")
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
                sent = operation.partner.site.line
                facts.links.add((sent, line))
                if operation.waited is not None:
                    facts.links.add((sent, _wait_for(world, operation).site.line))
        return len(facts.links) + len(facts.selective) > known

    def _check_shape(self, operation: Operation) -> None:
        other_end = operation.partner.rank if operation.partner else operation.peer
        if operation.call not in _FOLLOWED:
            problem = "is no plain send, receive or probe, and no blocking collective"
        elif operation.site.file != self._script.path:
            problem = "is not in the script itself"
        elif list(operation.context.members) != list(self.ranks):
            problem = "is on a communicator without all ranks in their order"
        elif operation.rank != self.master and other_end not in (self.master, ANY):
            problem = "is between two workers"
        else:
            return
        raise NotShown(f"the {operation.call} at {operation.site} {problem}")

    def _check_against(self, calls: MpiCalls, world: World, operation: Operation) -> None:
        """Check what the analysis has taken for granted about a call, and about its wait."""
        made = [(operation.call, operation.site)]
        if operation.waited is not None:
            wait = _wait_for(world, operation)
            made.append((wait.call, wait.site))
        for call, site in made:
            names = {name.lower() for name in calls.methods.get(site.line, ())}
            if site.file != self._script.path or call.lower() not in names:
                raise NotShown(f"the {call} at {site} cannot be followed")
        line, has_a_buffer = operation.site.line, not operation.call.islower()
        # The analysis takes a matched message's methods for a communicator's.
        if operation.claims and calls.positional.get(line, 0) > has_a_buffer:
            raise NotShown(f"line {line} does not pass its status by name")
        if operation.kind == "receive" and operation.partner and has_a_buffer:
            is_demanded = any(need.path[0] == DATA for need in calls.received.get(line, ()))
            if is_demanded and operation.partner.amount.size != operation.amount.size:
                raise NotShown(f"line {line} may leave a part of its buffer as it was")


def _wait_for(world: World, operation: Operation) -> RankStep:
    assert operation.waited is not None
    return world.ranks[operation.rank].steps[operation.waited]


def _first_of(order: Sequence[int], senders: Sequence[int]) -> int:
    return next((worker for worker in order if worker in senders), senders[0])
