"""Settling and checking a gradient that is part of a larger JAX program, as `traced.py` does for a
plain call.

The procedures there choose points and ask for the gradient at each. Here they run in a callback,
which cannot call compiled code. So the gradient is the body of a while loop, which normally makes
one pass. When a procedure asks for a point that has no answer yet, it is abandoned and the loop
makes another pass there. The procedure then starts again with one more answer. It is deterministic
and collective, so all ranks make the same passes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.compat import Program
from mpiad.errors import Site
from mpiad.gradient.embedding import INTEGER, callback
from mpiad.gradient.special import traced
from mpiad.gradient.special.differences import Claim
from mpiad.gradient.special.limit import Derivative, can_move
from mpiad.gradient.special.nearby import Neighbourhood
from mpiad.runtime.group import Group
from mpiad.transform.special.widening import wide_dtype

# From the leaves to the objective, the program's results and the gradients, summed where they are
# replicated.
Gradient = Callable[[list[Any]], tuple[Any, list[Any], list[Any]]]


class Subject(NamedTuple):
    """What is reviewed, as far as it is known when it is traced."""

    group: Callable[[], Group]
    site: Site
    names: Sequence[str]
    is_replicated: Sequence[bool]
    epsilon: float
    shortcut: Site | None  # A decision that may skip work.
    may_be_patched: bool
    program: Program


class _Unanswered(Exception):
    """Its argument has the leaves at which the gradient is needed."""


@dataclass
class _Review:
    subject: Subject  # With the epsilon and the shortcut of any rank.
    is_unsettled: bool
    leaves: list[np.ndarray] = field(default_factory=list)
    answers: list[Derivative] = field(default_factory=list)

    def gradients(self) -> list[Any]:
        subject, group = self.subject, self.subject.group()
        first, *later = self.answers

        def at(leaves: list[Any]) -> Derivative:
            if not later:
                raise _Unanswered(leaves)
            return later.pop(0)

        near = Neighbourhood(group, self.leaves, subject.names, subject.is_replicated)
        gradients, is_wide = first.arrays, traced.is_widened(subject.epsilon)
        if self.is_unsettled or is_wide:
            gradients = traced.settled(
                group,
                near,
                first,
                at,
                subject.epsilon,
                bool(subject.shortcut),
                subject.may_be_patched,
            )
        if subject.shortcut:
            bars, here = [1 / group.size], None if is_wide else first.outputs

            def claim(found: list[Any]) -> Claim:
                return Claim.of_gradient(
                    group, near, found, lambda leaves: at(leaves).outputs, bars, here
                )

            def after(step: float) -> Claim:
                return claim(at(near.moved(own.direction, step)).arrays)

            by_slopes = functools.partial(
                traced.is_judged_by_slopes, group, subject.program, len(self.leaves)
            )
            traced.check_shortcut(
                group, subject.shortcut, own := claim(gradients), subject.epsilon, by_slopes, after
            )
        return gradients


def reviewed(
    subject: Subject,
    gradients: Sequence[Gradient],
    leaves: list[Any],
    results: Sequence[Any],
    dtype: Any,
) -> tuple[Any, list[Any], list[Any]]:
    """The first of the `gradients` is for the first pass, and the last for any other.

    `results` are avals, and `dtype` is the objective's. Only the first pass computes in half
    precision.
    """
    reviews, numbers = dict[int, _Review](), itertools.count(1)
    own = [jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
    shapes = [shape.update(dtype=wide_dtype(shape.dtype)) for shape in own]

    def widely(
        gradient: Gradient, types: Sequence[Any], point: list[Any]
    ) -> tuple[Any, list[Any], list[Any]]:
        value, outputs, found = gradient(_converted(point, types))
        return (
            value.astype(wide_dtype(dtype)),
            _converted(outputs, results),
            _converted(found, shapes),
        )

    def begin(number: np.ndarray, is_a_number: np.ndarray, is_finite: np.ndarray) -> list[Any]:
        """The review's number, or zero if none is needed."""
        if number:
            return [number]
        finite, epsilons, shortcuts = zip(
            *subject.group().gather((bool(is_finite), subject.epsilon, subject.shortcut))
        )
        if not is_a_number or not can_move() or (all(finite) and not any(shortcuts)):
            return [0]
        agreed = subject._replace(
            epsilon=max(epsilons), shortcut=next(filter(None, shortcuts), None)
        )
        reviews[new := next(numbers)] = _Review(agreed, is_unsettled=not all(finite))
        return [new]

    def advance(number: np.ndarray, value: np.ndarray, *arrays: np.ndarray) -> list[Any]:
        """The number and the next leaves, or zero and the gradients."""
        review, copies = reviews.pop(int(number)), list(map(np.array, arrays))
        review.leaves = review.leaves or copies[: len(shapes)]
        review.answers.append(Derivative([np.array(value)], copies[len(shapes) :]))
        try:
            return [0, *review.gradients()]
        except _Unanswered as unanswered:
            reviews[int(number)] = review
            return [number, *unanswered.args[0]]

    def one_pass(state: tuple[Any, ...]) -> tuple[Any, ...]:
        is_first, number, point, kept = state
        value, outputs, found = lax.switch(1 - is_first, passes, point)
        is_finite = jnp.array([jnp.isfinite(x).all() for x in found], bool).all()
        (number,) = callback(begin, subject.site, [INTEGER], [number, ~jnp.isnan(value), is_finite])
        number, *point = lax.cond(
            number > 0,
            lambda: callback(
                advance, subject.site, [INTEGER, *shapes], [number, value, *point, *found]
            ),
            lambda: [number, *found],
        )
        return (
            jnp.int32(0),
            number,
            point,
            lax.cond(is_first, lambda: (value, outputs), lambda: kept),
        )

    passes = [
        functools.partial(widely, gradient, types)
        for gradient, types in zip(gradients, (own, shapes))
    ]
    start = [lax.convert_element_type(leaf, shape.dtype) for leaf, shape in zip(leaves, shapes)]
    nothing = (
        jnp.zeros((), wide_dtype(dtype)),
        [lax.full(aval.shape, 0, aval.dtype) for aval in results],
    )
    *_, found, (value, outputs) = lax.while_loop(
        lambda state: state[0] + state[1] > 0,
        one_pass,
        (jnp.int32(1), jnp.int32(0), start, nothing),
    )
    return value.astype(dtype), outputs, _converted(found, own)


def _converted(arrays: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    return [
        x if jax.typeof(x).dtype == t.dtype else lax.convert_element_type(x, t.dtype)
        for x, t in zip(arrays, types)
    ]
