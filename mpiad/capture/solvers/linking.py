"""Giving the nodes of unrecorded calls their blocks, once the ranks know what is active.

The calls of a solver on several ranks are one system if active messages in their residuals connect
them: the n-th call on one rank that talks to another is the n-th call there that talks back. Each
residual is then copied off the tape into a chain of its own. That gets other communicators, since
it runs while the program's requests may be open.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mpiad.capture.lower.cutting import cut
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

# Times this, numbers are added to labels. No communicator of the program's has one that large.
_APART = 1 << 24
_NEVER_STAGED = (tape_ops.dependence, tape_ops.lost, tape_ops.guard, tape_ops.failing_guard)
_ALONE = (
    "Rank {} does not take part in this solve, though the residual talks to it or it is in comm=.\n"
    "Call the solver, with mpiad.implicit around it, equally often on all its ranks."
)
_LOST = (
    "If it uses something that the solver has made, such as a matrix, compute that again in the"
    " residual. Otherwise\ngive it a derivative with mpiad.register(...)."
)
_OPEN_REQUEST = (
    "A request is posted outside the residual and completed inside, or the reverse. Do both inside."
)


def link(
    group: Group, session: Session, entries: list[Node | Marker], arguments: dict[Value, np.ndarray]
) -> bool:
    """Collective.

    Returns whether any rank has such calls. The entries then start and end with a gate.
    """
    calls, live = nodes.calls_of(session), list[Solve]()
    for solve in calls.solves:
        if solve.node.is_active:
            live.append(solve)
        else:
            for value, real in zip(solve.node.outputs, solve.solution.u):
                value.data = real
    reports = group.gather((bool(live or calls.customs), list(map(_circles, live))))
    if session.is_one_jaxpr or not any(has_any for has_any, _ in reports):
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
    private = dict(zip(labels := list(dict.fromkeys(labels)), group.private(labels)))
    everyone, faults = private[group.members, -_APART], solvers.Faults()

    with group.together(), tape_ops.numpy_semantics():
        for node, make in calls.customs:
            node.op = Op.of(as_block, block=make(everyone, faults))
        solutions = {value for solve in calls.solves for value in solve.node.outputs}
        peaks = defaultdict[Site, solvers.Peak](solvers.Peak)
        for solve, rank_set in zip(live, rank_sets):
            ranks = solvers.Ranks(
                communicators.lookup(private[rank_set, -_APART]) if len(rank_set) > 1 else None
            )
            residual, parameters, loss = _carved(group, session, solve, private)
            is_read = {*parameters, *solutions}.issuperset(
                value for value in solve.causes if value.is_active
            )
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
            solve.node.op, solve.node.inputs = (
                Op.of(as_block, block=block),
                [*parameters, *solve.start],
            )
    site, entrance = (
        session.tape.site,
        solvers.Entrance(group, everyone, faults, list(arguments.values())),
    )
    entries.insert(0, Node(Op.of(as_block, block=entrance), list(arguments), [calls.moved], site))
    entries.append(Node(Op.of(as_block, block=solvers.Exit(group, everyone, faults)), [], [], site))
    return True


def _communication(solve: Solve) -> list[Node]:
    parts = (
        part
        for message in solve.messages
        for part in message.parts.values()
        if part.nodes[0].is_active
    )
    return [node for part in parts for node in part.nodes]


def _circles(solve: Solve) -> list[tuple[int, ...]]:
    """The sets of ranks that this call ties together."""
    circles = {solve.members}
    for message in solve.messages:
        if any(part.nodes[0].is_active for part in message.parts.values()):
            members, ends = message.used.members, {message.used.rank, message.peer or 0}
            circles.add(
                members
                if message.kind == "collective"
                else tuple(sorted(members[end] for end in ends))
            )
    return [circle for circle in circles if len(circle) > 1]


def _rank_sets(
    group: Group, circles: list[list[list[tuple[int, ...]]]], mine: list[Solve]
) -> list[tuple[int, ...]]:
    """For each of this rank's calls, the ranks of its system.

    `circles` has those of each rank's calls.
    """
    meetings: dict[Hashable, list[tuple[int, int]]] = {}  # The calls in each, by rank and number.
    attended: dict[tuple[int, int], list[tuple[tuple[int, ...], int]]] = {}
    for member, calls in zip(group.members, circles):
        counts = Counter[tuple[int, ...]]()
        for number, theirs in enumerate(calls):
            counts.update(theirs)
            attended[member, number] = [(circle, counts[circle]) for circle in theirs]
            for meeting in attended[member, number]:
                meetings.setdefault(meeting, []).append((member, number))
    rank_sets = []
    for number, solve in enumerate(mine):
        found, seen = {(group.members[group.rank], number)}, set[Hashable]()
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


def _entries(session: Session, solve: Solve) -> list[Node | Marker]:
    entries = session.tape.entries[solve.entries]
    return [item for entry in entries for item in (entry if isinstance(entry, list) else [entry])]


def _check_requests(session: Session, solve: Solve) -> None:
    inside = {
        node for node in _entries(session, solve) if isinstance(node, Node) and _context(node)
    }
    parts = [
        part
        for message in solve.messages
        for part in message.parts.values()
        if part.nodes[0].is_active
    ]
    if inside != set(_communication(solve)) or any(
        len(part.nodes) < 2 and part.collective for part in parts
    ):
        raise Error(located(_OPEN_REQUEST, solve.solution.site))


def _context(node: Node) -> Any:
    """That of an active message."""
    return next((value for name, value in node.op.params if name == "context"), None)


def _inner(group: Group, solve: Solve, node: Node) -> Label:
    label = group.label(_context(node).comm)
    assert label
    return label[0], label[1] + (1 + solve.depth) * _APART


def _carved(
    group: Group, session: Session, solve: Solve, private: dict[Label, Communicator]
) -> tuple[solvers.Residual, list[Value], LostDerivative | None]:
    """The residual, the values on the tape that are its parameters, and the error for one that it
    has lost itself.
    """
    passive = {
        node for message in solve.messages for part in message.parts.values() for node in part.nodes
    }
    needed, kept, loss = set(solve.outputs), list[Node | Marker](), None
    for entry in reversed(_entries(session, solve)):
        if isinstance(entry, Marker):
            kept.append(entry)
        elif entry.op.function is tape_ops.lost and entry.is_active and entry.outputs[0] in needed:
            text = f"The residual depends on this result, and {dict(entry.op.params)['reason']}\n"
            loss = LostDerivative(located(text + _LOST, entry.site))
        elif entry.op.function in _NEVER_STAGED or (entry in passive and not _context(entry)):
            continue  # Its results are constants.
        elif _context(entry) or block_of(entry) or not needed.isdisjoint(entry.outputs):
            needed.update(entry.inputs)
            kept.append(entry)
    kept.reverse()

    made = {
        *solve.node.outputs,
        *(value for node in kept if isinstance(node, Node) for value in node.outputs),
    }
    used = [
        nodes.calls_of(session).moved,
        *(x for node in kept if isinstance(node, Node) for x in node.inputs),
    ]
    parameters = [
        x for x in dict.fromkeys([*used, *solve.outputs]) if x not in made and x.integers is None
    ]
    twins = {value: _twin(value) for value in (*made, *parameters)}
    copies: list[Node | Marker] = []
    for position, entry in enumerate(kept):
        if isinstance(entry, Node):
            op, inputs = entry.op, [twins.get(value, value) for value in entry.inputs]
            if context := _context(entry):
                params = dict(op.params) | {
                    "context": context._replace(comm=private[_inner(group, solve, entry)])
                }
                op = Op.of(op.function, **params)
            for value in filter(twins.__contains__, entry.inputs):
                twins[value].last_use = position
            entry = Node(op, inputs, [twins[value] for value in entry.outputs], entry.site)
        copies.append(entry)
    outputs = [twins[value] for value in solve.outputs]
    for value in outputs:
        value.last_use = len(copies)
    chain, constants = cut(
        copies, [twins[value] for value in (*solve.node.outputs, *parameters)], outputs
    )

    count, types = len(outputs) - len(solve.node.outputs), [value.type for value in outputs]
    dtype = np.result_type(float, *(dtype for _, dtype in types))
    packings = Packing(types[count:], dtype), Packing(types[:count], dtype)
    is_active = tuple(value.is_active and value.type[1].kind in "fc" for value in parameters)
    return solvers.Residual(group, chain, _data(constants), *packings, is_active), parameters, loss


def _twin(value: Value) -> Value:
    twin = Value(value.type)
    twin.is_active = value.is_active
    return twin


def _data(constants: Sequence[Value]) -> list[np.ndarray]:
    return [np.asarray(value.data) for value in constants]
