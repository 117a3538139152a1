"""Printed loops whose state starts passive, and modules that earlier versions have printed."""

import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from launching import ROOT
from mpi4py import MPI
from support import comm, left, random, rank, right

import mpiad


def assert_right(function, fn, x):
    value, bar = function(x)
    dot = random(*x.shape, seed=2)
    slope = (fn(x + 1e-6 * dot) - fn(x - 1e-6 * dot)) / 2e-6
    np.testing.assert_allclose([value, comm.allreduce(np.vdot(bar, dot))], [fn(x), slope], 1e-6)


@pytest.fixture
def printed(tmp_path):
    def printed(fn):
        source = mpiad.adjoint_source(fn, random(4))
        source.save(tmp_path / "adjoint.py")
        function = runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"]
        assert_right(function, fn, random(4) + 1e-4 * random(4, seed=1))
        return str(source)

    return printed


def shifted(u):
    halo = np.zeros(1)
    comm.Sendrecv(u[-1:].copy(), right, recvbuf=halo, source=left)
    return np.concatenate([halo, u[:-1]])


def at_rest(x):
    u = np.zeros(4)
    for _ in range(8):
        u = x + np.tanh(shifted(u))
    return comm.allreduce(u @ u)


def in_an_object(x):
    model = SimpleNamespace(fields={"u": np.zeros(4), "v": np.ones(4)})

    def sweep(fields):
        fields["v"] += 0.1 * x * np.tanh(shifted(fields["u"]))
        fields["u"] += 0.1 * x * fields["v"]

    for _ in range(8):
        sweep(model.fields)
    return comm.allreduce(np.sum(model.fields["u"] ** 2))


def forced_on_one_rank(x):
    u = np.zeros(4)
    for _ in range(12):
        u = np.tanh(shifted(u))
        if rank == 0:
            u += x
    return comm.allreduce(u @ u)


def with_a_kink_at_the_start(x):
    u = np.zeros(4)
    for _ in range(8):
        u = x + 1 + np.tanh(np.abs(shifted(u)))
    return comm.allreduce(u @ u)


def until_it_settles(x):
    u, change = np.zeros(4), 1.0
    while change > 1e-20:
        new = 1.0 * x + 0.01 * np.tanh(shifted(u))
        u, change = new, comm.allreduce(np.sum((new - u) ** 2), MPI.SUM)
    return comm.allreduce(u @ u)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "fn", [at_rest, in_an_object, forced_on_one_rank, with_a_kink_at_the_start, until_it_settles]
)
def test_the_first_iteration_is_the_first_pass_of_the_loop(fn, printed):
    text = printed(fn)
    code = [line.partition("#")[0] for line in text.splitlines()]
    assert sum("np.tanh(" in line for line in code) <= 2, "once, and once to recompute it"
    passes = {at_rest: 8, in_an_object: 8, with_a_kink_at_the_start: 8, forced_on_one_rank: 12}
    assert fn not in passes or f"in range({passes[fn]})" in text
    assert not re.search(r"\ndef \w+_2", text)
    assert ("def sweep(" in text) == (fn is in_an_object)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("op", "is_used_on_one_rank"), [(MPI.MAX, False), (MPI.SUM, True)], ids=["tested", "used"]
)
def test_a_reduction_that_is_only_tested_has_no_adjoint(op, is_used_on_one_rank, printed):
    def fn(x):
        u, total = x.copy(), 0.0
        for _ in range(6):
            new = x + 0.5 * np.tanh(shifted(u))
            u, change = new, comm.allreduce(np.sum((new - u) ** 2), op)
            if change > 1e6:
                raise OverflowError
            if is_used_on_one_rank and rank == 1:
                total = total + change
        return comm.allreduce(u @ u + total)

    assert ("u, change = new" in printed(fn).partition("# Reverse")[2]) == is_used_on_one_rank


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second_run", ["differs", "raises"])
def test_a_program_that_cannot_run_twice_has_its_first_iteration_written_out(
    second_run, tmp_path, capsys
):
    runs = []

    def fn(x):
        runs.append(None)
        print("running")
        if runs[1:] and second_run == "raises":
            raise RuntimeError
        return len(runs) * at_rest(x)

    source = mpiad.adjoint_source(fn, random(4))
    assert len(runs) == 2 and capsys.readouterr().out == "running\n"
    assert "in range(7)" in str(source)
    source.save(tmp_path / "adjoint.py")
    assert_right(runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"], at_rest, random(4))


@pytest.mark.parametrize("effect", ["append", "restart", "overwrite"])
def test_a_second_run_never_advances_a_file(effect, tmp_path):
    runs, path = [], tmp_path / "state.txt"

    def fn(x):
        runs.append(None)
        count = int(path.read_text()) if effect == "restart" and path.exists() else 0
        with open(path, "a" if effect == "append" else "w") as file:
            file.write(str(count + 1))
        return at_rest(x)

    mpiad.adjoint_source(fn, random(4))
    assert path.read_text() == "1"
    assert len(runs) == (2 if effect == "overwrite" else 1)


def test_a_loop_that_starts_active_is_recorded_once():
    runs = []

    def fn(x):
        runs.append(None)
        total = np.zeros(4)
        for _ in range(8):
            x = np.sin(x)
            total += x
        return total @ total

    assert "in range(8)" in str(mpiad.adjoint_source(fn, random(4)))
    assert len(runs) == 1


def test_a_joint_history_keeps_arrays_that_are_later_overwritten(printed):
    def fn(x):
        u, v, w = x.copy(), np.cos(x), np.sin(x)
        for _ in range(5):
            for _ in range(6):
                u += 0.1 * v * w
                v[1:] -= 0.1 * np.diff(u) * w[1:]
                scale = u @ v
                w *= np.cos(0.1 * scale * u)
            w += 0.1 * u * v
        return u @ w

    text = printed(fn)
    assert "history.append(" in text and "np.diff(" in text


@pytest.mark.ranks(3)
def test_a_module_of_the_first_format_runs_with_its_constants():
    def damped(u):
        damping = np.linspace(0.5, 1 + rank, 40)
        for _ in range(6):
            u = damping * np.sin(shifted(u))
        return comm.allreduce(u @ u)

    # It is kept byte for byte, under a name that formatters leave alone.
    module = runpy.run_path(str(ROOT / "tests/data/adjoint_format_1.txt"))
    assert_right(module["value_and_grad"], damped, random(40))
