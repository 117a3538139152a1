"""The table of forward call, adjoint call and reason."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from mpiad.diagrams.calls import DrawnCall, Lanes, all_calls, envelope, joined
from mpiad.diagrams.reversal import AdjointRun, dual_of, has_rule, kind_of
from mpiad.diagrams.shapes import Reason
from mpiad.mpi_model import ANY, Operation, wording
from mpiad.mpi_table import BY_GATHERING, POSTS, PRIMITIVES, WAITS

_MOST_VALUES = 4
HELD_BACK = (
    "The adjoint is held back until those of later posts with the same peer and tag are out, since "
    "the cotangents would otherwise reach the wrong buffers."
)
# By the kind of an operation, what the adjoint of a blocking call does.
_OF_BLOCKING = {
    "send": "The sender receives a cotangent back, and adds it to that of the data.",
    "receive": "The receiver sends back the cotangent of what it overwrote, and sets that to zero.",
}
# By the kind of an operation, what the adjoints of its post and of its wait do.
_OF_POST: dict[str, str] = {role: PRIMITIVES[name].prose for name, role in POSTS.items()}
_OF_WAIT: dict[str, str] = {role: PRIMITIVES[name].prose for name, role in WAITS.items()}


def table(lanes: Lanes, adjoint: AdjointRun, passive: str) -> list[Reason]:
    """A row for each line and call. `passive` says why a message has no adjoint."""
    active = set(adjoint.origins.values())
    duals = defaultdict(list)
    for call in all_calls(adjoint.lanes):
        duals[call.origin].append(call)
    rows = defaultdict(list)
    for call in all_calls(lanes):
        rows[call.site, _heading(call, active)].append(call)

    reasons = []
    for (site, name), calls in sorted(rows.items(), key=lambda row: row[0][0]):
        became = [dual for call in calls for dual in duals[call]]
        texts = [text for call in calls for text in _prose(call, active)]
        if not texts:
            texts.append(why_none((calls[0].posts or calls[0].waits)[0], passive))
        waited = [op for call in calls for op in call.waits if op in active]
        texts += _wildcards([op for op in waited if op.kind == "receive"])
        if any(dual.is_held for dual in became):
            texts.append(HELD_BACK)
        reasons.append(Reason(site, name, _names(became), " ".join(dict.fromkeys(texts))))
    return reasons


def _names(calls: Sequence[DrawnCall]) -> str:
    """The names of a line's adjoint calls, with their ranks if those differ in them."""
    by_rank = defaultdict(list)
    for call in calls:
        by_rank[call.rank].append(call.name)
    ranks = defaultdict(list)
    for rank, names in by_rank.items():
        ranks[joined(names)].append(rank)
    if len(ranks) < 2:
        return next(iter(ranks), "none")
    return "; ".join(f"{names} on {wording.ranks(some)}" for names, some in ranks.items())


def _heading(call: DrawnCall, active: Collection[Operation]) -> str:
    """A call's name in the table. A line that waits for sends and for receives has two rows."""
    kinds = {operation.kind for operation in call.waits if operation in active}
    if len(kinds) == 1 and not call.posts:
        return f"{call.name} for a {kinds.pop()}"
    return call.name


def _prose(call: DrawnCall, active: Collection[Operation]) -> Iterator[str]:
    """What the adjoint does for each of the call's active operations."""
    for operation in (operation for operation in call.operations if operation in active):
        is_posted = operation in call.posts
        is_waited = operation in call.waits
        if operation.share and is_waited:
            yield of_collective(operation)
        elif is_posted and is_waited:
            yield _OF_BLOCKING[operation.kind]
        else:
            yield f"The adjoint {(_OF_WAIT if is_waited else _OF_POST)[operation.kind]}."


def of_collective(operation: Operation) -> str:
    """The sentence that says what a collective's adjoint does."""
    row = kind_of(operation)
    assert row
    return f"The adjoint {row.prose if dual_of(operation) else BY_GATHERING}."


def why_none(operation: Operation, passive: str) -> str:
    """The sentence that says why an operation has no adjoint. `passive` is the usual one."""
    if operation.kind == "probe" and operation.partner:
        return "It has no adjoint, since no data moves."
    if not operation.share and not operation.partner:
        if operation.kind == "send":
            return "No receive takes this message, so it has no adjoint."
        return "No rank sends a message that matches it, so it has no adjoint."
    if operation.share and (row := kind_of(operation)) and not row.moves_data:
        return f"The adjoint does {row.prose}."
    return passive if has_rule(operation) else "mpiad has no derivative for this call."


def _wildcards(receives: Sequence[Operation]) -> Iterator[str]:
    """What the wildcards of these receives have matched, in words."""
    sources = {envelope(op)[0] for op in receives if op.peer == ANY}
    tags = {envelope(op)[1] for op in receives if op.tag == ANY}
    for start, values in (("ANY_SOURCE becomes rank", sources), ("ANY_TAG becomes tag", tags)):
        if values:
            shown = ", ".join(map(str, sorted(values)[:_MOST_VALUES]))
            yield f"{start} {shown}{' and others' * (len(values) > _MOST_VALUES)}."
