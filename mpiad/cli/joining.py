"""`--join`: putting the ranks' blocks of an array together.

Nothing in a script says how they fit. Blocks of one shape may be rows, columns or copies, and even
a Cartesian communicator does not say which of its dimensions is which axis. So the user does, and
mpiad never guesses.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpiad.errors import WrongCall
from mpiad.scripts import Variable

Place = tuple[int, ...]  # A rank's coordinates in a grid.

_SIZES = re.compile(r"([1-9]\d*|n)(x([1-9]\d*|n))*")


def grids(
    texts: Sequence[str], variables: Sequence[Variable], replicated: Sequence[str]
) -> dict[str, str]:
    """From the options to a grid for each variable's label: sizes such as "2xn", or the name of a
    communicator.
    """
    found: dict[str, str] = {}
    for text in texts:
        name, _, grid = text.partition("=")
        named = [
            v for v in variables if name in (v.label, v.name) or name.partition("@")[0] == v.label
        ]
        if not named:
            raise WrongCall(f"--join {text}: {name} is none of the --wrt variables.")
        if named[0].name in replicated:
            raise WrongCall(
                f"--join {text}: {name} is --replicated, so each rank has all of it. Give one or"
                " the other."
            )
        grid = grid or "n"
        if not (grid.count("n") <= 1 if _SIZES.fullmatch(grid) else grid.isidentifier()):
            raise WrongCall(
                f"--join {text}: expected a grid such as 2x3 or 1xn, or a Cartesian communicator's"
                " name."
            )
        found |= {variable.label: grid for variable in named}
    return found


def places(grids: Mapping[str, str], namespace: Mapping[str, Any]) -> dict[str, Place]:
    """This rank's coordinates in those of the grids that are communicators of the script."""
    from mpiad.runtime.mpi import MPI

    comms = {name: namespace.get(name) for name in grids.values()}
    return {
        name: tuple(comm.coords)
        for name, comm in comms.items()
        if isinstance(comm, MPI.Cartcomm) and comm
    }


def joined(
    blocks: Sequence[np.ndarray], grid: str, coordinates: Sequence[Place | None]
) -> np.ndarray:
    """Dimension d of the grid divides axis d.

    Raises ValueError, with the reason, if the blocks do not fill it.
    """
    where = (
        _in_rank_order(grid, len(blocks))
        if _SIZES.fullmatch(grid)
        else list(filter(None, coordinates))
    )
    if len(where) < len(blocks):
        raise ValueError(
            f"{grid} is no Cartesian communicator of all its ranks when the script ends"
        )
    by_place, sizes = dict(zip(where, blocks)), [max(axis) + 1 for axis in zip(*where)]
    if not len(by_place) == len(blocks) == math.prod(sizes):
        raise ValueError(f"its {len(blocks)} blocks do not fill {grid} once")
    misfit = ValueError(
        f"blocks of shapes {', '.join(map(str, dict.fromkeys(x.shape for x in blocks)))} do not fit"
    )

    def part(place: Place) -> np.ndarray:
        if len(place) == len(sizes):
            return by_place[place]
        parts = [part((*place, n)) for n in range(sizes[len(place)])]
        try:
            return parts[0] if len(parts) == 1 else np.concatenate(parts, len(place))
        except ValueError:
            raise misfit from None

    return part(())


def _in_rank_order(grid: str, count: int) -> list[Place]:
    """The last dimension varies fastest, as in `Create_cart`."""
    try:
        return list(
            np.ndindex(
                np.empty(count).reshape([-1 if n == "n" else int(n) for n in grid.split("x")]).shape
            )
        )
    except ValueError:
        raise ValueError(f"its {count} blocks do not make a grid of {grid}") from None
