"""Verifying a whole script on simulated ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from mpiad.mpi_model import Operation, World
from mpiad.scripts import Script
from mpiad.verifier.farms import reduction
from mpiad.verifier.ranks import Main, Simulation
from mpiad.verifier.report import Report
from mpiad.verifier.search import Budget, RunSearch


def verify(
    script: Script,
    size: int,
    budget: Budget,
    main: Main | None = None,
    quietly: Callable[[], AbstractContextManager[object]] = nullcontext,
    worlds: list[World] | None = None,
    on_post: Callable[[Operation], None] | None = None,
    start_mpiad: Callable[[], None] = lambda: None,
) -> Report:
    """Search the runs of a script on so many ranks.

    Args:
        main: What each rank calls with its globals, by default to run the script.
        quietly: Is around all runs but the first.
        worlds: Gets each run, whose ranks' steps are its events.
        on_post: Sees each operation while it still has its data.
        start_mpiad: For a process that has put off mpiad's start-up, as the command does.
    """
    code = compile(script.tree, script.path, "exec", dont_inherit=True)
    search = RunSearch(range(size), budget)
    simulation = Simulation(script, start_mpiad)

    def run(world: World, main: Main = main or (lambda namespace: exec(code, namespace))) -> None:
        world.on_post = on_post
        with nullcontext() if world.is_first else quietly():
            simulation.run(world, main)
        if worlds is not None:
            worlds.append(world)

    def reduce(sample: World) -> bool:
        master = None if simulation.uses_mpiad else reduction.master_of(sample, budget.runs)
        if master is not None:
            reduction.Farm(script, master, search, run, simulation.process).explore(sample)
        return master is not None

    with simulation.running():
        return search.explore(run, None if main else reduce)
