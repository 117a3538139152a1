"""The MPI primitives as calls of `NumberedRequests`, and a while loop's store as a list.

This is the printed form if messages can only be paired as the program runs; `calls` has the other.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mpiad.mpi_table import MODES, POSTS
from mpiad.printer import literals
from mpiad.printer.graph import GraphOp, GraphValue, Type
from mpiad.printer.lower import arrays, calls
from mpiad.printer.lower.step import LoweringStep
from mpiad.rules import RULES, Communicator
from mpiad.runtime.mpi import MPI

# What the comment on an adjoint says after the line that it reverses.
_NOTES = {
    "isend": ", which completed a receive, becomes a send with the tag that matched",
    "irecv": ", which completed a send, becomes a receive with the same tag",
    "icollective": ", which completed a collective, starts its adjoint",
    "wait_send": ", which posted a receive, becomes a wait",
    "wait_recv": ", which posted a send, becomes a wait",
    "wait_collective": ", which started a collective, becomes a wait",
}
# The names that the results get, unless the program has better ones.
_RESULTS = {
    "wait_send": "dest tag",
    "wait_recv": "received source tag count",
    "probe": "found source tag count",
    **dict.fromkeys(POSTS, "request"),
}
_PEERS = {MPI.PROC_NULL: "PROC_NULL", MPI.ANY_SOURCE: "ANY_SOURCE"}
_TAGS = {MPI.ANY_TAG: "ANY_TAG"}


def lower_request(
    step: LoweringStep, requests: GraphValue, comms: Mapping[Communicator, str]
) -> Sequence[GraphValue]:
    """Emit the method of `requests` that has the primitive's name. `comms` has their variables."""
    name = RULES[step.eqn.primitive].name
    is_adjoint = step.param("adjoint")
    comm = comms[step.param("comm")] + ("_bar" if is_adjoint else "")
    arguments = _MethodArguments(step, requests, comm)
    text = f"{{0}}.{name}({', '.join(arguments.of(name))})"
    note = _NOTES.get(name, "") if is_adjoint else ""
    results = step.b.effect(text, arguments.used, *step.types, note=note)
    for result, hint in zip(results, _RESULTS.get(name, "received").split()):
        result.hint = hint
    return results


class _MethodArguments:
    """The texts of a call's arguments, in which `{n}` stands for the value `used[n]`."""

    def __init__(self, step: LoweringStep, requests: GraphValue, comm: str) -> None:
        self.used = [requests]
        self._step = step
        self._comm = comm
        self._tape, *self._args = step.args
        self._is_adjoint = step.param("adjoint")

    def of(self, name: str) -> list[str]:
        step, args, comm = self._step, self._args, self._comm
        match name:
            case "isend":
                texts = [comm, self._data(args[0]), self._envelope("dest", *args[1:3])]
                if MODES[step.param("mode")] == "synchronous":
                    texts.append('mode="Issend"')
                return texts + self._taping()
            case "irecv":
                like = "None" if self._is_adjoint else self._data(args[0])
                return [comm, like, self._envelope("source", *args[1:3]), *self._taping()]
            case "icollective":
                method, given = calls.collective_call(step, "x", "y")
                start = f"lambda x, y: {comm}.I{method.lower()}({given})"
                x = y = self._data(args[0])
                if not calls.starts_as_operand(step):
                    y = literals.making("empty", calls.result_type(step))
                return [comm, start, x, y, *self._taping()]
            case "wait_recv":
                texts = [self._term(args[0]), self._data(args[1])]
                return [*texts, comm] if self._is_adjoint else texts
            case "ready":
                return [self._term(args[0]), f"blocks={step.param('blocks')}"]
            case "probe":
                itemsize = f"itemsize={step.param('dtype').itemsize}"
                blocks = f"blocks={step.param('blocks')}"
                return [comm, self._envelope("source", *args), itemsize, blocks]
        return [self._term(args[0])]

    def _term(self, value: GraphValue, symbols: Mapping[int, str] = {}) -> str:
        if value.is_uniform and not value.shape and value.dtype.kind == "i":
            return symbols.get(int(value.data), str(value.data))
        self.used.append(value)
        return f"{{{len(self.used) - 1}}}"

    def _data(self, value: GraphValue) -> str:
        """The text of a buffer, where a constant number must keep its dtype."""
        if value.is_uniform and not value.shape:
            return literals.typed(value.data[()])
        return self._term(value)

    def _envelope(self, keyword: str, peer: GraphValue, tag: GraphValue) -> str:
        peer_text = self._term(arrays.as_number(peer), _PEERS)
        return f"{keyword}={peer_text}, tag={self._term(arrays.as_number(tag), _TAGS)}"

    def _taping(self) -> list[str]:
        """What a post says of its place in the sweeps."""
        if self._is_adjoint:
            return [f"reverses={self._term(self._args[-1])}"]
        return [] if self._tape.equals(0) else ["is_taped=True"]


class LoopStorage:
    """Puts what while loops keep into one list, except for what is constant.

    All stores are lowered before any load. A store first appends all its values, and the first load
    of those types trims it to the ones that are not the same constant in every such store.
    """

    def __init__(self, stored: GraphValue) -> None:
        self._stored = stored
        self._stores: dict[tuple[Type, ...], list[tuple[GraphOp, list[GraphValue]]]] = defaultdict(
            list
        )

    def lower(self, step: LoweringStep) -> Sequence[GraphValue]:
        return self._load(step) if RULES[step.eqn.primitive].name == "load" else self._store(step)

    def _store(self, step: LoweringStep) -> list[GraphValue]:
        b = step.b
        _, *args = step.args
        copies = [
            b.add("compute", "{0}", [x], x.type, rule="contiguous")[0] if x.shape else x
            for x in args
        ]
        b.effect("{0}.append([])", [self._stored, *copies])
        self._stores[tuple(arg.type for arg in args)].append((b.block.ops[-1], args))
        (slot,) = b.effect("len({0}) - 1", [self._stored], step.type)
        slot.hint = "slot"
        return [slot]

    def _load(self, step: LoweringStep) -> list[GraphValue]:
        """Read a record, which any store of the same types may have written."""
        stores = self._stores[tuple(step.types)]
        columns = list(zip(*(args for _, args in stores)))
        kept = [
            n for n, column in enumerate(columns) if column[0].data is None or len({*column}) > 1
        ]
        fields = ", ".join(f"{{{n + 1}}}" for n in range(len(kept)))
        for op, args in stores:
            if len(op.args) > len(args):
                op.args = [self._stored, *(op.args[1 + n] for n in kept)]
                op.text = f"{{0}}.append([{fields}])"
        text = "{0}[{1}][0]" if len(kept) == 1 else "{0}[{1}]"
        types = [step.types[n] for n in kept]
        loaded = dict(zip(kept, step.b.add("call", text, [self._stored, step.args[1]], *types)))
        for n, value in loaded.items():
            value.hint = columns[n][0].label
        return [loaded.get(n, column[0]) for n, column in enumerate(columns)]
