"""The calls of a kernel and of its adjoint.

Both change arrays in place, so they are given arrays of their own.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mpiad.execute import KernelParameter
from mpiad.execute.cotangents import wide
from mpiad.execute.kernel_equations import CALL
from mpiad.printer import literals
from mpiad.printer.graph import GraphValue, Type
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower import arrays
from mpiad.printer.lower.step import LoweringStep

_BOOLEAN = Type((), np.dtype(bool))


def lower(step: LoweringStep, kernels: Kernels) -> list[GraphValue]:
    call = _KernelLowering(step, kernels)
    return call.forward() if step.eqn.primitive is CALL else call.adjoint()


class _KernelLowering:
    """Lowers one equation, which is a call of a kernel or of its adjoint."""

    def __init__(self, step: LoweringStep, kernels: Kernels) -> None:
        self._step, self._b, self._call = step, step.b, step.param("call")
        self._name = kernels.names[self._call.kernel]
        self._printed = kernels.printed[self._call.kernel]
        count, tables = len(self._call.inputs), self._printed.tables
        self._inputs = [*step.args[:count], *map(step.b.constant, tables)]
        parameters = [
            *self._call.parameters,
            *(KernelParameter(count + n, True) for n in range(len(tables))),
        ]
        self._pairs = list(zip(parameters, self._printed.roles))
        self._labels = {parameter.input: role.name for parameter, role in self._pairs}
        self._arrays = sorted({parameter.input for parameter in parameters if parameter.is_array})
        # The inputs whose elements have to lie in order.
        self._dense = {
            p.input
            for p, role in self._pairs
            if role.order or (p.view and not self._is_transposed(p))
        }
        self._dense |= {number for number in self._arrays if not self._inputs[number].shape}
        self._args: list[GraphValue] = []

    def _is_transposed(self, parameter: KernelParameter) -> bool:
        shape = self._inputs[parameter.input].shape
        strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        return parameter.view == (shape[::-1], 0, strides[::-1])

    def _own(self, x: GraphValue, number: int, suffix: str = "") -> GraphValue:
        """An array that the call may change, for the input with this number."""
        if number in self._dense:
            (x,) = self._b.add("compute", 'np.array({0}, order="C")', [x], x.type)
        (own,) = self._b.add("own", "", [x], x.type)
        own.hint = x.label or self._labels[number] + suffix
        return own

    def _hole(self, x: GraphValue) -> str:
        """What stands for a value in the call's text."""
        if x not in self._args:
            self._args.append(x)
        return f"{{{self._args.index(x)}}}"

    def _passed(self, parameter: KernelParameter, x: GraphValue) -> str:
        """An argument's text. To numba a number is no array without axes, and is not widened."""
        if not parameter.is_array:
            is_a_literal = x.data is not None
            return self._hole(x) if is_a_literal else f"{literals.dtype(x.dtype)}({self._hole(x)})"
        if not parameter.view:
            return self._hole(x)
        if self._is_transposed(parameter):
            return f"{self._hole(x)}.T"
        return f"part_of({self._hole(x)}, {', '.join(map(str, parameter.view))})"

    def _called(
        self, text: str, changed: Sequence[GraphValue], types: Sequence[Type]
    ) -> list[GraphValue]:
        """Add the call. Returns the arrays that it has `changed`, and then its own results.

        The changed arrays are its first arguments.
        """
        found = self._b.add(
            "change", text, self._args, *(x.type for x in changed), *types, detail=len(changed)
        )
        for before, after in zip(changed, found):
            after.hint = before.hint
        return found

    def _of_numpy(self, x: GraphValue) -> GraphValue:
        """A result as NumPy's type.

        numba returns Python's numbers, which have no single precision and may raise.
        """
        return x if x.shape else self._b.compute(f"{literals.dtype(x.dtype)}({{0}})", [x], x.type)

    def forward(self) -> list[GraphValue]:
        call, inputs, written = self._call, self._inputs, self._call.written
        types = [Type(*type) for type in call.results]
        may_differ = any(
            r.may_shape_results and inputs[p.input].data is None for p, r in self._pairs
        )
        are_shared = any(
            number >= len(call.inputs) for lenders in call.lenders for number, _ in lenders
        )
        returns_arrays = any(call.kernel.returns_array)
        is_checked = returns_arrays and (
            may_differ or are_shared or self._printed.may_return_a_table
        )
        is_checked |= self._printed.may_raise
        compared = self._arrays if is_checked and returns_arrays else []
        self._dense.update(compared)
        for number in sorted({*written, *self._dense}):
            inputs[number] = self._own(inputs[number], number)
        self._args = [inputs[number] for number in written]
        text = (
            f"{self._name}({', '.join(self._passed(p, inputs[p.input]) for p, _ in self._pairs)})"
        )
        if is_checked:
            lenders = [
                self._hole(inputs[n]) if n in compared else "None" for n in range(len(call.inputs))
            ]
            expected = [
                (shape, dtype.name, list(found))
                for (shape, dtype), found in zip(types, call.lenders)
            ]
            text = (
                f"as_recorded(lambda: {text}, [{', '.join(lenders) if compared else ''}],"
                f" {expected})"
            )
            text += "[0]" * (not types)
        found = self._called(text, self._args[: len(written)], [*types, *[_BOOLEAN] * is_checked])
        results = list(map(self._of_numpy, found))
        return results if is_checked else [*results, self._b.constant(True)]

    def adjoint(self) -> list[GraphValue]:
        b, call, inputs, active = self._b, self._call, self._inputs, self._call.active_inputs
        given = iter(self._step.args[len(call.inputs) :])
        ends = {number: next(given) for number in call.written if number in active}
        taken = list(compress(self._pairs, self._printed.takes))
        for number in sorted({parameter.input for parameter, _ in taken if parameter.is_array}):
            roles = [role for p, role in self._pairs if p.input == number]
            type = inputs[number].type
            if not any(role.is_read_again for role in roles):
                (inputs[number],) = b.add("compute", literals.making("empty", type), [], type)
            if number in self._dense or any(role.is_written_again for role in roles):
                inputs[number] = self._own(inputs[number], number)
        twins = {}
        for number in sorted({p.input for p, role in self._pairs if p.is_array and role.is_active}):
            type = Type(inputs[number].shape, np.dtype(wide(inputs[number].dtype)))
            bar = (
                arrays.converted(b, ends[number], type.dtype)
                if number in ends
                else b.filled(0, type)
            )
            twins[number] = self._own(bar, number, "_bar")
        self._args = list(twins.values())
        texts = [self._passed(parameter, inputs[parameter.input]) for parameter, _ in taken]
        texts += [
            self._passed(p, twins[p.input])
            for p, role in self._pairs
            if p.is_array and role.is_active
        ]
        for bar in given:
            seed = arrays.converted(b, bar, np.dtype(wide(bar.dtype)))
            texts.append(self._passed(KernelParameter(0, bool(bar.shape)), seed))
        numbers = [p.input for p, role in self._pairs if role.is_active and not p.is_array]
        types = [Type((), np.dtype(wide(inputs[number].dtype))) for number in numbers]
        text = f"{self._name}_adjoint({', '.join(texts)})"
        # The adjoint can raise only in a sweep at moved arguments whose decisions go unchecked.
        if self._printed.may_raise:
            text = (
                f"as_recorded(lambda: {text}, [], {[((), dtype.name, []) for _, dtype in types]})"
            )
            types = [*types, _BOOLEAN] if types else []
        found = self._called(text, list(twins.values()), types)
        bars = dict(zip([*twins, *numbers], found))
        for number in numbers:
            bars[number].hint = f"{self._labels[number]}_bar"
        return [
            arrays.converted(b, self._of_numpy(bars[n]), type.dtype)
            for n, type in zip(active, self._step.types)
        ]
