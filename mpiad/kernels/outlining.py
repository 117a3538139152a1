"""A kernel that calls numba-mpi, as the messages and the parts between them.

Each part is a kernel of its own.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpiad.kernels.differentiate import slopes
from mpiad.kernels.form import (
    Block,
    KernelBranch,
    KernelFunction,
    KernelLoop,
    Let,
    MessageCall,
    SideEffect,
    Statement,
    Var,
    moves_of,
    results_of,
    walk,
    within,
)
from mpiad.kernels.read.building import leaves
from mpiad.kernels.read.outline import Outline


@dataclass(eq=False)
class KernelPart(SideEffect):
    """A run of statements with no message, which stands in a block for its `function`."""

    function: KernelFunction = KernelFunction((), [], ())  # noqa: RUF009, RUF100


def in_parts(outline: Outline) -> Outline:
    """Gather the statements between a kernel's messages into parts.

    Only messages, parts, tests of floats, and the branches and loops that hold messages are left.
    """
    uses = _uses(outline.body) + Counter(leaves(outline.result))
    return outline._replace(body=_outlined(outline.body, uses))


def _outlined(block: Block, uses: Counter[Var]) -> Block:
    found: Block = []
    for stays, statements in itertools.groupby(block, _stays):
        if not stays:
            found.append(_part(list(statements), uses))
            continue
        for statement in statements:
            if isinstance(statement, KernelBranch):
                statement = replace(
                    statement, arms=[_outlined(arm, uses) for arm in statement.arms]
                )
            elif isinstance(statement, KernelLoop):
                statement = replace(statement, body=_outlined(statement.body, uses))
            found.append(statement)
    return found


def _stays(statement: Statement) -> bool:
    """Whether a statement stays outside the parts.

    A test that may steer the messages does, so that the recorder checks its ties and exits.
    """
    if isinstance(statement, Let):
        return statement.rule in slopes.COMPARISONS and any(
            x.is_inexact for x in statement.operands
        )
    return any(isinstance(inner, MessageCall) for inner in walk([statement]))


def _part(block: Block, uses: Counter[Var]) -> KernelPart:
    own, defined = _uses(block), set(within(block))
    parameters = [x for x in own if x not in defined and x.value is None]
    results = [x for statement in block for x in results_of(statement) if uses[x] > own[x]]
    return KernelPart("", function=KernelFunction(parameters, block, results))


def _uses(block: Block) -> Counter[Var]:
    return Counter(x for statement in walk(block) for x in _read(statement))


def _read(statement: Statement) -> Sequence[Var]:
    moved = [source for _, source in moves_of(statement)]
    if isinstance(statement, KernelBranch):
        return statement.test, *moved
    if isinstance(statement, KernelLoop):
        return *statement.bounds, *filter(None, [statement.again]), *moved
    return statement.operands
