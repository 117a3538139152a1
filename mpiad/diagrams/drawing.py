"""From the verifier's runs to a diagram."""

import linecache
from collections.abc import Collection, Mapping, Sequence

from mpiad.diagrams import calls, reasons, reversal
from mpiad.diagrams.diagram import Diagram
from mpiad.diagrams.panels import Painter
from mpiad.diagrams.shapes import UNPAIRED, Panel
from mpiad.diagrams.stories import Narrator
from mpiad.errors import Site
from mpiad.mpi_model import Fault, Operation, World, diagnosis

_CONTEXT = 10  # Lines of source on each side of a call.
_EXACT = "It has no adjoint, since it carries no floats or complex numbers."
_PASSIVE = "It has no adjoint, since no derivative travels with it."
_UNFINISHED = "There is no adjoint, since the run does not finish."


def draw(
    verdict: str, worlds: Sequence[World], inexact: Collection[Operation] | None = None
) -> Diagram:
    """Draw the first run that has a fault, or else the first run.

    If no adjoint ran in it, one is made up by reversing the `inexact` operations.
    """
    world, faults = _first_with_faults(worlds)
    # A rank that is stuck in a loop that polls has not listed its last step.
    steps = {
        number: list(dict.fromkeys(filter(None, [*rank.steps, rank.step])))
        for number, rank in world.ranks.items()
    }
    lanes = {rank: calls.forward(rank, own) for rank, own in steps.items()}
    adjoint = reversal.observed(lanes, steps)
    has_run = any(adjoint.lanes.values())
    is_finished = not world.is_cut_short and all(
        own and own[-1].wants == "end" for own in steps.values()
    )
    if has_run or is_finished:
        why_none = _PASSIVE
        if inexact is not None and not has_run:
            adjoint = reversal.mirrored(lanes, inexact)
            why_none = _EXACT
        panels = _both_panels(lanes, adjoint, Narrator(lanes, adjoint, why_none), faults)
        table = reasons.table(lanes, adjoint, why_none)
    else:
        narrator = Narrator(lanes, adjoint, _UNFINISHED)
        forward = Painter(lanes, lambda _: UNPAIRED, narrator).panel("forward", faults)
        panels = [forward, Panel("adjoint", 0, [], [], [], [_UNFINISHED])]
        table = []
    source = _source({mark.site for panel in panels for mark in panel.marks})
    return Diagram(list(steps), panels, table, source, verdict)


def _first_with_faults(worlds: Sequence[World]) -> tuple[World, list[Fault]]:
    for world in worlds:
        if faults := diagnosis.faults(world):
            return world, faults
    return worlds[0], []


def _both_panels(
    lanes: calls.Lanes, adjoint: reversal.AdjointRun, narrator: Narrator, faults: Sequence[Fault]
) -> list[Panel]:
    twins = _twins(adjoint.origins)
    forward = Painter(lanes, twins.get, narrator)
    counterparts = {op for op, origin in adjoint.origins.items() if forward.shows(origin)}
    backward = Painter(adjoint.lanes, lambda op: twins.get(op, UNPAIRED), narrator, counterparts)
    return [forward.panel("forward", faults), backward.panel("adjoint", faults)]


def _twins(origins: Mapping[Operation, Operation]) -> dict[Operation, int]:
    """A number for each message or collective, which all its ends and their adjoints share."""
    numbers: dict[object, int] = {}
    twins = {}
    for adjoint, origin in origins.items():
        message = origin.round or calls.companions(origin)[0]
        twins[adjoint] = twins[origin] = numbers.setdefault(message, len(numbers))
    return twins


def _source(sites: Collection[Site]) -> dict[Site, str]:
    """The text of the lines around these."""
    for file in {site.file for site in sites}:
        linecache.checkcache(file)
    near = {
        Site(site.file, site.line + offset)
        for site in sites
        for offset in range(-_CONTEXT, _CONTEXT + 1)
    }
    return {
        site: line.rstrip()
        for site in sorted(near)
        if (line := linecache.getline(site.file, site.line))
    }
