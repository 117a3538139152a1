"""Threads that were started before the function, and so run code that is not instrumented."""

import contextlib
import queue
import threading
import time
import types

import numpy as np
import pytest
from leaking import POINT, assert_each_is_right, assert_refused

import mpiad


@contextlib.contextmanager
def serving(work):
    """Run `work(box)` in a thread, until it finds `None` among the jobs."""
    box = types.SimpleNamespace(
        jobs=queue.Queue(), results=queue.Queue(), done=threading.Event(), out=np.zeros(3)
    )
    box.x = box.result = None
    thread = threading.Thread(target=work, args=(box,), name="helper")
    thread.start()
    box.results.get()
    try:
        yield box
    finally:
        box.jobs.put(None)
        thread.join()


def test_a_result_in_a_queue():
    def work(box):
        box.results.put(None)
        while (job := box.jobs.get()) is not None:
            box.results.put({"energy": float(job @ job)})

    def fn(x, box):
        box.jobs.put(x)
        return box.results.get()["energy"]

    with serving(work) as box:
        assert_refused(fn, box, text="'helper'")


def test_a_result_in_an_array_that_already_had_its_values():
    def work(box):
        box.results.put(None)
        while box.jobs.get():
            box.out[:] = box.x**2
            box.done.set()

    def fn(x, box):
        box.x = x
        box.jobs.put(True)
        box.done.wait()
        box.done.clear()
        return box.out

    with serving(work) as box:
        fn(POINT, box)
        assert_refused(fn, box, text="'helper'")


def test_a_result_that_is_polled_for():
    def work(box):
        box.results.put(None)
        while box.x is None:
            time.sleep(0.001)
        box.result = box.x[0] ** 2
        box.jobs.get()

    def fn(x, box):
        box.x = x
        while box.result is None:
            pass
        return box.result

    with serving(work) as box, pytest.raises(mpiad.LostDerivative, match=r"(?s)def work.*'helper'"):
        mpiad.grad(fn)(POINT, box)


def test_threads_that_only_write_output_or_read_input(tmp_path):
    def write(box):
        box.results.put(None)
        while (job := box.jobs.get()) is not None:
            np.savetxt(tmp_path / "state", np.stack(job))
            box.jobs.task_done()

    def read(box):
        box.results.put(None)
        while box.jobs.get():
            box.results.put(np.arange(3.0))

    def fn(x, writer, reader):
        grid = np.linspace(1, 2, 3)
        for _ in range(2):
            reader.jobs.put(True)
            writer.jobs.put((grid, x))
            x = np.sin(x * grid) * reader.results.get()
            writer.jobs.join()
        return x

    with serving(write) as writer, serving(read) as reader:
        assert_each_is_right([fn], writer, reader)
