"""The translations of single nodes, for a tape that is unwound."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from mpiad.capture.lower.translation import is_concatenation, is_pointwise, translated
from mpiad.execute.interpreter import NoRule
from mpiad.execute.unwound import Fragment
from mpiad.runtime import backend
from mpiad.tables import Recent
from mpiad.trace.spans import BodyStep
from mpiad.trace.tape import Node, Op

_FRAGMENTS_KEPT = 4096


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
        dtype = node.outputs[0].type[1]
        return joins and dtype.kind in "fc" and {x.type[1] for x in node.inputs} == {dtype}

    def _cached(self, key: Hashable, node: Node) -> Fragment:
        self.dtypes.update([value.type[1] for value in node.outputs])
        return self._kept.get_or_make(key, partial(_translated, node))[0]


def _translated(node: Node) -> tuple[Fragment, Op]:
    count = len(node.inputs)
    step = BodyStep(node.op, node.site, (-1,) * count, tuple([x.type for x in node.outputs]))
    types = [value.type for value in node.inputs]
    code, lacking = translated([step], range(count), range(len(node.outputs)), types)
    if lacking:
        raise NoRule
    active = tuple([value.is_active and value.type[1].kind in "fc" for value in node.inputs])
    return Fragment(code, active), node.op
