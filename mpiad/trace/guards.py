"""Whether a recording can stand for the program at other arguments, as long as its guards hold."""

import math
from collections.abc import Container, Iterable, Sequence

from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.tape import Marker, Node, Value

_OPAQUE = (tape_ops.failing_guard, tape_ops.lost)


def find_frozen(
    nodes: Sequence[Node],
    posts: Container[Node],
    refused: Container[Value],
    outside: Iterable[Value],
) -> list[Node]:
    """The nodes of a linked tape that hold something fixed which changes with the arguments.

    What comes from `mpiad.constant` is passive and yet changes, so this also activates the guards
    on it. It may also go where active data is `refused`, and the tape does not follow it there. The
    same holds for values from `outside`.
    """
    changing = set(outside)
    frozen = []
    for node in nodes:
        function = node.op.function
        is_held_fixed = function is tape_ops.stopped and node.inputs[0].is_active
        changes = is_held_fixed or not changing.isdisjoint(node.inputs)
        if changes:
            changing.update(node.outputs)
            node.is_active |= function is tape_ops.guard
        is_a_passive_post = node in posts and not node.is_active
        leaves = is_a_passive_post or any(value in refused for value in node.outputs)
        if (function in _OPAQUE and (changes or node.is_active)) or (changes and leaves):
            frozen.append(node)
    return frozen


def count_guarded(entries: Sequence[Node | Marker]) -> int:
    """How many elements of masks and indices must stay as they are, on a pruned tape."""
    guarded = (x.inputs[2] for x in entries if type(x) is Node and x.op.function is tape_ops.guard)
    return sum(math.prod(value.type[0]) for value in guarded if value.type[0])


def first_that_matters(frozen: Sequence[Node]) -> Site | None:
    """The line of the first frozen node that the pruned tape depends on.

    A library's result that is only printed, for example, does not matter.
    """
    for node in frozen:
        if node.op.function is not tape_ops.lost or node.outputs[0].last_use >= 0:
            return node.site
    return None
