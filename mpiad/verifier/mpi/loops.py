"""The loops around the code that is running: whether they must end, and how far they have come."""

import ast
import collections
import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import numpy as np

from mpiad.scripts import is_library

_ENDLESS = {"count", "cycle", "repeat", "iter"}
_CONTAINERS = list, tuple, dict, set, collections.deque

_passes = itertools.count()


class _SourceLoop(NamedTuple):
    lines: range
    is_bounded: bool
    tested: Sequence[Sequence[str]]  # What its tests look at: names, each with its attributes.


def are_bounded() -> bool:
    """Whether this call is in loops, and all of them run over a range or the like."""
    kinds = [loop.is_bounded for _, loop in _around(sys._getframe())]
    return bool(kinds) and all(kinds)


def progress(caller: FrameType | None) -> Hashable:
    """A value that changes from one pass to the next if the loops are getting nearer their end.

    That of a `while` loop has the integers and the lengths that its tests look at. Floats are
    left out, since they are mostly times.
    """
    loops = list(_around(caller))
    if all(loop.is_bounded for _, loop in loops):
        return next(_passes)
    return tuple(_count(frame, names) for frame, loop in loops for names in loop.tested)


def _count(frame: FrameType, names: Sequence[str]) -> int | None:
    value = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:]:
        value = getattr(value, "__dict__", {}).get(name)
    if isinstance(value, _CONTAINERS):
        return len(value)
    return int(value) if isinstance(value, int | np.integer) else None


def _around(innermost: FrameType | None) -> Iterator[tuple[FrameType, _SourceLoop]]:
    for frame, line in traceback.walk_stack(innermost):
        if frame.f_code.co_qualname == "Process.run":  # The loops beyond it are the search's.
            return
        for loop in _loops(frame.f_code.co_filename):
            if line in loop.lines:
                yield frame, loop


@functools.lru_cache(maxsize=256)
def _loops(file: str) -> list[_SourceLoop]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    found = []
    for node in ast.walk(tree):
        # A library's `for` says nothing of the program, but it may well poll in a `while`.
        if isinstance(node, ast.While) or (isinstance(node, ast.For) and not is_library(file)):
            names = (
                getattr(part, "id", getattr(part, "attr", ""))
                for part in ast.walk(getattr(node, "iter", node))
            )
            is_bounded = isinstance(node, ast.For) and _ENDLESS.isdisjoint(names)
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            found.append(_SourceLoop(lines, is_bounded, [] if is_bounded else _tested(node)))
    return found


def _tested(loop: ast.While | ast.For) -> list[list[str]]:
    tests = [node.test for node in ast.walk(loop) if isinstance(node, ast.While | ast.If)]
    parts = (part for test in tests for part in ast.walk(test))
    texts = {ast.unparse(part) for part in parts if isinstance(part, ast.Name | ast.Attribute)}
    paths = [text.split(".") for text in sorted(texts)]
    return [path for path in paths if all(name.isidentifier() for name in path)]
