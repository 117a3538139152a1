"""`mpiad.verify` on real ranks, for functions with windows or operators of their own."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from error_classes import CLASSES, variant
from mpi4py import MPI
from simulating import PRELUDE, kinds
from support import comm, left, rank, right, size

import mpiad
from mpiad.mpi_model import polling

pytestmark = pytest.mark.ranks(3)

ON_WINDOWS = [pair for pairs in CLASSES.values() for pair in pairs.values() if "Win." in pair[1]]


def verified(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(PRELUDE + source)
        code = compile(path.read_text(), str(path), "exec")
        return mpiad.verify(lambda: exec(code, {}))


def test_the_error_classes_have_the_verdicts_of_simulated_ranks(monkeypatch):
    monkeypatch.setattr(polling, "_POLLS", 100)
    monkeypatch.setattr(polling, "_ENOUGH_POLLS", 10)
    for kind, body in ON_WINDOWS[-8:]:
        if kind != "resource-leak":
            faulty = verified(variant(body, is_faulty=True))
            assert kinds(faulty) == {kind}, f"{body}\n{faulty}"
            assert (correct := verified(variant(body, is_faulty=False))).ok, f"{body}\n{correct}"


def test_a_gradient_through_a_new_window():
    def shifted(x, closes=True):
        halo = np.zeros(2)
        win = MPI.Win.Create(halo, 8, comm=comm)
        win.Fence()
        win.Put(x, right)
        if closes or rank:
            win.Fence()
        win.Free()
        assert np.all(halo == 1 + left)
        return halo * x

    x = np.ones(2) + rank
    assert (report := mpiad.verify(shifted, x)).ok, str(report)
    assert kinds(mpiad.verify(shifted, x, False)) == {"invalid-argument"}


def test_a_gradient_through_windows_of_the_other_flavours():
    def shared(x):
        win = MPI.Win.Allocate_shared(8 * size * (rank == 1), 8, comm=comm)
        every = np.frombuffer(win.Shared_query(1)[0])
        every[rank] = x
        comm.Barrier()
        total = every.sum()
        win.Free()
        assert total == 6
        return total

    def dynamic(x):
        win, own, fetched = MPI.Win.Create_dynamic(comm=comm), np.array([x]), np.zeros(1)
        win.Attach(own)
        address = comm.sendrecv(MPI.Get_address(own), right, source=left)
        win.Lock(left)
        win.Get(fetched, left, (address, 1, MPI.DOUBLE))
        win.Unlock(left)
        comm.Barrier()
        win.Detach(own)
        win.Free()
        assert fetched[0] == 1 + left
        return fetched

    def allocated(x):
        win = MPI.Win.Allocate(8, 8, comm=comm)
        own = np.frombuffer(win)
        win.Fence()
        win.Put(np.array([x]), right)
        win.Fence()
        result = own[0] * x
        win.Free()
        return result

    for function in (shared, dynamic, allocated):
        assert (report := mpiad.verify(function, 1.0 + rank)).ok, str(report)


def test_older_windows():
    total = np.zeros(1)
    win = MPI.Win.Create(total, 8, comm=comm)
    common = MPI.Win.Allocate_shared(8, 8, comm=comm)
    mine, lefts = (np.frombuffer(common.Shared_query(owner)[0]) for owner in (rank, left))

    def add(x, waits=True):
        if rank:  # Rank 0 never mentions the window.
            win.Lock(0)
            win.Accumulate(x, 0)
            win.Unlock(0)
        if waits:
            comm.Barrier()
        return total * 2

    def share(x, waits=True):
        mine[:] = x
        if waits:
            comm.Barrier()
        return lefts * 2

    x = np.ones(1) + rank
    assert (report := mpiad.verify(add, x)).ok, str(report)
    assert total[0] == (0 if rank else 5)
    assert (report := mpiad.verify(share, x)).ok, str(report)
    assert lefts[0] == 1 + left
    for function in (add, share):
        assert kinds(mpiad.verify(function, x + 1, False, argnums=())) == {"buffer-race"}
    report = mpiad.verify(lambda: win.Flush_all())
    assert not report.findings and "an epoch that the function has not opened" in str(report)
    win.Free()
    common.Free()


@pytest.mark.parametrize("is_older", [False, True])
def test_an_operator_of_the_users(is_older):
    def hypot(first, second, datatype):
        result = np.frombuffer(second)
        result[:] = np.hypot(np.frombuffer(first), result)

    older = MPI.Op.Create(hypot, commute=True)

    def norm(x):
        op, result = older if is_older else MPI.Op.Create(hypot, commute=True), np.zeros(2)
        comm.Allreduce(x, result, op)
        return result

    assert (report := mpiad.verify(norm, np.ones(2) + rank)).ok, str(report)
    older.Free()
