"""A recorded residual as a function of vectors, with its derivatives.

All that runs it is collective.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from mpiad import transform
from mpiad.execute.block import Tangent
from mpiad.execute.chain import Chain
from mpiad.execute.solvers.vectors import Packing
from mpiad.runtime import backend
from mpiad.runtime.group import Group
from mpiad.runtime.tape import MessageTape
from mpiad.transform import Care
from mpiad.typing import Array


class Residual(NamedTuple):
    """A solver's residual, as a chain.

    The chain takes the unknowns, the parameters and the constants. The first parameter is the
    entrance's result. It returns the residual, and then the unknowns as the residual has left its
    copy of them.
    """

    group: Group
    chain: Chain
    constants: list[ndarray]
    unknowns: Packing
    equations: Packing
    is_active: tuple[bool, ...]  # For each parameter.


class Evaluated(NamedTuple):
    """The residual at one point, and the unknowns as it has left them."""

    r: ndarray
    after: ndarray
    # From cotangents of these two to that of the unknowns, and those of the active parameters.
    pullback: Callable[[ndarray, ndarray | None], tuple[ndarray, list[Array]]]


class Runner:
    """Evaluates and differentiates a residual, with this care."""

    def __init__(self, residual: Residual, care: Care) -> None:
        self._residual = residual
        self._unknowns = residual.unknowns
        self._equations = residual.equations
        self._count = len(self._unknowns.types)
        outputs = len(self._equations.types) + self._count
        active = (*[True] * self._count, *residual.is_active, *[False] * len(residual.constants))
        self._spec = transform.DiffSpec(active, (True,) * outputs, care, math.inf)
        self._forward, self._backward = residual.chain.split(self._spec)

    def at(self, u: ndarray, parameters: Sequence[Array]) -> Evaluated:
        tape = self._tape()
        results, kept = _settled(tape, self._forward, self._inputs(u, parameters))
        zeros = jax.device_put(self._unknowns.unpack(np.zeros_like(u)))

        def pullback(r_bar: ndarray, after_bar: ndarray | None) -> tuple[ndarray, list[Array]]:
            bars = [
                *self._equations.unpack(r_bar),
                *(zeros if after_bar is None else self._unknowns.unpack(after_bar)),
            ]
            cotangents = _settled(tape, self._backward, kept, bars)
            return self._unknowns.pack(cotangents[: self._count]), cotangents[self._count :]

        return Evaluated(*self._packed(results), pullback)

    @cached_property
    def tangent(self) -> Tangent | None:
        """The chain's forward mode, if it has one. Asking for it is not collective."""
        return self._residual.chain.tangent(self._spec)

    def push(
        self,
        u: ndarray,
        parameters: Sequence[Array],
        u_dot: ndarray,
        dots: Sequence[Array] | None = None,
    ) -> tuple[ndarray, ndarray]:
        """The tangents of the residual and of the unknowns after it.

        By default the parameters stand still.
        """
        assert self.tangent
        dots = dots or [
            np.zeros(x.shape, x.dtype) for x in compress(parameters, self._residual.is_active)
        ]
        given = self._inputs(u, parameters), [*self._unknowns.unpack(u_dot), *dots]
        return self._packed(_settled(self._tape(), self.tangent, *given)[1])

    def curvature(
        self,
        u: ndarray,
        parameters: Sequence[Array],
        u_dot: ndarray,
        dots: Sequence[Array],
        r_bar: ndarray,
        after_bar: ndarray,
    ) -> tuple[ndarray, list[Array]]:
        """The tangents of what the pullback gives for fixed cotangents, as its point moves."""
        products = _settled(
            self._tape(),
            self._residual.chain.second_order(self._spec),
            self._inputs(u, parameters),
            [*self._equations.unpack(r_bar), *self._unknowns.unpack(after_bar)],
            [*self._unknowns.unpack(u_dot), *dots],
        )
        return self._unknowns.pack(products[: self._count]), products[self._count :]

    def _inputs(self, u: ndarray, parameters: Sequence[Array]) -> list[Array]:
        return [*self._unknowns.unpack(u), *parameters, *self._residual.constants]

    def _packed(self, results: Sequence[Array]) -> tuple[ndarray, ndarray]:
        count = len(self._equations.types)
        return self._equations.pack(results[:count]), self._unknowns.pack(results[count:])

    def _tape(self) -> MessageTape:
        comms = {comm: comm for comm in self._residual.chain.comms}
        return MessageTape(self._residual.group, comms, math.inf)


def _settled(tape: MessageTape, sweep: Callable[..., Any], *args: object) -> Any:
    """Run a sweep to its end. `tape.run` would wait for ranks with no part in this system."""
    results = sweep(np.int32(tape.number), *args)
    backend.current.call("settle_tape", tape.number)
    return results
