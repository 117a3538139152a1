"""Leaving the recording, and entering it again from mpiad's own code.

A handler that calls back into the program, as a solver's does, acts as a part of that program. So
it reaches the hooks as instrumented code does, through the builtin `__mpiad__`, and depends on no
more of them than `Hooks` lists.
"""

import builtins
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Protocol

from mpiad.capture.instrument import sources
from mpiad.capture.session import Call, Session
from mpiad.trace import sites
from mpiad.typing import UserFunction


class Hooks(Protocol):
    """What a handler may ask of the module that instrumented code calls."""

    def current(self) -> Session | None: ...

    def call(self, function: object, site: int) -> UserFunction: ...

    def paused(self) -> AbstractContextManager[None]: ...


def _hooks() -> Hooks:
    return builtins.__mpiad__  # type: ignore[attr-defined]


def current() -> Session | None:
    """The recording that is in progress on this rank, unless it is paused."""
    return _hooks().current()


def watched(call: Call, function: object) -> UserFunction:
    """What the program would call in place of the function, on the line of this call."""
    return _hooks().call(function, sites.site_number(call.site))


@contextmanager
def paused(functions: Iterable[FunctionType] = ()) -> Iterator[None]:
    """Record nothing in the block, and run these functions uninstrumented, at full speed."""
    codes = [(function, function.__code__) for function in functions]
    try:
        for function, code in codes:
            function.__code__ = sources.plain_code(code)
        with _hooks().paused():
            yield
    finally:
        for function, code in codes:
            function.__code__ = code
