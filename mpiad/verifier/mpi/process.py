"""One rank's side of MPI: what it has posted, what it is waiting for, and how it ends."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, ClassVar, NamedTuple, NoReturn

from mpiad.errors import Site, user_site
from mpiad.mpi_model import NOWHERE, Arrival, CommContext, Fault, Operation, RankStep, Reply
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import failures, loops

_MOST_UNSENT = 1000
_SECONDS_A_HOPELESS_POLL = 0.1  # So that a loop with a time limit reaches it.
_FEW_SLEEPS, _MOST_SLEEPS = 10, 10_000
_ASLEEP = (
    "{}: this loop sleeps and makes no MPI call, and has not ended while the other ranks went on."
)
_SECOND_THREAD = (
    "{}: {} is called from a second thread, and the verifier follows only one on each rank."
)


class Abandoned(BaseException):
    """The run is over, and this rank was still waiting."""


class Stopped(BaseException):
    """This rank cannot go on. Its faults or its gaps say why."""


class Label(NamedTuple):
    """What a call of mpi4py's stands for, when an interpreted jaxpr makes it."""

    call: str
    sweep: str
    reverses: int | None


class Process:
    current: ClassVar["Process | None"] = None
    is_live = False

    def __init__(self, rank: int, port: Callable[[RankStep], Reply]) -> None:
        """`port` returns once the step does."""
        self.rank, self._port = rank, port
        self.thread = threading.get_ident()
        self.call = ""  # The one of mpi4py's that is running.
        self.frame: FrameType | None = None  # Its caller's.
        self.label: Label | None = None
        self.is_initialized = self.is_finalized = self.is_abandoned = False
        self.skipped_seconds = self.ticks = 0.0
        self.comms: dict[int, Any] = {}  # By handle.
        self.files: dict[int, CommContext] = {}
        self._counts = Counter[Hashable]()
        self.attached: dict[str, Any] = {}  # Buffers for Bsend, by communicator.
        self.open: dict[int, Any] = {}  # The requests that have yet to be waited for.
        self.in_use: dict[Any, None] = {}  # Those of them that have buffers.
        self.on_second_thread: Callable[[str], None] = self.lack
        self.faults: list[Fault] = []
        self.gaps: list[str] = []
        self._latest: dict[str, int] = {}  # By kind, the number of the program's last operation.
        self._posts: list[Operation] = []
        self._listeners: dict[int, Callable[[Arrival], None]] = {}
        self._count, self._is_polling_in_vain = 0, False
        self._sleeps = 0  # Since it last waited for anything else.
        self._has_stopped, self._exit = False, NOWHERE

    @staticmethod
    def running() -> "Process | None":
        """The current one, if this is its thread."""
        process = Process.current
        return process if process and process.thread == threading.get_ident() else None

    @property
    def caller(self) -> str:
        """The module that has made the running call."""
        return self.frame.f_globals.get("__name__", "") if self.frame else ""

    @property
    def is_internal(self) -> bool:
        """Whether the running call is mpiad's own.

        Most of the recorder's are the program's, passed on.
        """
        return self.caller.startswith(
            ("mpiad.runtime.", "mpiad.gradient.", "mpiad.capture.mpi.mpi_objects")
        )

    @property
    def is_group(self) -> bool:
        """Whether the running call is one of those by which mpiad's ranks agree."""
        return self.caller == "mpiad.runtime.group"

    def operation(self, kind: Any, context: CommContext, **fields: Any) -> Operation:
        self._count += 1
        operation = Operation(
            kind,
            self.rank,
            self._count,
            fields.pop("call", self.call),
            user_site(self.frame),
            context,
            **fields,
        )
        operation.is_internal = self.is_internal
        if self.label:
            operation.call, operation.sweep, operation.reverses = self.label
            operation.is_interpreted = True
        elif not operation.is_internal:
            self._latest[kind] = operation.number
        return operation

    def message_id(self, kind: str) -> int:
        """The number of the operation behind a message of this kind that has just been recorded.

        The recorder may split a collective on pickled objects into sends and receives.
        """
        return max(self._latest.get(kind, 0), self._latest.get("collective", 0))

    def post(self, operation: Operation, listener: Callable[[Arrival], None]) -> None:
        """The model learns of it with the next step.

        `listener` is called after the one in which it completes.
        """
        if len(self._posts) >= _MOST_UNSENT or self._has_stopped:
            self.wait(())
        self._posts.append(operation)
        self._listeners[operation.number] = listener

    def wait(
        self, numbers: Sequence[int], wants: Any = "all", patience: Any = "blocks"
    ) -> Sequence[int]:
        """The operations that have completed."""
        if self._has_stopped:
            # The program has caught `Stopped`. This step never returns.
            self._port(self._last_step())
        if threading.get_ident() != self.thread:
            self.on_second_thread(_SECOND_THREAD.format(user_site(self.frame), self.call))
            raise SystemExit  # Which ends a thread in silence.
        step = self._step(
            self.label.call if self.label else self.call,
            user_site(self.frame),
            numbers,
            wants=wants,
            patience=patience,
        )
        step.is_bounded = patience == "polls" and self._is_polling_in_vain and loops.are_bounded()
        reply = self._port(step)
        if patience != "yields":
            self._sleeps, self._is_polling_in_vain = 0, reply.is_hopeless
        self.skipped_seconds += _SECONDS_A_HOPELESS_POLL * reply.is_hopeless
        for arrival in reply.arrivals:
            if listener := self._listeners.get(arrival.number):
                listener(arrival)
        return reply.completed

    def give_way(self) -> bool:
        """For a sleep.

        Returns whether it may be waiting for something outside MPI, such as another rank's file.
        """
        self._sleeps += 1
        if self._sleeps == 1:
            return False
        self.wait((), patience="yields")
        if self._sleeps <= _FEW_SLEEPS or loops.are_bounded():
            return False
        if self._sleeps > _MOST_SLEEPS:
            self.lack(_ASLEEP.format(user_site()))
        return True

    def adopt(self, request: MPI.Request) -> Any:
        """What stands for a request of the real MPI's."""
        self.lack(
            f"{user_site(self.frame)}: {self.call} is given a request that is a copy, or older than"
            " this run."
        )

    def count(self, key: Hashable) -> int:
        """How often it has asked for this key before."""
        self._counts[key] += 1
        return self._counts[key] - 1

    def forget(self, number: int) -> None:
        self._listeners.pop(number, None)

    def lack(self, gap: str = "") -> NoReturn:
        """Stop at what the model does not have, by default the running call."""
        self.gaps.append(
            gap or f"{user_site(self.frame)}: the verifier has no model of {self.call}."
        )
        self.stop()

    def stop(self) -> NoReturn:
        self._has_stopped = True  # Even if the program catches the exception.
        raise Stopped

    def run(self, main: Callable[[], None]) -> RankStep | None:
        """Its last step, or None if it has been abandoned."""
        try:
            main()
        except (Abandoned, Stopped):
            pass
        except BaseException as error:
            if isinstance(error, SystemExit) and error.code in (None, 0):
                self._exit = failures.users_site(error)
            elif not self._has_stopped:
                self._has_stopped = True
                if failures.is_mpiads(error):
                    self.gaps.append(failures.gap(error))
                else:
                    self.faults.append(failures.fault(self.rank, error))
        return None if self.is_abandoned else self._last_step()

    def _last_step(self) -> RankStep:
        return self._step(
            "", self._exit, (), wants="end", has_failed=self._has_stopped, unwaited=list(self.open)
        )

    def _step(self, call: str, site: Site, numbers: Sequence[int], **fields: Any) -> RankStep:
        step = RankStep(
            call,
            site,
            self._posts or (),
            numbers,
            faults=self.faults or (),
            gaps=self.gaps or (),
            **fields,
        )
        self._posts, self.faults, self.gaps = [], [], []
        return step
