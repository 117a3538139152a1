"""Getting a jaxpr from the user's function, by tracing it or by recording it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpiad import compat, transform
from mpiad.errors import Error, Site, located, without_own_frames
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.probing import Probing
from mpiad.gradient.ties import Side
from mpiad.pieces import Chain
from mpiad.recorder import Loss, Probe, Recorder, Whole, is_representable, numpy_semantics
from mpiad.rules import Communicator
from mpiad.runtime import backend, communicators
from mpiad.runtime.team import Team

_NUMERIC = (int, float, complex, np.number, np.bool_, np.ndarray, jax.Array)
_NEED_ONE_JAXPR = ("jvp", "hvp", "adjoint_source")
_TRACED = (
    "mpiad traces this function, because it is jitted or gets a JAX array. Use jax.numpy and mpiad.ops in it, or pass\n"
    "only NumPy arrays to have NumPy and mpi4py recorded."
)


@dataclass
class Captured:
    """The program takes the invocation's leaves and then constants. Its first results are the output's leaves."""

    program: Chain | Whole
    inputs: list[Any]
    losses: list[Loss | None]  # For each input.
    outputs: list[jax.ShapeDtypeStruct]
    structure: Any  # The output's.
    real: list[Any] | None  # The output's leaves, if the function has just run: not if it is traced or replayed.
    aux: Callable[[list[Any]], Any]  # From the program's results.
    semantics: Callable[[], AbstractContextManager[Any]]  # JAX's settings for staging and running it.
    operands: Sequence[tuple[Site, np.ndarray]] = ()  # As in a `Recording`.
    is_recorded: bool = False
    unguardable: Site | None = None  # As in a `Recording`.
    replayed_aux: Callable[[list[Any]], Any] | None = None  # What a replay has for `aux`, if there can be one.
    probe: Probe | None = None  # As in a `Recording`.
    switches: Sequence[int] = ()  # As in a `Recording`, but among the inputs.
    side: Side = Side()  # noqa: RUF009, since it is a tuple


def private_twins(team: Team, used: list[Communicator]) -> dict[Communicator, Communicator]:
    """Collective. For each communicator of a traced program, the one for its adjoint."""
    with team.together():
        if not all(set(comm.members) <= set(team.members) for comm in used):
            raise Error(
                located(
                    "The function communicates on a communicator with ranks that are not in comm=.\n"
                    "Pass a comm that includes them, or pass the same comm= to each call of mpiad.ops."
                )
            )
        comms = list(map(communicators.lookup, used))
    return dict(zip(used, team.private(team.identify(comms))))


def capture(team: Team, invocation: Invocation, purpose: str) -> Captured:
    """Collective. `purpose` is the name of the public function that was called, or "jit" for a replay to come."""
    if not invocation.is_traced:
        return _record(team, invocation, purpose)
    with team.together(communicates=True):  # It may make plain mpi4py calls while it is traced.
        return trace(invocation, keeps_numbers=purpose == "adjoint_source")


def _flatten_output(output: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(output)
    for leaf in leaves:
        if not isinstance(leaf, _NUMERIC):
            raise Error(
                located(
                    f"The function returned a {type(leaf).__name__}, which is neither a number nor an array.\n"
                    "To return it beside the objective, use has_aux=True."
                )
            )
    return leaves, structure


def _record(team: Team, invocation: Invocation, purpose: str) -> Captured:
    with team.together(communicates=True):
        in_pieces = purpose not in _NEED_ONE_JAXPR and not backend.model  # A model interprets one jaxpr.
        recorder = Recorder(in_pieces, is_replayed=purpose == "jit", is_printed=purpose == "adjoint_source")
        if not in_pieces and (purpose != "jvp" or backend.model):
            recorder.needs_one_jaxpr()
        try:
            result = invocation.run(recorder)
        except Exception as error:
            error.__traceback__ = without_own_frames(error.__traceback__)
            raise
    with team.together():
        output, aux = invocation.split(result)
        real, structure = _flatten_output(output)
        for leaf in real:
            recorder.output(leaf)
        replayed_aux = _replayed_aux(recorder, aux, len(real)) if purpose == "jit" else None
    recording = recorder.finish(team, lists_operands=purpose == "check")
    leaves, probe = list(map(np.asarray, invocation.leaves)), recording.probe
    return Captured(
        program=recording.program,
        inputs=[*leaves, *recording.constants],
        losses=[*(None for _ in invocation.leaves), *recording.losses],
        outputs=[jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype) for leaf in real],
        structure=structure,
        real=real,
        aux=lambda results: aux,
        semantics=numpy_semantics,
        operands=recording.operands,
        is_recorded=True,
        unguardable=recording.unguardable,
        replayed_aux=replayed_aux,
        probe=probe,
        side=Probing(team, invocation, leaves, probe).side() if probe and probe.has_ties else Side(),
        switches=[len(invocation.leaves) + number for number in recording.switches],
    )


def _replayed_aux(recorder: Recorder, aux: Any, start: int) -> Callable[[list[Any]], Any] | None:
    """Add the auxiliary data to the outputs. None if it has more than numbers and arrays."""
    try:
        leaves, structure = jax.tree.flatten(aux)
    except (TypeError, ValueError):
        return None
    if not all(map(is_representable, leaves)):
        return None
    for leaf in leaves:
        recorder.output(leaf)
    kinds = [np.array if isinstance(leaf, np.ndarray) else type(leaf) for leaf in leaves]
    return lambda results: jax.tree.unflatten(
        structure, [kind(np.asarray(x)) for kind, x in zip(kinds, results[start:])]
    )


def trace(invocation: Invocation, keeps_numbers: bool = False) -> Captured:
    """Local. Unless it `keeps_numbers`, a jitted function's Python numbers can change without a new program."""
    structure: Any = None
    aux_leaves: list[Any] = []
    aux_structure: Any = None

    def flat(*leaves: Any) -> tuple[list[Any], list[Any]]:
        nonlocal structure, aux_leaves, aux_structure
        output, aux = invocation.split(invocation.fn(*invocation.arguments(leaves), **invocation.kwargs))
        outputs, structure = _flatten_output(output)
        aux_leaves, aux_structure = jax.tree.flatten(aux)
        return outputs, [leaf for leaf in aux_leaves if isinstance(leaf, jax.core.Tracer)]

    try:
        closed, (outputs, _) = compat.trace(flat, *invocation.leaves)
    except (TypeError, BufferError) as error:
        if "Tracer" in repr(error) or isinstance(error, jax.errors.ConcretizationTypeError):
            error.add_note(_TRACED)
        raise
    count, is_traced = len(invocation.leaves), [isinstance(leaf, jax.core.Tracer) for leaf in aux_leaves]
    aux_leaves = [None if traced else leaf for traced, leaf in zip(is_traced, aux_leaves)]
    closed = closed if keeps_numbers else compat.with_jit_literals_as_consts(closed)
    program = compat.with_consts_as_inputs(closed)

    def aux(results: list[Any]) -> Any:
        computed = iter(results[len(outputs) :])
        leaves = [next(computed) if traced else leaf for traced, leaf in zip(is_traced, aux_leaves)]
        return jax.tree.unflatten(aux_structure, leaves)

    return Captured(
        program=Whole((transform.fingerprint(program), count, jax.enable_x64.value), lambda: program),
        inputs=[*invocation.leaves, *closed.consts],
        losses=[None] * (count + len(closed.consts)),
        outputs=outputs,
        structure=structure,
        real=None,
        aux=aux,
        semantics=lambda: jax.disable_jit(False),
    )
