"""The numba functions of a printed module: each kernel that some rank calls, and its adjoint."""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from mpiad import compat
from mpiad.execute.kernel_equations import CALL
from mpiad.printer import kernel_support
from mpiad.printer.doubts import NearbyChecks
from mpiad.printer.places import place
from mpiad.printer.write.variables import Variables, identifier
from mpiad.printer.write.writing import Line
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.transform.analysis.dataflow import equations

if TYPE_CHECKING:
    from mpiad.kernels import Kernel, Printed, Source

# With Python's error model, a division by zero would raise where the gradient has no use for it.
_DECORATOR = '@numba.njit(error_model="numpy")'
_TAKEN = "value_and_grad", "numba", "cmath", "comm", *vars(kernel_support)


class Kernels:
    """The kernels that any rank calls, with their names and their definitions."""

    def __init__(
        self, group: Group, program: compat.Program, parameters: Iterable[str], is_guarded: bool
    ) -> None:
        """Gather the kernels of all ranks, which is collective.

        Unless the slopes are guarded, they may multiply an infinity by zero.
        """
        with group.together():
            called = [
                eqn.params["call"].kernel for eqn in equations(program) if eqn.primitive is CALL
            ]
            care = Care.GUARDED if is_guarded else Care.WATCHFUL
            self.printed: dict[Kernel, Printed] = {
                kernel: kernel.printed(care) for kernel in dict.fromkeys(called)
            }
            keys = {
                kernel: (kernel.name, str(printed.forward), str(printed.adjoint))
                for kernel, printed in self.printed.items()
            }
            own = {
                keys[kernel]: [_definition(*printed.forward), _definition(*printed.adjoint)]
                for kernel, printed in self.printed.items()
            }
        facts = [
            (x.has_kinks, x.has_tests, x.divides, x.has_a_tolerance, x.shortcut)
            for x in self.printed.values()
        ]
        shares = group.gather((own, facts))
        self._facts = [fact for _, theirs in shares for fact in theirs]
        self.functions: list[Line] = []
        self.reserved = list(_TAKEN) * bool(self._facts)
        taken = Variables([*parameters, *_TAKEN]).reserved
        names: dict[tuple[str, str, str], str] = {}
        of_all_ranks = {key: pair for theirs, _ in shares for key, pair in theirs.items()}
        for key, pair in of_all_ranks.items():
            stem = identifier(key[0].strip("_"))
            candidates = itertools.chain(
                [stem], (f"{stem}_{number}" for number in itertools.count(2))
            )
            name = names[key] = next(x for x in candidates if taken.isdisjoint([x, f"{x}_adjoint"]))
            for own_name, (head, body) in zip((name, f"{name}_adjoint"), pair):
                self.functions.append(Line(f"{_DECORATOR}\ndef {own_name}({head}):", bodies=[body]))
                self.reserved.append(own_name)
                taken.add(own_name)
        self.names = {kernel: names[key] for kernel, key in keys.items()}

    def with_theirs(self, doubts: NearbyChecks) -> NearbyChecks:
        """A program's doubts together with its kernels', which decide their tests anew."""
        kinks, tests, divisions, tolerances = (any(x[n] for x in self._facts) for n in range(4))
        return doubts._replace(
            has_kinks=doubts.has_kinks or kinks or tests,
            has_tests=doubts.has_tests or tests,
            divides=doubts.divides or divisions,
            has_a_tolerance=doubts.has_a_tolerance or tolerances,
            shortcut=doubts.shortcut or next((str(site) for *_, site in self._facts if site), ""),
        )


def _definition(
    function: ast.FunctionDef, sites: "Mapping[ast.stmt, Source]"
) -> tuple[str, list[Line]]:
    return ast.unparse(function.args), list(_lines(function.body, sites))


def _lines(block: Sequence[ast.stmt], sites: "Mapping[ast.stmt, Source]") -> Iterator[Line]:
    for statement in block:
        source = sites.get(statement)
        heading = f"{'Recompute ' * source.is_recomputed}{place(source.site)}" if source else ""
        # A bare string stands for a comment.
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            yield Line(str(statement.value.value))
        elif isinstance(statement, ast.If | ast.For | ast.While):
            head = copy.copy(statement)
            head.body, head.orelse = [], []
            bodies = [
                list(_lines(body, sites)) for body in (statement.body, statement.orelse) if body
            ]
            yield Line(
                ast.unparse(head) + "\nelse:" * bool(statement.orelse), heading, bodies=bodies
            )
        else:
            yield Line(ast.unparse(statement), heading)
