"""What takes the place of XLA's custom calls and of the native library while ranks run on the
model.
"""

import functools
import itertools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from mpiad import compat
from mpiad.capture.mpi import persistent
from mpiad.compat.cpython import replaced
from mpiad.execute.interpreter import messages
from mpiad.rules import RULES
from mpiad.runtime import backend, native
from mpiad.verifier.mpi import Process
from mpiad.verifier.programs.interpreter import Interpreter
from mpiad.verifier.programs.requests import ModelRequests
from mpiad.verifier.programs.runtime import Runtime

# Of communicators and tapes. It is beyond the native tables, since those of either side may outlive
# the verifier.
_FIRST_NUMBER = 1 << 30

_runtimes: weakref.WeakKeyDictionary[Process, Runtime] = weakref.WeakKeyDictionary()
_tape_numbers = itertools.count(_FIRST_NUMBER)


def runtime() -> Runtime:
    """That of the running rank."""
    process = _process()
    return _runtimes.get(process) or _runtimes.setdefault(process, Runtime(weakref.proxy(process)))


def _process() -> Process:
    assert Process.current
    return Process.current


class _Model(backend.Model):
    def __init__(self) -> None:
        self._text = ""
        # By tape.
        self._owners: weakref.WeakValueDictionary[int, Runtime] = weakref.WeakValueDictionary()
        self._programs: dict[int, OrderedDict[Hashable, Any]] = defaultdict(OrderedDict)

    def call(self, name: str, *args: Any) -> int:
        return getattr(self, f"_{name}")(*args) or 0

    def text(self) -> str:
        return self._text

    def completes(self, request: Any) -> bool:
        (transfer,) = request.transfers
        return bool(_process().wait(transfer.numbers, patience="gives up")) and request.Wait()

    def compile(self, function: Callable[..., Any], shapes: tuple[Any, ...]) -> Callable[..., Any]:
        return jax.jit(function)

    def programs(self) -> OrderedDict[Hashable, Any]:
        return self._programs[_process().rank]

    # The functions of native/exports.cc that Python calls.

    def _add_comm(self, handle: Any, members: Any, size: int, is_private: bool) -> int:
        process = _process()
        comm = process.comms[handle.value]
        if comm.original:
            return native.call_library("add_comm", handle, members, size, is_private)
        number = _FIRST_NUMBER + process.count("numbered")
        if is_private:
            runtime().table.private[number] = comm.made
        return number

    def _remove_comm(self, number: int) -> None:
        if number < _FIRST_NUMBER:
            native.call_library("remove_comm", number)

    def _open_tape(self, budget: Any) -> int:
        self._owners[number := next(_tape_numbers)] = runtime()
        runtime().open_tape(number)
        return number

    def _close_tape(self, number: int) -> None:
        """The garbage collector calls this, on any rank."""
        if number < _FIRST_NUMBER:
            native.call_library("close_tape", number)
        elif owner := self._owners.pop(number, None):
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
def installed() -> Iterator[None]:
    """Within `mpi.installed`."""
    with ExitStack() as stack:
        stack.enter_context(replaced(backend, model=_Model()))
        stack.enter_context(compat.interpreting_ordered(_interpret))
        requests = functools.partial(ModelRequests, lambda: runtime().table)
        stack.enter_context(replaced(messages, NativeRequests=requests))
        for primitive, rule in RULES.items():
            stack.enter_context(
                replaced(primitive, impl=functools.partial(_run_eagerly, rule.name))
            )
        persistent.install()
        yield
