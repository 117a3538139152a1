"""Which of the points on the edges of a table's cells rounding may have put there.

In single precision, some of many points are on an edge by chance, and each has the slope of the
cell that the program found. That is as good as the slope of a point which has only just missed the
edge. Settling all those as ties would slow down every call, and would refuse ordinary programs.

So lookups earn *credit*: for each point, the probability that a few hundred roundings would take it
across an edge. A lookup's ties are passed over if the credit pays for all of them, and otherwise
they count. Lookups of about as many points share their credit, in the order in which they run. So
the ties of a program's first step, where it starts from special values, get none from later steps.

Two lookups of the same points may put one on opposite sides of its edge, as `floor` and `ceil` do,
or `floor` of the points and of their mirror image. The slope would then be that of no position. So
each lookup is compared with the last few, and a point on which they are *opposed* is always a tie.

`xp` is `numpy` in a recording, and `jax.numpy` in a traced program.
"""

from types import ModuleType
from typing import Any

import numpy as np

# Far more than one, since a difference such as `x - start` is as coarse as its operands.
_ROUNDINGS = 256
# A traced program in half precision is settled in single.
_EPSILON = float(np.finfo(np.float32).eps)
_LARGEST_SHARE = 1 / 16  # Of a lookup's points, however coarse they are.
_SAMPLES = 64
COMPARED = 4  # With so many earlier lookups.
_RELATED = 0.9  # The least correlation of two lookups' points, if they are the same or mirrored.


def is_possible(dtype: np.dtype) -> bool:
    """Return whether points of this type have any chance to speak of."""
    return dtype.itemsize < np.dtype(float).itemsize


def account(count: int) -> int:
    """Return a number that lookups of about so many points have in common."""
    return count.bit_length() // 2


def sample(array: Any) -> Any:
    """Return a few evenly spaced entries. The stride is odd, since most shapes are even."""
    return array.ravel()[:: array.size // _SAMPLES | 1]


def credit_per_point(xp: ModuleType, points: Any, widths: Any = 1) -> Any:
    """Return the mean credit of a `sample` of points, which lie in cells of these widths."""
    sizes = xp.abs(xp.asarray(points, np.float32) / widths)
    credits = xp.minimum(_ROUNDINGS * _EPSILON * sizes, _LARGEST_SHARE)
    return xp.where(xp.isfinite(sizes), credits, 0).mean()


def orientation(xp: ModuleType, points: Any, others: Any) -> Any:
    """Return 1 if a `sample` of points rises with another, -1 if it falls, and 0 if neither."""
    a, b = (xp.nan_to_num(xp.asarray(x, np.float32), posinf=0, neginf=0) for x in (points, others))
    a, b = a - a.mean(), b - b.mean()
    product = xp.sum(a * b)
    return xp.sign(product) * (abs(product) > _RELATED * xp.sqrt(xp.sum(a * a) * xp.sum(b * b)))


def is_paid(count: Any, size: int, credit: Any) -> Any:
    """Return whether so many ties among `size` points may be passed over."""
    return (count <= credit) & (count <= _LARGEST_SHARE * size)


def counted(xp: ModuleType, points: Any, is_tied: Any, credit: Any) -> tuple[Any, Any]:
    """Return the ties that the credit does not pay for, and what is left of it.

    A clip may hold any number of points on the outermost edges, so those are paid for separately.
    """
    is_outermost = (points == points.min()) | (points == points.max())
    are_paid = []
    for kind in (is_tied & ~is_outermost, is_tied & is_outermost):
        count = xp.sum(kind, dtype=np.float32)
        are_paid.append(is_paid(count, points.size, credit))
        credit = credit - count * are_paid[-1]
    return is_tied & ~xp.where(is_outermost, are_paid[1], are_paid[0]), credit
