"""A call of a `guvectorize` kernel, as loops over the axes that its layout leaves."""

from collections.abc import Callable, Sequence

import numba
from numba.core import types
from numba.np.numpy_support import ufunc_find_matching_loop
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.sigparse import parse_signature

from mpiad.compat import numba as compat_numba
from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import arrays, functions
from mpiad.kernels.read.arrays import Indices, Operand
from mpiad.kernels.read.building import FormBuilder


def call(
    builder: FormBuilder,
    inline: Callable[..., object],
    gufunc: GUFunc,
    *args: object,
    out: object = None,
) -> object:
    """Inline the kernel's function in loops. `inline` is as in `signatures`."""
    taken, made = parse_signature(gufunc.gufunc_builder.signature)
    dispatcher = compat_numba.dispatcher_of(gufunc)
    given = [*args, *(() if out is None else out if isinstance(out, tuple) else [out])]
    has_all_outputs_or_none = len(given) in (len(taken), len(taken) + len(made))
    if gufunc.gufunc_builder.targetoptions.get("forceobj") or not has_all_outputs_or_none:
        raise Unknown("guvectorize in object mode, or with some of its outputs")
    operands = [_array(builder, x) for x in given]
    declared = _declared(gufunc, [numba.from_dtype(x.dtype) for x in operands], len(taken))
    dtypes = [Var("", type).dtype for type in declared]
    if any(x.dtype != dtype for x, dtype in zip(operands[len(taken) :], dtypes[len(taken) :])):
        raise Unknown("an output of guvectorize that has to be cast")
    operands = [
        _array(builder, functions.as_array("CFA", builder, *pair)) for pair in zip(operands, dtypes)
    ]
    lengths, outer = dict[str, Var](), list[tuple[Var, ...]]()
    for x, names in zip(operands, [*taken, *made]):
        own = builder.shape(x)
        outer.append(own[: len(own) - len(names)])
        lengths = dict(zip(names, own[len(outer[-1]) :])) | lengths
    shape = arrays.broadcast_shape(builder, outer)
    for names, dtype in list(zip(made, dtypes[len(taken) :]))[len(given) - len(taken) :]:
        operands.append(builder.new([*shape, *(lengths[name] for name in names)], dtype))
        outer.append(shape)

    def part(indices: Indices, x: Var, own: Indices, type: types.Type) -> Operand:
        at = arrays.broadcast_indices(builder, own, shape, indices)
        is_in_a_vector = len(at) == x.type.ndim and isinstance(type, types.Array)
        return arrays.item(builder, x, (*at, *[None] * is_in_a_vector))

    def visit(indices: Indices) -> None:
        compiled = dispatcher.overloads.get(tuple(declared))
        parts = [part(indices, *each) for each in zip(operands, outer, declared)]
        inline(dispatcher.py_func, compiled, {}, *parts)

    arrays.each(builder, shape, visit)
    outputs = [
        builder.load(x, ()) if not x.type.ndim and not given[len(taken) :] else x
        for x in operands[len(taken) :]
    ]
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def _array(builder: FormBuilder, x: object) -> Var:
    """An operand as a stored array. A number becomes one without axes."""
    if not isinstance(x, Var) or x.is_array:
        return arrays.stored(builder, functions.as_array("CFA", builder, x))
    array = builder.new((), x.dtype)
    builder.store(array, (), x)
    return array


def _declared(gufunc: GUFunc, given: list[types.Type], count: int) -> Sequence[types.Type]:
    """The types of the function's parameters. `count` of them are inputs."""
    versions = [x.signature.args for x in compat_numba.dispatcher_of(gufunc).overloads.values()]
    if gufunc.is_dynamic and compat_numba.may_compile(gufunc):
        return compat_numba.parameter_types(gufunc, given)
    loop = ufunc_find_matching_loop(gufunc.ufunc, given[:count])
    return next(
        x
        for x in versions
        if [getattr(type, "dtype", type) for type in x] == [*loop.inputs, *loop.outputs]
    )
