"""The runtime's store for what a loop of unknown length keeps for its reverse.

Each run of a loop has a number, and each iteration a record, which is a list of arrays. The first
few of those are *lasting*. The store may drop the others to stay within its budget, and a record
that still has them all is *whole*. native/tape.h has the other end. A printed adjoint has a plain
list instead. Only the transformer makes these calls.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import user_site
from mpiad.rules.rule import (
    INTEGER,
    Communicator,
    Context,
    Derivatives,
    Operands,
    Params,
    Pushed,
    Rule,
    integer,
    is_differentiable,
    is_key,
    zero_tangent,
)
from mpiad.typing import PyTree, Shape

NEW_LOOP = np.int32(-1)  # In place of a loop's number, before its first record.

_NO_COMM = Communicator(0, 0, ())


def keep(
    tape: ArrayLike,
    loop: ArrayLike,
    depth: int,
    iteration: ArrayLike,
    arrays: Sequence[ArrayLike],
    lasting: int,
) -> jax.Array:
    """Make the record of an iteration, and return the loop's number.

    The first `lasting` arrays are never dropped. `depth` counts the while loops around this one.
    """
    leaves = _plain(arrays)
    footer = _footer(leaves[:lasting], depth, seeks=False)
    operands = integer(iteration), *leaves, integer(loop), footer
    return _bind_store(tape, *operands, depth=depth, lasting=lasting)


def seek(tape: ArrayLike, loop: ArrayLike, depth: int, iteration: ArrayLike) -> jax.Array:
    """Have the loop's next `recall` read this iteration.

    Return the last iteration up to it whose record is whole, or -1.
    """
    footer = _footer([], depth, seeks=True)
    return _bind_store(tape, integer(iteration), integer(loop), footer, depth=depth, lasting=None)


def recall(
    tape: ArrayLike, loop: ArrayLike, shapes: Sequence[PyTree]
) -> tuple[jax.Array, list[PyTree]]:
    """Read a record's first arrays, and go to the record before.

    The flag says whether that earlier record is whole.
    """
    is_whole, *arrays = load(tape, loop, [jax.ShapeDtypeStruct((), np.int32), *shapes])
    return is_whole != 0, arrays


def append(tape: ArrayLike, tree: PyTree) -> jax.Array:
    """Put a pytree of arrays on a printed adjoint's list, and return the slot for `load`."""
    return _bind_store(tape, *_plain(jax.tree.leaves(tree)))


def load(tape: ArrayLike, slot: ArrayLike, shapes: PyTree) -> PyTree:
    """Read back arrays with the structure, the shapes and the dtypes of `shapes`."""
    leaves, structure = jax.tree.flatten(shapes)
    plain = [jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf for leaf in leaves]
    types = tuple((leaf.shape, leaf.dtype) for leaf in plain)
    loaded = list(_LOAD.bind(Context(_NO_COMM, user_site(), tape), np.uint8, slot, types=types))
    for place, leaf in enumerate(leaves):
        if is_key(leaf):
            generator = jax.random.key_impl(jnp.zeros_like(leaf))
            loaded[place] = jax.random.wrap_key_data(loaded[place], impl=generator)
    return jax.tree.unflatten(structure, loaded)


def _plain(arrays: Sequence[ArrayLike]) -> list[jax.Array]:
    """The arrays, with random keys as the integers that they hold."""
    return [jax.random.key_data(x) if is_key(x) else x for x in map(jnp.asarray, arrays)]


def _footer(lasting: Sequence[jax.Array], depth: int, seeks: bool) -> np.ndarray:
    """What follows `loop` in `Footer` in native/tape.cc."""
    gibibytes, rest = divmod(sum(array.size * array.dtype.itemsize for array in lasting), 1 << 30)
    return np.array([depth, seeks, gibibytes, rest], np.int32)


def _bind_store(tape: ArrayLike, *operands: ArrayLike, **params: object) -> jax.Array:
    return _STORE.bind(Context(_NO_COMM, user_site(), tape), np.uint8, *operands, **params)[0]


def _store_tangent(
    rule: Rule, operands: Operands, dots: Derivatives, params: Params, batch: Shape
) -> Pushed:
    """Store each array with its tangent right after it, so that the lasting ones stay in front."""
    lasting = params["lasting"]
    if lasting is None:
        return rule.primitive.bind(*operands, **params), [None]
    tape, iteration, *arrays, loop, _ = operands
    groups = [
        [x, zero_tangent(x, batch) if dot is None else dot] if is_differentiable(x.dtype) else [x]
        for x, dot in zip(map(jnp.asarray, arrays), dots[2:])
    ]
    paired = [x for group in groups for x in group]
    lasting = sum(map(len, groups[:lasting]))
    return [keep(tape, loop, params["depth"], iteration, paired, lasting)], [None]


def _load_tangent(
    rule: Rule, operands: Operands, dots: Derivatives, params: Params, batch: Shape
) -> Pushed:
    types = params["types"]
    paired = []
    for shape, dtype in types:
        paired.append((shape, dtype))
        if is_differentiable(dtype):
            paired.append(((*batch, *shape), dtype))
    loaded = iter(rule.primitive.bind(*operands, **params | {"types": tuple(paired)}))
    results: list[jax.Array] = []
    tangents: list[jax.Array | None] = []
    for _, dtype in types:
        results.append(next(loaded))
        tangents.append(next(loaded) if is_differentiable(dtype) else None)
    return results, tangents


_STORE = Rule(
    "store", shape=lambda *avals, **params: [INTEGER], tangent=_store_tangent, is_storage=True
)
_LOAD = Rule(
    "load",
    shape=lambda slot, *, types, **params: [jax.core.ShapedArray(*type) for type in types],
    tangent=_load_tangent,
    is_storage=True,
)
