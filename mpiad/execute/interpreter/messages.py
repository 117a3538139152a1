"""Instructions for posts and waits.

Their adjoints send just what those in `rules/` send, so a peer may be compiled.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpiad.execute.cotangents import wide
from mpiad.execute.interpreter import moves, slopes
from mpiad.execute.interpreter.code import (
    RESULT,
    SUMS,
    TAPE,
    Code,
    NoRule,
    PostOrWait,
    Shape,
    Variable,
)
from mpiad.rules import Collective, Context
from mpiad.runtime import backend
from mpiad.runtime.requests import NativeRequests, Requests
from mpiad.transform import Care

_Prepare = Callable[..., bytes]

_HANDLE = np.dtype(np.int32)
_NOTHING = np.int32(0)
_EXTREMES = {"MAX": np.argmax, "MIN": np.argmin}


def _requests(context: Context, dtype: np.dtype) -> Requests:
    if dtype.kind not in "fc":
        raise NoRule
    return backend.current.requests(context, dtype)


def _on_tapes(
    message: PostOrWait,
    requests: Requests,
    dtype: np.dtype,
    calls: Callable[..., tuple[bytes, bytes]],
    is_post: bool = False,
) -> PostOrWait:
    """The message with its form for an array tape, if it has one.

    `calls` gets `NativeRequests.prepared`, and the envelope if there is one.
    """
    if not isinstance(requests, NativeRequests) or dtype.char not in "dD":
        return message
    return message._replace(prepared=functools.partial(calls, requests.prepared), is_post=is_post)


def _without_data(
    code: Code,
    call: Callable[..., np.int32],
    operands: Sequence[Variable],
    message: PostOrWait,
    replays: Variable | None = None,
) -> Variable:
    """Emit a call that takes the tape after its operands, and returns a request or zero."""
    if replays is None:
        return code.emit(call, (*operands, code.tape), (), _HANDLE, message=message)

    def replay(*args: Any) -> np.int32:
        *others, recorded, tape = args
        return call(*others, tape, recorded.item())

    return _without_data(code, replay, (*operands, replays), message)


def isend(
    code: Code,
    x: Variable,
    envelope: Variable,
    mode: str,
    context: Context,
    replays: Variable | None = None,
) -> Variable:
    """A post has `replays` only under the verifier; see `Requests`."""
    requests = _requests(context, x.dtype)

    def post(x: Any, envelope: Any, tape: int, replays: int = 0) -> np.int32:
        dest, tag = envelope.tolist()
        return np.int32(requests.isend(tape, x, dest, tag, mode, replays))

    adjoint = functools.partial(isend_adjoint, requests, x.shape, x.dtype)
    message = PostOrWait(context.comm, lambda care: adjoint, (RESULT, TAPE), True)

    def calls(call: _Prepare, envelope: Sequence[int]) -> tuple[bytes, bytes]:
        return call("isend", 0, x.size, envelope, mode), call("wait_recv", -1, x.size)

    message = _on_tapes(message, requests, x.dtype, calls, is_post=True)
    return _without_data(code, post, (x, envelope), message, replays)


def wait_send(code: Code, request: Variable, dtype: np.dtype, context: Context) -> None:
    requests = _requests(context, dtype)
    adjoint = functools.partial(wait_send_adjoint, requests)
    message = PostOrWait(context.comm, lambda care: adjoint, (request.slot, TAPE))

    def wait(request: Any, tape: int) -> np.int32:
        requests.wait_send(tape, int(request))
        return _NOTHING

    def calls(call: _Prepare) -> tuple[bytes, bytes]:
        return call("wait_send", 1), call("irecv", 1)

    message = _on_tapes(message, requests, dtype, calls)
    _without_data(code, wait, (request,), message)


def irecv(
    code: Code,
    envelope: Variable,
    shape: Shape,
    dtype: np.dtype,
    context: Context,
    replays: Variable | None = None,
) -> Variable:
    requests = _requests(context, dtype)

    def post(envelope: Any, tape: int, replays: int = 0) -> np.int32:
        source, tag = envelope.tolist()
        return np.int32(requests.irecv(tape, math.prod(shape), source, tag, replays))

    adjoint = functools.partial(irecv_adjoint, requests)
    message = PostOrWait(context.comm, lambda care: adjoint, (RESULT, TAPE))

    def calls(call: _Prepare, envelope: Sequence[int]) -> tuple[bytes, bytes]:
        return call("irecv", 0, math.prod(shape), envelope), call("wait_send", -1)

    message = _on_tapes(message, requests, dtype, calls, is_post=True)
    return _without_data(code, post, (envelope,), message, replays)


def wait_recv(
    code: Code, request: Variable, shape: Shape, dtype: np.dtype, context: Context
) -> Variable:
    requests = _requests(context, dtype)

    def wait(request: Any, tape: int) -> Any:
        return requests.wait_recv(tape, int(request), shape)

    adjoint = functools.partial(wait_recv_adjoint, requests, shape, dtype)
    message = PostOrWait(context.comm, lambda care: adjoint, (request.slot, TAPE))

    def calls(call: _Prepare) -> tuple[bytes, bytes]:
        return call("wait_recv", 1, math.prod(shape)), call("isend", 1, math.prod(shape))

    message = _on_tapes(message, requests, dtype, calls)
    return code.emit(wait, (request, code.tape), shape, dtype, message=message)


def isend_adjoint(
    requests: Requests, shape: Shape, dtype: np.dtype, bar: None, request: Any, tape: int
) -> np.ndarray:
    return requests.wait_recv(tape, -int(request), shape).astype(wide(dtype), copy=False)


def wait_send_adjoint(requests: Requests, bar: None, request: Any, tape: int) -> None:
    requests.irecv(tape, reverses=int(request))


def irecv_adjoint(requests: Requests, bar: None, request: Any, tape: int) -> None:
    requests.wait_send(tape, -int(request))


def wait_recv_adjoint(
    requests: Requests, shape: Shape, dtype: np.dtype, bar: Any, request: Any, tape: int
) -> None:
    requests.isend(tape, np.zeros(shape, dtype) if bar is None else bar, reverses=int(request))


def _check(collective: Collective, dtype: np.dtype, context: Context) -> None:
    is_extreme = (
        collective.op in _EXTREMES
        and (collective.row.combines, collective.row.sends) == ("all", "one")
        and dtype.kind == "f"
        and not collective.is_long(len(context.comm.members))
    )
    if not collective.dual and not is_extreme:
        raise NoRule


def icollective(
    code: Code,
    x: Variable,
    collective: Collective,
    dtype: np.dtype,
    context: Context,
    replays: Variable | None = None,
) -> Variable:
    _check(collective, dtype, context)
    requests, comm = _requests(context, dtype), context.comm
    x = moves.ravel(code, moves.cast(code, x, dtype))

    def post(x: Any, tape: int, replays: int = 0) -> np.int32:
        return np.int32(requests.icollective(tape, x, collective, replays))

    def of_a_sum(bar: None, request: Any, tape: int) -> Any:
        part = requests.wait_collective(tape, -int(request), (sum(collective.send),))
        return part.astype(wide(dtype), copy=False)

    def of_an_extreme(care: Care, bar: None, request: Any, tape: int) -> Any:
        """At a tie, the lowest rank takes the whole cotangent."""
        pairs = requests.wait_collective(tape, -int(request), (len(comm.members), x.size, 2))
        values, bar = pairs[..., 0], pairs[..., 1].sum(0, float)
        winners = _EXTREMES[collective.op](values, 0)
        part, is_level = (
            np.where(winners == comm.rank, bar, 0),
            values == values[winners, np.arange(x.size)],
        )
        return (
            slopes.alarmed(part, bar, is_level[comm.rank] & (is_level.sum(0) > 1))
            if care is Care.WATCHFUL
            else part
        )

    def adjoint(care: Care) -> Callable[..., Any]:
        return of_a_sum if collective.dual else functools.partial(of_an_extreme, care)

    message = PostOrWait(comm, adjoint, (RESULT, TAPE), True, _shared_at(collective, context))

    def calls(call: _Prepare) -> tuple[bytes, bytes]:
        forward = call("icollective", 0, x.size, collective=collective)
        return forward, call("wait_collective", -1, sum(collective.send))

    if collective.dual and x.size == sum(collective.send):
        message = _on_tapes(message, requests, dtype, calls, is_post=True)
    return _without_data(code, post, (x,), message, replays)


def wait_collective(
    code: Code,
    request: Variable,
    x: Variable,
    collective: Collective,
    dtype: np.dtype,
    context: Context,
) -> Variable:
    """`x` is what was posted."""
    _check(collective, dtype, context)
    requests, comm, dual, count = (
        _requests(context, dtype),
        context.comm,
        collective.dual,
        sum(collective.receive),
    )

    def wait(request: Any, x: Any, tape: int) -> Any:
        return requests.wait_collective(tape, int(request), (count,))

    def adjoint(bar: Any, request: Any, tape: int, posted: Any = None) -> None:
        bar = np.zeros(count) if bar is None else bar
        if dual:
            requests.icollective(tape, bar, dual, int(request))
        else:
            pairs = np.zeros((x.size, 2), dtype)
            pairs[:, 0], pairs[:count, 1] = posted.reshape(-1), bar
            requests.icollective(tape, pairs, collective.gathering(comm), int(request))

    reads = (request.slot, TAPE) if dual else (request.slot, TAPE, x.slot)
    message = PostOrWait(comm, lambda care: adjoint, reads, False, _shared_at(collective, context))

    def calls(call: _Prepare) -> tuple[bytes, bytes]:
        return call("wait_collective", 1, count), call("icollective", 1, count, collective=dual)

    if dual:
        message = _on_tapes(message, requests, dtype, calls)
    form = SUMS if dual and collective.row.combines else None
    return code.emit(wait, (request, x, code.tape), (count,), dtype, message=message, form=form)


def _shared_at(collective: Collective, context: Context) -> str:
    return str(context.site) if collective.row.shares_result else ""
