"""NumPy's random numbers.

The draws count as fixed; their location, their scale and what they pick from do not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpiad.capture.dispatch.signatures import Entry, give_up, handler_of, recast, with_parameters
from mpiad.capture.numpy.moves import Numbering
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable, type_of

GENERATORS = (np.random.Generator, np.random.RandomState)


@contextmanager
def _rehearsal(generator: Any) -> Iterator[None]:
    """What is drawn in the block will be drawn again."""
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    yield
    if is_legacy:
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _family(standard: dict[str, float | None], formula: Callable[..., Any]) -> Handler:
    """`formula` makes a sample from the parameters and one that was drawn with their standard
    values.

    A parameter that has none shapes the distribution, and must be passive.
    """
    free = [name for name, value in standard.items() if value is not None]
    tabled = handler_of(Entry(" ".join(f"${name}" for name in (*free, "z")), formula))

    def handler(session: Session, call: Call) -> Any:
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
    session: Session, call: Call, generator: Any, mean: Any, *args: Any, **kwargs: Any
) -> Any:
    if session.touches(args, kwargs):
        raise Unsupported
    with _rehearsal(generator):
        z = call.function(generator, np.zeros(len(mean)), *args, **kwargs)
    return _shifted(session, recast(call, mean, z))


def _picked(session: Session, call: Call, source: Any, pick: Callable[[np.ndarray], Any]) -> Any:
    """`pick` does the call's work on the numbers of the elements."""
    numbering = Numbering(session)
    numbers = numbering.of(source)
    with _rehearsal(call.args[0]):
        positions = pick(numbers)
    result = call.run()
    target, value = (
        source if result is None else result,
        numbering.gather(numbers if positions is None else positions),
    )
    if not is_representable(target):
        return give_up(session, call, result, [value])
    session.assign(target, session.converted(value, type_of(target)))
    return result


@with_parameters
def _reorder(
    session: Session, call: Call, generator: Any, x: Any, *args: Any, **kwargs: Any
) -> Any:
    # Its items stay the objects that they are.
    if call.function.__name__ == "shuffle" and isinstance(x, list):
        return call.run()
    return _picked(
        session, call, x, lambda numbers: call.function(generator, numbers, *args, **kwargs)
    )


@with_parameters
def _choice(session: Session, call: Call, generator: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    """The probabilities only steer the choice."""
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
