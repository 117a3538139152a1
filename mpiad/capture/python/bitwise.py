"""The operators `|`, `&`, `^`, `~`, `<<` and `>>`.

Floats have none, but a library's class may compute with them.
"""

import operator
from typing import Any

import numpy as np

from mpiad.capture.dispatch import operators, unknown
from mpiad.capture.numpy import ufuncs
from mpiad.capture.python import integers
from mpiad.capture.session import Call, Session
from mpiad.errors import Site

_PLAIN = ("and", "or", "xor", "lshift", "rshift")
BINARY = {f"{name}_": getattr(operator, f"__{name}__") for name in _PLAIN}
BINARY |= {f"i{name}_": getattr(operator, f"__i{name}__") for name in _PLAIN}
# These compute no float. The containers hand on the very objects that they hold.
_HARMLESS = (int, np.ndarray, np.generic, set, frozenset, dict, type)
_LOGICAL = {
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "invert": np.logical_not,
}


def apply(session: Session, name: str, operands: tuple[Any, ...], site: Site) -> Any:
    call = Call(BINARY.get(name, operator.invert), operands, {}, site)
    name, (first, *others) = name.rstrip("_"), operands
    if (masks := session.decisions.masks).known:
        are_masks = all(
            type(operand) is np.ndarray and operand.dtype == bool for operand in operands
        )
        if are_masks and name in _LOGICAL and any(map(masks.owns, operands)):
            session.tape.site = site
            return ufuncs.apply(session, _LOGICAL[name], operands, call)
        masks.fix(operands)
    is_users = operators.is_users(first, name) or (
        isinstance(first, _HARMLESS)
        and any(operators.is_users(other, "r" + name.removeprefix("i")) for other in others)
    )
    if (
        is_users
        or all(isinstance(operand, _HARMLESS) for operand in operands)
        or not session.touches(*operands)
    ):
        return (
            integers.operate(session, name, call.run, operands, site)
            if session.shadow.has_digits
            else call.run()
        )
    what = (
        f"the operator `{name}` on {' and '.join(type(operand).__name__ for operand in operands)}"
    )
    # `stream << x` stores x, as an update in place does.
    stores = (others and name.startswith("i")) or (
        name.endswith("shift") and not isinstance(first, _HARMLESS)
    )
    return unknown.follow(session, call, what, keepers=[first] if stores else [])
