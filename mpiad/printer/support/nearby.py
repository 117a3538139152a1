"""How a printed adjoint checks its gradient, by running its sweeps around the arguments."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from mpiad.gradient.special.closer import CloserLook
from mpiad.gradient.special.offsets import Offsets
from mpiad.gradient.special.rounding import RoundingLadder
from mpiad.printer.support.shaking import routed_sweeps


class Nearby:
    """The sweeps at the arguments and around them.

    Methods are collective. `argnums` is as for `mpiad.grad`. A gradient is kept as a dictionary of
    its leaves, by paths such as "[0]['u']", and `replicated` has the paths of shared ones.
    """

    def __init__(
        self,
        sweeps: Callable[..., tuple[Any, Any]],
        args: Sequence[object],
        comms: Sequence[MPI.Intracomm],
        argnums: int | tuple[int, ...],
        epsilon: float,
        replicated: Sequence[str] = (),
    ) -> None:
        self.sweeps = sweeps
        self.args = args
        self.comms = comms
        self.comm = comms[0]
        self.argnums = argnums
        self.epsilon = epsilon
        self.replicated = replicated
        self.value, self.first = sweeps(*args, *comms)
        self.gradient = self.leaves(self.first)

    def result(self) -> tuple[Any, Any]:
        found = self.mapped(
            lambda path, x, bar: self.gradient[path].astype(bar.dtype)[()], self.first, is_bar=True
        )
        if isinstance(self.argnums, tuple):
            return self.value, tuple(found.values())
        return self.value, found[self.argnums]

    def settled(
        self, may_be_patched: bool = False, has_a_tolerance: bool = False, reach: float = np.inf
    ) -> "Nearby":
        """Correct the entries of the gradient where both sides agree on another slope.

        At a tie, the sweeps themselves follow a convention. No step exceeds `reach`.
        """
        is_open = {path: np.ones(bar.shape, bool) for path, bar in self.gradient.items()}
        narrow = self.epsilon**0.57
        steps = [narrow]
        is_kink, is_off = dict(is_open), False
        closest: dict[str, tuple[np.ndarray, np.ndarray]] = {}

        def side(step: float) -> Any:
            found = self.side(step)
            if abs(step) < narrow or not isinstance(found, dict):
                return found
            if has_a_tolerance and not self.anywhere(self.differs(found, p) for p in found):
                return found
            # The slope beyond a tolerance counts, if the values there lead back to the value here.
            with np.errstate(all="ignore"):
                if has_a_tolerance and not self.largest(self.offsets(np.sign(step)).at(abs(step))):
                    return found
            return self.closer(found, step, may_be_patched)

        for step in steps:
            one = side(step)
            if isinstance(one, dict) and not self.anywhere(
                is_open[p] & self.differs(one, p) for p in is_open
            ):
                break
            other = side(-step)
            if isinstance(one, ValueError) and isinstance(other, ValueError):
                if step < narrow:
                    return self.on_its_path(one)
                steps.append(16 * self.epsilon)  # The branches may only be close to a tie.
            if isinstance(one, dict) != isinstance(other, dict):
                one, other = (
                    (one, side(4 * step)) if isinstance(one, dict) else (other, side(-4 * step))
                )
            for path, bar in (
                self.gradient.items() if isinstance(one, dict) and isinstance(other, dict) else ()
            ):
                mean, agrees = (one[path] + other[path]) / 2, self.is_close(one[path], other[path])
                stands = self.is_close(one[path] + bar - mean, one[path])
                is_outside = ~(np.abs(bar - mean) <= 10 * np.abs(one[path] - other[path]))
                self.gradient[path] = np.where(
                    is_open[path] & (agrees | is_outside) & ~stands, mean, bar
                )
                is_between = np.abs(bar - mean) <= np.abs(one[path] - other[path]) / 2
                is_near = self.is_close(bar, one[path]) | self.is_close(bar, other[path])
                is_off |= bool(np.any(is_open[path] & ~(stands | is_between | is_near)))
                is_kink[path] = is_kink[path] & ~agrees
                closest.setdefault(path, (one[path], other[path]))
                is_open[path] = is_open[path] & ~(agrees | stands)
            if not self.anywhere(is_open.values()):
                break
        if self.anywhere([is_off]):
            self.without_a_mixture(closest, is_kink)
        return self.beyond_rounding(reach) if may_be_patched and self.has_a_tie() else self

    def closer(self, gradient: dict[str, Any], step: float, may_be_patched: bool) -> Any:
        """Return the gradient after a step, or closer if a kink or a bend lies in between."""
        has_zeros = self.anywhere(np.equal(x, 0) for x in self.variables())
        differs = self.anywhere(self.differs(gradient, path) for path in gradient)
        if self.epsilon > 2 * np.finfo(np.float32).eps:  # It has been printed with two digits.
            # Only zeros can come closer, and nothing shows whether a sum absorbs their move.
            close = self.there(np.sign(step) * 2.0**-20) if differs else gradient
            if self.anywhere(~self.is_close(close[path], gradient[path]) for path in close):
                raise ValueError(
                    "The function has a kink here or close by, and half precision has too few"
                    " digits for its slope. Print the adjoint in float32."
                )
            return gradient
        if not (has_zeros or differs):
            return gradient
        far, sign = self.joined(gradient), np.sign(step)

        def plain(distance: float) -> np.ndarray:
            return far if distance == abs(step) else self.joined(self.there(sign * distance))

        @functools.cache
        def shaken(distance: float) -> np.ndarray:
            return self.routed(sign * distance, shakes=True)[0]

        look = CloserLook(
            plain, shaken, shaken, self.largest, abs(step), self.epsilon, may_be_patched
        )
        with np.errstate(all="ignore"):
            found = look.corrected(far, np.isfinite(far), 0, has_zeros)
        return None if found is None else self.parted(found)

    def without_a_mixture(
        self, sides: dict[str, tuple[np.ndarray, np.ndarray]], is_kink: dict[str, np.ndarray]
    ) -> None:
        """Give the true kinks one side, unless their entries are halves or all of one side.

        The shares of a tie among many would not add up beside entries that have been corrected.
        """
        usual = self.leaves(self.first)
        uneven = {
            path: is_kink[path] & ~self.is_close(one + usual[path] - (one + other) / 2, one)
            for path, (one, other) in sides.items()
        }
        misses = [
            self.anywhere(uneven[p] & ~self.is_close(usual[p], sides[p][n]) for p in sides)
            for n in range(2)
        ]
        if all(misses) and self.may_be_at_a_tie():
            for path, (one, _) in sides.items():
                self.gradient[path] = np.where(is_kink[path], one, self.gradient[path])

    def has_a_tie(self) -> bool:
        """Return whether a test changes its outcome close by."""
        here, there = (self.routed(step, shakes=False)[1] for step in (0, self.epsilon**0.57))
        return self.anywhere([here != there])

    def may_be_at_a_tie(self) -> bool:
        """Return whether an argument has zeros or equal neighbours, or the least step matters."""
        usual, side = self.leaves(self.first), self.there(16 * self.epsilon)
        flags = [flag for x in self.variables() for flag in (x == 0, np.diff(x) == 0)]
        return self.anywhere([*flags, *(~self.is_close(side[path], usual[path]) for path in side)])

    def on_its_path(self, reason: ValueError) -> "Nearby":
        """Keep the gradient of the recorded path, whose tied branches hold on neither side.

        A kink could cancel with them, so there must be none.
        """
        self.comm.name = "unchecked"
        sides = [self.moved(sign * 16 * self.epsilon)[1] for sign in (1, -1)]
        self.comm.name = ""
        if self.anywhere(self.differs(side, path) for side in sides for path in side):
            line = str(reason).partition(" decides otherwise")[0]
            raise ValueError(
                f"{line} is tied, and the function has a kink here too. Start from other arguments."
            )
        return self

    def beyond_rounding(self, reach: float) -> "Nearby":
        """Correct the entries whose formula is patched at the arguments, and cancels around them.

        No step exceeds `reach`.
        """
        found, start = self.joined(self.gradient), self.epsilon**0.57

        def limits(sign: int) -> tuple[np.ndarray, np.ndarray]:
            """Return one side's limits, and which of them rounding has spoiled close by."""

            def plain(step: float) -> np.ndarray:
                return self.joined(self.there(sign * step)) if step < reach else np.nan * found

            def shaken(step: float) -> np.ndarray:
                return self.routed(sign * step, shakes=True)[0] if step < reach else np.nan * found

            ladder = RoundingLadder(plain, shaken, 32, start, self.epsilon, self.largest)
            if not ladder.cancels():
                return plain(start), np.zeros(found.shape, bool)
            entries, distances, distance = ladder.estimate()
            is_spoiled = distances > 0
            if self.anywhere([is_spoiled & np.isinf(entries)]):
                raise ValueError(
                    "A formula that is patched here cancels too much for a slope. Write it in a"
                    " form that does not cancel, or start from other arguments."
                )
            if self.side(sign * min(distance, reach)) is None:  # The function jumps.
                return np.nan * entries, is_spoiled

            def leads_back(step: float) -> bool:
                gap = np.abs(2 * plain(step) - plain(2 * step) - entries)
                return self.largest(gap) <= 10 * self.epsilon**0.4 * self.largest(entries)

            inverse = self.largest(is_spoiled / distances)
            if inverse and self.offsets(sign).show_a_bend(1 / inverse, 0.6, leads_back):
                raise ValueError(
                    "A formula that is patched here cancels too much for the slope before the next"
                    " kink. Write it in a form that does not cancel, or start from other arguments."
                )
            return entries, is_spoiled

        with np.errstate(all="ignore"):
            (one, is_spoiled), (other, is_spoiled_too) = limits(1), limits(-1)
            # A side may be outside the domain.
            one, other = np.where(np.isnan(one), other, one), np.where(np.isnan(other), one, other)
            usual = self.joined(self.leaves(self.first))
            is_a_kink = np.abs(one - other) > 0.1 * np.abs(one) + 1e-3 * self.largest(one)
            is_between = np.abs(2 * usual - one - other) <= np.abs(one - other)
            stands = np.isnan(one) | (is_a_kink & is_between)
        corrected = np.where(stands, usual, np.where(is_spoiled, one, other))
        self.gradient = self.parted(np.where(is_spoiled | is_spoiled_too, corrected, found))
        return self

    def offsets(self, sign: int) -> Offsets:
        """Return those of the value on one side, along the recorded path."""

        @functools.cache
        def rise(step: float) -> np.ndarray:
            self.comm.name = "unchecked"
            try:
                return np.array([self.moved(sign * step)[0] - self.value])
            finally:
                self.comm.name = ""

        def shaken_rise(step: float) -> np.ndarray:
            return np.array([self.routed(sign * step, shakes=True)[2] - self.value])

        has_only_zeros = not self.anywhere(self.variables())
        value = np.array([self.value])
        return Offsets(rise, shaken_rise, self.largest, value, self.epsilon, has_only_zeros)

    def routed(self, step: float, shakes: bool) -> tuple[np.ndarray, int, Any]:
        """Return the gradient of `routed_sweeps` after a step, their tests' hash, and the value."""
        sweeps = self.sweeps
        self.sweeps, state = routed_sweeps(sweeps, shakes)
        state[:] = shakes, 0
        self.comm.name = "unchecked"  # Made-up errors must not count as another path.
        try:
            value, gradient, _ = self.moved(step)
            return self.joined(gradient), int(state[1]), value
        finally:
            self.sweeps, self.comm.name = sweeps, ""

    def side(self, step: float) -> Any:
        """Return the gradient after a step.

        That is None if the function jumps or has no derivative, or the error if a branch differs.
        """
        try:
            value, gradient, changes = self.moved(step)
        except ValueError as error:
            if "decides otherwise" not in str(error):
                raise
            return error
        expected = self.comm.allreduce(
            sum(np.abs(gradient[path] * changes[path]).sum() for path in changes) * abs(step)
        )
        jumps = not abs(value - self.value) <= 10 * expected + 100 * self.epsilon * abs(self.value)
        return None if self.anywhere([jumps]) else gradient

    def there(self, step: float) -> dict[str, Any]:
        """Return the gradient after a step, which is NaN if a branch differs."""
        try:
            return self.moved(step)[1]
        except ValueError as error:
            if "decides otherwise" not in str(error):
                raise
            return {path: np.nan * bar for path, bar in self.gradient.items()}

    def differs(self, gradient: dict[str, np.ndarray], path: str) -> np.ndarray:
        return ~self.is_close(gradient[path], self.gradient[path])

    def moved(
        self, step: float, has_signs: bool = False
    ) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """Return the value and the gradient after a step in a fixed direction, and the direction.

        Zeros grow and all else shrinks.
        """
        changes = {}

        def move(path: str, x: Any, bar: Any) -> Any:
            x, owner = (
                np.asarray(x, bar.dtype),
                0 if path in self.replicated else 1 + self.comm.rank,
            )
            a, b, c = np.random.default_rng([owner, *path.encode()]).uniform(
                0.5, 1.5, (3, *x.shape)
            )
            size = np.where(
                np.isfinite(x) & (x != 0), -x, np.abs(x).max(initial=0, where=np.isfinite(x)) or 1
            )
            changes[path] = (
                size
                * (a + 0.5j * b if x.dtype.kind == "c" else a)
                * np.where(has_signs & (c < 1), -1, 1)
            )
            return (x + CloserLook.steps(x, step) * changes[path]).astype(x.dtype)

        args = dict(enumerate(self.args)) | self.mapped(move, self.first)
        value, gradient = self.sweeps(*args.values(), *self.comms)
        return value, self.leaves(gradient), changes

    def mapped(
        self, function: Callable[..., object], gradient: Any, is_bar: bool = False
    ) -> dict[int, Any]:
        """Return the arguments by position, with `function(path, x, x_bar)` for each leaf.

        What is fixed stays, unless the result `is_bar`: a gradient has None there.
        """

        def walk(path: str, x: Any, bar: Any) -> Any:
            if isinstance(bar, dict):
                return {key: walk(f"{path}[{key!r}]", x[key], bar[key]) for key in bar}
            if isinstance(bar, list | tuple):
                return type(bar)(walk(f"{path}[{n}]", x[n], part) for n, part in enumerate(bar))
            if bar is None:
                return None if is_bar else x
            return function(path, x, np.asarray(bar))

        pairs = (
            zip(self.argnums, gradient)
            if isinstance(self.argnums, tuple)
            else [(self.argnums, gradient)]
        )
        return {n: walk(f"[{n}]", self.args[n], bar) for n, bar in pairs}

    def leaves(self, gradient: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.mapped(lambda path, x, bar: found.setdefault(path, bar), gradient)
        return found

    def variables(self) -> list[np.ndarray]:
        """Return the entries of each differentiated leaf, in one row."""
        found: list[np.ndarray] = []
        self.mapped(lambda path, x, bar: found.append(np.ravel(x)), self.first)
        return found

    def joined(self, gradient: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([[], *map(np.ravel, gradient.values())])

    def parted(self, entries: np.ndarray) -> dict[str, np.ndarray]:
        """Return the gradient that `joined` would make these entries of."""
        gradient = {}
        for path, bar in self.gradient.items():
            part, entries = np.split(entries, [bar.size])
            gradient[path] = (part if np.iscomplexobj(bar) else part.real).reshape(bar.shape)
        return gradient

    def largest(self, x: np.ndarray) -> float:
        return float(self.comm.allreduce(np.abs(x).max(initial=0, where=np.isfinite(x)), MPI.MAX))

    def is_close(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.abs(a - b) <= min(0.1, 10 * self.epsilon**0.4) * np.abs(b).max(
            initial=0, where=np.isfinite(b)
        )

    def anywhere(self, flags: Iterable[np.ndarray | bool]) -> bool:
        return bool(self.comm.allreduce(any(map(np.any, flags)), MPI.LOR))


def without_shortcut(nearby: Nearby, line: str, by_slopes: bool = False) -> tuple[Any, Any]:
    """Return the result, or raise if central differences with two steps agree that it is off.

    With `by_slopes`, the gradients nearby stand in for differences.
    """
    comm, found = nearby.comm, {}
    comm.name = "unchecked"  # The differences are those of the recorded path.

    def along(gradient: Any, changes: Any) -> Any:
        own = [path for path in changes if comm.rank == 0 or path not in nearby.replicated]
        terms = np.concatenate(
            [[], *(np.real(gradient[path] * changes[path]).ravel() for path in own)]
        )
        return comm.allreduce(np.array([terms.sum(), terms @ terms]))

    def rise(step: float) -> tuple[Any, Any]:
        value, gradient, changes = nearby.moved(step, has_signs=True)
        return step * along(gradient, changes)[0] if by_slopes else value - nearby.value, changes

    for step in (1e-3, 1e-2, 1e-4):
        (ahead, changes), (behind, _) = rise(step), rise(-step)
        found[step], bend = (ahead - behind) / (2 * step), abs(ahead + behind) / step
        if step == 1e-3:
            slope, squares = along(nearby.gradient, changes)
            bound = max(1e-4, 10 * nearby.epsilon**0.5) * squares**0.5 + 1e-3 * bend
            if not nearby.anywhere([abs(found[step] - slope) > bound]):
                return nearby.result()
    doubts = [
        (found[short], abs(found[long] - found[short]))
        for short, long in ((1e-4, 1e-3), (1e-3, 1e-2))
    ]
    if nearby.anywhere(
        abs(d - slope) > bound + bend + 3 * doubt and doubt <= 0.1 * abs(d) for d, doubt in doubts
    ):
        raise ValueError(
            f"The gradient differs from central differences. A test such as that at {line} skips"
            " work at these very arguments, or ends a solver before its derivative has converged."
            " Start from other arguments."
        )
    return nearby.result()
