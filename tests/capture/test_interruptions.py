"""The user's code that Python starts by itself, in the middle of a recording."""

import gc
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

import mpiad
from mpiad.capture.instrument import heap
from mpiad.runtime import garbage
from mpiad.runtime.garbage import YOUNG_OBJECTS, collections_on_request, rare_full_collections
from mpiad.trace import stretches

STEPS = 40
latest = [1.0]  # A number of the stretch that is open.


def decay(x, between=lambda: None):
    """Its work on numbers ends a stretch in every iteration."""
    u = x.copy()
    for _ in range(STEPS):
        between()
        total = x.sum()
        latest[:] = [0.5 + 0.5 * total / total]
        u = u * latest[0]
    return (u * u).sum()


class Monitor:
    def __init__(self):
        self.mean, self.calls = 0.0, 0

    def __call__(self, *_):
        self.mean = 0.5 * (self.mean + latest[0])
        self.calls += 1


@pytest.fixture
def while_a_stretch_closes(monkeypatch):
    """Calls a function at the worst moment, and has each collection made that is due."""
    monkeypatch.setattr("mpiad.runtime.garbage.MOST_YOUNG_OBJECTS", 0)

    def arrange(function, *args):
        expand = stretches.Stretch._expand
        # It has no source, and so is not instrumented.
        source = "lambda self: (function(*args), expand(self))"
        names = {
            "__name__": stretches.__name__,
            "function": function,
            "args": args,
            "expand": expand,
        }
        monkeypatch.setattr(stretches.Stretch, "_expand", eval(source, names))

    return arrange


def assert_right(fn=decay):
    x = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(mpiad.grad(fn)(x), 2 * x, atol=1e-10)


def test_a_callback_of_the_collector_may_compute(while_a_stretch_closes):
    kept, monitor = [], Monitor()
    while_a_stretch_closes(
        eval(
            "lambda: kept.extend([] for _ in range(count))", {"kept": kept, "count": YOUNG_OBJECTS}
        )
    )
    gc.callbacks.append(monitor)
    try:
        assert_right()
    finally:
        gc.callbacks.remove(monitor)
    assert monitor.calls >= STEPS


def test_what_a_finalizer_computes_is_recorded(while_a_stretch_closes):
    kept = []
    while_a_stretch_closes(
        eval(
            "lambda: kept.extend([] for _ in range(count))", {"kept": kept, "count": YOUNG_OBJECTS}
        )
    )

    def fn(x):
        total, first = [0.0], x[0]

        class Cycle:
            def __del__(self):
                total[0] = total[0] + 2.0 * first

        def litter():
            cycle = Cycle()
            cycle.itself = cycle
            weakref.finalize(cycle, Monitor())

        result = decay(x, litter)
        gc.collect()
        return result + total[0]

    x = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(mpiad.grad(fn)(x), 2 * x + [2 * STEPS, 0, 0], atol=1e-10)


@pytest.mark.parametrize("is_set_inside", [False, True])
def test_a_signal_handler_may_compute(while_a_stretch_closes, is_set_inside):
    monitor, previous = Monitor(), signal.getsignal(signal.SIGUSR2)
    while_a_stretch_closes(signal.raise_signal, signal.SIGUSR2)

    def fn(x):
        if is_set_inside:
            signal.signal(signal.SIGUSR2, monitor)
        assert signal.getsignal(signal.SIGUSR2) is monitor
        return decay(x)

    try:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN if is_set_inside else monitor)
        assert_right(fn)
        assert signal.getsignal(signal.SIGUSR2) is monitor
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert monitor.calls >= STEPS


def test_a_walk_over_the_heap_leaves_another_threads_tuples_alone():
    errors, is_over, interval = [], threading.Event(), sys.getswitchinterval()

    def build():
        while not is_over.is_set():
            try:
                tuple(number for number in range(3000))
            except SystemError as error:
                errors.append(error)

    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=build)).start()
    try:
        for _ in range(10):
            assert heap.instances(Monitor, threading.Thread)[1].count(thread) == 1
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors


def test_the_collectors_thresholds_come_back_when_two_threads_calls_overlap():
    before, first, second = gc.get_threshold(), rare_full_collections(), collections_on_request()
    first.__enter__()
    second.__enter__()
    during = gc.get_threshold()
    first.__exit__(None, None, None)
    meanwhile = gc.get_threshold()
    second.__exit__(None, None, None)
    assert (meanwhile, gc.get_threshold()) == (during, before)


def test_what_a_handler_raises_during_a_collection_is_not_lost():
    def alarm(*_):
        raise TimeoutError

    kept, previous = [], signal.signal(signal.SIGUSR2, alarm)
    callback = eval(
        "lambda *_: kept and signal.raise_signal(signal.SIGUSR2)", {"signal": signal, "kept": kept}
    )

    def fn(x):
        try:
            return decay(x, lambda: kept.extend(map(list, [()] * YOUNG_OBJECTS)))
        finally:
            kept.clear()

    gc.callbacks.append(callback)
    try:
        with pytest.raises(TimeoutError):
            assert_right(fn)
    finally:
        gc.callbacks.remove(callback)
        signal.signal(signal.SIGUSR2, previous)


def test_the_cycles_that_a_caller_drops_between_calls_are_freed(monkeypatch):
    class Model:
        def __init__(self):
            self.loss = self.squares

        def squares(self, x):
            return (x * x).sum()

    assert garbage._resident() > 0 or sys.platform != "linux"
    alive, gradient = weakref.WeakSet(), mpiad.grad(lambda x, model: model.loss(x))
    monkeypatch.setenv("MPIAD_REPLAY", "0")
    monkeypatch.setattr(garbage, "_least_resident", sys.maxsize)
    monkeypatch.setattr(garbage, "_resident", eval("lambda: 10 + len(alive)", {"alive": alive}))
    for _ in range(40):
        alive.add(model := Model())
        gradient(np.ones(2), model)
    assert len(alive) < 20
