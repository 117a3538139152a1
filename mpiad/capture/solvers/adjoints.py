"""Calls of a function that is registered with an adjoint in NumPy and MPI.

The function runs unrecorded, and so does the adjoint. The call is one node, whose operands are the
floats and inexact arrays among its positional arguments.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy import ndarray

from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.session import Call, Session, type_of
from mpiad.capture.solvers import nodes
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.unrecorded import Unrecorded, always_active, by_position, is_inexact
from mpiad.errors import Error, located
from mpiad.execute.solvers import Custom
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op
from mpiad.typing import PyTree, UserFunction

_NEEDS_REVERSE_MODE = (
    "{} is registered with an adjoint, which serves grad and vjp, and not jvp, hvp, "
    "adjoint_source or the verifier.\n"
    "Register a JAX version instead or, if it solves an equation, use mpiad.implicit."
)
_HIDDEN = (
    "{} can reach active data that is not among its positional arguments, "
    "so its adjoint gives no cotangent for it.\n"
    "Pass that data as an argument: an array, a float, or a tuple, list or dict of them."
)
_LEFT_BEHIND = (
    "{} runs unrecorded, and may have written to it or made it. "
    "Its adjoint stands only for its result."
)
_WRONG_COTANGENTS = (
    "The adjoint that is registered for {} must return a tuple with a cotangent for each of the "
    "{} positional\n"
    "arguments. Each has the structure and the shapes of its argument, "
    "or is None if the result does not depend on it."
)


def call_with_adjoint(adjoint: UserFunction, session: Session, call: Call) -> object:
    """The handler of such a function, once `adjoint` is bound.

    The result always counts as active, since another rank's active data may have reached it unseen.
    """
    call, name, tape = by_position(call), name_of(call.function), session.tape
    flat = [_flattened(arg) for arg in call.args]
    leaves = [leaf for found, _ in flat for leaf in found]
    operands = [session.operand(leaf) for leaf in leaves if is_inexact(leaf)]
    passed_on = [leaf for leaf in leaves if not is_inexact(leaf)]
    others = Footprint(call.function, *passed_on, *call.kwargs.values())
    given = {id(leaf) for leaf in leaves if is_inexact(leaf)}
    causes = (session.shadow.cause(thing) for thing in others.things if id(thing) not in given)
    hidden = list(filter(None, causes))
    run = Unrecorded(session, call)
    active = always_active()
    results, structure = _flattened(run.result)
    results = [run.separate(leaf, None) if is_inexact(leaf) else leaf for leaf in results]
    run.lose_the_rest([active], _LEFT_BEHIND.format(name))
    if session.is_one_jaxpr or not session.numbers:
        tape.refuse(active, _NEEDS_REVERSE_MODE.format(name))
    if hidden:
        tape.refuse(session.shadow.depend(hidden), _HIDDEN.format(name))
    session.unguardable([active])

    skeleton = tuple(tree.unflatten([0] * tree.num_leaves) for _, tree in flat)
    arguments = _ResultTemplate(jax.tree.structure(skeleton), leaves)
    outputs = _ResultTemplate(structure, results)
    problem = Error(located(_WRONG_COTANGENTS.format(name, len(flat)), call.site))
    function = call.function
    kwargs = call.kwargs
    trees = [(tree, list(map(is_inexact, found))) for found, tree in flat]

    def forward(inputs: list[ndarray]) -> list[ndarray]:
        found, _ = _flattened(function(*arguments.filled(inputs), **kwargs))
        return [np.array(leaf) for leaf in found if is_inexact(leaf)]

    def backward(
        bars: list[ndarray], values: list[ndarray], inputs: list[ndarray]
    ) -> list[ndarray] | Error:
        returned = adjoint(
            outputs.filled(bars), outputs.filled(values), *arguments.filled(inputs), **kwargs
        )
        try:
            return _cotangents(returned, trees, inputs)
        except (TypeError, ValueError):
            return problem

    calls = nodes.calls_of(session)
    inexact = list(filter(is_inexact, results))
    node = tape.add(Op(tape_ops.dependence), [calls.moved, *operands], *map(type_of, inexact))
    for leaf, value in zip(inexact, node.outputs):
        value.is_active = True
        session.assign(leaf, value)
    recorded = list(map(np.array, inexact))
    make = functools.partial(
        Custom,
        function=forward,
        adjoint=backward,
        operands=len(operands),
        recorded=recorded,
        site=call.site,
    )
    calls.customs.append((node, make))
    return structure.unflatten(results)


class _ResultTemplate:
    """A pytree with holes for its inexact numbers and arrays."""

    def __init__(self, structure: PyTreeDef, leaves: list[Any]) -> None:
        self._structure = structure
        self._leaves = [
            (True, type(leaf)) if is_inexact(leaf) else (False, leaf) for leaf in leaves
        ]

    def filled(self, arrays: list[ndarray]) -> PyTree:
        remaining = iter(arrays)

        def like(kind: Any) -> object:
            if issubclass(kind, ndarray):
                return next(remaining).view(kind)
            return kind(next(remaining)[()])

        return self._structure.unflatten([like(x) if is_hole else x for is_hole, x in self._leaves])


def _like(bar: ndarray | None, x: ndarray) -> ndarray:
    """A cotangent with the dtype of `x`. None stands for zero."""
    if bar is None:
        return np.zeros_like(x)
    return np.array(bar if x.dtype.kind == "c" else np.real(bar), x.dtype)


def _flattened(thing: object) -> tuple[list[Any], PyTreeDef]:
    try:
        return jax.tree.flatten(thing)
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
        return [thing], jax.tree.structure(0)


def _cotangents(
    returned: PyTree, trees: list[tuple[PyTreeDef, list[bool]]], inputs: list[ndarray]
) -> list[ndarray]:
    """The cotangent of each input, from what the user's adjoint has returned.

    `trees` has each argument's structure, and which of its leaves are inputs. The cotangent of a
    single argument may come alone. Raises TypeError or ValueError if the result does not fit.
    """
    if len(trees) == 1 and not (type(returned) is tuple and len(returned) == 1):
        returned = (returned,)
    if type(returned) not in (tuple, list):
        raise TypeError
    found = []
    for given, (tree, flags) in zip(returned, trees, strict=True):
        leaves = [None] * len(flags) if given is None else tree.flatten_up_to(given)
        found += [leaf for leaf, flag in zip(leaves, flags) if flag]
    if any(bar is not None and np.shape(bar) != x.shape for bar, x in zip(found, inputs)):
        raise ValueError
    return list(map(_like, found, inputs))
