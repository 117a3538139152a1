"""From the verifier's runs to a diagram."""

import dataclasses
import linecache
from collections.abc import Collection, Hashable, Sequence

from mpiad.diagrams import calls, reasons, reversal
from mpiad.diagrams.diagram import Diagram
from mpiad.diagrams.panels import Painter
from mpiad.diagrams.shapes import UNPAIRED, Panel
from mpiad.errors import Site
from mpiad.verifier import diagnosis
from mpiad.verifier.model import Fault, Operation, World
from mpiad.verifier.report import Report

_CONTEXT = 10  # Lines of source on each side of a call.
_MOST_UNASKED = 20_000  # Requests in a run that is drawn in case its report is displayed.
_EXACT = "nothing: it carries no inexact numbers"
_PASSIVE = "nothing: no derivative travels with it"
_UNFINISHED = "None, since the run does not finish."


def illustrated(report: Report, worlds: Sequence[World]) -> Report:
    if any(world.posted > _MOST_UNASKED for world in worlds):
        return report
    return dataclasses.replace(report, diagram=draw(report, worlds))


def draw(
    report: Report, worlds: Sequence[World], inexact: Collection[Operation] | None = None
) -> Diagram:
    """The first run with a fault, or else the first.

    If it has no adjoint, the `inexact` operations are reversed.
    """
    world, faults = _telling(worlds) if report.findings else (worlds[0], [])
    # A rank that is stuck in a loop that polls has not listed its last step.
    steps = {
        n: list(dict.fromkeys(filter(None, [*rank.steps, rank.step])))
        for n, rank in world.ranks.items()
    }
    lanes = {rank: calls.forward(rank, own) for rank, own in steps.items()}
    adjoint, passive = reversal.observed(lanes, steps), _PASSIVE
    has_run = any(adjoint.lanes.values())
    is_finished = not world.is_cut_short and all(
        own and own[-1].wants == "end" for own in steps.values()
    )
    if inexact is not None and is_finished and not has_run:
        adjoint, passive = reversal.mirrored(lanes, inexact), _EXACT
    twins = _twins(adjoint.origins)
    if has_run or is_finished:
        panels = [
            Painter(lanes, twins.get).panel("forward", faults),
            Painter(adjoint.lanes, lambda operation: twins.get(operation, UNPAIRED)).panel(
                "adjoint", faults
            ),
        ]
        table = reasons.table(lanes, adjoint, passive)
    else:
        panels = [
            Painter(lanes, lambda _: UNPAIRED).panel("forward", faults),
            Panel("adjoint", 0, [], [], [], [_UNFINISHED]),
        ]
        table = []
    return Diagram(
        list(steps), panels, table, _source({m.site for p in panels for m in p.marks}), str(report)
    )


def _telling(worlds: Sequence[World]) -> tuple[World, list[Fault]]:
    return next(
        ((world, faults) for world in worlds if (faults := diagnosis.faults(world))),
        (worlds[0], []),
    )


def _twins(origins: dict[Operation, Operation]) -> dict[Operation, int]:
    """A fold draws another iteration in each sweep, so messages between the same ranks and lines
    share a number.
    """
    numbers: dict[Hashable, int] = {}
    twins = {}
    for adjoint, origin in origins.items():
        if origin.round:
            first = origin.round.operations[min(origin.round.operations)]
            key: Hashable = origin.context.key, first.site
        else:
            key = tuple((end.rank, end.site) for end in calls.companions(origin))
        twins[adjoint] = twins[origin] = numbers.setdefault(key, len(numbers))
    return twins


def _source(sites: Collection[Site]) -> dict[Site, str]:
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
