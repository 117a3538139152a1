"""Runs of nodes with their values numbered away, so that two runs can be compared.

A *span* is a run of nodes, and its *body* is what it does. Iterations with equal bodies can share
one block, or one loop.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from mpiad.errors import Site
from mpiad.tables import Recent
from mpiad.trace import tape_ops
from mpiad.trace.call_stacks import SiteInCall
from mpiad.trace.tape import Node, Op, Type, Value
from mpiad.trace.tape_ops import StackedRow
from mpiad.typing import Array

_INPUT = -1
_OP, _SITE, _INPUTS, _OUTPUTS, _TYPE = map(attrgetter, ("op", "site", "inputs", "outputs", "type"))
_join = itertools.chain.from_iterable
# The sites that were staged last, by their scopes, which have no room for a path.
_sites = Recent[str, Site](most=1 << 16)


def _scope(site: Site) -> str:
    scope = f"{site}:{site.variable}"
    if isinstance(site, SiteInCall):
        scope += f":{site.serial}"
    _sites[scope] = site
    return scope


def site_of(eqn: JaxprEqn) -> Site | None:
    """The user's line behind an equation of a recorded program."""
    return _sites.get(str(eqn.source_info.name_stack).partition("/")[0])


class BodyStep(NamedTuple):
    """A node of a body."""

    op: Op
    site: Site
    # For each operand, an earlier result of the body, or `_INPUT` for its next input.
    sources: tuple[int, ...]
    types: tuple[Type, ...]


class Body:
    """What a span does.

    Every use of an outside value is an input of its own, so coincidences do not show.
    """

    __slots__ = ("_hash", "inputs", "steps")

    def __init__(self, steps: tuple[BodyStep, ...], inputs: tuple[Hashable, ...]) -> None:
        # JAX's elementwise functions are slow to hash, and the sites tell them apart well enough.
        hashed = [step[1:] if step[0].function is tape_ops.elementwise else step for step in steps]
        self.steps, self.inputs, self._hash = steps, inputs, hash((inputs, *hashed))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Body) and (self.steps, self.inputs) == (other.steps, other.inputs)
        )

    def stage(self, inputs: Sequence[Array | StackedRow]) -> list[Any]:
        """Apply the steps to JAX values, and return the results of all.

        Each equation carries the user's line and variable.
        """
        remaining, results = iter(inputs), list[Any]()
        for op, site, sources, types in self.steps:
            operands = [
                next(remaining) if source == _INPUT else results[source] for source in sources
            ]
            with jax.named_scope(_scope(site)):
                if op.function is not tape_ops.stack:
                    operands = list(map(tape_ops.concrete, operands))
                made = op.function(*operands, **dict(op.params))
                found = made if isinstance(made, list) else [made]
                for result, (shape, dtype) in zip(found, types, strict=True):
                    if not isinstance(result, StackedRow):
                        assert result.shape == shape, (
                            f"{site}: staged as {result.shape}, but {shape} in the real run"
                        )
                        result = tape_ops.cast(result, dtype)
                    results.append(result)
        return results


class Span(NamedTuple):
    nodes: list[Node]
    body: Body
    inputs: list[Value]
    results: list[Value]


def make_span(nodes: list[Node], known: dict[Hashable, Body]) -> Span:
    """The span of some nodes. Equal bodies are one object.

    `known` has each body under itself, and the latest body of each *outline* under that. An outline
    is all of a body but its operations, column by column, so a run that was seen before makes no
    steps.
    """
    taken = list(map(_INPUTS, nodes))
    made = list(map(_OUTPUTS, nodes))
    ops = list(map(_OP, nodes))
    operands, results = list(_join(taken)), list(_join(made))
    numbers = dict(zip(results, itertools.count()))
    inputs = list(itertools.filterfalse(numbers.__contains__, operands))
    sites = tuple(map(_SITE, nodes))
    counts = tuple(map(len, taken))
    sources = tuple(map(numbers.get, operands, itertools.repeat(_INPUT)))
    lengths = tuple(map(len, made))
    types = tuple(map(_TYPE, results))
    kinds = tuple([(value.type, value.data is None, value.loss) for value in inputs])
    outline = sites, counts, sources, lengths, types, kinds
    if (body := known.get(outline)) is None or ops != list(map(_OP, body.steps)):
        rows = zip(ops, sites, _divided(sources, counts), _divided(types, lengths))
        body = Body(tuple(map(tuple.__new__, itertools.repeat(BodyStep), rows)), kinds)
        body = known[outline] = known.setdefault(body, body)
    return Span(nodes, body, inputs, results)


def _divided(items: tuple[object, ...], lengths: Sequence[int]) -> Iterator[tuple[object, ...]]:
    ends = list(itertools.accumulate(lengths))
    return map(items.__getitem__, map(slice, [0, *ends], ends))
