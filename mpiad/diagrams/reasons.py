"""The table of forward call, adjoint call and reason."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from mpiad.diagrams.calls import DrawnCall, Lanes, all_calls, envelope, joined
from mpiad.diagrams.reversal import AdjointRun, dual_of, has_rule, kind_of
from mpiad.diagrams.shapes import Reason
from mpiad.mpi_model import ANY, Operation
from mpiad.mpi_table import BY_GATHERING, POSTS, PRIMITIVES, WAITS

_MOST_VALUES = 4
_HELD = (
    "it is held back until the adjoints of later posts on its channel are out, or they would cross"
)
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
            texts.append(_why_not((calls[0].posts or calls[0].waits)[0], passive))
        waited = [op for call in calls for op in call.waits if op in active]
        texts += _wildcards([op for op in waited if op.kind == "receive"])
        if any(dual.is_held for dual in became):
            texts.append(_HELD)
        names = joined(dual.name for dual in became) or "none"
        reasons.append(Reason(site, name, names, "; ".join(dict.fromkeys(texts))))
    return reasons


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
        if operation.share and is_waited and (row := kind_of(operation)):
            yield row.prose if dual_of(operation) else BY_GATHERING
            continue
        if is_waited:
            yield _OF_WAIT[operation.kind]
        if is_posted and not (is_waited and operation.kind == "receive"):
            yield _OF_POST[operation.kind]


def _why_not(operation: Operation, passive: str) -> str:
    if operation.kind == "probe":
        return PRIMITIVES["probe"].prose
    if not operation.share:
        return passive if operation.partner else "nothing: it matches no other rank's call"
    if (row := kind_of(operation)) and not row.moves_data:
        return row.prose
    return passive if has_rule(operation) else "nothing: it has no derivative"


def _wildcards(receives: Sequence[Operation]) -> Iterator[str]:
    """What the wildcards of these receives have matched, in words."""
    sources = {envelope(op)[0] for op in receives if op.peer == ANY}
    tags = {envelope(op)[1] for op in receives if op.tag == ANY}
    for start, values in (("ANY_SOURCE becomes rank", sources), ("ANY_TAG becomes tag", tags)):
        if values:
            shown = ", ".join(map(str, sorted(values)[:_MOST_VALUES]))
            yield f"{start} {shown}, ..." if len(values) > _MOST_VALUES else f"{start} {shown}"
