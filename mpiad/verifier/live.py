"""Verifying a function on real ranks.

They take turns, and rank 0 keeps the model: no call of theirs reaches MPI. What a rank has changed
in windows travels with its step, and rank 0 passes it on with the others' next replies.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from mpiad import compat
from mpiad.capture.mpi import persistent
from mpiad.compat.cpython import replaced
from mpiad.diagrams import drawing
from mpiad.errors import Error, Site
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.structure import Structure
from mpiad.mpi_model import Arrival, CommContext, Operation, RankStep, Reply, World
from mpiad.rules import is_differentiable
from mpiad.runtime import startup
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.verifier import mpi, surroundings
from mpiad.verifier.mirrors import MemoryNews, Mirror
from mpiad.verifier.mpi import Abandoned, Process, buffers, communicators
from mpiad.verifier.mpi.failures import is_rejection
from mpiad.verifier.mpi.older_windows import OlderWindows
from mpiad.verifier.mpi.standins import real
from mpiad.verifier.mpi.stretches import Stretches
from mpiad.verifier.programs import backend
from mpiad.verifier.programs.interpreter import UNKNOWN, Interpreter
from mpiad.verifier.report import Report
from mpiad.verifier.search import Budget, RunSearch

_MOST_DRAWN = 20_000  # Requests in a run that is drawn in case its report is displayed.
_TAG = 1  # On the group's communicator.
_SPIN_SECONDS, _NAP_SECONDS = 1e-4, 1e-4
_UNPROVEN = (
    "{}: unproven from here on, since {} depends on data. "
    "`mpiad verify SCRIPT` checks it for one input."
)
_OUTSIDE = "{}: the communicator has ranks that are not in comm=."


def inexact_arguments(args: Sequence[object]) -> list[int]:
    """The positions of the arguments that could be differentiated."""

    def is_inexact(arg: object) -> bool:
        try:
            structure = Structure([arg], [0])
            return bool(structure.leaves) and all(other is None for other in structure.others)
        except (Error, TypeError, ValueError):
            return False

    return [position for position, arg in enumerate(args) if is_inexact(arg)]


def verify(group: Group, comm: MPI.Intracomm, invocation: Invocation, budget: Budget) -> Report:
    """Verify an invocation on all ranks of the group, and give each the same report."""
    if Process.current:
        Process.current.lack("mpiad.verify cannot run on simulated ranks.")
    rank = _LiveRank(group, comm, _AnyOutput(**vars(invocation)))
    with mpi.installed(), backend.installed(may_share_process=False), surroundings.skipped_sleep():
        return rank.lead(budget) if group.rank == 0 else rank.follow()


class _AnyOutput(Invocation):
    """Whatever the function returns, its inexact arrays and numbers are the output."""

    def split(self, result: object) -> tuple[list[object], None]:
        kinds = float, complex, np.ndarray, np.generic, jax.Array
        leaves = (leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, kinds))
        return [leaf for leaf in leaves if is_differentiable(getattr(leaf, "dtype", float))], None


class _LiveRank:
    """A real rank's part in the search. Rank 0 leads, and the others send it their steps."""

    def __init__(self, group: Group, comm: MPI.Intracomm, invocation: Invocation) -> None:
        self._group = group
        self._comm = comm
        self._invocation = invocation
        self._me = group.members[group.rank]
        # The real ones, before they are replaced.
        self._nap, self._clock = time.sleep, time.monotonic
        self._worlds: list[World] = []
        self._older = OlderWindows(group)

    def lead(self, budget: Budget) -> Report:
        report = RunSearch(self._group.members, budget, "runs=").explore(self._lead_run)
        if all(world.posted <= _MOST_DRAWN for world in self._worlds):
            report = dataclasses.replace(report, diagram=drawing.draw(str(report), self._worlds))
        for rank in self._group.members[1:]:
            self._send(report, rank)
        return report

    def follow(self) -> Report:
        leader = self._group.members[0]
        mirror = Mirror({})

        def port(step: RankStep) -> Reply | None:
            self._send((step, mirror.news()), leader)
            reply, news = self._receive(leader)
            mirror.hear(news)
            return reply

        while not isinstance(order := self._receive(leader), Report):
            first_turn, news = order
            if first_turn is not None:
                mirror = Mirror(self._older.stretches())
            mirror.hear(news)
            if first_turn is not None and (last := self._run(port, mirror)):
                self._send((last, mirror.news()), leader)
        return order

    def _lead_run(self, world: World) -> None:
        mirror = Mirror(self._older.stretches())
        unheard: dict[int, list[MemoryNews]] = {rank: [] for rank in self._group.members}

        def submit(rank: int, step: RankStep, news: Sequence[MemoryNews]) -> None:
            world.submit(rank, step)
            for other in unheard.keys() - {rank} if news else ():
                unheard[other] += news

        def news_for(rank: int) -> list[MemoryNews]:
            news, unheard[rank] = unheard[rank], []
            return news

        def port(step: RankStep) -> Reply | None:
            submit(self._me, step, mirror.news())
            while (turn := world.next()) and turn[0] != self._me:
                rank, reply = turn
                self._send((reply, news_for(rank)), rank)
                submit(rank, *self._receive(rank))
            mirror.hear(news_for(self._me))
            return turn and turn[1]

        self._worlds.append(world)
        world.next()  # This rank's own turn is the first.
        if last := self._run(port, mirror):
            port(last)
        for rank in self._group.members[1:]:
            self._send((None, news_for(rank)), rank)

    def _run(self, port: Callable[[RankStep], Reply | None], mirror: Mirror) -> RankStep | None:
        process = _LiveProcess(self._group, port, mirror.stretches)
        self._older.adopt(process)
        buffers.forget_datatypes()
        Process.current = process
        try:
            return process.run(lambda: _both_sweeps(process, self._comm, self._invocation.spared()))
        finally:
            Process.current = None
            communicators.end(process)
            process.close()

    def _send(self, thing: object, rank: int) -> None:
        real.Comm.send(self._group.comm, thing, self._group.members.index(rank), _TAG)

    def _receive(self, rank: int) -> Any:
        """Receive without spinning for long, so as to leave the cores to the rank that has work."""
        source = self._group.members.index(rank)
        start = self._clock()
        while not real.Comm.Iprobe(self._group.comm, source, _TAG):
            self._nap(_NAP_SECONDS * (self._clock() - start > _SPIN_SECONDS))
        return real.Comm.recv(self._group.comm, None, source, _TAG)


class _LiveProcess(Process):
    """A real rank, whose function may use what was made before."""

    is_live = True

    def __init__(
        self, group: Group, port: Callable[[RankStep], Reply | None], stretches: Stretches
    ) -> None:
        """`port` returns None once the run is over."""

        def wait(step: RankStep) -> Reply:
            if self.is_abandoned or (reply := port(step)) is None:
                self.is_abandoned = True
                raise Abandoned
            return reply

        super().__init__(group.members[group.rank], wait, stretches)
        self._group = group
        self._adopted: dict[int, MPI.Request] = {}  # By the real request's id.
        size = MPI.COMM_WORLD.size
        private = startup.private_world()
        communicators.begin(self, size)
        context = CommContext("private", range(size), "")
        self.comms[private.handle] = communicators.Comm(context, self.rank, original=private)

    def post(self, operation: Operation, listener: Callable[[Arrival], None] | None = None) -> None:
        if not self._group.includes(operation.context.members):
            self.lack(_OUTSIDE.format(operation.site))
        super().post(operation, listener)

    def adopt(self, request: MPI.Request) -> MPI.Request:
        """Make a persistent request anew, on the model."""
        origin = persistent.origin(request) if isinstance(request, MPI.Prequest) else None
        if origin and id(request) not in self._adopted:
            make = getattr(origin.comm, origin.method.__name__)
            with persistent.thawed(origin.arguments) as arguments, replaced(self, is_adopting=True):
                self._adopted[id(request)] = make(**arguments)
        return self._adopted[id(request)] if origin else super().adopt(request)


def _both_sweeps(process: Process, comm: MPI.Intracomm, invocation: Invocation) -> None:
    try:
        group = Group.during_a_program(comm)
        if not any(group.gather(invocation.leaves != [] or invocation.is_traced)):
            invocation.run(None)
        elif invocation.is_traced:
            _read(process, Evaluation(group, invocation, {"the call": "verify"}))
        else:
            evaluation = Evaluation(group, invocation, {"the call": "verify"})
            outputs = evaluation.captured.outputs
            _, reverse = evaluation.sweep([True] * len(outputs))
            reverse([np.ones(output.shape, output.dtype) for output in outputs], is_a_check=True)
    except Error as error:
        if is_rejection(error):
            raise
        process.gaps.append("The adjoint could not be checked: " + str(error).replace("\n", "\n  "))
    backend.runtime().settle(0)


def _read(process: Process, evaluation: Evaluation) -> None:
    """Go through a traced program's calls and its adjoint's, with every inexact input unknown."""

    def give_up(site: Site, what: str) -> NoReturn:
        process.lack(_UNPROVEN.format(site, what))

    inputs, outputs = evaluation.captured.inputs, evaluation.captured.outputs
    gradient = evaluation.chain.joined(evaluation.spec([True] * len(outputs)))
    program, _ = compat.trace(gradient, np.int32(0), inputs, outputs)
    known = [
        UNKNOWN if is_differentiable(x.dtype) else given
        for x, given in zip(program.in_avals[1:], [*inputs, *outputs])
    ]
    interpreter = Interpreter(backend.runtime().call, give_up)
    evaluation.new_tape().run(lambda tape: interpreter.run(program, [tape, *known]))
