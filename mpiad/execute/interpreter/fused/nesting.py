"""Which of a code's instructions are fused.

There is an open nest for each shape, which takes the elementwise instructions of that shape as they
come. It is closed, and so placed, when something else needs one of its results as an array.
"""

import math

from mpiad.execute.interpreter.code import Code, Form, Instruction, Memory, Shape, Variable
from mpiad.execute.interpreter.fused import assembly
from mpiad.execute.interpreter.fused.endings import ENDINGS
from mpiad.execute.interpreter.fused.formulas import POINTWISE
from mpiad.execute.interpreter.fused.nest import Nest
from mpiad.execute.interpreter.windows import Window

_VIEWS = ("box", "broadcast", "reshape", "slice")
_MOST_MEMBERS = 100
# A nest of fewer is slower than NumPy's calls, unless it has so many elements.
_FEWEST_MEMBERS, _LARGE = 3, 4096


def nested(code: Code) -> list[Instruction | Nest]:
    """An order in which to run all of the code, with nests in the place of their members.

    Views stay in it, though nothing may need them any more.
    """
    order: list[Instruction | Nest] = []
    windows: dict[int, Window] = {}  # Those of the views so far, by slot.
    nests: dict[Shape, Nest] = {}  # The open ones.
    owners: dict[int, Nest] = {}  # The open ones, by the slots of their members' results.

    def close(nest: Nest) -> None:
        del nests[nest.shape]
        for slot in nest.members:
            del owners[slot]
        is_worth_it = len(nest.members) >= _FEWEST_MEMBERS or math.prod(nest.shape) >= _LARGE
        order.extend([nest] if is_worth_it else nest.members.values())

    for instruction in code.instructions:
        shape = _loop_shape(instruction)
        operands = instruction.operands
        for number, x in enumerate(operands):
            owner = owners.get(x.slot)
            if owner and not (owner.shape == shape and owner.passes(instruction, number)):
                close(owner)
        if shape:
            if shape in nests and len(nests[shape].members) >= _MOST_MEMBERS:
                close(nests[shape])
            nest = owners[instruction.result.slot] = nests.setdefault(shape, Nest(shape, windows))
            nest.add(instruction)
            continue
        overwrites = instruction.memory is Memory.OVERWRITES
        for nest in list(nests.values()):
            # A read that came after a write in place would force a copy, and work after a wait
            # would not overlap.
            if instruction.message or (overwrites and operands[0] in nest.arrays):
                close(nest)
        if window := _window(instruction, windows):
            windows[instruction.result.slot] = window
        order.append(instruction)
    for nest in list(nests.values()):
        close(nest)
    return order


def _loop_shape(instruction: Instruction) -> Shape | None:
    """The shape of a loop which could do the instruction's work, if any could."""
    form, operands, result = instruction.form, instruction.operands, instruction.result
    if form is None or not all(map(_fits, (*operands, result))):
        return None
    if not _has_types(form, operands[0], result):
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
    """The instruction's result as a window of an array, if it is a view at a fixed place."""
    if (form := instruction.form) is None or form.kind not in _VIEWS or not instruction.result.size:
        return None
    x = instruction.operands[0]
    return (windows.get(x.slot) or Window.whole(x)).viewed(form, instruction.result.shape)
