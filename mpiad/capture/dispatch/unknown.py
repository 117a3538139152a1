"""Calls that have no rule. Whatever they could have made from tracked data is marked as lost.

That is an error only if the objective turns out to depend on it.
"""

import builtins
import ctypes
import os
import random
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, solver_inputs, storage
from mpiad.capture.memory.buffers import C_DATA, SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.keepers import Kept, has_compiled_code, is_own_build
from mpiad.capture.memory.reach import captured, is_opaque, newness, reachable
from mpiad.capture.session import ARRAY_TYPES, Call, Session, Unsupported, fresh
from mpiad.trace.tape import Value

# These write only where they are told to and keep nothing for later.
_PURE = {
    "numpy",
    "scipy",
    "math",
    "cmath",
    "builtins",
    "operator",
    "_operator",
    "statistics",
    "itertools",
    "functools",
}
_PURE |= {
    "random",
    "_random",
    "time",
    "datetime",
    "os",
    "posix",
    "posixpath",
    "sys",
    "re",
    "decimal",
    "fractions",
}
_PURE |= {"hashlib", "_hashlib", "zlib", "binascii", "base64"}
_PURE |= {
    "pandas",
    "xarray",
    "sklearn",
    "PIL",
    "imageio",
    "meshio",
    "pyevtk",
    "tabulate",
    "numexpr",
}
# The methods of these may store what they are given, but write to no array that exists unless told
# to or named here.
_TABLES = {"pandas", "xarray"}
_TABLE_MUTATORS = re.compile(r"^__|^update$")
# Assigning to a name replaces a column, and overwrites nothing.
_HAVE_COLUMNS = {"DataFrame", "Dataset", "DataArray"}
# These write tracked data to files or bytes, and read back what may have been written.
_STORAGE = {"pickle", "_pickle", "json", "_struct", "csv", "_csv", "io", "_io", "pathlib"}
_STORES = {"h5py", "netCDF4", "zarr"}
_STORAGE |= {*_STORES, "yaml"}
# So do the functions with these names in the pure packages.
_SAVERS = re.compile(r"save|dump|write|^to_|tofile|ToVTK")
_LOADERS = re.compile(r"load|read|open|from(file|txt|regex|buffer)|memmap")
_MOVERS = {"rename", "renames", "replace", "link", "symlink"}  # Those of `os`.
_FILLERS = {"readinto", "readinto1", "read_direct", "pack_into"}
# These may read any file: another program, or a descriptor.
_ANY_FILE = re.compile(
    r"subprocess\.|mmap\.mmap$|(os|posix)\.(system|popen|spawn|posix_spawn|p?read)"
)
# The standard modules that may keep a text for a later call. Any other package may.
_KEEP_TEXT = {
    "_sqlite3",
    "sqlite3",
    "dbm",
    "shelve",
    "_socket",
    "socket",
    "ctypes",
    "_ctypes",
    "multiprocessing",
}
# These keep no array's address.
_KNOWN = {
    *_PURE,
    *_STORAGE,
    "jax",
    "jaxlib",
    "ml_dtypes",
    "mpi4py",
    "mpiad",
    "numba",
    "matplotlib",
    "mpl_toolkits",
}
# Nor do these, which are for files, pictures, settings, logs and watching a run.
_KNOWN |= {
    "tables",
    "h5netcdf",
    "cftime",
    "numcodecs",
    "pyarrow",
    "polars",
    "fastparquet",
    "adios2",
    "astropy",
    "cfgrib",
}
_KNOWN |= {
    "eccodes",
    "pygrib",
    "rasterio",
    "osgeo",
    "fiona",
    "segyio",
    "nibabel",
    "blosc",
    "blosc2",
    "lz4",
    "zstandard",
}
_KNOWN |= {
    "vtk",
    "vtkmodules",
    "pyvista",
    "cartopy",
    "contourpy",
    "kiwisolver",
    "cv2",
    "av",
    "plotly",
    "bokeh",
    "yt",
}
_KNOWN |= {
    "ruamel",
    "tomli",
    "orjson",
    "ujson",
    "simplejson",
    "msgpack",
    "lxml",
    "regex",
    "markupsafe",
    "pydantic",
}
_KNOWN |= {
    "pydantic_core",
    "google",
    "grpc",
    "sqlalchemy",
    "wrapt",
    "tornado",
    "zmq",
    "IPython",
    "ipykernel",
    "tqdm",
}
_KNOWN |= {
    "rich",
    "colorama",
    "loguru",
    "wandb",
    "mlflow",
    "tensorboard",
    "tensorboardX",
    "psutil",
    "pynvml",
    "memray",
}
_KNOWN |= {"threadpoolctl", "line_profiler", "pyinstrument", "coverage", "setproctitle"}
_READ_THE_COMMAND_LINE = {"argparse", "optparse"}
# NumPy's functions and methods that write to their first array without returning it.
_MUTATORS = {
    "at",
    "copyto",
    "fill",
    "fill_diagonal",
    "itemset",
    "partition",
    "place",
    "put",
    "put_along_axis",
}
_MUTATORS |= {
    "putmask",
    "resize",
    "setfield",
    "setitem",
    "shuffle",
    "sort",
    "byteswap",
    "__setitem__",
    "__setstate__",
}
_UNCHANGED_BY_METHODS = (
    ndarray,
    np.generic,
    np.ufunc,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
)
# Those of a k-d tree, which holds the points that it is given.
_QUERIES = ("query", "count_neighbors")
_REASON = "mpiad has no derivative for {}."
_HIDDEN = (
    "\nThe {} holds active data where mpiad cannot follow it. Compute with NumPy arrays instead."
)
_MAY_HAVE_WRITTEN = (
    "mpiad has no derivative for {}, which may have written to it.\n"
    "If it changes no argument, say so with mpiad.register(..., reads_only=True)."
)
_KEPT = ", which may have kept the address of an array that now holds active data"
_KEPT_FIX = (
    "\nIf it reads only its arguments, say so with mpiad.register(..., reads_only=True). Otherwise"
    " register its\nderivative, or wrap the result in mpiad.constant(...) if it should count as"
    " fixed"
)
_MAY_KNOW = (
    "mpiad has no derivative for {}, which may have kept the address of this array and written to"
    " it.\nIf it reads only its arguments and writes to no array, say so with mpiad.register(...,"
    " reads_only=True)."
)
_BARE_ADDRESS = (
    "{} is given the bare address of active data, so mpiad cannot tell what it writes to.\nPass"
    " array.ctypes.data_as(...), or say that it writes nothing with mpiad.register(...,"
    " reads_only=True)."
)
_UNKNOWN_OBJECT = (
    "Active data is stored in a compiled object of unknown origin, and could be read through"
    " another.\nKeep it in NumPy arrays, or wrap it in mpiad.constant(...) if it should count as"
    " fixed."
)
THROUGH_TEXT = (
    "it was made from text or integers that hold the digits of active data, which have no"
    " derivative.\nPass the data on as floats and arrays."
)
HANDED_TO_JAX = (
    "Active data was handed to JAX in a function that is being recorded.\n"
    "To differentiate a JAX function, pass JAX arrays as its arguments, or wrap it in jax.jit."
)


def package_of(function: Any) -> str:
    if type(function).__name__ == "fortran":  # Made by f2py, which may write to any argument.
        return "fortran"
    owner = getattr(function, "__objclass__", function)
    module = (
        getattr(owner, "__module__", None)
        or type(getattr(function, "__self__", function)).__module__
    )
    return str(module).partition(".")[0]


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(
        function, "__name__", type(function).__name__
    )
    package = package_of(function).lstrip("_")
    # It does not know its package.
    is_foreign_ufunc = isinstance(function, np.ufunc) and not hasattr(np, name)
    return (
        name
        if package in ("builtins", "main__", "ctypes") or is_foreign_ufunc
        else f"{package}.{name}"
    )


def is_table(thing: Any) -> bool:
    return hasattr(type(thing), "__array__") and package_of(type(thing)) in _TABLES


def table_value(session: Session, table: Any) -> Value:
    """Such as that of a column of measurements, which is mostly passive."""
    array = np.asarray(table)
    if array.dtype in TRACKED_DTYPES and (causes := session.causes([table])):
        return session.shadow.lose(array, causes, _HIDDEN.format(type(table).__name__).strip())
    if session.touches(table):
        raise Unsupported
    return session.operand(array)


def no_derivative(function: Any) -> str:
    return _REASON.format(name_of(function))


def call_unknown(session: Session, call: Call) -> Any:
    """Assume the worst of the call that its package allows."""
    package, name = package_of(call.function), getattr(call.function, "__name__", "")
    if package in ("jax", "jaxlib", "mpiad"):
        session.refuse(call, session.causes(_whole(call).things), HANDED_TO_JAX)
        return call.run()
    if package in _STORAGE:
        return _call_storage(session, call, package, name)
    if _ANY_FILE.match(name_of(call.function)):
        return follow(
            session,
            call,
            name_of(call.function),
            call.args[:1],
            storage.run_a_program(session, call.things),
        )
    return (_call_pure if package in _PURE else _call_foreign)(session, call, package)


def _call_storage(session: Session, call: Call, package: str, name: str) -> Any:
    is_saver, is_loader = bool(_SAVERS.search(name)), bool(_LOADERS.search(name))
    is_reading = not is_saver and (
        package not in ("io", "_io") or "read" in name or name == "__next__"
    )
    is_reading &= package != "pathlib" or not (
        isinstance(call.function, type) or hasattr(PurePath, name)
    )
    loaded = storage.stored(session, call.things) if is_reading else []
    result = follow(
        session,
        _whole(call),
        name_of(call.function),
        call.things[1:] if name in _FILLERS else (),
        loaded,
    )
    if not is_loader and not isinstance(result, lineage.TEXT):
        is_sure = is_saver or package not in sys.stdlib_module_names
        if is_saver or name in _MOVERS or session.touches(*call.things):
            storage.save(session, call.things, loaded if name in _MOVERS else (), is_sure=is_sure)
    return result


def _call_pure(session: Session, call: Call, package: str) -> Any:
    name, whole = getattr(call.function, "__name__", ""), _whole(call)
    is_mover = package in ("os", "posix") and name in _MOVERS
    causes = session.causes(whole.things)
    loaded = storage.stored(session, call.things) if is_mover or _LOADERS.search(name) else []
    whole = _also_reaching(whole, [os.environ]) if call.function is os.getenv else whole
    before = snapshots(call.things) if causes else []
    written, receiver = _written_by_pure(call, name), _receiver(call, name)
    # Workers would need the functions pickled.
    if package == "scipy" and "workers" not in call.kwargs:
        whole = _also_reaching(
            solver_inputs.losing(session, call, causes, no_derivative(call.function)), whole.things
        )
    if package in _TABLES and not (_TABLE_MUTATORS.search(name) or _is_told_to_overwrite(call)):
        result = follow(session, whole, name_of(call.function), written, loaded, keepers=receiver)
    else:
        result = follow(session, whole, name_of(call.function), written + receiver, loaded)
    if is_mover or _SAVERS.search(name) or (causes and storage.files(call.things)):
        is_sure = not isinstance(result, lineage.TEXT) or bool(storage.files([result]))
        storage.save(session, call.things, loaded if is_mover else (), is_sure=is_sure)
    # A flag such as `overwrite_a` may have been given by position. And a library's own code passes
    # blank arrays for results, which stay blank where the program's data is zero.
    written = changed(before)
    written += [
        array
        for array, _ in before
        if sources.has_twins(call.site.file) and _is_blank(session, array)
    ]
    if causes and package in ("numpy", "scipy"):  # An argument that comes back was its `out`.
        returned = result if type(result) is tuple else (result,)
        written += [
            thing
            for thing in call.things
            if isinstance(thing, ndarray) and any(thing is r for r in returned)
        ]
    for array in written:
        session.lose(array, causes, no_derivative(call.function))
    return result


def _call_foreign(session: Session, call: Call, package: str) -> Any:
    function, what = call.function, name_of(call.function)
    if type(function) is FunctionType and not sources.is_library(function.__code__.co_filename):
        what += ", whose source is missing, has changed since it was loaded, or nests too deeply"
    extra = (
        session.shadow.values()
        if package == "runpy"
        else [*filter(None, [session.escaped.get(package)])]
    )
    # The standard library's readers share objects among their instances, so what they read is
    # marked more narrowly.
    read = storage.content(session, call.things)
    loaded = [lineage.value(session, read)] if read else []
    extra += [] if package in sys.stdlib_module_names else loaded
    extra += storage.lent(session, {package, *(package_of(type(thing)) for thing in call.things)})
    things, unnamed = (
        call.things,
        [*captured(function), *(sys.argv if package in _READ_THE_COMMAND_LINE else ())],
    )
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        unnamed += session.exposed.values()
        session.refuse(call, _at_bare_addresses(session, things, unnamed), _BARE_ADDRESS)
    kept, may_keep = session.kept(Kept), is_own_build(function, package) or _is_a_keeper(package)
    call = _also_reaching(_whole(call), unnamed)
    causes, suspected = (
        session.causes(call.things),
        kept.causes(session, things) if may_keep else [],
    )
    reason = f"{what}{_KEPT}.{_KEPT_FIX}" if suspected and not causes else what
    result = follow(
        session,
        call,
        reason,
        call.things,
        extra + suspected,
        read=read,
        is_parser=package == "configparser",
    )
    if may_keep:
        kept.lose(session, causes + extra, call.things, _MAY_KNOW.format(what))
    if causes or _SAVERS.search(what) or package == "shutil":
        storage.save(session, things, loaded + suspected, is_sure=False)
    may_keep_text = session.shadow.derived and (
        package in _KEEP_TEXT or package not in sys.stdlib_module_names
    )
    if may_keep_text and (
        text := lineage.inherited(session, storage.without_names(session, things))
    ):
        causes.append(lineage.value(session, text))
    storage.escape(session, package, causes)
    storage.lend(session, package, result)
    return result


def _is_a_keeper(package: str) -> bool:
    """Whether an installed package has compiled code of which nothing is known."""
    return package not in _KNOWN and has_compiled_code(package)


def _at_bare_addresses(
    session: Session, things: Sequence[Any], known: Sequence[Any]
) -> list[Value]:
    """What integers and pointers lead to, other than the arrays that the call is known to reach."""
    pointers = (ctypes.c_void_p, ctypes._Pointer, type(ctypes.byref(ctypes.c_int())))
    addresses = [thing for thing in things if type(thing) is int and lineage.is_large(thing)]
    addresses += [
        ctypes.cast(thing, ctypes.c_void_p).value or 0
        for thing in things
        if isinstance(thing, pointers)
    ]
    # An object of ctypes shows what is in an array, but does not lead to the array, which could be
    # marked as lost.
    holders = (
        [x for x in reachable([*things, *known]) if not isinstance(x, C_DATA)] if addresses else []
    )
    reached = set(map(session.shadow.cause, holders))
    return [value for value in map(session.shadow.at, addresses) if value and value not in reached]


def _whole(call: Call) -> Call:
    """A callable object, such as a spline, may hold tracked data too."""
    return (
        call
        if isinstance(call.function, type | FunctionType)
        else _also_reaching(call, [call.function])
    )


def get_item(session: Session, call: Call) -> Any:
    """The container may be a file, or an array in one."""
    container = call.args[0]
    extra = (
        storage.in_files(session, [container]) if package_of(type(container)) in _STORAGE else []
    )
    extra += session.kept(Kept).causes(session) if _is_a_keeper(package_of(type(container))) else []
    return follow(session, call, f"indexing a {type(container).__name__}", extra=extra)


def set_item(session: Session, call: Call, container: Any) -> Any:
    if (package := package_of(type(container))) in _STORAGE:
        storage.save(session, call.things)
    elif package == "builtins" and not hasattr(builtins, type(container).__name__):
        # Its library gave it no module.
        session.refuse(call, session.causes(call.args[2:]), _UNKNOWN_OBJECT)
    elif package not in _PURE and package not in sys.stdlib_module_names:
        storage.escape(session, package, session.causes(call.args[2:]))
    kind = (
        f"an array of {container.dtype}"
        if type(container) in ARRAY_TYPES
        else f"a {type(container).__name__}"
    )
    has_columns = (
        package_of(type(container)) in _TABLES and type(container).__name__ in _HAVE_COLUMNS
    )
    if has_columns and isinstance(call.args[1], str):
        return follow(session, call, f"this assignment to {kind}", keepers=[container])
    return follow(session, call, f"this assignment to {kind}", written=[container])


def access(session: Session, call: Call) -> Any:
    """Read or write an attribute of a library's object."""
    thing, name, *value = call.args
    package, keepers, written = package_of(type(thing)), [thing] if value else [], []
    # A setter may fill the object's arrays, but leaves the value as it is.
    if value and package not in _TABLES:
        is_other, parts = newness(reachable(value)), reachable([thing], through_functions=False)
        written = [part for part in parts if isinstance(part, ndarray) and is_other(part)]
    extra = storage.lent(session, {package})
    extra += (
        storage.in_files(session, [thing]) if package in _STORAGE and package != "pathlib" else []
    )
    suspected = session.kept(Kept).causes(session, value) if _is_a_keeper(package) else []
    what = f"{type(thing).__name__}.{name}"
    if suspected and not value and not session.touches(thing):
        what, extra = what + _KEPT, extra + suspected
    result = follow(session, call, what, written, extra, keepers)
    storage.lend(session, package, result)
    return result


def _is_blank(session: Session, array: ndarray) -> bool:
    return not session.touches(array) and not array.any()


def snapshots(things: Iterable[Any]) -> list[tuple[ndarray, bytes]]:
    arrays = [thing for thing in things if type(thing) in ARRAY_TYPES and thing.dtype.kind in "fc"]
    return [(array, array.tobytes()) for array in arrays if array.flags.writeable]


def changed(before: list[tuple[ndarray, bytes]]) -> list[ndarray]:
    return [array for array, content in before if array.tobytes() != content]


def resume(session: Session, call: Call) -> Any:
    """Run a generator that was started before the recording, and so has code that is not
    instrumented.
    """
    generator = call.args[0]
    frame = generator.gi_frame
    call = _also_reaching(
        call, [frame.f_globals.get(name) for name in frame.f_code.co_names] if frame else []
    )
    return follow(
        session, call, f"{generator.__qualname__}, which began before the function did", call.things
    )


def _also_reaching(call: Call, things: Sequence[Any]) -> Call:
    return Call(lambda *_: call.run(), (*call.things, *things), {}, call.site)


def follow(
    session: Session,
    call: Call,
    what: str,
    written: Sequence[Any] = (),
    extra: Sequence[Value] = (),
    keepers: Sequence[Any] = (),
    read: Lineage | None = None,
    is_parser: bool = False,
) -> Any:
    """Run the call.

    If it could reach tracked data, or `extra`, then its results and `written` are lost.

    So are the `keepers` and whatever is new in them, but not the arrays that they held before. If
    the call reaches only text or integers with a lineage, or has `read` some, then just the numbers
    are lost, and all else gets that lineage. A call that `is_parser` computes nothing: a float that
    it returns is one of those in its text.
    """
    shadow = session.shadow
    given = list(reachable(call.things, with_exact=True))
    causes = [
        *extra,
        *filter(None, (shadow.cause(thing) for thing in given if type(thing) not in (int, str))),
    ]
    carriers = [thing for thing in given if lineage.own(shadow, thing)] if shadow.derived else []
    start = session.tape.position()
    result = call.run()
    # A callback may have fetched tracked data from anywhere.
    causes += session.tape.touched_since(start)
    if not (causes or carriers or read):
        return result
    session.tape.site = call.site
    if is_parser and type(result) is float:
        carriers = [thing for thing in carriers if type(thing) is not str or _shows(thing, result)]
    text = lineage.joined([lineage.own(shadow, thing) for thing in carriers], what)
    if text and not lineage.inherited(session, storage.without_names(session, call.things)):
        # A replay would not read another file.
        if session.keeps_guards and text.is_coarse and _LOADERS.search(what):
            session.unguardable([lineage.value(session, text)])
        text = None
    text = lineage.joined([text, read]) if read else text
    if not causes:
        return (
            _made_from_text(session, result, text, given, [*written, *keepers]) if text else result
        )
    causes += [lineage.value(session, text)] if text else []
    places = tuple(shadow.place(thing) for thing in given if isinstance(thing, ndarray))
    causes, reason = [shadow.depend(causes, (what, places))], _REASON.format(what)
    reason += _hidden_in(session, call.things)
    known, is_new = {id(thing) for thing in given}, newness(given)
    if not _are_uses_seen(result, known, what) or _may_hold_a_decision(written):
        session.unguardable(causes)

    for thing in reachable(written, through_functions=False):
        is_old_number = type(thing) in SCALAR_TYPES and id(thing) in known
        if not is_old_number and (not isinstance(thing, ndarray) or thing.flags.writeable):
            session.lose(
                thing, causes, _MAY_HAVE_WRITTEN.format(what) if thing is not result else reason
            )
    # An object that is lost already, such as an iterator, may have computed a number that it will
    # hand out later.
    for thing in reachable(
        [thing for thing in given if id(thing) in shadow.tainted], through_functions=False
    ):
        if type(thing) in SCALAR_TYPES and id(thing) not in known:
            session.lose(thing, causes, reason)
    # Even an argument that comes back may have been chosen by its value, but then its derivative is
    # right.
    if type(result) in SCALAR_TYPES and id(result) not in known:
        result = fresh(result)
    for thing in reachable([result, *keepers], through_functions=False):
        if is_new(thing) or any(thing is keeper for keeper in keepers):
            session.lose(thing, causes, reason)
    return _with_lineage(session, result, Lineage([*causes]), given, [*written, *keepers])


def _are_uses_seen(result: Any, known: set[int], what: str) -> bool:
    """Whether a decision on a call's result would be noticed.

    That of a saver is a count or a part of the file.
    """
    if type(result) in SCALAR_TYPES or type(result) is str:
        return id(result) not in known
    return (
        result is None
        or package_of(type(result)) in _STORES
        or (type(result) is int and "write" in what)
    )


def _with_lineage(
    session: Session, result: Any, found: Lineage, given: list[Any], written: list[Any]
) -> Any:
    """Give the lineage to the text and the large integers that a call has made."""
    shadow = session.shadow
    for holder in filter(is_opaque, written):
        lineage.pass_on(session, holder, found, given)
    if type(result) is str and any(result is thing for thing in given):
        # An object that has swallowed a text hands out blocks of it, which Python may share with
        # other code.
        blocks = lineage.joined(
            lineage.of_one(shadow, x) for x in given if x is result or is_opaque(x)
        )
        return lineage.pass_on(session, "".join((result, "")), blocks) if blocks else result
    lost = [
        thing for thing in lineage.exposed([result]) if type(thing) is bytes and shadow.knows(thing)
    ]
    return lineage.pass_on(session, result, found, [*given, *lost])


def _made_from_text(
    session: Session, result: Any, text: Lineage, given: list[Any], written: list[Any]
) -> Any:
    """For a call that has reached no tracked number, but text or integers that were made from some."""
    is_new = newness(given)
    result = fresh(result) if type(result) in SCALAR_TYPES and is_new(result) else result
    made = filter(is_new, reachable([result], through_functions=False))
    filled = (
        x for x in reachable(written, through_functions=False) if is_new(x) or _is_writable(x)
    )
    for thing in filter(lineage.is_numeric, [*made, *filled]):
        lineage.doubt(session, thing, text, THROUGH_TEXT)
    # An object that is given the text, and does not hold it as it is, may have converted it.
    holders = [*filter(is_new, lineage.exposed([result]))]
    holders += [
        thing
        for thing in written
        if not lineage.is_textual(thing) and not _holds(session, thing, text)
    ]
    for holder in filter(is_opaque, holders):
        lineage.give(session, holder, text)
    return _with_lineage(session, result, text, given, written)


def _holds(session: Session, thing: Any, text: Lineage) -> bool:
    held = lineage.inherited(session, [thing])
    return held is not None and set(text.parts) <= set(held.parts)


def _is_writable(thing: Any) -> bool:
    return isinstance(thing, ndarray) and thing.flags.writeable


def _shows(text: str, number: float) -> bool:
    return any(
        float(found) == abs(number)
        for found in re.findall(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text)
    )


def _hidden_in(session: Session, things: Sequence[Any]) -> str:
    """A call such as `np.sum` has a rule, and fails only because of what it is given."""
    held = (type(thing) for thing in things if id(thing) in session.shadow.tainted)
    return next((_HIDDEN.format(kind.__name__) for kind in held if package_of(kind) in _TABLES), "")


def _may_hold_a_decision(written: Sequence[Any]) -> bool:
    """Integers, booleans and the order of a container's items cannot be marked as lost."""
    arrays = (
        thing for thing in reachable(written, through_functions=False) if isinstance(thing, ndarray)
    )
    is_exact = any(array.dtype.kind not in "fcV" and array.flags.writeable for array in arrays)
    return is_exact or any(isinstance(thing, list | set | dict) for thing in written)


def _written_by_pure(call: Call, name: str) -> list[Any]:
    arrays = [thing for thing in call.things if isinstance(thing, ndarray)]
    if _is_told_to_overwrite(call):
        return arrays
    written = [call.kwargs.get("out"), call.kwargs.get("output")]
    is_function_with_a_mutating_twin = name in ("sort", "partition", "resize") and not _is_method(
        call
    )
    if (name in _MUTATORS and not is_function_with_a_mutating_twin) or call.kwargs.get(
        "copy"
    ) is False:
        written += arrays[:1]
    return written


def _receiver(call: Call, name: str) -> list[Any]:
    """A method's object, if the call may change it."""
    if not _is_method(call) or name.startswith(_QUERIES) or _SAVERS.search(name):
        return []
    return [thing for thing in call.args[:1] if not isinstance(thing, _UNCHANGED_BY_METHODS)]


def _is_method(call: Call) -> bool:
    return "." in getattr(call.function, "__qualname__", "")


def _is_told_to_overwrite(call: Call) -> bool:
    return any(
        key.startswith(("overwrite", "inplace")) and np.any(flag)
        for key, flag in call.kwargs.items()
    )
