"""A diagram as one page, in which the reader steps through the messages.

Everything is written out here, with the user's text escaped: a section for each step, a picture for
each sweep, the source and the table. page.js only shows, marks and scrolls these. They refer to
each other by the number of a step (`data-step`), of a line of the source (`data-line`), and by the
place of a call in its picture (`data-call`).
"""

import html
import itertools
import os
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mpiad.diagrams import svg
from mpiad.diagrams.shapes import HEADINGS, UNPAIRED, Connector, Panel, Reason, printable
from mpiad.errors import Site


def render(
    name: str,
    ranks: Sequence[int],
    panels: Sequence[Panel],
    reasons: Sequence[Reason],
    source: Mapping[Site, str],
    verdict: str,
) -> str:
    """The page. `name` starts its title, and `source` has the lines around the calls."""
    lines = {site: number for number, site in enumerate(source)}
    steps = [(panel.sweep, link) for panel in panels for link in panel.links if link.story]
    numbers = {link: number for number, (_, link) in enumerate(steps, 1)}
    return string.Template(_part("page.html")).substitute(
        title=_escaped(_title(name, len(ranks), source)),
        style=_part("page.css"),
        script=_part("page.js"),
        stories="\n".join(_stories(steps, source, lines)),
        pictures="\n".join(_picture(ranks, panel, numbers) for panel in panels),
        source="".join(_listing(source, lines)),
        table=table(reasons, lines),
        verdict="\n".join(map(_escaped, verdict.split("\n"))),
    )


def table(reasons: Sequence[Reason], lines: Mapping[Site, int]) -> str:
    rows = ["<tr>" + "".join(f"<th>{heading}</th>" for heading in HEADINGS)]
    for reason in reasons:
        cells = "".join(f"<td>{_escaped(str(cell))}</td>" for cell in reason)
        anchor = f' data-line="{lines[reason.site]}"' if reason.site in lines else ""
        rows.append(f"<tr{anchor}>{cells}")
    return "<table>" + "</tr>\n".join(rows) + "</tr></table>" if reasons else ""


def _part(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _title(name: str, ranks: int, source: Mapping[Site, str]) -> str:
    programs = ", ".join(dict.fromkeys(os.path.basename(site.file) for site in source))
    return f"{name}: {programs or 'no messages'} on {ranks} rank{'s' * (ranks > 1)}"


def _stories(
    steps: Sequence[tuple[str, Connector]], source: Mapping[Site, str], lines: Mapping[Site, int]
) -> Iterator[str]:
    """A hidden section for each step, which links to its counterpart in the other sweep."""
    paired = {(sweep, link.twin): number for number, (sweep, link) in enumerate(steps, 1)}
    for sweep, link in steps:
        assert link.story
        other = "adjoint" if sweep == "forward" else "forward"
        twin = None if link.twin in (None, UNPAIRED) else paired.get((other, link.twin))
        sites = [site for site in link.sites if site in source]
        texts = {
            "line": "<br>".join(
                f"{_escaped(str(site))} <code>{_escaped(source[site].strip())}</code>"
                for site in sites
            ),
            "forward": _escaped(link.story.forward),
            "adjoint": _escaped(link.story.adjoint),
            "reason": re.sub("`(.*?)`", r"<code>\1</code>", _escaped(link.story.reason)),
        }
        if twin:
            texts[other] += f' <button data-step="{twin}">Step {twin}</button>'
        entries = "".join(
            f"<dt>{heading.capitalize()}</dt><dd>{text}</dd>"
            for heading, text in texts.items()
            if text
        )
        anchors = " ".join(str(lines[site]) for site in sites)
        calls = " ".join(svg.call_name(sweep, call) for call in link.calls)
        yield (
            f'<dl hidden data-sweep="{sweep}" data-twin="{twin or ""}" data-lines="{anchors}" '
            f'data-calls="{calls}">{entries}</dl>'
        )


def _picture(ranks: Sequence[int], panel: Panel, steps: Mapping[Connector, int]) -> str:
    heading = f"<h2>{panel.sweep.capitalize()}</h2>"
    pane = f'<div class="pane">{svg.for_page(ranks, panel, steps)}</div>'
    return f'<section id="{panel.sweep}">{heading}{pane}</section>'


def _listing(source: Mapping[Site, str], lines: Mapping[Site, int]) -> Iterator[str]:
    for file, sites in itertools.groupby(source, lambda site: site.file):
        yield f"<h2>{_escaped(os.path.basename(file))}</h2>\n"
        for site in sites:
            if site.line > 1 and Site(file, site.line - 1) not in source:
                yield "<div>...</div>\n"
            text = _escaped(source[site])
            yield f'<div data-line="{lines[site]}"><span>{site.line}</span>{text}</div>\n'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
