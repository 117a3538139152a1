"""The collective steps of a gradient and of a pullback.

An `Evaluation` is one call on one rank. It goes through these steps, and the ranks agree after each
that none has failed:

1. The ranks compare their options and replicated arguments, and trace, record or replay the call.
2. The objective gives each rank's output a weight. The outputs that get a cotangent, a *bar*, are
   *seeded*.
3. The forward and the backward sweep run with the *watchful* care, in which a kink gives NaN.
4. The derivative is *settled*: if it is not finite, `special` takes its limit from nearby points.
5. It is *audited* for lost derivatives, shortcuts, loops that stopped early and unseen writes.
6. It is *delivered*: summed for replicated leaves, and given each leaf's own type.

Every method that runs a sweep is collective.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import compat
from mpiad.errors import Error, Site, located
from mpiad.gradient import agreement, audit, objective
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective, like, refuse_transformations
from mpiad.gradient.front_ends import Captured, capture, private_twins
from mpiad.gradient.real_run import RealRun, possible_muting
from mpiad.gradient.special import conflicts, convergence, traced
from mpiad.gradient.special.differences import Claim, Values
from mpiad.gradient.special.limit import Derivatives, can_move
from mpiad.gradient.special.nearby import Vicinity
from mpiad.gradient.special.probing import Probing
from mpiad.gradient.special.settling import Compute, of_a_recording
from mpiad.rules import is_differentiable
from mpiad.runtime.arrivals import Muting
from mpiad.runtime.group import Group
from mpiad.runtime.tape import MessageTape
from mpiad.transform import Care, DiffSpec
from mpiad.typing import Array, PyTree


class _Facts(NamedTuple):
    """What the other ranks need to know of one rank's program."""

    epsilon: float
    shortcut: Site | None
    has_guards: bool
    is_one_block: bool
    is_varied: bool
    watched: int | None
    communicates: bool
    muting: Muting  # Which of its messages a run of the function can stand in for.


class Evaluation:
    """One call of a derivative. `source` traces, records or replays it."""

    def __init__(
        self,
        group: Group,
        invocation: Invocation,
        options: Options,
        source: Callable[[Group, Invocation, str], Captured] = capture,
    ) -> None:
        self.group = group
        self.invocation = invocation
        front_end = "traced (JAX)" if invocation.is_traced else "recorded (NumPy)"
        x64 = invocation.is_traced and jax.enable_x64.value
        agreement.check_options(
            group, options | {"the front end": front_end, "jax_enable_x64": x64}
        )
        self.check_replicated(invocation.leaves)
        self.captured: Captured = source(group, invocation, str(options["the call"]))
        invocation.check_after_run(group)
        self.chain = self.captured.program
        # A recorded program's communicators are private already.
        used = self.chain.comms
        self.adjoint_comms = (
            dict(zip(used, used)) if self.captured.is_recorded else private_twins(group, used)
        )
        # The outputs that the objective seeds, and with what.
        self.seeds: tuple[list[bool], list[Array]] = [], []
        self.outputs: list[Array] = []  # Their values.
        self.weights = objective.Weights([])
        # The gradients before those of replicated leaves were summed.
        self.unsummed: list[Array] = []
        shortcut = None
        if not self.captured.is_recorded:
            shortcut = self.chain.staged.shortcut(len(invocation.leaves))
        mine = _Facts(
            self.chain.epsilon,
            shortcut,
            self.captured.has_guards,
            bool(self.chain.only),
            self.chain.is_varied,
            self.captured.watched,
            bool(used),
            possible_muting(self.captured, invocation.budget),
        )
        facts = group.gather(mine)
        self._has_guards = any(theirs.has_guards for theirs in facts)
        self.is_varied = any(theirs.is_varied for theirs in facts)
        self._all_watch = all(theirs.watched is not None for theirs in facts)
        # The ranks can vote between the sweeps only if none of them has both in one executable.
        can_vote = not any(theirs.is_one_block for theirs in facts)
        self._votes_early = self.captured.is_replayed and self._has_guards and can_vote
        self.doubt = ""  # Why a recording must not be replayed, though the call has succeeded.
        self.epsilon: float = max(theirs.epsilon for theirs in facts)
        # Only a gradient knows the leverage of its sums before it returns.
        most = Muting.ALL if options["the call"] == "grad" else Muting.POINT_TO_POINT
        muting = Muting.NOTHING
        if any(theirs.communicates for theirs in facts):
            muting = min(most, *(theirs.muting for theirs in facts))
        arrivals, self.captured.arrivals = self.captured.arrivals, None
        self._real_run = RealRun(group, muting, arrivals, self.epsilon)
        shortcuts = (theirs.shortcut for theirs in facts)
        # In a traced program, a decision that may skip work.
        self.shortcut: Site | None = next(filter(None, shortcuts), None) if can_move() else None
        self._shortcuts: list[Site] = []  # Those that a recording's kernels have met.
        self._divisors: list[int] = []  # Their notes on divisors, as the tape has them.
        self._outcomes: list[int] = []  # And those on their kinks and tests.
        self.has_moved = False  # Whether a derivative has met a kink or a singular point.
        self.care = Care.WATCHFUL if can_move() else Care.PLAIN

    @property
    def jaxpr(self) -> compat.Program:
        return self.chain.staged.program

    def value_and_grad(self, chosen: Objective) -> tuple[Any, object, list[PyTree]]:
        """The objective, the auxiliary data, and a gradient for each differentiated argument."""
        group, captured = self.group, self.captured
        returns = bool(captured.outputs)
        with group.together():
            objective.check_output(captured, chosen, group.rank)
            # For a traced program, this also refuses a linear solve that needs an argument to be
            # the same on all ranks.
            may_be_shared = (chosen is None or not captured.is_recorded) and group.size > 1
            local = [not shared for shared in self.invocation.is_replicated]
            replication = None
            if returns and may_be_shared:
                replication = self.chain.replication(local, group.members)[0]
        self.weights = weights = objective.choose(group, chosen, returns, replication)
        self.unsummed = []
        # If the ranks treat a shared result differently, only a second gradient shows whether they
        # compute the same function.
        is_in_doubt = weights.must_be_equal and not self._tails_agree()
        is_counted = is_in_doubt or weights.by_rank[group.rank] != 0
        seeded = [is_counted and is_differentiable(output.dtype) for output in captured.outputs]

        def bars(by_rank: list[float]) -> list[Array]:
            return [
                np.full(o.shape, by_rank[group.rank], o.dtype)
                for o, seed in zip(captured.outputs, seeded)
                if seed
            ]

        self.seeds = seeded, bars(weights.by_rank)
        self._real_run.run_ahead(captured)
        if is_in_doubt or self._votes_early or self._real_run.has_arrivals:
            results, reverse = self.sweep(seeded, is_reversed_once=not is_in_doubt)
            gradients = reverse(bars(weights.by_rank))
        else:
            results, cotangents = self.both_sweeps(captured.inputs, self.care, *self.seeds)
            self.check_guards(results)
            gradients = self.delivered(self._audited(results, *self.seeds, cotangents))
        self.outputs = list(compress(results, seeded))
        output = (captured.real or results)[0] if returns else None
        number = objective.evaluate(group, weights, output)
        if is_in_doubt:
            noise = audit.ROUNDINGS * self.epsilon * abs(float(number))
            others = reverse(bars(objective.other_weights(group)))
            objective.check_same_gradients(group, gradients, others, noise)
        value = number[()] if captured.is_recorded else jnp.asarray(number)
        return (value, captured.aux(results), self.invocation.structure.unflatten(gradients))

    def vjp(self) -> tuple[PyTree, object, Callable[[PyTree], list[PyTree]]]:
        """The output, the auxiliary data and the pullback."""
        group, captured, count = self.group, self.captured, len(self.invocation.leaves)
        seeded = [is_differentiable(output.dtype) for output in captured.outputs]
        if not captured.is_recorded:
            # This refuses a linear solve that needs an argument to be the same on all ranks.
            local = [not shared for shared in self.invocation.is_replicated]
            with group.together():
                self.chain.replication(local, group.members)
            # The user may overwrite what the function closes over before calling the pullback.
            captured.inputs[count:] = [
                np.array(x) if isinstance(x, np.ndarray) else x for x in captured.inputs[count:]
            ]
        self._real_run.run_ahead(captured)
        results, reverse = self.sweep(seeded)
        if not captured.is_replayed:
            self.doubt = audit.doubt_about(
                captured.losses, captured.real or (), results, self.epsilon
            )
        elif (self._has_guards or captured.probe) and not captured.may_meet_kinks:
            # Once the call has returned, it is too late to record it.
            reverse(self.random_bars(), is_a_check=True)
        captured.may_meet_kinks = True
        self.run()
        leaves = captured.as_returned(results) if captured.real is None else captured.real
        # The output may be overwritten too.
        captured.real = captured.real and [np.array(leaf) for leaf in leaves]

        def pullback(cotangent: PyTree) -> list[PyTree]:
            self.group.check_alive()
            with self.group.together():
                refuse_transformations()
                bars = like(captured.outputs, captured.structure, cotangent, "cotangent", "output")
            return self.invocation.structure.unflatten(reverse(bars))

        return jax.tree.unflatten(captured.structure, leaves), captured.aux(results), pullback

    def random_bars(self) -> list[np.ndarray]:
        """Random cotangents for all inexact outputs, which reach all that any others do."""
        return audit.random_like(
            self.group, [x for x in self.captured.outputs if is_differentiable(x.dtype)]
        )

    def sweep(
        self, seeded: list[bool], is_reversed_once: bool = False
    ) -> tuple[list[Array], Callable[..., list[Array]]]:
        """Run the forward sweep, and return its results and the backward sweep.

        The backward sweep takes the seeded outputs' cotangents, and returns the leaves' gradients.
        """
        results, reverse = self._sweep(self.captured.inputs, self.care, seeded, is_reversed_once)
        self.check_guards(results)

        def gradients(bars: list[Array], is_a_check: bool = False) -> list[Array]:
            return self.delivered(self._audited(results, seeded, bars, reverse(bars), is_a_check))

        return results, gradients

    def both_sweeps(
        self, inputs: list[Array], care: Care, seeded: list[bool], bars: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The program's results, and the cotangents of its active inputs."""
        if not self.captured.is_recorded:
            results, reverse = self._sweep(inputs, care, seeded)
            return results, reverse(self.taken(bars, care))
        # The ranks have matched a recording's messages already, so both sweeps can be one
        # executable.
        with self.group.together(), self.captured.semantics():
            chain, spec = self.chain.serving(self.spec(seeded, care))
            gradient = chain.joined(spec)
        with self.captured.semantics():
            return cast(
                tuple[list[Array], list[Array]], self.new_tape().run(gradient, inputs, bars)
            )

    def _sweep(
        self, inputs: list[Array], care: Care, seeded: list[bool], is_reversed_once: bool = False
    ) -> tuple[list[Array], Callable[..., list[Array]]]:
        semantics = self.captured.semantics
        with self.group.together(), semantics():
            chain, spec = self.chain.serving(self.spec(seeded, care))
            sweep, reverse = chain.split(spec, is_reversed_once)
        with semantics():
            tape, results, kept = self._real_run.forward(
                self.captured, self.new_tape, sweep, inputs
            )
        if not self.captured.is_recorded:
            tape.compare()

        def cotangents(bars: list[Array]) -> list[Array]:
            with semantics():
                return cast(list[Array], tape.run(reverse, kept, bars))

        return results, cotangents

    def settled(
        self, first: Derivatives, given: list[Array], compute: Compute, is_of_inputs: bool = True
    ) -> list[Array]:
        """The derivative with no doubt left in it, from a `first` one taken with `self.care`.

        `given` has its tangents or cotangents, and `compute` takes it again at other inputs.
        """
        captured = self.captured
        numbers = [*(captured.real or first.outputs), *given]
        is_unsettled = audit.is_unsettled(self.group, numbers, first.arrays)
        is_unsettled |= bool(self.shortcut) and traced.is_widened(self.epsilon)
        if not is_unsettled and not captured.side.redecides:
            return first.arrays
        if captured.is_replayed and captured.real is None and not captured.may_meet_kinks:
            raise audit.GuardFailed  # A test may be tied here too, which only a recording shows.
        if captured.in_blocks:
            with self.group.together():
                self.captured = captured = captured.with_program(captured.in_blocks())
            self.chain = captured.program
            # Blocks also give cotangents for lost values, which an unwound sweep has not reached.
            lost = [np.zeros_like(x) for x in compress(captured.inputs, captured.losses)]
            first = first._replace(arrays=[*first.arrays, *lost])
        if self.care is Care.WATCHFUL:
            self.has_moved = True

            def with_notes(inputs: list[Array], care: Care) -> Derivatives:
                self._divisors.clear()
                self._outcomes.clear()
                found = compute(inputs, care)
                outcomes = hash(tuple(self._outcomes))
                return found._replace(divisors=sum(self._divisors), outcomes=outcomes)

            if captured.is_recorded:
                return of_a_recording(
                    self.group,
                    self.invocation,
                    captured,
                    first,
                    with_notes,
                    self.epsilon,
                    is_of_inputs,
                    has_a_tolerance=bool(self._shortcuts),
                )

            def again(leaves: Sequence[Array], care: Care) -> Derivatives:
                # The watched program has the prints, which must not be repeated.
                is_barred = care is Care.WATCHFUL and self.chain.staged.reports
                return compute(self._inputs_with(leaves), Care.SHAKEN if is_barred else care)

            def outcomes_at(leaves: Sequence[Array]) -> int:
                seeded = [is_differentiable(output.dtype) for output in captured.outputs]
                return int(self._sweep(self._inputs_with(leaves), Care.SHAKEN, seeded)[0][-1])

            doubts = bool(self.shortcut), self.jaxpr
            return traced.settled(
                self.group,
                self._near(),
                first,
                again,
                outcomes_at,
                self.epsilon,
                *doubts,
                is_of_inputs,
            )
        if captured.side.needed_at:
            raise Error(located(conflicts.BREAKS, captured.side.needed_at))
        self.care = Care.GUARDED
        arrays = compute(captured.inputs, self.care).arrays
        if captured.is_recorded and audit.has_nan(self.group, arrays):
            raise audit.no_derivative()
        return arrays

    def by_convention(self, gradients: list[Array]) -> tuple[Care, list[Array]]:
        """The care that a program needs if it cannot move its arguments, and its gradients.

        A printed adjoint is such a program. It gives the leaves' `gradients` from `value_and_grad`,
        except at a true kink, where it gives JAX's choice among the sides.
        """
        if self.care is not Care.WATCHFUL or not self.has_moved:
            return Care.GUARDED if self.care is Care.GUARDED else Care.PLAIN, gradients
        count, side = len(self.invocation.leaves), self.captured.side
        for care in (Care.PLAIN, Care.GUARDED):
            _, cotangents = self.both_sweeps(self.captured.inputs, care, *self.seeds)
            usual = self._summed(cotangents[:count])
            if not audit.has_nan(self.group, usual):
                break
        self.captured.side = side._replace(sign=-side.sign)
        results, cotangents = self.both_sweeps(self.captured.inputs, self.care, *self.seeds)
        others = self._summed(self._audited(results, *self.seeds, cotangents))
        self.captured.side = side
        triples = zip(gradients, others, usual)
        return care, [
            np.where(np.isclose(one, other), one, chosen) for one, other, chosen in triples
        ]

    def probing(self, results: Sequence[Array] = ()) -> Probing | None:
        """What checks a derivative, if the path has loops that may have stopped too early."""
        captured, given = self.captured, self.captured.inputs[: self.captured.given]
        if not captured.probe or not captured.probe.has_loops:
            return None
        base = None if captured.is_replayed else captured.probe.recorded
        if captured.is_replayed and results and self._all_watch:
            base = captured.probe.operands_in(results[-1 - (captured.watched or 0) : -1])
        return Probing(self.group, self.invocation, given, captured.probe, base)

    def check_shortcut(
        self,
        seeded: list[bool],
        found: list[Array],
        compute: Compute,
        claim: Callable[[Vicinity, Values, list[Array]], Claim],
    ) -> None:
        """Check the derivative that was `found`, if a traced or a kernel's test may skip work."""
        if self.captured.is_recorded:
            sites = [site for theirs in self.group.gather(self._shortcuts) for site in theirs]
            if sites:
                claimed = claim(self._near(), partial(self._outputs_at, seeded), found)
                convergence.check_kernel(self.group, sites[0], claimed, self.epsilon)
        elif self.shortcut:
            is_pinned = self.chain.staged.reports or traced.is_widened(self.epsilon)
            care = Care.PINNED if is_pinned else self.care

            def outputs(leaves: Sequence[Array]) -> list[Array]:
                results, _ = self._sweep(self._inputs_with(leaves), care, seeded)
                return list(compress(results, seeded))

            def at(step: float, care: Care) -> Claim:
                inputs = self._inputs_with(near.moved(first.direction, step))
                return claim(near, outputs, compute(inputs, care).arrays)

            near = self._near()
            first = claim(near, outputs, found)
            traced.check_shortcut(self.group, self.shortcut, first, self.epsilon, self.judge, at)

    def judge(self) -> traced.Judge:
        return traced.judge(self.group, self.jaxpr, len(self.invocation.leaves))

    def _outputs_at(self, seeded: list[bool], leaves: Sequence[Array]) -> list[Array]:
        inputs = [*leaves, *self.captured.inputs[len(leaves) :]]
        return list(compress(self._sweep(inputs, self.care, seeded)[0], seeded))

    def _near(self) -> Vicinity:
        invocation = self.invocation
        leaves = invocation.leaves if self.captured.is_recorded else traced.wide(invocation.leaves)
        return Vicinity(self.group, leaves, invocation.names, invocation.is_replicated)

    def taken(self, seeds: list[Array], care: Care) -> list[Array]:
        """Tangents or cotangents, as the program with this care takes them."""
        is_wide = (
            care in (Care.PINNED, Care.SHAKEN, Care.RELEASED)
            and not self.captured.is_recorded
            and traced.is_widened(self.epsilon)
        )
        return list(traced.wide(seeds)) if is_wide else seeds

    def _inputs_with(self, leaves: Sequence[Array]) -> list[Array]:
        return [*map(jnp.asarray, leaves), *self.captured.inputs[len(leaves) :]]

    def new_tape(self) -> MessageTape:
        tape = MessageTape(self.group, self.adjoint_comms, self.invocation.budget)
        tape.shortcuts, tape.divisors = self._shortcuts, self._divisors
        tape.outcomes = self._outcomes
        return tape

    def spec(self, seeded: list[bool], care: Care = Care.PLAIN) -> DiffSpec:
        """What to differentiate: the seeded outputs, by the leaves and by the lost values."""
        count = len(self.invocation.leaves)
        active = tuple(
            index < count or loss is not None for index, loss in enumerate(self.captured.losses)
        )
        return DiffSpec(active, tuple(seeded), care, self.invocation.budget)

    def _tails_agree(self) -> bool:
        """Whether all ranks do the same to the result once it has been shared among them."""
        tail = self.chain.tail(self.captured.inputs, len(self.invocation.leaves))
        return len(set(self.group.gather(tail))) == 1

    def check_replicated(self, leaves: Sequence[Array]) -> None:
        """Raise unless the replicated leaves, or their tangents, are the same on all ranks."""
        named = zip(self.invocation.names, leaves, self.invocation.is_replicated)
        agreement.check_replicated(
            self.group, {name: leaf for name, leaf, shared in named if shared}
        )

    def _audited(
        self,
        results: list[Array],
        seeded: list[bool],
        bars: list[Array],
        cotangents: list[Array],
        is_a_check: bool = False,
    ) -> list[Array]:
        """The leaves' gradients, once it is sure that nothing that matters was missed.

        If the sweep only `is_a_check` for lost derivatives, the gradients need not exist.
        """
        group, captured, count = self.group, self.captured, len(self.invocation.leaves)

        def compute(inputs: list[Array], care: Care) -> Derivatives:
            results, cotangents = self.both_sweeps(inputs, care, seeded, bars)
            return Derivatives(list(compress(results, seeded)), cotangents)

        first = Derivatives(list(compress(results, seeded)), cotangents)
        with suppress(audit.NotANumber) if is_a_check else nullcontext():
            cotangents = self.settled(first, bars, compute)
        if not (captured.is_recorded and is_a_check):
            here = None if traced.is_widened(self.epsilon) else first.outputs
            self.check_shortcut(
                seeded,
                cotangents[:count],
                compute,
                lambda near, outputs, found: Claim.of_gradient(
                    group, near, self._summed(found), outputs, bars, here
                ),
            )
        if not captured.is_recorded:
            return cotangents
        gradients: list[Array] = list(map(_as_own, cotangents[:count]))
        if not captured.is_replayed:
            values = audit.magnitude(first.outputs, bars)
            shares = group.gather((audit.sensitivity(captured.inputs, gradients), values))
            scale = sum(share for share, _ in shares)
            size = sum(share for _, share in shares)
            with group.together():
                losses = [loss for loss in captured.losses if loss]
                audit.check_losses(losses, cotangents[count:], scale, size)
            self._compare_with_the_real_run(first.outputs, seeded, bars, compute, scale)
        if not is_a_check and (probing := self.probing(results)):
            probing.check_gradient(self._summed(gradients), seeded, bars, self.has_moved)
        self.run()
        if captured.is_replayed and captured.real is not None:
            scale = sum(group.gather(audit.sensitivity(captured.inputs, gradients)))
            self._compare_with_the_real_run(first.outputs, seeded, bars, compute, scale)
        return gradients

    def check_guards(self, results: list[Array]) -> None:
        """Raise `GuardFailed` if this is a replay, and has left its path on any rank."""
        if self.captured.is_replayed and self.captured.real is None:
            audit.check_guards(self.group, results[-1], results[: len(self.captured.outputs)])

    def run(self) -> None:
        """Run the function beside a replay that is sure to serve, if that is still to be done."""
        self._real_run.run(self.captured)

    def _compare_with_the_real_run(
        self,
        outputs: list[Array],
        seeded: list[bool],
        bars: list[Array],
        compute: Compute,
        scale: float,
    ) -> None:
        """Raise if the recording does not give the outputs that the function itself gave.

        `scale` is the sum of the ranks' sensitivities.
        """
        captured, count = self.captured, len(self.invocation.leaves)
        if self._real_run.may_hide_chaos(outputs, bars):
            captured.muting = Muting.POINT_TO_POINT
            outputs = self._outputs_at(seeded, ())

        def nudged() -> list[Array]:
            leaves = [x * (1 + 4 * self.epsilon) for x in captured.inputs[:count]]
            inputs: list[Array] = list(map(np.asarray, [*leaves, *captured.inputs[count:]]))
            return compute(inputs, self.care).outputs

        self._real_run.compare(captured, seeded, outputs, bars, scale, nudged)

    def _summed(self, gradients: Sequence[Array]) -> list[Array]:
        """The leaves' gradients, with those of replicated leaves summed over the ranks."""
        pairs = zip(gradients, self.invocation.is_replicated)
        return [
            self.group.sum(np.asarray(bar)).astype(bar.dtype) if shared else bar
            for bar, shared in pairs
        ]

    def delivered(self, gradients: Sequence[Array]) -> list[Array]:
        """The leaves' gradients, summed where they are replicated, and each of its leaf's kind."""
        self.unsummed = self.unsummed or list(gradients)
        finished: list[Array] = []
        for leaf, gradient in zip(self.invocation.leaves, self._summed(gradients)):
            if not self.captured.is_recorded:
                finished.append(jnp.asarray(gradient, jnp.result_type(leaf)))
            else:
                finished.append(gradient if isinstance(leaf, np.ndarray) else gradient[()])
        return finished


def _as_own(cotangent: Array) -> np.ndarray:
    """An array that the user may keep and change. A writeable cotangent has no other holder."""
    x = np.asarray(cotangent)
    is_whole = x.base is None or (isinstance(x.base, np.ndarray) and x.base.nbytes == x.nbytes)
    return x if x.flags.writeable and is_whole and x.ndim else np.array(x)
