"""From a graph to statements: single uses are inlined, and an array that is not needed again is
updated in place.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mpiad.errors import Error, located
from mpiad.printer import graph, literals
from mpiad.printer.graph import Op, Origin, Suite, Value
from mpiad.printer.lower.arrays import AUGMENTED
from mpiad.printer.lower.step import is_of_numpy
from mpiad.printer.write.variables import Expression, Variables, short_form

_COUNTERS = ("step", "i", "j", "k")
_LONGEST_INLINED = 84


@dataclass
class Line:
    """A statement. A compound one has a line of text and a body for each clause."""

    text: str
    heading: str = ""  # The user's statement that it belongs to.
    note: str = ""
    bodies: list[list["Line"]] = field(default_factory=list)
    is_exact: bool = False  # Whether it is only the same on another rank if its numbers are too.


def write(block: Suite, reserved: Sequence[str]) -> tuple[list[Line], dict[str, Value]]:
    """The statements, and the constants that they name.

    The block's parameters are variables already.
    """
    graph.prune(block)
    _refuse_unprintable(block)
    _spread_names(block)
    writer = _Writer(block, reserved)
    for param in block.params:
        writer.variables.live[param] = Expression.of(param.name)
    lines = writer.block(block, [])
    return lines, {name: value for value, name in writer.variables.constants.items()}


def _refuse_unprintable(block: Suite) -> None:
    ops = [op for op, _ in graph.walk(block)]
    for op in (op for op in ops if op.kind == "refused"):
        raise Error(located(op.text, op.origin.place.site if op.origin.place else None))
    for value in (value for op in ops for value in op.reads() if not is_of_numpy(value.dtype)):
        raise Error(
            located(
                f"mpiad cannot print data of dtype {value.dtype}, which NumPy lacks. Use"
                " mpiad.grad."
            )
        )


def _spread_names(block: Suite) -> None:
    """What becomes a named value by updates has that name from the start."""
    for op in reversed(block.ops):
        pairs = list(zip(op.args, op.results))
        for inner in op.blocks:
            for output, result in zip(inner.outputs, op.results):
                output.hint = output.hint or result.label
            _spread_names(inner)
        if op.kind in ("loop", "update", "own") or (
            op.rule in ("add", "sub") and op.origin.phase == "reverse"
        ):
            for earlier, later in pairs:
                if earlier.data is None and earlier.type == later.type:
                    is_carry = earlier in block.params and op.kind == "update"
                    earlier.hint = (
                        (later.label or earlier.hint) if is_carry else (earlier.hint or later.label)
                    )


def _with_clearing_last(ops: Sequence[Op]) -> list[Op]:
    """A part of a cotangent is cleared once its statement has used it or sent it, which then needs
    no copy.
    """
    ordered, delayed = list[Op](), list[Op]()
    for op in ops:
        waited_for = {result for earlier in delayed for result in earlier.results}
        if delayed and (op.origin.place != delayed[0].origin.place or waited_for & {*op.reads()}):
            ordered, delayed = ordered + delayed, []
        (delayed if op.rule == "=" and op.args[-1].equals(0) else ordered).append(op)
        if op.has_effect and any(arg.made_by("contiguous") for arg in op.args):
            ordered, delayed = ordered + delayed, []
    return ordered + delayed


class _Writer:
    def __init__(self, block: Suite, reserved: Sequence[str]) -> None:
        ops = [op for op, _ in graph.walk(block)]
        depth = max(
            (sum(outer.kind == "loop" for outer in around) for _, around in graph.walk(block)),
            default=0,
        )
        labels = {value.label for op in ops for value in op.results} | {
            param.name for param in block.params
        }
        counters = *_COUNTERS, *(f"i_{n}" for n in range(depth))
        self._counters = [name for name in counters if name not in labels and name not in reserved][
            :depth
        ]
        self.variables = variables = Variables([*reserved, *self._counters])
        self._lines: list[Line] = []
        # The variable that an output of a block has to end up in.
        self._wanted: dict[Value, str] = {}
        self._runs: dict[Op, int] = {}  # Equal for consecutive operations of one statement.
        for op in ops:
            for value in (*op.args, *(output for inner in op.blocks for output in inner.outputs)):
                if (
                    value.data is not None
                    and value not in variables.constants
                    and not short_form(value)
                ):
                    stem = value.label or ("positions" if value.dtype.kind in "iu" else "constant")
                    variables.constants[value] = variables.name(
                        f"{stem}_given" if stem in labels else stem
                    )
                    variables.reserved.add(variables.constants[value])

    def block(self, block: Suite, targets: Sequence[str]) -> list[Line]:
        """Its outputs are assigned to the targets."""
        outer, self._lines = self._lines, []
        self._wanted |= zip(block.outputs, targets)
        self.variables.uses += graph.uses(block)
        for param in block.params:
            if not self.variables.uses[param]:
                del self.variables.live[param]
        ops = _with_clearing_last(block.ops)
        users = {value: op for op in ops for value in op.reads()}
        computing = [op for op in ops if op.kind != "view" and (op.origin.place or op.blocks)]
        for run, (_, group) in enumerate(itertools.groupby(computing, lambda op: op.origin.place)):
            self._runs |= dict.fromkeys(group, run)
        for op in ops:
            if op.kind in ("compute", "view"):
                self._compute(op, users.get(op.results[0]))
            else:
                getattr(self, f"_{op.kind}")(op)
        self._move(block.outputs, targets)
        lines, self._lines = self._lines, outer
        return lines

    def _say(self, text: str, origin: Origin, note: str = "") -> None:
        again = "Recompute " if origin.phase == "again" else ""
        self._lines.append(Line(text, f"{again}{origin.place}" if origin.place else "", note))

    def _filled(self, op: Op, first: str | None = None) -> tuple[str, list[Expression]]:
        """The operation's text.

        Its arguments are used up, except for the first if that is given.
        """
        taken = [Expression.of(first)] if first else []
        taken += map(self.variables.take, op.args[len(taken) :])
        # A number of Python's takes on the dtype of the array that it meets.
        dtypes = (
            {x.dtype for x in op.args if x.data is None}
            if op.detail is not None and op.kind != "change"
            else set()
        )
        texts = [
            (
                ("0" if op.rule == "=" and x.equals(0) else literals.bare(x.data))
                if x.is_uniform
                and not x.shape
                and (x.dtype in dtypes or (op.has_effect and x.dtype.kind == "i"))
                else expression.text
            )
            for x, expression in zip(op.args, taken)
        ]
        taken = [expression._replace(text=text) for expression, text in zip(taken, texts)]
        return (
            op.text.format(*(text if text.isidentifier() else f"({text})" for text in texts)),
            taken,
        )

    def _compute(self, op: Op, user: Op | None) -> None:
        (result,), (text, args) = op.results, self._filled(op)
        if op.rule == "contiguous":
            source = op.args[0].op
            is_plain = len(result.shape) == 1 and not (source and source.kind == "view")
            if args[0].kind != "fresh" or not (is_plain or op.args[0].is_uniform):
                text += ".copy()"
        is_view = op.kind == "view" and args[0].kind != "fresh"
        reads = frozenset().union(*(arg.reads for arg in args))
        expression = Expression(
            text, "view" if is_view else "fresh", reads, op.origin, _augmenting(op, args)
        )
        self.variables.live[result] = expression
        if not is_view and not self._is_inlined(op, user, text):
            self._store(result, op.note)

    def _is_inlined(self, op: Op, user: Op | None, text: str) -> bool:
        (result,) = op.results
        if op.note or user is None or user.blocks or self.variables.uses[result] > 1:
            return False
        if result.name and user.rule != "keep":
            return False
        position = user.args.index(result)
        if user.text.count(f"{{{position}}}") > 1 or (
            user.kind in ("update", "own") and not position
        ):
            return False
        is_near = op.origin.place == user.origin.place or not op.origin.place or not op.args
        if op.origin.phase != "again" and op in self._runs and user in self._runs and op.args:
            is_near = self._runs[op] == self._runs[user]
        return is_near and len(text) - 2 * text.count("(") <= _LONGEST_INLINED

    def _store(self, value: Value, note: str = "", taken: Iterable[str] = ()) -> None:
        """Give a value that has only an expression a variable."""
        expression = self.variables.live.pop(value)
        name = self._name(value, expression.origin, taken)
        self._assign(name, value, expression, note)
        self.variables.live[value] = Expression.of(name)

    def _name(self, value: Value, origin: Origin, taken: Iterable[str] = ()) -> str:
        wanted = self._wanted.get(value)
        if wanted and wanted not in taken and not self.variables.readers(wanted) and not value.name:
            return wanted
        return self.variables.name(
            value.label or ("term_bar" if origin.phase == "reverse" else "term"), taken
        )

    def _assign(self, name: str, value: Value, expression: Expression, note: str = "") -> None:
        if expression.augments[0] == name:
            self._say(" ".join(expression.augments), expression.origin, note)
        else:
            self._say(f"{name} = {_exclusive(value, expression)}", expression.origin, note)

    def _detach(self, value: Value, op: Op) -> bool:
        """Whether `op` may change the value's variable.

        If so, all that would see the change is copied out.
        """
        variables, reads = self.variables, op.reads()
        expression = variables.peek(value)
        if expression.kind != "variable" or variables.uses[value] > 1:
            return False
        for other in variables.readers(expression.text):
            is_used_up = (
                not op.blocks
                and variables.uses[other] == reads.count(other)
                and ".flat" not in op.text
            )
            if other is not value and not is_used_up:
                variables.live[other] = variables.live[other]._replace(origin=op.origin)
                self._store(other)
        return True

    def _owned(self, value: Value, becomes: Value, op: Op, taken: Iterable[str] = ()) -> str:
        """A variable that holds the value, for `op` to change."""
        variables = self.variables
        is_free = self._detach(value, op)
        expression = variables.take(value)
        # An array keeps its name through a series of updates.
        is_under_way = op.kind == "update" and (
            value.op is None or value.op.kind in ("update", "loop", "branch")
        )
        if is_free and (
            is_under_way
            or op.has_effect
            or op.blocks
            or becomes.name in ("", variables.stems.get(expression.text))
        ):
            return expression.text
        name = self._name(becomes, op.origin, taken)
        if expression.kind == "variable" and not is_free:
            expression = expression._replace(kind="view")
        if value.is_uniform and not value.shape and not value.equals(0):
            expression = expression._replace(text=literals.typed(value.data[()]))
        if name != expression.text or not is_free:
            self._assign(name, value, expression._replace(origin=op.origin))
        return name

    def _update(self, op: Op) -> None:
        name = self._owned(op.args[0], op.results[0], op)
        self._say(self._filled(op, name)[0], op.origin, op.note)
        self.variables.bind(op.results[0], Expression.of(name))

    def _own(self, op: Op) -> None:
        self.variables.bind(
            op.results[0], Expression.of(self._owned(op.args[0], op.results[0], op))
        )

    def _change(self, op: Op) -> None:
        for value, result in zip(op.args[: op.detail], op.results):
            self.variables.bind(result, self.variables.peek(value))
        self._call(op, op.detail)

    def _call(self, op: Op, first: int = 0) -> None:
        text, _ = self._filled(op)
        names = []
        for result in op.results[first:]:
            names.append(self._name(result, op.origin) if self.variables.uses[result] else "_")
            self.variables.bind(result, Expression.of(names[-1]))
        self._say(
            f"{', '.join(names)} = {text}" if set(names) - {"_"} else text, op.origin, op.note
        )

    def _loop(self, op: Op) -> None:
        variables, (body,), names = self.variables, op.blocks, list[str]()
        for initial, param in zip(op.args, body.params):
            names.append(self._owned(initial, param, op, names))
            variables.live[param] = Expression.of(names[-1])
        # Each carry gets its own name, which another may have had so far.
        renamed = [
            p
            for p, name in zip(body.params, names)
            if p.label and variables.stems.get(name) != p.label
        ]
        before = [variables.live.pop(param) for param in renamed]
        for param in renamed:
            variables.live[param] = Expression.of(variables.name(param.label))
        self._assign_all({variables.live[param].text: old for param, old in zip(renamed, before)})
        names = [variables.live[param].text for param in body.params]
        counter = self._counters.pop(0) if self._counters else "_"
        if body.counter:
            variables.live[body.counter] = Expression(counter, "view")
        head = op.text.format(counter if body.counter else names[0])
        lines = self.block(body, names)
        self._lines.append(Line(head, bodies=[lines]))
        self._counters.insert(0, counter)
        for value in graph.free(body):
            variables.take(value)
        for result, name in zip(op.results, names):
            variables.bind(result, Expression.of(name))

    def _branch(self, op: Op) -> None:
        """A branch may use up what nothing after it needs."""
        variables, names = self.variables, list[str]()
        for value in op.reads()[1:]:
            self._detach(value, op)
        heads, _ = self._filled(op)
        before = dict(variables.live)
        for value in op.reads()[1:]:
            variables.take(value)
        after, uses, bodies = variables.live, variables.uses, []
        for result in op.results:
            names.append(self._name(result, op.origin, names))
        for block in op.blocks:
            variables.uses = uses.copy()
            variables.live = after | {
                value: before[value] for value in graph.free(block) if value in before
            }
            bodies.append(self.block(block, names))
        variables.live, variables.uses = after, uses
        self._lines.append(Line(heads, bodies=bodies))
        for result, name in zip(op.results, names):
            variables.bind(result, Expression.of(name))

    def _move(self, values: Sequence[Value], targets: Sequence[str]) -> None:
        moves = {}
        for value, target in zip(values, targets):
            expression = self.variables.take(value)
            if expression.kind == "variable" and self.variables.uses[value]:
                expression = expression._replace(kind="view")
            if value.is_uniform and not value.shape:
                expression = expression._replace(text=literals.typed(value.data[()]))
            moves[target] = expression._replace(text=_exclusive(value, expression))
        self._assign_all(moves)

    def _assign_all(self, moves: Mapping[str, Expression]) -> None:
        """At once, in effect."""
        left = {name: expression for name, expression in moves.items() if expression.text != name}
        while ready := [
            name
            for name in left
            if not any(name in left[other].reads for other in left.keys() - {name})
        ]:
            self._say(f"{ready[0]} = {left.pop(ready[0]).text}", Origin())
        if left:
            self._say(
                f"{', '.join(left)} = {', '.join(f'({moved.text})' for moved in left.values())}",
                Origin(),
            )


def _exclusive(value: Value, expression: Expression) -> str:
    return (
        f"({expression.text}).copy()"
        if expression.kind == "view" and value.shape
        else expression.text
    )


def _augmenting(op: Op, args: Sequence[Expression]) -> tuple[str, str]:
    for own, other in ((0, 1), (1, 0))[: (op.rule in AUGMENTED) + (op.rule in ("add", "mul"))]:
        if args[own].kind == "variable" and op.args[own].type == op.results[0].type:
            return args[own].text, f"{AUGMENTED[op.rule]} {args[other].text}"
    return "", ""
