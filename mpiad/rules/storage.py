"""The runtime's store for what a loop of unknown length keeps for its reverse.

Only the transformer makes these.

Each run of a loop has a number, and each iteration a record. The store may drop all but the lasting
part of a record to stay within its budget. `native/tape.h` has the other end. A printed adjoint has
a plain list instead.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpiad.errors import user_site
from mpiad.rules.table import (
    INTEGER,
    Communicator,
    Context,
    Rule,
    integer,
    is_differentiable,
    is_key,
)

NEW_LOOP = np.int32(-1)

_NO_COMM = Communicator(0, 0, ())


def keep(
    tape: Any, loop: Any, depth: int, iteration: Any, arrays: Sequence[Any], lasting: int
) -> jax.Array:
    """Make the record of an iteration, whose first `lasting` arrays are never dropped.

    Return the loop's number.

    `depth` counts the while loops around this one.
    """
    leaves = _plain(arrays)
    footer = _footer(leaves[:lasting], depth, seeks=False)
    return _bind_store(
        tape, integer(iteration), *leaves, integer(loop), footer, depth=depth, lasting=lasting
    )


def seek(tape: Any, loop: Any, depth: int, iteration: Any) -> jax.Array:
    """Have the loop's next `recall` read this iteration.

    Return the last up to it whose record is whole, or -1.
    """
    footer = _footer([], depth, seeks=True)
    return _bind_store(tape, integer(iteration), integer(loop), footer, depth=depth, lasting=None)


def recall(tape: Any, loop: Any, shapes: Sequence[Any]) -> tuple[jax.Array, list[Any]]:
    """Read a record's first arrays, and go to the one before.

    The flag says whether that one is whole.
    """
    is_whole, *arrays = load(tape, loop, [jax.ShapeDtypeStruct((), np.int32), *shapes])
    return is_whole != 0, arrays


def append(tape: Any, tree: Any) -> jax.Array:
    """For a printed adjoint: put a pytree of arrays on its list, and return the slot for `load`."""
    return _bind_store(tape, *_plain(jax.tree.leaves(tree)))


def load(tape: Any, slot: Any, shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    plain = [jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf for leaf in leaves]
    types = tuple((leaf.shape, leaf.dtype) for leaf in plain)
    loaded = _LOAD.bind(Context(_NO_COMM, user_site(), tape), np.uint8, slot, types=types)
    return jax.tree.unflatten(
        structure,
        [
            jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros_like(leaf)))
            if is_key(leaf)
            else data
            for leaf, data in zip(leaves, loaded)
        ],
    )


def _plain(arrays: Sequence[Any]) -> list[jax.Array]:
    return [
        jax.random.key_data(array) if is_key(array) else array for array in map(jnp.asarray, arrays)
    ]


def _footer(lasting: Sequence[Any], depth: int, seeks: bool) -> np.ndarray:
    """What follows `loop` in `Footer` in native/tape.cc."""
    gibibytes, rest = divmod(sum(array.size * array.dtype.itemsize for array in lasting), 1 << 30)
    return np.array([depth, seeks, gibibytes, rest], np.int32)


def _bind_store(tape: Any, *operands: Any, **params: Any) -> jax.Array:
    return _STORE.bind(Context(_NO_COMM, user_site(), tape), np.uint8, *operands, **params)[0]


def _store_tangent(
    rule: Rule, operands: Sequence[Any], dots: Sequence[Any], params: dict[str, Any]
) -> Any:
    """Each array is followed by its tangent, so the lasting ones stay in front."""
    if (lasting := params["lasting"]) is None:
        return rule.primitive.bind(*operands, **params), [None]
    tape, iteration, *arrays, loop, _ = operands
    groups = [
        [x, jnp.zeros_like(x) if dot is None else dot] if is_differentiable(x.dtype) else [x]
        for x, dot in zip(map(jnp.asarray, arrays), dots[2:])
    ]
    paired = [x for group in groups for x in group]
    return [
        keep(tape, loop, params["depth"], iteration, paired, sum(map(len, groups[:lasting])))
    ], [None]


def _load_tangent(
    rule: Rule, operands: Sequence[Any], dots: Sequence[Any], params: dict[str, Any]
) -> Any:
    types = params["types"]
    paired = tuple(type for type in types for _ in range(1 + is_differentiable(type[1])))
    loaded = iter(rule.primitive.bind(*operands, **params | {"types": paired}))
    pairs = [
        (next(loaded), next(loaded) if is_differentiable(dtype) else None) for _, dtype in types
    ]
    return [x for x, _ in pairs], [dot for _, dot in pairs]


_STORE = Rule(
    "store", "", shape=lambda *avals, **params: [INTEGER], tangent=_store_tangent, is_storage=True
)
_LOAD = Rule(
    "load",
    "",
    shape=lambda slot, *, types, **params: [jax.core.ShapedArray(*type) for type in types],
    tangent=_load_tangent,
    is_storage=True,
)
