"""The states that runs have reached, and where each move of the master's has led from them.

A *move* is a state and a kind of option there. Options of one kind lead to equal states.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from mpiad.verifier.farms.outline import NotShown

THE_END = b""  # In the place of a state.
FAILING = "failing"  # The kind of the option in which a poll finds nothing.
_MOST_STATES = 4000


class Move(NamedTuple):
    state: bytes
    kind: Hashable


class Decision(NamedTuple):
    """One of the master's choices, as another run can repeat it."""

    option: int
    loop: int = 0  # For a poll that ends a wait, how many polls its loop has.


class StateGraph:
    def __init__(self) -> None:
        self.untried: dict[bytes, set[Hashable]] = {}  # Only for states that have any.
        self.moves = 0  # How many have been made.
        self._successors: dict[bytes, dict[Hashable, bytes]] = {THE_END: {}}
        # How each state was first reached: by so many decisions from the start of a list.
        self._paths: dict[bytes, tuple[Sequence[Decision], int]] = {}
        self._depths: dict[bytes, int] = {}  # How many messages the master had taken by then.
        self._exhausted: set[bytes] = set()  # Those from which nothing untried can be reached.

    def reach(
        self, state: bytes, kinds: Iterable[Hashable], path: Sequence[Decision], depth: int
    ) -> None:
        """Note a state. The path is kept, and may only grow."""
        if state not in self._successors:
            self._successors[state] = {}
            self._paths[state] = path, len(path)
            self._depths[state] = depth
            self.untried[state] = set(kinds)
        if len(self._paths) > _MOST_STATES:
            how_many = f"more than {_MOST_STATES:,} states that differ"
            raise NotShown(f"the ranks can be in {how_many}. Try fewer ranks")

    def leave(self, move: Move) -> None:
        if move.state in self.untried:
            self.untried[move.state].discard(move.kind)
            if not self.untried[move.state]:
                del self.untried[move.state]

    def connect(self, move: Move | None, state: bytes) -> None:
        if move:
            successors = self._successors[move.state]
            self.moves += move.kind not in successors
            if successors.setdefault(move.kind, state) != state:
                raise NotShown("the order of the messages reaches a later call in a hidden way")

    def path_to_the_untried(self) -> Sequence[Decision]:
        """The way to an early state with an untried move, so that the run can try many more."""
        path, length = self._paths[min(self.untried, key=self._depths.__getitem__)]
        return path[:length]

    def is_untried(self, move: Move) -> bool:
        return move.kind in self.untried.get(move.state, ())

    def leads_to_the_untried(self, move: Move) -> bool:
        pending = [self._successors[move.state].get(move.kind, THE_END)]
        seen = set()
        while pending:
            if (state := pending.pop()) in self.untried:
                return True
            if state not in seen and state not in self._exhausted:
                seen.add(state)
                pending += self._successors[state].values()
        self._exhausted |= seen
        return False

    def may_be_a_wait(self, state: bytes) -> bool:
        """Whether polls that go on failing may come back to a state, as far as is known."""
        seen = set()
        following = state
        while following not in seen:
            seen.add(following)
            if FAILING not in self._successors[following]:
                return self.is_untried(Move(following, FAILING))
            following = self._successors[following][FAILING]
        return following == state
