"""A function that is registered with an adjoint in NumPy and MPI.

It runs unrecorded, and so does the adjoint.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.session import Call, Session, type_of
from mpiad.capture.solvers import nodes
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.unrecorded import Unrecorded, always_active, by_position, is_inexact
from mpiad.errors import Error, located
from mpiad.execute.solvers import Custom
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op

_NEEDS_REVERSE_MODE = (
    "{} is registered with an adjoint, which serves grad and vjp, and not jvp, hvp, adjoint_source"
    " or the verifier.\nRegister a JAX version instead or, if it solves an equation, use"
    " mpiad.implicit."
)
_HIDDEN = (
    "{} can reach active data that is not among its positional arguments, so its adjoint gives no"
    " cotangent for it.\nPass that data as an argument: an array, a float, or a tuple, list or dict"
    " of them."
)
_LEFT_BEHIND = (
    "{} runs unrecorded, and may have written to it or made it. Its adjoint stands only for its"
    " result."
)
_WRONG_COTANGENTS = (
    "The adjoint that is registered for {} must return a tuple with a cotangent for each of the {}"
    " positional\narguments. Each has the structure and the shapes of its argument, or is None if"
    " the result does not depend on it."
)


def call_with_adjoint(adjoint: Callable[..., Any], session: Session, call: Call) -> Any:
    """The result always counts as active, since another rank's active data may have reached it
    unseen.
    """
    call, name, tape = by_position(call), unknown.name_of(call.function), session.tape
    flat = [_flattened(arg) for arg in call.args]
    leaves = [leaf for found, _ in flat for leaf in found]
    operands = [session.operand(leaf) for leaf in leaves if is_inexact(leaf)]
    others = Footprint(
        call.function, *(leaf for leaf in leaves if not is_inexact(leaf)), *call.kwargs.values()
    )
    given = {id(leaf) for leaf in leaves if is_inexact(leaf)}
    hidden = [
        cause for x in others.things if id(x) not in given and (cause := session.shadow.cause(x))
    ]
    run, active = Unrecorded(session, call), always_active()
    results, structure = _flattened(run.result)
    results = [run.separate(leaf, None) if is_inexact(leaf) else leaf for leaf in results]
    run.lose_the_rest([active], _LEFT_BEHIND.format(name))
    if session.is_one_jaxpr or not session.numbers:
        tape.refuse(active, _NEEDS_REVERSE_MODE.format(name))
    if hidden:
        tape.refuse(session.shadow.depend(hidden), _HIDDEN.format(name))
    session.unguardable([active])

    arguments, outputs = (
        _Tree(
            jax.tree.structure(tuple(tree.unflatten([0] * tree.num_leaves) for _, tree in flat)),
            leaves,
        ),
        _Tree(structure, results),
    )
    problem = Error(located(_WRONG_COTANGENTS.format(name, len(flat)), call.site))
    function, kwargs, trees = (
        call.function,
        call.kwargs,
        [(tree, list(map(is_inexact, found))) for found, tree in flat],
    )

    def forward(inputs: list[ndarray]) -> list[ndarray]:
        return [
            np.array(x)
            for x in _flattened(function(*arguments.filled(inputs), **kwargs))[0]
            if is_inexact(x)
        ]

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

    calls, inexact = nodes.calls_of(session), list(filter(is_inexact, results))
    node = tape.add(Op(tape_ops.dependence), [calls.moved, *operands], *map(type_of, inexact))
    for leaf, value in zip(inexact, node.outputs):
        value.is_active = True
        session.assign(leaf, value)
    recorded = list(map(np.array, inexact))
    make = functools.partial(
        Custom, function=forward, adjoint=backward, operands=len(operands), recorded=recorded
    )
    calls.customs.append((node, make))
    return structure.unflatten(results)


class _Tree:
    """A pytree with holes for its inexact numbers and arrays."""

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self._structure = structure
        self._leaves = [
            (True, type(leaf)) if is_inexact(leaf) else (False, leaf) for leaf in leaves
        ]

    def filled(self, arrays: list[ndarray]) -> Any:
        remaining = iter(arrays)

        def like(kind: Any) -> Any:
            return (
                next(remaining).view(kind)
                if issubclass(kind, ndarray)
                else kind(next(remaining)[()])
            )

        return self._structure.unflatten([like(x) if is_hole else x for is_hole, x in self._leaves])


def _flattened(thing: Any) -> tuple[list[Any], Any]:
    try:
        return jax.tree.flatten(thing)
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
        return [thing], jax.tree.structure(0)


def _cotangents(
    returned: Any, trees: list[tuple[Any, list[bool]]], inputs: list[ndarray]
) -> list[ndarray]:
    """One argument's cotangent may come alone."""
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
    return [
        (
            np.zeros_like(x)
            if bar is None
            else np.array(bar if x.dtype.kind == "c" else np.real(bar), x.dtype)
        )
        for bar, x in zip(found, inputs)
    ]
