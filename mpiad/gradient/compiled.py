"""Compiled adjoints, kept for as long as calls keep producing the same program."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

from mpiad import compat, transform
from mpiad.errors import Site, user_site
from mpiad.gradient.capture import Captured
from mpiad.recorder import Whole
from mpiad.runtime import backend, progress
from mpiad.runtime.compiling import compile_ahead
from mpiad.transform import Wanted

T = TypeVar("T")

_KEPT = 32
_programs: OrderedDict[Hashable, "Compiled"] = OrderedDict()


class Compiled:
    """Nothing here is collective: one rank may have to compile where the others do not."""

    def __init__(self, program: compat.Program, is_traced: bool) -> None:
        self.program, self._is_traced = program, is_traced
        self.comms = transform.communicators(program)
        self.epsilon = transform.coarsest_epsilon(program)
        self.reports = any(map(transform.is_a_report, transform.equations(program)))
        self._made: dict[Hashable, Any] = {}

    @staticmethod
    def of(captured: Captured) -> "Compiled":
        assert isinstance(captured.program, Whole)
        key, stage = captured.program
        programs = backend.model.programs() if backend.model else _programs
        return remembered(programs, key, lambda: Compiled(stage(), not captured.is_recorded))

    def sharing(self, local_inputs: Sequence[bool], members: tuple[int, ...]) -> list[transform.Sharing]:
        key = "sharing", tuple(local_inputs), members
        inputs = transform.sharing_of_inputs(local_inputs)
        return self._once(key, lambda: transform.sharing(self.program, inputs, members))

    def first_shortcut(self, arguments: int) -> Site | None:
        """The line of a decision that depends on the first inputs, and may skip work."""

        def site() -> Site | None:
            active = [position < arguments for position in range(len(self.program.in_avals))]
            eqn = transform.first_shortcut(self.program, active)
            return (compat.site_of(eqn) or user_site()) if eqn else None

        return cast(Site | None, self._once(("shortcut", arguments), site))

    def tail(self, inputs: Sequence[Any], arguments: int) -> frozenset[str]:
        return transform.describe(self._once("tail", lambda: transform.tails(self.program)[0]), inputs, arguments)

    def joined(self, wanted: Wanted) -> Callable[..., Any]:
        return self._once(("joined", wanted), lambda: _compile(*self._adjoint(wanted).joined()))

    def split(self, wanted: Wanted) -> list[Callable[..., Any]]:
        def halves() -> list[Callable[..., Any]]:
            split = self._adjoint(wanted).split()
            return [split.keeping_arguments(_compile(*split.sweep)), _compile(*split.reverse)]

        return self._once(("split", wanted), halves)

    def forward(self, wanted: Wanted) -> Callable[..., Any]:
        return self._once(("forward", wanted), lambda: _compile(*self._adjoint(wanted).forward()))

    def second_order(self, wanted: Wanted) -> Callable[..., Any]:
        return self._once(("second order", wanted), lambda: _compile(*self._adjoint(wanted).second_order()))

    def treated(self, care: transform.Care, active: Sequence[bool]) -> compat.Program:
        """At moved arguments, a traced program runs in single precision at least."""
        program = transform.treated(self.program, care)
        return transform.widened(program, active) if self._is_traced and care is transform.Care.PINNED else program

    def _adjoint(self, wanted: Wanted) -> transform.Adjoint:
        others = [False] * (len(self.program.out_avals) - len(wanted.seeded))
        program = self.treated(wanted.care, wanted.active)
        return transform.Adjoint(program, wanted.active, [*wanted.seeded, *others], wanted.care, wanted.budget)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def remembered(kept: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    """What was used longest ago makes room."""
    if key not in kept:
        kept[key] = make()
        if len(kept) > _KEPT:
            kept.popitem(last=False)
    kept.move_to_end(key)
    return kept[key]


def _compile(function: Callable[..., Any], shapes: tuple[Any, ...]) -> Callable[..., Any]:
    with progress.doing(lambda: "compiling"):
        return (backend.model.compile if backend.model else compile_ahead)(function, shapes)
