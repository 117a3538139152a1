"""Whether a function that is given JAX arrays is written for NumPy and mpi4py.

optax turns whatever parameters it gets into JAX arrays, so the arrays do not say. Nor can a
function that communicates be traced on trial: a rank that failed in the middle would leave the
others waiting for its messages. So the answer is read from all the code that the function can
reach, before any rank runs it. The first of these rules that applies decides:

1. Code that uses `mpiad.ops` is JAX's.
2. Code that passes buffers to mpi4py, or returns what its `allreduce` gives, is NumPy's.
3. Code that uses JAX, or a library built on it, is JAX's, unless it also takes results out of JAX.
   Then it is NumPy's if it exchanges data with mpi4py, or sends nothing and fails a trial.
4. Code that communicates with mpi4py is NumPy's.
5. Code that calls NumPy, SciPy, numba or `math`, and has no JAX arrays of its own, is NumPy's.
6. Any other is JAX's.

NumPy's code that uses JAX too is *mixed*. It is recorded, and gets JAX's arrays as they are.
"""

import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from enum import Enum, auto
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from mpiad import compat, mpi_table
from mpiad.capture import entry_of, is_library
from mpiad.capture.solvers.footprint import Binding, Footprint
from mpiad.gradient import containers
from mpiad.runtime.mpi import MPI
from mpiad.typing import UserFunction

_MESSAGES = frozenset({*mpi_table.TRANSFER_METHODS, *mpi_table.COLLECTIVE_METHODS})
# A JAX program may well wait for its peers, or share its settings.
_WITH_BUFFERS = frozenset(
    name for name in _MESSAGES if name[0].isupper() and not re.search("(?i)barrier|bcast", name)
)
_NUMERICAL = frozenset({"numpy", "scipy", "numba", "math"})
_NOT_ON_JAX = frozenset({*_NUMERICAL, "mpi4py", "mpiad", "__main__", *sys.stdlib_module_names})
_RETURNS_A_SUM = re.compile(r"\breturn [^#\n]*\.allreduce\(")
_EXCHANGES = re.compile(r"\.(i?send|i?recv|sendrecv|allreduce|allgather|alltoall)\(")
_STORES_AN_ITEM = re.compile(r"\] *[-+*/]?=[^=]")
_LEAVES_JAX = re.compile(r"\b(np|numpy)\.(as)?array\(|\bfloat\(|\.item\(")


class Dialect(Enum):
    JAX = auto()
    NUMPY = auto()
    MIXED = auto()


# For each function, the kinds of its latest arguments, and the answer for those.
_answers = WeakKeyDictionary[FunctionType, tuple[list[object], Dialect]]()


def as_numpy(thing: Any) -> object:
    """A JAX array as NumPy's, or as a number if it has no axes. Anything else stays as it is."""
    is_concrete = isinstance(thing, jax.Array) and not isinstance(thing, jax.core.Tracer)
    if is_concrete and getattr(thing.dtype, "kind", "V") in "biufc":
        return np.array(thing)[()] if thing.ndim == 0 else np.array(thing)
    return thing


def of(
    fn: UserFunction,
    args: Sequence[object],
    can_be_traced: Callable[[], bool],
    prefers_tracing: bool = False,
) -> Dialect:
    """What the function is written for, though there are JAX arrays in its arguments.

    `can_be_traced` makes the trial. If the caller `prefers_tracing`, rule 5 needs a failed one too.
    """
    if compat.is_jitted(fn):
        return Dialect.JAX
    judge = functools.partial(_judge, fn, args, can_be_traced, prefers_tracing)
    if type(fn) is not FunctionType:
        return judge()
    kinds: list[object] = [prefers_tracing, *(getattr(x, "__code__", type(x)) for x in args)]
    if fn not in _answers or _answers[fn][0] != kinds:
        _answers[fn] = kinds, judge()
    return _answers[fn][1]


def can_be_traced(function: UserFunction, *args: object) -> bool:
    """Make a trial. Any failure but that of needing a tracer's value is left for the real trace."""
    try:
        compat.trace(function, *args)
    except Exception as error:
        return not any(map(_needs_a_value, (error, error.__cause__)))
    return True


def _needs_a_value(error: BaseException | None) -> bool:
    is_an_assignment = isinstance(error, TypeError) and "immutable" in str(error)
    return is_an_assignment or isinstance(error, jax.errors.JAXTypeError)


def _judge(
    fn: UserFunction,
    args: Sequence[object],
    can_be_traced: Callable[[], bool],
    prefers_tracing: bool,
) -> Dialect:
    # The JAX arrays that remain are its own.
    args = containers.mapped(lambda x: None if isinstance(x, jax.Array) else x, args)
    found = Footprint(fn, *args)
    names = found.names
    bindings = found.bindings.values()
    named = [b for b in bindings if b.name in names or type(b.owner) is CellType]
    used = [fn, *args, *(binding.value for binding in named)]
    modules = {_module_of(thing) for thing in used if not isinstance(thing, jax.Array)}
    modules |= {name for name in names if name.startswith(("jax", "mpiad")) and name in sys.modules}
    packages = {module.partition(".")[0] for module in modules}
    if any(m.startswith("mpiad.ops") for m in modules) or ("mpiad" in modules and "ops" in names):
        return Dialect.JAX

    text = "".join(map(_source, found.codes))
    uses_jax = any(map(_is_on_jax, packages)) or ".at[" in text
    has_comm = any(isinstance(thing, MPI.Comm) for thing in found.objects.values())
    has_comm |= "COMM_WORLD" in names
    communicates = has_comm and not names.isdisjoint(_MESSAGES)
    entry = getattr(entry_of(fn), "__code__", None)
    if has_comm and (names & _WITH_BUFFERS or (entry and _RETURNS_A_SUM.search(_source(entry)))):
        return Dialect.MIXED if uses_jax else Dialect.NUMPY
    calls_numpy = any(_computes(binding, text) for binding in named)
    if uses_jax:
        is_like_numpy = _STORES_AN_ITEM.search(text) or _RETURNS_A_SUM.search(text)
        leaves_jax = _LEAVES_JAX.search(text) or (is_like_numpy and calls_numpy)
        is_mixed = leaves_jax and (_EXCHANGES.search(text) if communicates else not can_be_traced())
        return Dialect.MIXED if is_mixed else Dialect.JAX
    if communicates:
        return Dialect.NUMPY
    has_jax_arrays = any(isinstance(thing, jax.Array) for thing in found.objects.values())
    is_numpy = not has_jax_arrays and calls_numpy
    return Dialect.NUMPY if is_numpy and not (prefers_tracing and can_be_traced()) else Dialect.JAX


def _module_of(thing: Any) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    return str((thing if isinstance(thing, FunctionType | type) else type(thing)).__module__)


def _computes(binding: Binding, text: str) -> bool:
    """Whether the text calls a numerical library through this name. `np.pi` alone does not."""
    thing = binding.value
    is_maths = isinstance(thing, BuiltinFunctionType) and thing.__self__ is math
    if not is_maths and _module_of(thing).partition(".")[0] not in _NUMERICAL:
        return False
    members = r"[\w.]*" if isinstance(thing, ModuleType) else ""
    return bool(re.search(rf"\b{re.escape(binding.name)}{members}\(", text))


@functools.lru_cache(maxsize=256)
def _is_on_jax(package: str) -> bool:
    """Whether this is JAX, or an installed package of which some module has imported it."""
    if package in ("jax", "jaxlib"):
        return True
    path = getattr(sys.modules.get(package), "__file__", None)
    if package in _NOT_ON_JAX or not path or not is_library(path):
        return False
    loaded = list(sys.modules.items())
    own = [module for name, module in loaded if name.partition(".")[0] == package]
    return any(x is jax or x is jax.numpy for m in own for x in getattr(m, "__dict__", {}).values())


@functools.lru_cache(maxsize=256)
def _source(code: CodeType) -> str:
    try:
        return inspect.getsource(code)
    except OSError:
        return ""
