"""Posts and waits with no work between them become one native call, which needs no copy of a large
message.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from mpiad import compat, rules
from mpiad.compat import Program, Scan, While
from mpiad.rules import RULES
from mpiad.transform.analysis.dataflow import largest_array
from mpiad.transform.rewriting import Rewriter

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
    for eqn in program.jaxpr.eqns:
        if _name(eqn) in rules.FUSABLE and (in_loop or largest_array(eqn) >= _LEAST_WORK):
            return True
        repeats = in_loop or isinstance(compat.structure(eqn), Scan | While)
        if any(is_worthwhile(inner, repeats) for inner in compat.sub_programs(eqn)):
            return True
    return False


class _Later:
    """A value that exists once the open group has been emitted."""

    value: Any = None


class Fusion(Rewriter):
    """What does not need a group's results moves before it, and what does moves after it."""

    def __init__(self) -> None:
        # The last is the place of a wait's post.
        self._group: list[tuple[JaxprEqn, list[Any], list[_Later], int]] = []
        self._after: list[tuple[JaxprEqn, list[Any], list[_Later]]] = []
        # By the identity of a request, and whether it is negated.
        self._posts: dict[tuple[int, bool], int] = {}
        self._negated: dict[int, tuple[Any, Any]] = {}

    def concrete(self, values: Sequence[Any]) -> list[Any]:
        return [
            value.value if isinstance(value, _Later) and value.value is not None else value
            for value in values
        ]

    def finish(self, results: Sequence[Any]) -> list[Any]:
        self._emit()
        return self.concrete(results)

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        operands = self.concrete(operands)
        if _name(eqn) in rules.FUSABLE:
            return self._join(eqn, operands)
        messages = max((largest_array(call) for call, *_ in self._group), default=0)
        if eqn.effects or (
            eqn.primitive.name not in _MOVES
            and largest_array(eqn) >= max(_LEAST_WORK, 2 * messages)
        ):
            operands = self.finish(operands)
        if any(isinstance(operand, _Later) for operand in operands):
            self._after.append((eqn, operands, [_Later() for _ in eqn.outvars]))
            return list(self._after[-1][2])
        results = compat.bind(eqn, operands)
        if eqn.primitive.name == "neg":
            self._negated[id(results[0])] = results[0], operands[0]
        return results

    def _join(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        is_wait, post = _name(eqn).startswith("wait"), -1
        if is_wait:
            request = operands[1]
            negated = self._negated.get(id(request))
            post = self._posts.pop((id(negated[1]), True) if negated else (id(request), False), -1)
        if any(
            isinstance(x, _Later)
            for position, x in enumerate(operands)
            if post < 0 or position != 1
        ):
            operands, post = self.finish(operands), -1
        results = [_Later() for _ in eqn.outvars]
        if not is_wait:
            # An adjoint request is the negative of the one that it reverses.
            self._posts[id(results[0]), False] = self._posts[id(operands[-1]), True] = len(
                self._group
            )
        self._group.append((eqn, operands, results, post))
        return list(results)

    def _emit(self) -> None:
        group, after, self._group, self._after, self._posts = self._group, self._after, [], [], {}
        if group:
            calls = [
                (
                    eqn,
                    [*operands[:1], rules.integer(0), *operands[2:]] if post >= 0 else operands,
                    post,
                )
                for eqn, operands, _, post in group
            ]
            with compat.origin(group[0][0]):
                results = rules.fused(calls) if len(calls) > 1 else compat.bind(*calls[0][:2])
            for later, result in zip(
                (later for _, _, laters, _ in group for later in laters), results
            ):
                later.value = result
        for eqn, operands, laters in after:
            with compat.origin(eqn):
                for later, result in zip(laters, compat.bind(eqn, self.concrete(operands))):
                    later.value = result


def _name(eqn: JaxprEqn) -> str:
    return RULES[eqn.primitive].name if eqn.primitive in RULES else ""
