"""Making a variable of a running script an input of the recording.

The script may have other names for the variable's arrays, dicts and objects, so those stay where
they are. Only numbers are replaced, and the tuples that hold them.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from mpiad.capture import Recorder
from mpiad.errors import Site, WrongCall, located
from mpiad.gradient import containers, derived
from mpiad.gradient.arguments import shifted
from mpiad.gradient.containers import Sort
from mpiad.gradient.structure import as_declared
from mpiad.scripts import Accessor, Reference, ScriptVariable, near_matches

NUMBERS = (float, complex, np.float16, np.float32, np.float64, np.complex64, np.complex128)


class ScriptLeaf(NamedTuple):
    name: str  # The variable's label, and the steps from there.
    label: str
    reference: Reference
    value: object


class Seeder:
    """Seeds the variables of one run. `shifts` has what to add to some leaves, by name."""

    def __init__(self, path: str, recorder: Recorder | None, shifts: Mapping[str, Any]) -> None:
        self.leaves: list[ScriptLeaf] = []
        self.integers: list[str] = []  # The variables that have been made floats.
        self.fixed: list[str] = []  # The integers that have a name in a variable, and stay fixed.
        self._path = path
        self._recorder = recorder
        self._shifts = shifts
        self._labels: set[str] = set()
        # The attributes that were named themselves, which no `__post_init__` may compute again.
        self._named: set[tuple[int, object]] = set()

    def seed(self, variables: Sequence[ScriptVariable], root: object) -> object:
        """Seed the variables that one statement gives one root, and return the root's new value."""
        # What a `__post_init__` computes comes last, so that it still depends on the fields.
        for variable in sorted(variables, key=lambda variable: self._is_derived(variable, root)):
            self._variable = variable
            # What is held twice is one variable, under its first name.
            self._seen: dict[int, object] = {}
            if variable.label in self._labels:
                fix = f"Use --wrt {variable.name}@LINE with another."
                self._fail(f"This line runs more than once. {fix}")
            self._labels.add(variable.label)
            root = self._along(root, variable.reference.root, variable.reference.steps)
        return root

    def _is_derived(self, variable: ScriptVariable, thing: object) -> bool:
        self._variable = variable
        name = variable.reference.root
        for step in variable.reference.steps:
            if step.key in (self._derived(thing) or ()):
                return True
            thing = self._part(thing, name, step)
            name += str(step)
        return False

    def _along(self, thing: object, name: str, steps: Sequence[Accessor]) -> object:
        """The thing, with what the steps lead to seeded."""
        if not steps:
            return self._whole(thing)
        step, *rest = steps
        old = self._part(thing, name, step)
        if not rest:
            self._named.add((id(thing), step.key))
        computed = self._derived(thing)
        new = self._along(old, f"{name}{step}", rest)
        if new is not old:
            thing = self._with_part(thing, name, step, new)
        if computed is not None and step.key not in computed:
            derived.recompute(thing, computed, self._followed)
        return thing

    def _whole(self, thing: object) -> object:
        """The variable itself, seeded. Unlike its parts, it has to hold floats."""
        label = self._variable.label
        if type(thing) is int:  # As in `length = 1`.
            self.integers.append(label)
            thing = float(thing)
        if thing is not None and not _is_inexact(thing) and not self._opened(thing, label):
            self._fail(_why_not(label, thing))
        return self._inside(thing, ())

    def _inside(self, thing: object, steps: tuple[Accessor, ...]) -> object:
        """The thing that the steps lead to from the variable, with all its floats seeded."""
        name = self._variable.label + "".join(map(str, steps))
        if id(thing) in self._seen:
            return thing
        if type(thing) not in NUMBERS and not isinstance(thing, tuple):
            self._seen[id(thing)] = thing
        if _is_inexact(thing):
            return self._leaf(thing, name, steps)
        if not (found := self._opened(thing, name)):
            return thing
        container, items = found
        computed = self._derived(thing)
        parts = {}
        for key, label, item in zip(container.keys, container.labels, items):
            step = Accessor(key, is_attribute=label.startswith("."))
            is_derived = computed and key in computed
            declared = as_declared(container, key, item)
            if type(declared) is int and isinstance(key, str) and not is_derived:
                self.fixed.append(f"{name}{step}")
            parts[step] = item if is_derived else self._inside(declared, (*steps, step))
        changed = {step: new for (step, new), old in zip(parts.items(), items) if new is not old}
        if changed and container.sort is Sort.REGISTERED and not isinstance(thing, dict):
            return container.holding(parts.values())
        for step, new in changed.items():
            thing = self._with_part(thing, name, step, new)
        if computed is not None:
            derived.recompute(thing, computed, self._followed)
        return thing

    def _leaf(self, leaf: Any, name: str, steps: tuple[Accessor, ...]) -> object:
        recorder = self._recorder
        value = shifted(leaf, self._shifts[name]) if name in self._shifts else copy.copy(leaf)
        if not isinstance(leaf, np.ndarray):
            leaf = recorder.renewed(leaf, value) if recorder else value
        elif name in self._shifts:
            leaf = leaf if leaf.flags.writeable else leaf.copy()
            leaf[...] = value
        if recorder:
            recorder.seed_in_place(leaf)
        root, first = self._variable.reference
        reference = Reference(root, (*first, *steps))
        self.leaves.append(ScriptLeaf(name, self._variable.label, reference, value))
        return leaf

    def _part(self, thing: Any, name: str, step: Accessor) -> object:
        try:
            if step.is_attribute:
                return getattr(thing, str(step.key))
            if type(thing) is np.ndarray and _is_inexact(thing):  # A view, and not a copy.
                return thing[*(step.key if isinstance(step.key, tuple) else [step.key]), ...]
            return thing[step.key]
        except (AttributeError, LookupError, TypeError):
            if isinstance(thing, Mapping):
                known = [f"{name}[{key!r}]" for key in thing]
            else:
                known = [f"{name}.{key}" for key in containers.attributes(thing) if key[0] != "_"]
            near = near_matches(f"{name}{step}", known) if known else "Name another part or line."
            kind = type(thing).__name__
            self._fail(f"After this line {name} is a {kind}, with no {name}{step}. {near}")

    def _with_part(self, thing: Any, name: str, step: Accessor, part: object) -> object:
        if isinstance(thing, tuple):
            position: Any = step.key
            if step.is_attribute:
                position = getattr(thing, "_fields", ()).index(step.key)
            items = list(thing)
            items[position] = part
            return tuple.__new__(type(thing), items)
        try:
            if step.is_attribute:
                containers.set_attribute(thing, str(step.key), part)
            else:
                thing[step.key] = part
        except (AttributeError, TypeError, ValueError):
            self._fail(f"{name}{step} cannot be assigned. Name the variable that it is made from.")
        return thing

    def _opened(self, thing: object, name: str) -> tuple[containers.Container, list[object]] | None:
        try:
            return containers.opened(thing)
        except ValueError as error:
            self._fail(f"mpiad cannot take {name} apart: {error}")

    def _derived(self, thing: object) -> frozenset[str] | None:
        names = derived.names_in(thing)
        if names is None:
            return None
        return frozenset(name for name in names if (id(thing), name) not in self._named)

    def _followed(self, function: Callable[..., object]) -> Callable[..., object]:
        return self._recorder.followed(function) if self._recorder else function

    def _fail(self, message: str) -> NoReturn:
        raise WrongCall(located(message, Site(self._path, self._variable.line))) from None


def _is_inexact(thing: object) -> bool:
    return (thing.dtype.type if type(thing) is np.ndarray else type(thing)) in NUMBERS


def _why_not(name: str, thing: object) -> str:
    if isinstance(thing, jax.Array):
        return (
            f"{name} is a JAX array. "
            "Write the JAX program as a function, and pass that to mpiad.grad."
        )
    if type(thing) is np.ndarray:
        return (
            f"{name} has dtype {thing.dtype}, and mpiad has no derivative for that. "
            "Make it with dtype=float."
        )
    floats = [key for key, part in containers.attributes(thing).items() if _is_inexact(part)]
    example = f", such as {name}.{floats[0]}" if floats else ""
    return (
        f"{name} is a {type(thing).__name__} here. Name a float or an array of floats{example}, "
        "or a list, dict, dataclass or namespace of them."
    )
