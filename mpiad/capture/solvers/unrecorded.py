"""Making a call with the recording paused and the user's own code in place, and finding what it has
left behind.

The call may have stored anything that it computed from active data: in an attribute, a work array
or an argument. All of that is marked as lost, so that it is an error for the objective to depend on
it, and never a constant.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.memory import storage
from mpiad.capture.memory.shadow import SCALAR_TYPES, TRACKED_DTYPES, origin
from mpiad.capture.session import ARRAY_TYPES, Call, Session, fresh, type_of
from mpiad.capture.solvers import stores
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused
from mpiad.runtime import watchdog
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

_RAISED = (
    "{} ran unrecorded, may have written to it or made it, and has raised an exception.\n"
    "Go on from a copy that was made before the call."
)
_SAVERS = re.compile(r"save|dump|write|tofile|^to_")
_STATELESS = frozenset(
    {"numpy", "scipy", "mpi4py", "mpiad", *sys.stdlib_module_names} - {"ctypes", "_ctypes"}
)


def is_inexact(thing: Any) -> bool:
    return type(thing) in SCALAR_TYPES or (
        type(thing) in ARRAY_TYPES and thing.dtype in TRACKED_DTYPES
    )


def by_position(call: Call) -> Call:
    """With as few keywords as can be, so that a residual or an adjoint need not use the function's
    names.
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


def frozen(session: Session, thing: Any, causes: list[Value]) -> Any:
    """A copy that has no derivative, though it changes with the arguments.

    So no replay takes it for a constant.
    """
    copy = np.array(thing) if isinstance(thing, ndarray) else fresh(thing)
    lost = session.shadow.lose(copy, causes, "")
    return session.assign(copy, session.tape.emit(Op(tape_ops.stopped), [lost], lost.type))


def with_derivative_of(session: Session, result: Any, other: Any) -> Any:
    """Give a new array or number the derivative of another, whose value is nearly the same."""
    value = session.converted(session.operand(other), type_of(result))
    gap = session.operand(frozen(session, np.asarray(result - other, value.type[1]), [value]))
    return session.assign(result, session.tape.emit(Op(jnp.add), [value, gap], value.type))


class Unrecorded:
    """Making one makes the call.

    Then come `separate` for what is to get a derivative, and `lose_the_rest`.
    """

    def __init__(self, session: Session, call: Call, again: Any = None) -> None:
        """`again` is code that will be recorded after the call.

        What it stores too, it is trusted to store anew.
        """
        self._session, self._call = session, call
        self.before = before = Footprint(call.function, *call.things)
        self.causes = list(dict.fromkeys(filter(None, map(session.shadow.cause, before.things))))
        self._contents = {
            key: x.copy() for key, x in before.arrays.items() if is_inexact(x) and x.flags.writeable
        }
        own, redone = (
            stores.of(before.codes),
            stores.of(Footprint(again, *call.things).codes if again is not None else ()),
        )
        self._assigned, self._written = own.assigned - redone.assigned, own.written - redone.written
        self._filled = [x for name, x in _named_arguments(call) if name in own.parameters]
        self._filled += [
            binding.value for binding in before.bindings.values() if binding.name in self._written
        ]
        self._packages = {
            unknown.package_of(x if callable(x) else type(x)) for x in before.objects.values()
        }
        self._packages -= _STATELESS | {
            unknown.package_of(function) for function in before.functions
        }
        self._rebound, self._places = own.assigned, list[ndarray]()
        self._doubtful: list[ndarray] = []
        self._results: dict[int, Any] = {}
        try:
            with (
                paused(before.functions),
                watchdog.unrecorded(self._describe) if before.comms else nullcontext(),
            ):
                result = call.run()
        except Exception as error:  # The program may go on with the last iterate.
            self._ended((error.args, vars(error)))
            self.lose_the_rest([always_active()], _RAISED.format(unknown.name_of(call.function)))
            raise
        self._ended(result)

    def _describe(self) -> str:
        return (
            f"rank {MPI.COMM_WORLD.rank}, {self._call.site}:"
            f" {unknown.name_of(self._call.function)}()"
        )

    def _ended(self, result: Any) -> None:
        self._session.tape.site = self._call.site
        self.result, self._after = result, Footprint(self._call.function, *self._call.things)

    @property
    def has_written(self) -> bool:
        return bool(self._filled or self._rebound) or any(map(self._has_changed, self._contents))

    def separate(self, leaf: Any, holder: Any, is_in_place: bool = False) -> Any:
        """The number or array itself, or else a copy that takes its place in `holder` and where the
        call has stored it.

        A solver that has nothing to do may return its start or its right-hand side, whose
        derivative must stay.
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
            is_written = any(map(self._has_changed, earlier)) or any(
                np.may_share_memory(x, leaf) for x in filled
            )
            if is_in_place or is_written:
                self._places.append(leaf)
            else:
                own = leaf.copy("K")
                # Their code may have written the same values.
                self._doubtful += [leaf] if self._packages else []
        if own is not leaf:
            stored = [
                binding
                for binding in self._after.bindings.values()
                if binding.name in self._rebound
            ]
            for binding in (
                *stored,
                *(Footprint(None, holder).bindings.values() if holder is not leaf else ()),
            ):
                if binding.value is leaf:
                    binding.put(own)
        self._results |= {id(own): own, id(leaf): own}
        return own

    def lose_the_rest(
        self, causes: list[Value], reason: str, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """`meanwhile` sees the arguments, and the places of the results, as they were before the
        call.
        """
        session, before = self._session, self.before
        given = [x for x in self._call.things if isinstance(x, ndarray)] + self._places
        given += Footprint(
            None, *(x for x in self._call.things if type(x) in (list, tuple, dict))
        ).arrays.values()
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
                    session.shadow.write(
                        array, session.shadow.lose(array[changed], causes, reason), changed
                    )

        lose_writes(self._contents.keys() - undone)
        for thing in self._stored():
            session.lose(thing, causes, reason)
        for package in self._packages | (
            {"storage"} if any(map(_SAVERS.search, before.names)) else set()
        ):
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
                binding.put(
                    self._results[id(binding.value)]
                    if binding.name in self._rebound
                    else binding.value
                )
        session.tape.site = self._call.site
        lose_writes(undone)

    def _stored(self) -> Iterator[Any]:
        """What is new, and passive data under a name that the call assigns, which an earlier call
        may have left.
        """
        session, before, after = self._session, self.before, self._after
        owners = {
            id(origin(x)[0])
            for x in (*before.arrays.values(), *self._results.values())
            if isinstance(x, ndarray)
        }
        known = {*map(id, before.things), *self._results}
        for thing in (*after.things, *Footprint(None, self.result).things):
            is_new = id(thing) not in known and not (
                isinstance(thing, ndarray) and id(origin(thing)[0]) in owners
            )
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
            others = {
                *map(
                    id, Footprint(self._call.function, *self._call.things, skipping=skipped).things
                )
            }
            for thing in Footprint(None, *kept).things:
                if (
                    id(thing) not in others
                    and id(thing) not in self._results
                    and _can_hold_data(thing)
                ):
                    yield from () if session.shadow.knows(thing) else [thing]

    def _has_changed(self, key: int) -> bool:
        return key in self._contents and bool(
            _differences(self.before.arrays[key], self._contents[key]).any()
        )


def _can_hold_data(thing: Any) -> bool:
    return is_inexact(thing) or not (
        isinstance(thing, ndarray) or type(thing).__module__.startswith(("mpi4py", "builtins"))
    )


def _differences(now: ndarray, earlier: ndarray) -> ndarray:
    return np.asarray((now != earlier) & ((now == now) | (earlier == earlier)))


def _named_arguments(call: Call) -> Iterable[tuple[str, Any]]:
    try:
        return inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments.items()
    except (TypeError, ValueError):
        return ()
