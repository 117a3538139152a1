"""Whether a printed adjoint has to check its gradient around its arguments, and by which call."""

from collections.abc import Sequence
from typing import NamedTuple

from mpiad import compat, transform
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.special.traced import Judge
from mpiad.printer import parameters
from mpiad.printer.parameters import Parameter
from mpiad.transform import Care
from mpiad.transform.analysis.dataflow import has_derivative


class NearbyChecks(NamedTuple):
    """What may make the sweeps' own gradient wrong at some arguments. All ranks have the same."""

    has_kinks: bool
    may_be_patched: bool
    tests_equality: bool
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
        if not self.may_be_patched:
            return []
        options = ["may_be_patched=True"]
        if self.tests_equality:
            options.append("tests_equality=True")
        if self.shortcut:  # A loop might never end far from the arguments.
            options.append("reach=0.6")
        return options


def doubts_of(
    evaluation: Evaluation, program: compat.Program, given: Sequence[Parameter]
) -> NearbyChecks:
    """Find what the module has to check, together with the other ranks of the group."""
    group, is_replicated = evaluation.group, evaluation.invocation.is_replicated
    with group.together(), evaluation.captured.semantics():
        has_kinks = _has_kinks(program, len(evaluation.captured.outputs))
    replicated = [
        f"[{position}]{path}".replace('"', "'")
        for position, parameter in enumerate(given)
        for number, path in zip(parameter.leaves, parameters.leaf_paths(parameter.example))
        if parameter.role == "differentiated" and is_replicated[number]
    ]
    shortcut = str(evaluation.shortcut or "")
    by_slopes = bool(shortcut) and evaluation.judge() is Judge.SLOPES
    may_be_patched = not evaluation.captured.is_recorded and transform.may_be_patched(program)
    tests = (
        eqn.invars for eqn in transform.equations(program) if eqn.primitive.name in ("eq", "ne")
    )
    tests_equality = any(has_derivative(a) and a is not b for a, b in tests)
    kinks, patches, equalities = zip(*group.gather((has_kinks, may_be_patched, tests_equality)))
    return NearbyChecks(
        any(kinks),
        any(patches),
        any(equalities),
        shortcut,
        by_slopes,
        evaluation.epsilon,
        replicated,
    )


def _has_kinks(program: compat.Program, outputs: int) -> bool:
    """Whether the outputs pass through a kink or a root. A recording's guards do not count."""
    needed, _ = compat.trace(
        lambda *args: compat.run(program, *args)[:outputs], *map(compat.shape_of, program.in_avals)
    )
    needed, _ = compat.without_dead_code(needed)
    return any(
        transform.treated(needed, care) is not needed for care in (Care.WATCHFUL, Care.PINNED)
    )
