"""Computing with masked arrays, and with the tables of pandas and xarray.

Observations come in these *wrappers* (see `memory.wrapped`), and a misfit against them is one too.
The library makes the real call. The same arithmetic is then recorded on the plain arrays inside,
only for the entries that are not missing, so that no NaN reaches a derivative. The library's result
gets that value if the two agree, and is otherwise lost.

Where a library lines entries up by their labels, or moves them, it is asked how: the call is made
again on a *twin* that holds the entries' numbers, as in `moves`.

`handle` takes the calls that have no other rule, and may raise `Unsupported` in its turn.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.handler_tools import give_up, give_up_on_new
from mpiad.capture.dispatch.packages import TABLES, names, package_of
from mpiad.capture.memory import wrapped
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.memory.wrapped import is_masked, is_wrapper
from mpiad.capture.numpy import unwrapped
from mpiad.capture.numpy.ufuncs import DIRECT, NUMERIC
from mpiad.capture.session import Call, Handler, Session, Unsupported, fresh, type_of
from mpiad.capture.solvers.switching import watched
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value
from mpiad.typing import Shape, UserFunction

_PACKAGES = ("numpy", "pandas", "xarray", "builtins", "_operator")
_UFUNCS = {
    "abs": np.absolute,
    "add": np.add,
    "div": np.divide,
    "mul": np.multiply,
    "pow": np.power,
    "power": np.power,
    "sub": np.subtract,
    "truediv": np.divide,
}
_IN_PLACE = (
    operator.iadd,
    operator.isub,
    operator.imul,
    operator.itruediv,
    operator.imod,
    operator.ipow,
)
_STATISTICS = {name: getattr(np, f"nan{name}") for name in names("max median min std var")}
_REDUCTIONS = names("sum mean nansum nanmean").union(_STATISTICS, (f"nan{x}" for x in _STATISTICS))
# These only copy, select, rearrange or relabel the entries of one argument.
_MOVES = names(
    """
    DataArray DataFrame MaskedArray Series array asarray assign_coords astype compressed copy
    dropna filled fillna flatten float getdata getitem isel item masked_array masked_invalid
    masked_where ravel reindex rename reshape roll sel shift squeeze to_numpy transpose where
    """
)
# These do so for a table whose columns do not lie in one array, and give another.
_MOVES_OF_ROWS = names("copy dropna fillna getitem reindex")
# These take a wrapper for the plain array inside it.
_ON_NUMBERS = (np.where, np.nan_to_num, np.linalg.norm, np.dot, np.vdot)
# These are named like a function that has a rule, and treat what is missing in another way.
_NAMESAKES = (max, min, np.average, np.matmul, np.median, np.nanmedian)
# These lead to nothing that is computed from the numbers.
_DESCRIPTIONS = names("dims dtype mask ndim shape size sizes")
_TAG = 0.3183098861837907  # The fraction that tells an entry's number from a fill value.

_HIDDEN = (
    "it is read from under a mask, or where a table has NaN.\n"
    "Select the entries that are not missing first, or fill the others in."
)


def first(handler: Handler) -> Handler:
    """Extend the handler of a NumPy function which, given a wrapper, calls its method."""

    def extended(session: Session, call: Call) -> object:
        has_wrapper = call.args and type(call.args[0]) is not ndarray and is_wrapper(call.args[0])
        return handle(session, call) if has_wrapper else handler(session, call)

    return extended


def is_transparent(thing: object, name: str) -> bool:
    """Whether an attribute is a wrapper's description, a view of it, or a method with a rule."""
    if not is_wrapper(thing):
        return False
    if name in ("values", "data"):
        return hasattr(type(thing), name) and wrapped.stored_numbers(thing) is not None
    tables = _DESCRIPTIONS, _REDUCTIONS, _MOVES, _UFUNCS, unwrapped.RULES, ("assign",)
    is_known = any(name in table for table in tables)
    return is_known and name != "array" and hasattr(type(thing), name)


def handle(session: Session, call: Call) -> object:
    """Record a call that is given a wrapper or makes one."""
    function = getattr(call.function, "f", call.function)  # `np.ma.exp` and its like have a ufunc.
    name = getattr(function, "__name__", "")
    package = package_of(function)
    module = str(getattr(call.function, "__module__", ""))
    is_of_library = package in TABLES or module.startswith("numpy.ma")
    if package not in _PACKAGES or not (is_of_library or any(map(is_wrapper, call.args))):
        raise Unsupported
    if not session.touches(*call.things) or {"out", "inplace"} & call.kwargs.keys():
        raise Unsupported
    if any(call.function is other for other in _NAMESAKES):
        raise Unsupported
    ufunc = function if type(function) is np.ufunc else _UFUNCS.get(name)
    if ufunc in DIRECT and len(call.args) == ufunc.nin and not call.kwargs:
        return elementwise(session, call, ufunc)
    if name in _REDUCTIONS and call.args and is_wrapper(call.args[0]):
        return _reduce(session, call, name)
    if call.function in _ON_NUMBERS:
        return _on_numbers(session, call)
    if name == "DataFrame" and call.args and type(call.args[0]) is dict:
        return _of_columns(session, call, call.args[0], call.things[1:])
    if name == "assign" and _is_a_frame(call.args[0]) and not any(map(callable, call.things)):
        return _of_columns(session, call, dict(call.args[0].items()) | call.kwargs, ())
    is_a_method = "." in getattr(function, "__qualname__", "")
    if name in unwrapped.RULES and not (name == "where" and is_a_method):
        return _rewritten(session, call, unwrapped.RULES[name])
    if name in _MOVES:
        return _move(session, call, name)
    raise Unsupported


def _numbers(session: Session, thing: object) -> Any:
    """The plain array or the number that a wrapper or any other operand stands for."""
    if type(thing) in NUMERIC:
        numbers = thing
    elif type(thing) in (list, tuple):
        value = session.operand(thing)
        numbers = session.assign(np.array(thing), value)
    elif is_wrapper(thing):
        numbers = unknown.numbers_of(session, thing)
    else:
        raise Unsupported
    dtype = np.asarray(numbers).dtype
    if dtype not in TRACKED_DTYPES and dtype.kind not in "biu":
        raise Unsupported
    if session.touches(numbers) and (is_nan := wrapped.missing(numbers)).any():
        _guard(session, jnp.isnan, numbers, is_nan)
    return numbers


def _guard(
    session: Session, test: Callable[..., object], numbers: object, outcome: ndarray
) -> None:
    """Note that the same entries must be missing in a replay."""
    value = session.tape.emit(Op(test), [session.operand(numbers)], type_of(outcome))
    session.guard(value, outcome)


def _taken(session: Session, array: Any, positions: ndarray) -> Any:
    """The entries of an array at flat positions. A number stands for all of its own."""
    if not isinstance(array, ndarray):
        return array
    taken = array.ravel()[positions]
    if session.touches(array):
        operands = session.operand(array), session.tape.constant(positions)
        session.assign(taken, session.tape.emit(Op(tape_ops.gather), operands, type_of(taken)))
    return taken


def _place_of(session: Session, call: Call, result: Any) -> Any:
    """The inexact array or number in a result that is to get a value. None if it has none.

    An argument that an unknown call has touched may have labels that were made from tracked data.
    The result may have copies of those, and so they are lost.
    """
    session.tape.site = call.site
    if is_wrapper(result):
        place = wrapped.stored_numbers(result)
        if any(id(thing) in session.shadow.tainted for thing in call.things):
            give_up_on_new(session, call, result, sparing=[place])
    else:
        place = result if type(result) is ndarray or type(result) in SCALAR_TYPES else None
    return place if place is not None and np.asarray(place).dtype in TRACKED_DTYPES else None


def _unexplained(session: Session, call: Call, result: object) -> object:
    if result is np.ma.masked:  # It is one object for the whole process.
        session.unguardable(session.causes(call.things))
        return result
    return give_up_on_new(session, call, fresh(result) if type(result) in SCALAR_TYPES else result)


def _fill(session: Session, place: Any, where: ndarray, entries: object, rest: Value) -> None:
    """Note that the entries lie at the ascending flat positions `where`, and `rest` elsewhere."""
    shape, dtype = type_of(place)
    value = session.converted(session.operand(entries), (where.shape, dtype))
    if len(where) < np.size(place):
        operands = session.converted(rest, (shape, dtype)), value, session.tape.constant(where)
        value = session.tape.emit(Op(tape_ops.scatter), operands, (shape, dtype))
    session.assign(place, session.reshaped(value, shape))


def _agree(real: ndarray, computed: ndarray, scale: ndarray | float = 0.0) -> bool:
    """Whether a library's numbers are those of the plain computation, up to rounding."""
    tolerance = 100 * np.finfo(real.dtype).eps
    with np.errstate(all="ignore"):
        return bool(np.isclose(real, computed, tolerance, tolerance * scale, equal_nan=True).all())


def elementwise(session: Session, call: Call, ufunc: np.ufunc) -> object:
    """Record an operator or a ufunc that has a wrapper among its operands."""
    target = call.args[0]
    if call.function is operator.matmul and not any(map(is_masked, call.args)):
        return _rewritten(session, call, unwrapped.RULES["dot"])
    is_in_place = call.function in _IN_PLACE and type(target) not in SCALAR_TYPES
    if ufunc not in DIRECT or ufunc.signature or (is_in_place and type(target) is ndarray):
        raise Unsupported
    inputs = [_numbers(session, thing) for thing in call.args]
    if is_in_place:
        inputs = [watched(call, np.array)(x) if type(x) is ndarray else x for x in inputs]
    absences = [np.array(wrapped.missing(thing)) for thing in call.args]
    result = call.run()
    place = _place_of(session, call, result)
    if place is not None:
        sources = _aligned(call, inputs, np.shape(place), is_in_place)
        if _has_noted(session, call, ufunc, inputs, absences, sources, result, place):
            return result
    if result is target:
        return give_up(session, call, result, session.causes(inputs))
    return _unexplained(session, call, result)


def _aligned(call: Call, inputs: Sequence[Any], shape: Shape, is_in_place: bool) -> list[ndarray]:
    """For each operand, the flat position in it that each entry of the result comes from, or -1."""
    numbers = [np.arange(np.size(x)).reshape(np.shape(x)) for x in inputs]
    if sum(is_wrapper(x) and not is_masked(x) for x in call.args) < 2:
        return [np.broadcast_to(x, shape).ravel() for x in numbers]
    # One twin has its numbers as real parts, and the other as imaginary ones.
    a = wrapped.with_numbers(call.args[0], numbers[0] + 0j)
    b = wrapped.with_numbers(call.args[1], numbers[1] * 1j)
    both = np.asarray(operator.iadd(a, b) if is_in_place else a + b).ravel()
    return [np.where(np.isnan(both), -1, part).astype(int) for part in (both.real, both.imag)]


def _has_noted(
    session: Session,
    call: Call,
    ufunc: np.ufunc,
    inputs: list[Any],
    absences: list[ndarray],
    sources: list[ndarray],
    result: object,
    place: Any,
) -> bool:
    """Give an elementwise result its value, unless it is not what the ufunc makes of the inputs.

    For each input, `absences` says which entries were missing, and `sources` is from `_aligned`.
    """
    is_missing = wrapped.missing(result).ravel()
    present = np.flatnonzero(~is_missing)
    if any(len(x) != len(is_missing) or (x[present] < 0).any() for x in sources):
        return False
    inherited = [np.append(absence, True)[x] for absence, x in zip(absences, sources)]
    if (is_missing & ~np.any(inherited, 0)).any():  # The values have decided what is missing.
        session.unguardable(session.causes(inputs))
    operands = [_taken(session, x, positions[present]) for x, positions in zip(inputs, sources)]
    # A masked array takes Python's numbers for doubles, and so may compute in a wider type.
    dtype = np.asarray(place).dtype
    if np.result_type(*operands) != dtype and np.can_cast(np.result_type(*operands), dtype):
        operands = [watched(call, np.asarray)(x, dtype) for x in operands]
    with np.errstate(all="ignore"):
        entries = watched(call, ufunc)(*operands)
    session.tape.site = call.site
    if not _agree(np.ravel(place)[present], entries):
        return False
    _fill(session, place, present, entries, _hidden(session, call, place, is_missing, inputs))
    return True


def _hidden(
    session: Session, call: Call, place: Any, is_missing: ndarray, inputs: Sequence[Any]
) -> Value:
    """A value that is right for the missing entries of an elementwise result.

    A table has NaN there. The operators of masked arrays leave their first operand.
    """
    hidden = np.ravel(place)[is_missing]
    if np.isnan(hidden).all():
        return session.operand(np.nan)
    if package_of(call.function) == "_operator" and len(inputs) == 2:
        left = np.broadcast_to(inputs[0], np.shape(place)).ravel()[is_missing]
        if np.array_equal(hidden, left, equal_nan=True):
            return session.operand(inputs[0])
    return session.shadow.lose(place, session.causes(inputs), _HIDDEN)


def _rewritten(session: Session, call: Call, rule: UserFunction) -> object:
    """Record a call by its rule in `unwrapped`."""
    follow, numbers = functools.partial(watched, call), functools.partial(_numbers, session)
    tools = unwrapped.PlainTools(follow, numbers, session.touches)
    try:
        computed = rule(tools, *call.args, **call.kwargs)
    except (AttributeError, LookupError, TypeError, ValueError):  # The arguments do not fit it.
        raise Unsupported from None
    result = call.run()
    result = fresh(result) if type(result) in SCALAR_TYPES else result
    place = _place_of(session, call, result)
    if place is None or np.shape(place) != np.shape(computed):
        return _unexplained(session, call, result)
    is_missing = wrapped.missing(result).ravel()
    present = np.flatnonzero(~is_missing)
    scale = np.abs(np.ravel(computed)).max(initial=0)
    if not _agree(np.ravel(place)[present], np.ravel(computed)[present], scale):
        return _unexplained(session, call, result)
    rest = _hidden(session, call, place, is_missing, [computed])
    _fill(session, place, present, _taken(session, computed, present), rest)
    return result


def _reduce(session: Session, call: Call, name: str) -> object:
    """Record a sum, a mean or another statistic of the entries that are not missing."""
    wrapper, *others = call.things
    statistic = _STATISTICS.get(name.removeprefix("nan"))
    if session.touches(*others) or (statistic and call.args[2:]):
        raise Unsupported
    numbers = _numbers(session, wrapper)
    result = call.run()
    result = fresh(result) if type(result) in SCALAR_TYPES else result
    place = _place_of(session, call, result)
    if place is None:
        return _unexplained(session, call, result)
    is_present = ~wrapped.missing(wrapper)
    if name.startswith("nan"):
        is_present &= ~wrapped.missing(numbers)
    axes = _reduced_axes(call, result) if np.ndim(place) else None
    counts = np.sum(is_present, axes)
    if counts.size != np.size(place):
        return _unexplained(session, call, result)
    terms = numbers if is_present.all() else watched(call, np.where)(is_present, numbers, 0.0)
    options = {}
    if statistic in (np.nanstd, np.nanvar):
        options["ddof"] = call.kwargs.get("ddof", int(package_of(call.function) == "pandas"))
    least = 1 + options.get("ddof", 0)
    if statistic:
        # Where too few entries are left, any distinct numbers keep NaN out of the derivative.
        is_enough = np.sum(is_present, axes, keepdims=True) >= least
        spare = np.where(is_enough, np.nan, np.arange(is_present.size).reshape(is_present.shape))
        kept = watched(call, np.where)(is_present & is_enough, terms, spare)
        with warnings.catch_warnings(action="ignore"):
            total = watched(call, statistic)(kept, axes, **options)
    else:
        total = watched(call, np.sum)(terms, axes)
    if name.endswith("mean"):
        total = watched(call, np.divide)(total, np.maximum(counts, 1.0))
    session.tape.site = call.site

    is_void = (counts < least).ravel() & wrapped.missing(result).ravel()
    present = np.flatnonzero(~is_void)
    scale = np.sum(np.abs(terms), axes).ravel()[present]
    if not _agree(np.ravel(place)[present], np.ravel(total)[present], scale):
        return _unexplained(session, call, result)
    _fill(
        session, place, present, _taken(session, total, present), _others(session, place, present)
    )
    return result


def _others(session: Session, place: Any, present: ndarray) -> Value:
    """The entries that are not `present`, as a constant."""
    constants = np.array(place)
    constants.flat[present] = 0
    return session.tape.constant(constants)


def _reduced_axes(call: Call, result: Any) -> tuple[int, ...] | int | None:
    wrapper = call.args[0]
    if hasattr(type(result), "dims"):
        return tuple(axis for axis, name in enumerate(wrapper.dims) if name not in result.dims)
    default = None if is_masked(wrapper) else 0
    axis: Any = call.args[1] if len(call.args) > 1 else call.kwargs.get("axis", default)
    return {"index": 0, "rows": 0, "columns": 1}.get(axis, axis)


def _move(session: Session, call: Call, name: str) -> object:
    """Record a call whose result has only entries of its one tracked argument, and constants."""
    position, *more = (number for number, x in enumerate(call.things) if session.touches(x))
    if masks := [call.things[number] for number in more if _is_a_mask(call.things[number])]:
        session.unguardable(session.causes(masks))
    keyword = [*[None] * len(call.args), *call.kwargs][position]
    if len(more) > len(masks) or not (keyword == "data" or position == (name == "masked_where")):
        raise Unsupported
    source = call.things[position]
    if is_wrapper(source) and wrapped.stored_numbers(source) is None:
        # A view of one column keeps its derivative without a rule.
        is_a_column = name == "getitem" and np.isscalar(call.args[1])
        if _is_a_frame(source) and name in _MOVES_OF_ROWS and not is_a_column:
            return _move_rows(session, call)
        raise Unsupported
    numbers = _numbers(session, source)
    if type(numbers) is not ndarray or numbers.dtype.kind != "f":
        raise Unsupported
    result = call.run()
    result = fresh(result) if type(result) in SCALAR_TYPES else result
    place = _place_of(session, call, result)
    if place is None:
        return _unexplained(session, call, result)
    is_finite = np.isfinite(numbers)
    if not is_finite.all():
        _guard(session, jnp.isfinite, numbers, is_finite)
    if isinstance(place, ndarray) and np.may_share_memory(place, numbers):
        return result

    moved = _with_twin(call, position, wrapped.with_numbers(source, _tags(numbers))).run()
    is_noted = _has_noted_move(session, place, numbers, moved)
    return result if is_noted else _unexplained(session, call, result)


def _move_rows(session: Session, call: Call) -> object:
    """Record a move on a table whose columns lie apart, one column at a time."""
    source = call.args[0]
    if not source.columns.is_unique or any(map(callable, call.things)):
        raise Unsupported
    floats = {
        name: _numbers(session, column)
        for name, column in source.items()
        if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"
    }
    twin = source.copy()
    for name, numbers in floats.items():
        twin[name] = _tags(numbers)
    table: Any = give_up_on_new(session, call, call.run())
    if _is_a_frame(table) and table.columns.is_unique:
        moved = _with_twin(call, 0, twin).run()
        for name in floats.keys() & set(table.columns):
            place = wrapped.stored_numbers(table[name])
            if place is not None and not np.may_share_memory(place, floats[name]):
                _has_noted_move(session, place, floats[name], moved[name])
    return table


def _is_a_mask(thing: Any) -> bool:
    return is_wrapper(thing) and not _is_a_frame(thing) and thing.dtype == bool


def _is_a_frame(thing: object) -> bool:
    return is_wrapper(thing) and hasattr(type(thing), "columns")


def _tags(numbers: ndarray) -> ndarray:
    """The entries' numbers, marked as such. Those that are not finite stay as they are."""
    tags = np.arange(numbers.size).reshape(numbers.shape) + _TAG
    return np.where(np.isfinite(numbers), tags, numbers)


def _has_noted_move(session: Session, place: Any, numbers: ndarray, of_tags: object) -> bool:
    """Give a result its value, unless it is not what the same move has made of the tags."""
    moved = np.array(of_tags).ravel()
    if moved.dtype != float:  # The tags have been rounded.
        return False
    with np.errstate(invalid="ignore"):
        positions = np.floor(moved).astype(int)
    present = np.flatnonzero((moved == positions + _TAG) & (positions >= 0))
    entries = _taken(session, numbers, positions[present])
    moved[present] = entries
    if moved.size != np.size(place) or not _agree(np.ravel(place), moved):
        return False
    _fill(session, place, present, entries, _others(session, place, present))
    return True


def _with_twin(call: Call, position: int, twin: object) -> Call:
    things = [twin if number == position else thing for number, thing in enumerate(call.things)]
    count = len(call.args)
    kwargs = {name: x for name, x in zip(call.kwargs, things[count:]) if name != "dtype"}
    if getattr(call.function, "__name__", "") == "astype":
        return call._replace(args=(twin, float), kwargs={})
    return call._replace(args=tuple(things[:count]), kwargs=kwargs)


def _on_numbers(session: Session, call: Call) -> object:
    args = [_numbers(session, x) if is_wrapper(x) else x for x in call.args]
    most = {np.where: 3, np.nan_to_num: 1}.get(call.function, 2)
    if len(args) > most or "copy" in call.kwargs:  # It may work in place.
        raise Unsupported
    result = call.run()
    result = fresh(result) if type(result) in SCALAR_TYPES else result
    place = _place_of(session, call, result)
    computed = watched(call, call.function)(*args, **call.kwargs)
    if place is None or np.shape(place) != np.shape(computed):
        return _unexplained(session, call, result)
    if not _agree(np.asarray(place), computed):
        return _unexplained(session, call, result)
    session.assign(place, session.converted(session.operand(computed), type_of(place)))
    return result


def _of_columns(
    session: Session, call: Call, columns: dict[str, object], others: Sequence[object]
) -> object:
    """Record a call that makes a table of these columns, and takes `others` beside them."""
    if session.touches(*others):
        raise Unsupported
    table = give_up_on_new(session, call, call.run())
    for name, column in columns.items():
        if name in table.columns:
            note_column(session, table, name, column)
    return table


def note_column(session: Session, table: Any, name: str, column: Any) -> None:
    """Give its value back to an array or a series that has just become a column of a table."""
    if not _is_a_frame(table):
        return
    is_series = hasattr(type(column), "index") and is_wrapper(column)
    if is_series and table.index.equals(column.index):
        column = wrapped.stored_numbers(column)
    stored = wrapped.stored_numbers(table[name]) if type(column) is ndarray else None
    if stored is not None and type_of(stored) == type_of(column) and stored.dtype in TRACKED_DTYPES:
        session.assign(stored, session.operand(column))
