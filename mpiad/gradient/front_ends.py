"""Getting a chain from the user's function, by tracing it or by recording it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from mpiad import compat, transform
from mpiad.capture import Loss, Probe, Recorder, Recording, is_representable, numpy_semantics
from mpiad.capture.outside import Witness
from mpiad.errors import Error, Site, located, without_own_frames
from mpiad.execute import Chain, Staged
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.special.probing import Probing
from mpiad.gradient.special.ties import Side
from mpiad.rules import Communicator
from mpiad.runtime import backend, communicators
from mpiad.runtime.group import Group

_NUMERIC = (int, float, complex, np.number, np.bool_, np.ndarray, jax.Array)
_NEED_ONE_JAXPR = ("hvp", "adjoint_source")
_ROLLED_AT_ONCE = ("jvp", *_NEED_ONE_JAXPR)
_MOST_AUX = 64  # Leaves. Each is a result of the compiled program.
_TRACED = (
    "mpiad traces this function, because it is jitted or gets a JAX array. Use jax.numpy and"
    " mpiad.ops in it, or pass\nonly NumPy arrays to have NumPy and mpi4py recorded."
)


class Run(NamedTuple):
    """What the function has returned."""

    leaves: list[Any]
    structure: Any
    aux: Any


@dataclass
class Captured:
    """The program takes the invocation's leaves and then passive inputs.

    Its first results are the output's leaves.
    """

    program: Chain
    inputs: list[Any]
    losses: list[Loss | None]  # For each input.
    outputs: list[jax.ShapeDtypeStruct]
    structure: Any  # The output's.
    # The output's leaves, if the function has just run: not if it is traced or replayed.
    real: list[Any] | None
    aux: Callable[[list[Any]], Any]  # From the program's results.
    # JAX's settings for staging and running it.
    semantics: Callable[[], AbstractContextManager[Any]]
    operands: Sequence[tuple[Site, np.ndarray]] = ()  # As in a `Recording`.
    is_recorded: bool = False
    unguardable: Site | None = None  # As in a `Recording`.
    # What a replay has for `aux`, if there can be one.
    replayed_aux: Callable[[list[Any]], Any] | None = None
    probe: Probe | None = None  # As in a `Recording`.
    switches: Sequence[int] = ()  # As in a `Recording`, but among the inputs.
    side: Side = Side()  # noqa: RUF009, RUF100
    # How many of a recording's inputs each call gives: the leaves, and a witness's variables.
    given: int = 0
    kinds: Sequence[type] = ()  # Those of a recording's `outputs`.
    guarded: int = 0  # As in a `Recording`.
    watched: int | None = None  # Likewise.
    has_guards: bool = False  # Likewise.
    as_one_jaxpr: Callable[[int], Recording | None] | None = None  # Likewise.
    printable: Callable[[], Recording] | None = None  # Likewise.
    is_replayed: bool = False
    # Whether a replay settles one. If not, the function is recorded again.
    may_meet_kinks: bool = False
    # For a replay, if the function has to run too. It is collective.
    run: Callable[[], Run] | None = None

    def as_returned(self, results: list[Any]) -> list[Any]:
        """The output's leaves, of the types that the function gives."""
        return _like(self.kinds, results) if self.is_recorded else results[: len(self.outputs)]

    def with_program(self, recording: Recording) -> "Captured":
        return replace(
            self,
            program=recording.program,
            inputs=[*self.inputs[: self.given], *recording.constants],
            losses=[*[None] * self.given, *recording.losses],
            switches=[self.given + number for number in recording.switches],
            watched=recording.watched,
            as_one_jaxpr=recording.as_one_jaxpr,
            printable=recording.printable,
        )


def private_twins(group: Group, used: list[Communicator]) -> dict[Communicator, Communicator]:
    """Collective. For each communicator of a traced program, the one for its adjoint."""
    with group.together():
        if not all(set(comm.members) <= set(group.members) for comm in used):
            raise Error(
                located(
                    "The function communicates on a communicator with ranks that are not in"
                    " comm=.\nPass a comm that includes them, or pass the same comm= to each call"
                    " of mpiad.ops."
                )
            )
        comms = list(map(communicators.lookup, used))
    return dict(zip(used, group.private(group.identify(comms))))


def capture(group: Group, invocation: Invocation, purpose: str) -> Captured:
    """Collective. `purpose` is the name of the public function that was called."""
    if not invocation.is_traced:
        return record(group, invocation, purpose)
    with group.together(communicates=True):  # It may make plain mpi4py calls while it is traced.
        return trace(invocation, keeps_numbers=purpose == "adjoint_source")


def _flatten_output(output: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(output)
    for leaf in leaves:
        if not isinstance(leaf, _NUMERIC):
            raise Error(
                located(
                    f"The function returned a {type(leaf).__name__}, which is neither a number nor"
                    " an array.\nTo return it beside the objective, use has_aux=True."
                )
            )
    return leaves, structure


def run_plainly(group: Group, invocation: Invocation) -> Run:
    """Collective."""
    with group.together(communicates=True):
        result = _run(invocation, None)
    with group.together():
        output, aux = invocation.split(result)
        return Run(*_flatten_output(output), aux)


def _run(invocation: Invocation, recorder: Recorder | None) -> Any:
    try:
        return invocation.run(recorder)
    except Exception as error:
        error.__traceback__ = without_own_frames(error.__traceback__)
        raise


def record(
    group: Group, invocation: Invocation, purpose: str, witness: Witness | None = None
) -> Captured:
    """Collective. With a witness, the recording can be replayed."""
    variables = list(map(np.array, witness.variables)) if witness else []
    with group.together(communicates=True):
        recorder = Recorder(
            purpose not in _ROLLED_AT_ONCE, witness, is_printed=purpose == "adjoint_source"
        )
        if purpose in _NEED_ONE_JAXPR or not backend.current.runs_solvers:
            recorder.needs_one_jaxpr()
        result = _run(invocation, recorder)
    with group.together():
        output, aux = invocation.split(result)
        real, structure = _flatten_output(output)
        for leaf in real:
            recorder.output(leaf)
        replayed_aux = _replayed_aux(recorder, aux, len(real)) if witness else None
    recording = recorder.finish(group, lists_operands=purpose == "check")
    given = [*map(np.asarray, invocation.leaves), *variables]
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
        side=side_of(group, invocation, given, recording.probe),
        given=len(given),
        kinds=list(map(type, real)),
        guarded=recording.guarded,
        has_guards=recording.has_guards,
    ).with_program(recording)


def side_of(group: Group, invocation: Invocation, given: list[Any], probe: Probe | None) -> Side:
    """Collective."""
    return Probing(group, invocation, given, probe).side() if probe and probe.has_ties else Side()


def _replayed_aux(recorder: Recorder, aux: Any, start: int) -> Callable[[list[Any]], Any] | None:
    """Add the auxiliary data to the outputs. None if it has more than a few numbers and arrays."""
    try:
        leaves, structure = jax.tree.flatten(aux)
    except (TypeError, ValueError):
        return None
    is_plain = (
        type(leaf) in (np.ndarray, int, bool, float, complex) or isinstance(leaf, np.generic)
        for leaf in leaves
    )
    if len(leaves) > _MOST_AUX or not all(is_plain) or not all(map(is_representable, leaves)):
        return None
    for leaf in leaves:
        recorder.output(leaf)
    kinds, orders = list(map(type, leaves)), list(map(list, _dictionaries(aux)))

    def rebuilt(results: list[Any]) -> Any:
        tree = jax.tree.unflatten(structure, _like(kinds, results[start:]))
        for dictionary, keys in zip(_dictionaries(tree), orders):  # JAX has sorted them.
            dictionary.update({key: dictionary.pop(key) for key in keys})
        return tree

    return rebuilt


def _dictionaries(tree: Any) -> list[dict[Any, Any]]:
    nodes: list[Any] = []
    # It sees every node, and takes none for a leaf.
    jax.tree.leaves(tree, is_leaf=cast(Any, nodes.append))
    return [node for node in nodes if isinstance(node, dict)]


def _like(kinds: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    return [
        np.array(x).view(k) if issubclass(k, np.ndarray) else k(np.asarray(x))
        for k, x in zip(kinds, results)
    ]


def trace(invocation: Invocation, keeps_numbers: bool = False) -> Captured:
    """Local.

    Unless it `keeps_numbers`, a jitted function's Python numbers can change without a new program.
    """
    structure: Any = None
    aux_leaves: list[Any] = []
    aux_structure: Any = None

    def flat(*leaves: Any) -> tuple[list[Any], list[Any]]:
        nonlocal structure, aux_leaves, aux_structure
        output, aux = invocation.split(
            invocation.fn(*invocation.arguments(leaves), **invocation.kwargs)
        )
        outputs, structure = _flatten_output(output)
        aux_leaves, aux_structure = jax.tree.flatten(aux)
        return outputs, [leaf for leaf in aux_leaves if isinstance(leaf, jax.core.Tracer)]

    try:
        closed, (outputs, _) = compat.trace(flat, *invocation.leaves)
    except (TypeError, BufferError) as error:
        if "Tracer" in repr(error) or isinstance(error, jax.errors.ConcretizationTypeError):
            error.add_note(_TRACED)
        raise
    count, is_traced = (
        len(invocation.leaves),
        [isinstance(leaf, jax.core.Tracer) for leaf in aux_leaves],
    )
    aux_leaves = [None if traced else leaf for traced, leaf in zip(is_traced, aux_leaves)]
    closed = closed if keeps_numbers else compat.with_jit_literals_as_consts(closed)
    program = compat.with_consts_as_inputs(closed)

    def aux(results: list[Any]) -> Any:
        computed = iter(results[len(outputs) :])
        leaves = [next(computed) if traced else leaf for traced, leaf in zip(is_traced, aux_leaves)]
        return jax.tree.unflatten(aux_structure, leaves)

    key = transform.fingerprint(program), count, jax.enable_x64.value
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
