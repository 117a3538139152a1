"""Printed adjoints: their results against central differences, their text, and their errors."""

import re
import runpy
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from launching import ROOT
from mpi4py import MPI
from support import above, below, comm, left, line_of, random, rank, right, score, size, weighted

import mpiad
from mpiad import cli, ops
from mpiad.printer.write.merging import Merger
from mpiad.printer.write.writing import Line


@pytest.fixture
def load(tmp_path):
    def load(source):
        source.save(tmp_path / "adjoint.py")
        return runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"]

    return load


def assert_right(function, fn, *args, total=float):
    """`function` is the printed one, with a gradient for each argument."""

    def plain(values):
        result = fn(*(np.copy(value) if np.ndim(value) else value for value in values))
        jax.effects_barrier()
        return total(result)

    value, gradients = function(*args)
    np.testing.assert_allclose(value, plain(args), rtol=1e-12)
    for position, (arg, gradient) in enumerate(zip(args, gradients, strict=True)):
        direction = random(*np.shape(arg), seed=9) - 0.9
        ahead, behind = (
            plain([*args[:position], arg + h * direction, *args[position + 1 :]])
            for h in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(
            comm.allreduce(np.sum(gradient * direction)), (ahead - behind) / 2e-6, rtol=1e-5
        )


def excerpts(page):
    return re.findall(r"(?s)```py\n(.*?)```", (ROOT / page).read_text())


@pytest.mark.ranks(3)
def test_the_halo_example_is_printed_as_the_manual_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/halo")
    monkeypatch.syspath_prepend(tmp_path)
    usage, loop, exchange, _ = excerpts("docs/printing.md")
    names = {"heat": (heat := __import__("heat")), "np": np, "mpiad": mpiad}
    exec(usage, names)
    text, printed = str(names["source"]), names["heat_adjoint"].value_and_grad
    assert all(excerpt in text for excerpt in (loop, exchange, *excerpts("README.md")))
    assert not re.search(r"import (jax|mpiad)|from (jax|mpiad)", text)

    other = random(20, seed=1)  # Not what was measured when it was printed.
    assert_right(
        lambda x: ((both := printed(x, other))[0], both[1:]),
        lambda x: heat.misfit(x, other),
        random(20),
    )
    with pytest.raises(
        ValueError, match=r"On rank 1, initial .* shape \(21,\) in place of \(20,\)"
    ):
        printed(np.zeros(20 + (rank == 1)), other)
    with pytest.raises(ValueError, match="for 3 ranks, not 1"):
        printed(other, other, comm=MPI.COMM_SELF)
    if rank == 0 and (ruff := Path(sys.executable).with_name("ruff")).exists():
        rules = "--config", str(ROOT / "pyproject.toml"), "--line-length=120", "--no-cache"
        assert subprocess.run([ruff, "check", *rules, "heat_adjoint.py"]).returncode == 0


def crossed_and_collective(x, y):
    a, b, most, whole = (
        np.empty(x.size),
        np.empty(x.size),
        np.empty(2),
        np.zeros(size * (size + 1) // 2),
    )
    sends = [comm.Isend(x, right, 5), comm.Isend(x**2, right, 5)]
    first, second = comm.Irecv(a, left), comm.Irecv(b, left)
    second.Wait()
    first.Wait()
    MPI.Request.Waitall(sends)
    for step in range(6):
        comm.Sendrecv_replace(y, below, step, above, step)
        y[1:] *= np.cos(y[:-1])
    requests = [
        comm.Iallreduce(y[:2], most, MPI.MAX),
        comm.Iallgatherv(y[: rank + 1], [whole, range(1, size + 1)]),
    ]
    for request in requests[:: 1 if rank else -1]:
        request.Wait()
    pair = comm.Split(rank % 2, -rank)
    pair.Bcast(y, root=0)
    pair.Free()
    return score(a[:3], 2 * b[:3], most, whole, y)


@pytest.mark.ranks(3)
def test_crossed_messages_are_held_in_the_text(load):
    source = mpiad.adjoint_source(crossed_and_collective, random(20_000), random(3), argnums=(0, 1))
    assert_right(load(source), crossed_and_collective, random(20_000, seed=1), random(3, seed=1))
    for expected in (
        "was held until here",
        "dest=right, tag=5",
        "tag=step",
        "comm_1.Ibcast",
    ):
        assert expected in " ".join(str(source).replace("#", "").split())
    assert "Requests" not in str(source)
    # mpi4py would let a temporary be freed while MPI still reads it.
    operands = re.findall(r"(?m)^[^#\n]*\.Iallreduce\(([^,]+),", str(source))
    assert operands and all(operand.isidentifier() for operand in operands)


def ring(u):
    for _ in range(5):
        comm.Sendrecv(u[-2:-1], right, 1, u[:1], left)
        u[1:] *= np.cos(u[:-1])
    return score(u)


def chain(u):
    got = np.zeros_like(u)
    comm.Sendrecv(u, above, recvbuf=got, source=below)
    return score(got[:3] * u[:3])


def exchange_between_a_post_and_its_wait(u):
    first, second = np.empty_like(u), np.empty_like(u)
    requests = [comm.Irecv(first, left), comm.Isend(u**2, right)]
    comm.Sendrecv(np.sin(u), right, 0, second, left)
    MPI.Request.Waitall(requests)
    return score(first[:3], 3 * second[:3])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("fn", "calls"),
    [(ring, 2), (chain, 2), (exchange_between_a_post_and_its_wait, 0)],
    ids=["ring", "chain", "crossed"],
)
def test_sendrecv_stays_one_call_where_it_can(fn, calls, load):
    source = mpiad.adjoint_source(fn, random(20_000), argnums=(0,))
    assert_right(load(source), fn, random(20_000, seed=1))
    assert len(re.findall(r"(?m)^ *comm\.Sendrecv\(", str(source))) == calls


@pytest.mark.ranks(3)
def test_an_exchange_of_floats_for_integers(load):
    def fn(x):
        sent, like = (x if sender == 0 else jnp.arange(3) for sender in (rank, left))
        return ops.allreduce(weighted(ops.sendrecv(sent, like, left, right) * x), MPI.SUM)

    with jax.enable_x64():
        assert_right(load(mpiad.adjoint_source(fn, jnp.ones(3), argnums=(0,))), fn, random(3))


def two_shots(speed):
    total = 0
    for source in range(2):
        u = np.sin(speed)
        for _ in range(6):
            u = np.cos(u) * speed
            if rank == source:
                u[0] += 1
        total += np.sum(u)
    return comm.allreduce(total)


@pytest.mark.ranks(3)
def test_the_ranks_share_each_of_several_loops(load):
    source = mpiad.adjoint_source(two_shots, random(3), argnums=(0,))
    assert_right(load(source), two_shots, random(3, seed=1))
    assert str(source).count(" in range(6):") == str(source).count(" in reversed(range(6)):") == 2


def buffered_and_open_across_iterations(x):
    got, inbox = np.empty_like(x), np.empty(3)
    MPI.Attach_buffer(bytearray(x.nbytes + MPI.BSEND_OVERHEAD))
    comm.Bsend(x, right)
    comm.Recv(got, left)
    MPI.Detach_buffer()
    requests = [comm.Isend(got[:3].copy(), right), comm.Irecv(inbox, left)]
    for _ in range(6):
        MPI.Request.Waitall(requests)
        requests = [comm.Isend(np.sin(inbox) * x[:3], right), comm.Irecv(inbox, left)]
    MPI.Request.Waitall(requests)
    return weighted(inbox)


@pytest.mark.ranks(3)
def test_requests_that_only_a_run_can_pair(load):
    fn = buffered_and_open_across_iterations
    source = mpiad.adjoint_source(fn, random(50_000), argnums=(0,), objective="mean")
    assert_right(
        load(source), fn, random(50_000, seed=1), total=lambda own: comm.allreduce(own) / size
    )


@jax.jit
def short_wild_and_repeated(x):
    sends = [ops.isend(x[:2], right, tag=1), ops.isend(x**2, right, tag=1)]
    first, second = ops.irecv(x), ops.irecv(x)
    b, a = ops.wait(second), ops.wait(first)
    ops.waitall(sends)
    x = lax.while_loop(
        lambda x: ops.allreduce(x.sum(), MPI.SUM) > 1, lambda x: 0.7 * jnp.sin(x), a * b + a
    )
    return ops.allreduce(weighted(x), MPI.SUM)


@pytest.mark.ranks(3)
def test_a_traced_program_may_take_another_path(load):
    with jax.enable_x64():
        source = mpiad.adjoint_source(short_wild_and_repeated, jnp.full(3, 0.01), argnums=(0,))
        assert_right(load(source), short_wild_and_repeated, random(3))


@jax.jit
def freed_cancelled_and_whichever_comes_first(x):
    ops.free(ops.isend(x**2, right, tag=1))
    sending = ops.isend(jnp.sin(x), above, tag=1)
    ops.cancel(never := ops.irecv(3 * x, left, tag=2))
    _, first = ops.waitany([ops.irecv(x, left, tag=1)])
    second = ops.recv(x, below, tag=1)
    ops.wait(sending)
    return ops.allreduce(weighted(first * second + ops.wait(never)), MPI.SUM)


@pytest.mark.ranks(3)
def test_requests_that_end_without_a_plain_wait(load):
    fn = freed_cancelled_and_whichever_comes_first
    with jax.enable_x64():
        source = mpiad.adjoint_source(fn, jnp.ones(3), argnums=(0,))
        assert_right(load(source), fn, random(3))
    assert not re.search(r"(?m)^(import|from) mpiad|Generic", str(source))


@pytest.mark.ranks(3)
def test_a_replicated_argument_and_a_result_on_one_rank(load):
    function = load(
        mpiad.adjoint_source(lambda w: comm.reduce((rank + 1) * w**2, root=1), 1.0, replicated=0)
    )
    assert function(3.0) == (6 * 9, 6 * 6)
    with pytest.raises(ValueError, match="w is replicated, but differs"):
        function(1.0 + rank)


def test_arguments_of_every_kind_and_a_branch(load, tmp_path):
    table = random(40)

    def fn(params, data, steps, np_):
        x = params["w"][0] * table + data
        for _ in range(steps):
            x = np.sin(x) * params["b"] if x[0] > 0 else x  # <-
        return np.sum(x)

    given = {"w": (random(40), None), "b": 1.5}, 0.25, 7, object()
    function = load(mpiad.adjoint_source(fn, *given))

    def flat(w, b):
        value, gradient = function({"w": (w, None), "b": b}, 0.5, 7, None)
        return value, (gradient["w"][0], gradient["b"])

    assert_right(flat, lambda w, b: fn({"w": (w,), "b": b}, 0.5, 7, None), random(40, seed=1), 1.25)
    with pytest.raises(ValueError, match=f"{line_of(fn)} decides otherwise"):
        function(given[0], -9.0, *given[2:])
    with pytest.raises(ValueError, match=r"steps .* another value"):
        function(*given[:2], 8, None)
    with pytest.raises(ValueError, match=r"params .* another structure"):
        function({"b": 1.0}, *given[1:])
    np.savez(tmp_path / "adjoint.npz", digest="other")
    with pytest.raises(ValueError, match="belongs to another adjoint"):
        function(*given)


W = np.array([1.0, 2.0, 3.5])


def patched(x):
    safe = jnp.where(x == 0, 1, x)
    return W @ jnp.where(x == 0, 1, (jnp.exp(safe) - 1) / safe)


@pytest.mark.parametrize(
    ("xp", "fn", "expected"),
    [
        (np, lambda x: W @ (np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))), W / 2),
        (np, lambda x: W @ np.sqrt(-x) ** 2, -W),
        (np, lambda x: (x[0] if x[0] > 0 else 0) + np.minimum(x, 0)[0], [1, 0, 0]),
        (np, lambda x: W @ np.maximum(x, 0), W / 2),  # A true kink, where JAX's choice stands.
        (np, lambda x: W @ np.tanh(np.minimum(x, 1) * 1e13), W * 1e13),
        (jnp, lambda x: W @ jnp.where(x != 0, jnp.sin(x), 0), W),
        (jnp, patched, W / 2),
        (jnp, lambda x: W @ ((1 - jnp.cos(1e-3 * x)) / jnp.where(x == 0, 1, 1e-6 * x)), W / 2),
        (jnp, lambda x: W @ ((x - jnp.sin(x)) / jnp.where(x * x > 0, x * x, 1)), W / 6),
        (jnp, lambda x: W @ ((x - jnp.sin(x)) / jnp.where(abs(x) > 0, x * x, 1)), W / 6),
        (jnp, lambda x: W @ ((1 - jnp.cos(x)) / jnp.where(x == 0, 1, x)), W / 2),
        (jnp, lambda x: W @ ((x - jnp.sin(x)) / jnp.where(x == 0, 1, x * x)), W / 6),
    ],
)
def test_kinks_at_other_arguments_and_at_its_own(xp, fn, expected, load):
    with jax.enable_x64():
        for start in (-W, 0 * W):
            gradient = load(mpiad.adjoint_source(fn, xp.asarray(start)))(np.zeros(3))[1]
            np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-9)


def test_a_patch_away_from_zero(load):
    def fn(x):
        return jnp.sum((x - w - jnp.sin(x - w)) / jnp.where(x == w, 1, (x - w) ** 2))

    w = W.astype(np.float32)
    np.testing.assert_allclose(
        load(mpiad.adjoint_source(fn, jnp.ones(3) / 2))(w)[1], 1 / 6, atol=0.01
    )


def test_many_kinks_nearby_are_no_cancellation(load):
    def huber(r):
        return (
            jnp.sum(jnp.where(abs(r) < 1, r * r / 2, abs(r) - 0.5) * (r != 9)) / (1 + r @ r) ** 0.1
        )

    r = jnp.asarray(np.random.default_rng(0).normal(size=20_000), np.float32)
    np.testing.assert_allclose(
        load(mpiad.adjoint_source(huber, r))(np.asarray(r))[1], jax.grad(huber)(r), atol=1e-4
    )


def test_a_guard_beside_a_value_that_is_held_fixed(load):
    def fn(x):
        return jnp.where(x @ x > 1e-10, W.astype(np.float32) @ x, 0) + x @ lax.stop_gradient(x + 1)

    function = load(mpiad.adjoint_source(fn, jnp.ones(3)))
    np.testing.assert_allclose(function(1 + 0 * W)[1], W + 2)
    np.testing.assert_allclose(function(0 * W)[1], W + 1)


def test_tied_branches_that_hold_on_neither_side(load):
    def fn(x):
        total = x[0] if x[0] > 0 else 0  # <-
        total += 2 * x[1] if x[1] >= 0 else 0
        return total + np.minimum(x, 0)[0] * x[2] + abs(x[2])

    function = load(mpiad.adjoint_source(fn, np.array([-1.0, 1.0, 1.0])))
    with pytest.raises(ValueError, match=f"{line_of(fn)} is tied.*other arguments"):
        function(np.array([0.0, 0.0, 1.0]))
    np.testing.assert_allclose(function(np.array([-1e-300, 0.0, 1.0]))[1], [1, 2, 1])


def test_tied_branches_with_no_kink_and_ties_that_stay(load):
    def fn(x):
        return (x[0] if x[0] > 0 else 0) + (2 * x[1] if x[1] >= 0 else 0) + abs(x[2])

    def fixed(x):
        return np.sum(np.maximum(x, 0) + np.minimum(x, 0)) if 0 * x[0] == 0 else x[0]

    np.testing.assert_allclose(
        load(mpiad.adjoint_source(fn, W - 1.5))(np.array([0.0, 0.0, 1.0]))[1], [0, 2, 1]
    )
    np.testing.assert_allclose(load(mpiad.adjoint_source(fixed, W))(0 * W)[1], 1)


@pytest.mark.ranks(3)
def test_a_kink_between_ranks(load):
    def fn(u, params):
        jump = params["scale"] * (comm.sendrecv(u, right, source=left) - u) + params["shifts"][0]
        return comm.allreduce(
            (rank + 1) * np.sum(np.maximum(jump, 0) * 2 - abs(jump) if rank else jump)
        )

    function = load(
        mpiad.adjoint_source(
            fn, random(2), {"scale": 1.0, "shifts": (1.0,)}, argnums=(1, 0), replicated=1
        )
    )
    value, (params_bar, u_bar) = function(np.ones(2), {"scale": 2, "shifts": [0.0]})
    assert (value, params_bar) == (
        0,
        {"scale": pytest.approx(0, abs=1e-8), "shifts": pytest.approx((12,))},
    )
    np.testing.assert_allclose(u_bar, 2 * (right - rank))


@pytest.mark.ranks(2)
def test_a_traced_shortcut_at_other_arguments(load):
    def root(x, start):
        def goes_on(u):
            return ops.allreduce(jnp.sum((u**3 + u - x) ** 2), MPI.SUM) > 1e-14

        def newton(u):
            return u - (u**3 + u - x) / (3 * u**2 + 1)

        return lax.while_loop(goes_on, newton, start).sum()  # <-

    x = np.array([2.0, 10.0])
    with jax.enable_x64():
        function = load(
            mpiad.adjoint_source(root, jnp.asarray(x), jnp.zeros(2), objective="sum", replicated=())
        )
    np.testing.assert_allclose(function(x, np.zeros(2))[1], [1 / 4, 1 / 13], rtol=1e-5)
    with pytest.raises(ValueError, match=f"central differences.*{line_of(root)}"):
        function(x, np.array([1.0, 2.0]))


def test_a_program_with_no_kink_runs_its_sweeps_once():
    source = mpiad.adjoint_source(lambda x: np.sum(x**2) if x[0] > 0 else x[1], W)
    assert "return sweeps(x, comm)" in str(source)


def test_the_attributes_of_a_fixed_object_are_checked(load):
    def fn(x, grid):
        grid.calls += 1
        return x * grid.spacing * grid.weights.sum()

    grid = SimpleNamespace(spacing=0.5, weights=np.arange(4.0), calls=0, comm=comm)
    function = load(mpiad.adjoint_source(fn, 1.0, grid))
    assert function(2.0, grid) == function(2.0, None) == (6, 3)
    grid.weights[0] = 1
    with pytest.raises(ValueError, match=r"grid .* another value"):
        function(2.0, grid)


def test_data_that_a_library_reads_are_fixed(load):
    function = load(mpiad.adjoint_source(lambda x, data: x * zlib.crc32(data), 2.0, np.ones(2)))
    assert function(3.0, np.ones(2)) == (3 * zlib.crc32(np.ones(2)), zlib.crc32(np.ones(2)))
    with pytest.raises(ValueError, match=r"data .* another value"):
        function(3.0, np.zeros(2))


def test_what_cannot_be_printed_is_named():
    def held(x):
        return x * comm.sendrecv(mpiad.constant(x), 0)  # <-

    def called_back(x):
        return x * jax.pure_callback(np.cos, x, lax.stop_gradient(x))  # <-

    with pytest.raises(mpiad.Error, match=f"(?s){line_of(held)}.*cannot print this line"):
        mpiad.adjoint_source(held, 2.0)
    with pytest.raises(
        mpiad.Error, match=f"(?s){line_of(called_back)}.*the operation pure_callback"
    ):
        mpiad.adjoint_source(called_back, jnp.float32(2))


def test_the_command_and_awkward_text(tmp_path, capfd):
    script = tmp_path / 'a"""{0}\\\nraise.py'
    script.write_text(
        'import numpy as np\nrank = 2.0\ncomm = np.ones(3)\nprint("working")\n'
        'if rank > 0:\n    J = np.sum(comm * rank**3) * len("""{1}\n\x0craise\u2028""")  # \\\n',
        encoding="utf-8",
    )
    words = ["adjoint", str(script), "--of", "J", "--wrt", "rank", "--wrt", "comm"]
    assert cli.main([*words, "-o", str(script / "folder")]) == 2
    assert cli.main([*words, "-o", str(tmp_path / "new/folder")]) == 0
    assert "working" in capfd.readouterr().out
    (path,) = tmp_path.glob("new/folder/*_adjoint.py")
    value, (rank_bar, comm_bar) = runpy.run_path(str(path))["value_and_grad"](3.0, np.arange(3.0))
    assert (value, rank_bar, list(comm_bar)) == (11 * 81, 11 * 81, [11 * 27] * 3)


@pytest.mark.parametrize("ranks", [2, 5, 16])
def test_each_rank_runs_its_own_statements_of_a_merged_text(ranks):
    rng = np.random.default_rng(ranks)

    def statements(rank, depth):
        numbers = [0, rank + 1, (rank - 1) % ranks, rank % 3, rng.integers(99), rng.normal()]
        lines = [
            Line(f"comm({name!r}, dest={rng.choice(np.array(numbers, object))})")
            for name in "abcdef"
        ]
        lines.insert(
            3,
            Line(f"for _ in range({1 + rank % 2}):", bodies=[statements(rank, 0)])
            if depth
            else lines[0],
        )
        return [line for line in lines if rng.random() < 0.8]

    def text(lines):
        clauses = (
            pair for line in lines for pair in zip(line.text.split("\n"), line.bodies or [None])
        )
        return "".join(
            f"{head}\n" + ("" if body is None else textwrap.indent(text(body) + "pass\n", " "))
            for head, body in clauses
        )

    def calls(code, rank):
        made = []
        exec(
            code,
            {"rank": rank, "size": ranks, "comm": lambda name, dest: made.append((name, dest))},
        )
        return made

    merger, by_rank = Merger(ranks), [statements(rank, 1) for rank in range(ranks)]
    merged = text(merger.merge(dict(enumerate(by_rank))))
    merged = "".join(f"{name} = {table}\n" for table, name in merger.tables.items()) + merged
    assert [calls(merged, rank) for rank in range(ranks)] == [
        calls(text(own), None) for own in by_rank
    ]
