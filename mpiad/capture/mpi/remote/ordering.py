"""Which of the ranks' calls came before which, from their messages and synchronisations.

A rank's *clock* has, for each rank of the group, the time of that rank's latest release which has
reached it, directly or through others. An access that ended before that time is in its past. Every
rank gathers all synchronisations and plays them through, so all agree on the clocks.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.mpi.messages import SYNCHRONISES, Log, Sync
from mpiad.runtime.group import Group

_Signal = tuple[int, Hashable, int]  # The rank that releases it, its channel and its ordinal there.


class _ClockEvent(NamedTuple):
    time: int
    is_acquire: bool
    signals: tuple[_Signal, ...]


class Clocks:
    """This rank's clock at each time of its recording. Making one is collective."""

    def __init__(self, group: Group, log: Log) -> None:
        syncs = group.gather([*log.syncs, *_of_messages(log)])
        self._times = [-1]
        self._clocks = [np.zeros(group.size, np.int64)]
        for rank, time, clock in _played(_events(syncs, group.members)):
            if rank == group.rank:
                self._times.append(time)
                self._clocks.append(clock)

    def at(self, time: int) -> ndarray:
        return self._clocks[bisect.bisect(self._times, time) - 1]


def _of_messages(log: Log) -> Iterator[Sync]:
    for message in log.messages:
        used = message.used
        if message.kind == "collective" or message.peer in (None, used.rank):
            continue
        assert message.peer is not None
        time = message.time + SYNCHRONISES
        if message.kind == "send":
            yield Sync((used.name, used.rank, message.peer, message.tag), released=time)
        else:
            channel = used.name, message.peer, used.rank, message.tag
            yield Sync(channel, acquired=time, senders=(used.members[message.peer],))


def _events(syncs: Sequence[list[Sync]], members: Sequence[int]) -> list[list[_ClockEvent]]:
    """Each rank's releases and acquires, in order.

    The n-th use of a channel pairs with the n-th on other ranks, unless their totals differ, as
    they do if a message began before the function.
    """
    ranks = {member: rank for rank, member in enumerate(members)}
    totals = [Counter(sync.channel for sync in theirs) for theirs in syncs]
    events: list[list[_ClockEvent]] = [[] for _ in syncs]
    locks: dict[Hashable, list[tuple[float, _Signal, Sync]]] = defaultdict(list)
    for rank, theirs in enumerate(syncs):
        ordinals = Counter[Hashable]()
        for sync in theirs:
            channel = sync.channel
            ordinal = ordinals[channel] = ordinals[channel] + 1
            if sync.released is not None:
                events[rank].append(_ClockEvent(sync.released, False, ((rank, channel, ordinal),)))
            if sync.held_at is not None:
                locks[channel].append((sync.held_at, (rank, channel, ordinal), sync))
            elif sync.acquired is not None:
                senders = [ranks[member] for member in sync.senders if member in ranks]
                signals = tuple(
                    (sender, channel, ordinal)
                    for sender in senders
                    if totals[sender][channel] == totals[rank][channel]
                )
                events[rank].append(_ClockEvent(sync.acquired, True, signals))
    for epochs in locks.values():
        exclusive: tuple[_Signal, ...] = ()  # The last exclusive epoch.
        shared: tuple[_Signal, ...] = ()  # The shared ones since.
        for _, signal, sync in sorted(epochs, key=lambda epoch: epoch[0]):
            assert sync.acquired is not None
            awaited = exclusive + shared if sync.is_exclusive else exclusive
            events[signal[0]].append(_ClockEvent(sync.acquired, True, awaited))
            if sync.is_exclusive:
                exclusive, shared = (signal,), ()
            else:
                shared += (signal,)
    return [sorted(theirs, key=lambda event: event[:2]) for theirs in events]


def _played(events: Sequence[list[_ClockEvent]]) -> Iterator[tuple[int, int, ndarray]]:
    """A rank, a time and its new clock, for each acquire.

    If all ranks are stuck, some pairing was mistaken. One rank then goes on without what it waits
    for, which can only make more accesses look like races.
    """
    size = len(events)
    clocks = [np.zeros(size, np.int64) for _ in events]
    released: dict[_Signal, ndarray] = {}
    joined: dict[tuple[_Signal, ...], ndarray] = {}
    done = [0] * size
    is_stuck = False
    while waiting := [rank for rank in range(size) if done[rank] < len(events[rank])]:
        before = sum(done)
        for rank in waiting:
            while done[rank] < len(events[rank]):
                time, is_acquire, signals = events[rank][done[rank]]
                if not is_acquire:
                    released[signals[0]] = clocks[rank].copy()
                    released[signals[0]][rank] = time
                elif signals:
                    if (news := joined.get(signals)) is None:
                        known = [released[signal] for signal in signals if signal in released]
                        if len(known) < len(signals) and not is_stuck:
                            break
                        news = joined[signals] = np.max([np.zeros(size, np.int64), *known], axis=0)
                        is_stuck = False
                    clocks[rank] = np.maximum(clocks[rank], news)
                    yield rank, time, clocks[rank]
                done[rank] += 1
        is_stuck = sum(done) == before
