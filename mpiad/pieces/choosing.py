"""What runs a piece: NumPy, fused loops or XLA. That follows from counts and sizes alone, never from a clock.

The figures are nanoseconds for both sweeps, roughly as measured on one core. Only their ratios matter.
"""

from mpiad.pieces.interpreter import Code
from mpiad.pieces.interpreter.fused import Group
from mpiad.pieces.interpreter.sweeps import Order

_STEP, _INSTRUCTION, _MESSAGE, _ELEMENT = 10_000, 3_000, 14_000, 2.5
_GROUP, _FUSED_ELEMENT, _FUSED_INSTRUCTION = 12_000, 0.6, 100_000
# Compiled, a piece is fused too. But its calls are slow, and it copies whole results and makes whole cotangents.
CALLS, _COMPILED_ELEMENT, _PASSED_ELEMENT = 70_000, 1.5, 1.0
_COMPILATION, _COMPILED_INSTRUCTION = 200e6, 10e6
# Shapes that have come back from an earlier sweep will probably do so many more times.
_FORESIGHT = 8
_FLAT_ELEMENT, _FEWEST_CALLS = 8, 100


def gain_by_fusing(code: Code) -> float:
    """The most that each run could gain."""
    return sum([_INSTRUCTION + x.work * (_ELEMENT - _FUSED_ELEMENT) for x in code.instructions])


def overhead(code: Code, order: Order) -> float:
    """What each run of the fused code gains if it is compiled as a part of a larger program."""
    total = _STEP - _PASSED_ELEMENT * sum([x.size for x in (*code.inputs, *code.outputs) if x.is_inexact])
    for step in order:
        if isinstance(step, Group):
            total += _GROUP
        else:
            total += _MESSAGE if step.message else _INSTRUCTION + step.work * (_ELEMENT - _COMPILED_ELEMENT)
    return total


def saving(overhead: float) -> float:
    """What it gains if it is compiled by itself."""
    return overhead - _STEP - CALLS


def repays(saving: float, instructions: int, past: int, coming: int) -> bool:
    """Whether compiling does. `past` and `coming` count the piece's runs, in earlier sweeps and in the next."""
    return _runs(past, coming) * saving > _COMPILATION + instructions * _COMPILED_INSTRUCTION


def repays_fusing(gain: float, instructions: int, past: int, coming: int) -> bool:
    return _runs(past, coming) * gain > instructions * _FUSED_INSTRUCTION


def gain_by_flattening(operations: int, calls: int) -> float:
    """What each run gains if a flat tape has so many operations in place of these calls of NumPy."""
    return calls * _INSTRUCTION - operations * _FLAT_ELEMENT


def repays_flattening(operations: int, calls: int) -> bool:
    return calls >= _FEWEST_CALLS and gain_by_flattening(2 * operations, calls) > 0


def _runs(past: int, coming: int) -> int:
    return _FORESIGHT * (past + coming) if past else coming
