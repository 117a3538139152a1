"""Python's own functions that compute with numbers."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpiad.capture.dispatch import iteration, operators
from mpiad.capture.dispatch.handler_tools import with_parameters
from mpiad.capture.dispatch.numbers import REALS
from mpiad.capture.numpy import numpy_calls, ufuncs
from mpiad.capture.session import Call, Handler, Session, Unsupported, fresh, is_representable
from mpiad.trace import sites
from mpiad.trace.tape import Op, Value
from mpiad.typing import Array, UserFunction

_NUMBERS = (int, float, complex, np.number, np.bool_)
_coarsely = numpy_calls.coarse(lambda _, call: call.run())


def _operator(name: str) -> Handler:
    def handler(session: Session, call: Call) -> object:
        apply: UserFunction = operators.unary if name in operators.UNARY else operators.binary
        if call.kwargs or len(call.args) != (1 if name in operators.UNARY else 2):
            raise Unsupported
        return apply(session, name, *call.args, call.site)

    return handler


def _converter(special: str) -> Handler:
    """A handler for `float` or its kin, whose special method has this name."""

    def handler(session: Session, call: Call) -> object:
        if len(call.args) == 1 and operators.is_users(call.args[0], special):
            call = call._replace(args=(getattr(call.args[0], f"__{special}__")(),))
        if call.function is complex and len(call.args) == 2 and session.touches(*call.args):
            type = (), np.dtype(complex)
            parts = [session.converted(session.operand(part), type) for part in call.args]
            return session.define(call.run(), Op(_complex), parts)
        return numpy_calls.copy(session, call) if session.touches(*call.things) else call.run()

    return handler


def _complex(real: Array, imag: Array) -> Array:
    return real + 1j * imag


def _divmod(session: Session, call: Call) -> object:
    if not session.touches(*call.things):
        return call.run()
    if any(operators.is_users(arg, "divmod") for arg in call.args):
        return call.run()
    return ufuncs.pair(np.divmod)(session, call)


def _round(session: Session, call: Call) -> object:
    if len(call.things) == 1 and session.touches(*call.args):
        return ufuncs.apply(session, np.rint, call.args, call)
    session.unguardable(session.causes(call.things))
    return _coarsely(session, call)


@with_parameters
def _isclose(
    session: Session, call: Call, a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0
) -> object:
    if not session.touches(*call.things):
        return call.run()
    operands = [session.operand(number) for number in (a, b, rel_tol, abs_tol)]
    result = call.run()
    session.decisions.close((a, b, rel_tol, abs_tol), operands, result)
    return session.define(result, Op(_are_close), operands)


def _are_close(a: Array, b: Array, rel_tol: Array, abs_tol: Array) -> Array:
    tolerance = jnp.maximum(rel_tol * jnp.maximum(jnp.abs(a), jnp.abs(b)), abs_tol)
    return (a == b) | (jnp.abs(a - b) <= tolerance)


def _sum(session: Session, call: Call) -> object:
    if not 1 <= len(call.things) <= 2 or not call.args:
        raise Unsupported
    iterator = iteration.loop(session, call.args[0], None, call.site)
    start = call.things[1:]
    starts_with_a_number = all(isinstance(first, _NUMBERS) for first in start)
    numbers: list[Any] = []
    for item in iterator:
        if not isinstance(item, _NUMBERS) or not starts_with_a_number:
            # Arrays are added as they come, since a generator may go on to overwrite them.
            total = start[0] if start else 0
            for addend in itertools.chain(numbers, [item], iterator):
                total = operators.binary(session, "add", total, addend, call.site)
            return total
        numbers.append(item)
    result = call.function(numbers, *start)
    if not numbers or not session.touches(*numbers, *start):
        return result
    session.tape.site = call.site
    if session.numbers and REALS.issuperset(map(type, (*start, *numbers))):
        session.numbers.summed(result, (*start, *numbers), sites.site_number(call.site))
        return result
    return session.define(result, Op(jnp.sum), [_stacked(session, [*start, *numbers])])


def _stacked(session: Session, numbers: Sequence[Any]) -> Value:
    """The numbers as a vector, with any that has no dtype as a float.

    The real call has consumed its arguments, so it is too late to give it up as unsupported.
    """
    operands = [session.operand(n if is_representable(n) else float(n)) for n in numbers]
    return session.stacked(operands)


def _product(session: Session, call: Call) -> object:
    if len(call.args) != 1:
        raise Unsupported
    total = call.kwargs.get("start", 1)
    for factor in iteration.loop(session, call.args[0], None, call.site):
        total = operators.binary(session, "mul", total, factor, call.site)
    return total


@with_parameters
def _accumulate(
    session: Session,
    call: Call,
    iterable: object,
    func: UserFunction | None = None,
    *,
    initial: object = None,
) -> object:
    def add(total: object, item: object) -> object:
        return operators.binary(session, "add", total, item, call.site)

    items = iteration.loop(session, iterable, None, call.site)
    return itertools.accumulate(items, func or add, initial=initial)


def _extreme(session: Session, call: Call) -> object:
    """The handler of `max` and `min`, which return an argument. It only has to record which."""
    if not call.args:
        raise Unsupported
    is_max = call.function is max
    is_iterable = len(call.args) == 1
    items = list(iteration.elements(session, call.args[0], call.site) if is_iterable else call.args)
    if items and (key := call.kwargs.get("key")):
        keys = list(map(key, items))
        best = _extreme(session, call._replace(args=(keys,), kwargs=call.kwargs | {"key": None}))
        chosen = next(index for index, found in enumerate(keys) if found is best or found == best)
        for other in keys[chosen + 1 :]:
            operators.ordered(session, keys[chosen], other, is_max, call.site)
        return items[chosen]

    result = call.function(items, **call.kwargs)
    session.tape.site = call.site
    if not all(isinstance(item, _NUMBERS) for item in items):
        causes = session.causes(items)
        session.unguardable(causes)
        for other in items if causes else ():
            operators.ordered(session, result, other, is_max, call.site)
    elif session.numbers and REALS.issuperset(map(type, items)):
        if len(items) > 1:
            site = sites.site_number(call.site)
            return session.numbers.decided(call.function, tuple(items), site)
    elif session.touches(*items):
        tied = {id(item): item for item in items if item == result}
        if len(tied) > 1 and session.touches(*tied.values()):
            # Which of them it is stays open, as for arrays.
            extreme = Op(jnp.max if is_max else jnp.min)
            return session.define(fresh(result + 0.0), extreme, [_stacked(session, items)])
        chosen = next(index for index, item in enumerate(items) if item is result)
        position = Op(jnp.argmax if is_max else jnp.argmin)
        session.define(chosen, position, [_stacked(session, items)])
    return result


HANDLERS: dict[object, Handler] = {
    **{getattr(operator, name): _operator(name) for name in (*operators.BINARY, *operators.UNARY)},
    **{kind: _converter(kind.__name__) for kind in (float, complex, int, bool)},
    abs: _operator("abs"),
    pow: _operator("pow"),
    divmod: _divmod,
    round: _round,
    sum: _sum,
    math.isclose: _isclose,
    math.fsum: _sum,
    math.prod: _product,
    itertools.accumulate: _accumulate,
    max: _extreme,
    min: _extreme,
}
