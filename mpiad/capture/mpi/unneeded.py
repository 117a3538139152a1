"""Dropping the active messages that no rank's result needs, such as those of a progress report.

A gradient just reverses them, with zeros, since finding them takes more rounds of communication.
A printed adjoint is better without them.

The unit is a line that receives, with the calls that lead to it. If the result needs one of its
messages, all of them stay, so that the iterations of a loop remain alike. Each round follows what
is needed back to such lines, and tells the other ranks their messages. The operands of those are
then needed too.
"""

from collections.abc import Hashable, Iterable, Sequence

from mpiad.capture.mpi.comms import UsedComm
from mpiad.capture.mpi.linking import numbered
from mpiad.capture.mpi.messages import Log, MessagePart
from mpiad.runtime.group import Group, Label
from mpiad.trace import tape_ops
from mpiad.trace.call_stacks import line_of
from mpiad.trace.tape import Node, Op, Value
from mpiad.trace.whole_blocks import as_block

_ALWAYS_KEPT = (tape_ops.guard, tape_ops.failing_guard, as_block)


def drop(
    group: Group,
    log: Log,
    labels: dict[UsedComm, Label],
    nodes: Sequence[Node],
    outputs: Iterable[Value],
) -> None:
    """Make pruning remove the messages that no output or guard needs. All ranks call this."""
    unneeded: dict[MessagePart, Hashable] = {}  # Each with the key that all its ends have.
    lines: dict[MessagePart, Hashable] = {}
    for message, channel, ordinal in numbered(log, labels):
        for path, part in message.parts.items():
            if part.nodes[0].is_active:
                unneeded[part] = channel, ordinal, path
                if message.kind != "send":
                    lines[part] = line_of(message.site), path
    needed = set(outputs)
    while True:
        _add_ancestors(needed, nodes)
        busy = {line for part, line in lines.items() if _is_read(part, needed)}
        mine = [key for part, key in unneeded.items() if lines.get(part) in busy]
        wanted = {key for theirs in group.gather(mine) for key in theirs}
        if not wanted:
            break
        for part in [part for part, key in unneeded.items() if key in wanted]:
            needed.update(part.nodes[0].inputs)
            del unneeded[part]
    for part in unneeded:
        for node in part.nodes:
            node.op = Op(tape_ops.dependence)


def _add_ancestors(needed: set[Value], nodes: Sequence[Node]) -> None:
    for node in reversed(nodes):
        if node.op.function in _ALWAYS_KEPT or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)


def _is_read(part: MessagePart, needed: set[Value]) -> bool:
    return any(value in needed for node in part.nodes for value in node.outputs)
