"""Calls that have no rule: what each may read and write, by the worst that its package allows.

There are three kinds of package. A *pure* one writes only where it is told to, and keeps nothing. A
*storage* one moves data to and from files. Any other is *foreign*: it may write to all that it can
reach, keep data or addresses for a later call, and use files. `losing.follow` then makes the call,
and marks what it has made as lost.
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

from mpiad.capture.dispatch.losing import LOADERS, NO_DERIVATIVE, follow
from mpiad.capture.dispatch.packages import (
    KEEP_TEXT,
    PURE,
    READ_THE_COMMAND_LINE,
    STORAGE,
    STORES,
    TABLES,
    is_a_keeper,
    name_of,
    names,
    package_of,
)
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, solver_inputs, storage, wrapped
from mpiad.capture.memory.buffers import C_DATA
from mpiad.capture.memory.keepers import Addresses, is_own_build
from mpiad.capture.memory.reach import captured, newness, reachable
from mpiad.capture.numpy import comparing
from mpiad.capture.session import ARRAY_TYPES, Call, Session, Unsupported
from mpiad.scripts import is_library
from mpiad.trace.tape import Value

# The methods of tables that may write to the arrays that they hold.
_TABLE_MUTATORS = re.compile(r"^__|^update$")
# Assigning to a name replaces a column, and overwrites nothing.
_HAVE_COLUMNS = {"DataFrame", "Dataset", "DataArray"}
# The functions with these names save data, also in the pure packages.
_SAVERS = re.compile(r"save|dump|write|^to_|tofile|ToVTK")
_MOVERS = {"rename", "renames", "replace", "link", "symlink"}  # Those of `os`.
_FILLERS = {"readinto", "readinto1", "read_direct", "pack_into"}
# These may read any file: another program, or a descriptor.
_ANY_FILE = re.compile(
    r"subprocess\.|mmap\.mmap$|(os|posix)\.(system|popen|spawn|posix_spawn|p?read)"
)
# NumPy's functions and methods that write to their first array without returning it.
_MUTATORS = names(
    """
    at copyto fill fill_diagonal itemset partition place put put_along_axis putmask resize
    setfield setitem shuffle sort byteswap __setitem__ __setstate__
    """
)
_UNCHANGED_BY_METHODS = (
    ndarray,
    np.generic,
    np.ufunc,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
)
# The methods of a k-d tree, which holds the points that it is given.
_QUERIES = ("query", "count_neighbors")
_COPIED = (
    "the {} loads it from a file with active data, or copies it together from its columns.\n"
    "Compute with one column at a time, or with NumPy arrays."
)
_KEPT = ", which may have kept the address of an array that now holds active data"
_KEPT_FIX = (
    "\nIf it reads only its arguments, say so with mpiad.register(..., reads_only=True). "
    "Otherwise register its\n"
    "derivative. mpiad.constant(...) would only leave its share out of the gradient"
)
_MAY_KNOW = (
    "mpiad has no derivative for {}, "
    "which may have kept the address of this array and written to it.\n"
    "If it reads only its arguments and writes to no array, "
    "say so with mpiad.register(..., reads_only=True)."
)
_BARE_ADDRESS = (
    "{} is given the bare address of active data, so mpiad cannot tell what it writes to.\n"
    "Pass array.ctypes.data_as(...), "
    "or say that it writes nothing with mpiad.register(..., reads_only=True)."
)
_UNKNOWN_OBJECT = (
    "Active data is stored in a compiled object of unknown origin, "
    "and could be read through another.\n"
    "Keep it in NumPy arrays, or wrap it in mpiad.constant(...) if it should count as fixed."
)
_HANDED_TO_JAX = (
    "Active data is handed to {}, which mpiad cannot follow in a function that it records.\n"
    "Communicate with mpi4py, and call JAX only for what it can trace."
)


def numbers_of(session: Session, table: object) -> ndarray:
    """The plain array of a table or a masked array. It is lost if it had to be copied or loaded."""
    if not session.touches(table):
        return np.asarray(table)
    numbers = wrapped.stored_numbers(table) if wrapped.is_wrapper(table) else None
    if numbers is None:
        numbers = np.asarray(table)
        if not session.shadow.find(numbers):
            session.lose(numbers, session.causes([table]), _COPIED.format(type(table).__name__))
    return numbers


def table_value(session: Session, table: object) -> Value:
    """The value of a table, such as a column of measurements. Most are passive.

    One that holds tracked data must have no NaN, which some of NumPy's functions would let it skip.
    """
    numbers = numbers_of(session, table)
    if session.touches(numbers) and wrapped.missing(numbers).any():
        raise Unsupported
    return session.operand(numbers)


def no_derivative(function: object) -> str:
    return NO_DERIVATIVE.format(name_of(function))


def call_unknown(session: Session, call: Call) -> Any:
    """Assume the worst of the call that its package allows."""
    package, name = package_of(call.function), getattr(call.function, "__name__", "")
    if package in ("jax", "jaxlib", "mpiad"):
        session.refuse(call, session.causes(_whole(call).things), _HANDED_TO_JAX)
        return call.run()
    if package in STORAGE:
        return _call_storage(session, call, package, name)
    what = name_of(call.function)
    if _ANY_FILE.match(what):
        read = storage.run_a_program(session, call.things)
        return follow(session, call, what, written=call.args[:1], extra=read)
    return (_call_pure if package in PURE else _call_foreign)(session, call, package)


def _call_storage(session: Session, call: Call, package: str, name: str) -> object:
    is_saver, is_loader = bool(_SAVERS.search(name)), bool(LOADERS.search(name))
    is_reading = not is_saver
    if package in ("io", "_io"):
        is_reading &= "read" in name or name == "__next__"
    elif package == "pathlib":
        is_reading &= not (isinstance(call.function, type) or hasattr(PurePath, name))
    loaded = storage.stored(session, call.things) if is_reading else []
    filled = call.things[1:] if name in _FILLERS else ()
    what = name_of(call.function)
    result = follow(session, _whole(call), what, filled, loaded, reads_a_file=package in STORES)
    if not is_loader and not isinstance(result, lineage.TEXT):
        is_sure = is_saver or package not in sys.stdlib_module_names
        if is_saver or name in _MOVERS or session.touches(*call.things):
            storage.save(session, call.things, loaded if name in _MOVERS else (), is_sure=is_sure)
    return result


def _call_pure(session: Session, call: Call, package: str) -> object:
    name = getattr(call.function, "__name__", "")
    whole = _whole(call)
    is_mover = package in ("os", "posix") and name in _MOVERS
    causes = session.causes(whole.things)
    loaded = storage.stored(session, call.things) if is_mover or LOADERS.search(name) else []
    if call.function is os.getenv:
        whole = _also_reaching(whole, [os.environ])
    before = snapshots(call.things) if causes else []
    written = _written_by_pure(call, name)
    receiver = _receiver(call, name)
    # Workers would need the functions pickled.
    if package == "scipy" and "workers" not in call.kwargs:
        losing = solver_inputs.losing(session, call, causes, no_derivative(call.function))
        whole = _also_reaching(losing, whole.things)
    if package in TABLES and not (_TABLE_MUTATORS.search(name) or _is_told_to_overwrite(call)):
        result = follow(session, whole, name_of(call.function), written, loaded, keepers=receiver)
    else:
        result = follow(session, whole, name_of(call.function), written + receiver, loaded)
    if is_mover or _SAVERS.search(name) or (causes and storage.files(call.things)):
        is_sure = not isinstance(result, lineage.TEXT) or bool(storage.files([result]))
        storage.save(session, call.things, loaded if is_mover else (), is_sure=is_sure)
    # A flag such as `overwrite_a` may have been given by position. And a library's own code passes
    # blank arrays for results, which stay blank where the program's data is zero.
    written = [*changed(before)]
    if sources.has_twins(call.site.file):
        written += [array for array, _ in before if _is_blank(session, array)]
    if causes and package in ("numpy", "scipy"):  # An argument that comes back was its `out`.
        returned = result if type(result) is tuple else (result,)
        arrays = (thing for thing in call.things if isinstance(thing, ndarray))
        written += [array for array in arrays if any(array is part for part in returned)]
    for array in written:
        session.lose(array, causes, no_derivative(call.function))
    return result


def _call_foreign(session: Session, call: Call, package: str) -> object:
    function, things = call.function, call.things
    is_standard = package in sys.stdlib_module_names
    what = name_of(function)
    if type(function) is FunctionType and not is_library(function.__code__.co_filename):
        what += ", whose source is missing, has changed since it was loaded, or nests too deeply"

    # What it may read without being given it.
    if package == "runpy":
        extra = session.shadow.values()
    else:
        extra = [*filter(None, [session.escaped.get(package)])]
    read = storage.content(session, things)
    loaded = [lineage.value(session, read)] if read else []
    # The standard library's readers share objects among their instances, so what they read is
    # marked more narrowly.
    if not is_standard:
        extra += loaded
    extra += storage.lent(session, {package, *(package_of(type(thing)) for thing in things)})
    unnamed = captured(function)
    if package in READ_THE_COMMAND_LINE:
        unnamed += sys.argv
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        unnamed += session.exposed.values()
        session.refuse(call, _at_bare_addresses(session, things, unnamed), _BARE_ADDRESS)

    addresses = session.kept(Addresses)
    may_keep = is_own_build(function, package) or is_a_keeper(package)
    call = _also_reaching(_whole(call), unnamed)
    causes = session.causes(call.things)
    suspected = addresses.causes(session, things) if may_keep else []
    reason = f"{what}{_KEPT}.{_KEPT_FIX}" if suspected and not causes else what
    is_parser = package == "configparser"
    result = follow(
        session, call, reason, call.things, extra + suspected, read=read, is_parser=is_parser
    )

    # Where it may have left what it has read.
    if may_keep:
        addresses.lose(session, causes + extra, call.things, _MAY_KNOW.format(what))
    if causes or _SAVERS.search(what) or package == "shutil":
        storage.save(session, things, loaded + suspected, is_sure=False)
    if session.shadow.derived and (package in KEEP_TEXT or not is_standard):
        text = lineage.inherited(session, storage.without_names(session, things))
        if text:
            causes.append(lineage.value(session, text))
    storage.escape(session, package, causes)
    storage.lend(session, package, result)
    return result


def _at_bare_addresses(
    session: Session, things: Sequence[Any], known: Sequence[object]
) -> list[Value]:
    """What integers and pointers lead to, other than the arrays that the call is known to reach."""
    pointers = (ctypes.c_void_p, ctypes._Pointer, type(ctypes.byref(ctypes.c_int())))
    addresses = [thing for thing in things if type(thing) is int and lineage.is_large(thing)]
    cast = [ctypes.cast(thing, ctypes.c_void_p) for thing in things if isinstance(thing, pointers)]
    addresses += [pointer.value or 0 for pointer in cast]
    if not addresses:
        return []
    # An object of ctypes shows what is in an array, but does not lead to the array, which could be
    # marked as lost.
    holders = [x for x in reachable([*things, *known]) if not isinstance(x, C_DATA)]
    reached = set(map(session.shadow.cause, holders))
    return [value for value in map(session.shadow.at, addresses) if value and value not in reached]


def _whole(call: Call) -> Call:
    """The call with its function among the arguments, since a spline, say, holds data too."""
    if isinstance(call.function, type | FunctionType):
        return call
    return _also_reaching(call, [call.function])


def get_item(session: Session, call: Call) -> object:
    """Index a library's container, which may be a file or an array in one."""
    container = call.args[0]
    package = package_of(type(container))
    extra = storage.in_files(session, [container]) if package in STORAGE else []
    if is_a_keeper(package):
        extra += session.kept(Addresses).causes(session)
    what = f"indexing a {type(container).__name__}"
    return follow(session, call, what, extra=extra, reads_a_file=package in STORES)


def set_item(session: Session, call: Call, container: Any) -> object:
    """Assign to an item of a library's container, or of an array that cannot be followed."""
    kind = type(container)
    package = package_of(kind)
    if package in STORAGE:
        storage.save(session, call.things)
    elif package == "builtins" and not hasattr(builtins, kind.__name__):
        # Its library gave it no module.
        session.refuse(call, session.causes(call.args[2:]), _UNKNOWN_OBJECT)
    elif package not in PURE and package not in sys.stdlib_module_names:
        storage.escape(session, package, session.causes(call.args[2:]))
    if kind in ARRAY_TYPES and container.dtype.kind in "iu":
        comparing.note_rounding(session, call.args[-1], "trunc", call.site)
    target = f"an array of {container.dtype}" if kind in ARRAY_TYPES else f"a {kind.__name__}"
    what = f"this assignment to {target}"
    if package in TABLES and kind.__name__ in _HAVE_COLUMNS and isinstance(call.args[1], str):
        return follow(session, call, what, keepers=[container])
    return follow(session, call, what, written=[container])


def access(session: Session, call: Call) -> object:
    """Read or write an attribute of a library's object."""
    thing, name, *value = call.args
    package = package_of(type(thing))
    keepers = [thing] if value else []
    written = []
    # A setter may fill the object's arrays, but leaves the value as it is.
    if value and package not in TABLES:
        is_other = newness(reachable(value))
        parts = reachable([thing], through_functions=False)
        written = [part for part in parts if isinstance(part, ndarray) and is_other(part)]
    extra = storage.lent(session, {package})
    if package in STORAGE and package != "pathlib":
        extra += storage.in_files(session, [thing])
    suspected = session.kept(Addresses).causes(session, value) if is_a_keeper(package) else []
    what = f"{type(thing).__name__}.{name}"
    if suspected and not value and not session.touches(thing):
        what += _KEPT
        extra += suspected
    result = follow(session, call, what, written, extra, keepers)
    storage.lend(session, package, result)
    return result


def _is_blank(session: Session, array: ndarray) -> bool:
    return not session.touches(array) and not array.any()


def snapshots(things: Iterable[Any]) -> list[tuple[ndarray, bytes]]:
    """The bytes of the inexact arrays among the things, to show later which have `changed`."""
    arrays = [thing for thing in things if type(thing) in ARRAY_TYPES and thing.dtype.kind in "fc"]
    return [(array, array.tobytes()) for array in arrays if array.flags.writeable]


def changed(before: list[tuple[ndarray, bytes]]) -> list[ndarray]:
    return [array for array, content in before if array.tobytes() != content]


def resume(session: Session, call: Call) -> object:
    """Advance a generator that began before the recording, and so is not instrumented."""
    generator = call.args[0]
    frame = generator.gi_frame
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names] if frame else []
    call = _also_reaching(call, named)
    what = f"{generator.__qualname__}, which began before the function did"
    return follow(session, call, what, written=call.things)


def _also_reaching(call: Call, things: Sequence[object]) -> Call:
    """A call that does the same, and shows these things among its arguments."""
    return Call(lambda *_: call.run(), (*call.things, *things), {}, call.site)


def _written_by_pure(call: Call, name: str) -> list[object]:
    """The arrays that a pure package's function is told to write to."""
    arrays = [thing for thing in call.things if isinstance(thing, ndarray)]
    if _is_told_to_overwrite(call):
        return [*arrays]
    written = [call.kwargs.get("out"), call.kwargs.get("output")]
    # These methods work in place, while the functions of the same names make copies.
    makes_a_copy = name in ("sort", "partition", "resize") and not _is_method(call)
    if (name in _MUTATORS and not makes_a_copy) or call.kwargs.get("copy") is False:
        written += arrays[:1]
    return written


def _receiver(call: Call, name: str) -> list[object]:
    """A method's object, if the call may change it."""
    if not _is_method(call) or name.startswith(_QUERIES) or _SAVERS.search(name):
        return []
    return [thing for thing in call.args[:1] if not isinstance(thing, _UNCHANGED_BY_METHODS)]


def _is_method(call: Call) -> bool:
    return "." in getattr(call.function, "__qualname__", "")


def _is_told_to_overwrite(call: Call) -> bool:
    flags = (x for name, x in call.kwargs.items() if name.startswith(("overwrite", "inplace")))
    return any(map(np.any, flags))
