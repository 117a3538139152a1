"""Whole jobs: how they start, and how they end when something is wrong."""

import os
import re
import textwrap

import launching
import pytest
from mpi4py import MPI

import mpiad
from mpiad.runtime import job, native

PRELUDE = """\
import os, sys, time
import jax, jax.numpy as jnp, numpy as np
from mpi4py import MPI
import mpiad
from mpiad import ops
comm = MPI.COMM_WORLD
rank = comm.rank
"""


@pytest.fixture
def run(tmp_path):
    def run(ranks, body, prelude=PRELUDE, **environment):
        script = tmp_path / "job.py"
        script.write_text(prelude + textwrap.dedent(body).lstrip())
        return launching.run(ranks, script, timeout=90, **environment)

    return run


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (
            """
            def f(x):
                return 1 // 0 if rank else comm.recv()
            mpiad.grad(f)(1.0)
            """,
            "ZeroDivisionError",
        ),
        ("jax.jit(lambda: ops.recv(1.0))().block_until_ready() if rank else {}['key']", "KeyError"),
        ("mpiad.grad(lambda x: sys.exit('no mesh') if rank else comm.recv())(1.0)", "no mesh"),
        (
            (
                "mpiad.grad(jax.jit(lambda x, to: ops.sendrecv(x, x, 0, to)), objective=0)(1.0, 1 +"
                " 6 * rank)"
            ),
            "rank 1, job.py:8: send: there is no rank 7",
        ),
        (
            "jax.jit(lambda x, to: ops.send(x @ x, to))(jnp.ones((900, 900)), 9)",
            "there is no rank 9",
        ),
        ("ops.recv(1.0) if rank else os.kill(os.getpid(), 9)", "(?i)killed|signal 9"),
        (
            """
            try: mpiad.grad(lambda x: 1 // 0 if rank else comm.recv())(1.0)
            except ZeroDivisionError: pass
            """,
            r"rank 0, job.py:8: recv\(\) .*rank 1 has finished",
        ),
        (
            """
            mpiad.runtime.watchdog.PATIENCE_SECONDS = 3
            for _ in range(2):
                try: mpiad.grad(lambda x: comm.allreduce(x * (1 // (1 - rank))))(1.0)
                except ZeroDivisionError: pass
            """,
            (
                r"rank 0, job.py:10: allreduce\(\) .*rank 1 has raised ZeroDivisionError.*raise it"
                r" on all ranks"
            ),
        ),
        (
            """
            mpiad.runtime.watchdog.PATIENCE_SECONDS = 3
            implicit = mpiad.implicit(lambda u, a: u - a)
            solve = implicit(lambda a: comm.allreduce(a * (1 // (1 - rank))))
            for _ in range(2):
                try: mpiad.grad(lambda x: comm.allreduce(solve(x)))(1.0)
                except ZeroDivisionError: pass
            """,
            r"rank 0, job.py:12: .*rank 1 has raised ZeroDivisionError",
        ),
    ],
    ids=[
        "in_a_recording",
        "beside_compiled_code",
        "exit",
        "in_a_handler",
        "in_an_unread_result",
        "killed",
        "caught",
        "goes_on",
        "goes_on_from_a_solver",
    ],
)
def test_an_error_on_one_rank_ends_the_job(run, body, pattern):
    status, output = run(2, body)
    assert status != 0
    assert re.search(pattern, output), output


def test_an_exception_that_all_ranks_catch_does_not_end_a_later_wait(run):
    body = """
        mpiad.runtime.watchdog.PATIENCE_SECONDS = 0.5
        try: mpiad.grad(lambda x: 1 // 0 if rank else time.sleep(3))(1.0)
        except (ZeroDivisionError, mpiad.Error): pass
        slow = lambda x: time.sleep(2 * rank) or comm.allreduce(x * x)
        print(f"<{mpiad.grad(slow)(1.0 + rank)}>")
        """
    status, output = run(2, body)
    assert status == 0 and "<2.0>" in output and "<4.0>" in output, output


def test_long_waits_name_their_calls_and_a_timeout_ends_them(run):
    body = """
        from mpiad.runtime import waiting
        waiting.REPORT_AFTER_SECONDS, os.environ["MPIAD_TIMEOUT"], alone = 0.1, "0.7", MPI.COMM_SELF
        def attempt(call):
            try: call()
            except mpiad.Error as error: print(error, flush=True)
        if rank:
            attempt(lambda: ops.recv(1.0, 0, tag=4))
            attempt(lambda: ops.probe(float, 0, tag=5))
            attempt(lambda: ops.waitany([ops.irecv(1.0, tag=6)]))
            lonely = mpiad.grad(lambda x: ops.recv(x, 0, tag=7, comm=alone), comm=alone)
            attempt(lambda: lonely(jnp.ones(1)))
            attempt(lambda: mpiad.grad(abs)(1.0))
            def f(x):
                request = comm.Irecv(x, 0, 8)
                MPI.Request.Waitall([request])
            mpiad.grad(f, comm=alone)(np.ones(1))
        time.sleep(80)
        """
    status, output = run(2, body)
    assert status != 0
    for call in (
        "14: receive from rank 0 with tag 4",
        "15: probe from rank 0 with tag 5",
        "16: waitany [rank 1, job.py:16: receive from ANY_SOURCE with tag 6]",
        "17: receive from rank 0 with tag 7 in the forward sweep",
        "22: Waitall() for Irecv(source=0, tag=8) of job.py:21 in the recorded forward sweep",
    ):
        assert f"rank 1, job.py:{call}: still waiting" in output, output
        assert f"rank 1, job.py:{call}: gave up at MPIAD_TIMEOUT" in output, output
    assert re.search(
        r"(?s)rank 1, job.py:19: still waiting.*rank 1, job.py:19\n.*did not reach", output
    ), output


def test_a_wait_for_a_rank_that_has_finished_is_an_error_and_no_other_wait_is(run):
    body = """
        from mpiad.runtime import waiting
        waiting.REPORT_AFTER_SECONDS, pair = 0.3, comm.Split(rank // 2)
        def attempt(call):
            try: sys.stdout.write(f"<{rank} got {call()}>\\n")
            except mpiad.Error as error: sys.stdout.write(f"{error}\\n")
            sys.stdout.flush()
        def late(x):
            time.sleep(3 * rank)
            while not rank and not pair.Iprobe(): pass
            return pair.allreduce(x * pair.sendrecv(x, 1 - rank))
        if rank == 2:  # It does its part in a collective, and is outside the gradient's comm.
            ops.send(7.0, 0), ops.iallreduce(1.0, MPI.SUM)
            sys.exit()
        attempt(lambda: mpiad.grad(late, comm=pair)(2.0 + rank))
        time.sleep(2.5 * rank)
        attempt(lambda: ops.allreduce(1.0, MPI.SUM))
        if rank:
            attempt(lambda: ops.barrier())
            request = ops.irecv(0.0, 0)
            while not ops.test(request): pass
        else:
            attempt(lambda: ops.recv(0.0, 2))
            attempt(lambda: ops.recv(0.0, 2))
            ops.send(1.0, 1)
        pair.Barrier()
        mpiad.grad(abs)(1.0)
        """
    status, output = run(3, body)
    assert status != 0
    for text in (
        *("<0 got 6.0>", "<1 got 4.0>", "<0 got 3.0>", "<1 got 3.0>", "<0 got 7.0>"),
        "rank 0, job.py:16: Iprobe() in the recorded forward sweep: still polling",
        "rank 1, job.py:25: barrier: rank 2 has finished",
        (
            "rank 1, job.py:27: test [rank 1, job.py:26: receive from rank 0 with ANY_TAG]: still"
            " polling"
        ),
        "rank 0, job.py:30: receive from rank 2 with ANY_TAG: rank 2 has finished",
    ):
        assert text in output, output
    assert re.search(r"(?s)job.py:33\n.*Rank 2 has finished.*replicated=", output), output


def test_ctrl_c_ends_a_wait_in_compiled_code_and_one_under_recording(run):
    body = """
        import signal, threading
        def press_soon(): threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        def ring(x, tag): return ops.sendrecv(x, x, 0, 0, recvtag=tag)
        gradient = mpiad.grad(ring)
        gradient(jnp.ones(1), jnp.int32(0))
        try:
            press_soon()
            gradient(jnp.ones(1), jnp.int32(1))
        except KeyboardInterrupt:
            print("goes on with", ops.allreduce(2, MPI.SUM), flush=True)
        def f(x):
            press_soon()
            return comm.recv(tag=3)
        mpiad.grad(f)(1.0)
        """
    status, output = run(1, body)
    assert status != 0
    assert re.search(
        r"(?s)goes on with 2.*job.py:20: recv\(tag=3\) in the recorded .*: interrupted", output
    ), output


def test_ctrl_c_before_a_wait_on_an_array_tape_ends_that_wait(run):
    body = """
        import signal
        from mpiad.execute import choosing
        from mpiad.execute.arrays.tape import _Plan
        choosing.gain_by_joining, choosing.repays_joining = lambda _: (1, 0), lambda *_: True
        def f(x):
            for _ in range(100 * rank):
                x = np.sin(x)
            return comm.allreduce(x @ x)
        x, gradient, pids = np.ones(40_000) + rank, mpiad.grad(f), comm.allgather(os.getpid())
        expected, _, sweep = gradient(x), gradient(x), _Plan._run
        def pressed(*args, **options):
            comm.Barrier()
            if rank == 0:  # It leaves while rank 1 is still computing.
                time.sleep(0.005)
                os.kill(pids[1], signal.SIGINT)
                raise KeyboardInterrupt
            sweep(*args, **options)
        _Plan._run = pressed
        try:
            gradient(x)
        except KeyboardInterrupt:
            _Plan._run = sweep
            print("goes on:", np.allclose(gradient(x), expected), flush=True)
        """
    status, output = run(2, body)
    assert status == 0, output
    assert output.count("True") == 2, output


def test_ranks_share_the_cores_and_finalize_waits_for_work_in_flight(run):
    body = """
        print(f"<{os.environ['PJRT_NPROC']}>")
        jax.jit(lambda x: ops.allreduce(x @ x @ x, MPI.SUM))(jnp.ones((800, 800)))
        MPI.Finalize()
        """
    status, output = run(2, body)
    assert status == 0, output
    assert 2 <= sum(map(int, re.findall(r"<(\d+)>", output))) <= max(2, os.cpu_count())


@pytest.mark.parametrize(
    ("environment", "text"),
    [
        ({"PMI_SIZE": "4"}, "belongs to another MPI"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "belongs to another MPI"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "srun --mpi=list"),
    ],
)
def test_a_launcher_that_leaves_each_rank_alone(environment, text, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(mpiad.Error, match=f"(?s)started 4 ranks.*{text}"):
        job._check_launcher()


def test_too_low_a_thread_level(monkeypatch):
    monkeypatch.setattr(MPI, "Query_thread", lambda: MPI.THREAD_FUNNELED)
    with pytest.raises(mpiad.Error, match=r"needs MPI\.THREAD_MULTIPLE"):
        native._start.__wrapped__()


def test_with_no_mpi_the_error_says_what_to_install(run):
    status, output = run(1, "import mpiad", prelude="", MPI4PY_LIBMPI="libnowhere.so")
    assert status != 0
    assert re.search(r"(?s)mpiad\.Error.*pip install mpich", output), output
