"""Joining neighbouring statements that a person would write as one. The ranks' texts are merged."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Sequence

from mpiad.printer.write.constants import NAME, names_in
from mpiad.printer.write.module import code
from mpiad.printer.write.writing import Line

_ASSIGNMENT = re.compile(r"(\w+) = (.*)")
_KEEPING = re.compile(r"(\w+_history\w*\[\w+\]) = (\w+)")
_WAIT = re.compile(r"(\w+)\.Wait\(\)")
_TEST_OF_THE_RANK = re.compile(r"if (.*\brank\b.*):\nelse:")
_LONGEST_CHOICE = 90
_MOST_ALLOCATED_AT_ONCE = 4
_MOST_WITH_COMM = 4  # Statements.


def polished(lines: Sequence[Line]) -> list[Line]:
    inner = [dataclasses.replace(x, bodies=list(map(polished, x.bodies))) for x in lines]
    joined = _with_chained_keeping(list(map(_as_one_statement, inner)))
    return _without_rare_aliases(_with_waitall(_with_joint_allocations(joined)))


def _as_one_statement(line: Line) -> Line:
    """Make a test of the rank a conditional expression, if it chooses between two assignments."""
    test = _TEST_OF_THE_RANK.fullmatch(line.text)
    if not test or any(len(body) != 1 or body[0].bodies for body in line.bodies):
        return line
    (first,), (second,) = line.bodies
    match [ast.parse(each.text).body[0] for each in (first, second)]:
        case [ast.Assign([ast.Name(name)], one), ast.Assign([ast.Name(same)], other)]:
            text = f"{name} = {_either(test[1], one, other)}"
            is_alike = name == same and (first.heading, first.note) == (second.heading, second.note)
            if is_alike and len(text) <= _LONGEST_CHOICE:
                return dataclasses.replace(first, text=text)
    return line


def _either(test: str, one: ast.expr, other: ast.expr) -> str:
    """An expression for `one` or the `other`, in which a call that both make is written once."""
    match one, other:
        case ast.Call(f, [x], []), ast.Call(g, [y], []) if ast.dump(f) == ast.dump(g):
            return f"{ast.unparse(f)}({_either(test, x, y)})"
    return f"({ast.unparse(one)}) if {test} else ({ast.unparse(other)})"


def _without_rare_aliases(lines: list[Line]) -> list[Line]:
    """Write `comm.rank` and `comm.size` in a function that reads them in few statements."""
    if not lines or lines[0].text not in ("rank = comm.rank", "rank, size = comm.rank, comm.size"):
        return lines
    readers = [text for text in code(lines[1:]).split("\n") if {"rank", "size"} & {*names_in(text)}]
    return lines if len(readers) > _MOST_WITH_COMM else list(map(_with_comm, lines[1:]))


def _with_comm(line: Line) -> Line:
    text = NAME.sub(lambda x: f"comm.{x[1]}" if x[1] in ("rank", "size") else x[0], line.text)
    bodies = [list(map(_with_comm, body)) for body in line.bodies]
    return dataclasses.replace(line, text=text, bodies=bodies)


def _with_chained_keeping(lines: Sequence[Line]) -> list[Line]:
    """Make `x = f()` and `x_history[step] = x` into `x = x_history[step] = f()`."""
    joined: list[Line] = []
    for line in lines:
        made = _ASSIGNMENT.fullmatch(joined[-1].text) if joined else None
        if made and (kept := _KEEPING.fullmatch(line.text)) and kept[2] == made[1]:
            joined[-1] = dataclasses.replace(joined[-1], text=f"{made[1]} = {kept[1]} = {made[2]}")
        else:
            joined.append(line)
    return joined


def _with_waitall(lines: Sequence[Line]) -> list[Line]:
    """Make one call of the waits that follow each other in one of the program's statements."""
    joined: list[Line] = []
    for (heading, are_waits), group in itertools.groupby(
        lines, lambda line: (line.heading, bool(_WAIT.fullmatch(line.text)) and not line.note)
    ):
        run = list(group)
        if are_waits and len(run) > 1:
            requests = ", ".join(line.text.removesuffix(".Wait()") for line in run)
            run = [Line(f"MPI.Request.Waitall([{requests}])", heading)]
        joined += run
    return joined


def _with_joint_allocations(lines: Sequence[Line]) -> list[Line]:
    """Make new arrays of one shape at once, as in `u_bar, v_bar = np.zeros((2, 10))`.

    Sums that start at zero are joined too, as in `a_bar = b_bar = 0.0`.
    """
    joined: list[Line] = []
    for _, run in itertools.groupby(lines, lambda line: (line.heading, _is_a_start(line))):
        alike: dict[object, list[Line]] = {}
        for line in run:
            kind = (
                (_allocation(line) or line.text.endswith(" = 0.0")) if _is_a_start(line) else None
            )
            alike.setdefault(kind or id(line), []).append(line)
        for group in alike.values():
            for start in range(0, len(group), _MOST_ALLOCATED_AT_ONCE):
                joined.append(_allocating(group[start : start + _MOST_ALLOCATED_AT_ONCE]))
    return joined


def _is_a_start(line: Line) -> bool:
    """Whether the statement gives a variable a value that depends on no other's."""
    return not line.note and bool(re.fullmatch(r"\w+ = (0\.0|np\.(empty|zeros)\(.*\))", line.text))


def _allocation(line: Line) -> tuple[str, str] | None:
    """The function and the lengths, if the statement makes an array of floats that has axes."""
    match ast.parse(line.text).body[0]:
        case ast.Assign(_, ast.Call(ast.Attribute(ast.Name("np"), function), [shape], [])):
            lengths = shape.elts if isinstance(shape, ast.Tuple) else [shape]
            return (function, ", ".join(map(ast.unparse, lengths))) if lengths else None
    return None


def _allocating(lines: Sequence[Line]) -> Line:
    if len(lines) == 1:
        return lines[0]
    names = [line.text.partition(" = ")[0] for line in lines]
    if not (allocation := _allocation(lines[0])):
        return Line(" = ".join([*names, "0.0"]), lines[0].heading)
    function, lengths = allocation
    return Line(f"{', '.join(names)} = np.{function}(({len(lines)}, {lengths}))", lines[0].heading)
