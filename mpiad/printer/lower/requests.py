"""The primitives that only a run can resolve, as calls of `support.Requests`, and those of the
runtime's store.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mpiad.printer import literals
from mpiad.printer.graph import Op, Type, Value
from mpiad.printer.lower import arrays, calls
from mpiad.printer.lower.step import Step
from mpiad.rules import MODES, RULES, Communicator
from mpiad.runtime.mpi import MPI

_NOTES = {
    "isend": ", which completed a receive, becomes a send with the tag that matched",
    "irecv": ", which completed a send, becomes a receive with the same tag",
    "icollective": ", which completed a collective, starts its adjoint",
    "wait_send": ", which posted a receive, becomes a wait",
    "wait_recv": ", which posted a send, becomes a wait",
    "wait_collective": ", which started a collective, becomes a wait",
}


def lower_request(
    step: Step, requests: Value, comms: Mapping[Communicator, str]
) -> Sequence[Value]:
    b, name, (tape, *args), is_adjoint = (
        step.b,
        RULES[step.eqn.primitive].name,
        step.args,
        step.param("adjoint"),
    )
    comm = comms[step.param("comm")] + "_bar" * is_adjoint
    used = [requests]

    def term(value: Value, symbols: Mapping[int, str] = {}) -> str:
        if value.is_uniform and not value.shape and value.dtype.kind == "i":
            return symbols.get(int(value.data), str(value.data))
        used.append(value)
        return f"{{{len(used) - 1}}}"

    def envelope(peer: Value, tag: Value) -> str:
        peers = {MPI.PROC_NULL: "PROC_NULL", MPI.ANY_SOURCE: "ANY_SOURCE"}
        source, tag_text = (
            term(arrays.as_number(peer), peers),
            term(arrays.as_number(tag), {MPI.ANY_TAG: "ANY_TAG"}),
        )
        return f"{'dest' if name == 'isend' else 'source'}={source}, tag={tag_text}"

    def data(value: Value) -> str:
        return (
            literals.typed(value.data[()]) if value.is_uniform and not value.shape else term(value)
        )

    def kind() -> str:
        return (
            f", reverses={term(args[-1])}"
            if is_adjoint
            else ""
            if tape.equals(0)
            else ", is_taped=True"
        )

    match name:
        case "isend":
            mode = ', mode="Issend"' * (MODES[step.param("mode")] == "synchronous")
            terms = f"{comm}, {data(args[0])}, {envelope(*args[1:3])}{mode}{kind()}"
        case "irecv":
            terms = (
                f"{comm}, {None if is_adjoint else data(args[0])}, {envelope(*args[1:3])}{kind()}"
            )
        case "icollective":
            method, given = calls.collective_call(step, "x", "y")
            x = data(args[0])
            y = (
                x
                if calls.starts_as_operand(step)
                else literals.making("empty", calls.result_type(step))
            )
            terms = f"{comm}, lambda x, y: {comm}.I{method.lower()}({given}), {x}, {y}{kind()}"
        case "wait_recv":
            terms = f"{term(args[0])}, {data(args[1])}{f', {comm}' * is_adjoint}"
        case "ready":
            terms = f"{term(args[0])}, blocks={step.param('blocks')}"
        case "probe":
            terms = f"{comm}, {envelope(*args)}, blocks={step.param('blocks')}"
        case _:
            terms = term(args[0])
    results = b.effect(
        f"{{0}}.{name}({terms})", used, *step.types, note=_NOTES.get(name, "") * is_adjoint
    )
    hints = {
        "wait_send": "dest tag",
        "wait_recv": "received source tag count",
        "probe": "found source tag count",
    }
    for result, hint in zip(
        results, hints.get(name, "request" if name[0] == "i" else "received").split()
    ):
        result.hint = hint
    return results


class Storage:
    """What while loops keep goes into one list, except for what is constant.

    All stores come before any load.
    """

    def __init__(self, stored: Value) -> None:
        self._stored = stored
        self._stores: dict[tuple[Type, ...], list[tuple[Op, list[Value]]]] = defaultdict(list)

    def lower(self, step: Step) -> Sequence[Value]:
        return self._load(step) if RULES[step.eqn.primitive].name == "load" else self._store(step)

    def _store(self, step: Step) -> list[Value]:
        b, (_, *args) = step.b, step.args
        copies = [
            b.add("compute", "{0}", [x], x.type, rule="contiguous")[0] if x.shape else x
            for x in args
        ]
        b.effect("{0}.append([])", [self._stored, *copies])
        self._stores[tuple(arg.type for arg in args)].append((b.block.ops[-1], args))
        (slot,) = b.effect("len({0}) - 1", [self._stored], step.type)
        slot.hint = "slot"
        return [slot]

    def _load(self, step: Step) -> list[Value]:
        """It may read what any store of the same types wrote."""
        stores = self._stores[tuple(step.types)]
        columns = list(zip(*(args for _, args in stores)))
        kept = [
            n
            for n, (first, *others) in enumerate(columns)
            if first.data is None or {*others} - {first}
        ]
        for op, args in stores:
            if len(op.args) > len(args):
                op.args = [self._stored, *(op.args[1 + n] for n in kept)]
                op.text = f"{{0}}.append([{', '.join(f'{{{n}}}' for n in range(1, len(op.args)))}])"
        text = "{0}[{1}]" + "[0]" * (len(kept) == 1)
        loaded = dict(
            zip(
                kept,
                step.b.add(
                    "call", text, [self._stored, step.args[1]], *(step.types[n] for n in kept)
                ),
            )
        )
        for n, value in loaded.items():
            value.hint = columns[n][0].label
        return [loaded.get(n, column[0]) for n, column in enumerate(columns)]
