"""What one recording knows about the kernels that it has met."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mpiad.errors import Site
from mpiad.typing import UserFunction

Watch = Callable[[UserFunction], UserFunction]  # What to call in place of a function.
WatchAt = Callable[[Site, UserFunction], UserFunction]  # The same, for a call from any line.
Place = tuple[int, Site]  # The identity of a kernel, and a line that calls it.


@dataclass
class LoggedMessage:
    """A call of numba-mpi, with copies of its arguments and of what it has received."""

    name: str
    arguments: list[object]
    request: np.ndarray | None = None
    received: np.ndarray | None = None


@dataclass
class KernelState:
    """Get it with `session.kept`."""

    # The recorder's `calls.intercept`, for the operators and properties of jitclasses.
    intercept: Callable[[UserFunction, Site], UserFunction] = field(init=False)
    is_listening: bool = False  # To numba's compiler.
    is_in_a_kernel: bool = False  # Whether a kernel's Python function is running.
    # A call of a kernel that may draw random numbers, which a replay would not draw again.
    draws_at: Site | None = None
    untranslated: set[Place] = field(default_factory=set)
    # The translations that have been compared with their compiled kernels, each with the line.
    compared: set[tuple[object, Site]] = field(default_factory=set)
    # The outputs in which a Python function differs from its kernel on moved inputs. None for all.
    differences: dict[Place, set[int] | None] = field(default_factory=dict)
    # One for each running kernel that communicates and is recorded as Python.
    message_logs: list[list[LoggedMessage]] = field(default_factory=list)
