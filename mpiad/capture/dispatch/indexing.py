"""Items and attributes: `a[k]`, `a[k] = v`, `z.real` and their kin.

A *basic* index has only integers, slices, None and `...`. It makes a view, and so reading records
nothing until the view is used. Any other index copies, and becomes a gather or a scatter.
"""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import display, following, iteration, properties, unknown
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.dispatch.packages import package_of
from mpiad.capture.instrument import sources
from mpiad.capture.jax import arrays as jax_arrays
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, Buffer
from mpiad.capture.memory.reach import CONTAINERS
from mpiad.capture.memory.wrapped import is_wrapper
from mpiad.capture.numba import jitclasses
from mpiad.capture.numpy import records, wrappers
from mpiad.capture.python import integers, keys
from mpiad.capture.scipy import sparse_calls, sparse_items
from mpiad.capture.scipy.sparse_entries import is_intact, is_sparse
from mpiad.capture.session import ARRAY_TYPES, Call, Handler, Session, Unsupported
from mpiad.errors import Site
from mpiad.execute.interpreter import selections
from mpiad.trace.addresses import address
from mpiad.trace.tape import Op
from mpiad.typing import Array

_BASIC = (int, slice, type(None), type(...), np.integer)
_PLAINLY_BASIC = frozenset({int, slice, type(None), type(...), np.int64})
# The attributes that may hold copies of the numbers.
_SPARSE_COPIES = {"T", "mT", "A", "H", "real", "imag"}
_NUMBER_PARTS = {"real": Op(jnp.real), "imag": Op(jnp.imag), "T": Op(jnp.asarray)}


def get_item(session: Session, call: Call) -> object:
    container, key = call.args
    if type(container) is dict:
        return keys.get(session, container, key, call.site, call.run)
    session.decisions.masks.fix(key)
    if type(container) in ARRAY_TYPES:
        return _get_elements(session, call)
    if jax_arrays.is_indexed_by_jax(container):
        return jax_arrays.get_item(session, call)
    if name := _field_name(session, container, key):
        return iteration.field(session, container, name, call.site)
    if type(container) in SCALAR_TYPES and session.touches(container):
        result = call.run()
        if np.size(result) != 1:
            return result
        value = session.reshaped(session.operand(container), np.shape(result))
        return session.assign(result, value)
    if isinstance(container, np.flatiter):
        return get_item(session, call._replace(args=_unflattened(container, key)))
    if (container is np.r_ or container is np.c_) and session.touches(key):
        with contextlib.suppress(Unsupported):
            return _joined(session, call)
    if is_sparse(container):
        with contextlib.suppress(Unsupported):
            return sparse_items.get_item(session, call)
    if is_wrapper(container):
        with contextlib.suppress(Unsupported):
            return wrappers.handle(session, call)
    if _is_a_memo(container, "__getitem__"):
        return keys.get(session, container, key, call.site, lambda: _get_other(session, call))
    return _get_other(session, call)


def _get_elements(session: Session, call: Call) -> object:
    array, key = call.args
    shadow = session.shadow
    if shadow.has_digits and lineage.own(shadow, array):
        return integers.computing(session, call.run, [array], call.site, repr(key))
    result = array[key]
    if not shadow.find(array) or array.dtype.hasobject:
        return result
    if array.dtype not in TRACKED_DTYPES:
        is_view = isinstance(result, ndarray | np.void) and np.may_share_memory(result, array)
        if is_view or not np.size(result):
            return result
        if records.are_records(result):
            return records.get_item(session, call)
        return follow(session, call, f"indexing an array of {array.dtype}")
    if not is_basic(key):
        if shadow.residuals and type(array) is ndarray and _selects_rows(key):
            view = array[:, *key[1:]]
            if (buffer := shadow.find(view)) and view.dtype is buffer.cell_dtype:
                shadow.gather(result, buffer, view, key[0])
                return result
        value = shadow.read(np.asarray(array), key)
        return session.assign(result, session.reshaped(value, np.shape(result)))
    if isinstance(result, ndarray):
        return result
    return session.assign(result, shadow.read(_view(array, key)))


def _selects_rows(key: object) -> bool:
    """Whether an index is a vector followed by a basic index, as in `points[mask, 0]`."""
    if type(key) is not tuple or type(key[0]) is not ndarray:
        return False
    return key[0].ndim == 1 and is_basic(key[1:])


def select(session: Session, array: ndarray, buffer: Buffer, key: ndarray) -> ndarray:
    """`array[key]` for tracked floats and a mask or an index array."""
    if session.decisions.masks.known:
        session.decisions.masks.fix(key)
    result = selections.taken(array, key)
    session.shadow.gather(result, buffer, array, key)
    return result


def _get_other(session: Session, call: Call) -> object:
    container, key = call.args
    if _is_transparent(container, "__getitem__"):
        return call.run()
    method = getattr(type(container), "__getitem__", None)
    if (result := following.special(session, call, method, container, key)) is not NotImplemented:
        return result
    return integers.from_bytes(session, container, unknown.get_item(session, call))


def _is_a_memo(container: object, method: str) -> bool:
    """Whether this is a mapping that compares keys in code that is not instrumented.

    A file that acts as a mapping is not.
    """
    if type(container) is ndarray or not isinstance(container, Mapping):
        return False
    package = package_of(type(container))
    is_standard = isinstance(container, dict) or package in ("collections", "weakref")
    return is_standard and not sources.is_instrumented(getattr(type(container), method))


def entries(session: Session, mapping: Any, site: Site) -> Any:
    """A mapping with the same items, read through the recorder.

    `dict(mapping)` and `**mapping` would read the items of a file or a table unseen.
    """
    if not hasattr(mapping, "keys") or _is_transparent(mapping, "__getitem__"):
        return mapping
    names = mapping.keys()
    return {x: get_item(session, Call(operator.getitem, (mapping, x), {}, site)) for x in names}


def _joined(session: Session, call: Call) -> object:
    """Record `np.r_[...]` or `np.c_[...]`."""
    container, key = call.args
    operands = [session.operand(part) for part in (key if type(key) is tuple else (key,))]
    result = call.run()
    op = Op.of(_join, by_column=container is np.c_, dtype=result.dtype)
    return session.define(result, op, operands)


def _join(*parts: Array, by_column: bool, dtype: np.dtype) -> jax.Array:
    return (jnp.c_ if by_column else jnp.r_)[tuple(part.astype(dtype) for part in parts)]


def set_item(session: Session, call: Call) -> None:
    container, key, value = call.args
    if type(container) is dict or _is_a_memo(container, "__setitem__"):
        if type(container) is dict:
            call.run()
        else:
            _set_item(session, call)
        if keys.is_watched(session, key):
            keys.stored(session, container, key)
    elif isinstance(container, ndarray) and not container.dtype.hasobject:
        _set_elements(session, call)
    elif "__setitem__" in jitclasses.methods_of(container):
        following.special(session, call, type(container).__setitem__, container, key, value)
    elif not _is_transparent(container, "__setitem__") and lineage.inherited(session, [value]):
        unknown.set_item(session, call, container)
    else:
        _set_item(session, call)


def store_in_view(session: Session, array: ndarray, key: Any, value: ndarray, site: Site) -> bool:
    """Do `array[key] = value` if floats go into a view of floats, and say whether they do.

    That involves no mask, no text and no rounding.
    """
    if array.dtype not in TRACKED_DTYPES or value.dtype not in TRACKED_DTYPES or not is_basic(key):
        return False
    shadow = session.shadow
    session.tape.site = site
    target = _view(array, key) if shadow.find(array) or shadow.find(value) else None
    # The value is the target itself after `a[k] += v`.
    if target is None or (target.shape == value.shape and _is_same_view(target, value)):
        array[key] = value
        return True
    stored = shadow.value_of(value, site) or session.operand(value)
    array[key] = value
    shadow.write(target, session.converted(stored, (target.shape, target.dtype)))
    return True


def _set_elements(session: Session, call: Call) -> None:
    """Assign to an array, which may parse text into floats, or round floats to integers."""
    array, _, value = call.args
    found = None if lineage.is_inexact(value) else lineage.inherited(session, [value])

    def assign() -> object:
        _set_item(session, call)
        return array

    if array.dtype.kind in "iu":
        integers.rounded(session, assign, value, call.site)
    else:
        _set_item(session, call)
    if found:
        integers.stored(session, array, found)


def _set_item(session: Session, call: Call) -> None:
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
    elif name := _field_name(session, container, key):
        store(session, np.asarray(container)[name], ..., value, call)
    elif type(container) is ndarray and records.are_records(container):
        _assign_with(records.set_item, session, call)
    elif isinstance(container, np.flatiter):
        array, where = _unflattened(container, key)
        if np.size(value) in (1, np.size(where[0])):
            store(session, array, where, value, call)
        else:
            follow(session, call, "this assignment to `flat`", written=[array])
    else:
        store(session, container, key, value, call)
        if type(key) is str:
            wrappers.note_column(session, container, key, value)


def _assign_with(handler: Handler, session: Session, call: Call) -> None:
    try:
        handler(session, call)
    except Unsupported:
        unknown.set_item(session, call, call.args[0])


def store(session: Session, array: Any, key: Any, value: object, call: Call) -> object:
    """Run the call, which does `array[key] = value`."""
    try:
        is_array = type(array) is ndarray or type(array) in ARRAY_TYPES
        if not is_array or array.dtype not in TRACKED_DTYPES:
            raise Unsupported
        target = _view(array, key) if is_basic(key) else None
        if target is not None and _is_same_view(target, value):  # The store of `a[k] += v`.
            return call.run()
        # NumPy stores None as NaN, and a number as its text gives it.
        is_converted = value is None or type(value) is str
        stored = session.operand(np.asarray(value, array.dtype) if is_converted else value)
    except Unsupported:
        return unknown.set_item(session, call, array)
    result = call.run()
    shadow = session.shadow
    if target is not None:
        if type(array) is np.matrix and target.ndim == 1 and stored.type[0] == (target.size, 1):
            stored = session.reshaped(stored, target.shape)
        shadow.write(target, session.converted(stored, (target.shape, target.dtype)))
        return result
    array = np.asarray(array)
    if _is_a_selection(session, array, key, value):
        mask = session.operand(key)
        number = session.converted(stored, ((), array.dtype))
        session.define(array, Op(jnp.where), (mask, number, shadow.read(array)))
    else:
        shape = np.broadcast_to(False, array.shape)[key].shape
        shadow.write(array, session.converted(stored, (shape, array.dtype)), key)
    return result


def get_attribute(session: Session, call: Call) -> object:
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
    if isinstance(thing, jax.Array):
        return jax_arrays.get_attribute(session, call)
    if wrappers.is_transparent(thing, name):
        return call.run()
    is_lost = id(thing) in session.shadow.tainted and not isinstance(thing, ndarray)
    if type(thing) is np.record or is_lost:
        if display.is_shown(thing):
            return display.show(session, call, f"{type(thing).__name__}.{name}")
        return unknown.access(session, call)
    if type(thing) not in SCALAR_TYPES:
        return properties.read(session, call)
    if name in _NUMBER_PARTS:
        result = call.run()
        if result is thing:
            return result
        return session.define(result, _NUMBER_PARTS[name], [session.operand(thing)])
    if name in ("flat", "data"):
        return follow(session, call, f"the attribute `{name}`")
    return call.run()


def set_attribute(session: Session, call: Call) -> None:
    thing, name, value = call.args
    if isinstance(thing, np.recarray | np.record):
        follow(session, call, "assigning to a field of a record array", written=[thing])
    elif is_sparse(thing) and name != "shape":  # Its other setters only store indices and flags.
        call.run()
    elif not isinstance(thing, ndarray) or name not in ("real", "imag", "flat"):
        properties.write(session, call)
    elif name == "flat":
        args = thing.flat, slice(None), value
        set_item(session, Call(lambda *_: call.run(), args, {}, call.site))
    elif session.touches(thing, value):
        store(session, getattr(thing, name), ..., value, call)
    else:
        call.run()


def is_basic(key: object) -> bool:
    """Whether the index makes a view."""
    parts = key if type(key) is tuple else (key,)
    if _PLAINLY_BASIC.issuperset(map(type, parts)):
        return True
    return all(isinstance(part, _BASIC) and type(part) is not bool for part in parts)


def _field_name(session: Session, container: Any, key: object) -> str | None:
    """The field that the key stands for, if the container has records that can be followed."""
    if type(key) is int and iteration.is_a_record(session, container):
        names = container.dtype.names
        return names[key] if -len(names) <= key < len(names) else None
    if type(key) is not str or not records.are_records(container):
        return None
    return None if id(container) in session.shadow.tainted else key


def _is_one_object(container: object, key: object) -> bool:
    """Whether this is one element of an array of objects, which holds the very object given."""
    if type(container) is not ndarray or container.dtype != object:
        return False
    parts = key if type(key) is tuple else (key,)
    are_integers = all(isinstance(x, int | np.integer) and type(x) is not bool for x in parts)
    return are_integers and len(parts) == container.ndim


def _view(array: ndarray, key: Any) -> ndarray:
    """`array[key]`, with no dimensions where that would be a number."""
    key = key if type(key) is tuple else (key,)
    return np.asarray(array)[key if ... in key else (*key, ...)]


def _is_same_view(a: ndarray, b: object) -> bool:
    if type(b) is not ndarray or (a.shape, a.strides, a.dtype) != (b.shape, b.strides, b.dtype):
        return False
    return address(a) == address(b)


def _is_a_selection(session: Session, array: object, key: object, value: object) -> bool:
    """Whether this is `tracked[mask] = number`.

    As `np.where`, it has the same shapes however many entries it sets.
    """
    if type(key) is not ndarray or type(array) is not ndarray:
        return False
    is_mask = key.dtype == bool and key.shape == array.shape
    is_number = isinstance(value, int | float | complex | np.number)
    return is_mask and is_number and bool(session.shadow.find(array))


def _unflattened(flat: np.flatiter, key: Any) -> tuple[ndarray, tuple[ndarray, ...]]:
    """The array behind `flat[key]`, and the index of the same elements in it."""
    array = np.atleast_1d(flat.base)
    return array, np.unravel_index(np.arange(array.size).flat[key], array.shape)


def _is_transparent(container: object, method: str) -> bool:
    """Whether the container keeps the very objects that it is given, or is instrumented."""
    if isinstance(container, (*CONTAINERS, str, range, type)):
        return True
    if type(container).__module__ == "collections":
        return True
    return sources.is_instrumented(getattr(type(container), method, None))
