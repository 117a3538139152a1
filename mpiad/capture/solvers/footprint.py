"""All that a call of the user's code can reach: its footprint.

The walk goes through arguments, closures, globals, attributes and methods. Of the user's own
objects, classes and modules, only the names that the code on the way mentions are followed. So a
solver's footprint leaves out the history and the measurements that its object also holds. A name
that has not been mentioned is set aside until some function mentions it, and code that uses
`getattr` or the like mentions every name.
"""

import functools
import gc
import operator
import random
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.instrument import sources
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.reach import filled_cells, names_in, nested_code
from mpiad.capture.numba.numba_kinds import source_of
from mpiad.runtime.mpi import MPI

_INERT = (
    int,
    str,
    bytes,
    type(None),
    range,
    np.ufunc,
    np.dtype,
    np.integer,
    np.bool_,
    CodeType,
    FrameType,
)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_BY_ANY_NAME = frozenset({"getattr", "setattr", "vars", "__dict__", "globals"})
# The MPI calls with which one rank may tell others what to do.
_ORDERS = re.compile(r"(?i)i?(bcast|scatterv?|[bs]?send)$")
# The packages that never count as the user's.
_PLUMBING = frozenset(
    {"numpy", "scipy", "jax", "jaxlib", "mpi4py", "mpiad", "numba", *sys.stdlib_module_names}
)
# The closures of these modules only wrap what the user has given them.
_WRAPPING = (
    "scipy.integrate",
    "scipy.sparse.linalg",
    "mpiad.capture.solvers",
    "mpiad.capture.scipy",
)


class Binding(NamedTuple):
    """An attribute, a variable or an item with a name, and what it held when it was found."""

    owner: object
    name: str
    value: Any

    @property
    def _attribute(self) -> str:
        return "cell_contents" if type(self.owner) is CellType else self.name

    def get(self) -> object:
        if isinstance(self.owner, dict):
            return dict.get(self.owner, self.name)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name)
        return getattr(self.owner, self._attribute, None)

    def put(self, value: object) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        elif isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        else:
            object.__setattr__(self.owner, self._attribute, value)


class Footprint:
    """The arrays, numbers, objects and names that can be reached from some roots.

    The package of the first root counts as the user's, even if it is installed, so the first root
    is the function that is called, or None. The values of the names in `skipping` are not followed.
    The dicts of things are keyed by `id`.
    """

    def __init__(self, *roots: object, skipping: Container[str] = ()) -> None:
        self.arrays: dict[int, ndarray] = {}
        self.numbers: dict[int, object] = {}
        self.objects: dict[int, object] = {}  # Instances of libraries' classes.
        self.functions: list[FunctionType] = []  # The user's.
        self.bindings: dict[tuple[int, str], Binding] = {}  # By owner and name.
        self.containers: list[Any] = []  # Dicts, lists, sets and deques.
        self.names: set[str] = set()
        self._package = str(getattr(roots[0], "__module__", "")).partition(".")[0] if roots else ""
        self._skipping = skipping
        self._seen = dict[int, object]()
        self._pending = list(reversed(roots))
        self._unnamed = defaultdict[str, list[Binding]](list)  # Set aside until mentioned.
        while self._pending:
            self._visit(self._pending.pop())

    @property
    def things(self) -> Iterator[Any]:
        for found in (self.arrays, self.numbers, self.objects):
            yield from found.values()

    @property
    def codes(self) -> tuple[CodeType, ...]:
        return tuple(sources.plain_code(function.__code__) for function in self.functions)

    @property
    def comms(self) -> list[MPI.Intracomm]:
        """The communicators that have other ranks, once each."""
        found = {
            x.handle: x
            for x in self.objects.values()
            if isinstance(x, MPI.Intracomm) and x and x.size > 1
        }
        return list(found.values())

    @property
    def may_give_orders(self) -> bool:
        """Whether messages may go to ranks that are not in this call, but serve it in a loop."""
        return bool(self.comms) and any(map(_ORDERS.match, self.names))

    def has_changed(self) -> bool:
        """Whether a name stands for something else now."""
        return any(binding.get() is not binding.value for binding in self.bindings.values())

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        if kind in SCALAR_TYPES:
            self.numbers[id(thing)] = thing
        elif not issubclass(kind, _INERT) and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            self._open(thing, kind)

    def _open(self, thing: Any, kind: type) -> None:
        if issubclass(kind, ndarray):
            self.arrays[id(thing)] = thing
            self._pending += thing.flat if thing.dtype == object else ()
        elif kind is FunctionType:
            self._function(thing)
        elif issubclass(kind, ModuleType):
            self._module(thing)
        elif issubclass(kind, type):
            self._class(thing)
        elif source := source_of(thing):
            self._pending.append(source)
        elif issubclass(kind, dict):
            self.containers.append(thing)
            for key, value in dict.items(thing):
                if type(key) is str:
                    self._follow(Binding(thing, key, value))
                else:
                    self._pending += key, value
        elif issubclass(kind, _SEQUENCES):
            if issubclass(kind, (list, set, deque)):
                self.containers.append(thing)
            if SCALAR_TYPES.issuperset(map(type, thing)):  # A long log of norms.
                self.numbers.update(zip(map(id, thing), thing))
            else:
                self._pending += thing
        else:
            self._instance(thing, kind)

    def _function(self, function: FunctionType) -> None:
        code = sources.plain_code(function.__code__)
        module = str(function.__globals__.get("__name__"))
        is_users = self._is_users(module, code.co_filename)
        self._pending.append(vars(function))
        if is_users or module.startswith(_WRAPPING):
            self._pending += function.__defaults__, function.__kwdefaults__
            for name, cell in filled_cells(function):
                self._follow(Binding(cell, name, cell.cell_contents))
        if is_users:
            self.functions.append(function)
            names, literals = _mentioned(code)
            self._pending += literals
            self._mention(names)
            namespace = function.__globals__
            for name in sorted(names & namespace.keys()):
                self._follow(Binding(namespace, name, namespace[name]))

    def _module(self, module: ModuleType) -> None:
        """Offer a module's names: of a library's only constants, such as `MPI.COMM_WORLD`."""
        is_users = self._is_users(module.__name__, vars(module).get("__file__") or "")
        names = (
            [name for name in vars(module) if name[:2] != "__"] if is_users else _constants(module)
        )
        for name in names:
            self._offer(Binding(vars(module), name, vars(module)[name]))

    def _class(self, kind: type) -> None:
        """Offer the members of a user's class, and follow its special methods.

        Python calls those with no mention of their names.
        """
        self._pending += kind.__bases__
        for name, value in vars(kind).items() if self._is_users_class(kind) else ():
            if name[:2] != "__" or name in ("__init__", "__post_init__"):
                self._offer(Binding(kind, name, value))
            elif type(value) is FunctionType:
                self._pending.append(value)

    def _instance(self, thing: Any, kind: type) -> None:
        has_dict = kind.__dictoffset__ and kind is not MethodType
        namespace = object.__getattribute__(thing, "__dict__") if has_dict else {}
        attributes = [Binding(namespace, name, value) for name, value in namespace.items()]
        if not self._is_users_class(kind):
            self.objects[id(thing)] = thing
            self._pending += (part for part in gc.get_referents(thing) if part is not namespace)
            for binding in attributes:
                self._follow(binding)
            return
        for name, slot in (item for base in kind.__mro__ for item in vars(base).items()):
            if type(slot) is MemberDescriptorType and name[:2] != "__" and hasattr(thing, name):
                attributes.append(Binding(thing, name, getattr(thing, name)))
        self._pending.append(kind)
        # A library's base class reads attributes and calls methods by names that no code here
        # mentions.
        bases = [base for base in kind.__mro__[:-1] if not self._is_users_class(base)]
        if any(
            str(base.__module__).partition(".")[0] not in sys.stdlib_module_names for base in bases
        ):
            if isinstance(thing, MPI.Comm):
                self.objects[id(thing)] = thing
            self._mention({*namespace, *(name for base in bases for name in vars(base))})
        for binding in attributes:
            self._offer(binding)

    def _offer(self, binding: Binding) -> None:
        """Follow a binding if its name has been mentioned, and otherwise set it aside."""
        if binding.name in self.names or not _BY_ANY_NAME.isdisjoint(self.names):
            self._follow(binding)
        else:
            self._unnamed[binding.name].append(binding)

    def _mention(self, names: Iterable[str]) -> None:
        self.names.update(names)
        for name in sorted(names if _BY_ANY_NAME.isdisjoint(self.names) else self._unnamed):
            for binding in self._unnamed.pop(name, ()):
                self._follow(binding)

    def _follow(self, binding: Binding) -> None:
        self.bindings[id(binding.owner), binding.name] = binding
        if binding.name not in self._skipping:
            self._pending.append(binding.value)

    def _is_users(self, module: str, filename: str) -> bool:
        package = module.partition(".")[0]
        is_outside = bool(filename) and not sources.is_library(filename)
        return (
            is_outside
            or package == "__main__"
            or (package == self._package and package not in _PLUMBING)
        )

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        if module is None:  # It was run as a script, or is made by compiled code.
            return any(type(member) is FunctionType for member in vars(kind).values())
        return self._is_users(kind.__module__, getattr(module, "__file__", None) or "")


@functools.lru_cache(maxsize=4096)
def _mentioned(code: CodeType) -> tuple[frozenset[str], list[object]]:
    """The names and the numbers in the code, and in the functions that it defines."""
    constants = (x for inner in nested_code(code) for x in inner.co_consts)
    literals: list[object] = [x for x in constants if isinstance(x, float | complex | tuple)]
    return frozenset(names_in(code)), literals


@functools.lru_cache(maxsize=1024)
def _constants(module: ModuleType) -> list[str]:
    return [
        name
        for name, x in vars(module).items()
        if type(x) is float or isinstance(x, MPI.Comm) or x is MPI
    ]


class SavedState:
    """What a footprint holds now, so that calls which the program did not make can be undone."""

    def __init__(self, footprint: Footprint) -> None:
        self._arrays = [
            (x, x.copy())
            for x in footprint.arrays.values()
            if x.flags.writeable and not x.dtype.hasobject
        ]
        self._containers = [
            (x, dict(x) if isinstance(x, dict) else list(x)) for x in footprint.containers
        ]
        self._bindings = list(footprint.bindings.values())
        generators = [
            x
            for x in footprint.objects.values()
            if isinstance(x, np.random.BitGenerator | random.Random)
        ]
        if "random" in footprint.names:
            generators += random._inst, np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._generators: list[tuple[Any, Any]] = [
            (x, x.getstate() if isinstance(x, random.Random) else x.state) for x in generators
        ]

    def restore(self, keeps: Callable[[ndarray], bool] = lambda array: False) -> None:
        """Put everything back, except the contents of the arrays that the caller `keeps`."""
        for array, content in self._arrays:
            if not keeps(array):
                np.copyto(array, content)
        for container, items in self._containers:
            is_same = len(container) == len(items) and all(map(operator.is_, container, items))
            if not is_same:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for binding in self._bindings:
            if binding.get() is not binding.value:
                binding.put(binding.value)
        for generator, state in self._generators:
            if isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.state = state
