"""From a kernel's form to lines of Python."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numba.core import types

from mpiad.errors import Site
from mpiad.kernels.form import (
    Advance,
    Block,
    ElementStore,
    KernelBranch,
    KernelLoop,
    Let,
    SideEffect,
    Var,
)

_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "greater": ">",
}
# On doubles, these ufuncs are written as operators.
_OPERATORS = {f"np.{name}({{}}, {{}})": f"{{}} {symbol} {{}}" for name, symbol in _SYMBOLS.items()}


class Source(NamedTuple):
    """The user's line behind a generated statement."""

    site: Site
    is_recomputed: bool


def marked(line: str, site: Site | None) -> str:
    """A line with a comment that says where it comes from, which `source_of` reads.

    The file's name is in hexadecimal, so no text of the user's gets into the source.
    """
    if not site or not site.line:
        return line
    return f"{line}  # {site.line} {site.file.encode(errors='surrogatepass').hex()}"


def recomputed(line: str) -> str:
    """A marked line, marked as running again in the backward sweep."""
    return f"{line} again" if "  # " in line else line


def source_of(line: str) -> Source | None:
    if not (found := re.search(r"  # (\d+) (\w*)( again)?$", line)):
        return None
    return Source(
        Site(bytes.fromhex(found[2]).decode(errors="surrogatepass"), int(found[1])), bool(found[3])
    )


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(format, items))


def element(array: object, indices: Sequence[Var]) -> str:
    return f"{array}[{listed(indices) or '()'}]"


def definition(
    name: str, parameters: Iterable[object], body: Iterable[str], results: Sequence[object]
) -> str:
    ending = f"return ({listed(results)}{',' * (len(results) == 1)})"
    return "\n".join([f"def {name}({listed(parameters)}):", *indented([*body, ending]), ""])


def conditional(test: Var, one: Sequence[str], other: Sequence[str]) -> list[str]:
    if not one:
        return [f"if not {test}:", *indented(other)] if other else []
    return [f"if {test}:", *indented(one), *(["else:", *indented(other)] if other else [])]


def upward(loop: KernelLoop) -> str:
    """The head of a loop over a range."""
    return f"for {loop.index} in range({listed(loop.bounds[: 2 + (loop.bounds[2].value != 1)])}):"


def lines(block: Block) -> list[str]:
    found = list[str]()
    for statement in block:
        match statement:
            case Let(result, _, text, operands, site):
                is_double = all(x.type == types.float64 for x in operands)
                text = _OPERATORS.get(text, text) if is_double else text
                found.append(marked(f"{result} = {text.format(*operands)}", site))
            case Advance():
                pass
            case ElementStore(array, indices, value, site):
                found.append(marked(f"{element(array, indices)} = {value}", site))
            case SideEffect(text):
                found += text.splitlines()
            case KernelBranch(test, arms, merges):
                ends = (
                    [f"{merge.result} = {merge.values[n]}" for merge in merges] for n in range(2)
                )
                found += conditional(test, *([*lines(arm), *end] for arm, end in zip(arms, ends)))
            case KernelLoop():
                found += _loop(statement)
    return found


def _loop(loop: KernelLoop) -> list[str]:
    carries, body, is_a_range = loop.carries, lines(loop.body), len(loop.bounds) > 1
    before = [f"{carry.inner} = {carry.first}" for carry in carries]
    moves = [(f"{carry.inner}", carry.next) for carry in carries]
    if loop.again:
        before.append(f"{loop.count} = 0")
        if not is_a_range:
            before.append(f"{loop.index}_again = {loop.bounds[0]}")
        body.append(f"{loop.count} += 1")
        moves.append((f"{loop.index}_again", loop.again))
    if moves:
        body.append(" = ".join(map(listed, zip(*moves))))
    if loop.again and is_a_range:
        body += [f"if not {loop.index}_again:", "    break"]
    head = upward(loop) if is_a_range else f"while {loop.index}_again:"
    return [*before, head, *indented(body), *(f"{c.result} = {c.inner}" for c in carries)]
