"""The user's code that Python starts by itself: signal handlers, finalizers and gc callbacks.

It is instrumented like any other, and in the middle of a hook it would find the tape half written.
So it waits for a `safe_point`, which is each iteration of a loop and each call of a library that
has no rule.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from mpiad.capture.instrument import sources
from mpiad.capture.session import Call, Handler, Session
from mpiad.runtime import garbage
from mpiad.typing import UserFunction

# These modules keep the books. They neither block nor call the program's code.
_BOOKKEEPING = (
    "mpiad.capture.decisions",
    "mpiad.capture.dispatch.numbers",
    "mpiad.capture.memory.shadow",
    "mpiad.capture.memory.tracking",
    "mpiad.capture.memory.views",
    "mpiad.trace.stretches",
    "mpiad.trace.tape",
    garbage.__name__,  # The collector would swallow what a handler raises in one of its callbacks.
)
_SIGNALS = [number for number in signal.valid_signals() if isinstance(number, signal.Signals)]

PENDING: dict[int, "_Patient"] = {}  # By the signal's number.
_is_recording = False


class _Patient:
    """A signal handler that waits for a safe point if the recorder is busy."""

    def __init__(self, handler: UserFunction) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_recording and _keeps_the_books(frame):
            PENDING[number] = self
        else:
            self.handler(number, frame)


def _keeps_the_books(frame: FrameType | None) -> bool:
    """Whether bookkeeping is under way between this frame and the nearest of the program's."""
    while frame and sources.plain_code(frame.f_code) is frame.f_code:
        if str(frame.f_globals.get("__name__")).startswith(_BOOKKEEPING):
            return True
        frame = frame.f_back
    return False


def safe_point() -> None:
    """Run the collections and the signal handlers that are due."""
    garbage.collect_young()
    _deliver()


def _deliver() -> None:
    while PENDING and _is_main_thread():
        number, patient = PENDING.popitem()
        patient.handler(number, sys._getframe(1))


@contextmanager
def postponed() -> Iterator[None]:
    """Make interruptions wait for safe points, once the user's functions are instrumented."""
    global _is_recording
    has_signals = _is_main_thread() and not _is_recording
    with garbage.collections_on_request():
        try:
            if has_signals:
                _is_recording = True
                _replace_handlers(_patient)
            yield
        finally:
            if has_signals:
                _is_recording = False
                _replace_handlers(_original)
                _deliver()


def _set_handler(session: Session, call: Call) -> object:
    """The handler of `signal.signal`."""
    previous = call.run()
    if _is_recording:
        _replace_handlers(_patient)
    return _original(previous)


def _get_handler(session: Session, call: Call) -> object:
    return _original(call.run())


def _patient(handler: UserFunction) -> UserFunction:
    function = getattr(handler, "func", handler)  # It may be a partial, a method or an object.
    functions = function, getattr(function, "__func__", None), type(function).__call__
    return _Patient(handler) if any(map(sources.is_instrumented, functions)) else handler


def _original(handler: UserFunction) -> UserFunction:
    return handler.handler if type(handler) is _Patient else handler


def _replace_handlers(replacement: Callable[[UserFunction], UserFunction]) -> None:
    for number, handler in zip(_SIGNALS, map(signal.getsignal, _SIGNALS)):
        if callable(handler) and (new := replacement(handler)) is not handler:
            signal.signal(number, new)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


HANDLERS: dict[object, Handler] = {signal.signal: _set_handler, signal.getsignal: _get_handler}
