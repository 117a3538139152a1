"""The peak of memory under a budget.

It is the whole process's, so each way of running gets a job of its own.
"""

import sys

from solvers import fields, heat, noisy
from timing import peak_gigabytes, report

import mpiad

jit = "jit" in sys.argv
mpiad.grad(heat if jit else noisy(heat), (0, 1), jit=jit, memory=400e6)(*fields(512, 512), 4000)
report(
    f"Peak GB a rank: 4,000 steps, `u` and `k`, `memory=400e6`, `jit={jit}`", peak_gigabytes(), 1.2
)
