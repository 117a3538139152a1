"""Whether a printed adjoint has to check its gradient around its arguments, and by which call."""

from collections.abc import Sequence
from typing import NamedTuple

from mpiad import compat, transform
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.special.traced import Judge
from mpiad.printer import parameters
from mpiad.printer.parameters import Parameter
from mpiad.transform import Care


class NearbyChecks(NamedTuple):
    """What may make the sweeps' own gradient wrong at some arguments. All ranks have the same."""

    has_kinks: bool
    # A program that does both may have a patched formula.
    has_tests: bool
    divides: bool
    has_a_tolerance: bool
    shortcut: str  # The line of a traced decision that may skip work, if there is one.
    by_slopes: bool  # Whether that cannot be checked by differences.
    epsilon: float
    replicated: list[str]  # The paths of such leaves, as `Nearby` spells them.

    def call(
        self, names: Sequence[str], returned: int | Sequence[int], comms: Sequence[str]
    ) -> str:
        """The call of the sweeps, given the names of the parameters and the communicators."""
        if not (self.has_kinks or self.shortcut):
            return f"sweeps({', '.join([*names, *comms])})"
        positions = returned if isinstance(returned, int) else tuple(returned)
        lists = f"[{', '.join(names)}], [{', '.join(comms)}]"
        arguments = f"sweeps, {lists}, {positions}, {self.epsilon:.2g}"
        if self.replicated:
            arguments += f", replicated={self.replicated}"
        nearby = f"Nearby({arguments})"
        if self.has_kinks:
            nearby += f".settled({', '.join(self._settling_options())})"
        if not self.shortcut:
            return f"{nearby}.result()"
        by_slopes = ", by_slopes=True" if self.by_slopes else ""
        return f"without_shortcut({nearby}, {self.shortcut!r}{by_slopes})"

    def _settling_options(self) -> list[str]:
        options = ["may_be_patched=True"] * (self.has_tests and self.divides)
        options += ["has_a_tolerance=True"] * self.has_a_tolerance
        if self.shortcut:  # A loop might never end far from the arguments.
            options.append("reach=0.6")
        return options


def doubts_of(
    evaluation: Evaluation, program: compat.Program, given: Sequence[Parameter]
) -> NearbyChecks:
    """Find what the module has to check, together with the other ranks of the group."""
    group, is_replicated = evaluation.group, evaluation.invocation.is_replicated
    with group.together(), evaluation.captured.semantics():
        needed = _without_guards(program, len(evaluation.captured.outputs))
        cares = Care.WATCHFUL, Care.PINNED
        has_kinks = any(transform.treated(needed, care) is not needed for care in cares)
    replicated = [
        f"[{position}]{path}".replace('"', "'")
        for position, parameter in enumerate(given)
        for number, path in zip(parameter.leaves, parameters.leaf_paths(parameter.example))
        if parameter.role == "differentiated" and is_replicated[number]
    ]
    shortcut = str(evaluation.shortcut or "")
    by_slopes = bool(shortcut) and evaluation.judge() is Judge.SLOPES
    questions = transform.has_a_test, transform.divides, transform.has_a_tolerance
    mine = has_kinks, *(question(needed) for question in questions)
    kinks, tests, divisions, tolerances = zip(*group.gather(mine))
    return NearbyChecks(
        any(kinks),
        any(tests),
        any(divisions),
        any(tolerances),
        shortcut,
        by_slopes,
        evaluation.epsilon,
        replicated,
    )


def _without_guards(program: compat.Program, outputs: int) -> compat.Program:
    """The part of a program that its outputs need, which a recording's guards are not."""
    needed, _ = compat.trace(
        lambda *args: compat.run(program, *args)[:outputs], *map(compat.shape_of, program.in_avals)
    )
    return compat.without_dead_code(needed)[0]
