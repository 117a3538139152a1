"""Random programs for three ranks, real or simulated, with messages too large to be buffered.

A program is a few exchanges, each of which gives some ranks a list of actions. In the order given
they are correct. Then some neighbouring actions of a rank are swapped, which may do harm.
"""

import random

import numpy as np
from mpi4py import MPI

SIZE, LENGTH = 3, 1 << 14


class RankProgram:
    """One rank's actions. Every rank draws the same numbers, so all have the same program."""

    def __init__(self, seed):
        self.rng, self.comm = random.Random(seed), MPI.COMM_WORLD.Dup()
        self.actions = [[] for _ in range(SIZE)]
        self.requests, self.kept = [], []
        self.memory = np.zeros(SIZE)
        self.win = MPI.Win.Create(self.memory, 8, comm=self.comm)
        kinds = [self.message] * 4 + [self.collective, self.fenced, self.locked, self.exposed]
        for number in range(self.rng.randint(3, 5)):
            kind = self.rng.choice(kinds)
            kind(number + 1.0)
            # MPICH 5.0 can hang in Start if a later target has called Post too.
            kinds[-1] = self.message if kind == self.exposed else kinds[-1]
        for mine in self.actions:
            for _ in range(self.rng.randint(0, 2) if len(mine) > 1 else 0):
                place = self.rng.randrange(len(mine) - 1)
                mine[place : place + 2] = mine[place + 1], mine[place]

    def message(self, value):
        comm, rng = self.comm, self.rng
        source, dest = rng.sample(range(SIZE), 2)
        data, room, tag = np.full(LENGTH, value), np.zeros(LENGTH), rng.randint(0, 1)
        wanted = rng.choice([source, MPI.ANY_SOURCE]), rng.choice([tag, MPI.ANY_TAG])
        send = getattr(comm, rng.choice(["Send", "Ssend", "Bsend", "Isend", "Isend", "Rsend"]))
        self.actions[source].append(lambda: self.requests.append(send(data, dest, tag)))
        held = []
        self.kept.append(room)
        self.actions[dest] += rng.choice(
            [
                [lambda: comm.Recv(room, *wanted)],
                [lambda: self.requests.append(comm.Irecv(room, *wanted))],
                [lambda: held.append(comm.Mprobe(*wanted)), lambda: held.pop().Recv(room)],
            ]
        )
        if rng.random() < 0.2:
            self.actions[source].append(self.reattach)

    def reattach(self):
        MPI.Attach_buffer(MPI.Detach_buffer())

    def collective(self, value):
        comm, root = self.comm, self.rng.randrange(SIZE)
        data, room = np.full(LENGTH, value + comm.rank), np.zeros(LENGTH)
        self.kept += data, room
        action = self.rng.choice(
            [
                comm.Barrier,
                lambda: comm.Bcast(data, root),
                lambda: comm.Reduce(data, room, root=root),
                lambda: self.requests.append(comm.Iallreduce(data, room)),
                lambda: comm.Dup().Free(),
            ]
        )
        for mine in self.actions:
            mine.append(action)

    def access(self, value, target):
        win, place = self.win, self.rng.randrange(SIZE)
        data, room = np.array([value + self.comm.rank]), np.zeros(1)
        self.kept += data, room
        return self.rng.choice(
            [
                lambda: win.Put(data, target, place),
                lambda: win.Get(room, target, place),
                lambda: win.Accumulate(data, target, place),
                lambda: win.Fetch_and_op(data, room, target, place),
            ]
        )

    def fenced(self, value):
        for mine in self.actions:
            access = self.access(value, self.rng.randrange(SIZE))
            mine.append(lambda access=access: (self.win.Fence(), access(), self.win.Fence()))

    def locked(self, value):
        win, target = self.win, self.rng.randrange(SIZE)
        for rank in self.rng.sample(range(SIZE), 2):
            mode = self.rng.choice([MPI.LOCK_EXCLUSIVE, MPI.LOCK_EXCLUSIVE, MPI.LOCK_SHARED])
            access = self.access(value, target)
            self.actions[rank].append(
                lambda mode=mode, do=access: (win.Lock(target, mode), do(), win.Unlock(target))
            )

    def exposed(self, value):
        win, group = self.win, self.comm.Get_group()
        origin, target = self.rng.sample(range(SIZE), 2)
        access = self.access(value, target)
        self.actions[target] += lambda: win.Post(group.Incl([origin])), win.Wait
        self.actions[origin].append(
            lambda: (win.Start(group.Incl([target])), access(), win.Complete())
        )


def run(seed):
    """Run this rank's part of a program, and return all that has reached it."""
    program = RankProgram(seed)
    MPI.Attach_buffer(bytearray(2 * (8 * LENGTH + MPI.BSEND_OVERHEAD)))
    for action in program.actions[program.comm.rank]:
        action()
    MPI.Request.Waitall([request for request in program.requests if request is not None])
    program.win.Free(), MPI.Detach_buffer(), program.comm.Free()
    return [*program.memory.tolist(), *(float(buffer[-1]) for buffer in program.kept)]
