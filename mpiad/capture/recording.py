"""Running a function once, for real, and making a chain of what it did."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import compat
from mpiad.capture.decisions.probe import Doubts, Probe
from mpiad.capture.dispatch import hooks, unknown
from mpiad.capture.instrument import sources
from mpiad.capture.lower.cutting import cut
from mpiad.capture.memory import storage
from mpiad.capture.memory.aliases import Aliases
from mpiad.capture.memory.keepers import Kept
from mpiad.capture.mpi.linking import link
from mpiad.capture.outside import Witness
from mpiad.capture.session import Session, Unsupported, fresh, type_of
from mpiad.capture.solvers import linking as solvers
from mpiad.errors import Error, LostDerivative, Site, located, user_site
from mpiad.execute import Chain, KernelCall, Staged, kernel_equations
from mpiad.runtime import backend, progress
from mpiad.runtime.garbage import rare_full_collections
from mpiad.runtime.group import Group
from mpiad.trace import guards, rolling, sites, tape_ops
from mpiad.trace.pruning import prune
from mpiad.trace.spans import make_span
from mpiad.trace.stretches import stretch_of
from mpiad.trace.tape import Loss, Marker, Node, Op, Tape, Value
from mpiad.trace.tape_ops import numpy_semantics
from mpiad.trace.whole_blocks import block_of

_LARGEST_WHOLE, _LARGEST_FOR_TANGENTS = 600, 4000  # Operations.


@dataclass
class Recording:
    """The program takes the seeds, a witness's variables and then `constants`.

    It returns the outputs, and whether its guards hold.
    """

    program: Chain
    constants: list[np.ndarray]
    # For each constant. The gradient is right only if it is zero for those with a loss.
    losses: list[Loss | None]
    # If asked for: each use of an inexact number or array that was captured.
    operands: list[tuple[Site, np.ndarray]]
    # If guards were kept: a line that makes the program wrong for any other arguments.
    unguardable: Site | None
    probe: Probe | None  # If any rank has decisions that may hold only at these arguments.
    switches: list[int]  # The constant, if any, that has masks made anew. See `decisions/masks.py`.
    guarded: int = 0  # How many entries of masks and indices the guards compare.
    # If the results before the last are all that the probe watches, how many they are.
    watched: int | None = None
    has_guards: bool = False  # Whether the last result can be false.
    # As a `_Rollable`, for blocks to be replayed.
    as_one_jaxpr: "Callable[[int], Recording | None] | None" = None
    # If it is to be printed, and has blocks because of kernels.
    printable: "Callable[[], Recording] | None" = None


class Recorder:
    """Call `seed`, `run` and `output` on this rank alone, and then `finish` on all."""

    def __init__(
        self, in_blocks: bool, witness: Witness | None = None, is_printed: bool = False
    ) -> None:
        """One jaxpr always has guards.

        Blocks have them if there is a witness, since they are then to be replayed.
        """
        if hooks.current() is not None:
            raise Error(
                located(
                    "mpiad is already recording a function. Take this gradient outside that"
                    " function."
                )
            )
        self._session = Session(
            in_blocks, keeps_guards=bool(witness) or not in_blocks, may_redecide=not is_printed
        )
        self._session.is_printed, self._witness = is_printed, witness
        self._session.tape.site = user_site()
        self._seeds: list[Value] = []
        self._outputs: list[Value] = []
        self._aliases = Aliases(self._session)
        self._arguments: dict[Value, np.ndarray] = {}  # What each seed is in this run.
        self._has_solvers = False

    def needs_one_jaxpr(self) -> None:
        """Call it before the run.

        No solver then gets a block of its own, and a tape of any size is rolled up.
        """
        self._session.is_one_jaxpr = True

    def seed_in_place(self, variable: Any) -> None:
        """Make the program a function of an array or a fresh number too, while it runs.

        What the variable owes to earlier seeds stays, so their derivatives are total ones.
        """
        session = self._session
        session.tape.site, seed = user_site(), Value(type_of(variable))
        seed.is_active = True
        self._seeds.append(seed)
        self._arguments[seed] = np.array(variable)
        if session.touches(variable):
            seed = session.tape.emit(
                Op(_also_moving_with), (seed, session.operand(variable)), seed.type
            )
        session.assign(variable, seed)

    def renewed(self, number: Any, value: Any) -> Any:
        """A number with this value that nothing else holds, and that takes the place of `number`."""
        session, copy = self._session, fresh(value)
        return session.assign(copy, session.operand(number)) if session.touches(number) else copy

    def seed(self, argument: Any, original: Any = None, has_derivative: bool = True) -> Any:
        """A copy of an inexact array or number, which the program is to be a function of.

        `original` is the caller's array, of which the argument is a snapshot.
        """
        copy = (
            np.array(argument, order="K") if isinstance(argument, np.ndarray) else fresh(argument)
        )
        self._seeds.append(value := Value(type_of(copy)))
        self._arguments[value] = argument if isinstance(original, np.ndarray) else np.array(copy)
        value.is_active = True
        if not has_derivative:
            value = self._session.tape.emit(Op(jax.lax.stop_gradient), (value,), value.type)
        self._session.assign(copy, value)
        if isinstance(original, np.ndarray):
            self._aliases.add(original, copy, argument, value)
        return copy

    @contextmanager
    def watching(self, entry: Any = None) -> Iterator[sources.CodePatcher]:
        """Record what instrumented code does in the block."""
        swap, tape = sources.CodePatcher(entry), self._session.tape
        doing = progress.doing(lambda: f"recording, {tape.length():,} operations")
        with rare_full_collections(), hooks.recording(self._session, swap), doing:
            yield swap

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        entry, site = entry_of(fn), user_site()
        passed = (*args, *kwargs.values())
        self._session.roots = [
            fn,
            *(x for x in passed if type(x) is not np.ndarray or not self._session.touches(x)),
        ]
        self._session.kept(Kept).begin(self._session, entry)
        with self.watching(entry) as swap:
            if type(entry) is FunctionType and swap.is_users(entry) and not swap.adopt(entry):
                raise Error(located(sources.no_source(entry)))
            self._aliases.watch()
            if witness := self._witness:
                self._seeds += witness.starts
                self._arguments |= {
                    value: np.array(x) for value, x in zip(witness.starts, witness.variables)
                }
            with witness.watching(self._session) if witness else nullcontext():
                return hooks.call(fn, sites.site_number(site))(*args, **kwargs)

    def output(self, result: Any) -> None:
        """Make a number or an array one of the program's outputs."""
        if isinstance(result, jax.Array):
            raise Error(located(unknown.HANDED_TO_JAX))
        try:
            self._outputs.append(self._session.operand(result))
        except Unsupported:
            raise Error(
                located(f"mpiad cannot differentiate a {type(result).__name__}. Return arrays.")
            ) from None

    @rare_full_collections()
    def finish(self, group: Group, lists_operands: bool) -> Recording:
        session, witness = self._session, self._witness
        self._aliases.restore()
        roots, session.roots = session.roots, []
        if witness:
            witness.finish(group)
        storage.link(session, group)
        entries = session.tape.flattened()
        session.log.saved.inputs = [*filter(None, [session.escaped.get("storage")])]
        nodes = [entry for entry in entries if isinstance(entry, Node)]
        session.decisions.masks.finish(nodes)
        doubts = Doubts(session.decisions, roots)
        try:
            link(group, session.log, nodes)
        finally:
            session.log.close()
        self._has_solvers = solvers.link(group, session, entries, self._arguments)
        watched = doubts.drop_passive()
        has_ties, has_loops = np.any(group.gather(doubts.kinds()), axis=0).tolist()
        is_probed = (has_ties or has_loops) and not backend.model
        with group.together():
            for value, (site, reason) in session.tape.refusals:
                if value.is_active:
                    raise LostDerivative(located(reason, site))
            refused = {value for value, _ in session.tape.refusals}
            outside = [witness.changing, *witness.starts] if witness else []
            frozen = (
                guards.find_frozen(nodes, session.log.post_nodes(), refused, outside)
                if session.keeps_guards
                else []
            )
            probe = self._probe(entries, doubts, watched) if is_probed else None
            if probe:
                probe.has_ties, probe.has_loops = has_ties, has_loops
            # That spares a replay one probe.
            shown = watched if witness and has_loops and not has_ties else None
            entries, holds = prune(
                entries, session.log.nodes(), [*self._outputs, *(shown or ())], session.keeps_guards
            )
            unguardable = guards.first_that_matters(frozen)
            recording = functools.partial(
                Recording,
                operands=list(_operands(entries)) if lists_operands else [],
                unguardable=unguardable,
                probe=probe,
                guarded=guards.count_guarded(entries) if witness else 0,
                has_guards=holds.data is None,
            )
            pruned = _Pruned(
                entries,
                self._seeds,
                [*self._outputs, holds],
                session.decisions.masks.switch,
                recording,
            )
            may_last = bool(witness and not witness.testimony.obstacle and not unguardable)
            return self._recording(pruned, may_last, shown)

    def _probe(self, entries: list[Node | Marker], doubts: Doubts, watched: list[Value]) -> Probe:
        outputs = [*watched, *self._outputs]
        entries, _ = prune(entries, self._session.log.nodes(), outputs, keeps_guards=False)
        with numpy_semantics():
            return doubts.probe(*cut(entries, self._seeds, outputs), watched)

    def _recording(
        self, pruned: "_Pruned", may_last: bool, watched: list[Value] | None
    ) -> Recording:
        """One jaxpr runs faster than blocks, but only pays if it is small and its path is taken
        again.
        """
        if (
            self._session.numbers is None
            and not self._has_solvers
            and rolling.can_be_staged(pruned.entries)
        ):
            rolled = rolling.roll(Tape(), pruned.entries)
            if self._session.is_one_jaxpr or rolling.size(rolled) <= _LARGEST_FOR_TANGENTS:
                return pruned.chained(_package, rolled)
        *outputs, holds = pruned.outputs
        recording = pruned._replace(outputs=[*outputs, *(watched or ()), holds]).chained(
            cut, pruned.entries
        )
        recording.watched = None if watched is None else len(watched)
        if self._session.is_printed:
            recording.printable = pruned.with_equations
        if may_last and self._session.numbers and rolling.can_be_staged(pruned.entries):
            recording.as_one_jaxpr = _Rollable(pruned, recording.program)
        return recording


class _Pruned(NamedTuple):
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
        data, losses = (
            [np.asarray(value.data) for value in constants],
            [value.loss for value in constants],
        )
        return self.recording(
            chain, data, losses, switches=[n for n, v in enumerate(constants) if v is self.switch]
        )

    def with_equations(self) -> Recording:
        """One jaxpr, with an equation in place of each kernel's block."""
        entries = list(self.entries)
        for number, node in enumerate(entries):
            if isinstance(node, Node) and isinstance(block := block_of(node), KernelCall):
                op = Op.of(kernel_equations.staged, call=block.described)
                entries[number] = staged = Node(op, node.inputs, node.outputs, node.site)
                staged.is_active = node.is_active
        return self.chained(_package, rolling.roll(Tape(), entries))


@dataclass
class _Rollable:
    pruned: _Pruned | None  # None once it has turned out too large.
    chain: Chain
    size: int = 0  # Until it has been rolled.

    def __call__(self, calls: int) -> Recording | None:
        """The chain as one block, if that is worth compiling after so many calls."""
        if not (pruned := self.pruned) or not self.chain.repays_as_one(self.size, calls):
            return None
        self.size = rolling.size(rolled := rolling.roll(Tape(), pruned.entries))
        if self.size > _LARGEST_WHOLE:
            self.pruned = None
        elif self.chain.repays_as_one(self.size, calls):
            return pruned.chained(_package, rolled)
        return None


def _also_moving_with(seed: Any, earlier: Any) -> Any:
    return seed + jnp.nan_to_num(earlier - jax.lax.stop_gradient(earlier))


def _operands(entries: Sequence[Node | Marker]) -> Iterator[tuple[Site, np.ndarray]]:
    for node in entries:
        if isinstance(node, Node):
            if stretch := stretch_of(node):
                yield from stretch.captured()
            for value in node.inputs:
                if value.data is not None and value.loss is None and value.type[1].kind in "fc":
                    yield node.site, value.data


def entry_of(fn: Any) -> Any:
    """The function whose source matters most."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(getattr(fn, "__func__", fn))
    return fn if isinstance(fn, FunctionType | type) else getattr(type(fn), "__call__", fn)  # noqa: B004, RUF100


def package_of(fn: Any) -> str | None:
    """The function's, if it is installed and yet counts as the user's."""
    return sources.CodePatcher(entry_of(fn)).package


def _package(
    nodes: list[Node], seeds: list[Value], outputs: list[Value]
) -> tuple[Chain, list[Value]]:
    """Only the numbers that shape the program are part of it.

    Other constants may differ from call to call.
    """
    _, body, inputs, results = make_span(nodes, {})
    constants = [
        v for v in dict.fromkeys([*inputs, *outputs]) if v.data is not None and v.integers is None
    ]
    numbers = {value: number for number, value in enumerate([*seeds, *constants, *results])}
    sources = tuple(numbers[v] if v.integers is None else v.integers for v in inputs)
    types, returned = (
        tuple(value.type for value in (*seeds, *constants)),
        tuple(numbers[value] for value in outputs),
    )

    def replay(*args: Any) -> list[Any]:
        values = [
            *args,
            *body.stage(
                [np.array(s, np.int64) if isinstance(s, tuple) else args[s] for s in sources]
            ),
        ]
        return [tape_ops.concrete(values[number]) for number in returned]

    shapes = [jax.ShapeDtypeStruct(*type) for type in types]
    staged = Staged.of((body, sources, types, returned), lambda: compat.trace(replay, *shapes)[0])
    return Chain.of(staged), constants
