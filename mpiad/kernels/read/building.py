"""Making the statements of a form, with numba's types.

While a kernel is read, a *value* is a `Var`, a tuple of values, or any other object, which is then
known at compile time. `Names` has the value of each of a function's variables.
"""

import functools
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numba.core import errors, types
from numba.core.registry import cpu_target

from mpiad.errors import Site
from mpiad.kernels.form import (
    REQUEST,
    Advance,
    Block,
    Carry,
    ElementStore,
    KernelBranch,
    KernelLoop,
    Kind,
    Let,
    Merge,
    MessageCall,
    SafetyCheck,
    SideEffect,
    Unknown,
    Var,
)
from mpiad.kernels.generators import STATE_TYPE

Names = dict[str, Any]

UNSET = object()  # A variable that has no value yet.
MIXED = object()  # One whose values have no common type, which is no fault unless it is read.
_MOST_STATEMENTS = 50_000


def _literal(x: float) -> str:
    if math.isfinite(x):
        return repr(x)
    if math.isnan(x):
        return "np.nan"
    return "np.inf" if x > 0 else "-np.inf"


def constant(number: Any) -> Var:
    """A number of Python's or NumPy's, as a variable whose name is its text."""
    plain = number.item() if isinstance(number, np.generic) else number
    if isinstance(plain, complex):
        name = f"complex({_literal(plain.real)}, {_literal(plain.imag)})"
    else:
        name = _literal(plain)
    type = numba.typeof(number)
    if type != numba.typeof(plain):
        name = f"np.{number.dtype.name}({name})"
    return Var(f"({name})" if name.startswith("-") else name, type, plain)


ZERO, ONE, FALSE, TRUE = map(constant, (0, 1, False, True))


def spelled(dtype: np.dtype) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}"


@functools.lru_cache(maxsize=4096)
def result_type(function: object, *operands: types.Type, **named: types.Type) -> types.Type:
    """The type that numba gives a call. If it has none, this raises `Unknown`."""
    context = cpu_target.typing_context
    context.refresh()
    try:
        signature = context.resolve_function_type(
            context.resolve_value_type(function), operands, named
        )
    except (errors.NumbaError, ValueError):
        signature = None
    if signature is None:
        raise Unknown(
            f"{getattr(function, '__name__', function)} of {', '.join(map(str, operands))}"
        )
    return types.unliteral(signature.return_type)


def common_type(*given: types.Type) -> types.Type | None:
    return cpu_target.typing_context.unify_types(*given)


def like(items: tuple[object, ...], parts: Iterable[object]) -> tuple[Any, ...]:
    """A tuple of the same class as `items`, which may have names."""
    return getattr(items, "_make", tuple)(parts)


def leaves(value: object) -> list[Var]:
    """The variables in a value."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value] if isinstance(value, Var) else []


class FormBuilder:
    """Appends statements to `block`, which is the innermost one that is being read."""

    def __init__(self) -> None:
        self.block: Block = []
        self.site = Site("", 0)
        self.hint = "t"  # What new variables are named after.
        # Arrays with different owners share no memory. Some have none.
        self.owners: dict[Var, object] = {}
        self.shapes: dict[Var, tuple[Var, ...]] = {}
        self.written: list[object] = []  # The owner of each store's array.
        self.stand_ins: set[object] = set()  # The owners of copies that take the place of views.
        self.states: dict[str, Var] = {}  # Of the random generators that are drawn from.
        self.is_parallel = False  # Whether numba may run the present statement on several threads.
        self.prints = False
        # The numbers that may follow from floats, and the arrays whose shapes may.
        self._unsure: set[Var] = set()
        self._known = ChainMap[Hashable, Var]()  # What has been computed, by its text and operands.
        self._names = Counter[str]()
        self._writes = 0  # A load is reused only while this stays the same.

    def variable(self, type: types.Type, hint: str = "") -> Var:
        hint = (hint or self.hint).lstrip("$")
        self._names[hint] += 1
        if self._names.total() > _MOST_STATEMENTS:
            raise Unknown(f"more than {_MOST_STATEMENTS:,} operations")
        return Var(f"{hint}_{self._names[hint]}", type)

    def let(
        self, kind: Kind, text: str, operands: Sequence[Var], type: types.Type, rule: str = ""
    ) -> Var:
        """Define a variable, or return the one that has this value already."""
        if not isinstance(type, types.Number | types.Boolean | types.Array):
            raise Unknown(f"a value of type {type}")
        key = text, *operands, self._writes * (kind is Kind.LOAD)
        if kind in (Kind.NEW, Kind.OPAQUE) or key not in self._known:
            result = self._known[key] = self.variable(type)
            self.block.append(Let(result, kind, text, operands, self.site, rule))
            is_a_float = kind is Kind.NUMBER and any(
                x.is_inexact and x.value is None for x in operands
            )
            if (
                is_a_float
                or kind in (Kind.LOAD, Kind.OPAQUE)
                or not self._unsure.isdisjoint(operands)
            ):
                self._unsure.add(result)
            if result.is_array:
                self.owners[result] = self.owners.get(operands[0]) if kind is Kind.VIEW else result
        return self._known[key]

    def new(self, shape: Sequence[Var], dtype: np.dtype, function: str = "empty") -> Var:
        text = f"np.{function}(({'{}, ' * len(shape)}), {spelled(dtype)})"
        array = self.let(
            Kind.NEW, text, shape, types.Array(numba.from_dtype(dtype), len(shape), "C")
        )
        self.shapes[array] = tuple(shape)
        return array

    def shape(self, array: Var) -> tuple[Var, ...]:
        return self.shapes.get(array) or tuple(
            self.let(Kind.LENGTH, f"{{}}.shape[{axis}]", [array], types.int64)
            for axis in range(array.type.ndim)
        )

    def check(self, array: Var, axis: int, index: Var) -> None:
        """Check an index against its axis, if a sweep at other inputs could change either."""
        if index in self._unsure or array in self._unsure:
            length = self.shape(array)[axis]
            text = f"if not -{length} <= {index} < {length}:\n    raise IndexError"
            if text not in self._known:
                self._known[text] = index
                self.block.append(SafetyCheck(text, (index, length)))

    def load(self, array: Var, indices: Sequence[Var]) -> Var:
        for axis, index in enumerate(indices):
            self.check(array, axis, index)
        holes = ", ".join(["{}"] * len(indices)) or "()"
        return self.let(Kind.LOAD, f"{{}}[{holes}]", [array, *indices], array.type.dtype)

    def store(self, array: Var, indices: Sequence[Var], value: Var) -> None:
        if self.owners.get(array) in self.stand_ins:
            raise Unknown("an assignment through `.real`, `.imag` or `.flat`")
        for axis, index in enumerate(indices):
            self.check(array, axis, index)
        self._writes += 1
        self.written.append(self.owners.get(array))
        self.block.append(ElementStore(array, indices, value, self.site))

    def send(self, name: str, arguments: tuple[object, ...], posts: bool) -> Var | None:
        """Add a call of numba-mpi. One that `posts` has a request as its result."""
        self._writes += 1
        request = self.variable(numba.from_dtype(REQUEST)[::1], "request") if posts else None
        self.block.append(MessageCall(name, leaves(arguments), arguments, request, self.site))
        return request

    def draw(self, generator: str, text: str, operands: Sequence[Var], type: types.Type) -> Var:
        """Add a call that advances one of numba's random generators."""
        if self.is_parallel:
            raise Unknown("random numbers with parallel=True, where each thread draws its own")
        if generator not in self.states:
            self.states[generator] = self.variable(STATE_TYPE, "generator")
        state = self.states[generator]
        result = self.let(Kind.OPAQUE, text, [*operands, state], type, text.partition("(")[0])
        self.block.append(Advance(state, (), result, self.site, generator))
        return result

    def fail(self) -> None:
        self.block.append(SideEffect("raise ValueError"))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer = self.block, self._known
        self.block, self._known = block, self._known.new_child()
        try:
            yield block
        finally:
            self.block, self._known = outer

    def branch(self, test: Var, *ways: Callable[[], Names]) -> Names:
        """Add a branch, and return the names as either of its two ways leaves them."""
        if test.value is not None:
            return ways[not test.value]()
        arms, found, merges = list[Block](), list[Names](), list[Merge]()
        for way in ways:
            with self.inside([]) as arm:
                found.append(way())
            arms.append(arm)

        def merged(name: str, a: object, b: object) -> object:
            if a is UNSET or b is UNSET:
                with self.inside(arms[b is UNSET]):
                    a, b = (self._blank(b), b) if a is UNSET else (a, self._blank(a))
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                return like(a, (merged(name, *pair) for pair in zip(a, b)))
            if a is b or (isinstance(a, Var) and a == b):
                return a
            if not (
                isinstance(a, Var) and isinstance(b, Var) and (type := common_type(a.type, b.type))
            ):
                return MIXED
            merges.append(Merge(self.variable(type, name), (a, b)))
            if not a.is_array and not self._unsure.isdisjoint((test, a, b)):
                self._unsure.add(merges[-1].result)
            return merges[-1].result

        names = {
            name: merged(name, *(each.get(name, UNSET) for each in found))
            for name in found[0] | found[1]
        }
        self.block.append(KernelBranch(test, arms, merges))
        return names

    def choose(self, test: Var, one: Callable[[], object], other: Callable[[], object]) -> Any:
        """The value of `one() if test else other()`."""
        hint = self.hint
        chosen = self.branch(test, lambda: {hint: one()}, lambda: {hint: other()})[hint]
        if chosen is MIXED:
            raise Unknown("a choice between values with no common type")
        return chosen

    def loop(
        self, bounds: Sequence[Var], names: Names, body: Callable[[Var, Names], tuple[Names, Var]]
    ) -> Names:
        """Add a loop that carries these names, and return them as it leaves them.

        `body` takes the index and the names, and returns the names and whether to go on. It is read
        again until the types of what it carries have settled.
        """
        model = names
        while True:
            self._writes += 1
            index = self.variable(types.int64, "i")
            inner = {name: self._alike(name, x) for name, x in model.items()}
            if not self._unsure.isdisjoint(bounds):
                self._unsure.add(index)
            with self.inside([]) as block:
                after, again = body(index, dict(inner))
            widened = inner | {
                name: _widened(inner.get(name, UNSET), x) for name, x in after.items()
            }
            if _types(widened) == _types(inner):
                break
            model = widened
        carries, results = list[Carry](), {name: self._alike(name, x) for name, x in inner.items()}
        for name, result in results.items():
            if result is not MIXED:
                first = names[name] if name in names else self._blank(result)
                with self.inside(block):
                    last = after[name] if name in after else self._blank(result)
                carries += map(Carry, *map(leaves, (inner[name], first, last, result)))
        count = self.variable(types.int64, "passes")
        can_end = again != TRUE or len(bounds) == 1
        self.block.append(
            KernelLoop(index, bounds, block, carries, again if can_end else None, count)
        )
        self._writes += 1
        return results

    def _alike(self, name: str, value: object) -> object:
        """A value with new variables of the same types."""
        if isinstance(value, tuple):
            return like(value, (self._alike(name, item) for item in value))
        if not isinstance(value, Var):
            return value
        alike = self.variable(value.type, name)
        if not alike.is_array:
            self._unsure.add(alike)
        return alike

    def _blank(self, value: object) -> object:
        """What stands for a value on a path that does not set it."""
        if isinstance(value, tuple):
            return like(value, map(self._blank, value))
        if not isinstance(value, Var):
            return value
        if value.is_array:
            return self.new([ZERO] * value.type.ndim, value.dtype)
        return constant(value.dtype.type(0))


def _widened(old: object, new: object) -> object:
    """A value whose types hold both the old and the new one, or `MIXED`."""
    if old is UNSET or old is new:
        return new
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        items = list(map(_widened, old, new))
        return MIXED if any(item is MIXED for item in items) else like(old, items)
    if isinstance(old, Var) and isinstance(new, Var) and (type := common_type(old.type, new.type)):
        return Var("", type)
    return MIXED


def _types(names: Names) -> dict[str, tuple[bool, list[types.Type]]]:
    return {name: (x is MIXED, [leaf.type for leaf in leaves(x)]) for name, x in names.items()}
