"""Opening and closing epochs on a window: fences, locks, and post-start-complete-wait.

Where MPI may block, the model does. A Fence waits for all ranks, a Lock until it is granted, and a
Start for its targets' Posts. A Post and a Complete each send a *signal*, a buffered message. That
of a Complete lists the writes that are over once the target's Wait returns.
"""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np

from mpiad.mpi_model import ANY, Fault, Mention, Operation
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import groups
from mpiad.verifier.mpi.communicators import exchange
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import integer, stand_in
from mpiad.verifier.mpi.transfers import ModelTransfer
from mpiad.verifier.mpi.windows import ModelWindow, OneSidedCall, window_of

_POSTED, _COMPLETED = 0, 1  # The tags of the signals.
_MODES = {MPI.LOCK_EXCLUSIVE: "exclusive", MPI.LOCK_SHARED: "shared"}
_COMMON_ASSERTIONS = MPI.MODE_NOPRECEDE | MPI.MODE_NOSUCCEED
_ASSERTIONS = _COMMON_ASSERTIONS | MPI.MODE_NOCHECK | MPI.MODE_NOSTORE | MPI.MODE_NOPUT
_RELEASED = "The buffer of a one-sided call is released before the call is complete."
_KEEP_IT = "Keep it in a variable until the Fence, Unlock, Flush or Complete. mpi4py does not."
_OLDER_EPOCH = "{}: {} needs an epoch that the function has not opened. Open it in the function."


def out_of_order(text: str) -> Invalid:
    return Invalid(MPI.ERR_RMA_SYNC, text)


def _without_its_epoch(window: ModelWindow, text: str) -> NoReturn:
    if window.has_unseen_epoch:
        window.process.lack(_OLDER_EPOCH.format(window.process.site, window.process.call))
    raise out_of_order(text)


def _mark_as_over(window: ModelWindow, calls: Iterable[OneSidedCall]) -> None:
    ids = [(call.operation.rank, call.operation.number) for call in calls]
    window.process.post_local(window.context, completes=ids)


def return_buffers(window: ModelWindow, call: OneSidedCall) -> None:
    """Complete a call at its origin."""
    if call.origin:
        call.origin.finish()
        call.origin = None
    if any(lease.is_released for lease in call.leases):
        mentions = [Mention.of(call.operation)]
        window.process.faults.append(Fault("buffer-race", _RELEASED, mentions, _KEEP_IT))
    call.leases = ()


def complete_locally(window: ModelWindow, calls: Sequence[OneSidedCall]) -> None:
    """Complete calls at their origin, which is all there is to one that only reads."""
    _mark_as_over(window, (call for call in calls if not call.access.writes))
    for call in calls:
        return_buffers(window, call)


def _complete(window: ModelWindow, target: int = ANY) -> None:
    """Complete the calls on one target, or on all, at both ends."""
    calls = [call for call in window.calls if target in (ANY, call.operation.peer)]
    window.calls = [call for call in window.calls if target not in (ANY, call.operation.peer)]
    _mark_as_over(window, calls)
    for call in calls:
        return_buffers(window, call)


def _checked(assertion: int) -> int:
    if integer(assertion) & ~_ASSERTIONS:
        raise Invalid(
            MPI.ERR_ASSERT, f"its assertion is {assertion}.\nCombine the MPI.MODE_ flags."
        )
    return assertion


def _leave_fences(window: ModelWindow) -> None:
    """Make way for another kind of epoch."""
    if window.is_fenced and window.calls:
        raise out_of_order("the epoch of a Fence is still open.\nCall Fence again first.")
    window.is_fenced = window.has_unseen_epoch = False


@stand_in(MPI.Win, "Fence")
def _fence(process: Process, win: MPI.Win, assertion: int = 0) -> None:
    window = window_of(process, win)
    if window.locks or window.started is not None or window.posted is not None:
        raise out_of_order("another kind of epoch is open.\nClose that one first.")
    if _checked(assertion) & MPI.MODE_NOPRECEDE and window.calls:
        raise out_of_order("it asserts MODE_NOPRECEDE, and has calls to complete.")
    _complete(window)
    common = assertion & _COMMON_ASSERTIONS
    if not exchange(process, window.comm, common, lambda items: len(set(items)) == 1):
        text = (
            "only some ranks assert MODE_NOPRECEDE or MODE_NOSUCCEED.\nPass it on all or on none."
        )
        raise Invalid(MPI.ERR_ASSERT, text)
    window.is_fenced = not assertion & MPI.MODE_NOSUCCEED
    window.has_unseen_epoch = False


# Locks


def _acquire(window: ModelWindow, target: int, mode: str) -> None:
    if window.started is not None:
        raise out_of_order("the epoch of a Start is open.\nCall Complete first.")
    if window.lock_on(target) or (target == ANY and window.locks):
        raise out_of_order("this rank has locked the target already.\nUnlock it first.")
    _leave_fences(window)
    window.locks[target] = window.process.take_turn(window.context, target, mode)


def _release(window: ModelWindow, target: int) -> None:
    if target not in window.locks:
        text = "this rank holds no such lock.\nPair Lock with Unlock, and likewise _all."
        _without_its_epoch(window, text)
    _complete(window, target)
    window.process.post_local(window.context, releases=window.locks.pop(target).number)


@stand_in(MPI.Win, "Lock")
def _lock(
    process: Process,
    win: MPI.Win,
    rank: int,
    lock_type: int = MPI.LOCK_EXCLUSIVE,
    assertion: int = 0,
) -> None:
    window = window_of(process, win)
    _checked(assertion)
    if lock_type not in _MODES:
        text = f"lock_type is {lock_type}.\nPass the rank, and then LOCK_EXCLUSIVE or LOCK_SHARED."
        raise Invalid(MPI.ERR_LOCKTYPE, text)
    if rank != MPI.PROC_NULL:
        _acquire(window, window.comm.world_rank(rank, "rank"), _MODES[lock_type])


@stand_in(MPI.Win, "Lock_all")
def _lock_all(process: Process, win: MPI.Win, assertion: int = 0) -> None:
    _checked(assertion)
    _acquire(window_of(process, win), ANY, "shared")


@stand_in(MPI.Win, "Unlock")
def _unlock(process: Process, win: MPI.Win, rank: int) -> None:
    window = window_of(process, win)
    if rank != MPI.PROC_NULL:
        _release(window, window.comm.world_rank(rank, "rank"))


@stand_in(MPI.Win, "Unlock_all")
def _unlock_all(process: Process, win: MPI.Win) -> None:
    _release(window_of(process, win), ANY)


def _flush_target(window: ModelWindow, target: int) -> None:
    if not (window.locks if target == ANY else window.lock_on(target)):
        _without_its_epoch(window, "the target is not locked.\nFlush only between Lock and Unlock.")
    if "local" in window.process.call:
        complete_locally(window, [c for c in window.calls if target in (ANY, c.operation.peer)])
    else:
        _complete(window, target)
    window.process.give_way()  # It may be in a loop that waits for another rank's write.


@stand_in(MPI.Win, "Flush", "Flush_local")
def _flush(process: Process, win: MPI.Win, rank: int) -> None:
    window = window_of(process, win)
    if rank != MPI.PROC_NULL:
        _flush_target(window, window.comm.world_rank(rank, "rank"))


@stand_in(MPI.Win, "Flush_all", "Flush_local_all")
def _flush_all(process: Process, win: MPI.Win) -> None:
    _flush_target(window_of(process, win), ANY)


@stand_in(MPI.Win, "Sync")
def _sync(process: Process, win: MPI.Win) -> None:
    window_of(process, win)
    process.give_way()


# Post, start, complete and wait


def _peers(window: ModelWindow, group: MPI.Group) -> Sequence[int]:
    members = groups.members_of(window.process, group)
    if not set(members) <= set(window.context.members):
        raise Invalid(MPI.ERR_GROUP, "the group has ranks that are not in the window.")
    return members


def _signal(window: ModelWindow, peer: int, tag: int, is_sent: bool) -> Operation:
    signal = window.process.operation(
        "send" if is_sent else "receive", window.context, peer=peer, tag=tag, is_signal=True
    )
    signal.mode = "buffered" if is_sent else "standard"
    return signal


def _senders(signals: Sequence[ModelTransfer]) -> list[int]:
    return [signal.operation.peer for signal in signals if signal.operation]


@stand_in(MPI.Win, "Post")
def _post(process: Process, win: MPI.Win, group: MPI.Group, assertion: int = 0) -> None:
    window = window_of(process, win)
    _checked(assertion)
    if window.posted is not None:
        raise out_of_order("the epoch of the last Post is open.\nCall Wait first.")
    _leave_fences(window)
    origins = _peers(window, group)
    for origin in origins:
        process.post(_signal(window, origin, _POSTED, is_sent=True))
    window.posted = [
        ModelTransfer(process, _signal(window, peer, _COMPLETED, False)) for peer in origins
    ]


@stand_in(MPI.Win, "Start")
def _start(process: Process, win: MPI.Win, group: MPI.Group, assertion: int = 0) -> None:
    window = window_of(process, win)
    if window.started is not None or window.locks:
        raise out_of_order("an epoch is open already.\nCall Complete or Unlock first.")
    _leave_fences(window)
    started = []
    for target in _peers(window, group):
        signal = _signal(window, target, _POSTED, is_sent=False)
        signal.follows_partner = bool(_checked(assertion) & MPI.MODE_NOCHECK)
        started.append(ModelTransfer(process, signal))
    _await(process, started, blocks=True)
    window.started = started


@stand_in(MPI.Win, "Complete")
def _end_access(process: Process, win: MPI.Win) -> None:
    window = window_of(process, win)
    if window.started is None:
        _without_its_epoch(window, "no Start has opened an epoch.")
    complete_locally(window, window.calls)
    writes = [call.operation for call in window.calls if call.access.writes]
    for target in _senders(window.started):
        signal = _signal(window, target, _COMPLETED, is_sent=True)
        signal.data = np.array([op.number for op in writes if op.peer == target], int).tobytes()
        process.post(signal)
    window.calls = []
    window.started = None


@stand_in(MPI.Win, "Wait", "Test")
def _end_exposure(process: Process, win: MPI.Win) -> bool:
    window = window_of(process, win)
    if window.posted is None:
        _without_its_epoch(window, "no Post has opened an epoch.")
    if not _await(process, window.posted, blocks=process.call.endswith("Wait")):
        return False
    arrivals = [signal.arrival for signal in window.posted if signal.arrival]
    ids = [(a.source, number) for a in arrivals for number in np.frombuffer(a.data, int).tolist()]
    process.post_local(window.context, completes=ids)
    window.posted = None
    return True


def _await(process: Process, signals: Sequence[ModelTransfer], blocks: bool) -> bool:
    numbers = [number for signal in signals for number in signal.numbers]
    if numbers and not process.wait(numbers, patience="blocks" if blocks else "polls"):
        return False
    for signal in signals:
        signal.finish()
    return True


def check_access(window: ModelWindow, target: int, needs_a_lock: bool) -> None:
    """Refuse a one-sided call outside an epoch on its target."""
    if window.lock_on(target):
        return
    if needs_a_lock:
        text = "its target is not locked.\nA call with a request needs Lock or Lock_all."
        _without_its_epoch(window, text)
    if not window.is_fenced and target not in _senders(window.started or ()):
        raise out_of_order("no epoch on its target is open.\nCall Fence, Lock or Start first.")
