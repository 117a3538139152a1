"""Whether a program that has just run could run again without harm to anything that lasts.

It could if it only reads files, writes others from their start, and prints. Appending to a file, or
saving a checkpoint that it has also looked for, would do the second time what the user never asked.
"""

import functools
import os
from types import FunctionType
from typing import Any

from mpiad.capture.dispatch.packages import package_of
from mpiad.capture.numba import numba_kinds
from mpiad.capture.outside import libraries
from mpiad.capture.outside.libraries import CallEffect
from mpiad.capture.outside.witness import unbound
from mpiad.errors import Site
from mpiad.typing import UserFunction

_HARMLESS = (CallEffect.PURE, CallEffect.MESSAGE, CallEffect.CLOCK)
_MOVING = frozenset({"remove", "unlink", "rename", "replace"})


class Rerun:
    """Watches a run's calls, as the session's `on_call`."""

    def __init__(self) -> None:
        self._may_harm = False
        # Without their suffixes, since a library may add one.
        self._read: set[str] = set()
        self._written: set[str] = set()

    @property
    def is_harmless(self) -> bool:
        return not self._may_harm and self._read.isdisjoint(self._written)

    def seen(self, target: object, called: UserFunction, site: Site) -> UserFunction:
        """What to call in place of `called`, which stands for `target`."""
        function, bound = unbound(target)
        is_users = isinstance(function, FunctionType | type) and libraries.is_users(None, function)
        if is_users or numba_kinds.is_kernel(function) or package_of(function) == "argparse":
            return called
        if (effect := libraries.effect_of(function)) in _HARMLESS:
            return called
        is_moving = getattr(function, "__name__", "") in _MOVING
        self._may_harm |= is_moving or effect in (CallEffect.WORLD, CallEffect.UNKNOWN)
        return functools.partial(self._call, effect, bound, called)

    def _call(
        self,
        effect: CallEffect,
        bound: tuple[object, ...],
        called: UserFunction,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        given = (*bound, *args)
        writes = effect is CallEffect.OUTPUT
        if effect is CallEffect.OPEN:
            mode = str(given[1] if given[1:] else kwargs.get("mode", "r"))
            self._may_harm |= not set(mode).isdisjoint("ax+")
            writes = "w" in mode
        for path in (*given[:2], *kwargs.values()):
            if isinstance(path, str | os.PathLike):
                name = os.path.splitext(os.path.abspath(path))[0]
                (self._written if writes else self._read).add(name)
                break
        return called(*args, **kwargs)
