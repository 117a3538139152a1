"""Verdicts on small programs, and what their reports say.

A line that ends in `# <-` must be among the sites.
"""

import io
import sys
import threading

import pytest
from simulating import kinds, marked, verify

from mpiad.mpi_model import ANY, polling, wording, world
from mpiad.scripts import Script
from mpiad.verifier import scripts
from mpiad.verifier.mpi import attributes, process, requests, transfers
from mpiad.verifier.search import Budget

# Each with its ranks and the number of runs that its choices take.
CORRECT = {
    "a ring": (16, 1, "MPI.Request.Waitall([comm.Irecv(b, left), comm.Isend(a, right)])"),
    "wildcards with one sender each": (8, 1,
        "for _ in range(5): comm.Sendrecv(a, right, recvbuf=b)"),
    "a wildcard with three senders": (4, 6,
        "[comm.recv() for _ in range(3)] if rank == 0 else comm.send(rank, 0)"),
    "two independent wildcards": (6, 4,
        "[comm.recv() for _ in range(2)] if rank < 2 else comm.send(rank, rank % 2)"),
    "a message that answers the first": (3, 1, """
        if rank == 0: comm.recv(); comm.send(0, 2); comm.recv()
        if rank == 1: comm.send(1, 0)
        if rank == 2: comm.recv(source=0); comm.send(2, 0)
        """),
    "loops that poll": (8, 1, """
        requests = [comm.Irecv(b, left), comm.Isend(a, right)]
        while not MPI.Request.Testall(requests): time.sleep(10)
        sent = comm.isend(rank, right)
        while not comm.Iprobe(left): time.sleep(1); time.sleep(1)
        comm.recv(source=left), sent.wait()
        """),
    "a poll with a time limit": (1, 1, """
        start = time.time()
        while not comm.Iprobe() and time.time() - start < 30: pass
        """),
    "a poll between items of work": (2, 1, """
        if rank:
            for item in range(3000): comm.Iprobe(0)
            comm.send(0, 0)
        else: comm.recv(source=1)
        """),
    "tests between the parts of each step's work": (2, 2, """
        for _ in range(8):
            requests = [comm.Irecv(b, left), comm.Isend(a, right)]
            for part in range(20): MPI.Request.Testall(requests)
            MPI.Request.Waitall(requests)
        """),
    "a loop that polls each sender in turn": (5, 24, """
        waiting = set() if rank else {1, 2, 3, 4}
        if rank: comm.send(rank, 0)
        while waiting:
            for sender in list(waiting):
                if comm.Iprobe(sender): waiting.remove(comm.recv(source=sender))
        """),
    "an operator that travels": (2, 1,
        "import copy; assert copy.copy(MPI.Op.Create(max, commute=True)).is_commutative"),
    "a sender that is far ahead": (2, 1,
        "for _ in range(600): comm.Send(a, 1) if rank == 0 else comm.Recv(b, 0)"),
    "columns that interleave": (2, 1, """
        grid, column = np.zeros((4, 3)), MPI.DOUBLE.Create_vector(4, 1, 3).Commit()
        requests = [comm.Irecv([grid.ravel()[n:], 1, column], left) for n in (0, 2)]
        requests += [comm.Isend([grid.ravel()[1:], 1, column], right) for _ in range(2)]
        MPI.Request.Waitall(requests)
        """),
    "doubles as MPI.FLOAT at both ends": (2, 1,
        "comm.Sendrecv([a, MPI.FLOAT], right, 0, [b, MPI.FLOAT], left)"),
    "a freed send": (2, 1, "comm.Isend(a, right).Free(); comm.Recv(b, left)"),
    "an error that is caught": (2, 1, """
        try: comm.Send(a, size)
        except MPI.Exception as error: assert error.Get_error_class() == MPI.ERR_RANK
        """),
    "starting MPI by hand": (2, 1,
        "import mpi4py; mpi4py.rc.initialize = False; MPI.Init(); comm.Barrier()"),
    "ranks and tags as floats": (2, 1, """
        comm.Sendrecv(a, (rank + size / 2) % size, 1.0, b)
        assert comm.Split(rank / 2, 0.0).bcast(rank, root=0.0) == 0
        """),
    "a small integer as MPI.INT": (2, 1, "comm.Allreduce(MPI.IN_PLACE, [np.array(1), 1, MPI.INT])"),
    "the size of the universe": (3, 1, "assert comm.Get_attr(MPI.UNIVERSE_SIZE) >= size"),
    "waiting for a file": (2, 1, """
        import os
        if rank: open(__file__ + ".done", "w").close()
        while not os.path.exists(__file__ + ".done"): time.sleep(60)
        """),
    "a window that is never freed": (2, 1, """
        win = MPI.Win.Allocate_shared(8, 8, comm=comm)
        win.Lock_all(), time.sleep(1), time.sleep(1), win.Sync(), win.Sync(), win.Unlock_all()
        """),
    "additions under locks, whose order is of no account": (8, 1, """
        win = MPI.Win.Create(b, 8, comm=comm)
        win.Lock(0), win.Accumulate(a, 0), win.Unlock(0), win.Free()
        assert rank or b[0] == size
        """),
    "mpi4py's own counter": (3, 10, """
        from mpi4py.util.sync import Counter
        counter = Counter(comm=comm)
        assert sorted(comm.allgather(next(counter))) == [0, 1, 2]
        counter.free()
        """),
    "a loop over a count that is received anew": (2, 1, """
        n = np.array([2])
        for item in range(n[0]):
            if not item: request = comm.Irecv(n, left)
        comm.Send(np.array([5]), right), request.Wait()
        """),
    "ending early": (2, 1,
        "MPI.Finalize(); assert MPI.Is_finalized(); sys.exit(0); comm.Barrier()"),
}  # fmt: skip

# Each with its ranks, the kind of its one finding, and what that says.
FAULTY = {
    "receiving first": (12, "deadlock",
        ["ranks 1-11: Recv from rank - 1", "0 -> 11 -> 10 -> ... -> 1 -> 0"], """
        comm.Recv(b, left)  # <-
        comm.Send(a, right)
        """),
    "a wrong tag": (2, "deadlock",
        ["Rank 1 sends tag 1, and the receive on rank 0 wants tag 2", "waits in Wait"], """
        sent = comm.Isend(a, right, tag=1)  # <-
        request = comm.Irecv(b, left, tag=2)  # <-
        request.Wait()  # <-
        """),
    "a wrong communicator": (2, "deadlock",
        ["sends on the communicator made at program.py:9", "same communicator"], """
        other = comm.Dup()
        other.isend(1, 1).wait() if rank == 0 else comm.recv(source=0)  # <-
        """),
    "a collective in a branch": (4, "deadlock",
        ["ranks 0-2: Allreduce with SUM", "Rank 3 has finished"], """
        if rank < 3: comm.Allreduce(a, b)  # <-
        """),
    "an exit on one rank": (3, "deadlock",
        ["Rank 0 has finished, with the exit at program.py:9"], """
        if rank == 0: sys.exit()
        comm.Barrier()  # <-
        """),
    "a receive for a broadcast": (3, "deadlock",
        ["Rank 0 has called bcast, and rank 1 has not", "No receive"], """
        if rank == 0: comm.bcast(1)  # <-
        else: comm.recv(source=0)  # <-
        """),
    "a loop that each rank's clock ends": (2, "deadlock", ["Rank 1 has finished"], """
        while MPI.Wtime() < 0.02: comm.Barrier()  # <-
        """),
    "one match of a wildcard": (3, "deadlock",
        ["takes the message of rank 2", "Name the source"], """
        if rank == 0:
            comm.Recv(b)
            comm.Recv(c, 2)  # <-
        else: comm.Send(a, 0)
        """),
    "a sender that depends on another wildcard": (4, "deadlock",
        ["takes the message of rank 2"], """
        if rank == 0: comm.recv(); comm.recv(source=2)  # <-
        if rank == 1: comm.send(1, 0)
        if rank == 2: comm.recv(); comm.send(2, 0)
        if rank == 3: comm.send(3, 2)
        """),
    "one order of Waitany": (3, "deadlock",
        ["Waitany at program.py:11 completes the Irecv from rank 2"], """
        if rank == 0:
            requests = [comm.Irecv(b, 1), comm.Irecv(c, 2)]
            if MPI.Request.Waitany(requests): comm.recv(source=1)  # <-
            MPI.Request.Waitall(requests)
        else: comm.Send(a, 0)
        """),
    "polling in vain": (2, "deadlock", ["polls for what can never come"], """
        request, polls = comm.Irecv(b, left), 0
        while not request.Test(): polls += 1  # <-
        """),
    "a lock that only the later rank holds too long": (3, "deadlock", ["Unlock a window"], """
        win = MPI.Win.Create(b, 8, comm=comm)
        if rank == 0: win.Lock(2), win.Unlock(2), comm.send(0, 1)  # <-
        if rank == 1: comm.recv(source=2), win.Lock(2), comm.recv(source=0), win.Unlock(2)  # <-
        if rank == 2: comm.send(0, 1)
        win.Free()
        """),
    "a poll that gives up": (2, "unmatched-message", ["finds nothing yet"], """
        if rank: comm.send(0, 0)  # <-
        for attempt in range(0 if rank else 30):
            if comm.Iprobe(): comm.recv(); break
            time.sleep(0.1)
        """),
    "a master that may do all the work": (2, "deadlock", ["finds nothing yet"], """
        if rank: comm.sendrecv(0, 0, source=0)  # <-
        tasks = [] if rank else list(range(30))
        while tasks:
            if comm.Iprobe(): comm.recv(), comm.send(tasks.pop(), 1)
            else: tasks.pop()
        """),
    "a freed receive with no message": (1, "unmatched-message", ["freed never gets"], """
        comm.Irecv(b).Free()  # <-
        """),
    "IN_PLACE on one rank": (2, "collective-mismatch", ["Only some ranks"], """
        comm.Alltoall(a if rank else MPI.IN_PLACE, b)  # <-
        """),
    "counts that differ": (2, "collective-mismatch", ["different counts"], """
        comm.Reduce_scatter(a, b[:3], [1, 3] if rank else [3, 1])  # <-
        """),
    "a communicator before its Idup is over": (2, "invalid-argument", ["Idup"], """
        other, request = comm.Idup()
        other.Barrier()  # <-
        """),
    "a wrong tag for nobody": (1, "invalid-argument", ["the tag is ANY_TAG"], """
        comm.send(0, MPI.PROC_NULL, MPI.ANY_TAG)  # <-
        """),
    "a fatal error that is caught": (1, "invalid-argument", ["dest is 1"], """
        comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        try: comm.Send(a, size)  # <-
        except MPI.Exception: pass
        """),
    "a file for each rank": (2, "invalid-argument", ["different files"], """
        MPI.File.Open(comm, f"{__file__}.{rank}", MPI.MODE_CREATE | MPI.MODE_WRONLY)  # <-
        """),
    "a file that must be new": (2, "invalid-argument", ["MODE_EXCL"], """
        MPI.File.Open(comm, __file__, MPI.MODE_CREATE | MPI.MODE_EXCL | MPI.MODE_WRONLY)  # <-
        """),
    "an operator for each step": (1, "resource-leak", ["32 operators"], """
        for _ in range(33): MPI.Op.Create(max)  # <-
        """),
    "a buffer that grows while it is lent": (1, "exception", ["BufferError"], """
        request = comm.Irecv(room := bytearray(8))
        room.extend(bytes(1000))  # <-
        """),
    "writing to the buffer for Bsend": (1, "buffer-race", ["attached for Bsend"], """
        MPI.Attach_buffer(room := np.zeros(100))
        comm.Bsend(a, 0)  # <-
        comm.Recv(room[:4]), MPI.Detach_buffer()
        """),
    "sending first": (3, "needs-buffering", ["once the messages are large"], """
        comm.Send(a, right)  # <-
        comm.Recv(b, left)
        """),
    "a send across a broadcast": (2, "needs-buffering", ["leave a collective before"], """
        if rank: comm.Recv(b, 0)
        comm.Bcast(a)  # <-
        if rank == 0: comm.Ssend(a, 1)
        """),
    "a message too many": (2, "unmatched-message", ["rank 0: send to rank 1 with tag 5"], """
        if rank == 0: comm.send(0, 1, tag=5)  # <-
        """),
    "a Test that may fail": (2, "leaked-request", ["finds nothing yet"], """
        if rank: comm.irecv(source=0).test()  # <-
        else: comm.send(0, 1)
        """),
    "two collectives": (3, "collective-mismatch",
        ["rank 0: Barrier", "bcast with rank 0 as root"], """
        comm.bcast(0) if rank else comm.Barrier()  # <-
        """),
    "two roots": (2, "collective-mismatch",
        ["different roots"], "comm.Reduce(a, b, root=rank)  # <-"),
    "two operators": (2, "collective-mismatch",
        ["with MAX"], "comm.allreduce(1, [MPI.SUM, MPI.MAX][rank])  # <-"),
    "a broadcast that only the root calls": (3, "collective-mismatch",
        ["never called by ranks 1-2"], """
        if rank == 0: comm.Bcast(a)  # <-
        """),
    "a long message": (2, "size-mismatch", ["sends 32 bytes of float64", "takes 16 bytes"], """
        comm.Sendrecv(a, right, recvbuf=b[:2], source=left)  # <-
        """),
    "a long object": (2, "size-mismatch", ["Give irecv a larger buffer"], """
        comm.irecv(source=0).wait() if rank else comm.send(np.zeros(5000), 1)  # <-
        """),
    "a source in the place of the buffer": (2, "size-mismatch", ["pass source= by name"], """
        comm.send(0, 0) if rank else comm.recv(1)  # <-
        """),
    "uneven parts": (3, "size-mismatch",
        ["Gatherv"], "comm.Gather(a[: 1 + rank // 2], b[:3])  # <-"),
    "integers into floats": (2, "type-mismatch", ["int64", "float64"], """
        comm.Sendrecv(np.arange(4), right, recvbuf=b, source=left)  # <-
        """),
    "a sum of doubles as MPI.FLOAT": (2, "type-mismatch", ["MPI_FLOAT for an array of float64"], """
        comm.Allreduce([a, MPI.FLOAT], [b, MPI.FLOAT])  # <-
        """),
    "half of an array as MPI.INT": (2, "type-mismatch", ["only a part travels"], """
        mine = [np.zeros(3, int), 1 + 2 * rank, MPI.INT]
        comm.Scatterv([np.arange(4), [1, 3], [0, 1], MPI.INT], mine)  # <-
        """),
    "an array into an object": (2, "type-mismatch",
        ["lower-case"], "comm.recv() if rank else comm.Send(a, 1)  # <-"),
    "writing to a send buffer": (2, "buffer-race", ["changed between the post and the wait"], """
        request = comm.Isend(a, right)  # <-
        a[0] = 7
        comm.Recv(b, left), request.Wait()
        """),
    "a row across a column": (2, "buffer-race", ["same memory"], """
        grid, column = np.zeros((4, 4)), MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
        request = comm.Irecv([grid, 1, column], left)  # <-
        comm.Send(grid[2], right), request.Wait()  # <-
        """),
    "one buffer on both sides": (2, "buffer-race", ["IN_PLACE"], "comm.Allreduce(a, a)  # <-"),
    "a neighbour before the first": (2, "invalid-argument", ["dest is -1", "MPI.PROC_NULL"], """
        comm.Send(a, rank - 1)  # <-
        """),
    "a strided view": (2, "invalid-argument", ["contiguous"], "comm.Bcast(a[::2])  # <-"),
    "a count beyond the buffer": (2, "invalid-argument",
        ["a buffer that has 32"], "comm.Bcast([a, 5, 'd'])  # <-"),
    "counts as floats": (2, "invalid-argument",
        ["//"], "comm.Allgatherv(a[:2], [b, [4 / size] * size])  # <-"),
    "counts with no datatype": (2, "invalid-argument",
        ["datatype]"], "comm.Gatherv(a[:2], [b, [2, 2], [0, 2]])  # <-"),
    "no buffer for Bsend": (2, "invalid-argument", ["Attach_buffer"], "comm.Bsend(a, right)  # <-"),
    "a second start": (2, "invalid-argument", ["running already"], "MPI.Init()  # <-"),
    "a call after the end": (2, "invalid-argument",
        ["finalized"], "MPI.Finalize(); comm.Barrier()  # <-"),
    "an exception": (3, "exception",
        ["rank 1: ZeroDivisionError", "Traceback", "line 9, in <module>"], """
        comm.allreduce(1 / (rank - 1))  # <-
        """),
    "endless recursion": (1, "exception",
        ["RecursionError"], "(f := lambda: f(*[] * comm.Get_rank()))()  # <-"),
    "an abort": (2, "exception", ["Abort(3)"], "comm.Abort(3) if rank else comm.Barrier()  # <-"),
    "a wait that swallows everything": (2, "deadlock", [], """
        while True:
            try: comm.recv(source=left)  # <-
            except BaseException: pass
        """),
}  # fmt: skip

INCOMPLETE = {
    "no model of Intracomm.Create_intercomm": "comm.Create_intercomm(0, comm, 0)",
    "new receive for each poll": """
        requests = []
        while rank == 0: requests.append(comm.irecv(source=1)), requests[-1].test()
        """,
    "new send for each poll": """
        requests = []
        while rank == 0: requests.append(comm.issend(0, 1)), requests[-1].test()
        """,
    "no model of Intracomm.Spawn": """
        try: comm.Spawn("true") if rank else comm.Barrier()
        except BaseException: comm.Barrier()
        """,
    "goes to compiled code": "MPI._addressof(comm)",
    "no model of mpi4py.futures": "import mpi4py.futures",
    "second thread": """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor(1).submit(comm.Barrier).result()
        """,
    "budget of 3 runs": "[comm.recv() for _ in range(3)] if rank == 0 else comm.send(rank, 0)",
    "races with a message": """
        request, sent = comm.Irecv(b, left), comm.Isend(a, right)
        request.Cancel(), request.Wait(), sent.Wait()
        """,
    "did not do the same": """
        sys.verified = getattr(sys, "verified", 0) + 1
        if sys.verified <= size:
            [comm.recv() for _ in range(3)] if rank == 0 else comm.send(rank, 0)
        """,
    "with no active request": "while True: MPI.Request.Testany([MPI.REQUEST_NULL])",
    "have no receive yet": """
        while rank: comm.Send(np.zeros(1000), 0)
        comm.Barrier()
        """,
    "a loop that sends without end": "while rank == 0: comm.Bcast(np.zeros(1000))",
    "Verify a shorter run": "while True: size += 1; comm.Iprobe(tag=size)",
    "this loop sleeps": "while rank == 0: time.sleep(1)",
    "stopped after": "while True: comm.Barrier()",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(process, "_MOST_SLEEPS", 20)
    monkeypatch.setattr(requests, "_MOST_FRUITLESS", 20)
    monkeypatch.setattr(polling, "_POLLS", 1000)
    monkeypatch.setattr(polling, "_ENOUGH_POLLS", 10)
    monkeypatch.setattr(world, "MOST_OPERATIONS", 2000)
    monkeypatch.setattr(world, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(requests, "_MOST_IDLE", 20)
    monkeypatch.setattr(sys, "verified", 0, raising=False)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program(name, tmp_path):
    ranks, runs, body = CORRECT[name]
    report = verify(tmp_path, ranks, body)
    assert report.ok and report.runs == runs, str(report)
    assert "for this input and this number of ranks" in str(report)


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_program(name, tmp_path):
    ranks, kind, phrases, body = FAULTY[name]
    report = verify(tmp_path, ranks, body)
    assert (
        [finding.kind for finding in report.findings] == [kind] and report.complete and not report
    ), str(report)
    assert marked(body) <= {site.line for site in report.findings[0].sites}, str(report)
    assert not [phrase for phrase in phrases if phrase not in str(report)], str(report)


@pytest.mark.parametrize("gap", INCOMPLETE)
def test_what_cannot_be_checked_is_never_called_safe(gap, tmp_path):
    report = verify(tmp_path, 4, INCOMPLETE[gap], runs=3)
    assert not report.complete and not report.ok and not report.findings, str(report)
    assert gap in str(report)


def test_a_loop_that_sends_to_a_finished_rank_is_stopped(tmp_path):
    report = verify(tmp_path, 2, "while rank: comm.send(0, 0)")
    assert kinds(report) == {"unmatched-message"}, str(report)
    assert "goes on sending to a rank that has finished" in str(report)


def test_a_fault_of_mpiads_is_not_the_scripts(tmp_path, monkeypatch):
    monkeypatch.delattr(transfers.ModelTransfer, "release")
    for report in (
        verify(tmp_path, 2, "comm.Barrier()"),
        scripts.verify(Script(__file__), 2, Budget(), getattr),
    ):
        assert not report.findings and not report.complete, str(report)
        assert "mpiad itself has failed" in str(report) and "Traceback" in str(report)


def test_no_rank_outlives_the_run(tmp_path):
    before = set(threading.enumerate())
    verify(tmp_path, 20, "rank % 2 and comm.recv()")
    assert set(threading.enumerate()) <= before


def test_rank_0_reads_the_same_input_in_every_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n2 3\n"))
    body = """
        if rank: assert not sys.stdin.buffer.read(); comm.send(0, 0)
        else: assert (input(), list(sys.stdin)) == ("1", ["2 3\\n"]); comm.recv(), comm.recv()
        """
    report = verify(tmp_path, 3, body)
    assert report.ok and report.runs == 2, str(report)


def test_a_stall_that_takes_a_buffered_send_to_reach(tmp_path):
    body = """
        if rank == 0: comm.Send(a, 1); comm.Send(a, 2)
        if rank == 1: comm.Send(a, 2); comm.Recv(b, 0)
        if rank == 2: comm.Recv(b); comm.Recv(c, 0)
        """
    assert kinds(verify(tmp_path, 3, body)) == {"deadlock"}


def test_each_rank_has_its_own_modules_and_state(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/__init__.py").write_text("from parts.grid import Cell, ranks, visits")
    (tmp_path / "parts/grid.py").write_text(
        "from mpi4py import MPI\nranks, visits = MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.rank),"
        " []\nclass Cell: pass"
    )
    body = """
        import atexit, logging, os, random, parts
        assert parts.ranks == [0, 1, 2]
        parts.visits.append(rank), random.seed(rank), np.random.seed(rank), sys.argv.append(rank)
        os.chdir(sys.path[0] + "/parts" * (rank == 1))
        first = np.random.randn()
        logging.basicConfig(level=10 + rank)
        logging.getLogger("run").addHandler(logging.NullHandler())
        assert type(comm.bcast(parts.Cell())) is parts.Cell
        comm.Barrier()
        assert parts.visits == sys.argv[1:] == [rank]
        assert os.getcwd().endswith("parts") == (rank == 1)
        assert logging.getLogger().level == 10 + rank
        assert len(logging.getLogger("run").handlers) == 1
        assert random.random() == random.Random(rank).random()
        assert [first, np.random.randn()] == list(np.random.RandomState(rank).randn(2))
        atexit.register(comm.Barrier) if rank else comm.Barrier()
        """
    report = verify(tmp_path, 3, body)
    assert report.ok, str(report)
    assert "parts" not in sys.modules


def test_unseeded_numbers_are_the_same_in_every_run(tmp_path, capsys):
    body = (
        "import random; print(random.random(), np.random.rand(), np.random.default_rng().random(),"
        " MPI.Wtime())"
    )
    outputs = []
    for _ in range(2):
        verify(tmp_path, 2, body)
        outputs.append(capsys.readouterr().out.splitlines())
    assert outputs[0] == outputs[1] and outputs[0][0] != outputs[0][1]


def test_files_are_really_written(tmp_path):
    body = """
        file = MPI.File.Open(comm, sys.path[0] + "/data", MPI.MODE_CREATE | MPI.MODE_WRONLY)
        if rank or len(sys.argv) == 1: file.Write_at_all(2 * rank, b"%d," % rank)
        file.Close()
        """
    assert verify(tmp_path, 3, body).ok
    assert (tmp_path / "data").read_text() == "0,1,2,"
    assert kinds(verify(tmp_path, 3, body.replace("== 1", "== 0"))) == {"collective-mismatch"}


def test_a_run_keeps_its_events(tmp_path):
    verify(
        tmp_path,
        2,
        "request = comm.Irecv(b)\ncomm.Send(a, right, 5 + rank)\nrequest.Wait()",
        worlds=(worlds := []),
    )
    sending, waiting, _ = worlds[0].ranks[0].steps
    receive, send = sending.posts
    assert (receive.peer, receive.tag) == (ANY, ANY)
    assert (receive.partner.rank, receive.partner.tag) == (1, 6)
    assert (receive.site.line, waiting.site.line) == (8, 10)
    assert (list(waiting.completed), list(sending.completed)) == ([receive], [send])


def test_a_programs_keyvals_go_with_its_run(tmp_path):
    body = """
        deleted, other = [], comm.Dup()
        keyval = MPI.Comm.Create_keyval(delete_fn=lambda *given: deleted.append(given[-1]))
        other.Set_attr(keyval, rank), MPI.Comm.Free_keyval(keyval), other.Free()
        MPI.Comm.Create_keyval(True)
        assert deleted == [rank]
        """
    before = dict(attributes._mpiads)
    assert verify(tmp_path, 2, body).ok and attributes._mpiads == before


def test_no_made_up_handle_outlives_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "verified", kept := [])
    body = "sys.verified += comm.Irecv(b), comm.Get_group(), MPI.Op.Create(max)"
    assert kinds(verify(tmp_path, 1, body)) == {"leaked-request"}
    assert len(kept) == 3 and not any(kept) and type(kept[2]).__name__ == "Op"


@pytest.mark.parametrize(
    ("numbers", "text"),
    [([3], "rank 3"), ([0, 1, 2, 3, 8], "ranks 0-3, 8"), (range(1, 16, 2), "ranks 1, 3, ..., 15")],
)
def test_ranks_are_folded(numbers, text):
    assert wording.ranks(numbers) == text
