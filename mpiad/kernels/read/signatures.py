"""Calls of what numba has compiled: the version that takes the arguments, and its casts."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numba
from numba.core import errors, types
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.np.numpy_support import ufunc_find_matching_loop
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from mpiad.compat import numba as compat_numba
from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import arrays, generalized, numbers
from mpiad.kernels.read.building import FormBuilder, like

# What inlines a call. It takes a Python function, its compiled version or None, numba's `locals`
# for it, and the arguments.
Inline = Callable[..., Any]


def is_compiled(function: object) -> bool:
    return isinstance(function, Dispatcher | DUFunc | GUFunc)


def call(
    builder: FormBuilder,
    inline: Inline,
    function: Dispatcher | DUFunc | GUFunc,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    if isinstance(function, DUFunc):
        return _of_a_ufunc(builder, inline, function, *args, **kwargs)
    if isinstance(function, GUFunc):
        return generalized.call(builder, inline, function, *args, **kwargs)
    if function.targetoptions.get("forceobj"):
        raise Unknown("object mode")
    was_parallel = builder.is_parallel
    builder.is_parallel |= bool(function.targetoptions.get("parallel"))
    result = _of_a_dispatcher(builder, inline, function, args, kwargs)
    builder.is_parallel = was_parallel
    return result


def _of_a_dispatcher(
    builder: FormBuilder,
    inline: Inline,
    function: Dispatcher,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    given = tuple(_type(x) for x in args)
    compiled = function.overloads.get(given) or next(iter(function.overloads.values()), None)
    if compat_numba.may_compile(function):
        return inline(function.py_func, compiled, function.locals, *args, **kwargs)
    args = inspect.signature(function.py_func).bind(*args, **kwargs).args
    signature, given = function.nopython_signatures[0], tuple(map(_type, args))
    if function.nopython_signatures[1:]:
        signature = cpu_target.typing_context.resolve_overload(
            function, function.nopython_signatures, given, {}
        )
    if signature is None or len(signature.args) != len(args):
        raise Unknown("defaults with a declared signature")
    cast = [_cast(builder, *pair) for pair in zip(args, signature.args)]
    result = inline(function.py_func, compiled, function.locals, *cast)
    return _cast(builder, result, signature.return_type)


def implementation(
    function: object, args: Sequence[object], kwargs: dict[str, object]
) -> FunctionType | None:
    """What `register_jitable` or `overload` has given numba for these arguments."""
    context = cpu_target.typing_context
    context.refresh()
    with suppress(ValueError, errors.NumbaError):
        for template in getattr(context.resolve_value_type(function), "templates", ()):
            overload = compat_numba.overload_of(template)
            with suppress(AttributeError, TypeError, errors.NumbaError):
                found = overload and overload(
                    *map(_type, args), **{k: _type(x) for k, x in kwargs.items()}
                )
                if isinstance(found, FunctionType):
                    return found
    return None


def _type(value: object) -> types.Type:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types(list(map(_type, value)), type(value))
    if isinstance(value, Var | arrays.Lazy):
        return value.type
    with suppress(ValueError):
        return numba.typeof(value)
    return types.pyobject


def _cast(builder: FormBuilder, value: object, type: types.Type) -> object:
    if isinstance(value, tuple) and isinstance(type, types.BaseTuple):
        return like(value, (_cast(builder, *pair) for pair in zip(value, type)))
    dtype = numbers.dtype_of(type)
    return value if dtype is None else numbers.cast(builder, value, dtype)


def _of_a_ufunc(
    builder: FormBuilder, inline: Inline, ufunc: DUFunc, *args: object, out: Any = None
) -> object:
    operands = [arrays.lazy(builder, x) for x in args[: ufunc.nin]]
    (out,) = args[ufunc.nin :] or (out,)
    given = [numba.from_dtype(x.dtype) for x in operands]
    loop = ufunc_find_matching_loop(ufunc, given)
    if not loop or (compat_numba.may_compile(ufunc) and loop.inputs != given):
        compat_numba.compile_loop(ufunc, tuple(given))
        loop = ufunc_find_matching_loop(ufunc, given)

    def compute(*items: Var) -> Var:
        dispatcher = compat_numba.dispatcher_of(ufunc)
        compiled = next(iter(dispatcher.overloads.values()), None)
        cast = [_cast(builder, *pair) for pair in zip(items, loop.inputs)]
        return inline(dispatcher.py_func, compiled, {}, *cast)

    result = arrays.mapped(builder, compute, operands, Var("", loop.outputs[0]).dtype)
    if out is None:
        return result
    arrays.assign(builder, out, ..., result)
    return out
