"""What the ranks must agree on before any of them runs the function. Both checks are collective."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient.objective import nearly_equal
from mpiad.runtime.group import Group


def check_options(group: Group, options: Mapping[str, Any]) -> None:
    first, *others = group.gather(options)
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if theirs.get(name) != first[name]:
                raise Error(
                    located(
                        f"The ranks disagree on {name}: {first[name]!r} on rank 0 and"
                        f" {theirs.get(name)!r} on rank {rank}.\nMake the same call with the same"
                        " settings on every rank, with JAX arrays on all of them or on none."
                    )
                )


def check_replicated(group: Group, leaves: Mapping[str, Any]) -> None:
    mine = {name: np.asarray(leaf) for name, leaf in leaves.items()}
    first = group.comm.bcast(mine)
    with group.together():
        for name in (*first, *mine):
            if (
                list(first) != list(mine)
                or first[name].dtype != mine[name].dtype
                or not nearly_equal(first[name], mine[name])
            ):
                raise Error(
                    located(
                        f"{name} is named in replicated=, but its value, dtype or place in argnums"
                        " differs from rank 0's.\nBroadcast it first, or take it out of"
                        " replicated= and pass objective=."
                    )
                )
