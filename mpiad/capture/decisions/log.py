"""Noting the comparisons of one recording that leave its path in doubt.

Most comparisons cost one test here and leave nothing. Two kinds are kept:

- A `Tie` is a comparison of equal operands, or one that found a number within a tiny tolerance of
  zero. So is a test that found a NaN, which may come from `0 / 0`, and a remainder that is about to
  wrap around. That may change any later decision, so from then on their operands are all kept.
- A `Test` is one of the comparisons that end a loop or steer a search. All of a line's tests are
  kept, as a series.

The steps of an ODE solver are decisions too. They are kept as an `Integration` if nothing else has
checked that they suit the derivative.
"""

import functools
import math
import sys
from collections import Counter, defaultdict, deque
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
from mpiad.capture.decisions.samples import SAMPLES, ArraySample, sample_of
from mpiad.capture.decisions.starts import Caller, callers
from mpiad.capture.decisions.statements import Role, role_of
from mpiad.capture.instrument import sources
from mpiad.errors import Site
from mpiad.thresholds import WIDEST_TIE
from mpiad.trace import sites
from mpiad.trace.stretches import DOUBLE, Stretch
from mpiad.trace.tape import Op, Tape, Value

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


class Edges(NamedTuple):
    """Some points of a lookup that are on the edges of cells."""

    senses: np.ndarray  # For each, the side of the edge on which its cell is, or zero for both.
    operands: Callable[[], tuple[Value, Value]]  # Gives all points, and those points' edges.


class _Lookup(NamedTuple):
    site: Site
    shape: tuple[int, ...]
    sample: np.ndarray  # Of its points.
    places: np.ndarray  # The flat positions of those on edges.
    edges: Edges


class Wrap(NamedTuple):
    """A remainder, and how each entry would change if it wrapped around at a tie."""

    remainder: Value
    jumps: np.ndarray


class Integration(NamedTuple):
    """The steps of one ODE solver.

    Each has three rows of the same few sums over the entries: of the solution, and of the error
    estimates of a higher and a lower order. The last is zero for a method that has only one.
    """

    site: Site
    rtol: float
    atol: float
    are_entries: bool  # Whether each sum is one entry.
    steps: list[Value]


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
    wrap: Wrap | None = (
        None  # If it is a remainder's, which counts only if a decision depends on it.
    )


class Decisions:
    """The ties and the series of tests of one recording."""

    def __init__(self, tape: Tape, may_redecide: bool) -> None:
        self.ties: list[Tie] = []
        self.series: dict[tuple[Site, Role], list[Test]] = {}
        # Of the tests that steer a bisection.
        self.stacks: dict[Site, set[tuple[Caller, ...]]] = {}
        self.integrations: list[Integration] = []
        # What decisions have tested since the first tie of a remainder, or None before that.
        self.tested: list[Source] | None = None
        self.loop_of_bracket = functools.cache(loop_of_bracket)
        self.masks = Masks(tape, may_redecide)
        self._tape = tape
        self._count = 0
        self._roles: dict[int | Site, Role | None] = {}
        # For each account of `chance`: its credit, and how many points are still to be added to it.
        self._credits = defaultdict[tuple[int, bool], float](float)
        self._uncredited = Counter[tuple[int, bool]]()
        self._lookups = deque[_Lookup](maxlen=chance.COMPARED)  # The last with ties by chance.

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
        self.tests(*values)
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
        self.tests(value)
        one = self._tape.constant(np.array(1.0))
        uses = self.masks.uses(outcome)
        if role is Role.ENDS_LOOP and real.size:
            self._largest(real, value, 1.0, None, uses)
        if (is_close := real <= 1).any():
            self._inside(role, value, one, is_close, uses)

    def tests(self, *operands: Source) -> None:
        """Note the operands of any decision, tied or not."""
        if self.tested is not None and self._role(self._tape.site) is not Role.REPORTS:
            self.tested += operands

    def wraps(
        self, remainder: Value, divisor: Value, jumps: np.ndarray, is_centred: bool = False
    ) -> None:
        """Note a remainder whose entries would make these `jumps` on one side of the arguments.

        It wraps around at zero, or if it `is_centred`, at half the divisor.
        """
        if (role := self._role(site := self._tape.site)) is Role.REPORTS:
            return
        op = Op.of(beyond_the_wrap, is_centred=is_centred)
        margin = self._tape.emit(op, (remainder, divisor), remainder.type)
        zero = self._tape.constant(np.array(0.0))
        self.tested = self.tested or []
        for sense in (1, -1):
            if (among := np.asarray(sense * jumps > 0)).any():
                sample = sample_of(self._tape, margin, zero, among, sense)
                wrap = Wrap(remainder, jumps)
                self._tie(Tie(site, role, sense, sample, uses=Uses(is_fixed=True), wrap=wrap))

    def integration(self, rtol: float, atol: float, are_entries: bool) -> Integration:
        """Start to note the steps of the ODE solver whose source is being followed."""
        self.integrations.append(Integration(_caller_of_library()[1], rtol, atol, are_entries, []))
        return self.integrations[-1]

    def equal(self, a: Value, b: Value, where: np.ndarray, uses: Uses | None = None) -> None:
        """Note that the program relies on these entries being equal."""
        if where.any() and (role := self._role(site := self._tape.site)) is not Role.REPORTS:
            self._tie(Tie(site, role, 0, sample_of(self._tape, a, b, where, 0), uses=uses))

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
            sample = sample_of(self._tape, a, b, np.ones(a.type[0], bool), -1)
            self._tie(Tie(site, role, -1, sample, is_of_two_variables=True))

    def rounded(self, real: ArrayLike, value: Value, whole: ArrayLike, name: str) -> None:
        """Note that `whole` is the `floor`, `ceil`, `trunc` or `rint` of an array."""
        if value.data is not None or value.type[1].kind != "f":
            return
        self.tests(value)
        points = np.asarray(real)
        if name == "rint":
            with np.errstate(invalid="ignore"):
                is_on_an_edge = abs(points - whole) == 0.5
        else:
            is_on_an_edge = np.trunc(points) == points
        if name == "trunc" and np.count_nonzero(is_on_an_edge):
            is_on_an_edge &= points != 0  # Both sides are rounded to it.

        def edges(places: np.ndarray) -> Edges:
            found, cells = (np.asarray(x).flat[places].astype(DOUBLE) for x in (points, whole))
            # A quotient may have been rounded up to a whole number, and a cast may have overflowed.
            senses = _sense_of_rounding(name, found, cells) * (
                abs(np.nan_to_num(found) - cells) < 1
            )

            def operands() -> tuple[Value, Value]:
                everywhere = np.zeros(value.type[0])
                everywhere.flat[places] = found
                return value, self._tape.constant(everywhere)

            return Edges(senses, operands)

        self.looked_up(points, np.asarray(is_on_an_edge), edges)

    def looked_up(
        self,
        points: np.ndarray,
        is_on_an_edge: np.ndarray,
        edges: Callable[[np.ndarray], Edges],
        widths: Callable[[], ArrayLike] = lambda: 1,
    ) -> None:
        """Note a lookup, whose points on an edge stay in their cells only on one side of it.

        `edges` describes those at some flat positions. `widths` is as for `beyond_chance`.
        """
        is_tied = self.beyond_chance(points, is_on_an_edge, widths)
        if not is_on_an_edge.any():
            return
        places = np.flatnonzero(is_on_an_edge)
        sample = chance.sample(points).copy()
        lookup = _Lookup(self._tape.site, points.shape, sample, places, edges(places))
        counts = np.zeros(places.size, bool) if is_tied is None else np.ravel(is_tied)[places]
        if chance.is_possible(points.dtype) and not counts.all():
            for other in self._lookups:
                counts = counts | self._opposed(lookup, other)
            self._lookups.append(lookup)
        self._on_edges(lookup, counts)

    def _opposed(self, lookup: _Lookup, other: _Lookup) -> np.ndarray:
        """Return which points on edges an earlier lookup has put on the other side, and note it."""
        is_opposed = np.zeros(lookup.places.size, bool)
        _, mine, theirs = np.intersect1d(lookup.places, other.places, True, return_indices=True)
        if mine.size and other.shape == lookup.shape:
            with np.errstate(all="ignore"):
                orientation = chance.orientation(np, lookup.sample, other.sample)
            differ = lookup.edges.senses[mine] * other.edges.senses[theirs] * orientation < 0
            is_opposed[mine] = differ
            self._on_edges(other, np.isin(other.places, lookup.places[is_opposed]))
        return is_opposed

    def _on_edges(self, lookup: _Lookup, counts: np.ndarray) -> None:
        """Note as ties those of a lookup's points on edges that count."""
        if not counts.any() or (role := self._role(lookup.site)) is Role.REPORTS:
            return
        for sense in (1, -1):
            if (places := lookup.places[counts & (lookup.edges.senses == sense)]).size:
                among = np.zeros(lookup.shape, bool)
                among.flat[places] = True
                sample = sample_of(self._tape, *lookup.edges.operands(), among, sense)
                self._tie(Tie(lookup.site, role, sense, sample, uses=Uses(is_fixed=True)))

    def beyond_chance(
        self,
        points: np.ndarray,
        is_tied: np.ndarray,
        widths: Callable[[], ArrayLike] = lambda: 1,
        of_remainders: bool = False,
    ) -> np.ndarray | None:
        """Note a lookup, and return those of its points on an edge that count as ties, if any do.

        `widths` gives those of the cells of a `chance.sample` of the points. Remainders have
        accounts of their own, since their cells are mostly far wider than a table's.
        """
        count = np.count_nonzero(is_tied)
        if not chance.is_possible(points.dtype):
            return is_tied if count else None
        account = chance.account(points.size), of_remainders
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
            sample = sample_of(self._tape, values[0], values[1], is_tied, sense)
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
            sample = sample_of(self._tape, value, bound, among, -1, is_last)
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


def beyond_the_wrap(remainder: Any, divisor: Any, *, is_centred: bool) -> Any:
    """Return how far the dividend is above the nearest point at which its remainder wraps."""
    shifted = remainder + is_centred * divisor / 2
    return (shifted - divisor * (shifted / divisor).round()).astype(remainder.dtype)


def sums_of_a_step(y: Any, stages: Any, length: Any, of_stages: Any, of_entries: Any) -> Any:
    """Return a Runge-Kutta step's rows in an `Integration`. The first of `of_stages` is zero."""
    rows = length * (of_stages @ stages) + np.eye(3, 1) * y
    return ((rows.real + rows.imag / np.pi) @ of_entries).astype(DOUBLE)
