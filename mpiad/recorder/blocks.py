"""Runs of nodes with their values numbered away, so that two runs can be compared, and how to stage one."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from mpiad.errors import Site
from mpiad.recorder import operations
from mpiad.recorder.operations import Row
from mpiad.recorder.tape import Node, Op, Type, Value

_INPUT = -1
_sites: dict[str, Site] = {}  # By their scopes, which have no room for a path.


def _scope(site: Site) -> str:
    _sites[scope := f"{site}:{site.variable}"] = site
    return scope


def site_of(eqn: JaxprEqn) -> Site | None:
    """The user's line behind an equation of a recorded program."""
    return _sites.get(str(eqn.source_info.name_stack).partition("/")[0])


class Step(NamedTuple):
    op: Op
    site: Site
    sources: tuple[int, ...]  # For each operand, an earlier result of the body, or `_INPUT` for its next input.
    types: tuple[Type, ...]


class Body:
    """What a block does. Every use of an outside value is an input of its own, so coincidences do not show."""

    __slots__ = ("_hash", "inputs", "steps")

    def __init__(self, steps: tuple[Step, ...], inputs: tuple[Hashable, ...]) -> None:
        self.steps, self.inputs, self._hash = steps, inputs, hash((steps, inputs))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Body) and (self.steps, self.inputs) == (other.steps, other.inputs))

    def stage(self, inputs: Sequence[Any]) -> list[Any]:
        """Apply the steps to JAX values, and return the results of all. Each carries the user's line and variable."""
        remaining, results = iter(inputs), list[Any]()
        for op, site, sources, types in self.steps:
            operands = [next(remaining) if source == _INPUT else results[source] for source in sources]
            with jax.named_scope(_scope(site)):
                if op.function is not operations.stack:
                    operands = list(map(operations.concrete, operands))
                made = op.function(*operands, **dict(op.params))
                for result, (shape, dtype) in zip(made if isinstance(made, list) else [made], types, strict=True):
                    if not isinstance(result, Row):
                        assert result.shape == shape, f"{site}: staged as {result.shape}, but {shape} in the real run"
                        result = operations.cast(result, dtype)
                    results.append(result)
        return results


class Block(NamedTuple):
    nodes: list[Node]
    body: Body
    inputs: list[Value]
    results: list[Value]


def make_block(nodes: list[Node], known: dict[Body, Body]) -> Block:
    """Equal bodies are one object, which is kept in `known`."""
    numbers: dict[Value, int] = {}
    steps: list[Any] = []  # Plain tuples, which equal a `Step` and cost less.
    inputs, count = list[Value](), 0
    for node in nodes:
        sources, types = [], []
        for value in node.inputs:
            if value in numbers:
                sources.append(numbers[value])
            else:
                sources.append(_INPUT)
                inputs.append(value)
        for value in node.outputs:
            numbers[value], count = count, count + 1
            types.append(value.type)
        steps.append((node.op, node.site, tuple(sources), tuple(types)))
    sought = Body(tuple(steps), tuple([(value.type, value.data is None, value.loss) for value in inputs]))
    if (body := known.get(sought)) is None:
        sought.steps = tuple(itertools.starmap(Step, steps))
        body = known[sought] = sought
    return Block(nodes, body, inputs, list(numbers))
