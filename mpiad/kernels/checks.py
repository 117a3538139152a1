"""Checks that sweeps need and the user's kernel does not.

Sweeps also run at moved arguments, and on a stale path in a replay. There a kernel may meet inputs
that the program would never have given it, and it must fail rather than crash or run for ever.
"""

from collections.abc import Callable, Container
from dataclasses import replace

from mpiad.kernels.differentiate.flows import Memories
from mpiad.kernels.form import (
    Block,
    KernelBranch,
    KernelLoop,
    Kind,
    Let,
    SafetyCheck,
    SideEffect,
    Statement,
    Var,
    walk,
)
from mpiad.thresholds import MANY_DIGITS

# What generated code raises. The last one says that a `PassLimit` was reached.
FAILURES = ValueError, IndexError, MemoryError, OverflowError
PASSES_LEFT = "passes_left"  # The last parameter of a function that has a `PassLimit`.
UNLIMITED = 1 << 62

_ROUNDING_RULES = {"floor", "ceil", "trunc", "rint", "round", "floor_divide", "cast"}
_SPARE_PASSES, _PASS_FACTOR = 1000, 16
_COUNTING = f"{PASSES_LEFT} -= 1\nif {PASSES_LEFT} < 0:\n    raise OverflowError"


def rewritten(block: Block, replacement: Callable[[Statement], Block]) -> Block:
    """A block with each statement replaced, the inner ones first."""
    found: Block = []
    for statement in block:
        if isinstance(statement, KernelBranch):
            arms = [rewritten(arm, replacement) for arm in statement.arms]
            statement = replace(statement, arms=arms)
        elif isinstance(statement, KernelLoop):
            statement = replace(statement, body=rewritten(statement.body, replacement))
        found += replacement(statement)
    return found


def with_checks(block: Block, varied: Container[Var]) -> Block:
    """Raise where an integer is divided by zero, or where active data is rounded to many digits."""

    def checked(let: Statement) -> Block:
        if not isinstance(let, Let):
            return [let]
        is_a_division = let.rule in ("floor_divide", "remainder") and not let.result.is_inexact
        if is_a_division and not (divisor := let.operands[1]).value:
            return [SideEffect(f"if {divisor} == 0:\n    raise ValueError", let.operands), let]
        loses_derivative = let.result not in varied and any(x in varied for x in let.operands)
        if let.rule not in _ROUNDING_RULES or not loses_derivative:
            return [let]
        size = " / ".join(f"abs({x})" for x in let.operands)
        text = f"if {MANY_DIGITS} <= {size} < np.inf:\n    raise ValueError"
        return [SafetyCheck(text, let.operands), let]

    return rewritten(block, checked)


class PassLimit:
    """A bound on the passes that one call makes through its open loops, all counted together.

    A while loop is *open* if its end depends on data that can differ from the recorded call's. The
    bound is a multiple of the most that a recorded call has needed.
    """

    def __init__(self, body: Block, memories: Memories) -> None:
        loops = (x for x in walk(body) if isinstance(x, KernelLoop) and len(x.bounds) == 1)
        self.open_loops = {loop.index for loop in loops if _is_open(loop, body, memories)}
        self.passes = _SPARE_PASSES

    def allow(self, passes: int) -> None:
        """Note how many passes a call of the program itself has made."""
        self.passes = max(self.passes, _SPARE_PASSES + _PASS_FACTOR * passes)

    def imposed_on(self, block: Block) -> Block:
        """The block with its open loops counting down `PASSES_LEFT`."""

        def counting(statement: Statement) -> Block:
            if isinstance(statement, KernelLoop) and statement.index in self.open_loops:
                statement = replace(statement, body=[SafetyCheck(_COUNTING), *statement.body])
            return [statement]

        return rewritten(block, counting)


def _is_open(loop: KernelLoop, body: Block, memories: Memories) -> bool:
    """Integers are constants of a recording, but floats, masks and draws are not."""
    deciding = memories.needed(body, {loop.count}, set(), with_effects=False)
    return any(
        let.kind is Kind.OPAQUE
        or (let.kind is Kind.LOAD and let.result.dtype.kind == "b")
        or (let.kind is Kind.NUMBER and any(x.is_inexact for x in let.operands))
        for let in walk(deciding)
        if isinstance(let, Let)
    )
