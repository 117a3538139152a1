"""The passes that make a program faster and leave its meaning as it is.

They run last, just before it is compiled.
"""

import math

from mpiad import compat
from mpiad.compat import Program, Scan, While
from mpiad.transform.analysis.dataflow import equations, largest_array
from mpiad.transform.optimise import fences, fusion, slices


def optimised(program: Program) -> Program:
    """Each pass takes time, so it runs only where it can gain some."""
    if max(map(largest_array, equations(program)), default=0) >= slices.SMALLEST:
        program = slices.Slices().rewritten(program)
    return fences.fenced(
        fusion.Fusion().rewritten(program) if fusion.is_worthwhile(program) else program
    )


def work(program: Program) -> float:
    """Roughly, the elements that a run reads or writes."""
    total = 0.0
    for eqn in program.jaxpr.eqns:
        structure, inside = compat.structure(eqn), sum(map(work, compat.sub_programs(eqn)))
        if isinstance(structure, While):
            return math.inf
        total += (
            inside * structure.length
            if isinstance(structure, Scan) and structure.length
            else inside or largest_array(eqn)
        )
    return total
