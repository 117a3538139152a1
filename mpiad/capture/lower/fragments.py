"""The translations of single nodes, for a tape that is unwound.

A flat stretch, or a library function that the interpreter has no rule for, runs as a block instead.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from mpiad.capture.lower import cutting
from mpiad.capture.lower.translation import (
    can_be_compiled_alone,
    is_concatenation,
    is_pointwise,
    translated,
)
from mpiad.execute import Block
from mpiad.execute.interpreter import NoRule
from mpiad.execute.unwound import BlockCall, Fragment
from mpiad.runtime import backend
from mpiad.tables import Recent
from mpiad.trace.spans import BodyStep
from mpiad.trace.stretches import stretch_of
from mpiad.trace.tape import Node, Op, Type, Value

_FRAGMENTS_KEPT = 4096
_ELEMENTS_AN_OPERATION = 64  # Copying so many takes less time than recording it did.


class _Kept(Recent[Hashable, tuple[Fragment, Op]]):
    """The fragments of one back end. Each keeps alive its operation, whose id is in keys."""

    def __init__(self) -> None:
        super().__init__(_FRAGMENTS_KEPT)


class Fragments:
    """The fragments of one tape's nodes. A pointwise operation's serves arrays of any size."""

    def __init__(self) -> None:
        self.dtypes: set[np.dtype] = set()  # Those that the fragments compute in.
        self._kept = backend.current.kept(_Kept)
        self._pointwise: dict[Hashable, Fragment] = {}
        # By the identities of operations, which are slow to hash.
        self._is_pointwise: dict[int, bool] = {}
        self._is_concatenation: dict[int, bool] = {}

    def of(self, node: Node) -> Fragment:
        """The node's fragment. Raises `NoRule` if the interpreter cannot do it."""
        op = id(node.op)
        if (fits_any_size := self._is_pointwise.get(op)) is None:
            fits_any_size = self._is_pointwise[op] = is_pointwise(node.op)
        if not fits_any_size:
            kinds = [(value.type, value.is_active) for value in node.inputs]
            return self._cached((node.op, *kinds, *[value.type for value in node.outputs]), node)
        shape, dtype = node.outputs[0].type
        key: tuple[object, ...] = op, dtype
        for value in node.inputs:
            own, dtype = value.type
            key += own == shape or own, dtype, value.is_active
        if (fragment := self._pointwise.get(key)) is None:
            fragment = self._pointwise[key] = self._cached(key, node)
        return fragment

    def only_joins(self, node: Node) -> bool:
        """Whether the node joins inexact arrays of one dtype along their first axis."""
        if (joins := self._is_concatenation.get(id(node.op))) is None:
            joins = self._is_concatenation[id(node.op)] = is_concatenation(node.op)
        if not joins:
            return False
        shape, dtype = node.outputs[0].type
        rows = {(len(x.type[0]), x.type[0][1:], x.type[1]) for x in node.inputs}
        # Any other axis would have grown, unless it were empty.
        return (
            dtype.kind in "fc" and rows == {(len(shape), shape[1:], dtype)} and 0 not in shape[1:]
        )

    def block_call(self, node: Node) -> BlockCall:
        """What runs a node that has no fragment. Raises `NoRule` if only a chain of blocks can."""
        make: Callable[[], Block]
        if stretch := stretch_of(node):
            # A chain would work in place, where this copies the arrays.
            elements = sum([math.prod(value.type[0]) for value in node.inputs])
            if elements > _ELEMENTS_AN_OPERATION * len(stretch.code):
                raise NoRule
            make = stretch.block
        elif can_be_compiled_alone(node.op):
            make = partial(cutting.compiled_alone, _step(node), _types(node.inputs))
        else:
            raise NoRule
        self.dtypes.update([dtype for _, dtype in _types([*node.inputs, *node.outputs])])
        return BlockCall(make, _active(node), [value.type[1] for value in node.outputs])

    def _cached(self, key: Hashable, node: Node) -> Fragment:
        self.dtypes.update([value.type[1] for value in node.outputs])
        return self._kept.get_or_make(key, partial(_translated, node))[0]


def _translated(node: Node) -> tuple[Fragment, Op]:
    sources, results = range(len(node.inputs)), range(len(node.outputs))
    code, lacking = translated([_step(node)], sources, results, _types(node.inputs))
    if lacking:
        raise NoRule
    return Fragment(code, _active(node)), node.op


def _step(node: Node) -> BodyStep:
    return BodyStep(node.op, node.site, (-1,) * len(node.inputs), _types(node.outputs))


def _types(values: Sequence[Value]) -> tuple[Type, ...]:
    return tuple([value.type for value in values])


def _active(node: Node) -> tuple[bool, ...]:
    return tuple([value.is_active and value.type[1].kind in "fc" for value in node.inputs])
