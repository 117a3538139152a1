"""Running a function once, for real, and making a chain of blocks of what it did.

A `Recorder` goes through these steps:

- Each differentiated argument gets a *seed*, which is an input of the tape.
- The function runs with its code instrumented, and fills the tape.
- The ranks link their tapes, which shows what is active. Refusals become errors here.
- The tape is pruned to what the outputs and the active messages need.
- It is cut into blocks, or rolled into one jaxpr if the caller needs that (`forms.py`).

A tape that is unwound (`lower/unwinding.py`) skips the last two, unless they are needed after all.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.capture.decisions import patches
from mpiad.capture.decisions.probe import Doubts, Probe
from mpiad.capture.decisions.selectors import Selectors
from mpiad.capture.decisions.variants import Entries, Variants
from mpiad.capture.dispatch import hooks
from mpiad.capture.forms import Pruned, Recording, Rollable, as_one_block
from mpiad.capture.instrument import sources
from mpiad.capture.loop_state import LoopState, StateVariable
from mpiad.capture.lower import unwinding
from mpiad.capture.lower.cutting import cut
from mpiad.capture.memory import storage
from mpiad.capture.memory.aliases import Aliases
from mpiad.capture.memory.keepers import Addresses
from mpiad.capture.memory.residuals import Lesson, Residuals
from mpiad.capture.mpi import unneeded
from mpiad.capture.mpi.itinerary import arrivals_of, arriving, itinerary_of
from mpiad.capture.mpi.linking import link
from mpiad.capture.mpi.remote import delivery
from mpiad.capture.outside import Witness
from mpiad.capture.session import Session, Unsupported, Watch, fresh, type_of
from mpiad.capture.solvers import linking as solvers
from mpiad.capture.solvers.nodes import calls_of
from mpiad.errors import Error, LostDerivative, Site, located, user_site
from mpiad.execute import Chain
from mpiad.runtime import backend, progress
from mpiad.runtime.garbage import rare_full_collections
from mpiad.runtime.group import Group
from mpiad.trace import evening, guards, rolling, sites
from mpiad.trace.call_stacks import TapeWithCalls
from mpiad.trace.pruning import prune
from mpiad.trace.stretches import stretch_of
from mpiad.trace.tape import Marker, Node, Op, Tape, Value
from mpiad.trace.tape_ops import numpy_semantics
from mpiad.typing import UserFunction

T = TypeVar("T")

_LARGEST_FOR_TANGENTS = 4000  # Operations of a tape that is rolled into one jaxpr.

_NESTED = "mpiad is already recording a function. Take this gradient outside that function."


class Recorder:
    """Makes one `Recording`.

    Call `seed`, `run` and `output` on this rank alone, and then `finish` on all. One jaxpr always
    has guards. Blocks have them if there is a witness, since they are then to be replayed.
    """

    def __init__(
        self,
        in_blocks: bool,
        witness: Witness | None = None,
        is_printed: bool = False,
        early: Collection[StateVariable] = (),
    ) -> None:
        """A recording that `is_printed` takes the `early` state for active when its loop starts."""
        if hooks.current() is not None:
            raise Error(located(_NESTED))
        keeps_guards = bool(witness) or not in_blocks
        self._session = Session(in_blocks, keeps_guards, is_printed=is_printed)
        if witness:
            self._session.selectors = Selectors(self._session.tape, self._session.decisions.masks)
        self._loop_state = LoopState(self._session, early)
        if isinstance(self._session.tape, TapeWithCalls):
            self._session.tape.on_marker = self._loop_state.at_iteration
            self._session.on_call = self._loop_state.rerun.seen
        self._witness = witness
        self._session.tape.site = user_site()
        self._seeds: list[Value] = []
        self._outputs: list[Value] = []
        self._aliases = Aliases(self._session)
        self._arguments: dict[Value, np.ndarray] = {}  # What each seed is in this run.
        self._has_solvers = False
        self._expects_other_paths = False
        self._lesson: Lesson | None = None

    def may_unwind(self, lesson: Lesson, budget: float) -> None:
        """Say, on all ranks and before the run, that the run may serve as the forward sweep."""
        self._lesson = lesson
        self._session.shadow.residuals = Residuals(self._session.tape, lesson, budget)

    def expects_other_paths(self) -> None:
        """Say that the function's path has changed before, and so may not come back.

        A tape that would be rolled up at once is then cut into jaxprs, which other paths share.
        """
        self._expects_other_paths = True

    def needs_one_jaxpr(self, but_for_implicit: bool = False) -> None:
        """Say, before the run, that the program has to be one jaxpr.

        No solver then gets a block of its own, and a tape of any size is rolled up. If the calls of
        `mpiad.implicit` are excepted, a tape that has any is cut into jaxprs around them.
        """
        self._session.is_one_jaxpr = True
        self._session.allows_implicit = but_for_implicit

    def seed_in_place(self, variable: object) -> None:
        """Make the program a function of an array or a fresh number too, while it runs.

        What the variable owes to earlier seeds stays, so their derivatives are total ones.
        """
        session = self._session
        session.tape.site = user_site()
        seed = Value(type_of(variable))
        seed.is_active = True
        self._seeds.append(seed)
        self._arguments[seed] = np.array(variable)
        if session.touches(variable):
            earlier = session.operand(variable)
            seed = session.tape.emit(Op(_also_moving_with), (seed, earlier), seed.type)
        session.assign(variable, seed)

    def renewed(self, number: object, value: T) -> T:
        """A copy of `value` that nothing else holds, and that takes the place of `number`."""
        session, copy = self._session, fresh(value)
        return session.assign(copy, session.operand(number)) if session.touches(number) else copy

    def seed(self, argument: Any, original: Any = None, has_derivative: bool = True) -> Any:
        """A copy of an inexact array or number, which the program is to be a function of.

        `original` is the caller's array, of which the argument is a snapshot.
        """
        is_array = isinstance(argument, np.ndarray)
        copy = np.array(argument, order="K") if is_array else fresh(argument)
        value = Value(type_of(copy))
        self._seeds.append(value)
        self._arguments[value] = argument if isinstance(original, np.ndarray) else np.array(copy)
        value.is_active = True
        if not has_derivative:
            value = self._session.tape.emit(Op(jax.lax.stop_gradient), (value,), value.type)
        self._session.assign(copy, value)
        if isinstance(original, np.ndarray):
            self._aliases.add(original, copy, argument, value)
        return copy

    @contextmanager
    def watching(self, entry: object = None) -> Iterator[sources.CodePatcher]:
        """Record what instrumented code does in the block."""
        swap = sources.CodePatcher(entry)
        tape = self._session.tape
        doing = progress.doing(lambda: f"recording, {tape.length():,} operations")
        with rare_full_collections(), hooks.recording(self._session, swap), doing:
            yield swap

    def followed(self, function: UserFunction) -> UserFunction:
        """What mpiad calls in place of a function of the user's, so that the call is recorded."""
        called: UserFunction = hooks.call(function, sites.site_number(user_site()))
        return called

    def run(
        self,
        fn: UserFunction,
        args: Sequence[object],
        kwargs: dict[str, object],
        make_args: Callable[[Watch], Sequence[object]] | None = None,
    ) -> Any:
        """Call the function, and record what it does.

        If making its arguments runs code of the user's too, it gets `make_args(self.followed)`.
        """
        entry = entry_of(fn)
        site = user_site()
        passed = (*args, *kwargs.values())
        earlier = [x for x in passed if type(x) is not np.ndarray or not self._session.touches(x)]
        self._session.roots = [fn, *earlier]
        self._session.kept(Addresses).begin(self._session, entry)
        with self.watching(entry) as swap:
            if type(entry) is FunctionType and swap.is_users(entry) and not swap.adopt(entry):
                raise Error(located(sources.no_source(entry)))
            self._aliases.watch()
            if witness := self._witness:
                self._seeds += witness.starts
                self._arguments.update(zip(witness.starts, map(np.array, witness.variables)))
            with witness.watching(self._session) if witness else nullcontext():
                args = make_args(self.followed) if make_args else args
                return hooks.call(fn, sites.site_number(site))(*args, **kwargs)

    def output(self, result: object) -> None:
        """Make a number or an array one of the program's outputs."""
        try:
            self._outputs.append(self._session.operand(result))
        except Unsupported:
            message = f"mpiad cannot differentiate a {type(result).__name__}. Return arrays."
            raise Error(located(message)) from None
        if residuals := self._session.shadow.residuals:
            residuals.saved[self._outputs[-1]] = np.array(result, self._outputs[-1].type[1])

    @rare_full_collections()
    def finish(self, group: Group, lists_operands: bool) -> Recording:
        """Link the ranks' tapes, and make the recording. All ranks of the group call this."""
        session, witness = self._session, self._witness
        self._aliases.restore()
        roots, session.roots = session.roots, []
        if witness:
            witness.finish(group)
        delivery.link(session, group)
        storage.link(session, group)
        entries = session.tape.flattened()
        session.log.saved.inputs = [*filter(None, [session.escaped.get("storage")])]
        nodes = [entry for entry in entries if isinstance(entry, Node)]
        session.decisions.masks.finish(nodes)
        doubts = Doubts(session.decisions, nodes, roots)
        try:
            labels = link(group, session.log, nodes)
        finally:
            session.log.close()
        self._has_solvers = solvers.link(group, session, entries, self._arguments)
        watched = doubts.drop_passive()
        if session.is_printed or (witness and witness.has_effects and not self._has_solvers):
            unneeded.drop(group, session.log, labels, nodes, [*self._outputs, *watched])
        kinds = *doubts.kinds(), patches.has_unlogged_tests(nodes)
        has_ties, has_loops, has_other_tests = np.any(group.gather(kinds), axis=0).tolist()
        is_probed = (has_ties or has_loops) and backend.current.refines_derivatives
        with group.together():
            for value, (site, reason) in session.tape.refusals:
                if value.is_active:
                    raise LostDerivative(located(reason, site))
            frozen = self._frozen(nodes)
            probe_of = functools.partial(self._probe, doubts, watched, has_ties, has_loops)
            probe = probe_of(entries) if is_probed else None
            unwound = None if probe else self._unwound(nodes)
        session.shadow.residuals = None
        # If the program returns what the probe watches, a replay need not run the probe.
        shown = watched if witness and has_loops and not has_ties else None
        in_blocks = functools.partial(
            self._in_blocks, entries, frozen, probe, shown, lists_operands
        )
        if self._lesson and all(group.gather(unwound is not None)) and unwound:
            made = Recording(unwound, constants=[], losses=[], in_blocks=in_blocks)
        else:
            del unwound
            with group.together():
                made = in_blocks()
        made.may_be_patched = has_other_tests and patches.divides(nodes)

        def freed() -> Recording | None:
            if not session.selectors or not (others := session.selectors.freed(entries)):
                return None
            its_nodes = [entry for entry in others.entries if isinstance(entry, Node)]
            its_frozen = self._frozen(its_nodes, others.changing)
            own = probe and probe_of(others.entries)
            recording = self._in_blocks(others.entries, its_frozen, own, shown, False)
            return None if recording.unguardable else recording

        # The masks of a bisection select too, and its checks need them as they were.
        if session.selectors and session.selectors.has_any and not (probe and probe.searches):
            made.freed = freed
        return made

    def _unwound(self, nodes: list[Node]) -> Chain | None:
        """The chain that has the real run as its forward sweep, if that can serve."""
        session, lesson = self._session, self._lesson
        residuals = session.shadow.residuals
        if not (lesson and residuals and session.unknown_lines <= lesson.audited):
            return None
        holds = session.tape.constant(np.array(True))
        residuals.saved.update([*self._arguments.items(), (holds, np.array(True))])
        return unwinding.unwound(nodes, self._seeds, [*self._outputs, holds], residuals, lesson)

    def _in_blocks(
        self,
        entries: list[Node | Marker],
        frozen: list[Node],
        probe: Probe | None,
        shown: list[Value] | None,
        lists_operands: bool,
    ) -> Recording:
        """Prune the linked tape, and cut or roll it. The program also returns what is `shown`."""
        session, witness = self._session, self._witness
        wanted = [*self._outputs, *(shown or ())]
        messages = session.log.nodes()
        kept, holds = prune(entries, messages, wanted, session.keeps_guards)
        unguardable = guards.first_that_matters(frozen)
        if session.is_printed:
            kept = evening.with_whole_iterations(entries, kept, self._seeds, messages)
        lists_operands &= not calls_of(session).has_results_as_constants
        recording = functools.partial(
            Recording,
            operands=list(_operands(kept)) if lists_operands else [],
            unguardable=unguardable,
            probe=probe,
            guarded=guards.count_guarded(kept) if witness else 0,
            has_guards=holds.data is None,
        )
        switch = session.decisions.masks.switch
        pruned = Pruned(kept, self._seeds, [*self._outputs, holds], switch, recording)
        may_last = bool(witness and not witness.testimony.obstacle and not unguardable)
        made = self._recording(pruned, may_last, shown)
        if session.is_printed:
            made.late_state = self._loop_state.late(kept)
        # A solver sends messages of its own, and a verifier's one sweep stands for replays too.
        if backend.current.may_replay and not self._has_solvers:
            parts = arriving(session.log, kept)
            made.arrivals = arrivals_of(parts)
            if may_last and not made.has_guards and not probe:
                made.itinerary = itinerary_of(session.log, parts)
        if not probe:
            taught = [entry for entry in kept if isinstance(entry, Node)]
            made.teach = functools.partial(
                unwinding.teach, taught, self._outputs, session.unknown_lines
            )
        return made

    def _frozen(self, nodes: list[Node], changing: Sequence[Value] = ()) -> list[Node]:
        """What a replay would take for constant, though it may change with the arguments."""
        session, witness = self._session, self._witness
        if not session.keeps_guards:
            return []
        refused = {value for value, _ in session.tape.refusals}
        outside = [witness.changing, *witness.starts, *changing] if witness else []
        posts = session.log.post_nodes()
        if witness and witness.shown_lines:
            posts = {post for post in posts if post.site[:2] not in witness.shown_lines}
        return guards.find_frozen(nodes, posts, refused, outside)

    def _probe(
        self,
        doubts: Doubts,
        watched: list[Value],
        has_ties: bool,
        has_loops: bool,
        entries: Entries,
    ) -> Probe:
        outputs, communication = [*watched, *self._outputs], self._session.log.nodes()
        cutter, variants = functools.partial(_cut_probe, self._seeds), None
        if (more := doubts.for_variants()) is not None:
            needed, _ = prune(entries, communication, [*outputs, *more], keeps_guards=False)
            variants = Variants(needed, communication, cutter)
        entries, _ = prune(entries, communication, outputs, keeps_guards=False)
        probe = doubts.probe(*cutter(entries, outputs), watched, variants)
        probe.has_ties, probe.has_loops = has_ties, has_loops
        return probe

    def _recording(self, pruned: Pruned, may_last: bool, watched: list[Value] | None) -> Recording:
        """Make one jaxpr of the pruned tape, or else blocks.

        One jaxpr runs faster than blocks, but only pays if it is small and its path is taken again.
        """
        needs_blocks = self._has_solvers or self._expects_other_paths
        wants_one_jaxpr = self._session.numbers is None and not needs_blocks
        if wants_one_jaxpr and rolling.can_be_staged(pruned.entries):
            if self._session.is_printed:
                return pruned.for_printing()
            rolled = rolling.roll(Tape(), pruned.entries)
            if self._session.is_one_jaxpr or rolling.size(rolled) <= _LARGEST_FOR_TANGENTS:
                return pruned.chained(as_one_block, rolled)
        *outputs, holds = pruned.outputs
        with_watched = pruned._replace(outputs=[*outputs, *(watched or ()), holds])
        recording = with_watched.chained(cut, pruned.entries)
        recording.watched = None if watched is None else len(watched)
        if self._session.is_printed:
            recording.printable = pruned.for_printing
        if may_last and not wants_one_jaxpr and rolling.can_be_staged(pruned.entries):
            recording.as_one_jaxpr = Rollable(pruned, recording.program)
        return recording


def _also_moving_with(seed: jax.Array, earlier: jax.Array) -> jax.Array:
    """The seed's value, with the sum of both derivatives."""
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
    """The function or class behind partials, methods, decorators and callable objects."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(getattr(fn, "__func__", fn))
    if isinstance(fn, FunctionType | type):
        return fn
    return getattr(type(fn), "__call__", fn)  # noqa: B004, RUF100


def package_of(fn: object) -> str | None:
    """The function's package, if that is installed and yet counts as the user's."""
    return sources.CodePatcher(entry_of(fn)).package


def _cut_probe(
    seeds: list[Value], entries: Entries, outputs: list[Value]
) -> tuple[Chain, list[Value]]:
    with numpy_semantics():
        return cut(entries, seeds, outputs)
