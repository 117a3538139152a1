"""mpi4py's collectives in recorded programs."""

import threading

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, rank, right, score, size

import mpiad

last = size - 1


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", ["SUM", "PROD", "MAX", "MIN"])
def test_reductions_of_buffers_and_floats(name):
    op = getattr(MPI, name)

    def reduced(x, s):
        everywhere, at_root, in_place = np.empty(3), np.ones(3), x**2
        comm.Allreduce(x, everywhere, op)
        comm.Reduce(np.sin(x), at_root if rank == last else None, op, last)
        comm.Allreduce(MPI.IN_PLACE, [in_place, MPI.DOUBLE], op=op)
        comm.Reduce(MPI.IN_PLACE if rank == last else x, x, op, root=last)
        return score(
            everywhere,
            at_root,
            in_place,
            x,
            comm.allreduce(s, op),
            comm.reduce(s**2, op, last) or 0.0,
        )

    assert_gradient(reduced, random(3), random())


@pytest.mark.ranks(3)
def test_a_tie_counts_once_and_a_zero_factor_has_a_gradient():
    shares = comm.allgather(mpiad.grad(lambda s: comm.allreduce(s, MPI.MAX), replicated=())(2.0))
    assert sorted(shares) == [0, 0, 1]
    assert (
        mpiad.grad(lambda s: comm.allreduce(s, MPI.PROD))([2.0, 0.0, 5.0][rank]) == [0, 10, 0][rank]
    )


@pytest.mark.ranks(3)
def test_ranks_may_contribute_passive_numbers_of_other_types():
    def mixed(x):
        mine = [0, x, 2.5][rank]
        at_root = comm.reduce(mine, root=2)
        return score(comm.allreduce(mine), x if at_root is None else at_root)

    assert_gradient(mixed, random(2, 2))


@pytest.mark.ranks(1, 3)
def test_broadcasts():
    def shared(x, s):
        comm.Bcast(x, root=last)
        settings = comm.bcast(
            {"steps": 2, "dt": 0.5, "k": s, "mesh": np.ones(3)} if rank == 0 else None
        )
        return score(x * settings["k"] * np.i0(settings["mesh"]) * settings["dt"])

    assert_gradient(shared, random(3), random())


class Nonblocking:
    """A communicator whose collectives are their nonblocking forms and a wait."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return lambda *args, **kwargs: getattr(self.inner, f"I{name.lower()}")(
            *args, **kwargs
        ).Wait()


def plain_forms(c, x):
    whole, part, everything, swapped = (
        np.zeros((size, 6)),
        np.zeros(2),
        np.zeros((size, 6)),
        np.zeros(6),
    )
    c.Gather(x, whole if rank == last else None, root=last)
    c.Scatter(x**2 if rank == 1 else None, [part, MPI.DOUBLE], 1)
    c.Allgather(sendbuf=np.sin(x), recvbuf=[everything, 6, "d"])
    c.Alltoall(x, swapped)
    return whole, part, everything, swapped


def in_place_forms(c, x):
    whole, everything, part = np.outer([1.0, 2, 3], x), np.outer([4.0, 5, 6], x), x[:2] ** 2
    c.Gather(MPI.IN_PLACE if rank == last else x, whole, root=last)
    c.Allgather(None, everything)
    c.Scatter(x, MPI.IN_PLACE if rank == 1 else part, 1)
    c.Alltoall(MPI.IN_PLACE, x)
    c.Scan(MPI.IN_PLACE, x, MPI.PROD)
    return whole, everything, part, x


def vector_forms(c, x):
    counts, starts = [2, 0, 1], [4, 0, 1]
    whole, everything, mine, swapped = (
        np.cos(x),
        np.sin(x),
        np.zeros(counts[rank]),
        np.ones(3 * counts[rank] + 1),
    )
    c.Gatherv(x[: counts[rank]], [whole, counts, starts, MPI.DOUBLE], root=1)
    c.Allgatherv(x[3 : 3 + counts[rank]], [everything, (counts, starts)])
    c.Scatterv([x, counts] if rank == 0 else None, mine)
    c.Alltoallv([x, (counts, [0, 1, 1])], [swapped, counts[rank]])
    c.Allgatherv(x[: 2 - rank // 2], evenly := np.zeros(5))
    return whole, everything, mine, swapped, evenly


def scattered_reductions(c, x):
    block, share, through, before = np.zeros(2), np.zeros(3 - rank), np.zeros(6), np.ones(6)
    c.Reduce_scatter_block(x, block, MPI.MAX)
    c.Reduce_scatter(x**2, share, [3, 2, 1])
    c.Scan(x, through, MPI.MIN)
    c.Exscan(x, before)
    c.Reduce_scatter(MPI.IN_PLACE, x, [1, 2, 3], MPI.PROD)
    return block, share, through, before if rank else x[0], x[: 1 + rank]


def datatypes(c, x):
    matrix, columns, rows = x.reshape(2, 3), np.zeros((2, 3)), np.zeros((3, 2))
    vector = MPI.DOUBLE.Create_vector(2, 1, 3)
    column = vector.Create_resized(0, 8).Commit()
    picks = [MPI.DOUBLE.Create_indexed([1, 1], [5 - peer, peer]).Commit() for peer in range(size)]
    c.Alltoall([matrix, 1, column], rows)
    c.Gather(x[:2], [columns, 1, column], root=1)
    c.Alltoallw([x, picks], [picked := np.zeros(6), [2] * 3, [32, 0, 16], [MPI.DOUBLE] * 3])
    for datatype in (vector, column, *picks):
        datatype.Free()
    return rows, columns, picked


def other_dtypes(c, x):
    order, z = np.zeros(size, np.int32), np.zeros((size, 6), complex)
    c.Allgather(np.array([last - rank], np.int32), order)
    c.Allgather(x * np.exp(1j * x), z)
    return (z[order],)


FORMS = [plain_forms, in_place_forms, vector_forms, scattered_reductions, datatypes, other_dtypes]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("c", [comm, Nonblocking(comm)], ids=["blocking", "nonblocking"])
@pytest.mark.parametrize("forms", FORMS, ids=lambda forms: forms.__name__)
def test_collectives_on_buffers(forms, c):
    assert_gradient(lambda x: score(*forms(c, x)), random(6))


@pytest.mark.ranks(3)
def test_nonblocking_collectives_waited_for_in_different_orders():
    def fn(x):
        for _ in range(6):
            results = np.zeros((3, 2))
            operands = [x, x**2, np.sin(x)]
            requests = list(map(comm.Iallreduce, operands, results, [MPI.SUM, MPI.MAX, MPI.SUM]))
            for index in np.roll(range(3), rank):
                requests[index].Wait()
            x = x / 2 + [0.01, 0.05, 0.1] @ results
        return score(x)

    assert_gradient(fn, random(2))


@pytest.mark.ranks(1, 2, 3)
def test_neighbourhoods():
    def fn(x):
        grid = comm.Create_cart([size, 1], periods=[True, False])
        graph = comm.Create_dist_graph_adjacent([left] * 3, [right] * 3)
        faces, same, edges, ragged = np.ones((4, 2)), np.ones((4, 8)), np.zeros((3, 2)), np.zeros(5)
        grid.Neighbor_alltoall(x, faces)
        grid.Neighbor_allgather(x, same)
        graph.Ineighbor_alltoall(x[:6], edges).Wait()
        # The counts read the same backwards, which is how MPICH 4.3 pairs them.
        graph.Neighbor_alltoallv([x, ([1, 2, 1], [5, 0, 7])], [ragged, ([1, 2, 1], [3, 0, 4])])
        objects = graph.neighbor_alltoall([x[0], {"a": x**2}, x[1]])
        grid.Free()
        graph.Free()
        return score(faces, same, edges, ragged, objects[0], objects[1]["a"])

    assert_gradient(fn, random(8))


@pytest.mark.ranks(1, 3)
def test_collectives_on_objects():
    def fn(x, s):
        pieces = comm.gather({"x": x, "rank": rank}, root=last)
        joined = pieces and np.concatenate([piece["x"] for piece in pieces])
        mine = comm.scatter(np.cumsum(joined)[:size] if rank == last else None, root=last)
        swapped = comm.alltoall((s * peer, x[:peer]) for peer in range(1, size + 1))
        lists, (best, _) = comm.scan([s, x[0]]), comm.allreduce((s**2, rank), MPI.MAXLOC)
        numbers = [comm.scan(s, MPI.PROD), comm.exscan(s) or 0.0, mine, best, *lists, swapped[0][0]]
        return score(np.array(numbers), np.concatenate(comm.allgather(x)), swapped[-1][1])

    assert_gradient(fn, random(2 + rank), random())


@pytest.mark.ranks(3)
def test_a_sum_over_an_allgather_is_one_shared_value():
    assert mpiad.grad(lambda s: sum(comm.allgather(s**2)))(1.0 + rank) == 2 + 2 * rank


@pytest.mark.ranks(2)
def test_a_nonblocking_reduction_with_an_operator():
    def fn(x):
        op, got = MPI.Op.Create(lambda first, second, datatype: None), np.zeros(2)
        comm.Iallreduce(x, got, op).Wait()
        op.Free()
        return score(got**2)

    assert_gradient(fn, random(2))


class DeviceArray:
    """Stands in for CuPy's: mpi4py reaches its memory through a protocol of its own."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def device_buffer(x):
    comm.Sendrecv(DeviceArray(x), right, recvbuf=(got := np.zeros(2)))  # <-
    return got


def second_thread(x):
    thread = threading.Thread(target=lambda: comm.Allreduce(MPI.IN_PLACE, x))  # <-
    thread.start()
    thread.join()
    return x


REFUSED = {
    device_buffer: "Sendrecv",
    second_thread: "Allreduce",
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("program", REFUSED, ids=lambda program: program.__name__)
def test_what_has_no_derivative_is_refused_on_active_data_and_runs_on_passive(program):
    x = random(2)
    with pytest.raises(
        mpiad.LostDerivative, match=f"{line_of(program)}.*\n.*\n.*{REFUSED[program]}"
    ):
        mpiad.grad(lambda x: score(program(x)))(x)
    assert_gradient(lambda x: score(x * program(np.ones(2))), x)
