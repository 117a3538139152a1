"""Running programs of thousands of small operations once, without the time that XLA takes to
compile them.

NumPy does arithmetic and moves elements. XLA still does every other operation, one at a time.
"""

import contextlib
import gc
import os
from unittest import mock

import jax
import numpy as np
from jax.extend.core import Literal

from mpiad import compat, transform
from mpiad.transform.optimise import slices

# Each of these makes the tables' tests take minutes. The first adds special inputs, and the second
# has XLA run all.
IS_THOROUGH, _IS_COMPILED = (
    bool(os.environ.get(f"MPIAD_TEST_{name}")) for name in ("THOROUGH", "COMPILED")
)


def _broadcast(x, shape, broadcast_dimensions, **_):
    lengths = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x, fill, padding_config):
    lengths = [n + max(n - 1, 0) * gap for n, (_, _, gap) in zip(x.shape, padding_config)]
    room = [(max(low, 0), max(high, 0)) for low, high, _ in padding_config]
    whole = np.full([low + n + high for n, (low, high) in zip(lengths, room)], fill)
    whole[
        tuple(
            slice(low, low + n, gap + 1)
            for n, (low, _), (*_, gap) in zip(lengths, room, padding_config)
        )
    ] = x
    return whole[
        tuple(
            slice(max(-low, 0), n + min(high, 0))
            for n, (low, high, _) in zip(whole.shape, padding_config)
        )
    ]


def _places(x, indices, shape, numbers):
    """An index of `x` for each element of a gather's result or a scatter's updates.

    None if one lies outside.
    """
    window_axes, dropped, indexed, batched, batch_axes = numbers
    grid = np.indices(shape)
    batch = tuple(grid[axis] for axis in range(len(shape)) if axis not in window_axes)
    offsets = dict(
        zip(
            (axis for axis in range(x.ndim) if axis not in (*dropped, *batched)),
            grid[list(window_axes)],
        )
    )
    offsets |= {axis: batch[n] for axis, n in zip(batched, batch_axes)}
    starts = dict(zip(indexed, np.moveaxis(indices[batch].astype(int), -1, 0)))
    places = tuple(
        np.broadcast_to(starts.get(axis, 0) + offsets.get(axis, 0), shape) for axis in range(x.ndim)
    )
    return (
        places
        if x.ndim and all(((i >= 0) & (i < n)).all() for i, n in zip(places, x.shape))
        else None
    )


def _added_at(x, places, updates):
    np.add.at(x, places, updates)
    return x


def _product(a, b, dimension_numbers, **_):
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    shared = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch)))
    b_labels = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in (*range(a.ndim), *b_labels) if label not in shared.values()]
    return np.einsum(a, range(a.ndim), b, b_labels, [*a_batch, *free])


def _plainly(function):
    return lambda *operands, **_: function(*operands)


_UFUNCS = """
    abs add add_any=add and=bitwise_and conj cos eq=equal exp floor ge=greater_equal gt=greater imag
    is_finite=isfinite le=less_equal log lt=less max=maximum min=minimum mul=multiply ne=not_equal
    neg=negative not=invert or=bitwise_or real sin square sub=subtract
"""
_NUMPY = {
    **{pair.split("=")[0]: _plainly(getattr(np, pair.split("=")[-1])) for pair in _UFUNCS.split()},
    **dict.fromkeys(("copy", "stop_gradient"), _plainly(np.asarray)),
    "broadcast_in_dim": _broadcast,
    "complex": (
        lambda re, im: np.stack(np.broadcast_arrays(re, im), -1).view(np.result_type(re, 1j))[
            ..., 0
        ]
    ),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "convert_element_type": lambda x, new_dtype, **_: (
        x if np.dtype(new_dtype).kind in "bc" else x.real
    ),
    "div": lambda a, b: a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b,
    "dot_general": _product,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "mpiad_alarm": lambda dot, is_tied: np.where(is_tied & (dot != 0), np.nan, 0),
    "pad": _pad,
    "reduce_and": lambda x, axes, **_: x.all(tuple(axes)),
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reshape": (
        lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
            new_sizes
        )
    ),
    "rev": lambda x, dimensions: np.flip(x, tuple(dimensions)),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


def _results(eqn, operands):
    name = eqn.primitive.name
    if name in _NUMPY:
        found = _NUMPY[name](*operands, **eqn.params)
        return found if eqn.primitive.multiple_results else [found]
    if name in ("gather", "scatter-add"):
        x, indices, *updates = operands
        shape = (updates[0] if updates else eqn.outvars[0].aval).shape
        if places := _places(x, indices, shape, eqn.params["dimension_numbers"]):
            return [_added_at(x.copy(), places, *updates) if updates else x[places]]
    if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return _run(next(compat.sub_programs(eqn)), operands)
    if name == "cond":
        return _run(compat.structure(eqn).branches[int(operands[0])], operands[1:])
    if name == "scan" and (scan := compat.structure(eqn)).length:
        return _scanned(scan, *scan.split(operands))
    return compat.bind(eqn, operands)


def _scanned(scan, consts, carries, xs):
    rows, order = [], -1 if scan.reverse else 1
    for n in range(scan.length)[::order]:
        results = _run(scan.body, [*consts, *carries, *(x[n] for x in xs)])
        carries = results[: scan.carries]
        rows.append(results[scan.carries :])
    return [*carries, *map(np.stack, zip(*rows[::order]))]


def _run(program, args):
    jaxpr = program.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *args), strict=True))

    def read(atoms):
        return [
            np.asarray(x.val if isinstance(x, Literal) else values[x], x.aval.dtype) for x in atoms
        ]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _results(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _interpreted(function, shapes):
    program, results = compat.trace(function, *shapes)
    program = transform.optimised(compat.lowered(program))

    def run(*args):
        with np.errstate(all="ignore"):
            return jax.tree.unflatten(
                jax.tree.structure(results), map(np.array, _run(program, jax.tree.leaves(args)))
            )

    return run


@contextlib.contextmanager
def quickly(is_compiled=False, has_slices_pass=False):
    """With that pass, arrays of any size go through what otherwise only large ones do."""
    with contextlib.ExitStack() as stack:
        if has_slices_pass:
            stack.enter_context(mock.patch.object(slices, "SMALLEST", 2))
        if not is_compiled and not _IS_COMPILED:
            stack.enter_context(mock.patch("mpiad.runtime.compiling.compile_ahead", _interpreted))
        stack.enter_context(mock.patch("mpiad.runtime.compiling._LEAST_WORK", np.inf))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(1_000_000)  # Tracing makes many objects and little garbage.
        yield
