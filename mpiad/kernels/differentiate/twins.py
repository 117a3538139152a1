"""Giving active variables a *twin*, which holds their derivative.

An array's twin is made, viewed, merged and carried just as the array is, so twins share memory
wherever arrays do. With twins for the numbers too, that is the tangent program.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from numba.core import types

from mpiad.errors import Site
from mpiad.kernels.checks import PASSES_LEFT
from mpiad.kernels.differentiate import products, slopes
from mpiad.kernels.differentiate.flows import VariableActivity
from mpiad.kernels.form import (
    PRODUCT,
    Block,
    Carry,
    ElementStore,
    KernelBranch,
    KernelFunction,
    KernelLoop,
    Kind,
    Let,
    Merge,
    SideEffect,
    Var,
)
from mpiad.kernels.read.building import constant, spelled
from mpiad.kernels.write import writing
from mpiad.transform import Care

# What a derivative returns first, with the values that they start from.
NOTES = {"is_tied": "False", "shortcut": "0", "divisors": "0", "outcomes": "0"}


def twin(x: Var, suffix: str) -> Var:
    """The variable for a derivative of `x`, which has double precision."""
    wide = types.complex128 if x.dtype.kind == "c" else types.float64
    return Var(f"{x}_{suffix}", x.type.copy(dtype=wide) if x.is_array else wide)


def line_number(sites: list[Site], site: Site) -> int:
    """The number by which the note `shortcut` names a line. A new line is added to `sites`."""
    if site not in sites:
        sites.append(site)
    return 1 + sites.index(site)


class Twins:
    """Adds the twins of the active arrays to a block."""

    def __init__(self, active: Container[Var], suffix: str) -> None:
        self._active, self._suffix = active, suffix

    def has(self, x: Var) -> bool:
        return x.is_array and x in self._active

    def of(self, x: Var) -> Var:
        return twin(x, self._suffix) if x in self._active else constant(0.0)

    def added(self, block: Block) -> Block:
        found: Block = []
        for statement in block:
            match statement:
                case KernelBranch(test, arms, merges):
                    more = [
                        Merge(self.of(x), (self.of(a), self.of(b)))
                        for x, (a, b) in merges
                        if self.has(x)
                    ]
                    found.append(KernelBranch(test, list(map(self.added, arms)), [*merges, *more]))
                case KernelLoop(carries=carries):
                    others = [self._carried(carry) for carry in carries if self.has(carry.inner)]
                    found.append(
                        replace(
                            statement, body=self.added(statement.body), carries=[*carries, *others]
                        )
                    )
                case _:
                    found += [statement, *self._beside(statement)]
        return found

    def _carried(self, carry: Carry) -> Carry:
        """The twin of a carry, whose result is not active if only the loop reads the carry."""
        return Carry(
            self.of(carry.inner),
            self.of(carry.first),
            self.of(carry.next),
            twin(carry.result, self._suffix),
        )

    def _beside(self, statement: Let | ElementStore | SideEffect) -> Block:
        if not isinstance(statement, Let) or not self.has(statement.result):
            return []
        result, operands = self.of(statement.result), statement.operands
        if statement.kind in (Kind.VIEW, Kind.LOAD):
            return [
                replace(statement, result=result, operands=[self.of(operands[0]), *operands[1:]])
            ]
        shape = f"({'{}, ' * len(operands)})"
        if statement.kind is Kind.OPAQUE:
            shape, operands = "{}.shape", [statement.result]
        text = f"np.zeros({shape}, {spelled(result.dtype)})"
        return [Let(result, Kind.NEW, text, operands, statement.site)]


class _Tangents(Twins):
    """Adds the twins of all active variables, and the statements that compute them."""

    def __init__(self, activity: VariableActivity, care: Care, sites: list[Site]) -> None:
        super().__init__(activity.active, "dot")
        self._varied, self._care, self._sites = activity.varied, care, sites

    def has(self, x: Var) -> bool:
        return x in self._active

    def _beside(self, statement: Let | ElementStore | SideEffect) -> Block:
        if isinstance(statement, ElementStore) and self.has(statement.array):
            return [
                replace(statement, array=self.of(statement.array), value=self.of(statement.value))
            ]
        if isinstance(statement, Let) and statement.rule == PRODUCT and self.has(statement.result):
            return [*super()._beside(statement), *self._of_a_product(statement)]
        if isinstance(statement, Let) and (edges := slopes.edges(statement, self._varied)):
            edges += slopes.outcome(statement, self._varied, self._care)
            return [SideEffect(writing.marked(text, statement.site)) for text, _ in edges]
        if not isinstance(statement, Let) or statement.kind is not Kind.NUMBER:
            return super()._beside(statement)
        line = line_number(self._sites, statement.site)
        texts = [text for text, _ in slopes.doubts(statement, self._varied, line)]
        texts += [text for text, _ in slopes.outcome(statement, self._varied, self._care)]
        if self.has(result := statement.result):
            dots = {n: format(self.of(x)) for n, x in enumerate(statement.operands) if self.has(x)}
            total = " + ".join(
                slopes.product(statement, n, dot, self._care)[0] for n, dot in dots.items()
            )
            is_part = result.dtype.kind == "f" and statement.operands[0].dtype.kind == "c"
            texts.append(f"{self.of(result)} = ({total}){'.real' * is_part}")
            if kink := slopes.kink(statement, " | ".join(f"({dot} != 0)" for dot in dots.values())):
                texts.append(kink[0])
            if division := slopes.division(statement, self._active, self._care):
                texts.append(division[0])
        return [SideEffect(writing.marked(text, statement.site)) for text in texts]

    def _of_a_product(self, let: Let) -> Block:
        lines = list[str]()
        for number, (factor, other) in enumerate(zip(let.operands, let.operands[::-1])):
            if self.has(factor):
                dot, result_dot = self.of(factor), self.of(let.result)
                lines += products.tangent(number, other, dot, result_dot, self._care)
        return [SideEffect("\n".join(lines))]


def tangent(
    name: str,
    function: KernelFunction,
    activity: VariableActivity,
    given: Sequence[Var],
    care: Care,
    sites: list[Site],
) -> str:
    """The source of a kernel's tangent.

    That function takes the kernel's parameters, the tangents of the `given` ones, and the passes
    that its open loops may make. It returns the notes, the results and their tangents.
    """
    tangents = _Tangents(activity, care, sites)
    body = [
        *(f"{note} = {start}" for note, start in NOTES.items()),
        *writing.lines(tangents.added(function.body)),
    ]
    results = [*NOTES, *function.results, *map(tangents.of, function.results)]
    parameters = [*function.parameters, *(twin(x, "dot") for x in given), PASSES_LEFT]
    return writing.definition(name, parameters, body, results)
