"""Instructions for products of vectors and matrices, dense and sparse. No matrix is copied."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from mpiad.execute.cotangents import wide
from mpiad.execute.interpreter import moves
from mpiad.execute.interpreter.code import SUMS, Code, Form, NoRule, Pull, Shape, Variable
from mpiad.transform import Care

_DOT, _MATMUL = Form("sum"), Form("matmul")
_LONGEST_SINGLE = 4096  # The most terms that are added in less than double precision.
# The multiplications from which `np.einsum` should look for the fastest order.
_WORTH_A_PATH = 100_000


def _inexact(code: Code, operands: Sequence[Variable]) -> list[Variable]:
    if not any(x.is_inexact for x in operands):
        raise NoRule
    return moves.promoted(code, operands)


def _product(a: ndarray, b: ndarray, dtype: np.dtype) -> ndarray:
    """The product of a cotangent and a value of this dtype, in that dtype if the sums are short."""
    if dtype.char in "fF" and a.shape[-1] <= _LONGEST_SINGLE:
        return (a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)).astype(wide(dtype))
    return a @ b


def _guarded(function: Callable[..., ndarray], care: Care) -> Callable[..., ndarray]:
    """A pull's function, in which a zero cotangent wins over infinities if the care says so.

    The function must be linear in the last value that it reads.
    """

    def guarded(bar: ndarray, *values: ndarray) -> ndarray:
        *indices, factor = values
        if (is_finite := np.isfinite(factor)).all():
            return function(bar, *values)
        is_reached = function((bar != 0) * 1.0, *indices, ~is_finite * 1.0) != 0
        plain = function(bar, *values)
        return np.where(is_reached, plain, function(bar, *indices, np.where(is_finite, factor, 0)))

    return guarded if care.guards_all else function


def dot(code: Code, a: Variable, b: Variable) -> Variable:
    """The sum of the products of two arrays with one shape."""
    a, b = _inexact(code, (a, b))

    def summed(x: ndarray, y: ndarray) -> ndarray:
        return x.reshape(-1) @ y.reshape(-1)

    def pull(number: int, care: Care) -> Pull:
        return Pull(_guarded(np.multiply, care), ((a if number else b).slot,))

    value = np.matmul if a.ndim == 1 else summed
    return code.emit(value, (a, b), (), a.dtype, pull, work=a.size, form=_DOT)


def matmul(code: Code, a: Variable, b: Variable) -> Variable:
    if a.ndim == b.ndim == 1:
        return dot(code, a, b)
    a, b = _inexact(code, (a, b))
    if a.ndim > 2 and b.ndim <= 2:
        rows = moves.reshape(code, a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return moves.reshape(code, matmul(code, rows, b), (*a.shape[:-1], *b.shape[1:]))
    if b.ndim > 2 and a.ndim == 1:
        row = matmul(code, moves.reshape(code, a, (1, a.size)), b)
        return moves.reshape(code, row, (*b.shape[:-2], b.shape[-1]))
    dtype = a.dtype
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else ()
    # A cotangent is made in the order of its array's memory, or it would be copied before anything
    # is added to it.
    turned = [a.ndim == b.ndim == 2 and x.slot in code.transposes for x in (a, b)]

    def of_first(bar: ndarray, y: ndarray) -> ndarray:
        if b.ndim == 1:
            return bar[:, None] * y
        if turned[0]:
            return _product(y, bar.T, dtype).T
        part = _product(y, bar, dtype) if a.ndim == 1 else _product(bar, y.mT, dtype)
        return part if part.shape == a.shape else moves.summed_to(a.shape, part)

    def of_second(bar: ndarray, x: ndarray) -> ndarray:
        if a.ndim == 1:
            return x[:, None] * bar
        if turned[1]:
            return _product(bar.T, x, dtype).T
        part = _product(x.mT, bar, dtype)
        return part if part.shape == b.shape else moves.summed_to(b.shape, part)

    def pull(number: int, care: Care) -> Pull:
        function, other = (of_second, a) if number else (of_first, b)
        return Pull(_guarded(function, care), (other.slot,))

    shape = *batch, *a.shape[-2:-1], *b.shape[1:][-1:]
    form = SUMS if b.ndim > 2 else _MATMUL
    # XLA multiplies no faster, so there is no work to save.
    return code.emit(np.matmul, (a, b), shape, dtype, pull, work=0, form=form)


def einsum(code: Code, subscripts: str, *given: Variable) -> Variable:
    """Add `np.einsum`. There is no rule for an ellipsis, a diagonal or broadcasting."""
    if not isinstance(subscripts, str) or "." in subscripts:
        raise NoRule
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    operands = _inexact(code, given)
    if not arrow:
        output = "".join(sorted(index for index in left.replace(",", "") if left.count(index) == 1))
    pairs = {pair for term, x in zip(terms, operands) for pair in zip(term, x.shape)}
    lengths = dict(pairs)
    if len(lengths) < len(pairs) or any(len(set(term)) < len(term) for term in terms):
        raise NoRule
    optimize = math.prod(lengths.values()) > _WORTH_A_PATH and len(terms) > 1

    def contracted(formula: str, *arrays: ndarray) -> ndarray:
        result = np.einsum(formula, *arrays, optimize=optimize)
        return result.copy() if len(arrays) == 1 else result  # It may be a view.

    def pull(number: int, care: Care) -> Pull:
        own = terms[number]
        others = [output, *terms[:number], *terms[number + 1 :]]
        seen = "".join(index for index in own if any(index in term for term in others))
        formula = f"{','.join(others)}->{seen}"
        shape = [lengths[index] if index in seen else 1 for index in own]

        def share(*arrays: ndarray) -> ndarray:
            part = contracted(formula, *arrays)
            if seen == own:
                return part
            return np.broadcast_to(part.reshape(shape), operands[number].shape)

        return Pull(share, [x.slot for n, x in enumerate(operands) if n != number])

    formula = f"{left}->{output}"
    shape = tuple([lengths[index] for index in output])
    work = max(x.size for x in operands)
    dtype = operands[0].dtype
    value = functools.partial(contracted, formula)
    return code.emit(value, operands, shape, dtype, pull, work=work, form=SUMS)


def sparse_product(
    code: Code, rows: Variable, columns: Variable, data: Variable, x: Variable, height: int
) -> Variable:
    """The product of a sparse matrix with these entries, and a vector or a dense matrix."""
    from scipy.sparse import coo_array  # The program has loaded it.

    data, x = _inexact(code, (data, x))
    if x.dtype.char == "e":
        raise NoRule
    width = x.shape[0]

    def product(
        rows: ndarray, columns: ndarray, data: ndarray, x: ndarray, shape: Shape = (height, width)
    ) -> ndarray:
        matrix = coo_array((data, (rows, columns)), shape=shape)
        return np.reshape(matrix @ x, (shape[0], *x.shape[1:]))

    def of_data(bar: ndarray, rows: ndarray, columns: ndarray, x: ndarray) -> ndarray:
        terms = bar[rows] * x[columns]
        return terms if terms.ndim == 1 else terms.sum(1)

    def of_dense(bar: ndarray, rows: ndarray, columns: ndarray, data: ndarray) -> ndarray:
        return product(columns, rows, data, bar, (width, height))

    def pull(number: int, care: Care) -> Pull:
        function, other = (of_data, x) if number == 2 else (of_dense, data)
        return Pull(_guarded(function, care), (rows.slot, columns.slot, other.slot))

    operands, shape = (rows, columns, data, x), (height, *x.shape[1:])
    return code.emit(product, operands, shape, x.dtype, pull, work=data.size, form=SUMS)
