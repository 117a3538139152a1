"""A diagram as one page, in which the reader steps through the messages."""

import html
import itertools
import os
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mpiad.diagrams.shapes import HEADINGS, Reason, printable
from mpiad.errors import Site


def anchors(source: Mapping[Site, str]) -> dict[Site, int]:
    """The number by which the page knows each line of the source."""
    return {site: number for number, site in enumerate(source)}


def render(
    picture: str, reasons: Sequence[Reason], source: Mapping[Site, str], verdict: str
) -> str:
    template = string.Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.substitute(
        picture=picture,
        table=table(reasons, anchors(source)),
        source="".join(_listing(source)),
        verdict="\n".join(map(_escaped, verdict.split("\n"))),
    )


def table(reasons: Sequence[Reason], lines: Mapping[Site, int]) -> str:
    rows = ["<tr>" + "".join(f"<th>{heading}</th>" for heading in HEADINGS)]
    for reason in reasons:
        cells = "".join(f"<td>{_escaped(str(cell))}</td>" for cell in reason)
        anchor = f' data-line="{lines[reason.site]}"' if reason.site in lines else ""
        rows.append(f"<tr{anchor}>{cells}")
    return "<table>" + "</tr>\n".join(rows) + "</tr></table>" if reasons else ""


def _listing(source: Mapping[Site, str]) -> Iterator[str]:
    for file, lines in itertools.groupby(anchors(source).items(), lambda line: line[0].file):
        yield f"<h2>{_escaped(os.path.basename(file))}</h2>\n"
        for site, anchor in lines:
            if site.line > 1 and Site(file, site.line - 1) not in source:
                yield "<div>...</div>\n"
            text = _escaped(source[site])
            yield f'<div data-line="{anchor}"><span>{site.line}</span>{text}</div>\n'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
