"""The probe: a second, forward-only program from a recording's tape.

It follows the recorded path and gives the operands of the comparisons that are in doubt. `Doubts`
chooses those from the log, and makes the `Probe` once the ranks have linked their tapes. A probe
has only a sample of an array's ties, and makes variants of itself where that is not enough.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpiad.capture.decisions.algebra import Definitions
from mpiad.capture.decisions.brackets import loop_of_bracket
from mpiad.capture.decisions.log import Decisions, Source, Test, Tie
from mpiad.capture.decisions.samples import ROVING, ArraySample
from mpiad.capture.decisions.starts import is_only_a_start
from mpiad.capture.decisions.statements import Role
from mpiad.capture.decisions.variants import Change, Variants
from mpiad.errors import Site
from mpiad.execute import Chain
from mpiad.trace.stretches import DOUBLE, Stretch
from mpiad.trace.tape import Node, Op, Value
from mpiad.typing import Array, TapeNumber

_NEAR = 0.03  # A margin is close if it is this small, relative to its line's largest.
_SHORTEST_SEARCH = 4  # In close tests.
_HALVINGS = 8  # So many margins in a row that halve show a bisection.


class Series(NamedTuple):
    """The tests of one line, in order."""

    site: Site
    positions: np.ndarray  # Among all tests.
    entries: slice  # In a probe's operands.
    is_bisection: bool  # Whether they narrow a bracket.
    is_a_root: bool  # Whether what they test is sure to be no squared norm.


class Steps(NamedTuple):
    """Where a probe gives the steps of an `Integration`, which has the other fields."""

    site: Site
    rtol: float
    atol: float
    are_entries: bool
    places: np.ndarray  # In the first row of its operands, by step, row and sum.


class TiedEntries(NamedTuple):
    """The tied entries, which come first in a probe's operands. Each array has an item for each."""

    sites: list[Site]  # The different ones.
    lines: np.ndarray  # The places in those.
    sense: np.ndarray
    is_roving: np.ndarray  # Whether it is another entry in each run: the one that breaks most.
    ends_loop: np.ndarray
    is_tolerance: np.ndarray
    is_of_two_variables: np.ndarray
    is_of_a_nan: np.ndarray
    is_of_a_remainder: np.ndarray
    can_be_redecided: np.ndarray
    is_only_counted: np.ndarray  # A mask that neither selects nor indexes, as for an accuracy.

    def first(self, flags: np.ndarray) -> Site | None:
        """Return the line of the first entry that is flagged."""
        return self.sites[self.lines[flags.argmax()]] if flags.any() else None

    def where(self, flags: np.ndarray) -> set[Site]:
        """Return the lines of all entries that are flagged."""
        return {self.sites[line] for line in np.unique(self.lines[flags])}

    def on(self, sites: Container[Site]) -> np.ndarray:
        """Return which entries are on these lines."""
        return np.array([site in sites for site in self.sites], bool)[self.lines]


class Doubts:
    """The decisions that are worth a probe.

    Made before the ranks link their tapes, since it adds results to nodes. `roots` has the
    recorded function and its arguments.
    """

    def __init__(
        self, decisions: Decisions, nodes: Sequence[Node], roots: Sequence[object]
    ) -> None:
        self._definitions = Definitions(nodes)
        self._roots = roots
        self._switch = decisions.masks.switch  # The probe makes masks anew, as the program would.
        self._stacks = decisions.stacks
        self._loops: dict[Site, list[Test]] = {}
        self._searches: dict[Site, list[Test]] = {}
        for (site, role), tests in decisions.series.items():
            if role is Role.ENDS_LOOP and (kept := _of_a_solver(tests)):
                self._loops[site] = kept
            elif role is not Role.ENDS_LOOP and (loop_of_bracket(site) or _is_a_search(tests)):
                self._searches[site] = tests
        self._ties = [
            tie for tie in decisions.ties if not (tie.is_tolerance and tie.site in self._loops)
        ]
        tests = self._tests() + [t.operands for t in self._ties if isinstance(t.operands, Test)]
        sources = [source for test in tests for source in test.sources]
        tested = [source for source in decisions.tested or () if source is not None]
        self._places = _places([source for source in sources if source is not None] + tested)
        self._tested = list(dict.fromkeys(self._places[source][0] for source in tested))
        self._integrations = decisions.integrations

    def drop_passive(self) -> list[Value]:
        """Drop passive doubts, ties that hold everywhere, and searches that only find a start.

        Return the values that the probe has to compute.
        """

        def is_active(operands: Test | ArraySample) -> bool:
            return any(value.is_active for value in self._values(operands))

        self._ties = [
            tie for tie in self._ties if is_active(tie.operands) and not self._is_an_identity(tie)
        ]
        self._loops, self._searches = (
            {site: tests for site, tests in kind.items() if any(map(is_active, tests))}
            for kind in (self._loops, self._searches)
        )
        self._searches = {
            site: tests for site, tests in self._searches.items() if not self._finds_a_start(site)
        }
        self._integrations = [
            each._replace(steps=steps)
            for each in self._integrations
            if (steps := [step for step in each.steps if step.is_active])
        ]
        values = [value for each in self._operands(self._ties) for value in self._values(each)]
        values += [step for each in self._integrations for step in each.steps]
        return list(dict.fromkeys(value for value in values if value.is_active))

    def for_variants(self) -> list[Value] | None:
        """Return what the probe's variants compute besides, or None if this rank needs none."""
        wraps = [tie.wrap.remainder for tie in self._ties if tie.wrap]
        if not (wraps or any(map(_partial_sample, self._ties))):
            return None
        return [value for value in self._tested if value.is_active and wraps]

    def kinds(self) -> tuple[bool, bool]:
        """Return whether this rank has ties, and whether it has loops."""
        return bool(self._ties), bool(self._loops or self._searches or self._integrations)

    def probe(
        self, chain: Chain, constants: list[Value], outputs: list[Value], variants: Variants | None
    ) -> "Probe":
        """Make the probe, whose chain takes the `constants` and first gives these `outputs`."""
        probe = self._probe(self._ties, chain, constants, outputs)
        if variants:
            probe.with_all = partial(self._with_all, variants, outputs)
            probe.wrapped = partial(self._wrapped, variants)
        return probe

    def _with_all(self, variants: Variants, outputs: list[Value], sites: set[Site]) -> "Probe":
        wholes: dict[Value, ArraySample] = {}
        ties = list(self._ties)
        for number, tie in enumerate(ties):
            if tie.site in sites and (sample := _partial_sample(tie)):
                wholes[sample.rows] = whole = sample.whole()
                ties[number] = replace(tie, operands=whole)
        changes: dict[Value, Change] = {v: partial(_sampling, x) for v, x in wholes.items()}
        changed = [wholes[value].rows if value in wholes else value for value in outputs]
        return self._probe(ties, *variants.chain(changes, outputs), changed)

    def _wrapped(self, variants: Variants, site: Site | None) -> "Probe":
        wraps = (tie.wrap for tie in self._ties if tie.wrap and tie.site == site)
        changes: dict[Value, Change] = {v: partial(_jumping, jumps) for v, jumps in wraps}
        outputs = list(dict.fromkeys([*(self.for_variants() or ()), *variants.sent()]))
        return self._probe([], *variants.chain(changes, outputs), [])

    def _probe(
        self, ties: list[Tie], chain: Chain, constants: list[Value], outputs: list[Value]
    ) -> "Probe":
        sizes = [np.prod(value.type[0], dtype=int) for value in outputs]
        starts = dict(zip(outputs, np.cumsum([0, *sizes])))
        operands = self._operands(ties)
        ends = np.cumsum(list(map(_entries, operands)), dtype=int).tolist()
        recorded: np.ndarray = np.full((2, ends[-1] if ends else 0), np.nan)
        index: np.ndarray = np.full(recorded.shape, -1)
        samples: dict[int, slice] = {}
        numbers = {value: number for number, value in enumerate(constants)}
        for each, end in zip(operands, ends):
            if isinstance(each, Test):
                recorded[:, end - 1] = each.a, each.b
                for row, source in enumerate(each.sources):
                    value, offset = self._places[source] if source else (None, 0)
                    if value in starts:
                        index[row, end - 1] = starts[value] + offset
            else:
                start, count = starts[each.rows], _entries(each)
                index[:, end - count : end] = start + count + np.arange(2 * count).reshape(2, -1)
                if not each.is_whole:
                    samples[numbers[each.positions]] = slice(start, start + count - 1)
        entries = _tabulated(ties)
        start = len(entries.lines)
        loops: list[Series] = []
        searches: list[Series] = []
        for series, by_site in ((loops, self._loops), (searches, self._searches)):
            for site, tests in by_site.items():
                columns = slice(start, start + len(tests))
                kinds = bool(loop_of_bracket(site)), all(map(self._tests_a_root, tests))
                series.append(Series(site, _positions(tests), columns, *kinds))
                start = columns.stop
        integrations: list[Steps] = []
        for site, rtol, atol, are_entries, steps in self._integrations if outputs else ():
            sums = np.arange(math.prod(shape := steps[0].type[0])).reshape(shape)
            places = np.array([starts[step] + sums for step in steps])
            own = index.shape[1] + np.arange(places.size).reshape(places.shape)
            integrations.append(Steps(site, rtol, atol, are_entries, own))
            index = np.hstack([index, [places.ravel()] * 2])
        more = np.full((2, index.shape[1] - recorded.shape[1]), np.nan)
        return Probe(
            chain=chain,
            ties=entries,
            loops=loops,
            searches=searches,
            integrations=integrations,
            recorded=np.hstack([recorded, more]),
            constants=[np.asarray(value is self._switch or value.data) for value in constants],
            index=index,
            samples=samples,
            watched=len(outputs),
            lost=[number for number, value in enumerate(constants) if value.loss],
        )

    def _is_an_identity(self, tie: Tie) -> bool:
        """Return whether the tied numbers differ by the same amount at any arguments."""
        if not isinstance(tie.operands, Test):
            return False
        a, b = (source and self._places[source][0] for source in tie.operands.sources)
        # The entries of one row are different numbers.
        return not any(x and x.type[0] for x in (a, b)) and self._definitions.cancel(a, b)

    def _tests_a_root(self, test: Test) -> bool:
        residual = test.sources[0] and self._places[test.sources[0]][0]
        return not (residual and residual.is_active) or self._definitions.is_a_root(residual)

    def _finds_a_start(self, site: Site) -> bool:
        if not (lines := loop_of_bracket(site)) or site not in self._stacks:
            return False
        end = self._searches[site][-1].position
        solvers = [s for s, tests in self._loops.items() if tests[-1].position > end]
        solvers = [s for s in solvers if s.file != site.file or s.line not in lines]
        return is_only_a_start(site, lines, self._stacks[site], solvers, self._roots)

    def _tests(self) -> list[Test]:
        series = (*self._loops.values(), *self._searches.values())
        return [test for tests in series for test in tests]

    def _operands(self, ties: list[Tie]) -> list[Test | ArraySample]:
        return [*(tie.operands for tie in ties), *self._tests()]

    def _values(self, operands: Test | ArraySample) -> list[Value]:
        if isinstance(operands, ArraySample):
            return [operands.rows]
        return [self._places[source][0] for source in operands.sources if source is not None]


@dataclass(eq=False)
class Probe:
    """The program that computes the compared operands along the recorded path.

    Operands come as two rows, with a column for each entry of a tie, then for each test, and then
    for each number of an ODE solver's steps. The chain's first `watched` results are joined into
    one row, and its others are the function's outputs.
    """

    chain: Chain
    ties: TiedEntries
    loops: list[Series]
    searches: list[Series]
    integrations: list[Steps]
    recorded: np.ndarray  # The operands that the recording saw, or NaN for entries of arrays.
    constants: list[np.ndarray]  # The chain's inputs after the leaves.
    index: np.ndarray  # Each operand's place in the joined results, or -1 if it is passive.
    samples: dict[int, slice]  # For the constants that are positions, their place there.
    watched: int
    lost: list[int]  # The constants that change with the arguments in a way that is unknown.
    has_ties: bool = False  # On any rank.
    has_loops: bool = False  # On any rank.
    # A step at which one run is likely to clear all loops, if the last check has found one.
    clearing_step: float | None = None
    # Its variants, unless this rank's would be the probe itself. The first has all tied entries of
    # some lines. In the second the tied remainders of a line wrap around, and the outputs are what
    # later decisions have tested and messages have taken.
    with_all: Callable[[set[Site]], "Probe"] | None = None
    wrapped: Callable[[Site | None], "Probe"] | None = None
    _forward: Callable[..., list[Array]] | None = field(default=None, init=False)

    def join(self, given: int, budget: float) -> None:
        """Join the chain's blocks into array tapes. Its constants follow so many inputs."""
        changing = {*self.lost, *self.samples}
        constants = {given + n: x for n, x in enumerate(self.constants) if n not in changing}
        self.chain.join(constants, budget)
        self._forward = None

    def compiled(self) -> Callable[..., tuple[np.ndarray, list[Array]]]:
        """Return the function `(tape, leaves, drift) -> operands, outputs`.

        Lost values move by about `drift` times their size. The first run chooses the entries of
        arrays that later ones give.
        """
        forward = self._forward = self._forward or self.chain.forward()

        def operands(
            tape: TapeNumber, leaves: list[Array], drift: float = 0
        ) -> tuple[np.ndarray, list[Array]]:
            constants = list(self.constants)
            for number in self.lost if drift else ():
                x = constants[number]
                weights = np.random.default_rng(number).uniform(0.5, 1.5, x.shape)
                change = drift * weights * np.where(x == 0, 1, -x)
                constants[number] = np.asarray(x + change, x.dtype)
            found = forward(tape, [*leaves, *constants])
            return self.operands_in(found[: self.watched]), found[self.watched :]

        return operands

    def operands_in(self, watched: Sequence[Array]) -> np.ndarray:
        """Return the operands in the chain's first results, and keep the entries that it chose."""
        results = np.concatenate([*map(np.ravel, watched), [np.nan]])
        for number, positions in self.samples.items():
            self.constants[number] = np.append(results[positions], ROVING).astype(np.int64)
        return np.where(self.index < 0, self.recorded, results[self.index])


def _positions(tests: list[Test]) -> np.ndarray:
    return np.array([test.position for test in tests])


def _entries(operands: Test | ArraySample) -> int:
    return 1 if isinstance(operands, Test) else operands.rows.type[0][1]


def _partial_sample(tie: Tie) -> ArraySample | None:
    """Return the sample of a tie that lacks entries whose sides may conflict, if it has one."""
    is_hard = not (tie.is_tolerance or (tie.uses and tie.uses.can_be_redecided))
    sample = tie.operands
    return sample if is_hard and isinstance(sample, ArraySample) and not sample.is_whole else None


def _sampling(sample: ArraySample, node: Node) -> list[Node]:
    node.inputs, node.outputs = [*node.inputs[:-1], sample.positions], [sample.rows]
    return [node]


def _jumping(jumps: np.ndarray, node: Node) -> list[Node]:
    (remainder,) = node.outputs
    added = Value(remainder.type, np.asarray(jumps, remainder.type[1]))
    total = Node(Op(jnp.add), [remainder, added], [Value(remainder.type)], node.site)
    total.is_active = total.outputs[0].is_active = True
    return [node, total]


def _tabulated(ties: list[Tie]) -> TiedEntries:
    def flags(tie: Tie) -> tuple[bool, ...]:
        uses = tie.uses
        of_mask = (
            (uses.can_be_redecided, not (uses.selects or uses.indexes)) if uses else (False, False)
        )
        kind = tie.is_tolerance, tie.is_of_two_variables, tie.is_of_a_nan, bool(tie.wrap)
        return tie.role is Role.ENDS_LOOP, *kind, *of_mask

    counts = np.array([_entries(tie.operands) for tie in ties], int)
    columns = np.array(list(map(flags, ties)), bool).reshape(-1, 7).repeat(counts, axis=0).T
    numbers: dict[Site, int] = {}
    lines = np.array([numbers.setdefault(tie.site, len(numbers)) for tie in ties], int)
    is_roving = np.zeros(counts.sum(), bool)
    samples = (tie.operands for tie in ties)
    is_roving[counts.cumsum() - 1] = [
        isinstance(x, ArraySample) and not x.is_whole for x in samples
    ]
    senses = np.repeat([tie.sense for tie in ties], counts)
    return TiedEntries(list(numbers), lines.repeat(counts), senses, is_roving, *columns)


def _places(sources: Sequence[Source]) -> dict[Source, tuple[Value, int]]:
    """Return, for each source, a value and a position in it. A stretch's slots come as one row."""
    places: dict[Source, tuple[Value, int]] = {}
    slots = defaultdict[Stretch, list[int]](list)
    for source in dict.fromkeys(sources):
        if isinstance(source, Value):
            places[source] = source, 0
        elif source and source[0].is_flat:
            slots[source[0]].append(source[1])
        elif source:
            places[source] = source[0].value(source[1], DOUBLE), 0
    for stretch, wanted in slots.items():
        row = stretch.row(wanted)
        places |= {(stretch, slot): (row, position) for position, slot in enumerate(wanted)}
    return places


def _of_a_solver(tests: list[Test]) -> list[Test]:
    """Return the tests as residual and tolerance, if one found the residual small enough."""
    first, last = tests[0].sources, tests[-1]
    if first[0] is None or (first[1] is not None and last.a > last.b):
        tests = [test._replace(a=test.b, b=test.a, sources=test.sources[::-1]) for test in tests]
    is_met = [0 <= test.a < test.b for test in tests]
    runs_until_large = is_met[0] and not is_met[-1]  # As `while t < end` does.
    only_selects = all(test.uses and test.uses.can_be_redecided for test in tests)
    return tests if any(is_met) and not runs_until_large and not only_selects else []


def _is_a_search(tests: list[Test]) -> bool:
    """Return whether some of the tests close in on a point."""
    margins = np.array([test.a - test.b for test in tests])
    is_near = np.abs(margins) <= _NEAR * np.abs(margins).max()
    return closes_in(margins, is_near | keep_halving(margins, np.ones(len(tests))))


def keep_halving(margins: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return which tests are in a run whose margins at least halve while their slopes stay.

    That shows a bisection that ends before it comes close.
    """
    if len(margins) < _HALVINGS:
        return np.zeros(len(margins), bool)
    scaled = sliding_window_view(np.abs(margins), _HALVINGS) * 2.0 ** np.arange(_HALVINGS)
    slopes = sliding_window_view(slopes, _HALVINGS)
    starts = (scaled[:, 3:].max(1) < 3 * scaled[:, :3].max(1)) & (3 * slopes.min(1) > slopes.max(1))
    return np.asarray(np.convolve(starts, np.ones(_HALVINGS)) > 0)


def closes_in(margins: np.ndarray, is_close: np.ndarray) -> bool:
    """Return whether several close tests in a row behave as those of a bisection do.

    They go this way and that, or each halves the margin.
    """
    edges = np.flatnonzero(np.diff(is_close, prepend=False, append=False)).reshape(-1, 2)
    for start, end in edges[edges[:, 1] - edges[:, 0] >= _SHORTEST_SEARCH]:
        run = margins[start:end]
        with np.errstate(all="ignore"):
            halvings = np.abs(run[1:] / run[:-1] - 0.5) < 0.1
        if np.count_nonzero(np.diff(run > 0)) >= 2 or halvings.sum() >= _SHORTEST_SEARCH - 1:
            return True
    return False
