"""The table of forward call, adjoint call and reason."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from mpiad.diagrams.calls import Call, envelope, joined
from mpiad.diagrams.reversal import Adjoint, has_rule, is_gathered, kind_of
from mpiad.diagrams.shapes import Reason
from mpiad.duals import BY_GATHERING, KINDS, PROSE
from mpiad.verifier.model import ANY, Operation

_MOST_VALUES = 4
_HELD = (
    "it is held back until the adjoints of later posts on its channel are out, or they would cross"
)
_POSTS = {"send": "isend", "receive": "irecv", "collective": "icollective"}
_WAITS = {"send": "wait_send", "receive": "wait_recv", "collective": "wait_collective"}


def table(lanes: Mapping[int, Sequence[Call]], adjoint: Adjoint, passive: str) -> list[Reason]:
    """A row for each line and call. `passive` says why a message has no adjoint."""
    active, duals = set(adjoint.origins.values()), defaultdict(list)
    for call in (call for lane in adjoint.lanes.values() for call in lane):
        duals[call.origin].append(call)
    groups = defaultdict(list)
    for call in (call for lane in lanes.values() for call in lane):
        # A line that waits for sends and for receives has a row for each.
        kinds = {
            operation.kind for operation in call.waits if operation in active and not call.posts
        }
        groups[call.site, call.name + (f" for a {kinds.pop()}" if len(kinds) == 1 else "")].append(
            call
        )
    reasons = []
    for (site, name), calls in sorted(groups.items(), key=lambda group: group[0][0]):
        became = [dual for call in calls for dual in duals[call]]
        operations = [operation for call in calls for operation in call.posts or call.waits]
        texts = [text for call in calls for text in _prose(call, active)] or [
            _why_not(operations[0], passive)
        ]
        texts += _wildcards(
            [op for call in calls for op in call.waits if op in active and op.kind == "receive"]
        )
        texts += [_HELD] * any(dual.is_held for dual in became)
        reasons.append(
            Reason(
                site,
                name,
                joined(d.name for d in became) or "none",
                "; ".join(dict.fromkeys(texts)),
            )
        )
    return reasons


def _prose(call: Call, active: Collection[Operation]) -> Iterator[str]:
    for operation in (operation for operation in call.operations if operation in active):
        is_posted, is_waited = operation in call.posts, operation in call.waits
        if operation.share and is_waited and kind_of(operation) in KINDS:
            yield BY_GATHERING if is_gathered(operation) else KINDS[kind_of(operation)].prose
            continue
        if is_waited:
            yield PROSE[_WAITS[operation.kind]]
        if is_posted and not (is_waited and operation.kind == "receive"):
            yield PROSE[_POSTS[operation.kind]]


def _why_not(operation: Operation, passive: str) -> str:
    if operation.kind == "probe":
        return PROSE["probe"]
    if not operation.share:
        return passive if operation.partner else "nothing: it matches no other rank's call"
    if kind_of(operation) == "barrier":
        return KINDS["barrier"].prose
    return passive if has_rule(operation) else "nothing: it has no derivative"


def _wildcards(receives: Sequence[Operation]) -> Iterator[str]:
    for place, (wildcard, noun) in enumerate((("ANY_SOURCE", "rank"), ("ANY_TAG", "tag"))):
        if values := sorted(
            {envelope(op)[place] for op in receives if (op.peer, op.tag)[place] == ANY}
        ):
            shown = ", ".join(map(str, values[:_MOST_VALUES])) + ", ..." * (
                len(values) > _MOST_VALUES
            )
            yield f"{wildcard} becomes {noun} {shown}"
