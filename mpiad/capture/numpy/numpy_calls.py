"""The handlers of NumPy's functions and methods.

Most come straight from `numpy_table`. The rest have code of their own here, which often rewrites a
call and then passes it to the table's handler. `FUNCTIONS` and `METHODS` at the end list them all.
"""

import functools
import operator
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch import indexing, iteration
from mpiad.capture.dispatch.handler_tools import (
    all_views,
    as_list,
    give_up,
    of_one_source,
    recast,
    with_parameters,
)
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.dispatch.signatures import find, handler_of
from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.numpy import (
    comparing,
    decompositions,
    moves,
    numpy_functions,
    numpy_table,
    quantiles,
    records,
    ufuncs,
)
from mpiad.capture.session import (
    ARRAY_TYPES,
    Call,
    Handler,
    Session,
    Unsupported,
    is_representable,
    type_of,
)
from mpiad.trace.tape import Op
from mpiad.typing import Shape

_Norms = list[tuple[ArrayLike, int | str | None]]  # Matrices, each with the order of a norm.

_CHOICES = ("argmax", "argmin", "argsort", "nanargmax", "nanargmin")
_INTEGER_TYPES = frozenset(map(id, (int, np.int32, np.int64)))
_STENCIL_REACH = 2
_MOST_DECIMALS = 5
_DROPPED_ZERO = (
    "{} drops a coefficient that is zero here but has a derivative. Use np.polyval, "
    "or move off zero."
)
_TABLED = {name: handler_of(entry) for name, entry in numpy_table.ENTRIES.items()}
_MOVES = {name: moves.handler_of(find(np, name), spec) for name, spec in numpy_table.MOVES.items()}
_long_roll = handler_of(numpy_table.ENTRIES["roll"]._replace(signature="$a #shift axis"))


def copy(session: Session, call: Call) -> Any:
    """The handler of a call that returns its first argument, or a copy of any dtype."""
    call = of_one_source(session, call)
    source = call.args[0]
    if type(source) is not ndarray and session.shadow.lends(source):
        source = np.asarray(source)
        call = call._replace(args=(source, *call.args[1:]))
        if np.may_share_memory(view := call.run(), source):
            return view
    is_trackable = type(source) in ARRAY_TYPES and source.dtype in TRACKED_DTYPES
    value = None if is_trackable else session.operand(source)
    result = call.run()
    if result is source or all_views([result], [source]):
        return result
    if not is_representable(result):
        finished = Call(lambda _: result, (source,), {}, call.site)
        return follow(session, finished, "this conversion")
    value = value or session.operand(source)
    if type_of(result)[1].kind == "b":
        session.tests_for_zero(source, value)
    elif type_of(result)[1].kind in "iu" and np.shape(result) == value.type[0]:
        session.decisions.rounded(source, value, result, "trunc")
    if session.may_forget(result):
        return result
    if np.size(result) == 1:
        value = session.reshaped(value, np.shape(result))
    return session.assign(result, session.converted(value, type_of(result)))


def _astype(session: Session, call: Call) -> object:
    """Like `copy`, with a short way for the indices of cells, as in `(x / width).astype(int)`."""
    source, *others = call.args
    is_to_integers = len(others) == 1 and id(others[0]) in _INTEGER_TYPES and not call.kwargs
    is_plain = is_to_integers and type(source) is ndarray and source.ndim
    if not (is_plain and (value := session.shadow.value_of(source, call.site))):
        return copy(session, call)
    result = source.astype(*others)
    session.decisions.rounded(source, value, result, "trunc")
    if session.may_forget(result):
        return result
    return session.assign(result, session.converted(value, type_of(result)))


def _full_like(session: Session, call: Call) -> object:
    fill = call.args[1] if len(call.args) > 1 else call.kwargs.get("fill_value")
    return copy(session, recast(call, fill)) if session.touches(fill) else call.run()


def _assignment(key: Callable[[ndarray], object]) -> Handler:
    """The handler of a call that does `array[key(array)] = value`."""

    def handler(session: Session, call: Call) -> object:
        if (
            len(call.args) != 2
            or set(call.kwargs) - {"casting"}
            or type(call.args[0]) not in ARRAY_TYPES
        ):
            raise Unsupported
        return indexing.store(session, call.args[0], key(call.args[0]), call.args[1], call)

    return handler


@with_parameters
def _copyto(
    session: Session,
    call: Call,
    dst: ndarray,
    src: object,
    casting: object = None,
    where: object = True,
) -> object:
    if type(dst) not in ARRAY_TYPES or dst.dtype not in TRACKED_DTYPES:
        raise Unsupported
    if where is True:
        return indexing.store(session, dst, ..., src, call)
    mask, new, old = (session.operand(thing) for thing in (where, src, dst))
    call.run()
    session.define(dst, Op(jnp.where), (mask, session.converted(new, type_of(dst)), old))
    return None


def _fill_diagonal(session: Session, call: Call) -> object:
    if len(call.things) != 2 or np.ndim(call.things[1]) or call.kwargs:
        return _MOVES["fill_diagonal"](session, call)
    return _assignment(lambda a: np.diag_indices(min(a.shape), a.ndim))(session, call)


@with_parameters
def _roll(
    session: Session, call: Call, a: object, shift: int | Shape | ndarray, axis: object = None
) -> object:
    """Record a short shift as static, and a long one as an operand.

    A stencil's shifts compile to plain slices. Longer ones tend to change from step to step.
    """
    if type(shift) is int:
        is_short = abs(shift) <= _STENCIL_REACH
    else:
        is_short = bool((np.abs(shift) <= _STENCIL_REACH).all())
    if is_short and type(shift) is ndarray and len(call.args) > 1:
        is_row = shift.ndim == 1 and shift.dtype.kind == "i"
        if is_row and not session.touches(shift):
            # As a tuple of integers, the shift is a part of the call's form.
            args = a, tuple(shift.tolist()), *call.args[2:]
            call = Call(call.function, args, call.kwargs, call.site)
    return (_TABLED["roll"] if is_short else _long_roll)(session, call)


@with_parameters
def _pad(
    session: Session,
    call: Call,
    array: ArrayLike,
    pad_width: object,
    *args: object,
    **kwargs: object,
) -> object:
    if isinstance(pad_width, dict):
        widths = np.zeros((np.ndim(array), 2), int)
        for axis, width in pad_width.items():
            widths[axis] = width
        call = recast(call, array, widths, *args, **kwargs)
    return _TABLED["pad"](session, call)


def _einsum(session: Session, call: Call) -> object:
    """Rewrite a call that has lists of labels between its operands into one with subscripts."""
    if not call.args or isinstance(call.args[0], str):
        return _TABLED["einsum"](session, call)
    letters = string.ascii_uppercase + string.ascii_lowercase
    pairs = len(call.args) // 2 * 2
    try:
        *inputs, output = (
            "".join("..." if label is ... else letters[label] for label in labels)
            for labels in (*call.args[1::2], *(call.args[pairs:] or [()]))
        )
    except (TypeError, IndexError):
        raise Unsupported from None
    subscripts = ",".join(inputs) + (f"->{output}" if call.args[pairs:] else "")
    return _TABLED["einsum"](session, recast(call, subscripts, *call.args[:pairs:2], **call.kwargs))


def _nonzero(session: Session, call: Call) -> object:
    if len(call.things) != 1:
        raise Unsupported
    thing = call.things[0]
    session.decisions.masks.fix(thing)
    value = session.operand(thing)
    session.tests_for_zero(thing, value)
    session.define(np.asarray(thing) != 0, Op(_is_nonzero), [value])
    return call.run()


def _is_nonzero(x: jax.Array) -> jax.Array:
    return x != 0


def _where(session: Session, call: Call) -> object:
    return (_nonzero if len(call.args) == 1 else comparing.truth(_TABLED["where"]))(session, call)


def _in_place(handler: Handler) -> Handler:
    """The handler of a call that leaves in its first argument what `handler`'s function returns."""

    def writing(session: Session, call: Call) -> object:
        if not call.args or type(target := call.args[0]) not in ARRAY_TYPES:
            raise Unsupported
        returned = []

        def run() -> ndarray:
            returned.append(call.run())
            return target.copy()

        result = handler(session, recast(Call(run, (), {}, call.site), *call.args, **call.kwargs))
        session.assign(target, session.operand(result))
        return returned[0]

    return writing


def _nan_to_num(session: Session, call: Call) -> object:
    copies = call.args[1] if len(call.args) > 1 else call.kwargs.get("copy", True)
    writes = not copies and isinstance(call.things[0], ndarray)
    return (_in_place(_TABLED["nan_to_num"]) if writes else _TABLED["nan_to_num"])(session, call)


def _real_if_close(session: Session, call: Call) -> object:
    session.unguardable(session.causes(call.things))
    return copy(session, call)


def coarse(handler: Handler) -> Handler:
    """Wrap a handler of rounding, so that rounding to many decimals has no derivative.

    A program that keeps many decimals only tidies its numbers, and zero is not the slope it has.
    """

    def checked(session: Session, call: Call) -> object:
        if len(call.args) > 1:
            decimals = call.args[1]
        else:
            decimals = call.kwargs.get("decimals", call.kwargs.get("ndigits"))
        if isinstance(decimals, int | np.integer) and decimals > _MOST_DECIMALS:
            outs = [call.kwargs.get("out"), *call.args[2:]]
            return follow(session, call, f"rounding to {decimals} decimals", outs)
        return handler(session, call)

    return checked


def smooth(handler: Handler, orders: Callable[..., _Norms]) -> Handler:
    """Wrap the handler of a function of singular values, so that its result is lost at a kink.

    From the call's arguments, `orders` gives the matrices and the orders of the norms that it
    takes.
    """

    def checked(session: Session, call: Call) -> object:
        result = handler(session, call)
        for matrix, order in orders(*call.args, **call.kwargs):
            if order in (2, -2, "nuc") and np.ndim(matrix) > 1:
                causes = session.causes(call.things)
                session.unguardable(causes)
                if numpy_functions.has_kink(matrix, order):
                    return give_up(session, call, result, causes, decompositions.KINK)
        return result

    return checked


def definite(handler: Handler) -> Handler:
    """Wrap the handler of a Cholesky factorisation, to guard that the matrix is definite.

    Programs try the factorisation as a test, and JAX's gives NaN where the real one raises.
    """

    def guarded(session: Session, call: Call) -> object:
        result = handler(session, call)
        factor = as_list(result)[0]
        session.define(np.isnan(factor), Op(jnp.isnan), [session.operand(factor)])
        return result

    return guarded


def norm_orders(
    x: np.ndarray,
    ord: int | str | None = None,
    axis: int | Shape | None = None,
    *_: object,
    **__: object,
) -> _Norms:
    if axis is None:
        return [(x, ord)]
    return [(np.moveaxis(x, axis, (-2, -1)), ord)] if np.size(axis) == 2 else []


def _item(session: Session, call: Call) -> object:
    source, *index = call.args
    if records.are_records(source) and not index:
        result = call.run()
        _track_fields(session, call, result, np.asarray(source).reshape(()))
        return result
    if not isinstance(source, ndarray):
        return session.copied(call.run(), source)
    if source.dtype not in TRACKED_DTYPES:
        raise Unsupported
    result = call.run()
    key = index[0] if index and type(index[0]) is tuple else tuple(index)
    if len(key) != source.ndim:
        key = np.unravel_index(key[0] % source.size if key else 0, source.shape)
    return session.copied(result, iteration.element(session, source, key, call.site))


def _track_fields(session: Session, call: Call, items: Any, array: ndarray) -> None:
    """Note that tuples, in a list for each axis, hold the fields of these records."""
    if id(call.args[0]) in session.shadow.tainted:
        raise Unsupported
    for index in np.ndindex(array.shape):
        record = functools.reduce(operator.getitem, index, items)
        for item, name in zip(record, array.dtype.names or ()):
            if type(item) in (float, complex):  # A field that is an array is a view.
                session.copied(item, iteration.element(session, array[name], index, call.site))


def tolist(session: Session, call: Call) -> Any:
    (source,) = call.args
    if not isinstance(source, ndarray) or source.ndim == 0:
        return _item(session, call)
    if records.are_records(source):
        result = call.run()
        _track_fields(session, call, result, source)
        return result
    if source.dtype not in TRACKED_DTYPES:
        raise Unsupported
    result = call.run()

    def track(items: list[Any], array: ndarray) -> None:
        for item, part in zip(items, iteration.loop(session, array, None, call.site)):
            if array.ndim > 1:
                track(item, part)
            else:
                session.copied(item, part)

    track(result, np.asarray(source))
    return result


def _resize(session: Session, call: Call) -> object:
    """The handler of `ndarray.resize`, which at the same size only gives the memory a new shape."""
    array, *shape = call.args
    if np.prod(shape) != array.size:
        raise Unsupported
    return call.run()


def _conjugate(session: Session, call: Call) -> object:
    if len(call.things) > 1:
        raise Unsupported
    if np.iscomplexobj(call.args[0]):
        return ufuncs.apply(session, np.conjugate, call.args, call)
    return copy(session, call)


def _without_zeros(*ends: int) -> Handler:
    """Refuse a polynomial with a zero coefficient at these ends, which the function would drop.

    The function is then recorded through its source.
    """

    def handler(session: Session, call: Call) -> object:
        coefficients = np.ravel(call.things[0])
        if coefficients.size > 1 and not coefficients[list(ends)].all():
            session.refuse(call, session.causes(call.things), _DROPPED_ZERO)
        raise Unsupported

    return handler


def empty(session: Session, call: Call) -> object:
    """The handler of `np.empty` and its kin, which fills the new array with zeros.

    Whatever was in the memory would be captured with it: it could be NaN, and it would differ in
    every iteration.
    """
    if call.function is ndarray and (call.args[2:] or "buffer" in call.kwargs):
        if session.shadow.lends(call.args[2] if call.args[2:] else call.kwargs["buffer"]):
            return call.run()
        raise Unsupported
    result = call.run()
    if type(result) is ndarray and result.dtype in TRACKED_DTYPES:
        result.fill(0)
    return result


BY_NAME: dict[str, Handler] = {
    **_TABLED,
    **_MOVES,
    **decompositions.NUMPY,
    **quantiles.HANDLERS,
    **dict.fromkeys(numpy_table.REARRANGEMENTS, moves.rearrange),
    **dict.fromkeys(numpy_table.COPIES, copy),
    **dict.fromkeys(("nonzero", "flatnonzero", "argwhere"), _nonzero),
    **dict.fromkeys(
        ("unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"), moves.unique
    ),
    **{name: coarse(comparing.rounding(_TABLED[name], "rint")) for name in ("around", "round")},
    **{name: comparing.truth(_TABLED[name]) for name in ("all", "count_nonzero")},
    **{name: comparing.equality(_TABLED[name]) for name in ("array_equal", "array_equiv")},
    **{name: comparing.closeness(_TABLED[name]) for name in ("allclose", "isclose")},
    **{name: comparing.choosing(_TABLED[name], name) for name in _CHOICES},
    **{name: comparing.searching(_TABLED[name], name) for name in ("searchsorted", "digitize")},
    "any": comparing.truth(_TABLED["any"], only_if_false=True),
    "broadcast_arrays": moves.broadcast_arrays,
    "copyto": _copyto,
    "einsum": _einsum,
    "fill_diagonal": _fill_diagonal,
    "fix": comparing.rounding(_TABLED["fix"], "trunc"),
    "full_like": _full_like,
    "linalg.cholesky": definite(_TABLED["linalg.cholesky"]),
    "linalg.cond": smooth(
        _TABLED["linalg.cond"], lambda x, p=None: [(x, 2), (x, -2)] if p in (None, 2, -2) else []
    ),
    "linalg.matrix_norm": smooth(
        _TABLED["linalg.matrix_norm"], lambda x, ord="fro", **_: [(x, ord)]
    ),
    "linalg.norm": smooth(_TABLED["linalg.norm"], norm_orders),
    "nan_to_num": _nan_to_num,
    "pad": _pad,
    "partition": moves.partition,
    "real_if_close": _real_if_close,
    "roll": _roll,
    "where": _where,
}
BY_NAME |= {name: records.moving(BY_NAME[name], count) for name, count in records.MOVES.items()}
BY_NAME |= {
    name: comparing.skipping_nans(handler, name)
    for name, handler in BY_NAME.items()
    if name.startswith("nan")
}
BY_NAME["sort"] = records.sorting(BY_NAME["sort"])
FUNCTIONS: dict[object, Handler] = {
    **{find(np, name): handler for name, handler in BY_NAME.items()},
    **dict.fromkeys((np.dtype(code).type for code in "efdFD?bhilBHIL"), copy),
    np.poly1d: _without_zeros(0),
    np.polynomial.polyutils.trimseq: _without_zeros(-1),
    np.roots: _without_zeros(0, -1),
}
METHODS: dict[str, Handler] = {
    **{name: BY_NAME[name] for name in numpy_table.METHODS},
    **dict.fromkeys(numpy_table.REARRANGING_METHODS, moves.rearrange),
    "astype": _astype,
    **dict.fromkeys(("__copy__", "__array__", "__float__", "__complex__"), copy),
    **dict.fromkeys(("conj", "conjugate"), _conjugate),
    "compress": moves.swapped(_MOVES["compress"]),
    "choose": _MOVES["choose"],
    "copy": BY_NAME["copy"],
    "fill": _assignment(lambda array: ...),
    "item": _item,
    "partition": moves.partition,
    "resize": _resize,
    "sort": records.sorting(_in_place(_TABLED["sort"])),
    "tolist": tolist,
}
