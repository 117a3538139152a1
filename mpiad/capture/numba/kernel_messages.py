"""numba-mpi.

Its calls are made with mpi4py, and a kernel that has any is run a part at a time around them.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.shadow import owned
from mpiad.capture.numba.kernel_nodes import Arguments
from mpiad.capture.session import Call, Session
from mpiad.errors import Site
from mpiad.kernels import Outline, Part, Unknown, form
from mpiad.kernels.read.building import like
from mpiad.runtime.mpi import MPI

Watch = Callable[[Site, Any], Any]  # What to call in place of a function at a line.

_TESTS = dict(
    zip(
        ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
        ["lt", "le", "gt", "ge", "eq", "ne"],
    )
)


class _Requests(dict[int, MPI.Request]):
    """By the numbers that the program has for them."""

    numbers = itertools.count(1)


class Calls:
    """A method for each of numba-mpi's functions, with all its parameters.

    One that posts returns the request.
    """

    def __init__(self, session: Session, watch: Watch, site: Site) -> None:
        self._requests, self._watch, self._site = session.kept(_Requests), watch, site

    def _call(self, function: Any, *args: Any) -> Any:
        return self._watch(self._site, function)(*args)

    def _dense(self, data: Any) -> Any:
        return self._call(np.ascontiguousarray, data)

    def _posted(self, request: MPI.Request) -> ndarray:
        self._requests[number := next(_Requests.numbers)] = request
        return np.array([number], form.REQUEST)

    def _into(self, data: ndarray, receive: Callable[[ndarray], Any]) -> None:
        receive(buffer := self._dense(data))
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

    def waitall(self, requests: Any) -> None:
        numbers = np.ravel(requests).tolist()
        self._call(
            MPI.Request.Waitall, [self._requests.pop(n) for n in numbers if n in self._requests]
        )

    wait = waitall

    def barrier(self) -> None:
        self._call(MPI.COMM_WORLD.Barrier)

    def bcast(self, data: ndarray, root: int) -> None:
        self._into(data, lambda buffer: self._call(MPI.COMM_WORLD.Bcast, buffer, root))

    def allreduce(self, data: Any, total: ndarray, op: Any) -> None:
        self._call(MPI.COMM_WORLD.Allreduce, self._dense(data), total, getattr(MPI, op.name))

    def reduce(self, data: Any, total: ndarray, op: Any, root: int) -> None:
        self._call(MPI.COMM_WORLD.Reduce, self._dense(data), total, getattr(MPI, op.name), root)

    def scatter(self, data: ndarray, share: ndarray, count: int, root: int) -> None:
        self._call(MPI.COMM_WORLD.Scatter, _blocks(data, count), share, root)

    def gather(self, data: ndarray, whole: ndarray, count: int, root: int) -> None:
        self._call(MPI.COMM_WORLD.Gather, data, _blocks(whole, count), root)

    def allgather(self, data: ndarray, whole: ndarray, count: int) -> None:
        self._call(MPI.COMM_WORLD.Allgather, data, _blocks(whole, count))


def _blocks(array: ndarray, count: int) -> ndarray:
    return array.reshape(-1)[: count * MPI.COMM_WORLD.size]


def run(session: Session, outline: Outline, things: list[Any], watch: Watch, site: Site) -> Any:
    """`things` are the numbers and arrays among the arguments."""
    values = dict(zip(outline.parameters, [*things, *outline.tables]))

    def of(x: Any) -> Any:
        if isinstance(x, tuple):
            return like(x, map(of, x))
        return x if not isinstance(x, form.Var) else values[x] if x.value is None else x.value

    def move(pairs: Iterable[tuple[form.Var, form.Var]]) -> None:
        values.update([(result, of(source)) for result, source in pairs])

    def loop(statement: form.Loop) -> None:
        bounds, again = list(map(of, statement.bounds)), statement.again
        move((carry.inner, carry.first) for carry in statement.carries)
        for values[statement.index] in (
            range(*bounds) if bounds[1:] else itertools.count() if bounds[0] else ()
        ):
            block(statement.body)
            goes_on = again is None or of(again)
            move((carry.inner, carry.next) for carry in statement.carries)
            if not goes_on:
                break
        move((carry.result, carry.inner) for carry in statement.carries)

    def block(statements: form.Block) -> None:
        for statement in statements:
            match statement:
                case Part(function=function):
                    call = Call(statement, of(tuple(function.parameters)), {}, site)  # type: ignore[arg-type]
                    values.update(zip(function.results, _of_a_part(session, call)))
                case form.Message(name, _, arguments, result, line):
                    request = getattr(Calls(session, watch, line), name)(*of(arguments))
                    values.update({result: request} if result else {})
                case form.Let(result, _, _, operands, line, rule):
                    values[result] = bool(
                        watch(line, getattr(operator, _TESTS[rule]))(*map(of, operands))
                    )
                case form.Branch(test, arms, merges):
                    block(arms[way := not of(test)])
                    move((merge.result, merge.values[way]) for merge in merges)
                case form.Loop():
                    loop(statement)

    block(outline.body)
    return of(outline.result)


def _of_a_part(session: Session, call: Call) -> Any:
    arguments = Arguments(session, call)

    def forward() -> Any:
        return owned(arguments.kernel.forward(call.args))

    if not session.touches(*call.args):
        return forward()
    if session.is_one_jaxpr and not session.is_printed:
        raise Unknown(
            "active data. That serves grad, vjp, jvp and adjoint_source, and not hvp or the"
            " verifier"
        )
    return arguments.record(forward)
