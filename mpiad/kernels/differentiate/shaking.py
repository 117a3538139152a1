"""A kernel's form with exaggerated rounding errors, as `transform/special/shaking.py` describes.

Each varied number that was rounded gets a small relative error, which has no slope. The error
follows from a *key*: what a sum or a cast has dropped, a product itself, or a function's operands.
"""

import itertools
import zlib
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
from numba.core import types
from numba.extending import register_jitable

from mpiad.errors import Site
from mpiad.kernels.form import (
    Block,
    Carry,
    ElementStore,
    KernelBranch,
    KernelLoop,
    Kind,
    Let,
    Statement,
    Var,
)
from mpiad.kernels.read.building import TRUE, ZERO, spelled
from mpiad.transform.special import shaking

_MANTISSA = np.uint64(2**52 - 1)
_MIXER = np.uint64(shaking.MIXERS[8])


@register_jitable  # type: ignore[untyped-decorator]
def made_up_error(key: complex, salt: int, exact_bits: int) -> float:
    """A hash of the key whose size is between 1/2 and 1, or zero if its last bits are all zero."""
    real = np.float64(key.real + np.pi * key.imag)
    mantissa = real.view(np.uint64) & _MANTISSA
    if real == 0 or not np.isfinite(real) or (exact_bits and int(mantissa) % 2**exact_bits == 0):
        return 0.0
    hashed = (mantissa + np.uint64(salt + 1)) * _MIXER
    hashed = (hashed ^ (hashed >> np.uint64(32))) * _MIXER
    uniform = float(np.int64(hashed)) / 2.0**64
    return uniform + (0.5 if uniform >= 0 else -0.5)


class Shaker:
    """Shakes a block's `varied` numbers. Loops with an index in `open_loops` may be solvers."""

    def __init__(self, varied: Container[Var], open_loops: Container[Var]) -> None:
        self._varied, self._open_loops = varied, open_loops
        self._numbers = itertools.count(1)

    def shaken(self, block: Block, is_on: Var = TRUE) -> Block:
        return [new for statement in block for new in self._statement(statement, is_on)]

    def _variable(self, type: types.Type) -> Var:
        return Var(f"mpiad_shaken_{next(self._numbers)}", type)

    def _fixed(self, text: str, operands: Sequence[Var], type: types.Type) -> Let:
        """The definition of a number that has no slope."""
        return Let(self._variable(type), Kind.NUMBER, text, operands, Site("", 0), "fixed")

    def _statement(self, statement: Statement, is_on: Var) -> Block:
        match statement:
            case KernelBranch(arms=arms):
                return [replace(statement, arms=[self.shaken(arm, is_on) for arm in arms])]
            case KernelLoop(index) if index in self._open_loops:
                return [self._open_loop(statement, is_on)]
            case KernelLoop(body=body):
                return [replace(statement, body=self.shaken(body, is_on))]
            case ElementStore(array, _, x) if x in self._varied and _narrows(x, array):
                result = self._variable(x.type)
                factor = self._factor(_dropped_by(array), [x], array, is_on)
                return [*self._with_error(result, x, factor), replace(statement, value=result)]
            case Let(result, Kind.NUMBER) if result in self._varied:
                return self._let(statement, is_on)
        return [statement]

    def _open_loop(self, loop: KernelLoop, is_on: Var) -> KernelLoop:
        """Shake only the first passes, since a solver might never reach its tolerance."""
        passes = self._variable(types.int64)
        counted = self._fixed("{} + 1", [passes], types.int64)
        test = f"{{}} and {{}} < {shaking.SHAKEN_PASSES}"
        is_early = self._fixed(test, [is_on, passes], types.boolean)
        carry = Carry(passes, ZERO, counted.result, self._variable(types.int64))
        body = [counted, is_early, *self.shaken(loop.body, is_early.result)]
        return replace(loop, body=body, carries=[*loop.carries, carry])

    def _let(self, let: Let, is_on: Var) -> Block:
        result, operands, name = let.result, let.operands, let.rule
        raw = self._variable(result.type)
        if name == "cast" and _narrows(operands[0], result):
            factor = self._factor(_dropped_by(result), operands, result, is_on)
        elif not shaking.rounds(name, result.dtype):
            return [let]
        elif shaking.SUMS.fullmatch(name):
            b = "{1}" if name == "add" else "(-{1})"
            key = f"({{0}} - ({{2}} - {b})) + ({b} - ({{2}} - {{0}})), 0, 0"
            factor = self._factor(key, [*operands, raw], result, is_on)
        elif shaking.PRODUCTS.fullmatch(name):
            bits = shaking.EXACT_BITS + np.finfo(float).nmant - np.finfo(result.dtype).nmant
            factor = self._factor(f"{{0}}, 0, {bits}", [raw], result, is_on)
        else:
            total = " + ".join(f"{{{number}}}" for number in range(len(operands)))
            key = f"{total}, {zlib.crc32(name.encode())}, 0"
            factor = self._factor(key, operands, result, is_on)
        return [replace(let, result=raw), *self._with_error(result, raw, factor)]

    def _with_error(self, result: Var, x: Var, factor: Let) -> Block:
        """The definition of `result` as `x` with the relative error `factor`."""
        error = self._fixed("({0} if np.isfinite({0}) else {1}) * {1}", [x, factor.result], x.type)
        total = Let(result, Kind.NUMBER, "{} + {}", [x, error.result], factor.site, "add")
        return [factor, error, total]

    def _factor(self, arguments: str, operands: Sequence[Var], like: Var, is_on: Var) -> Let:
        """A relative error in the precision of `like`, from the arguments of `made_up_error`."""
        info = np.finfo(like.dtype)
        size = f"{shaking.ROUNDINGS * float(info.eps)!r} * {{{len(operands)}}}"
        text = f"{spelled(info.dtype)}({size} * made_up_error({arguments}))"
        return self._fixed(text, [*operands, is_on], getattr(types, info.dtype.name))


def _narrows(x: Var, target: Var) -> bool:
    if not (x.is_inexact and target.is_inexact):
        return False
    return np.finfo(target.dtype).bits < np.finfo(x.dtype).bits


def _dropped_by(target: Var) -> str:
    return f"{{0}} - {spelled(target.dtype)}({{0}}), 0, 0"
