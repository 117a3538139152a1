"""Choosing the handler of an mpi4py call.

A call that has none would move data out of the recorder's sight, so it is refused active data.
"""

import functools
import inspect
import threading
from collections.abc import Callable

from mpiad.capture.mpi import (
    mpi_collectives,
    mpi_messages,
    mpi_objects,
    mpi_operators,
    mpi_requests,
    mpi_waits,
    opaque,
    payloads,
    persistent,
)
from mpiad.capture.mpi.comms import plain
from mpiad.capture.mpi.messages import SYNCHRONISES, Sync
from mpiad.capture.mpi.remote import files, windows
from mpiad.capture.session import Call, Handler, Session
from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS, CollectiveRow, MpiMethod
from mpiad.runtime.mpi import MPI
from mpiad.runtime.startup import finalize_at_exit

_SIGNATURES = {
    **mpi_messages.SIGNATURES,
    **mpi_collectives.SIGNATURES,
    **mpi_objects.SIGNATURES,
    **mpi_operators.SIGNATURES,
}
_MODULES = (MPI.__name__, "mpi4py.util.pkl5")
_MATCHING = {name for name, method in TRANSFER_METHODS.items() if method.row.action == "match"}
_BARRIERS = {name for name, method in COLLECTIVE_METHODS.items() if not method.row.moves_data}
_COMPLETIONS = ("wait", "test", "get_status")
_CONSTRUCTORS = ("Dup", "Clone", "Create", "Split", "Sub", "Merge")
_REFUSAL = (
    "mpiad has no derivative for {}, and active data is involved.\n"
    "Use sends, receives and collectives "
    "from the thread that called mpiad,\n"
    "or wrap data that should count as fixed in mpiad.constant(...)."
)

persistent.install()


def find_handler(function: object) -> Handler | None:
    """The handler of one of mpi4py's functions, or None if its calls can run unwatched."""
    handler = _find_handler(function)
    if handler is None:
        return None
    is_poll = mpi_waits.is_a_poll(getattr(function, "__name__", ""))
    with_windows = functools.partial(windows.watching, handler)
    if handler is windows.window_call:  # It may make the first window.
        handler = with_windows
    return functools.partial(mpi_waits.watched, handler, with_windows, is_poll)


def _find_handler(function: object) -> Handler | None:
    owner, _, name = getattr(function, "__qualname__", "").rpartition(".")
    module = getattr(function, "__module__", "")
    if module not in _MODULES:
        return _refuse_active
    if owner.lower().endswith("comm"):
        return _comm_call
    if owner == "Request" and name.lower().startswith(_COMPLETIONS):
        return mpi_requests.complete
    if owner == "Prequest" and name.startswith("Start"):
        return mpi_requests.start
    if owner == "Message" and name.lower().endswith("recv"):
        return mpi_messages.receive_matched
    if owner == "Message" and name.lower().endswith("probe"):
        return mpi_messages.probe_and_match
    if (owner, name) == ("Op", "Reduce_local"):
        return mpi_operators.reduce_local
    if owner == "Datatype" and name.lower() == "free":
        return _free_datatype
    if name == "Finalize":  # It was imported by name, and so has escaped `kept_running`.
        return lambda session, call: finalize_at_exit()
    if owner == "File":
        return files.file_call
    if owner == "Win":
        return windows.window_call
    if name == "Get_address":
        return _get_address
    if owner in ("Status", "Request", "Prequest", "Group", "Info") or name in ("Wtime", "Status"):
        return None
    return _refuse_active


def _get_address(session: Session, call: Call) -> object:
    """Note the array, which a datatype may then name by its address alone."""
    payloads.note_addressed(session, call.things)
    return call.run()


def _comm_call(session: Session, call: Call) -> object:
    """The handler of every method of a communicator."""
    comm = call.args[0] if call.args else None
    name = call.function.__name__
    if name.endswith("_init"):  # No data moves until the request is started.
        return call.run()
    if not isinstance(comm, MPI.Comm) or not comm or threading.get_ident() != session.thread:
        return _refuse_active(session, call)
    session.log.begin_call(name)
    try:
        result = _on_a_communicator(session, call, comm, name)
    finally:
        session.log.call = None
    if method := COLLECTIVE_METHODS.get(name):
        _note_synchronisation(session, call, method, result)
    return result


def _note_synchronisation(
    session: Session, call: Call, method: MpiMethod[CollectiveRow], request: object
) -> None:
    """Log which ranks must have entered a collective before this one can leave it."""
    log, row = session.log, method.row
    used = log.comms.use(call.args[0])
    if row.among_neighbours or (used.is_inter and row.moves_data):
        return
    senders = used.members[row.combined(used.rank)] if row.combines else used.members
    if row.only_root:
        root = (dict(zip(method.parameters, call.args[1:])) | call.kwargs).get("root", 0)
        if row.only_root == "sends":
            senders = (used.members[root],)
        elif used.rank != root:
            senders = ()
    now = log.time + SYNCHRONISES
    log.syncs.append(sync := Sync((used.name, method.form), now, now, senders))
    if method.form == "nonblocking" and (entry := log.requests.get(id(request))):
        sync.acquired = None

        def complete(status: MPI.Status, received: object) -> None:
            sync.acquired = log.time + SYNCHRONISES
            entry[1](status, received)

        log.requests[id(request)] = entry[0], complete


def _on_a_communicator(session: Session, call: Call, comm: MPI.Comm, name: str) -> object:
    if signature := _SIGNATURES.get(name):
        if not _accepts(call.function, len(call.args), tuple(call.kwargs)):
            return call.run()  # mpi4py says what is wrong.
        return signature(session, call, plain(comm), *call.args[1:], **call.kwargs)
    comms = session.log.comms
    if name in _MATCHING:
        return mpi_messages.probe_and_match(session, call)
    if name in ("Free", "free", "Disconnect") and comm not in (MPI.COMM_WORLD, MPI.COMM_SELF):
        return None if comms.release(comm, may_keep=name != "Disconnect") else call.run()
    if name in _BARRIERS:
        comms.use(comm).needs_label = True
    result = _refuse_active(session, call)
    is_new = name.startswith(_CONSTRUCTORS)
    if is_new and isinstance(result, MPI.Comm) and result:
        comms.made(result)
    return result


@functools.lru_cache(maxsize=1024)
def _accepts(function: Callable[..., object], positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether the function takes so many positional arguments and these keywords."""
    try:
        inspect.signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _refuse_active(session: Session, call: Call) -> object:
    # MPI does not see the attributes that a subclass gives a communicator.
    things = [thing for thing in call.things if not isinstance(thing, MPI.Comm)]
    if getattr(call.function, "__name__", "")[:1].isupper():
        return opaque.run(session, call, opaque.behind(things), _REFUSAL)
    session.refuse(call, session.causes(things), _REFUSAL)
    return call.run()


def _free_datatype(session: Session, call: Call) -> object:
    session.log.datatypes.clear()  # Its handle may be used again.
    return call.run()
