"""What a call of MPI demands, of its arguments and of the messages that it gets.

Which receives a send reaches is not in the source, so that is among the `LineFacts` from the runs.
A message is linked to every line that learns of it: a probe, its receive, and the wait for that.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS
from mpiad.verifier.farms import needs as of
from mpiad.verifier.farms.needs import (
    LENGTH,
    NONE,
    NOTHING,
    PEER,
    VALUE,
    Demands,
    Need,
    Needs,
    behind,
)
from mpiad.verifier.farms.outline import ANY_ITEM, NotShown, PathLink, Span, span
from mpiad.verifier.farms.walk import BackwardWalk, has_star

# The parts of a message, with which the paths of the needs on one begin.
DATA, TAG, SOURCE = (PathLink(True, part) for part in ("data", "tag", "source"))


class _Result(NamedTuple):
    """Where the result of a method on requests has their places in the list, and their objects.

    Each is given by its indices, with an ellipsis for any item.
    """

    places: Sequence[object] | None = None
    objects: Sequence[object] | None = None


_ON_A_REQUEST = {
    **dict.fromkeys(("Wait", "Test", "Free", "free", "Cancel", "cancel", "Finalize"), _Result()),
    "wait": _Result(None, []),
    "test": _Result(None, [1]),
}
_ON_A_LIST = {
    **dict.fromkeys(("Waitall", "Testall"), _Result()),
    **dict.fromkeys(("Waitsome", "Testsome"), _Result([...])),
    **dict.fromkeys(("waitsome", "testsome"), _Result([0, ...], [1, ...])),
    "waitall": _Result(None, [...]),
    "testall": _Result(None, [1, ...]),
    "Waitany": _Result([]),
    "Testany": _Result([0]),
    "waitany": _Result([0], [1]),
    "testany": _Result([0], [2]),
}
_ON_REQUESTS = _ON_A_REQUEST | _ON_A_LIST
METHODS = {*TRANSFER_METHODS, *COLLECTIVE_METHODS, *_ON_REQUESTS}


@dataclass
class LineFacts:
    """What the runs have shown of the script's lines."""

    links: set[tuple[int, int]] = field(default_factory=set)  # Data goes from one to the other.
    selective: set[int] = field(default_factory=set)  # Sends to ranks that ask for certain tags.


class MpiCalls:
    """The script's calls of MPI, by line."""

    def __init__(self, walk: BackwardWalk, facts: LineFacts) -> None:
        self._walk = walk
        self._facts = facts
        self.demands: dict[int, Demands] = {}  # While a call there has not returned.
        self.methods: dict[int, set[str]] = defaultdict(set)
        self.received: dict[int, Needs] = defaultdict(frozenset)  # The needs on a line's messages.
        self.positional: dict[int, int] = {}  # The most positional arguments of a receive.
        self._blocking_spans: set[Span] = set()
        self.blocking = 0  # A count of visits to calls that may block.
        self.waits_later = False  # Whether the statement goes on to one.

    def sent(self, lines: Iterable[int]) -> Needs:
        """The needs on what a call on these lines sends."""
        own = set(lines)
        is_selective = not own.isdisjoint(self._facts.selective)
        return NONE.union(*map(self.taken, own), [Need((TAG,), "value")] * is_selective)

    def taken(self, line: int) -> Needs:
        """The needs on what a line sends that remain once it has matched a receive."""
        takers = (to for start, to in self._facts.links if start == line)
        return NONE.union(*(self.received.get(taker, NONE) for taker in takers))

    def note(self, node: ast.stmt | ast.expr, before: Demands) -> Demands:
        """Add what a statement demands to its calls', as it may hold some of that on the stack."""
        for line in _lines(node):
            if line in self.demands:
                self.demands[line] |= before
        return before

    def blocks_within(self, nodes: Iterable[ast.AST]) -> bool:
        calls = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Call))
        return any(span(call) in self._blocking_spans for call in calls)

    def blocks_at(self, node: ast.Call, after: Demands = NOTHING) -> None:
        self.blocking += 1
        self.waits_later = True
        self._blocking_spans.add(span(node))
        for line in _lines(node):
            self.demands[line] = self.demands.get(line, NOTHING) | after

    def before(self, node: ast.Call, name: str, needs: Needs, after: Demands) -> Demands:
        """The demands before a call of one of the `METHODS`."""
        assert isinstance(node.func, ast.Attribute)
        self._walk.matters += 1
        for line in _lines(node):
            self.methods[line].add(name)
            if name in ("recv", "Recv"):
                self.positional[line] = max(self.positional.get(line, 0), len(node.args))
        if has_star(node.args) or any(keyword.arg is None for keyword in node.keywords):
            raise NotShown(f"line {node.lineno} unpacks the arguments of {name}")
        if name in _ON_REQUESTS:
            return self._on_requests(node, node.func.value, name, needs, after)
        before = self._on_a_communicator(node, name, needs, after)
        return self._walk.expression(node.func.value, VALUE, before)

    def _on_requests(
        self, node: ast.Call, owner: ast.expr, name: str, needs: Needs, after: Demands
    ) -> Demands:
        is_of_class = self._walk.outline.is_imported(owner)
        parameters = ["requests"] * (is_of_class or name in _ON_A_LIST)
        parameters.append("statuses" if name.endswith(("all", "some")) else "status")
        given = _by_name(node, parameters)
        places, objects = _ON_REQUESTS[name]
        wanted = NONE if objects is None else behind(_within(needs, objects), DATA)
        if places is not None:
            after |= of.naming_for(_within(needs, places))
        if status := given.get("status"):
            more, after = self._reported(status, after)
            wanted |= more
        if statuses := given.get("statuses"):
            wanted, after = self._reported_in_a_list(statuses, wanted, after)
        self._receives(node, wanted)
        self.blocks_at(node, after)
        requests = [given["requests"]] if "requests" in given else []
        return self._walk.all([owner] * (not is_of_class) + requests, VALUE, after)

    def _on_a_communicator(
        self, node: ast.Call, name: str, needs: Needs, after: Demands
    ) -> Demands:
        method = TRANSFER_METHODS.get(name) or COLLECTIVE_METHODS[name]
        given = _by_name(node, method.parameters)
        is_collective = name in COLLECTIVE_METHODS
        action = "" if is_collective else TRANSFER_METHODS[name].row.action
        # A nonblocking probe is a step all the same.
        is_posted_only = method.form != "blocking" and action not in ("probe", "match")
        brings_an_object = action in ("", "receive", "exchange") and not is_posted_only
        wanted = behind(needs, DATA) if method.is_pickled and brings_an_object else NONE
        if buffer := given.get(method.filled or ""):
            more, before = self._filled(buffer, after, is_whole=not is_collective)
            wanted |= behind(more, DATA)
            # Until the wait, the buffer may hold either the message or what it held before.
            after = before | after if is_posted_only else before
        if status := given.get("status"):
            more, after = self._reported(status, after)
            wanted |= more
        if is_collective and wanted:
            after |= of.naming() if "bcast" not in name.lower() else of.naming_for(wanted)
            wanted = behind(VALUE, DATA)
        self._receives(node, wanted)
        if not is_posted_only:
            self.blocks_at(node, after)
        sent = self.sent(_lines(node))
        for parameter, argument in reversed(given.items()):
            is_payload = parameter == method.parameters[0] and (is_collective or "dest" in given)
            if is_payload or (is_collective and parameter == "recvbuf"):
                after = self._payload(argument, _part(sent, DATA), method.is_pickled, after)
            elif parameter == "sendtag" or (parameter == "tag" and action == "send"):
                after = self._walk.expression(argument, _part(sent, TAG), after)
            elif parameter in ("dest", "source", "root"):
                after = self._walk.expression(argument, PEER, after)
            else:
                is_envelope = parameter in ("tag", "recvtag", "op")
                after = self._walk.expression(argument, VALUE if is_envelope else NONE, after)
        return after

    def _receives(self, node: ast.Call, wanted: Needs) -> None:
        for line in _lines(node):
            self.received[line] |= wanted

    def _payload(self, node: ast.expr, needs: Needs, is_pickled: bool, after: Demands) -> Demands:
        if is_pickled or not isinstance(node, ast.List | ast.Tuple):
            return self._walk.expression(node, needs, after)
        if len(node.elts) > 2:
            return self._walk.computed(node.elts, needs, after)
        return self._walk.all(
            node.elts[:1], needs, self._walk.all(node.elts[1:], needs and VALUE, after)
        )

    def _filled(self, spec: ast.expr, after: Demands, is_whole: bool) -> tuple[Needs, Demands]:
        """The needs on what arrives in a buffer. The search checks that a message fills it all."""
        items = spec.elts if isinstance(spec, ast.List | ast.Tuple) else [spec]
        own, others = NONE, after
        if is_whole and isinstance(items[0], ast.Name) and len(items) <= 2:
            variable = self._walk.outline.variable(items[0])
            own, others = of.taken(after, variable)
            others |= of.on(variable, own & LENGTH)
            own -= LENGTH
        effect, before = self._walk.store(items[0], ANY_ITEM, others)
        is_simple = all(len(need.path) == 1 and not need.path[0].is_attribute for need in own)
        if effect.needs or not is_simple:
            return VALUE, self._walk.all(
                items[1:], VALUE, before | of.naming_for(own | effect.needs)
            )
        return own, before

    def _reported(self, status: ast.expr, after: Demands) -> tuple[Needs, Demands]:
        """The needs on a message that follow from those on its status."""
        found = {}
        for name in ("source", "tag", "count"):
            slots = [
                place.extended(PathLink(True, name)) for place in self._walk.outline.places(status)
            ]
            found[name] = of.effect_of_store(self._walk.outline, slots, after).needs
        if isinstance(status, ast.Name):
            after = of.taken(after, self._walk.outline.variable(status))[1]
        if found["source"] - PEER:
            after |= of.naming()
        envelope = behind(found["tag"], TAG) | behind(found["source"] and PEER, SOURCE)
        return envelope | behind(found["count"] and VALUE, DATA), after

    def _reported_in_a_list(
        self, statuses: ast.expr, wanted: Needs, after: Demands
    ) -> tuple[Needs, Demands]:
        """As `_reported`, with everything needed if anything of the statuses is."""
        effect, before = self._walk.store(statuses, ANY_ITEM, after)
        if not effect.needs:
            return wanted, before
        return behind(VALUE, TAG) | behind(VALUE, DATA), before | of.naming()


def _by_name(node: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    given = dict(zip(parameters, node.args))
    return given | {str(keyword.arg): keyword.value for keyword in node.keywords}


def _within(needs: Needs, indices: Sequence[object]) -> Needs:
    for index in indices:
        needs = of.of_item(needs, index)
    return needs


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _part(needs: Needs, link: PathLink) -> Needs:
    return frozenset(need._replace(path=need.path[1:]) for need in needs if need.path[0] == link)
