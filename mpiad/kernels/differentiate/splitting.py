"""The dependence test for a loop's adjoint.

If the passes can run in any order, the adjoint runs upward too, which memory serves twice as fast.
A stencil's adjoint adds to several places of one array in each pass, and so does not vectorise.
Each such sum then gets a loop of its own.
"""

from collections import Counter
from collections.abc import Container

from mpiad.kernels.differentiate.flows import Memories
from mpiad.kernels.form import ElementStore, KernelLoop, Kind, Let, Var, sliced, walk, within

_FEWEST_PASSES = 16  # A shorter loop gains nothing from vector instructions.


def is_order_free(loop: KernelLoop, memories: Memories, active: Container[Var]) -> bool:
    """Whether each pass writes elements of its own, and no other pass reads them."""
    if (
        loop.again
        or loop.bounds[2].value != 1
        or any(carry.inner.is_array for carry in loop.carries)
    ):
        return False
    statements, inner = list(walk(loop.body)), set(within([loop]))
    stores = [
        (x.array, *x.indices)
        for x in statements
        if isinstance(x, ElementStore) and x.array in active
    ]
    loads = [tuple(x.operands) for x in statements if isinstance(x, Let) and x.kind is Kind.LOAD]
    written = {memories.of(array) for array, *_ in stores}
    places = [place for place in (*stores, *loads) if memories.of(place[0]) in written]
    if any(place[0] in inner or loop.index not in place for place in places):
        return False
    # Below zero, an index wraps around.
    is_distinct = loop.bounds[0].value is not None and loop.bounds[0].value >= 0
    return not places or (
        is_distinct and len({(x[0], x.index(loop.index)) for x in places}) == len(written)
    )


def crowded_loads(loop: KernelLoop, memories: Memories, active: Container[Var]) -> list[Let]:
    """The loads that get a loop of their own, in a loop whose order is free.

    They share their array with others, at places that follow the index.
    """
    inner, carried = set(within([loop])), {carry.inner for carry in loop.carries}

    def is_regular(let: Let) -> bool:
        reads = set(let.operands)
        places = sliced(loop.body, reads)
        is_computed = all(isinstance(x, Let) and x.rule in ("add", "subtract") for x in places)
        return (
            is_computed
            and loop.index in reads
            and let.operands[0] not in inner
            and carried.isdisjoint(reads)
        )

    loads = [
        x for x in loop.body if isinstance(x, Let) and x.kind is Kind.LOAD and x.result in active
    ]
    written = {memories.of(x.array) for x in walk(loop.body) if isinstance(x, ElementStore)}
    loads = [x for x in loads if is_regular(x) and memories.of(x.operands[0]) not in written]
    counts = Counter(memories.of(x.operands[0]) for x in loads)
    is_short = loop.bounds[1].value is not None and loop.bounds[1].value < _FEWEST_PASSES
    if is_short or any(isinstance(x, KernelLoop) for x in walk(loop.body)):
        return []
    return [x for x in loads if counts[memories.of(x.operands[0])] > 1]
