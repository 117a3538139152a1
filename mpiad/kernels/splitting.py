"""The dependence test for an innermost loop's adjoint.

A stencil reads several neighbours, so its adjoint adds to several places of one array in each pass, and does not
vectorise. If the passes can run in any order, each of those sums gets a loop of its own, which does.
"""

from collections import Counter
from collections.abc import Container, Sequence

from mpiad.kernels.flows import Memories
from mpiad.kernels.form import Kind, Let, Loop, Store, Var, results_of, sliced, walk


def is_order_free(loop: Loop, memories: Memories, active: Container[Var]) -> bool:
    """Whether each pass writes elements of its own, and no other pass reads them."""
    statements = list(walk(loop.body))
    if loop.again or loop.bounds[2].value != 1 or any(isinstance(x, Loop) for x in statements):
        return False
    if any(carry.inner.is_array for carry in loop.carries):
        return False
    stores = [(x.array, *x.indices) for x in statements if isinstance(x, Store) and x.array in active]
    loads = [tuple(x.operands) for x in statements if isinstance(x, Let) and x.kind is Kind.LOAD]
    written, inner = {memories.of(array) for array, *_ in stores}, _inner(loop)
    places = {place for place in (*stores, *loads) if memories.of(place[0]) in written}
    # A range from below zero could reach an element twice.
    is_own = all(array not in inner and _is_own(loop, indices) for array, *indices in places)
    return not places or (len(places) == len(written) and is_own and (loop.bounds[0].value or 0) >= 0)


def _inner(loop: Loop) -> set[Var]:
    defined = (x for statement in walk(loop.body) for x in results_of(statement))
    return {loop.index, *(carry.inner for carry in loop.carries), *defined}


def _is_own(loop: Loop, indices: Sequence[Var]) -> bool:
    return loop.index in indices and loop.bounds[0].value is not None


def crowded_loads(loop: Loop, memories: Memories, active: Container[Var]) -> list[Let]:
    """For a loop whose order is free: the loads that share their array with others, at places that follow the index."""
    inner, carried = _inner(loop), {carry.inner for carry in loop.carries}

    def is_regular(let: Let) -> bool:
        places = sliced(loop.body, reads := set(let.operands))
        is_computed = all(isinstance(x, Let) and x.rule in ("add", "subtract") for x in places)
        return is_computed and loop.index in reads and let.operands[0] not in inner and carried.isdisjoint(reads)

    loads = [x for x in loop.body if isinstance(x, Let) and x.kind is Kind.LOAD and x.result in active]
    written = {memories.of(x.array) for x in walk(loop.body) if isinstance(x, Store)}
    loads = [x for x in loads if is_regular(x) and memories.of(x.operands[0]) not in written]
    counts = Counter(memories.of(x.operands[0]) for x in loads)
    is_short = loop.bounds[1].value is not None and loop.bounds[1].value < 16
    return [x for x in loads if counts[memories.of(x.operands[0])] > 1 and not is_short]
