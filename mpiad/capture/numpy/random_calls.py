"""NumPy's random numbers.

The draws count as fixed, but their location, their scale and what they pick from do not. A handler
first *rehearses* the call with standard parameters, or on the numbers of the elements, and puts the
generator back. The real call then makes the same draws.
"""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpiad.capture.dispatch.handler_tools import give_up, recast, with_parameters
from mpiad.capture.dispatch.signatures import Entry, handler_of
from mpiad.capture.numpy.moves import Numbering
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable, type_of

GENERATORS = (np.random.Generator, np.random.RandomState)
_Generator = np.random.Generator | np.random.RandomState


@contextmanager
def _rehearsal(generator: _Generator) -> Iterator[None]:
    """Put the generator back after the block, so that the same numbers are drawn again."""
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        yield
        generator.set_state(state)
    else:
        bits = generator.bit_generator.state
        yield
        generator.bit_generator.state = bits


def _family(standard: dict[str, float | None], formula: Callable[..., Array]) -> Handler:
    """The handler of a distribution whose samples are a formula in a standard sample.

    `standard` has the standard value of each parameter. One that has None shapes the distribution,
    and must be passive. `formula` takes the other parameters, and then the standard sample.
    """
    free = [name for name, value in standard.items() if value is not None]
    tabled = handler_of(Entry(" ".join(f"${name}" for name in (*free, "z")), formula))

    def handler(session: Session, call: Call) -> object:
        generator, *args = call.args
        given: dict[str, Any] = standard | dict(zip([*standard, "size"], args)) | call.kwargs
        size = given.pop("size", None)
        shaping = {name: value for name, value in given.items() if name not in free}
        if session.touches(*shaping.values()):
            raise Unsupported
        if size is None:
            size = np.broadcast_shapes(*map(np.shape, given.values())) or None
        with _rehearsal(generator):
            z = call.function(generator, **(standard | shaping), size=size)
        return tabled(session, recast(call, *(given[name] for name in free), z))

    return handler


_shifted = handler_of(Entry("$mean $z", jnp.add))


@with_parameters
def _multivariate_normal(
    session: Session,
    call: Call,
    generator: _Generator,
    mean: Sized,
    *args: object,
    **kwargs: object,
) -> object:
    if session.touches(args, kwargs):
        raise Unsupported
    with _rehearsal(generator):
        z = call.function(generator, np.zeros(len(mean)), *args, **kwargs)
    return _shifted(session, recast(call, mean, z))


def _picked(
    session: Session, call: Call, source: object, pick: Callable[[np.ndarray], np.ndarray | None]
) -> object:
    """Record a call that picks elements of `source`, as `pick` does on the elements' numbers."""
    numbering = Numbering(session)
    numbers = numbering.of(source)
    with _rehearsal(call.args[0]):
        positions = pick(numbers)
    result = call.run()
    target = source if result is None else result
    value = numbering.gather(numbers if positions is None else positions)
    if not is_representable(target):
        return give_up(session, call, result, [value])
    session.assign(target, session.converted(value, type_of(target)))
    return result


@with_parameters
def _reorder(
    session: Session, call: Call, generator: _Generator, x: object, *args: object, **kwargs: object
) -> object:
    # A list's items stay the objects that they are.
    if call.function.__name__ == "shuffle" and isinstance(x, list):
        return call.run()
    return _picked(
        session, call, x, lambda numbers: call.function(generator, numbers, *args, **kwargs)
    )


@with_parameters
def _choice(
    session: Session, call: Call, generator: _Generator, a: object, *args: object, **kwargs: object
) -> object:
    """The handler of `choice`, whose probabilities only steer the choice and have no derivative."""
    session.unguardable(session.causes([args, kwargs]))
    if not session.touches(a):
        return call.run()
    return _picked(
        session, call, a, lambda numbers: call.function(generator, numbers, *args, **kwargs)
    )


METHODS: dict[str, Handler] = {
    **dict.fromkeys(
        ("gumbel", "laplace", "logistic", "normal"),
        _family({"loc": 0.0, "scale": 1.0}, lambda loc, scale, z: loc + scale * z),
    ),
    **dict.fromkeys(("exponential", "rayleigh"), _family({"scale": 1.0}, jnp.multiply)),
    **dict.fromkeys(("permutation", "shuffle"), _reorder),
    "choice": _choice,
    "gamma": _family({"shape": None, "scale": 1.0}, jnp.multiply),
    "lognormal": _family(
        {"mean": 0.0, "sigma": 1.0}, lambda mean, sigma, z: jnp.exp(mean) * z**sigma
    ),
    "multivariate_normal": _multivariate_normal,
    "uniform": _family({"low": 0.0, "high": 1.0}, lambda low, high, z: low + (high - low) * z),
}
