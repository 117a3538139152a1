"""What a kernel takes from outside its arguments: globals, closures, and the kernels that it calls.

The walk over its callees is made once in a recording. Only the variables are read at each call.
"""

import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import CellType, FunctionType, ModuleType

import numpy as np

from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.reach import names_in
from mpiad.capture.numba import jitclasses
from mpiad.capture.numba.numba_kinds import is_kernel, is_of_numba_mpi, source_of
from mpiad.capture.session import Session


class KernelSurroundings:
    """The surroundings of some functions, and of all that these call."""

    def __init__(
        self, functions: Iterable[object], methods: Iterable[Mapping[str, object]]
    ) -> None:
        """`methods` has those of the jitclasses that the functions are given."""
        self._variables: list[tuple[Mapping[str, object], str]] = []
        self._cells: list[CellType] = []
        self._methods = list(methods)
        self.of_numba_mpi: list[object] = []  # The functions and modules that are mentioned.
        self.draws = False  # Whether a generator of random numbers is mentioned.
        self._pending = {id(function): function for function in functions}
        visited: dict[int, object] = {}
        while self._pending:
            key, callee = self._pending.popitem()
            if key not in visited:
                visited[key] = callee
                self._visit(source_of(callee) or callee)

    def _visit(self, function: object) -> None:
        if jitclasses.is_a_jitclass(function):
            self._note(function)
        elif is_of_numba_mpi(function):
            self.of_numba_mpi.append(function)
        if type(function) is not FunctionType or sources.is_library(function.__code__.co_filename):
            return
        names = set(names_in(sources.plain_code(function.__code__)))
        namespaces: list[Mapping[str, object]] = [function.__globals__, *self._methods]
        cells = function.__closure__ or ()
        self._cells += cells
        things, modules = _contents(cells), set[int]()
        while things or namespaces:
            for namespace in namespaces:
                mentioned = names & namespace.keys()
                self._variables += [(namespace, name) for name in mentioned]
                things += [namespace[name] for name in mentioned]
            namespaces = []
            for thing in things:
                self._note(thing)
                if isinstance(thing, ModuleType | type) and id(thing) not in modules:
                    modules.add(id(thing))
                    namespaces.append(vars(thing))
            things = []

    def _note(self, thing: object) -> None:
        if isinstance(thing, ModuleType):
            self.draws |= thing is random or thing is np.random
            if is_of_numba_mpi(thing):
                self.of_numba_mpi.append(thing)
        elif jitclasses.is_a_jitclass(thing):
            methods = vars(thing)["class_type"].jit_methods
            self._methods.append(methods)
            self._pending[id(methods["__init__"])] = methods["__init__"]
        elif source_of(thing) or type(thing) is FunctionType:
            self._pending[id(thing)] = thing
        elif callable(thing):
            owner = getattr(thing, "__self__", None)
            self.draws |= isinstance(owner, random.Random | np.random.RandomState)
            self.draws |= getattr(thing, "__module__", "") in (
                "numpy.random",
                "numpy.random.mtrand",
            )

    def constants(self) -> list[object]:
        """The present values of the variables that could hold active data."""
        values = [namespace.get(name) for namespace, name in self._variables]
        values += _contents(self._cells)
        return [x for x in values if lineage.is_inexact(x) or type(x) is tuple]


def _contents(cells: Iterable[CellType]) -> list[object]:
    found = []
    for cell in cells:
        with suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    return found


class _Known(dict[tuple[object, ...], KernelSurroundings]):
    """Surroundings by a kernel, the kernels that it is given, and its instances' classes."""


def of_call(function: object, things: Sequence[object]) -> KernelSurroundings:
    """The surroundings of a function that is called with these arguments."""
    given = list(lineage.exposed(things))
    return KernelSurroundings([function, *filter(is_kernel, given)], map(_members, given))


def remembered(session: Session, function: object, things: Sequence[object]) -> KernelSurroundings:
    """The surroundings of a call, with one walk for all alike calls of a recording."""
    given = list(lineage.exposed(things))
    key = function, *filter(is_kernel, given), *filter(None, map(jitclasses.type_of, given))
    known = session.kept(_Known)
    if key not in known:
        known[key] = of_call(function, things)
    return known[key]


def _members(thing: object) -> Mapping[str, object]:
    properties = getattr(jitclasses.type_of(thing), "jit_props", {})
    getters = {name: kernels["get"] for name, kernels in properties.items() if "get" in kernels}
    return {**jitclasses.methods_of(thing), **getters}
