"""The `math`, `cmath` and `statistics` modules, which compute in double precision."""

import cmath
import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad import functions
from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.signatures import Entry, handler_of
from mpiad.capture.numpy import comparing, ufunc_table, ufuncs
from mpiad.capture.session import Call, Handler, Session, Unsupported, type_of
from mpiad.typing import UserFunction

_NUMPY_NAMES = {f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_NUMPY_NAMES["pow"] = "power"


def _log(x: jax.Array, base: jax.Array | None = None) -> jax.Array:
    return jnp.log(x) if base is None else jnp.log(x) / jnp.log(base)


def _gamma(x: jax.Array) -> jax.Array:
    return jnp.where((x < 0) & (jnp.floor(x) % 2 == 1), -1, 1) * jnp.exp(lax.lgamma(x))


def _hypot(*sides: jax.Array) -> jax.Array:
    return functions.hypot(*sides) if len(sides) == 2 else functions.norm(jnp.stack(sides))


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    """What is left of x from the nearest multiple of y, or the even one of two.

    A rounded quotient would not tell which that is.
    """
    rest = jnp.fmod(x, 2 * y)
    return rest - y * jnp.round(rest / y)


def _polar(z: jax.Array) -> list[jax.Array]:
    return [jnp.abs(z), jnp.angle(z)]


_OWN: dict[str, UserFunction] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "fma": lambda x, y, z: x * y + z,
    "gamma": _gamma,
    "hypot": _hypot,
    "lgamma": lax.lgamma,
    "log": _log,
    "phase": jnp.angle,
    "polar": _polar,
    "rect": lambda r, phi: r * jnp.exp(1j * phi),
    "remainder": _remainder,
}
_OF_SEQUENCES = {"dist": lambda p, q: functions.norm(p - q), "sumprod": jnp.dot}
_STATISTICS: dict[str, UserFunction] = {
    **dict.fromkeys(("fmean", "mean"), jnp.mean),
    "median": jnp.median,
    "pstdev": jnp.std,
    "pvariance": jnp.var,
    "stdev": functools.partial(jnp.std, ddof=1),
    "variance": functools.partial(jnp.var, ddof=1),
}


def _of_numbers(function: UserFunction, dtype: np.dtype, is_stepwise: bool) -> Handler:
    def handler(session: Session, call: Call) -> object:
        operands = [session.operand(arg) for arg in call.args]
        if call.kwargs or any(math.prod(value.type[0]) != 1 for value in operands):
            raise Unsupported
        # Some releases of NumPy convert such arrays.
        operands = [session.reshaped(value, ()) for value in operands]
        result = call.run()
        op = ufuncs.elementwise(function, dtype)
        if type(result) is not tuple:
            return ufuncs.note(session, result, op, operands, is_stepwise)
        node = session.tape.add(op, operands, *map(type_of, result))
        for item, value in zip(result, node.outputs):
            session.assign(item, value)
        return result

    return handler


def _wrapping(handler: Handler, is_centred: bool) -> Handler:
    """Wrap the handler of `math.fmod`, or of `math.remainder`, which `is_centred` on zero."""

    def noting(session: Session, call: Call) -> object:
        result: Any = handler(session, call)
        dividend, divisor = call.args
        jump = -2 * result if is_centred else math.copysign(divisor, dividend) * (dividend != 0)
        is_at_a_wrap = abs(jump) == abs(divisor) if is_centred else result == 0
        if is_at_a_wrap and session.touches(result):
            values = session.operand(result), session.reshaped(session.operand(divisor), ())
            ufuncs.note_wraps(session, *values, call.args, True, jump, is_centred)
        return result

    return noting


def _of_iterables(handler: Handler) -> Handler:
    def listing(session: Session, call: Call) -> object:
        args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in call.args)
        try:
            return handler(session, call._replace(args=args))
        except Unsupported:
            # The iterators are used up, so the call cannot be made as it was given.
            return unknown.call_unknown(session, call._replace(args=args))

    return listing


def _statistic(function: UserFunction) -> Handler:
    """A handler for a function of `statistics`.

    Of mixed numbers it may give an integer, which the least change would turn into a float.
    """
    handler = handler_of(Entry("$data", function))

    def checked(session: Session, call: Call) -> object:
        result = handler(session, call)
        if isinstance(result, int | np.integer):
            session.depends_on(call.things, call.site)
        return result

    return checked


def _handlers() -> dict[object, Handler]:
    handlers: dict[object, Handler] = {}
    for module, dtype in ((math, np.dtype(float)), (cmath, np.dtype(complex))):
        for name, function in vars(module).items():
            ufunc = vars(np).get(_NUMPY_NAMES.get(name, name))
            if name in _OF_SEQUENCES:
                handlers[function] = _of_iterables(handler_of(Entry("$p $q", _OF_SEQUENCES[name])))
            elif name in _OWN:
                handlers[function] = _of_numbers(_OWN[name], dtype, is_stepwise=False)
            elif isinstance(ufunc, np.ufunc) and ufunc in ufunc_table.PAIRS:
                handlers[function] = ufuncs.pair(ufunc)
            elif isinstance(ufunc, np.ufunc) and ufunc in ufunc_table.JAX:
                is_stepwise = ufunc in ufunc_table.IS_STEPWISE
                handlers[function] = _of_numbers(ufunc_table.JAX[ufunc], dtype, is_stepwise)
    handlers[math.trunc] = comparing.rounding(handlers[math.trunc], "trunc")
    for function in (math.fmod, math.remainder):
        handlers[function] = _wrapping(handlers[function], function is math.remainder)
    return handlers | {vars(statistics)[name]: _statistic(f) for name, f in _STATISTICS.items()}


HANDLERS = _handlers()
