"""A walk over all that a function can get at by name, to see whether any of it has changed.

The walk leaves a flat list of *marks*, which are equal for two walks only if the function would
find the same things. A number or a text is its own mark, code is marked by identity, and a thing
that is met again by the position of its first mark. Of an array only the layout is marked: its
memory is listed, and `snapshot` compares the contents.

Of the user's own objects, classes and modules the walk follows just the attributes that some code
on the way mentions, so a history that a callback keeps beside the model does not count. The other
attributes wait as *unnamed*, and are followed if later code mentions them.

A name that the code only stores to or prints is *put aside* (`aside`). It is taken back if its
value may run the user's code, or has another name.

A float that a run has computed and left behind, such as a solver's last time step, is *scratch*. It
is not compared, and the witness makes sure that the function does not use it before it is replaced.

Whatever cannot be compared stops the walk with an `Obstacle`.
"""

import builtins
import functools
import gc
import importlib.util
import io
import operator
import os
import pickle
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, MappingView, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import registry
from mpiad.capture.instrument import sources
from mpiad.capture.memory.buffers import origin
from mpiad.capture.memory.reach import filled_cells
from mpiad.capture.mpi import mpi_operators, persistent
from mpiad.capture.numba import numba_kinds
from mpiad.capture.outside import libraries, mentions, plain
from mpiad.capture.outside.aside import Aside
from mpiad.capture.outside.plain import ATOMS, EXACT, FEW, INEXACT
from mpiad.errors import Site
from mpiad.runtime.mpi import MPI

_MOST_THINGS = 200_000
_COLLECTIONS = (list, tuple, set, frozenset, deque, MappingView)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CACHE = type(functools.cache(abs))
_ALL_ATTRIBUTES = frozenset({"__dict__", "__getattribute__", "__getstate__"})
_LIBRARY = -1  # The owner of a library's variable. Any other owner is a position among the marks.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_IN_A_KERNEL = frozenset({"random", "print", "objmode"})


_Place = tuple[str, int]  # A label, and how many marks after it.


class Obstacle(NamedTuple):
    """Why a recording cannot serve again."""

    reason: str
    site: Site | None = None
    will_pass: bool = False  # Whether the next recording may not have it.


class _Stop(Exception):
    """Ends a walk. Its arguments are those of an `Obstacle`."""


@dataclass
class Hints:
    """What earlier surveys and runs have shown, which the code does not say."""

    names: set[str] = field(default_factory=set)  # Attributes that are read by a computed name.
    # A library may read any attribute of their objects.
    opened: set[type] = field(default_factory=set)
    distrusted: frozenset[str] = frozenset()  # As for `mentions.of`.
    scratch: set[_Place] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # The labels of memories left with tracked data.


class Allocation(NamedTuple):
    """The arrays that a walk has met with one owner, and the name that led to the first."""

    label: str
    arrays: list[ndarray]
    is_direct: bool  # Whether the first is the program's own, and not a part of a library's object.


class Survey:
    """One walk from the `roots`, which are the function and its other arguments, by name.

    `arguments` are the differentiated ones, as the caller passed them. `package` is installed, and
    counts as the user's. A survey that `trusts` takes the objects of unknown libraries for
    unchanging.
    """

    def __init__(
        self,
        roots: dict[str, object],
        arguments: Sequence[object],
        package: str | None,
        hints: Hints,
        trusts: bool,
    ) -> None:
        self.roots = roots
        self.arguments = arguments
        self.package = package
        self.hints = hints
        self.trusts = trusts
        self.is_users = functools.partial(libraries.is_users, package)
        # For each class: its bases that are a library's, and whether all of those are stateless.
        self._bases: dict[type, tuple[list[type], bool]] = {}
        self.obstacle: Obstacle | None = None
        try:
            while suspects := self._walk():
                hints.distrusted |= suspects
        except _Stop as stop:
            self.obstacle = Obstacle(*stop.args)
        except RecursionError:
            reason = "The objects that the function can reach are nested too deeply to compare"
            self.obstacle = Obstacle(reason)

    def again(self) -> "Survey":
        return Survey(self.roots, self.arguments, self.package, self.hints, self.trusts)

    def written(self) -> list[int]:
        """The numbers of the memories in which an earlier run has left tracked data."""
        labels = (memory.label for memory in self.memories.values())
        return [number for number, label in enumerate(labels) if label in self.hints.written]

    def _walk(self) -> frozenset[str]:
        """Walk from the start.

        Returns the names that it took for those of a library's functions or of stores, and found to
        be something else. If there are any, the walk has to be repeated.
        """
        self.marks: list[object] = []
        self.labels: list[tuple[int, str]] = []  # Where the marks of each name begin.
        self.things: list[object] = []
        self.floats: list[tuple[_Place, object]] = []  # The program's own.
        self.containers: list[object] = []  # The program's own, with its arrays.
        self.held: list[object] = []  # What the marks name by identity.
        self.memories: dict[int, Allocation] = {}  # By owner.
        self.functions: list[FunctionType] = []  # The user's.
        self.comms: list[MPI.Comm] = []
        self.names = set(self.hints.names)
        self._seen: dict[int, tuple[int, object]] = {}  # Where the marks of each thing begin.
        self._unnamed = defaultdict[str, list[tuple[int, object]]](list)  # With their owners.
        # The fields of dataclasses, which `==` reads with no mention of them.
        self._compared: set[str] = set()
        self._called: set[str] = set()  # As in `Mentions`.
        self.found: list[tuple[str, mentions.Mentions]] = []  # For each function, with its file.
        self._is_direct = True  # Whether the walk is outside all of the libraries' objects.
        # The arguments' owners.
        self.shared = {id(origin(x)[0]) for x in self.arguments if isinstance(x, ndarray)}
        memories, shared = self.memories, self.shared
        self.aside = aside = Aside(
            self.is_users, self._seen, lambda x: x in memories or x in shared
        )
        for name, root in self.roots.items():
            self._follow(name, root)
        while self._take_back():
            pass
        for name in sorted(self._compared - aside.attributes):
            fields = (thing for _, thing in self._unnamed.get(name, ()))
            self.marks += [repr(thing) for thing in fields if type(thing) in ATOMS]
        for name in sorted(aside.attributes):
            aside.named += [(name, thing) for _, thing in self._unnamed.get(name, ())]
        aside.mark()
        self.things += aside.things
        self._mark_overlaps()
        return frozenset(aside.suspects(self._read())) - self.hints.distrusted

    def _take_back(self) -> bool:
        """Follow what was put aside and may matter after all. Returns whether there was any."""
        marks, aside = len(self.marks), self.aside
        variables, aside.named = aside.named, []
        for name, thing in variables:
            self._variable(name, thing, [name] if aside.is_apart(thing) else [])
        for name in sorted(aside.attributes):
            if not all(aside.is_apart(thing) for _, thing in self._unnamed.get(name, ())):
                self._mention([name])
        return len(self.marks) > marks

    def _read(self) -> set[str]:
        """The names that something may read."""
        followed = {name for _, name in self.labels}
        may_read_all = self.hints.opened or not _ALL_ATTRIBUTES.isdisjoint(self.names)
        if may_read_all or "__setattr__" in followed:
            followed |= self.aside.attributes  # Also those of objects that the function makes.
        return followed | self.names

    def _mark_overlaps(self) -> None:
        """Mark the memory that the arguments share with each other, or with named arrays."""
        self.labels.append((len(self.marks), "the memory of the arguments"))
        firsts = {
            key: (memory.label, memory.arrays[0])
            for key, memory in self.memories.items()
            if key in self.shared
        }
        for position, array in enumerate(self.arguments):
            if isinstance(array, ndarray):
                name, first = firsts.setdefault(id(origin(array)[0]), (str(position), array))
                self.marks += name, first is array or array.ctypes.data - first.ctypes.data

    @property
    def _name(self) -> str:
        """The name that the walk has followed last."""
        return self.labels[-1][1]

    def _follow(self, name: str, thing: object) -> None:
        self.aside.note_followed(name, thing)
        self.labels.append((len(self.marks), name))
        self.marks.append(name)
        self._visit(thing)
        if isinstance(thing, type) and name in self._called and self.is_users(thing):
            for constructor in _CONSTRUCTORS:
                if type(method := getattr(thing, constructor, None)) is FunctionType:
                    self._visit(method)

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        self.things.append(thing)
        if kind in EXACT:
            self.marks += kind, thing
        elif kind in INEXACT:
            start, name = self.labels[-1]
            place = name, len(self.marks) - start
            if self._is_direct:
                self.floats.append((place, thing))
            is_scratch = self._is_direct and place in self.hints.scratch
            self.marks += (float, None) if is_scratch else (kind, repr(complex(thing)))
        elif seen := self._seen.get(id(thing)):
            self.marks.append(seen[0])
        elif len(self.marks) > 2 * _MOST_THINGS:
            raise _Stop(
                f"The function can reach more than {_MOST_THINGS:,} objects, "
                "which take too long to compare"
            )
        else:
            self._seen[id(thing)] = len(self.marks), thing
            self._open(thing, kind)

    def _open(self, thing: Any, kind: type) -> None:
        if registry.is_registered(thing):
            self._inner(getattr(registry.find_handler(thing), "args", ()))
        if kind is FunctionType:
            self._function(thing)
        elif issubclass(kind, ModuleType):
            self._module(thing)
        elif issubclass(kind, type):
            self._class(thing)
        elif kind in _WRAPPERS:
            self.marks.append(kind)
            for name in _WRAPPERS[kind]:
                self._visit(getattr(thing, name))
        else:
            self._instance(thing, kind)

    def _identity(self, thing: object) -> None:
        self.marks.append(id(thing))
        self.held.append(thing)

    def _inner(self, parts: Iterable[object]) -> None:
        """Visit the parts of a library's object, which may be copies made for the occasion."""
        was_direct, self._is_direct = self._is_direct, False
        for part in parts:
            self._visit(part)
        self._is_direct = was_direct

    # Names

    def _function(self, function: FunctionType, is_a_kernel: bool = False) -> None:
        code = sources.plain_code(function.__code__)
        self._identity(code)
        if not self.is_users(function):
            is_generated = code.co_filename == "<string>"
            if not is_generated and not libraries.is_own_member(function, self.is_users):
                self._cells(function, ())  # It may wrap one of the user's.
            return
        self.functions.append(function)
        found = mentions.of(code.co_filename, code, self.hints.distrusted)
        if found.handler:
            site = Site(code.co_filename, found.handler)
            raise _Stop("This catches errors, which a replay would not raise", site)
        if is_a_kernel and not _IN_A_KERNEL.isdisjoint((*found.variables, *found.attributes)):
            site = Site(code.co_filename, code.co_firstlineno)
            raise _Stop("This kernel prints or draws random numbers", site)
        self._called |= found.called
        self.found.append((code.co_filename, found))
        self._visit(function.__defaults__)
        self._visit(function.__kwdefaults__)
        self._cells(function, found.aside)
        self._attributes(vars(function).items())
        namespace = function.__globals__
        is_all = "globals" in found.variables
        for name in [name for name in namespace if name[:2] != "__"] if is_all else found.variables:
            if name in namespace or hasattr(builtins, name):
                thing = namespace.get(name, getattr(builtins, name, None))
                self._variable(name, thing, found.aside)
        for name in found.modules:
            with suppress(ImportError, KeyError):
                resolved = importlib.util.resolve_name(name, namespace.get("__package__"))
                self._visit(sys.modules[resolved])
        self.aside.note_function(found)
        self._mention(name for name in found.attributes if name not in found.aside)
        if "vars" in found.variables or "dir" in found.variables:
            self._mention(["__dict__"])

    def _cells(self, function: FunctionType, aside: Collection[str]) -> None:
        for name, cell in filled_cells(function):
            self._variable(name, cell.cell_contents, aside)

    def _variable(self, name: str, thing: object, aside: Collection[str]) -> None:
        if name in aside:
            self.aside.named.append((name, thing))
        else:
            self._follow(name, thing)

    def _module(self, module: ModuleType) -> None:
        if self.is_users(module):
            self._identity(module)
            items = vars(module).items()
            self._attributes(x for x in items if x[0][:2] != "__" or x[0] == "__getattr__")
        else:
            self.marks.append(module.__name__)
            for name, thing in libraries.variables(module):
                if name in self.names:
                    self._follow(name, thing)
                else:
                    self._unnamed[name].append((_LIBRARY, thing))

    def _class(self, kind: type) -> None:
        self._identity(kind)
        if not self.is_users(kind):
            return
        for base in (type(kind), *kind.__bases__):
            self._visit(base)
            # Its methods call those that override them.
            if base not in (object, type) and not self.is_users(base):
                self._mention(plain.members(base))
        self._mention(vars(kind).get("__match_args__", ()))
        members = [item for item in vars(kind).items() if type(item[1]) is not MemberDescriptorType]
        self._attributes(item for item in members if not libraries.is_bookkeeping(item[0]))

    def _attributes(self, items: Iterable[tuple[str, object]], are_read: bool = False) -> None:
        """Follow the attributes that are read, and leave the others unnamed.

        Python reads those with special names by itself.
        """
        are_read = are_read or not _ALL_ATTRIBUTES.isdisjoint(self.names)
        owner = len(self.marks)
        for name, thing in list(items):
            is_special = name[:2] == "__" == name[-2:] and name not in _CONSTRUCTORS
            if are_read or is_special or name in self.names:
                self.marks.append(owner)
                self._follow(name, thing)
            else:
                self._unnamed[name].append((owner, thing))

    def _mention(self, names: Iterable[str]) -> None:
        """Note that code mentions these names, and follow the attributes that waited for them."""
        new = [name for name in names if name not in self.names]
        self.names.update(new)
        for name in new if _ALL_ATTRIBUTES.isdisjoint(new) else list(self._unnamed):
            for owner, thing in self._unnamed.pop(name, ()):
                if owner == _LIBRARY and name not in self.names:
                    self._unnamed[name].append((owner, thing))
                else:
                    self.marks.append(owner)
                    self._follow(name, thing)

    # Objects

    def _instance(self, thing: Any, kind: type) -> None:
        self._visit(kind)
        if kind not in self._bases:
            bases: Any = [base for base in kind.__mro__ if not self.is_users(base)]
            self._bases[kind] = bases, all(map(libraries.is_stateless, bases))
        bases, is_plain = self._bases[kind]
        if self._is_direct and issubclass(kind, list | dict | set | ndarray):
            self.containers.append(thing)
        if bases[0] is not kind or libraries.is_a_namespace(kind):
            if is_opened := kind in self.hints.opened:
                self._mention([*plain.members(kind), *_CONSTRUCTORS])
            self._compared.update(getattr(kind, "__dataclass_fields__", ()))
            self._attributes(plain.fields(thing, kind), is_opened or not is_plain)
        if issubclass(kind, ndarray):
            self._array(thing)
        elif issubclass(kind, dict | MappingProxyType):
            self._visit(getattr(kind, "default_factory", None) and thing.default_factory)
            views = (dict.keys, dict.values) if issubclass(kind, dict) else (kind.keys, kind.values)
            for view in views:
                self._items(view(thing))
        elif base := next((base for base in bases if issubclass(base, _COLLECTIONS)), None):
            self._items(base.__iter__(thing))
        elif (
            issubclass(kind, int | float | complex | str | bytes) and kind.__module__ != np.__name__
        ):
            self.marks.append(next(base for base in bases if base in ATOMS).__getnewargs__(thing))
        elif not is_plain:
            self._foreign(thing, next(base for base in bases if not libraries.is_stateless(base)))

    def _items(self, items: Iterable[object]) -> None:
        things = list(items)
        self.marks.append(len(things))
        if len(things) > FEW and ATOMS.issuperset(map(type, things)):
            self.marks.append(pickle.dumps(things))
            self.things += things
        else:
            for thing in things:
                self._visit(thing)

    def _array(self, array: ndarray) -> None:
        self.marks.append((array.dtype, array.shape, array.strides, array.flags.writeable))
        if type(array) not in (ndarray, np.memmap) and not self.is_users(type(array)):
            self._inner(getattr(array, "__dict__", {}).values())
        if array.dtype.hasobject:
            self._inner([array.tolist()])
            return
        owner, lender = origin(array)
        key = id(owner if lender is None else lender)
        memory = self.memories.setdefault(key, Allocation(self._name, [], self._is_direct))
        memory.arrays.append(array)
        first = memory.arrays[0]
        if first is not array:
            self.marks += self._seen[id(first)][0], array.ctypes.data - first.ctypes.data

    def _foreign(self, thing: Any, base: type) -> None:
        """Visit a library's object, or one whose class derives from the library's `base`."""
        if libraries.is_unchanging(thing):
            self._identity(thing)
        elif parts := libraries.readable_parts(thing, base):
            self._inner(parts)
        elif libraries.wraps_a_function(thing):
            raise _Stop(
                f"The function can call `{self._name}`, and mpiad cannot tell what that reads"
            )
        elif libraries.is_an_outlet(thing) or base.__name__ == "_lru_list_elem":
            return
        elif base is BuiltinFunctionType:
            self.marks.append(thing.__qualname__)
            self._visit(None if libraries.is_global_generator(thing.__self__) else thing.__self__)
        elif base is _CACHE:
            self._inner([thing.__wrapped__, *gc.get_referents(thing)])
        elif source := numba_kinds.source_of(thing):
            self._identity(thing)
            self._function(source, is_a_kernel=True)
        elif base is weakref.ref:
            self._visit(thing())
        elif thing is os.environ:
            self.marks.append(dict(thing))
        elif base.__module__ == MPI.__name__ and base is not MPI.Status:
            self._of_mpi(thing)
        elif isinstance(thing, Iterator | io.IOBase):
            raise _Stop(f"The function can read from `{self._name}`, which moves on as it is read")
        elif base in (operator.attrgetter, operator.methodcaller):
            self.marks.append(repr(thing))
            self._mention(["__dict__"])
        elif not (libraries.is_plain(base) and self._state(thing, base)):
            self._opaque(thing)

    def _state(self, thing: object, base: type) -> bool:
        """Visit what a copy of the object would be made from. Returns whether there can be one."""
        # The user's class may be no use to pickle, and its fields are followed already.
        if base is not type(thing):
            return all(map(libraries.is_written_in_python, base.__mro__[:-1]))
        try:
            parts = thing.__reduce_ex__(4)
        except Exception:
            return False
        if isinstance(parts, str):
            self._inner([parts])
        else:
            self._inner([*parts[:3], *(list(items or ()) for items in parts[3:5])])
        return True

    def _of_mpi(self, thing: object) -> None:
        if isinstance(thing, MPI.Prequest) and (made := persistent.origin(thing)):
            self._inner([made.comm, made.arguments])
        elif isinstance(thing, MPI.Comm):
            if thing:
                self.comms.append(thing)
        elif isinstance(thing, MPI.Op) and (function := mpi_operators.function_of(thing)):
            self._inner([function])
        elif thing and not _is_constant_in_mpi(thing):
            raise _Stop(f"The function can use `{self._name}`, whose state is inside MPI")
        self._identity(thing)
        self.marks.append(getattr(thing, "handle", None))

    def _opaque(self, thing: object) -> None:
        if not self.trusts or libraries.is_an_open_store(thing):
            what = f"`{self._name}`, a {type(thing).__name__}"
            raise _Stop(
                f"The function can read {what}, and mpiad cannot tell whether that has changed"
            )
        self._identity(thing)
        fields = plain.fields(thing, type(thing))
        self._inner(x for _, x in fields if plain.is_data(x))


def _is_constant_in_mpi(thing: object) -> bool:
    return isinstance(thing, MPI.Datatype | MPI.Group) or getattr(thing, "is_predefined", False)
