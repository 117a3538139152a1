"""From a graph to statements.

A value that is used once, in the statement that makes it, is inlined. Any other gets a variable.
An update changes its array in place if nothing reads the old value afterwards, and otherwise works
on a copy. `variables` has the rule that makes this safe: no two variables share memory.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mpiad.errors import Error, located
from mpiad.printer import graph, literals
from mpiad.printer.graph import GraphOp, GraphValue, Origin, Suite
from mpiad.printer.lower.arrays import AUGMENTED
from mpiad.printer.lower.outlining import Callee, owned_operands, updated_params
from mpiad.printer.lower.residuals import APPENDING
from mpiad.printer.lower.step import is_of_numpy
from mpiad.printer.write import naming
from mpiad.printer.write.variables import Expression, Variables

_COUNTERS = ("step", "i", "j", "k")
_LONGEST_INLINED = 84
_ASSIGNMENT = re.compile(r"(\w+(?:\[[^=]*\])?) ([-+*/]?=) (.*)")
_WHOLE_OR_SLICE = re.compile(r"\w+(\[[-\d, ]*:[-\d:, ]*\])?")
_CALL_WITH_EFFECTS = re.compile(r"(?<![\w.])(?!np\.|unless_zero\()[\w.]+(?<!\.copy)\(")
CALLEE = "__callee__"
FURTHER = "__further__"  # Stands for the arguments that a call gets once its function is defined.


@dataclass
class Line:
    """A statement. A compound one has a line of text and a body for each clause."""

    text: str
    # The user's statement that it reverses. For one that it computes, only the file and the line.
    heading: str = ""
    note: str = ""
    bodies: list[list["Line"]] = field(default_factory=list)
    is_exact: bool = False  # Whether it is only the same on another rank if its numbers are too.
    callee: "FunctionText | None" = None  # What it calls. The text has `CALLEE` for the name.


class FunctionText(NamedTuple):
    """One call's function, as one rank has it."""

    callee: Callee
    params: tuple[str, ...]
    returned: tuple[str, ...]
    lines: list[Line]


class _Call(NamedTuple):
    """A statement that calls one of the user's functions."""

    line: Line
    results: list[str]
    changed: list[str]  # The variables that it may update in place.


def write(block: Suite, reserved: Sequence[str]) -> tuple[list[Line], dict[str, GraphValue]]:
    """The statements, and the constants that they name.

    The block's parameters are variables already.
    """
    _refuse_unprintable(block)
    naming.spread_names(block)
    constants = naming.named_constants(block, reserved)
    writer = _SuiteWriter(block, [*reserved, *constants.values()], constants)
    for param in block.params:
        writer.variables.live[param] = Expression.of(param.name)
    lines = writer.block(block, [])
    return lines, {name: value for value, name in constants.items()}


def _refuse_unprintable(block: Suite) -> None:
    ops = [op for op, _ in graph.walk(block)]
    for op in (op for op in ops if op.kind == "refused"):
        raise Error(located(op.text, op.origin.place.site if op.origin.place else None))
    for value in (value for op in ops for value in op.reads() if not is_of_numpy(value.dtype)):
        problem = f"mpiad cannot print data of dtype {value.dtype}, which NumPy lacks."
        raise Error(located(f"{problem} Use mpiad.grad."))


def _with_clearing_last(ops: Sequence[GraphOp]) -> list[GraphOp]:
    """Delay the clearing of a cotangent's part until its statement has used it or sent it.

    The part then needs no copy.
    """
    ordered: list[GraphOp] = []
    delayed: list[GraphOp] = []
    for op in ops:
        waited_for = {result for earlier in delayed for result in earlier.results}
        if delayed and (op.origin.place != delayed[0].origin.place or waited_for & {*op.reads()}):
            ordered, delayed = ordered + delayed, []
        (delayed if op.rule == "=" and op.args[-1].equals(0) else ordered).append(op)
        if op.has_effect and any(arg.made_by("contiguous") for arg in op.args):
            ordered, delayed = ordered + delayed, []
    return ordered + delayed


class _SuiteWriter:
    def __init__(
        self, block: Suite, reserved: Sequence[str], constants: dict[GraphValue, str]
    ) -> None:
        nestings = (sum(op.kind == "loop" for op in around) for _, around in graph.walk(block))
        depth = max(nestings, default=0)
        taken = {*naming.labels_in(block), *reserved}
        counters = *_COUNTERS, *(f"i_{n}" for n in range(depth))
        self._counters = [name for name in counters if name not in taken][:depth]
        self.variables = Variables([*reserved, *self._counters])
        self.variables.constants = constants
        self._reserved = reserved
        self._lines: list[Line] = []
        # The variable that an output of a block has to end up in.
        self._wanted: dict[GraphValue, str] = {}
        self._last_call: _Call | None = None
        self._runs: dict[GraphOp, int] = {}  # Equal for consecutive operations of one statement.

    def block(self, block: Suite, targets: Sequence[str]) -> list[Line]:
        """The statements of a suite, which end by assigning its outputs to the targets."""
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
        line = Line(text, _heading(origin), note)
        if not self._takes_last_call(line):
            self._lines.append(line)

    def _filled(self, op: GraphOp, first: str | None = None) -> tuple[str, list[Expression]]:
        """The operation's text with its holes filled, and the expressions in those.

        Its arguments are used up, except for the first if a variable is given for that.
        """
        taken = [Expression.of(first)] if first else []
        take = self._given_away if op.rule == APPENDING else self.variables.take
        taken += map(take, op.args[len(taken) :])
        for position, x in enumerate(op.args):
            if text := _as_pythons_number(x, op):
                taken[position] = taken[position]._replace(text=text)
        texts = (x.text if x.text.isidentifier() else f"({x.text})" for x in taken)
        return op.text.format(*texts), taken

    def _given_away(self, value: GraphValue) -> Expression:
        """An expression for one use of a value, in memory that no later statement can reach."""
        expression = self.variables.take(value)
        if expression.kind == "variable" and self.variables.readers(expression.text):
            expression = expression._replace(kind="view")
        return expression._replace(text=_exclusive(value, expression))

    def _compute(self, op: GraphOp, user: GraphOp | None) -> None:
        (result,) = op.results
        text, args = self._filled(op)
        if op.rule == "contiguous" and op.kind == "compute":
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

    def _is_inlined(self, op: GraphOp, user: GraphOp | None, text: str) -> bool:
        (result,) = op.results
        if op.note or user is None or self.variables.uses[result] > 1:
            return False
        if user.kind == "function":
            is_short = len(text) <= _LONGEST_INLINED // 2
            is_named = result.name and not result.name.endswith("result_bar")
            return is_short and not is_named and result not in owned_operands(user)
        if user.blocks:
            return False
        if result.name and user.rule != "keep":
            return False
        position = user.args.index(result)
        is_changed = user.kind in ("update", "own") and not position
        if is_changed or user.text.count(f"{{{position}}}") > 1:
            return False
        is_near = op.origin.place == user.origin.place or not op.origin.place or not op.args
        if op.origin.phase != "again" and op in self._runs and user in self._runs and op.args:
            is_near = self._runs[op] == self._runs[user]
        return is_near and len(text) - 2 * text.count("(") <= _LONGEST_INLINED

    def _store(self, value: GraphValue, note: str = "", taken: Iterable[str] = ()) -> None:
        """Give a value that has only an expression a variable."""
        expression = self.variables.live.pop(value)
        name = self._name(value, expression.origin, taken)
        self._assign(name, value, expression, note)
        self.variables.live[value] = Expression.of(name)

    def _name(self, value: GraphValue, origin: Origin, taken: Iterable[str] = ()) -> str:
        wanted = self._wanted.get(value)
        if wanted and wanted not in taken and not self.variables.readers(wanted) and not value.name:
            return wanted
        return self.variables.name(value.label or naming.described(value, origin), taken)

    def _assign(self, name: str, value: GraphValue, expression: Expression, note: str = "") -> None:
        if expression.augments[0] == name:
            self._say(" ".join(expression.augments), expression.origin, note)
        else:
            self._say(f"{name} = {_exclusive(value, expression)}", expression.origin, note)

    def _takes_last_call(self, line: Line) -> bool:
        """Make `y = f(x)` into `z += 2 * f(x)`, if `z += 2 * y` is next and the last use of `y`.

        Several results that are only added up become `sum(f(x, x))`.

        The rest of the statement may then be evaluated first, so it must not read what `f` changes.
        """
        call = self._last_call
        assignment = _ASSIGNMENT.fullmatch(line.text)
        if not call or not assignment or line.note or not self._lines:
            return False
        if self._lines[-1] is not call.line:
            return False
        target, operator, value = assignment.groups()
        name, made = call.results[0] if call.results else "", call.line.text.partition(" = ")[2]
        is_a_sum = value == name and operator != "="
        is_one_statement = line.heading in ("", call.line.heading)
        if len(call.results) > 1:
            is_a_sum, made = True, f"sum({made})"
            value = _with_one_term_for(call.results, value) if is_one_statement else ""
        read = re.findall(r"\w+", value)
        is_nameless = "result" in name and is_one_statement
        if not (is_a_sum or is_nameless) or read.count(name) != 1 or "lambda" in read:
            return False
        # A slice is a view, so `u[1:-1] += f(u)` sees what `f` has done to `u`.
        read += [] if _WHOLE_OR_SLICE.fullmatch(target) else re.findall(r"\w+", target)
        is_target = not set(call.results).isdisjoint(re.findall(r"\w+", target))
        is_read_later = any(map(self.variables.readers, call.results))
        if is_target or is_read_later or not set(call.changed).isdisjoint(read):
            return False
        before, after = re.split(rf"\b{name}\b", value)
        call.line.text = f"{target} {operator} {before}{made}{after}"
        self._last_call = None
        return True

    def _detach(self, value: GraphValue, op: GraphOp) -> bool:
        """Whether `op` may change the value's variable.

        If so, all that would see the change is copied out.
        """
        variables, reads = self.variables, op.reads()
        expression = variables.peek(value)
        if expression.kind != "variable" or variables.uses[value] > 1:
            return False
        for other in variables.readers(expression.text):
            is_used_up = (
                (not op.blocks or (op.kind == "function" and variables.live[other].kind == "fresh"))
                and variables.uses[other] == reads.count(other)
                and ".flat" not in op.text
            )
            if other is not value and not is_used_up:
                variables.live[other] = variables.live[other]._replace(origin=op.origin)
                self._store(other)
        return True

    def _owned(
        self, value: GraphValue, becomes: GraphValue, op: GraphOp, taken: Iterable[str] = ()
    ) -> str:
        """A variable that holds the value, for `op` to change."""
        variables = self.variables
        is_free = self._detach(value, op)
        expression = variables.take(value)
        # An array keeps its name through a series of updates.
        was_updated = value.op is None or value.op.kind in ("update", "loop", "branch")
        is_under_way = op.kind == "update" and was_updated
        has_the_name = becomes.name in ("", variables.stems.get(expression.text))
        if is_free and (is_under_way or op.has_effect or op.blocks or has_the_name):
            return expression.text
        name = self._name(becomes, op.origin, taken)
        if expression.kind == "variable" and not is_free:
            expression = expression._replace(kind="view")
        if value.is_uniform and not value.shape and not value.equals(0):
            expression = expression._replace(text=literals.typed(value.data[()]))
        if name != expression.text or not is_free:
            self._assign(name, value, expression._replace(origin=op.origin))
        return name

    def _update(self, op: GraphOp) -> None:
        name = self._owned(op.args[0], op.results[0], op)
        text, _ = self._filled(op, name)
        if not re.fullmatch(r"(.*) = \(\1\)", text):  # As after a receive from PROC_NULL.
            self._say(text, op.origin, op.note)
        self.variables.bind(op.results[0], Expression.of(name))

    def _own(self, op: GraphOp) -> None:
        name = self._owned(op.args[0], op.results[0], op)
        self.variables.bind(op.results[0], Expression.of(name))

    def _change(self, op: GraphOp) -> None:
        for value, result in zip(op.args[: op.detail], op.results):
            self.variables.bind(result, self.variables.peek(value))
        self._call(op, op.detail)

    def _call(self, op: GraphOp, first: int = 0) -> None:
        text, _ = self._filled(op)
        names = []
        for result in op.results[first:]:
            names.append(self._name(result, op.origin) if self.variables.uses[result] else "_")
            self.variables.bind(result, Expression.of(names[-1]))
        if set(names) - {"_"}:
            text = f"{', '.join(names)} = {text}"
        self._say(text, op.origin, op.note)

    def _loop(self, op: GraphOp) -> None:
        variables = self.variables
        (body,) = op.blocks
        names: list[str] = []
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

    def _branch(self, op: GraphOp) -> None:
        """Write an `if`. Each of its bodies may use up what nothing after it needs."""
        variables = self.variables
        for value in op.reads()[1:]:
            self._detach(value, op)
        heads, _ = self._filled(op)
        before = dict(variables.live)
        for value in op.reads()[1:]:
            variables.take(value)
        after, uses = variables.live, variables.uses
        names: list[str] = []
        bodies = []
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

    def _function(self, op: GraphOp) -> None:
        """Write a call. An array that the function only updates in place is not returned."""
        variables = self.variables
        (body,) = op.blocks
        writer = _SuiteWriter(body, self._reserved, variables.constants)
        function, in_place = writer.definition(body, op.detail)
        owned: dict[int, str] = {}
        for position in itertools.compress(range(len(op.args)), op.detail.changed):
            becomes = op.results[in_place[position]] if position in in_place else op.args[position]
            owned[position] = self._owned(op.args[position], becomes, op, owned.values())
            # Until the call, nothing else may take its name.
            variables.live[body.params[position]] = Expression.of(owned[position])
        texts = [owned.get(n) or f"({variables.take(x).text})" for n, x in enumerate(op.args)]
        for position, name in owned.items():
            del variables.live[body.params[position]]
            if position in in_place:
                variables.bind(op.results[in_place[position]], Expression.of(name))
        names = []
        for position, result in enumerate(op.results):
            if position not in in_place.values():
                names.append(self._name(result, op.origin))
                variables.bind(result, Expression.of(names[-1]))
        call = f"{CALLEE}({', '.join([*texts, FURTHER])})"
        text = f"{', '.join(names)} = {call}" if names else call
        self._lines.append(Line(text, _heading(op.origin), callee=function))
        self._last_call = _Call(self._lines[-1], names, list(owned.values()))

    def definition(self, body: Suite, callee: Callee) -> tuple[FunctionText, dict[int, int]]:
        """Write a function. Also returns, by parameter, the outputs that it leaves in those.

        It owns only the parameters that it is known to change. The others count as views.
        """
        variables = self.variables
        params = []
        for param, is_changed in zip(body.params, callee.changed):
            params.append(name := variables.name(param.label or "x"))
            kind: Literal["variable", "view"] = "variable" if is_changed else "view"
            variables.live[param] = Expression(name, kind, frozenset({name}))
        becomes = {new: old for old, new in updated_params(body).items() if callee.changed[old]}
        targets: list[str] = [
            params[becomes[n]] if n in becomes else "" for n in range(len(body.outputs))
        ]
        for position, output in enumerate(body.outputs):
            targets[position] = targets[position] or variables.name(
                output.label or "result", targets
            )
        lines = self.block(body, targets)
        in_place = {old: new for new, old in becomes.items() if not _rebinds(lines, params[old])}
        returned = [name for n, name in enumerate(targets) if n not in in_place.values()]
        while lines and (renaming := re.fullmatch(r"(\w+) = ([^\W\d]\w*)", lines[-1].text)):
            if renaming[1] not in returned:
                break
            returned = [renaming[2] if name == renaming[1] else name for name in returned]
            lines.pop()
        if len(returned) == 1 and lines and lines[-1].text.startswith(f"{returned[0]} = "):
            lines[-1].text = "return " + lines[-1].text.partition(" = ")[2]
        elif returned:
            lines.append(Line(f"return {', '.join(_taken_from_the_end(lines, returned))}"))
        return FunctionText(callee, tuple(params), tuple(returned), lines), in_place

    def _move(self, values: Sequence[GraphValue], targets: Sequence[str]) -> None:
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
        """Assign to all the names as if at once. Only those that form a cycle share a statement."""
        left = {name: expression for name, expression in moves.items() if expression.text != name}

        def is_unread(name: str) -> bool:
            return not any(name in left[other].reads for other in left.keys() - {name})

        while ready := next(filter(is_unread, left), None):
            self._say(f"{ready} = {left.pop(ready).text}", Origin())
        if left:
            values = ", ".join(f"({moved.text})" for moved in left.values())
            self._say(f"{', '.join(left)} = {values}", Origin())


def _taken_from_the_end(lines: list[Line], returned: Sequence[str]) -> list[str]:
    """What to return, with short expressions in place of the last statements that only name them.

    Those statements are removed. One that starts a block stays, since its comment heads it.
    """
    texts = list(returned)
    while len(lines) > 1 and (made := re.fullmatch(r"(\w+) = (.*)", lines[-1].text)):
        last, (name, value) = lines[-1], made.groups()
        is_plain = not (last.note or last.callee or _CALL_WITH_EFFECTS.search(value))
        is_read_once = name in texts and re.findall(r"\w+", " ".join(texts)).count(name) == 1
        is_short = len("".join([*texts, value])) - 2 * value.count("(") <= _LONGEST_INLINED
        has_no_comment = last.heading in ("", lines[-2].heading)
        if not (is_plain and is_read_once and is_short and has_no_comment):
            break
        texts[texts.index(name)] = f"({value})"
        lines.pop()
    return texts


def _heading(origin: Origin) -> str:
    if not origin.place:
        return ""
    if origin.phase == "reverse":
        return str(origin.place)
    return f"{'Recompute ' if origin.phase == 'again' else ''}{origin.place.site}"


def _exclusive(value: GraphValue, expression: Expression) -> str:
    """The text of the value in memory that no variable holds."""
    is_shared = expression.kind == "view" and value.shape
    return f"({expression.text}).copy()" if is_shared else expression.text


def _with_one_term_for(names: Sequence[str], text: str) -> str:
    """A sum in which the first name stands for all, or "" unless each is one of its terms."""
    terms, node = [], ast.parse(text, mode="eval").body
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        terms.append(ast.unparse(node.right))
        node = node.left
    terms = [ast.unparse(node), *reversed(terms)]
    read = re.findall(r"\w+", text)
    if not all(name in terms and read.count(name) == 1 for name in names):
        return ""
    return " + ".join(f"({term})" for term in terms if term not in names[1:])


def _rebinds(lines: Sequence[Line], name: str) -> bool:
    """Whether any of the statements may make the name stand for another array."""
    assignment = re.compile(rf"(\w+, )*{name}(, \w+)* = ")
    return any(
        assignment.match(line.text) or any(_rebinds(body, name) for body in line.bodies)
        for line in lines
    )


def _as_pythons_number(x: GraphValue, op: GraphOp) -> str:
    """The text of a constant without its dtype, if that makes no difference to the operation.

    A number of Python's takes on the dtype of the array that it meets.
    """
    if not x.is_uniform or x.shape:
        return ""
    meets_arrays = op.detail is not None and op.kind != "change"
    meets_its_dtype = meets_arrays and any(y.dtype == x.dtype for y in op.args if y.data is None)
    if not meets_its_dtype and not (op.has_effect and x.dtype.kind == "i"):
        return ""
    return "0" if op.rule == "=" and x.equals(0) else x.spelling or literals.bare(x.data)


def _augmenting(op: GraphOp, args: Sequence[Expression]) -> tuple[str, str]:
    """A variable among the operands, and an ending such as `+= y` that makes it the result."""
    if op.rule in AUGMENTED:
        for own in (0, 1) if op.rule in ("add", "mul") else (0,):
            if args[own].kind == "variable" and op.args[own].type == op.results[0].type:
                return args[own].text, f"{AUGMENTED[op.rule]} {args[1 - own].text}"
    return "", ""
