"""Dropping the active messages that no rank's result needs, such as those of a progress report.

Finding them takes more rounds of communication, so most recordings just reverse them, with zeros.
A printed adjoint is better without them, and so are the replays of a function that has effects.

The unit is a line that receives, with the calls that lead to it. If the result needs one of its
messages, all of them stay, so that the iterations of a loop remain alike. Each round follows what
is needed back to such lines, and tells the other ranks their messages. The operands of those are
then needed too, and so are the `voids` whose twins they are.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from mpiad.capture.mpi import voids
from mpiad.capture.mpi.comms import UsedComm
from mpiad.capture.mpi.linking import numbered
from mpiad.capture.mpi.messages import Log, Message, MessagePart, VoidMessage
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
    owners: dict[MessagePart, Message] = {}
    lines: dict[MessagePart, Hashable] = {}
    for message, channel, ordinal in numbered(log, labels):
        for path, part in message.parts.items():
            if part.nodes[0].is_active:
                unneeded[part] = channel, ordinal, path
                owners[part] = message
                if message.kind != "send":
                    lines[part] = line_of(message.site), path
    turns = _turns(log)
    idle = [void for void in log.voids if void.nodes]
    # The private communicator for each of the program's. A void message can only use those.
    private = {
        message.used: dict(part.nodes[0].op.params)["context"].comm
        for part, message in owners.items()
    }
    needed = set(outputs)
    while True:
        _add_ancestors(needed, nodes)
        busy = {line for part, line in lines.items() if _is_read(part, needed)}
        mine = [key for part, key in unneeded.items() if lines.get(part) in busy]
        wanted = {key for theirs in group.gather(mine) for key in theirs}
        if not wanted:
            break
        tags = {}  # Of the messages that are now needed, by their turns.
        for part in [part for part, key in unneeded.items() if key in wanted]:
            needed.update(part.nodes[0].inputs)
            del unneeded[part]
            tags[turns[owners[part]]] = owners[part].tag
        twins = {turn: tag for theirs in group.gather(tags) for turn, tag in theirs.items()}
        for void in idle:
            tag = twins.get(turns[void], -1)  # That of a lower-case collective is negative too.
            if tag >= 0 and void.used in private and not void.is_kept:
                needed.add(voids.keep(log.tape, void, tag, private[void.used]))
    for part in unneeded:
        for node in part.nodes:
            node.op = Op(tape_ops.dependence)


def _turns(log: Log) -> dict[Message | VoidMessage, Hashable]:
    """For each message its line, its kind, and how many of that kind the line has posted before."""
    places: list[tuple[float, Message | VoidMessage]] = list(enumerate(log.messages))
    places += [(void.position - 0.5, void) for void in log.voids]
    counts = Counter[Hashable]()
    turns: dict[Message | VoidMessage, Hashable] = {}
    for _, message in sorted(places, key=lambda place: place[0]):
        key = tuple((site.file, site.line) for site in line_of(message.site)), message.kind
        turns[message] = key, counts[key]
        counts[key] += 1
    return turns


def _add_ancestors(needed: set[Value], nodes: Sequence[Node]) -> None:
    for node in reversed(nodes):
        if node.op.function in _ALWAYS_KEPT or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)


def _is_read(part: MessagePart, needed: set[Value]) -> bool:
    return any(value in needed for node in part.nodes for value in node.outputs)
