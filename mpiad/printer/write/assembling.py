"""From all ranks' statements and constants to what a printed adjoint consists of."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.printer import literals, parameters
from mpiad.printer.parameters import Parameter
from mpiad.printer.passive import Definition
from mpiad.printer.source import AdjointSource
from mpiad.printer.write.constants import NamedNumbers, names_in
from mpiad.printer.write.functions import Functions
from mpiad.printer.write.merging import Merger
from mpiad.printer.write.module import code, module
from mpiad.printer.write.variables import Variables
from mpiad.printer.write.writing import Line
from mpiad.runtime.mpi import MPI

# A constant stands in the text if it takes no more than a line, and all ranks' versions of it few.
_LONGEST_CONSTANT = 90
_MOST_RANKS_SPELLED_OUT = 4

_SUMMARY = (
    "It holds for other arguments of the same shapes. "
    "Globals, files and random numbers are as they were when it was printed. "
    "x_bar is the derivative of the result with respect to x, "
    "and a comment names the line that each block computes or reverses."
)


class RankText(NamedTuple):
    """One rank's share in the module."""

    lines: list[Line]  # The body of `sweeps`.
    arrays: dict[str, np.ndarray]  # The constants that those name.
    numbers: dict[str, Definition]


def assembled(
    title: str,
    given: Sequence[Parameter],
    groups: Mapping[str, Sequence[tuple[int, ...]]],
    shares: Sequence[RankText],
    result: str,
    kernels: Sequence[Line],
    reserved: Iterable[str],
) -> AdjointSource:
    """Make the module. Its `value_and_grad` returns `result`, an expression that calls `sweeps`.

    `groups` has the sets of ranks of each communicator besides `comm`.
    """
    by_rank, arrays = _with_constants(shares)
    digest = hashlib.blake2b(digest_size=8)
    for key, data in arrays.items():
        digest.update(key.encode() + data.tobytes())
    if arrays:
        arrays["digest"] = np.array(digest.hexdigest())

    size = len(shares)
    names = [parameter.name for parameter in given]
    merger = Merger(size)
    numbers = NamedNumbers([share.numbers for share in shares], merger)
    taken = Variables([*names, *reserved]).reserved
    called = Functions(merger, numbers, ["constants", "comm", *groups], taken).define(by_rank)
    lines = merger.merge(dict(enumerate(by_rank)))
    lines[:0] = numbers.prologue(names_in(code(lines)))
    splits = f", groups={list(groups.values())}" if groups else ""
    entry = Line(f"with private(comm, ranks={size}{splits}) as comms:")
    entry.bodies = [[Line(f"return {result}")]]
    signature = ", ".join([*names, "*", "comm=MPI.COMM_WORLD"])
    own = [
        Line(f"def value_and_grad({signature}):", bodies=[[entry]]),
        Line(f"def sweeps({', '.join([*names, 'comm', *groups])}):", bodies=[lines]),
        *called,
    ]

    ranks = "1 rank" if size == 1 else f"{size} ranks"
    heading = f"The adjoint of {re.sub(r'[^ -~]', '?', title)} on {ranks}, printed by mpiad."
    constants = {name: table for table, name in merger.tables.items()}
    constants |= numbers.of_the_module(names_in(code(own)))
    settings = {name: getattr(MPI, name) for name in ("PROC_NULL", "ANY_SOURCE", "ANY_TAG")}
    settings["DIGEST"] = digest.hexdigest()
    text = module(f"{heading}\n\n{_SUMMARY}", _about(given), [*own, *kernels], constants, settings)
    return AdjointSource(text, arrays)


def _with_constants(shares: Sequence[RankText]) -> tuple[list[list[Line]], dict[str, np.ndarray]]:
    """Each rank's statements after those that define its constants, and the arrays for the .npz."""
    versions: dict[str, set[Hashable]] = {}
    for share in shares:
        for name, data in share.arrays.items():
            versions.setdefault(name, set()).add((data.shape, data.dtype, data.tobytes()))
    arrays: dict[str, np.ndarray] = {}
    definitions: list[list[Line]] = [[] for _ in shares]
    for rank, share in enumerate(shares):
        for name, data in sorted(share.arrays.items()):
            has_few = len(versions[name]) <= _MOST_RANKS_SPELLED_OUT
            text = literals.array(data) if has_few and data.size <= _LONGEST_CONSTANT else ""
            if 0 < len(text) <= _LONGEST_CONSTANT:
                definitions[rank].append(Line(f"{name} = {text}", is_exact=True))
                continue
            # Another rank may have a constant of this name in its sweeps, or in its functions.
            stem = name.removeprefix("constants.")
            is_for_all = len(versions[name]) == 1 and not {stem, f"constants.{stem}"} <= {*versions}
            arrays[f"{stem}@{'' if is_for_all else rank}"] = data
            if stem == name:
                definitions[rank].append(Line(f"{name} = constants.{name}"))
    made = "saved(rank)" if arrays else "types.SimpleNamespace()"
    is_needed = bool(arrays) or any(name.startswith("constants.") for name in versions)
    by_rank = [
        [*([Line(f"constants = {made}")] if is_needed else []), *own, *share.lines]
        for own, share in zip(definitions, shares)
    ]
    return by_rank, arrays


def _about(given: Sequence[Parameter]) -> str:
    """The docstring of `value_and_grad`."""
    wanted = ", ".join(p.name for p in given if p.role == "differentiated")
    text = f"The result, and its gradient with respect to {wanted}. Call it on every rank."
    if summed := ", ".join(p.name for p in given if p.is_summed):
        text += f"\n\nAs from mpiad grad, each rank gets the sum over all ranks for {summed}."
    objects = [p.name for p in given if p.role == "fixed" and not parameters.is_whole(p.example)]
    if objects:
        text += f"\n\nThe objects in {', '.join(objects)} count as they were when this was printed."
        text += " None will do for each."
    return text
