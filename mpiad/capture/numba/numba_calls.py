"""Functions that numba compiles.

The compiled kernel always runs, and its result and effects are the truth. If it is given tracked
data, its Python function is then recorded on the same inputs. That is another program, with other
integers, globals and random numbers, so wherever the two disagree the result is lost. They can
agree by chance, as on a field of zeros, so the first call from each line also compares them on
inputs that are slightly moved.
"""

import contextlib
import copy
import functools
import io
import math
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import indexing, properties, unknown
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage, variables
from mpiad.capture.memory.reach import captured, newness, reachable
from mpiad.capture.memory.shadow import SCALAR_TYPES, owned
from mpiad.capture.numba import jitclasses
from mpiad.capture.numba.numba_kinds import is_kernel, source_of
from mpiad.capture.numpy import callbacks
from mpiad.capture.python import integers
from mpiad.capture.session import Call, Session, is_representable, type_of
from mpiad.errors import Error, Site, located
from mpiad.runtime.mpi import MPI

if TYPE_CHECKING:
    from mpiad.capture.numba.kernel_nodes import Arguments

_MOVE, _ROUNDINGS = 1e-3, 100
_RESULT = -1
_COMMUNICATES = (
    "mpiad cannot follow this kernel, which calls numba-mpi and uses {}.\n"
    "Move that into a kernel of its own, or send the messages with mpi4py."
)
_DIFFERS = (
    "the compiled {} does not compute what its Python source does, which is all that mpiad can"
    " record.\nPass it random numbers and globals that change as arguments, and give its integers a"
    " type that cannot overflow."
)
_UNTRANSLATED = "The kernel {} is recorded as Python, which is far slower, since it uses {}."
_FAILED = object()
_told: set[str] = set()

Watch = Callable[[Any], Any]
WatchAt = Callable[[Site, Any], Any]


class _State:
    def __init__(self) -> None:
        self.is_listening = self.is_in_a_kernel = False
        # On moved inputs, by kernel and line.
        self.differences: dict[tuple[int, Site], set[int] | None] = {}
        self.untranslated: set[tuple[int, Site]] = set()
        self.checked: set[Any] = set()


def _is_of_numba_mpi(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0] == "numba_mpi" and not isinstance(thing, type)


def kernel_of(function: Any, bound: tuple[Any, ...]) -> Any:
    """The kernel that a call runs, if it runs one. That may be a method of a jitclass."""
    methods = (
        getattr(getattr(type(bound[0]), "_numba_type_", None), "jit_methods", {}) if bound else {}
    )
    return (
        function
        if is_kernel(function) or _is_of_numba_mpi(function)
        else methods.get(getattr(function, "__name__", None))
    )


def prepare(session: Session, swap: sources.CodePatcher) -> None:
    """Let numba compile the user's own code, rather than the instrumented one."""
    if (event := sys.modules.get("numba.core.event")) is None or session.kept(_State).is_listening:
        return
    session.kept(_State).is_listening = True
    swap.cleanup.enter_context(
        event.install_listener("numba:compiler_lock", _listener(event.Listener)())
    )


@functools.cache
def _listener(base: type) -> type:
    class Listener(base):  # type: ignore[misc]
        def __init__(self) -> None:
            self._stack: list[Any] = []

        def on_start(self, _: Any) -> None:
            self._stack.append(
                contextlib.nullcontext() if self._stack else sources.uninstrumented()
            )
            self._stack[-1].__enter__()

        def on_end(self, _: Any) -> None:
            self._stack.pop().__exit__(None, None, None)

    return Listener


def intercept(
    session: Session, kernel: Any, bound: tuple[Any, ...], at: WatchAt, site: Site
) -> Callable[..., Any]:
    """What to call in place of a kernel."""
    state = session.kept(_State)
    if _is_of_numba_mpi(kernel):
        return lambda *args, **kwargs: _communicating(session, Call(kernel, args, kwargs, site), at)
    python = _python(session, kernel, functools.partial(at, site), site)

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Call(kernel, (*bound, *args), kwargs, site)
        if state.is_in_a_kernel:
            return python(*call.args, **kwargs)
        outside, name = (
            _outside(kernel, *filter(is_kernel, lineage.exposed(call.things))),
            kernel.__name__,
        )
        # Whether it sees the present value of a global depends on when it was compiled.
        if session.touches(
            *(constants := [x for x in outside if lineage.is_inexact(x) or type(x) is tuple])
        ):
            return unknown.follow(
                session,
                call,
                f"{name}, which reads an active global",
                call.things,
                session.causes(constants),
            )
        if any(map(_is_of_numba_mpi, outside)):
            return _communicating(session, call, at)
        if any(id(thing) in session.shadow.tainted for thing in call.things):
            return unknown.call_unknown(session, call)
        if session.touches(*call.things) and (arguments := _generated(session, call)):
            return integers.calling(
                session, call, lambda: arguments.record(lambda: owned(call.run()))
            )
        variables.release(session, call)
        if session.touches(*call.things) and type(kernel).__name__ == "GUFunc":
            return unknown.call_unknown(session, call)
        if session.touches(*call.things):
            return integers.calling(session, call, lambda: _record(session, call, python))
        return integers.calling(session, call, lambda: owned(call.run()))

    return run


def constructor(session: Session, cls: Any, watch: Watch, site: Site) -> Callable[..., Any]:
    """What to call in place of a jitclass."""

    def python(*args: Any, **kwargs: Any) -> Any:
        watch(cls.class_type.methods["__init__"])(
            made := _stand_in(cls.class_type.instance_type), *args, **kwargs
        )
        return made

    def run(*args: Any, **kwargs: Any) -> Any:
        call = Call(cls, args, kwargs, site)
        if session.kept(_State).is_in_a_kernel:
            return python(*args, **kwargs)
        if session.touches(
            *(x for x in _outside(cls.class_type.methods["__init__"]) if lineage.is_inexact(x))
        ):
            return unknown.follow(session, call, cls.__name__, extra=session.shadow.values())
        if any(id(thing) in session.shadow.tainted for thing in call.things):
            return unknown.call_unknown(session, call)
        return _record(session, call, python) if session.touches(*call.things) else call.run()

    return run


def _communicating(session: Session, call: Call, at: WatchAt) -> Any:
    """Whatever it is given, since a peer may send it active data."""
    from mpiad.capture.numba import kernel_messages, kernel_nodes
    from mpiad.kernels import Unknown

    try:
        outline, things = kernel_nodes.outline_of(call)
    except Unknown as error:
        session.refuse(
            call,
            session.causes(call.things),
            _COMMUNICATES.format(error).replace("{", "{{").replace("}", "}}"),
        )
        return call.run()
    try:
        return kernel_messages.run(session, outline, things, at, call.site)
    except Unknown as error:
        raise Error(located(_COMMUNICATES.format(error), error.site or call.site)) from None


def _generated(session: Session, call: Call) -> "Arguments | None":
    """The call as one node, unless it has to be recorded as Python."""
    from mpiad.capture.numba.kernel_nodes import Arguments
    from mpiad.kernels import Unknown

    state, key = session.kept(_State), (id(call.function), call.site)
    if (session.is_one_jaxpr and not session.is_printed) or key in state.untranslated:
        return None
    try:
        arguments = Arguments(session, call)
        if (kernel := arguments.kernel) not in state.checked:
            kernel.prepare(is_reversed=bool(session.numbers) or session.is_printed)
            if arguments.can_be_tried and not _is_the_same(session, call, arguments):
                # The Python function would differ too, and cannot be tried with an instance.
                if arguments.held:
                    state.differences[key] = None
                raise Unknown(
                    "something that a translation would get wrong, such as a global that has"
                    " changed"
                )
            state.checked.add(kernel)
    except Unknown as error:
        state.untranslated.add(key)
        text = located(_UNTRANSLATED.format(call.function.__name__, error), error.site or call.site)
        if text not in _told and MPI.COMM_WORLD.rank == 0:
            print("mpiad:", text, file=sys.stderr, flush=True)
        _told.add(text)
        return None
    return arguments


def _is_the_same(session: Session, call: Call, arguments: "Arguments") -> bool:
    """Whether the translation computes what the compiled kernel does, on copies that are slightly
    moved.
    """
    judge = _Judge(session, call)
    for generator in (np.random.default_rng(0), None):
        inputs = enumerate(arguments.inputs)
        moved = (
            _moved(session, generator, x) if generator and n not in arguments.held else x
            for n, x in inputs
        )
        ours = [np.array(x, order="C") for x in moved]
        # The moved inputs may not be valid ones.
        with _aside(session), contextlib.suppress(Exception):
            # The translation goes first, since it checks its indices.
            given, found = (
                [x.copy() for x in ours],
                arguments.kernel.forward([p.of(ours) for p in arguments.parameters]),
            )
            true, theirs = arguments.run_on(given)
            return judge.are_close([*found, *ours], [*true, *theirs])
    with _aside(session), contextlib.suppress(Exception):
        arguments.run_on(list(map(np.asarray, arguments.inputs)))
        return False
    return True  # The real call is about to raise.


def without_exceptions(session: Session, function: Any, watch: Watch) -> Callable[..., Any] | None:
    """In a kernel, NumPy's version of an operator or of a function of `math`, which gives NaN or
    infinity instead.
    """
    name = (
        function.__name__.removeprefix("i")
        if unknown.package_of(function) == "_operator"
        else function.__name__
    )
    names = {"truediv": "divide", "floordiv": "floor_divide", "pow": "float_power"}
    twin = getattr(np, names.get(name, name), None)
    is_known = unknown.package_of(function) in (math.__name__, "_operator") and isinstance(
        twin, np.ufunc
    )
    return watch(twin) if is_known and session.kept(_State).is_in_a_kernel else None


def _source(kernel: Any) -> Any:
    return source_of(kernel) or kernel


def _outside(*given: Any) -> list[Any]:
    """The modules and variables that the kernels and the functions that they call take from
    outside.
    """
    kernels, found = list(given), list[Any]()
    for each in kernels:
        *named, closure, _, _ = (
            captured(_source(each)) if sources.is_instrumented(_source(each)) else [()] * 3
        )
        things = [
            *named,
            *(cell.cell_contents for cell in closure or ()),
            sys.modules.get(_source(each).__module__),
        ]
        called = (thing for thing in things if source_of(thing) or type(thing) is FunctionType)
        kernels += [thing for thing in called if not any(thing is known for known in kernels)]
        found += things
    return found


def _python(session: Session, kernel: Any, watch: Watch, site: Site) -> Callable[..., Any]:
    function = watch(_source(kernel))

    def cast(thing: Any, declared: Any) -> Any:
        return (
            watch(np.float32)(thing)
            if str(declared) == "float32" and lineage.is_inexact(thing)
            else thing
        )

    def typed(*args: Any, **kwargs: Any) -> Any:
        """A declared signature narrows single numbers."""
        if kernel._can_compile or len(kernel.signatures) != 1:
            return function(*args, **kwargs)
        (signature,) = kernel.nopython_signatures
        return cast(function(*map(cast, args, signature.args), **kwargs), signature.return_type)

    def ufunc(*args: Any, out: Any = None) -> Any:
        inputs, (out,) = args[: kernel.nin], args[kernel.nin :] or (out,)
        result = callbacks.elementwise(
            session, Call(function, inputs, {}, site), dtypes=[_dtype(kernel, inputs)]
        )
        if out is None:
            return indexing.get_item(session, Call(ndarray.__getitem__, (result, ()), {}, site))
        indexing.set_item(session, Call(ndarray.__setitem__, (out, ..., result), {}, site))
        return out

    return typed if hasattr(kernel, "py_func") else ufunc


def _dtype(ufunc: Any, inputs: Any) -> Any:
    """That of the first signature that takes the inputs."""
    dtypes = [np.asarray(thing).dtype for thing in inputs]
    signatures = (signature.partition("->") for signature in ufunc.types)
    return next(
        (
            np.dtype(result)
            for taken, _, result in signatures
            if all(map(np.can_cast, dtypes, taken))
        ),
        None,
    )


def _record(session: Session, call: Call, python: Callable[..., Any]) -> Any:
    found, spare = lineage.of(session, call.things), _mapped(call, _spare)
    arrays, differences = _arrays(spare), session.kept(_State).differences
    if (key := (id(call.function), call.site)) not in differences:
        differences[key] = _differences_nearby(session, call, python)
    before, values = [array.copy() for array in arrays], list(map(session.shadow.peek, arrays))
    judge, truth = _Judge(session, call), owned(call.run())
    after = [array.copy() for array in arrays]
    _refill(arrays, before)
    recorded = _run_python(session, spare, python)
    is_wrong = recorded is _FAILED or differences[key] is None
    wrong = [
        array
        for number, (array, old, true, value) in enumerate(zip(arrays, before, after, values))
        if number in (differences[key] or ())
        or not judge.are_close(array, true)
        or (is_wrong and ((old != true).any() or session.shadow.cause(array) is not value))
    ]
    _refill(arrays, after)
    session.tape.site, reason = call.site, _DIFFERS.format(call.function.__name__)

    def lost(thing: Any) -> Any:
        assert found
        return session.lose(thing, [lineage.value(session, found)], reason)

    def adopted(true: Any, twin: Any) -> Any:
        """The true result, with the derivative of the recorded one."""
        if isinstance(true, tuple | list):
            twins = (
                twin
                if isinstance(twin, tuple | list) and len(twin) == len(true)
                else [_FAILED] * len(true)
            )
            return getattr(type(true), "_make", type(true))(map(adopted, true, twins))
        if jitclasses.names_in(true):
            for name in jitclasses.names_in(true):
                own, other = getattr(true, name), getattr(twin, name, _FAILED)
                if isinstance(
                    own, ndarray | np.generic | int | float | complex
                ) or jitclasses.names_in(own):
                    properties.keep(session, true, name, adopted(own, other))
                elif other is _FAILED or session.touches(other):
                    lost(true)
            return true
        if not newness(arrays)(true) or isinstance(true, int | np.integer | str | None):
            return true
        if not lineage.is_inexact(true) or not judge.are_close(twin, true):
            return lost(true)
        if type(true) in SCALAR_TYPES and type(twin) in SCALAR_TYPES:
            return session.copied(true, twin)
        return session.assign(true, session.converted(session.operand(twin), type_of(true)))

    for array in wrong:
        lost(array)
    for original, used in zip(call.things, spare.things):
        if used is not original and type(original) is list:
            original[:] = adopted(original, used)
        elif jitclasses.names_in(original):
            adopted(original, _FAILED if is_wrong else used)
        elif used is not original and session.touches(*filter(newness(arrays), reachable([used]))):
            lost(original)
    return adopted(truth, _FAILED if is_wrong or _RESULT in (differences[key] or ()) else recorded)


class _Judge:
    """Whether two results differ by more than rounding.

    Terms as large as the tracked inputs may have cancelled.
    """

    def __init__(self, session: Session, call: Call) -> None:
        inputs = [
            np.asarray(thing) for thing in lineage.exposed(call.things) if lineage.is_inexact(thing)
        ]
        dtypes = [x.dtype for x in inputs]
        declared = str(getattr(call.function, "nopython_signatures", ""))
        dtypes += [np.dtype(np.float32)] if "float32" in declared or "complex64" in declared else []
        self.epsilon = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0.0)
        tracked = (
            x for x in lineage.exposed(call.things) if lineage.is_inexact(x) and session.touches(x)
        )
        self.size = max(map(_size, tracked), default=0.0)

    def are_close(self, recorded: Any, true: Any) -> bool:
        if isinstance(true, tuple | list):
            is_alike = isinstance(recorded, tuple | list) and len(recorded) == len(true)
            return is_alike and all(map(self.are_close, recorded, true))
        if not lineage.is_inexact(true):  # Only floats have a derivative that could be wrong.
            names = true.dtype.names or () if isinstance(true, ndarray) else ()
            return all(self.are_close(recorded[name], true[name]) for name in names)
        if not is_representable(recorded) or np.shape(recorded) != np.shape(true):
            return False
        if np.all(recorded == true):
            return True
        epsilon = max(self.epsilon, float(np.finfo(np.asarray(true).dtype).eps))
        tolerance = math.sqrt(epsilon) * _size(true) + _ROUNDINGS * epsilon * self.size
        return np.allclose(recorded, true, 0, tolerance, equal_nan=True)


def _size(x: Any) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


def _differences_nearby(
    session: Session, call: Call, python: Callable[..., Any]
) -> set[int] | None:
    """The numbers of the arrays, and `_RESULT`, that differ on copies of the inputs that are
    slightly moved.

    None if the kernel draws random numbers, since one more run would change the program's later
    draws.
    """
    if not all(
        isinstance(x, ndarray | np.generic | int | float | complex | str | None) or is_kernel(x)
        for x in lineage.exposed(call.things)
    ):
        return set()
    ours, theirs = (
        _mapped(call, functools.partial(_moved, session, np.random.default_rng(0)))
        for _ in range(2)
    )
    with _aside(session):
        randoms = pickle.dumps((np.random.get_state(), random.getstate()))
        try:
            recorded = python(*ours.args, **ours.kwargs)
            if randoms != pickle.dumps((np.random.get_state(), random.getstate())):
                return None
            true = theirs.run()
        except Exception:  # The moved inputs are not valid ones.
            return set()
    judge = _Judge(session, call)
    pairs = {**dict(enumerate(zip(_arrays(ours), _arrays(theirs)))), _RESULT: (recorded, true)}
    return {number for number, pair in pairs.items() if not judge.are_close(*pair)}


def _moved(session: Session, generator: np.random.Generator, thing: Any) -> Any:
    """A passive copy, of the same type to numba, which would otherwise compile it anew."""
    if isinstance(thing, tuple | list):
        return getattr(type(thing), "_make", type(thing))(
            _moved(session, generator, part) for part in thing
        )
    moved = thing
    if lineage.is_inexact(thing) and session.touches(thing):
        moved = thing + _MOVE * (_size(thing) or 1) * generator.uniform(0.5, 1, np.shape(thing))
    if not isinstance(thing, ndarray):
        return thing if moved is thing else type(thing)(moved)
    twin = (
        np.empty_like(thing)
        if thing.flags.forc
        else np.empty((*thing.shape, 2), thing.dtype)[..., 0]
    )
    twin[...], twin.flags.writeable = moved, thing.flags.writeable
    return twin


def _arrays(call: Call) -> list[ndarray]:
    """Those that the call may write to. One that is given twice is listed twice."""
    things = (
        part
        for thing in lineage.exposed(call.things)
        for part in reachable([thing], through_functions=False)
    )
    return [thing for thing in things if isinstance(thing, ndarray) and thing.flags.writeable]


def _mapped(call: Call, function: Callable[[Any], Any]) -> Call:
    return call._replace(
        args=tuple(map(function, call.args)),
        kwargs={k: function(v) for k, v in call.kwargs.items()},
    )


def _spare(thing: Any) -> Any:
    """A copy of a container or a generator, for the second run to change.

    Arrays are refilled instead.
    """
    if jitclasses.names_in(thing):
        fields = {name: _spare(x) for name, x in jitclasses.fields(thing).items()}
        return _stand_in(type(thing)._numba_type_, **fields)
    if type(thing).__module__.startswith("numba.typed"):
        return dict(thing) if hasattr(thing, "keys") else list(thing)
    return (
        copy.deepcopy(thing)
        if isinstance(thing, np.random.Generator)
        else thing.copy()
        if type(thing) in (list, set)
        else thing
    )


def _stand_in(kind: Any, /, **fields: Any) -> Any:
    """A plain object, for an instance of a jitclass."""
    members = {
        name: method.py_func for name, method in kind.jit_methods.items() if name != "__init__"
    }
    members |= {
        name: property(*(ways[way].py_func for way in ways))
        for name, ways in kind.jit_props.items()
    }
    return type(kind.classname, (SimpleNamespace,), members)(**fields)


def _refill(arrays: Sequence[ndarray], contents: Sequence[ndarray]) -> None:
    """Only where they differ, since a receive may be filling another part."""
    for array, content in zip(arrays, contents):
        np.copyto(array, content, where=array != content)


def _run_python(session: Session, call: Call, python: Callable[..., Any]) -> Any:
    with _aside(session), contextlib.suppress(Exception):
        return python(*call.args, **call.kwargs)
    return _FAILED


@contextlib.contextmanager
def _aside(session: Session) -> Iterator[None]:
    """Around a run that the program must not notice."""
    state, randoms = session.kept(_State), (np.random.get_state(), random.getstate())
    state.is_in_a_kernel = True
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        state.is_in_a_kernel = False
        np.random.set_state(randoms[0])
        random.setstate(randoms[1])
