"""The back end of ranks that run on the model of MPI."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import compat
from mpiad.capture.mpi import persistent
from mpiad.compat.cpython import replaced
from mpiad.mpi_table import Role
from mpiad.rules import RULES, Context
from mpiad.runtime import backend, job, native, neighbourhoods
from mpiad.runtime.departures import Company, Notices
from mpiad.runtime.mpi import MPI
from mpiad.runtime.requests import Requests
from mpiad.runtime.waiting import Absentee, nobody
from mpiad.runtime.watchdog import Watchdog
from mpiad.tables import Recent
from mpiad.typing import PyTree
from mpiad.verifier.mpi import Process
from mpiad.verifier.mpi.requests import state_of
from mpiad.verifier.programs.interpreter import Interpreter
from mpiad.verifier.programs.requests import ModelRequests
from mpiad.verifier.programs.runtime import Runtime

# Of communicators and tapes. It is beyond the native tables, since those of either side may outlive
# the verifier.
_FIRST_NUMBER = 1 << 30

_runtimes: weakref.WeakKeyDictionary[Process, Runtime] = weakref.WeakKeyDictionary()
_tape_numbers = itertools.count(_FIRST_NUMBER)


def runtime() -> Runtime:
    """The requests and tapes of the running rank."""
    process = _process()
    return _runtimes.get(process) or _runtimes.setdefault(process, Runtime(weakref.proxy(process)))


def _process() -> Process:
    assert Process.current
    return Process.current


class _ModelCompany(Company):
    """Counts nothing, since the model itself finds a wait for a rank that has finished."""

    def enter(self) -> None:
        pass


class SimulatedBackend(backend.Backend):
    """Interprets programs, and sends their messages through the model.

    The verifier explores runs of the function, and only their messages matter. The model sees every
    wait, so nothing polls and nothing is watched.
    """

    refines_derivatives = may_replay = runs_solvers = False

    watchdog = Watchdog()
    _kept = {}  # noqa: RUF012  # One for all instances, so that a run finds the blocks of the last.

    def __init__(self, may_share_process: bool) -> None:
        self.may_share_process = may_share_process
        self._text = ""
        self._tape_owners = weakref.WeakValueDictionary[int, Runtime]()
        self._programs: dict[int, Recent[Hashable, Any]] = {}  # By rank.

    def programs(self) -> Recent[Hashable, Any]:
        return self._programs.setdefault(_process().rank, Recent(backend.PROGRAMS_KEPT))

    def compile(
        self, function: Callable[..., PyTree], shapes: tuple[PyTree, ...]
    ) -> Callable[..., PyTree]:
        return jax.jit(function)

    def requests(self, context: Context, dtype: np.dtype) -> Requests:
        return ModelRequests(lambda: runtime().table, context, dtype)

    def message_id(self, role: Role) -> int:
        return _process().message_id(role)

    def call(self, name: str, *args: object) -> int:
        return getattr(self, f"_{name}")(*args) or 0

    def text(self) -> str:
        return self._text

    def completes(self, request: MPI.Request, seconds: float) -> bool:
        """Wait only for as long as another rank can go on."""
        (transfer,) = state_of(_process(), request).transfers
        return bool(_process().wait(transfer.numbers, patience="gives up")) and request.Wait()

    def wait(self, request: MPI.Request, what: str, absentee: Absentee = nobody) -> None:
        request.Wait()

    def start(self) -> MPI.Intracomm:
        return self.duplicate(MPI.COMM_WORLD, job.IMPORTING)

    def company(self, members: Sequence[int]) -> Company:
        return _ModelCompany(members)

    def notices(self, comm: MPI.Intracomm, members: Sequence[int]) -> Notices:
        return Notices(MPI.COMM_NULL, members)

    def prepare(self, comm: MPI.Intracomm) -> None:
        pass

    def neighbourhood(self, method: str, comm: MPI.Comm) -> neighbourhoods.NeighbourEdges:
        return neighbourhoods.as_in_the_standard(comm)

    # The functions of native/exports.cc that Python calls.

    def _add_comm(self, handle: Any, members: Any, size: int, is_private: bool) -> int:
        process = _process()
        comm = process.comms[handle.value]
        if comm.original:
            return native.call("add_comm", handle, members, size, is_private)
        number = _FIRST_NUMBER + process.count("numbered")
        if is_private:
            runtime().table.private[number] = comm.made
        return number

    def _remove_comm(self, number: int) -> None:
        if number < _FIRST_NUMBER:
            native.call("remove_comm", number)

    def _open_tape(self, budget: Any) -> int:
        self._tape_owners[number := next(_tape_numbers)] = runtime()
        runtime().open_tape(number)
        return number

    def _close_tape(self, number: int) -> None:
        """The garbage collector calls this, on any rank."""
        if number < _FIRST_NUMBER:
            native.call("close_tape", number)
        elif owner := self._tape_owners.pop(number, None):
            owner.close_tape(number)

    def _set_adjoint_comm(self, tape: int, comm: int, adjoint: int) -> None:
        runtime().table.adjoint_comms[tape][comm] = adjoint

    def _settle_tape(self, tape: int) -> None:
        runtime().settle(tape)

    def _census(self, tape: int) -> None:
        self._text = runtime().table.census(tape)


def _interpret(program: compat.Program, args: Sequence[Any]) -> list[Any]:
    return list(map(jnp.asarray, Interpreter(runtime().call).run(program, args)))


def _run_eagerly(name: str, *operands: Any, **params: Any) -> list[Any]:
    return list(map(jnp.asarray, runtime().call(name, *operands, **params)))


@contextmanager
def installed(may_share_process: bool = True) -> Iterator[None]:
    """Have mpiad run on the model for the length of the block, within `mpi.installed`."""
    with ExitStack() as stack:
        stack.enter_context(replaced(backend, current=SimulatedBackend(may_share_process)))
        stack.enter_context(compat.interpreting_ordered(_interpret))
        for primitive, rule in RULES.items():
            stack.enter_context(
                replaced(primitive, impl=functools.partial(_run_eagerly, rule.name))
            )
        persistent.install()
        yield
