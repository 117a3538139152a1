"""Verifying a whole script on simulated ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mpiad.mpi_model import Operation, World
from mpiad.scripts import Script
from mpiad.verifier.ranks import Simulation
from mpiad.verifier.report import Report
from mpiad.verifier.search import Budget, explore


def verify(
    script: Script,
    size: int,
    budget: Budget,
    main: Callable[[dict[str, Any]], None] | None = None,
    quietly: Callable[[], AbstractContextManager[Any]] = nullcontext,
    worlds: list[World] | None = None,
    on_post: Callable[[Operation], None] | None = None,
    start_mpiad: Callable[[], None] = lambda: None,
) -> Report:
    """Each rank calls `main` with its globals, by default to run the script.

    All runs but the first go `quietly`.

    `worlds` gets each run, whose ranks' steps are its events.

    A process that has put off mpiad's start-up, as the command does, passes it as `start_mpiad`.
    """
    code = compile(script.tree, script.path, "exec", dont_inherit=True)
    with Simulation(
        script, main or (lambda namespace: exec(code, namespace)), start_mpiad
    ).running() as simulation:

        def run(world: World) -> None:
            world.on_post = on_post
            with quietly() if world.plan else nullcontext():
                simulation.run(world)
            if worlds is not None:
                worlds.append(world)

        return explore(range(size), run, budget)
