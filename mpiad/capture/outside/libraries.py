"""What mpiad knows of libraries: which objects can be compared, and what functions touch."""

import argparse
import functools
import inspect
import io
import logging
import random
import re
import sys
import tempfile
import threading
import types
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import jax
import numpy as np

from mpiad.capture.dispatch import display
from mpiad.capture.dispatch.packages import names, package_of
from mpiad.capture.jax import libraries as jax_libraries
from mpiad.capture.scipy import sparse_solves
from mpiad.runtime.mpi import MPI
from mpiad.scripts import is_library


class CallEffect(Enum):
    """What a call does besides computing with what it is given."""

    PURE = auto()
    MESSAGE = auto()
    OUTPUT = auto()
    CLOCK = auto()
    QUERY = auto()  # It asks a question that can be asked again at any time.
    LOAD = auto()  # It reads the file that its first argument names.
    OPEN = auto()  # Its mode says what it does.
    WORLD = auto()  # It reads something else.
    UNKNOWN = auto()


# These keep all their state in their objects. Other packages count as unknown.
_PLAIN = names(
    """
    abc array base64 binascii bisect builtins cmath collections contextlib copy copyreg csv
    dataclasses decimal enum fractions functools hashlib heapq itertools json math numba numbers
    numpy opt_einsum operator pandas pathlib pickle random re scipy statistics string struct
    textwrap types typing xarray yaml zlib posixpath
    """
)
_ALSO_COMPARED = frozenset({"argparse", "configparser", "datetime", "mpi4py"})
# Patterns for `package.name`, with white space between them. The first that matches decides.
# Leading underscores are dropped from the package.
_EFFECTS = {
    CallEffect.CLOCK: r"time\.(time|perf_counter|monotonic|process_time) mpi4py\.Wtime",
    CallEffect.OPEN: r"(io|builtins|pathlib|gzip)\.open h5py\.File netCDF4\.Dataset",
    CallEffect.QUERY: r"""
        (genericpath|posixpath|posix|pathlib)\.(_path_)?(l?exists|is_?(file|dir|link)|getsize)
        (genericpath|posixpath|posix|pathlib)\.(_path_)?\w*cwd os\.getenv
        (posixpath|pathlib)\.(abspath|realpath|resolve|absolute|expand\w+|home)
        logging\.(isEnabledFor|getEffectiveLevel)
    """,
    CallEffect.PURE: r"""
        (pickle|json|yaml)\.(safe_)?(loads?|dumps) logging\.getLogger posix\.fspath mpiad\.constant
        io\.(read\w*|close|seek|tell|__\w+__) os\.get collections\.\w+
        pandas\.to_(numpy|list|dict|frame) mpi4py\.(from|to)_numpy_dtype
    """,
    CallEffect.LOAD: r"""
        numpy\.(load|loadtxt|genfromtxt|fromfile|fromregex) scipy\.(loadmat|load_npz|mmread)
        pathlib\.read_(text|bytes) pandas\.read_(csv|table|json|pickle|parquet)
    """,
    CallEffect.OUTPUT: rf"""
        builtins\.print (io|csv|pathlib|gzip)\.(write\w*|flush) (pickle|json|yaml)\.(safe_)?dump
        (numpy|scipy|pandas|xarray)\.(\w*(save|write|dump|assert_)\w*|to_\w+|info|plot|show\w*)
        numpy\.(tofile|set_?printoptions|seterr|asarray_chkfinite)
        (os|posix|pathlib)\.(makedirs|mkdir|fsync|touch|remove|unlink|rename|replace) time\.sleep
        (logging|pprint|h5py|netCDF4|meshio|pyevtk)\.(?!read)\w+ warnings\.warn gc\.collect
        ({"|".join(display.HANDLERS)})\.(?!get|imread|ginput)\w+ contextlib\.redirect_\w+
    """,
    CallEffect.WORLD: r"""
        builtins\.(input|eval|exec|__import__|breakpoint) contextlib\.chdir random\.SystemRandom
        (numpy|scipy|pandas|xarray)\.(\w*(read|open|load|memmap|netcdf|File|Store)\w*|now|today)
        pathlib\.(l?stat|r?glob|iterdir|walk|is_(?!absolute|relative)\w+)
        pathlib\.(\w*link\w*|rmdir|chmod|samefile)
        mpi4py\.(\w*_attr|Spawn\w*|Accept|Connect|Join|Disconnect|Abort|Finalize)
    """,
}
_PATTERNS = {effect: re.compile("|".join(text.split())) for effect, text in _EFFECTS.items()}
_OF_MPI = re.compile(
    r"\w*[cC]omm|Request|Prequest|Status|Datatype|Group|Message|Win|Op|\w+_mem|Compute_dims|Get_\w+"
)
_WRITING_TO_A_FILE = re.compile(
    r"mpi4py\.(Open|Close|Delete|Sync|Seek|Preallocate|Set_(view|size)|(W|Iw)rite\w*)"
)
_DRAWN = frozenset({"Artist", "Colorbar", "FigureCanvasBase", "AbstractMovieWriter", "PdfPages"})
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_BOOKKEEPING = re.compile(
    r"__(dict|weakref|doc|module|slot\w+|annot\w+|dataclass_\w+|orig_\w+|parameters)__|_abc_impl"
)
# Their decorators take the name of what they wrap.
_WRAPPING = ("contextlib", "functools", "numpy")
_UNCHANGING = (
    np.dtype,
    jax.Array,
    inspect.Signature,
    re.Pattern,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_UNCHANGING_BY_NAME = names(
    "_ArrayFunctionDispatcher cython_function_or_method _tuplegetter getset_descriptor"
)
_PYTHONS_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS_GENERATOR = np.random.rand.__self__  # type: ignore[attr-defined]
_IMMUTABLE_TYPE = 1 << 8  # A flag of every class that is written in C.


def is_users(package: str | None, thing: types.FunctionType | type | types.ModuleType) -> bool:
    """Whether a function, a class or a module is the user's. An installed `package` is too."""
    if type(thing) is types.FunctionType:
        # A dataclass has made it.
        if thing.__code__.co_filename == "<string>" and thing.__name__[:2] == "__":
            return False
        name = str(thing.__globals__.get("__name__"))
        file = thing.__code__.co_filename
    else:
        name = thing.__name__ if isinstance(thing, types.ModuleType) else str(thing.__module__)
        own = thing if isinstance(thing, types.ModuleType) else None
        top = sys.modules.get(name.partition(".")[0], own)
        if top is None:  # Its script has ended.
            return isinstance(thing, type) and is_written_in_python(thing)
        file = vars(top).get("__file__") or next(iter(vars(top).get("__path__", ())), name)
    first = name.partition(".")[0]
    if first in ("__main__", package):
        return True
    return first not in sys.builtin_module_names and not is_library(file)


def is_written_in_python(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def effect_of(function: object) -> CallEffect:
    """The effect of a library's function or class. A method is given without its object."""
    if jax_libraries.is_a_print(function):
        return CallEffect.OUTPUT
    if jax_libraries.is_traceable(function):
        return CallEffect.PURE
    package = package_of(function).lstrip("_")
    home = str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]
    if home in _WRAPPING:
        package = home
    name = f"{package}.{getattr(function, '__name__', '')}"
    for effect, pattern in _PATTERNS.items():
        if pattern.fullmatch(name):
            return effect
    # Many optimisers report their progress.
    if str(getattr(function, "__module__", "")).startswith("scipy.optimize"):
        return CallEffect.OUTPUT
    if package == "mpi4py":
        owner = getattr(function, "__qualname__", "").partition(".")[0]
        if owner == "File" and _WRITING_TO_A_FILE.fullmatch(name):
            return CallEffect.OUTPUT
        return CallEffect.MESSAGE if _OF_MPI.fullmatch(owner) else CallEffect.WORLD
    if package in _PLAIN or isinstance(function, np.ufunc) or _is_of_blas(function):
        return CallEffect.PURE
    is_standard = package in sys.stdlib_module_names and package != "ctypes"
    return CallEffect.WORLD if is_standard or package == "posix" else CallEffect.UNKNOWN


def _is_of_blas(function: object) -> bool:
    name = getattr(function, "__name__", "").rpartition(" ")[2]
    modules = (sys.modules.get(f"scipy.linalg.{library}") for library in ("blas", "lapack"))
    return any(getattr(module, name, None) is function for module in modules)


def is_plain(kind: type) -> bool:
    """Whether what `pickle` would take of its objects is all that they hold."""
    return str(kind.__module__).partition(".")[0].lstrip("_") in _PLAIN | _ALSO_COMPARED


def is_stateless(kind: type) -> bool:
    """Whether a base class adds nothing to its objects that their attributes do not show."""
    return kind is object or kind.__module__ in ("abc", "typing") or is_a_namespace(kind)


def is_a_namespace(kind: type) -> bool:
    return kind is types.SimpleNamespace or kind in argparse.Namespace.__mro__[:-1]


def is_unchanging(thing: object) -> bool:
    if isinstance(thing, np.ufunc):
        return not wraps_a_function(thing)
    if isinstance(thing, _UNCHANGING) or type(thing).__name__ in _UNCHANGING_BY_NAME:
        return True
    return sparse_solves.is_factorisation(type(thing)) or _is_of_blas(thing)


def readable_parts(thing: Any, base: type) -> list[object]:
    """All that a program can learn from an object whose copy would not show it.

    This is known for a few classes. For all others the list is empty.
    """
    if isinstance(thing, logging.Logger):
        return [thing.level, thing.getEffectiveLevel(), thing.disabled]
    if base is tempfile.TemporaryDirectory:
        return [thing.name]
    return [vars(thing)] if base is threading.local else jax_libraries.parts_of(thing)


def wraps_a_function(thing: object) -> bool:
    """Whether this is a ufunc that `np.frompyfunc` has made."""
    return isinstance(thing, np.ufunc) and thing.__name__.endswith("(vectorized)")


def is_an_open_store(thing: Any) -> bool:
    """Whether this is a part of an HDF5 file that may be written to."""
    is_in_a_file = str(type(thing).__module__).startswith("h5py.") and hasattr(type(thing), "file")
    return is_in_a_file and bool(thing) and thing.file.mode != "r"


def is_a_stream_to_write(thing: object) -> bool:
    if thing is sys.stdout or thing is sys.stderr:
        return True
    if not isinstance(thing, io.IOBase) or isinstance(thing, io.StringIO | io.BytesIO):
        return False
    return not thing.closed and thing.writable()


def is_an_outlet(thing: object) -> bool:
    """Whether a program only writes to the thing, as to a log, a figure or a lock."""
    if isinstance(thing, io.IOBase):
        return thing is sys.stdout or thing is sys.stderr or thing.closed or not thing.readable()
    module = str(type(thing).__module__)  # `np.ctypeslib` makes classes that have none.
    if module.startswith("matplotlib.") and any(x.__name__ in _DRAWN for x in type(thing).__mro__):
        return True
    return isinstance(thing, (logging.Logger, logging.LoggerAdapter, *_LOCKS)) or module == "_csv"


def is_global_generator(thing: object) -> bool:
    return thing is _PYTHONS_GENERATOR or thing is _NUMPYS_GENERATOR


@functools.lru_cache(maxsize=4096)
def is_bookkeeping(name: str) -> bool:
    """Whether Python has put this in a class, to describe it."""
    return bool(_BOOKKEEPING.fullmatch(name))


def is_own_member(thing: object, is_users: Callable[[Any], bool]) -> bool:
    """Whether this is a library's function or class as the library defines it.

    It then holds nothing of the user's.
    """
    if type(thing) is types.FunctionType:
        module = sys.modules.get(thing.__module__)
        is_listed = module is not None and vars(module).get(thing.__name__) is thing
        return is_listed and not is_users(thing) and not is_users(module)
    if isinstance(thing, type):
        return not is_users(thing)
    return type(thing) is types.BuiltinFunctionType or is_unchanging(thing)


def variables(module: types.ModuleType) -> list[tuple[str, object]]:
    """A library's variables, such as `sys.argv`, and the modules that lead to more."""
    namespace = vars(module)
    return [(name, namespace.get(name)) for name in _variables(module, len(namespace))]


@functools.lru_cache(maxsize=256)
def _variables(module: types.ModuleType, count: int) -> list[str]:
    """The names for `variables`. `count` is the module's size, so that new names are found."""
    package = module.__name__.partition(".")[0]
    if package in ("numpy", "scipy", "jax", "numba", "mpiad", "math"):
        return []
    public = ((name, thing) for name, thing in vars(module).items() if name[0] != "_")
    named = [(name, thing) for name, thing in public if not callable(thing)]
    if package == "mpi4py":
        return [name for name, thing in named if thing is MPI or isinstance(thing, MPI.Comm)]
    is_standard = package in sys.stdlib_module_names
    return [name for name, _ in named if not (is_standard and name.isupper())]
