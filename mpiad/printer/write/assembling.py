"""From all ranks' statements and constants to what a printed adjoint consists of."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpiad.printer import literals, parameters
from mpiad.printer.parameters import Parameter
from mpiad.printer.source import AdjointSource
from mpiad.printer.write.merging import Merger
from mpiad.printer.write.module import code, module
from mpiad.printer.write.writing import Line
from mpiad.runtime.mpi import MPI

# A constant stands in the text if it takes no more than a line, and all ranks' versions of it few.
_LONGEST_CONSTANT, _MOST_RANKS_SPELLED_OUT = 90, 4

Share = tuple[list[Line], dict[str, np.ndarray]]


def assembled(
    title: str,
    given: Sequence[Parameter],
    groups: Mapping[str, Any],
    shares: Sequence[Share],
    result: str,
    kernels: Sequence[Line],
) -> AdjointSource:
    """`shares` has each rank's statements, and the constants that they name.

    `result` calls `sweeps`.
    """
    by_rank, arrays = _with_constants(shares)
    digest = hashlib.blake2b(digest_size=8)
    for key, data in arrays.items():
        digest.update(key.encode() + data.tobytes())
    if arrays:
        arrays["digest"] = np.array(digest.hexdigest())

    size = len(shares)
    merger, names = Merger(size), [parameter.name for parameter in given]
    lines = merger.merge(by_rank)
    if used := [
        name for name in ("rank", "size") if re.search(rf"(?<![.\w]){name}\b", code(lines))
    ]:
        lines.insert(0, Line(f"{', '.join(used)} = {', '.join(f'comm.{name}' for name in used)}"))
    splits = f", groups={list(groups.values())}" * bool(groups)
    call = Line(f"return {result}")
    functions = [
        Line(
            f"def value_and_grad({', '.join([*names, '*', 'comm=MPI.COMM_WORLD'])}):",
            bodies=[[Line(f"with private(comm, ranks={size}{splits}) as comms:", bodies=[[call]])]],
        ),
        Line(f"def sweeps({', '.join([*names, 'comm', *groups])}):", bodies=[lines]),
        *kernels,
    ]
    summary = (
        f"The adjoint of {re.sub(r'[^ -~]', '?', title)} on {size} rank{'s' * (size > 1)}, printed"
        " by mpiad.\n\nIt holds for other arguments of the same shapes. Globals, files and random"
        " numbers are as they were when it was printed. x_bar is the derivative of the result with"
        " respect to x, and a comment names the line that each block computes or reverses."
    )
    settings = {name: getattr(MPI, name) for name in ("PROC_NULL", "ANY_SOURCE", "ANY_TAG")}
    tables = {name: table for table, name in merger.tables.items()}
    text = module(
        summary, _about(given), functions, tables, settings | {"DIGEST": digest.hexdigest()}
    )
    return AdjointSource(text, arrays)


def _with_constants(shares: Sequence[Share]) -> tuple[list[list[Line]], dict[str, np.ndarray]]:
    """Each rank's statements after those that define its constants, and the arrays for the .npz."""
    arrays: dict[str, np.ndarray] = {}
    versions: dict[str, set[tuple[Any, ...]]] = {}
    for _, constants in shares:
        for name, data in constants.items():
            versions.setdefault(name, set()).add((data.shape, data.dtype, data.tobytes()))
    by_rank = []
    for rank, (lines, constants) in enumerate(shares):
        spelled, loaded = [], []
        for name, data in sorted(constants.items()):
            is_small = (
                data.size <= _LONGEST_CONSTANT and len(versions[name]) <= _MOST_RANKS_SPELLED_OUT
            )
            if is_small and len(text := literals.array(data)) <= _LONGEST_CONSTANT:
                spelled.append(Line(f"{name} = {text}", is_exact=True))
            else:
                arrays[f"{name}@{rank if len(versions[name]) > 1 else ''}"] = data
                loaded.append(Line(f"{name} = constants[{name!r}]"))
        by_rank.append(
            [*spelled, *[Line("constants = saved(rank)")] * bool(loaded), *loaded, *lines]
        )
    return by_rank, arrays


def _about(given: Sequence[Parameter]) -> str:
    differentiated = [parameter.name for parameter in given if parameter.role == "differentiated"]
    objects = [p.name for p in given if p.role == "fixed" and not parameters.is_whole(p.example)]
    text = (
        f"The result, and its gradient with respect to {', '.join(differentiated)}. Call it on"
        " every rank."
    )
    if objects:
        text += f"\n\nThe objects in {', '.join(objects)} count as they were when this was printed."
        text += " None will do for each."
    return text
