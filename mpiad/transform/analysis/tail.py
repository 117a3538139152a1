"""A result's tail: what a rank does to shared values on the way to that result.

Ranks that return equal numbers may still compute different functions: at zero weights, every rank's
logistic loss is log 2, whatever its data. If their tails agree, they do not.
"""

import hashlib
import operator
import uuid
from collections.abc import Sequence
from functools import cached_property

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from mpiad.compat import Program
from mpiad.rules import RULES, is_key
from mpiad.transform.analysis.dataflow import Flow, shares_result
from mpiad.typing import Array

# The operations and constants in a tail, as text, and the program's inputs in it, by position.
Tail = frozenset[str | int]


class _Ingredients(Flow[Tail]):
    def follows(self, variable: Var) -> bool:
        return True

    def constant(self, value: Array) -> Tail:
        return frozenset({_digest(value)})

    def customised(self, fact: Tail) -> Tail:
        # Its rule need not pass a cotangent on to the other ranks, as when an allreduce is given
        # the identity.
        return fact | {self._own_rule}

    @cached_property
    def _own_rule(self) -> str:
        """A mark that no other rank has. It is fixed, or a loop's facts would never settle."""
        return f"custom rule {uuid.uuid4()}"

    def repeated(self, eqn: JaxprEqn, fact: Tail, operands: list[Tail]) -> Tail:
        return self.computed(eqn, fact.union(*operands))

    def computed(self, eqn: JaxprEqn, operands: Tail) -> Tail:
        # Integers that arrive may differ from rank to rank.
        rank = eqn.params["comm"].rank if eqn.primitive in RULES else ""
        return operands | {f"{eqn.primitive}{eqn.params}{rank}"}


def tails(program: Program) -> list[Tail]:
    """The tail of each output."""

    def communicated(eqn: JaxprEqn, operands: Tail) -> Tail:
        if not shares_result(eqn):
            return frozenset({f"message on rank {eqn.params['comm'].rank}"})
        return frozenset({f"{eqn.params['site']} {sorted(eqn.params['comm'].members)}"})

    inputs: list[Tail] = [frozenset({position}) for position in range(len(program.in_avals))]
    return _Ingredients(frozenset(), operator.or_, communicated).outputs(program, inputs)


def describe(found: Tail, inputs: Sequence[Array], arguments: int) -> frozenset[str]:
    """The tail with the values of its inputs.

    The constants follow the `arguments`, and their positions do not count.

    An argument's value counts because it may enter without its derivative, as labels do, and differ
    by rank.
    """

    def text(item: str | int) -> str:
        if isinstance(item, str):
            return item
        return f"{item if item < arguments else ''} {_digest(inputs[item])}"

    return frozenset(map(text, found))


def _digest(value: Array) -> str:
    if is_key(value):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes(), digest_size=16).hexdigest()
