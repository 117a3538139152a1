"""Making a call with the recording paused, and finding what it has left behind.

The user's own code is put back for the call, so it runs at full speed. It may have stored anything
that it computed from active data: in an attribute, a work array or an argument. All of that is
marked as lost, so that it is an error for the objective to depend on it, and never a constant.

Two sources show what was stored. The call's footprint is compared before and after, and its source
is read (see `stores`), since a write of the value that was there leaves no trace.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.packages import name_of, package_of
from mpiad.capture.memory import storage
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin
from mpiad.capture.session import ARRAY_TYPES, Call, Session, fresh, type_of
from mpiad.capture.solvers import nodes, stores
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused
from mpiad.runtime import backend
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

T = TypeVar("T")
Inexact: TypeAlias = complex | np.inexact | ndarray  # As in `is_inexact`. A float is a complex.

_RAISED = (
    "{} ran unrecorded, may have written to it or made it, and has raised an exception.\n"
    "Go on from a copy that was made before the call."
)
# The names of functions that may write a file.
_SAVERS = re.compile(r"save|dump|write|tofile|^to_")
# The packages that keep nothing of what they are given.
_STATELESS = frozenset(
    {"numpy", "scipy", "mpi4py", "mpiad", *sys.stdlib_module_names} - {"ctypes", "_ctypes"}
)


def is_inexact(thing: Any) -> bool:
    """Whether this is a real or complex number, or an array of them, that can be tracked."""
    return type(thing) in SCALAR_TYPES or (
        type(thing) in ARRAY_TYPES and thing.dtype in TRACKED_DTYPES
    )


def by_position(call: Call) -> Call:
    """The call with as few keywords as can be.

    A residual or an adjoint then need not use the function's names for its parameters.
    """
    with suppress(TypeError, ValueError):
        bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
        return call._replace(args=bound.args, kwargs=bound.kwargs)
    return call


def always_active() -> Value:
    """A cause for what may depend on active data that another rank has sent unseen."""
    value = Value(((), np.dtype(bool)))
    value.is_active = True
    return value


def takes_results_as_constants(session: Session) -> None:
    """Note that constants on the tape will move with the arguments, and need no derivative.

    One is the root from which a solver's recorded iterations start. Unlike `frozen` it costs no
    node, but it rules out replays, and the search for leaks of `mpiad.check`.
    """
    calls = nodes.calls_of(session)
    if not calls.has_results_as_constants:
        calls.has_results_as_constants = True
        session.unguardable([always_active()])


def frozen(session: Session, thing: T, causes: list[Value]) -> T:
    """A copy of an array or a number that has no derivative, though it changes with `causes`.

    So no replay takes it for a constant.
    """
    copy = np.array(thing) if isinstance(thing, ndarray) else fresh(thing)
    lost = session.shadow.lose(copy, causes, "")
    return session.assign(copy, session.tape.emit(Op(tape_ops.stopped), [lost], lost.type))


def with_derivative_of(session: Session, result: T, other: Any) -> T:
    """Give a new array or number the derivative of another, whose value is nearly the same."""
    value = session.converted(session.operand(other), type_of(result))
    gap = session.operand(frozen(session, np.asarray(result - other, value.type[1]), [value]))
    return session.assign(result, session.tape.emit(Op(jnp.add), [value, gap], value.type))


class Unrecorded:
    """A call that has run with the recording paused. Making the object makes the call.

    The caller then passes to `separate` each leaf of the result that is to get a derivative, and
    must end with `lose_the_rest`.

    Attributes:
        result: What the call has returned.
        before: Its footprint before it ran.
        causes: The tracked values that it could reach.
    """

    def __init__(self, session: Session, call: Call, again: object = None) -> None:
        """Make the call.

        `again` is code that will be recorded afterwards. What both store, it is trusted to store
        anew.
        """
        self._session, self._call = session, call
        self.before = before = Footprint(call.function, *call.things)
        self.causes = list(dict.fromkeys(filter(None, map(session.shadow.cause, before.things))))
        self._contents = {
            key: x.copy() for key, x in before.arrays.items() if is_inexact(x) and x.flags.writeable
        }
        own = stores.of(before.codes)
        redone = stores.of(Footprint(again, *call.things).codes if again is not None else ())
        self._rebound = own.assigned  # The names that the call assigns.
        # The names that it assigns and that it writes to, and which `again` does not.
        self._assigned = own.assigned - redone.assigned
        self._written = own.written - redone.written
        # What its source says that it writes to.
        self._filled = [x for name, x in _named_arguments(call) if name in own.parameters]
        self._filled += [
            binding.value for binding in before.bindings.values() if binding.name in self._written
        ]
        # The packages that it can reach, and whose code cannot be read.
        self._packages = {
            package_of(x if callable(x) else type(x)) for x in before.objects.values()
        }
        self._packages -= _STATELESS | set(map(package_of, before.functions))
        self._places: list[ndarray] = []  # Results that lie in memory from before the call.
        self._doubtful: list[ndarray] = []  # Arrays that those packages may have written to.
        self._results: dict[int, object] = {}  # What `separate` gave, by its own id and the leaf's.
        try:
            with paused(before.functions), self._watched() if before.comms else nullcontext():
                result = call.run()
        except Exception as error:  # The program may go on with the last iterate.
            self._ended((error.args, vars(error)))
            self.lose_the_rest([always_active()], _RAISED.format(name_of(call.function)))
            raise
        self._ended(result)

    def _watched(self) -> AbstractContextManager[None]:
        return backend.current.watchdog.unrecorded(Group.running(), self._describe)

    def _describe(self) -> str:
        name = name_of(self._call.function)
        return f"rank {MPI.COMM_WORLD.rank}, {self._call.site}: {name}()"

    def _ended(self, result: Any) -> None:
        self._session.tape.site = self._call.site
        self.result = result
        self._after = Footprint(self._call.function, *self._call.things)

    @property
    def has_written(self) -> bool:
        return bool(self._filled or self._rebound) or any(map(self._has_changed, self._contents))

    def separate(self, leaf: Any, holder: object, is_in_place: bool = False) -> Any:
        """A leaf of the result, or a copy of it, whose derivative can be set by itself.

        A solver that has nothing to do may return its start or its right-hand side, whose
        derivative must stay. A copy takes the leaf's place in `holder`, and wherever the call has
        stored it.
        """
        own = leaf
        if type(leaf) in SCALAR_TYPES:
            own = fresh(leaf)
        elif id(leaf) in self._results:
            return leaf.copy("K")
        elif earlier := [
            key for key, x in self.before.arrays.items() if np.may_share_memory(x, leaf)
        ]:
            filled = Footprint(None, *self._filled).arrays.values()
            is_filled = any(np.may_share_memory(x, leaf) for x in filled)
            is_written = is_filled or any(map(self._has_changed, earlier))
            if is_in_place or is_written:
                self._places.append(leaf)
            else:
                own = leaf.copy("K")
                if self._packages:  # Their code may have written the same values.
                    self._doubtful.append(leaf)
        if own is not leaf:
            bindings = [x for x in self._after.bindings.values() if x.name in self._rebound]
            if holder is not leaf:
                bindings += Footprint(None, holder).bindings.values()
            for binding in bindings:
                if binding.value is leaf:
                    binding.put(own)
        self._results |= {id(own): own, id(leaf): own}
        return own

    def lose_the_rest(
        self, causes: list[Value], reason: str, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Mark as lost all that the call has stored or written, apart from the separated results.

        `meanwhile` is called with the arguments, and the places of the results, put back as they
        were before the call. Their new contents are lost only after that.
        """
        session, before = self._session, self.before
        given = [x for x in self._call.things if isinstance(x, ndarray)] + self._places
        containers = [x for x in self._call.things if type(x) in (list, tuple, dict)]
        given += Footprint(None, *containers).arrays.values()
        undone = {
            key
            for key in self._contents
            if any(np.may_share_memory(before.arrays[key], x) for x in given)
        }
        filled = {*Footprint(None, *self._filled).arrays, *map(id, self._doubtful)}
        unseen = {key for key in filled & self._contents.keys() if not self._has_changed(key)}

        def lose_writes(keys: Iterable[int]) -> None:
            for key in keys:
                array = before.arrays[key]
                if key in unseen:
                    session.lose(array, causes, reason)
                elif (changed := _differences(array, self._contents[key])).any():
                    lost = session.shadow.lose(array[changed], causes, reason)
                    session.shadow.write(array, lost, changed)

        lose_writes(self._contents.keys() - undone)
        for thing in self._stored():
            session.lose(thing, causes, reason)
        may_save = any(map(_SAVERS.search, before.names))
        for package in self._packages | ({"storage"} if may_save else set()):
            storage.escape(session, package, causes)

        final = {key: before.arrays[key].copy() for key in undone}
        moved = [
            (binding, before.bindings[key].value)
            for key, binding in self._after.bindings.items()
            if id(binding.value) in self._results and key in before.bindings
        ]
        for key in undone:
            np.copyto(before.arrays[key], self._contents[key])
        for binding, earlier in moved:
            binding.put(earlier)
        try:
            meanwhile()
        finally:
            self._contents |= {key: before.arrays[key].copy() for key in undone}
            for key, content in final.items():
                np.copyto(before.arrays[key], content)
            for binding, _ in moved:
                is_rebound = binding.name in self._rebound
                binding.put(self._results[id(binding.value)] if is_rebound else binding.value)
        session.tape.site = self._call.site
        lose_writes(undone)

    def _stored(self) -> Iterator[object]:
        """The untracked things that the call may have stored.

        Those are what is new, and what is still under a name that the call assigns, since an
        earlier call may have left the same there.
        """
        session, before, after = self._session, self.before, self._after
        owners = {
            id(origin(x)[0])
            for x in (*before.arrays.values(), *self._results.values())
            if isinstance(x, ndarray)
        }
        known = {*map(id, before.things), *self._results}
        for thing in (*after.things, *Footprint(None, self.result).things):
            is_old_memory = isinstance(thing, ndarray) and id(origin(thing)[0]) in owners
            is_new = id(thing) not in known and not is_old_memory
            if is_new and _can_hold_data(thing) and not session.shadow.knows(thing):
                yield thing
        kept = [
            binding.value
            for key, binding in after.bindings.items()
            if key in before.bindings and binding.value is before.bindings[key].value
            if binding.name in self._assigned
            or (binding.name in self._written and type(binding.value) in (list, dict))
        ]
        if kept:
            skipped = self._assigned | self._written
            rest = Footprint(self._call.function, *self._call.things, skipping=skipped)
            others = {*map(id, rest.things), *self._results}
            for thing in Footprint(None, *kept).things:
                if (
                    id(thing) not in others
                    and _can_hold_data(thing)
                    and not session.shadow.knows(thing)
                ):
                    yield thing

    def _has_changed(self, key: int) -> bool:
        return key in self._contents and bool(
            _differences(self.before.arrays[key], self._contents[key]).any()
        )


def _can_hold_data(thing: object) -> bool:
    return is_inexact(thing) or not (
        isinstance(thing, ndarray) or str(type(thing).__module__).startswith(("mpi4py", "builtins"))
    )


def _differences(now: ndarray, earlier: ndarray) -> ndarray:
    """Where two arrays differ. NaN counts as equal to NaN."""
    return np.asarray((now != earlier) & ((now == now) | (earlier == earlier)))


def _named_arguments(call: Call) -> Iterable[tuple[str, object]]:
    try:
        return inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments.items()
    except (TypeError, ValueError):
        return ()
