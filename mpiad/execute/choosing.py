"""What runs a block: NumPy, fused loops or XLA.

That follows from counts and sizes alone, never from a clock. A faster executor is made once its
gain a run, times the runs to expect, exceeds what it costs to make.

The figures are nanoseconds for both sweeps, roughly as measured on one core. Only their ratios
matter.
"""

from mpiad.execute.interpreter import Code
from mpiad.execute.interpreter.code import MOVE
from mpiad.execute.interpreter.fused import Nest
from mpiad.execute.interpreter.sweeps import Order

# NumPy: for a block, an instruction, a message and an element.
_STEP = 8_000
_INSTRUCTION = 2_000
_MESSAGE = 3_000
_ELEMENT = 1.6
# Fused loops: to run a nest and an element, and to fuse an instruction.
_NEST = 8_000
_FUSED_ELEMENT = 0.6
_FUSED_INSTRUCTION = 70_000
# XLA saves Python's share, and its loops are slower than the fused ones. A block that it runs by
# itself has slow calls, copies whole results and makes whole cotangents.
CALLS = 50_000
_COMPILED_ELEMENT = 1.0
_PASSED_ELEMENT = 1.0
_COMPILATION = 300e6
_COMPILED_INSTRUCTION = 12e6
# Shapes that have come back from an earlier sweep will probably do so many more times.
_FORESIGHT = 8
# A flat tape: for an operation, and the fewest calls of NumPy that are worth replacing.
_FLAT_ELEMENT = 5
_FEWEST_CALLS = 100


def gain_by_fusing(code: Code) -> float:
    """The most that each run could gain."""
    return sum([_INSTRUCTION + x.work * (_ELEMENT - _FUSED_ELEMENT) for x in code.instructions])


def overhead(code: Code, order: Order) -> float:
    """What each run of the fused code gains if it is compiled as a part of a larger program.

    XLA may copy a whole array, or make its whole cotangent, where the code works on only a few of
    its elements.
    """
    untouched = max(0, _passed(code) - sum([x.work for x in code.instructions]))
    total = _STEP - _PASSED_ELEMENT * untouched
    for step in order:
        if isinstance(step, Nest):
            work = sum([x.work for x in step.members.values()])
            total += _NEST + work * (_FUSED_ELEMENT - _COMPILED_ELEMENT)
        elif step.message:
            total += _MESSAGE
        else:
            work = 0 if step.form is MOVE else step.work  # XLA copies no faster.
            total += _INSTRUCTION + work * (_ELEMENT - _COMPILED_ELEMENT)
    return total


def saving(code: Code, overhead: float) -> float:
    """What each run gains if the code is compiled by itself."""
    return overhead - _STEP - CALLS - _passed(code) * _PASSED_ELEMENT


def _passed(code: Code) -> int:
    return sum([x.size for x in (*code.inputs, *code.outputs) if x.is_inexact])


def repays(saving: float, instructions: int, past: int, coming: int) -> bool:
    """Whether compiling repays its cost.

    `past` and `coming` count the block's runs, in earlier sweeps and in the next.
    """
    return _runs(past, coming) * saving > _COMPILATION + instructions * _COMPILED_INSTRUCTION


def repays_fusing(gain: float, instructions: int, past: int, coming: int) -> bool:
    return _runs(past, coming) * gain > instructions * _FUSED_INSTRUCTION


def gain_by_flattening(operations: int, calls: int) -> float:
    """What each run gains with so many flat operations in place of these calls of NumPy."""
    return calls * _INSTRUCTION - operations * _FLAT_ELEMENT


def repays_flattening(operations: int, calls: int) -> bool:
    return calls >= _FEWEST_CALLS and gain_by_flattening(2 * operations, calls) > 0


def _runs(past: int, coming: int) -> int:
    return _FORESIGHT * (past + coming) if past else coming
