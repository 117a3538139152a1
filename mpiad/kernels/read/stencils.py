"""A call of a `numba.stencil` in a kernel, as loops over the interior."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba.stencils.stencil import StencilFunc

from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import arrays, numbers
from mpiad.kernels.read.arrays import Indices
from mpiad.kernels.read.building import ZERO, FormBuilder, constant


@dataclass
class Relative:
    """An array whose indices count from a centre."""

    array: Var
    centre: Indices
    offsets: list[Indices]  # Those that have been used.

    def item(self, builder: FormBuilder, key: object) -> Var:
        offsets = [numbers.index(builder, x) for x in (key if isinstance(key, tuple) else [key])]
        self.offsets.append(offsets)
        pairs = zip(self.centre, offsets, strict=True)
        return builder.load(
            self.array, [numbers.apply(builder, operator.add, *pair) for pair in pairs]
        )


def call(
    builder: FormBuilder,
    inline: Callable[..., Any],
    stencil: StencilFunc,
    *args: object,
    out: Var | None = None,
) -> Var:
    function, options = stencil.kernel_ir.func_id.func, stencil.options
    offsets: list[Indices] = []
    named = list(
        zip(inspect.signature(function).parameters, [arrays.stored(builder, x) for x in args])
    )
    shape, plain = builder.shape(named[0][1]), options.get("standard_indexing", ())

    def at(centre: Indices) -> Var:
        given = (
            Relative(x, centre, offsets) if arrays.is_array(x) and name not in plain else x
            for name, x in named
        )
        return inline(function, None, {}, *given)

    with builder.inside([]):  # Only to learn its type and its reach.
        dtype = at([ZERO] * len(shape)).dtype
    reach = options.get("neighborhood") or [[x.value for x in along] for along in zip(*offsets)]
    if len(reach) != len(shape) or any(None in along for along in reach):
        raise Unknown("a stencil whose neighborhood is not known")
    if out is None or "cval" in options:
        out = builder.new(shape, dtype) if out is None else out
        arrays.assign(builder, out, ..., constant(options.get("cval", 0)))
    starts, widths = [-min(0, *x) for x in reach], [max(0, *x) - min(0, *x) for x in reach]

    def visit(indices: Indices) -> None:
        centre = [
            numbers.apply(builder, operator.add, i, constant(start))
            for i, start in zip(indices, starts)
        ]
        builder.store(out, centre, at(centre))

    interior = [numbers.apply(builder, operator.sub, n, constant(w)) for n, w in zip(shape, widths)]
    arrays.each(builder, interior, visit)
    return out
