"""What a rank does to shared values on the way to its result.

Ranks that return equal numbers may still compute different functions: at zero weights, every rank's
logistic loss is log 2, whatever its data. If their tails agree, they do not.
"""

import hashlib
import operator
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from mpiad.compat import Program
from mpiad.rules import RULES, is_key
from mpiad.transform.analysis.dataflow import Flow, shares_result

# The operations and constants in a tail, as text, and the program's inputs in it, by position.
Tail = frozenset[str | int]


class _Ingredients(Flow[Tail]):
    def follows(self, variable: Any) -> bool:
        return True

    def constant(self, value: Any) -> Tail:
        return frozenset({_digest(value)})

    def customised(self, fact: Tail) -> Tail:
        # Its rule need not pass a cotangent on to the other ranks, as when an allreduce is given
        # the identity.
        return fact | {self._own_rule}

    @cached_property
    def _own_rule(self) -> str:
        """Unlike any other rank's, but the same in each iteration, or a loop's facts would never
        settle.
        """
        return f"custom rule {uuid.uuid4()}"

    def repeated(self, eqn: JaxprEqn, fact: Tail, operands: list[Tail]) -> Tail:
        return self.computed(eqn, fact.union(*operands))

    def computed(self, eqn: JaxprEqn, operands: Tail) -> Tail:
        # Integers that arrive may differ from rank to rank.
        return operands | {
            f"{eqn.primitive}{eqn.params}{eqn.params['comm'].rank if eqn.primitive in RULES else ''}"
        }


def tails(program: Program) -> list[Tail]:
    """That of each output."""

    def communicated(eqn: JaxprEqn, operands: Tail) -> Tail:
        if not shares_result(eqn):
            return frozenset({f"message on rank {eqn.params['comm'].rank}"})
        return frozenset({f"{eqn.params['site']} {sorted(eqn.params['comm'].members)}"})

    inputs: list[Tail] = [frozenset({position}) for position in range(len(program.in_avals))]
    return _Ingredients(frozenset(), operator.or_, communicated).outputs(program, inputs)


def describe(found: Tail, inputs: Sequence[Any], arguments: int) -> frozenset[str]:
    """The tail with the values of its inputs.

    The constants follow the `arguments`, and their positions do not count.

    An argument's value counts because it may enter without its derivative, as labels do, and differ
    by rank.
    """
    return frozenset(
        (
            f"{item if item < arguments else ''} {_digest(inputs[item])}"
            if isinstance(item, int)
            else item
        )
        for item in found
    )


def _digest(value: Any) -> str:
    if is_key(value):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes(), digest_size=16).hexdigest()
