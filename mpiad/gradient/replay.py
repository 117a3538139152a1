"""`jit=True`: a recording serves later calls for as long as every rank's guards hold and its other arguments stay."""

import dataclasses
import io
import pickle
import sys
import types
from typing import Any

import jax
import numpy as np

from mpiad.errors import located
from mpiad.gradient import audit
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.capture import Captured, capture
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.races import capture_for_reuse
from mpiad.runtime.mpi import MPI
from mpiad.runtime.team import Team

_BY_IDENTITY = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, io.IOBase)
_UNGUARDABLE = "What happens here depends on the differentiated arguments in a way that a replay could not check"
_OTHER_AUX = "The auxiliary data has more than numbers and arrays"
_OTHER_ARGUMENTS = "An argument cannot be pickled, which is how mpiad would see that it has changed"


class _Fingerprint(pickle.Pickler):
    """All of a call but the values of its leaves. Objects count by their content, which may change in place."""

    def __init__(self, invocation: Invocation) -> None:
        stream, buffers = io.BytesIO(), list[bytes]()
        super().__init__(stream, 5, buffer_callback=lambda buffer: buffers.append(bytes(buffer.raw())))
        self._held: list[Any] = []  # So that no other object takes their identities.
        kinds = [(type(x), np.shape(x), np.result_type(x).char, _order(x)) for x in invocation.leaves]
        others = [arg for position, arg in enumerate(invocation.args) if position not in invocation.argnums]
        self.dump((kinds, others, invocation.kwargs))
        self.content = invocation.structure, stream.getvalue(), buffers

    def persistent_id(self, thing: Any) -> int | None:
        if isinstance(thing, _BY_IDENTITY) or type(thing).__module__ == MPI.__name__:
            self._held.append(thing)
            return id(thing)
        return None


def _order(leaf: Any) -> list[int]:
    """The program may see the order of an array's axes in memory."""
    return list(map(int, np.argsort(leaf.strides))) if isinstance(leaf, np.ndarray) else []


class Replayer:
    """Belongs to one gradient function. Methods are collective."""

    def __init__(self) -> None:
        self._kept: tuple[Team, int, _Fingerprint, Captured] | None = None
        self._has_given_up = False

    def value_and_grad(
        self, team: Team, invocation: Invocation, options: dict[str, Any], chosen: Objective
    ) -> tuple[Any, Any, list[Any]]:
        try:
            return Evaluation(team, invocation, options, self._capture).value_and_grad(chosen)
        except audit.GuardFailed:
            self._kept = None
        except BaseException:
            self._kept = None  # A recording that did not pass its checks must not be replayed without them.
            raise
        return self.value_and_grad(team, invocation, options, chosen)

    def _capture(self, team: Team, invocation: Invocation, purpose: str) -> Captured:
        if invocation.is_traced or self._has_given_up:
            return capture(team, invocation, purpose)
        try:
            fingerprint = _Fingerprint(invocation)
        except Exception:
            fingerprint = None
        kept, self._kept = self._kept, None
        is_valid = kept and fingerprint and kept[:2] == (team, team.failures) and kept[2].content == fingerprint.content
        if all(team.gather(bool(is_valid))) and kept:
            self._kept, captured = kept, kept[3]
            return dataclasses.replace(captured, inputs=[*map(np.asarray, invocation.leaves), *captured.inputs])
        del kept
        captured = capture_for_reuse(team, invocation, "jit")
        obstacle = (
            (captured.unguardable and (_UNGUARDABLE, captured.unguardable))
            or (captured.replayed_aux is None and (_OTHER_AUX, None))
            or (fingerprint is None and (_OTHER_ARGUMENTS, None))
        )
        votes = team.gather(bool(obstacle))
        self._has_given_up = any(votes)
        if obstacle and votes.index(True) == team.rank:
            text = located(f"{obstacle[0]},\nso despite jit=True the function is recorded on every call.", obstacle[1])
            print("mpiad:", text, file=sys.stderr, flush=True)
        if fingerprint and captured.replayed_aux and not self._has_given_up:
            with captured.semantics():
                constants = jax.device_put(captured.inputs[len(invocation.leaves) :])
            replay = dataclasses.replace(captured, inputs=constants, real=None, aux=captured.replayed_aux)
            self._kept = team, team.failures, fingerprint, replay
        return captured
