"""The derivatives of a product of matrices, which are products too and go to BLAS.

Both factors are private copies, so each cotangent has just this one share.
"""

from collections.abc import Sequence

from mpiad.kernels.form import Var
from mpiad.transform import Care


def adjoint(number: int, other: Var, bar: Var, result_bar: Var, care: Care) -> list[str]:
    """Lines that set `bar`, the cotangent of the factor with this number."""
    factors = [f"{other}.T", format(result_bar)] if number else [format(result_bar), f"{other}.T"]
    if care is Care.WATCHFUL:
        return [f"np.dot({factors[0]}, {factors[1]}, {bar})"]
    return _skipping_zeros(bar, factors, number)


def tangent(number: int, other: Var, dot: Var, result_dot: Var, care: Care) -> list[str]:
    """Lines that add to `result_dot` the share of the factor with this number."""
    factors = [format(other), format(dot)] if number else [format(dot), format(other)]
    if care is Care.WATCHFUL:
        return [f"{result_dot} += np.dot({factors[0]}, {factors[1]})"]
    return _skipping_zeros(result_dot, factors, number)


def _skipping_zeros(total: Var, factors: Sequence[str], derivative: int) -> list[str]:
    """Loops in place of BLAS, which would multiply an infinity by a derivative that is zero."""
    terms = f"{factors[0]}[row, middle]", f"{factors[1]}[middle, column]"
    return [
        f"for row in range({total}.shape[0]):",
        f"    for middle in range({factors[0]}.shape[1]):",
        f"        for column in range({total}.shape[1]):",
        f"            if {terms[derivative]} != 0:",
        f"                {total}[row, column] += {terms[0]} * {terms[1]}",
    ]
