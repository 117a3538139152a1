"""Noting the comparisons of one recording that leave its path in doubt.

Most comparisons cost one test here and leave nothing. Two kinds are kept:

- A `Tie` is a comparison of equal operands, or one that found a number within a tiny tolerance of
  zero. So is a test that found a NaN, which may come from `0 / 0`.
- A `Test` is one of the comparisons that end a loop or steer a search. All of a line's tests are
  kept, as a series.
"""

import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mpiad import chance
from mpiad.capture.decisions.brackets import loop_of_bracket
from mpiad.capture.decisions.masks import Masks, Uses
from mpiad.capture.decisions.starts import Caller, callers
from mpiad.capture.decisions.statements import Role, role_of
from mpiad.capture.instrument import sources
from mpiad.errors import Site
from mpiad.thresholds import WIDEST_TIE
from mpiad.trace import sites
from mpiad.trace.stretches import DOUBLE, Stretch
from mpiad.trace.tape import Op, Tape, Value

SAMPLES = 16  # Of an array with more tied entries, those that move most are watched.
# Any two points on edges may need opposite sides, so up to this many are all watched.
_EDGES_WATCHED = 4096
_ORDERINGS = {"lt": -1, "le": -1, "gt": 1, "ge": 1}
_FUNCTIONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS = {ufunc: name for name, ufunc in _FUNCTIONS.items()} | {
    np.equal: "eq",
    np.not_equal: "ne",
}

# Where a single number can be computed again: a value on the tape, or a slot of a stretch. None if
# it is passive.
Source = Value | tuple[Stretch, int] | None
_Sources = tuple[Source, Source]


class Test(NamedTuple):
    """A comparison of two single numbers."""

    position: int  # Among all tests.
    a: float
    b: float
    sources: _Sources
    uses: Uses | None = None  # If the comparison made a mask.


class ArraySample(NamedTuple):
    """A few of the tied entries of two arrays.

    `rows` is a node's result with three rows: the entries' positions, and the two operands there.
    """

    rows: Value
    positions: Value  # A constant. It is negative to choose the entries that differ most.


@dataclass
class Tie:
    """A comparison whose outcome the least change of an operand may alter."""

    site: Site
    role: Role
    sense: int  # The outcome stays while `sense * (a - b) >= 0`, or with 0 while `a == b`.
    operands: Test | ArraySample
    is_tolerance: bool = False
    is_of_two_variables: bool = False
    uses: Uses | None = None
    is_of_a_nan: bool = False  # Then the outcome stays while the single number `a` is not finite.


class Decisions:
    """The ties and the series of tests of one recording."""

    def __init__(self, tape: Tape, may_redecide: bool) -> None:
        self.ties: list[Tie] = []
        self.series: dict[tuple[Site, Role], list[Test]] = {}
        # Of the tests that steer a bisection.
        self.stacks: dict[Site, set[tuple[Caller, ...]]] = {}
        self.loop_of_bracket = functools.cache(loop_of_bracket)
        self.masks = Masks(tape, may_redecide)
        self._tape = tape
        self._count = 0
        self._roles: dict[int | Site, Role | None] = {}
        # For each account of `chance`: its credit, and how many points are still to be added to it.
        self._credits = defaultdict[int, float](float)
        self._uncredited = Counter[int]()
        self._room_for_edges = _EDGES_WATCHED

    def numbers(
        self,
        name: str,
        a: float,
        b: float,
        outcome: object,
        site: int,
        source: Callable[[Any], Source],
    ) -> None:
        """Note `a <name> b` of two real numbers, of which one is tracked.

        Element loops make millions of these.
        """
        role = self._roles.get(site) or self._roles.setdefault(site, self._role(sites.SITES[site]))
        if role is not Role.OTHER or a == b or 0 < (b if a < b else a) <= WIDEST_TIE:
            self._numbers(name, a, b, bool(outcome), sites.SITES[site], (source(a), source(b)))

    def compared(
        self, name: str, reals: Sequence[ArrayLike], values: Sequence[Value], outcome: ArrayLike
    ) -> None:
        """Note `a <name> b` of any two operands, which has just been made."""
        a, b = map(np.asarray, reals)
        site = self._tape.site
        may_be_active = any(v.data is None and v.type[1].kind in "fc" for v in values)
        if not may_be_active:
            return
        if values[0] is values[1]:
            self.nans(a, values[0], self.masks.uses(outcome))
            return
        if a.ndim == b.ndim == 0 and "c" not in (a.dtype.kind, b.dtype.kind):
            first, second = (value if value.data is None else None for value in values)
            self._numbers(name, float(a), float(b), bool(outcome), site, (first, second))
        elif (role := self._role(site)) is not Role.REPORTS and np.size(outcome):
            self._arrays(name, a, b, values, outcome, role)

    def close(self, reals: Sequence[ArrayLike], values: Sequence[Value], outcome: object) -> None:
        """Note `abs(a - b) <= atol + rtol * abs(b)`, from these four operands."""
        if (role := self._role(self._tape.site)) is Role.REPORTS:
            return
        with np.errstate(all="ignore"):
            real = np.asarray(_closeness(*map(np.asarray, reals)), np.float64)
        value = self._tape.emit(Op(_closeness), values, (real.shape, DOUBLE))
        one = self._tape.constant(np.array(1.0))
        uses = self.masks.uses(outcome)
        if role is Role.ENDS_LOOP and real.size:
            self._largest(real, value, 1.0, None, uses)
        if (is_close := real <= 1).any():
            self._inside(role, value, one, is_close, uses)

    def equal(self, a: Value, b: Value, where: np.ndarray, uses: Uses | None = None) -> None:
        """Note that the program relies on these entries being equal."""
        if where.any() and (role := self._role(site := self._tape.site)) is not Role.REPORTS:
            self._tie(Tie(site, role, 0, self._sample(a, b, where), uses=uses))

    def nans(self, real: ArrayLike, value: Value, uses: Uses | None) -> None:
        """Note that the program has looked for NaN in an array or a number."""
        if value.data is None and value.type[1].kind in "fc" and (where := np.isnan(real)).any():
            flags = self._tape.emit(Op(_are_finite), (value,), (value.type[0], DOUBLE))
            self.equal(flags, self._tape.constant(np.array(0.0)), np.asarray(where), uses)

    def nan(self, source: Source, site: int) -> None:
        """Note that the program has found a tracked real number to be NaN."""
        if (role := self._role(line := sites.SITES[site])) is not Role.REPORTS:
            test = self._test(math.nan, 0, (source, None), Role.OTHER, line)
            self._tie(Tie(line, role, 0, test, is_of_a_nan=True))

    def ordered(self, a: Value, b: Value) -> None:
        """Note that the program relies on `a <= b` for two arrays that are equal."""
        if (role := self._role(site := self._tape.site)) is not Role.REPORTS:
            sample = self._sample(a, b, np.ones(a.type[0], bool))
            self._tie(Tie(site, role, -1, sample, is_of_two_variables=True))

    def rounded(self, real: ArrayLike, value: Value, whole: ArrayLike, name: str) -> None:
        """Note that `whole` is the `floor`, `ceil`, `trunc` or `rint` of an array."""
        if value.data is not None or value.type[1].kind != "f":
            return
        points = np.asarray(real)
        if name == "rint":
            with np.errstate(invalid="ignore"):
                is_on_an_edge = abs(points - whole) == 0.5
        else:
            is_on_an_edge = np.trunc(points) == points
        if name == "trunc" and np.count_nonzero(is_on_an_edge):
            is_on_an_edge &= points != 0  # Both sides are rounded to it.
        if (is_tied := self.beyond_chance(points, is_on_an_edge)) is None:
            return
        # A quotient may have been rounded up to a whole number, and a cast may have overflowed.
        edges, cells = np.asarray(points, DOUBLE), np.asarray(whole, DOUBLE)
        is_tied = is_tied & (abs(np.nan_to_num(edges) - cells) < 1)
        senses = _sense_of_rounding(name, edges, cells)
        for sense in (1, -1):
            if (among := is_tied & (senses == sense)).any():
                self.on_edges(value, self._tape.constant(edges), among, sense)

    def beyond_chance(
        self, points: np.ndarray, is_tied: np.ndarray, widths: Callable[[], ArrayLike] = lambda: 1
    ) -> np.ndarray | None:
        """Note a lookup, and return those of its points on an edge that count as ties, if any do.

        `widths` gives those of the cells of a `chance.sample` of the points.
        """
        count = np.count_nonzero(is_tied)
        if not chance.is_possible(points.dtype):
            return is_tied if count else None
        account = chance.account(points.size)
        self._uncredited[account] += points.size
        if not count:
            return None
        with np.errstate(all="ignore"):
            rate = chance.credit_per_point(np, chance.sample(points), widths())
        credit = self._credits[account] + float(rate) * self._uncredited.pop(account)
        if chance.is_paid(count, points.size, credit):  # That saves the passes of `counted`.
            self._credits[account] = credit - int(count)
            return None
        is_tied, self._credits[account] = chance.counted(np, points, is_tied, credit)
        return np.asarray(is_tied)

    def rounded_number(
        self, name: str, real: float, whole: float, source: Source, site: int
    ) -> None:
        """Note the same of a tracked number that is on an edge."""
        line = sites.SITES[site]
        sense = int(_sense_of_rounding(name, real, whole))
        if sense and (role := self._role(line)) is not Role.REPORTS:
            test = self._test(real, real, (source, None), Role.OTHER, line)
            self._tie(Tie(line, role, sense, test, uses=Uses(is_fixed=True)))

    def on_edges(self, points: Value, edges: Value, among: np.ndarray, sense: int) -> None:
        """Note points that are on an edge, and stay in their cells only on one side of it."""
        if (role := self._role(site := self._tape.site)) is not Role.REPORTS:
            count = max(SAMPLES, 1 << int(np.count_nonzero(among) - 1).bit_length())
            if SAMPLES < count <= self._room_for_edges:
                self._room_for_edges -= count
            else:
                count = SAMPLES
            sample = self._sample(points, edges, among, count=count)
            self._tie(Tie(site, role, sense, sample, uses=Uses(is_fixed=True)))

    def _numbers(
        self, name: str, a: float, b: float, outcome: bool, site: Site, origins: _Sources
    ) -> None:
        role = self._role(site)
        if role is Role.REPORTS or not (math.isfinite(a) and math.isfinite(b)):
            return
        test = self._test(a, b, origins, role if name in _ORDERINGS else Role.OTHER, site)
        sense = _ORDERINGS.get(name, 0) * (1 if outcome else -1)
        if a == b:
            self._tie(Tie(site, role, sense, test, is_of_two_variables=None not in origins))
        elif sense and role is not Role.ENDS_LOOP:
            is_inside = 0 <= min(a, b) < max(a, b) <= WIDEST_TIE
            if is_inside and origins[int(a > b)]:
                self._tie(Tie(site, role, sense, test, is_tolerance=True))

    def _arrays(
        self,
        name: str,
        a: np.ndarray,
        b: np.ndarray,
        values: Sequence[Value],
        outcome: object,
        role: Role,
    ) -> None:
        site = self._tape.site
        uses = self.masks.uses(outcome)
        order = _ORDERINGS.get(name, 0)
        if np.count_nonzero(is_tied := a == b):
            sense = order * (1 if name in ("le", "ge") else -1)
            is_of_two = all(value.data is None for value in values)
            sample = self._sample(values[0], values[1], is_tied)
            self._tie(Tie(site, role, sense, sample, is_of_two_variables=is_of_two, uses=uses))
        if not order or "c" in (a.dtype.kind, b.dtype.kind):
            return
        if role is Role.STEERS_SEARCH:
            # The entry in the middle stands for all.
            wide_a, wide_b = np.broadcast_arrays(a, b)
            first, second = (self._emit(_middle, value, shape=wide_a.shape) for value in values)
            middle = wide_a.size // 2
            self._test(wide_a.flat[middle], wide_b.flat[middle], (first, second), role, site)
        small, tolerance = (a, b) if b.ndim == 0 else (b, a)
        value, bound = values if b.ndim == 0 else values[::-1]
        if tolerance.ndim or not tolerance > 0 or value.data is not None:
            return
        if role is Role.ENDS_LOOP:
            self._largest(
                small, value, float(tolerance), bound if bound.data is None else None, uses
            )
        if tolerance <= WIDEST_TIE and (is_inside := (small >= 0) & (small < tolerance)).any():
            self._inside(role, value, bound, is_inside, uses)

    def _inside(
        self, role: Role, value: Value, bound: Value, among: np.ndarray, uses: Uses | None
    ) -> None:
        """Note that the entries `among` the value's are within the tolerance `bound`.

        For a mask, the entries that are last to leave the tolerance are watched too.
        """
        for is_last in (False, True) if uses and among.size > SAMPLES else (False,):
            sample = self._sample(value, bound, among, is_last)
            self._tie(Tie(self._tape.site, role, -1, sample, is_tolerance=True, uses=uses))

    def _largest(
        self, real: np.ndarray, value: Value, tolerance: float, bound: Source, uses: Uses | None
    ) -> None:
        """Note a loop's test of an array, which ends it once the largest entry is small."""
        origins = self._emit(jnp.max, value), bound
        self._test(real.max(), tolerance, origins, Role.ENDS_LOOP, self._tape.site, uses)
        if uses:
            uses.is_watched = True

    def _test(
        self,
        a: float,
        b: float,
        origins: _Sources,
        role: Role,
        site: Site,
        uses: Uses | None = None,
    ) -> Test:
        self._count += 1
        test = Test(self._count, float(a), float(b), origins, uses)
        if role is not Role.OTHER and not sources.has_twins(site.file):
            self.series.setdefault((site, role), []).append(test)
            if role is Role.STEERS_SEARCH and self.loop_of_bracket(site):
                self.stacks.setdefault(site, set()).add(callers())
        return test

    def _tie(self, tie: Tie) -> None:
        if sources.has_twins(tie.site.file):
            # NumPy's own Python drops zeros and repeated entries. Its other comparisons and SciPy's
            # are harmless.
            package, tie.site = _caller_of_library()
            if tie.sense or package != "numpy" or self._role(tie.site) is Role.REPORTS:
                return
        self.ties.append(tie)
        if tie.uses:
            tie.uses.is_watched = True

    def _sample(
        self, a: Value, b: Value, among: np.ndarray, is_last: bool = False, count: int = SAMPLES
    ) -> ArraySample:
        count = min(among.size, count)
        has_room = np.count_nonzero(among) <= count
        places = np.resize(np.flatnonzero(among), count) if has_room else np.full(count, -1)
        positions = Value(((count,), np.dtype(np.int64)), places.astype(np.int64))
        operands = a, b, self._tape.constant(np.asarray(among)), positions
        rows = self._tape.emit(Op.of(_sampled, is_last=is_last), operands, ((3, count), DOUBLE))
        return ArraySample(rows, positions)

    def _emit(
        self, function: Callable[..., jax.Array], value: Value, **params: tuple[int, ...]
    ) -> Value | None:
        """Record a single number that is computed from the value, unless that is a constant."""
        if value.data is not None:
            return None
        return self._tape.emit(Op.of(function, **params), (value,), ((), DOUBLE))

    def _role(self, site: Site) -> Role:
        if (role := self._roles.get(site)) is None:
            role = self._roles[site] = Role.OTHER if sources.has_twins(site.file) else role_of(site)
        return role


def _caller_of_library() -> tuple[str, Site]:
    """Return the package whose source is being followed, and the user's line that called it."""
    frame = sys._getframe()
    package = ""
    while frame.f_back:
        name = str(frame.f_globals.get("__name__")).partition(".")[0]
        if sources.has_twins(frame.f_code.co_filename):
            package = name
        elif name != "mpiad" and not sources.is_library(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return package, Site(frame.f_code.co_filename, frame.f_lineno)


def _sense_of_rounding(name: str, edge: Any, whole: Any) -> Any:
    """Return the side of an edge that is rounded to the same whole number, or 0 if both are."""
    if name == "rint":
        return np.sign(whole - edge)
    return np.sign(whole) if name == "trunc" else 1 if name == "floor" else -1


def _closeness(a: Any, b: Any, rtol: Any, atol: Any) -> Any:
    """Return a ratio that is at most 1 for operands that are close. They are NumPy's or JAX's."""
    return abs(a - b) / (atol + rtol * abs(b) + (a == b))


def _are_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).astype(DOUBLE)


def _middle(x: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(x, shape).ravel()[math.prod(shape) // 2]


def _sampled(
    a: jax.Array, b: jax.Array, among: jax.Array, positions: jax.Array, *, is_last: bool
) -> jax.Array:
    """Compute the rows of an `ArraySample`, with one entry from each of several equal parts.

    It is the entry where the operands differ most, or if `is_last`, where the first has only just
    passed the second. The operands are NaN for a part that has no entry `among` the tied ones.
    Positions that are not negative take the place of that choice.
    """
    a, b, among = (jnp.broadcast_to(x, among.shape).ravel() for x in (a, b, among))
    if jnp.iscomplexobj(a) or jnp.iscomplexobj(b):
        a, b = jnp.abs(a - b), jnp.zeros(a.shape)
    a, b = a.astype(DOUBLE), b.astype(DOUBLE)
    merits = jnp.where(a > b, b / a, 0) if is_last else jnp.abs(a - b)
    merits = jnp.where(among, jnp.nan_to_num(merits), -1)
    width = -(-among.size // positions.size)
    padding = width * positions.size - among.size
    parts = jnp.pad(merits, (0, padding), constant_values=-1).reshape(-1, width)
    best = parts.argmax(1) + width * jnp.arange(positions.size)
    chosen = jnp.where(positions < 0, best, positions)
    is_tied = among.at[chosen].get(mode="clip")
    operands = (jnp.where(is_tied, x.at[chosen].get(mode="clip"), jnp.nan) for x in (a, b))
    return jnp.stack([chosen, *operands])
