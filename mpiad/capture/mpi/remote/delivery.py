"""Turning the ranks' accesses into messages, once the function has returned.

1. Each rank sends a summary of every access to its memory's home, which finds the `sources`.
2. The homes tell readers their sources, and writers which *shipments* are wanted of them.
3. Each writer picks tags, and hands the readers each shipment's tag and real data.
4. Each rank fills the places that its accesses have kept on the tape.

A reader checks that its sources add up to what it really saw. Words that do not, or that have
raced, are lost, which is an error if the objective depends on them and any such memory is active.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.mpi import payloads
from mpiad.capture.mpi.linking import OUTSIDE
from mpiad.capture.mpi.remote import sources, windows
from mpiad.capture.mpi.remote.accesses import (
    Access,
    Read,
    RemoteAccesses,
    RemoteMemory,
    Write,
    word_type,
)
from mpiad.capture.mpi.remote.ordering import Clocks
from mpiad.capture.mpi.remote.sources import REPLACING, ReadSource, ReadSummary
from mpiad.capture.numpy.ufunc_table import JAX
from mpiad.capture.session import Session
from mpiad.capture.solvers.nodes import calls_of
from mpiad.runtime.group import Group
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Op, Value

_UFUNCS = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}
_ORDER_THEM = (
    "Complete one access before the other starts, and have the ranks synchronise in between: "
    "by a fence, a barrier or a message."
)
_RACE = "it reads data that rank {} may be writing at the same time, at {}.\n" + _ORDER_THEM
_CLASH = (
    "This writes to the same part of a window as rank {} does at {}, which is a race.\n"
    + _ORDER_THEM
)
_UNFOLLOWED = (
    "it reads what rank {} has written at {} with another dtype, or with a datatype or an "
    "operator that mpiad cannot follow.\n"
    "Read and write with one dtype, and accumulate with SUM, PROD, MAX, MIN or REPLACE."
)
_NOT_AS_FLOATS = (
    "This reads floats that rank {} has written at {} into a buffer that mpiad cannot follow.\n"
    "Read them into a NumPy array of the same dtype."
)
_INTO_INTEGERS = (
    "Active data is written to a window over an array of integers or bytes.\n"
    "Create the window over an array of floats, or with Win.Allocate."
)
_CHANGED = (
    "it reads a window or a file that has changed in a way that mpiad has not seen.\n"
    "Write to it only in recorded code, and leave a buffer alone until its call has completed."
)
_UNWRITTEN = (
    "it reads a part of a file that may hold active data, and that mpiad cannot trace to a write.\n"
    "Open the file inside the function, and write that part with a form of Write or Write_at."
)
_IN_A_RESIDUAL = (
    "This reads active data from a window or a file inside a solver's residual.\n"
    "Use messages in the residual."
)

_Key = tuple[int, int]  # An access's rank and number.


class _Span(NamedTuple):
    """The bytes from the first to the last of a write, before its displacement."""

    memory: RemoteMemory
    first: int
    end: int
    displacement: int

    @staticmethod
    def of(write: Write) -> "_Span":
        start, runs = write.extent.start, write.extent.runs
        first, end = (start + int(x) for x in (runs[[0, -1]] if runs.size else (0, 0)))
        return _Span(write.memory, first, end, write.extent.displacement)

    def overlaps(self, first: int, end: int, unit: int) -> bool:
        shift = self.displacement * unit
        return self.first + shift < end and first < self.end + shift


class _Order(NamedTuple):
    """Asks a writer for some words of a write."""

    write: int
    start: int  # Of the write, with its displacement.
    reader: int
    read: int
    runs: ndarray


class _Shipment(NamedTuple):
    """The words of one write that one read takes, in the order of their addresses."""

    data: ndarray
    tag: int | None  # Of the message that replays it. None for a constant, or on the same rank.


class _Verdict(NamedTuple):
    """What a home tells one rank."""

    reads: list[tuple[int, int, list[ReadSource]]]  # The number, the start and the sources of each.
    orders: list[_Order]
    refusals: list[tuple[int, str]]  # For accesses that are an error.


def link(session: Session, group: Group) -> None:
    """Complete the tape with the messages that stand for all accesses. Collective."""
    windows.finish(session)
    accesses = session.kept(RemoteAccesses)
    # What is only written, as output is, needs no messages.
    used = {x.memory for x in accesses.log if isinstance(x, Read) or not x.memory.is_file}
    writes = (x for x in accesses.log if isinstance(x, Write) and not x.memory.is_file)
    filled = {_Span.of(write) for write in writes if write.is_tracked}
    reports = group.gather((used, filled))
    wanted = {x for theirs, _ in reports for x in theirs if group.includes(x.members)}
    for (memory, first, end), node in accesses.marks.items():
        spans = (x for _, theirs in reports for x in theirs if x.memory == memory)
        if any(x.overlaps(first, end, accesses.units.get(memory, 1)) for x in spans):
            node.inputs = session.log.exposed.outputs
    delivery = _RemoteDelivery(session, group, accesses)
    if wanted:
        delivery.exchange(wanted)
    delivery.fill_places()


def _summary(rank: int, number: int, access: Access, clocks: Clocks) -> ReadSummary:
    extent = access.extent
    write = access if isinstance(access, Write) else None
    return ReadSummary(
        rank,
        number,
        access.start,
        access.end,
        clocks.at(access.start),
        extent._replace(offsets=None),
        0,
        write.op if write else None,
        access.is_local,
        access.is_atomic,
        is_tracked=bool(write and write.is_tracked),
        is_in_residual=isinstance(access, Read) and access.is_in_residual,
        has_data=bool(write and write.data is not None),
        site=access.site,
    )


def _located(summary: ReadSummary, unit: int) -> ReadSummary:
    """The summary with its displacement turned into bytes."""
    extent = summary.extent
    start = extent.start + extent.displacement * unit
    phases = (start + extent.runs) % (1 if extent.dtype is None else extent.dtype.itemsize)
    phase = int(phases[0]) if (phases == phases[0]).all() else None
    return summary._replace(extent=extent._replace(start=start, displacement=0), phase=phase)


def _within(access: Access, start: int, runs: ndarray) -> ndarray:
    """The indices of the access's words that begin in the runs."""
    assert access.extent.offsets is not None
    return np.flatnonzero(np.searchsorted(runs - start, access.extent.offsets, side="right") % 2)


def _differ(a: ndarray, b: ndarray) -> ndarray:
    bits = f"u{a.itemsize}"
    different: ndarray = a.view(bits) != b.view(bits)
    return different


class _RemoteDelivery:
    """One rank's side of the steps above."""

    def __init__(self, session: Session, group: Group, accesses: RemoteAccesses) -> None:
        self._session, self._tape, self._group = session, session.tape, group
        self._accesses = accesses
        self._comm = session.log.comms.for_accesses(group)
        (self._exposed,) = session.log.exposed.outputs
        self._reads: dict[int, tuple[int, list[ReadSource]]] = {}
        # For each write, the reader, the tag and the indices of the words of each message.
        self._sends: dict[int, list[tuple[int, int, ndarray]]] = defaultdict(list)
        self._shipments: dict[tuple[int, _Key], _Shipment] = {}  # By the read and the write.
        self._own: dict[tuple[int, int], ndarray] = {}  # The indices of those that need no message.

    def exchange(self, wanted: set[RemoteMemory]) -> None:
        group, log = self._group, self._accesses.log
        calls = calls_of(self._session)
        # A call that ran unrecorded may have written anything.
        nodes = [*(solve.node for solve in calls.solves), *(node for node, _ in calls.customs)]
        self._session.log.expose(value for node in nodes for value in node.outputs)

        clocks = Clocks(group, self._session.log)
        outgoing: list[dict[RemoteMemory, list[ReadSummary]]] = [
            defaultdict(list) for _ in group.members
        ]
        for number, access in enumerate(log):
            if (memory := access.memory) in wanted:
                home = group.members.index(memory.home)
                outgoing[home][memory].append(_summary(group.rank, number, access, clocks))
        verdicts = group.exchange(self._verdicts(group.exchange(outgoing)))

        for verdict in verdicts:
            self._reads |= {number: (start, found) for number, start, found in verdict.reads}
            for number, reason in verdict.refusals:
                access = log[number]
                self._tape.site = access.site
                is_own = reason == _INTO_INTEGERS
                value = access.value if is_own and isinstance(access, Write) else None
                self._tape.refuse(value or self._exposed, reason)
        orders = [order for verdict in verdicts for order in verdict.orders]
        places = group.gather([access.order for access in log])
        for writer, shipments in enumerate(group.exchange(self._shipped(orders, places))):
            for read, write, shipment in shipments:
                self._shipments[read, (writer, write)] = shipment

    def _verdicts(
        self, incoming: Sequence[dict[RemoteMemory, list[ReadSummary]]]
    ) -> list[_Verdict]:
        """Resolve the memories whose home this rank is."""
        members = self._group.members
        by_memory: dict[RemoteMemory, list[ReadSummary]] = defaultdict(list)
        for theirs in incoming:
            for memory, summaries in theirs.items():
                unit = self._accesses.units.get(memory, 1)
                by_memory[memory] += [_located(summary, unit) for summary in summaries]
        verdicts = [_Verdict([], [], []) for _ in members]
        for memory, summaries in by_memory.items():
            resolution = sources.resolve(summaries)
            for write, rival in () if memory.is_file else resolution.clashes:
                if write.extent.dtype is not None or rival.extent.dtype is not None:
                    reason = _CLASH.format(members[rival.rank], rival.site)
                    verdicts[write.rank].refusals.append((write.number, reason))
            for first, end in self._accesses.exact.get(memory, ()):
                for write in summaries:
                    low, high = write.extent.start + write.extent.runs[[0, -1]]
                    if write.is_tracked and low < end and first < high:
                        verdicts[write.rank].refusals.append((write.number, _INTO_INTEGERS))
            for read, found in resolution.sources:
                self._announce(verdicts, read, found)
        return verdicts

    def _announce(
        self, verdicts: list[_Verdict], read: ReadSummary, found: list[ReadSource]
    ) -> None:
        if read.extent.dtype is None:
            for _, write, _ in found:
                if write and write.is_tracked:
                    reason = _NOT_AS_FLOATS.format(self._group.members[write.rank], write.site)
                    verdicts[read.rank].refusals.append((read.number, reason))
            return
        if read.is_in_residual and any(write and write.is_tracked for _, write, _ in found):
            verdicts[read.rank].refusals.append((read.number, _IN_A_RESIDUAL))
            return
        verdicts[read.rank].reads.append((read.number, read.extent.start, found))
        for kind, write, runs in found:
            if write and kind == "write":
                order = _Order(write.number, write.extent.start, read.rank, read.number, runs)
                verdicts[write.rank].orders.append(order)

    def _shipped(
        self, orders: list[_Order], places: Sequence[list[int]]
    ) -> list[list[tuple[int, int, _Shipment]]]:
        """For each reader, the numbers of the read and the write, and their shipment.

        Messages with one tag match in order. So one gets a new tag if its read comes before that
        of an earlier message on each of the old ones.
        """
        group, log = self._group, self._accesses.log
        outgoing: list[list[tuple[int, int, _Shipment]]] = [[] for _ in group.members]
        latest: list[list[int]] = [[] for _ in group.members]  # The place of each tag's last read.
        for order in sorted(orders, key=lambda x: (log[x.write].order, places[x.reader][x.read])):
            write = log[order.write]
            assert isinstance(write, Write) and write.data is not None
            assert write.extent.offsets is not None
            indices = _within(write, order.start, order.runs)
            indices = indices[np.argsort(write.extent.offsets[indices], kind="stable")]
            tag = None
            if write.is_tracked and indices.size:
                if order.reader == group.rank:
                    self._own[order.read, order.write] = indices
                else:
                    place, ends = places[order.reader][order.read], latest[order.reader]
                    tag = next((n for n, end in enumerate(ends) if end < place), len(ends))
                    ends[tag : tag + 1] = [place]
                    self._sends[order.write].append((order.reader, tag, indices))
            shipment = _Shipment(write.data[indices], tag)
            outgoing[order.reader].append((order.read, order.write, shipment))
        return outgoing

    def fill_places(self) -> None:
        log = self._session.log
        numbered = sorted(enumerate(self._accesses.log), key=lambda pair: pair[1].order)
        for number, access in numbered:
            with self._at(access):
                if isinstance(access, Read):
                    self._deliver(number, access)
                    continue
                assert isinstance(access, Write)
                if access.value and not self._group.includes(access.memory.members):
                    self._tape.refuse(access.value, OUTSIDE)
                messages = [
                    log.post_send(self._comm, reader, tag, {(): self._taken(access, indices)})
                    for reader, tag, indices in self._sends.get(number, ())
                ]
                for message in messages:
                    log.complete_send(message)
        self._accesses.log.clear()

    @contextlib.contextmanager
    def _at(self, access: Access) -> Iterator[None]:
        """Have new nodes go to the access's place, and not to the end of the tape."""
        tape = self._tape
        tape.settle()
        entries, tape.entries, tape.site = tape.entries, [], access.site
        try:
            yield
            access.place += [entry for entry in tape.flattened() if isinstance(entry, Node)]
        finally:
            tape.entries = entries

    def _words(self, value: Value) -> Value:
        shape, dtype = value.type
        flat = self._session.reshaped(value, (int(np.prod(shape)),))
        return payloads.reinterpreted(self._session, flat, word_type(dtype))

    def _gathered(self, words: Value, positions: ndarray) -> Value:
        if _are_all(positions, words):
            return words
        operands = words, self._tape.constant(positions)
        return self._tape.emit(Op(tape_ops.gather), operands, (positions.shape, words.type[1]))

    def _scattered(self, words: Value, update: Value, positions: ndarray) -> Value:
        if _are_all(positions, words):
            return update
        operands = words, update, self._tape.constant(positions)
        return self._tape.emit(Op(tape_ops.scatter), operands, words.type)

    def _taken(self, write: Write, indices: ndarray) -> Value:
        """The value of some of a write's words."""
        assert write.value
        positions = indices if write.positions is None else write.positions[indices]
        return self._gathered(self._words(write.value), positions)

    def _deliver(self, number: int, read: Read) -> None:
        """Define the read's node by its sources."""
        node, seen = read.node, read.seen
        if node is None or seen is None:
            return
        everything = np.array([np.iinfo(np.int64).min // 2, np.iinfo(np.int64).max // 2])
        start, found = self._reads.get(number, (0, [ReadSource("unwritten", None, everything)]))
        parts = [(source, _within(read, start, source.runs)) for source in found]
        plan = _DeliveryPlan(read, seen)
        arrivals = []
        for (kind, write, _), indices in parts:
            if write is None:
                plan.take_as_seen(indices)
                if kind == "unwritten" and read.causes:
                    plan.losses.append((indices, _UNWRITTEN))
            elif kind == "write":
                key = write.rank, write.number
                shipment = self._shipments[number, key]
                assert read.extent.offsets is not None and write.op
                addresses, which = np.unique(read.extent.offsets[indices], return_inverse=True)
                arrived = self._arrived(number, key, shipment)
                if addresses.size != shipment.data.size:
                    plan.losses.append((indices, _CHANGED))
                elif indices.size:
                    plan.apply(write.op, indices, shipment.data[which])
                    arrivals.append((write.op, indices, self._gathered(arrived, which)))
            else:
                reason = _RACE if kind == "race" else _UNFOLLOWED
                plan.take_as_seen(indices)
                plan.losses.append(
                    (indices, reason.format(self._group.members[write.rank], write.site))
                )
        self._define(node, self._assembled(read, plan, arrivals))

    def _arrived(self, read: int, write: _Key, shipment: _Shipment) -> Value:
        """The value of a shipment on the reader's tape."""
        writer, number = write
        if shipment.tag is not None:
            log = self._session.log
            message = log.post_receive(self._comm)
            return log.complete_receive(message, writer, shipment.tag, {(): shipment.data})[0]
        if writer == self._group.rank and (read, number) in self._own:
            own = self._accesses.log[number]
            assert isinstance(own, Write)
            return self._taken(own, self._own[read, number])
        return self._tape.constant(shipment.data)

    def _assembled(
        self, read: Read, plan: "_DeliveryPlan", arrivals: list[tuple[str, ndarray, Value]]
    ) -> Value:
        """The words of the read's result."""
        assert read.node
        tape = self._tape

        def at(indices: ndarray) -> ndarray:
            return indices if read.positions is None else read.positions[indices]

        indices, bases = plan.bases()
        if read.is_local:
            words = self._words(read.node.inputs[0])
            if indices.size:
                words = self._scattered(words, tape.constant(bases), at(indices))
        else:
            constant = np.zeros_like(plan.seen)
            constant[indices] = bases
            words = tape.constant(constant)
        for op, indices, value in arrivals:
            if op not in REPLACING:
                combine = Op.of(tape_ops.elementwise, apply=JAX[_UFUNCS[op]], dtype=value.type[1])
                value = tape.emit(combine, (self._gathered(words, at(indices)), value), value.type)
            words = self._scattered(words, value, at(indices))
        for indices, reason in [*plan.losses, (plan.unexplained(), _CHANGED)]:
            if indices.size:
                causes = read.causes if reason is _UNWRITTEN else [self._exposed, *read.causes]
                real = plan.seen[indices]
                lost = tape.add(
                    Op.of(tape_ops.lost, reason=reason), causes, (real.shape, real.dtype)
                )
                lost.real = real
                self._session.log.races.append(lost)
                words = self._scattered(words, lost.outputs[0], at(indices))
        return words

    def _define(self, node: Node, words: Value) -> None:
        shape, dtype = node.outputs[0].type
        node.op = Op.of(tape_ops.reshape, shape=shape)
        node.inputs = (payloads.reinterpreted(self._session, words, dtype),)


def _are_all(positions: ndarray, words: Value) -> bool:
    return positions.shape == words.type[0] and bool((np.diff(positions) > 0).all())


class _DeliveryPlan:
    """A read's words as its sources would make them, to compare with what it has really seen."""

    def __init__(self, read: Read, seen: ndarray) -> None:
        self.seen = seen
        self.losses: list[tuple[ndarray, str]] = []
        self._expected = np.zeros_like(seen) if read.before is None else read.before.copy()
        self._has_no_base = np.zeros(seen.size, bool)
        self._is_combined = np.zeros(seen.size, bool)
        self._slack = np.zeros(seen.size)  # What rounding may make of another order of updates.
        self._updates = 0

    def take_as_seen(self, indices: ndarray) -> None:
        self._has_no_base[indices] = True
        self._expected[indices] = 0

    def apply(self, op: str, indices: ndarray, data: ndarray) -> None:
        if op in REPLACING:
            self._expected[indices] = data
            return
        old = self._expected[indices]
        with np.errstate(all="ignore"):
            self._expected[indices] = new = _UFUNCS[op](old, data)
            self._slack[indices] += np.finfo(data.dtype).eps * (abs(old) + abs(new))
        self._is_combined[indices] = True
        self._updates += 1

    def bases(self) -> tuple[ndarray, ndarray]:
        """The words that start from a constant, and those constants."""
        indices = np.flatnonzero(self._has_no_base)
        seen = self.seen[indices]
        with np.errstate(all="ignore"):
            less_updates = seen - self._expected[indices]
        return indices, np.where(self._is_combined[indices], less_updates, seen)

    def unexplained(self) -> ndarray:
        """The words that are not what their sources make."""
        is_off = _differ(self._expected, self.seen) & ~self._has_no_base
        with np.errstate(all="ignore"):
            is_close = abs(self._expected - self.seen) <= 2 * self._updates * self._slack
        is_close |= np.isnan(self._expected) & np.isnan(self.seen)
        return np.flatnonzero(is_off & ~(self._is_combined & is_close))
