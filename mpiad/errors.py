"""The exceptions, and the places in the user's program that they name."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_PLUMBING = ("mpiad", "jax", "jaxlib", "mpi4py", "contextlib", "importlib")


class Error(Exception):
    """The base of every exception that mpiad raises."""

    __module__ = "mpiad"


class LostDerivative(Error):
    """Active data went where mpiad cannot follow, and the gradient would be wrong without it."""

    __module__ = "mpiad"


class WrongCall(Error):
    """The command line asks for something that cannot be done."""


class Site(NamedTuple):
    """A line of the user's program, and the variable that it assigns, if any."""

    file: str
    line: int
    variable: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


_blamed: ContextVar[Site | None] = ContextVar("blamed", default=None)


@contextmanager
def blaming(site: Site) -> Iterator[None]:
    """Have errors in the block name this site.

    This is for code on one of XLA's threads, where no line of the user's is on the stack.
    """
    token = _blamed.set(site)
    try:
        yield
    finally:
        _blamed.reset(token)


def user_site(start: FrameType | None = None) -> Site:
    """The innermost line on the stack that belongs to neither mpiad, JAX nor mpi4py."""
    if site := _blamed.get():
        return site
    frame = start or sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def located(text: str, site: Site | None = None) -> str:
    """`text` under a heading with this rank and the user's line, by default the one now running."""
    from mpi4py import MPI  # Not at the top: failing to load MPI is itself an `Error`.

    site = site or user_site()
    source = linecache.getline(site.file, site.line).strip()
    quotation = f"    {source}\n" if source else ""
    return f"rank {MPI.COMM_WORLD.rank}, {site}\n{quotation}{text}"


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback as the user's program alone would have made it."""
    kept = []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
