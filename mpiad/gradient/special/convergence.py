"""Whether a loop that stopped because its result had converged has let its derivative converge too.

The derivative of the passes that ran is the solver's only if as many passes also solve nearby
problems. So the probe follows the recorded path at moved arguments, and looks at the residual `r`
where each loop ended. Its slope `r'` is the residual of the derivative, and the largest slope that
the same line saw earlier is what that started from. Their ratio estimates the derivative's relative
error.

The arguments move along the gradient, so that a symmetry which the objective shares with the
problem is kept. One probe settles most calls. Otherwise a ladder of steps tells a true slope, which
is the same for all of them, from rounding and from higher orders. What the program tests may be a
norm or its square, and both are tried.

A Krylov solver can also fail the other way: it converges at all nearby arguments, but its iterates
depend on them so sharply that their derivative is far off, by fifty orders of magnitude for
conjugate gradients on a high contrast. Its last residual then reacts even to a tiny step. Where one
does, the derivative is compared with central differences of the recorded path, whose steps are too
long to see the sharpness.

A solver with a tight tolerance passes both checks in one run, along a random direction. If its last
residual stays as it is after a short step, it is not sharp. And `|r'|` is at most the sum of both
residuals over the step, which may already be small enough.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpiad.capture import Probe, Series, closes_in, keep_halving, leaves_when_large
from mpiad.errors import Error, Site, located
from mpiad.gradient.special.differences import BOUND, Claim
from mpiad.runtime.group import Group

_STEPS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_FIRST, _TINY = 1e-2, 1e-5
# A derivative lags behind its value. Its residual may be this many tolerances, or the few if the
# tolerance is coarse.
_LAG, _LEAST_LAG, _COARSE = 300, 30, 0.03
# A residual of fewer tolerances has not crept down to its end, so nothing excuses a lag.
_SUDDEN = 1e-3
_LEAST_LIMIT = 0.1  # Of a test that gives up when a number is large, as after a blow-up.
_SHORTEST_CHATTER, _WIDEST_CHATTER = 48, 12  # In tests, and as a ratio of their margins.
_SAFE = 0.5  # Of a limit, what is likely to stay below it in the next call.
_ALIKE = 3  # Two slopes are the same if they differ by no more than this factor.

_IMPLICIT = (
    "Say what the solver solves, with @mpiad.implicit(residual) on its function, "
    "to get the exact derivative.\n"
    "If this test only saves work that would change nothing nearby either, "
    "wrap what it tests in mpiad.constant(...)."
)
STOPPED_EARLY = (
    "This test ended a loop whose result had converged, and its derivative had not: "
    "at nearby arguments it would\n"
    "have gone on. That happens after a warm start, or with a zero or symmetric right-hand side.\n"
    + _IMPLICIT
)
_UNSTABLE = (
    "The result of this loop has converged, and its derivative has not: "
    "that is {:.1e} off, relative to differences.\n"
    "The iterates of a Krylov solver can depend on the arguments "
    "far more sharply than the solution does.\n" + _IMPLICIT
)
_IN_A_KERNEL = (
    "The derivative of the path that ran is {:.1e} off, relative to differences. "
    "This test in a kernel may have\n"
    "skipped work within a tolerance, "
    "or ended a solver whose result had converged and whose derivative had not.\n"
    "Take the shortcut out, or say what the solver solves, "
    "with mpiad.implicit(residual) around the kernel."
)
_SEARCHED = (
    "This test steers a search, as in a bisection. "
    "Its result moves with the arguments only by taking other branches,\n"
    "so the derivative of the path that ran is not the function's.\n" + _IMPLICIT
)


def check_kernel(group: Group, site: Site, claim: Claim, epsilon: float) -> None:
    """Raise if the test at `site` in a kernel has spoiled the claim. Collective.

    A kernel decides anew at moved arguments, so differences show what its test has left out.
    """
    with np.errstate(all="ignore"):
        if error := claim.error(group, epsilon, is_at_a_kink=False, may_jump=True):
            raise Error(located(_IN_A_KERNEL.format(error), site))


def is_cleared_at_once(
    group: Group, probe: Probe, base: np.ndarray, at: Callable[[float], np.ndarray]
) -> bool:
    """Return whether one run shows that neither `check` nor `check_stability` is needed.

    Collective. `base` and `at` are as for `check_stability`. A longer step gives a better bound on
    the slopes, but the residuals must move no further than after a tiny one. The probe remembers a
    step that is likely to do both.
    """
    if any(group.gather(bool(probe.searches))):
        return False
    step = probe.clearing_step or _TINY
    probed = {step: at(step)}
    with np.errstate(all="ignore"):
        loops = [_SolverLoop(series, base, probed) for series in probe.loops]
        for loop in loops:
            loop.forget_corrected(loops)
        mine = [(0, 0), *((loop.sharpness(step)[0], loop.excess(step)) for loop in loops)]
        sharpness, excess = np.max(group.gather(np.max(mine, axis=0)), axis=0)
        # Sharpness grows with the step and excess shrinks, so this step makes them equal.
        balanced = np.clip(step * np.sqrt(excess / sharpness), _TINY, _FIRST)
        will_clear = max(sharpness * balanced / step, excess * step / balanced) < _SAFE
    probe.clearing_step = float(balanced) if will_clear else None
    return bool(sharpness <= 1 and excess <= 1)


def is_cleared_in_a_few_runs(
    group: Group, probe: Probe, base: np.ndarray, at: Callable[[float], np.ndarray]
) -> bool:
    """Return whether the first steps of `check` and `check_stability` leave no doubt. Collective.

    That is so for most solvers with a loose tolerance, whose derivative lags only a little.
    """
    if any(group.gather(bool(probe.searches))):
        return False
    probed = {_FIRST: at(_FIRST)}
    with np.errstate(all="ignore"):
        loops = [_SolverLoop(series, base, probed) for series in probe.loops]
        for loop in loops:
            loop.forget_corrected(loops)
        if any(group.gather(any(loop.is_in_doubt() for loop in loops))):
            return False
        probed[_TINY] = at(_TINY)
        return all(group.gather(all(loop.sharpness(_TINY)[0] <= 1 for loop in loops)))


def check_stability(
    group: Group,
    probe: Probe,
    base: np.ndarray,
    at: Callable[[float], np.ndarray],
    error: Callable[[], float],
) -> None:
    """Raise if a loop reacts to a tiny step, and the derivative is off. Collective.

    `base` and `at` are as for `check`. `error` compares the derivative with differences along the
    direction of `at`.
    """
    with np.errstate(all="ignore"):
        probed = {_TINY: at(_TINY)}
        loops = [_SolverLoop(series, base, probed) for series in probe.loops]
        sharpest = max((loop.sharpness(_TINY) for loop in loops), default=(0, None))
        sharpness, site = max(group.gather(sharpest), key=lambda found: found[0])
        if sharpness > 1 and (found := error()):
            raise Error(located(_UNSTABLE.format(found), site))


def check(
    group: Group, probe: Probe, base: np.ndarray, at: Callable[[float], np.ndarray], epsilon: float
) -> None:
    """Raise if a loop has stopped too early for its derivative, or is a search. Collective.

    `base` has the operands at the arguments, and `at(step)` gives them at moved ones.
    """
    probed = {_FIRST: at(_FIRST)}
    with np.errstate(all="ignore"):
        loops = [_SolverLoop(series, base, probed) for series in probe.loops]
        for loop in loops:
            loop.forget_corrected(loops)
        with group.together():
            for series in probe.searches:
                if _is_a_search(series, base, probed[_FIRST], epsilon):
                    raise Error(located(_SEARCHED, series.site))
        others = [sign * step for step in _STEPS[::-1] if step != _FIRST for sign in (1, -1)]
        for step in (-_FIRST, *others):
            if not any(group.gather(any(loop.is_in_doubt() for loop in loops))):
                return
            probed[step] = at(step)
        with group.together():
            for loop in loops:
                if loop.is_in_doubt() and loop.has_stopped_early():
                    raise Error(located(STOPPED_EARLY, loop.series.site))


class _SolverLoop:
    """The tests of one line. An exit is one that found the residual below the tolerance.

    `probed` has the operands after each step so far, and the caller adds to it. A `power` of 1
    takes what the line tests for a norm, and one of 2 for a norm's square.
    """

    def __init__(self, series: Series, base: np.ndarray, probed: dict[float, np.ndarray]) -> None:
        self.series = series
        self._probed = probed
        self._residuals, self._tolerances = base[:, series.entries]
        self._is_met = (self._residuals >= 0) & (self._residuals < self._tolerances)
        self._exits = self._is_met.copy()
        self._is_a_limit = leaves_when_large(series.site) & (self._tolerances >= _LEAST_LIMIT)

    def forget_corrected(self, loops: Sequence["_SolverLoop"]) -> None:
        """Clear the exits whose errors the next pass of an outer solver corrects.

        Newton's method does that for the linear solves inside it.
        """
        numbers = np.flatnonzero(self._is_met)
        for outer in loops:
            for tests in outer._solves() if outer is not self else ():
                first, last, end = np.searchsorted(self.series.positions[numbers], tests)
                if end > last:
                    # The first pass may come before the first test, and then has as many exits as
                    # the last.
                    start = max(0, first - (end - last) * outer._tests_last(self))
                    self._exits[numbers[start:last]] = False

    def _tests_last(self, inner: "_SolverLoop") -> bool:
        return bool(inner.series.positions[0] < self.series.positions[0])

    def _solves(self) -> list[np.ndarray]:
        """Return the positions of the first and the last two tests of each solve with passes."""
        ends = np.flatnonzero(self._is_met)
        found = []
        for start, end in zip([0, *(ends + 1)], ends):
            if end <= start:
                continue
            residuals = self._residuals[start:end]
            # What remains of an interval of time shrinks evenly, and corrects nothing.
            if end - start <= 3 or np.exp(np.log(residuals).mean()) < residuals.max() / 4:
                found.append(self.series.positions[np.array([start, end - 1, end])])
        return found

    def sharpness(self, step: float) -> tuple[float, Site]:
        """Return how sharply an exit's residual reacts to a step, and the loop's line.

        Above 1, it has moved by more than a tiny step and the lag of its derivative explain.
        """
        allowed = _LAG * _TINY * self._tolerances
        changes = np.nan_to_num(np.abs(self._moved(step) - self._residuals) / allowed, nan=0)
        return float(np.max(changes, where=self._is_met, initial=0)), self.series.site

    def excess(self, step: float) -> float:
        """Return a bound on the derivative's relative error at any exit, in units of `BOUND`.

        It is NaN if the step has shown nothing.
        """
        powers = (1,) if self.series.is_a_root else (1, 2)
        bounds = [self._most(step, power) / (BOUND * self._start(power)) for power in powers]
        return float(np.max(bounds, where=self._exits, initial=0))

    def is_in_doubt(self) -> bool:
        """Clear the exits that the probes so far show to be fine, and say whether any remain."""
        for step in self._probed:
            moved = self._moved(step)
            # Only a long step shows a slope at right angles to the residual.
            if abs(step) >= _FIRST:
                is_still = np.abs(moved - self._residuals) <= _LEAST_LAG * _FIRST * self._tolerances
                self._exits &= ~(is_still | (moved < self._residuals)) | self._is_blind(step)
            is_small = [self._most(step, p) <= BOUND * self._start(p) for p in (1, 2)]
            self._exits &= ~np.all(is_small, axis=0)
        return bool(self._exits.any())

    def has_stopped_early(self) -> bool:
        """Return whether an exit leaves the derivative unconverged. It needs all the probes."""
        is_blind = self._is_blind(_FIRST)
        if is_blind.any() and (is_blind & self._is_blind(-_FIRST) & self._grows()).any():
            return True
        # What grows as the square of the step is either a squared norm, or a residual whose
        # derivative is exact.
        is_first = np.append(True, self._is_met[:-1])
        is_a_norm = any((self._is_linear(*pair, 1) & is_first).any() for pair in pairwise(_STEPS))
        return self._has_a_slope(1) or (not is_a_norm and self._has_a_slope(2))

    def _has_a_slope(self, power: int) -> bool:
        """Return whether the residual at an exit has a true slope that is too large."""
        start = self._start(power)
        tolerances = self._tolerances ** (1 / power)
        is_sudden = self._residuals ** (1 / power) < _SUDDEN * tolerances
        lag = np.clip(_COARSE * start, _LEAST_LAG * tolerances, _LAG * tolerances)
        allowed = np.maximum(BOUND * start, np.where(is_sudden, _LEAST_LAG * tolerances, lag))
        for number, (longer, shorter) in enumerate(pairwise(_STEPS)):
            slopes = self._least(longer, power)
            is_off = self._exits & self._is_linear(longer, shorter, power) & (slopes > allowed)
            for step in _STEPS[number + 2 :]:
                is_off &= ~(_ALIKE * self._most(step, power) < slopes)
            if is_off.any():
                return True
        return False

    def _is_linear(self, longer: float, shorter: float, power: int) -> np.ndarray:
        """Return which residuals leave the tolerance on both sides, in proportion to the step."""
        far = np.minimum(self._moved(longer), self._moved(-longer))
        near = np.minimum(self._moved(shorter), self._moved(-shorter))
        is_beyond = far > _ALIKE * np.maximum(self._tolerances, self._residuals)
        # The change is mostly at right angles to the residual.
        far, near = (
            np.sqrt(np.abs(q ** (2 / power) - self._residuals ** (2 / power))) for q in (far, near)
        )
        ratios = far / longer / (near / shorter)
        return np.asarray(is_beyond & (ratios > 1 / _ALIKE) & (ratios < _ALIKE))

    def _is_blind(self, step: float) -> np.ndarray:
        """Return which residuals of exactly zero have moved, in a loop that never made a pass.

        That needs no unit.
        """
        return np.asarray(
            self._is_met.all()
            & ~self._is_a_limit
            & (self._residuals == 0)
            & (self._moved(step) > 0)
        )

    def _grows(self) -> np.ndarray:
        nearest = self._moved(_STEPS[-1])
        return np.asarray((self._moved(_FIRST) > 100 * nearest) & (nearest > 0))

    def _moved(self, step: float) -> np.ndarray:
        """Return the residuals after a step, as if the tolerances had stayed as they were."""
        residuals, tolerances = self._probed[step][:, self.series.entries]
        return np.asarray(residuals * np.where(tolerances > 0, self._tolerances / tolerances, 1))

    def _change(self, step: float, power: int) -> np.ndarray:
        change = self._moved(step) ** (1 / power) - self._residuals ** (1 / power)
        return np.asarray(np.abs(change) / abs(step))

    def _least(self, step: float, power: int) -> np.ndarray:
        """Return a lower bound on the slopes of the residuals, by the triangle inequality."""
        return np.minimum(self._change(step, power), self._change(-step, power))

    def _most(self, step: float, power: int) -> np.ndarray:
        """Return an upper bound on the slopes of the residuals."""
        total = np.abs(self._moved(step)) ** (1 / power) + self._residuals ** (1 / power)
        return np.asarray(total / abs(step))

    def _start(self, power: int) -> float:
        """Return the largest slope of any of the line's residuals, at the shortest step so far."""
        changes = self._change(min(self._probed, key=abs), power)
        return float(np.max(changes, where=np.isfinite(changes), initial=0))


def _is_a_search(series: Series, base: np.ndarray, moved: np.ndarray, epsilon: float) -> bool:
    """Return whether the tests close in on a point that moves with the arguments.

    They must come far closer to the point than a small change of the arguments moves it.
    """
    margins, moved_margins = (a - b for a, b in (base[:, series.entries], moved[:, series.entries]))
    changes = np.abs(moved_margins - margins)
    noise = 1000 * epsilon * np.abs(base[:, series.entries]).max()
    if series.is_bisection and (changes > noise).any():
        return True
    is_close = (changes > 2 * np.abs(margins)) | keep_halving(margins, changes)
    return closes_in(margins, is_close & (changes > noise) & ~_chatters(margins, noise))


def _chatters(margins: np.ndarray, noise: float) -> np.ndarray:
    """Return which tests go both ways by margins of one size, as those of a thermostat do."""
    if len(margins) < _SHORTEST_CHATTER:
        return np.zeros(len(margins), bool)
    peaks = sliding_window_view(np.abs(margins), 4).max(1)
    sizes = sliding_window_view(peaks, _SHORTEST_CHATTER - 3)
    turns = sliding_window_view(np.diff(margins > 0), _SHORTEST_CHATTER - 1).sum(1)
    starts = (turns >= 4) & (sizes.min(1) > np.maximum(sizes.max(1) / _WIDEST_CHATTER, noise))
    return np.asarray(np.convolve(starts, np.ones(_SHORTEST_CHATTER)) > 0)
