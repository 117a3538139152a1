"""Recording a library call from a signature and a JAX function.

A signature lists the parameters in the library's order, each behind a mark:

    $x   an array or a number          #x   one that keeps its dtype, such as an index or a
        condition
    *x   a sequence of them            ~x   one that must be passive
    $$x  all remaining arguments       ?x   one that is static if it is an integer or a string
    -x   has no effect on the values   !x   allows the call to overwrite its arguments
    =x   must be left out or None      @shapes   is no parameter: the JAX function gets the shapes
        of the results

Any other is static, and those after `/` are keywords. A call with a parameter that is not listed
has no rule.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import iteration, unknown
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin
from mpiad.capture.memory.reach import reachable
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

T = TypeVar("T")

_TYPE = attrgetter("type")
_ALIASES = {"a_min": "min", "a_max": "max", "output": "out"}
_SOURCE_NAMES = ("a", "ar", "arr", "array", "ary", "m", "object", "x")
_LONG_SEQUENCE = 8
_FORMS_KEPT = 256
_ATOMS = frozenset({int, bool, str, type(None), type})
_ARRAYS, _INTEGERS = frozenset({ndarray}), frozenset({int})
_PRECISIONS = {dtype: np.finfo(dtype).dtype for dtype in TRACKED_DTYPES}


class Entry(NamedTuple):
    signature: str
    function: Callable[..., Any]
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
    operands: list[Value]
    args: tuple[Hashable, ...]
    kwargs: tuple[Hashable, ...]
    out: Any
    overwrites: bool


class _Form(NamedTuple):
    """What has been worked out for the calls of a function that differ only in their arrays."""

    args: tuple[Hashable, ...]
    kwargs: tuple[Hashable, ...]
    ops: dict[Hashable, Op]  # By the types of the one result and of the operands.


def find(module: Any, path: str) -> Any:
    """None if this release of the library has no such name."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def recast(call: Call, /, *args: Any, **kwargs: Any) -> Call:
    """The same real call, described by other arguments."""

    def function(*_: Any, **__: Any) -> Any:
        return call.run()

    function.__qualname__, function.__module__ = unknown.name_of(call.function), "builtins"
    return Call(function, args, kwargs, call.site)


def with_parameters(function: Callable[..., Any]) -> Handler:
    """A handler from a function that takes the session, the call, and then the call's own
    parameters.
    """
    signature = inspect.signature(function)

    @functools.lru_cache(_FORMS_KEPT)
    def accepts(positional: int, *keywords: str) -> bool:
        try:
            signature.bind(*[None] * (2 + positional), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def handler(session: Session, call: Call) -> Any:
        if not accepts(len(call.args), *call.kwargs):
            raise Unsupported
        return function(session, call, *call.args, **call.kwargs)

    return handler


def of_one_source(session: Session, call: Call) -> Call:
    """The call with its array as the first argument, even if it was given by name.

    No other may be tracked.
    """
    if not call.args and (
        name := next((name for name in _SOURCE_NAMES if name in call.kwargs), None)
    ):
        call = call._replace(
            args=(call.kwargs[name],), kwargs={k: v for k, v in call.kwargs.items() if k != name}
        )
    if not call.args or session.touches(*call.things[1:]):
        raise Unsupported
    return call


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def all_views(results: Sequence[Any], things: Sequence[Any]) -> bool:
    if len(results) == 1 and things and type(results[0]) is ndarray is type(things[0]):
        base = results[0].base
        if type(base) is ndarray and (base is things[0] or base is things[0].base):
            return True
    owners = {id(origin(thing)[0]) for thing in things if isinstance(thing, ndarray)}
    return all(
        isinstance(result, ndarray) and id(origin(result)[0]) in owners for result in results
    )


def give_up(
    session: Session, call: Call, result: Any, causes: Sequence[Value], why: str = ""
) -> Any:
    """For a call that has run, and turns out to have no rule."""
    reason = why or f"mpiad has no derivative for this use of {unknown.name_of(call.function)}."
    for thing in reachable([result], through_functions=False):
        session.lose(thing, causes, reason)
    session.unguardable(causes)
    return result


@contextmanager
def overwriting(session: Session, call: Call, may: bool) -> Iterator[None]:
    """Around a call that may use its arguments as work space."""
    before = unknown.snapshots(call.things) if may else []
    causes = session.causes(call.things) if may else []
    yield
    for array in unknown.changed(before):
        session.lose(array, causes, f"{unknown.name_of(call.function)} has used it as work space.")


def _frozen(thing: Any) -> Hashable:
    if isinstance(thing, ndarray | np.generic):
        thing = thing.tolist()
    if isinstance(thing, list | tuple | range):
        return tuple(thing if _INTEGERS.issuperset(map(type, thing)) else map(_frozen, thing))
    if not isinstance(thing, int | float | str | type | np.dtype | None):
        raise Unsupported
    return thing


def _apply(
    *operands: Any, function: Callable[..., Any], args: Any, kwargs: Any, dtype: np.dtype | None
) -> Any:
    """`dtype` is the precision of NumPy's result.

    JAX's promotion would often choose a lower one.
    """

    def fill(item: Any) -> Any:
        if not isinstance(item, _Slot):
            return tuple(map(fill, item)) if type(item) is tuple else item
        x = jax.numpy.asarray(operands[item.number])
        return (
            x
            if item.keeps_dtype or dtype is None
            else tape_ops.cast(x, np.promote_types(x.dtype, dtype))
        )

    return jax.tree.leaves(function(*fill(args), **dict(fill(kwargs))))


def _bind(session: Session, signature: list[tuple[str, str]], call: Call) -> _Bound:
    operands: list[Value] = []

    def slot(thing: Any, keeps_dtype: bool = False) -> _Slot:
        if unknown.is_table(thing):
            thing = unknown.table_value(session, thing)
        operands.append(thing if isinstance(thing, Value) else session.operand(thing))
        return _Slot(len(operands) - 1, keeps_dtype)

    def described(mark: str, thing: Any) -> Hashable:
        if mark == "~" and session.touches(thing):
            raise Unsupported
        if thing is not None and (mark in "$#~" or (mark == "?" and not _is_count_or_name(thing))):
            return slot(thing, keeps_dtype=mark in "#~")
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

    positional, named = (
        list(call.args),
        {_ALIASES.get(name, name): thing for name, thing in call.kwargs.items()},
    )
    args, kwargs, out, overwrites, has_gap = list[Hashable](), list[Hashable](), None, False, False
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
        if name == "out" or mark in "-!=":
            out, overwrites, has_gap = (
                thing if name == "out" else out,
                overwrites or (mark == "!" and thing),
                True,
            )
        elif has_gap:
            kwargs.append((name, described(mark, thing)))
        else:
            args.append(described(mark, thing))
    if positional or named or not (out is None or type(out) in ARRAY_TYPES):
        raise Unsupported
    return _Bound(operands, tuple(args), tuple(kwargs), out, bool(overwrites))


def form_of(call: Call) -> tuple[Hashable, list[ndarray]]:
    """All of a call but its arrays, and those.

    None unless the rest is constants, and no array is given by name.
    """
    form: list[Any] = []
    arrays: list[ndarray] = []
    for thing in call.args:
        if (kind := type(thing)) is ndarray:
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
        if (kind := type(thing)) not in _ATOMS and not (
            kind is tuple and _INTEGERS.issuperset(map(type, thing))
        ):
            return None, arrays
        form.append((name, kind, thing))
    return tuple(form), arrays


def _takes_as_operands(signature: list[tuple[str, str]], args: Sequence[Any]) -> bool:
    """Whether each array among the arguments of a form is an operand, whatever it holds."""
    marks = [mark if name != "out" else "" for mark, name in signature]
    return "$$" not in marks and all(
        mark in ("$", "#") if type(thing) is ndarray else (mark == "*") == _is_of_arrays(thing)
        for mark, thing in zip(marks, args)
    )


def _is_of_arrays(thing: Any) -> bool:
    return type(thing) in (list, tuple) and ndarray in map(type, thing)


def _is_count_or_name(thing: Any) -> bool:
    return isinstance(thing, int | np.integer | str)


@functools.lru_cache(maxsize=4096)
def _shapes(op: Op, types: tuple[Type, ...]) -> list[tuple[int, ...]] | None:
    """What JAX makes of the call, or None if it does not take these arguments."""
    with tape_ops.numpy_semantics():
        try:
            results = jax.eval_shape(
                functools.partial(op.function, **dict(op.params)),
                *(jax.ShapeDtypeStruct(*type) for type in types),
            )
        except Exception:  # JAX refuses arguments with many kinds of exception.
            return None
    return [leaf.shape for leaf in results]


@functools.lru_cache(maxsize=4096)
def _agreements(op: Op, kinds: Hashable) -> list[bool]:
    return []


def _has_shapes(
    op: Op, operands: Sequence[Value], shapes: list[tuple[int, ...]], is_regular: bool
) -> bool:
    """Asking JAX takes a millisecond, which a program whose arrays grow and shrink would pay at
    every step.
    """
    types = tuple([value.type for value in operands])
    if not is_regular:
        return _shapes(op, types) == shapes
    kinds = tuple(
        [(dtype, *[length if length < 2 else 2 for length in shape]) for shape, dtype in types]
    )
    if not (agreed := _agreements(op, kinds)) and _shapes(op, types) == shapes:
        agreed.append(True)
    return bool(agreed)


def _precision(types: list[Type]) -> np.dtype | None:
    for _, dtype in types:
        if dtype in TRACKED_DTYPES:
            return _PRECISIONS[dtype]
    return None


def _holds(condition: Callable[..., bool], call: Call) -> bool:
    try:
        return condition(*call.args, **call.kwargs)
    except (TypeError, ValueError):  # The real call will say what is wrong with the arguments.
        return False


def _is_new(result: Any, arrays: Sequence[ndarray]) -> bool:
    """Whether this is an array with memory of its own, which none of the others shows."""
    if type(result) is not ndarray or result.base is not None:
        return False
    for array in arrays:  # noqa: RUF100, SIM110
        if array is result or array.base is result:
            return False
    return True


def _remembered(table: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(table) >= _FORMS_KEPT:
        table.clear()
    table[key] = value
    return value


def handler_of(entry: Entry) -> Handler:
    signature = [
        ("$$" if parameter.startswith("$$") else parameter[0], parameter.lstrip("$*#~?-!="))
        for parameter in entry.signature.replace("@shapes", "").split()
    ]

    forms: dict[Hashable, _Form] = {}
    is_plain = entry.applies is None and not entry.is_stepwise

    def handler(session: Session, call: Call) -> Any:
        key, arrays = form_of(call)
        if form := forms.get(key):
            operands, args, kwargs, out, overwrites = (
                list(map(session.operand, arrays)),
                *form[:2],
                None,
                False,
            )
        else:
            operands, args, kwargs, out, overwrites = _bind(session, signature, call)
            is_of_arrays = (
                key and len(operands) == len(arrays) and _takes_as_operands(signature, call.args)
            )
            if is_plain and is_of_arrays and not overwrites:
                form = _remembered(forms, key, _Form(args, kwargs, {}))
        applies = entry.applies is None or _holds(entry.applies, call)
        if overwrites:
            with overwriting(session, call, True):
                result = call.run()
        else:
            result = call.function(*call.args, **call.kwargs)
        typed: Any = None
        if form and (type(result) in SCALAR_TYPES or _is_new(result, arrays)):
            typed = (
                type(result),
                getattr(result, "dtype", None),
                getattr(result, "shape", ()),
                *map(_TYPE, operands),
            )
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
        op = Op.of(
            _apply, function=entry.function, args=args, kwargs=kwargs, dtype=_precision(types)
        )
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
