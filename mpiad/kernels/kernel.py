"""One kernel for one set of types, as compiled functions of flat lists of numbers and arrays."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from mpiad.errors import Site
from mpiad.kernels import generators
from mpiad.kernels.checks import PASSES_LEFT, UNLIMITED, PassLimit, with_checks
from mpiad.kernels.differentiate import slopes, twins
from mpiad.kernels.differentiate.flows import Memories, VariableActivity
from mpiad.kernels.differentiate.reversing import AdjointWriter, Storage
from mpiad.kernels.differentiate.shaking import Shaker
from mpiad.kernels.differentiate.ties import DecidingTies
from mpiad.kernels.form import (
    Advance,
    Block,
    KernelFunction,
    Let,
    MessageCall,
    SafetyCheck,
    Unknown,
    Var,
    results_of,
    walk,
)
from mpiad.kernels.outlining import KernelPart
from mpiad.kernels.read.building import leaves
from mpiad.kernels.read.frozen import FrozenGlobals
from mpiad.kernels.read.outline import Leaf, Outline, Pattern, read
from mpiad.kernels.write import writing
from mpiad.kernels.write.compiling import compiled
from mpiad.kernels.write.naming import Names
from mpiad.kernels.write.printing import Printed, printed
from mpiad.kernels.write.tidying import tidied
from mpiad.transform import Care

Values = Sequence[object]  # A number or an array for each of some parameters or results.


class Notes(NamedTuple):
    """What a derivative has met on its way."""

    is_tied: bool
    shortcut: Site | None  # A test that may have skipped work, or ended a solver.
    divisors: int  # The sum of the active divisors' exponents, if its care is pinned.
    outcomes: int  # A checksum of the sides that its kinks and tests took, if it is shaken.
    has_fitted: bool = True  # Whether the adjoint has stayed within its memory.


# From the values and the active ones' tangents to the results, their tangents and the notes.
CompiledTangent = Callable[[Values, Values], tuple[Values, Values, Notes]]


class CompiledAdjoint(NamedTuple):
    """An adjoint, with what it does to the kernel's parameters."""

    # It takes what makes the values, the active arrays' cotangents, those of the results, and the
    # limit in bytes. It returns the active numbers' cotangents and the notes.
    run: Callable[[Callable[[], Values], Values, Values, float], tuple[Values, Notes]]
    reads: list[bool]  # For each parameter, whether its contents matter.
    writes: list[bool]


class Kernel:
    """The translation of a kernel, or of a `KernelPart` of one, for one pattern of arguments.

    Its parameters are the leaves in order, and then the states of its random `generators`. Making
    one, or asking for a derivative, may raise `Unknown`.
    """

    def __init__(self, function: object, pattern: Pattern, flat: Sequence[Leaf]) -> None:
        if isinstance(function, KernelPart):  # Its arguments are just its parameters.
            parameters, body, results = function.function
            outline = Outline(
                list(parameters), [], [], body, tuple(results), False, FrozenGlobals()
            )
        else:
            outline = read(function, pattern, flat)
        self._function = KernelFunction(outline.parameters, outline.body, leaves(outline.result))
        parameters, body, results = self._function
        if any(isinstance(statement, MessageCall) for statement in walk(body)):
            raise Unknown("numba-mpi")
        self.name = getattr(function, "__name__", "kernel").strip("<>")
        self.result, self.generators = outline.result, outline.generators
        self._tables, self.frozen = outline.tables, outline.frozen
        self._is_fast = bool(getattr(function, "targetoptions", {}).get("fastmath"))
        self._sites: list[Site] = []  # Of the tests that the note `shortcut` can name.
        self._own = parameters[: len(parameters) - len(self._tables)]
        self._states = {
            statement.generator: parameters.index(statement.array)
            for statement in walk(body)
            if isinstance(statement, Advance)
        }

        overlapping: dict[int, list[Var]] = {}
        for x, leaf in zip(parameters, flat):
            overlapping.setdefault(leaf.memory, []).append(x)
        self._overlapping = list(overlapping.values())
        memories = self._memories = Memories(self._function, self._overlapping)
        self._active_leaves = [x for x, leaf in zip(parameters, flat) if leaf.is_active]
        activity = self._activity = VariableActivity(self._function, memories, self._active_leaves)
        self._given = [x for x in parameters if x in activity.active]
        self.writes = [memories.of(x) in memories.written for x in self._own]
        self.is_active = [x in activity.active for x in self._own]
        self.has_derivative = [x in activity.active for x in results]
        self.returns_array = [x.is_array for x in results]
        self.draws = bool(self._states)
        lets = (statement for statement in walk(body) if isinstance(statement, Let))
        self.has_tests = any(slopes.doubts(let, activity.varied, 0) for let in lets)
        self.epsilon = _coarsest_epsilon(self._function)

        self._names = Names(self._function)
        self._limit = PassLimit(body, memories)
        self.has_open_loops = bool(self._limit.open_loops)
        self.ties = DecidingTies(self._function, memories, activity, self._function_of)
        checked = with_checks(body, activity.varied)
        self._counted = self._counting(checked, results)
        self.adjoint, self.tangent = functools.cache(self._adjoint), functools.cache(self._tangent)

        # The forward sweep. The recorder puts the user's compiled kernel here, if that may serve.
        self.sweep: Callable[[Values], Values] = self.forward
        has_checks = self.has_open_loops or any(isinstance(x, SafetyCheck) for x in walk(checked))
        has_effects = outline.prints or self.draws
        self.original_may_sweep = not (has_checks or has_effects or self.ties.are_possible)

    @functools.cached_property
    def shaken(self) -> "Kernel":
        """This kernel with exaggerated rounding errors, whose forward sweep is its translation."""
        twin = copy.copy(self)
        shaker = Shaker(self._activity.varied, self._limit.open_loops)
        function = twin._function = self._function._replace(body=shaker.shaken(self._function.body))
        twin._is_fast = False  # Reassociation would fold away what rounding has dropped.
        twin._memories = Memories(function, self._overlapping)
        twin._activity = VariableActivity(function, twin._memories, self._active_leaves)
        twin._names = Names(function)
        checked = with_checks(function.body, twin._activity.varied)
        twin._counted = twin._counting(checked, function.results)
        twin.adjoint = functools.cache(lambda care: twin._adjoint(Care.SHAKEN))
        twin.tangent = functools.cache(lambda care: twin._tangent(Care.SHAKEN))
        twin.sweep = twin.forward
        return twin

    def prepare(self, is_reversed: bool) -> None:
        """Compile the derivative that is needed first."""
        if self._given:
            (self.adjoint if is_reversed else self.tangent)(Care.WATCHFUL)

    def forward(self, values: Values) -> Values:
        """Run the translation, which prints nothing and raises one of `FAILURES` at bad inputs."""
        return self._counted(values, self._limit.passes)[:-1]

    def allow_passes_at(self, values: Values, is_sure_to_end: bool) -> Values:
        """Run as `forward` does at the program's own inputs, and raise the limit on passes to fit.

        Unless the kernel `is_sure_to_end`, the present limit holds for this run too.
        """
        limit = UNLIMITED if is_sure_to_end else self._limit.passes
        *results, passes_left = self._counted(values, limit)
        self._limit.allow(limit - passes_left)
        return results

    def printed(self, care: Care) -> Printed:
        adjoint = self._reversed(care, Storage.PRINTED)
        return printed(
            self._function, self._names, self._memories, self._activity, adjoint, self._tables
        )

    def _compiled(self, source: str, more: Sequence[types.Type]) -> Callable[..., tuple[Any, ...]]:
        """Compile a function of the kernel's parameters, its tables, and `more`."""
        given = *(x.type for x in self._function.parameters), *more
        entry = compiled(str(tidied(source, self._names)), given, self._is_fast)
        return generators.drawing(entry, self._states)

    def _counting(self, body: Block, results: Values) -> Callable[[Values, int], tuple[Any, ...]]:
        """Compile a body as a function that also takes and returns the passes that are left."""
        parameters = [*self._function.parameters, PASSES_LEFT]
        lines = writing.lines(self._limit.imposed_on(body))
        source = writing.definition("forward", parameters, lines, [*results, PASSES_LEFT])
        entry = self._compiled(source, [types.int64])
        return lambda values, passes: entry(*values, *self._tables, passes)

    def _function_of(self, body: Block, results: Values) -> Callable[[Values], tuple[Any, ...]]:
        run = self._counting(body, results)
        return lambda values: run(values, self._limit.passes)[:-1]

    def _spare_twins(self) -> list[np.ndarray]:
        """Derivatives for the global arrays that may take the place of active ones."""
        pairs = zip(self._function.parameters[len(self._own) :], self._tables)
        return [
            np.zeros(table.shape, twins.twin(x, "").dtype) for x, table in pairs if x in self._given
        ]

    def _notes(
        self, is_tied: bool, shortcut: int, divisors: int, outcomes: int, has_fitted: bool = True
    ) -> Notes:
        site = self._sites[shortcut - 1] if shortcut else self._activity.exit
        return Notes(is_tied, site, divisors, outcomes, has_fitted)

    def _reversed(self, care: Care, storage: Storage) -> AdjointWriter:
        known = self._function, self._memories, self._activity, self._given
        return AdjointWriter("adjoint", *known, care, self._sites, storage)

    def _adjoint(self, care: Care) -> CompiledAdjoint:
        """The adjoint needs no limit on passes, since it runs only where the forward sweep has."""
        more = [twins.twin(x, "").type for x in self._given if x.is_array]
        for result in self._function.results:
            if result in self._activity.active:
                seed = twins.twin(result, "").type
                more.append(seed.copy(layout="C") if result.is_array else seed)
        more.append(types.float64)
        adjoint = self._reversed(care, Storage.LIMITED)
        entry = self._compiled(adjoint.source, more)
        in_segments = functools.cache(
            lambda: self._compiled(self._reversed(care, Storage.SEGMENTS).source, more)
        )
        count = len(Notes._fields)

        def run(
            values: Callable[[], Values], bars: Values, seeds: Values, limit: float
        ) -> tuple[Values, Notes]:
            others = *self._tables, *bars, *self._spare_twins(), *seeds, limit
            found = entry(*values(), *others)
            # It has given up in its forward sweep, so the cotangents are as they were.
            if not self._notes(*found[:count]).has_fitted:
                found = in_segments()(*values(), *others)
            return found[count:], self._notes(*found[:count])

        reads = [x in adjoint.reads for x in self._own]
        writes = [self._memories.of(x) in adjoint.writes for x in self._own]
        return CompiledAdjoint(run, reads, writes)

    def _tangent(self, care: Care) -> CompiledTangent:
        limited = self._function._replace(body=self._limit.imposed_on(self._function.body))
        source = twins.tangent("tangent", limited, self._activity, self._given, care, self._sites)
        entry = self._compiled(
            source, [*(twins.twin(x, "").type for x in self._given), types.int64]
        )
        count = len(self.has_derivative)

        def run(values: Values, dots: Values) -> tuple[Values, Values, Notes]:
            others = *self._tables, *dots, *self._spare_twins(), self._limit.passes
            is_tied, shortcut, divisors, outcomes, *found = entry(*values, *others)
            return found[:count], found[count:], self._notes(is_tied, shortcut, divisors, outcomes)

        return run


def _coarsest_epsilon(function: KernelFunction) -> float:
    computed = (x for statement in walk(function.body) for x in results_of(statement))
    variables = *function.parameters, *computed
    dtypes: set[np.dtype] = {x.dtype if x.is_inexact else np.dtype(float) for x in variables}
    return max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0.0)
