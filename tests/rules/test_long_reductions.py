"""Reductions whose adjoints need the operands, in memory that does not grow with the ranks."""

import importlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulating
from mpi4py import MPI
from support import assert_gradient, comm, random, rank, score, size

import mpiad
from mpiad import compat, ops, rules, transform
from mpiad.ops import collective_call
from mpiad.transform.analysis.dataflow import equations, largest_array

PAIR = np.dtype([("value", float), ("place", np.intc)], align=True)
COUNTS = [1, 0, 4]


@pytest.fixture
def all_long(monkeypatch):
    monkeypatch.setattr(rules.collectives, "MOST_GATHERED", 0)


def traced(op, is_blocking):
    def fn(x):
        calls = {
            "allreduce": (op,),
            "reduce": (op, 1),
            "scan": (op,),
            "exscan": (op,),
            "reduce_scatter": (COUNTS, op),
        }
        if is_blocking:
            results = [getattr(ops, name)(x, *args) for name, args in calls.items()]
        else:  # The ranks wait in different orders, and rank 0 is done before rank 1 begins to.
            requests = [getattr(ops, f"i{name}")(x, *args) for name, args in calls.items()]
            results = [ops.recv(x, 0 if MPI.COMM_WORLD.rank == 1 else MPI.PROC_NULL)]
            results += ops.waitall(requests[:: -1 if MPI.COMM_WORLD.rank else 1])
            ops.send(results[1], 1 if MPI.COMM_WORLD.rank == 0 else MPI.PROC_NULL)
        y = jnp.concatenate(results)
        return ops.allreduce(jnp.sin(y + 1) @ jnp.cos(jnp.arange(len(y)) + rank), MPI.SUM)

    return jax.jit(fn)


def special():
    """With a tie, one zero, and two zeros."""
    x = random(5)
    x[1:4] = 0.0 if rank else 1.0, 0.0 if rank == 1 else 1.0, 2.0 if rank else 0.5
    return x


@pytest.mark.ranks(3)
@pytest.mark.sanitized
@pytest.mark.parametrize("is_blocking", [True, False])
@pytest.mark.parametrize("op", ["SUM", "PROD", "MAX"])
def test_long_traced_calls_agree_with_short_ones(op, is_blocking, monkeypatch):
    def derivatives():
        fn, x, v = traced(getattr(MPI, op), is_blocking), jnp.asarray(special()), random(5, seed=1)
        found = [mpiad.grad(fn)(x)]
        return found + list(mpiad.hvp(fn, (x,), (v,)) if op == "PROD" else ())

    with jax.enable_x64(True):
        short = derivatives()
        monkeypatch.setattr(rules.collectives, "MOST_GATHERED", 0)
        np.testing.assert_allclose(derivatives(), short, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("is_blocking", [True, False])
@pytest.mark.parametrize(("name", "op"), [("allreduce", MPI.MAX), ("scan", MPI.SUM)])
def test_the_largest_array_does_not_grow_with_the_ranks(name, op, is_blocking, monkeypatch):
    def largest(ranks):
        context = rules.Context(rules.Communicator(0, 1, tuple(range(ranks))), None)
        monkeypatch.setattr(collective_call, "context_of", lambda comm: context)

        def fn(x):
            if is_blocking:
                return getattr(ops, name)(x, op)
            return ops.wait(getattr(ops, f"i{name}")(x, op))

        program, _ = compat.trace(fn, jax.ShapeDtypeStruct((1 << 16,), np.float32))
        gradient, shapes = transform.Adjoint(program, [True], [True]).joined()
        return max(map(largest_array, equations(compat.trace(gradient, *shapes)[0])))

    assert largest(4) == largest(64) <= 2 << 16


@pytest.mark.ranks(3)
def test_ranks_that_disagree_on_a_long_reduction_get_an_error(all_long):
    def fn(x):
        return ops.allreduce(x, MPI.MAX if rank else MPI.MIN).sum()

    with pytest.raises(mpiad.Error, match="disagree"):
        mpiad.grad(fn)(jnp.ones(4))


def hypotenuse(first, second, datatype):
    a, b = np.frombuffer(first), np.frombuffer(second)
    b[:] = np.hypot(a, b)


def on_buffers(x, op, is_blocking, datatype=MPI.DOUBLE):
    every, rooted, upto, before = np.zeros((4, len(x)), x.dtype)
    mine = np.zeros(COUNTS[rank], x.dtype)
    calls = {
        "Allreduce": (every, op),
        "Reduce": (rooted, op, 1),
        "Scan": (upto, op),
        "Exscan": (before, op),
        "Reduce_scatter": (mine, COUNTS, op),
    }
    requests = []
    for name, (y, *args) in calls.items():
        method = getattr(comm, name if is_blocking else f"I{name.lower()}")
        requests.append(method([x, datatype], [y, datatype], *args))
    for request in () if is_blocking else requests[:: -1 if rank else 1]:
        request.Wait()
    return every, rooted, upto, before[: len(x) if rank else 0], mine


def recorded(op, is_blocking):
    def fn(x):
        if op == "MINLOC":
            pairs = np.zeros(len(x), PAIR)
            pairs["value"], pairs["place"] = x, size - rank
            results = on_buffers(pairs, MPI.MINLOC, is_blocking, MPI.DOUBLE_INT)
            return score(*[y["value"] * y["place"] for y in results])
        own = MPI.Op.Create(hypotenuse)
        results = on_buffers(x, getattr(MPI, op, own), is_blocking)
        own.Free()
        return score(*results)

    return fn


@pytest.mark.ranks(3)
@pytest.mark.on_each_mpi
@pytest.mark.parametrize("is_blocking", [True, False])
@pytest.mark.parametrize("op", ["MAX", "PROD", "MINLOC", "own"])
def test_long_recorded_calls(op, is_blocking, all_long, monkeypatch):
    monkeypatch.setattr(rules.Collective, "gathering", None)
    assert_gradient(recorded(op, is_blocking), special() if op == "PROD" else random(5))


@pytest.mark.ranks(3, 4)
def test_long_objects_are_combined_on_their_way(all_long):
    def fn(x):
        matrix = x.reshape(2, 2)
        results = comm.reduce(matrix, np.matmul, 1), comm.exscan(matrix, np.matmul)
        results += comm.allreduce(matrix, np.matmul), comm.scan(matrix, np.matmul)
        least, owner = comm.allreduce((x[0], rank), MPI.MINLOC)
        return score(*[y for y in results if y is not None], least * (1 + owner))

    assert_gradient(fn, random(4))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_blocking", [True, False])
def test_long_calls_are_printed(is_blocking, all_long, tmp_path):
    fn, x = traced(MPI.PROD, is_blocking), jnp.asarray(special(), np.float32)
    source = mpiad.adjoint_source(fn, x)
    source.save(path := tmp_path / f"adjoint_{rank}.py")
    _, gradient = runpy.run_path(str(path))["value_and_grad"](np.asarray(x))
    np.testing.assert_allclose(gradient, mpiad.grad(fn)(x), rtol=1e-4, atol=1e-5)
    assert ("lltoall" in path.read_text()) == is_blocking


@pytest.mark.parametrize("is_blocking", [True, False])
def test_the_verifier_runs_long_calls(is_blocking, all_long):
    def fn(x):
        y = ops.scan(x, MPI.PROD) if is_blocking else ops.wait(ops.iscan(x, MPI.PROD))
        return ops.allreduce(y.sum(), MPI.SUM)

    found = {}

    def run():
        importlib.import_module("mpiad")
        me = MPI.COMM_WORLD.rank
        found[me] = mpiad.grad(fn)(jnp.full(2, 2.0 + me)).tolist()

    assert not simulating.call(3, run).findings
    assert found == {0: [16, 16], 1: [10, 10], 2: [6, 6]}


@pytest.mark.parametrize("is_blocking", [True, False])
def test_the_verifier_runs_the_users_operator(is_blocking, all_long):
    def fn(x):
        world, op, y = MPI.COMM_WORLD, MPI.Op.Create(hypotenuse), np.zeros(2)
        world.Allreduce(x, y, op) if is_blocking else world.Iallreduce(x, y, op).Wait()
        op.Free()
        return y.sum()

    found = {}

    def run():
        importlib.import_module("mpiad")
        me = MPI.COMM_WORLD.rank
        found[me] = mpiad.grad(fn, objective=0)(np.full(2, (2.0, 3.0, 6.0)[me]))[0]

    report = simulating.call(3, run)
    assert report.ok, str(report)
    assert found == pytest.approx({0: 2 / 7, 1: 3 / 7, 2: 6 / 7})
