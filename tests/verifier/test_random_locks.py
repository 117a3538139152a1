"""Random programs of locks and messages, against a search of every interleaving.

An instruction is ("send", peer), ("receive", peer), ("lock", target, mode), ("unlock", target),
("read", target) or ("swap", target), which also writes the rank's number.
"""

import functools
import random

import numpy as np
import simulating
from mpi4py import MPI

RANKS, TARGETS = range(3), range(2)


def random_program(seed):
    rng = random.Random(seed)
    programs = [[] for _ in RANKS]
    for _ in range(rng.randint(0, 2)):
        source, dest = rng.sample(RANKS, 2)
        programs[source].append(("send", dest))
        programs[dest].append(("receive", source))
    for program in programs:
        for target in rng.sample(TARGETS, rng.choice([0, 1, 1, 2])):
            start = rng.randint(0, len(program))
            program.insert(
                rng.choice([start, rng.randint(start, len(program))]), ("unlock", target)
            )
            mode = rng.choice([MPI.LOCK_EXCLUSIVE, MPI.LOCK_EXCLUSIVE, MPI.LOCK_SHARED])
            access = "swap" if mode == MPI.LOCK_EXCLUSIVE else "read", target
            program[start:start] = [("lock", target, mode)] + [access] * rng.randint(0, 1)
    return programs


def with_item(items, place, item):
    return (*items[:place], item, *items[place + 1 :])


def successor(programs, rank, places, locks, memory, seen):
    """The state after a rank's next instruction, or None if that must wait."""
    place = places[rank]
    kind, peer, *mode = programs[rank][place]
    if kind == "receive":
        sent = programs[peer][: places[peer]].count(("send", rank))
        if sent <= programs[rank][:place].count((kind, peer)):
            return None
    elif kind == "lock":
        if any(lock[1] == peer and MPI.LOCK_EXCLUSIVE in (lock[2], *mode) for lock in locks):
            return None
        locks |= {(rank, peer, *mode)}
    elif kind == "unlock":
        locks = frozenset(lock for lock in locks if lock[:2] != (rank, peer))
    elif kind != "send":
        seen = with_item(seen, rank, (*seen[rank], memory[peer]))
        memory = with_item(memory, peer, rank + 1) if kind == "swap" else memory
    return with_item(places, rank, place + 1), locks, memory, seen


def search(programs):
    """Whether a program can hang, and what its ranks can have read if it ends."""
    pending, states = [((0, 0, 0), frozenset(), (0, 0), ((), (), ()))], set()
    hangs, outcomes = False, set()
    while pending:
        states.add(state := pending.pop())
        running = [rank for rank in RANKS if state[0][rank] < len(programs[rank])]
        following = {successor(programs, rank, *state) for rank in running} - {None}
        hangs |= bool(running) and not following
        outcomes |= set() if running else {state[-1]}
        pending += following - states
    return hangs, outcomes


def run(programs, outcomes):
    comm, seen, requests = MPI.COMM_WORLD, [], []
    win, old, own = MPI.Win.Create(np.zeros(1), 8, comm=comm), np.zeros(1), np.ones(1) + comm.rank
    for kind, peer, *mode in programs[comm.rank]:
        if kind == "send":
            requests.append(comm.isend(0, peer))
        elif kind == "receive":
            comm.recv(source=peer)
        elif kind in ("lock", "unlock"):
            getattr(win, kind.capitalize())(peer, *mode)
        else:
            win.Get(old, peer), win.Flush(peer)
            seen.append(int(old[0]))
            if kind == "swap":
                win.Put(own, peer), win.Flush(peer)
    MPI.Request.waitall(requests)
    outcomes.add(tuple(comm.allgather(tuple(seen))))
    win.Free()


def test_random_programs_with_locks():
    verdicts = set()
    for seed in range(60):
        programs, outcomes = random_program(seed), set()
        report = simulating.call(3, functools.partial(run, programs, outcomes))
        hangs, expected = search(programs)
        assert report.complete, (seed, report)
        assert simulating.kinds(report) == ({"deadlock"} if hangs else set()), (seed, report)
        assert hangs or outcomes == expected, seed
        verdicts.add(hangs)
    assert verdicts == {True, False}
