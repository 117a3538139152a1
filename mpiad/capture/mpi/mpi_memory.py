"""Windows and files: places where one rank can leave data for another without a message."""

from typing import Any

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
    "mpiad has no derivative for {}, and active data is in its buffer, or in a window on one of the"
    " ranks.\nUse sends, receives and collectives, or wrap data that should count as fixed in"
    " mpiad.constant(...)."
)
_IN_A_WINDOW = (
    "Active data has been written to a window before this call of {}, and other ranks could read it"
    " unseen.\nSend it as a message, or wrap it in mpiad.constant(...) if it should count as fixed."
)
_ENDS_ACCESS = ("Fence", "Complete", "Unlock", "Flush", "Free", "free")


def windows(session: Session) -> list[MPI.Win]:
    """Another rank can reach into a window that this one never mentions, so all that exist are
    watched.
    """
    return [window for window in session.log.windows if window]


def expose(session: Session, call: Call, watched: list[MPI.Win]) -> None:
    """Before any MPI call, since it may tell another rank that a window is ready."""
    session.refuse(call, [*filter(None, map(session.shadow.cause, watched))], _IN_A_WINDOW)
    session.log.expose(session.causes(watched))


def refresh(session: Session, watched: list[MPI.Win]) -> None:
    """After any MPI call, since it may tell this rank that another has written.

    That is an error for active data.
    """
    for array in opaque.arrays(watched):
        if session.shadow.cause(array) and (owner := origin(array)[0]).dtype in TRACKED_DTYPES:
            shape, dtype = type_of(owner)
            op = Op.of(tape_ops.convert, shape=shape, dtype=dtype)
            node = session.tape.add(op, [session.shadow.read(owner)], (shape, dtype))
            node.real = np.array(owner, order="C")
            session.log.refreshed.append(node)
            session.shadow.write(owner, node.outputs[0])


def window_call(session: Session, call: Call) -> Any:
    name, log = call.function.__name__, session.log
    window = call.args[0] if call.args and isinstance(call.args[0], MPI.Win) else None
    given = dict(zip(parameters(call.function), call.args[1:])) | call.kwargs
    things = opaque.behind(call.things)
    if "target_rank" in given:
        session.refuse(call, log.exposed.outputs, _ONE_SIDED)
        if "Get" in name or "result" in given:
            log.fetches.append(
                (
                    window,
                    given["target_rank"],
                    opaque.behind([given.get("result", given["origin"])]),
                )
            )
    if window and name not in ("Free", "free"):
        things.append(window.tomemory())
    result = opaque.run(session, call, things, _ONE_SIDED)
    if isinstance(result, MPI.Win):
        log.windows.append(result)
    if name.startswith(_ENDS_ACCESS):
        fetches, log.fetches = log.fetches, []
        for fetch in fetches:
            if fetch[0] == window and given.get("rank", fetch[1]) == fetch[1]:
                opaque.overwrite(
                    session,
                    fetch[2],
                    "mpiad cannot tell which elements a one-sided call overwrites.",
                )
            else:
                log.fetches.append(fetch)
    return result


def file_call(session: Session, call: Call) -> Any:
    name, things = call.function.__name__.lower(), opaque.behind(call.things[1:])
    if "write" in name:
        storage.escape(session, "storage", session.causes(things))
    result = call.run()

    def complete(*_: Any) -> None:
        session.tape.site = call.site
        opaque.overwrite(
            session, things, unknown.no_derivative(call.function), storage.on_any_rank(session)
        )

    # The call that ends it is given the buffer again.
    if "read" not in name or name.endswith("_begin"):
        return result
    return session.log.keep(result, complete) if name.startswith("iread") else complete()
