"""A finished recording, and its two forms: a chain of blocks, or one jaxpr."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from mpiad import compat
from mpiad.capture.decisions.probe import Probe
from mpiad.capture.loop_state import LateState
from mpiad.capture.memory.residuals import Lesson
from mpiad.capture.mpi.itinerary import Itinerary
from mpiad.errors import Site
from mpiad.execute import Chain, KernelCall, Staged, kernel_equations
from mpiad.runtime.arrivals import Arrivals
from mpiad.trace import rolling, tape_ops
from mpiad.trace.spans import make_span
from mpiad.trace.tape import Loss, Marker, Node, Op, Tape, Value
from mpiad.trace.tape_ops import numpy_semantics
from mpiad.trace.whole_blocks import block_of
from mpiad.typing import Array

_LARGEST_WHOLE = 600  # The most operations of a tape that is rolled into one jaxpr for a replay.


@dataclass
class Recording:
    """A recorded function, as a program that can be run and differentiated.

    The program takes the seeds, a witness's variables and then `constants`. It returns the outputs,
    and whether its guards hold.
    """

    program: Chain
    constants: list[np.ndarray]
    # For each constant. The gradient is right only if it is zero for those with a loss.
    losses: list[Loss | None]
    # If asked for: each use of an inexact number or array that was captured.
    operands: Sequence[tuple[Site, np.ndarray]] = ()
    # If guards were kept: a line that makes the program wrong for any other arguments.
    unguardable: Site | None = None
    probe: Probe | None = None  # If any rank has decisions that may hold only at these arguments.
    # The constant, if any, that has masks made anew. See `decisions/masks.py`.
    switches: Sequence[int] = ()
    # By a test that is not among the decisions. See `decisions/patches.py`.
    may_be_patched: bool = False
    guarded: int = 0  # How many entries of masks and indices the guards compare.
    # If the results before the last are all that the probe watches, how many they are.
    watched: int | None = None
    has_guards: bool = False  # Whether the last result can be false.
    # For blocks that are to be replayed: given the calls so far, one jaxpr if that now pays.
    as_one_jaxpr: "Callable[[int], Recording | None] | None" = None
    # For a program that is to be printed, and has blocks because of kernels: one jaxpr.
    printable: "Callable[[], Recording] | None" = None
    late_state: LateState = LateState()  # noqa: RUF009, RUF100  # If it is to be printed.
    arrivals: Arrivals | None = None  # What the program's messages have brought in the real run.
    # Where they arrive, if a plain run at any other arguments is sure to take the same path.
    itinerary: Itinerary | None = None
    # For a tape that is unwound: blocks, which can also run at other arguments.
    in_blocks: "Callable[[], Recording] | None" = None
    # For blocks: adds to a lesson what the tape shows, once their sweep has passed the audit.
    teach: Callable[[Lesson], None] | None = None
    # For replays: the same with masks that are computed, if it can have any. See `selectors.py`.
    freed: "Callable[[], Recording | None] | None" = None


class Pruned(NamedTuple):
    """A pruned tape, from which recordings of either form can be made."""

    entries: list[Node | Marker]
    seeds: list[Value]
    outputs: list[Value]
    switch: Value
    recording: Callable[..., Recording]  # It has the fields that do not depend on the chain.

    def chained(
        self, make: Callable[..., tuple[Chain, list[Value]]], entries: Sequence[Node | Marker]
    ) -> Recording:
        with numpy_semantics():
            chain, constants = make(entries, self.seeds, self.outputs)
        data = [np.asarray(value.data) for value in constants]
        losses = [value.loss for value in constants]
        switches = [number for number, value in enumerate(constants) if value is self.switch]
        return self.recording(chain, data, losses, switches=switches)

    def for_printing(self) -> Recording:
        """One jaxpr that has the user's calls, and an equation in place of each kernel's block."""
        entries = list(self.entries)
        for number, node in enumerate(entries):
            if isinstance(node, Node) and isinstance(block := block_of(node), KernelCall):
                op = Op.of(kernel_equations.staged, call=block)
                entries[number] = staged = Node(op, node.inputs, node.outputs, node.site)
                staged.is_active = node.is_active
        rolled = rolling.roll(Tape(), entries, is_printed=True)
        # An equal program from another recording has that one's calls and numbers.
        return self.chained(functools.partial(as_one_block, variant=object()), rolled)


@dataclass
class Rollable:
    """A chain of blocks that may be rolled into one jaxpr, once it has been replayed enough."""

    pruned: Pruned | None  # None once it has turned out too large.
    chain: Chain
    size: int = 0  # In operations, once it has been rolled.

    def __call__(self, calls: int) -> Recording | None:
        """The chain as one block, if that is worth compiling after so many calls."""
        pruned = self.pruned
        if not pruned or not self.chain.repays_as_one(self.size, calls):
            return None
        rolled = rolling.roll(Tape(), pruned.entries)
        self.size = rolling.size(rolled)
        if self.size > _LARGEST_WHOLE:
            self.pruned = None
        elif self.chain.repays_as_one(self.size, calls):
            return pruned.chained(as_one_block, rolled)
        return None


def as_one_block(
    nodes: list[Node], seeds: list[Value], outputs: list[Value], variant: object = None
) -> tuple[Chain, list[Value]]:
    """A chain of one block for rolled nodes, and the constants that it takes.

    Only the integers that shape the program are compiled into it. Other constants may differ from
    call to call. Equal programs of one `variant` share their jaxpr.
    """
    _, body, inputs, results = make_span(nodes, {})
    constants = [
        v for v in dict.fromkeys([*inputs, *outputs]) if v.data is not None and v.integers is None
    ]
    numbers = {value: number for number, value in enumerate([*seeds, *constants, *results])}
    sources = tuple(numbers[v] if v.integers is None else v.integers for v in inputs)
    types = tuple(value.type for value in (*seeds, *constants))
    returned = tuple(numbers[value] for value in outputs)

    def replay(*args: jax.Array) -> list[Array]:
        given = [np.array(s, np.int64) if isinstance(s, tuple) else args[s] for s in sources]
        values = [*args, *body.stage(given)]
        return [tape_ops.concrete(values[number]) for number in returned]

    shapes = [jax.ShapeDtypeStruct(*type) for type in types]
    key = body, sources, types, returned, variant
    staged = Staged.of(key, lambda: compat.trace(replay, *shapes)[0])
    return Chain.of(staged), constants
