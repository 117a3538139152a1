"""The records that a while loop keeps, one for each iteration.

They lie in a store on the runtime's tape, so no bound on the iterations is needed and loops nest. A
record is a pytree. Its first item is what the iteration received, which lasts. The other items can
be computed again from that, so a full store drops them; a record that still has them is *whole*.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from mpiad import compat, rules
from mpiad.typing import Array, PyTree


@jax.tree_util.register_static
class RecordLayout:
    """How a record's arrays lie in the store.

    It is a static part of the residuals, and holds no arrays. `describe` must be called first.
    """

    shapes: PyTree

    def __init__(self, depth: int) -> None:
        self.depth = depth
        # For each leaf of a record. An array that occurs twice is stored once.
        self._places: list[int] = []
        self._sources: list[int] = []  # For each place, the first leaf that has it.
        self._lasting = 0  # How many of the first places hold what was received.

    def describe(self, record: PyTree) -> None:
        """Take the layout from the traced record of one iteration."""
        self.shapes = jax.tree.map(lambda leaf: compat.shape_of(jax.typeof(leaf)), record)
        places: dict[int, int] = {}
        self._places = [
            places.setdefault(id(leaf), len(places)) for leaf in jax.tree.leaves(record)
        ]
        firsts = {place: position for position, place in reversed(list(enumerate(self._places)))}
        self._sources = sorted(firsts.values())
        self._lasting = len(set(self._places[: len(jax.tree.leaves(record[0]))]))

    def keep(
        self, tape: jax.Array, loop: jax.Array, iteration: jax.Array, record: PyTree
    ) -> jax.Array:
        """Store an iteration's record, and return the loop's number in the store."""
        return rules.keep(tape, loop, self.depth, iteration, self._stored(record), self._lasting)

    def recall(self, tape: jax.Array, loop: jax.Array) -> tuple[jax.Array, PyTree]:
        """Read the record that is due, and whether the one before it is whole."""
        is_whole, arrays = rules.recall(tape, loop, self._stored(self.shapes))
        return is_whole, self._filled(self.shapes, arrays)

    def received(self, tape: jax.Array, loop: jax.Array, iteration: jax.Array) -> PyTree:
        """Read what an iteration received."""
        if not self._lasting:
            return self.shapes[0]
        rules.seek(tape, loop, self.depth, iteration)
        _, arrays = rules.recall(tape, loop, self._stored(self.shapes)[: self._lasting])
        return self._filled(self.shapes[0], arrays)

    def _stored(self, record: PyTree) -> list[PyTree]:
        leaves = jax.tree.leaves(record)
        return [leaves[source] for source in self._sources]

    def _filled(self, shapes: PyTree, arrays: Sequence[Array]) -> PyTree:
        leaves, structure = jax.tree.flatten(shapes)
        places = self._places[: len(leaves)]
        return jax.tree.unflatten(structure, [arrays[place] for place in places])


class LoopRecords(NamedTuple):
    """Where the records of one run of a loop are.

    A printed adjoint keeps them in a list, and has None for `tape` and `iterations`.
    """

    tape: Any
    loop: jax.Array  # Its number in the store. For a printed adjoint, the slot of the last record.
    iterations: Any
    layout: RecordLayout
