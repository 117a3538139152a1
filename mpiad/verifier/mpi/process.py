"""One rank's side of MPI: what it has posted, what it is waiting for, and how it ends."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, ClassVar, NamedTuple, NoReturn

from mpiad.errors import Site, user_site
from mpiad.mpi_model import (
    NOWHERE,
    Arrival,
    CommContext,
    Fault,
    Mention,
    Operation,
    RankStep,
    Reply,
)
from mpiad.mpi_model.operations import OperationKind, Persistence, Wants
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import failures, loops
from mpiad.verifier.mpi.handles import Handles
from mpiad.verifier.mpi.stretches import Stretches
from mpiad.verifier.mpi.tracing import Tracer

_MOST_UNSENT = 1000
# MPICH has about 2,000 contexts for communicators and windows, and mpi4py has 32 operators.
_MOST_UNFREED = {"communicators": 1000, "windows": 1000, "operators": 32}
_SECONDS_A_HOPELESS_POLL = 0.1  # So that a loop with a time limit reaches it.
_FEW_SLEEPS, _MOST_SLEEPS = 10, 10_000
_ASLEEP = (
    "{}: this loop sleeps and makes no MPI call, and has not ended while the other ranks went on."
)
_SECOND_THREAD = (
    "{}: {} is called from a second thread, and the verifier follows only one on each rank."
)
_OLDER = "{}: {} is given a request that is older than this run."
_UNFREED = "A rank holds {:,} {} at once, and MPI will run out of them."
_FREE_THEM = "Call Free on each once it has been used, or make one outside the loop."
_INTERNAL = ("mpiad.runtime.", "mpiad.gradient.", "mpiad.capture.mpi.mpi_objects")


class Abandoned(BaseException):
    """The run is over, and this rank was still waiting."""


class Stopped(BaseException):
    """The rank cannot go on, for a reason that is among its faults or its gaps."""


class Label(NamedTuple):
    """What a call of mpi4py's stands for, when an interpreted jaxpr makes it."""

    call: str
    sweep: str
    reverses: int | None


class Monitor:
    """Tells the model what the program has done to some memory between its calls of MPI."""

    def check(self) -> None:
        """Post what has happened since the last check."""

    def end(self) -> None:
        """Make the last check, when the program has ended by itself."""
        self.check()

    def close(self) -> None:
        """Give back what is held of the real MPI's."""


class Process:
    """One rank in one run. The stand-ins keep their tables here, and each defines its entries."""

    current: ClassVar["Process | None"] = None
    is_live = False

    def __init__(self, rank: int, port: Callable[[RankStep], Reply], stretches: Stretches) -> None:
        """`port` hands a step to the model, and returns once the step does."""
        self.rank = rank
        self._port = port
        self.stretches = stretches
        self.thread = threading.get_ident()
        self.on_second_thread: Callable[[str], None] = self.lack

        self.call = ""  # The one of mpi4py's that is running.
        self.frame: FrameType | None = None  # Its caller's.
        self.label: Label | None = None
        self.is_initialized = self.is_finalized = self.is_abandoned = False
        self.is_adopting = False  # Whether an older request is being made anew.
        self.knows_tag_bound = False  # Whether the program has asked for TAG_UB.
        self.skipped_seconds = self.ticks = 0.0
        self.fruitless_polls = 0  # Of requests that were posted only to be polled, in a row.
        self.idle_calls = 0  # Of Waitany and its kin with no active request, since the last step.

        # These are by handle, but for the buffers for Bsend, which are by communicator.
        self.comms: dict[int, Any] = {}
        self.windows: dict[int, Any] = {}
        self.keyvals: dict[int, Any] = {}
        self.attached: dict[str, Any] = {}
        self.files: dict[int, CommContext] = {}
        self.uncommitted: set[int] = set()  # Datatypes.
        self.fatal: set[int] = set()  # Communicators and windows whose errors end the job.
        self.requests = Handles[Any](MPI.REQUEST_NULL)
        self.messages = Handles[Operation](MPI.MESSAGE_NULL)  # With their receives.
        self.groups = Handles[Sequence[int]](MPI.GROUP_NULL)
        self.operators = Handles[MPI.Op](MPI.OP_NULL)

        self.open: dict[int, Any] = {}  # By number, the transfers that have yet to be waited for.
        self.in_use: dict[Any, None] = {}  # The ones among them that have buffers.
        self.monitors: list[Monitor] = []
        self.tracer = Tracer()

        # For the next step.
        self.faults: list[Fault] = []
        self.gaps: list[str] = []
        self._posts: list[Operation] = []

        self._listeners: dict[int, Callable[[Arrival], None]] = {}
        self._counts = Counter[Hashable]()
        self._latest: dict[str, int] = {}  # By kind, the number of the program's last operation.
        self._operations = 0
        self._sleeps = 0  # Since it last waited for anything else.
        self._has_failed_a_poll = False  # In its last step, but for sleeps.
        self._is_polling_in_vain = self._is_checking = self._has_stopped = False
        self._exit = NOWHERE

    @staticmethod
    def running() -> "Process | None":
        """The current process, if this is its thread."""
        process = Process.current
        return process if process and process.thread == threading.get_ident() else None

    @property
    def site(self) -> Site:
        """The program's line that has made the running call."""
        return user_site(self.frame) if self.frame else NOWHERE

    @property
    def caller(self) -> str:
        """The module that has made the running call."""
        return self.frame.f_globals.get("__name__", "") if self.frame else ""

    @property
    def is_from_mpiad(self) -> bool:
        """Whether mpiad makes the running call, be it only to pass on the program's."""
        return self.caller.startswith("mpiad.")

    @property
    def is_internal(self) -> bool:
        """Whether mpiad makes the running call for its own ends."""
        return self.caller.startswith(_INTERNAL)

    @property
    def is_group(self) -> bool:
        """Whether the running call is one of those by which mpiad's ranks agree."""
        return self.caller == "mpiad.runtime.group"

    def operation(self, kind: OperationKind, context: CommContext, **fields: Any) -> Operation:
        """A new operation for the running call, which has yet to be posted."""
        if self.monitors and "access" not in fields:
            self.check_memory()
        self._operations += 1
        call = fields.pop("call", self.call)
        site = fields.pop("site", None) or user_site(self.frame)
        operation = Operation(kind, self.rank, self._operations, call, site, context, **fields)
        operation.is_internal = self.is_internal or kind in ("local", "turn")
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

    def post(self, operation: Operation, listener: Callable[[Arrival], None] | None = None) -> None:
        """Post an operation, of which the model learns with the next step.

        `listener` is called after the step in which the operation completes.
        """
        if len(self._posts) >= _MOST_UNSENT or self._has_stopped:
            self._hand_over(self._step(self.call, user_site(self.frame), ()))
        self._posts.append(operation)
        if listener:
            self._listeners[operation.number] = listener

    def post_local(self, context: CommContext, **fields: Any) -> Operation:
        operation = self.operation("local", context, **fields)
        self.post(operation)
        return operation

    def take_turn(self, window: CommContext, target: int, mode: str) -> Operation:
        """Wait until this rank has a lock, or may make an atomic access."""
        turn = self.operation("turn", window, peer=target, mode=mode)
        self.post(turn)
        self.wait([turn.number])
        return turn

    def wait(
        self,
        numbers: Sequence[int],
        wants: Wants = "all",
        patience: Persistence = "blocks",
        drains: bool = False,
    ) -> Sequence[int]:
        """Make a step, and return the numbers of the operations that it completes."""
        if self.monitors:
            self.check_memory()
        call = self.label.call if self.label else self.call
        step = self._step(call, user_site(self.frame), numbers)
        step.wants, step.patience, step.drains = wants, patience, drains
        if patience == "polls" and self._is_polling_in_vain:
            step.is_bounded = loops.are_bounded()
        elif patience == "polls" and self._has_failed_a_poll:
            step.progress = loops.progress(self.frame)
        return self._hand_over(step)

    def _hand_over(self, step: RankStep) -> Sequence[int]:
        if self._has_stopped:
            # The program has caught `Stopped`. This step never returns.
            self._port(self._as_the_last(step))
        if threading.get_ident() != self.thread:
            self.on_second_thread(_SECOND_THREAD.format(user_site(self.frame), self.call))
            raise SystemExit  # Which ends a thread in silence.
        reply = self._port(step)
        if step.patience != "yields":
            self._sleeps = self.idle_calls = 0
            self._is_polling_in_vain = reply.is_hopeless
            self._has_failed_a_poll = not reply.completed
        self.skipped_seconds += _SECONDS_A_HOPELESS_POLL * reply.is_hopeless
        for arrival in reply.arrivals:
            if listener := self._listeners.get(arrival.number):
                listener(arrival)
        return reply.completed

    def check_memory(self) -> None:
        if self._is_checking:
            return
        self._is_checking = True
        try:
            for monitor in list(self.monitors):
                monitor.check()
        finally:
            self._is_checking = False

    def give_way(self) -> bool:
        """Let the other ranks run, if this one sleeps or spins for the second time in a row.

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

    def adopt(self, request: MPI.Request) -> MPI.Request:
        """The model's request that stands for one of the real MPI's."""
        self.lack(_OLDER.format(self.site, self.call))

    def note_made(self, what: str, held: int) -> None:
        """Report a rank that is about to make one too many of something scarce."""
        if held >= _MOST_UNFREED[what]:
            mention = Mention(self.rank, self.call, self.site)
            headline = _UNFREED.format(held, what)
            self.faults.append(Fault("resource-leak", headline, [mention], _FREE_THEM))
            self.stop()

    def count(self, key: Hashable) -> int:
        """How often the rank has asked for this key before."""
        self._counts[key] += 1
        return self._counts[key] - 1

    def forget(self, number: int) -> None:
        self._listeners.pop(number, None)

    def lack(self, gap: str = "") -> NoReturn:
        """Stop at what the model does not have, by default the running call."""
        default = f"{user_site(self.frame)}: the verifier has no model of {self.call}."
        self.gaps.append(gap or default)
        self.stop()

    def stop(self) -> NoReturn:
        self._has_stopped = True  # Even if the program catches the exception.
        raise Stopped

    def run(self, main: Callable[[], None]) -> RankStep | None:
        """Run the program, and return its last step, or None if it has been abandoned."""
        try:
            try:
                main()
            except SystemExit as ending:
                if ending.code not in (None, 0):
                    raise
                self._exit = failures.users_site(ending)
            finally:
                self.tracer.stop()
            self._is_checking = True
            for monitor in list(self.monitors) if not self._has_stopped else ():
                monitor.end()
        except (Abandoned, Stopped):
            pass
        except BaseException as error:
            self._note_failure(error)
        return None if self.is_abandoned else self._as_the_last(self._step("", self._exit, ()))

    def close(self) -> None:
        """Leave nothing behind that could do harm on the real MPI, once the run is over."""
        for handles in (self.requests, self.messages, self.groups, self.operators):
            handles.close()
        for monitor in list(self.monitors):
            monitor.close()

    def _note_failure(self, error: BaseException) -> None:
        if self._has_stopped:
            return
        self._has_stopped = True
        if failures.is_mpiads(error):
            self.gaps.append(failures.gap(error))
        else:
            self.faults.append(failures.fault(self.rank, error))

    def _as_the_last(self, step: RankStep) -> RankStep:
        return RankStep(
            "",
            self._exit,
            step.posts,
            wants="end",
            faults=step.faults,
            gaps=step.gaps,
            has_failed=self._has_stopped,
            unwaited=list(self.open),
        )

    def _step(self, call: str, site: Site, numbers: Sequence[int]) -> RankStep:
        step = RankStep(call, site, self._posts or (), numbers)
        step.faults = self.faults or ()
        step.gaps = self.gaps or ()
        self._posts, self.faults, self.gaps = [], [], []
        return step
