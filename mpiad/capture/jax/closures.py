"""What a call of JAX reaches beside its operands: closures, globals, partials and objects' fields.

Tracked data there would be baked into the jaxpr as a constant. So while the call is traced, each
such array or number is replaced where it is held, and a second walk makes sure that none is left.
"""

import functools
import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MemberDescriptorType
from typing import Any

import jax

from mpiad.capture.jax import libraries
from mpiad.capture.memory.reach import filled_cells
from mpiad.capture.memory.shadow import Shadow
from mpiad.capture.solvers.footprint import Binding, Footprint


class Closure(Footprint):
    """The footprint of what JAX is to call, in which libraries' wrappers are looked into too."""

    def __init__(self, *roots: object) -> None:
        super().__init__(None, *roots)

    def tracked(self, shadow: Shadow) -> list[Any]:
        """The arrays, numbers and opaque objects that hold tracked data."""
        return list(filter(shadow.knows, self.things))

    @contextmanager
    def replaced(self, stand_ins: dict[int, object]) -> Iterator[None]:
        """Put stand-ins in place of things, by their identities, for the length of the block.

        Whatever the block itself stores in these names and containers is undone too. It runs the
        user's code for a second time, and with tracers.
        """

        def swapped(thing: Any) -> Any:
            if isinstance(thing, tuple):
                items = list(map(swapped, thing))
                is_changed = any(new is not old for new, old in zip(items, thing))
                return tuple.__new__(type(thing), items) if is_changed else thing
            return stand_ins.get(id(thing), thing)

        fillers = list(self._fillers())
        try:
            for fill in fillers:
                fill(swapped)
            yield
        finally:
            for fill in fillers:
                fill(lambda thing: thing)

    def _fillers(self) -> Iterator[Callable[[Callable[[Any], Any]], None]]:
        """For each holder, what fills it with a function of what it holds now."""
        for binding in self.bindings.values():
            yield functools.partial(_fill_binding, binding, binding.get())
        for container in self.containers:
            if isinstance(container, dict):
                yield functools.partial(_fill_dict, container, dict(container))
            elif isinstance(container, list | deque):
                yield functools.partial(_fill_sequence, container, list(container))
        for function in self.functions:
            defaults = Binding(function, "__defaults__", function.__defaults__)
            yield functools.partial(_fill_binding, defaults, defaults.value)
        for thing in self.objects.values():
            if isinstance(thing, functools.partial):
                yield functools.partial(_fill_partial, thing, thing.args)

    def _function(self, function: FunctionType) -> None:
        super()._function(function)
        if libraries.is_traceable(function):
            for name, cell in filled_cells(function):
                self._follow(Binding(cell, name, cell.cell_contents))

    def _instance(self, thing: Any, kind: type) -> None:
        if isinstance(thing, jax.Array):
            self.objects[id(thing)] = thing
        elif isinstance(thing, jax.tree_util.PyTreeDef | jax.stages.Wrapped):
            self._pending += libraries.parts_of(thing) or gc.get_referents(thing)
        else:
            super()._instance(thing, kind)
            if not jax.tree_util.all_leaves([thing]):  # Flattening it reads fields unmentioned.
                self._mention(list(getattr(thing, "__dict__", ())))
            if libraries.is_traceable(thing):
                for name in _slots(thing):
                    self._follow(Binding(thing, name, getattr(thing, name)))


def _slots(thing: object) -> list[str]:
    members = (item for base in type(thing).__mro__ for item in vars(base).items())
    names = [name for name, member in members if type(member) is MemberDescriptorType]
    return [name for name in names if name[:2] != "__" and hasattr(thing, name)]


def _fill_binding(binding: Binding, held: object, change: Callable[[Any], Any]) -> None:
    if (new := change(held)) is not binding.get():
        binding.put(new)


def _fill_dict(
    container: dict[object, object], held: dict[object, object], change: Callable[[Any], Any]
) -> None:
    for key, value in held.items():
        if (new := change(value)) is not dict.get(container, key):
            container[key] = new


def _fill_sequence(
    container: list[object] | deque[object], held: list[object], change: Callable[[Any], Any]
) -> None:
    items = list(map(change, held))
    if len(items) != len(container) or any(a is not b for a, b in zip(items, container)):
        container.clear()
        container.extend(items)


def _fill_partial(partial: Any, held: tuple[object, ...], change: Callable[[Any], Any]) -> None:
    if (args := change(held)) is not partial.args:
        partial.__setstate__((partial.func, args, partial.keywords, vars(partial)))
