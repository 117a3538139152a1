"""Writing the adjoint of a difference of neighbours as the difference that it is.

`x_bar = np.zeros(n + 1)`, `x_bar[:-1] += y_bar` and `x_bar[1:] -= y_bar` become
`x_bar = np.diff(y_bar, prepend=0, append=0)`.
"""

from collections import Counter

import numpy as np

from mpiad.printer import graph
from mpiad.printer.graph import GraphOp, GraphValue, Suite
from mpiad.printer.lower import indices
from mpiad.printer.lower.arrays import ADDITIONS


def recognise(block: Suite) -> None:
    uses = sum(map(graph.uses, graph.suites(block)), Counter[GraphValue]())
    for second, _ in graph.walk(block):
        first = second.args[0].made_by(ADDITIONS[second.rule]) if second.rule in ADDITIONS else None
        if first and uses[first.results[0]] == 1 and (text := _as_difference(first, second)):
            second.kind, second.text, second.args = "compute", text, first.args[1:]
            second.rule, second.detail = "", None
    graph.prune(block)


def _as_difference(first: GraphOp, second: GraphOp) -> str:
    """One expression for two opposite additions of a part to zeros, or "" if there is none."""
    zeros, *_, part = first.args
    # The zeros that np.diff adds would widen a narrower dtype.
    is_wide = part.dtype == zeros.dtype == np.float64
    is_one_part = first.args[1:] == second.args[1:] == [part] and part.shape == first.detail.shape
    if not (zeros.equals(0) and is_wide and is_one_part and first.origin == second.origin):
        return ""
    added, subtracted = (first, second) if first.rule == "+=" else (second, first)
    whole = indices.whole(zeros.shape).items
    for axis, length in enumerate(zeros.shape):
        lower, upper = (
            indices.Index((*whole[:axis], range(start, start + length - 1), *whole[axis + 1 :]))
            for start in (0, 1)
        )
        if (added.detail, subtracted.detail) in ((lower, upper), (upper, lower)):
            sign = "" if added.detail == lower else "-"
            along = f"axis={axis}, " if len(whole) > 1 else ""
            return f"{sign}np.diff({{0}}, {along}prepend=0, append=0)"
    return ""
