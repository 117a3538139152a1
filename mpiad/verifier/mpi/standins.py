"""The table of what replaces mpi4py's methods and functions.

A call that is in neither list stops its rank.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

from mpiad.compat.cpython import replaced
from mpiad.compat.mpi4py import replace_methods
from mpiad.errors import user_site
from mpiad.runtime.garbage import rare_full_collections
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.failures import Invalid, blame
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
    "Flush_buffer",
    "Iflush_buffer",
    "_commctx_inter",
)
# These involve no other rank, or only call others.
_LOCAL = {
    *(
        "free",
        "fromhandle",
        "Is_inter",
        "Is_intra",
        "Get_parent",
        "Get_info",
        "Set_info",
        "Is_revoked",
        "Free_keyval",
    ),
    *("Create_errhandler", "Get_errhandler", "Call_errhandler"),
}
_AT_ANY_TIME = {"Is_initialized", "Is_finalized", "Wtime"}
_REJECTIONS = (MPI.Exception, TypeError, ValueError, BufferError, LookupError, OverflowError)

_table: dict[tuple[Any, str], Callable[..., Any]] = {}

# The real methods and functions, as in `real.Comm.Send(comm, ...)` and `real.Wtime()`.
real = SimpleNamespace(**vars(MPI))
for _kind in (*_CLASSES, MPI.Datatype, MPI.Op):
    setattr(
        real,
        _kind.__name__,
        SimpleNamespace(**{name: inspect.unwrap(getattr(_kind, name)) for name in dir(_kind)}),
    )


def stand_in(owner: Any, *names: str) -> Callable[[F], F]:
    """The function gets the running `Process` and then the call's own arguments."""

    def register(function: F) -> F:
        _table.update({(owner, name): function for name in names})
        return function

    return register


def integer(given: Any) -> int:
    """As mpi4py takes a rank or a tag, which may be a float such as `size / 2`."""
    return int(given) if hasattr(given, "__int__") else operator.index(given)


@contextmanager
def installed() -> Iterator[None]:
    """The stand-ins take effect whenever there is a current `Process`."""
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


def _is_replaced(kind: type, name: str, member: Any) -> bool:
    is_public = not name.startswith("_") and (callable(member) or isinstance(member, classmethod))
    return (kind, name) in _table or (kind in _CLASSES and is_public and name not in _LOCAL)


def _method(kind: type, name: str, member: Any) -> Any:
    function = _table.get((kind, name))
    label = name if function and kind is not MPI.File else f"{kind.__name__}.{name}"
    if isinstance(member, classmethod):
        return classmethod(_entry(member.__func__, label, function))
    return _entry(member, label, function)


def _entry(
    original: Callable[..., Any], name: str, function: Callable[..., Any] | None
) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        process = Process.current
        if process is None:
            return original(*args, **kwargs)
        outer = process.call, process.frame
        process.call, process.frame = name, sys._getframe(1)
        try:
            if process.is_finalized and name not in _AT_ANY_TIME:
                raise Invalid(
                    MPI.ERR_OTHER,
                    "MPI has been finalized.\nCall MPI.Finalize() last, or leave it out.",
                )
            return function(process, *args, **kwargs) if function else process.lack()
        except _REJECTIONS as error:
            blame(error, name, user_site())
            raise
        finally:
            process.call, process.frame = outer

    return call
