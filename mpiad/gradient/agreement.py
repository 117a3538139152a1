"""Collective checks of what the ranks must agree on before any of them runs the function."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import Error, located
from mpiad.gradient.objective import nearly_equal
from mpiad.runtime.group import Group

# The settings of a call, under the names that an error gives them. "the call" is always there.
Options: TypeAlias = dict[str, object]


def check_options(group: Group, options: Mapping[str, object]) -> None:
    first, *others = group.gather(options)
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if theirs.get(name) != first[name]:
                message = (
                    f"The ranks disagree on {name}: "
                    f"{first[name]!r} on rank 0 and {theirs.get(name)!r} on rank {rank}.\n"
                    "Make the same call with the same settings on every rank, "
                    "with JAX arrays on all of them or on none."
                )
                raise Error(located(message))


def check_replicated(group: Group, leaves: Mapping[str, ArrayLike]) -> None:
    """Raise unless all ranks have the same leaves, by name, to within rounding."""
    mine = {name: np.asarray(leaf) for name, leaf in leaves.items()}
    first = group.comm.bcast(mine)
    with group.together():
        for name in (*first, *mine):
            if (
                list(first) != list(mine)
                or first[name].dtype != mine[name].dtype
                or not nearly_equal(first[name], mine[name])
            ):
                message = (
                    f"{name} is named in replicated=, "
                    "but its value, dtype or place in argnums differs from rank 0's.\n"
                    "Broadcast it first, or take it out of replicated= and pass objective=."
                )
                raise Error(located(message))
