"""What a real rank would have to itself, though all of them share this process.

It is swapped when another runs.
"""

import atexit
import builtins
import io
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import ClassVar

import mpi4py
import numpy as np

from mpiad.compat import cpython
from mpiad.compat import numpy as numpy_internals
from mpiad.compat.cpython import finding_modules_first, replaced
from mpiad.runtime.mpi import MPI
from mpiad.scripts import is_library
from mpiad.verifier.modules import Modules
from mpiad.verifier.mpi import Process
from mpiad.verifier.stdin import TypedInput

# MPICH's is -1, which would let `rank - 1` pass on rank 0 although it fails under another MPI.
_PROC_NULL = -32767
_LONGEST_SLEEP = 1e-3  # In a loop, which may be waiting for a thread or a child process.


class Surroundings:
    """One rank's modules, random generators, folder, and variables of the interpreter."""

    current: ClassVar["Surroundings"]

    def __init__(self, rank: int, modules: Modules, typed: TypedInput) -> None:
        self.modules = modules
        self.exit_handlers: list[Callable[[], object]] = []
        self._folder: str | None = None  # Swapped like the variables, once the rank has changed it.
        self.entropy = random.Random(rank)
        pythons = random.Random(self.entropy.random())
        self._fixed = _generator_variables(pythons, np.random.RandomState(rank + 1))
        # Its values, or the others' while it runs.
        self._variables: list[tuple[dict[str, object], dict[str, object]]] = []
        self._is_entered = False
        stdin = typed.again() if rank == 0 else io.TextIOWrapper(io.BytesIO())
        self.own(
            sys,
            argv=list(sys.argv),
            path=list(sys.path),
            stdin=stdin,
            stdout=sys.stdout,
            stderr=sys.stderr,
        )
        self.own(builtins, print=print)
        self.own(mpi4py.rc, initialize=mpi4py.rc.initialize)
        for owner, values in cpython.fresh_logging():
            self.own(owner, **values)
        self.own(MPI, **{name: getattr(MPI, name) for name in ("Init", "Init_thread", "Finalize")})

    def own(self, owner: object, /, **values: object) -> None:
        """Give the rank its own of the attributes of a module or another object."""
        # One may come from the class.
        vars(owner).update({name: getattr(owner, name) for name in values})
        self._variables.append((vars(owner), values))
        if self._is_entered:
            _swap(vars(owner), values)

    def enter(self) -> None:
        Surroundings.current = self
        for module, values in self._fixed.items():
            vars(module).update(values)
        self.modules.enter()
        self._toggle()

    def leave(self) -> None:
        self.modules.leave()
        self._toggle()

    def change_folder(self, path: str) -> None:
        self._folder = self._folder or os.getcwd()
        _change_folder(path)

    def _toggle(self) -> None:
        self._is_entered = not self._is_entered
        for namespace, values in self._variables:
            _swap(namespace, values)
        if folder := self._folder:
            self._folder = os.getcwd()
            _change_folder(folder)


def _generator_variables(
    pythons: random.Random, numpys: np.random.RandomState
) -> dict[ModuleType, dict[str, object]]:
    """The variables through which a program draws from the global generators, by module."""
    functions = {name: getattr(pythons, name) for name in random.__all__ if hasattr(pythons, name)}
    return {random: functions} | numpy_internals.drawing_from(numpys)


def _swap(namespace: dict[str, object], values: dict[str, object]) -> None:
    for name, value in values.items():
        namespace[name], values[name] = value, namespace[name]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        return Surroundings.current.modules.find_spec(name) if Process.current else None


_change_folder = os.chdir


@contextmanager
def shared() -> Iterator[None]:
    """Have what would act on the whole process act on the running rank, in the block."""

    def register(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        caller = sys._getframe(1).f_globals.get("__name__")
        if not Process.current or caller not in Surroundings.current.modules.names():
            return at_exit(function, *args, **kwargs)
        Surroundings.current.exit_handlers.append(lambda: function(*args, **kwargs))
        return function

    def random_bits(bits: int) -> int:
        source = Surroundings.current.entropy if Process.current else random.SystemRandom()
        return source.getrandbits(bits)

    at_exit = atexit.register
    replacements: dict[ModuleType, dict[str, object]] = {
        os: {
            "chdir": lambda path: Surroundings.current.change_folder(path),
            "_exit": _exit_unless_forked(os.getpid(), os._exit),
        },
        atexit: {"register": register},
        signal: {"signal": lambda number, handler: signal.getsignal(number)},
        MPI: {"PROC_NULL": _PROC_NULL},
    }
    # Each rank puts its own in the place of these.
    replacements |= _generator_variables(cpython.global_random(), numpy_internals.global_random())
    replacements |= numpy_internals.seeding_from(random_bits)
    with ExitStack() as stack:
        for module, values in replacements.items():
            stack.enter_context(replaced(module, **values))
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.update(MPLBACKEND="agg", MPIAD_PROGRESS="0")
        stack.enter_context(skipped_sleep())
        stack.enter_context(finding_modules_first(_Finder))
        yield


@contextmanager
def skipped_sleep() -> Iterator[None]:
    """Sleeping takes no time, and moves the rank's clocks on."""

    def sleep(seconds: float) -> None:
        if not (process := Process.running()):
            real_sleep(seconds)
            return
        process.skipped_seconds += seconds
        # A library may hold a lock that the next rank needs.
        if not is_library(sys._getframe(1).f_code.co_filename) and process.give_way():
            real_sleep(min(seconds, _LONGEST_SLEEP))

    def ahead(clock: Callable[[], float]) -> Callable[[], float]:
        return lambda: clock() + (process.skipped_seconds if (process := Process.running()) else 0)

    real_sleep = time.sleep
    clocks = {name: ahead(getattr(time, name)) for name in ("time", "monotonic", "perf_counter")}
    with replaced(time, sleep=sleep, **clocks):
        yield


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _exit_unless_forked(parent: int, end: Callable[[int], object]) -> Callable[[int], object]:
    return lambda status: (sys.exit if os.getpid() == parent else end)(status)
