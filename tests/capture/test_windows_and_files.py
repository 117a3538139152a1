"""Data that reaches another rank without a message: through a window or a file."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import dtlib
from support import (
    assert_gradient,
    assert_replays,
    comm,
    left,
    line_of,
    random,
    rank,
    right,
    score,
    size,
)

import mpiad

pytestmark = pytest.mark.ranks(3)
PARTICLE = np.dtype([("id", np.intc), ("x", float, 2), ("alive", bool), ("m", float)], align=True)


def particles(x):
    return np.array([(1 + rank, x[:2], True, x[0] * x[3]), (7, x[2:], False, 2.0)], PARTICLE)


def halos_by_put(x):
    u = np.concatenate([[0.0], x, [0.0]])
    window = MPI.Win.Create(u, u.itemsize, comm=comm)
    for _ in range(3):
        window.Fence()
        window.Put(u[1:2], left, u.size - 1)
        window.Put(u[-2:-1], right, 0)
        inner = u[2:-2] ** 2  # While the halos travel.
        window.Fence()
        u[1:-1] += 0.3 * (u[2:] * u[:-2] - u[1:-1]) + 0.1 * inner.sum()
    window.Free()
    return score(u)


def halos_by_get_with_corners(x):
    u = np.zeros((4, 4))
    u[1:3, 1:3] = x.reshape(2, 2)
    column = MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
    window = MPI.Win.Create(u, 8, comm=comm)
    window.Fence()
    window.Get(u[0, 1:3], left, 9)
    window.Fence()
    window.Get([u.ravel()[3:], 1, column], right, (1, 1, column))
    window.Fence()
    window.Free()
    column.Free()
    return score(u)


def accumulated(x):
    window = MPI.Win.Allocate(8 * 6, 8, comm=comm)
    total = np.frombuffer(window.tomemory())
    total[:] = np.arange(6) * x[0]
    for step in range(2):
        window.Fence()
        for target in range(size):
            window.Accumulate(np.sin(x + step + target) if rank else np.ones(4), target, rank % 2)
        window.Accumulate(x[:1] ** 2, right, 5, MPI.REPLACE)
        window.Fence()
        x = x * total[1:5] / 4
    for op in (MPI.PROD, MPI.MAX):
        window.Fence()
        window.Accumulate(x[:2] + 1, 1, 2, op)
    window.Fence()
    window.Get(got := np.zeros(6), left)
    window.Fence()
    result = score(total, got)
    window.Free()
    return result


def post_start_complete_wait(x):
    memory = np.zeros(3, complex)
    window, everyone = MPI.Win.Create(memory, 16, comm=comm), comm.Get_group()
    origin, target = everyone.Incl([left]), everyone.Incl([right])
    for _ in range(2):
        window.Post(origin)
        window.Start(target)
        window.Put(x[:2] * (1 + 2j), right, 1)
        window.Complete()
        window.Wait()
        x = x * abs(memory[1]) + memory[2].imag
    for handle in (window, everyone, origin, target):
        handle.Free()
    return score(x)


def through_a_rank_that_makes_no_call(x):
    window, got = MPI.Win.Allocate(32, 8, comm=comm), np.zeros(4)
    if rank == 0:
        window.Lock(1)
        window.Put(x**2, 1)
        window.Unlock(1)
        comm.send("ready", 2)
    elif rank == 2:
        comm.recv(source=0)
        window.Lock(1, MPI.LOCK_SHARED)
        window.Rget(got[:3], 1, 1).Wait()
        got = got * x
        window.Unlock(1)
    window.Free()
    return score(got)


def updated_under_a_lock(x):
    memory, got = np.ones(4), np.zeros(4)
    window = MPI.Win.Create(memory, 8, comm=comm)
    window.Lock(1)
    window.Get(got, 1)
    window.Flush(1)
    window.Put(updated := got * x, 1)
    window.Unlock(1)
    del updated
    comm.Ibarrier().Wait()
    result = score(memory)
    window.Free()
    return result


def fetched_and_added(x):
    memory, old, one = x * 2, np.zeros(3), np.zeros(1)
    window = MPI.Win.Create(memory, 8, comm=comm)
    counter, ticket = MPI.Win.Create(np.zeros(1, int), 8, comm=comm), np.zeros(1, int)
    counter.Lock(0, MPI.LOCK_SHARED)
    counter.Fetch_and_op(np.ones(1, int), ticket, 0)
    counter.Unlock(0)
    window.Lock_all()
    window.Get_accumulate(terms := x[:3] ** 2, old, right)
    window.Fetch_and_op(terms[:1], one, right, 3, MPI.REPLACE)
    window.Unlock_all()
    window.Free()
    counter.Free()
    return score(memory, old, one)


def attached(x):
    window, memory, got = MPI.Win.Create_dynamic(comm=comm), x**2, np.zeros(2)
    window.Attach(memory)
    addresses = comm.allgather(MPI.Get_address(memory))
    window.Fence()
    window.Get(got, right, addresses[right] + 8)
    window.Fence()
    window.Detach(memory)
    window.Free()
    return score(got)


def in_memory_of_mpi(x):
    raw = MPI.Alloc_mem(32)
    window, memory = MPI.Win.Create(raw, 8, comm=comm), np.frombuffer(raw)
    memory[:] = x
    window.Fence()
    window.Accumulate(x, right)
    window.Fence()
    window.Free()
    result = score(x * memory)
    MPI.Free_mem(raw)
    return result


def shared_by_all(x):
    window = MPI.Win.Allocate_shared(8 * 4 * size if rank == 0 else 0, 8, comm=comm)
    field = np.ndarray((size, 4), float, window.Shared_query(0)[0])
    field[rank] = x
    for _ in range(2):
        comm.Barrier()
        new = field[left] * field[right, ::-1] + field[0, 0]
        comm.Barrier()
        field[rank] = new
    comm.Barrier()
    result = score(field)
    window.Free()
    return result


def shared_in_parts(x):
    window = MPI.Win.Allocate_shared(8 * (4 + rank), 8, comm=comm)
    mine, theirs = np.frombuffer(window), np.asarray(window.Shared_query(left)[0]).view(float)
    mine[:] = 1
    window.Fence()
    for n in range(3):
        theirs[n] = theirs[n] + x[n] ** 2
    window.Put(x[3:], right, 3)
    window.Fence()
    result = score(mine * x[0])
    window.Free()
    return result


def shared_under_a_lock(x):
    window = MPI.Win.Allocate_shared(32 if rank == 0 else 0, 8, comm=comm)
    total = np.frombuffer(window.Shared_query(0)[0])
    if rank == 0:
        total[:] = 1
    comm.Barrier()
    window.Lock(0)
    total *= x
    window.Unlock(0)
    comm.Barrier()
    result = score(total)
    window.Free()
    return result


def with_requests(x):
    memory, old = x**2, np.zeros(1)
    window = MPI.Win.Create(memory, 8, comm=comm)
    window.Lock_all()
    requests = [
        window.Rput(x[:1], right, 0),
        window.Raccumulate(x[1:3], right, 1, MPI.PROD),
        window.Rget_accumulate(x[3:], old, left, 3, MPI.MIN),
    ]
    MPI.Request.Waitall(requests)
    window.Unlock_all()
    window.Free()
    return score(memory, old)


def records_in_a_window(x):
    datatype = dtlib.from_numpy_dtype(PARTICLE).Commit()
    mine, memory, got = particles(x), np.zeros(3, PARTICLE), np.zeros(2, PARTICLE)
    window = MPI.Win.Create(memory, PARTICLE.itemsize, comm=comm)
    window.Fence()
    window.Put([mine, datatype], right, 1)
    window.Fence()
    window.Get([got, datatype], right)
    window.Fence()
    window.Free()
    datatype.Free()
    return score(memory["x"], memory["m"] * memory["id"], got["x"], got["m"])


@pytest.mark.on_each_mpi
@pytest.mark.parametrize(
    "fn",
    [
        halos_by_put,
        halos_by_get_with_corners,
        accumulated,
        post_start_complete_wait,
        through_a_rank_that_makes_no_call,
        updated_under_a_lock,
        fetched_and_added,
        attached,
        in_memory_of_mpi,
        shared_by_all,
        shared_in_parts,
        shared_under_a_lock,
        with_requests,
        records_in_a_window,
    ],
)
def test_one_sided_calls_and_shared_memory(fn):
    assert_gradient(fn, random(4))
    assert_replays(fn, 4, is_recorded_again=fn is records_in_a_window)


def test_tangents_and_second_derivatives_through_a_window():
    x, v, h = random(4), random(4, seed=1), 1e-6
    gradient = mpiad.grad(halos_by_put)
    expected = (gradient(x + h * v) - gradient(x - h * v)) / (2 * h)
    np.testing.assert_allclose(mpiad.hvp(halos_by_put, (x,), (v,))[0], expected, rtol=1e-6)


def test_windows_that_are_older_than_the_function():
    memory, table = np.zeros(2), random(2, seed=5)
    windows = [MPI.Win.Create(array, 8, comm=comm) for array in (memory, table)]

    def fn(x):
        windows[1].Lock(right, MPI.LOCK_SHARED)
        windows[1].Get(factors := np.zeros(2), right)
        windows[1].Unlock(right)
        memory[:] = 0
        comm.Barrier()
        windows[0].Lock(1, MPI.LOCK_SHARED)
        windows[0].Accumulate(terms := x * factors, 1)
        windows[0].Unlock(1)
        comm.Barrier()
        return score(memory, terms)

    for seed in range(3):
        assert_gradient(fn, random(2, seed=seed))
    for window in windows:
        window.Free()


def read_too_early(window, memory, x):
    window.Put(x, right)
    return memory * 2  # <-


def got_while_stored(window, memory, x):
    window.Get(got := np.zeros(2), right)  # <-
    memory[:] = x
    window.Fence()
    return got


def put_twice(window, memory, x):
    window.Put(x, 0)  # <-
    return x


def used_before_it_has_arrived(window, memory, x):
    memory[:] = x
    window.Fence()
    window.Get(got := np.zeros(2), right)
    return got * 2  # <-


def got_as_integers(window, memory, x):
    memory[:] = x
    window.Fence()
    window.Get(got := np.zeros(2, np.int64), right)  # <-
    window.Fence()
    return got.view(float)


MISUSES = {
    read_too_early: "may be writing at the same time",
    got_while_stored: "may be writing at the same time",
    put_twice: "which is a race",
    used_before_it_has_arrived: "may still be filling",
    got_as_integers: "into a buffer that mpiad cannot follow",
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_race_is_an_error(misuse):
    def fn(x):
        memory = np.ones(2)
        window = MPI.Win.Create(memory, 8, comm=comm)
        window.Fence()
        result = misuse(window, memory, x)
        window.Fence()
        window.Free()
        return score(result * x)

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(misuse)}.*{MISUSES[misuse]}"):
        mpiad.grad(fn)(random(2))


@pytest.mark.parametrize("memory", ["allocated", "bytes", "bytearray"])
def test_floats_that_are_read_as_bytes_are_an_error(memory):
    def fn(x):
        raw = np.zeros(16, np.uint8) if memory == "bytes" else bytearray(16)
        if memory == "allocated":
            window = MPI.Win.Allocate(16, comm=comm)
        else:
            window = MPI.Win.Create(raw, comm=comm)
        window.Fence()
        window.Put(x, right)
        window.Fence()
        if memory == "allocated":
            raw = np.frombuffer(window, np.uint8).copy()
        window.Free()
        return score(x * np.frombuffer(raw))

    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(fn)(random(2))


@pytest.mark.parametrize("allocate", ["Allocate", "Allocate_shared"])
def test_integers_in_a_window_are_lost_only_where_floats_were_put(allocate):
    def fn(x, offset):
        window = getattr(MPI.Win, allocate)(32, 8, comm=comm)
        np.frombuffer(window, np.int64, 2)[:] = np.array([2.0, 3.0]).view(np.int64)
        window.Fence()
        window.Put(x, right, offset)
        window.Fence()
        bits = np.frombuffer(window, np.int64, 2).copy()
        window.Free()
        return comm.allreduce(x @ bits.view(float))

    np.testing.assert_allclose(mpiad.grad(fn)(random(2), 2), [2, 3])
    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(fn)(random(2), 0)


def at_offsets(file, x):
    file.Write_at_all(32 * rank, x)
    file.Write_at(96 + 8 * rank, np.array([rank]))
    file.Sync()
    comm.Barrier()
    file.Sync()
    file.Read_at(8 * right + 16, got := np.zeros(4))
    return got


def nonblocking_and_split(file, x):
    file.Iwrite_at(32 * rank, x).Wait()
    comm.Barrier()
    file.Iread_at(32 * right, got := np.zeros(4)).Wait()
    file.Read_at_all_begin(32 * left, split := np.ones(4))
    file.Read_at_all_end(split)
    file.Read_at(72, past_the_end := np.ones(4))
    return got * split * past_the_end


def through_views_in_reverse(file, x):
    def columns(owner):
        filetype = MPI.DOUBLE.Create_subarray((2, 2 * size), (2, 2), (0, 2 * owner)).Commit()
        file.Set_view(8, MPI.DOUBLE, filetype)
        filetype.Free()

    columns(rank)
    for step in range(3):
        file.Write_all(np.sin(x + step))
    comm.Barrier()
    columns(right)
    for step in reversed(range(3)):
        file.Read_at_all(4 * step, got := np.zeros(4))
        x = x * got + step
    return x


def in_order(file, x):
    file.Seek_shared(0)
    file.Write_ordered(np.array([rank]))
    file.Write_ordered_begin(x[: 2 + rank])
    file.Write_ordered_end(x[: 2 + rank])
    file.Sync()
    file.Seek_shared(8 * size)
    file.Read_ordered(got := np.zeros(4 - rank))
    return got


def records_without_padding(file, x):
    datatype = dtlib.from_numpy_dtype(PARTICLE).Commit()
    file.Write_at_all(2 * rank * datatype.size, [particles(x), datatype])
    file.Sync()
    comm.Barrier()
    file.Sync()
    first = (1 + 2 * rank) % (2 * comm.size - 1)  # Past the end, MPI may leave anything.
    file.Read_at(first * datatype.size, [got := np.zeros(2, PARTICLE), datatype])
    datatype.Free()
    return got["x"].T * got["m"] * got["id"]


@pytest.mark.on_each_mpi
@pytest.mark.parametrize(
    "swap",
    [
        at_offsets,
        nonblocking_and_split,
        through_views_in_reverse,
        in_order,
        records_without_padding,
    ],
)
def test_reading_a_file_back(swap, tmp_path):
    path = str(comm.bcast(tmp_path) / "field")

    def fn(x):
        file = MPI.File.Open(comm, path, MPI.MODE_CREATE | MPI.MODE_RDWR)
        got = swap(file, x**2)
        comm.Barrier()
        file.Close()
        return score(got)

    assert_gradient(fn, random(4))
    assert_replays(fn, 4, is_recorded_again=True)


def test_input_is_passive_though_output_is_written(tmp_path):
    folder = comm.bcast(tmp_path)
    random(4).tofile(folder / f"input{rank}")

    def fn(x):
        file = MPI.File.Open(comm, str(folder / "output"), MPI.MODE_CREATE | MPI.MODE_WRONLY)
        file.Write_at_all(32 * rank, x)
        file.Close()
        file = MPI.File.Open(MPI.COMM_SELF, str(folder / f"input{rank}"))
        file.Read(data := np.zeros(4))
        file.Close()
        return score(x * data)

    comm.Barrier()
    time.sleep(0.02)  # A file's times are coarser than the clock.
    assert_gradient(fn, random(4))


def test_a_restart_from_a_checkpoint(tmp_path):
    path = str(comm.bcast(tmp_path) / "checkpoint")

    def fn(x, shared_pointer=False):
        file = MPI.File.Open(comm, path, MPI.MODE_CREATE | MPI.MODE_WRONLY)
        file.Write_shared(x**2) if shared_pointer else file.Write_at(32 * rank, x**2)
        file.Close()
        comm.Barrier()
        state = np.ones(4 * size)
        if rank == 1:
            file = MPI.File.Open(MPI.COMM_SELF, path)
            file.Read(state)  # <-
            file.Close()
        return score(state)

    assert_gradient(fn, random(4))
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*cannot trace"):
        mpiad.grad(fn)(random(4), True)
