"""What runs a piece: NumPy or XLA. That follows from counts and sizes alone, never from a clock.

The figures are nanoseconds for both sweeps, roughly as measured on one core. Only their ratios matter.
"""

from mpiad.pieces.interpreter import Code

_STEP, _INSTRUCTION, _MESSAGE, _ELEMENT = 10_000, 3_000, 14_000, 2.5
# Compiled, a piece is fused. But its calls are slow, and it copies whole results and makes whole cotangents.
CALLS, _COMPILED_ELEMENT, _PASSED_ELEMENT = 70_000, 0.8, 1.0
_COMPILATION, _COMPILED_INSTRUCTION = 200e6, 10e6
# Shapes that have come back from an earlier sweep will probably do so many more times.
_FORESIGHT = 8


def overhead(code: Code) -> float:
    """What each run gains if the code is compiled as a part of a larger program."""
    work = sum([instruction.work for instruction in code.instructions])
    calls = sum([_MESSAGE if instruction.message else _INSTRUCTION for instruction in code.instructions])
    passed = sum([x.size for x in (*code.inputs, *code.outputs) if x.is_inexact])
    return _STEP + calls + work * (_ELEMENT - _COMPILED_ELEMENT) - passed * _PASSED_ELEMENT


def saving(code: Code) -> float:
    """What it gains if the code is compiled by itself."""
    return overhead(code) - _STEP - CALLS


def repays(saving: float, instructions: int, past: int, coming: int) -> bool:
    """`past` and `coming` count the piece's runs, in earlier sweeps and in the next."""
    runs = _FORESIGHT * (past + coming) if past else coming
    return runs * saving > _COMPILATION + instructions * _COMPILED_INSTRUCTION
