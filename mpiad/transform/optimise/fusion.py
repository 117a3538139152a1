"""Joining posts and waits that have no work between them into one native call.

A request that ends within the call needs no copy of a large message.

The pass collects fusable calls in a *batch*, and returns placeholders for their results. Small work
that needs none of those moves before the batch, and small work that does moves after it. Any other
effect, large work, or a call that needs a placeholder's value ends the batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from mpiad import compat, rules
from mpiad.compat import Program, Scan, While
from mpiad.mpi_table import FUSABLE
from mpiad.rules import RULES
from mpiad.transform.analysis.dataflow import largest_array
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array

# These only pick or place a message's elements.
_MOVES = {
    "broadcast_in_dim",
    "dynamic_slice",
    "dynamic_update_slice",
    "reshape",
    "slice",
    "squeeze",
}
_LEAST_WORK = 2048  # Elements.


def is_worthwhile(program: Program, in_loop: bool = False) -> bool:
    """Whether the program has a fusable call that is in a loop or has a large message."""
    for eqn in program.jaxpr.eqns:
        if _name(eqn) in FUSABLE and (in_loop or largest_array(eqn) >= _LEAST_WORK):
            return True
        repeats = in_loop or isinstance(compat.structure(eqn), Scan | While)
        if any(is_worthwhile(inner, repeats) for inner in compat.sub_programs(eqn)):
            return True
    return False


class _Later:
    """A value that exists once the open batch has been emitted."""

    value: Array | None = None


class _Joined(NamedTuple):
    """A call in the open batch."""

    eqn: JaxprEqn
    operands: list[Any]
    results: list[_Later]
    post: int  # For a wait whose post is in the batch, the place of that. Otherwise -1.


class Fusion(Rewriter):
    """The pass. Its values are arrays, or `_Later`s while a batch is open."""

    def __init__(self) -> None:
        self._batch: list[_Joined] = []
        self._after: list[tuple[JaxprEqn, list[Any], list[_Later]]] = []  # Work that has to wait.
        # The places of the batch's posts, by the identity of a request and whether it is negated.
        self._posts: dict[tuple[int, bool], int] = {}
        self._negated: dict[int, tuple[Array, Array]] = {}  # By identity: -x, and x.

    def concrete(self, values: Sequence[Any]) -> list[Any]:
        return [
            value.value if isinstance(value, _Later) and value.value is not None else value
            for value in values
        ]

    def finish(self, results: Sequence[Any]) -> list[Array]:
        self._emit()
        return self.concrete(results)

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        operands = self.concrete(operands)
        if _name(eqn) in FUSABLE:
            return self._join(eqn, operands)
        messages = max((largest_array(call.eqn) for call in self._batch), default=0)
        is_a_move = eqn.primitive.name in _MOVES
        if eqn.effects or (not is_a_move and largest_array(eqn) >= max(_LEAST_WORK, 2 * messages)):
            operands = self.finish(operands)
        if any(isinstance(operand, _Later) for operand in operands):
            self._after.append((eqn, operands, [_Later() for _ in eqn.outvars]))
            return list(self._after[-1][2])
        results = compat.bind(eqn, operands)
        if eqn.primitive.name == "neg":
            self._negated[id(results[0])] = results[0], operands[0]
        return results

    def _join(self, eqn: JaxprEqn, operands: list[Any]) -> list[_Later]:
        is_wait = _name(eqn).startswith("wait")
        post = -1
        if is_wait:
            request = operands[1]
            negated = self._negated.get(id(request))
            post = self._posts.pop((id(negated[1]), True) if negated else (id(request), False), -1)
        needed = operands if post < 0 else [operands[0], *operands[2:]]
        if any(isinstance(x, _Later) for x in needed):
            operands = self.finish(operands)
            post = -1
        results = [_Later() for _ in eqn.outvars]
        if not is_wait:
            # An adjoint request is the negative of the one that it reverses.
            place = len(self._batch)
            self._posts[id(results[0]), False] = self._posts[id(operands[-1]), True] = place
        self._batch.append(_Joined(eqn, operands, results, post))
        return list(results)

    def _emit(self) -> None:
        batch, after = self._batch, self._after
        self._batch, self._after, self._posts = [], [], {}
        if batch:
            calls = []
            for eqn, operands, _, post in batch:
                if post >= 0:  # The native call finds the request at that place.
                    operands = [operands[0], rules.integer(0), *operands[2:]]
                calls.append((eqn, operands, post))
            with compat.origin(batch[0].eqn):
                results = rules.fused(calls) if len(calls) > 1 else compat.bind(*calls[0][:2])
            for later, result in zip([later for call in batch for later in call.results], results):
                later.value = result
        for eqn, operands, laters in after:
            with compat.origin(eqn):
                for later, result in zip(laters, compat.bind(eqn, self.concrete(operands))):
                    later.value = result


def _name(eqn: JaxprEqn) -> str:
    return RULES[eqn.primitive].name if eqn.primitive in RULES else ""
