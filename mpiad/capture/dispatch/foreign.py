"""Watching *foreign* code, which may write to an array that it is not given.

It may have kept the array, or its address, from before the function began. A sweep of the recording
shows such a write, since it then misses the function's own result. But an unwound recording has no
sweep. So while one is made, all tracked arrays are compared around each piece of foreign code, and
a change has the tape cut into blocks after all.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import GeneratorType
from typing import ParamSpec, TypeVar

from mpiad.capture.dispatch.packages import keeps_nothing, package_of
from mpiad.capture.memory.buffers import Buffer, LentBuffer, origin
from mpiad.capture.memory.keepers import has_compiled_code
from mpiad.capture.session import Session
from mpiad.scripts import is_library

T = TypeVar("T")
P = ParamSpec("P")

# Comparing so many bytes for each entry of the tape costs about what unwinding saves.
_BYTES_AN_ENTRY, _SPARE_BYTES = 1 << 17, 1 << 26
_OF_A_GENERATOR = contextlib._GeneratorContextManager


def is_foreign(thing: object) -> bool:
    """Whether an object's methods may be foreign code."""
    kind: type = type(thing)
    if type(thing) is GeneratorType and (frame := thing.gi_frame):
        return _is_foreign_package(str(frame.f_globals.get("__name__")).partition(".")[0])
    if isinstance(thing, _OF_A_GENERATOR):
        return is_foreign(thing.gen)
    return _is_foreign_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_foreign_class(kind: type) -> bool:
    return any(map(_is_foreign_package, map(package_of, kind.__mro__)))


def _is_foreign_package(package: str) -> bool:
    if keeps_nothing(package):
        return False
    path = getattr(sys.modules.get(package), "__file__", None)
    is_users = package == "__main__" or (path and not is_library(path))
    return not is_users or has_compiled_code(package)


def meets(session: Session, *things: object) -> None:
    """Note objects whose methods will run where no hook can watch them."""
    if (residuals := session.shadow.residuals) and any(map(is_foreign, things)):
        residuals.is_in_doubt = True


def watched(session: Session, run: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `run`, which leads to foreign code, and look for writes that the shadow has missed."""
    residuals = session.shadow.residuals
    if not residuals or residuals.is_in_doubt:
        return run(*args, **kwargs)
    session.tape.settle()
    # The memory of an open receive changes by itself.
    buffers = [buffer for buffer in session.shadow.buffers() if not buffer.transits]
    residuals.compared_bytes += sum([buffer.nbytes for buffer in buffers])
    budget = _SPARE_BYTES + _BYTES_AN_ENTRY * len(session.tape.entries)
    if residuals.compared_bytes > budget or any(map(_may_be_freed, buffers)):
        residuals.is_in_doubt = True
        return run(*args, **kwargs)
    before = [
        (buffer, buffer.value, owner, owner.tobytes("A"))
        for buffer in buffers
        if (owner := buffer()) is not None
    ]
    try:
        return run(*args, **kwargs)
    finally:
        session.tape.settle()
        residuals.is_in_doubt |= any(
            buffer.value is value and owner.tobytes("A") != content
            for buffer, value, owner, content in before
        )


def _may_be_freed(buffer: Buffer) -> bool:
    """Whether the memory is a library's, which may have freed it, so that it must not be read."""
    lender = origin(buffer.owner)[1] if isinstance(buffer, LentBuffer) else None
    return not isinstance(lender, bytes | bytearray | None)
