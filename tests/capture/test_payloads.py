"""Unusual things to send: lenders, addresses, views of another dtype, and subclasses of the
containers.
"""

import array
import collections

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import dtlib
from support import assert_gradient, comm, left, line_of, random, rank, right, score, size

import mpiad


@pytest.mark.ranks(3)
def test_a_buffer_given_as_the_object_behind_an_array():
    def fn(x):
        raw, typed = bytearray(24), array.array("d", [0.0] * 3)
        a, b, c = np.frombuffer(raw), np.frombuffer(typed), np.zeros(3)
        a[:], b[:] = x, x**2
        comm.Sendrecv([raw, MPI.DOUBLE], right, 0, memoryview(c).cast("B"), left)
        comm.Sendrecv(c.view(np.uint8), right, 0, [memoryview(raw), MPI.DOUBLE], left)
        comm.Allreduce(MPI.IN_PLACE, typed)
        comm.Sendrecv(np.ones(1), right, 0, typed, left)
        return score(a, b, c)

    def untyped(x):
        np.frombuffer(raw := bytearray(24))[:] = x
        comm.Sendrecv(raw, right, 0, got := np.zeros(3), left)  # <-
        return score(got)

    def overwritten(x):
        (a := np.frombuffer(raw := bytearray(24)))[:] = x
        comm.Sendrecv(bytes(8), right, 0, raw, left)
        return score(a)

    assert_gradient(fn, random(3))
    with pytest.raises(mpiad.LostDerivative, match=line_of(untyped)):
        mpiad.grad(untyped)(random(3))
    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(overwritten)(random(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("base", ["bottom", "address", "neighbour"])
def test_buffers_that_are_given_by_address(base):
    header, body = np.zeros(1), np.zeros(2)
    start = 0 if base == "bottom" else MPI.Get_address(header)
    places = [MPI.Get_address(part) - start for part in (header, body)]
    both = MPI.Datatype.Create_struct([1, 2], places, [MPI.DOUBLE] * 2).Commit()
    spec = [
        {"bottom": MPI.BOTTOM, "address": MPI.buffer.fromaddress(start, 0), "neighbour": header}[
            base
        ],
        1,
        both,
    ]

    def sent(x):
        body[:] = x
        comm.Sendrecv(spec, right, 0, got := np.zeros(3), left)  # <-
        return score(got)

    def shared(x):
        body[:] = x
        comm.Bcast(spec)  # <-
        return score(body)

    def overwritten(x):
        body[:] = x
        comm.Sendrecv(np.ones(3), right, 0, spec, left)
        return score(body)

    def passive(x):
        comm.Sendrecv(np.ones(2), right, 0, body, left)
        comm.Sendrecv(np.full(3, 5.0), right, 0, spec, left)
        return score(x * body)

    if base == "neighbour":
        for fn in (sent, shared):
            assert_gradient(fn, random(2))
        assert not mpiad.grad(overwritten)(random(2)).any()
    else:  # The function cannot reach the header.
        for fn in (sent, shared):
            with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
                mpiad.grad(fn)(random(2))
        with pytest.raises(mpiad.LostDerivative):
            mpiad.grad(overwritten)(random(2))
    assert_gradient(passive, random(2))
    both.Free()


@pytest.mark.ranks(3)
def test_collectives_between_complex_numbers_and_their_halves():
    def fn(x):
        z, double, pair = x[:3] * np.exp(1j * x[3:]), MPI.DOUBLE, dtlib.from_numpy_dtype(complex)
        comm.Allgather([z, double], halves := np.zeros((size, 6)))
        comm.Alltoall([x, pair], swapped := np.zeros(3, complex))
        comm.Bcast([mine := z.copy() if rank == 1 else np.zeros(6), double], 1)
        comm.Allreduce([z, double], largest := np.zeros(6), MPI.MAX)
        comm.Allreduce([x, MPI.C_DOUBLE_COMPLEX], product := np.zeros(3, complex), MPI.PROD)
        pair.Free()
        return score(halves, swapped, mine, largest, product)

    assert_gradient(fn, random(6))


@pytest.mark.ranks(2)
def test_collectives_whose_sides_disagree_are_refused():
    def precisions(x):
        comm.Allgather([x, MPI.BYTE], [got := np.zeros(8, np.float32), MPI.BYTE])  # <-
        return comm.allreduce(x.sum() + got.size)

    def ranks(x):
        comm.Bcast([np.zeros(4, np.float32) if rank else x, MPI.BYTE])  # <-
        return score(x)

    for fn in (precisions, ranks):
        with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
            mpiad.grad(fn)(random(2))


class Fields(collections.OrderedDict):
    pass


class Point(collections.namedtuple("Point", "x y")):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Column(list):
    pass


class Slotted:
    __slots__ = ("a", "b")

    def __getstate__(self):
        return None, {"b": self.b, "a": self.a}


class Mesh:
    """Arrives as a bare array."""

    def __reduce__(self):
        return np.full, (2, 0.5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("move", ["sendrecv", "bcast"])
def test_subclasses_of_containers_and_parts_that_change_on_the_way(move):
    def fn(x):
        fields, point, column, slotted = Fields(), Point(x[0], 2.0), Column(), Slotted()
        fields["u"] = x
        column.append(x**2)
        fields.time, point.mass, column.top, slotted.a, slotted.b = (
            x[1],
            x**3,
            x[0] * x[1],
            np.sin(x),
            np.cos(x),
        )
        parcel = Mesh(), fields, point, column, slotted, Attributes(v=x + 1, s=x[0] ** 2)
        mesh, fields, point, column, slotted, named = getattr(comm, move)(
            parcel, right if move == "sendrecv" else 1
        )
        arrays = mesh * fields["u"], point.mass, column[0], slotted.a, slotted.b, named.v
        return score(*arrays, fields.time, point.x * point.y, column.top, named.s, named["s"])

    assert_gradient(fn, random(2))


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, 2 * value)


def test_objects_that_cannot_be_entered_are_refused():
    def rebuilt(x):
        return comm.sendrecv(Doubling(x=x), 0)["x"].sum()  # <-

    def structured(x):
        table = np.zeros(2, [("radius", np.float32), ("mass", float)])
        table["mass"] = x
        return comm.bcast(table)["mass"].sum()  # <-

    for fn in (rebuilt, structured):
        with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
            mpiad.grad(fn)(random(2))
