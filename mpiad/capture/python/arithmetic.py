"""Python's own functions that compute with numbers."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpiad.capture.dispatch import iteration, operators
from mpiad.capture.dispatch.numbers import REALS
from mpiad.capture.dispatch.signatures import with_parameters
from mpiad.capture.numpy import numpy_calls, ufuncs
from mpiad.capture.session import Call, Handler, Session, Unsupported, fresh, is_representable
from mpiad.trace import sites
from mpiad.trace.tape import Op

_NUMBERS = (int, float, complex, np.number, np.bool_)
_coarsely = numpy_calls.coarse(lambda _, call: call.run())


def _operator(name: str) -> Handler:
    def handler(session: Session, call: Call) -> Any:
        apply: Callable[..., Any] = operators.unary if name in operators.UNARY else operators.binary
        if call.kwargs or len(call.args) != (1 if name in operators.UNARY else 2):
            raise Unsupported
        return apply(session, name, *call.args, call.site)

    return handler


def _converter(special: str) -> Handler:
    def handler(session: Session, call: Call) -> Any:
        if len(call.args) == 1 and operators.is_users(call.args[0], special):
            call = call._replace(args=(getattr(call.args[0], f"__{special}__")(),))
        if call.function is complex and len(call.args) == 2 and session.touches(*call.args):
            parts = [
                session.converted(session.operand(part), ((), np.dtype(complex)))
                for part in call.args
            ]
            return session.define(call.run(), Op(_complex), parts)
        return numpy_calls.copy(session, call) if session.touches(*call.things) else call.run()

    return handler


def _complex(real: Any, imag: Any) -> Any:
    return real + 1j * imag


def _divmod(session: Session, call: Call) -> Any:
    if not session.touches(*call.things) or any(
        operators.is_users(arg, "divmod") for arg in call.args
    ):
        return call.run()
    return ufuncs.pair(np.divmod)(session, call)


def _round(session: Session, call: Call) -> Any:
    if len(call.things) == 1 and session.touches(*call.args):
        return ufuncs.apply(session, np.rint, call.args, call)
    session.unguardable(session.causes(call.things))
    return _coarsely(session, call)


@with_parameters
def _isclose(
    session: Session, call: Call, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0
) -> Any:
    if not session.touches(*call.things):
        return call.run()
    operands, result = [session.operand(number) for number in (a, b, rel_tol, abs_tol)], call.run()
    session.decisions.close((a, b, rel_tol, abs_tol), operands, result)
    return session.define(result, Op(_are_close), operands)


def _are_close(a: Any, b: Any, rel_tol: Any, abs_tol: Any) -> Any:
    return (a == b) | (
        jnp.abs(a - b) <= jnp.maximum(rel_tol * jnp.maximum(jnp.abs(a), jnp.abs(b)), abs_tol)
    )


def _sum(session: Session, call: Call) -> Any:
    if not 1 <= len(call.things) <= 2 or not call.args:
        raise Unsupported
    iterator, start = iteration.loop(session, call.args[0], None, call.site), call.things[1:]
    numbers: list[Any] = []
    for item in iterator:
        if not isinstance(item, _NUMBERS) or not all(
            isinstance(first, _NUMBERS) for first in start
        ):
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


def _stacked(session: Session, numbers: list[Any]) -> Any:
    """The real call has consumed its arguments, so it is too late to give it up as unsupported."""
    return session.stacked(
        [session.operand(n if is_representable(n) else float(n)) for n in numbers]
    )


def _product(session: Session, call: Call) -> Any:
    if len(call.args) != 1:
        raise Unsupported
    total = call.kwargs.get("start", 1)
    for factor in iteration.loop(session, call.args[0], None, call.site):
        total = operators.binary(session, "mul", total, factor, call.site)
    return total


@with_parameters
def _accumulate(
    session: Session, call: Call, iterable: Any, func: Any = None, *, initial: Any = None
) -> Any:
    def add(total: Any, item: Any) -> Any:
        return operators.binary(session, "add", total, item, call.site)

    return itertools.accumulate(
        iteration.loop(session, iterable, None, call.site), func or add, initial=initial
    )


def _extreme(position: Callable[..., Any]) -> Handler:
    """`max` and `min` return one of their arguments, so all that is left to record is which."""

    def handler(session: Session, call: Call) -> Any:
        if not call.args:
            raise Unsupported
        items = list(
            iteration.elements(session, call.args[0], call.site)
            if len(call.args) == 1
            else call.args
        )
        if items and (key := call.kwargs.get("key")):
            keys = list(map(key, items))
            best = handler(session, call._replace(args=(keys,), kwargs=call.kwargs | {"key": None}))
            chosen = next(
                index for index, found in enumerate(keys) if found is best or found == best
            )
            for other in keys[chosen + 1 :]:
                operators.ordered(session, keys[chosen], other, call.function is max, call.site)
            return items[chosen]
        result = call.function(items, **call.kwargs)
        session.tape.site = call.site
        if not all(isinstance(item, _NUMBERS) for item in items):
            session.unguardable(causes := session.causes(items))
            for other in items if causes else ():
                operators.ordered(session, result, other, call.function is max, call.site)
        elif session.numbers and REALS.issuperset(map(type, items)):
            if len(items) > 1:
                return session.numbers.decided(
                    call.function, tuple(items), sites.site_number(call.site)
                )
        elif session.touches(*items):
            if len(
                tied := list({id(x): x for x in items if x == result}.values())
            ) > 1 and session.touches(*tied):
                # Which of them it is stays open, as for arrays.
                extreme = Op(jnp.max if call.function is max else jnp.min)
                return session.define(fresh(result + 0.0), extreme, [_stacked(session, items)])
            chosen = next(index for index, item in enumerate(items) if item is result)
            session.define(chosen, Op(position), [_stacked(session, items)])
        return result

    return handler


HANDLERS: dict[Any, Handler] = {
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
    max: _extreme(jnp.argmax),
    min: _extreme(jnp.argmin),
}
