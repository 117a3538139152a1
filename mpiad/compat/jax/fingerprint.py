"""A key under which to keep what was compiled from a jaxpr."""

from collections.abc import Hashable

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from mpiad.compat.jax.control_flow import sub_programs, traced_rules
from mpiad.compat.jax.programs import Program, closed

# The order of `mpiad.hvp`. A rule calls its own function, so rules within rules have no end.
_HIGHEST_ORDER = 2


class _Identity:
    """A key that is equal only for the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(program: Program, order: int | None = _HIGHEST_ORDER) -> Hashable:
    """A key that is equal only for programs which compute the same.

    Their derivatives are the same too, up to this `order`. With None, custom rules count by their
    identity. Where equality is in doubt, as with callbacks, the keys differ.
    """
    jaxpr = program.jaxpr
    numbers: dict[Var, int] = {}

    def key(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(key, (*jaxpr.constvars, *jaxpr.invars)))
    body = tuple(
        (eqn.primitive, tuple(map(key, (*eqn.invars, *eqn.outvars))), _parameters(eqn, order))
        for eqn in jaxpr.eqns
    )
    return tuple(map(_Identity, program.consts)), inputs, body, tuple(map(key, jaxpr.outvars))


def _parameters(eqn: JaxprEqn, order: int | None) -> Hashable:
    """The key for an equation's parameters.

    Outside `jax.jit`, each trace wraps the rules of a function such as `jax.nn.relu` anew, so those
    are traced and compared.
    """
    if eqn.primitive.name == "jit":
        order = None
    if order is not None and (rules := traced_rules(eqn)) and not rules.consts:
        (body,) = sub_programs(eqn)
        return fingerprint(body, order), fingerprint(rules, order - 1) if order else None
    return _parameter(tuple(eqn.params.items()), order)


def _parameter(value: object, order: int | None) -> Hashable:
    if isinstance(value, Jaxpr | Program):
        return fingerprint(closed(value), order)
    if type(value) is tuple:
        return tuple(_parameter(item, order) for item in value)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value
