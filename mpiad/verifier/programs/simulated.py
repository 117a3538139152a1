"""`import mpiad` on a simulated rank.

The ranks share mpiad's modules, and each has its own of their variables.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mpiad.capture.dispatch import hooks
from mpiad.capture.instrument import heap
from mpiad.compat.cpython import replaced
from mpiad.runtime import startup
from mpiad.runtime.backend import PerRank
from mpiad.verifier.modules import Modules
from mpiad.verifier.mpi import Process
from mpiad.verifier.mpi.communicators import lookup
from mpiad.verifier.programs import backend
from mpiad.verifier.surroundings import Surroundings


@contextmanager
def installed(waiting: Callable[[], Iterable[Modules]]) -> Iterator[None]:
    """Put mpiad on the model. `waiting` gives the modules of the ranks that are not running."""
    own = functools.partial(_own_instances, waiting, heap.instances)
    with backend.installed(), replaced(heap, instances=own):
        yield


def join(process: Process, surroundings: Surroundings) -> None:
    """Give a rank its own of mpiad's variables, and its default communicator."""
    for variable in PerRank.every:
        surroundings.own(variable, value=variable.initial())
    surroundings.own(hooks, **hooks.PER_RANK)
    surroundings.exit_handlers.insert(0, lambda: backend.runtime().settle(0))
    world = lookup(process, startup.private_world())
    world.context = world.context._replace(name="the default communicator of mpiad.ops")


def _own_instances(
    waiting: Callable[[], Iterable[Modules]],
    everyones: Callable[..., list[list[object]]],
    *classes: type,
) -> list[list[object]]:
    """Find instances as `heap.instances` does, but leave out the other ranks' code.

    The recorder must not touch the code of a rank that is in the middle of its own recording.
    """
    foreign = {id(namespace) for modules in waiting() for namespace in modules.namespaces()}
    return [
        [x for x in found if id(getattr(x, "__globals__", x)) not in foreign]
        for found in everyones(*classes)
    ]
