"""No table of a module's grows with the functions that a process has differentiated and dropped."""

import gc
import linecache
import sys
import weakref
from collections import deque

import numpy as np
import pytest

import mpiad
from mpiad.capture.instrument import twins
from mpiad.tables import Recent, put_weakly

# Each cell differs in its file, its lines, its class, its shapes and its exponent.
CELL = """
import numpy as np
from mpi4py import MPI

class Model:
    @property
    def weight(self):
        return {n}.0

def f(x):
    y{n} = Model().weight * (x / x[0]) ** {n}
    total = 0.0
    for element in x:
        total += element
    return MPI.COMM_SELF.allreduce(np.sum(np.asarray([Model()]).size * y{n} * 0) + {n} * total)
"""


def differentiate_a_new_function(n):
    name, source = f"<cell {n}>", "\n" * n + CELL.format(n=n)
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    namespace = {"__name__": f"cell{n}"}
    try:
        exec(compile(source, name, "exec"), namespace)
        np.testing.assert_allclose(mpiad.grad(namespace["f"])(np.ones(n)), n)
    finally:
        del linecache.cache[name]
    return weakref.ref(namespace["Model"])


def unbounded_tables():
    """The size of each container and unbounded cache in a module, or in an object there."""
    sizes = {}

    def measure(name, thing, depth):
        if hasattr(type(thing), "cache_info"):
            if thing.cache_info().maxsize is None:
                sizes[name] = thing.cache_info().currsize
        elif isinstance(thing, dict | list | set | deque | weakref.WeakKeyDictionary):
            sizes[name] = len(thing)
        owner = thing if isinstance(thing, type) else type(thing)
        if depth and str(owner.__module__).startswith("mpiad.") and owner is not Recent:
            for attribute, part in list(getattr(thing, "__dict__", {}).items()):
                measure(f"{name}.{attribute}", part, depth - 1)

    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("mpiad."):
            for name, thing in list(vars(module).items()):
                measure(f"{module_name}.{name}", thing, depth=2)
    return sizes


def empty_the_bounded_caches():
    for module_name, module in list(sys.modules.items()):
        for thing in list(vars(module).values()) if module_name.startswith("mpiad.") else ():
            if hasattr(type(thing), "cache_info") and thing.cache_info().maxsize is not None:
                thing.cache_clear()
            elif type(thing) is Recent:
                thing.clear()
    gc.collect()


@pytest.mark.tiers
def test_new_functions_leave_nothing_in_the_modules():
    def after(numbers):
        classes = list(map(differentiate_a_new_function, numbers))
        empty_the_bounded_caches()
        assert [kind for kind in classes if kind()] == []
        return unbounded_tables()

    after(range(3, 13))
    before, later = after(range(13, 23)), after(range(23, 33))
    assert "mpiad.trace.sites.SITES" in later
    del later["mpiad.trace.sites._numbers._free"]  # Slots of SITES, so it cannot outgrow that.
    assert {name: size for name, size in later.items() if size > before.get(name, 0) + 2} == {}


def test_a_function_keeps_its_instrumented_code_when_its_file_is_forgotten():
    def f(x):
        return x * x

    twin = weakref.ref(twins.twin_of(f.__code__, lambda: "".join(linecache.getlines(__file__))))
    empty_the_bounded_caches()
    assert twins.twin_of(f.__code__, pytest.fail) is twin() is not None
    assert mpiad.grad(f)(3.0) == 6.0


def test_the_entry_that_was_used_longest_ago_makes_room():
    table = Recent(most=2)
    for key in "abac":
        table.get_or_make(key, key.upper)
    assert (list(table.items()), table.misses) == ([("a", "A"), ("c", "C")], 3)


def test_a_weak_entry_goes_with_its_object():
    table, kept = {}, np.zeros(1)
    put_weakly(table, kept, "old")
    put_weakly(table, kept, "new")
    put_weakly(table, np.zeros(1), "gone")
    assert table == {id(kept): "new"}
