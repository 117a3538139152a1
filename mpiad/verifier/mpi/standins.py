"""The table of what replaces mpi4py's methods and functions.

A call that is in neither list stops its rank.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import GetSetDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import mpi4py

from mpiad.compat.cpython import replaced
from mpiad.compat.mpi4py import replace_methods
from mpiad.errors import user_site
from mpiad.runtime.garbage import rare_full_collections
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.failures import Invalid, blame, rejection
from mpiad.verifier.mpi.process import Process

F = TypeVar("F", bound=Callable[..., Any])

_COMMS = (
    MPI.Comm,
    MPI.Intracomm,
    MPI.Topocomm,
    MPI.Cartcomm,
    MPI.Graphcomm,
    MPI.Distgraphcomm,
    MPI.Intercomm,
)
_CLASSES = (
    *_COMMS,
    MPI.Request,
    MPI.Prequest,
    MPI.Grequest,
    MPI.Message,
    MPI.Group,
    MPI.File,
    MPI.Win,
    MPI.Session,
)
_FUNCTIONS = (
    "Open_port",
    "Publish_name",
    "Lookup_name",
    "Iflush_buffer",
    "_commctx_inter",
)
# These involve no other rank, or only call others.
_LOCAL = {
    *("free", "fromhandle", "Is_inter", "Is_intra", "Is_revoked", "Get_parent", "Free_keyval"),
    *("Get_info", "Set_info", "Create_errhandler", "Get_errhandler", "Call_errhandler"),
}
_AT_ANY_TIME = {"Is_initialized", "Is_finalized", "Wtime"}
_FINALIZED = "MPI has been finalized.\nCall MPI.Finalize() last, or leave it out."
_UNSTARTED = "MPI has not been started, since mpi4py.rc.initialize is off.\nCall MPI.Init() first."
_REJECTIONS = (MPI.Exception, TypeError, ValueError, BufferError, LookupError, OverflowError)

_table: dict[tuple[object, str], Callable[..., object]] = {}

# The real methods and functions, as in `real.Comm.Send(comm, ...)` and `real.Wtime()`.
real = SimpleNamespace(**vars(MPI))
for _kind in (*_CLASSES, MPI.Datatype, MPI.Op):
    setattr(
        real,
        _kind.__name__,
        SimpleNamespace(**{name: inspect.unwrap(getattr(_kind, name)) for name in dir(_kind)}),
    )


def stand_in(owner: object, *names: str) -> Callable[[F], F]:
    """Register the stand-in for some methods, properties or functions of a class or a module.

    It gets the running `Process` and then the call's own arguments.
    """

    def register(function: F) -> F:
        _table.update({(owner, name): function for name in names})
        return function

    return register


def integer(given: Any) -> int:
    """A rank or a tag as mpi4py takes it, which may be from a float such as `size / 2`."""
    return int(given) if hasattr(given, "__int__") else operator.index(given)


@contextmanager
def installed() -> Iterator[None]:
    """Put the stand-ins in place. They take effect whenever there is a current `Process`."""
    with ExitStack() as stack:
        for kind in (*_CLASSES, MPI.Datatype, MPI.Op):
            originals = {
                name: member
                for name, member in vars(kind).items()
                if _is_replaced(kind, name, member)
            }
            stack.callback(replace_methods, kind, originals)
            replace_methods(
                kind, {name: _method(kind, name, member) for name, member in originals.items()}
            )
        for name in {*_FUNCTIONS, *(name for owner, name in _table if owner is MPI)}:
            function = _entry(getattr(MPI, name), name, _table.get((MPI, name)))
            for module in filter(None, (MPI, sys.modules.get("mpi4py.util.pkl5"))):
                if hasattr(module, name):
                    stack.enter_context(replaced(module, **{name: function}))
        stack.enter_context(rare_full_collections())
        try:
            yield
        finally:
            Process.current = None


def _is_replaced(kind: type, name: str, member: object) -> bool:
    is_public = not name.startswith("_") and (callable(member) or isinstance(member, classmethod))
    return (kind, name) in _table or (kind in _CLASSES and is_public and name not in _LOCAL)


def _method(kind: type, name: str, member: Any) -> object:
    function = _table.get((kind, name))
    label = name if function and kind not in (MPI.File, MPI.Win) else f"{kind.__name__}.{name}"
    if isinstance(member, GetSetDescriptorType):
        return property(_entry(member.__get__, label, function))
    if isinstance(member, classmethod):
        return classmethod(_entry(member.__func__, label, function))
    return _entry(member, label, function)


def is_initialized(process: Process) -> bool:
    return process.is_initialized or process.is_live or bool(mpi4py.rc.initialize)


def _entry(
    original: Callable[..., object], name: str, function: Callable[..., object] | None
) -> Callable[..., object]:
    needs_mpi = name not in _AT_ANY_TIME
    starts_mpi = name.startswith("Init")

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        process = Process.current
        if process is None:
            return original(*args, **kwargs)
        outer_call, outer_frame = process.call, process.frame
        process.call = name
        process.frame = frame = sys._getframe(1)
        tracer = process.tracer if outer_frame is None and Process.running() else None
        if tracer:
            tracer.rest()
        try:
            if needs_mpi and process.is_finalized:
                raise Invalid(MPI.ERR_OTHER, _FINALIZED)
            if needs_mpi and not starts_mpi and not is_initialized(process):
                raise Invalid(MPI.ERR_OTHER, _UNSTARTED)
            return function(process, *args, **kwargs) if function else process.lack()
        except _REJECTIONS as error:
            owner = getattr(args[0], "handle", None) if args else None
            if isinstance(error, MPI.Exception) and owner in process.fatal:
                process.faults.append(rejection(process.rank, name, user_site(), str(error)))
                process.stop()
            blame(error, name, user_site())
            raise
        finally:
            process.call, process.frame = outer_call, outer_frame
            if tracer and tracer.watched:
                tracer.resume(frame)

    return call
