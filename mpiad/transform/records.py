"""What a while loop keeps of each iteration.

The runtime's store holds it, so no bound is needed and loops nest.
"""

from typing import Any, NamedTuple

import jax

from mpiad import compat, rules


@jax.tree_util.register_static
class Layout:
    """How a record's arrays lie in the store. It is a part of the residuals that holds no arrays.

    A record is what the iteration received, which lasts, and then what can be computed again from
    that.
    """

    shapes: Any

    def __init__(self, depth: int) -> None:
        self.depth = depth
        # For each leaf of a record. An array that occurs twice is stored once.
        self._places: list[int] = []
        self._sources: list[int] = []  # For each place, the first leaf that has it.
        self._lasting = 0  # Places.

    def describe(self, record: Any) -> None:
        self.shapes = jax.tree.map(lambda leaf: compat.shape_of(jax.typeof(leaf)), record)
        places: dict[int, int] = {}
        self._places = [
            places.setdefault(id(leaf), len(places)) for leaf in jax.tree.leaves(record)
        ]
        firsts = {place: position for position, place in reversed(list(enumerate(self._places)))}
        self._sources = sorted(firsts.values())
        self._lasting = len(set(self._places[: len(jax.tree.leaves(record[0]))]))

    def keep(self, tape: Any, loop: Any, iteration: Any, record: Any) -> jax.Array:
        return rules.keep(tape, loop, self.depth, iteration, self._stored(record), self._lasting)

    def recall(self, tape: Any, loop: Any) -> tuple[jax.Array, Any]:
        """Whether the record before is whole, and the one that is due."""
        is_whole, arrays = rules.recall(tape, loop, self._stored(self.shapes))
        return is_whole, self._filled(self.shapes, arrays)

    def received(self, tape: Any, loop: Any, iteration: Any) -> Any:
        if not self._lasting:
            return self.shapes[0]
        rules.seek(tape, loop, self.depth, iteration)
        return self._filled(
            self.shapes[0], rules.recall(tape, loop, self._stored(self.shapes)[: self._lasting])[1]
        )

    def _stored(self, record: Any) -> list[Any]:
        leaves = jax.tree.leaves(record)
        return [leaves[source] for source in self._sources]

    def _filled(self, shapes: Any, arrays: list[Any]) -> Any:
        leaves, structure = jax.tree.flatten(shapes)
        return jax.tree.unflatten(
            structure, [arrays[place] for place in self._places[: len(leaves)]]
        )


class Run(NamedTuple):
    """Where the records of one run of a loop are."""

    tape: Any
    loop: Any  # Its number in the store. For a printed adjoint, the slot of the last record.
    iterations: Any
    layout: Layout
