"""A tape whose sites also say which of the user's calls were running, and what numbers they held.

The printer needs both, to keep the user's functions and names. Finding them costs a walk up the
stack for each node, so no other recording has such a tape. Neither changes what is computed.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from mpiad.errors import Site
from mpiad.scripts.libraries import is_library
from mpiad.trace.tape import Marker, Tape

_NUMBERS = (int, float, np.float64, np.int64)
_LARGEST_DICT = 100  # A larger one holds data, and no parameters.
_serials = itertools.count(1)


class UserCall(NamedTuple):
    """One run of a function of the user's."""

    function: str
    parameters: tuple[str, ...]
    caller: Site
    serial: int  # Tells it from other runs.


Calls = tuple[UserCall, ...]  # The outermost is first. The differentiated function is not there.


class SiteInCall(Site):
    """A site in one run of its function. It equals the plain site, so iterations stay equal."""

    calls: Calls = ()
    # The numbers that the line could read when it first ran, by names such as `dt` or `self.west`.
    numbers: Mapping[str, float] = {}
    serial: int = 0  # Tells it from every other such site.

    def within(self, calls: Calls) -> "SiteInCall":
        """The same line, as if it were directly in these calls."""
        return in_calls(self, calls, self.numbers)


def new_call(function: str, parameters: tuple[str, ...], caller: Site) -> UserCall:
    return UserCall(function, parameters, caller, next(_serials))


def in_calls(site: Site, calls: Calls, numbers: Mapping[str, float]) -> SiteInCall:
    found = SiteInCall(*site)
    found.calls, found.numbers, found.serial = calls, numbers, next(_serials)
    return found


def line_of(site: Site) -> tuple[Site, ...]:
    """The lines that lead to a site, and the site. All iterations of a loop have the same."""
    calls = site.calls if isinstance(site, SiteInCall) else ()
    return *(call.caller for call in calls), site


def shared_calls(first: Calls, second: Calls) -> Calls:
    """The calls that both stacks are in."""
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))
    return tuple(call for call, _ in pairs)


class TapeWithCalls(Tape):
    """A tape whose `site` is a `SiteInCall`.

    It holds no frame, which would keep the program's objects alive. So a run of a function counts
    as ended once the stack is seen without it: at a node, or at the start of an iteration.
    """

    def __init__(self) -> None:
        self._outside = {id(frame) for frame in _stack() if not _is_library(frame)}
        self.tracked: Container[int] = ()  # The ids of the numbers that are no constants.
        # Gets each marker before the tape does, with the user's frames.
        self.on_marker: Callable[[Marker, list[FrameType]], None] = lambda marker, frames: None
        self._calls: Calls = ()
        self._origins: list[tuple[CodeType, int]] = []  # The code and caller's place of each call.
        self._sites: dict[Site, SiteInCall] = {}  # Those of the present calls.
        self._numbers_by_line: dict[tuple[Site, ...], Mapping[str, float]] = {}
        super().__init__()

    @property
    def site(self) -> Site:
        frames = self._look()
        if (site := self._sites.get(self._site)) is None:
            line = *(call.caller for call in self._calls), self._site
            if line not in self._numbers_by_line:
                is_there = frames and frames[-1].f_code.co_filename == self._site.file
                self._numbers_by_line[line] = (
                    _numbers_in(frames[-1], self.tracked) if is_there else {}
                )
            site = in_calls(self._site, self._calls, self._numbers_by_line[line])
            self._sites[self._site] = site
        return site

    @site.setter
    def site(self, site: Site) -> None:
        self._site = site

    def mark(self, marker: Marker) -> None:
        if frames := self._look():
            self.on_marker(marker, frames)
        super().mark(marker)

    def _look(self) -> list[FrameType]:
        """Bring the calls up to date, and return the user's frames, the outermost first."""
        recorded = itertools.takewhile(lambda frame: id(frame) not in self._outside, _stack())
        frames = [frame for frame in recorded if not _is_library(frame)][::-1]
        # A comprehension or a lambda counts as a part of the function that it is in.
        pairs = [pair for pair in itertools.pairwise(frames) if pair[1].f_code.co_name[0] != "<"]
        origins = [(frame.f_code, caller.f_lasti) for caller, frame in pairs]
        if origins != self._origins:
            same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(origins, self._origins))
            running = len(list(same))
            self._calls = (*self._calls[:running], *itertools.starmap(_call, pairs[running:]))
            self._origins = origins
            self._sites = {}
        return frames


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_library(frame: FrameType) -> bool:
    return is_library(frame.f_code.co_filename)


def _call(caller: FrameType, frame: FrameType) -> UserCall:
    code = frame.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    site = Site(caller.f_code.co_filename, caller.f_lineno or 0)
    return new_call(code.co_name, parameters, site)


def _numbers_in(frame: FrameType, tracked: Container[int]) -> dict[str, float]:
    """The passive numbers in a frame's variables, and in those objects that its code names."""
    code = frame.f_code
    mentioned = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    found = {**frame.f_globals, **frame.f_locals}
    for name in mentioned & found.keys():
        thing = found[name]
        if type(thing) is dict and len(thing) <= _LARGEST_DICT:
            found |= {f"{name}[{key!r}]": x for key, x in thing.items() if type(key) is str}
            continue
        with contextlib.suppress(AttributeError, TypeError):
            held = object.__getattribute__(thing, "__dict__")  # The user's own must not run.
            found |= {f"{name}.{key}": held[key] for key in code.co_names if key in held}
    return plain_numbers({name: x for name, x in found.items() if id(x) not in tracked})


def plain_numbers(things: Mapping[str, Any]) -> dict[str, float]:
    """The real numbers among named things, as Python's own."""
    numbers = {name: x for name, x in things.items() if type(x) in _NUMBERS}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in numbers.items()}
