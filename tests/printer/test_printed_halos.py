"""Printed halo exchanges: PROC_NULL as a peer, and messages that use the arrays themselves.

The ghost cells are arguments too, so the ends of the chain must keep their cotangents.
"""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import above, below, comm, random, rank

import mpiad
from mpiad import ops


def blocking(u):
    comm.Send(u[-2], above, tag=3)
    comm.Recv(u[0], below)


def exchanged(u):
    comm.Sendrecv(u[1], below, 1, u[-1], above)
    comm.Sendrecv(u[-2], above, 2, u[0], below)


def replaced(u):
    comm.Sendrecv_replace(u[2], above, source=below)


def overlapped(u):
    requests = [comm.Irecv(u[0], below), comm.Irecv(u[-1], above)]
    requests += [comm.Isend(u[1], below), comm.Isend(u[-2], above)]
    inside = u[1:-1] / 2
    for request in requests[::-1]:
        request.Wait()
    u[1:-1] = inside


def reversed_from_what_it_read_meanwhile(u):
    requests = [comm.Irecv(u[0], below), comm.Isend(u[-2], above)]
    inside = np.sin(u[1:-1])
    MPI.Request.Waitall(requests)
    u[1:-1] = inside


def written_meanwhile(u):
    requests = [comm.Irecv(u[0], below), comm.Isend(u[-2].copy(), above)]
    u[1:] *= np.cos(u[1:])
    MPI.Request.Waitall(requests)


def through_a_buffer(u):
    inbox = np.zeros(5)
    comm.Sendrecv(u[:, 1].copy(), below, recvbuf=inbox, source=above)
    u[:, -1] = inbox
    comm.Sendrecv(u[:, -2].copy(), above, recvbuf=inbox, source=below)
    u[:, 0] += inbox


def ignored_at_the_end(u):
    inbox = np.empty(4)
    request = comm.Irecv(inbox, below)
    comm.Send(u[-2], above)
    old = np.sin(u[0]) / 2
    request.Wait()
    if below != MPI.PROC_NULL:
        u[0] = inbox
    u[1] += old


def transposed(u):
    columns = np.ascontiguousarray(np.sin(u.T))
    comm.Sendrecv(columns[1], below, recvbuf=columns[-1], source=above)
    u += columns.T / 4


def strided(u):
    thin = np.sin(u[0] * u[1])[::2].copy()
    comm.Sendrecv(thin[1:], above, recvbuf=thin[:1], source=below)
    u[0, :2] += thin * thin[::-1]


def two_rows(u):
    comm.Sendrecv(u[-2:], above, recvbuf=u[:2], source=below)


def with_a_datatype(u):
    column = MPI.DOUBLE.Create_vector(5, 1, 4).Commit()
    flat = u.ravel()
    comm.Sendrecv([flat[2:], 1, column], above, recvbuf=[flat, 1, column], source=below)
    column.Free()


def begun(u):
    return [comm.Irecv(u[0], below), comm.Isend(u[-2], above)]


def ended_elsewhere(u):
    MPI.Request.Waitall(begun(u))


def buffered(u):
    MPI.Attach_buffer(bytearray(100 + MPI.BSEND_OVERHEAD))
    comm.Bsend(u[-2], above)
    comm.Recv(u[0], below)
    MPI.Detach_buffer()


def persistent(u):
    requests = [comm.Recv_init(u[0], below), comm.Send_init(u[-2], above)]
    MPI.Prequest.Startall(requests)
    MPI.Request.Waitall(requests)
    for request in requests:
        request.Free()


def only_reported(u):
    copy = np.abs(u)
    exchanged(copy)
    exchanged(copy)
    assert np.shape(f"{copy.sum()}") == ()


def stepped(*exchanges):
    def fn(u):
        for _ in range(5):
            for exchange in exchanges:
                exchange(u)
                u[1:-1] += np.sin(u[2:] * u[:-2]) / 8
            u /= 3
        return comm.allreduce((rank + 1) * np.sum(u * np.cos(u)))

    return fn


def printed(fn, folder, convert=np.array):
    """The module's text, after a comparison with central differences at other arguments."""
    source = mpiad.adjoint_source(fn, convert(random(5, 4)))
    source.save(folder / "adjoint.py")
    u, dot = random(5, 4, seed=1), random(5, 4, seed=2)
    value, bar = runpy.run_path(str(folder / "adjoint.py"))["value_and_grad"](np.asfortranarray(u))
    at, ahead, behind = (float(fn(convert(u + step * dot))) for step in (0, 1e-6, -1e-6))
    slope = comm.allreduce(np.vdot(bar, dot))
    np.testing.assert_allclose([value, slope], [at, (ahead - behind) / 2e-6], rtol=1e-6)
    assert not re.search(r"(dest|source)=-", str(source))  # PROC_NULL's number is not portable.
    return str(source)


def definition(text, name):
    return re.search(rf"(?s)\ndef {name}\(.*?\n\n\n", text)[0]


@pytest.mark.ranks(3)
def test_all_ranks_make_the_programs_own_calls(tmp_path):
    expected = {
        blocking: "comm.Recv(u[0], source=below, tag=3)",
        exchanged: "comm.Sendrecv(u[1], dest=below, sendtag=1, recvbuf=u[-1], source=above,",
        replaced: "comm.Sendrecv(u[2].copy(), dest=above, sendtag=0, recvbuf=u[2],",
        two_rows: "comm.Sendrecv(u[-2:], dest=above, sendtag=0, recvbuf=u[:2],",
        overlapped: "receive_below = comm.Irecv(u[0], source=below, tag=0)",
    }
    module = printed(stepped(*expected), tmp_path)
    for exchange, call in expected.items():
        text = definition(module, exchange.__name__)
        assert call in text and not re.search(r"(?m)^ *if ", text)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "exchanges",
    [
        (reversed_from_what_it_read_meanwhile, written_meanwhile, ended_elsewhere, persistent),
        (through_a_buffer, ignored_at_the_end, transposed, strided, with_a_datatype),
        (buffered,),
    ],
    ids=["open", "layouts", "buffered"],
)
def test_exchanges_that_may_need_buffers_of_their_own(exchanges, tmp_path):
    printed(stepped(*exchanges), tmp_path)


@pytest.mark.ranks(3)
def test_messages_to_nobody_are_dropped_with_the_real_ones(tmp_path):
    assert "Sendrecv" not in printed(stepped(only_reported), tmp_path)


@pytest.mark.ranks(3)
def test_a_traced_chain(tmp_path):
    def fn(u):
        u = u.at[0].set(ops.sendrecv(u[-2], u[0], below, above))
        u = u.at[-1].set(ops.sendrecv(u[1], jnp.ones(4), above, below))
        return ops.allreduce((rank + 1) * jnp.sum(u * jnp.cos(u)), MPI.SUM)

    with jax.enable_x64():
        text = printed(fn, tmp_path, jnp.asarray)
    assert "dest=rank + 1 if rank < size - 1 else MPI.PROC_NULL" in text
