"""From all ranks' statements and constants to what a printed adjoint consists of."""

import hashlib
import re
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.printer import literals, parameters
from mpiad.printer.parameters import Parameter
from mpiad.printer.passive import Definition
from mpiad.printer.source import AdjointSource
from mpiad.printer.write.constants import NAME, NamedNumbers, names_in
from mpiad.printer.write.functions import Functions
from mpiad.printer.write.merging import Merger
from mpiad.printer.write.module import code, module
from mpiad.printer.write.polishing import polished
from mpiad.printer.write.variables import Variables
from mpiad.printer.write.writing import Line

# A constant stands in the text if it takes no more than a line, and all ranks' versions of it few.
_LONGEST_CONSTANT = 90
_MOST_VERSIONS = 4

_SUMMARY = (
    "It holds for other arguments of the same shapes, "
    "with globals, files and random numbers as they were. "
    "x_bar is the derivative of the result with respect to x. "
    "Comments name the lines that are computed or reversed."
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
    result: Sequence[str],
    kernels: Sequence[Line],
    reserved: Iterable[str],
) -> AdjointSource:
    """Make the module. Its `value_and_grad` ends with the statements `result`, which call `sweeps`.

    `groups` has the sets of ranks of each communicator besides `comm`.
    """
    by_rank, arrays = _with_constants(shares)
    size = len(shares)
    names = [parameter.name for parameter in given]
    merger = Merger(size)
    numbers = NamedNumbers([share.numbers for share in shares], merger)
    taken = Variables([*names, *reserved]).reserved
    called = Functions(merger, numbers, ["constants", "comm", *groups], taken).define(by_rank)
    lines = merger.merge(dict(enumerate(by_rank)))
    lines[:0] = numbers.prologue(names_in(code(lines)))
    signature = ", ".join([*names, "*", "comm=MPI.COMM_WORLD"])
    own = [
        Line(f"def value_and_grad({signature}):", bodies=[_entry(size, groups, result)]),
        Line(f"def sweeps({', '.join([*names, 'comm', *groups])}):", bodies=[lines]),
        *called,
    ]

    ranks = "1 rank" if size == 1 else f"{size} ranks"
    heading = f"The adjoint of {re.sub(r'[^ -~]', '?', title)} on {ranks}, printed by mpiad."
    constants = {name: table for table, name in merger.tables.items()}
    constants |= numbers.of_the_module(names_in(code(own)))
    functions = [*polished(own), *kernels]
    text, support = module(f"{heading}\n\n{_SUMMARY}", _about(given), functions, constants)
    return AdjointSource(text, arrays, support)


def _entry(
    size: int, groups: Mapping[str, Sequence[tuple[int, ...]]], result: Sequence[str]
) -> list[Line]:
    """The body of `value_and_grad`, which makes the communicators and frees them again."""
    problem = (
        f"This adjoint is for {size} ranks, not {{comm.size}}. Print it again on {{comm.size}}."
    )
    freeing = Line("comm.Free()")
    if groups:
        comms = ", ".join(["comm", *groups])
        freeing = Line(f"for own in filter(None, ({comms})):", bodies=[[Line("own.Free()")]])
    running = Line("with np.errstate(all='ignore'):", bodies=[list(map(Line, result))])
    return [
        Line(f"if comm.size != {size}:", bodies=[[Line(f"raise ValueError(f{problem!r})")]]),
        Line("comm = comm.Dup()", note="No other code's messages travel on it."),
        *(Line(f"{name} = split(comm, {among})") for name, among in groups.items()),
        Line("try:\nfinally:", bodies=[[running], [freeing]]),
    ]


def _with_constants(shares: Sequence[RankText]) -> tuple[list[list[Line]], dict[str, np.ndarray]]:
    """Each rank's statements after those that define its constants, and the arrays for the .npz."""
    versions: dict[str, set[Hashable]] = {}
    for share in shares:
        for name, data in share.arrays.items():
            versions.setdefault(name, set()).add((data.shape, data.dtype, data.tobytes()))
    texts = [
        {name: text for name, data in share.arrays.items() if (text := _spelled_out(data))}
        for share in shares
    ]
    long = {name for share, own in zip(shares, texts) for name in share.arrays if name not in own}
    # If there is a file anyway, it is the place for all that differs by rank.
    long |= {name for name in versions if len(versions[name]) > (1 if long else _MOST_VERSIONS)}
    arrays: dict[str, np.ndarray] = {}
    definitions: list[list[Line]] = [[] for _ in shares]
    for rank, share in enumerate(shares):
        for name, data in sorted(share.arrays.items()):
            if name not in long:
                definitions[rank].append(Line(f"{name} = {texts[rank][name]}", is_exact=True))
                continue
            # Another rank may have a constant of this name in its sweeps, or in its functions.
            stem = name.removeprefix("constants.")
            is_for_all = len(versions[name]) == 1 and not {stem, f"constants.{stem}"} <= {*versions}
            arrays[f"{stem}@{'' if is_for_all else rank}"] = data
        _as_attributes(share.lines, long & share.arrays.keys())
    made = "types.SimpleNamespace()"
    if arrays:
        digest = hashlib.blake2b(digest_size=8)
        for key, data in arrays.items():
            digest.update(key.encode() + data.tobytes())
        arrays["digest"] = np.array(digest.hexdigest())
        made = f"saved(rank, {digest.hexdigest()!r})"
    is_needed = bool(arrays) or any(name.startswith("constants.") for name in versions)
    by_rank = [
        [*([Line(f"constants = {made}")] if is_needed else []), *own, *share.lines]
        for own, share in zip(definitions, shares)
    ]
    return by_rank, arrays


def _spelled_out(data: np.ndarray) -> str:
    """The text of a constant, if that is short."""
    text = literals.array(data) if data.size <= _LONGEST_CONSTANT else ""
    return text if len(text) <= _LONGEST_CONSTANT else ""


def _as_attributes(lines: Sequence[Line], names: Container[str]) -> None:
    """Make the statements read these variables from `constants`."""
    for line in lines:
        line.text = NAME.sub(lambda x: f"constants.{x[1]}" if x[1] in names else x[0], line.text)
        for body in line.bodies:
            _as_attributes(body, names)


def _about(given: Sequence[Parameter]) -> str:
    """The docstring of `value_and_grad`."""
    wanted = ", ".join(
        f"{p.name} (summed over the ranks)" if p.is_summed else p.name
        for p in given
        if p.role == "differentiated"
    )
    text = f"The result, and its gradient with respect to {wanted}. Call it on every rank."
    objects = [p.name for p in given if p.role == "fixed" and not parameters.is_whole(p.example)]
    if objects:
        text += f"\n\nThe objects in {', '.join(objects)} count as they were when this was printed."
        text += " None will do for each."
    return text
