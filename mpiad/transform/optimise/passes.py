"""The passes that make a program faster and leave its meaning as it is.

They run last, just before it is compiled.
"""

import math

from mpiad import compat
from mpiad.compat import Program, Scan, While
from mpiad.transform.analysis.dataflow import equations, largest_array
from mpiad.transform.optimise import fences, fusion, slices


def optimised(program: Program) -> Program:
    """The program after all passes that can gain something on it. Each takes time to run."""
    if max(map(largest_array, equations(program)), default=0) >= slices.SMALLEST:
        program = slices.Slices().rewritten(program)
    if fusion.is_worthwhile(program):
        program = fusion.Fusion().rewritten(program)
    return fences.fenced(program)


def work(program: Program) -> float:
    """Roughly how many elements a run reads or writes. With a while loop it is infinite."""
    total = 0.0
    for eqn in program.jaxpr.eqns:
        structure = compat.structure(eqn)
        inside = sum(map(work, compat.sub_programs(eqn)))
        if isinstance(structure, While):
            return math.inf
        if isinstance(structure, Scan) and structure.length:
            total += inside * structure.length
        else:
            total += inside or largest_array(eqn)
    return total
