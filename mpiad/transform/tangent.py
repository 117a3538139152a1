"""Forward mode: a jaxpr's results and their tangents, along one direction or a batch of them.

A tangent is None where no derivative reaches.

A value and its tangents travel in one message. A separate receive for a tangent could learn a
wildcard's envelope only at the wait, which is too late for a message that is not buffered. So a
batch is not left to `jax.vmap` of the whole, which would send and compute the values once for each
direction. Only the equations without effects are mapped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import Cond, CustomVjp, LinearSolve, PlainCall, Scan, While
from mpiad.errors import Error, located
from mpiad.rules import RULES
from mpiad.rules.rule import batched_jvp, zero_tangent
from mpiad.transform import slopes, solves
from mpiad.transform.analysis.dataflow import Atom, Derivative
from mpiad.transform.plan import LocalWork, Plan, Values
from mpiad.typing import Array, Shape

Pairs = tuple[list[Array], list[Derivative]]  # Values, and their tangents.


@dataclass(frozen=True)
class ForwardMode:
    """Runs plans on values and their tangents, `dots`."""

    # Active messages are put on this tape. With None, each stays on the one that it names.
    tape: jax.Array | None
    batch: Shape  # Each tangent's shape begins with this: `()` for one direction, or `(n,)` for n.

    def filled(
        self, plan: Plan, wanted: Sequence[bool], args: Sequence[Array], dots: Sequence[Derivative]
    ) -> tuple[list[Array], list[Any]]:
        """Run a plan, and return tangents for exactly the wanted results."""
        results, result_dots = self._run(plan, args, dots)
        return results, self._exactly(wanted, result_dots, results)

    def _exactly(
        self, wanted: Sequence[bool], dots: Sequence[Derivative], values: Sequence[Array]
    ) -> list[Any]:
        """Tangents in just the wanted places, as all iterations and all branches must give."""
        filled: list[Derivative] = []
        for is_wanted, dot, value in zip(wanted, dots, values):
            if is_wanted and dot is None:
                dot = zero_tangent(value, self.batch)
            filled.append(dot if is_wanted else None)
        return filled

    def _run(self, plan: Plan, args: Sequence[Array], dots: Sequence[Derivative]) -> Pairs:
        values = Values.entering(plan.program, args)
        tangents = dict(zip(plan.program.jaxpr.invars, dots))

        def read(atoms: Sequence[Atom]) -> list[Derivative]:
            return [None if isinstance(atom, Literal) else tangents.get(atom) for atom in atoms]

        for step in plan.steps:
            push = self._local if isinstance(step, LocalWork) else self._taped
            for eqn in step.eqns if isinstance(step, LocalWork) else [step]:
                with compat.origin(eqn):
                    results, result_dots = push(
                        eqn, plan, values.read(eqn.invars), read(eqn.invars)
                    )
                values.write(eqn.outvars, results)
                tangents.update(
                    (v, dot) for v, dot in zip(eqn.outvars, result_dots) if plan.is_active(v)
                )
        return values.read(plan.program.jaxpr.outvars), read(plan.program.jaxpr.outvars)

    def _local(
        self, eqn: JaxprEqn, plan: Plan, operands: list[Array], dots: list[Derivative]
    ) -> Pairs:
        moving = [position for position, dot in enumerate(dots) if dot is not None]
        active = list(map(plan.is_active, eqn.outvars))
        if not moving or not any(active):
            return compat.bind(eqn, operands), []
        if self.batch and eqn.primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
            return compat.bind(eqn, operands), [self._sliced(eqn, operands, dots)]

        def apply(*given: Array) -> list[Array]:
            replaced = dict(zip(moving, given))
            return slopes.bind(eqn, [replaced.get(n, x) for n, x in enumerate(operands)])

        def pushed(*given: Array) -> Pairs:
            results, result_dots = jax.jvp(apply, [operands[n] for n in moving], list(given))
            return results, self._exactly(active, result_dots, results)

        return batched_jvp(pushed, self.batch)(*(dots[n] for n in moving))

    def _sliced(self, eqn: JaxprEqn, operands: list[Array], dots: list[Derivative]) -> jax.Array:
        """The batch of tangents of a slice, or of its update, as one such equation.

        `jax.vmap` would make a gather or a scatter of it, which XLA runs far more slowly.
        """
        count = 1 if eqn.primitive is lax.dynamic_slice_p else 2
        arrays, starts = self._exactly([True] * count, dots, operands), operands[count:]
        starts = [np.zeros((), jnp.result_type(starts[0]) if starts else np.int32), *starts]
        if count == 2:
            return lax.dynamic_update_slice_p.bind(*arrays, *starts)
        sizes = (*self.batch, *eqn.params["slice_sizes"])
        return lax.dynamic_slice_p.bind(*arrays, *starts, slice_sizes=sizes)

    def _taped(
        self, eqn: JaxprEqn, plan: Plan, operands: list[Any], dots: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        plans = plan.inside(eqn)
        active = list(map(plan.is_active, eqn.outvars))
        match compat.structure(eqn):
            case PlainCall():
                return self._run(plans[0], operands, dots)
            case Cond():
                branches = [partial(self.filled, branch, active) for branch in plans]
                return lax.switch(operands[0], branches, operands[1:], dots[1:])
            case Scan() as scan:
                return self._scan(scan, plans[0], operands, dots, active)
            case While() as loop:
                return self._while(loop, plans, operands, dots)
            case CustomVjp(body) if self.tape is None:
                # In second order the rules have been applied already, and what they call counts as
                # ordinary code.
                inner = Plan(body, list(map(plan.is_active, eqn.invars)), plan.care)
                return self._run(inner, operands, dots)
            case CustomVjp():
                text = "A jax.custom_vjp function has no forward mode. Use mpiad.vjp or mpiad.grad."
                raise Error(located(text))
            case LinearSolve() as solve:
                return self._solve(eqn, solve, plans[0], operands, dots)
        if rule := RULES.get(eqn.primitive):
            if self.tape is not None and rule.is_active(eqn):
                operands = [self.tape, *operands[1:]]
            return rule.push(operands, dots, eqn.params, self.batch)
        if any(active):
            text = f"{eqn.primitive.name} has no derivative. Wrap its operands in mpiad.constant."
            raise Error(located(text))
        return compat.bind(eqn, operands), []

    def _solve(
        self,
        eqn: JaxprEqn,
        solve: LinearSolve,
        plan: Plan,
        operands: list[Array],
        dots: list[Derivative],
    ) -> Pairs:
        """Differentiate a linear solve, A x = b, by solving A x_dot = b_dot - A_dot x."""
        is_checked = solves.is_checked(eqn)
        results = compat.bind(eqn, operands) if is_checked else solves.as_called(solve, operands)
        every = [True] * len(solve.rhs)
        args = solve.operator_inputs(operands, results)
        arg_dots = solve.operator_inputs(dots, [None] * len(solve.rhs))
        _, moved = replace(self, tape=None).filled(plan, every, args, arg_dots)
        b_dot = self._exactly(every, [dots[position] for position in solve.rhs], results)
        rhs = [b - product for b, product in zip(b_dot, moved)]
        solved = partial(solves.again, solve, operands)
        # Each direction takes its own number of iterations.
        return results, list(lax.map(solved, rhs) if self.batch else solved(rhs))

    def _scan(
        self,
        scan: Scan,
        plan: Plan,
        operands: list[Array],
        dots: list[Derivative],
        active: list[bool],
    ) -> Pairs:
        consts, initial, xs = scan.split(operands)
        const_dots, initial_dots, x_dots = scan.split(dots)
        count = scan.carries
        wanted = _carried(scan, plan) + active[count:]

        def body(carry: Pairs, x: Pairs) -> tuple[Pairs, Pairs]:
            args = consts + carry[0] + x[0]
            arg_dots = const_dots + carry[1] + x[1]
            results, result_dots = self.filled(plan, wanted, args, arg_dots)
            return (results[:count], result_dots[:count]), (results[count:], result_dots[count:])

        start = initial, self._exactly(wanted, initial_dots, initial)
        scanned = xs, self._swapped(x_dots)
        final, ys = lax.scan(body, start, scanned, scan.length, scan.reverse, scan.unroll)
        return final[0] + ys[0], final[1] + self._swapped(ys[1])

    def _swapped(self, dots: list[Derivative]) -> list[Derivative]:
        """The tangents with the axis of the directions and that of a scan exchanged."""
        return jax.tree.map(lambda dot: dot.swapaxes(0, 1), dots) if self.batch else dots

    def _while(
        self, loop: While, plans: list[Plan], operands: list[Array], dots: list[Derivative]
    ) -> Pairs:
        test, body = plans
        first = loop.test_consts
        consts, initial, _ = loop.loop.split(operands[first:])
        const_dots, initial_dots, _ = loop.loop.split(dots[first:])
        wanted = _carried(loop.loop, body)

        def tested(carry: Pairs) -> tuple[Array, Pairs]:
            (goes_on,), _ = self._run(test, operands[:first] + carry[0], dots[:first] + carry[1])
            return goes_on, carry

        def iterate(state: tuple[Array, Pairs]) -> tuple[Array, Pairs]:
            _, (carries, carry_dots) = state
            return tested(self.filled(body, wanted, consts + carries, const_dots + carry_dots))

        start = tested((initial, self._exactly(wanted, initial_dots, initial)))
        return lax.while_loop(lambda state: state[0], iterate, start)[1]


def _carried(scan: Scan, plan: Plan) -> list[bool]:
    """Whether each of a loop's carries is active."""
    return scan.split(list(map(plan.is_active, plan.program.jaxpr.invars)))[1]
