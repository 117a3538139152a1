"""The entries of two tied arrays that a probe watches, and the node that picks them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.trace.stretches import DOUBLE
from mpiad.trace.tape import Op, Tape, Value

SAMPLES = 16  # Of an array with more tied entries, those that move most are watched.
# In place of an entry's position: the first run is to choose one, or each run is.
_CHOSEN, ROVING = -1, -2
ROUNDINGS = 16  # A tie that breaks by fewer has not moved.


class ArraySample(NamedTuple):
    """The tied entries of two arrays, or a few of them.

    `rows` is a node's result with three rows: the entries' positions, and the two operands there.
    If there are too many, the last is the one that breaks most in each run. So a sample always
    shows whether any entry breaks.
    """

    rows: Value
    positions: Value  # A constant.
    among: Value  # A constant, which marks all tied entries.

    @property
    def is_whole(self) -> bool:
        return bool(np.asarray(self.positions.data)[-1] != ROVING)

    def whole(self) -> "ArraySample":
        """Return a sample of all tied entries, which no node computes yet."""
        places = np.flatnonzero(np.asarray(self.among.data))
        # Few lengths make few blocks.
        count = 1 << (places.size - 1).bit_length()
        rows = Value(((3, count), DOUBLE))
        rows.is_active = True
        return ArraySample(rows, _integers(np.resize(places, count)), self.among)


def sample_of(
    tape: Tape, a: Value, b: Value, among: np.ndarray, sense: int, is_last: bool = False
) -> ArraySample:
    """Record a sample of the entries `among` those of two arrays."""
    if np.count_nonzero(among) <= SAMPLES:
        places = np.resize(np.flatnonzero(among), min(among.size, SAMPLES))
    else:
        places = np.array([_CHOSEN] * (SAMPLES - 1) + [ROVING])
    positions, marks = _integers(places), tape.constant(np.asarray(among))
    op = Op.of(_sampled, sense=sense, is_last=is_last)
    rows = tape.emit(op, (a, b, marks, positions), ((3, places.size), DOUBLE))
    return ArraySample(rows, positions, marks)


def _integers(numbers: np.ndarray) -> Value:
    return Value((numbers.shape, np.dtype(np.int64)), numbers.astype(np.int64))


def _sampled(
    a: jax.Array, b: jax.Array, among: jax.Array, positions: jax.Array, *, sense: int, is_last: bool
) -> jax.Array:
    """Compute the rows of an `ArraySample`.

    An entry that is still to be chosen comes from one of several equal parts. It is that where the
    operands differ most, or if `is_last`, where the first has only just passed the second. The
    operands are NaN for a part that has no entry `among` the tied ones.
    """
    noise = ROUNDINGS * jnp.finfo(jnp.result_type(a, b, 1.0)).eps
    a, b, among = (jnp.broadcast_to(x, among.shape).ravel() for x in (a, b, among))
    if jnp.iscomplexobj(a) or jnp.iscomplexobj(b):
        a, b = jnp.abs(a - b), jnp.zeros(a.shape)
    a, b = a.astype(DOUBLE), b.astype(DOUBLE)
    chosen = positions
    if positions.size == SAMPLES < among.size:
        merits = jnp.where(a > b, b / a, 0) if is_last else jnp.abs(a - b)
        merits = jnp.where(among, jnp.nan_to_num(merits), -1)
        width = -(-among.size // (SAMPLES - 1))
        padding = width * SAMPLES - among.size
        parts = jnp.pad(merits, (0, padding), constant_values=-1).reshape(-1, width)
        chosen = jnp.where(chosen == _CHOSEN, parts.argmax(1) + width * jnp.arange(SAMPLES), chosen)
        breach = (sense * (b - a) if sense else jnp.abs(a - b)) - noise * jnp.abs(b)
        worst = jnp.where(among, jnp.nan_to_num(breach), -jnp.inf).argmax()
        chosen = jnp.where(chosen == ROVING, worst, chosen)
    is_tied = among.at[chosen].get(mode="clip")
    operands = (jnp.where(is_tied, x.at[chosen].get(mode="clip"), jnp.nan) for x in (a, b))
    return jnp.stack([chosen, *operands])
