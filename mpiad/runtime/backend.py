"""The back end: all that differs between real ranks and ranks on the verifier's model of MPI.

mpiad's own code runs unchanged under the verifier. Wherever it would reach the native library, XLA,
the clock or the process as a whole, it asks `current`, which the verifier replaces with its
`SimulatedBackend`. Read it as `backend.current` each time, and never ask which kind it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from mpiad.mpi_table import Role
from mpiad.rules import Context
from mpiad.runtime import compiling, job, native, neighbourhoods, waiting
from mpiad.runtime.departures import Company, Notices
from mpiad.runtime.mpi import MPI
from mpiad.runtime.neighbourhoods import NeighbourEdges
from mpiad.runtime.requests import NativeRequests, Requests
from mpiad.runtime.waiting import Absentee, nobody
from mpiad.runtime.watchdog import ThreadWatchdog, Watchdog
from mpiad.tables import Recent
from mpiad.typing import PyTree

T = TypeVar("T")

PROGRAMS_KEPT = 32


class Backend(ABC):
    """What runs this rank's programs and carries their messages."""

    # Whether the program may be run again, or run more finely, to check or improve a derivative.
    refines_derivatives: bool
    # Whether a call may replay an earlier recording in place of running the function.
    may_replay: bool
    # Whether a solver's own block can run. If not, a recording has to be one jaxpr.
    runs_solvers: bool
    # Whether some of the process's threads and objects may belong to other ranks.
    may_share_process: bool

    watchdog: Watchdog
    _kept: dict[type, Any]

    def kept(self, kind: type[T]) -> T:
        """The back end's one instance of a cache, since what is made for it runs on no other."""
        if kind not in self._kept:
            self._kept[kind] = kind()
        return self._kept[kind]

    @abstractmethod
    def programs(self) -> Recent[Hashable, Any]:
        """Where this rank keeps whole programs, with all that has been compiled from them."""

    @abstractmethod
    def compile(
        self, function: Callable[..., PyTree], shapes: tuple[PyTree, ...]
    ) -> Callable[..., PyTree]:
        """Turn a function that stages a program into one that runs it, for these arguments."""

    @abstractmethod
    def requests(self, context: Context, dtype: np.dtype) -> Requests:
        """The posts and waits for one line of a program that is not compiled."""

    @abstractmethod
    def message_id(self, role: Role) -> int:
        """The id of the program's latest message in this role, or 0 if messages are not traced."""

    @abstractmethod
    def call(self, name: str, *args: object) -> int:
        """Call a function of native/exports.cc on communicators or tapes, by its name there."""

    @abstractmethod
    def text(self) -> str:
        """The text that the last such call has made."""

    @abstractmethod
    def completes(self, request: MPI.Request, seconds: float) -> bool:
        """Wait for a request, but give up after about so long."""

    @abstractmethod
    def wait(self, request: MPI.Request, what: str, absentee: Absentee = nobody) -> None:
        """Wait for a request, but never in silence. `what` names the call that the others miss."""

    def duplicate(
        self, comm: MPI.Intracomm, what: str, absentee: Absentee = nobody
    ) -> MPI.Intracomm:
        """A `waiting.bare_copy`, made once all ranks have come. Collective."""
        self.wait(comm.Ibarrier(), what, absentee)
        return waiting.bare_copy(comm)

    @abstractmethod
    def start(self) -> MPI.Intracomm:
        """Set this rank up, and return a duplicate of the world. Collective."""

    @abstractmethod
    def company(self, members: Sequence[int]) -> Company:
        """What tells whether one of these ranks has finished."""

    @abstractmethod
    def notices(self, comm: MPI.Intracomm, members: Sequence[int]) -> Notices:
        """What tells whether a rank has left the function by an exception. Collective."""

    @abstractmethod
    def prepare(self, comm: MPI.Intracomm) -> None:
        """Get a communicator of the user's ready for calls under the watchdog. Collective."""

    @abstractmethod
    def neighbourhood(self, method: str, comm: MPI.Comm) -> NeighbourEdges:
        """How the blocks pair up in a method of mpi4py's, such as "Ineighbor_alltoallv"."""


class RealBackend(Backend):
    """A process of its own, with XLA, the native library and the MPI that mpi4py has loaded."""

    refines_derivatives = may_replay = runs_solvers = True
    may_share_process = False

    def __init__(self) -> None:
        self.watchdog = ThreadWatchdog()
        self._kept = {}
        self._programs = Recent[Hashable, Any](PROGRAMS_KEPT)

    def programs(self) -> Recent[Hashable, Any]:
        return self._programs

    def compile(
        self, function: Callable[..., PyTree], shapes: tuple[PyTree, ...]
    ) -> Callable[..., PyTree]:
        return compiling.compile_ahead(function, shapes)

    def requests(self, context: Context, dtype: np.dtype) -> Requests:
        return NativeRequests(context, dtype)

    def message_id(self, role: Role) -> int:
        return 0

    def call(self, name: str, *args: object) -> int:
        return native.call(name, *args)

    def text(self) -> str:
        return native.text()

    def completes(self, request: MPI.Request, seconds: float) -> bool:
        return waiting.completes(request, seconds)

    def wait(self, request: MPI.Request, what: str, absentee: Absentee = nobody) -> None:
        waiting.wait(request, what, absentee)

    def start(self) -> MPI.Intracomm:
        return job.start()

    def company(self, members: Sequence[int]) -> Company:
        return Company(members)

    def notices(self, comm: MPI.Intracomm, members: Sequence[int]) -> Notices:
        return Notices(comm.Dup(), members)

    def prepare(self, comm: MPI.Intracomm) -> None:
        # mpi4py's first reduction of objects blocks all threads, and the watchdog too.
        MPI.Intracomm(comm).allreduce(0)

    def neighbourhood(self, method: str, comm: MPI.Comm) -> NeighbourEdges:
        return neighbourhoods.as_paired_by(method, comm)


current: Backend = RealBackend()


class PerRank(Generic[T]):
    """A module's variable of which each rank has its own `value`.

    Simulated ranks share mpiad's modules, so the verifier swaps the value when another rank runs.
    """

    every: ClassVar[list["PerRank[Any]"]] = []

    def __init__(self, initial: Callable[[], T]) -> None:
        self.initial = initial
        self.value = initial()
        PerRank.every.append(self)
