"""From a pruned tape to a chain of blocks.

The tape is cut at iterations and at branches on active data, so a block is a run of the program's
source without either, and there are only so many. Equal runs are one block, in this recording and
in later ones.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from mpiad import compat, execute
from mpiad.capture.lower.templates import Templates
from mpiad.capture.lower.translation import Source, translated
from mpiad.runtime import backend, devices, progress
from mpiad.tables import Recent
from mpiad.trace import tape_ops
from mpiad.trace.spans import Body, BodyStep, Span, make_span
from mpiad.trace.stretches import flat, stretch_of
from mpiad.trace.tape import Marker, Node, Type, Value
from mpiad.trace.whole_blocks import as_block, block_of
from mpiad.typing import Array

# A loop over a few requests, directions or fields is part of the block around it, unless that would
# grow too large.
_FEW_ITERATIONS, _FEW_NODES = 9, 200
_MOST_STACKED = 8
# Steps that are compiled by themselves, and the other elements for each.
_MOST_APART, _WORTH_A_CALL = 4, 100_000
_BLOCKS_KEPT = 4096
_MANY_INDICES = 256
_MANY_BODIES, _HASHES_KEPT = 64, 1 << 16
_MAY_STAND_ALONE = frozenset({tape_ops.stack, flat, as_block})

# By the position of a body's input, the one value that it has ever had, or None if it had several.
_Fixed = dict[int, tuple[int, ...] | None]


class BlockCache:
    """What the recordings on one back end share, so that equal code is translated only once."""

    def __init__(self) -> None:
        self.blocks = Recent[Hashable, execute.Block | list[int]](_BLOCKS_KEPT)
        self.templates = Templates()  # For the fleeting bodies.
        self._fixed = Recent[Body, _Fixed](_BLOCKS_KEPT)
        self._seen: set[int] = set()  # The hashes of bodies that have been cut.

    def fixed_integers(self, body: Body) -> _Fixed:
        """The record of the body's slice starts, peers and tags, for the caller to update.

        XLA makes faster code for a fixed one. One that varies is an operand from then on, so it
        costs one more compilation.
        """
        return self._fixed.get_or_make(body, dict)

    def fleeting(self, counts: Counter[Body]) -> set[Body]:
        """The bodies that are not worth keeping: new ones that run once, if there are many of them.

        Where shapes follow the data, they would fill the caches, and each full collection of
        garbage would visit them all.
        """
        new = {
            body for body, count in counts.items() if count == 1 and hash(body) not in self._seen
        }
        if len(self._seen) > _HASHES_KEPT:
            self._seen.clear()
        self._seen.update(map(hash, counts))
        return new if len(new) > _MANY_BODIES else set()


def cut(
    entries: Sequence[Node | Marker], seeds: list[Value], outputs: list[Value]
) -> tuple[execute.Chain, list[Value]]:
    """The chain of a pruned tape, and the constants that it takes after the seeds."""
    cache = backend.current.kept(BlockCache)
    known: dict[Hashable, Body] = {}
    runs = [
        (run if isinstance(run, Node) else make_span(run, known), end)
        for run, end in _runs(entries)
    ]
    spans = [run for run, _ in runs if isinstance(run, Span)]
    may_interpret = devices.for_recordings().platform == "cpu"
    fleeting = cache.fleeting(Counter([span.body for span in spans])) if may_interpret else set()
    fixed = {
        body: {} if body in fleeting else cache.fixed_integers(body) for body in known.values()
    }
    for span in spans:
        _forget_those_that_vary(fixed[span.body], span)

    made: dict[Hashable, execute.Block | list[int]] = {}
    links = []

    def add(span: Span, end: int, later: Collection[Value]) -> list[tuple[Span, Collection[Value]]]:
        """Append a span's link. If it is better divided, return its parts instead.

        A result is needed if the tape reads it after `end`, or a `later` part of the run does.
        """
        inputs, sources = _inputs(span, fixed[span.body])
        exported = tuple(
            [n for n, value in enumerate(span.results) if value.last_use >= end or value in later]
        )
        if (block := made.get(key := (span.body, sources, exported))) is None:
            types = tuple([value.type for value in inputs])
            if span.body in fleeting:
                make_own = functools.partial(_with_own_code, *key, types)
                block = cache.templates.block(*key, types, make_own) or _interpreted(*key, types)
            if not block:
                terms = *key, types, may_interpret
                block = cache.blocks.get_or_make(terms, functools.partial(_block, *terms))
            made[key] = block
        if isinstance(block, execute.Block):
            links.append((block, inputs, [span.results[number] for number in exported]))
            return []
        parts = list[tuple[Span, Collection[Value]]]()
        for start, stop in itertools.pairwise(block):
            part = make_span(span.nodes[start:stop], known)
            _forget_those_that_vary(
                fixed.setdefault(part.body, cache.fixed_integers(part.body)), part
            )
            read_later = (value for node in span.nodes[stop:] for value in node.inputs)
            parts.append((part, {*later, *read_later}))
        return parts

    for run, end in progress.counted("tracing", runs):
        if isinstance(run, Span):
            # If `add` called itself, only the collector could free the tape.
            pending = add(run, end, ())
            while pending:
                pending[:1] = add(pending[0][0], end, pending[0][1])
        elif block := block_of(run):
            links.append((block, list(run.inputs), list(run.outputs)))
        else:
            is_needed = [value.last_use >= end for value in run.outputs]
            results = [value for value, flag in zip(run.outputs, is_needed) if flag]
            links.append((_on_its_own(run, is_needed), list(run.inputs), results))

    used = dict.fromkeys([*(value for _, inputs, _ in links for value in inputs), *outputs])
    constants = [value for value in used if value.data is not None]
    values = [*seeds, *constants, *(value for _, _, results in links for value in results)]
    slot = {value: number for number, value in enumerate(values)}.__getitem__
    chain = execute.Chain(
        [
            execute.Link(block, tuple(map(slot, inputs)), tuple(map(slot, results)))
            for block, inputs, results in links
        ],
        [value.type for value in values],
        [value.is_active and value.type[1].kind in "fc" for value in values],
        list(map(slot, outputs)),
    )
    return chain, constants


def compiled_alone(step: BodyStep, types: tuple[Type, ...]) -> execute.Block:
    """The compiled block of one step, whose inputs have these types."""
    terms = Body((step,), ()), tuple(range(len(types))), tuple(range(len(step.types))), types
    blocks = backend.current.kept(BlockCache).blocks
    return cast(execute.Block, blocks.get_or_make(terms, functools.partial(_staged, *terms)))


def _runs(entries: Sequence[Any]) -> Iterator[tuple[list[Node] | Node, int]]:
    """Each run of nodes, or node that is a block of its own, and the position at which it ends."""
    others = [
        (x, at)
        for at, x in enumerate(entries)
        if type(x) is not Node or x.op.function in _MAY_STAND_ALONE
    ]
    counts = Counter([entry for entry, _ in others])
    last = dict(others)
    first = dict(reversed(others))
    run: list[Node] = []
    start = 0
    for entry, position in others:
        run += entries[start:position]
        start = position + 1
        if type(entry) is not Node:
            has_few_iterations = counts[entry] <= _FEW_ITERATIONS + 1
            is_short = has_few_iterations and last[entry] - first[entry] <= _FEW_NODES
            if is_short and not entry.is_counted:
                continue
        elif not _stands_alone(entry):
            run.append(entry)
            continue
        if run:
            yield run, position
            run = []
        if type(entry) is Node:
            yield entry, position + 1
    if run := [*run, *entries[start:]]:
        yield run, len(entries)


def _stands_alone(node: Node) -> bool:
    is_long_stack = node.op.function is tape_ops.stack and len(node.inputs) > _MOST_STACKED
    return bool(is_long_stack or stretch_of(node) or block_of(node))


def _on_its_own(node: Node, is_needed: list[bool]) -> execute.Block:
    if stretch := stretch_of(node):
        return stretch.block(is_needed)
    return execute.Stack([value.type[1] for value in node.inputs], node.outputs[0].type[1])


def _forget_those_that_vary(fixed: _Fixed, span: Span) -> None:
    for number, value in enumerate(span.inputs):
        if (
            value.integers is not None
            and fixed.setdefault(number, value.integers) != value.integers
        ):
            fixed[number] = None


def _inputs(span: Span, fixed: _Fixed) -> tuple[list[Value], tuple[Source, ...]]:
    """The inputs of a span's block, and the source of each of its body's inputs.

    A computed value is passed once. A constant is passed for each use, since two may be equal by
    coincidence, unless it is a long array of indices. Integers that are fixed are a part of the
    block.
    """
    inputs: list[Value] = []
    sources: list[Source] = []
    numbers: dict[Value, int] = {}
    for use, value in enumerate(span.inputs):
        if value.integers is not None and fixed[use] is not None:
            sources.append(value.integers)
        elif value in numbers:
            sources.append(numbers[value])
        else:
            sources.append(len(inputs))
            if value.data is None or (
                value.data.size > _MANY_INDICES and value.type[1].kind == "i"
            ):
                numbers[value] = len(inputs)
            inputs.append(value)
    return inputs, tuple(sources)


def _block(
    body: Body,
    sources: tuple[Source, ...],
    exported: tuple[int, ...],
    types: tuple[Type, ...],
    may_interpret: bool,
) -> execute.Block | list[int]:
    """A new block, or the bounds of the parts into which the body is better divided."""
    interpreted = _interpreted(body, sources, exported, types) if may_interpret else None
    return interpreted or _staged(body, sources, exported, types)


def _interpreted(
    body: Body, sources: tuple[Source, ...], exported: tuple[int, ...], types: tuple[Type, ...]
) -> execute.Block | list[int] | None:
    """A block for the interpreter, or None if it lacks a rule and the body must be compiled.

    If only a few steps lack one, and are better compiled by themselves, it gives the bounds of the
    body's parts instead.
    """
    code, lacking = translated(body.steps, sources, exported, types)
    if not lacking:
        return execute.Interpreted(code, functools.partial(_staged, body, sources, exported, types))
    others = [step for n, step in enumerate(body.steps) if n not in lacking]
    elements = sum([math.prod(shape) for step in others for shape, _ in step.types])
    if len(lacking) > _MOST_APART or elements < len(lacking) * _WORTH_A_CALL:
        return None
    return sorted({0, len(body.steps), *set(lacking) ^ {n + 1 for n in lacking}})


def _with_own_code(
    body: Body, sources: tuple[Source, ...], exported: tuple[int, ...], types: tuple[Type, ...]
) -> execute.Block:
    block = _interpreted(body, sources, exported, types)
    assert isinstance(block, execute.Block), "its template has a rule for every step"
    return block


def _staged(
    body: Body, sources: tuple[Source, ...], exported: tuple[int, ...], types: tuple[Type, ...]
) -> execute.Block:
    def replay(*args: Array) -> list[Any]:
        inputs = [np.array(s, np.int64) if isinstance(s, tuple) else args[s] for s in sources]
        results = body.stage(inputs)
        return [results[number] for number in exported]

    with tape_ops.numpy_semantics():
        program, _ = compat.trace(replay, *(jax.ShapeDtypeStruct(*type) for type in types))
        return execute.Staged(program)
