"""Which of a code's instructions are fused.

There is an open group for each shape, which takes the elementwise instructions of that shape as they come. It is
closed, and so placed, when something else needs one of its results as an array.
"""

import math

from mpiad.pieces.interpreter.code import Code, Form, Instruction, Memory, Shape, Variable
from mpiad.pieces.interpreter.fused import assembly
from mpiad.pieces.interpreter.fused.endings import ENDINGS
from mpiad.pieces.interpreter.fused.formulas import POINTWISE
from mpiad.pieces.interpreter.fused.group import Group
from mpiad.pieces.interpreter.fused.windows import Window

_VIEWS = ("box", "broadcast", "reshape", "slice")
_MOST_MEMBERS = 100
_FEWEST_MEMBERS, _LARGE = 3, 4096  # A group of fewer is slower than NumPy's calls, unless it has so many elements.


def grouped(code: Code) -> list[Instruction | Group]:
    """An order in which to run all of the code. Views stay in it, though nothing may need them any more."""
    order, windows = list[Instruction | Group](), dict[int, Window]()
    groups, owners = dict[Shape, Group](), dict[int, Group]()  # The open ones, by their shapes and their results.

    def close(group: Group) -> None:
        del groups[group.shape]
        for slot in group.members:
            del owners[slot]
        is_worth_it = len(group.members) >= _FEWEST_MEMBERS or math.prod(group.shape) >= _LARGE
        order.extend([group] if is_worth_it else group.members.values())

    for instruction in code.instructions:
        shape, operands = _loop_shape(instruction), instruction.operands
        for number, x in enumerate(operands):
            if (owner := owners.get(x.slot)) and not (owner.shape == shape and owner.passes(instruction, number)):
                close(owner)
        if shape:
            if shape in groups and len(groups[shape].members) >= _MOST_MEMBERS:
                close(groups[shape])
            group = owners[instruction.result.slot] = groups.setdefault(shape, Group(shape, windows))
            group.add(instruction)
            continue
        for group in list(groups.values()):
            # A read that came after a write in place would force a copy, and work after a wait would not overlap.
            if instruction.message or (instruction.memory is Memory.OVERWRITES and operands[0] in group.arrays):
                close(group)
        if window := _window(instruction, windows):
            windows[instruction.result.slot] = window
        order.append(instruction)
    for group in list(groups.values()):
        close(group)
    return order


def _loop_shape(instruction: Instruction) -> Shape | None:
    """That of a loop which could do the instruction's work."""
    form, operands, result = instruction.form, instruction.operands, instruction.result
    if form is None or not all(map(_fits, (*operands, result))) or not _has_types(form, operands[0], result):
        return None
    shape = ENDINGS[form.kind](instruction).terms[0].shape if form.kind in ENDINGS else result.shape
    return shape if math.prod(shape) > 1 and len(shape) <= assembly.MOST_AXES else None


def _has_types(form: Form, first: Variable, result: Variable) -> bool:
    """A loop compares and computes with real floats, and indexes and sums only doubles."""
    if form.kind in POINTWISE or form.kind == "write":
        return (first if result.dtype.char == "?" else result).dtype.char in "fd"
    return form.kind in ("gather", *ENDINGS) and first.dtype.char == result.dtype.char == "d"


def _fits(x: Variable) -> bool:
    return x.dtype.char in assembly.TYPES and x.size > 0


def _window(instruction: Instruction, windows: dict[int, Window]) -> Window | None:
    """Of an array that holds the instruction's result, if that is a view at a fixed place."""
    if (form := instruction.form) is None or form.kind not in _VIEWS or not instruction.result.size:
        return None
    x = instruction.operands[0]
    return (windows.get(x.slot) or Window.whole(x)).viewed(form, instruction.result.shape)
