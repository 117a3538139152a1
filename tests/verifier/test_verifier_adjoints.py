"""Programs that use mpiad, on simulated ranks and through `mpiad.verify`."""

import ast
import importlib
import json
import shutil
import struct
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulating
from launching import ENVIRONMENT, ROOT
from mpi4py import MPI
from simulating import kinds, marked, verify
from support import comm, left, line_of, rank, right

import mpiad
from mpiad import cli, ops, rules
from mpiad.capture.dispatch import hooks
from mpiad.rules import point_to_point
from mpiad.verifier.programs.backend import SimulatedBackend

EXCHANGE = """
    import mpiad
    def shifted(x):
        y = np.zeros(4)
        comm.Sendrecv(x, right, rank, y, left)  # <-
        return comm.allreduce((rank + 1) * y.sum())
    assert np.all(mpiad.grad(shifted)(a) == right + 1)
    """


def crossed(x):
    """Two messages on one channel that are waited for out of order, a loop, and collectives."""
    me, size = comm.rank, comm.size
    sends = [ops.isend(x * factor, (me + 1) % size, tag=3) for factor in (1, 10)]
    receives = [ops.irecv(x, (me - 1) % size) for _ in range(2)]
    second, first = ops.waitall(receives[::-1])
    ops.waitall(sends)
    _, y = jax.lax.while_loop(
        lambda state: state[0] < 2,
        lambda state: (state[0] + 1, ops.scan(state[1], MPI.SUM)),
        (0, first),
    )
    rows = ops.alltoall(ops.allgather(second * (me + 1)))
    z = ops.scatter(rows if me == 1 else x, 1) + ops.bcast(y, 2)
    return ops.allreduce(jnp.sum(z * z) * (me + 2), MPI.MAX)


def gradient_of_crossed():
    importlib.import_module("mpiad")
    with jax.enable_x64(True):
        return np.asarray(mpiad.grad(crossed, objective=0)(jnp.arange(2.0) + comm.rank)).tolist()


@pytest.mark.ranks(3)
def test_an_interpreted_adjoint_gives_the_gradient_of_the_native_one():
    real, found = comm.allgather(gradient_of_crossed()), {}
    if rank == 0:
        report = simulating.call(3, lambda: found.update({comm.rank: gradient_of_crossed()}))
        assert report.ok, str(report)
        np.testing.assert_allclose([found[number] for number in range(3)], real, rtol=1e-12)


def test_nested_while_loops_in_a_checkpointed_scan_on_the_model():
    def repeated(count, step, x):
        return jax.lax.while_loop(
            lambda state: state[0] < count, lambda state: (state[0] + 1, step(state[1])), (0, x)
        )[1]

    def fn(x, first=lambda x: ops.allreduce(x[0], MPI.SUM)):
        def shot(_, x):
            return repeated(
                2, lambda x: repeated(2, lambda x: x + jnp.sin(x + first(x)) / 50, x), x
            )

        return jax.lax.fori_loop(0, 16, shot, x).sum()

    def differentiate():
        importlib.import_module("mpiad")
        found.append(mpiad.grad(fn, memory=20_000)(x))

    x, found = jnp.linspace(0, 1, 256), []
    report = simulating.call(1, differentiate)
    assert report.ok, str(report)
    np.testing.assert_allclose(found[0], jax.jacfwd(lambda x: fn(x, lambda x: x[0]))(x), rtol=1e-3)


def test_a_recorded_gradient_and_its_events(tmp_path):
    report = verify(tmp_path, 3, EXCHANGE, worlds=(worlds := []))
    assert report.ok, str(report)
    operations = worlds[0].ranks[1].operations
    (send,) = [op for op in operations.values() if op.sweep == "adjoint" and op.kind == "send"]
    forward = operations[send.reverses]
    assert (send.peer, send.tag, {send.site.line}) == (0, 0, marked(EXCHANGE))
    assert (forward.kind, forward.sweep, forward.partner.rank) == ("receive", "forward", 0)


MIXED = """
    import mpiad
    def mixed(x):
        first, second, total = np.zeros(2), np.zeros(4), np.zeros(4)
        receives = [comm.Irecv(first, MPI.ANY_SOURCE, 3), comm.Irecv(second, left, MPI.ANY_TAG)]
        sends = [comm.Isend(x[:2], right, 3), comm.Isend(10 * x, right, 3)]
        MPI.Request.Waitall([*sends, *receives[::-1]])
        for n in range(100):
            second[n % 4] += 0.04 * x[n % 4]
        comm.Allreduce(second, total)
        weighted = comm.allreduce(first.sum() * (rank + 1))
        return total.sum() + weighted + comm.allreduce(x[3] * rank, MPI.MAX)
    expected = 11 + np.array([right + 1, right + 1, 0, 2 * (rank == 2)])
    np.testing.assert_allclose(mpiad.grad(mixed)(a), expected)
    """


@pytest.mark.tiers
@pytest.mark.parametrize("compiled_ranks", [(), (1,)], ids=["NumPy", "one rank compiles"])
def test_the_model_runs_the_blocks_that_real_ranks_do(
    compiled_ranks, tmp_path, monkeypatch, compilations
):
    monkeypatch.setattr("mpiad.execute.choosing.repays", lambda *_: comm.rank in compiled_ranks)
    report = verify(tmp_path, 3, MIXED)
    assert report.ok, str(report)
    assert compiled_ranks or not compilations


def keeping_any_tag(call):
    point_to_point.isend(
        call.context, call.data_bar(), call.results[1], MPI.ANY_TAG, reverses=call.operands[0]
    )


def with_unswapped_tags(call):
    point_to_point.isend(
        call.context, call.data_bar(), call.results[1], call.context.comm.rank, call.operands[0]
    )


@pytest.mark.parametrize(
    ("broken", "kind"), [(keeping_any_tag, "invalid-argument"), (with_unswapped_tags, "deadlock")]
)
def test_a_broken_rule_is_reported_in_the_adjoint(broken, kind, tmp_path, monkeypatch):
    (rule,) = [rule for rule in rules.RULES.values() if rule.name == "wait_recv"]
    monkeypatch.setattr(rule, "adjoint", broken)
    monkeypatch.setattr("mpiad.execute.choosing.repays", lambda *_: True)
    # No other test may find these.
    monkeypatch.setattr(SimulatedBackend, "_kept", {})
    (finding,) = verify(tmp_path, 3, EXCHANGE).findings
    assert (finding.kind, finding.sweep) == (kind, "adjoint")
    assert {site.line for site in finding.sites} == marked(EXCHANGE)
    assert "reverses program.py:12:  comm.Sendrecv(x, right" in finding.message


def test_a_jitted_program_that_sends_first(tmp_path):
    body = """
        import jax
        from mpiad import ops
        @jax.jit
        def step(x):
            ops.send(x, right)  # <-
            return ops.recv(x, left)
        assert step(1.0 * rank) == left
        """
    (finding,) = verify(tmp_path, 2, body).findings
    assert finding.kind == "needs-buffering" and {site.line for site in finding.sites} == marked(
        body
    )


def test_an_import_that_a_rank_leaves_out(tmp_path):
    assert kinds(verify(tmp_path, 2, "if rank: import mpiad")) == {"deadlock"}
    assert kinds(verify(tmp_path, 2, "from mpiad import ops\nops.send(1.0, size)")) == {
        "invalid-argument"
    }


def test_every_global_of_mpiads_is_each_ranks_own():
    """A new one should be a `PerRank`. Those that are listed here are never set on the model."""
    declared = {
        name
        for path in (ROOT / "mpiad").rglob("*.py")
        if "    global " in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Global)
        for name in node.names
    }
    never_set = "_ranks_on_node", "_is_recording"
    of_the_collector = "_least_resident", "_catch_ups", "_last_look"  # The ranks share that too.
    assert declared == {*hooks.PER_RANK, *never_set, *of_the_collector}


# The command


def command(*words, cwd):
    line, environment = [sys.executable, "-m", "mpiad", *words], ENVIRONMENT | {"PATH": ""}
    return subprocess.run(
        line, capture_output=True, text=True, timeout=200, env=environment, cwd=cwd
    )


def test_the_command_needs_neither_jax_nor_mpiexec(tmp_path):
    body = """
        from mpi4py.util import pkl5
        print("hello", sys.argv[1:], pkl5.Intracomm(comm).allgather(rank), "jax" in sys.modules)
        comm.Recv(b, left)
        """
    script = simulating.write(tmp_path, body)
    done = command("verify", script, "-n", "2", "--json", "--", "x", cwd=ROOT)
    result = json.loads(done.stdout)
    assert done.returncode == 1 and result["complete"]
    assert done.stderr.count("hello ['x'] [0, 1] False") == 2
    site = {"rank": 0, "file": str(script), "line": 11, "call": "Recv"}
    assert result["findings"][0]["sites"][0] == site


def test_files_with_the_names_of_standard_modules_are_the_scripts_alone(tmp_path):
    for name in ("statistics", "queue", "random", "fractions"):
        (tmp_path / f"{name}.py").write_text("calls = []\ndef square(x):\n    return x * x")
    body = """
        import queue, random
        from statistics import calls, square
        calls.append(rank), comm.Barrier()
        assert calls == [rank]
        x = 2.0
        J = comm.allreduce(square(queue.square(random.square(x))))
        """
    script = simulating.write(tmp_path, body)
    done = command("verify", script, "-n", "2", "--of", "J", "--wrt", "x", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("body", "options", "status", "text"),
    [
        ("comm.Barrier()", [], 0, "No finding on 3 ranks"),
        (
            "print('once')\nrank or (comm.recv(), comm.recv())\nrank and comm.send(0, 0)",
            [],
            0,
            "once\n" * 3 + "No finding",
        ),
        (
            "rank or (comm.recv(), comm.recv())\nrank and comm.send(0, 0)",
            ["--runs", "1"],
            3,
            "incomplete",
        ),
        (
            "x = 2.0\nJ = comm.allreduce(x * x)\nMPI.Finalize()",
            ["--of", "J", "--wrt", "x"],
            0,
            "No finding",
        ),
        ("x = 2.0\nJ = x * rank", ["--of", "J", "--wrt", "x"], 1, "--objective sum"),
        ("x = 2.0\nif size > 5: J = x", ["--of", "J", "--wrt", "x"], 2, "No rank has a J"),
        ("J = 1", ["--of", "J"], 2, "go together"),
    ],
)
def test_the_commands_status(body, options, status, text, tmp_path, capfd):
    assert (
        cli.main(["verify", str(simulating.write(tmp_path, body)), "-n", "3", *options]) == status
    )
    assert text in "".join(capfd.readouterr())


@pytest.mark.parametrize("script", ["halo/heat.py", "cg/poisson.py"])
def test_an_example_has_no_finding(script):
    assert cli.main(["verify", str(ROOT / "examples" / script), "-n", "5", "--", "6"]) == 0


def test_the_halo_examples_adjoint_has_no_finding(tmp_path):
    shutil.copy(ROOT / "examples/halo/heat.py", tmp_path)
    body = "import heat, mpiad\nmpiad.grad(heat.misfit)(heat.two_hot_spots(), heat.positions())"
    assert verify(tmp_path, 2, body).ok


# On live ranks


@pytest.mark.ranks(3)
def test_a_recorded_deadlock_is_a_report_and_not_a_hang():
    def stuck(x):
        comm.Recv(np.zeros(2), left)  # <-
        comm.Send(x, right)

    report = mpiad.verify(stuck, np.ones(2))
    assert not report.ok and report.complete and kinds(report) == {"deadlock"}
    assert [site.rank for site in report.findings[0].sites] == [0, 1, 2]
    assert line_of(stuck).removesuffix("\\b") in str(report)
    assert comm.sendrecv(rank, right, source=left) == left and not comm.Iprobe()


@pytest.mark.ranks(3)
def test_a_recorded_function_with_what_was_made_before():
    ring, ghost, edge, calls = comm.Create_cart([3], [True]), np.zeros(1), np.zeros(1), []
    requests = [ring.Recv_init(ghost, left), ring.Send_init(edge, right)]

    def step(x, label):
        calls.append(ring.Shift(0, 1))
        edge[:] = x
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        if rank:
            comm.send(x[0], 0)
        return label, ghost * (1 if rank else comm.recv() - comm.recv())

    report = mpiad.verify(step, np.ones(1) + rank, "label")
    assert report.ok and calls == [(left, right)] * 2 and ghost == 1 + left, str(report)
    assert not mpiad.verify(step, np.ones(1), "label", runs=1).complete
    for thing in (*requests, ring):
        thing.Free()


@pytest.mark.ranks(3)
def test_a_traced_function_is_only_read():
    def converging(x):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: ops.allreduce(x, MPI.SUM) / 4, x)

    def wrong_tag(x):
        return ops.sendrecv(x, x, left, right, sendtag=1, recvtag=2)

    assert mpiad.verify(crossed, jnp.ones(2)).ok
    assert kinds(mpiad.verify(wrong_tag, jnp.ones(2))) == {"deadlock"}
    report = mpiad.verify(converging, jnp.float32(2))
    assert not report.complete and not report.findings and "unproven" in str(report)


def test_a_verified_gradient_leaves_the_real_ranks_alone():
    alone = MPI.COMM_SELF.Dup()

    def gradient():
        assert mpiad.grad(lambda x: alone.sendrecv(x, 0, source=0), comm=alone)(2.0) == 1

    assert mpiad.verify(gradient, comm=alone).ok
    gradient()
    alone.Free()


def test_what_has_no_adjoint_is_a_gap():
    report = mpiad.verify(lambda x: struct.unpack("d", struct.pack("d", x))[0], 2.0)
    assert not report.findings and "The adjoint could not be checked" in str(report)
    with pytest.raises(mpiad.Error, match="runs must be"):
        mpiad.verify(print, runs=0)
