"""The native record of one forward sweep's messages."""

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mpiad.errors import Error, Site, located
from mpiad.rules import Communicator
from mpiad.runtime import failure, native
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI

_open = weakref.WeakValueDictionary[int, "Tape"]()


class Tape:
    """Freed with this object, so also when the reverse sweep never runs."""

    def __init__(
        self, group: Group, adjoint_comms: Mapping[Communicator, Communicator], budget: float
    ) -> None:
        """What while loops store may take `budget` bytes, and so may a kernel's adjoint."""
        self.budget = budget
        self.shortcuts: list[Site] = []  # The first test in a kernel that may have skipped work.
        # It is raised when the sweep has ended, since other ranks wait until then.
        self.fault: Error | None = None
        self._group, self._adjoint_comms = group, adjoint_comms
        self.number = native.call("open_tape", ctypes.c_double(budget))
        _open[self.number] = self
        weakref.finalize(self, native.call, "close_tape", self.number)
        for comm, adjoint in adjoint_comms.items():
            native.call("set_adjoint_comm", self.number, comm.number, adjoint.number)

    @staticmethod
    def of(number: Any) -> "Tape":
        return _open[int(number)]

    def run(self, sweep: Callable[..., Any], *args: Any, waits_for_effects: bool = True) -> Any:
        """Collective.

        Call `sweep(tape, *args)`, and return once none of its messages is in flight.
        """
        if not all(map(self._group.label, self._adjoint_comms.values())):
            raise Error(
                located("A sweep has failed since this pullback was made. Call mpiad.vjp again.")
            )
        try:
            with self._group.together(communicates=True):
                with failure.native_errors():
                    results = jax.block_until_ready(sweep(np.int32(self.number), *args))
                    if waits_for_effects:
                        jax.effects_barrier()
                native.call("settle_tape", self.number)
                if self.fault:
                    raise self.fault
        except BaseException:
            self._group.retire_private()
            raise
        return results

    def settle(self) -> None:
        """Collective. Ends a sweep that ran as part of a larger program."""
        self.run(lambda tape: None, waits_for_effects=False)

    def compare(self) -> None:
        """Collective, after the sweep.

        An adjoint would go astray unless both ends of its message were taped.
        """
        native.call("census", self.number)
        group, comms = self._group, {comm.number: comm for comm in self._adjoint_comms}
        outgoing: list[dict[Any, Any]] = [{} for _ in group.members]
        sites = {}
        for line in native.text().splitlines():
            *numbers, site = line.split(" ", 6)
            number, peer, tag, is_send, digest, count = map(int, numbers)
            if peer != MPI.PROC_NULL:
                rank = group.members.index(comms[number].members[peer])
                channel = group.label(self._adjoint_comms[comms[number]]), tag, bool(is_send)
                outgoing[rank][channel], sites[rank, channel] = (digest, count), site
        incoming = group.exchange(outgoing)
        with group.together():
            for (rank, (label, tag, is_send)), site in sites.items():
                mine, theirs = (
                    outgoing[rank][label, tag, is_send],
                    incoming[rank].get((label, tag, not is_send), (0, 0)),
                )
                if mine != theirs:
                    did, they_did = ("sends", "receives") if is_send else ("receives", "sends")
                    raise Error(
                        f"rank {MPI.COMM_WORLD.rank}, {site}\nThis rank {did} {mine[1]} inexact"
                        f" message(s) with tag {tag}, and rank {group.members[rank]} {they_did}"
                        f" {theirs[1]}{', but other ones or as another dtype' if mine[1] == theirs[1] else ''}.\nSend"
                        " and receive each inside the differentiated function, with mpiad.ops and"
                        " the same dtype at both ends."
                    )
