"""The two ways from the user's function to a chain of blocks: tracing it, and recording it.

Both give a `Captured`, so that what follows is the same for JAX and for NumPy.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from mpiad import compat
from mpiad.capture import (
    Diary,
    Itinerary,
    LateState,
    Lesson,
    Loss,
    Probe,
    Recorder,
    Recording,
    StateVariable,
    is_representable,
    numpy_semantics,
)
from mpiad.capture.outside import Witness
from mpiad.errors import Error, Site, located, without_own_frames
from mpiad.execute import Chain, Staged
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.special.probing import Probing
from mpiad.gradient.special.ties import Side
from mpiad.rules import Communicator, is_key
from mpiad.runtime import backend, communicators
from mpiad.runtime.arrivals import Arrivals, Muting
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.typing import Array, PyTree

_NUMERIC = (int, float, complex, np.number, np.bool_, np.ndarray, jax.Array)
_NEED_ONE_JAXPR = ("hvp", "adjoint_source")
_ROLLED_AT_ONCE = ("jvp", *_NEED_ONE_JAXPR)
_MOST_AUX = 64  # Leaves. Each is a result of the compiled program.
_TRACED = (
    "mpiad traces this function, "
    "because it is jitted, or gets a JAX array and may be written for JAX.\n"
    "Use jax.numpy and mpiad.ops in it. To have NumPy and mpi4py recorded, "
    "pass jax.tree.map(np.asarray, x) for x."
)


class Returned(NamedTuple):
    """What a plain run of the function has returned."""

    leaves: list[Any]  # The output's numbers and arrays.
    structure: PyTreeDef
    aux: object


@dataclass
class Captured:
    """The user's function as a program, with the inputs of this call.

    The program takes the invocation's leaves and then passive inputs. Its first results are the
    output's leaves. A recording's last result says whether its guards hold.
    """

    program: Chain
    inputs: list[Any]
    losses: list[Loss | None]  # For each input.
    outputs: list[jax.ShapeDtypeStruct]
    structure: PyTreeDef  # The output's.
    # The output's leaves, if the function has just run: not if it is traced or replayed.
    real: list[Any] | None
    aux: Callable[[list[Array]], object]  # From the program's results.
    # JAX's settings for staging and running it.
    semantics: Callable[[], AbstractContextManager[object]]
    operands: Sequence[tuple[Site, np.ndarray]] = ()  # As in a `Recording`.
    is_recorded: bool = False
    unguardable: Site | None = None  # As in a `Recording`.
    # What a replay has for `aux`, if there can be one.
    replayed_aux: Callable[[list[Array]], object] | None = None
    probe: Probe | None = None  # As in a `Recording`.
    switches: Sequence[int] = ()  # As in a `Recording`, but among the inputs.
    may_be_patched: bool = False  # As in a `Recording`.
    side: Side = Side()  # noqa: RUF009, RUF100
    # How many of a recording's inputs each call gives: the leaves, and a witness's variables.
    given: int = 0
    kinds: Sequence[type] = ()  # Those of a recording's `outputs`.
    # The next eight are as in a `Recording`.
    guarded: int = 0
    watched: int | None = None
    has_guards: bool = False
    as_one_jaxpr: Callable[[int], Recording | None] | None = None
    printable: Callable[[], Recording] | None = None
    in_blocks: Callable[[], Recording] | None = None
    teach: Callable[[Lesson], None] | None = None
    freed: Callable[[], Recording | None] | None = None
    arrivals: Arrivals | None = None  # As in a `Recording`, until a sweep has used them.
    itinerary: Itinerary | None = None  # As in a `Recording`.
    muting: Muting = Muting.ALL  # The most that is worth a try.
    late_state: LateState = LateState()  # noqa: RUF009, RUF100  # As in a `Recording`.
    is_replayed: bool = False
    # Whether a replay settles a kink by itself. If not, the function is recorded again.
    may_meet_kinks: bool = False
    # For a replay, if the function has to run too. It is collective.
    run: Callable[[Diary | None], Returned] | None = None

    def as_returned(self, results: list[Array]) -> list[Any]:
        """The output's leaves, of the types that the function gives."""
        return _like(self.kinds, results) if self.is_recorded else results[: len(self.outputs)]

    def with_program(self, recording: Recording) -> "Captured":
        """The same call, with another form of its recording."""
        return replace(
            self,
            program=recording.program,
            inputs=[*self.inputs[: self.given], *recording.constants],
            losses=[*[None] * self.given, *recording.losses],
            switches=[self.given + number for number in recording.switches],
            watched=recording.watched,
            as_one_jaxpr=recording.as_one_jaxpr,
            printable=recording.printable,
            in_blocks=recording.in_blocks,
            teach=recording.teach,
            freed=recording.freed,
        )

    def for_replays(self) -> "Captured":
        """The form that is to be kept, in which the masks that only select are computed."""
        if not (recording := self.freed and self.freed()):
            return replace(self, freed=None)
        freed = self.with_program(recording)
        return replace(freed, probe=recording.probe, guarded=recording.guarded)


def private_twins(group: Group, used: list[Communicator]) -> dict[Communicator, Communicator]:
    """For each communicator of a traced program, the one for its adjoint. Collective."""
    with group.together():
        if not all(set(comm.members) <= set(group.members) for comm in used):
            message = (
                "The function communicates on a communicator with ranks that are not in comm=.\n"
                "Pass a comm that includes them, or pass the same comm= to each call of mpiad.ops."
            )
            raise Error(located(message))
        comms = list(map(communicators.lookup, used))
    return dict(zip(used, group.private(group.identify(comms))))


def capture(group: Group, invocation: Invocation, purpose: str) -> Captured:
    """Trace or record the call, on all ranks. `purpose` names the public function."""
    if not invocation.is_traced:
        return record(group, invocation, purpose)
    with group.together(communicates=True):  # It may make plain mpi4py calls while it is traced.
        return trace(invocation, keeps_numbers=purpose == "adjoint_source")


def _flatten_output(output: PyTree) -> tuple[list[Any], PyTreeDef]:
    leaves, structure = jax.tree.flatten(output)
    for leaf in leaves:
        if not isinstance(leaf, _NUMERIC):
            message = (
                f"The function returned a {type(leaf).__name__}, "
                "which is neither a number nor an array.\n"
                "To return it beside the objective, use has_aux=True."
            )
            raise Error(located(message))
    return leaves, structure


def run_plainly(group: Group, invocation: Invocation, diary: Diary | None) -> Returned:
    """Run the function unrecorded, on all ranks. A diary notes what its messages bring."""
    watched = backend.current.watchdog.unrecorded(
        group, lambda: f"rank {MPI.COMM_WORLD.rank}, in the differentiated function"
    )
    with group.together(communicates=True), watched, diary.noting() if diary else nullcontext():
        result = _run(invocation, None)
    with group.together():
        output, aux = invocation.split(result)
        return Returned(*_flatten_output(output), aux)


def _run(invocation: Invocation, recorder: Recorder | None) -> object:
    try:
        return invocation.run(recorder)
    except Exception as error:
        error.__traceback__ = without_own_frames(error.__traceback__)
        raise


def record(
    group: Group,
    invocation: Invocation,
    purpose: str,
    witness: Witness | None = None,
    has_strayed: bool = False,
    lesson: Lesson | None = None,
    early: Collection[StateVariable] = (),
) -> Captured:
    """Record the call, on all ranks. With a witness, the recording can be replayed.

    The function `has_strayed` if an earlier call has left the path of its recording. With a
    lesson, the recording may be unwound. `early` is as for a `Recorder`.
    """
    variables = list(map(np.array, witness.variables)) if witness else []
    with group.together(communicates=True):
        is_printed = purpose == "adjoint_source"
        recorder = Recorder(purpose not in _ROLLED_AT_ONCE, witness, is_printed, early)
        if purpose in _NEED_ONE_JAXPR or not backend.current.runs_solvers:
            recorder.needs_one_jaxpr(purpose == "hvp" and backend.current.runs_solvers)
        if has_strayed:
            recorder.expects_other_paths()
        if lesson:
            recorder.may_unwind(lesson, invocation.budget)
        result = _run(invocation, recorder)
    with group.together():
        output, aux = invocation.split(result)
        real, structure = _flatten_output(output)
        for leaf in real:
            recorder.output(leaf)
        replayed_aux = _replayed_aux(recorder, aux, len(real)) if witness else None
    recording = recorder.finish(group, lists_operands=purpose == "check")
    given: list[Array] = [*map(np.asarray, invocation.leaves), *variables]
    return Captured(
        program=recording.program,
        inputs=given,
        losses=[],
        outputs=[jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype) for leaf in real],
        structure=structure,
        real=real,
        aux=lambda results: aux,
        semantics=numpy_semantics,
        operands=recording.operands,
        is_recorded=True,
        unguardable=recording.unguardable,
        replayed_aux=replayed_aux,
        probe=recording.probe,
        may_be_patched=recording.may_be_patched,
        side=side_of(group, invocation, given, recording.probe),
        given=len(given),
        kinds=list(map(type, real)),
        guarded=recording.guarded,
        has_guards=recording.has_guards,
        arrivals=recording.arrivals,
        itinerary=recording.itinerary,
        late_state=recording.late_state,
    ).with_program(recording)


def side_of(group: Group, invocation: Invocation, given: list[Array], probe: Probe | None) -> Side:
    """The side from which tied tests keep their outcomes, if there are any. Collective."""
    return Probing(group, invocation, given, probe).side() if probe and probe.has_ties else Side()


def _replayed_aux(
    recorder: Recorder, aux: object, start: int
) -> Callable[[list[Array]], object] | None:
    """Add the auxiliary data to the outputs, from `start` on, and return what rebuilds it.

    Returns None if the data is more than a few numbers and arrays.
    """
    try:
        leaves, structure = jax.tree.flatten(aux)
    except (TypeError, ValueError):
        return None
    if len(leaves) > _MOST_AUX or not all(map(_is_plain, leaves)):
        return None
    for leaf in leaves:
        recorder.output(leaf)
    kinds, orders = list(map(type, leaves)), list(map(list, _dictionaries(aux)))

    def rebuilt(results: list[Array]) -> object:
        tree = jax.tree.unflatten(structure, _like(kinds, results[start:]))
        for dictionary, keys in zip(_dictionaries(tree), orders):  # JAX has sorted them.
            dictionary.update({key: dictionary.pop(key) for key in keys})
        return tree

    return rebuilt


def _is_plain(leaf: Any) -> bool:
    """Whether a replay can return a number or an array like this one."""
    if isinstance(leaf, jax.Array):
        return not is_key(leaf) and is_representable(np.asarray(leaf))
    is_numeric = type(leaf) in (np.ndarray, int, bool, float, complex)
    return (is_numeric or isinstance(leaf, np.generic)) and is_representable(leaf)


def _dictionaries(tree: PyTree) -> list[dict[object, object]]:
    nodes: list[object] = []
    # It sees every node, and takes none for a leaf.
    jax.tree.leaves(tree, is_leaf=cast(Any, nodes.append))
    return [node for node in nodes if isinstance(node, dict)]


def _like(kinds: Sequence[type[Any]], results: Sequence[Array]) -> list[Any]:
    """Copies of the results, each as the kind of number or array that the function gave."""
    return list(map(_of_kind, kinds, results))


def _of_kind(kind: type[Any], result: Array) -> Any:
    if issubclass(kind, np.ndarray):
        return np.array(result).view(kind)
    return jax.numpy.array(result) if issubclass(kind, jax.Array) else kind(np.asarray(result))


def trace(invocation: Invocation, keeps_numbers: bool = False) -> Captured:
    """Trace the call, on this rank alone.

    Unless it `keeps_numbers`, a jitted function's Python numbers can change without a new program.
    """
    structure = aux_structure = jax.tree.structure(None)  # Tracing sets these.
    aux_leaves: list[object] = []

    def flat(*leaves: jax.Array) -> tuple[list[ArrayLike], list[jax.core.Tracer]]:
        nonlocal structure, aux_leaves, aux_structure
        result = invocation.fn(*invocation.arguments(leaves), **invocation.kwargs)
        output, aux = invocation.split(result)
        outputs, structure = _flatten_output(output)
        aux_leaves, aux_structure = jax.tree.flatten(aux)
        return outputs, [leaf for leaf in aux_leaves if isinstance(leaf, jax.core.Tracer)]

    try:
        closed, (outputs, _) = compat.trace(flat, *invocation.leaves)
    except (TypeError, BufferError) as error:
        if "Tracer" in repr(error) or isinstance(error, jax.errors.ConcretizationTypeError):
            error.add_note(_TRACED)
        raise
    count = len(invocation.leaves)
    is_traced = [isinstance(leaf, jax.core.Tracer) for leaf in aux_leaves]
    aux_leaves = [None if traced else leaf for traced, leaf in zip(is_traced, aux_leaves)]
    closed = closed if keeps_numbers else compat.with_jit_literals_as_consts(closed)
    program = compat.with_consts_as_inputs(closed)

    def aux(results: list[Array]) -> object:
        computed = iter(results[len(outputs) :])
        leaves = [next(computed) if traced else leaf for traced, leaf in zip(is_traced, aux_leaves)]
        return jax.tree.unflatten(aux_structure, leaves)

    key = compat.fingerprint(program), count, jax.enable_x64.value
    return Captured(
        program=Chain.of(Staged.of(key, lambda: program, is_traced=True)),
        inputs=[*invocation.leaves, *closed.consts],
        losses=[None] * (count + len(closed.consts)),
        outputs=outputs,
        structure=structure,
        real=None,
        aux=aux,
        semantics=lambda: jax.disable_jit(False),
    )
