"""The `Diagram` class, which shows itself as text, as a picture or as a page."""

import os
from dataclasses import dataclass
from pathlib import Path

from mpiad import files
from mpiad.diagrams import page, svg, text
from mpiad.diagrams.shapes import Panel, Reason
from mpiad.errors import Site, WrongCall


@dataclass(frozen=True, repr=False)
class Diagram:
    """The communication of a program beside that of its adjoint.

    It prints as text, and displays in Jupyter.
    """

    ranks: list[int]
    panels: list[Panel]
    reasons: list[Reason]
    source: dict[Site, str]  # The lines around the calls.
    verdict: str

    def __repr__(self) -> str:
        return text.render(self.ranks, self.panels, self.reasons)

    def _repr_html_(self) -> str:
        picture = svg.render(self.ranks, self.panels)
        return f'<div style="overflow:auto">{picture}</div>{page.table(self.reasons, {})}'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .svg picture, or an .html page that steps through the messages."""
        path = os.fspath(path)
        check_path(path)
        if path.lower().endswith(".svg"):
            content = svg.render(self.ranks, self.panels)
        else:
            content = page.render(
                Path(path).stem, self.ranks, self.panels, self.reasons, self.source, self.verdict
            )
        with files.replacing(path) as file:
            file.write(content.encode())


def check_path(path: str) -> None:
    """Refuse a path that `Diagram.save` could not write."""
    if not path.lower().endswith((".svg", ".html")):
        raise WrongCall(
            f"Cannot write {path}: a diagram is a picture or a page. "
            "End the name with .svg or .html."
        )
    files.check_writable(path)
