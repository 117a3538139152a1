"""`match` statements, which compare numbers and read attributes with no operator to hook."""

import jax.numpy as jnp

from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.python import keys
from mpiad.capture.session import Session, fresh
from mpiad.errors import Site
from mpiad.trace.tape import Op

_COMPUTED = (
    "mpiad has no derivative for what this pattern has read.\n"
    "Bind the whole object, and read it in the block."
)


def matched(
    session: Session, subject: object, values: tuple[object, ...], equal: keys.Equal, site: Site
) -> None:
    """Note that a pattern with these values has matched. `equal` is the hook of `==`."""
    numbers = [value for value in values if isinstance(value, int | float | complex)]
    texts = [value for value in values if isinstance(value, lineage.TEXT)]
    for part in lineage.exposed([subject]):
        if type(part) in SCALAR_TYPES:
            for value in filter(lambda value: part == value, numbers):
                equal(part, value)
        elif isinstance(part, lineage.TEXT) and part in texts:
            keys.compared(session, part, texts[texts.index(part)], site)


def bound(session: Session, subject: object, thing: object, attribute: str, site: Site) -> object:
    """What to bind in place of a thing that a pattern has taken from the subject.

    `attribute` is the name by which it was taken, if any.
    """
    if not session.touches(subject):
        return thing
    given = list(reachable([subject]))
    parts = reachable([thing], through_functions=False)
    made = [part for part in filter(newness(given), parts) if not session.shadow.knows(part)]
    if not made:
        return thing
    session.tape.site = site
    if attribute in ("real", "imag") and type(thing) in SCALAR_TYPES:
        owners = [x for x in given if type(x) in SCALAR_TYPES and getattr(x, attribute) == thing]
        if len(owners) == 1:
            op = Op(getattr(jnp, attribute))
            return session.define(fresh(thing), op, [session.operand(owners[0])])
    for part in made:
        session.lose(part, session.causes([subject]), _COMPUTED)
    return thing
