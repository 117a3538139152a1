"""Recording the messages to and from PROC_NULL, for an adjoint that is to be printed.

Such a *void* message does nothing, so no other recording has it. But the rank at the end of a chain
can only share its neighbours' text if it makes their calls too.

A void message starts as nodes that pruning removes. `unneeded` keeps it if it has a *twin*: the
message that another rank sends or receives in the same turn of the same line, and that the result
needs.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad import rules
from mpiad.capture.mpi import payloads
from mpiad.capture.mpi.messages import HANDLE, Completion, VoidMessage
from mpiad.capture.mpi.payloads import Selection
from mpiad.capture.session import Session
from mpiad.mpi_table import Role
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Op, Tape, Type, Value


def post(session: Session, kind: Role, comm: MPI.Comm, spec: object) -> Completion | None:
    """Log the post of a void message with this buffer, unless that holds no floats."""
    log, tape = session.log, session.tape
    void = VoidMessage(kind, log.comms.use(comm), tape.site, len(log.messages))
    log.voids.append(void)
    is_usable = spec.flags.forc if type(spec) is ndarray else type(spec) in (list, tuple)
    elements = payloads.select(session, spec) if is_usable else None
    if elements is None:
        return None
    if kind == "send" and (data := _settled(session, elements)):
        posted = tape.add(Op(tape_ops.dependence), (data,), HANDLE)
        return _completion(void, posted, lambda: tape.add(Op(tape_ops.dependence), ()))
    if kind == "send":
        return None

    def rewritten() -> Node | None:
        if (old := _settled(session, elements)) is None:
            return None
        same = Op.of(tape_ops.convert, shape=old.type[0], dtype=old.type[1])
        wait = tape.add(same, (old,), old.type)
        elements.write(session, *wait.outputs)
        return wait

    return _completion(void, tape.add(Op(tape_ops.dependence), (), HANDLE), rewritten)


def _completion(void: VoidMessage, posted: Node, waited: Callable[[], Node | None]) -> Completion:
    def complete(status: MPI.Status, received: object) -> None:
        if wait := waited():
            void.nodes = [posted, wait]

    return complete


def _settled(session: Session, elements: Selection) -> Value | None:
    """The value of the elements, unless an open receive may be filling them."""
    races = len(session.log.races)
    value = elements.read(session)
    return value if len(session.log.races) == races else None


def keep(tape: Tape, void: VoidMessage, tag: int, comm: rules.Communicator) -> Value:
    """Make the nodes a real post and wait with the twin's tag. Returns the data that they read."""
    posted, wait = void.nodes
    is_send = void.kind == "send"
    (data,) = posted.inputs if is_send else wait.inputs
    posted.inputs = (*posted.inputs, tape.integers((tag,)))
    wait.inputs = (*posted.outputs, *wait.inputs)
    posted.op, wait.op = (Op(_isend), Op(_wait_send)) if is_send else (Op(_irecv), Op(_wait_recv))
    for node in void.nodes:
        node.op = Op.of(node.op.function, context=rules.Context(comm, node.site), type=data.type)
        node.is_active = True
    posted.outputs[0].is_active = void.is_kept = True
    return data


# These are no functions of `messages`, so that no loop gets PROC_NULL in a table of its peers: the
# number differs among MPI libraries.


def _isend(x: jax.Array, tag: jax.Array, *, context: rules.Context, type: Type) -> jax.Array:
    return rules.isend(context, jnp.asarray(x), np.int32(MPI.PROC_NULL), tag[0])


def _wait_send(request: jax.Array, *, context: rules.Context, type: Type) -> list[jax.Array]:
    rules.wait_send(context, request, type[1])
    return []


def _irecv(tag: jax.Array, *, context: rules.Context, type: Type) -> jax.Array:
    return rules.irecv(context, jnp.zeros(*type), np.int32(MPI.PROC_NULL), tag[0])


def _wait_recv(
    request: jax.Array, old: jax.Array, *, context: rules.Context, type: Type
) -> jax.Array:
    return rules.wait_recv(context, request, jnp.asarray(old))[0]
