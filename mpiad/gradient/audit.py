"""The checks that stand between a recorded program's gradient and the user.

A gradient is delivered only if the recording's guards hold, if no value whose derivative was lost
has a cotangent, and if the recording gives the result that the function itself gave. The functions
that take a group are collective.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from mpiad.capture import Loss
from mpiad.errors import Error, LostDerivative, located
from mpiad.runtime.group import Group
from mpiad.trace.tape import PRECONDITIONER
from mpiad.typing import Array

ROUNDINGS = 1000
_NEGLIGIBLE = 1e-4

_REMEDY = (
    "\nGive {} with mpiad.register(...), or with mpiad.implicit(residual) if it solves an "
    "equation\nor finds a minimum. "
    "mpiad.constant(...) would only leave its share out of the gradient."
)
_CHAOTIC = (
    "A change of the arguments in their last digits moves the result as much: "
    "the program is chaotic and amplifies\n"
    "rounding, as does a Krylov solver that is stopped before it converges. "
    "Shorten the run, or let it converge."
)
_UNSEEN = (
    "Rounding does not explain that. "
    "An array may have been written behind the recorder's back, by compiled code or\n"
    "while a request on it was open: wait for the request first, "
    "or give that code a rule with mpiad.register(...).\n"
    "Otherwise mpiad computes one of the library's functions differently, "
    "which is a fault to report."
)


class NotANumber(Error):
    """A gradient has a NaN, though the result has none."""


class GuardFailed(Exception):
    """A replay cannot stand for the call."""


class OtherPath(GuardFailed):
    """The arguments take the function along another path, which another recording may have."""


def check_guards(group: Group, holds: ArrayLike, outputs: Sequence[ArrayLike]) -> None:
    """Raise `GuardFailed` on all ranks unless a replay has kept to its path on each.

    An output of NaN or infinity fails too, since the program itself may raise an exception there,
    or catch one.
    """
    is_finite = all(np.isfinite(np.asarray(x)).all() for x in outputs)
    all_hold, all_finite = map(all, zip(*group.gather((bool(holds), is_finite))))
    if not all_hold:
        raise OtherPath
    if not all_finite:
        raise GuardFailed


def is_unsettled(group: Group, real: Sequence[ArrayLike], derivatives: Sequence[ArrayLike]) -> bool:
    """Whether a derivative is not finite on some rank, though no rank's results have a NaN."""
    in_result = any(np.isnan(x).any() for x in real)
    in_derivative = not all(np.isfinite(x).all() for x in derivatives)
    in_results, in_derivatives = zip(*group.gather((in_result, in_derivative)))
    return any(in_derivatives) and not any(in_results)


def has_nan(group: Group, arrays: Sequence[ArrayLike]) -> bool:
    """Whether any rank has a NaN in its arrays."""
    return any(group.gather(any(np.isnan(x).any() for x in arrays)))


def no_derivative() -> NotANumber:
    message = (
        "The gradient is NaN though the result is not. "
        "The function has no derivative here, as at the root of\n"
        "zero, or an intermediate result overflows. Add a small number under the root, or rescale."
    )
    return NotANumber(located(message))


def check_losses(
    losses: Sequence[Loss], cotangents: Sequence[ArrayLike], scale: float = 0.0, size: float = 0.0
) -> None:
    """Raise if a value whose derivative was lost has a cotangent. With none, it does no harm.

    That of a preconditioner only tends to zero, and is measured against the objective's
    sensitivity `scale`. At a minimum that vanishes, so the objective's own `size` counts a little.
    """
    for (site, reason), cotangent in zip(losses, cotangents):
        allowed = _NEGLIGIBLE * (scale + _NEGLIGIBLE * size) if reason == PRECONDITIONER else 0
        if np.abs(cotangent).sum() <= allowed:
            continue
        message = f"The objective depends on this result, and {reason}"
        if "\n" not in reason:  # A reason of two lines has a fix of its own.
            lacks_rule = reason.startswith("mpiad has no derivative")
            message += _REMEDY.format(
                "it one" if lacks_rule else "the function around it a derivative"
            )
        raise LostDerivative(located(message, site))


def sensitivity(inputs: Sequence[ArrayLike], gradients: Sequence[ArrayLike]) -> float:
    """How far the objective moves if every input moves by its own size plus one."""
    with np.errstate(all="ignore"):
        terms = (np.abs(gradient) * (np.abs(x) + 1) for x, gradient in zip(inputs, gradients))
        return float(sum(np.nansum(term, dtype=float) for term in terms))


def magnitude(outputs: Sequence[ArrayLike], weights: Sequence[ArrayLike]) -> float:
    """The size of the terms of the objective, which is a weighted sum of the outputs."""
    with np.errstate(all="ignore"):
        terms = (np.abs(np.multiply(x, weight)) for x, weight in zip(outputs, weights))
        return float(sum(np.nansum(term, dtype=float) for term in terms))


def replay_differs(
    real: ArrayLike, replayed: ArrayLike, weights: np.ndarray, scale: float, epsilon: float
) -> bool:
    """Whether a replay misses the real output by more than rounding, as after an unseen write.

    Rounding alone makes a large relative difference near a minimum of zero, so the tolerance also
    follows `scale`, which is the objective's sensitivity.
    """
    with np.errstate(all="ignore"):
        real, replayed = np.asarray(real), np.asarray(replayed)
        both_nan = np.isnan(real) & np.isnan(replayed)
        matters = (np.asarray(weights) != 0) & (real != replayed) & ~both_nan
        difference = np.sum(np.abs(weights * (real - replayed)), where=matters)
        size = np.nansum(np.abs(weights * replayed))
        tolerance = np.sqrt(epsilon) * size + ROUNDINGS * epsilon * scale
    return not difference <= tolerance


def doubt_about(
    losses: Sequence[Loss | None],
    real: Sequence[ArrayLike],
    replayed: Sequence[ArrayLike],
    epsilon: float,
) -> str:
    """Why a recording may not serve every cotangent, if it may not.

    No gradient is known yet to weigh its errors.
    """
    if any(losses):
        return "The output may depend on a value whose derivative was lost"
    for pair in zip(real, replayed):
        a, b = (np.asarray(x, complex) for x in pair)
        noise = ROUNDINGS * epsilon * np.abs(a[np.isfinite(a)]).max(initial=0)
        if not np.allclose(a, b, rtol=np.sqrt(epsilon), atol=noise):
            return "A replay does not give the function's output to within rounding"
    return ""


def random_like(group: Group, arrays: Sequence[Array | jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    """Positive random arrays with the same shapes and dtypes.

    No two are alike, on any ranks, so that what one array adds and another takes away
    cannot cancel.
    """
    generator = np.random.default_rng(group.rank)
    pairs = [(generator.uniform(0.5, 1.5, (2, *x.shape)), x.dtype) for x in arrays]
    return [
        np.asarray(re + 1j * im if dtype.kind == "c" else re, dtype) for (re, im), dtype in pairs
    ]


def stale_replay() -> Error:
    message = (
        "The function gives another result than a replay of its last recording, "
        "though nothing that mpiad\n"
        "compares has changed. It reads something that mpiad cannot see.\n"
        "Set MPIAD_REPLAY=0 to record it on every call."
    )
    return Error(located(message))


def other_result(real: ArrayLike, replayed: ArrayLike, is_chaotic: bool) -> Error:
    real, replayed = np.asarray(real), np.asarray(replayed)
    shown = "another result"
    if real.size == 1:
        shown = f"{replayed.item()!r}, and the function gave {real.item()!r}"
    cause = _CHAOTIC if is_chaotic else _UNSEEN
    return Error(located(f"Replaying what mpiad recorded gave {shown}.\n{cause}"))
