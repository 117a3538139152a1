"""Running a recording's probe at moved arguments, to check the decisions on its path. All of it is collective."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpiad.gradient import convergence, ties
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.nearby import Direction, Neighbourhood
from mpiad.recorder import Probe, numpy_semantics
from mpiad.runtime.tape import Tape
from mpiad.runtime.team import Team


class Probing:
    def __init__(self, team: Team, invocation: Invocation, leaves: Sequence[Any], probe: Probe) -> None:
        self._team, self._probe, self._budget = team, probe, invocation.budget
        self._near = Neighbourhood(team, leaves, invocation.names, invocation.is_replicated)
        self._epsilon = max(team.gather(probe.chain.epsilon))
        with team.together(), numpy_semantics():
            self._run = probe.compiled()

    def side(self) -> ties.Side:
        return ties.side(self._team, self._probe, self._near, self._operands, self._epsilon)

    def check_convergence(self, vectors: Sequence[Any], is_replayed: bool) -> None:
        """For the derivative along the vectors. A replay has other operands than those that were recorded."""
        at = partial(self._operands, self._near.along(vectors))
        convergence.check(self._team, self._probe, at(0) if is_replayed else self._probe.recorded, at, self._epsilon)

    def _operands(self, direction: Direction, step: float) -> np.ndarray:
        comms = self._probe.chain.comms
        with numpy_semantics(), np.errstate(all="ignore"):
            tape = Tape(self._team, dict(zip(comms, comms)), self._budget)
            return np.asarray(tape.run(self._run, self._near.moved(direction, step)))
