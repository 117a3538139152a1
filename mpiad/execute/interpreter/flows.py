"""What can be known of a program without running it.

Each analysis gives what its namesake in `transform/analysis` gives for a jaxpr.
"""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import compress

from mpiad import transform
from mpiad.execute.block import Flags
from mpiad.execute.interpreter.code import Code

_ADDRESS = re.compile(" at 0x[0-9a-f]+")


def useful_inputs(code: Code, seeded: Flags) -> Flags:
    useful = {x.slot for x in compress(code.outputs, seeded)}
    for _, operands, result, pull, _, _, message, _, _ in reversed(code.instructions):
        if message and message.sends:
            useful.add(operands[0].slot)
        elif pull and result.slot in useful:
            useful.update([x.slot for x in operands])
    return tuple([x.slot in useful and x.is_inexact for x in code.inputs])


def replication(
    code: Code, inputs: Sequence[transform.Replication], members: tuple[int, ...]
) -> list[transform.Replication]:
    facts = [None, *inputs, *[None] * (len(code.variables) - len(inputs) - 1)]
    for _, operands, result, pull, _, _, message, _, _ in code.instructions:
        if pull or (message and result.is_inexact):
            fact = reduce(transform.shared_by_both, [facts[x.slot] for x in operands])
            if message and message.shared_at:
                group = frozenset(message.comm.members)
                fact = None if group == frozenset(members) else (fact or frozenset()) | {group}
            elif message:
                fact = frozenset()
            facts[result.slot] = fact
    return [facts[x.slot] for x in code.outputs]


def tail(code: Code, results: Sequence[int]) -> transform.Tail:
    reached, found = {code.outputs[number].slot for number in results}, set[str | int]()
    for value, operands, result, _, _, _, message, origin, _ in reversed(code.instructions):
        if result.slot not in reached:
            continue
        if not message:
            found.add(_ADDRESS.sub("", f"{getattr(value, '__name__', '')} {origin}"))
            reached.update([x.slot for x in operands])
        elif message.shared_at:
            found.add(f"{message.shared_at} {sorted(message.comm.members)}")
        else:
            found.add(f"message on rank {message.comm.rank}")
    found.update(repr(value.tolist()) for slot, value in code.constants.items() if slot in reached)
    found.update(number for number, x in enumerate(code.inputs) if x.slot in reached)
    return frozenset(found)
