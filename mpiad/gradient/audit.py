"""The checks that stand between a recorded program's gradient and the user."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpiad.capture import Loss
from mpiad.errors import Error, LostDerivative, located
from mpiad.runtime.group import Group

ROUNDINGS = 1000

_CHAOTIC = (
    "A change of the arguments in their last digits moves the result as much: the program is"
    " chaotic and amplifies\nrounding, as does a Krylov solver that is stopped before it converges."
    " Shorten the run, or let it converge."
)
_UNSEEN = (
    "Rounding does not explain that. An array may have been written behind the recorder's back, by"
    " compiled code or\nwhile a request on it was open: wait for the request first, or give that"
    " code a rule with mpiad.register(...).\nOtherwise mpiad computes one of the library's"
    " functions differently, which is a fault to report."
)


class NotANumber(Error):
    """A gradient has a NaN, though the result has none."""


class GuardFailed(Exception):
    """A replay has left the path that was recorded."""


def check_guards(group: Group, holds: Any, outputs: Sequence[Any]) -> None:
    """Collective.

    Where a replay gives NaN or infinity, the program itself may raise an exception, or catch one.
    """
    if not all(
        group.gather(bool(holds) and all(np.isfinite(np.asarray(x)).all() for x in outputs))
    ):
        raise GuardFailed


def is_unsettled(group: Group, real: Sequence[Any], derivatives: Sequence[Any]) -> bool:
    """Collective.

    Whether a derivative is not finite on some rank, though the results are numbers.
    """
    reports = group.gather(
        (any(np.isnan(x).any() for x in real), not all(np.isfinite(x).all() for x in derivatives))
    )
    return any(in_derivative for _, in_derivative in reports) and not any(
        in_result for in_result, _ in reports
    )


def has_nan(group: Group, arrays: Sequence[Any]) -> bool:
    """Collective."""
    return any(group.gather(any(np.isnan(x).any() for x in arrays)))


def no_derivative() -> NotANumber:
    return NotANumber(
        located(
            "The gradient is NaN though the result is not. The function has no derivative here, as"
            " at the root of\nzero, or an intermediate result overflows. Add a small number under"
            " the root, or rescale."
        )
    )


def check_losses(losses: Sequence[Loss], cotangents: Sequence[Any]) -> None:
    """A value whose derivative was lost does no harm where its own cotangent is zero."""
    for (site, reason), cotangent in zip(losses, cotangents):
        if np.asarray(cotangent).any():
            if "\n" in reason:  # It has a fix of its own.
                raise LostDerivative(
                    located(f"The objective depends on this result, and {reason}", site)
                )
            remedy = (
                "it one"
                if reason.startswith("mpiad has no derivative")
                else "the function around it a derivative"
            )
            raise LostDerivative(
                located(
                    f"The objective depends on this result, and {reason}\nGive {remedy} with"
                    " mpiad.register(...), or wrap the result in mpiad.constant(...) if it should"
                    " count as fixed.",
                    site,
                )
            )


def sensitivity(inputs: Sequence[Any], gradients: Sequence[Any]) -> float:
    """How far the objective moves if every input moves by its own size, or by one where that is
    more.
    """
    with np.errstate(all="ignore"):
        return float(
            sum(
                np.nansum(np.abs(g) * (np.abs(x) + 1), dtype=float)
                for x, g in zip(inputs, gradients)
            )
        )


def replay_differs(real: Any, replayed: Any, weights: Any, scale: float, epsilon: float) -> bool:
    """It does if something wrote to an array unseen.

    Rounding alone makes a large relative difference near a minimum of zero, so the tolerance also
    follows `scale`, which is the objective's sensitivity.
    """
    with np.errstate(all="ignore"):
        real, replayed = np.asarray(real), np.asarray(replayed)
        matters = (
            (np.asarray(weights) != 0) & (real != replayed) & ~(np.isnan(real) & np.isnan(replayed))
        )
        difference = np.sum(np.abs(weights * (real - replayed)), where=matters)
        tolerance = (
            np.sqrt(epsilon) * np.nansum(np.abs(weights * replayed)) + ROUNDINGS * epsilon * scale
        )
    return not difference <= tolerance


def doubt_about(
    losses: Sequence[Loss | None], real: Sequence[Any], replayed: Sequence[Any], epsilon: float
) -> str:
    """Why a recording may not serve every cotangent, if it may not.

    No gradient is known yet to weigh its errors.
    """
    if any(losses):
        return "The output may depend on a value whose derivative was lost"
    for a, b in zip(real, replayed):
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        if not np.allclose(
            a, b, np.sqrt(epsilon), ROUNDINGS * epsilon * np.abs(a[np.isfinite(a)]).max(initial=0)
        ):
            return "A replay does not give the function's output to within rounding"
    return ""


def random_like(group: Group, arrays: Sequence[Any]) -> list[np.ndarray]:
    """No two are alike, on any ranks, so that what one array adds and another takes away does not
    cancel.
    """
    generator = np.random.default_rng(group.rank)
    pairs = [(generator.uniform(0.5, 1.5, (2, *x.shape)), x.dtype) for x in arrays]
    return [
        np.asarray(re + 1j * im if dtype.kind == "c" else re, dtype) for (re, im), dtype in pairs
    ]


def stale_replay() -> Error:
    return Error(
        located(
            "The function gives another result than a replay of its last recording, though nothing"
            " that mpiad\ncompares has changed. It reads something that mpiad cannot see.\nSet"
            " MPIAD_REPLAY=0 to record it on every call."
        )
    )


def other_result(real: Any, replayed: Any, is_chaotic: bool) -> Error:
    real, replayed = np.asarray(real), np.asarray(replayed)
    shown = (
        f"{replayed.item()!r}, and the function gave {real.item()!r}"
        if real.size == 1
        else "another result"
    )
    return Error(
        located(
            f"Replaying what mpiad recorded gave {shown}.\n{_CHAOTIC if is_chaotic else _UNSEEN}"
        )
    )
