"""Running a recording's probe at moved arguments, to check the decisions on its path.

All of it is collective.
"""

from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from mpiad.capture import Probe, numpy_semantics
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.special import convergence, ties
from mpiad.gradient.special.differences import Claim, Values
from mpiad.gradient.special.nearby import Direction, Neighbourhood
from mpiad.runtime.group import Group
from mpiad.runtime.tape import Tape


class Probing:
    def __init__(
        self,
        group: Group,
        invocation: Invocation,
        given: list[Any],
        probe: Probe,
        base: np.ndarray | None = None,
    ) -> None:
        """`given` has the leaves and the variables.

        `base` has the probe's operands for those, if they are known.
        """
        leaves, self._variables = given[: len(invocation.leaves)], given[len(invocation.leaves) :]
        self._group, self._probe, self._budget = group, probe, invocation.budget
        self._leaves, self._known = leaves, base
        self._near = Neighbourhood(group, leaves, invocation.names, invocation.is_replicated)
        self._epsilon = max(group.gather(probe.chain.epsilon))
        with group.together(), numpy_semantics():
            self._run = probe.compiled()

    def side(self) -> ties.Side:
        def operands(direction: Direction, step: float) -> np.ndarray:
            """A tie with a lost value, as in `round(nu, 12) == last`, must not pass for one that
            stays.
            """
            return self._run_for(self._near.moved(direction, step), drift=step)[0]

        return ties.side(self._group, self._probe, self._near, operands, self._epsilon)

    def check_gradient(
        self, gradients: list[Any], seeded: list[bool], bars: list[Any], is_at_a_kink: bool
    ) -> None:
        """Of the outputs' product with `bars`. Those of replicated leaves are summed already."""
        self._check_exits(gradients)

        def outputs(leaves: list[Any]) -> list[Any]:
            return list(compress(self.outputs(leaves), seeded))

        self._check_claim(
            Claim.of_gradient(self._group, self._near, gradients, outputs, bars), is_at_a_kink
        )

    def check_tangents(
        self, dots: list[Any], found: list[Any], values: Values, is_at_a_kink: bool
    ) -> None:
        """`found` is the derivative of `values(leaves)` along the dots."""
        self._check_exits(dots)
        self._check_claim(
            Claim.of_tangents(self._group, self._near, dots, values, found), is_at_a_kink
        )

    def outputs(self, leaves: list[Any]) -> list[Any]:
        return self._run_for(leaves)[1]

    def _check_exits(self, vectors: list[Any]) -> None:
        at = partial(self._operands, self._near.along(vectors))
        convergence.check(self._group, self._probe, self._base, at, self._epsilon)

    def _check_claim(self, claim: Claim, is_at_a_kink: bool) -> None:
        at, error = (
            partial(self._operands, claim.direction),
            partial(claim.error, self._group, self._epsilon, is_at_a_kink),
        )
        convergence.check_stability(self._group, self._probe, self._base, at, error)

    @cached_property
    def _base(self) -> np.ndarray:
        return self._run_for(self._leaves)[0] if self._known is None else self._known

    def _operands(self, direction: Direction, step: float) -> np.ndarray:
        return self._run_for(self._near.moved(direction, step))[0]

    def _run_for(self, leaves: list[Any], drift: float = 0) -> tuple[np.ndarray, list[Any]]:
        comms = self._probe.chain.comms
        with numpy_semantics(), np.errstate(all="ignore"):
            tape = Tape(self._group, dict(zip(comms, comms)), self._budget)
            operands, outputs = tape.run(self._run, [*leaves, *self._variables], drift)
        return operands, outputs
