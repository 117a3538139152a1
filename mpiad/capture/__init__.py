"""From a Python + NumPy + mpi4py program to a chain of blocks.

The program runs once on real values with its source instrumented, so its control flow, prints,
errors and wildcards are the original's. What it does to tracked data goes on a tape, which is then
linked across ranks, pruned, and cut into blocks or rolled into one jaxpr.

- `recording` drives those steps, `session` is the state of one run, and `forms` has the outcome.
- `instrument` rewrites the user's source, so that it calls the hooks in `dispatch`.
- `dispatch` finds each operation's handler in `python`, `numpy`, `scipy`, `jax`, `numba` or
  `mpi`.
- `memory` knows which of the program's objects hold which values of the tape.
- `decisions` logs the tests on tracked data, and `solvers` makes calls unrecorded.
- `outside` decides whether a recording can serve a later call.
- `loop_state` finds the variables that become active in a loop, for a printed adjoint.
- `lower` makes blocks of the tape.
"""

from mpiad.capture.decisions.probe import Probe, Series, TiedEntries, closes_in, keep_halving
from mpiad.capture.decisions.statements import leaves_when_large, script_with_result
from mpiad.capture.dispatch.calls import returns_passive_copy
from mpiad.capture.dispatch.registry import register
from mpiad.capture.forms import Recording
from mpiad.capture.instrument.sources import is_library, module_code
from mpiad.capture.loop_state import LateState, StateVariable, worth_starting_early
from mpiad.capture.memory.residuals import Lesson
from mpiad.capture.mpi.itinerary import Diary, Itinerary
from mpiad.capture.recording import Recorder, entry_of, package_of
from mpiad.capture.session import is_representable, passive_copy
from mpiad.capture.solvers.implicit import implicit
from mpiad.trace.spans import site_of
from mpiad.trace.tape import Loss
from mpiad.trace.tape_ops import numpy_semantics

__all__ = [
    "Diary",
    "Itinerary",
    "LateState",
    "Lesson",
    "Loss",
    "Probe",
    "Recorder",
    "Recording",
    "Series",
    "StateVariable",
    "TiedEntries",
    "closes_in",
    "entry_of",
    "implicit",
    "is_library",
    "is_representable",
    "keep_halving",
    "leaves_when_large",
    "module_code",
    "numpy_semantics",
    "package_of",
    "passive_copy",
    "register",
    "returns_passive_copy",
    "script_with_result",
    "site_of",
    "worth_starting_early",
]
