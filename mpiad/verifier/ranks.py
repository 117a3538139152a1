"""Simulated ranks.

Each has a thread, for the sake of JAX's and Python's thread-local state, and one runs at a time.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType

from mpiad.errors import Error, Site
from mpiad.mpi_model import RankStep, Reply, World
from mpiad.scripts import Script, is_library
from mpiad.verifier import modules, mpi, surroundings
from mpiad.verifier.modules import Modules
from mpiad.verifier.mpi import Abandoned, Process, buffers, communicators
from mpiad.verifier.mpi.stretches import Stretches
from mpiad.verifier.stdin import TypedInput
from mpiad.verifier.surroundings import Surroundings

Main = Callable[[dict[str, object]], None]  # What a rank runs, with the globals of its `__main__`.

_PROGRESS_SECONDS = 15.0
_GRACE_SECONDS = 1.0
_MOST_ATTEMPTS = 100  # To unwind a rank.


class Simulation:
    """The runs of one script.

    `start_mpiad` is called outside the model whenever a rank imports mpiad.
    """

    def __init__(self, script: Script, start_mpiad: Callable[[], None]) -> None:
        self.script = script
        self.start_mpiad = start_mpiad
        self.typed = TypedInput()
        self.stack = ExitStack()  # What is to be undone after the last run.
        self.ranks: Sequence[RankThread] = ()
        self.uses_mpiad = False
        self._known = set(sys.modules)
        self._shows_progress = os.environ.get("MPIAD_PROGRESS") != "0"

    @contextmanager
    def running(self) -> Iterator[None]:
        with mpi.installed(), self.script.as_main(), surroundings.shared(), self.stack:
            yield

    def process(self, rank: int) -> Process:
        return self.ranks[rank].process

    def waiting_modules(self) -> list[Modules]:
        """The modules of every rank but the one that is running."""
        return [rank.surroundings.modules for rank in self.ranks if not rank.is_running]

    def run(self, world: World, main: Main) -> None:
        run = _Relay(world, main, self._shows_progress)
        buffers.forget_datatypes()
        self.ranks = run.ranks = [RankThread(self, run, number) for number in world.ranks]
        try:
            run.pass_on(None)
            run.watch()
        except KeyboardInterrupt:
            run.interrupt(f"Interrupted, {_position(run)}.")
        # A rank is busy, or waits for a thread of its own.
        if not run.is_over.wait(_GRACE_SECONDS):
            return
        for rank in self.ranks:
            rank.abandon()
        for rank in self.ranks:
            rank.process.close()
        if run.error:
            raise run.error
        self.ranks = run.ranks = ()
        for gap in set(modules.compiled_against_mpi(sys.modules.keys() - self._known)):
            run.interrupt(gap)
        self._known = set(sys.modules)


class _Relay:
    """One run, in which each rank hands the turn to the next."""

    def __init__(self, world: World, main: Main, shows_progress: bool) -> None:
        self.world = world
        self.main = main
        self.shows_progress = shows_progress
        self.is_over = threading.Event()
        self.ranks: Sequence[RankThread] = ()
        self.stretches: Stretches = {}
        self.running: RankThread | None = None
        self.error: BaseException | None = None

    def watch(self) -> None:
        """Return once the run is over or interrupted."""
        start = told = time.monotonic()
        while not self.is_over.wait(_GRACE_SECONDS) and not self.world.is_interrupted:
            if self.shows_progress and (now := time.monotonic()) - told > _PROGRESS_SECONDS:
                text = f"mpiad: {now - start:.0f} s, {_position(self)}"
                print(text, file=sys.__stderr__, flush=True)
                told = now

    def interrupt(self, gap: str) -> None:
        self.world.stop(gap)
        self.world.is_interrupted = True

    def pass_on(self, rank: "RankThread | None", step: RankStep | None = None) -> bool:
        """Let the next rank run. Returns whether that is this one."""
        Process.current = None
        try:
            if rank and step:
                self.world.submit(rank.number, step)
            turn = None if self.world.is_interrupted else self.world.next()
            self.running = turn and self.ranks[turn[0]]
            if turn and self.running:
                self.running.reply = turn[1]
            if rank and self.running is rank:
                return True
            if rank:
                rank.surroundings.leave()
            if self.running:
                self.running.wake()
                return False
        except Exception as error:
            self.fail(error)
        self.is_over.set()
        return False

    def fail(self, error: Exception) -> None:
        """End the run at a fault of the verifier's, which must not pass for the script's."""
        self.error = error
        self.is_over.set()


class RankThread:
    def __init__(self, simulation: Simulation, run: _Relay, number: int) -> None:
        self.simulation = simulation
        self._run = run
        self.number = number
        self.reply = Reply((), ())
        self.process = Process(number, self._wait, run.stretches)
        self.process.on_second_thread = run.interrupt
        self._main = simulation.script.new_main()
        own = Modules(self._main, self._import_mpiad, self.process.lack)
        self.surroundings = Surroundings(number, own, simulation.typed)
        self._attempts = 0  # To unwind it.
        self._is_gone = threading.Event()
        self._turn = threading.Lock()
        self._turn.acquire()
        self.thread = threading.Thread(target=self._live, name=f"rank {number}", daemon=True)

    @property
    def is_running(self) -> bool:
        return Process.current is self.process

    def wake(self) -> None:
        if self.thread.ident:
            self._turn.release()
            return
        try:
            self.thread.start()
        except RuntimeError:
            raise Error(
                f"This machine allows only {self.number} threads, and each rank needs one."
                " Lower -n."
            ) from None

    def abandon(self) -> None:
        """Unwind the rank if it is still waiting.

        One that catches every exception in a loop is left where it is.
        """
        if not self.thread.ident:
            return
        if not self._is_gone.is_set():
            self.process.is_abandoned = True
            self._turn.release()
            self._is_gone.wait()
        # A thread that is still releasing its objects when Python exits is killed, with whatever
        # locks it holds.
        if self._attempts <= _MOST_ATTEMPTS:
            self.thread.join()

    def _live(self) -> None:
        self.process.thread = threading.get_ident()
        try:
            communicators.begin(self.process, len(self._run.ranks))
            self.surroundings.enter()
            Process.current = self.process
            if last := self.process.run(self._script):
                self._is_gone.set()
                self._run.pass_on(self, last)
            else:
                self._vanish()
        except Exception as error:
            self._run.fail(error)
            self._is_gone.set()

    def _vanish(self) -> None:
        Process.current = None
        self.surroundings.leave()
        self._is_gone.set()

    def _script(self) -> None:
        try:
            self._run.main(vars(self._main))
        finally:
            while self.surroundings.exit_handlers and not self.process.is_abandoned:
                self.surroundings.exit_handlers.pop()()

    def _wait(self, step: RankStep) -> Reply:
        if not self.process.is_abandoned and not self._run.pass_on(self, step):
            self._turn.acquire()
            self.surroundings.enter()
        Process.current = self.process
        if self.process.is_abandoned:
            self._attempts += 1
            if self._attempts > _MOST_ATTEMPTS:
                self._vanish()
                self._turn.acquire()
            raise Abandoned
        return self.reply

    def _import_mpiad(self) -> None:
        Process.current = None
        try:
            self.simulation.start_mpiad()
            from mpiad.verifier.programs import simulated
        finally:
            Process.current = self.process
        simulation = self.simulation
        if not simulation.uses_mpiad:
            simulation.uses_mpiad = True
            simulation.stack.enter_context(simulated.installed(simulation.waiting_modules))
        simulated.join(self.process, self.surroundings)


def _position(run: _Relay) -> str:
    rank = run.running
    text = f"after {run.world.posted:,} requests"
    frame: FrameType | None = sys._current_frames().get(rank.thread.ident or 0) if rank else None
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if rank is None or frame is None:
        return text
    return f"{text}, with rank {rank.number} at {Site(frame.f_code.co_filename, frame.f_lineno)}"
