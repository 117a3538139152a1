"""Leaving the recording, and entering it again from mpiad's own code.

`hooks` imports every handler, so the handlers reach it through here, and only once they run.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from mpiad.capture.instrument import sources
from mpiad.capture.session import Call, Session
from mpiad.trace import sites


def _hooks() -> ModuleType:
    from mpiad.capture.dispatch import hooks

    return hooks


def current() -> Session | None:
    return _hooks().current()


def watched(call: Call, function: Any) -> Any:
    """What the program would call in place of the function, on the line of this call."""
    return _hooks().call(function, sites.site_number(call.site))


@contextmanager
def paused(functions: Iterable[FunctionType] = ()) -> Iterator[None]:
    """Nothing is recorded in the block, and these functions run at full speed."""
    codes = [(function, function.__code__) for function in functions]
    try:
        for function, code in codes:
            function.__code__ = sources.plain_code(code)
        with _hooks().paused():
            yield
    finally:
        for function, code in codes:
            function.__code__ = code
