"""JAX's arrays in recorded code: their operators and attributes, and their way back to NumPy.

NumPy, `math` and mpi4py read a JAX array's memory, where the shadow could not follow them. So they
are given a tracked NumPy array with the same contents in its place.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.capture.dispatch.packages import names, package_of
from mpiad.capture.jax import libraries, nodes
from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.numpy.ufuncs import NUMERIC
from mpiad.capture.session import Call, Session
from mpiad.capture.solvers import switching
from mpiad.errors import Site
from mpiad.rules import is_key
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op
from mpiad.typing import UserFunction

_READING_PACKAGES = names("numpy scipy math cmath mpi4py")
_READING_BUILTINS = frozenset(map(id, (float, complex, int, bool, memoryview)))
_CONVERSIONS = names("item tolist tobytes __array__ __float__ __complex__ __int__ __bool__")
_COMPUTED_ATTRIBUTES = names("T mT real imag")
# With a JAX array first, these call its method of the same name, and so return a JAX array.
_DELEGATING = frozenset(
    id(getattr(np, name))
    for name in names(
        """
        sum prod mean std var min max amin amax cumsum cumprod clip round around
        reshape transpose swapaxes moveaxis squeeze repeat take real imag
        """
    )
)
_RETURN_WHAT_THEY_SEND = names("allreduce reduce scan exscan sendrecv bcast")
_TREE_FUNCTIONS_WITH_A_CALLBACK = ("map", "reduce")


def as_numpy(session: Session, thing: Any) -> Any:
    """The thing with tracked NumPy arrays for its JAX arrays, also inside plain containers."""
    if type(thing) in (list, tuple):
        items = [as_numpy(session, item) for item in thing]
        return thing if all(map(operator.is_, items, thing)) else type(thing)(items)
    if type(thing) is dict:
        items = as_numpy(session, list(thing.values()))
        return thing if all(map(operator.is_, items, thing.values())) else dict(zip(thing, items))
    if id(thing) not in session.shadow.tainted or not libraries.is_array(thing):
        return thing
    if is_key(thing) or thing.dtype not in TRACKED_DTYPES:
        return thing
    return session.assign(np.array(thing), nodes.value_of(session, thing))


def as_number(session: Session, operand: object) -> object:
    """An operand of JAX's as one of NumPy's, whether it is tracked or not."""
    converted = as_numpy(session, operand)
    if libraries.is_array(converted):
        converted = np.asarray(converted)
    is_a_number = type(converted) is np.ndarray and not converted.ndim
    if not is_a_number or not session.touches(converted):
        return converted
    return session.assign(converted[()], session.operand(converted))


def reading(session: Session, call: Call, handle: Callable[[Call], object]) -> object:
    """Make a call with `handle`. One that would read tracked JAX arrays gets NumPy's instead."""
    function = call.function
    package = package_of(function)
    if package not in _READING_PACKAGES and id(function) not in _READING_BUILTINS:
        return handle(call)
    session.tape.site = call.site
    is_delegated = id(function) in _DELEGATING and any(map(libraries.is_array, call.args[:1]))
    if is_delegated and call.kwargs.get("out") is None:
        return nodes.record(session, call)
    args = as_numpy(session, call.args)
    kwargs = as_numpy(session, call.kwargs)
    result = handle(call._replace(args=args, kwargs=kwargs))
    is_exchange = package == "mpi4py" and function.__name__ in _RETURN_WHAT_THEY_SEND
    if is_exchange and any(map(libraries.is_array, call.args[1:2])) and type(result) in NUMERIC:
        return nodes.record(session, Call(jnp.asarray, (result,), {}, call.site))
    return result


def are_operands(*things: object) -> bool:
    """Whether an operator on these is JAX's. NumPy's arrays and numbers leave it to JAX's."""
    others = [thing for thing in things if type(thing) not in NUMERIC]
    return bool(others) and all(isinstance(thing, jax.Array) for thing in others)


def operate(session: Session, name: str, operands: tuple[object, ...], site: Site) -> object:
    """Apply an operator of JAX's, by its name in `operator`."""
    return nodes.record(session, Call(getattr(operator, name), operands, {}, site))


def call(session: Session, call: Call) -> object:
    """The handler of all that is traceable, which includes the methods of JAX's arrays."""
    function = call.function
    name = getattr(function, "__name__", "")
    if libraries.only_rearranges(function) or name == "block_until_ready":
        if call.args and any(word in name for word in _TREE_FUNCTIONS_WITH_A_CALLBACK):
            return function(switching.watched(call, call.args[0]), *call.args[1:], **call.kwargs)
        return call.run()
    if call.args and libraries.is_array(call.args[0]) and session.touches(call.args[0]):
        method = name if name.startswith("__") else name.lstrip("_")
        if (
            method in _CONVERSIONS
            and (array := as_numpy(session, call.args[0])) is not call.args[0]
        ):
            converted: UserFunction = switching.watched(call, getattr(array, method))
            return converted(*call.args[1:], **call.kwargs)
    return nodes.record(session, call)


def get_attribute(session: Session, call: Call) -> object:
    """Read an attribute of a tracked JAX array."""
    return nodes.record(session, call) if call.args[1] in _COMPUTED_ATTRIBUTES else call.run()


def is_indexed_by_jax(container: object) -> bool:
    """Whether this is a JAX array, or what `array.at` gives."""
    return isinstance(container, jax.Array) or package_of(type(container)) == "jax"


def get_item(session: Session, call: Call) -> object:
    # `array.at[index]` only holds both, for the method that follows.
    return nodes.record(session, call) if isinstance(call.args[0], jax.Array) else call.run()


def stop(session: Session, copy: jax.Array, original: jax.Array) -> None:
    """Note that a new array has the value of another, but no derivative."""
    value = nodes.value_of(session, original)
    nodes.track(session, copy, session.tape.emit(Op(tape_ops.stopped), [value], value.type))
