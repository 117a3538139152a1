"""The function's own run, as the sweeps of a recording make use of it.

The function runs when it is recorded, and beside a replay if it has effects. Such a *real run* has
sent every forward message already, so the first sweep reads them if it can (`runtime/arrivals.py`).
Its outputs also show whether the recording computes what the function does.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from mpiad.capture import Diary
from mpiad.gradient import audit
from mpiad.gradient.front_ends import Captured
from mpiad.gradient.special import convergence
from mpiad.runtime.arrivals import Arrivals, Muting
from mpiad.runtime.group import Group
from mpiad.runtime.tape import MessageTape
from mpiad.typing import Array

_SHARE_FOR_ARRIVALS = 0.1  # Of the budget. They stay in memory while the residuals grow.
_ROUNDINGS_OF_A_SUM = 10  # By which two orders of adding commonly differ.


def possible_muting(captured: Captured, budget: float) -> Muting:
    """Which messages the first sweep could read from a run of the function, on this rank."""
    # XLA rounds in its own way, so a replay that is rolled up would not send the same bytes.
    itinerary = captured.itinerary if captured.run and not captured.program.only else None
    source, room = captured.arrivals or itinerary, _SHARE_FOR_ARRIVALS * budget
    return min(captured.muting, source.muting(room)) if source else Muting.NOTHING


class RealRun:
    """The real run of one call, if it has any. All methods are collective.

    The ranks have agreed on `muting`, and on the `epsilon` of their programs. `arrivals` are those
    of a run that was recorded.
    """

    def __init__(
        self, group: Group, muting: Muting, arrivals: Arrivals | None, epsilon: float
    ) -> None:
        self._group = group
        self._muting = muting
        self._arrivals = arrivals if muting else None  # Until a sweep has used them.
        self._epsilon = epsilon
        self._muted: MessageTape | None = None  # That of a sweep which has read collectives.

    @property
    def has_arrivals(self) -> bool:
        return self._arrivals is not None

    def run_ahead(self, captured: Captured) -> None:
        """Run the function before its replay, if the replay can then read the run's messages.

        A function must not run twice, so the call can no longer be recorded after that. Only a
        recording with no guard has an itinerary, and another one would be just the same.
        """
        if self._muting and captured.run and captured.itinerary:
            diary = Diary(captured.itinerary, self._muting)
            self.run(captured, diary)
            arrivals = diary.take()
            noted = min(self._group.gather(arrivals.muting() if arrivals else Muting.NOTHING))
            self._muting = captured.muting = min(self._muting, noted)
            self._arrivals = arrivals if self._muting else None

    def run(self, captured: Captured, diary: Diary | None = None) -> None:
        """Run the function beside a replay that is sure to serve, if that is still to be done."""
        run, captured.run = captured.run, None
        if run:
            captured.real, structure, aux = run(diary)
            captured.aux = lambda results: aux
            with self._group.together():
                shapes = [output.shape for output in captured.outputs]
                if structure != captured.structure or list(map(np.shape, captured.real)) != shapes:
                    raise audit.stale_replay()

    def forward(
        self,
        captured: Captured,
        new_tape: Callable[[], MessageTape],
        sweep: Callable[..., tuple[list[Array], object]],
        inputs: list[Array],
    ) -> tuple[MessageTape, list[Array], object]:
        """Run a forward sweep, and return its tape, its results and its residuals.

        The first after a run of the function reads what that has received. This counts only if it
        would have sent the same, or it would hide a write that the recorder has not seen.
        """
        arrivals, self._arrivals = self._arrivals, None
        if arrivals is not None:
            tape = new_tape()
            (results, kept), alike = tape.run_muted(arrivals, self._muting, sweep, inputs)
            if alike >= self._muting:
                self._muted = tape if self._muting is Muting.ALL else None
                return tape, results, kept
            captured.muting = alike
            del results, kept
        tape = new_tape()
        results, kept = tape.run(sweep, inputs)
        return tape, results, kept

    def may_hide_chaos(self, outputs: list[Array], bars: list[Array]) -> bool:
        """Whether real sums, with their own rounding, might have given the sweep other outputs."""
        tape, self._muted = self._muted, None
        if not tape:
            return False
        shares = self._group.gather((tape.leverage(), audit.magnitude(outputs, bars)))
        leverage, size = map(sum, zip(*shares))
        epsilon = self._epsilon
        return not _ROUNDINGS_OF_A_SUM * epsilon * leverage <= np.sqrt(epsilon) * size

    def compare(
        self,
        captured: Captured,
        seeded: list[bool],
        outputs: list[Array],
        bars: list[Array],
        scale: float,
        nudged: Callable[[], Sequence[Array]],
    ) -> None:
        """Raise if the recording's seeded `outputs` are not those that the function itself gave.

        `scale` is the sum of the ranks' sensitivities. `nudged` gives the outputs at arguments that
        differ by rounding.
        """
        group = self._group
        # Rounding may have a solver stop one pass sooner or later in the function than in a replay.
        epsilon = self._epsilon
        if captured.is_replayed and captured.probe:
            epsilon = max(epsilon, convergence.BOUND**2)

        def differing(others: Sequence[Array]) -> list[tuple[Array, Array]]:
            compared = zip(others, outputs, bars)
            return [
                (a, b)
                for a, b, bar in compared
                if audit.replay_differs(a, b, np.asarray(bar), scale, epsilon)
            ]

        wrong = differing(list(compress(captured.real or (), seeded)))
        if not any(group.gather(bool(wrong))):
            return
        is_chaotic = any(group.gather(bool(differing(nudged()))))
        with group.together():
            if wrong and captured.is_replayed and not is_chaotic:
                raise audit.stale_replay()
            if wrong:
                raise audit.other_result(*wrong[0], is_chaotic)
