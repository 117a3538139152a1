"""Windows and files: places where one rank can leave data for another without a message."""

import numpy as np

from mpiad.capture.dispatch import unknown
from mpiad.capture.memory import storage
from mpiad.capture.memory.buffers import TRACKED_DTYPES, origin
from mpiad.capture.mpi import opaque
from mpiad.capture.mpi.persistent import parameters
from mpiad.capture.session import Call, Session, type_of
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op

_ONE_SIDED = (
    "mpiad has no derivative for {}, "
    "and active data is in its buffer, or in a window on one of the ranks.\n"
    "Use sends, receives and collectives, "
    "or wrap data that should count as fixed in mpiad.constant(...)."
)
_IN_A_WINDOW = (
    "Active data has been written to a window before this call of {}, "
    "and other ranks could read it unseen.\n"
    "Send it as a message, or wrap it in mpiad.constant(...) if it should count as fixed."
)
_OVERWRITTEN = "mpiad cannot tell which elements a one-sided call overwrites."
_ENDS_ACCESS = ("Fence", "Complete", "Unlock", "Flush", "Free", "free")


def windows(session: Session) -> list[MPI.Win]:
    """All windows that have not been freed.

    Another rank can reach into a window that this one never mentions, so all of them are watched.
    """
    return [window for window in session.log.windows if window]


def expose(session: Session, call: Call, watched: list[MPI.Win]) -> None:
    """Refuse active data in the windows.

    This comes before any MPI call, since that may tell another rank that a window is ready.
    """
    session.refuse(call, [*filter(None, map(session.shadow.cause, watched))], _IN_A_WINDOW)
    session.log.expose(session.causes(watched))


def refresh(session: Session, watched: list[MPI.Win]) -> None:
    """Record what the windows now hold, which is an error later if they held active data.

    This comes after any MPI call, since that may tell this rank that another has written.
    """
    for array in opaque.arrays(watched):
        if not session.shadow.cause(array):
            continue
        owner = origin(array)[0]
        if owner.dtype in TRACKED_DTYPES:
            shape, dtype = type_of(owner)
            op = Op.of(tape_ops.convert, shape=shape, dtype=dtype)
            node = session.tape.add(op, [session.shadow.read(owner)], (shape, dtype))
            node.real = np.array(owner, order="C")
            session.log.refreshed.append(node)
            session.shadow.write(owner, node.outputs[0])


def window_call(session: Session, call: Call) -> object:
    """The handler of every method of a window."""
    name = call.function.__name__
    log = session.log
    window = call.args[0] if call.args and isinstance(call.args[0], MPI.Win) else None
    given = dict(zip(parameters(call.function), call.args[1:])) | call.kwargs
    things = opaque.behind(call.things)
    if "target_rank" in given:
        session.refuse(call, log.exposed.outputs, _ONE_SIDED)
        if "Get" in name or "result" in given:
            target = opaque.behind([given.get("result", given["origin"])])
            log.fetches.append((window, given["target_rank"], target))
    if window and name not in ("Free", "free"):
        things.append(window.tomemory())
    result = opaque.run(session, call, things, _ONE_SIDED)
    if isinstance(result, MPI.Win):
        log.windows.append(result)
    if name.startswith(_ENDS_ACCESS):
        _complete_fetches(session, window, given)
    return result


def _complete_fetches(session: Session, window: MPI.Win | None, given: dict[str, object]) -> None:
    """Note that the window's open Gets have filled their buffers: all, or those from one rank."""
    log = session.log
    fetches, log.fetches = log.fetches, []
    for fetch in fetches:
        its_window, rank, target = fetch
        if its_window == window and given.get("rank", rank) == rank:
            opaque.overwrite(session, target, _OVERWRITTEN)
        else:
            log.fetches.append(fetch)


def file_call(session: Session, call: Call) -> object:
    """The handler of every method of an MPI file."""
    name = call.function.__name__.lower()
    things = opaque.behind(call.things[1:])
    if "write" in name:
        storage.escape(session, "storage", session.causes(things))
    result = call.run()

    def complete(*_: object) -> None:
        session.tape.site = call.site
        reason = unknown.no_derivative(call.function)
        opaque.overwrite(session, things, reason, storage.on_any_rank(session))

    # The call that ends a split read is given the buffer again.
    if "read" not in name or name.endswith("_begin"):
        return result
    if name.startswith("iread"):
        return session.log.keep(result, complete)
    complete()
    return None
