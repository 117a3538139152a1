"""Running a recording's probe at moved arguments, to check the decisions on its path.

All of it is collective.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import compress

import numpy as np

from mpiad.capture import Probe, numpy_semantics
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.special import convergence, integrations, ties
from mpiad.gradient.special.differences import Claim, Values
from mpiad.gradient.special.nearby import Direction, Vicinity
from mpiad.runtime.group import Group
from mpiad.runtime.tape import MessageTape
from mpiad.typing import Array

# From the leaves and the drift of lost values to a probe's operands and outputs.
_Runner = Callable[[Sequence[Array], float], tuple[np.ndarray, list[Array]]]


class Probing:
    """The runs of a probe for one call.

    `given` has the leaves and then the variables. `base` has the probe's operands for those, if
    they are known.
    """

    def __init__(
        self,
        group: Group,
        invocation: Invocation,
        given: Sequence[Array],
        probe: Probe,
        base: np.ndarray | None = None,
    ) -> None:
        self._group = group
        self._probe = probe
        self._budget = invocation.budget
        self._leaves = leaves = given[: len(invocation.leaves)]
        self._variables = given[len(invocation.leaves) :]
        self._known = base
        self._near = Vicinity(group, leaves, invocation.names, invocation.is_replicated)
        has_exits, has_steps = bool(probe.loops or probe.searches), bool(probe.integrations)
        facts = group.gather((probe.chain.epsilon, has_exits, has_steps))
        self._epsilon, self._has_exits, self._has_steps = map(max, zip(*facts))

    def side(self) -> ties.Side:
        """Return the side of the arguments on which the recorded path holds."""

        def run_of(probe: Probe) -> ties.Run:
            run = self._runner(probe)
            # Lost values drift, or a tie such as `round(nu, 12) == last` would seem to stay.
            return lambda direction, step: run(self._near.moved(direction, step), step)

        return ties.side(self._group, self._probe, self._near, run_of, self._epsilon)

    def check_gradient(
        self,
        gradients: Sequence[Array],
        seeded: list[bool],
        bars: Sequence[Array],
        is_at_a_kink: bool,
    ) -> None:
        """Raise if a loop has spoiled the gradient of the outputs' product with `bars`.

        The gradients of replicated leaves are summed already.
        """

        def outputs(leaves: list[np.ndarray]) -> list[Array]:
            return list(compress(self.outputs(leaves), seeded))

        self._check_steps(gradients)
        if not self._has_exits:
            return
        claim = Claim.of_gradient(self._group, self._near, gradients, outputs, bars)
        at = cache(partial(self._operands, claim.direction))
        if not convergence.is_cleared_at_once(self._group, self._probe, self._base, at):
            self._check_exits(gradients)
            self._check_claim(claim, at, is_at_a_kink)

    def check_tangents(
        self, dots: Sequence[Array], found: Sequence[Array], values: Values, is_at_a_kink: bool
    ) -> None:
        """Raise if a loop has spoiled `found`, the derivative of `values` along the dots."""
        self._check_steps(dots)
        if not self._has_exits:
            return
        self._check_exits(dots)
        claim = Claim.of_tangents(self._group, self._near, dots, values, found)
        self._check_claim(claim, partial(self._operands, claim.direction), is_at_a_kink)

    def clears_every_entry(self) -> bool:
        """Return whether a run or two, in which all entries move, leave no loop in doubt."""
        if self._has_steps:
            return False
        at = cache(partial(self._operands, self._near.random(seed=0)))
        given = self._group, self._probe, self._base, at
        if convergence.is_cleared_at_once(*given):
            return True
        return convergence.is_cleared_in_a_few_runs(*given)

    def outputs(self, leaves: Sequence[Array]) -> list[Array]:
        """Return the function's outputs along the recorded path."""
        return self._run(leaves, 0)[1]

    def _check_steps(self, vectors: Sequence[Array]) -> None:
        if self._has_steps:
            at = partial(self._operands, self._near.along(vectors))
            integrations.check(self._group, self._probe, at, self._epsilon)

    def _check_exits(self, vectors: Sequence[Array]) -> None:
        at = partial(self._operands, self._near.along(vectors))
        convergence.check(self._group, self._probe, self._base, at, self._epsilon)

    def _check_claim(
        self, claim: Claim, at: Callable[[float], np.ndarray], is_at_a_kink: bool
    ) -> None:
        error = partial(claim.error, self._group, self._epsilon, is_at_a_kink)
        convergence.check_stability(self._group, self._probe, self._base, at, error)

    @cached_property
    def _base(self) -> np.ndarray:
        return self._run(self._leaves, 0)[0] if self._known is None else self._known

    def _operands(self, direction: Direction, step: float) -> np.ndarray:
        return self._run(self._near.moved(direction, step), 0)[0]

    @cached_property
    def _run(self) -> _Runner:
        return self._runner(self._probe)

    def _runner(self, probe: Probe) -> _Runner:
        with self._group.together(), numpy_semantics():
            compiled = probe.compiled()
        comms = probe.chain.comms

        def run(leaves: Sequence[Array], drift: float) -> tuple[np.ndarray, list[Array]]:
            with numpy_semantics(), np.errstate(all="ignore"):
                tape = MessageTape(self._group, dict(zip(comms, comms)), self._budget)
                operands, outputs = tape.run(compiled, [*leaves, *self._variables], drift)
            return operands, outputs

        return run
