"""Giving generated code the user's names. One that is wanted more than once gets a number."""

import ast
import itertools
import keyword
import re
from collections.abc import Iterator, Sequence

from mpiad.kernels.differentiate.twins import twin
from mpiad.kernels.form import (
    Block,
    ElementStore,
    KernelFunction,
    KernelLoop,
    Kind,
    Let,
    blocks_in,
    walk,
    within,
)

# The name of a variable in the form, and what the derivatives add to it.
_NAME = re.compile(r"(.+_\d+)((?:_bar|_dot)?(?:_saved|_shares)?)")


class Names:
    """The name that each variable of a form would like to have, which is its *stem*."""

    def __init__(self, function: KernelFunction) -> None:
        own, statements = [*function.parameters, *within(function.body)], list(walk(function.body))
        self.variables = {
            x.name: x for x in (*own, *(twin(x, suffix) for x in own for suffix in ("bar", "dot")))
        }
        lets = [x for x in statements if isinstance(x, Let)]
        indices = {x.index for x in statements if isinstance(x, KernelLoop)}
        hints = {
            x: x.name.rpartition("_")[0] for x in set(own) - indices - {let.result for let in lets}
        }
        users = {name for x in own for name in x.names} | {
            hints.get(x) for x in function.parameters
        }
        stems = {x.name: x.names[0] for x in own if x.names}
        # A parameter, a carry or a merge is named by its hint, unless that is the one of
        # temporaries.
        stems |= {
            x.name: hint
            for x, hint in hints.items()
            if hint in users or (hint != "t" and not x.names)
        }
        self._named, self._indices = set(stems), dict(_indices(function.body, ()))
        elements = [(let.result, *let.operands) for let in lets if let.kind is Kind.LOAD]
        elements += [
            (x.value, x.array, *x.indices) for x in statements if isinstance(x, ElementStore)
        ]
        for x, array, *place in elements:
            if array.name in self._named:
                letters = [self._indices.get(index.name, "") for index in place]
                is_short = bool(letters) and all(len(letter) == 1 for letter in letters)
                stems.setdefault(
                    x.name, f"{stems[array.name]}_{''.join(letters) if is_short else 'item'}"
                )
        self._tests = {f"{index}_again": "goes_on" for index in self._indices}
        self._stems = stems | self._indices | self._tests

    def is_named(self, name: str) -> bool:
        """Whether a name is that of a variable of the user's, or of the twin of one."""
        return name.removesuffix("_bar").removesuffix("_dot") in self._named

    def rename(self, function: ast.FunctionDef) -> None:
        """Give the variables of a generated function their stems, with numbers where they clash."""
        nodes = [x for x in _in_order(function) if isinstance(x, ast.Name | ast.arg)]
        olds = [x.id if isinstance(x, ast.Name) else x.arg for x in nodes]
        parts = {
            old: found.groups()
            for old in olds
            if (found := _NAME.fullmatch(old)) and found[1] in self.variables
        }
        parts |= {old: (old, "") for old in olds if old in self._tests}
        suffixes: dict[str, list[str]] = {}
        for base, suffix in parts.values():
            suffixes.setdefault(base, []).append(suffix)
        taken = {*keyword.kwlist, *(set(olds) - parts.keys())}
        chosen: dict[str, str] = {}
        counters: dict[str, Iterator[int]] = {}
        of_indices: dict[str, str] = {}  # By stem, the name that loop indices share.
        for base, own in suffixes.items():
            stem, is_an_index = self._stems.get(base, "term"), base in self._indices and own == [""]
            if is_an_index and stem in of_indices:  # Their loops do not nest.
                chosen[base] = of_indices[stem]
                continue
            # The versions of a user's variable may share a name, if one is only a value and another
            # only a cotangent.
            numbers = (
                itertools.count(1)
                if base in self._named
                else counters.setdefault(stem, itertools.count(1))
            )
            names = (stem if number == 1 else f"{stem}_{number}" for number in numbers)
            chosen[base] = next(
                name for name in names if taken.isdisjoint(name + suffix for suffix in own)
            )
            taken.update(chosen[base] + suffix for suffix in own)
            if is_an_index:
                of_indices[stem] = chosen[base]
        for node, old in zip(nodes, olds):
            if old in parts:
                base, suffix = parts[old]
                setattr(node, "id" if isinstance(node, ast.Name) else "arg", chosen[base] + suffix)


def _indices(block: Block, outer: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The index of each loop, with a name that no loop around it has."""
    for statement in block:
        around = outer
        if isinstance(statement, KernelLoop):
            names = itertools.chain(
                statement.index.names[:1], "ijk", map("i_{}".format, itertools.count(2))
            )
            around = [*outer, next(name for name in names if name not in outer)]
            yield statement.index.name, around[-1]
        for inner in blocks_in(statement):
            yield from _indices(inner, around)


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_order(child)
