"""What runs a block: NumPy, fused loops, an array tape or XLA.

That follows from counts and sizes alone, never from a clock. A faster executor is made once its
gain a run, times the runs to expect, exceeds what it costs to make.

The figures are nanoseconds for both sweeps, roughly as measured on one core. Only their ratios
matter.
"""

import re

from mpiad.execute.interpreter import Code
from mpiad.execute.interpreter.code import MOVES
from mpiad.execute.interpreter.fused import Nest
from mpiad.execute.interpreter.fused.endings import ENDINGS
from mpiad.execute.interpreter.fused.formulas import POINTWISE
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
# An array tape: for a row, an element in the cache and one beyond it, a term of a product, an
# element that is found by its position, a post or a wait, and a call of the C library.
# A row of more than `_CACHED` elements leaves the cache.
_ROW = 100
_TAPE_ELEMENT, _UNCACHED_ELEMENT, _CACHED = 0.55, 1.2, 50_000
_TAPE_TERM = 0.6
_TAPE_POSITION = 1.2
_TAPE_MESSAGE = 800
_TAPE_FUNCTION = 25
_WORTH_JOINING = 200_000
# A term in NumPy: where a matrix's cotangent is an outer product, and between two matrices.
_OUTER_TERM, _MATRIX_TERM = 1.5, 0.15
_FUNCTION = 8
_FUNCTIONS = re.compile(r"(arc)?(sin|cos|tan)[h2]?|(exp|log)(2|10|1p|m1)?|power|cbrt")
_FUSED = frozenset({*POINTWISE, *ENDINGS, "box", "broadcast", "gather", "reshape", "slice"})
_FREE_ON_A_TAPE = frozenset(
    {"box", "broadcast", "cast", "flip", "imag", "part", "real", "reshape", "slice", "transpose"}
)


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
            work = 0 if step.kind in MOVES else step.work  # XLA copies no faster.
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


def gain_by_joining(code: Code) -> tuple[float, float]:
    """What each run gains on an array tape, against NumPy and fused loops, and what it costs."""
    tape, plain, fused = 0.0, float(_STEP), float(_STEP + _NEST)
    for instruction in code.instructions:
        kind, work, is_complex = instruction.kind, instruction.work, instruction.is_complex
        work *= 2 if is_complex else 1
        alone = _INSTRUCTION + work * _ELEMENT
        if instruction.message:
            moved = instruction.operands[0].size + instruction.result.size
            alone += _MESSAGE
            tape += _TAPE_MESSAGE + moved * 2 * _TAPE_ELEMENT
        elif kind == "matmul":
            a, b = instruction.operands
            terms = instruction.result.size * b.shape[0] * (4 if is_complex else 1)
            has_a_vector = 1 in (a.ndim, b.ndim, *a.shape, *b.shape)
            alone += terms * (_OUTER_TERM if has_a_vector else _MATRIX_TERM)
            tape += _ROW + terms * _TAPE_TERM
        elif _FUNCTIONS.fullmatch(kind) or (is_complex and kind == "absolute"):
            alone += work * _FUNCTION
            tape += _ROW + work * _TAPE_FUNCTION
        elif kind in ("add_at", "gather", "put", "scatter"):
            tape += _ROW + work * _TAPE_POSITION
        elif kind not in _FREE_ON_A_TAPE:
            tape += _ROW + work * (_TAPE_ELEMENT if work <= _CACHED else _UNCACHED_ELEMENT)
        plain += alone
        fused += work * _FUSED_ELEMENT if kind in _FUSED and not is_complex else alone
    return min(plain, fused) - tape, tape


def gain_by_joining_moves(count: int) -> float:
    """The same for a block whose calls of NumPy only move so many values in and out."""
    return _STEP + count * (_INSTRUCTION - 2 * _ROW)


def repays_joining(gain: float, passed: int) -> bool:
    """Whether a run is worth an array tape, which copies the `passed` elements in and out."""
    return gain - 2 * passed * _ELEMENT > _WORTH_JOINING


def _runs(past: int, coming: int) -> int:
    return _FORESIGHT * (past + coming) if past else coming
