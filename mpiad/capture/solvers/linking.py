"""Giving the nodes of unrecorded calls their blocks, once the ranks know what is active.

The calls of a solver on several ranks are one *system* if active messages in their residuals
connect them. A *circle* is a set of ranks that one call ties together: the two ends of a message,
or the members of a collective. The n-th call in a circle on one rank meets the n-th call in that
circle on each of its other ranks, and a system is all calls that such meetings connect.

Each residual is then copied off the tape into a chain of its own. That gets other communicators,
since it runs while the program's requests may be open.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from mpiad.capture.lower.cutting import cut
from mpiad.capture.mpi.messages import MessagePart
from mpiad.capture.session import Session
from mpiad.capture.solvers import nodes, strays
from mpiad.capture.solvers.nodes import Solve
from mpiad.errors import Error, LostDerivative, Site, located
from mpiad.execute import solvers
from mpiad.execute.solvers.vectors import Packing
from mpiad.rules import Communicator
from mpiad.runtime import communicators
from mpiad.runtime.group import Group, Label
from mpiad.trace import tape_ops
from mpiad.trace.tape import Marker, Node, Op, Value
from mpiad.trace.whole_blocks import as_block, block_of

_Ranks: TypeAlias = tuple[int, ...]

# A private communicator's label is offset by a multiple of this, which no label of the program's
# reaches.
_APART = 1 << 24
_NEVER_STAGED = (tape_ops.dependence, tape_ops.lost, tape_ops.guard, tape_ops.failing_guard)
_ALONE = (
    "Rank {} does not take part in this solve, though the residual talks to it or it is in comm=.\n"
    "Call the solver, with mpiad.implicit around it, equally often on all its ranks."
)
_LOST = (
    "If it uses something that the solver has made, such as a matrix, "
    "compute that again in the residual. Otherwise\n"
    "give it a derivative with mpiad.register(...)."
)
_OPEN_REQUEST = (
    "A request is posted outside the residual and completed inside, or the reverse. Do both inside."
)


def link(
    group: Group, session: Session, entries: list[Node | Marker], arguments: dict[Value, np.ndarray]
) -> bool:
    """Turn the nodes of unrecorded calls into blocks, and return whether any rank has such calls.

    If so, an entrance and an exit are added to the ends of `entries`. Collective.
    """
    calls = nodes.calls_of(session)
    live = list[Solve]()
    for solve in calls.solves:
        if solve.node.is_active:
            live.append(solve)
        else:
            for value, real in zip(solve.node.outputs, solve.solution.u):
                value.data = real
    reports = group.gather((bool(live or calls.customs), list(map(_circles, live))))
    if not session.allows_implicit or not any(has_any for has_any, _ in reports):
        return False
    strays.refuse(group, session.log.messages, has_unrecorded=bool(live or calls.customs))
    with group.together():
        rank_sets = _rank_sets(group, [circles for _, circles in reports], live)
        for solve in live:
            _check_requests(session, solve)
    labels = [
        (rank_set, -_APART)
        for rank_set in (group.members, *rank_sets)
        if len(rank_set) > 1 or rank_set is group.members
    ]
    labels += [_inner(group, solve, node) for solve in live for node in _communication(solve)]
    labels = list(dict.fromkeys(labels))
    private = dict(zip(labels, group.private(labels)))
    everyone = private[group.members, -_APART]
    faults = solvers.Faults()

    with group.together(), tape_ops.numpy_semantics():
        for node, make in calls.customs:
            node.op = Op.of(as_block, block=make(everyone, faults))
        solutions = {value for solve in calls.solves for value in solve.node.outputs}
        peaks = defaultdict[Site, solvers.Peak](solvers.Peak)
        for solve, rank_set in zip(live, rank_sets):
            comm = communicators.lookup(private[rank_set, -_APART]) if len(rank_set) > 1 else None
            ranks = solvers.Ranks(comm)
            residual, parameters, loss = _carved(group, session, solve, private)
            reached = (value for value in solve.causes if value.is_active)
            is_read = {*parameters, *solutions}.issuperset(reached)
            suspects = tuple(value not in solutions for value in parameters) if is_read else None
            block = solvers.Implicit(
                everyone,
                faults,
                ranks,
                residual,
                solve.solution,
                peaks[solve.solution.site],
                len(solve.start),
                suspects,
                loss,
            )
            solve.node.op = Op.of(as_block, block=block)
            solve.node.inputs = [*parameters, *solve.start]
    site = session.tape.site
    entrance = solvers.Entrance(group, everyone, faults, list(arguments.values()))
    entries.insert(0, Node(Op.of(as_block, block=entrance), list(arguments), [calls.moved], site))
    entries.append(Node(Op.of(as_block, block=solvers.Exit(group, everyone, faults)), [], [], site))
    return True


def _active_parts(solve: Solve) -> list[MessagePart]:
    parts = (part for message in solve.messages for part in message.parts.values())
    return [part for part in parts if part.nodes[0].is_active]


def _communication(solve: Solve) -> list[Node]:
    """The nodes of the residual's active messages."""
    return [node for part in _active_parts(solve) for node in part.nodes]


def _circles(solve: Solve) -> list[_Ranks]:
    """The sets of ranks that this call ties together."""
    circles = {solve.members}
    for message in solve.messages:
        if any(part.nodes[0].is_active for part in message.parts.values()):
            members = message.used.members
            if message.kind == "collective":
                circles.add(members)
            else:
                ends = {message.used.rank, message.peer or 0}
                circles.add(tuple(sorted(members[end] for end in ends)))
    return [circle for circle in circles if len(circle) > 1]


def _rank_sets(group: Group, circles: list[list[list[_Ranks]]], mine: list[Solve]) -> list[_Ranks]:
    """The ranks of the system that each of this rank's calls belongs to.

    `circles` is by rank and then by call.
    """
    meetings: dict[Hashable, list[tuple[int, int]]] = {}  # The calls in each, by rank and number.
    attended: dict[tuple[int, int], list[tuple[_Ranks, int]]] = {}  # The meetings of each call.
    for member, calls in zip(group.members, circles):
        counts = Counter[_Ranks]()
        for number, theirs in enumerate(calls):
            counts.update(theirs)
            attended[member, number] = [(circle, counts[circle]) for circle in theirs]
            for meeting in attended[member, number]:
                meetings.setdefault(meeting, []).append((member, number))
    rank_sets = []
    for number, solve in enumerate(mine):
        found = {(group.members[group.rank], number)}
        seen = set[Hashable]()
        pending = list(found)
        while pending:
            for meeting in set(attended[pending.pop()]) - seen:
                seen.add(meeting)
                for absent in set(meeting[0]) - {member for member, _ in meetings[meeting]}:
                    raise Error(located(_ALONE.format(absent), solve.solution.site))
                pending += set(meetings[meeting]) - found
                found.update(meetings[meeting])
        rank_sets.append(tuple(sorted(member for member, _ in found)))
        for member, count in Counter(rank_sets[-1]).most_common(1):
            if count > 1:
                raise Error(located(_ALONE.format(member), solve.solution.site))
    return rank_sets


def _check_requests(session: Session, solve: Solve) -> None:
    """Raise an error if a request is open at the start or the end of the residual."""
    entries = nodes.entries_in(session.tape, solve.entries)
    inside = {node for node in entries if isinstance(node, Node) and _context(node)}
    lacks_wait = any(len(part.nodes) < 2 and part.collective for part in _active_parts(solve))
    if inside != set(_communication(solve)) or lacks_wait:
        raise Error(located(_OPEN_REQUEST, solve.solution.site))


def _context(node: Node) -> Any:
    """The context of an active message's node. Any other node has None."""
    return next((value for name, value in node.op.params if name == "context"), None)


def _inner(group: Group, solve: Solve, node: Node) -> Label:
    """The label of the private communicator that a message of the residual will use."""
    label = group.label(_context(node).comm)
    assert label
    return label[0], label[1] + (1 + solve.depth) * _APART


def _carved(
    group: Group, session: Session, solve: Solve, private: dict[Label, Communicator]
) -> tuple[solvers.Residual, list[Value], LostDerivative | None]:
    """Copy a residual off the tape, into a chain of its own.

    Returns the chain, the values on the tape that are its parameters, and the error to raise if
    it needs a value that it has lost itself.
    """
    kept, loss = _needed_entries(session, solve)
    kept_nodes = [entry for entry in kept if isinstance(entry, Node)]
    made = {*solve.node.outputs, *(value for node in kept_nodes for value in node.outputs)}
    inputs = [value for node in kept_nodes for value in node.inputs]
    used = dict.fromkeys([nodes.calls_of(session).moved, *inputs, *solve.outputs])
    parameters = [value for value in used if value not in made and value.integers is None]
    twins = {value: _twin(value) for value in (*made, *parameters)}
    copies: list[Node | Marker] = []
    for position, entry in enumerate(kept):
        if isinstance(entry, Node):
            op = entry.op
            inputs = [twins.get(value, value) for value in entry.inputs]
            if context := _context(entry):
                context = context._replace(comm=private[_inner(group, solve, entry)])
                op = Op.of(op.function, **dict(op.params) | {"context": context})
            for value in filter(twins.__contains__, entry.inputs):
                twins[value].last_use = position
            entry = Node(op, inputs, [twins[value] for value in entry.outputs], entry.site)
        copies.append(entry)
    outputs = [twins[value] for value in solve.outputs]
    for value in outputs:
        value.last_use = len(copies)
    arguments = [twins[value] for value in (*solve.node.outputs, *parameters)]
    chain, constants = cut(copies, arguments, outputs)

    count = len(outputs) - len(solve.node.outputs)
    types = [value.type for value in outputs]
    dtype = np.result_type(float, *(dtype for _, dtype in types))
    packings = Packing(types[count:], dtype), Packing(types[:count], dtype)
    is_active = tuple(value.is_active and value.type[1].kind in "fc" for value in parameters)
    data = [np.asarray(value.data) for value in constants]
    return solvers.Residual(group, chain, data, *packings, is_active), parameters, loss


def _needed_entries(
    session: Session, solve: Solve
) -> tuple[list[Node | Marker], LostDerivative | None]:
    """The entries that a residual's chain needs, and the error for a lost value among them."""
    parts = (part for message in solve.messages for part in message.parts.values())
    messages = {node for part in parts for node in part.nodes}
    needed = set(solve.outputs)
    kept: list[Node | Marker] = []
    loss = None
    for entry in reversed(nodes.entries_in(session.tape, solve.entries)):
        if isinstance(entry, Marker):
            kept.append(entry)
        elif entry.op.function is tape_ops.lost and entry.is_active and entry.outputs[0] in needed:
            text = f"The residual depends on this result, and {dict(entry.op.params)['reason']}\n"
            loss = LostDerivative(located(text + _LOST, entry.site))
        elif entry.op.function in _NEVER_STAGED or (entry in messages and not _context(entry)):
            continue  # Its results are constants, as are those of a passive message.
        elif _context(entry) or block_of(entry) or not needed.isdisjoint(entry.outputs):
            needed.update(entry.inputs)
            kept.append(entry)
    return kept[::-1], loss


def _twin(value: Value) -> Value:
    twin = Value(value.type)
    twin.is_active = value.is_active
    return twin
