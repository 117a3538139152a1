"""From a finished run to its faults: who waits for whom, and what was nearly right."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpiad.errors import Site
from mpiad.mpi_model import ANY, NOWHERE, Fault, Mention, Operation, RankStep, World, wording
from mpiad.mpi_model.stalls import Blocked, Stall, stalls

_MOST_NEAR_MISSES = 3

_EXCHANGE = "use Sendrecv, or post Irecv and Isend first and wait for both afterwards."
_FIXES = {
    "receive": (
        "Each of these ranks waits before it posts what another waits for. For an exchange,"
        f" {_EXCHANGE}"
    ),
    "collective": (
        "Call the collectives in the same order on every rank, and complete messages on one side of"
        " them."
    ),
    "ended": (
        "Give every receive a send. Check the conditions and the loop counts on the rank that has"
        " finished, and use MPI.PROC_NULL where there is no neighbour."
    ),
    "left out": (
        "Every rank of a communicator must make each of its collective calls. Move the call out of"
        " any branch on the rank, and let all ranks decide together when a loop ends, with an"
        " allreduce."
    ),
    "tag": "Use the same tag at both ends.",
    "communicator": "Send and receive on the same communicator.",
    "source": "Check the ranks: the source of a receive must be the rank that sends to it.",
    "skipped": (
        "No receive matches a collective. Every rank must make the same call, even those that only"
        " receive."
    ),
    "lock": "Unlock a window before waiting for another rank, and take locks in one order.",
    "epoch": "Give each Start a Post on its targets, and each Wait a Complete. Call Post first.",
    "taken": "Name the source of the wildcard receive, or give these messages different tags.",
}


class _NearMiss(NamedTuple):
    """A message that a waiting receive only just fails to match."""

    reason: str  # A key of `_FIXES`.
    text: str
    send: Operation


def faults(world: World) -> list[Fault]:
    """All that is wrong with a finished run.

    A deadlock leaves messages and requests behind as a matter of course, so they are not listed
    beside one.
    """
    found = list(world.faults)
    if world.is_redundant:
        return found
    if not world.is_cut_short:
        deadlock = _deadlock(world)
        has_given_up = any(
            rank.step and rank.step.wants == "end" and rank.step.gaps
            for rank in world.ranks.values()
        )
        if not deadlock:
            found += [*_leaks(world), *_unmatched(world)]
        elif not has_given_up:
            found += deadlock
    elif world.has_overflowed:
        found += _never_received(list(filter(world.is_unheard, world.matching.unreceived())))
    seen = set()
    for stall in stalls(world):
        for cycle in _cycles(stall.blocked, stall.awaited):
            if (lines := frozenset(operation.site for operation in cycle)) not in seen:
                seen.add(lines)
                found.append(_needs_buffering(stall, cycle))
    return found


def _cycles(
    blocked: Mapping[int, Blocked], awaited: Callable[[Operation], int | None]
) -> Iterator[list[Operation]]:
    """The cycles in which each operation waits for the rank of the next."""
    visited: set[int] = set()
    for start in blocked:
        path: dict[int, Operation] = {}
        rank: int | None = start
        while rank is not None and rank in blocked and rank not in visited:
            visited.add(rank)
            edges = ((operation, awaited(operation)) for operation in blocked[rank].operations)
            edge = next((edge for edge in edges if edge[1] in blocked), None)
            if edge is None:
                break
            path[rank], rank = edge
        else:
            if rank in path:
                yield list(path.values())[list(path).index(rank) :]


def _needs_buffering(stall: Stall, cycle: Sequence[Operation]) -> Fault:
    if any(operation.kind == "send" and operation.mode == "standard" for operation in cycle):
        headline = (
            "This works only while MPI buffers the sends, and hangs once the messages are large."
        )
        fix = f"Post the receive before the send is waited for: {_EXCHANGE}"
    elif any(operation.mode == "buffered" for operation in cycle):
        headline = (
            "This waits until buffered messages have left, and hangs once they are too large to "
            "leave before they are received."
        )
        fix = "Receive the messages before the buffer is detached or flushed."
    else:
        headline = (
            "This works only if a rank may leave a collective before the others have entered it."
        )
        fix = _FIXES["collective"]
    lines = {operation.site for operation in cycle}
    mentions = [
        Mention.of(operation, step)
        for step, operations in stall.blocked.values()
        for operation in operations
        if operation.site in lines
    ]
    return Fault(
        "needs-buffering", headline, mentions, fix, [wording.cycle(cycle)], _sweep(cycle), cycle
    )


def _deadlock(world: World) -> list[Fault]:
    blocked = {
        number: Blocked(rank.step, _pending(list(rank.loop.values()) or [rank.step]))
        for number, rank in world.ranks.items()
        if rank.step and rank.step.wants != "end"
    }
    if not blocked:
        return []
    # Those that wait for the others in a step of mpiad's have done with the user's code.
    blocked = {
        rank: state for rank, state in blocked.items() if not wording.is_mpiads(state.operations[0])
    } or blocked
    absent: dict[object, list[int]] = {}  # By round.

    def needed(operation: Operation) -> Sequence[int]:
        if round := operation.round:
            return absent.get(round) or absent.setdefault(round, round.absent())
        if operation.kind == "turn":
            holders = world.matching.turns[operation.context.key].holders(operation)
            return [lock.rank for lock in holders]
        return [operation.peer] if operation.peer != ANY else operation.context.members

    def awaited(operation: Operation) -> int | None:
        others = (
            rank for rank in needed(operation) if rank != operation.rank or operation.peer == rank
        )
        return next((rank for rank in others if rank in blocked), None)

    waiting = [operation for _, operations in blocked.values() for operation in operations]
    mentions = [
        Mention.of(operation, step)
        for step, operations in blocked.values()
        for operation in operations
    ]
    details, fixes = [], []
    for reason, text, send in _near_misses(world, waiting):
        details.append(text)
        fixes.append(_FIXES[reason])
        remark = "taken by another receive" if send.partner else "not received"
        mentions.append(Mention.of(send, remark="" if send.round else remark))
    if any(operation.kind == "turn" for operation in waiting):
        fixes.append(_FIXES["lock"])
    if any(operation.is_signal for operation in waiting):
        fixes.append(_FIXES["epoch"])
    if cycle := next(_cycles(blocked, awaited), None):
        details.insert(0, wording.cycle(cycle))
        fixes.append(
            _FIXES["collective" if any(operation.round for operation in cycle) else "receive"]
        )
    if ended := [number for number in world.ranks if number not in blocked]:
        details += _endings(world, ended)
        is_left_out = any(rank not in blocked for ranks in absent.values() for rank in ranks)
        fixes.append(_FIXES["left out" if is_left_out else "ended"])
    polls = all(step.patience == "polls" for step, _ in blocked.values())
    headline = (
        "A loop polls for what can never come." if polls else "These requests can never complete."
    )
    fix = fixes[0] if fixes else _FIXES["ended"]
    return [Fault("deadlock", headline, mentions, fix, details, _sweep(waiting), cycle or ())]


def _endings(world: World, ended: Sequence[int]) -> Iterator[str]:
    def site(rank: int) -> Site:
        return step.site if (step := world.ranks[rank].step) and step.wants == "end" else NOWHERE

    for ranks in wording.grouped(ended, site):
        how = "" if site(ranks[0]) == NOWHERE else f", with the exit at {site(ranks[0])}"
        verb = "has" if len(ranks) == 1 else "have"
        yield f"{wording.ranks(ranks).capitalize()} {verb} finished{how}."


def _pending(steps: Sequence[RankStep]) -> list[Operation]:
    return [operation for step in steps for operation in step.operations if not operation.is_done]


def _near_misses(world: World, waiting: Sequence[Operation]) -> list[_NearMiss]:
    """A few near misses, one for each line that waits."""
    found: dict[Site, _NearMiss] = {}
    for receive in waiting:
        is_receive = receive.kind in ("receive", "probe") and not receive.is_signal
        is_new = is_receive and receive.site not in found and len(found) < _MOST_NEAR_MISSES
        if is_new and (miss := next(_misses(world, receive), None)):
            found[receive.site] = miss
    return list(found.values())


def _misses(world: World, receive: Operation) -> Iterator[_NearMiss]:
    """A receive's near misses, the likeliest first."""
    me = f"rank {receive.rank}"
    unreceived = [send for send in world.matching.unreceived() if not send.is_signal]
    sends = [send for send in unreceived if send.peer == receive.rank]
    here = [send for send in sends if send.context.key == receive.context.key]
    if here and receive.peer != ANY:
        for taker in reversed(world.ranks[receive.rank].operations.values()):
            is_wildcard = taker.kind == "receive" and taker.peer == ANY
            is_rival = is_wildcard and taker.context.key == receive.context.key
            if is_rival and (send := taker.partner) and receive.accepts(send):
                text = f"the wildcard at {taker.site} has taken the message of rank {send.rank}"
                yield _NearMiss("taken", f"On {me}, {text}.", send)
    for send in here:
        if receive.peer in (ANY, send.rank):
            text = f"sends tag {send.tag}, and the receive on {me} wants tag {receive.tag}"
            yield _NearMiss("tag", f"Rank {send.rank} {text}.", send)
    for send in sends:
        if receive.accepts(send):
            theirs, mine = (operation.context.name or "COMM_WORLD" for operation in (send, receive))
            text = f"Rank {send.rank} sends on {theirs}, and {me} receives on {mine}."
            yield _NearMiss("communicator", text, send)
    for send in here:
        text = f"Rank {send.rank} sends to {me}, and the receive there wants rank {receive.peer}."
        yield _NearMiss("source", text, send)
    for send in unreceived:
        if send.rank == receive.peer:
            text = f"Rank {send.rank} sends to rank {send.peer}, and it is {me} that waits for it."
            yield _NearMiss("source", text, send)
    for round in world.matching.rounds.open.values():
        share = round.operations.get(receive.peer) or next(iter(round.operations.values()))
        is_skipped = receive.rank in round.context.members and receive.rank not in round.operations
        if is_skipped and share.is_done and receive.peer in (ANY, share.rank):
            text = f"Rank {share.rank} has called {share.call}, and {me} has not."
            yield _NearMiss("skipped", text, share)


def _leaks(world: World) -> Iterator[Fault]:
    leaked = [
        rank.operations[number]
        for rank in world.ranks.values()
        for number in rank.steps[-1].unwaited
    ]
    if leaked:
        headline = (
            "A request is never waited for, "
            "so its data may not have travelled when the buffer is next used."
        )
        fix = (
            "Keep every request, in a list if there are several, "
            "and complete them with Wait or Waitall."
        )
        yield _fault_of(leaked, "leaked-request", headline, fix)


def _unmatched(world: World) -> Iterator[Fault]:
    sends = world.matching.unreceived()
    yield from _never_received(sends)
    if freed := [op for op in world.matching.unanswered() if _is_freed(world, op)]:
        headline = "A receive whose request has been freed never gets a message."
        fix = "Send it one, or Cancel the request before it is freed."
        yield _fault_of(freed, "unmatched-message", headline, fix)
    if signals := [send for send in sends if send.is_signal]:
        headline = "An epoch on a window has no counterpart on the other rank."
        yield _fault_of(signals, "unmatched-message", headline, _FIXES["epoch"])
    if round := next(iter(world.matching.rounds.open.values()), None):
        absent = wording.ranks(round.absent())
        headline = f"A collective is never called by {absent}, so the others may hang in it."
        calls = list(round.operations.values())
        yield _fault_of(calls, "collective-mismatch", headline, _FIXES["left out"])


def _never_received(sends: Sequence[Operation]) -> Iterator[Fault]:
    if messages := [send for send in sends if not send.is_signal]:
        headline = "A message is never received. If it is too large to be buffered, its send hangs."
        fix = "Receive it, or do not send it: use MPI.PROC_NULL where there is no neighbour."
        yield _fault_of(messages, "unmatched-message", headline, fix)


def _is_freed(world: World, receive: Operation) -> bool:
    is_programs = not receive.is_internal and not receive.is_signal
    return is_programs and receive.number not in world.ranks[receive.rank].steps[-1].unwaited


def _fault_of(operations: Sequence[Operation], kind: str, headline: str, fix: str) -> Fault:
    return Fault(kind, headline, list(map(Mention.of, operations)), fix, sweep=_sweep(operations))


def _sweep(operations: Sequence[Operation]) -> str:
    return "adjoint" if any(operation.sweep == "adjoint" for operation in operations) else "forward"
