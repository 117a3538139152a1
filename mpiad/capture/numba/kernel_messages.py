"""Kernels that call numba-mpi.

Such a kernel is run a part at a time. Each part is a node like any other kernel's, and the messages
between the parts are sent with mpi4py, where the recorder sees them.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import owned
from mpiad.capture.numba.kernel_arguments import FlatArguments, numba_type
from mpiad.capture.numba.kernel_nodes import KernelNode
from mpiad.capture.numba.state import KernelState, LoggedMessage, WatchAt
from mpiad.capture.session import Call, Session
from mpiad.errors import Site
from mpiad.kernels import (
    Assigning,
    KernelPart,
    Leaf,
    Outline,
    Pattern,
    Unknown,
    form,
    generators,
    in_parts,
)
from mpiad.kernels.read import completions
from mpiad.kernels.read.building import like
from mpiad.kernels.read.outline import read
from mpiad.runtime.mpi import MPI
from mpiad.typing import UserFunction

# For each function that receives, the place of the array that it receives into.
RECEIVES_INTO = {
    **dict.fromkeys(("recv", "irecv", "bcast"), 0),
    **dict.fromkeys(("allreduce", "reduce", "scatter", "gather", "allgather"), 1),
    "sendrecv": 2,
}
_TESTS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


class _OpenRequests(dict[int, MPI.Request]):
    """The open requests, by the numbers that the program has for them."""

    numbers = itertools.count(1)


class _LoggedReceives(dict[int, tuple[LoggedMessage, ndarray]]):
    """The open receives that are in a log, each with its array, by their requests' numbers."""


class _NumbaMpi:
    """A method for each of numba-mpi's functions, with all its parameters.

    One that posts returns the request, and one that tests returns its outcome.
    """

    def __init__(self, session: Session, watch: WatchAt, site: Site) -> None:
        self._requests, self._watch, self._site = session.kept(_OpenRequests), watch, site

    def _call(self, function: UserFunction, *args: object) -> Any:
        return self._watch(self._site, function)(*args)

    def _dense(self, data: ndarray | float) -> ndarray:
        return self._call(np.ascontiguousarray, data)

    def _posted(self, request: MPI.Request) -> ndarray:
        number = next(_OpenRequests.numbers)
        self._requests[number] = request
        return np.array([number], form.REQUEST)

    def _into(self, data: ndarray, receive: Callable[[ndarray], object]) -> None:
        buffer = self._dense(data)
        receive(buffer)
        if not data.flags.c_contiguous:
            self._call(np.copyto, data, buffer)

    def send(self, data: ndarray, dest: int, tag: int) -> None:
        self._call(MPI.COMM_WORLD.Send, self._dense(data), dest, tag)

    def recv(self, data: ndarray, source: int, tag: int) -> None:
        self._into(data, lambda buffer: self._call(MPI.COMM_WORLD.Recv, buffer, source, tag))

    def sendrecv(
        self, data: ndarray, dest: int, other: ndarray, source: int, tag: int, their_tag: int
    ) -> None:
        given = MPI.COMM_WORLD.Sendrecv, self._dense(data), dest, tag
        self._into(other, lambda buffer: self._call(*given, buffer, source, their_tag))

    def isend(self, data: ndarray, dest: int, tag: int) -> ndarray:
        return self._posted(self._call(MPI.COMM_WORLD.Isend, self._dense(data), dest, tag))

    def irecv(self, data: ndarray, source: int, tag: int) -> ndarray:
        return self._posted(self._call(MPI.COMM_WORLD.Irecv, data, source, tag))

    def waitall(self, requests: ndarray | Sequence[ndarray]) -> None:
        numbers = np.ravel(requests).tolist()
        self._call(
            MPI.Request.Waitall, [self._requests.pop(n) for n in numbers if n in self._requests]
        )

    wait = waitall

    def waitany(self, requests: ndarray | Sequence[ndarray]) -> ndarray:
        return self._outcome(requests, lambda open_: (self._call(MPI.Request.Waitany, open_), True))

    def testany(self, requests: ndarray | Sequence[ndarray]) -> ndarray:
        return self._outcome(requests, lambda open_: self._call(MPI.Request.Testany, open_))

    def testall(self, requests: ndarray | Sequence[ndarray]) -> ndarray:
        return self._outcome(requests, lambda open_: (0, self._call(MPI.Request.Testall, open_)))

    test = testall

    def _outcome(
        self,
        requests: ndarray | Sequence[ndarray],
        complete: Callable[[list[MPI.Request]], tuple[int, bool]],
    ) -> ndarray:
        """Complete some requests, and return the outcome that `completions` describes."""
        numbers = np.ravel(requests).tolist()
        index, is_complete = complete([self._requests.get(n, MPI.Request()) for n in numbers])
        for number in self._requests.keys() & numbers:
            if not self._requests[number]:
                del self._requests[number]
        return np.array([is_complete, index]).astype(form.REQUEST)

    def barrier(self) -> None:
        self._call(MPI.COMM_WORLD.Barrier)

    def bcast(self, data: ndarray, root: int) -> None:
        self._into(data, lambda buffer: self._call(MPI.COMM_WORLD.Bcast, buffer, root))

    def allreduce(self, data: ndarray | float, total: ndarray, op: Enum) -> None:
        self._call(MPI.COMM_WORLD.Allreduce, self._dense(data), total, getattr(MPI, op.name))

    def reduce(self, data: ndarray | float, total: ndarray, op: Enum, root: int) -> None:
        self._call(MPI.COMM_WORLD.Reduce, self._dense(data), total, getattr(MPI, op.name), root)

    def scatter(self, data: ndarray, share: ndarray, count: int, root: int) -> None:
        self._call(MPI.COMM_WORLD.Scatter, _blocks(data, count), share, root)

    def gather(self, data: ndarray, whole: ndarray, count: int, root: int) -> None:
        self._call(MPI.COMM_WORLD.Gather, data, _blocks(whole, count), root)

    def allgather(self, data: ndarray, whole: ndarray, count: int) -> None:
        self._call(MPI.COMM_WORLD.Allgather, data, _blocks(whole, count))


def _blocks(array: ndarray, count: int) -> ndarray:
    return array.reshape(-1)[: count * MPI.COMM_WORLD.size]


class OutlinedCall:
    """A call that has been cut into parts and messages. Making one may raise `Unknown`."""

    def __init__(self, session: Session, call: Call, watch: WatchAt) -> None:
        self._session, self._watch, self._site = session, watch, call.site
        flat = FlatArguments(call)
        leaves = tuple(
            Leaf(numba_type(thing, is_as_it_lies=True), group, is_active=False)
            for thing, group in zip(flat.things, flat.groups)
        )
        self.outline = outline = _outline(call.function, flat.pattern, leaves)
        given = *flat.things, *map(generators.live_state, outline.generators), *outline.tables
        self._values: dict[form.Var, object] = dict(zip(outline.parameters, given))

    def run(self) -> object:
        """Run and record the call. A part that has no derivative raises `Unknown`."""
        self._block(self.outline.body)
        return self._of(self.outline.result)

    def _of(self, x: object) -> Any:
        if isinstance(x, tuple):
            return like(x, map(self._of, x))
        if isinstance(x, form.Var):
            return self._values[x] if x.value is None else x.value
        return x

    def _move(self, pairs: Iterable[tuple[form.Var, form.Var]]) -> None:
        self._values.update([(result, self._of(source)) for result, source in pairs])

    def _block(self, statements: form.Block) -> None:
        for statement in statements:
            match statement:
                case KernelPart(function=function):
                    self._values.update(zip(function.results, self._part(statement)))
                case form.MessageCall():
                    self._message(statement)
                case form.Let(result, _, _, operands, site, rule):
                    test = self._watch(site, _TESTS[rule])
                    self._values[result] = bool(test(*map(self._of, operands)))
                case form.KernelBranch(test_result, arms, merges):
                    way = 0 if self._of(test_result) else 1
                    self._block(arms[way])
                    self._move((merge.result, merge.values[way]) for merge in merges)
                case form.KernelLoop():
                    self._loop(statement)

    def _loop(self, loop: form.KernelLoop) -> None:
        bounds = list(map(self._of, loop.bounds))
        if len(bounds) > 1:
            indices: Iterable[int] = range(*bounds)
        else:  # A while loop has just its first test.
            indices = itertools.count() if bounds[0] else ()
        self._move((carry.inner, carry.first) for carry in loop.carries)
        for index in indices:
            self._values[loop.index] = index
            self._block(loop.body)
            goes_on = loop.again is None or self._of(loop.again)
            self._move((carry.inner, carry.next) for carry in loop.carries)
            if not goes_on:
                break
        self._move((carry.result, carry.inner) for carry in loop.carries)

    def _part(self, part: KernelPart) -> Any:
        session, args = self._session, self._of(tuple(part.function.parameters))
        node = KernelNode(session, Call(part, args, {}, self._site))  # type: ignore[arg-type]

        def forward() -> object:
            return owned(tuple(node.kernel.allow_passes_at(args, is_sure_to_end=True)))

        if not session.touches(*args):
            return forward()
        if session.is_one_jaxpr and not session.is_printed:
            raise Unknown(
                "active data."
                " That serves grad, vjp, jvp and adjoint_source, and not hvp or the verifier"
            )
        if session.is_printed and node.kernel.draws:
            raise Unknown("random numbers beside active data, which a printed module cannot draw")
        node.check_inputs()
        return node.record(forward)

    def _message(self, message: form.MessageCall) -> None:
        name, arguments = message.text, self._of(message.arguments)
        logs = self._session.kept(KernelState).message_logs
        entry = LoggedMessage(name, list(map(copy.copy, arguments))) if logs else None
        request = getattr(_NumbaMpi(self._session, self._watch, message.site), name)(*arguments)
        if message.result:
            self._values[message.result] = request
        if entry:
            entry.request = request
            self._note_arrivals(entry, arguments)
            for log in logs:
                log.append(entry)

    def _note_arrivals(self, entry: LoggedMessage, arguments: Sequence[ndarray]) -> None:
        """Copy what a call has received into the entry of the call that posted the receive."""
        receives = self._session.kept(_LoggedReceives)
        if entry.name in completions.NAMES:
            for number in receives.keys() - self._session.kept(_OpenRequests).keys():
                posted, array = receives.pop(number)
                posted.received = array.copy()
        elif entry.name in RECEIVES_INTO:
            array = arguments[RECEIVES_INTO[entry.name]]
            if entry.request is None:
                entry.received = array.copy()
            else:
                receives[entry.request.item()] = entry, array


@functools.lru_cache(maxsize=256)
def _outline(function: object, pattern: Pattern, leaves: tuple[Leaf, ...]) -> Outline:
    outline = read(function, pattern, leaves)
    if isinstance(outline.result, Assigning):
        raise Unknown("an assignment to a field of a jitclass")
    return in_parts(outline)
