"""Plots and progress bars, which change nothing."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpiad.capture.dispatch import iteration
from mpiad.capture.dispatch.packages import name_of, package_of
from mpiad.capture.session import Call, Handler, Session


def is_shown(thing: object) -> bool:
    """Whether this is a bar or a part of a plot."""
    return package_of(type(thing)) in HANDLERS


def show(session: Session, call: Call, what: str = "") -> object:
    """Make a call that draws, and lose what comes back from it.

    That may have been computed from the data, as a histogram's counts and a contour's points are.
    """
    result = call.run()
    # Searching a whole figure on every call would be slow, so its parts answer for themselves.
    things = call.function, *call.things
    causes = [*filter(None, map(session.shadow.cause, filter(is_shown, things)))]
    causes += session.causes(itertools.filterfalse(is_shown, things))
    if causes:
        is_setter = result is None or result is True  # A bar's `update` says whether it has drawn.
        reason = f"mpiad has no derivative for {what or name_of(call.function)}."
        for part in filter(is_shown, call.args[:1]) if is_setter else _made(session, result):
            session.lose(part, causes, reason)
    return result


def _made(session: Session, result: Any) -> Iterator[object]:
    """The new numbers, arrays, iterators and parts of plots in a result."""
    if type(result) in (list, tuple):
        for item in result:
            yield from _made(session, item)
    elif isinstance(result, np.ndarray | float):
        if not session.shadow.knows(result):
            yield result
    elif isinstance(result, Iterator) or is_shown(result):
        yield result


def _progress(session: Session, call: Call) -> object:
    """Make a progress bar, which hands on the elements of what it is given."""

    def seen(thing: object) -> object:
        return iteration.elements(session, thing, call.site) if session.touches(thing) else thing

    is_bar = package_of(call.function) == "tqdm" and isinstance(call.function, type)
    if not is_bar and getattr(call.function, "__name__", "") != "track":
        return show(session, call)
    args = [*map(seen, call.args)]
    return call.function(*args, **{name: seen(thing) for name, thing in call.kwargs.items()})


# By package.
HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("matplotlib", "mpl_toolkits", "seaborn", "plotly", "IPython"), show),
    **dict.fromkeys(("tqdm", "rich"), _progress),
}
