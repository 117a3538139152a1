"""The differentiated arguments, taken apart into the floats that vary and all that stays fixed.

The floats and the arrays of them are the *leaves*. Whatever else the containers hold is *fixed*:
the function gets it as it is, and the gradient has None in its place.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient import containers, derived
from mpiad.gradient.containers import Container, Sort
from mpiad.rules import is_differentiable
from mpiad.typing import PyTree, UserFunction

Path = tuple[Hashable, ...]  # An argument's position, and the keys that lead into it.

_NO_DERIVATIVE = (
    "{} has dtype {}, and mpiad has no derivative for that.\n"
    "Write 1.0 for 1, convert it with astype(float), or leave it out of argnums."
)
_OTHER_TYPE = (
    "{} is a {}. mpiad differentiates with respect to arrays and floats, and\n"
    "lists, tuples, dicts, dataclasses and namespaces of them. "
    "Pass those, or leave this argument out of argnums."
)


class _Content(Enum):
    LEAF = auto()
    FIXED = auto()
    DERIVED = auto()  # See `derived`.


class _Branch(NamedTuple):
    container: Container
    parts: "tuple[_Branch | _Content, ...]"
    derived: frozenset[str] | None  # For a dataclass whose `__post_init__` runs again.


class Structure:
    """The arguments at `argnums`, as a list.

    Two structures are equal if they have the same containers, with leaves in the same places.
    """

    def __init__(self, args: Sequence[object], argnums: Sequence[int]) -> None:
        self.leaves: list[Any] = []  # Python's or NumPy's numbers, or arrays.
        self.paths: list[Path] = []
        self.names: list[str] = []  # As in "Argument 0.layer['w']".
        self.others: list[object] = []  # What is fixed or derived.
        self.for_jax: set[int] = set()  # The leaves whose gradients are to be made JAX arrays.
        self.given_as_jax: set[int] = set()  # Those that the function is to get as JAX arrays.
        self.runs_code = False  # Whether making the arguments runs a `__post_init__`.
        self._parts = []
        for position in argnums:
            count = len(self.leaves)
            self._first_fixed: tuple[object, str] | None = None
            part = self._take_apart(args[position], (position,), f"Argument {position}", ())
            self._parts.append(part)
            # An argument may be empty, but one that holds only integers is a mistake.
            if len(self.leaves) == count and self._first_fixed:
                raise _refusal(*self._first_fixed)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return False
        return self._parts == other._parts and self.given_as_jax == other.given_as_jax

    __hash__ = None  # type: ignore[assignment]

    def _take_apart(
        self, thing: object, path: Path, name: str, around: tuple[int, ...]
    ) -> _Branch | _Content:
        if id(thing) in around:
            raise Error(located(f"{name} leads back to what holds it. Pass the parameters alone."))
        if not (found := containers.opened(thing)):
            if not is_leaf(thing):
                _check_fixed(thing, name)
                if thing is not None and not self._first_fixed:
                    self._first_fixed = thing, name
                self.others.append(thing)
                return _Content.FIXED
            self.leaves.append(thing)
            self.paths.append(path)
            self.names.append(name)
            return _Content.LEAF
        container, items = found
        computed = derived.names_in(thing) if container.sort is Sort.RECORD else None
        self.runs_code |= computed is not None
        parts: list[_Branch | _Content] = []
        for key, label, item in zip(container.keys, container.labels, items):
            if computed and key in computed:
                self.others.append(item)
                parts.append(_Content.DERIVED)
            else:
                item = as_declared(container, key, item)
                inside = (*around, id(thing))
                parts.append(self._take_apart(item, (*path, key), name + label, inside))
        return _Branch(container, tuple(parts), computed)

    def arguments(
        self, leaves: Sequence[object], followed: Callable[[UserFunction], UserFunction]
    ) -> list[object]:
        """New arguments with these leaves. What computes with them is called through `followed`."""
        leaves = [
            followed(jnp.array)(leaf) if n in self.given_as_jax else leaf
            for n, leaf in enumerate(leaves)
        ]
        remaining, others = iter(leaves), iter(self.others)
        return [_argument(part, remaining, others, followed) for part in self._parts]

    def unflatten(self, gradients: Sequence[Any]) -> list[PyTree]:
        """A gradient for each argument, from one for each leaf."""
        remaining = (jnp.asarray(x) if n in self.for_jax else x for n, x in enumerate(gradients))
        return [_gradient(part, remaining) for part in self._parts]

    def flatten_up_to(self, trees: Sequence[PyTree]) -> list[Any]:
        """What a gradient or a tangent for each argument has in the places of the leaves.

        A dict will do for a record, and what is fixed may be left out. Raises ValueError if the
        containers differ otherwise.
        """
        if not isinstance(trees, list | tuple) or len(trees) != len(self._parts):
            raise ValueError
        return [leaf for pair in zip(self._parts, trees) for leaf in _matching(*pair)]

    def surroundings(self) -> list[object]:
        """For each argument, all that a function can read from it but the leaves, for a survey."""
        others = iter(self.others)
        return [_surrounding(part, others) for part in self._parts]

    def __str__(self) -> str:
        return "with a number or an array for each of " + ", ".join(self.names)


# These three are no closures: one that calls itself is a cycle, which would keep the arrays alive.
def _argument(
    part: _Branch | _Content,
    leaves: Iterator[object],
    others: Iterator[object],
    followed: Callable[[UserFunction], UserFunction],
) -> object:
    if isinstance(part, _Content):
        if part is _Content.DERIVED:
            return containers.copied(next(others))
        return next(leaves if part is _Content.LEAF else others)
    thing = part.container.holding([_argument(x, leaves, others, followed) for x in part.parts])
    if part.derived is not None:
        derived.recompute(thing, part.derived, followed)
    return thing


def _gradient(part: _Branch | _Content, gradients: Iterator[object]) -> object:
    if isinstance(part, _Content):
        return next(gradients) if part is _Content.LEAF else None
    return part.container.holding([_gradient(x, gradients) for x in part.parts])


def _surrounding(part: _Branch | _Content, others: Iterator[object]) -> object:
    if isinstance(part, _Content):
        other = None if part is _Content.LEAF else next(others)
        return other if part is _Content.FIXED else None
    container, items = part.container, [_surrounding(x, others) for x in part.parts]
    if container.sort is Sort.REGISTERED:  # Its class may not take None for a leaf.
        return container.kind, items
    if part.derived is not None:
        return container.holding(items), container.kind.__post_init__
    return container.holding(items)


def is_leaf(thing: Any) -> bool:
    """Whether mpiad can differentiate with respect to this number or array."""
    if isinstance(thing, jax.Array):
        return is_differentiable(thing.dtype)
    if type(thing) in (np.ndarray, np.memmap) or isinstance(thing, np.generic):
        return thing.dtype.char in "efdFD" and bool(thing.dtype.isnative)
    return type(thing) in (float, complex)


def as_declared(container: Container, key: Hashable, item: object) -> object:
    """The item, or a float if it is an integer in a field that is declared as in `dt: float`."""
    if type(item) is int and container.sort in (Sort.RECORD, Sort.NAMED_TUPLE):
        kind = container.kind
        if dataclasses.is_dataclass(kind):
            declared = {field.name: field.type for field in dataclasses.fields(kind)}
        else:
            declared = getattr(kind, "__annotations__", {})
        annotation = declared.get(str(key))
        if getattr(annotation, "__forward_arg__", annotation) in (float, "float"):
            return float(item)
    return item


def _matching(part: _Branch | _Content, given: object) -> Iterator[object]:
    if isinstance(part, _Content):
        if part is _Content.LEAF:
            yield given
        return
    if not (found := containers.opened(given)):
        if _has_leaves(part):
            raise ValueError
        return
    container, items = found
    by_key = dict(zip(container.keys, items))
    if not by_key.keys() <= set(part.container.keys):
        raise ValueError
    for key, inner in zip(part.container.keys, part.parts):
        if key in by_key:
            yield from _matching(inner, by_key[key])
        elif _has_leaves(inner):
            raise ValueError


def _has_leaves(part: _Branch | _Content) -> bool:
    return (
        part is _Content.LEAF if isinstance(part, _Content) else any(map(_has_leaves, part.parts))
    )


def _check_fixed(thing: object, name: str) -> None:
    """Raise for floats of a kind that has no derivative, since nobody means those to be fixed."""
    is_numpys = isinstance(thing, np.ndarray | np.generic) and is_differentiable(thing.dtype)
    if is_numpys or isinstance(thing, float | complex):
        raise _refusal(thing, name)


def _refusal(thing: Any, name: str) -> Error:
    if type(thing) in (int, bool):
        return Error(located(_NO_DERIVATIVE.format(name, np.result_type(thing))))
    if type(thing) in (np.ndarray, np.memmap) or isinstance(thing, np.generic | jax.Array):
        return Error(located(_NO_DERIVATIVE.format(name, thing.dtype)))
    return Error(located(_OTHER_TYPE.format(name, type(thing).__name__)))
