"""Whether the steps of an ODE solver suit the derivative, where they were not chosen to.

That is so if the right-hand side sends messages, and so cannot be called more often. The method's
error estimate is linear in its stages, so the estimate's slope is the derivative's local error. The
probe gives that slope from two runs along the gradient, in which an unstable mode would stand out.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from mpiad.capture import Probe
from mpiad.errors import Error, Site, located
from mpiad.gradient.special.differences import BOUND
from mpiad.runtime.group import Group

# A slope's local error is commonly a few times the solution's, which may be the whole tolerance.
_LENIENCE = 10
_SMALLEST_SHARE = 0.01  # Of the largest slope, what counts as the size of any entry's.
_ROUNDINGS = 100
_TOO_LONG = (
    "The steps of this solver are too long for the derivative, whose error in one step is {:.1e} "
    "of its size.\n"
    "The messages of the right-hand side keep mpiad from choosing shorter ones. "
    "Give it a smaller max_step=."
)


def check(group: Group, probe: Probe, at: Callable[[float], np.ndarray], epsilon: float) -> None:
    """Raise if a step is too long. `at(step)` gives the probe's operands. Collective."""
    step = epsilon ** (1 / 3)
    ahead, behind = at(step)[0], at(-step)[0]
    # The ranks that solve one equation make their calls on one line in the same order.
    calls = Counter[Site]()
    errors, largest = {}, {}
    with np.errstate(all="ignore"):
        for steps in probe.integrations:
            calls[steps.site] += 1
            key = steps.site, calls[steps.site]
            slopes = np.abs(ahead[steps.places] - behind[steps.places]) / (2 * step)
            values = np.abs(ahead[steps.places[:, 0]])
            if not steps.are_entries:
                slopes, values = (
                    np.sqrt(np.mean(x**2, -1, keepdims=True)) for x in (slopes, values)
                )
            sizes, high, low = np.nan_to_num(slopes).transpose(1, 0, 2)
            # This is how DOP853 joins its two estimates.
            error = np.nan_to_num(high**2 / np.hypot(high, low / 10)).max(0)
            noise = _ROUNDINGS * epsilon / step * values.max(0)
            errors[key] = steps, error, noise, sizes.max(0)
            largest[key] = sizes.max()
    everyones = group.gather(largest)
    with group.together():
        for key, (steps, error, noise, sizes) in errors.items():
            share = _SMALLEST_SHARE if steps.are_entries else 1
            sizes = np.maximum(sizes, share * max(theirs.get(key, 0) for theirs in everyones))
            allowed = max(_LENIENCE * steps.rtol, BOUND) * sizes + _LENIENCE * steps.atol + noise
            if (is_too_long := error > allowed).any():
                worst = np.max(error[is_too_long] / sizes[is_too_long])
                raise Error(located(_TOO_LONG.format(worst), steps.site))
