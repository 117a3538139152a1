"""Globals that have changed since numba froze them, and that only a later branch reads."""

import sys
from types import ModuleType

import numba
import numba_mpi
import numpy as np
import pytest
from mpi4py import MPI

import mpiad
from mpiad.capture.numba import kernel_messages

LOW, HIGH = np.full(3, 0.5), np.full(3, 2.0)


def gradient_of(fn):
    return mpiad.grad(lambda x: fn(x), comm=MPI.COMM_SELF)


def branching(factor, **options):
    @numba.njit(**options)
    def kernel(x):
        total = 0.0
        for i in numba.prange(len(x)):
            total += factor(i) * x[i] if x[i] > 1 else x[i]
        return total

    kernel(LOW)
    return kernel


def by_index(table):
    return numba.njit(lambda i: table[i])


def by_constant(table):
    return numba.njit(inline="always")(lambda i: table[0])


def by_module(table):
    settings = ModuleType("settings")
    settings.table = table
    return numba.njit(lambda i: settings.table[i])


@pytest.mark.parametrize("reader", [by_index, by_constant, by_module])
def test_an_array_that_has_changed(reader):
    kernel = branching(reader(table := np.full(3, 3.0)))
    table[0] = 7
    assert_lost_beyond_the_first_branch(kernel)


def assert_lost_beyond_the_first_branch(kernel):
    gradient = gradient_of(kernel)
    np.testing.assert_allclose(gradient(LOW), 1)
    with pytest.raises(mpiad.LostDerivative, match="globals that change"):
        gradient(HIGH)


def test_entries_that_have_changed_places():
    table = np.array([3.5, 7.5])
    kernel = branching(numba.njit(inline="always")(lambda i: table[0] if i else table[1]))
    table[:] = 7.5, 3.5
    assert_lost_beyond_the_first_branch(kernel)


@pytest.mark.parametrize("length", [3, 200_000])
def test_arrays_that_have_changed_places(length):
    settings = ModuleType("settings")
    settings.a, settings.b = np.full(length, 3.5), np.full(length, 7.5)
    kernel = branching(numba.njit(inline="always")(lambda i: settings.a[i] / settings.b[i]))
    settings.a, settings.b = settings.b, settings.a
    assert_lost_beyond_the_first_branch(kernel)


def test_an_array_that_has_not_changed_is_translated(generated):
    gradient = gradient_of(branching(by_index(np.arange(3.0)), parallel=True))
    np.testing.assert_allclose(gradient(LOW), 1)
    np.testing.assert_allclose(gradient(HIGH), np.arange(3.0))


def test_an_array_that_changes_between_gradients_stays_frozen(generated):
    gradient = gradient_of(branching(by_index(table := np.full(3, 3.0))))
    for entry in (3, 7, 8):
        table[0] = entry
        np.testing.assert_allclose(gradient(HIGH), 3)


def test_a_large_array_is_read_where_it_lies():
    kernel = branching(by_index(table := np.full(200_000, 3.0)))
    np.testing.assert_allclose(gradient_of(kernel)(LOW), 1)
    table[0] = 7
    gradient = gradient_of(kernel)
    np.testing.assert_allclose(gradient(LOW), 1)
    np.testing.assert_allclose(gradient(HIGH), [7, 3, 3])


CACHED = """
import numba

@numba.njit(cache=True)
def kernel(x):
    return RATE * x[0] if x[0] > 1 else x[0]
"""


def test_a_number_in_numbas_cache(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "cached.py").write_text(CACHED)
    monkeypatch.setitem(sys.modules, "cached", ModuleType("cached"))

    def loaded(rate):
        names = {"__name__": "cached", "RATE": rate}
        exec(compile(CACHED, str(path), "exec"), names)
        return names["kernel"]

    loaded(3.5)(LOW)
    gradient = gradient_of(loaded(3.5))
    assert [gradient(LOW)[0], gradient(HIGH)[0]] == [1, 3.5]
    assert "recorded as Python" not in capsys.readouterr().err
    gradient = gradient_of(loaded(4.5))
    assert gradient(LOW)[0] == 1
    with pytest.raises(mpiad.LostDerivative, match="globals that change"):
        gradient(HIGH)


def summing(table):
    @numba.njit
    def kernel(x):
        total = np.empty(1)
        numba_mpi.allreduce(np.sum(table * x), total)
        return total[0]

    return kernel


def test_a_kernel_that_communicates():
    (kernel := summing(table := np.full(3, 3.0)))(LOW)
    table[0] = 7
    with pytest.raises(mpiad.Error, match="has changed since it was compiled"):
        mpiad.grad(lambda x: kernel(x))(LOW)


def test_a_wrong_translation_of_a_kernel_that_communicates(monkeypatch):
    run, kernel = kernel_messages.OutlinedCall.run, summing(np.full(3, 3.0))
    with monkeypatch.context() as patch:
        patch.setattr(kernel_messages.OutlinedCall, "run", lambda call: run(call) + 1)
        with pytest.raises(mpiad.Error, match="its translation does not compute"):
            mpiad.grad(lambda x: kernel(x))(LOW)
    np.testing.assert_allclose(mpiad.grad(lambda x: kernel(x))(LOW), 3)


def test_ufuncs_with_a_table_are_translated(generated):
    table = np.array([2.0, 3.5])

    @numba.vectorize(["f8(f8)"])
    def scaled(x):
        return table[1] * x if x > 1 else x

    @numba.guvectorize(["void(f8[:], f8[:])"], "(n)->()")
    def first(x, out):
        out[0] = table[0] * x[0]

    np.testing.assert_allclose(gradient_of(lambda x: first(scaled(x)))(HIGH), [7, 0, 0])
