"""mpiad.ops, run forward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import above, below, comm, left, line_of, rank, right, size

import mpiad
from mpiad import ops, rules
from mpiad.ops import arguments
from mpiad.runtime import failure

both_ways = pytest.mark.parametrize("run", [lambda fn: fn, jax.jit], ids=["eager", "jit"])


@pytest.mark.ranks(1, 3)
@both_ways
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64, jnp.int8, jnp.bfloat16, jnp.bool_])
def test_ring(run, dtype):
    def data(owner):
        return (jnp.arange(6).reshape(2, 3).T % (owner + 2)).astype(dtype)

    def shift(x):
        nothing, got = ops.waitall([ops.isend(x, right, tag=3), ops.irecv(jnp.zeros_like(x), left)])
        assert nothing is None
        ops.barrier()
        return got

    got = run(shift)(data(rank))
    assert got.dtype == dtype
    assert (got == data(left)).all()


@pytest.mark.ranks(3)
@both_ways
def test_short_messages_proc_null_and_status(run):
    status = MPI.Status()
    got = run(lambda x: ops.sendrecv(x, -jnp.ones(3), below, above, sendtag=rank, status=status))(
        jnp.full(2, 1.0 * rank)
    )
    jax.effects_barrier()
    assert got.tolist() == ([rank - 1, rank - 1, -1] if rank else [-1, -1, -1])
    assert (status.source, status.Get_count(MPI.FLOAT)) == (below, 2 if rank else 0)
    assert status.tag == rank - 1 or rank == 0


@pytest.mark.ranks(3)
@both_ways
def test_allreduce(run):
    def reduced(x):
        others = (
            ops.allreduce(x.astype(int), MPI.PROD),
            ops.allreduce(x.astype(jnp.bfloat16), MPI.MAX),
        )
        return ops.allreduce(x, MPI.SUM), *others, ops.allreduce(x > 1, MPI.LAND)

    assert [result.item() for result in run(reduced)(jnp.array(1.0 + rank))] == [6, 6, 3, False]


@pytest.mark.ranks(2)
def test_independent_calls_keep_their_order_with_traced_peers():
    @jax.jit
    def program(x, peer):
        if rank == 0:
            ops.send((x @ x @ x)[0, 0], peer)
            ops.send(1.0, peer)
            return None
        return ops.recv(0.0, peer), ops.recv(0.0, peer)

    got = program(jnp.ones((200, 200)), 1 - rank)
    assert rank == 0 or [number.item() for number in got] == [40_000, 1]
    jax.effects_barrier()


@pytest.mark.ranks(2)
def test_the_default_communicator_is_private_and_another_reaches_mpi4py():
    plain = np.zeros(1, np.float32)
    request = comm.Irecv(plain, left)
    assert ops.sendrecv(1.0 + rank, 0.0, left, right) == 1 + left
    ops.send(jnp.full(1, 7.0), right, comm=comm)
    request.Wait()
    assert plain[0] == 7


@pytest.mark.ranks(2)
def test_test_iprobe_and_cancel():
    request = ops.irecv(-1.0, left, tag=1)
    assert not ops.test(request)
    assert not ops.iprobe(float, left)[0]
    ops.cancel(request)
    assert ops.wait(request) == -1
    ops.barrier()
    sending = ops.issend(jnp.ones(3), right, tag=4)
    assert not ops.test(sending)
    ops.barrier()
    assert [number.item() for number in ops.probe(float)] == [left, 4, 3]
    assert ops.recv(jnp.zeros(3)).sum() == 3
    ops.wait(sending)


@pytest.mark.sanitized
def test_testing_several_requests():
    requests = [ops.irecv(-1.0, 0, tag=tag) for tag in (0, 1)]
    assert (ops.testany(requests), ops.testall(requests)) == (-1, False)
    ops.send(5.0, 0, tag=1)
    flags, results = ops.waitsome(requests)
    assert (flags.tolist(), results) == ([False, True], [-1, 5])
    ops.send(4.0, 0)
    assert (ops.testany(requests), ops.testall(requests[:1]), ops.testsome(requests).tolist()) == (
        0,
        True,
        [True, False],
    )
    assert ops.wait(requests[0]) == 4


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: ops.send(1.0, size), "dest is 1, but the ranks are 0 to 0"),
        (lambda: ops.send(1.0, MPI.ANY_SOURCE), "dest is"),
        (lambda: ops.send(1.0, 0, tag=MPI.ANY_TAG), "Only a receive"),
        (lambda: ops.recv(1.0, 0.5), "source must be one integer"),
        (lambda: ops.send([1.0], 0), "jnp.asarray"),
        (lambda: ops.send(jax.random.key(0), 0), "key_data"),
        (lambda: ops.wait(None), "Expected a request"),
        (lambda: ops.allreduce(1.0, "sum"), "op must be one of MPI.SUM"),
        (lambda: ops.allreduce(1j, MPI.MAX), "does not apply to complex64"),
        (lambda: ops.bcast(1.0, 1), "root must be"),
        (lambda: ops.scatter(jnp.ones(2), 0), "first axis must have length 1"),
        (lambda: ops.allgatherv(jnp.ones(2), [1, 1]), "a count for each of 1 ranks"),
        (lambda: ops.neighbor_alltoall(jnp.ones(2), comm=comm), "no topology"),
        (lambda: ops.start(ops.send_init(1.0, 0), jnp.ones(2)), r"made for shape \(\)"),
        (lambda: ops.start(None), "ops.send_init"),
        (lambda: ops.alltoallw([1.0], [1]), "one dtype"),
        (lambda: ops.waitany([]), "one or more requests"),
        (lambda: ops.barrier(comm=MPI.COMM_NULL), "COMM_NULL"),
        (lambda: ops.barrier(comm="world"), "intracommunicator"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(
        mpiad.Error, match=rf"(?s)rank 0, test_ops.py:{call.__code__.co_firstlineno}\b.*{text}"
    ):
        call()


@pytest.mark.sanitized
def test_a_second_wait_is_an_error_and_later_calls_still_work():
    def twice():
        sending = ops.isend(2.0, 0)
        assert ops.recv(0.0) == 2
        ops.wait(sending)
        ops.wait(sending)  # <-

    with pytest.raises(mpiad.Error, match=f"rank 0, {line_of(twice)}.*not open"):
        twice()
    assert ops.sendrecv(3.0, 0.0, 0, 0) == 3


@pytest.mark.ranks(2)
def test_a_receive_under_vmap_does_not_take_a_smaller_batch_for_short_members():
    def receive():
        return jax.vmap(lambda x: ops.recv(x, 0))(jnp.ones((3, 3)))  # <-

    if rank == 0:
        jax.vmap(lambda x: ops.send(x, 1))(jnp.ones((2, 3)))
    else:
        with pytest.raises(
            mpiad.Error, match=f"(?s)rank 1, {line_of(receive)}.*length of another batch"
        ):
            receive()


def odd(usual, other):
    return other if rank == 2 else usual


# Every one but the first two moves as many bytes as the other ranks expect.
DISAGREEMENTS = {
    "batch": lambda c: jax.vmap(lambda x: ops.allreduce(x, MPI.SUM, comm=c))(jnp.ones(odd(2, 3))),
    "scatter": lambda c: ops.scatter(jnp.ones((3, 2)), 0, comm=c),
    "batch_and_shape": lambda c: jax.vmap(lambda x: ops.bcast(x, 0, comm=c))(
        jnp.ones(odd((2, 3), (3, 2)))
    ),
    "shape": lambda c: ops.gather(jnp.ones(odd((2, 3), (3, 2))), 1, comm=c),
    "dtype": lambda c: ops.allgather(odd(1.0, 1), comm=c),
    "op": lambda c: ops.allreduce(1.0, odd(MPI.SUM, MPI.MAX), comm=c),
    "counts": lambda c: ops.reduce_scatter(jnp.ones(4), odd([1, 2, 1], [2, 1, 1]), MPI.SUM, comm=c),
    "edges": lambda c: ops.neighbor_alltoallv(jnp.ones(3), [1, 2], odd([1, 2], [2, 1]), comm=c),
    "under_grad": lambda c: mpiad.grad(lambda x: ops.scan(x, MPI.SUM, comm=c).sum(), objective=0)(
        jnp.ones(odd((2, 3), (3, 2)))
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.sanitized
def test_ranks_that_disagree_on_a_collective_all_get_an_error():
    ring = comm.Create_dist_graph_adjacent([left, left], [right, right])
    for call in DISAGREEMENTS.values():
        with pytest.raises(
            mpiad.Error,
            match=rf"rank {rank}, test_ops.py:{call.__code__.co_firstlineno}: .*disagree",
        ):
            call(ring)
    assert ops.allreduce(jnp.ones(odd((), (1, 1))), MPI.SUM, comm=ring) == 3


@pytest.mark.sanitized
def test_a_request_from_outside_cannot_be_waited_for_in_a_gradient():
    request = ops.irecv(0.0, 0)
    ops.send(2.0, 0)
    with pytest.raises(mpiad.Error, match=r"rank 0, test_ops.py:\d+.*posted outside"):
        mpiad.grad(lambda x: x * ops.wait(request))(jnp.ones(()))
    assert ops.wait(request) == 2


@pytest.mark.ranks(3)
def test_an_operator_of_the_users():
    def append_digit(first, second, datatype):
        a, b = (np.frombuffer(buffer, datatype.typechar) for buffer in (first, second))
        b += a * 10 ** np.ceil(np.log10(b + 1)).astype(int)

    @jax.jit
    def every(x):
        rooted = ops.ireduce(x, op, 1)
        batch = jax.vmap(lambda x: ops.allreduce(x, op))(x[:, None])
        scans = ops.scan(x, op), ops.exscan(x, op)
        return batch[:, 0], ops.wait(rooted), *scans, ops.reduce_scatter(x, [1, 0, 1], op)

    def fn(x):
        return ops.allreduce(x, op).sum()  # <-

    op, x = MPI.Op.Create(append_digit), jnp.array([1.0, 4.0]) + rank
    prefixes = [[0, 0], [1, 4], [12, 45], [123, 456]]
    assert [y.tolist() for y in every(x)] == [
        prefixes[3],
        prefixes[3] if rank == 1 else x.tolist(),
        prefixes[rank + 1],
        prefixes[rank],
        [[123], [], [456]][rank],
    ]
    with pytest.raises(mpiad.Error, match=f"(?s){line_of(fn)}.*no derivative"):
        mpiad.grad(fn)(x)
    scaled = mpiad.grad(lambda x: x.sum() * mpiad.constant(fn(x)), objective="sum")
    assert scaled(x).tolist() == [579, 579]
    op.Free()


@pytest.mark.sanitized
@pytest.mark.on_each_mpi
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_buffer_may_have_2_gib(dtype):
    @jax.jit
    def received():
        context = arguments.context_of(None)
        # Only its size is used, so it takes no memory.
        request = rules.irecv(context, jnp.zeros(1 << 30, dtype), 0, 0)
        ops.send(jnp.ones(3, dtype), 0)
        return rules.wait_recv(context, request, jnp.zeros(4, dtype))

    y, _, _, count = received()
    assert (y.tolist(), count) == ([1, 1, 1, 0], 3)


@pytest.mark.sanitized
def test_what_only_the_running_program_can_refuse():
    def huge():
        ops.irecv(jnp.zeros(1 << 31, jnp.uint8), 0)  # <-

    def on_a_freed_communicator():
        ops.barrier(comm=freed)  # <-

    freed = comm.Dup()
    jax.jit(on_a_freed_communicator)()
    freed.Free()
    for fn, text in (
        (huge, "more than MPI can count"),
        (on_a_freed_communicator, "communicator has been freed"),
    ):
        with (
            pytest.raises(mpiad.Error, match=f"rank 0, {line_of(fn)}.*{text}"),
            failure.native_errors(),
        ):
            jax.jit(fn)()
            jax.effects_barrier()
