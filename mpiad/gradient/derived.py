"""The attributes that a dataclass's `__post_init__` computes from its fields.

With `self.dt = 0.1 / self.kappa` there, whoever changes `kappa` makes a new object, and so changes
`dt` too. The derivative for `kappa` has to include that. So `__post_init__` runs again on the
function's copy, as a part of what is differentiated, and `dt` is no variable of its own.

An attribute is *derived* if it is no argument of `__init__`, or `__post_init__` overwrites it
unread, and if a trial on a plain copy gives the value that the caller's object has. One that has
changed since, such as a solver's state, is like any other field. A `__post_init__` that only checks
or converts fields is never run.
"""

import ast
import dataclasses
import functools
import inspect
import pickle
import textwrap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mpiad.gradient import containers
from mpiad.rules import is_differentiable
from mpiad.typing import UserFunction

_ROUNDINGS = 64
_NUDGE = 1 / 1024


def names_in(record: Any) -> frozenset[str] | None:
    """The derived attributes, or None if `__post_init__` is not to run again."""
    kind = type(record)
    if not dataclasses.is_dataclass(kind) or not hasattr(kind, "__post_init__"):
        return None
    held = containers.attributes(record)
    given = {field.name for field in dataclasses.fields(kind) if field.init}
    given -= _overwritten(kind.__post_init__)
    if all(name in given or isinstance(held[name], int | str) for name in held):
        return None
    given &= held.keys()
    before, after = _trial(record, {})
    same = {name for name in held if name in after and _is_same(held[name], after[name])}
    # A `__post_init__` that converts a field's units, say, would do so a second time. At zero that
    # does not show, so the fields that it assigns are also tried at other values.
    if not after or not same >= given:
        return None
    assigned = [name for name in given if after[name] is not before[name]]
    moved = {name: containers.mapped(_nudged, held[name]) for name in assigned}
    if any(moved[name] is not held[name] for name in assigned):
        _, after = _trial(record, moved)
        if not all(name in after and _is_same(moved[name], after[name]) for name in moved):
            return None
    return frozenset(same - given)


def recompute(
    record: Any, names: frozenset[str], followed: Callable[[UserFunction], UserFunction]
) -> None:
    """Run `followed(__post_init__)` on the record, and keep only what it gives these attributes."""
    before = containers.attributes(record)
    followed(type(record).__post_init__)(record)
    for name in before.keys() - names:
        containers.set_attribute(record, name, before[name])


def _trial(record: object, changes: dict[str, object]) -> tuple[dict[str, object], ...]:
    """The attributes of a changed copy before and after `__post_init__`: none if that fails."""
    trial: Any = _copy(record)
    for name, value in changes.items():
        containers.set_attribute(trial, name, _copy(value))
    before = containers.attributes(trial)
    try:
        trial.__post_init__()
    except Exception:  # It needs an InitVar, or cannot run twice.
        return before, {}
    return before, containers.attributes(trial)


def _nudged(thing: Any) -> object:
    is_array = isinstance(thing, np.ndarray | np.generic | jax.Array)
    if isinstance(thing, float | complex) or (is_array and is_differentiable(thing.dtype)):
        return thing + _NUDGE
    return thing


def _copy(thing: object) -> object:
    """A copy of all the containers and NumPy arrays in a thing."""
    if found := containers.opened(thing):
        container, items = found
        return container.holding(map(_copy, items))
    return containers.copied(thing)


def _is_same(old: Any, new: Any) -> bool:
    """Whether two values are equal to within rounding. What cannot be compared counts as equal."""
    if old is new or isinstance(new, jax.core.Tracer):
        return True
    if (first := containers.opened(old)) and (second := containers.opened(new)):
        return first[0].keys == second[0].keys and all(map(_is_same, first[1], second[1]))
    if hasattr(old, "tocsr") and type(old) is type(new):  # Using one changes its private flags.
        old, new = old.tocsr(), new.tocsr()
        return bool(old.shape == new.shape and not (old != new).nnz)
    numeric = int | float | complex | np.generic | np.ndarray | jax.Array
    if isinstance(old, numeric) and isinstance(new, numeric):
        a, b = np.asarray(old), np.asarray(new)
        epsilons = [jax.numpy.finfo(x.dtype).eps for x in (a, b) if is_differentiable(x.dtype)]
        if a.shape != b.shape or not epsilons:
            return np.array_equal(a, b)
        return np.allclose(a, b, _ROUNDINGS * float(max(epsilons)), 0, equal_nan=True)
    try:
        return type(old) is type(new) and pickle.dumps(old) == pickle.dumps(new)
    except Exception:  # A closure, a factorisation or a communicator.
        return True


@functools.lru_cache(maxsize=256)
def _overwritten(method: UserFunction) -> set[str]:
    """The attributes that a method assigns before it has read them."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, TypeError, SyntaxError):
        return set()
    read, overwritten = set[str](), set[str]()
    for statement in getattr(definition, "body", ()):
        attributes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
        read.update(node.attr for node in attributes if isinstance(node.ctx, ast.Load))
        overwritten |= _assigned(statement) - read
    return overwritten


def _assigned(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign(targets):
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            return {part.attr for part in parts if isinstance(part, ast.Attribute)}
        case ast.AnnAssign(ast.Attribute(attr=name)):
            return {name}
        case ast.Expr(ast.Call(ast.Attribute(attr="__setattr__"), [*_, ast.Constant(key), _])):
            return {str(key)}
    return set()
