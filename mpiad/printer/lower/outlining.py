"""Gathering the operations of each call of the user's into a function, in both sweeps.

1. `remove_borders` takes out the identities that kept the calls apart during lowering, and notes
   what each side of a border calls the value.
2. What the reverse sweep computes again moves to just before its first use.
3. The operations of one call then lie nearly side by side. Others among them move before the call
   or after it where their data allow, and otherwise become part of it.
4. The stretch becomes a suite that reads only its parameters, and returns what is read after it.

Whatever is gathered, the program stays the same: all values are in single assignment, and
operations with an effect keep their order.
"""

import itertools
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpiad.printer import graph
from mpiad.printer.graph import BORDER, GraphOp, GraphValue, Origin, Suite
from mpiad.printer.lower.arrays import ADDITIONS, additions_to
from mpiad.printer.lower.buffers import POSTING
from mpiad.printer.places import computed_parameters, parameter_names, place
from mpiad.printer.write.variables import identifier, short_form
from mpiad.trace.call_stacks import Calls, UserCall, shared_calls

_MOST_IN_A_SLIGHT_CALL = 4  # Operations.


class Borders(NamedTuple):
    """What is known of the values that pass into or out of calls."""

    names: dict[tuple[Calls, GraphValue], str]  # What a value is called in the calls that read it.
    returned: set[GraphValue]  # The results of the user's functions.
    # The constants that several functions read. Any other is no argument, but a function's own.
    passed: set[GraphValue]
    # By a call's serial number, its names for the arrays that it has updated in place.
    updated: dict[int, set[str]]
    slight: set[UserCall]  # The calls that are printed as a part of their callers.

    def label(self, value: GraphValue, calls: Calls) -> str:
        return self.names.get((calls, value), value.label)


class Callee(NamedTuple):
    """The `detail` of a function's operation."""

    name: str  # The user's.
    is_adjoint: bool
    call: UserCall  # Its adjoint has the same.
    changed: list[bool]  # For each parameter, whether the function may update it in place.


def remove_borders(block: Suite) -> Borders:
    ops = [op for op, _ in graph.walk(block)]
    readers: dict[GraphValue, set[str]] = {}
    for op in ops:
        for value in op.args:
            if value.data is not None and not short_form(value):
                function = op.origin.calls[-1].function if op.origin.calls else ""
                readers.setdefault(value, set()).add(function)
    passed = {value for value, names in readers.items() if len(names) > 1}
    borders = Borders({}, set(), passed, {}, set())
    sources: dict[GraphValue, GraphValue] = {}
    for op in (op for op in ops if op.rule == BORDER):
        source = sources[op.results[0]] = sources.get(op.args[0], op.args[0])
        maker = source.op.origin if source.op else op.origin
        if maker.phase == "forward" and op.origin.calls[: len(maker.calls)] != maker.calls:
            borders.returned.add(source)
    for op in ops:
        outputs = [value for inner in op.blocks for value in inner.outputs]
        for value in (*op.args, *outputs):
            if value in sources and value.label:
                borders.names[op.origin.calls, sources[value]] = value.label
    for value, source in sources.items():
        source.hint = source.hint or value.label
    graph.substitute(block.ops, sources)
    graph.prune(block)
    borders.slight.update(_slight_calls(block))
    return borders


def _slight_calls(block: Suite) -> list[UserCall]:
    """The calls that do a small part of their function's work, as most of their data is passive.

    A definition of their own would be longer than what they do.
    """
    sizes = Counter(
        call
        for op, _ in graph.walk(block)
        if op.origin.phase == "forward" and op.kind != "view"
        for call in op.origin.calls
    )
    largest = {call.function: size for call, size in reversed(sizes.most_common())}
    return [
        call
        for call, size in sizes.items()
        if size <= _MOST_IN_A_SLIGHT_CALL and 2 * size < largest[call.function]
    ]


def outline(block: Suite, borders: Borders, calls: Calls = ()) -> None:
    """Make functions of the calls in a suite, which is itself in these `calls`."""
    pending = deque(_with_late_recomputation(block, calls))
    last_ops = {_call_of(op, calls): op for op in pending}
    uses = graph.uses(block)
    block.ops = []
    renamed: dict[GraphValue, GraphValue] = {}
    while pending:
        key = _call_of(pending[0], calls)
        length = _extent(pending, last_ops[key], calls) if key else 1
        stretch = [pending.popleft() for _ in range(length)]
        if key is None or key[0] in borders.slight or all(op.kind == "view" for op in stretch):
            for inner in (inner for op in stretch for inner in op.blocks):
                outline(inner, borders, calls)
            block.ops += stretch
            continue
        call, is_adjoint = key
        before, inside, after = _sorted_out(stretch, calls)
        if is_adjoint:
            before += _take_cotangents(inside, borders, (*calls, call))
        function, results = _function(inside, uses, borders, (*calls, call), is_adjoint)
        renamed |= results
        block.ops += [*before, function]
        pending.extendleft(reversed(after))
    graph.substitute(block.ops, renamed)
    block.outputs = [renamed.get(value, value) for value in block.outputs]


def _call_of(op: GraphOp, calls: Calls) -> tuple[UserCall, bool] | None:
    """The call that an operation is in, if any within `calls`, and whether it is in its adjoint."""
    own = op.origin.calls
    if len(own) > len(calls) and own[: len(calls)] == calls:
        return own[len(calls)], op.origin.phase != "forward"
    return None


def _is_movable(op: GraphOp) -> bool:
    return not op.has_effect and op.kind in ("compute", "view", "update")


def _with_late_recomputation(block: Suite, calls: Calls) -> list[GraphOp]:
    """The suite's operations, with those that compute again placed where they are first read.

    Such an operation belongs to a call only if all its readers do.
    """
    readers: dict[GraphValue, list[Calls]] = {value: [calls] for value in block.outputs}
    late = {op for op in block.ops if op.origin.phase == "again" and _is_movable(op)}
    for op in reversed(block.ops):
        if op in late:
            shared = op.origin.calls
            for theirs in readers.get(op.results[0], ()):
                shared = shared_calls(shared, theirs)
            op.origin = op.origin._replace(calls=shared)
        for value in op.reads():
            readers.setdefault(value, []).append(op.origin.calls)
    positions = {op: position for position, op in enumerate(block.ops)}
    ordered = []

    def put_makers(values: Sequence[GraphValue]) -> None:
        needed, unseen = [], list(values)
        while unseen:
            if (maker := unseen.pop().op) and maker in late:
                late.remove(maker)
                needed.append(maker)
                unseen += maker.args
        ordered.extend(sorted(needed, key=positions.__getitem__))

    for op in [op for op in block.ops if op not in late]:
        put_makers(op.reads())
        ordered.append(op)
    put_makers(block.outputs)
    return ordered


def _extent(ops: deque[GraphOp], last: GraphOp, calls: Calls) -> int:
    """How many operations the first one's call spans, up to its `last` or to another's effect."""
    key = _call_of(ops[0], calls)
    end = 1
    for position, op in enumerate(ops):
        is_own = _call_of(op, calls) == key
        if is_own:
            end = position + 1
        if op is last or not (is_own or _is_movable(op)):
            break
    return end


def _sorted_out(
    stretch: Sequence[GraphOp], calls: Calls
) -> tuple[list[GraphOp], list[GraphOp], list[GraphOp]]:
    """Divide a stretch into what runs before its call, in it, and after it."""
    key = _call_of(stretch[0], calls)
    before: list[GraphOp] = []
    others: list[GraphOp] = []
    made: set[GraphValue] = set()
    for op in stretch:
        if _call_of(op, calls) == key or not made.isdisjoint(op.reads()):
            others.append(op)
            made.update(op.results)
        else:
            before.append(op)
    inside: list[GraphOp] = []
    after: list[GraphOp] = []
    read: set[GraphValue] = set()
    for op in reversed(others):
        if _call_of(op, calls) == key or not read.isdisjoint(op.results):
            inside.append(op)
            read.update(op.reads())
        else:
            after.append(op)
    return before, inside[::-1], after[::-1]


def _function(
    ops: list[GraphOp], uses: Counter[GraphValue], borders: Borders, calls: Calls, is_adjoint: bool
) -> tuple[GraphOp, dict[GraphValue, GraphValue]]:
    """A call of a function that has these operations, and its result for each value they pass on.

    `uses` counts the reads in the suite that the operations are taken from.
    """
    call, outer = calls[-1], calls[:-1]
    body = Suite(ops=ops)
    own_uses = graph.uses(body)
    passed_on = [value for op in ops for value in op.results if uses[value] > own_uses[value]]
    # The function's own parameters come first and in its order, and so do their cotangents.
    order = {name: position - len(call.parameters) for position, name in enumerate(call.parameters)}
    if is_adjoint:
        passed_on.sort(key=lambda value: order.get(value.label.removesuffix("_bar"), 0))
    else:  # Residuals come last.
        passed_on.sort(key=lambda value: (outer, value) not in borders.names)
    results = {
        value: GraphValue(*value.type, hint=borders.label(value, outer)) for value in passed_on
    }
    body.outputs = passed_on
    args = [value for value in graph.free(body) if value.data is None or value in borders.passed]
    body.params = list(args)
    outline(body, borders, calls)

    own_names = parameter_names(call)
    own_names |= {f"{given}_bar": f"{name}_bar" for given, name in own_names.items()}
    params = {}
    for value in args:
        label = borders.label(value, outer)
        name = own_names.get(label) or borders.names.get((calls, value), label)
        params[value] = GraphValue(*value.type, hint=name)
    for loop in (op for op in body.ops if op.kind == "loop"):
        for value, carry in zip(loop.args, loop.blocks[0].params):
            if value in params and params[value].hint not in call.parameters:
                params[value].hint = carry.label or params[value].hint
    _name_by_use(params, body, call)
    graph.substitute(body.ops, params)

    args.sort(key=lambda x: order.get(params[x].hint, params[x].hint.endswith("_bar")))
    body.params = [params[value] for value in args]
    if not is_adjoint:
        borders.updated[call.serial] = {body.params[n].hint for n in updated_params(body)}
    name = identifier(call.function.strip("_"))
    _rename_results(body, name)
    changed = {value for op in body.ops for value in owned_operands(op) if value.shape}
    changed -= _renamed_by_loops(body)
    callee = Callee(name, is_adjoint, call, [param in changed for param in body.params])
    origin = ops[0].origin._replace(place=place(call.caller)._replace(calls=outer), calls=outer)
    origin = origin._replace(phase="reverse" if is_adjoint else "forward")
    function = GraphOp("function", "", args, list(results.values()), origin, detail=callee)
    function.blocks = [body]
    function.has_effect = True
    for result in function.results:
        result.op = function
    return function, results


def _renamed_by_loops(body: Suite) -> set[GraphValue]:
    """The values that a loop starts from under another name, as after `r = source.copy()`.

    The function makes that copy, as the user's did, and not its callers.
    """
    return {
        value
        for loop in body.ops
        if loop.kind == "loop"
        for value, carry in zip(loop.args, loop.blocks[0].params)
        if carry.label not in ("", value.label)
    }


def _name_by_use(params: Mapping[GraphValue, GraphValue], body: Suite, call: UserCall) -> None:
    """Give the function's own names to parameters that the caller's names have not led to."""
    unused = [name for name in call.parameters if name not in {x.hint for x in params.values()}]
    unknown = {x: param for x, param in params.items() if param.hint not in call.parameters}
    for op in (op for op in body.ops if op.kind == "function"):
        passed = {own: given for given, own in parameter_names(op.detail.call).items()}
        for value, inner in zip(op.args, op.blocks[0].params):
            if value in unknown and (name := passed.get(inner.hint, "")) in unused:
                unknown.pop(value).hint = name
                unused.remove(name)
    nameless = [x for x, param in unknown.items() if not param.hint and _is_forward(x)]
    computed = [name for name in computed_parameters(call) if name in unused]
    if len(nameless) == len(computed) == 1:
        params[nameless[0]].hint = computed[0]


def _is_forward(value: GraphValue) -> bool:
    return value.op is None or value.op.origin.phase != "reverse"


def _take_cotangents(ops: Sequence[GraphOp], borders: Borders, calls: Calls) -> list[GraphOp]:
    """Have an adjoint update in place the cotangent of each array that its function updates.

    That holds even where the cotangent starts as zeros, so that all calls can share one adjoint.
    This returns the operations that make those zeros, for the caller.
    """
    labels = {f"{name}_bar" for name in borders.updated.get(calls[-1].serial, ())}
    made = []
    for op in reversed(ops):
        if op.rule in ADDITIONS and op.results[0].label in labels:
            start, (first, *_) = additions_to(op.results[0])
            if start.equals(0) and first in ops:
                zeros = first.args[0] = GraphValue(*start.type)
                origin = Origin(place(calls[-1].caller), "reverse", calls[:-1])
                zeros.op = GraphOp("compute", short_form(start) or "", [], [zeros], origin)
                borders.names[calls, zeros] = op.results[0].label
                made.append(zeros.op)
        elif op.rule == "add" and op.results[0].shape and op.origin.phase == "reverse":
            for x, other in (op.args, op.args[::-1]):
                is_given = x.data is None and x.op not in ops and borders.label(x, calls) in labels
                if is_given and x.type == op.results[0].type:
                    op.kind, op.text, op.args = "update", "{0} += {1}", [x, other]
    return made


def updated_params(body: Suite) -> dict[int, int]:
    """The position of the output that updates make of a parameter, by that parameter's position."""
    found: dict[int, int] = {}
    for position, value in enumerate(body.outputs):
        while op := value.op:
            made = op.results.index(value)
            if op.kind == "function":
                becomes = {new: old for old, new in updated_params(op.blocks[0]).items()}
                if made not in becomes:
                    break
                value = op.args[becomes[made]]
            elif op.kind in ("update", "own", "loop") or (op.rule == POSTING and value.shape):
                value = op.args[made]
            else:
                break
        if value in body.params:
            found.setdefault(body.params.index(value), position)
    return found


def _rename_results(body: Suite, function: str) -> None:
    """Call the function's own result `result`, and not what its callers call it."""
    renamed = {f"{function}_result": "result", f"{function}_result_bar": "result_bar"}
    for value in graph.own(body):
        value.name = renamed.get(value.name, value.name)
        value.hint = renamed.get(value.hint, value.hint)


def owned_operands(op: GraphOp) -> list[GraphValue]:
    """The arguments whose memory an operation may change."""
    match op.kind:
        case "update" | "own":
            return op.args[:1]
        case "loop":
            return op.args
        case "function":
            return list(itertools.compress(op.args, op.detail.changed))
    return []
