"""Whether a rank that this one waits for has finished. native/departures.h has the protocol."""

import functools
from collections.abc import Sequence

from mpiad.runtime import backend, native


class Company:
    """Ranks that make mpiad's own collective calls together."""

    def __init__(self, members: Sequence[int]) -> None:
        self._members = members

    def enter(self) -> None:
        """Note that this rank has posted one more of them."""
        if not backend.model:
            native.library().mpiad_enter(self._number)

    def absentee(self, all_needed: bool = False) -> int | None:
        """A member that has finished without posting as many. If they are `all_needed` again, any that has finished."""
        return _rank(native.library().mpiad_absentee(self._number, all_needed))

    def gone_peer(self, place: int) -> int | None:
        """That member, if it has finished and no message of its can still be on the way."""
        return _rank(native.library().mpiad_gone_peer(self._number, place))

    @functools.cached_property
    def _number(self) -> int:
        return int(native.library().mpiad_group(*native.integers(self._members)))


def _rank(answer: int) -> int | None:
    return None if answer < 0 else answer
