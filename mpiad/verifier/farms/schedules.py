"""Steering the master through one run: along a path, then by a preference or to what is untried.

Each of the master's polls is a choice here, and failing is one of its moves. If failures come back
to a state, the polls between are a *wait*. A run first goes once round a wait, and then fails its
way to the poll that is to succeed. So it knows all that the wait offers, and can tell the model
which polls belong to it.
"""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mpiad.mpi_model import Operation, RankStep, World
from mpiad.mpi_model.choices import FAILURE
from mpiad.mpi_model.polling import Success
from mpiad.verifier.farms.graph import FAILING, Decision, Move, StateGraph
from mpiad.verifier.farms.outline import NotShown
from mpiad.verifier.farms.states import FarmState, States

Preference = Callable[[Sequence[int]], int]  # From the senders that have a message, to one of them.


class _Offer(NamedTuple):
    """One option of a choice."""

    move: Move
    sender: int | None  # None for a failure.


class Schedule:
    def __init__(
        self,
        ranks: Sequence[int],
        master: int,
        graph: StateGraph,
        generator: random.Random,
        longest: int,
        preference: Preference | None,
    ) -> None:
        """After `longest` messages the senders are served in turn, so that the run ends."""
        self.master = master
        self._graph = graph
        self._random = generator
        self._longest = longest
        self._preference = preference
        self.world = World(ranks, {}, self)
        self.path: Sequence[Decision] = ()
        self.states: States | None = None  # Without these, the run is only a sample.
        self.doubt: NotShown | None = None
        self.move: Move | None = None  # The latest.
        self._decisions: list[Decision] = []
        self._messages = 0  # How many decisions were no failures.
        self._early: set[Operation] = set()  # What was over before the master's first choice.

        # These are since the last message.
        self._polls: list[RankStep] = []
        self._failed: dict[bytes, Sequence[_Offer]] = {}  # By state.
        self._target: tuple[_Offer, int] | None = None  # With the number of polls in its wait.

    @property
    def sees_polls(self) -> bool:
        return self.states is not None and not self.doubt

    def note(self, operation: Operation) -> None:
        if self.states:
            self.states.note(operation)

    def operations(self) -> list[Operation]:
        """The run's operations that may depend on the order, or that an order may find pending."""
        steps = [step for rank in self.world.ranks.values() for step in rank.steps]
        return [op for step in steps for op in step.posts if op not in self._early]

    def pick(self, subject: Operation | RankStep, options: Sequence[Hashable]) -> int:
        place = len(self._decisions)
        if not place:
            self._early = set(filter(_is_over, self.operations()))
        if place < len(self.path) and self.path[place].option < len(options):
            decision = self.path[place]
        else:
            decision = self._decide(subject, options)
        self._decisions.append(decision)
        if isinstance(subject, RankStep):
            self._polls.append(subject)
            if decision.loop:
                subject.loop = self._polls[-decision.loop :]
        if options[decision.option] != FAILURE:
            self._messages += 1
            self._polls, self._failed, self._target = [], {}, None
        return decision.option

    def _decide(self, subject: Operation | RankStep, options: Sequence[Hashable]) -> Decision:
        senders = [self._sender(subject, option) for option in options]
        if self.states and not self.doubt:
            try:
                offers = self._offers(self.states.take(self.world), options, senders)
                decision = self._among(offers)
                self.move = offers[decision.option].move
                self._graph.leave(self.move)
                return decision
            except NotShown as doubt:
                self.doubt = doubt
        if options[0] == FAILURE:  # The model makes a wait of it.
            return Decision(0)
        offers = [_Offer(Move(b"", None), sender) for sender in senders]
        return Decision(offers.index(self._preferred(offers)))

    def _sender(self, subject: Operation | RankStep, option: Hashable) -> int | None:
        if not isinstance(option, Success):
            return option if isinstance(option, int) else None
        if isinstance(option.outcome, int):
            return option.outcome
        assert isinstance(subject, RankStep)
        poll = self.world.ranks[self.master].loop.get(option.poll, subject)
        first = poll.operations[option.outcome[0]]
        return first.partner.rank if first.partner else first.peer

    def _offers(
        self, state: FarmState, options: Sequence[Hashable], senders: Sequence[int | None]
    ) -> list[_Offer]:
        if self.master in senders:
            raise NotShown("the master sends to itself")
        offers = []
        for option, sender in zip(options, senders):
            outcome = option.outcome if isinstance(option, Success) else option
            if outcome == FAILURE:
                kind: Hashable = FAILING
            elif isinstance(outcome, int):
                kind = "from", state.kinds.get(outcome)
            else:  # The state says whose request is in which place.
                kind = "places", outcome
            offers.append(_Offer(Move(state.key, kind), sender))
        self._graph.connect(self.move, state.key)
        kinds = (offer.move.kind for offer in offers)
        self._graph.reach(state.key, kinds, self._decisions, self._messages)
        return offers

    def _among(self, offers: Sequence[_Offer]) -> Decision:
        state, first_kind = offers[0].move
        if first_kind != FAILING:
            return Decision(offers.index(self._best(offers)))
        if state in self._failed and not self._target:
            wait = list(self._failed.values())[list(self._failed).index(state) :]
            if not (successes := [offer for poll in wait for offer in poll[1:]]):
                raise NotShown("the master polls until another rank gives up waiting")
            self._target = self._best(successes), len(wait)
        self._failed[state] = offers
        if self._target and self._target[0].move.state == state:
            target, polls = self._target
            moves = [offer.move for offer in offers]
            option = offers.index(target) if target in offers else moves.index(target.move)
            return Decision(option, polls)
        if self._target or self._graph.may_be_a_wait(state):
            return Decision(0)
        return Decision(offers.index(self._best(offers)))

    def _best(self, offers: Sequence[_Offer]) -> _Offer:
        if self._preference or self._messages > self._longest:
            return self._preferred(offers)
        shuffled = self._random.sample(offers, len(offers))
        for is_promising in (self._graph.is_untried, self._graph.leads_to_the_untried):
            if best := next((offer for offer in shuffled if is_promising(offer.move)), None):
                return best
        return shuffled[0]

    def _preferred(self, offers: Sequence[_Offer]) -> _Offer:
        by_sender = {offer.sender: offer for offer in offers if offer.sender is not None}
        # A favourite could keep the others waiting for ever.
        if by_sender and self._preference and self._messages <= self._longest:
            return by_sender[self._preference(list(by_sender))]
        return next(iter(by_sender.values()), offers[0])


def _is_over(operation: Operation) -> bool:
    if operation.round:
        shares = operation.round.operations.values()
        return operation.round.is_full and all(share.waited is not None for share in shares)
    partner = operation.partner
    return operation.waited is not None and partner is not None and partner.waited is not None
