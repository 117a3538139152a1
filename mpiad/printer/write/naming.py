"""Choosing names for a graph's constants and nameless values, before any statement is written."""

from collections.abc import Sequence

from mpiad.printer import graph
from mpiad.printer.graph import GraphOp, GraphValue, Origin, Suite
from mpiad.printer.lower.arrays import ADDITIONS
from mpiad.printer.lower.buffers import POSTING
from mpiad.printer.lower.elementwise import TEXTS
from mpiad.printer.lower.outlining import updated_params
from mpiad.printer.write.variables import Variables, short_form


def named_constants(block: Suite, reserved: Sequence[str]) -> dict[GraphValue, str]:
    """Name the constants that are too long to spell out. Functions find theirs in `constants`."""
    labels = labels_in(block)
    variables = Variables(reserved)
    names: dict[GraphValue, str] = {}
    in_functions = set()
    for op, around in graph.walk(block):
        for value in (*op.args, *(output for inner in op.blocks for output in inner.outputs)):
            if value.data is None or short_form(value):
                continue
            if any(outer.kind == "function" for outer in around):
                in_functions.add(value)
            if value not in names:
                stem = value.label or _described_constant(value, op)
                is_hidden = stem in labels and value not in in_functions
                names[value] = variables.name(
                    f"{stem}_given" if is_hidden else stem, names.values()
                )
    return {x: f"constants.{name}" if x in in_functions else name for x, name in names.items()}


def _described_constant(value: GraphValue, reader: GraphOp) -> str:
    carries = zip(reader.args, reader.results) if reader.kind == "loop" else ()
    if label := next((final.label for initial, final in carries if initial is value), ""):
        return f"initial_{label}"
    return "positions" if value.dtype.kind in "iu" else "constant"


def described(value: GraphValue, origin: Origin) -> str:
    """A name for a value that has no label, which says what it is."""
    if value.role:
        return "total" if value.role == "sum" else value.role  # Python has a `sum`.
    if (read := value.made_by("get")) and read.args[0].label:
        return f"{read.args[0].label}_part"
    rule = value.op.rule if value.op else ""
    if origin.phase == "reverse":
        return "scaled_bar" if rule in ("mul", "div") else "term_bar"
    if rule in ("square", "pow", "power"):
        return "power"
    is_a_function = TEXTS.get(rule, "").startswith(f"np.{rule}(")
    return f"{rule}_value" if is_a_function else "term"


def labels_in(block: Suite) -> set[str]:
    made = {value.label for op, _ in graph.walk(block) for value in op.results}
    return made | {param.label for param in block.params}


def spread_names(block: Suite) -> None:
    """Give an array that becomes a named value by updates that name from the start."""
    for op in reversed(block.ops):
        for inner in op.blocks:
            for output, result in zip(inner.outputs if op.kind != "function" else (), op.results):
                output.hint = output.hint or result.label
            spread_names(inner)
        if op.kind == "function":
            _spread_through_call(op)
        is_sum_of_bars = op.rule in ("add", "sub") and op.origin.phase == "reverse"
        is_lending = op.rule == POSTING and op.kind == "change"
        if is_sum_of_bars or op.rule in ADDITIONS:
            _name_parts(op)
        if op.kind not in ("loop", "update", "own") and not is_sum_of_bars and not is_lending:
            continue
        for earlier, later in zip(op.args, op.results):
            if earlier.data is not None or earlier.type != later.type:
                continue
            if earlier in block.params and op.kind == "update":
                earlier.hint = later.label or earlier.hint
            else:
                earlier.hint = earlier.hint or later.label


def _name_parts(op: GraphOp) -> None:
    """Name what an operation adds to a cotangent after that: `u_bar_part`."""
    whole = op.results[0].label or op.results[0].role.removesuffix("_part")
    for x in op.args if whole.endswith("_bar") else ():
        is_in_another = x.role.endswith("_part") and x.role != f"{whole}_part"
        x.role = "shared_bar" if is_in_another else x.role or f"{whole}_part"


def _spread_through_call(op: GraphOp) -> None:
    """Name an argument after the result that it becomes, or else after the parameter."""
    (body,) = op.blocks
    for position, result in updated_params(body).items():
        op.args[position].hint = op.args[position].hint or op.results[result].label
    for arg, param in zip(op.args, body.params):
        arg.hint = arg.hint or param.label
