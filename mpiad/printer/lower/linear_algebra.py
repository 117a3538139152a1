"""The primitives for products, convolutions, factorisations and solves."""

import string

import numpy as np

from mpiad.printer.graph import GraphValue, Type
from mpiad.printer.lower import arrays, elementwise
from mpiad.printer.lower.step import LoweringStep, PrimitiveLowering, Unprintable


def _dot_general(step: LoweringStep) -> GraphValue:
    b = step.b
    (x_summed, y_summed), (x_batch, y_batch) = step.param("dimension_numbers")
    x, y = (arrays.converted(b, arg, step.type.dtype) for arg in step.args)
    if not x.shape or not y.shape:
        return elementwise.apply(b, "mul", [x, y], step.type)
    flattened = [op.args[0] for arg in (x, y) if (op := arg.made_by("reshape"))]
    is_inner_product = len(x.shape) == len(y.shape) == len(x_summed) == 1
    if is_inner_product and len(flattened) == 2 and step.type.dtype.kind == "f":
        return step.compute("np.vdot({0}, {1})", flattened)
    if not x_batch and len(x_summed) == 1 and max(len(x.shape), len(y.shape)) <= 2:
        x = arrays.transpose(b, x, (1, 0)) if len(x.shape) == 2 and x_summed[0] == 0 else x
        y = arrays.transpose(b, y, (1, 0)) if y_summed[0] == 1 else y
        return step.compute("{0} @ {1}", [x, y])
    if not x_batch and not x_summed:
        outer = "np.outer" if len(x.shape) == len(y.shape) == 1 else "np.multiply.outer"
        return step.compute(outer + "({0}, {1})", [x, y])
    letters = iter(string.ascii_letters[8:])
    left = [next(letters) for _ in x.shape]
    shared = {
        ours: left[theirs] for ours, theirs in zip((*y_summed, *y_batch), (*x_summed, *x_batch))
    }
    right = [shared.get(axis) or next(letters) for axis in range(len(y.shape))]
    result = [left[axis] for axis in x_batch]
    result += [letter for letter in left + right if letter not in shared.values()]
    terms = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    text = f'np.einsum("{terms}", {{0}}, {{1}}, optimize=True)'
    return step.compute(text if result else f"{text}[()]", [x, y])


def _convolution(step: LoweringStep) -> GraphValue:
    if step.param("feature_group_count") != 1 or step.param("batch_group_count") != 1:
        raise Unprintable("in groups")
    b = step.b
    x_order, kernel_order, order = step.param("dimension_numbers")
    x, kernel = (
        arrays.transpose(b, arrays.converted(b, arg, step.type.dtype), tuple(axes))
        for arg, axes in zip(step.args, (x_order, kernel_order))
    )
    edges = zip(step.param("padding"), step.param("lhs_dilation"))
    padding = [(0, 0, 0)] * 2 + [(int(low), int(high), int(by) - 1) for (low, high), by in edges]
    strides, dilations = (
        (1, 1, *map(int, step.param(name))) for name in ("window_strides", "rhs_dilation")
    )
    sizes = (1, 1, *kernel.shape[2:])
    windows = f"sliding_windows(with_padding({{0}}, 0, {padding}), {sizes}, {strides}, {dilations})"
    places, offsets = "xyzw"[: len(x.shape) - 2], "ijkl"[: len(x.shape) - 2]
    text = f'np.einsum("nc{places}ab{offsets},oc{offsets}->no{places}", {windows}, {{1}})'
    shape = tuple(step.type.shape[axis] for axis in order)
    result = b.compute(text, [x, kernel], Type(shape, step.type.dtype))
    return arrays.transpose(b, result, tuple(np.argsort(order).tolist()))


def _triangular_solve(step: LoweringStep) -> GraphValue:
    # X A = B is the transpose of A.T X.T = B.T.
    is_left = step.param("left_side")
    transposes = step.param("transpose_a") == is_left
    a = "{0}" + ".conj()" * step.param("conjugate_a") + ".mT" * transposes
    is_lower = step.param("lower") != transposes
    options = f"is_lower={is_lower}, has_unit_diagonal={step.param('unit_diagonal')}"
    flip = "" if is_left else ".mT"
    return step.compute(f"solve_triangular({a}, {{1}}{flip}, {options}){flip}")


def _eigh(step: LoweringStep) -> list[GraphValue]:
    if step.param("subset_by_index") not in (None, (0, step.args[0].shape[-1])):
        raise Unprintable("of a subset")
    triangle = "L" if step.param("lower") else "U"
    values, vectors = step.several(f'np.linalg.eigh({{0}}, "{triangle}")', step.types[::-1])
    return [vectors, values]


def _eig(step: LoweringStep) -> list[GraphValue]:
    if step.param("compute_left_eigenvectors"):
        raise Unprintable("with left eigenvectors")
    if not step.param("compute_right_eigenvectors"):
        return [step.compute("np.linalg.eigvals({0}) + 0j")]
    return step.several("[part + 0j for part in np.linalg.eig({0})]")


def _svd(step: LoweringStep) -> list[GraphValue]:
    if step.param("subset_by_index") not in (None, (0, min(step.args[0].shape[-2:]))):
        raise Unprintable("of a subset")
    if not step.param("compute_uv"):
        return [step.compute("np.linalg.svd({0}, compute_uv=False)")]
    text = f"np.linalg.svd({{0}}, full_matrices={step.param('full_matrices')})"
    u, s, vh = step.several(text, [step.types[n] for n in (1, 0, 2)])
    return [s, u, vh]


def _qr(step: LoweringStep) -> list[GraphValue]:
    if step.param("pivoting"):
        raise Unprintable("with pivoting")
    mode = "complete" if step.param("full_matrices") else "reduced"
    return step.several(f'np.linalg.qr({{0}}, "{mode}")')


PRIMITIVES: dict[str, PrimitiveLowering] = {
    "cholesky": lambda step: step.compute("np.linalg.cholesky({0})"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "eig": _eig,
    "eigh": _eigh,
    "lu": lambda step: step.several("lu_factor({0})"),
    "lu_pivots_to_permutation": lambda step: step.compute(
        f"permutation({{0}}, {step.param('permutation_size')})"
    ),
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": lambda step: step.compute("solve_tridiagonal({0}, {1}, {2}, {3})"),
}
