"""What a gradient costs beside the program's own forward run, and what its first call costs."""

import statistics

import jax
import numpy as np
from solvers import fields, heat, noisy, wave
from timing import REPEATS, ratio, report, seconds

import mpiad


def cost(fn, args, **options):
    """Also the seconds by which the first call is longer than a later one."""
    gradient = mpiad.grad(fn, **options)
    extra = seconds(gradient, *args) - seconds(gradient, *args)
    return ratio(lambda: gradient(*args), lambda: fn(args[0].copy(), *args[1:])), extra


jitted, first = cost(heat, fields(512, 512), jit=True)
report("Gradient for `u`, `jit=True` / forward run", jitted, 0.8)
report("The same for `u` and `k`", cost(heat, fields(512, 512), jit=True, argnums=(0, 1))[0], 2.5)
report("Gradient for `u`, by default / forward run", cost(heat, fields(512, 512))[0], 0.8)
report("The same where every call must run the function", cost(noisy(heat), fields(512, 512))[0], 2.5)
report(
    "3-D wave, 64 x 64 x 64 a rank, swapped buffers, `jit=True` / forward run",
    cost(wave, fields(64, 64, 64), jit=True)[0],
    1.2,
)
report("First call less a later one, empty cache, in seconds", first, 3)
report("The first row at ten times the steps", cost(heat, (*fields(512, 512), 1000), jit=True)[0])
report("The first row at ten times the cells", cost(heat, fields(1620, 1620), jit=True)[0])
report("The first row at 32 x 32 cells", cost(heat, fields(32, 32), jit=True)[0])
report("The fourth row at 32 x 32 cells", cost(noisy(heat), fields(32, 32))[0])

compiling = []


def note(event, duration, **details):
    if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
        compiling.append(duration)


def compile_seconds(steps, rows):
    """A new shape is a new program."""
    compiling.clear()
    mpiad.grad(heat, jit=True)(np.ones((rows, 34)), 1.0, steps)
    return sum(compiling)


jax.monitoring.register_event_duration_secs_listener(note)
ratios = [compile_seconds(5000, 40 + 2 * n) / compile_seconds(50, 41 + 2 * n) for n in range(REPEATS)]
report("Compiling 5,000 steps / 50 steps", statistics.median(ratios))
