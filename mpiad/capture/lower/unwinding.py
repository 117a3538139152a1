"""*Unwinding* a linked tape: reversing it node by node, with the real run as its forward sweep.

That makes no blocks and sends no forward message again, which suits a recording that is used once.

One walk from the end of the tape makes the plan. It visits the active messages, and the nodes whose
results a cotangent *reaches*. Each adds one backward step: its own from `reversals`, or else that
of its *fragment*, which is its translation for the interpreter. If the step reads a value that the
run has not saved, that is *missing* until the walk comes to its node, which is then computed again
from its own inputs. A message never is, since the tape has what each has brought.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress

import numpy as np

from mpiad.capture.dispatch import indexing, signatures
from mpiad.capture.lower import fragments, reversals
from mpiad.capture.lower.endings import ending
from mpiad.capture.memory.residuals import Lesson, Residuals
from mpiad.capture.mpi import messages as mpi
from mpiad.errors import Site
from mpiad.execute import Chain
from mpiad.execute.interpreter import NoRule
from mpiad.execute.interpreter.code import TAPE
from mpiad.execute.unwound import BlockCall, Fragment, Known, Plan, UnwoundChain
from mpiad.runtime import backend, garbage
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Type, Value
from mpiad.trace.whole_blocks import as_block

_FEW_NODES = 16  # A line with no more is taken to be in no loop.


def unwound(
    nodes: Sequence[Node],
    seeds: list[Value],
    outputs: list[Value],
    residuals: Residuals,
    lesson: Lesson,
) -> Chain | None:
    """The chain that unwinds a tape, or None if the tape has to be cut into blocks.

    That is so if a node cannot run by itself, if no audit has seen one of its lines, if a write
    may have gone unseen, or if it needs more than the budget. The residuals must have the seeds
    and the outputs.
    """
    if residuals.is_in_doubt:
        return None
    try:
        walk = _Walk(nodes, outputs, residuals.saved, lesson)
    except NoRule:
        lesson.audited.clear()
        return None
    lesson.fits = walk.computed_bytes <= residuals.room
    if not lesson.fits or not lesson.audited.issuperset(walk.lines):
        return None
    return UnwoundChain(walk.plan, seeds, outputs, partial(ending, nodes, seeds, outputs))


def teach(
    nodes: Sequence[Node], outputs: list[Value], unknown_lines: set[Site], lesson: Lesson
) -> None:
    """Add to the lesson what a tape shows, whose forward sweep has passed the audit."""
    try:
        _Walk(nodes, outputs, {}, lesson, computes=False)
    except NoRule:
        return
    lesson.audited.update([node.site for node in nodes], unknown_lines)
    garbage.collect_imports()


class _Walk:
    """Makes the plan, given what is `known`, and teaches the lesson what to save next time.

    Unless it `computes` what is missing, the plan cannot run.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: list[Value],
        known: Known,
        lesson: Lesson,
        computes: bool = True,
    ) -> None:
        self.plan = Plan(known)
        self.lines: list[Site] = []  # Those of the nodes that were visited, so far.
        self.computed_bytes = 0
        self._steps, self._known, self._computes = self.plan.steps, known, computes
        self._lesson = lesson
        self._fragments = fragments.Fragments()
        # By a message's reversal, its context's identity and its dtype, the function of its step.
        self._of_lines: dict[tuple[object, int, np.dtype], Callable[..., None]] = {}
        self._awaited: set[Hashable] = set(outputs)  # The keys that are reached or missing.
        self._missing: set[Hashable] = set()
        # The missing keys that are worth saving, each with the line of a pull that reads it.
        self._worth_saving: dict[Hashable, Site | None] = {}
        self._unsaved: list[tuple[Node, Site | None]] = []  # The nodes that made those.
        self._walk(nodes)
        self._teach()
        self.plan.note_dtypes([*self._fragments.dtypes, *(dtype for _, _, dtype in self._of_lines)])

    def _walk(self, nodes: Sequence[Node]) -> None:
        # Nearly every program has these, so they are not translated for each new shape.
        of_work: dict[object, Callable[[Node], None]] = {
            tape_ops.gather: self._gather,
            tape_ops.select: self._gather,
            signatures._apply: self._applied,
            indexing._join: self._applied,
            tape_ops.lost: self._lost,
        }
        of_messages: dict[object, Callable[[Node], None]] = {
            mpi._isend: self._isend,
            mpi._wait_send: partial(self._message, reversals.wait_send),
            mpi._irecv: self._irecv,
            mpi._wait_recv: partial(self._message, reversals.wait_recv),
            mpi._icollective: self._icollective,
            mpi._wait_collective: self._translated,
        }
        is_idle, visit, translated = self._awaited.isdisjoint, self.lines.append, self._translated
        for node in reversed(nodes):
            function = node.op.function
            if function in of_messages:
                if node.real is not None:
                    self._known[node.outputs[0]] = node.real
                if node.is_active:
                    visit(node.site)
                    of_messages[function](node)
            elif not is_idle(node.outputs):
                visit(node.site)
                of_work.get(function, translated)(node)
            elif function is as_block:  # It may send messages of its own.
                raise NoRule

    def _teach(self) -> None:
        lesson = self._lesson
        visits = Counter(self.lines if self._unsaved else ())
        tried = set(lesson.readers) if self._computes else set()
        for node, reader in self._unsaved:
            is_rare = reader and visits[reader] <= _FEW_NODES < visits[node.site]
            if reader and is_rare and reader not in tried:
                lesson.readers.add(reader)
            else:
                lesson.want_results_like(node)

    def _read(self, key: Hashable) -> None:
        """Note that the last step reads a value."""
        if type(key) is Value and key.data is not None:
            self._known[key] = key.data
        elif key not in self._known:
            self._worth_saving[key] = self.lines[-1]
            self._need(key)

    def _need(self, key: Hashable) -> None:
        if type(key) is Value and key.data is not None:
            self._known[key] = key.data
        elif key not in self._known:
            self._missing.add(key)
            self._awaited.add(key)

    def _translated(self, node: Node) -> None:
        try:
            fragment = self._fragments.of(node)
        except NoRule:
            self._as_block(node)
            return
        keys = (
            (TAPE, *node.inputs, *node.outputs) if fragment.is_bare else self._keys(fragment, node)
        )
        if fragment.targets:
            self._steps.append((fragment.reverse, keys))
        for slot in fragment.targets:
            self._awaited.add(keys[slot])
        for slot in fragment.reads:
            self._read(keys[slot])
        if self._missing and not self._missing.isdisjoint(keys[1 + len(node.inputs) :]):
            self._compute(node, fragment, keys)

    def _as_block(self, node: Node) -> None:
        call = self._fragments.block_call(node)
        keys = TAPE, *node.inputs, *node.outputs
        if any(call.active):
            self._steps.append((call.reverse, keys))
            for key in keys[: 1 + len(node.inputs)]:
                self._read(key)
            self._awaited.update(compress(node.inputs, call.active))
        if not self._missing.isdisjoint(node.outputs):
            self._compute(node, call, keys)

    def _keys(self, fragment: Fragment, node: Node) -> Sequence[Hashable]:
        """A key for each of the fragment's slots."""
        code = fragment.code
        keys: list[Hashable] = [TAPE, *node.inputs]
        keys += [object() for _ in code.variables[len(keys) :]]
        for slot, value in zip(fragment.outputs, node.outputs):
            keys[slot] = value
        for slot, constant in code.constants.items():
            self._known[keys[slot]] = constant
        return keys

    def _compute(
        self, node: Node, fragment: Fragment | BlockCall, keys: Sequence[Hashable]
    ) -> None:
        """Have a node computed again, and learn what to save so that it need not be."""
        made = keys[1 + len(node.inputs) :]
        if fragment.communicates:
            if not self._missing.intersection(made) <= {*node.outputs}:
                raise NoRule
            return
        sought = self._worth_saving.keys() & made
        was_tried = self._computes and self._lesson.wants_results_like(node)
        if sought and sought <= {*node.outputs} and not was_tried:
            self._unsaved += [(node, self._worth_saving[key]) for key in sought]
            if not self._computes:
                return
        elif sought:  # The run has no such array, or never shows it.
            self._worth_saving.update(dict.fromkeys(node.inputs))
        self._missing.difference_update(made)
        for value in node.inputs:
            self._need(value)
        self.plan.computed.append((fragment, keys))
        largest = max([_bytes(value.type) for value in (*node.inputs, *node.outputs)])
        self.computed_bytes += largest * fragment.temporaries
        self.computed_bytes += sum([_bytes(value.type) for value in node.outputs])

    def _compute_if_missing(self, node: Node) -> None:
        if node.outputs[0] in self._missing:
            fragment = self._fragments.of(node)
            self._compute(node, fragment, self._keys(fragment, node))

    def _lost(self, node: Node) -> None:
        if node.is_active or node.outputs[0].loss:  # Blocks show whether that does harm.
            raise NoRule
        self._known[node.outputs[0]] = node.real

    def _gather(self, node: Node) -> None:
        x, positions = node.inputs
        if x.is_active and x.type[1].kind in "fc":
            is_of_rows = node.op.function is tape_ops.select
            self._steps.append((reversals.select if is_of_rows else reversals.gather, node))
            self._read(positions)
            self._awaited.add(x)
        self._compute_if_missing(node)

    def _applied(self, node: Node) -> None:
        if not self._fragments.only_joins(node):
            self._translated(node)
            return
        self._steps.append((reversals.join, node))
        for x in node.inputs:
            if x.is_active:
                self._awaited.add(x)
        self._compute_if_missing(node)

    # `linking` has given a message's operation its context and its type, as its last parameters.

    def _isend(self, node: Node) -> None:
        (x, envelope), (request,) = node.inputs, node.outputs
        (_, context), _ = node.op.params[-2:]
        self.plan.posts[request] = context.comm, "send", envelope.integers, _bytes(x.type)
        self._awaited.add(x)
        self._message(reversals.isend, node)

    def _irecv(self, node: Node) -> None:
        (envelope,), (request,) = node.inputs, node.outputs
        (_, context), (_, type) = node.op.params[-2:]
        self.plan.posts[request] = context.comm, "receive", envelope.integers, _bytes(type)
        self._message(reversals.irecv, node)

    def _icollective(self, node: Node) -> None:
        (_, context), _ = node.op.params[-2:]
        self.plan.posts[node.outputs[0]] = context.comm, "collective", (0, 0), 0
        self._translated(node)

    def _message(self, reversal: Callable[..., None], node: Node) -> None:
        """Add the step of a post or a wait, which takes the requests of its line."""
        (_, context), (_, (_, dtype)) = node.op.params[-2:]
        if (reverse := self._of_lines.get(key := (reversal, id(context), dtype))) is None:
            requests = backend.current.requests(context, dtype)
            reverse = self._of_lines[key] = partial(reversal, requests)
        self._steps.append((reverse, node))


def _bytes(type: Type) -> int:
    return math.prod(type[0]) * type[1].itemsize
