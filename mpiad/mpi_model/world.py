"""One run: which rank goes next, and what its call returns.

The caller alternates `next` and `submit`: it runs the rank that it is given until that has another
step.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from mpiad.errors import Site
from mpiad.mpi_model import conflicts, hazards, polling
from mpiad.mpi_model.choices import DEFER, FAILURE, Choice, Plan, Races, Steering
from mpiad.mpi_model.matching import Matching
from mpiad.mpi_model.operations import ANY, Fault, Operation, RankStep, Reply
from mpiad.mpi_model.ordering import Ordering
from mpiad.mpi_model.polling import Patience, Streak, Success

MOST_OPERATIONS = 3_000_000
MOST_BYTES = 1 << 30  # In messages that have no receive yet, once a rank has a pile of them.
_PILE = 32
_BACKLOG = 256  # A rank that is further ahead than this lets the others catch up.
_BACKLOG_BYTES = 1 << 26
_FAIRNESS = 64
_MOST_SUBSETS = 255

_TOO_LONG = (
    f"The run was stopped after {MOST_OPERATIONS:,} requests. "
    "Verify a shorter run, with fewer steps."
)
_TOO_LARGE = (
    "The run was stopped with {:,} bytes in messages that have no receive yet. "
    "Verify a smaller case, or look for a loop that sends without end."
)
_UNHEARD = "Rank {} was stopped, since it goes on sending to a rank that has finished."
_UNREPEATABLE = (
    "The program did not do the same when it was run again, so other matches could not be explored."
)
_SLOW_LOOP = "{}: {} cannot succeed, and its loop is too slow to tell whether it ends by itself."
_REFUSED = (
    "{}: {} may fail any number of times before it sees a message, and only {} were explored."
)
_CANCEL = "{}: {} races with a message, and only one outcome was explored."
_SUBSETS = "{}: {} has more outcomes than can be explored."


class RankState:
    """What the model knows of one rank."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.operations: dict[int, Operation] = {}
        self.steps: list[RankStep] = []  # Without the polls that only repeat a failure.
        self.step: RankStep | None = None  # The one that it is blocked in, or has ended with.
        self.missing: set[Operation] = set()  # What a wait for all has yet to get.
        self.locks: set[Operation] = set()
        self.streak: Streak | None = None
        self.loop: dict[Hashable, RankStep] = {}  # The polls of the loop that it is blocked in.
        # By poll, since its last success: how often it has failed although it could succeed, and in
        # how many loops it has been.
        self.refusals = Counter[Hashable]()
        self.waits = Counter[Hashable]()


class World:
    def __init__(self, ranks: Sequence[int], plan: Plan, steering: Steering | None = None) -> None:
        self.ranks = {number: RankState(number) for number in ranks}
        self.choices: list[Choice] = []
        self.gaps: list[str] = []
        self.is_cut_short = False  # If so, that ranks are still waiting proves nothing.
        self.has_overflowed = False  # Whether that was for its size.
        self.is_interrupted = False  # If so, no other run is to follow.
        self.posted = 0
        # This sees the data, which the model does not keep.
        self.on_post: Callable[[Operation], None] | None = None
        self.plan = plan
        self.steering = steering
        self._races = Races(max(ranks) + 1)
        self._history: list[Operation | RankStep] = []
        self._needs_ordering = False
        self._impasses = 0  # How often no rank was ready.
        self.matching = Matching(self._races, self._notify)
        self._ready = deque((number, Reply((), ())) for number in ranks)
        self._ahead: deque[tuple[int, Reply]] = deque()
        self._running: RankState | None = None
        self._undecided: dict[int, None] = {}  # Ranks that may have a choice to make.
        self._looping: dict[int, None] = {}
        self._patience: Patience | None = None
        # The options that deferred choices have passed up.
        self._excluded: dict[Operation | RankStep, set[Hashable]] = {}
        self._cancels: list[Choice] = []
        self._first_polls: dict[Site, Choice] = {}

    @property
    def faults(self) -> list[Fault]:
        return self.matching.faults

    @property
    def is_first(self) -> bool:
        return not self.plan and not self.steering

    @property
    def is_redundant(self) -> bool:
        """Whether a deferred choice never got a new option, so that another run covers this one."""
        return not all(map(self._has_been_overtaken, self._excluded))

    def _has_been_overtaken(self, subject: Operation | RankStep) -> bool:
        """Whether another rank has had a turn since this one was deferred, and may hold it up."""
        if not isinstance(subject, RankStep) or (turn := subject.operations[0]).kind != "turn":
            return False
        grants = self.matching.turns[turn.context.key].grants(turn)
        return Success(None, grants) not in self._excluded[subject]

    def stop(self, gap: str) -> None:
        self.gaps.append(gap)
        self.is_cut_short = True

    def submit(self, number: int, step: RankStep) -> None:
        rank = self._running = self.ranks[number]
        rank.step = step
        self.matching.faults += step.faults
        self.gaps += step.gaps
        self.is_cut_short |= step.has_failed
        probes = {op.number: op for op in step.posts if op.kind == "probe"}
        communicates = any(op.kind not in ("probe", "local") for op in step.posts)
        if step.patience not in ("polls", "yields") or communicates:
            self._end_streak(rank)
        for operation in step.posts:
            operation.posted = len(rank.steps)
            operation.past = self._races.past(number, len(rank.steps))
            if operation.kind != "probe":
                self._post(rank, operation)
        step.operations = [probes.get(n) or rank.operations[n] for n in step.numbers]
        if rank.locks and any(map(_waits_for_others, step.operations)):
            for lock in rank.locks:
                lock.is_held_across_a_wait = True
        is_a_poll = step.patience == "polls" and not self._are_polls_steered(rank)
        if is_a_poll and rank.streak and step.key in rank.streak.failures:
            self._poll_again(rank, rank.streak, step)
            return
        rank.steps.append(step)
        self.posted += len(probes)
        is_chosen = probes or (step.operations and step.operations[0].kind == "turn")
        if step.wants == "all" and step.patience != "polls" and not is_chosen:
            rank.missing = {operation for operation in step.operations if not operation.is_done}
            if not rank.missing:
                self._finish(rank, step.operations)
        elif step.wants != "end":
            self._undecided[number] = None

    def next(self) -> tuple[int, Reply] | None:
        """The rank that runs next and what its step returns, or None once no rank can go on."""
        latest, self._running = self._running, None
        if excess := self._excess(latest):
            self.has_overflowed = True
            self.stop(excess)
            return None
        while not self._ready:
            if not self._make_progress():
                self._conclude()
                return None
        number, reply = self._ready.popleft()
        arrivals = self.matching.arrivals.pop(number, ())
        return number, Reply(arrivals, reply.completed, reply.is_hopeless)

    def _excess(self, latest: RankState | None) -> str:
        """Why the run must be stopped before it takes all memory, or nothing."""
        if self.posted > MOST_OPERATIONS:
            return _TOO_LONG
        if latest and self._is_far_ahead(latest):
            posts = latest.steps[-1].posts
            if any(self.is_unheard(post) for post in posts if post.kind == "send"):
                return _UNHEARD.format(latest.number)
        is_piling_up = latest and self.matching.backlog[latest.number] > _PILE
        if is_piling_up and self.matching.buffered_bytes > MOST_BYTES:
            return _TOO_LARGE.format(self.matching.buffered_bytes)
        return ""

    def is_unheard(self, send: Operation) -> bool:
        """Whether a message is certain never to be received, since its receiver has finished."""
        last = self.ranks[send.peer].step
        has_finished = last and last.wants == "end" and not last.has_failed and not last.gaps
        return bool(has_finished) and not send.partner and not self.matching.mailbox(send).receives

    def _make_progress(self) -> bool:
        self._impasses += 1
        # Ranks that spin on a window always have a choice due, and must not starve a sleeper.
        if self._impasses % _FAIRNESS == 0 and self._run_ahead():
            return True
        if self.steering and (self._decide(self.steering.master) or self._run_ahead()):
            return True
        return self._decide() or self._run_ahead() or self._give_up() or self._poll_in_vain()

    def _post(self, rank: RankState, operation: Operation) -> None:
        rank.operations[operation.number] = operation
        self._history.append(operation)
        self.posted += 1
        if operation.kind == "turn" or operation.access or hazards.is_hazardous(operation):
            self._needs_ordering = True
        if operation.access or operation.completes:
            self._link_accesses(rank, operation)
        if self.on_post:
            self.on_post(operation)
        if self.steering:
            self.steering.note(operation)
        self.matching.post(operation)
        if operation.releases:
            lock = rank.operations[operation.releases]
            lock.release = operation
            rank.locks.remove(lock)
            self.matching.unlock(lock)

    def _link_accesses(self, rank: RankState, operation: Operation) -> None:
        if access := operation.access:  # From a live rank, it comes with copies of its turns.
            access.lock = access.lock and rank.operations[access.lock.number]
            access.turn = access.turn and rank.operations[access.turn.number]
            access.held = [rank.operations[lock.number] for lock in access.held]
        for origin, number in operation.completes:
            completed = self.ranks[origin].operations[number].access
            assert completed
            completed.completion = completed.completion or operation

    def _notify(self, number: int, completed: Operation | None) -> None:
        rank = self.ranks[number]
        if completed in rank.missing:
            rank.missing.remove(completed)
            if not rank.missing:
                assert rank.step
                self._finish(rank, rank.step.operations)
        elif completed is None or not rank.missing:
            self._undecided[number] = None

    def _finish(self, rank: RankState, completed: Sequence[Operation]) -> None:
        step = rank.step
        assert step
        if not rank.steps or rank.steps[-1] is not step:
            for probe in step.posts:
                probe.posted = len(rank.steps)
            rank.steps.append(step)
        step.completed = completed
        self._history.append(step)
        self._races.learn(rank.number, (operation.past for operation in completed))
        for operation in completed:
            operation.waited = len(rank.steps) - 1
            if operation.kind != "send":
                operation.past = None
        rank.step = None
        rank.missing = set()
        turn = rank.number, Reply((), [operation.number for operation in completed])
        if self._is_far_ahead(rank) or step.patience == "yields":
            self._ahead.append(turn)
        elif rank is self._running:  # Changing ranks takes time.
            self._ready.appendleft(turn)
        else:
            self._ready.append(turn)

    def _is_far_ahead(self, rank: RankState) -> bool:
        backlog = self.matching.backlog[rank.number]
        return backlog > _BACKLOG or (backlog > 0 and self.matching.buffered_bytes > _BACKLOG_BYTES)

    def _run_ahead(self) -> bool:
        self._ready += self._ahead
        self._ahead.clear()
        return bool(self._ready)

    def _give_up(self) -> bool:
        for rank in self.ranks.values() if not self._looping else ():
            if rank.step and rank.step.patience == "gives up":
                self._finish(rank, ())
        return bool(self._ready or self._ahead)

    def _conclude(self) -> None:
        self.is_cut_short |= self.matching.is_broken
        if any(place >= len(self.choices) for place in self.plan):
            self.stop(_UNREPEATABLE)
        if self._looping and self._patience and not self._patience.is_conclusive:
            step = self.ranks[next(iter(self._looping))].step
            assert step
            self.stop(_SLOW_LOOP.format(step.site, step.call))
        for choice in self._cancels:
            if choice.has_raced:
                self.gaps.append(_CANCEL.format(choice.subject.site, choice.subject.call))
        if self._needs_ordering:
            self._examine_order()
        self._history = []

    def _examine_order(self) -> None:
        size = max(self.ranks) + 1
        ordering = Ordering(self._history, size)
        posts = [event for event in self._history if isinstance(event, Operation)]
        markers = [
            (op, self.ranks[op.rank].operations[op.takes_back]) for op in posts if op.takes_back
        ]
        self.matching.faults += hazards.faults(posts, ordering)
        self.matching.faults += hazards.buffers_taken_back(markers, ordering)
        found = conflicts.examine(self._history, size, ordering)
        self.matching.faults += found.faults
        self.gaps += found.gaps
        for choice in self.choices:
            choice.has_raced |= not found.contested.isdisjoint(choice.result)

    # Choices

    def _decide(self, postponed: int | None = None) -> bool:
        """Make the first choice that is due. The ranks take turns, so that none starves."""
        while (number := next((n for n in self._undecided if n != postponed), None)) is not None:
            rank = self.ranks[number]
            del self._undecided[rank.number]
            if self._decide_receive(rank) or self._decide_step(rank):
                self._undecided[rank.number] = None
                return True
        return False

    def _choose(
        self, rank: RankState, subject: Operation | RankStep, options: Sequence[Hashable]
    ) -> Choice | None:
        """Make a choice among the options that have not been passed up, if there are any."""
        excluded = self._excluded.get(subject, set())
        if not (options := [option for option in options if option not in excluded]):
            return None
        taken = self.plan.get(len(self.choices), 0)
        if self.steering and rank.number == self.steering.master:
            taken = self.steering.pick(subject, options)
        if taken >= len(options):
            self.stop(_UNREPEATABLE)
            taken = 0
        self._excluded.pop(subject, None)
        if taken == DEFER:
            self._excluded[subject] = excluded.union(options)
        self._races.is_running = True
        place = len(rank.steps) - (rank.steps[-1] is subject)
        self.choices.append(Choice(rank.number, subject, options, taken, place))
        return self.choices[-1]

    def _decide_receive(self, rank: RankState) -> bool:
        for mailbox in self.matching.mailboxes[rank.number].values():
            for receive in mailbox.receives.get(ANY, ()) if mailbox.sends else ():
                sources, is_held_up = mailbox.sources(receive)
                if choice := self._choose(rank, receive, sources):
                    if choice.taken != DEFER:
                        choice.has_raced = is_held_up
                        choice.result = [receive]
                        self._races.watch_sends(choice, receive, sources)
                        source = choice.options[choice.taken]
                        assert isinstance(source, int)
                        self.matching.resolve(receive, source)
                    return True
        return False

    def _decide_step(self, rank: RankState) -> bool:
        step = rank.step
        if step is None or rank.missing or step.wants == "end":
            return False
        if step.wants == "cancel":
            self._cancel(rank, step)
            return True
        polls = rank.loop or {None: step}
        options: list[Hashable] = [
            Success(key, outcome) for key, poll in polls.items() for outcome in self._outcomes(poll)
        ]
        if step.patience == "polls" and not rank.loop:
            if options and rank.refusals[step.key] >= polling.REFUSALS:
                self.gaps.append(_REFUSED.format(step.site, step.call, polling.REFUSALS))
            else:
                options.insert(0, FAILURE)
        if not (choice := self._choose(rank, step, options)):
            return False
        if choice.taken != DEFER:
            for poll in polls.values():
                self._watch(choice, poll)
            self._take(rank, step, choice)
        return True

    def _outcomes(self, step: RankStep) -> Iterator[int | tuple[int, ...]]:
        """The ways in which a step could succeed now, as `Success` has them."""
        first = step.operations[0]
        if first.kind == "probe":
            yield from self.matching.mailbox(first).sources(first)[0]
            return
        if first.kind == "turn":
            # A turn that is deferred has a new option once another rank has had one.
            turns = self.matching.turns[first.context.key]
            if not turns.holders(first):
                yield turns.grants(first)
            return
        done = tuple(place for place, operation in enumerate(step.operations) if operation.is_done)
        if step.wants == "all":
            if len(done) == len(step.operations):
                yield done
        elif step.wants == "any":
            yield from ((place,) for place in done)
        else:
            subsets = (
                subset
                for size in range(len(done), 0, -1)
                for subset in itertools.combinations(done, size)
            )
            yield from itertools.islice(subsets, _MOST_SUBSETS)
            if next(subsets, None):
                self.gaps.append(_SUBSETS.format(step.site, step.call))

    def _watch(self, choice: Choice, step: RankStep) -> None:
        for operation in step.operations:
            if operation.kind == "probe":
                sources, is_held_up = self.matching.mailbox(operation).sources(operation)
                choice.has_raced |= is_held_up
                if operation.peer == ANY or not sources:
                    self._races.watch_sends(choice, operation, sources)
            elif not operation.is_done and operation.kind != "turn":
                self._races.watch_completion(choice, operation)

    def _take(self, rank: RankState, step: RankStep, choice: Choice) -> None:
        option = choice.options[choice.taken]
        if step.patience == "polls":
            self._first_polls.setdefault(step.site, choice)
        if not isinstance(option, Success):
            rank.streak = rank.streak or Streak()
            rank.streak.choices[step.key] = choice
            rank.streak.note(step.key, step)
            rank.refusals[step.key] += len(choice.options) > 1 and not self._are_polls_steered(rank)
            self._finish(rank, ())
        elif rank.streak and rank.loop:
            rank.streak.target = option
            rank.streak.choice = choice
            rank.loop = {}
            self._looping.pop(rank.number)
            self._poll_again(rank, rank.streak, step)
        else:
            choice.result = self._succeed(rank, step, option.outcome)

    def _succeed(
        self, rank: RankState, step: RankStep, outcome: int | tuple[int, ...]
    ) -> Sequence[Operation]:
        completed = step.operations
        first = completed[0]
        if not isinstance(outcome, int):
            completed = [step.operations[place] for place in outcome]
        elif first.kind == "probe":
            self.matching.resolve(first, outcome)
        else:
            self.matching.grant(first)
            if first.mode != "atomic":
                rank.locks.add(first)
        self._end_streak(rank)
        if step.patience == "polls":
            rank.refusals.pop(step.key, None)
            rank.waits.pop(step.key, None)
        self._finish(rank, completed)
        return completed

    def _cancel(self, rank: RankState, step: RankStep) -> None:
        (operation,) = step.operations
        # MPI may fail to cancel a send even if no receive has matched it.
        has_raced = operation.partner is not None or operation.kind == "send"
        choice = Choice(rank.number, step, (), 0, len(rank.steps) - 1, has_raced=has_raced)
        self._cancels.append(choice)
        is_claimed = operation in self.matching.claimed.values()
        if operation.partner is None and not operation.is_cancelled and not is_claimed:
            self._races.is_running = True
            if operation.kind == "receive":
                self._races.watch_sends(choice, operation, ())
            self.matching.cancel(operation)
        self._finish(rank, ())

    # Loops that poll

    def _are_polls_steered(self, rank: RankState) -> bool:
        steering = self.steering
        return steering is not None and steering.master == rank.number and steering.sees_polls

    def _end_streak(self, rank: RankState) -> None:
        if rank.streak:
            rank.streak = self._patience = None

    def _poll_again(self, rank: RankState, streak: Streak, step: RankStep) -> None:
        key = step.key
        if streak.target and streak.target.poll == key:
            assert streak.choice
            step.loop = list(streak.loop(key, step).values())
            streak.choice.step = len(rank.steps)
            streak.choice.result = self._succeed(rank, step, streak.target.outcome)
        elif (
            streak.turn
            or streak.failures[key] < polling.FAILURES_OF_A_LOOP
            or streak.is_on_the_way(key)
            or (self._is_first(streak.choices[key]) and streak.may_end_by_itself(key, step))
        ):
            is_hopeless = bool(streak.turn)
            streak.turn = max(0, streak.turn - 1)
            streak.note(key, step)
            streak.choices[key].repetitions += 1
            rank.step = None
            self._ready.appendleft((rank.number, Reply((), (), is_hopeless)))
        else:
            loop = streak.loop(key, step)
            for repeated in loop:
                choice = streak.choices[repeated]
                is_worth_trying = self._is_first(choice) and streak.has_run_out_of_work(repeated)
                if not choice.is_void and not is_worth_trying:
                    choice.is_void = True
                    rank.refusals[repeated] -= len(choice.options) > 1
                    rank.waits[repeated] += 1
            # The poll that has waited longest is the first option, so that none starves.
            rank.loop = dict(sorted(loop.items(), key=lambda poll: -rank.waits[poll[0]]))
            self._looping[rank.number] = self._undecided[rank.number] = None

    def _is_first(self, poll: Choice) -> bool:
        """Whether a poll is the first on its line, and has not been taken for a wait."""
        return poll is self._first_polls[poll.subject.site] and not poll.is_void

    def _poll_in_vain(self) -> bool:
        self._patience = self._patience or Patience()
        for rank in map(self.ranks.__getitem__, self._looping):
            assert rank.step and rank.streak
            if rank.step not in self._excluded and (turn := self._patience.turn(rank.step)):
                del self._looping[rank.number]
                rank.streak.turn = turn
                rank.loop = {}
                self._poll_again(rank, rank.streak, rank.step)
                return True
        return False


def _waits_for_others(operation: Operation) -> bool:
    return operation.kind != "local" and operation.mode != "atomic"
