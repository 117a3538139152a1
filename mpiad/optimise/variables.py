"""An optimiser's variables as one vector, and as the argument that the user's function takes."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import Error, located
from mpiad.gradient import containers
from mpiad.gradient.flat import FlatLayout
from mpiad.gradient.structure import Path, Structure
from mpiad.typing import PyTree


class DesignVariables:
    """The layout of one differentiated argument, taken from an example of it. Not collective."""

    def __init__(self, example: object) -> None:
        self.structure = Structure([example], [0])
        leaves = self.structure.leaves
        types = [jax.ShapeDtypeStruct(np.shape(x), np.asarray(x).dtype) for x in leaves]
        self.layout = FlatLayout(types, self.structure.names)
        self.start = self.layout.joined(leaves)
        # The rounding error of the least precise variable.
        self.epsilon = max((float(jnp.finfo(kind.dtype).eps) for kind in types), default=0.0)

    def as_argument(self, vector: ArrayLike) -> PyTree:
        """A new argument like the example, with these numbers."""
        leaves = list(map(_like, self.structure.leaves, self.layout.split(vector)))
        return self.structure.arguments(leaves, lambda function: function)[0]

    def as_vector(self, tree: PyTree) -> np.ndarray:
        """The numbers of an argument or of its gradient."""
        try:
            leaves = self.structure.flatten_up_to([tree])
        except (TypeError, ValueError):
            leaves = []
        if list(map(np.shape, leaves)) != [kind.shape for kind in self.layout.types]:
            raise Error(located(f"Expected parameters of the shapes of x0, {self.structure}."))
        return self.layout.joined(leaves)

    def bounds(self, lower: PyTree, upper: PyTree) -> tuple[np.ndarray, np.ndarray]:
        """The user's bounds as two vectors, with infinities where there are none."""
        lows, highs = self._bound(lower, "lower", -np.inf), self._bound(upper, "upper", np.inf)
        for name, low, high in zip(self.structure.names, lows, highs):
            if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
                message = (
                    f"The bounds of {name} leave no room: lower= is above upper=, or one is NaN.\n"
                    "Use None or an infinity where there is no bound."
                )
                raise Error(located(message))
        return self.layout.joined(lows), self.layout.joined(highs)

    def _bound(self, given: PyTree, option: str, default: float) -> list[np.ndarray]:
        """One bound of each leaf, in its shape."""
        paths, bounds = self.structure.paths, []
        by_path = dict(_entries(given, (0,), paths, option))
        for path, name, kind in zip(paths, self.structure.names, self.layout.types):
            around = (by_path[path[:n]] for n in range(len(path) + 1) if path[:n] in by_path)
            bound = next(around, default)
            try:
                bounds.append(np.broadcast_to(np.asarray(bound, float), kind.shape))
            except (TypeError, ValueError):
                message = (
                    f"{option}= does not fit {name}, which has shape {kind.shape} on this rank.\n"
                    "Give a number, or an array of that shape."
                )
                raise Error(located(message)) from None
        return bounds


def _entries(
    given: object, path: Path, leaves: Sequence[Path], option: str
) -> Iterator[tuple[Path, object]]:
    """The numbers and arrays in a bound, each with the path of all that it is for."""
    if given is None:
        return
    found = None if path in leaves else containers.opened(given)
    if found is None:
        yield path, given
        return
    container, items = found
    # A copy of the parameters with other numbers has all that is fixed too.
    is_a_copy = container.kind not in (dict, list, tuple)
    for key, item in zip(container.keys, items):
        inner = (*path, key)
        if any(leaf[: len(inner)] == inner for leaf in leaves):
            yield from _entries(item, inner, leaves, option)
        elif item is not None and not is_a_copy:
            problem = f"{option}= names {key!r}, but x0 has no array or float there."
            raise Error(located(f"{problem} Take it out."))


def _like(leaf: object, array: np.ndarray) -> object:
    """The array as the kind of number or array that the leaf is."""
    if isinstance(leaf, jax.Array):
        return jnp.asarray(array)
    if isinstance(leaf, np.ndarray):
        return array
    return array[()] if isinstance(leaf, np.generic) else float(array)
