"""What becomes of a call of a function that numba compiles.

A call with tracked data becomes one node, if the kernel has a translation that agrees with what
numba has compiled. Otherwise the kernel is recorded as Python, with a notice. A kernel that calls
numba-mpi is followed whatever it is given, since a peer may send it active data.

The modules that do this import numba, so they are imported only when a kernel is called.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.dispatch.packages import package_of
from mpiad.capture.instrument import census, sources
from mpiad.capture.memory import variables
from mpiad.capture.memory.buffers import owned
from mpiad.capture.numba import jitclasses, numba_kinds, python_versions, surroundings
from mpiad.capture.numba.state import KernelState, Watch, WatchAt
from mpiad.capture.python import integers
from mpiad.capture.session import Call, Session
from mpiad.compat import numba as compat_numba
from mpiad.errors import Error, Site, located
from mpiad.runtime.mpi import MPI
from mpiad.tables import Recent
from mpiad.typing import UserFunction

if TYPE_CHECKING:
    from mpiad.capture.numba.kernel_nodes import KernelNode
    from mpiad.kernels import Unknown

_COMMUNICATES = (
    "mpiad cannot follow this kernel, which calls numba-mpi and uses {}.\n"
    "Move that into a kernel of its own, or send the messages with mpi4py."
)
_HAS_CHANGED = (
    "The kernel {} calls numba-mpi, and a global that it reads has changed since it was compiled.\n"
    "Pass it globals that change as arguments."
)
_UNTRANSLATED = "The kernel {} is recorded as Python, which is far slower, since {}."
_IN_THIS_MODE = "hvp, hessian and the verifier do not use its compiled derivatives"
_UNFAITHFUL = "something that a translation would get wrong, such as a global that has changed"
_NUMPYS_NAMES = {"truediv": "divide", "floordiv": "floor_divide", "pow": "float_power"}

_told = Recent[str, bool](most=1024)  # The notices that this process has given.


def kernel_of(function: UserFunction, bound: tuple[object, ...]) -> UserFunction | None:
    """The kernel that a call runs, if it runs one. That may be a method of a jitclass."""
    if numba_kinds.is_kernel(function) or numba_kinds.is_of_numba_mpi(function):
        return function
    if compat_numba.is_a_parallel_ufunc(function):
        return function if numba_kinds.source_of_parallel(function) else None
    return jitclasses.methods_of(bound[0]).get(getattr(function, "__name__", "")) if bound else None


def prepare(session: Session, swap: sources.CodePatcher) -> None:
    """Let numba compile the user's own code, rather than the instrumented one."""
    event, state = sys.modules.get("numba.core.event"), session.kept(KernelState)
    if event is None or state.is_listening:
        return
    state.is_listening = True
    listener = _listener_class(event.Listener)(swap)
    swap.cleanup.enter_context(event.install_listener("numba:compiler_lock", listener))


@functools.cache
def _listener_class(base: type) -> type:
    class Listener(base):  # type: ignore[misc]
        """Takes the instrumentation away for as long as numba holds its lock, which nests."""

        def __init__(self, swap: sources.CodePatcher) -> None:
            self._swap = swap
            self._depth, self._stack = 0, contextlib.ExitStack()

        def on_start(self, _: object) -> None:
            if not self._depth:
                self._stack.enter_context(sources.uninstrumented(census.peek(self._swap)))
            self._depth += 1

        def on_end(self, _: object) -> None:
            self._depth -= 1
            if not self._depth:
                self._stack.close()

    return Listener


def intercept(
    session: Session, kernel: UserFunction, bound: tuple[object, ...], at: WatchAt, site: Site
) -> UserFunction:
    """What to call in place of a kernel."""
    return lambda *args, **kwargs: _route(session, Call(kernel, (*bound, *args), kwargs, site), at)


def _route(session: Session, call: Call, at: WatchAt) -> object:
    state, kernel = session.kept(KernelState), call.function
    if numba_kinds.is_of_numba_mpi(kernel):
        return _communicating(session, call, at)
    if state.is_in_a_kernel:
        return _python_version(session, call, at)(*call.args, **call.kwargs)
    source = numba_kinds.source_of_parallel(kernel) if isinstance(kernel, np.ufunc) else kernel
    outside = surroundings.remembered(session, source, call.things)
    if outside.draws:
        state.draws_at = state.draws_at or call.site
    # Whether it sees the present value of a global depends on when it was compiled.
    if session.touches(*(constants := outside.constants())):
        variables.release(session, call._replace(args=tuple(constants), kwargs={}))
    if session.touches(*constants):
        what = f"{kernel.__name__}, which reads an active global"
        return follow(session, call, what, call.things, session.causes(constants))
    if outside.of_numba_mpi:
        return _communicating(session, call, at)
    if _is_given_lost_objects(session, call):
        return unknown.call_unknown(session, call)

    def run() -> object:
        return owned(call.run())

    if session.touches(*call.things) and (node := _node(session, call)):
        return integers.calling(session, call, functools.partial(node.record, run))
    variables.release(session, call)
    if not session.touches(*call.things):
        return integers.calling(session, call, run)
    python = _python_version(session, call, at)
    return integers.calling(session, call, lambda: _as_python(session, call, python))


def constructor(session: Session, cls: Any, watch: Watch, site: Site) -> UserFunction:
    """What to call in place of a jitclass. Its constructor is always recorded as Python."""
    state, initialiser = session.kept(KernelState), cls.class_type.methods["__init__"]

    def python(*args: object, **kwargs: object) -> object:
        made = python_versions.stand_in(cls.class_type.instance_type)
        watch(initialiser)(made, *args, **kwargs)
        return made

    def run(*args: object, **kwargs: object) -> object:
        call = Call(cls, args, kwargs, site)
        if state.is_in_a_kernel:
            return python(*args, **kwargs)
        outside = surroundings.remembered(session, cls, call.things)
        if outside.draws:
            state.draws_at = state.draws_at or site
        if session.touches(*outside.constants()):
            return follow(session, call, cls.__name__, extra=session.shadow.values())
        if _is_given_lost_objects(session, call):
            return unknown.call_unknown(session, call)
        return _as_python(session, call, python) if session.touches(*call.things) else call.run()

    return run


def without_exceptions(
    session: Session, function: UserFunction, watch: Watch
) -> Callable[..., object] | None:
    """NumPy's version of an operator or a `math` function, for a kernel, which must not raise."""
    name, package = function.__name__, package_of(function)
    if package == "_operator":
        name = name.removeprefix("i")
    twin = getattr(np, _NUMPYS_NAMES.get(name, name), None)
    if package not in (math.__name__, "_operator") or not isinstance(twin, np.ufunc):
        return None
    return watch(twin) if session.kept(KernelState).is_in_a_kernel else None


def _is_given_lost_objects(session: Session, call: Call) -> bool:
    return any(id(thing) in session.shadow.tainted for thing in call.things)


def _python_version(session: Session, call: Call, at: WatchAt) -> UserFunction:
    watch = functools.partial(at, call.site)
    return python_versions.PythonVersion(session, call.function, watch, call.site)


def _as_python(session: Session, call: Call, python: UserFunction) -> object:
    from mpiad.capture.numba import fallback

    return fallback.record(session, call, python)


def _node(session: Session, call: Call) -> "KernelNode | None":
    """The call as one node, unless it has to be recorded as Python."""
    from mpiad.capture.numba.kernel_nodes import KernelNode
    from mpiad.kernels import Unknown

    state, place = session.kept(KernelState), (id(call.function), call.site)
    if place in state.untranslated:
        return None
    if session.is_one_jaxpr and not session.is_printed:
        _tell(call, _IN_THIS_MODE)
        return None
    try:
        node = KernelNode(session, call)
        if session.is_printed and node.kernel.draws:
            raise Unknown("random numbers, which a printed module cannot draw")
        node.check_inputs()
        if (node.kernel, call.site) not in state.compared:
            node.kernel.prepare(is_reversed=bool(session.numbers) or session.is_printed)
            # The comparison has numba compile the kernel, or load it, so it goes first.
            if not node.is_faithful() or node.kernel.frozen.differ():
                if node.has_instances:  # The Python function would differ too, and has no trial.
                    state.differences[place] = None
                raise Unknown(_UNFAITHFUL)
            node.sweep_with_original()
            state.compared.add((node.kernel, call.site))
    except Unknown as error:
        state.untranslated.add(place)
        _tell_unknown(call, error)
        return None
    return node


def _communicating(session: Session, call: Call, at: WatchAt) -> object:
    from mpiad.capture.numba import kernel_messages, message_fallback
    from mpiad.kernels import Unknown

    try:
        outlined = kernel_messages.OutlinedCall(session, call, at)
    except Unknown as error:
        if not message_fallback.is_possible(call):
            reason = _COMMUNICATES.format(error).replace("{", "{{").replace("}", "}}")
            session.refuse(call, session.causes(call.things), reason)
            return call.run()
        _tell_unknown(call, error)
    else:
        if outlined.outline.frozen.differ():
            raise Error(located(_HAS_CHANGED.format(call.function.__name__), call.site))
        try:
            return message_fallback.checked(session, call, outlined)
        except Unknown as error:
            raise Error(located(_COMMUNICATES.format(error), error.site or call.site)) from None
    return message_fallback.record(session, call, _python_version(session, call, at))


def _tell_unknown(call: Call, error: "Unknown") -> None:
    _tell(call, f"it uses {error}", error.site)


def _tell(call: Call, reason: str, site: Site | None = None) -> None:
    text = located(_UNTRANSLATED.format(call.function.__name__, reason), site or call.site)
    if not _told.get(text) and MPI.COMM_WORLD.rank == 0:
        print("mpiad:", text, file=sys.stderr, flush=True)
    _told[text] = True
