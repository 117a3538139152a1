"""The operators `|`, `&`, `^`, `~`, `<<` and `>>`.

Floats have none, but a library's class may compute with them.
"""

import operator
from typing import Any

import numpy as np

from mpiad.capture.dispatch import operators
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.numpy import ufuncs
from mpiad.capture.python import integers
from mpiad.capture.session import Call, Session
from mpiad.errors import Site

_PLAIN = ("and", "or", "xor", "lshift", "rshift")
BINARY = {f"{name}_": getattr(operator, f"__{name}__") for name in _PLAIN}
BINARY |= {f"i{name}_": getattr(operator, f"__i{name}__") for name in _PLAIN}
# These compute no float. The containers hand on the very objects that they hold.
_ARRAYS = frozenset({np.ndarray})
_HARMLESS = (int, np.ndarray, np.generic, set, frozenset, dict, type)
_LOGICAL = {
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "invert": np.logical_not,
}


def apply(session: Session, name: str, operands: tuple[Any, ...], site: Site) -> object:
    """Apply the operator with this hook's name. On masks it is recorded as a logical function."""
    real, masks = BINARY.get(name, operator.invert), session.decisions.masks
    if _ARRAYS.issuperset(map(type, operands)) and not (masks.known or session.shadow.has_digits):
        return real(*operands)
    call = Call(real, operands, {}, site)
    name = name.rstrip("_")
    first, *others = operands
    if masks.known:
        are_masks = all(type(x) is np.ndarray and x.dtype == bool for x in operands)
        if are_masks and name in _LOGICAL and any(map(masks.owns, operands)):
            session.tape.site = site
            return ufuncs.apply(session, _LOGICAL[name], operands, call)
        masks.fix(operands)
    is_harmless = isinstance(first, _HARMLESS)
    reflected = "r" + name.removeprefix("i")
    is_users = operators.is_users(first, name) or (
        is_harmless and any(operators.is_users(other, reflected) for other in others)
    )
    are_harmless = is_harmless and all(isinstance(other, _HARMLESS) for other in others)
    if is_users or are_harmless or not session.touches(*operands):
        if session.shadow.has_digits:
            return integers.operate(session, name, call.run, operands, site)
        return call.run()
    # `stream << x` stores x, as an update in place does.
    stores = (others and name.startswith("i")) or (name.endswith("shift") and not is_harmless)
    what = operators.describe(name, *operands)
    return follow(session, call, what, keepers=[first] if stores else [])
