"""The user's code that Python starts by itself, in the middle of a recording."""

import gc
import signal
import time
import weakref

import numpy as np
import pytest

import mpiad
from mpiad.recorder import stretches
from mpiad.runtime.garbage import YOUNG_OBJECTS

STEPS = 40


def decay(x, between=lambda: None):
    """Its work on numbers ends a stretch in every iteration."""
    u = x.copy()
    for _ in range(STEPS):
        between()
        u = u * (0.5 + 0.25 * 2.0 * x.sum() / x.sum())
    return (u * u).sum()


class Stopwatch:
    def __init__(self):
        self.start, self.seconds, self.laps = 0.0, 0.0, 0

    def __call__(self, *_):
        now = time.perf_counter()
        self.seconds, self.start = self.seconds + 0.5 * (now - self.start), now
        self.laps += 1


@pytest.fixture
def while_a_stretch_closes(monkeypatch):
    """Calls a function at the worst moment."""

    def arrange(function, *args):
        expand = stretches.Stretch._expand
        # It has no source, and so is not instrumented.
        source = "lambda self: (function(*args), expand(self))"
        names = {"__name__": stretches.__name__, "function": function, "args": args, "expand": expand}
        monkeypatch.setattr(stretches.Stretch, "_expand", eval(source, names))

    return arrange


def assert_right(fn=decay):
    x = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(mpiad.grad(fn)(x), 2 * x, atol=1e-10)


def test_a_callback_of_the_collector_may_compute(while_a_stretch_closes):
    kept, stopwatch = [], Stopwatch()
    while_a_stretch_closes(
        eval("lambda: kept.extend([] for _ in range(count))", {"kept": kept, "count": YOUNG_OBJECTS})
    )
    gc.callbacks.append(stopwatch)
    try:
        assert_right()
    finally:
        gc.callbacks.remove(stopwatch)
    assert stopwatch.laps >= STEPS


def test_what_a_finalizer_computes_is_recorded(while_a_stretch_closes):
    kept = []
    while_a_stretch_closes(
        eval("lambda: kept.extend([] for _ in range(count))", {"kept": kept, "count": YOUNG_OBJECTS})
    )

    def fn(x):
        total, first = [0.0], x[0]

        class Cycle:
            def __del__(self):
                total[0] = total[0] + 2.0 * first

        def litter():
            cycle = Cycle()
            cycle.itself = cycle
            weakref.finalize(cycle, Stopwatch())

        result = decay(x, litter)
        gc.collect()
        return result + total[0]

    x = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(mpiad.grad(fn)(x), 2 * x + [2 * STEPS, 0, 0], atol=1e-10)


@pytest.mark.parametrize("is_set_inside", [False, True])
def test_a_signal_handler_may_compute(while_a_stretch_closes, is_set_inside):
    stopwatch, previous = Stopwatch(), signal.getsignal(signal.SIGUSR2)
    while_a_stretch_closes(signal.raise_signal, signal.SIGUSR2)

    def fn(x):
        if is_set_inside:
            signal.signal(signal.SIGUSR2, stopwatch)
        assert signal.getsignal(signal.SIGUSR2) is stopwatch
        return decay(x)

    try:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN if is_set_inside else stopwatch)
        assert_right(fn)
        assert signal.getsignal(signal.SIGUSR2) is stopwatch
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert stopwatch.laps >= STEPS
