"""Items and attributes: `a[k]`, `a[k] = v`, `z.real` and their kin."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import display, following, iteration, properties, unknown
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, Buffer
from mpiad.capture.memory.reach import CONTAINERS
from mpiad.capture.numpy import records
from mpiad.capture.python import integers, keys
from mpiad.capture.scipy import sparse_calls, sparse_items
from mpiad.capture.scipy.sparse_entries import is_intact, is_sparse
from mpiad.capture.session import ARRAY_TYPES, Call, Handler, Session, Unsupported
from mpiad.errors import Site
from mpiad.trace.addresses import address
from mpiad.trace.tape import Op

_BASIC = (int, slice, type(None), type(...), np.integer)
_PLAINLY_BASIC = frozenset({int, slice, type(None), type(...), np.int64})
# The attributes that may hold copies of the numbers.
_SPARSE_COPIES = {"T", "mT", "A", "H", "real", "imag"}
_NUMBER_PARTS = {"real": Op(jnp.real), "imag": Op(jnp.imag), "T": Op(jnp.asarray)}


def get_item(session: Session, call: Call) -> Any:
    container, key = call.args
    if type(container) is dict:
        return keys.get(session, container, key, call.site, call.run)
    session.decisions.masks.fix(key)
    if type(container) in ARRAY_TYPES:
        if session.shadow.has_digits and lineage.own(session.shadow, container):
            return integers.computing(session, call.run, [container], call.site, repr(key))
        result = container[key]
        if not session.shadow.find(container) or container.dtype.hasobject:
            return result
        if container.dtype not in TRACKED_DTYPES:
            is_view = isinstance(result, ndarray | np.void) and np.may_share_memory(
                result, container
            )
            if not is_view and records.are_records(result) and result.size:
                return records.get_item(session, call)
            return (
                result
                if is_view or not np.size(result)
                else unknown.follow(session, call, f"indexing an array of {container.dtype}")
            )
        if not is_basic(key):
            return session.assign(
                result,
                session.reshaped(session.shadow.read(np.asarray(container), key), np.shape(result)),
            )
        if isinstance(result, ndarray):
            return result
        return session.assign(result, session.shadow.read(_view(container, key)))
    if _is_field(session, container, key):
        field = np.asarray(container)[key]
        is_number = field.ndim == 0 and field.dtype in TRACKED_DTYPES
        return iteration.element(session, field, (), call.site) if is_number else call.run()
    if type(container) in SCALAR_TYPES and session.touches(container):
        result = call.run()
        if np.size(result) != 1:
            return result
        return session.assign(
            result, session.reshaped(session.operand(container), np.shape(result))
        )
    if isinstance(container, np.flatiter):
        return get_item(session, call._replace(args=_unflattened(container, key)))
    if (container is np.r_ or container is np.c_) and session.touches(key):
        with contextlib.suppress(Unsupported):
            return _joined(session, call)
    if is_sparse(container):
        with contextlib.suppress(Unsupported):
            return sparse_items.get_item(session, call)
    if _is_a_memo(container, "__getitem__"):
        return keys.get(session, container, key, call.site, lambda: _get_other(session, call))
    return _get_other(session, call)


def select(session: Session, array: ndarray, buffer: Buffer, key: ndarray) -> Any:
    """`array[key]` for tracked floats and a mask or an index array."""
    if session.decisions.masks.known:
        session.decisions.masks.fix(key)
    session.shadow.gather(result := array[key], buffer, array, key)
    return result


def _get_other(session: Session, call: Call) -> Any:
    container, key = call.args
    if _is_transparent(container, "__getitem__"):
        return call.run()
    method = getattr(type(container), "__getitem__", None)
    if (result := following.special(session, call, method, container, key)) is not NotImplemented:
        return result
    return integers.from_bytes(session, container, unknown.get_item(session, call))


def _is_a_memo(container: Any, method: str) -> bool:
    """Whether this is a mapping that compares keys in code that is not instrumented, and is no
    file.
    """
    if type(container) is ndarray or not isinstance(container, Mapping):
        return False
    is_standard = isinstance(container, dict) or unknown.package_of(type(container)) in (
        "collections",
        "weakref",
    )
    return is_standard and not sources.is_instrumented(getattr(type(container), method))


def entries(session: Session, mapping: Any, site: Site) -> Any:
    """For `dict(mapping)` and `**mapping`, which would read the items of a file or a table unseen."""
    if not hasattr(mapping, "keys") or _is_transparent(mapping, "__getitem__"):
        return mapping
    keys = mapping.keys()
    return {
        key: get_item(session, Call(operator.getitem, (mapping, key), {}, site)) for key in keys
    }


def _joined(session: Session, call: Call) -> Any:
    container, key = call.args
    operands = [session.operand(part) for part in (key if type(key) is tuple else (key,))]
    result = call.run()
    return session.define(
        result, Op.of(_join, by_column=container is np.c_, dtype=result.dtype), operands
    )


def _join(*parts: Any, by_column: bool, dtype: np.dtype) -> Any:
    return (jnp.c_ if by_column else jnp.r_)[tuple(part.astype(dtype) for part in parts)]


def set_item(session: Session, call: Call) -> None:
    container, key, value = call.args
    if type(container) is dict or _is_a_memo(container, "__setitem__"):
        call.run() if type(container) is dict else _set_item(session, call)
        if keys.is_watched(session, key):
            keys.stored(session, container, key)
    elif isinstance(container, ndarray) and not container.dtype.hasobject:
        _set_elements(session, call)
    elif not _is_transparent(container, "__setitem__") and lineage.inherited(session, [value]):
        unknown.set_item(session, call, container)
    else:
        _set_item(session, call)


def store_in_view(session: Session, array: ndarray, key: Any, value: ndarray, site: Site) -> bool:
    """Do `array[key] = value` if floats go into a view of floats, which involves no mask, no text
    and no rounding.
    """
    if array.dtype not in TRACKED_DTYPES or value.dtype not in TRACKED_DTYPES or not is_basic(key):
        return False
    shadow, session.tape.site = session.shadow, site
    target = _view(array, key) if shadow.find(array) or shadow.find(value) else None
    # As after `a[k] += v`.
    if target is None or (target.shape == value.shape and _is_same_view(target, value)):
        array[key] = value
        return True
    stored = shadow.value_of(value, site) or session.operand(value)
    array[key] = value
    shadow.write(target, session.converted(stored, (target.shape, target.dtype)))
    return True


def _set_elements(session: Session, call: Call) -> None:
    """NumPy parses text that is assigned to floats, and rounds floats that are assigned to
    integers.
    """
    array, _, value = call.args
    found = None if lineage.is_inexact(value) else lineage.inherited(session, [value])
    if array.dtype.kind in "iu":
        integers.rounded(session, lambda: _set_item(session, call) or array, value, call.site)
    else:
        _set_item(session, call)
    if found:
        integers.stored(session, array, found)


def _set_item(session: Session, call: Call) -> Any:
    container, key, value = call.args
    if not _is_a_selection(session, container, key, value):
        session.decisions.masks.fix(key)
    if isinstance(container, list) and isinstance(key, slice):
        container[key] = iteration.elements(session, value, call.site)
    elif type(container) is not ndarray and is_sparse(container):
        _assign_with(sparse_items.set_item, session, call)
    elif (
        _is_transparent(container, "__setitem__")
        or _is_one_object(container, key)
        or not session.touches(container, key, value)
    ):
        call.run()
    elif _is_field(session, container, key):
        store(session, np.asarray(container)[key], ..., value, call)
    elif type(container) is ndarray and records.are_records(container):
        _assign_with(records.set_item, session, call)
    elif isinstance(container, np.flatiter):
        array, where = _unflattened(container, key)
        if np.size(value) in (1, np.size(where[0])):
            store(session, array, where, value, call)
        else:
            unknown.follow(session, call, "this assignment to `flat`", written=[array])
    else:
        store(session, container, key, value, call)


def _assign_with(handler: Handler, session: Session, call: Call) -> None:
    try:
        handler(session, call)
    except Unsupported:
        unknown.set_item(session, call, call.args[0])


def store(session: Session, array: Any, key: Any, value: Any, call: Call) -> Any:
    """Run the call, which does `array[key] = value`."""
    try:
        if (
            type(array) is not ndarray and type(array) not in ARRAY_TYPES
        ) or array.dtype not in TRACKED_DTYPES:
            raise Unsupported
        target = _view(array, key) if is_basic(key) else None
        if target is not None and _is_same_view(target, value):  # The second half of `a[k] += v`.
            return call.run()
        # NumPy stores None as NaN, and a number as its text gives it.
        is_converted = value is None or type(value) is str
        stored = session.operand(np.asarray(value, array.dtype) if is_converted else value)
    except Unsupported:
        return unknown.set_item(session, call, array)
    result, shadow = call.run(), session.shadow
    if (
        type(array) is np.matrix
        and target is not None
        and target.ndim == 1
        and stored.type[0] == (target.size, 1)
    ):
        stored = session.reshaped(stored, target.shape)
    if target is not None:
        shadow.write(target, session.converted(stored, (target.shape, target.dtype)))
        return result
    array = np.asarray(array)
    if _is_a_selection(session, array, key, value):
        operands = (
            session.operand(key),
            session.converted(stored, ((), array.dtype)),
            shadow.read(array),
        )
        session.define(array, Op(jnp.where), operands)
    else:
        shape = np.broadcast_to(False, array.shape)[key].shape
        shadow.write(array, session.converted(stored, (shape, array.dtype)), key)
    return result


def get_attribute(session: Session, call: Call) -> Any:
    thing, name = call.args
    if isinstance(thing, ndarray) and name in ("ctypes", "__array_interface__"):
        session.exposed[id(thing)] = thing
    if is_sparse(thing) and is_intact(session, thing):
        if name not in _SPARSE_COPIES or not session.touches(thing):
            return call.run()
        if name in ("T", "mT"):
            with contextlib.suppress(Unsupported):
                return sparse_calls.transposed(session, call)
        return unknown.access(session, call)
    if type(thing) is np.record or (
        id(thing) in session.shadow.tainted and not isinstance(thing, ndarray)
    ):
        shown = f"{type(thing).__name__}.{name}"
        return (
            display.show(session, call, shown)
            if display.is_shown(thing)
            else unknown.access(session, call)
        )
    if type(thing) not in SCALAR_TYPES:
        return properties.read(session, call)
    if name in _NUMBER_PARTS:
        result = call.run()
        return (
            result
            if result is thing
            else session.define(result, _NUMBER_PARTS[name], [session.operand(thing)])
        )
    return (
        unknown.follow(session, call, f"the attribute `{name}`")
        if name in ("flat", "data")
        else call.run()
    )


def set_attribute(session: Session, call: Call) -> None:
    thing, name, value = call.args
    if isinstance(thing, np.recarray | np.record):
        unknown.follow(session, call, "assigning to a field of a record array", written=[thing])
    elif is_sparse(thing) and name != "shape":  # Its other setters only store indices and flags.
        call.run()
    elif not isinstance(thing, ndarray) or name not in ("real", "imag", "flat"):
        properties.write(session, call)
    elif name == "flat":
        set_item(
            session, Call(lambda *_: call.run(), (thing.flat, slice(None), value), {}, call.site)
        )
    elif session.touches(thing, value):
        store(session, getattr(thing, name), ..., value, call)
    else:
        call.run()


def is_basic(key: Any) -> bool:
    """Whether the index makes a view."""
    parts = key if type(key) is tuple else (key,)
    return _PLAINLY_BASIC.issuperset(map(type, parts)) or all(
        isinstance(part, _BASIC) and type(part) is not bool for part in parts
    )


def _is_field(session: Session, container: Any, key: Any) -> bool:
    return (
        type(key) is str
        and records.are_records(container)
        and id(container) not in session.shadow.tainted
    )


def _is_one_object(container: Any, key: Any) -> bool:
    """Whether this is one element of an array of objects, which holds the very object that it is
    given.
    """
    if type(container) is not ndarray or container.dtype != object:
        return False
    key = key if type(key) is tuple else (key,)
    return len(key) == container.ndim and all(
        isinstance(k, int | np.integer) and type(k) is not bool for k in key
    )


def _view(array: ndarray, key: Any) -> ndarray:
    """`array[key]`, with no dimensions where that would be a number."""
    key = key if type(key) is tuple else (key,)
    return np.asarray(array)[key if ... in key else (*key, ...)]


def _is_same_view(a: ndarray, b: Any) -> bool:
    if type(b) is not ndarray or (a.shape, a.strides, a.dtype) != (b.shape, b.strides, b.dtype):
        return False
    return address(a) == address(b)


def _is_a_selection(session: Session, array: Any, key: Any, value: Any) -> bool:
    """Whether this is `tracked[mask] = number`.

    As `np.where`, it has the same shapes however many entries it sets.
    """
    is_mask = (
        type(key) is ndarray
        and key.dtype == bool
        and type(array) is ndarray
        and key.shape == array.shape
    )
    return (
        is_mask
        and isinstance(value, int | float | complex | np.number)
        and bool(session.shadow.find(array))
    )


def _unflattened(flat: np.flatiter, key: Any) -> tuple[ndarray, tuple[Any, ...]]:
    array = np.atleast_1d(flat.base)
    return array, np.unravel_index(np.arange(array.size).flat[key], array.shape)


def _is_transparent(container: Any, method: str) -> bool:
    """Whether the container holds on to the very objects that it is given, or runs instrumented
    code.
    """
    if (
        isinstance(container, (*CONTAINERS, str, range, type))
        or type(container).__module__ == "collections"
    ):
        return True
    return sources.is_instrumented(getattr(type(container), method, None))
