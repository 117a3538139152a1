"""`import mpiad` on a simulated rank.

The ranks share mpiad's modules, and each has its own of their variables.
"""

import functools
from typing import TYPE_CHECKING, Any

from mpiad import public  # noqa: F401, RUF100
from mpiad.capture.dispatch import hooks
from mpiad.capture.memory import reach
from mpiad.runtime import startup
from mpiad.runtime.backend import PerRank
from mpiad.runtime.replacing import replaced
from mpiad.verifier.mpi.communicators import lookup
from mpiad.verifier.programs import backend

if TYPE_CHECKING:
    from mpiad.verifier.ranks import Rank, Simulation

# Every recorded operation reads these, so they are plain globals and no `PerRank`.
RECORDING = ("_session", "_numbers", "_swap")


def join(rank: "Rank") -> None:
    simulation, surroundings = rank.simulation, rank.surroundings
    if not simulation.uses_mpiad:
        simulation.uses_mpiad = True
        simulation.stack.enter_context(backend.installed())
        own = functools.partial(_own_instances, simulation, reach.instances)
        simulation.stack.enter_context(replaced(reach, instances=own))
    for variable in PerRank.every:
        surroundings.own(variable, value=variable.initial())
    surroundings.own(hooks, **dict.fromkeys(RECORDING))
    surroundings.exit_handlers.insert(0, lambda: backend.runtime().settle(0))
    world = lookup(rank.process, startup.private_world())
    world.context = world.context._replace(name="the default communicator of mpiad.ops")


def _own_instances(simulation: "Simulation", everyones: Any, *classes: type) -> list[list[Any]]:
    """The recorder must not touch the code of a rank that is in the middle of its own recording."""
    others = (rank.surroundings.modules for rank in simulation.ranks if not rank.is_running)
    foreign = {id(namespace) for modules in others for namespace in modules.namespaces()}
    return [
        [x for x in found if id(getattr(x, "__globals__", x)) not in foreign]
        for found in everyones(*classes)
    ]
