"""Whether the code that is running could repeat for ever."""

import ast
import functools
import linecache
import sys
import traceback

from mpiad.scripts import is_library

_ENDLESS = {"count", "cycle", "repeat", "iter"}


def are_bounded() -> bool:
    """Whether this call is in loops, and all of them run over a range or the like."""
    kinds = [
        is_bounded
        for frame, line in traceback.walk_stack(sys._getframe())
        for lines, is_bounded in _loops(frame.f_code.co_filename)
        if line in lines
    ]
    return bool(kinds) and all(kinds)


@functools.lru_cache(maxsize=256)
def _loops(file: str) -> list[tuple[range, bool]]:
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
            found.append((range(node.lineno, (node.end_lineno or 0) + 1), is_bounded))
    return found
