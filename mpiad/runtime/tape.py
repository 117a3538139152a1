"""The native record of one forward sweep's messages."""

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsInt

import jax
import numpy as np

from mpiad.errors import Error, Site, located
from mpiad.mpi_table import Role
from mpiad.rules import Communicator
from mpiad.runtime import backend, failure, requests
from mpiad.runtime.arrivals import Arrivals, Muting, Share
from mpiad.runtime.group import Group, Label
from mpiad.runtime.mpi import MPI

_Channel = tuple[Label | None, int, bool]  # A communicator, a tag, and whether this rank sends.

_open = weakref.WeakValueDictionary[int, "MessageTape"]()
_ROLES = {"receive": 0, "send": 1, "collective": 2}  # As native/tape.h numbers them.

# A message that the program itself has completed: its communicator, its role, its peer and tag, and
# its bytes. Those of a collective are zeros.
PastMessage = tuple[Communicator, Role, Any, int]


class MessageTape:
    """Owns a tape in the back end, which compiled code knows by its `number`.

    The tape is freed with this object, so also when the backward sweep never runs.
    """

    def __init__(
        self, group: Group, adjoint_comms: Mapping[Communicator, Communicator], budget: float
    ) -> None:
        """What while loops store may take `budget` bytes, and so may a kernel's adjoint."""
        self.budget = budget
        self.shortcuts: list[Site] = []  # The first test in a kernel that may have skipped work.
        self.divisors: list[int] = []  # Each kernel's sum of the exponents of its active divisors.
        self.outcomes: list[int] = []  # Each shaken kernel's checksum of its kinks' sides.
        # An error that is raised only when the sweep has ended, since other ranks wait until then.
        self.fault: Error | None = None
        self._group, self._adjoint_comms = group, adjoint_comms
        self._shares: list[Share] | None = None  # Backward sweeps read those that were muted.
        self.number = backend.current.call("open_tape", ctypes.c_double(budget))
        _open[self.number] = self
        weakref.finalize(self, _close, self.number)
        for comm, adjoint in adjoint_comms.items():
            backend.current.call("set_adjoint_comm", self.number, comm.number, adjoint.number)

    @staticmethod
    def of(number: SupportsInt) -> "MessageTape":
        return _open[int(number)]

    def run(self, sweep: Callable[..., Any], *args: object, waits_for_effects: bool = True) -> Any:
        """Call `sweep(number, *args)`, and return once no message is in flight. Collective."""
        if not all(map(self._group.label, self._adjoint_comms.values())):
            text = "A sweep has failed since this pullback was made. Call mpiad.vjp again."
            raise Error(located(text))
        try:
            with self._group.together(communicates=True):
                with failure.native_errors():
                    results = jax.block_until_ready(sweep(np.int32(self.number), *args))
                    if waits_for_effects:
                        jax.effects_barrier()
                backend.current.call("settle_tape", self.number)
                requests.end_loans(self.number)
                if self.fault:
                    raise self.fault
        except BaseException:
            self._group.retire_private()
            raise
        return results

    def settle(self) -> None:
        """End a sweep that ran as part of a larger program. Collective."""
        self.run(lambda tape: None, waits_for_effects=False)

    def note(self, messages: Sequence[PastMessage]) -> list[int]:
        """Put messages on the tape, in the order of their posts, and return their requests."""
        fields = [(comm.number, _ROLES[role], *to, size) for comm, role, to, size in messages]
        rows = np.array(fields, np.int64).reshape(-1, 5)
        backend.current.call("note_messages", self.number, rows.ctypes, len(rows))
        return list(rows[:, 0].tolist())

    def run_muted(
        self, arrivals: Arrivals, muting: Muting, sweep: Callable[..., Any], *args: object
    ) -> tuple[Any, Muting]:
        """Like `run`, for a forward sweep that reads the `arrivals`. Collective.

        The second result says which of its messages were the function's. The sweep counts only if
        that is all of `muting`.
        """
        rows, self._shares = arrivals.table(muting), arrivals.shares
        backend.current.call("mute_tape", self.number, rows.ctypes, len(rows), muting is Muting.ALL)
        try:
            results = self.run(sweep, *args)
        finally:
            has_the_operands = backend.current.call("unmute_tape", self.number)
        alike = Muting.ALL if has_the_operands else Muting.POINT_TO_POINT
        return results, min(self._group.gather(Muting.NOTHING if self._first_mismatch() else alike))

    def leverage(self) -> float:
        """This rank's part in the leverage of the muted sums, over the backward sweeps so far."""
        leverage = ctypes.c_double()
        backend.current.call("leverage", self.number, ctypes.byref(leverage))
        return leverage.value

    def compare(self) -> None:
        """Check, after the sweep, that both ends of each message were taped. Collective.

        An adjoint would otherwise go astray.
        """
        error = self._first_mismatch()
        with self._group.together():
            if error:
                raise error

    def _first_mismatch(self) -> Error | None:
        """Exchange a digest and a count of the messages on each channel. Collective."""
        backend.current.call("census", self.number)
        group = self._group
        comms = {comm.number: comm for comm in self._adjoint_comms}
        outgoing: list[dict[_Channel, tuple[int, int]]] = [{} for _ in group.members]
        sites = {}
        for line in backend.current.text().splitlines():
            *numbers, site = line.split(" ", 6)
            number, peer, tag, is_send, digest, count = map(int, numbers)
            if peer != MPI.PROC_NULL:
                rank = group.members.index(comms[number].members[peer])
                channel = group.label(self._adjoint_comms[comms[number]]), tag, bool(is_send)
                outgoing[rank][channel] = digest, count
                sites[rank, channel] = site
        incoming = group.exchange(outgoing)
        for (rank, channel), site in sites.items():
            label, tag, sends = channel
            mine = outgoing[rank][channel]
            theirs = incoming[rank].get((label, tag, not sends), (0, 0))
            if mine != theirs:
                return _mismatch(site, channel, group.members[rank], mine[1], theirs[1])
        return None


def _mismatch(site: str, channel: _Channel, peer: int, count: int, peers_count: int) -> Error:
    _, tag, sends = channel
    does, peer_does = ("sends", "receives") if sends else ("receives", "sends")
    remark = ", but other ones or as another dtype" if count == peers_count else ""
    return Error(
        f"rank {MPI.COMM_WORLD.rank}, {site}\n"
        f"This rank {does} {count} inexact message(s) with tag {tag}, "
        f"and rank {peer} {peer_does} {peers_count}{remark}.\n"
        "Send and receive each inside the differentiated function, "
        "with mpiad.ops and the same dtype at both ends."
    )


def _close(number: int) -> None:
    """The back end that is current when a tape is collected may not be the one that opened it."""
    backend.current.call("close_tape", number)
