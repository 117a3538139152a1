"""`--join`: putting the ranks' blocks of an array together.

Nothing in a script says how they fit. Blocks of one shape may be rows, columns or copies, and even
a Cartesian communicator does not say which of its dimensions is which axis. So the user does, and
mpiad never guesses.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from mpiad.errors import WrongCall
from mpiad.scripts import Reference, ScriptVariable, parse_reference, split_line

Place = tuple[int, ...]  # A rank's coordinates in a grid.

_SIZES = re.compile(r"([1-9]\d*|n)(x([1-9]\d*|n))*")


def grids(
    texts: Sequence[str], variables: Sequence[ScriptVariable], replicated: Sequence[Reference]
) -> dict[str, str]:
    """The grid that the `--join` options give each variable, by its label.

    A grid is sizes such as "2xn", or the name of a Cartesian communicator.
    """
    found: dict[str, str] = {}
    for text in texts:
        name, _, grid = text.partition("=")
        reference = parse_reference(split_line(name)[0])
        named = [v for v in variables if v.label == name]
        named = named or [v for v in variables if v.reference == reference]
        if not named:
            raise WrongCall(f"--join {text}: {name} is none of the --wrt variables.")
        if named[0].reference in replicated:
            raise WrongCall(
                f"--join {text}: {name} is --replicated, so each rank has all of it. "
                "Give one or the other."
            )
        grid = grid or "n"
        if not (grid.count("n") <= 1 if _SIZES.fullmatch(grid) else grid.isidentifier()):
            raise WrongCall(
                f"--join {text}: expected a grid such as 2x3 or 1xn, "
                "or a Cartesian communicator's name."
            )
        found |= {variable.label: grid for variable in named}
    return found


def places(grids: Mapping[str, str], namespace: Mapping[str, object]) -> dict[str, Place]:
    """This rank's coordinates in each grid that is a communicator of the script."""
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
    """The blocks as one array, in which dimension d of the grid divides axis d.

    Raises ValueError, with the reason, if the blocks do not fill the grid.
    """
    if _SIZES.fullmatch(grid):
        where = _in_rank_order(grid, len(blocks))
    else:
        where = list(filter(None, coordinates))
    if len(where) < len(blocks):
        raise ValueError(
            f"{grid} is no Cartesian communicator of all its ranks when the script ends"
        )
    by_place = dict(zip(where, blocks))
    sizes = [max(axis) + 1 for axis in zip(*where)]
    if not len(by_place) == len(blocks) == math.prod(sizes):
        raise ValueError(f"its {len(blocks)} blocks do not fill {grid} once")

    def part(place: Place) -> np.ndarray:
        if len(place) == len(sizes):
            return by_place[place]
        parts = [part((*place, n)) for n in range(sizes[len(place)])]
        try:
            return parts[0] if len(parts) == 1 else np.concatenate(parts, len(place))
        except ValueError:
            shapes = ", ".join(map(str, dict.fromkeys(x.shape for x in blocks)))
            raise ValueError(f"blocks of shapes {shapes} do not fit") from None

    return part(())


def _in_rank_order(grid: str, count: int) -> list[Place]:
    """The places of `count` ranks. The last dimension varies fastest, as in `Create_cart`."""
    sizes = [-1 if size == "n" else int(size) for size in grid.split("x")]
    try:
        return list(np.ndindex(np.empty(count).reshape(sizes).shape))
    except ValueError:
        raise ValueError(f"its {count} blocks do not make a grid of {grid}") from None
