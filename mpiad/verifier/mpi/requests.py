"""Requests, and every form of Wait and Test."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import stand_in
from mpiad.verifier.mpi.transfers import Transfer, fill


class Simulated:
    """For subclasses of mpi4py's.

    To the real MPI they are null, so that none can do harm after the simulation.
    """

    def __eq__(self, other: object) -> bool:
        return self is other or (
            not self and not other and isinstance(other, type(self).__mro__[-2])
        )

    def __ne__(self, other: object) -> bool:
        return not self == other


class Request(Simulated, MPI.Request):
    # The first gives the status. There are two for an Isendrecv.
    transfers: Sequence[Transfer] = ()

    def __bool__(self) -> bool:
        return bool(self.transfers)

    def __del__(self) -> None:
        for transfer in self.transfers:
            transfer.is_dropped = True


class Prequest(Request, MPI.Prequest):
    start: Callable[[], Transfer] | None = None

    def __bool__(self) -> bool:
        return self.start is not None


def started(*transfers: Transfer) -> Request:
    request = Request()
    request.transfers = [transfer.leave_open() for transfer in transfers]
    return request


def persistent(start: Callable[[], Transfer]) -> Prequest:
    request = Prequest()
    request.start = start
    return request


def _simulated(process: Process, request: Any) -> Request:
    if isinstance(request, Request):
        return request
    if not isinstance(request, MPI.Request):
        raise TypeError(
            f"expected a request, and got {type(request).__name__}.\nKeep what Isend and Irecv"
            " return."
        )
    if request or isinstance(request, MPI.Prequest):
        return process.adopt(request)  # type: ignore[no-any-return]
    return Request()


@stand_in(MPI.Prequest, "Start")
def _start(process: Process, request: Any) -> None:
    request = _simulated(process, request)
    if not isinstance(request, Prequest) or not request.start or request.transfers:
        raise Invalid(
            MPI.ERR_REQUEST,
            "the request has been freed or is still active.\nWait for it between starts.",
        )
    request.transfers = [request.start().leave_open()]


@stand_in(MPI.Prequest, "Startall")
def _start_all(process: Process, cls: type, requests: Sequence[Any]) -> None:
    for request in requests:
        _start(process, request)


@stand_in(MPI.Request, "Free")
def _free(process: Process, request: Any) -> None:
    if not (request := _simulated(process, request)):
        raise Invalid(
            MPI.ERR_REQUEST,
            "the request is null.\nA request that has been waited for needs no Free.",
        )
    for transfer in request.transfers:
        transfer.release()
    request.transfers = ()
    if isinstance(request, Prequest):
        request.start = None


@stand_in(MPI.Request, "Cancel", "cancel")
def _cancel(process: Process, request: Any) -> None:
    if not (request := _simulated(process, request)):
        raise Invalid(
            MPI.ERR_REQUEST,
            "the request is null.\nCancel only a request that has not been waited for.",
        )
    for transfer in request.transfers:
        if transfer.operation and transfer.operation.kind == "collective":
            raise Invalid(MPI.ERR_REQUEST, "a collective cannot be cancelled.")
        if transfer.operation:
            process.wait(transfer.numbers, "cancel")


def completed(
    process: Process, requests: Sequence[Request], wants: str, blocks: bool
) -> list[int] | None:
    """The places of those that a call completes. None if it has failed."""
    active = {
        place: request.transfers for place, request in enumerate(requests) if request.transfers
    }
    patience = "blocks" if blocks else "polls"
    if wants == "all":
        numbers = [
            number
            for transfers in active.values()
            for transfer in transfers
            for number in transfer.numbers
        ]
        return (
            list(range(len(requests)))
            if not numbers or process.wait(numbers, wants, patience)
            else None
        )
    if trivial := [
        place for place, transfers in active.items() if not any(t.operation for t in transfers)
    ]:
        return trivial[: 1 if wants == "any" else None]
    if any(len(transfers) > 1 for transfers in active.values()):
        process.lack(f"The verifier has no model of an Isendrecv in {process.call}.")
    places = {transfers[0].numbers[0]: place for place, transfers in active.items()}
    return (
        ([places[number] for number in process.wait(list(places), wants, patience)] or None)
        if places
        else []
    )


def _finish(request: Request, status: MPI.Status | None, keeps: bool) -> Any:
    transfers = request.transfers
    if not transfers:
        return fill(status, MPI.ANY_SOURCE)
    if keeps:
        return transfers[0].describe(status)
    request.transfers = ()
    for other in transfers[1:]:
        other.finish()
    return transfers[0].finish(status)


def _complete(
    action: str, wants: str, has_objects: bool, process: Process, given: Sequence[Any], status: Any
) -> Any:
    """`action` is "wait", "test" or "get_status", and `wants` is empty for the method of a single
    request.
    """
    requests = [_simulated(process, request) for request in given]
    places = completed(process, requests, wants or "all", action == "wait")
    statuses = [status] * len(requests)
    if wants in ("all", "some") and status is not None and places:
        if isinstance(status, list):
            status += [MPI.Status() for _ in range(len(places) - len(status))]
        statuses = [*status, *[None] * len(requests)]
    objects = [
        _finish(requests[place], statuses[n], action == "get_status")
        for n, place in enumerate(places or ())
    ]
    is_done = places is not None
    if wants == "some":
        indices = None if places == [] else places or []
        return (indices, None if indices is None else objects) if has_objects else indices
    if wants == "any":
        results = [places[0] if places else MPI.UNDEFINED, *[is_done] * (action != "wait")]
        results += (objects or [None]) * has_objects
        return tuple(results) if len(results) > 1 else results[0]
    value = None if not is_done else objects if wants else objects[0]
    return is_done if not has_objects else value if action == "wait" else (is_done, value)


def _of_one(
    complete: Callable[..., Any], process: Process, request: Any, status: Any = None
) -> Any:
    return complete(process, [request], status)


def _of_any(
    complete: Callable[..., Any], process: Process, cls: type, requests: Any, status: Any = None
) -> Any:
    return complete(process, requests, status)


def _of_several(
    complete: Callable[..., Any], process: Process, cls: type, requests: Any, statuses: Any = None
) -> Any:
    return complete(process, requests, statuses)


_FORMS: dict[str, Callable[..., Any]] = {
    "": _of_one,
    "any": _of_any,
    "all": _of_several,
    "some": _of_several,
}
for _action in ("wait", "test", "get_status"):
    for _wants, _form in _FORMS.items():
        _name = f"{_action}_{_wants}" if _wants and _action == "get_status" else _action + _wants
        for _method in (_name, _name.capitalize()):
            _has_objects = _method.startswith(("wait", "test"))
            stand_in(MPI.Request, _method)(
                functools.partial(
                    _form, functools.partial(_complete, _action, _wants, _has_objects)
                )
            )
