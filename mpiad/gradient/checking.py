"""`mpiad.check`: testing a gradient against runs of the program itself.

Each argument gets a Taylor test along one random direction over all ranks. A recorded function is
also recorded again at slightly moved arguments. An operand that was captured as a constant and yet
has moved is a *leak*: its derivative was lost where the recorder could not see it.
"""

import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import Error, LostDerivative, located
from mpiad.gradient import constants, objective
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import capture
from mpiad.gradient.taylor import TaylorTest
from mpiad.runtime import failure
from mpiad.runtime.group import Group

_NUDGE = 1e-9
_LEAST_LEAK = 1e-13  # A captured operand that moves by less shows only rounding.
_LARGEST_LEAK = 1e-4  # One that moves by more has met a step or a tie.
_LEAK = (
    "An operand of this line changes with the differentiated arguments, "
    "and mpiad took it for a constant.\n"
    "Its derivative was lost earlier, as in compiled code that has kept an address. "
    "Pass it on as a number or\n"
    "an array. mpiad.constant(...) would only leave its share out of the gradient."
)
_CAUSES = (
    "A derivative may have been lost or a rule be wrong, "
    "or the function has a kink, a jump or noise at this point.\n"
    "In a JAX function, a stopped gradient also differs from finite differences."
)


class Check:
    """What `mpiad.check` found. As a string it is a table for each argument."""

    def __init__(self, tests: list[TaylorTest]) -> None:
        self._tests = tests

    def __repr__(self) -> str:
        verdict = "fails" if any(test.fault() for test in self._tests) else "passes"
        return "\n".join([*map(str, self._tests), f"The gradient {verdict} the Taylor test."])


def check(group: Group, invocation: Invocation, chosen: Objective, options: Options) -> Check:
    """Test the gradient, and raise on every rank if it fails."""
    return _Checker(group, invocation, chosen, options).verdict()


class _Checker:
    """The gradient at one point, and the random directions along which it is tested."""

    def __init__(
        self, group: Group, invocation: Invocation, chosen: Objective, options: Options
    ) -> None:
        self._group = group
        self._constants: list[object] = []
        self._random_states = random.getstate(), np.random.get_state()
        self._invocation = invocation
        with constants.noting(self._constants):
            self._evaluation = Evaluation(group, invocation.spared(), options)
        value, _, gradients = self._evaluation.value_and_grad(chosen)
        self._value = float(value)
        self._gradients = invocation.structure.flatten_up_to(gradients)
        self._epsilon = self._evaluation.epsilon
        self._directions = list(map(self._direction, range(len(self._gradients))))

    def verdict(self) -> Check:
        again = self._objective([0] * len(self._directions))
        size = max(abs(again), abs(self._value))
        if abs(again - self._value) > np.sqrt(self._epsilon) * size + self._noise():
            message = (
                f"The function gave {self._value!r} and then {again!r} for the same arguments, "
                "so finite differences mean nothing.\n"
                "Seed its random numbers, and reset its state, inside the function."
            )
            raise Error(located(message))
        self._value = again
        if self._evaluation.captured.real is not None:
            self._record_again()
        by_rank = self._group.gather(self._invocation.groups)
        arguments = dict.fromkeys(argument for theirs in by_rank for argument in theirs)
        tests = list(map(self._taylor_test, arguments))
        if faults := [fault for test in tests if (fault := test.fault())]:
            raise Error(located("\n".join([*faults, _CAUSES, str(Check(tests))])))
        return Check(tests)

    def _direction(self, number: int) -> np.ndarray:
        """A random direction for a leaf. Each element moves by its own size, and keeps its sign."""
        invocation = self._invocation
        x = np.asarray(invocation.leaves[number])
        owner = 0 if invocation.is_replicated[number] else self._group.rank
        rng = np.random.default_rng([zlib.crc32(invocation.names[number].encode()), owner])
        parts = rng.uniform(0.5, 1, (2, *x.shape)) * rng.choice([-1, 1], (2, *x.shape))
        sizes = np.nan_to_num(np.abs(x).astype(float), posinf=0)
        sizes = np.where(sizes > 0, sizes, sizes.mean() if sizes.any() else 1)
        return np.asarray(sizes * (parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0]))

    def _terms(self, argument: str | None) -> np.ndarray:
        """The slope along one argument's directions, or all, and the sum of its squared terms."""
        total, invocation = np.zeros(2), self._invocation
        for number, (gradient, direction) in enumerate(zip(self._gradients, self._directions)):
            is_a_copy = invocation.is_replicated[number] and self._group.rank != 0
            if argument in (None, invocation.groups[number]) and not is_a_copy:
                terms = np.real(np.asarray(gradient).astype(direction.dtype) * direction)
                total += terms.sum(), np.sum(terms**2)
        return np.asarray(np.sum(self._group.gather(total), axis=0))

    def _noise(self) -> float:
        return float(100 * self._epsilon * np.sqrt(self._terms(None)[1]))

    def _taylor_test(self, argument: str) -> TaylorTest:
        slope, squares = self._terms(argument)
        directions = [
            d * (theirs == argument) for d, theirs in zip(self._directions, self._invocation.groups)
        ]
        test = TaylorTest(
            argument, self._value, float(slope), float(np.sqrt(squares)), self._epsilon
        )
        return test.run(lambda h: self._objective([h * direction for direction in directions]))

    @contextmanager
    def _repeating(self) -> Iterator[None]:
        """Give a run the random numbers and the `mpiad.constant` values of the first one."""
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        with constants.holding(self._constants):
            yield

    def _objective(self, shifts: Sequence[ArrayLike]) -> float:
        """The objective at shifted arguments, from a run of the program itself."""
        with self._group.together(communicates=True), self._repeating():
            output, _ = self._invocation.split(self._invocation.moved(shifts).run(None))
            failure.drain()
        return float(objective.evaluate(self._group, self._evaluation.weights, output))

    def _record_again(self) -> None:
        """Raise if an operand that was captured as a constant changes with the arguments.

        Both recordings follow a run at the same point, so that work arrays start out with the same
        leftovers.
        """
        recordings = []
        for h in (0, _NUDGE):
            with self._repeating():
                moved = self._invocation.moved([h * direction for direction in self._directions])
                recordings.append(capture(self._group, moved, "check").operands)
        with self._group.together(), np.errstate(all="ignore"):
            for (site, first), (same_site, second) in zip(*recordings):
                if site != same_site or first.shape != second.shape:
                    return  # A tie has sent the program along another path.
                size = np.max(np.abs(first), initial=0)
                change = np.max(np.abs(first - second), initial=0) / size
                if max(_LEAST_LEAK, 4 * np.finfo(first.dtype).eps) < change < _LARGEST_LEAK:
                    raise LostDerivative(located(_LEAK, site))
