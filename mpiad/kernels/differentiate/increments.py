"""Finding `a[i] += x`, whose adjoint reads the element's cotangent and leaves it as it is."""

from collections import Counter

from mpiad.kernels.differentiate.flows import Memories
from mpiad.kernels.form import (
    ElementStore,
    KernelFunction,
    Kind,
    Let,
    Var,
    blocks_in,
    moves_of,
    walk,
)


def increments(function: KernelFunction, memories: Memories) -> set[Var]:
    """The sums and differences that do nothing but replace their first operand in its array."""
    statements, found = list(walk(function.body)), set[Var]()
    uses = Counter(x for statement in statements for x in getattr(statement, "operands", ()))
    uses.update(function.results)
    uses.update(source for statement in statements for _, source in moves_of(statement))
    inner_blocks = [inner for statement in statements for inner in blocks_in(statement)]
    for block in (function.body, *inner_blocks):
        sums: dict[Var, Var] = {}  # The first operand of each that has a single use.
        # By memory: the loaded values that no write has followed, with their places.
        loads: dict[Var, dict[Var, list[Var]]] = {}
        for statement in block:
            match statement:
                case Let(result, Kind.LOAD, _, operands):
                    loads.setdefault(memories.of(operands[0]), {})[result] = list(operands)
                case Let(result, Kind.NUMBER, _, [first, _], _, "add" | "subtract") if (
                    uses[result] == 1
                ):
                    sums[result] = first
                case ElementStore(array, indices, value) if value in sums:
                    if loads.get(memories.of(array), {}).get(sums[value]) == [array, *indices]:
                        found.add(value)
            for store in walk([statement]):
                if isinstance(store, ElementStore):
                    loads.pop(memories.of(store.array), None)
    return found
