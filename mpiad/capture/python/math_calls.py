"""The `math`, `cmath` and `statistics` modules, which compute in double precision."""

import cmath
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad import functions
from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.signatures import Entry, handler_of
from mpiad.capture.numpy import ufunc_table, ufuncs
from mpiad.capture.session import Call, Handler, Session, Unsupported, type_of

_NUMPY_NAMES = {"pow": "power"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}


def _log(x: Any, base: Any = None) -> Any:
    return jnp.log(x) if base is None else jnp.log(x) / jnp.log(base)


def _gamma(x: Any) -> Any:
    return jnp.where((x < 0) & (jnp.floor(x) % 2 == 1), -1, 1) * jnp.exp(lax.lgamma(x))


def _hypot(*sides: Any) -> Any:
    return functions.hypot(*sides) if len(sides) == 2 else functions.norm(jnp.stack(sides))


def _remainder(x: Any, y: Any) -> Any:
    """From the nearest multiple, or the even one of two.

    A rounded quotient would not tell which that is.
    """
    rest = jnp.fmod(x, 2 * y)
    return rest - y * jnp.round(rest / y)


def _polar(z: Any) -> Any:
    return [jnp.abs(z), jnp.angle(z)]


_OWN: dict[str, Callable[..., Any]] = {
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
_STATISTICS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("fmean", "mean"), jnp.mean),
    "median": jnp.median,
    "pstdev": jnp.std,
    "pvariance": jnp.var,
    "stdev": functools.partial(jnp.std, ddof=1),
    "variance": functools.partial(jnp.var, ddof=1),
}


def _of_numbers(function: Callable[..., Any], dtype: np.dtype, is_stepwise: bool) -> Handler:
    def handler(session: Session, call: Call) -> Any:
        operands = [session.operand(arg) for arg in call.args]
        if call.kwargs or any(math.prod(value.type[0]) != 1 for value in operands):
            raise Unsupported
        # Some releases of NumPy convert such arrays.
        operands = [session.reshaped(value, ()) for value in operands]
        result, op = call.run(), ufuncs.elementwise(function, dtype)
        if type(result) is not tuple:
            return ufuncs.note(session, result, op, operands, is_stepwise)
        for item, value in zip(
            result, session.tape.add(op, operands, *map(type_of, result)).outputs
        ):
            session.assign(item, value)
        return result

    return handler


def _of_iterables(handler: Handler) -> Handler:
    def listing(session: Session, call: Call) -> Any:
        args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in call.args)
        try:
            return handler(session, call._replace(args=args))
        except Unsupported:
            # The iterators are used up, so the call cannot be made as it was given.
            return unknown.call_unknown(session, call._replace(args=args))

    return listing


def _statistic(function: Callable[..., Any]) -> Handler:
    """Of mixed numbers it may give an integer, which the least change would turn into a float."""
    handler = handler_of(Entry("$data", function))

    def checked(session: Session, call: Call) -> Any:
        if isinstance(result := handler(session, call), int | np.integer):
            session.depends_on(call.things, call.site)
        return result

    return checked


def _handlers() -> dict[Any, Handler]:
    handlers: dict[Any, Handler] = {}
    for module, dtype in ((math, np.dtype(float)), (cmath, np.dtype(complex))):
        for name, function in vars(module).items():
            ufunc = vars(np).get(_NUMPY_NAMES.get(name, name))
            if name in _OF_SEQUENCES:
                handlers[function] = _of_iterables(handler_of(Entry("$p $q", _OF_SEQUENCES[name])))
            elif name in _OWN:
                handlers[function] = _of_numbers(_OWN[name], dtype, False)
            elif isinstance(ufunc, np.ufunc) and ufunc in ufunc_table.PAIRS:
                handlers[function] = ufuncs.pair(ufunc)
            elif isinstance(ufunc, np.ufunc) and ufunc in ufunc_table.JAX:
                handlers[function] = _of_numbers(
                    ufunc_table.JAX[ufunc], dtype, ufunc in ufunc_table.IS_STEPWISE
                )
    return handlers | {vars(statistics)[name]: _statistic(f) for name, f in _STATISTICS.items()}


HANDLERS = _handlers()
