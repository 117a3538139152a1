"""From a finished run to its faults: who waits for whom, and what was nearly right."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from mpiad.errors import Site
from mpiad.mpi_model import ANY, NOWHERE, Fault, Mention, Operation, RankStep, World, wording
from mpiad.mpi_model.mailboxes import Mailbox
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
    "taken": "Name the source of the wildcard receive, or give these messages different tags.",
}


def faults(world: World) -> list[Fault]:
    """A deadlock leaves messages and requests behind as a matter of course, so they are not listed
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
        found += deadlock * (not has_given_up) if deadlock else [*_leaks(world), *_unmatched(world)]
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
    """Each operation waits for the rank of the next."""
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
        number: Blocked(
            rank.step, [op for step in rank.loop.values() or [rank.step] for op in _pending(step)]
        )
        for number, rank in world.ranks.items()
        if rank.step and rank.step.wants != "end"
    }
    if not blocked:
        return []
    # Those that wait for the others in a step of mpiad's have done with the user's code.
    blocked = {
        rank: state for rank, state in blocked.items() if not state.operations[0].is_internal
    } or blocked
    absent: dict[object, list[int]] = {}

    def needed(operation: Operation) -> Sequence[int]:
        if operation.round:
            return absent.get(operation.round) or absent.setdefault(
                operation.round, operation.round.absent()
            )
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
        remark = (
            "" if send.round else "taken by another receive" if send.partner else "not received"
        )
        mentions.append(Mention.of(send, remark=remark))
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
    return [
        Fault(
            "deadlock",
            headline,
            mentions,
            (fixes or [_FIXES["ended"]])[0],
            details,
            _sweep(waiting),
            cycle or (),
        )
    ]


def _endings(world: World, ended: Sequence[int]) -> Iterator[str]:
    def site(rank: int) -> Site:
        return step.site if (step := world.ranks[rank].step) and step.wants == "end" else NOWHERE

    for ranks in wording.grouped(ended, site):
        how = "" if site(ranks[0]) == NOWHERE else f", with the exit at {site(ranks[0])}"
        yield (
            f"{wording.ranks(ranks).capitalize()} {'has' if len(ranks) == 1 else 'have'}"
            f" finished{how}."
        )


def _pending(step: RankStep) -> list[Operation]:
    return [operation for operation in step.operations if not operation.is_done]


def _near_misses(world: World, waiting: Sequence[Operation]) -> list[tuple[str, str, Operation]]:
    """A few of the messages that a waiting receive only just fails to match, one for each line."""
    found: dict[object, tuple[str, str, Operation]] = {}
    for receive in waiting:
        is_new = (
            receive.kind in ("receive", "probe")
            and receive.site not in found
            and len(found) < _MOST_NEAR_MISSES
        )
        if is_new and (miss := next(_misses(world, receive), None)):
            found[receive.site] = miss
    return list(found.values())


def _misses(world: World, receive: Operation) -> Iterator[tuple[str, str, Operation]]:
    mailboxes, me = world.matching.mailboxes[receive.rank], f"rank {receive.rank}"
    sends = [send for box in mailboxes.values() for queue in box.sends.values() for send in queue]
    here = [send for send in sends if send.context.key == receive.context.key]
    for taker in (
        reversed(world.ranks[receive.rank].operations.values())
        if here and receive.peer != ANY
        else ()
    ):
        is_rival = (
            taker.kind == "receive"
            and taker.peer == ANY
            and taker.context.key == receive.context.key
        )
        if is_rival and (send := taker.partner) and receive.accepts(send):
            yield (
                "taken",
                f"On {me}, the wildcard at {taker.site} has taken the message of rank {send.rank}.",
                send,
            )
    for send in here:
        if receive.peer in (ANY, send.rank):
            yield (
                "tag",
                (
                    f"Rank {send.rank} sends tag {send.tag}, and the receive on {me} wants tag"
                    f" {receive.tag}."
                ),
                send,
            )
    for send in sends:
        if receive.accepts(send):
            theirs, mine = (operation.context.name or "COMM_WORLD" for operation in (send, receive))
            yield (
                "communicator",
                f"Rank {send.rank} sends on {theirs}, and {me} receives on {mine}.",
                send,
            )
    for send in here:
        yield (
            "source",
            f"Rank {send.rank} sends to {me}, and the receive there wants rank {receive.peer}.",
            send,
        )
    for mailbox in _mailboxes(world):
        for send in mailbox.sends.get(receive.peer, ()):
            yield (
                "source",
                f"Rank {send.rank} sends to rank {send.peer}, and it is {me} that waits for it.",
                send,
            )
    for round in world.matching.rounds.open.values():
        share = round.operations.get(receive.peer) or next(iter(round.operations.values()))
        is_skipped = receive.rank in round.context.members and receive.rank not in round.operations
        if is_skipped and share.is_done and receive.peer in (ANY, share.rank):
            yield "skipped", f"Rank {share.rank} has called {share.call}, and {me} has not.", share


def _leaks(world: World) -> Iterator[Fault]:
    leaked = [
        rank.operations[number]
        for rank in world.ranks.values()
        for number in rank.steps[-1].unwaited
    ]
    if leaked:
        headline = (
            "A request is never waited for, so its data may not have travelled when the buffer is"
            " next used."
        )
        fix = (
            "Keep every request, in a list if there are several, and complete them with Wait or"
            " Waitall."
        )
        yield Fault(
            "leaked-request", headline, list(map(Mention.of, leaked)), fix, sweep=_sweep(leaked)
        )


def _unmatched(world: World) -> Iterator[Fault]:
    if sends := [
        send for box in _mailboxes(world) for queue in box.sends.values() for send in queue
    ]:
        headline = "A message is never received. If it is too large to be buffered, its send hangs."
        fix = "Receive it, or do not send it: use MPI.PROC_NULL where there is no neighbour."
        yield Fault(
            "unmatched-message", headline, list(map(Mention.of, sends)), fix, sweep=_sweep(sends)
        )
    for round in list(world.matching.rounds.open.values())[:1]:
        calls = list(round.operations.values())
        headline = (
            f"A collective is never called by {wording.ranks(round.absent())}, so the others may"
            " hang in it."
        )
        yield Fault(
            "collective-mismatch",
            headline,
            list(map(Mention.of, calls)),
            _FIXES["left out"],
            (),
            _sweep(calls),
        )


def _mailboxes(world: World) -> list[Mailbox]:
    return [box for boxes in world.matching.mailboxes.values() for box in boxes.values()]


def _sweep(operations: Sequence[Operation]) -> str:
    return "adjoint" if any(operation.sweep == "adjoint" for operation in operations) else "forward"
