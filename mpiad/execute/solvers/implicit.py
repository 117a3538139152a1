"""A block whose result `u` is defined by `r(u, p) = 0`.

A solver of the user's has found it, unrecorded.

With `J` for the Jacobian of `r` in `u`, and `R` for that in `p`:

    forward   the recorded `u`. At other parameters, Newton's method takes it to where `r` is
              what it was
    tangent   solve `J u' = -R p'`
    backward  solve `Jᵀ x = -ū`, and then `p̄ = Rᵀ x`
    on pairs  `p̄' = Rᵀ x' + R'ᵀ x`, where `Jᵀ x' = -(ū' + J'ᵀ x)` is one more backward sweep

`equations` says which entries take part in these systems, and `krylov` solves them.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.errors import Error, LostDerivative, located
from mpiad.execute import pairs
from mpiad.execute.block import Block, Flags, ForwardBackward, Pairing, Tangent
from mpiad.execute.solvers import equations, krylov
from mpiad.execute.solvers.equations import Equations, Peak, Solution
from mpiad.execute.solvers.gates import Faults, UnrecordedBlock
from mpiad.execute.solvers.residual import Evaluated, Residual, Runner
from mpiad.execute.solvers.vectors import Ranks
from mpiad.rules import Communicator
from mpiad.runtime.mpi import MPI
from mpiad.transform import Care
from mpiad.typing import Array, TapeNumber

_NEWTON_STEPS = 8
_NEWTON = krylov.Accuracy(1e-7, 1e-3)
_NOT_CONVERGED = (
    "The {} system of this solve did not converge:"
    " its relative residual is {:.1e} after {} products.\n"
    "If the equations leave something open, such as the constant of a pure Neumann problem,"
    " fix it after the solver,\n"
    "as by subtracting the mean. If they are ill-conditioned,"
    " bring the equations to similar sizes, or give\n"
    "mpiad.implicit a preconditioner as transposed=, or SciPy's solver one as M=."
)
_STALE = (
    "The objective depends on entry {} of the solver's result."
    " The residual overwrites it, as it would a ghost cell,\n"
    "and mpiad cannot see that the solver does the same."
    " Set it again after the solver, as by exchanging the halos."
)
_FREE = (
    "The objective depends on entry {} of the solver's result,"
    " and the residual neither has an equation for it nor\n"
    "sets it. If it is a boundary value, assign it at the top of the residual, as in u[0] = left."
)


class _Pulled(NamedTuple):
    """What a backward sweep has found."""

    cotangents: list[Array]  # Of the active parameters.
    start_bar: ndarray
    # The cotangents of the residual's two results, whose pullback those are.
    r_bar: ndarray
    after_bar: ndarray


class Implicit(UnrecordedBlock):
    """One call of a solver.

    It takes the residual's parameters, and then the solver's start if the solver `is_krylov` and
    has one.

    `suspects` has, for each parameter, whether the solver could have put one of its entries in the
    result. It is None if the solver could reach active data that the residual does not read at all.
    `loss` is the error for a result of the residual that has no derivative, which would explain any
    other.
    """

    def __init__(
        self,
        everyone: Communicator,
        faults: Faults,
        ranks: Ranks,
        residual: Residual,
        solution: Solution,
        peak: Peak,
        starts: int,
        suspects: Flags | None,
        loss: LostDerivative | None,
    ) -> None:
        super().__init__(everyone, len(solution.u))
        self._faults = faults
        self._ranks = ranks
        self._residual = residual
        self._solution = solution
        self._count = len(residual.is_active)  # Of parameters.
        self._starts = starts
        self._suspects = suspects
        self._loss = loss
        types = (*residual.unknowns.types, *residual.equations.types)
        self.epsilon = max(
            [residual.chain.epsilon, *(float(np.finfo(dtype).eps) for _, dtype in types)]
        )
        self._peak = peak
        self._equations: Equations | None = None
        self._epsilon = self.epsilon  # The largest of all ranks, once the equations are known.

    def shaken(self) -> Block:
        twin = copy.copy(self)
        twin._residual = self._residual._replace(chain=self._residual.chain.shaken)
        return twin

    def useful(self, seeded: Flags) -> Flags:
        return (*self._residual.is_active, *[True] * self._starts)

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        runner = Runner(self._residual, care)

        def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[ndarray], object]:
            results = self._forward(runner, inputs[: self._count])
            return results, (inputs, results)

        def reverse(
            tape: TapeNumber, kept: tuple[list[Array], list[ndarray]], given: list[Array]
        ) -> list[Array]:
            inputs, results = kept
            u_bar = self._packed(given, seeded)
            pulled = self._backward(runner, inputs[: self._count], results, u_bar)
            start_bars = self._residual.unknowns.unpack(pulled.start_bar)[: self._starts]
            cotangents = [*pulled.cotangents, *start_bars]
            return list(compress(cotangents, compress(active, self.useful(seeded))))

        return ForwardBackward(
            sweep, reverse, (True,) * len(active), in_two_steps=lambda: self.repeating(sweep)
        )

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        runner = Runner(self._residual, care)

        def push(
            tape: TapeNumber, inputs: list[Array], dots: list[Array]
        ) -> tuple[list[ndarray], list[ndarray]]:
            unknowns = self._residual.unknowns
            parameters = inputs[: self._count]
            count = sum(active[: self._count])
            results = self._forward(runner, parameters)
            if dots[count:]:
                start_dot = unknowns.pack(dots[count:])
            else:
                start_dot = np.zeros(unknowns.size, unknowns.dtype)
            u = unknowns.pack(results)
            u_dot = self._tangent(runner, parameters, u, start_dot, dots[:count])
            return results, list(compress(unknowns.unpack(u_dot), seeded))

        return push if runner.tangent else None

    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: Care
    ) -> ForwardBackward:
        runner, push = Runner(self._residual, care), self.tangent(*pairing, care)
        assert not self._starts, "second order records a Krylov solver's iterations"

        def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[Array], object]:
            assert push
            found = push(tape, *pairs.parted(inputs, pairing.inputs))
            results = pairs.joined(*found, pairing.results)
            return results, (inputs, results)

        def reverse(
            tape: TapeNumber, kept: tuple[list[Array], list[Array]], given: list[Array]
        ) -> list[Array]:
            parameters, dots = pairs.parted(kept[0], pairing.inputs)
            results, result_dots = pairs.parted(kept[1], pairing.results)
            halves = pairs.parted(given, [True] * len(given))
            u_bar, u_bar_dot = (self._packed(half, seeded) for half in halves)
            u = self._residual.unknowns.pack(results)
            u_dot = self._packed(result_dots, pairing.results)
            first = self._backward(runner, parameters, results, u_bar)
            bend, bends = runner.curvature(u, parameters, u_dot, dots, first.r_bar, first.after_bar)
            second = self._backward(runner, parameters, results, u_bar_dot + bend)
            bar_dots = list(map(np.add, second.cotangents, bends))
            cotangents = pairs.joined(first.cotangents, bar_dots, [True] * len(bar_dots))
            return list(compress(cotangents, compress(active, self.useful(seeded))))

        return ForwardBackward(
            sweep, reverse, (True,) * len(active), in_two_steps=lambda: self.repeating(sweep)
        )

    def _packed(self, given: Sequence[Array], flags: Flags) -> ndarray:
        """A vector like the unknowns, from the parts that are flagged. The others are zero."""
        remaining = iter(given)
        parts = zip(self._solution.u, flags)
        return self._residual.unknowns.pack(
            [next(remaining) if flag else np.zeros_like(x) for x, flag in parts]
        )

    @np.errstate(all="ignore")
    def _forward(self, runner: Runner, parameters: list[Array]) -> list[ndarray]:
        if self._equations is None:
            self._epsilon = float(self._ranks.max(self.epsilon))
            self._equations = equations.examine(
                self._ranks,
                self._residual,
                runner,
                self._solution,
                self._peak,
                parameters,
                self._epsilon,
            )
        if parameters[0]:
            return self._residual.unknowns.unpack(self._newton(runner, parameters))
        if self._equations.fault:
            self._fail(self._equations.fault)
        return self._solution.u

    def _newton(self, runner: Runner, parameters: list[Array]) -> ndarray:
        """The best iterate of Newton's method at these parameters. It need not be a solution."""
        ranks, found, gaps = self._ranks, self._found(), self._solution.gaps
        u = self._residual.unknowns.pack(self._solution.u)
        target = self._residual.equations.pack(self._solution.r)
        is_exact = not ranks.any(runner.tangent is None)
        here = runner.at(u, parameters)
        first = size = ranks.largest((here.r - target)[found.rows])

        def difference(u_dot: ndarray) -> ndarray:
            step = np.sqrt(self._epsilon) * (ranks.largest(u) or 1) / (ranks.largest(u_dot) or 1)
            return (runner.at(u + step * u_dot, parameters).r - here.r) / step

        def tangent(u_dot: ndarray) -> ndarray:
            return runner.push(u, parameters, u_dot)[0]

        for _ in range(_NEWTON_STEPS):
            if not _NEWTON.wanted * first < size < np.inf:
                break
            push = tangent if is_exact else difference
            trial = u + self._solved_forward(push, target - here.r, _NEWTON).x
            there = runner.at(trial, parameters)
            before = size
            size = ranks.largest((there.r - target)[found.rows])
            if size < before:
                u, here = trial, there
            if not size < before / 2:
                break
        gap = 0 if gaps is None else gaps[found.refreshed]
        u[found.refreshed] = here.after[found.refreshed] - gap
        return u

    @np.errstate(all="ignore")
    def _tangent(
        self, runner: Runner, parameters: list[Array], u: ndarray, start: ndarray, dots: list[Array]
    ) -> ndarray:
        r_dot, _ = runner.push(u, parameters, start, dots)
        outcome = self._solved_forward(
            lambda v: runner.push(u, parameters, v)[0], -r_dot, self._accuracy()
        )
        self._check(outcome, "tangent")
        u_dot, refreshed = start + outcome.x, self._found().refreshed
        u_dot[refreshed] = runner.push(u, parameters, u_dot, dots)[1][refreshed]
        return u_dot

    def _solved_forward(
        self, push: krylov.Operator, b: ndarray, accuracy: krylov.Accuracy
    ) -> krylov.Outcome:
        """Solve `J x = b`, where `b` is like the residual and `x` like the unknowns."""
        found, size = self._found(), self._residual.unknowns.size
        outcome = krylov.solve(
            self._ranks,
            lambda x: push(_spread(x, found.columns, size))[found.rows],
            self._summed(b[found.rows]) / found.multiplicities,
            accuracy,
            self._preconditioner(),  # It helps if the system is near symmetric.
            may_scale=not self._solution.is_krylov,
        )
        return outcome._replace(x=_spread(outcome.x, found.columns, size))

    @np.errstate(all="ignore")
    def _backward(
        self, runner: Runner, parameters: list[Array], results: Sequence[Array], u_bar: ndarray
    ) -> _Pulled:
        ranks, found, size = self._ranks, self._found(), self._residual.equations.size
        u = self._residual.unknowns.pack(results)
        here = runner.at(u, parameters)
        after_bar = _spread(u_bar[found.refreshed], found.refreshed, len(u))
        b = u_bar
        if ranks.any(after_bar.any()):
            b = b + here.pullback(np.zeros(size, u.dtype), after_bar)[0]
        b = -self._summed(b[found.columns])
        accuracy = self._accuracy()
        start_bar = np.zeros_like(u)
        apply = partial(self._transposed, here)
        outcome = krylov.solve(ranks, apply, b, accuracy, self._preconditioner())
        if outcome.residual > accuracy.enough and self._solution.is_krylov:
            # What the equations leave open, the solver has kept from its start. Only the rest goes
            # through them.
            tighter = accuracy._replace(wanted=accuracy.wanted / 1e3)
            part = krylov.solve(ranks, apply, apply(b), tighter, may_scale=False)
            null = part.x - b
            if part.residual <= accuracy.wanted and self._stays_open(runner, parameters, u, null):
                outcome = krylov.solve(ranks, apply, part.x, accuracy)
                start_bar[found.columns] = null / found.multiplicities
        self._check(outcome, "adjoint")
        r_bar = _spread(outcome.x / found.multiplicities, found.rows, size)
        through, cotangents = here.pullback(r_bar, after_bar)
        if np.isfinite(outcome.residual):
            self._check_objective(r_bar, b, u)
            self._check_entries(here, parameters, u, u_bar, u_bar + through)
        return _Pulled(list(cotangents), start_bar, r_bar, after_bar)

    def _stays_open(
        self, runner: Runner, parameters: list[Array], u: ndarray, null: ndarray
    ) -> bool:
        """Whether a null vector of the transposed Jacobian is one at other parameters too."""
        generator = np.random.default_rng(MPI.COMM_WORLD.rank)
        moved = equations.shifted_parameters(self._residual, parameters, generator)
        there, ranks = runner.at(u, moved), self._ranks
        probe = self._summed(generator.standard_normal(len(null)).astype(null.dtype))
        gains = [
            ranks.norm(self._transposed(there, x)) / (ranks.norm(x) or 1) for x in (null, probe)
        ]
        return bool(gains[0] <= 1e-2 * np.sqrt(self._accuracy().enough) * gains[1])

    def _transposed(self, point: Evaluated, x: ndarray) -> ndarray:
        found = self._found()
        r_bar = _spread(x / found.multiplicities, found.rows, self._residual.equations.size)
        return self._summed(point.pullback(r_bar, None)[0][found.columns])

    def _check(self, outcome: krylov.Outcome, system: str) -> None:
        """Fail if a solve has not converged. A NaN goes on, for the gradient's own checks."""
        if outcome.residual > self._accuracy().enough:
            self._fail(_NOT_CONVERGED.format(system, outcome.residual, outcome.products))

    def _check_objective(self, r_bar: ndarray, b: ndarray, u: ndarray) -> None:
        """Fail if the residual, weighed by the adjoint, is a large error in the objective.

        A badly scaled residual would hide that.
        """
        ranks = self._ranks
        r = self._residual.equations.pack(self._solution.r)
        tolerance = self._solution.tolerance
        error = abs(float(ranks.sum(np.sum(r_bar * r).real)))
        size = ranks.norm(b) * max(ranks.norm(u), equations.DECAYED * self._peak.entry)
        is_nothing = equations.is_nothing(ranks.largest(r), ranks.largest(u))
        if (
            error > 10 * max(tolerance, np.sqrt(self._epsilon)) * size
            and not is_nothing
            and np.isfinite(tolerance)
        ):
            self._fail(equations.NOT_SMALL.format(error / size if size else np.inf, tolerance))

    def _check_entries(
        self, here: Evaluated, parameters: list[Array], u: ndarray, bar: ndarray, total: ndarray
    ) -> None:
        """Fail if the objective depends on an entry that the residual does not determine.

        Such an entry counts as a fixed zero if nothing suggests that it is an active one.
        """
        found = self._found()
        for entry in found.stale[bar[found.stale] != 0][:1]:
            self._fail(_STALE.format(self._named(entry)))
        needed = found.free[total[found.free] != 0]
        if not self._ranks.any(len(needed)):
            return
        generator = np.random.default_rng(MPI.COMM_WORLD.rank)
        weights = generator.uniform(0.5, 1.5, self._residual.equations.size)
        _, slopes = here.pullback(weights.astype(u.dtype), np.ones_like(u))
        suspects = compress(zip(parameters, self._suspects or ()), self._residual.is_active)
        is_in_doubt = self._suspects is None or any(
            flag and ((np.asarray(x) == 0) & (np.asarray(slope) == 0)).any()
            for (x, flag), slope in zip(suspects, slopes)
        )
        for entry in needed[is_in_doubt | (u[needed] != 0)][:1]:
            self._fail(_FREE.format(self._named(entry)))

    def _preconditioner(self) -> krylov.Operator | None:
        found, residual, transposed = self._found(), self._residual, self._solution.transposed
        if not self._ranks.any(transposed is None) and transposed:
            return _between(transposed, residual, found)
        return None

    def _accuracy(self) -> krylov.Accuracy:
        return krylov.Accuracy(
            max(1e-11, 10 * self._epsilon), max(1e-7, 3 * np.sqrt(self._epsilon))
        )

    def _summed(self, vector: ndarray) -> ndarray:
        shared = self._found().copies
        return shared.summed(vector) if shared else vector

    def _found(self) -> Equations:
        assert self._equations, "the forward sweep comes first"
        return self._equations

    def _named(self, entry: int) -> str:
        unknowns = self._residual.unknowns
        number = next(number for number, part in enumerate(unknowns.parts) if entry < part.stop)
        shape, _ = unknowns.types[number]
        index = list(map(int, np.unravel_index(entry - unknowns.parts[number].start, shape)))
        return f"{index} of part {number}" if len(unknowns.parts) > 1 else str(index)

    def _fail(self, text: str) -> None:
        self._faults.note(self._loss or Error(located(text, self._solution.site)))


def _between(
    transposed: Callable[[list[ndarray]], Sequence[Array]], residual: Residual, found: Equations
) -> krylov.Operator:
    """The user's preconditioner, as an operator on the entries that have equations."""

    def precondition(x: ndarray) -> ndarray:
        given = residual.unknowns.unpack(_spread(x, found.columns, residual.unknowns.size))
        solved = transposed(given)
        if sum(map(np.size, solved)) == residual.unknowns.size:
            return residual.unknowns.pack(solved)[found.columns]
        return residual.equations.pack(solved)[found.rows]

    return precondition


def _spread(x: ndarray, where: ndarray | slice, size: int) -> ndarray:
    if isinstance(where, slice):
        return x
    spread = np.zeros(size, x.dtype)
    spread[where] = x
    return spread
