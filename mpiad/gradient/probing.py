"""Running a recording's probe at moved arguments, to check the decisions on its path. All of it is collective."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from mpiad.gradient import convergence, ties
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.convergence import Claim
from mpiad.gradient.nearby import Direction, Neighbourhood, flat
from mpiad.recorder import Probe, numpy_semantics
from mpiad.runtime.tape import Tape
from mpiad.runtime.team import Team


class Probing:
    def __init__(
        self, team: Team, invocation: Invocation, leaves: list[Any], probe: Probe, is_replayed: bool = False
    ) -> None:
        """A replay has other leaves than those that were recorded."""
        self._team, self._probe, self._budget = team, probe, invocation.budget
        self._leaves, self._is_replicated, self._is_replayed = leaves, invocation.is_replicated, is_replayed
        self._near = Neighbourhood(team, leaves, invocation.names, invocation.is_replicated)
        self._epsilon = max(team.gather(probe.chain.epsilon))
        with team.together(), numpy_semantics():
            self._run = probe.compiled()

    def side(self) -> ties.Side:
        def operands(direction: Direction, step: float) -> np.ndarray:
            """A tie with a lost value, as in `round(nu, 12) == last`, must not pass for one that stays."""
            return self._run_for(self._near.moved(direction, step), drift=step)[0]

        return ties.side(self._team, self._probe, self._near, operands, self._epsilon)

    def check_gradient(self, gradients: list[Any], seeded: list[bool], bars: list[Any], is_at_a_kink: bool) -> None:
        """Of the outputs' product with `bars`. Those of replicated leaves are summed already."""
        self._check_exits(gradients)
        direction = self._near.random(seed=0)
        is_mine = [not shared or self._team.rank == 0 for shared in self._is_replicated]
        terms = flat([np.real(bar * change) for bar, change in compress(zip(gradients, direction), is_mine)])
        slope, squares = self._team.sum(np.array([terms.sum(), terms @ terms]))

        def product(step: float) -> np.ndarray:
            outputs = list(compress(self._run_at(direction, step)[1], seeded))
            return self._team.sum(np.array(np.real(flat(outputs) @ flat(bars)), float)) / np.sqrt(self._team.size)

        share = np.asarray(slope / np.sqrt(self._team.size))  # So that the norm over the ranks counts it once.
        self._check_claim(Claim(partial(self._operands, direction), product, share, np.sqrt(squares), is_at_a_kink))

    def check_tangents(
        self, dots: list[Any], found: list[Any], values: Callable[[list[Any]], list[Any]], is_at_a_kink: bool
    ) -> None:
        """`found` is the derivative of `values(leaves)` along the dots."""
        self._check_exits(dots)
        direction, factor = self._near.scaled(dots)
        slopes = flat(found) * factor
        size = np.sqrt(sum(self._team.gather(np.vdot(slopes, slopes).real)))

        def at(step: float) -> np.ndarray:
            return flat(values(self._near.moved(direction, step)))

        self._check_claim(Claim(partial(self._operands, direction), at, slopes, size, is_at_a_kink))

    def outputs(self, leaves: list[Any]) -> list[Any]:
        return self._run_for(leaves)[1]

    def _check_exits(self, vectors: list[Any]) -> None:
        at = partial(self._operands, self._near.along(vectors))
        convergence.check(self._team, self._probe, self._base, at, self._epsilon)

    def _check_claim(self, claim: Claim) -> None:
        convergence.check_stability(self._team, self._probe, self._base, claim, self._epsilon)

    @cached_property
    def _base(self) -> np.ndarray:
        return self._run_for(self._leaves)[0] if self._is_replayed else self._probe.recorded

    def _operands(self, direction: Direction, step: float) -> np.ndarray:
        return self._run_at(direction, step)[0]

    def _run_at(self, direction: Direction, step: float) -> tuple[np.ndarray, list[Any]]:
        return self._run_for(self._near.moved(direction, step))

    def _run_for(self, leaves: list[Any], drift: float = 0) -> tuple[np.ndarray, list[Any]]:
        comms = self._probe.chain.comms
        with numpy_semantics(), np.errstate(all="ignore"):
            operands, outputs = Tape(self._team, dict(zip(comms, comms)), self._budget).run(self._run, leaves, drift)
        return operands, outputs
