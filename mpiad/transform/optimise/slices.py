"""Putting slice updates and their adjoints into the forms that XLA:CPU runs fast.

A stencil's update of most of an array becomes one loop over the whole array, where XLA would
compute it apart and copy it in. Its adjoint, a sum of pads with a branch for each in the innermost
loop, becomes one pad and a sum of slices. A halo's rows go the other way: they are updated in
place, and only once all that must read the old ones has done so.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.transform.analysis.dataflow import has_derivative, largest_array
from mpiad.transform.optimise import boxes, carries
from mpiad.transform.optimise.boxes import FixedBox
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array

SMALLEST = 2048  # Elements. Smaller arrays are not worth the trouble.

_Scale = Callable[[Array], Array]
_Term = tuple[FixedBox, Array]  # An array in its box, with zeros around it.


class _Patch(NamedTuple):
    """A small box, to be overwritten or added to."""

    box: FixedBox
    value: Array
    adds: bool


class _Sum:
    """An array that is not yet computed: a sum of terms, and then patches in order.

    `like` is anything with its shape and its dtype.
    """

    def __init__(self, like: Any, terms: Sequence[_Term], patches: Sequence[_Patch] = ()) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.terms = list(terms)
        self.patches = list(patches)
        self.whole = FixedBox((0,) * len(like.shape), like.shape)

    def is_small(self, box: FixedBox) -> bool:
        return 2 * box.size < self.whole.size


class Slices(Rewriter):
    """The pass. Its values are arrays, or `_Sum`s until something needs the array."""

    def __init__(self) -> None:
        # What is known of arrays, by identity. Each entry holds its array, so that no other takes
        # that identity.
        self._zeros: dict[int, Array] = {}
        self._reads: dict[int, tuple[Array, Array, FixedBox]] = {}  # It is this box of that array.
        self._sums: dict[int, tuple[Array, Array, Array]] = {}  # It is the sum of these two.
        self._scaled: dict[
            int, tuple[Array, Array, _Scale]
        ] = {}  # It is that array times a number.
        # It is that array with zeros in this box.
        self._holed: dict[int, tuple[Array, Array, FixedBox]] = {}

    def concrete(self, values: Sequence[Array | _Sum]) -> list[Array]:
        return [self._patched(value) if isinstance(value, _Sum) else value for value in values]

    def unrolling(self, scan: compat.Scan) -> int:
        return carries.period(scan, SMALLEST) if scan.unroll == 1 else scan.unroll

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[Array | _Sum]:
        if (known := boxes.folded(eqn, operands)) is not None:
            return [known]
        if len(eqn.outvars) != 1 or not has_derivative(eqn.outvars[0]):
            return super().equation(eqn, operands)
        result: Any = eqn.outvars[0].aval
        if largest_array(eqn) >= SMALLEST and not result.weak_type:
            if box := boxes.box_of(eqn, operands):
                made = self._boxed(eqn.primitive.name, result, box, operands)
                if made is not None:
                    return [made]
            if _is_sum(eqn) and any(isinstance(operand, _Sum) for operand in operands):
                return [self._added(*map(self._lazy, operands))]
        operands = self.concrete(operands)
        results = compat.bind(eqn, operands)
        self._note(eqn, operands, results[0])
        return results

    def _note(self, eqn: JaxprEqn, operands: list[Array], result: Array) -> None:
        """Remember if a result is zeros, a sum of two arrays, or a multiple of one."""
        name = eqn.primitive.name
        is_array = [bool(_shape(operand)) for operand in operands]
        is_a_multiple = name in ("mul", "neg") and sum(is_array) == 1
        is_a_fraction = name == "div" and is_array == [True, False]
        if name == "broadcast_in_dim" and self._is_zero(operands[0]):
            self._zeros[id(result)] = result
        elif _is_sum(eqn):
            self._sums[id(result)] = result, operands[0], operands[1]
        elif is_a_multiple or is_a_fraction:
            position = is_array.index(True)
            source, inner = self._unscaled(operands[position])

            def scale(x: Array) -> Array:
                replaced = [*operands[:position], inner(x), *operands[position + 1 :]]
                return compat.bind(eqn, replaced)[0]

            self._scaled[id(result)] = result, source, scale

    def _unscaled(self, x: Array) -> tuple[Array, _Scale]:
        """The array that `x` is a multiple of, and the function that multiplies it."""
        return self._scaled[id(x)][1:] if id(x) in self._scaled else (x, lambda x: x)

    def _is_zero(self, x: Array) -> bool:
        if id(x) in self._zeros:
            return True
        return boxes.is_known(x) and not _shape(x) and not np.asarray(x).any()

    def _is_read(self, x: Array, array: Array, box: FixedBox) -> bool:
        read = self._reads.get(id(x))
        return read is not None and read[1] is array and read[2] == box

    def _lazy(self, x: Array | _Sum) -> _Sum:
        if isinstance(x, _Sum):
            return x
        return _Sum(x, [] if self._is_zero(x) else [(FixedBox((0,) * x.ndim, x.shape), x)])

    def _boxed(
        self, name: str, result: Any, box: FixedBox, operands: list[Any]
    ) -> Array | _Sum | None:
        """The result of an equation that reads, writes or fills a box, or None to keep it."""
        if name == "pad":
            x, filler = self.concrete(operands)
            return _Sum(result, [(box, x)]) if self._is_zero(filler) else None
        target = self._lazy(operands[0])
        if name in ("slice", "dynamic_slice", "gather"):
            is_patched = any(box.overlaps(patch.box) for patch in target.patches)
            is_clear = target.is_small(box) and not is_patched
            array = self._total(target) if is_clear else self._patched(target)
            part = box.read(array)
            self._reads[id(part)] = part, array, box
            return part if part.shape == result.shape else part.reshape(result.shape)
        (value,) = self.concrete([operands[1 if name == "dynamic_update_slice" else 2]])
        value = value if _shape(value) == box.shape else jnp.reshape(value, box.shape)
        if name == "scatter-add":
            return self._added(target, _Sum(result, [(box, value)]))
        if target.is_small(box):
            self._total(target)  # Other uses of it would compute it again.
            return _Sum(result, target.terms, [*target.patches, _Patch(box, value, adds=False)])
        array = self._patched(target)
        # Writing back what was read there, plus an increment, is a sum.
        terms = self._sums[id(value)][1:] if id(value) in self._sums else ()
        for old, increment in zip(terms, terms[::-1]):
            if self._is_read(old, array, box):
                return self._added(self._lazy(array), _Sum(result, [(box, increment)]))
        if not self._is_zero(value):
            return lax.select(box.mask(result.shape), box.padded(value, result.shape), array)
        holed = jnp.where(box.mask(result.shape), 0, array)
        self._holed[id(holed)] = holed, array, box
        return holed

    def _added(self, a: _Sum, b: _Sum) -> _Sum:
        for first, second in ((a, b), (b, a)):
            is_small = all(first.is_small(box) for box, _ in second.terms)
            if first.patches and not second.patches and is_small:
                added = [_Patch(*term, adds=True) for term in second.terms]
                return _Sum(a, first.terms, first.patches + added)
        for operand in (a, b):
            if operand.patches:
                self._patched(operand)
        return _Sum(a, a.terms + b.terms)

    def _patched(self, lazy: _Sum) -> Array:
        """Compute a lazy sum, with its patches. From then on it is that one array."""
        array = self._total(lazy)
        # XLA copies the array unless every read of it is sure to come first. A sum waits for its
        # message, and so for the sends that read it.
        is_apart = not any(
            a.box.overlaps(b.box)
            for a in lazy.patches
            for b in lazy.patches
            if a.adds and not b.adds
        )
        patches = sorted(lazy.patches, key=lambda p: not p.adds) if is_apart else lazy.patches
        for patch in patches:
            array = _applied(array, patch)
        lazy.terms, lazy.patches = [(lazy.whole, array)], []
        return array

    def _total(self, lazy: _Sum) -> Array:
        """Compute the sum of a lazy sum's terms. From then on it has that one term."""
        by_box: dict[FixedBox, list[Array]] = defaultdict(list)
        for box, x in self._gathered(self._refilled(lazy.terms)):
            by_box[box].append(x)
        terms = [(box, reduce(lax.add, xs)) for box, xs in by_box.items()]
        large = [
            x if box == lazy.whole else box.padded(x, lazy.shape)
            for box, x in terms
            if not lazy.is_small(box)
        ]
        total = reduce(lax.add, large) if large else jnp.zeros(lazy.shape, lazy.dtype)
        for box, x in terms:
            if lazy.is_small(box):
                total = _applied(total, _Patch(box, x, adds=True))
        lazy.terms = [(lazy.whole, total)]
        return total

    def _refilled(self, terms: list[_Term]) -> list[_Term]:
        """Cancel a hole against the term that refills it, as in the adjoint of `u[box] += ...`."""
        for position, (whole, x) in enumerate(terms):
            if id(x) not in self._holed:
                continue
            _, array, hole = self._holed[id(x)]
            for other, (box, part) in enumerate(terms):
                if box == hole and not any(whole.starts) and self._is_read(part, array, box):
                    rest = [
                        term for number, term in enumerate(terms) if number not in (position, other)
                    ]
                    return [(whole, array), *rest]
        return terms

    def _gathered(self, terms: list[_Term]) -> list[_Term]:
        """Give multiples of one array in nearby boxes one box, as slices of one padded copy."""
        groups: dict[int, list[_Term]] = defaultdict(list)
        for box, x in terms:
            groups[id(self._unscaled(x)[0])].append((box, x))
        gathered = []
        for group in groups.values():
            around = FixedBox.around([box for box, _ in group])
            source, _ = self._unscaled(group[0][1])
            if not group[0][0].size < around.size <= 2 * group[0][0].size:
                gathered += group
                continue
            margins = tuple(length - own for length, own in zip(around.shape, source.shape))
            padded = lax.pad(
                source, jnp.zeros((), source.dtype), [(margin, margin, 0) for margin in margins]
            )
            for box, x in group:
                starts = tuple(
                    margin + a - b for margin, a, b in zip(margins, around.starts, box.starts)
                )
                _, scale = self._unscaled(x)
                gathered.append((around, scale(FixedBox(starts, around.shape).read(padded))))
        return gathered


def _is_sum(eqn: JaxprEqn) -> bool:
    """Whether the equation adds two arrays, neither of which is broadcast."""
    return (
        eqn.primitive.name in ("add", "add_any")
        and len({_shape(atom.aval) for atom in eqn.invars}) == 1
    )


def _applied(array: Array, patch: _Patch) -> Array:
    value = patch.box.read(array) + patch.value if patch.adds else patch.value
    return lax.dynamic_update_slice(array, value, patch.box.starts, allow_negative_indices=False)


def _shape(x: object) -> tuple[int, ...]:
    return getattr(x, "shape", ())
