"""Settling and checking a gradient that is part of a larger JAX program.

The procedures in `traced` choose points and ask for the gradient at each. Here they run in a
callback, which cannot call compiled code. So the gradient is the body of a while loop, which
normally makes one pass. When a procedure asks for a point that has no answer yet, it is abandoned
and the loop makes another pass there. The procedure then starts again with one more answer. It is
deterministic and collective, so all ranks make the same passes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from mpiad.compat import Program
from mpiad.errors import Site
from mpiad.gradient.embedding import INTEGER, callback
from mpiad.gradient.special import traced
from mpiad.gradient.special.differences import Claim
from mpiad.gradient.special.limit import Derivatives, can_move
from mpiad.gradient.special.nearby import Vicinity
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.transform.special.widening import wide_dtype
from mpiad.typing import Array

# The objective, the program's results and the gradients, summed where they are replicated.
Outcome = tuple[jax.Array, list[jax.Array], list[jax.Array]]
# It takes the leaves, and whether to shake the program. One that can be shaken has the checksum of
# its outcomes as a last result.
Gradient = Callable[[list[jax.Array], jax.Array], Outcome]
_Types = Sequence[jax.ShapeDtypeStruct | ShapedArray]


class Subject(NamedTuple):
    """What is reviewed, as far as it is known when it is traced."""

    group: Callable[[], Group]
    site: Site
    names: Sequence[str]
    is_replicated: Sequence[bool]
    epsilon: float
    shortcut: Site | None  # A decision that may skip work.
    can_shake: bool
    can_watch: bool  # Whether the first pass may run again, which it may not if it prints.
    program: Program


class _State(NamedTuple):
    """What the loop carries from one pass to the next."""

    is_first: jax.Array
    review: jax.Array  # The number of the review that is under way, or zero.
    care: jax.Array  # The value of that for the next pass.
    point: list[jax.Array]  # The leaves for the next pass, and after the last the gradients.
    first: tuple[jax.Array, list[jax.Array]]  # The objective and the results of the first pass.


class _Unanswered(Exception):
    """The gradient is needed at leaves where no pass has been made yet."""

    def __init__(self, leaves: list[np.ndarray], care: Care) -> None:
        self.leaves = leaves
        self.care = care


@dataclass
class _Review:
    """One call's review, with the answers that the passes have given so far."""

    subject: Subject  # With the epsilon and the shortcut of any rank.
    is_unsettled: bool
    leaves: list[np.ndarray] = field(default_factory=list)
    answers: list[Derivatives] = field(default_factory=list)

    def gradients(self) -> Sequence[Array]:
        """Return the settled and checked gradients, or raise `_Unanswered`."""
        subject = self.subject
        group = subject.group()
        first, *later = self.answers

        def at(leaves: list[np.ndarray], care: Care = Care.PINNED) -> Derivatives:
            if not later:
                is_barred = care is Care.WATCHFUL and not subject.can_watch
                raise _Unanswered(leaves, Care.SHAKEN if is_barred else care)
            return later.pop(0)

        def outcomes_at(leaves: list[np.ndarray]) -> int:
            return at(leaves, Care.SHAKEN).outcomes

        near = Vicinity(group, self.leaves, subject.names, subject.is_replicated)
        is_wide = traced.is_widened(subject.epsilon)
        gradients = first.arrays
        if self.is_unsettled or is_wide:
            doubts = bool(subject.shortcut), subject.program
            gradients = traced.settled(
                group,
                near,
                first,
                at,
                outcomes_at,
                subject.epsilon,
                *doubts,
                can_shake=subject.can_shake,
            )
        if not subject.shortcut:
            return gradients

        def claim(found: Sequence[Array]) -> Claim:
            bars = [np.array(1 / group.size)]
            here = None if is_wide else first.outputs
            return Claim.of_gradient(group, near, found, lambda x: at(x).outputs, bars, here)

        def after(step: float, care: Care) -> Claim:
            return claim(at(near.moved(own.direction, step), care).arrays)

        own = claim(gradients)
        judge = functools.partial(traced.judge, group, subject.program, len(self.leaves))
        traced.check_shortcut(group, subject.shortcut, own, subject.epsilon, judge, after)
        return gradients


def reviewed(
    subject: Subject,
    gradients: Sequence[Gradient],
    leaves: list[jax.Array],
    results: _Types,
    dtype: np.dtype,
) -> Outcome:
    """Stage the loop that takes a gradient and reviews it.

    The `gradients` are for the watchful, the pinned and the released program, and the last one
    stands in for those that are missing. `results` has the types of the program's results, and
    `dtype` is the objective's. Only the first pass computes
    in half precision.
    """
    reviews: dict[int, _Review] = {}
    numbers = itertools.count(1)
    own = [jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
    shapes = [shape.update(dtype=wide_dtype(shape.dtype)) for shape in own]

    def widely(
        gradient: Gradient, types: _Types, point: list[jax.Array], is_shaken: jax.Array
    ) -> tuple[Outcome, jax.Array]:
        value, outputs, found = gradient(_converted(point, types), is_shaken)
        value = value.astype(wide_dtype(dtype))
        outcomes = outputs[-1] if len(outputs) > len(results) else jnp.uint32(0)
        return (value, _converted(outputs, results), _converted(found, shapes)), outcomes

    def begin(number: np.ndarray, is_a_number: np.ndarray, is_finite: np.ndarray) -> list[int]:
        """Return the review's number, or zero if none is needed."""
        if number:
            return [int(number)]
        facts = bool(is_finite), subject.epsilon, subject.shortcut
        finite, epsilons, shortcuts = zip(*subject.group().gather(facts))
        if not is_a_number or not can_move() or (all(finite) and not any(shortcuts)):
            return [0]
        shortcut = next(filter(None, shortcuts), None)
        agreed = subject._replace(epsilon=max(epsilons), shortcut=shortcut)
        new = next(numbers)
        reviews[new] = _Review(agreed, is_unsettled=not all(finite))
        return [new]

    def advance(
        number: np.ndarray, value: np.ndarray, outcomes: np.ndarray, *arrays: np.ndarray
    ) -> list[Array | int]:
        """Return the number, the next care and the next leaves, or zeros and the gradients."""
        review = reviews.pop(int(number))
        copies = [np.array(x) for x in arrays]
        review.leaves = review.leaves or copies[: len(shapes)]
        found = Derivatives([np.array(value)], [*copies[len(shapes) :]], outcomes=int(outcomes))
        review.answers.append(found)
        try:
            return [0, 0, *review.gradients()]
        except _Unanswered as unanswered:
            reviews[int(number)] = review
            return [number, unanswered.care.value, *unanswered.leaves]

    def one_pass(state: _State) -> _State:
        which = jnp.int32(state.care != Care.WATCHFUL.value) + (state.care == Care.RELEASED.value)
        is_shaken = state.care == Care.SHAKEN.value
        (value, outputs, found), outcomes = lax.switch(which, passes, state.point, is_shaken)
        is_finite = jnp.array([jnp.isfinite(x).all() for x in found], bool).all()
        (number,) = callback(
            begin, subject.site, [INTEGER], [state.review, ~jnp.isnan(value), is_finite]
        )
        given = [number, value, outcomes, *state.point, *found]
        number, care, *point = lax.cond(
            number > 0,
            lambda: callback(advance, subject.site, [INTEGER, INTEGER, *shapes], given),
            lambda: [number, number, *found],
        )
        first = lax.cond(state.is_first, lambda: (value, outputs), lambda: state.first)
        return _State(jnp.int32(0), number, care, point, first)

    passes = [
        functools.partial(widely, gradient, types)
        for gradient, types in zip(gradients, (own, shapes, shapes))
    ]
    start = [lax.convert_element_type(leaf, shape.dtype) for leaf, shape in zip(leaves, shapes)]
    no_results = [lax.full(aval.shape, 0, aval.dtype) for aval in results]
    nothing = jnp.zeros((), wide_dtype(dtype)), no_results
    last = lax.while_loop(
        lambda state: state.is_first + state.review > 0,
        one_pass,
        _State(jnp.int32(1), jnp.int32(0), jnp.int32(Care.WATCHFUL.value), start, nothing),
    )
    value, outputs = last.first
    return value.astype(dtype), outputs, _converted(last.point, own)


def _converted(arrays: Sequence[jax.Array], types: _Types) -> list[jax.Array]:
    return [
        x if jax.typeof(x).dtype == wanted.dtype else lax.convert_element_type(x, wanted.dtype)
        for x, wanted in zip(arrays, types)
    ]
