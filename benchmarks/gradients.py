"""What a gradient costs beside the program's own forward run, and what its first call costs."""

import statistics

import jax
import numpy as np
from solvers import fields, heat, noisy, wave
from timing import REPEATS, ratio, report, seconds

import mpiad

WARM_UP = 4  # Calls. A program is compiled once it has come back.


def cost(fn, args, **options):
    """Also the seconds by which the first calls are longer than as many later ones."""
    gradient = mpiad.grad(fn, **options)
    times = [seconds(gradient, *args) for _ in range(WARM_UP + 1)]
    return ratio(lambda: gradient(*args), lambda: fn(args[0].copy(), *args[1:])), sum(times) - len(
        times
    ) * times[-1]


plain, first = cost(heat, fields(512, 512))
report("Gradient for `u` / forward run", plain, 0.8)
report("The same for `u` and `k`", cost(heat, fields(512, 512), argnums=(0, 1))[0], 2.5)
report(
    "Gradient for `u` where every call must be recorded",
    cost(noisy(heat), fields(512, 512))[0],
    2.5,
)
report("3-D wave, 64 x 64 x 64 a rank, swapped buffers", cost(wave, fields(64, 64, 64))[0], 1.2)
report("Recording and compiling the first row, empty cache, in seconds", first, 3)
report("The first row at ten times the steps", cost(heat, (*fields(512, 512), 1000))[0])
report("The first row at ten times the cells", cost(heat, fields(1620, 1620))[0])
report("The first row at 32 x 32 cells and 2,000 steps", cost(heat, (*fields(32, 32), 2000))[0])
report("The third row at that size", cost(noisy(heat), (*fields(32, 32), 2000))[0])

compiling = []


def note(event, duration, **details):
    if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
        compiling.append(duration)


def compile_seconds(steps, rows):
    """A new shape is a new program. In double precision it might not be compiled at all."""
    compiling.clear()
    gradient = mpiad.grad(heat)
    for _ in range(WARM_UP):
        gradient(np.ones((rows, 34), np.float32), 1.0, steps)
    return sum(compiling)


jax.monitoring.register_event_duration_secs_listener(note)
ratios = [
    compile_seconds(10_000, 40 + 2 * n) / compile_seconds(2000, 41 + 2 * n) for n in range(REPEATS)
]
report("Compiling 10,000 steps / 2,000 steps, in single precision", statistics.median(ratios))
