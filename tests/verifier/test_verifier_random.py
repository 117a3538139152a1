"""The verifier against a search of every interleaving, on random programs.

In the search, each send is buffered or not. These instructions post a request:

    ("send", mode, peer, tag)    ("receive", peer, tag)    ("collective", name)

The first three of these name requests by their positions:

    ("wait", requests)    ("waitany", requests)    ("test", request)    ("probe", peer, tag)

On odd seeds, all waiting is done by polling.
The peer LAST is the source of the message that the rank has last waited for, so matches steer the
program.
"""

import functools
import random

import numpy as np
import simulating
from mpi4py import MPI

from mpiad.mpi_model import polling

ANY, LAST = "any", "last"
POSTS = ("send", "receive", "collective")


def random_program(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 3, 3, 3])
    posts = [[] for _ in range(size)]
    for _ in range(rng.randint(2, 4)):
        source, dest, tag = *rng.sample(range(size), 2), rng.choice([0, 0, 1])
        mode = rng.choice(["standard"] * 4 + ["synchronous"])
        posts[source].append(("send", mode, LAST if rng.random() < 0.1 else dest, tag))
        posts[dest].append(("receive", rng.choice([source, ANY]), rng.choice([tag, ANY])))
    collective = rng.choice([None, None, None, "barrier", "bcast", "reduce"])
    for mine in posts:
        if rng.random() < 0.3:
            rng.shuffle(mine)
        if collective:
            mine.insert(rng.randint(0, len(mine)), ("collective", collective))
    return [with_waits(rng, mine) for mine in posts]


def with_waits(rng, posts):
    program, unfinished = [], []
    for post in posts:
        if post[0] == "receive" and rng.random() < 0.15:
            program.append(("probe", *post[1:]))
        unfinished.append(len(program))
        program.append(post)
        if post is posts[-1] or rng.random() < 0.7:
            if rng.random() < 0.3:
                program.append(
                    ("waitany", tuple(unfinished))
                    if len(unfinished) > 1
                    else ("test", unfinished[0])
                )
            else:
                program.append(("wait", tuple(unfinished)))
                unfinished = []
    return program + [("wait", tuple(unfinished))] * bool(unfinished)


def envelope(terms):
    return [
        wild if term == ANY else term for term, wild in zip(terms, (MPI.ANY_SOURCE, MPI.ANY_TAG))
    ]


def wait_for_any(requests, status, polls):
    while polls:
        for place, request in enumerate(requests):
            if request and request.Test(status):
                return place
    return MPI.Request.Waitany(requests, status)


def run(programs, polls, histories):
    """On a simulated rank. Its history is what it can tell of MPI's choices."""
    comm, requests, history = MPI.COMM_WORLD, {}, []
    last = (comm.rank + 1) % comm.size

    def note(place, status):
        nonlocal last
        if programs[comm.rank][place][0] == "receive":
            last = status.source
            history.append((place, last))

    for place, (kind, *terms) in enumerate(programs[comm.rank]):
        status = MPI.Status()
        if kind == "send":
            mode, peer, tag = terms
            post = comm.Isend if mode == "standard" else comm.Issend
            requests[place] = post(np.ones(1), last if peer == LAST else peer, tag)
        elif kind == "receive":
            requests[place] = comm.Irecv(np.ones(1), *envelope(terms))
        elif kind == "probe":
            while not (comm.Iprobe if polls else comm.Probe)(*envelope(terms), status):
                pass
            history.append(last := status.source)
        elif kind == "collective":
            buffers = {"barrier": 0, "bcast": 1, "reduce": 2}[terms[0]]
            requests[place] = getattr(comm, f"I{terms[0]}")(*np.ones((buffers, 1)))
        elif kind == "wait":
            waited, statuses = [n for n in terms[0] if requests[n]], []
            while not (MPI.Request.Testall if polls else MPI.Request.Waitall)(
                [requests[n] for n in waited], statuses
            ):
                pass
            for n, status in zip(waited, statuses):
                note(n, status)
        elif kind == "waitany":
            history.append(
                first := terms[0][wait_for_any([requests[n] for n in terms[0]], status, polls)]
            )
            note(first, status)
        else:
            history.append(is_done := requests[terms[0]].Test(status))
            if is_done:
                note(terms[0], status)
    histories[-1][comm.rank] = tuple(history)


def search(programs, may_block):
    """Whether a program can hang, whether it can leave a message, and its possible histories.

    A request is a rank and a position. The state has, for each rank, its position, LAST and its
    history; then the unmatched sends and receives in order, the requests that are done, with a
    receive's source, and those waited for.
    """
    size = len(programs)
    collectives = [
        next((n for n, (kind, *_) in enumerate(p) if kind == "collective"), None) for p in programs
    ]

    def accepts(receive, send):
        (rank, _), source, tag = receive
        return rank == send[1] and source in (ANY, send[0][0]) and tag in (ANY, send[2])

    def pairs(sends, receives):
        for receive in receives:
            for send in sends:
                first_send = next(
                    (s for s in sends if s[0][0] == send[0][0] and accepts(receive, s)), None
                )
                if send == first_send and receive == next(r for r in receives if accepts(r, send)):
                    yield send, receive

    def matches(ranks, sends, receives, done, waited):
        for send, receive in pairs(sends, receives):
            rest = tuple(s for s in sends if s != send), tuple(r for r in receives if r != receive)
            yield ranks, *rest, done | {(send[0], None), (receive[0], send[0][0])}, waited

    def steps(rank, ranks, sends, receives, done, waited):
        place, last, history = ranks[rank]
        kind, *terms = programs[rank][place]
        me, sources = (rank, place), dict(done)

        def after(finished=(), told=()):
            noted = [(n, sources[rank, n]) for n in finished if programs[rank][n][0] == "receive"]
            mine = place + 1, noted[-1][1] if noted else last, (*history, *told, *noted)
            return (*ranks[:rank], mine, *ranks[rank + 1 :]), waited | {(rank, n) for n in finished}

        def is_done(n):
            if programs[rank][n][0] != "collective":
                return (rank, n) in sources
            needed = {"bcast": [0], "reduce": range(size) if rank == 0 else []}.get(
                programs[rank][n][1], range(size)
            )
            return all(
                ranks[r][0] > collectives[r]
                for r in (needed if (rank, n) in sources else range(size))
            )

        if kind in ("send", "collective"):
            posted = (
                ((me, last if terms[1] == LAST else terms[1], terms[2]),) if kind == "send" else ()
            )
            for is_buffered in (
                [False] if terms[0] == "synchronous" else [True, False][: 1 + may_block]
            ):
                new = tuple(sorted((*sends, *posted)))
                yield (
                    after()[0],
                    new,
                    receives,
                    done | {(me, None)} if is_buffered else done,
                    waited,
                )
        elif kind == "receive":
            yield after()[0], sends, tuple(sorted((*receives, (me, *terms)))), done, waited
        elif kind == "probe":
            for ((source, _), *_), (owner, *_) in pairs(sends, (*receives, (me, *terms))):
                mine = place + 1, source, (*history, source)
                yield from [
                    ((*ranks[:rank], mine, *ranks[rank + 1 :]), sends, receives, done, waited)
                ] * (owner == me)
        else:
            asked = [n for n in (terms if kind == "test" else terms[0]) if (rank, n) not in waited]
            if kind == "wait":
                outcomes = [after(asked)] if all(map(is_done, asked)) else []
            else:
                outcomes = [
                    after([n], [n if kind == "waitany" else True]) for n in asked if is_done(n)
                ]
                outcomes += [after([], [False])] * (kind == "test")
            yield from ((moved, sends, receives, done, now) for moved, now in outcomes)

    start = (
        tuple((0, (rank + 1) % size, ()) for rank in range(size)),
        (),
        (),
        frozenset(),
        frozenset(),
    )
    seen, pending, hangs, leaves, histories = {start}, [start], False, False, set()
    while pending:
        state = pending.pop()
        running = [rank for rank in range(size) if state[0][rank][0] < len(programs[rank])]
        # A post takes no option away from anyone, so it need not be tried later too.
        posting = [rank for rank in running if programs[rank][state[0][rank][0]][0] in POSTS][:1]
        following = [new for rank in posting or running for new in steps(rank, *state)]
        following += () if posting else matches(*state)
        if not following:
            hangs, leaves = hangs or bool(running), leaves or (not running and bool(state[1]))
            histories |= set() if running else {tuple(history for _, _, history in state[0])}
        pending += (new := set(following) - seen)
        seen |= new
    return hangs, leaves, histories


def compare(seed):
    programs, histories, worlds = random_program(seed), [{}], []

    class Runs(list):
        def append(self, world):
            worlds.append(world)
            histories.append({})

    report = simulating.call(
        len(programs), functools.partial(run, programs, seed % 2, histories), worlds=Runs()
    )
    found = simulating.kinds(report)
    deadlocks, leaves, expected = search(programs, may_block=False)
    assert report.complete, (seed, report)
    assert ("deadlock" in found, "unmatched-message" in found) == (deadlocks, leaves), (
        seed,
        report,
    )
    if "needs-buffering" in found or not (deadlocks or leaves):
        assert ("needs-buffering" in found) == search(programs, may_block=True)[0], (seed, report)
    ended = [history for history, world in zip(histories, worlds) if len(history) == len(programs)]
    explored = [tuple(history[rank] for rank in range(len(programs))) for history in ended]
    assert sorted(explored, key=repr) == sorted(expected, key=repr), (
        f"seed {seed}: each once, and no other"
    )
    return found, len(explored)


def test_random_programs(monkeypatch):
    monkeypatch.setattr(polling, "_POLLS", 20)
    monkeypatch.setattr(polling, "_ENOUGH_POLLS", 1)
    verdicts, counts = zip(*map(compare, range(40)))
    assert {frozenset(), frozenset({"needs-buffering"}), frozenset({"deadlock"})} <= set(
        map(frozenset, verdicts)
    )
    assert max(counts) > 5
