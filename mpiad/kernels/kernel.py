"""One kernel for one set of types, as functions of flat lists of numbers and arrays."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from mpiad.errors import Site
from mpiad.kernels.differentiate import twins
from mpiad.kernels.differentiate.flows import Activity, Memories
from mpiad.kernels.differentiate.reversing import Adjoint, Storage
from mpiad.kernels.differentiate.ties import Ties, with_checks
from mpiad.kernels.form import (
    Block,
    Effect,
    Function,
    Message,
    Store,
    Unknown,
    Var,
    results_of,
    sliced,
    walk,
)
from mpiad.kernels.outlining import Part, outlined
from mpiad.kernels.read.arrays import stored
from mpiad.kernels.read.building import leaves, like
from mpiad.kernels.read.reading import Reader
from mpiad.kernels.write import writing
from mpiad.kernels.write.compiling import compiled
from mpiad.kernels.write.naming import Names
from mpiad.kernels.write.printing import Printed, printed
from mpiad.kernels.write.tidying import tidied
from mpiad.transform import Care


class Leaf(NamedTuple):
    """It stands for a number or an array among the arguments."""

    type: Any  # numba's.
    memory: int  # The same for arrays that overlap.
    is_active: bool


class Instance(NamedTuple):
    """It stands for that of a jitclass."""

    type: Any
    fields: tuple[Any, ...]


class Notes(NamedTuple):
    """What a derivative has met."""

    is_tied: bool
    shortcut: Site | None  # A test that may have skipped work, or ended a solver.
    has_fitted: bool = True


class Outline(NamedTuple):
    """A call that has been read.

    Its parameters are the leaves, and then the global arrays in `tables`.
    """

    parameters: list[Var]
    tables: list[np.ndarray]
    body: Block
    result: Any


@global_compiler_lock  # type: ignore[untyped-decorator]
def read(function: Any, args: Any, kwargs: Any, flat: Sequence[Leaf]) -> Outline:
    """The arguments, and the pairs of keywords and arguments, have `...` for each leaf."""
    reader, given = Reader(), list[Var]()
    builder = reader.builder

    def entered(thing: Any, name: str) -> Any:
        if thing is ...:
            leaf = flat[len(given)]
            given.append(x := builder.variable(leaf.type, name))
            builder.owners[x] = leaf.memory
            return x
        if isinstance(thing, Instance):
            fields = zip(thing.type.struct, thing.fields)
            return SimpleNamespace(
                __numba__=thing.type, **{own: entered(x, own) for own, x in fields}
            )
        if isinstance(thing, tuple):
            return like(thing, map(entered, thing, getattr(thing, "_fields", [name] * len(thing))))
        return thing

    try:
        positional = list(map(entered, args, _names(function, len(args))))
        result = stored(
            builder,
            reader.call(function, *positional, **{key: entered(x, key) for key, x in kwargs}),
        )
        body = sliced(
            builder.block,
            set(_results(result)),
            lambda statement: isinstance(statement, Store | Effect),
        )
    except Unknown as error:
        raise Unknown(str(error), builder.site) from None
    except Exception as error:
        # What is read was written for numba, and may ask anything of the reader.
        raise Unknown(
            "a call or an attribute in a form that has no translation", builder.site
        ) from error
    outside = reader.outside.values()
    return Outline(
        [*given, *(x for x, _ in outside)], [table for _, table in outside], body, result
    )


def _names(function: Any, count: int) -> list[str]:
    """Of its first parameters."""
    python = getattr(getattr(function, "_dispatcher", function), "py_func", None)
    return [*(inspect.signature(python).parameters if python else ()), *["x"] * count][:count]


def in_parts(outline: Outline) -> Outline:
    """For a kernel that has messages."""
    return outline._replace(
        body=outlined(Function(outline.parameters, outline.body, leaves(outline.result)))
    )


class Kernel:
    """Its parameters are the leaves in order.

    Making one, or asking for a derivative, may raise `Unknown`.
    """

    def __init__(self, function: Any, args: Any, kwargs: Any, flat: Sequence[Leaf]) -> None:
        """The function may be a `Part`, whose arguments are just its parameters.

        The rest is as for `read`.
        """
        if isinstance(function, Part):
            self._function, self._tables, self.result = function.function, [], None
        else:
            outline = read(function, args, kwargs, flat)
            self._function = Function(outline.parameters, outline.body, leaves(outline.result))
            self._tables, self.result = outline.tables, outline.result
        parameters, body, results = self._function
        if any(isinstance(statement, Message) for statement in walk(body)):
            raise Unknown("numba-mpi")
        self.name = getattr(function, "__name__", "kernel").strip("<>")
        self._is_fast = bool(getattr(function, "targetoptions", {}).get("fastmath"))
        self._count, self._sites, given = len(flat), list[Site](), list(zip(parameters, flat))
        groups = (
            [x for x, leaf in given if leaf.memory == memory]
            for memory in {leaf.memory for leaf in flat}
        )
        memories = self._memories = Memories(self._function, groups)
        self.writes = [memories.of(x) in memories.written for x, _ in given]
        self._activity = Activity(
            self._function, memories, [x for x, leaf in given if leaf.is_active]
        )
        self._given = [x for x in parameters if x in self._activity.active]
        self.ties = Ties(self._function, memories, self._activity, self._tables)
        self.is_active = [x in self._activity.active for x, _ in given]
        self.has_derivative = [x in self._activity.active for x in results]
        self.returns_array = [x.is_array for x in results]
        computed = [*parameters, *(x for statement in walk(body) for x in results_of(statement))]
        self.epsilon = (
            max(float(np.finfo(x.dtype if x.is_inexact else float).eps) for x in computed)
            if computed
            else 0.0
        )
        self._names = Names(self._function)
        lines = writing.lines(with_checks(body, self._activity.varied))
        self._forward = self._compiled(
            writing.definition("forward", parameters, lines, results), []
        )
        self.adjoint, self.tangent = functools.cache(self._adjoint), functools.cache(self._tangent)

    def prepare(self, is_reversed: bool) -> None:
        """Compile the derivative that is needed first."""
        if self._given:
            (self.adjoint if is_reversed else self.tangent)(Care.WATCHFUL)

    def forward(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return self._forward(*values, *self._tables)  # type: ignore[no-any-return]

    def printed(self, care: Care) -> Printed:
        adjoint = self._reversed(care, Storage.PRINTED)
        return printed(
            self._function, self._names, self._memories, self._activity, adjoint, self._tables
        )

    def _compiled(self, source: str, more: Sequence[Any]) -> Callable[..., Any]:
        types = *(x.type for x in self._function.parameters), *more
        return compiled(str(tidied(source, self._names)), types, self._is_fast)

    def _spare(self) -> list[np.ndarray]:
        """Derivatives for the global arrays that may take the place of active ones."""
        pairs = zip(self._function.parameters[self._count :], self._tables)
        return [
            np.zeros(table.shape, twins.twin(x, "").dtype) for x, table in pairs if x in self._given
        ]

    def _notes(self, is_tied: bool, shortcut: int, has_fitted: bool = True) -> Notes:
        return Notes(
            is_tied, self._sites[shortcut - 1] if shortcut else self._activity.exit, has_fitted
        )

    def _reversed(self, care: Care, storage: Storage) -> Adjoint:
        known = self._function, self._memories, self._activity, self._given
        return Adjoint("adjoint", *known, care, self._sites, storage)

    def _adjoint(self, care: Care) -> "Reverse":
        function, given, adjoint = (
            self._function,
            self._given,
            self._reversed(care, Storage.LIMITED),
        )
        bars = [twins.twin(x, "").type for x in given if x.is_array]
        seeds = [
            twins.twin(x, "").type for x, flag in zip(function.results, self.has_derivative) if flag
        ]
        seeds = [
            type.copy(layout="C") if isinstance(type, numba.types.Array) else type for type in seeds
        ]
        entry = self._compiled(adjoint.source, types := [*bars, *seeds, numba.float64])
        in_segments = functools.cache(
            lambda: self._compiled(self._reversed(care, Storage.SEGMENTS).source, types)
        )

        def run(
            values: Callable[[], Sequence[Any]],
            bars: Sequence[Any],
            seeds: Sequence[Any],
            limit: float,
        ) -> Any:
            others = *self._tables, *bars, *self._spare(), *seeds, limit
            is_tied, shortcut, has_fitted, *numbers = entry(*values(), *others)
            # It has given up in its forward sweep, so the cotangents are as they were.
            if not has_fitted:
                is_tied, shortcut, has_fitted, *numbers = in_segments()(*values(), *others)
            return numbers, self._notes(is_tied, shortcut, has_fitted)

        own = function.parameters[: self._count]
        writes = [self._memories.of(x) in adjoint.writes for x in own]
        return Reverse(run, [x in adjoint.reads for x in own], writes)

    def _tangent(self, care: Care) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """From the values and the active ones' tangents to the results, their tangents and the
        notes.
        """
        source = twins.tangent(
            "tangent", self._function, self._activity, self._given, care, self._sites
        )
        entry, count = (
            self._compiled(source, [twins.twin(x, "").type for x in self._given]),
            len(self.has_derivative),
        )

        def run(values: Sequence[Any], dots: Sequence[Any]) -> Any:
            is_tied, shortcut, *found = entry(*values, *self._tables, *dots, *self._spare())
            return found[:count], found[count:], self._notes(is_tied, shortcut)

        return run


class Reverse(NamedTuple):
    # From what makes the values, the active arrays' cotangents, those of the results, and the limit
    # in bytes, to the active numbers' cotangents and the notes.
    run: Callable[
        [Callable[[], Sequence[Any]], Sequence[Any], Sequence[Any], float], tuple[list[Any], Notes]
    ]
    reads: list[bool]  # For each parameter, whether its contents matter.
    writes: list[bool]


def _results(value: Any) -> Iterator[Var]:
    if isinstance(value, tuple):
        for item in value:
            yield from _results(item)
    elif value is not None and not isinstance(value, Var):
        raise Unknown(f"a {type(value).__name__} as its result")
    else:
        yield from leaves(value)
