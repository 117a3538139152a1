"""Requests, and every form of Wait and Test."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mpiad.mpi_model import Fault, Mention
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import handles, leases, loops
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import stand_in
from mpiad.verifier.mpi.transfers import ModelTransfer, fill

Start = Callable[[], ModelTransfer]
Quantity = Literal["all", "any", "some"]

# A loop that posts a request for each poll is stopped after so many failures in a row: the first
# if it drops its requests, and else the second.
_MOST_DROPPED, _MOST_FRUITLESS = 200, 2000
_PILING_UP = (
    "A loop posts a new {} for each poll. A forgotten one is the first to complete, so the loop "
    "need never end."
)
_POST_ONCE = "Post it once, before the loop, and test that request. Iprobe needs no request."
_FRUITLESS = "{}: this loop posts a new {} for each poll, and was stopped after {:,} of them."
_MOST_IDLE = 100_000
_IDLE = (
    "{}: this loop has called {} {:,} times with no active request, and was stopped. "
    "It should end when the index is MPI.UNDEFINED, or the list of indices is None."
)
_STALE = "the request has been completed or freed through a copy.\nUse only one of the objects."


@dataclass(eq=False, slots=True)
class RequestState:
    """What a request stands for. One that is null or inactive has no transfers."""

    # The first gives the status. There are two for an Isendrecv.
    transfers: Sequence[ModelTransfer] = ()
    start: Start | None = None  # Only a persistent request has one.

    def hold(self, request: MPI.Request) -> None:
        """Note the object through which the program has last used it."""
        for transfer in self.transfers:
            transfer.holder = weakref.ref(request)


def started(process: Process, *transfers: ModelTransfer) -> MPI.Request:
    state = RequestState([transfer.leave_open() for transfer in transfers])
    request = process.requests.give(MPI.Request(), state)
    state.hold(request)
    return request


def persistent(process: Process, start: Start) -> MPI.Prequest:
    return process.requests.give(MPI.Prequest(), RequestState(start=start))


def state_of(process: Process, request: object) -> RequestState:
    if not isinstance(request, MPI.Request):
        raise TypeError(
            f"expected a request, and got {type(request).__name__}.\n"
            "Keep what Isend and Irecv return."
        )
    if state := process.requests.get(request):
        state.hold(request)
        return state
    if handles.is_made_up(request):
        raise Invalid(MPI.ERR_REQUEST, _STALE)
    return state_of(process, process.adopt(request)) if request else RequestState()


@stand_in(MPI.Prequest, "Start")
def _start(process: Process, request: MPI.Request) -> None:
    state = state_of(process, request)
    if not state.start or state.transfers:
        text = "the request has been freed or is still active.\nWait for it between starts."
        raise Invalid(MPI.ERR_REQUEST, text)
    state.transfers = [state.start().leave_open()]
    state.hold(request)


@stand_in(MPI.Prequest, "Startall")
def _start_all(process: Process, cls: type, requests: Sequence[MPI.Request]) -> None:
    for request in requests:
        _start(process, request)


def _refuse_collectives(state: RequestState, participle: str) -> None:
    if any(t.operation and t.operation.kind == "collective" for t in state.transfers):
        raise Invalid(MPI.ERR_REQUEST, f"a collective cannot be {participle}.\nWait for it.")


@stand_in(MPI.Request, "Free")
def _free(process: Process, request: MPI.Request) -> None:
    state = state_of(process, request)
    if not request:
        text = "the request is null.\nA request that has been waited for needs no Free."
        raise Invalid(MPI.ERR_REQUEST, text)
    if not process.is_internal:
        _refuse_collectives(state, "freed")
    for transfer in state.transfers:
        transfer.release()
        if not process.is_from_mpiad:
            leases.follow(process, transfer)
    state.transfers = ()
    state.start = None
    process.requests.retire(request)


@stand_in(MPI.Request, "Cancel", "cancel")
def _cancel(process: Process, request: MPI.Request) -> None:
    state = state_of(process, request)
    if not request:
        text = "the request is null.\nCancel only a request that has not been waited for."
        raise Invalid(MPI.ERR_REQUEST, text)
    _refuse_collectives(state, "cancelled")
    for transfer in state.transfers:
        if transfer.operation and transfer.operation.kind != "local":
            process.wait(transfer.numbers, "cancel")


def completed(
    process: Process, states: Sequence[RequestState], wants: Quantity, blocks: bool
) -> list[int] | None:
    """The places of the requests that a call completes, or None if it has failed."""
    active = {place: state.transfers for place, state in enumerate(states) if state.transfers}
    if len({id(transfers) for transfers in active.values()}) < len(active):
        raise Invalid(MPI.ERR_REQUEST, "one request is in its list twice.")
    if wants == "all":
        everything = [transfer for transfers in active.values() for transfer in transfers]
        numbers = [number for transfer in everything for number in transfer.numbers]
        is_done = not numbers or _await(process, everything, numbers, wants, blocks)
        return list(range(len(states))) if is_done else None
    if not active:
        process.idle_calls += 1
        if process.idle_calls == _MOST_IDLE and not loops.are_bounded():
            process.lack(_IDLE.format(process.site, process.call, _MOST_IDLE))
        return []
    if any(len(transfers) > 1 for transfers in active.values()):
        process.lack(f"The verifier has no model of an Isendrecv in {process.call}.")
    # One with PROC_NULL is complete, but need not come before others that are.
    places = {transfers[0].number_in_model(): place for place, transfers in active.items()}
    firsts = [transfers[0] for transfers in active.values()]
    if len(firsts) == 1 and not firsts[0].operation:
        return list(active)
    done = _await(process, firsts, list(places), wants, blocks)
    return [places[number] for number in done] or None


def _await(
    process: Process,
    transfers: Sequence[ModelTransfer],
    numbers: Sequence[int],
    wants: Quantity,
    blocks: bool,
) -> Sequence[int]:
    done = process.wait(numbers, wants, "blocks" if blocks else "polls")
    if done:
        if not any(transfer.arrival and transfer.arrival.is_cancelled for transfer in transfers):
            process.fruitless_polls = 0
        return done
    fresh = [t.operation for t in transfers if t.operation and not t.is_polled]
    for transfer in transfers:
        transfer.is_polled = True
    if fresh:
        process.fruitless_polls += 1
        _stop_if_endless(process, "request" if fresh[0].kind == "local" else fresh[0].kind)
    return done


def _stop_if_endless(process: Process, kind: str) -> None:
    if process.fruitless_polls == _MOST_DROPPED:
        dropped = [t.operation for t in process.open.values() if t.is_polled and t.is_dropped]
        if len(dropped) >= _MOST_DROPPED // 2:
            mentions = [Mention.of(dropped[0]), Mention(process.rank, process.call, process.site)]
            headline = _PILING_UP.format(kind)
            process.faults.append(Fault("leaked-request", headline, mentions, _POST_ONCE))
            process.stop()
    if process.fruitless_polls >= _MOST_FRUITLESS and not loops.are_bounded():
        process.lack(_FRUITLESS.format(process.site, kind, process.fruitless_polls))


def _finish(
    process: Process, request: MPI.Request, state: RequestState, status: MPI.Status | None
) -> object:
    transfers = state.transfers
    if not transfers:
        fill(status, MPI.ANY_SOURCE)
        return None
    state.transfers = ()
    if not state.start:
        process.requests.retire(request)
    for other in transfers[1:]:
        other.finish()
    return transfers[0].finish(status)


def _describe(state: RequestState, status: MPI.Status | None) -> None:
    if state.transfers:
        state.transfers[0].describe(status)
    else:
        fill(status, MPI.ANY_SOURCE)


@dataclass(frozen=True)
class _Completing:
    """One of the methods that complete requests, such as `Testany`."""

    action: str  # "wait", "test" or "get_status".
    quantity: Quantity | None  # None for the method of a single request.
    has_objects: bool  # Whether it returns what pickled messages have brought.

    def of_one(
        self, process: Process, request: MPI.Request, status: MPI.Status | None = None
    ) -> object:
        return self._call(process, [request], [status])

    def of_any(
        self,
        process: Process,
        cls: type,
        requests: Sequence[MPI.Request],
        status: MPI.Status | None = None,
    ) -> object:
        return self._call(process, requests, [status])

    def of_several(
        self, process: Process, cls: type, requests: Sequence[MPI.Request], statuses: Any = None
    ) -> object:
        return self._call(process, requests, statuses)

    def _call(self, process: Process, requests: Sequence[MPI.Request], statuses: Any) -> object:
        requests = list(requests)
        states = [state_of(process, request) for request in requests]
        places = completed(process, states, self.quantity or "all", self.action == "wait")
        if places and isinstance(statuses, list):
            statuses += [MPI.Status() for _ in range(len(places) - len(statuses))]
        objects = []
        for place, status in zip(places or (), [*(statuses or ()), *[None] * len(requests)]):
            if self.action == "get_status":
                _describe(states[place], status)
            else:
                objects.append(_finish(process, requests[place], states[place], status))
        return self._result(places, objects)

    def _result(self, places: list[int] | None, objects: list[object]) -> object:
        is_done = places is not None
        if self.quantity == "some":
            # With no request active, the result is None. With none complete, it is empty.
            indices = None if places == [] else places or []
            if self.has_objects:
                return indices, None if indices is None else objects
            return indices
        if self.quantity == "any":
            results: list[object] = [places[0] if places else MPI.UNDEFINED]
            if self.action != "wait":
                results.append(is_done)
            if self.has_objects:
                results.append(objects[0] if objects else None)
            return tuple(results) if len(results) > 1 else results[0]
        if not self.has_objects:
            return is_done
        value = (objects if self.quantity else objects[0]) if is_done else None
        return value if self.action == "wait" else (is_done, value)


def _register(action: str, quantity: Quantity | None) -> None:
    separator = "_" if quantity and action == "get_status" else ""
    name = action + separator + (quantity or "")
    forms: dict[Quantity | None, Callable[..., object]] = {
        None: _Completing.of_one,
        "any": _Completing.of_any,
    }
    for method in (name, name.capitalize()):
        completing = _Completing(action, quantity, method.startswith(("wait", "test")))
        form = forms.get(quantity, _Completing.of_several)
        stand_in(MPI.Request, method)(functools.partial(form, completing))


_QUANTITIES: tuple[Quantity | None, ...] = (None, "any", "all", "some")
for _action in ("wait", "test", "get_status"):
    for _quantity in _QUANTITIES:
        _register(_action, _quantity)
