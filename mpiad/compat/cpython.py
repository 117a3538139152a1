"""Patches to the interpreter and its standard library, and the layout of its objects.

`add_builtin` and `after_uncaught_exceptions` last for good. The context managers undo themselves.
"""

import builtins
import ctypes
import gc
import importlib
import logging
import platform
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, TracebackType
from typing import Any

from mpiad.compat.versions import Installed

# An object's fields start this many bytes after its `id`.
HEADER_BYTES = object.__basicsize__
# Later versions may pass an argument without counting it, so a count cannot tell a temporary.
COUNTS_EVERY_REFERENCE = sys.version_info < (3, 14)
# Later versions rewrite the code of all threads when the first starts tracing or the last stops.
TRACES_BY_THREAD = sys.version_info < (3, 12)

# From a loader and a module's name to the code that is to run. None stands for the usual code.
CodeSource = Callable[[SourceFileLoader, str], CodeType | None]


@contextmanager
def replaced(owner: object, /, **values: object) -> Iterator[None]:
    """Give attributes of a module or an instance other values for the length of the block."""
    originals = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(originals)


def replace_methods(kind: type, methods: Mapping[str, object]) -> None:
    """Write into the dictionary of an extension's class, which `setattr` refuses to change."""
    (namespace,) = gc.get_referents(vars(kind))
    namespace |= methods
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def set_local(frame: FrameType, name: str, value: object) -> None:
    """Assign to a variable of a running function."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # Until then, `f_locals` is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def add_builtin(name: str, value: object) -> None:
    """Make a name visible to the code of every module."""
    setattr(builtins, name, value)


def after_uncaught_exceptions(action: Callable[[], None]) -> None:
    """Call `action` whenever an exception has ended the program and has been shown."""
    previous = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            previous(kind, error, traceback)
        finally:
            action()

    sys.excepthook = hook


@contextmanager
def finding_modules_first(finder: Any) -> Iterator[None]:
    """Have imports in the block ask the finder's `find_spec` before any other."""
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


@contextmanager
def loading_code_from(source: CodeSource) -> Iterator[None]:
    """Have `source` give the code of every Python file that is loaded in the block.

    The loader's class is patched, since `runpy` and `spec_from_file_location` ask no finder. Only
    one such block may be open at a time.
    """

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        return source(loader, name) or super(SourceFileLoader, loader).get_code(name)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        del SourceFileLoader.get_code


def forget_import_locks(names: Iterable[str]) -> None:
    """Let another thread import these modules, even if one is in the middle of doing so."""
    if locks := _import_locks():
        for name in names:
            locks.pop(name, None)


def _import_locks() -> dict[str, object]:
    return vars(importlib)["_bootstrap"]._module_locks


def global_random() -> random.Random:
    """The generator behind the functions of `random`."""
    return vars(random)["_inst"]


def fresh_logging() -> list[tuple[object, dict[str, object]]]:
    """The objects that hold the state of `logging`, each with values that set it up anew.

    The loggers that exist already are kept.
    """
    root = logging.root
    return [
        (root, {"handlers": [], "level": logging.WARNING, "_cache": {}}),
        (root.manager, {"loggerDict": dict(root.manager.loggerDict)}),
    ]


def fields_of(thing: object, size: int) -> memoryview:
    """The first bytes after an object's header, writable. The caller keeps the object alive."""
    return memoryview((ctypes.c_char * size).from_address(id(thing) + HEADER_BYTES))


def check() -> None:
    python = Installed("Python", platform.python_version())
    python.require("the interpreter is CPython", sys.implementation.name == "cpython")
    number = 0.1
    python.require(
        "a float's value follows its header",
        fields_of(number, 8).tobytes() == bytes(ctypes.c_double(number)),
    )
    python.require(
        "SourceFileLoader inherits get_code",
        any("get_code" in vars(base) for base in SourceFileLoader.__mro__[1:]),
    )
    python.require(
        "random draws through its variables _inst and _urandom",
        hasattr(random, "_inst") and hasattr(random, "_urandom"),
    )
    python.require(
        "the root logger keeps its state in handlers, level and _cache",
        all(values.keys() <= vars(owner).keys() for owner, values in fresh_logging()),
    )
    with python.expecting("importlib keeps its locks in _module_locks"):
        _import_locks()


check()
