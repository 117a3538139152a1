"""A script's gradients from all ranks: as text, as JSON and as a file."""

import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad import files
from mpiad.cli import joining
from mpiad.errors import Error, WrongCall
from mpiad.scripts import ScriptVariable

_MOST_RANKS_LISTED, _MOST_INTEGERS_LISTED = 16, 8
# The archive's comment, where no variable's name can clash with it. Format 1 has none, and joined
# arrays by guess.
_FORMAT = b"mpiad grad, format 2"


class RankGradient(NamedTuple):
    """One rank's gradient for one number or array."""

    name: str
    variable: str
    is_replicated: bool
    gradient: np.ndarray
    grid: str | None  # From `--join`.
    place: joining.Place | None  # If that is a communicator.


class Results:
    """The value and the gradients, from a list of `shares` for each rank."""

    def __init__(
        self,
        result: str,
        value: float,
        variables: Sequence[ScriptVariable],
        shares: list[list[RankGradient]],
    ) -> None:
        self._result = result
        self._value = value
        self._variables = variables
        order = [variable.label for variable in variables]
        self._all = sorted(
            (share for theirs in shares for share in theirs), key=lambda s: order.index(s.variable)
        )
        # None for a rank on which the variable has no value.
        self._by_rank: dict[str, list[np.ndarray | None]] = {
            share.name: [None] * len(shares) for share in self._all
        }
        for rank, theirs in enumerate(shares):
            for share in theirs:
                self._by_rank[share.name][rank] = np.asarray(share.gradient)
        self._misfits: list[str] = []
        by_name: dict[str, list[RankGradient]] = {name: [] for name in self._by_rank}
        for share in self._all:
            by_name[share.name].append(share)
        self._wholes = {name: self._whole(theirs) for name, theirs in by_name.items()}

    def text(self) -> str:
        lines = [f"{self._result} = {self._value:.12g}"]
        for name, summary in self._summaries().items():
            whole = _described(summary.get("total", summary))
            if self._wholes[name] is None:
                whole = f"{summary['shape'][0]} elements in all, norm {summary['norm']:.12g}"
            by_rank = summary["by_rank"] if len(summary["by_rank"]) > 1 else []
            if by_rank and "total" in summary:
                whole += " in total"
            lines.append(f"d{self._result}/d{name}: {whole}")
            lines += [
                f"  rank {rank}: {_described(x)}"
                for rank, x in enumerate(by_rank[:_MOST_RANKS_LISTED])
            ]
            if len(by_rank) > _MOST_RANKS_LISTED:
                lines.append(
                    f"  and {len(by_rank) - _MOST_RANKS_LISTED} more ranks, "
                    "which --json and -o have"
                )
        return "\n".join(lines)

    def json(self) -> str:
        return json.dumps(
            _as_json({"value": self._value, "gradients": self._summaries()}), allow_nan=False
        )

    def hints(self, integers: Sequence[str], is_saved: bool) -> Iterator[str]:
        """Advice on integers that stayed fixed, arrays saved in pieces, and zero gradients."""
        if integers:
            shown = ", ".join(integers[:_MOST_INTEGERS_LISTED])
            shown += " and more" * (len(integers) > _MOST_INTEGERS_LISTED)
            yield (
                f"integers stay fixed: {shown}. If one stands for a real number, write it with a"
                " point, or name only that part in --wrt."
            )
        apart = {
            s.variable: s.name
            for s in self._all
            if is_saved and not s.grid and self._wholes[s.name] is None
        }
        for label, name in apart.items():
            yield (
                f"{name} is saved rank by rank, as {name}.rankR. To have it as one array too, say"
                f" how the blocks fit: --join {label} along the first axis, or --join {label}=2x3"
                " on a grid."
            )
        for variable in self._variables:
            if any(
                np.any(share.gradient) for share in self._all if share.variable == variable.label
            ):
                continue
            name, line = variable.name, next(iter(variable.filled_at), "LINE")
            later = f"line {line}" if variable.filled_at else "a later line"
            yield (
                f"the gradient for {name} as it stands after line {variable.line} is zero. If"
                f" {later} fills it, you may mean --wrt {name}@{line}."
            )

    def save(self, path: str) -> None:
        arrays: dict[str, np.ndarray] = {}
        for name, by_rank in self._by_rank.items():
            arrays |= {f"{name}.rank{rank}": x for rank, x in enumerate(by_rank) if x is not None}
            if (whole := self._wholes[name]) is not None:
                arrays[name] = whole
        arrays.setdefault(self._result, np.array(self._value))
        try:
            # np.savez would take a variable named `file` for its own argument.
            with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.comment = _FORMAT
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        except OSError as error:
            raise Error(
                f"Cannot write {path}: {error.strerror}. Any file of that name is as it was."
            ) from None

    def check_joined(self) -> None:
        """Raise if `--join` has failed. This comes last, so that the results are not lost."""
        if self._misfits:
            raise WrongCall(
                "\n".join([*self._misfits, "All else is there, and so is each rank's block."])
            )

    def _whole(self, shares: Sequence[RankGradient]) -> np.ndarray | None:
        """The sum over the ranks for a number or a replicated array.

        None for blocks whose layout is not known.
        """
        first, blocks = shares[0], [np.asarray(share.gradient) for share in shares]
        if first.is_replicated or len(blocks) == 1 or not any(x.ndim for x in blocks):
            return np.asarray(np.sum(blocks, axis=0))
        if not first.grid:
            return None
        try:
            return joining.joined(blocks, first.grid, [share.place for share in shares])
        except ValueError as error:
            self._misfits.append(f"--join cannot put {first.name} together: {error}.")
            return None

    def _summaries(self) -> dict[str, dict[str, Any]]:
        """What the JSON says of each gradient."""
        summaries = {}
        for name, by_rank in self._by_rank.items():
            whole = self._wholes[name]
            if whole is None:
                whole = np.concatenate([x.ravel() for x in by_rank if x is not None])
            summary = _shape_and_norm(whole) if whole.ndim else {"total": whole.item()}
            summaries[name] = summary | {"by_rank": list(map(_summary, by_rank))}
        return summaries


def _summary(x: np.ndarray | None) -> object:
    if x is None:
        return None
    return _shape_and_norm(x) if x.ndim else x.item()


def _shape_and_norm(x: np.ndarray) -> dict[str, object]:
    return {"shape": x.shape, "norm": float(np.linalg.norm(np.abs(x).astype(float).ravel()))}


def _described(summary: object) -> str:
    if isinstance(summary, dict):
        return f"shape {summary['shape']}, norm {summary['norm']:.12g}"
    return "no such variable" if summary is None else f"{summary:.12g}"


def _as_json(thing: object) -> object:
    """The same data without what JSON lacks: complex numbers, infinities and NaNs."""
    if isinstance(thing, dict):
        return {key: _as_json(value) for key, value in thing.items()}
    if isinstance(thing, complex):
        thing = [thing.real, thing.imag]
    if isinstance(thing, list | tuple):
        return list(map(_as_json, thing))
    return None if isinstance(thing, float) and not math.isfinite(thing) else thing
