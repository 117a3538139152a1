"""The table of MPI operations describes mpi4py, and every part of mpiad serves each of its rows.

No test here names a collective, so a new row is tried everywhere at once.
"""

import inspect
import os
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
import simulating
from launching import ROOT
from mpi4py import MPI
from support import assert_gradient, comm, random, score

import mpiad
from mpiad import cli, ops
from mpiad.cli import streams
from mpiad.diagrams import drawing
from mpiad.mpi_table import COLLECTIVE_METHODS, COLLECTIVES, KINDS, PRIMITIVES, TRANSFER_METHODS
from mpiad.rules import RULES

METHODS = TRANSFER_METHODS | COLLECTIVE_METHODS
MOVING = [method for method in COLLECTIVE_METHODS.values() if method.row.moves_data]
PACKED = [row.method("blocking", row.packed_variant) for row in KINDS.values() if row.moves_data]


def call(method, ring, x):
    """Call any method on a ring of three, with root 1. Row n of `x` is the block for peer n."""
    row, peers = method.row, 2 if method.row.among_neighbours else 3
    sent = x[:peers] * 1 if row.sends == "each" else x[0] * 1
    y = sent if row.has_one_buffer else np.zeros((peers, 2) if row.receives == "each" else 2)
    given = {"obj": sent, "sendobj": sent, "buf": y, "sendbuf": sent, "recvbuf": y}
    given |= {"recvcounts": [2] * peers, "op": MPI.SUM, "root": 1, "info": MPI.INFO_NULL}
    for name, blocks in (("sendbuf", row.sends), ("recvbuf", row.receives)):
        if blocks == "each" and method.variant == "v":
            given[name] = [given[name], [2] * peers]
        elif blocks == "each" and method.variant == "w":
            given[name] = [given[name], [2] * peers, [0, 16, 32][:peers], [MPI.DOUBLE] * peers]
    result = getattr(ring, method.name)(*[given[name] for name in method.parameters])
    if method.form == "persistent":
        result.Start()
    if method.form != "blocking":
        result.Wait()
    if method.form == "persistent":
        result.Free()
    if not row.receives_on(ring.rank, 1) or row.is_undefined_on(ring.rank):
        return np.zeros(0)
    return np.array(result) if method.is_pickled else y


def operand(rank):
    return np.random.default_rng(rank).uniform(0.5, 1.5, (3, 2))


def modelled(row, rank):
    """What `call` gives, going by the row alone."""
    if not row.receives_on(rank, 1) or row.is_undefined_on(rank):
        return np.zeros(0)
    sources = {source: rank for source in range(3) if row.sends_on(source, 1)}
    if row.among_neighbours:
        sources = {(rank - 1) % 3: 1, (rank + 1) % 3: 0}
    blocks = [operand(source)[n if row.sends == "each" else 0] for source, n in sources.items()]
    if row.combines:
        return sum(blocks[row.combined(rank)])
    return np.array(blocks) if row.receives == "each" else blocks[0]


def assert_all_do_as_their_rows_say():
    ring = MPI.COMM_WORLD.Create_cart([3], periods=[True])
    for method in COLLECTIVE_METHODS.values():
        found = call(method, ring, operand(ring.rank))
        np.testing.assert_allclose(found, modelled(method.row, ring.rank), err_msg=method.name)
    ring.Free()


def test_the_methods_are_mpi4pys_with_its_arguments():
    for name, method in METHODS.items():
        _, *parameters = inspect.signature(getattr(MPI.Cartcomm, name)).parameters
        assert method.parameters == tuple(parameters), name


def test_no_method_that_takes_data_is_missing():
    taking_data = {
        name
        for name, member in inspect.getmembers(MPI.Cartcomm, inspect.isroutine)
        if not name.startswith("_")
        and {"buf", "obj", "sendbuf", "sendobj"} & set(inspect.signature(member).parameters)
    }
    assert taking_data - set(METHODS) == {"Attach_buffer", "Psend_init", "Precv_init"}


def test_each_dual_is_the_transpose():
    def matrix(row):
        """Which block of which rank is added to which."""
        return {
            (source, target * (row.sends == "each"), target, source * (row.receives == "each"))
            for source in range(3)
            for target in range(3)
            if row.sends_on(source, 1) and row.receives_on(target, 1)
        }

    for row in KINDS.values():
        if row.dual:
            assert matrix(KINDS[row.dual]) == {(c, d, a, b) for a, b, c, d in matrix(row)}, row.name


def test_the_header_is_written_with_the_standard_library_alone(tmp_path):
    header = tmp_path / "abi.h"
    subprocess.run([sys.executable, "-SB", ROOT / "native/write_abi.py", header], check=True)
    kinds = re.search(r"CollectiveKind \{(.*?)\}", header.read_text())[1]
    cases = re.findall(r"case CollectiveKind::(\w+)", (ROOT / "native/binding.cc").read_text())
    assert sorted(re.findall(r"\w+", kinds)) == sorted(cases)
    assert len(cases) == len(KINDS)


def test_each_primitive_has_a_rule_and_each_method_a_function_in_ops():
    assert set(PRIMITIVES) <= {rule.name for rule in RULES.values()}
    expected = {
        name.lower()
        for name, method in METHODS.items()
        if not (name in COLLECTIVE_METHODS and method.form == "persistent")
        and getattr(method.row, "action", None) != "match"
    }
    assert expected <= set(ops.__all__)


@pytest.mark.ranks(3)
def test_real_mpi_does_what_the_rows_say():
    assert_all_do_as_their_rows_say()


def test_the_verifier_does_what_the_rows_say():
    finished = []
    report = simulating.call(3, lambda: finished.append(assert_all_do_as_their_rows_say()))
    assert not report.findings
    assert len(finished) == 3


@pytest.mark.ranks(3)
def test_the_native_library_does_what_the_rows_say():
    rows = [row for row in KINDS.values() if row.moves_data]

    @jax.jit
    def every(x):
        results = []
        for row in rows:
            function = getattr(ops, row.name + ("_block" if "_block" in row.variants else ""))
            given = {"op": MPI.SUM} if row.combines else {}
            given |= {"root": 1} if row.only_root else {}
            has_all_blocks = row.sends == "each" and row.sends_on(comm.rank, 1)
            results.append(function(x if has_all_blocks else x[0], **given))
        return results

    for row, found in zip(rows, every(operand(comm.rank))):
        if (expected := modelled(row, comm.rank)).size:
            np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=row.name)


@pytest.mark.ranks(3)
def test_the_recorder_differentiates_each_method():
    ring = comm.Create_cart([3], periods=[True])
    assert_gradient(lambda x: score(*[call(method, ring, x) for method in MOVING]), random(3, 2))
    ring.Free()


@pytest.mark.ranks(3)
def test_the_printer_prints_each_kind(tmp_path):
    def program(x):
        return score(*[call(method, comm, x) for method in PACKED])

    x, direction = random(3, 2), random(3, 2, seed=1)
    mpiad.adjoint_source(program, x).save(path := tmp_path / f"adjoint_{comm.rank}.py")
    _, gradient = runpy.run_path(str(path))["value_and_grad"](x)
    ahead, behind = (program(x + step * direction) for step in (1e-6, -1e-6))
    slope = comm.allreduce(np.vdot(gradient, direction))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_the_diagrams_give_each_rows_prose(tmp_path, monkeypatch):
    drawn, draw = [], drawing.draw
    monkeypatch.setattr(streams, "reserve_output", lambda: os.dup(1))
    monkeypatch.setattr(drawing, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    body = inspect.getsource(call) + (
        "from mpiad.mpi_table import COLLECTIVES\n"
        "ring = comm.Create_cart([3], periods=[True])\n"
        "for row in COLLECTIVES.values():\n"
        "    call(row.method('blocking', ''), ring, np.ones((3, 2)))\n"
    )
    assert cli.main(["explain", str(simulating.write(tmp_path, body)), "-n", "3"]) == 0
    texts = {reason.forward: reason.text for reason in drawn[-1].reasons}
    for name, row in COLLECTIVES.items():
        assert texts[name.capitalize()].endswith(f" {row.prose}.")
