"""The verdict, for people and as JSON."""

import dataclasses
import html
import json
import textwrap
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from mpiad.diagrams import Diagram
from mpiad.mpi_model import NOWHERE, Choice, Fault, Mention, wording

_WIDTH = 110


@dataclass(frozen=True)
class FindingSite:
    rank: int
    file: str
    line: int
    call: str


@dataclass(frozen=True)
class Finding:
    kind: str
    sweep: str
    message: str
    sites: list[FindingSite]

    def __str__(self) -> str:
        return f"{self.kind}{' in the adjoint' * (self.sweep == 'adjoint')}: {self.message}"


@dataclass(frozen=True, repr=False)
class Report:
    """What the verifier found. It is true if it is `ok`, and prints as text."""

    findings: list[Finding]
    gaps: list[str]  # What was not checked, and why.
    ranks: int
    runs: int
    diagram: Diagram | None = dataclasses.field(default=None, compare=False)
    is_reduced: bool = False  # Whether the runs stand for others, as `farms` shows.

    @property
    def complete(self) -> bool:
        """Whether every match that MPI allows was explored."""
        return not self.gaps

    @property
    def ok(self) -> bool:
        """Whether the search is complete and has no finding."""
        return self.complete and not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        ranks = _counted(self.ranks, "rank")
        verdict = _counted(len(self.findings), "finding") if self.findings else "No finding"
        if self.gaps:
            gaps = textwrap.indent("\n".join(self.gaps), "  ")
            runs = _counted(self.runs, "run")
            verdict += f" so far on {ranks}, in {runs}. The result is incomplete:\n{gaps}"
        else:
            explored = f", in all {self.runs:,} runs that MPI's choices allow" * (self.runs > 1)
            if self.is_reduced:
                explored = f", in {self.runs:,} runs that stand for every order of the workers"
            verdict += f" on {ranks}{explored}. That holds for this input and this number of ranks."
        return "\n\n".join([*map(str, self.findings), verdict])

    def _repr_html_(self) -> str:
        picture = self.diagram._repr_html_() if self.diagram else ""
        return f"<pre>{html.escape(repr(self))}</pre>{picture}"

    def json(self) -> str:
        findings = list(map(dataclasses.asdict, self.findings))
        fields = {
            "ok": self.ok,
            "complete": self.complete,
            "gaps": self.gaps,
            "ranks": self.ranks,
            "runs": self.runs,
        }
        return json.dumps({"findings": findings, **fields})


def findings(faults: Sequence[Fault], choices: Sequence[Choice]) -> dict[Hashable, Finding]:
    """The findings of one run, by what makes them the same finding in another.

    Faults on the same lines are one.
    """
    merged: dict[Hashable, tuple[Fault, list[Mention]]] = {}
    for fault in faults:
        key = fault.kind, fault.sweep, frozenset(mention.site for mention in fault.mentions)
        merged.setdefault(key, (fault, []))[1].extend(fault.mentions)
    path = wording.choices(choices) if merged else []
    return {
        key: _finding(fault._replace(mentions=mentions), path)
        for key, (fault, mentions) in merged.items()
    }


def _finding(fault: Fault, path: Sequence[str]) -> Finding:
    lines = [*wording.mentions(fault.mentions), *fault.details]
    if path:
        lines += ["It happens when:", *(f"    {line}" for line in path)]
    if fault.fix:
        lines += textwrap.wrap(f"Fix: {fault.fix}", _WIDTH, subsequent_indent="     ")
    message = fault.headline + "\n" + textwrap.indent("\n".join(lines), "  ")
    return Finding(fault.kind, fault.sweep, message, list(dict.fromkeys(_places(fault.mentions))))


def _places(mentions: Sequence[Mention]) -> Iterator[FindingSite]:
    for mention in mentions:
        if mention.site != NOWHERE:
            yield FindingSite(mention.rank, mention.site.file, mention.site.line, mention.call)
        if step := mention.waiting:
            yield FindingSite(mention.rank, step.site.file, step.site.line, step.call)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
