"""Recording a library call from a signature and a JAX function.

An `Entry` pairs a signature with the JAX function that computes what the library's function does.
`handler_of` turns it into a handler, which makes the real call and puts one node on the tape.

A signature lists the library's parameters, with its names and in its order, separated by spaces.
The mark before a name says what becomes of the argument. An *operand* is an input of the node, and
reaches the JAX function as an array. A *static* argument is a part of the node's op: it must be
passive and made of numbers, strings and dtypes, and a sequence arrives as a tuple.

    Mark     The argument is                                         Example
    x        static                                                  axis
    $x       an operand, cast to the precision of the real result    $a
    #x       an operand that keeps its dtype                         #where, #indices
    ~x       like #x, and must be passive                            ~v, a Bessel function's order
    ?x       static if it is an integer or a string, else like $x    ?bins
    *x       a sequence of operands                                  *arrays
    $$x      all remaining positional arguments, as operands         $$operands
    -x       ignored, since it has no effect on the values           -check_finite
    !x       ignored, but if true the call may overwrite arguments   !overwrite_a
    =x       not supported, so it must be left out or None           =order
    out      the array that gets the result; it is not passed on
    /        no parameter: those behind it are keywords
    @shapes  no parameter: the JAX function gets shapes=, the shapes of the real results

An operand that is None stays None. Arguments are passed on by position up to the first that is left
out or not passed on, and by name from there, so the JAX function must use the library's names for
those. For example, with "$a axis -kind $w", `f(x, 0, "stable", v)` is recorded as `function(x, 0,
w=v)`.

A call that does not fit raises `Unsupported` before it runs. One for which JAX gives other shapes
than the library has its results marked as lost. `parse` checks a signature when its handler is
made.

A call's *form* is all of it but its arrays. A handler remembers the binding and the op of each
form, so that a call in a loop is not bound again.
"""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import iteration, unknown
from mpiad.capture.dispatch.handler_tools import all_views, give_up, overwriting
from mpiad.capture.dispatch.packages import is_table
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.session import (
    ARRAY_TYPES,
    Call,
    Handler,
    Session,
    Unsupported,
    is_representable,
    type_of,
)
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Type, Value
from mpiad.typing import Shape

T = TypeVar("T")

_TYPE = attrgetter("type")
_PARAMETER = re.compile(r"(\$\$|[$#~?*!=-]?)([A-Za-z_]\w*|/)")
_OPERAND_MARKS, _DROPPED_MARKS = frozenset("$#~"), frozenset("-!=")
# Other names under which the libraries take some parameters.
_ALIASES = {"a_min": "min", "a_max": "max", "output": "out"}
_LONG_SEQUENCE = 8
_FORMS_KEPT, _AGREEMENTS_KEPT = 256, 4096
_ATOMS = frozenset({int, bool, str, type(None), type})
_ARRAYS, _INTEGERS = frozenset({ndarray}), frozenset({int})
_PRECISIONS = {dtype: np.finfo(dtype).dtype for dtype in TRACKED_DTYPES}


class MarkedName(NamedTuple):
    mark: str  # Empty for a static one.
    name: str


class Entry(NamedTuple):
    """The rule for one library function."""

    signature: str
    function: Callable[..., object]
    # Whether the function's derivative is right for the real arguments.
    applies: Callable[..., bool] | None = None
    # The derivative is zero, so the results are guarded and go on as passive data.
    is_stepwise: bool = False
    # If JAX gives NumPy's shapes for some lengths above 1, it does for all.
    is_regular: bool = False


class _Slot(NamedTuple):
    """Stands for an operand among a call's static arguments."""

    number: int
    keeps_dtype: bool


class _Bound(NamedTuple):
    """A call's arguments, sorted by a signature. Each operand has a `_Slot` among the rest."""

    operands: list[Value]
    args: tuple[Hashable, ...]
    kwargs: tuple[Hashable, ...]
    out: ndarray | None
    overwrites: bool


class _KnownForm(NamedTuple):
    """What has been worked out for the calls of a function that differ only in their arrays."""

    args: tuple[Hashable, ...]
    kwargs: tuple[Hashable, ...]
    ops: dict[Hashable, Op]  # By the types of the one result and of the operands.


def parse(signature: str) -> list[MarkedName]:
    """The parameters of a signature. Raises ValueError if it is malformed."""
    parameters: list[MarkedName] = []
    for word in signature.split():
        if word == "@shapes":
            continue
        match = _PARAMETER.fullmatch(word)
        if not match:
            raise ValueError(f"{word!r} in {signature!r} is not a name behind one mark.")
        mark, name = match.groups()
        if name in ("out", "/") and word not in ("out", "=out", "/"):
            raise ValueError(f"{name!r} in {signature!r} cannot take this mark.")
        if name in _ALIASES:
            raise ValueError(f"{name!r} in {signature!r} must be written {_ALIASES[name]!r}.")
        if any(name == other.name or mark == other.mark == "$$" for other in parameters):
            raise ValueError(f"{word!r} in {signature!r} repeats an earlier parameter.")
        parameters.append(MarkedName(mark, name))
    return parameters


def find(module: object, path: str) -> Any:
    """What a dotted path names in a module, or None if this release of the library lacks it."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def _frozen(thing: object) -> Hashable:
    """A static argument in a form that can be hashed."""
    if isinstance(thing, ndarray | np.generic):
        thing = thing.tolist()
    if isinstance(thing, list | tuple | range):
        return tuple(thing if _INTEGERS.issuperset(map(type, thing)) else map(_frozen, thing))
    if not isinstance(thing, int | float | str | type | np.dtype | None):
        raise Unsupported
    return thing


def _apply(
    *operands: jax.Array,
    function: Callable[..., object],
    args: tuple[Hashable, ...],
    kwargs: tuple[Hashable, ...],
    dtype: np.dtype | None,
) -> list[jax.Array]:
    """The function of an entry's node: call the JAX function with the operands in their slots.

    `dtype` is the precision of the real result. JAX's promotion would often choose a lower one.
    """

    def fill(item: object) -> Any:
        if not isinstance(item, _Slot):
            return tuple(map(fill, item)) if type(item) is tuple else item
        x = jax.numpy.asarray(operands[item.number])
        if item.keeps_dtype or dtype is None:
            return x
        return tape_ops.cast(x, np.promote_types(x.dtype, dtype))

    return jax.tree.leaves(function(*fill(args), **dict(fill(kwargs))))


def _bind(session: Session, signature: list[MarkedName], call: Call) -> _Bound:
    """Sort a call's arguments by a signature. Raises `Unsupported` if they do not fit."""
    operands: list[Value] = []

    def slot(thing: object, keeps_dtype: bool = False) -> _Slot:
        if is_table(thing):
            thing = unknown.table_value(session, thing)
        operands.append(thing if isinstance(thing, Value) else session.operand(thing))
        return _Slot(len(operands) - 1, keeps_dtype)

    def described(mark: str, thing: Any) -> Hashable:
        if mark == "~" and session.touches(thing):
            raise Unsupported
        is_operand = mark in _OPERAND_MARKS or (mark == "?" and not _is_count_or_name(thing))
        if is_operand and thing is not None:
            return slot(thing, keeps_dtype=mark in ("#", "~"))
        if mark == "*" and isinstance(thing, list | tuple | ndarray):
            if type(thing) is ndarray and len(thing) > _LONG_SEQUENCE:
                return slot(thing)
            items = [
                session.operand(part) for part in iteration.elements(session, thing, call.site)
            ]
            if len(items) > _LONG_SEQUENCE and len({value.type for value in items}) == 1:
                # As one array, a loop's history does not grow the jaxpr.
                return slot(session.stacked(items))
            return tuple(map(slot, items))
        if session.touches(thing):
            raise Unsupported
        return _frozen(thing)

    positional = list(call.args)
    named = {_ALIASES.get(name, name): thing for name, thing in call.kwargs.items()}
    args: list[Hashable] = []
    kwargs: list[Hashable] = []
    out = None
    overwrites = False
    has_gap = False  # Once a parameter has been skipped, the rest go by name.
    for mark, name in signature:
        if not positional and not named:
            break
        if mark == "$$":
            args += map(slot, positional)
            positional, has_gap = [], True
            continue
        if not positional and name not in named:
            has_gap = True
            continue
        thing = positional.pop(0) if positional else named.pop(name)
        if mark == "=" and thing is not None:
            raise Unsupported
        if name == "out":
            out = thing
            has_gap = True
        elif mark in _DROPPED_MARKS:
            overwrites = overwrites or (mark == "!" and thing)
            has_gap = True
        elif has_gap:
            kwargs.append((name, described(mark, thing)))
        else:
            args.append(described(mark, thing))
    if positional or named or not (out is None or type(out) in ARRAY_TYPES):
        raise Unsupported
    return _Bound(operands, tuple(args), tuple(kwargs), out, bool(overwrites))


def form_of(call: Call) -> tuple[Hashable, list[ndarray]]:
    """A call's form, and its arrays.

    The form is None unless the other arguments are simple constants, and no array is given by name.
    """
    form: list[object] = []
    arrays: list[ndarray] = []
    for thing in call.args:
        kind = type(thing)
        if kind is ndarray:
            arrays.append(thing)
            form.append(kind)
        elif kind in _ATOMS or (kind is tuple and _INTEGERS.issuperset(map(type, thing))):
            form.append((kind, thing))
        elif (
            kind in (list, tuple)
            and 0 < len(thing) <= _LONG_SEQUENCE
            and _ARRAYS.issuperset(map(type, thing))
        ):
            arrays += thing
            form.append(len(thing))
        else:
            return None, arrays
    for name, thing in call.kwargs.items():
        kind = type(thing)
        if kind not in _ATOMS and not (kind is tuple and _INTEGERS.issuperset(map(type, thing))):
            return None, arrays
        form.append((name, kind, thing))
    return tuple(form), arrays


def _takes_as_operands(signature: list[MarkedName], args: Sequence[object]) -> bool:
    """Whether each array among the arguments of a form is an operand, whatever it holds."""
    marks = [mark if name != "out" else "" for mark, name in signature]
    return "$$" not in marks and all(
        mark in ("$", "#") if type(thing) is ndarray else (mark == "*") == _is_of_arrays(thing)
        for mark, thing in zip(marks, args)
    )


def _is_of_arrays(thing: Any) -> bool:
    return type(thing) in (list, tuple) and ndarray in map(type, thing)


def _is_count_or_name(thing: object) -> bool:
    return isinstance(thing, int | np.integer | str)


@functools.lru_cache(maxsize=4096)
def _shapes(op: Op, types: tuple[Type, ...]) -> list[Shape] | None:
    """The shapes of the op's results, or None if JAX does not take these arguments."""
    with tape_ops.numpy_semantics():
        try:
            results = jax.eval_shape(
                functools.partial(op.function, **dict(op.params)),
                *(jax.ShapeDtypeStruct(*type) for type in types),
            )
        except Exception:  # JAX refuses arguments with many kinds of exception.
            return None
    return [leaf.shape for leaf in results]


# The regular ops whose shapes have been seen to agree, with their operands' kinds of shape.
_agreements: dict[Hashable, bool] = {}


def _has_shapes(op: Op, operands: Sequence[Value], shapes: list[Shape], is_regular: bool) -> bool:
    """Whether JAX gives the op's results the shapes of the real ones.

    Asking JAX takes a millisecond, which a program whose arrays grow and shrink would pay at every
    step. So for a regular op, all lengths above 1 count as the same.
    """
    types = tuple([value.type for value in operands])
    if not is_regular:
        return _shapes(op, types) == shapes
    kinds = tuple(map(_kind, types))
    if (op, kinds) in _agreements:
        return True
    if _shapes(op, types) != shapes:
        return False
    return _remembered(_agreements, (op, kinds), True, _AGREEMENTS_KEPT)


def _kind(type: Type) -> tuple[object, ...]:
    """The type with all lengths above 1 made equal."""
    shape, dtype = type
    if len(shape) == 1 and shape[0] > 1:
        return dtype, 2
    return dtype, *map(min, shape, itertools.repeat(2))


def _precision(types: list[Type]) -> np.dtype | None:
    """The real dtype that has the precision of the first inexact result."""
    for _, dtype in types:
        if dtype in TRACKED_DTYPES:
            return _PRECISIONS[dtype]
    return None


def _holds(condition: Callable[..., bool], call: Call) -> bool:
    try:
        return condition(*call.args, **call.kwargs)
    except (TypeError, ValueError):  # The real call will say what is wrong with the arguments.
        return False


def _is_new(result: object, arrays: Sequence[ndarray]) -> bool:
    """Whether this is an array with memory of its own, which none of the others shows."""
    if type(result) is not ndarray or result.base is not None:
        return False
    for array in arrays:  # noqa: RUF100, SIM110
        if array is result or array.base is result:
            return False
    return True


def _remembered(table: dict[Hashable, T], key: Hashable, value: T, most: int = _FORMS_KEPT) -> T:
    """Store a value in a table that starts afresh when it is full."""
    if len(table) >= most:
        table.clear()
    table[key] = value
    return value


def handler_of(entry: Entry) -> Handler:
    """The handler that records the calls of an entry's library function."""
    signature = parse(entry.signature)
    forms: dict[Hashable, _KnownForm] = {}
    is_plain = entry.applies is None and not entry.is_stepwise
    fits_any_length = entry.is_regular and "@shapes" not in entry.signature

    def handler(session: Session, call: Call) -> object:
        key, arrays = form_of(call)
        if form := forms.get(key):
            operands = list(map(session.operand, arrays))
            args, kwargs = form.args, form.kwargs
            out, overwrites = None, False
        else:
            operands, args, kwargs, out, overwrites = _bind(session, signature, call)
            is_of_arrays = (
                key and len(operands) == len(arrays) and _takes_as_operands(signature, call.args)
            )
            if is_plain and is_of_arrays and not overwrites:
                form = _remembered(forms, key, _KnownForm(args, kwargs, {}))
        applies = entry.applies is None or _holds(entry.applies, call)
        if overwrites:
            with overwriting(session, call, True):
                result = call.run()
        else:
            result = call.function(*call.args, **call.kwargs)
        # With the same form and the same types, the op is that of an earlier call.
        typed: tuple[Hashable, ...] = ()
        if form and (type(result) in SCALAR_TYPES or _is_new(result, arrays)):
            types = [type_of(result), *map(_TYPE, operands)]
            kind: type = type(result)
            typed = (kind, *(map(_kind, types) if fits_any_length else types))
            if op := form.ops.get(typed):
                return session.define(result, op, operands)
        is_number = type(result) in SCALAR_TYPES
        results = [result] if is_number else jax.tree.leaves(out if result is None else result)
        if out is None and not overwrites and not is_number and all_views(results, call.things):
            return result
        if not applies or not all(map(is_representable, results)):
            give_up(session, call, results, operands)
            return result
        types = list(map(type_of, results))
        shapes = [shape for shape, _ in types]
        if "@shapes" in entry.signature:
            kwargs += (("shapes", tuple(shapes)),)
        if entry.applies:
            session.unguardable(operands)
        dtype = _precision(types)
        op = Op.of(_apply, function=entry.function, args=args, kwargs=kwargs, dtype=dtype)
        if np.matrix in map(type, results):
            op = Op.of(tape_ops.as_matrices, op=op, shapes=tuple(shapes))
        if not _has_shapes(op, operands, shapes, entry.is_regular):
            give_up(session, call, results, operands)
            return result
        if form and typed and types[0][1] in TRACKED_DTYPES:
            _remembered(form.ops, typed, op)
        for item, value in zip(results, session.tape.add(op, operands, *types).outputs):
            if entry.is_stepwise:
                session.guard(value, item)
                value = session.tape.constant(np.asarray(item))
            session.assign(item, value)
        return result

    return handler
