"""Tracing a program again, one equation after another, so that a pass can put something else in
their place.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import Cond, PlainCall, Program, Scan, While
from mpiad.transform.analysis.dataflow import equations
from mpiad.transform.plan import Values


class Rewriter:
    """Calls are inlined, and what does not change in a loop is closed over, so constants reach the
    bodies.

    A pass may let values of its own stand for arrays until `concrete` is asked for them.
    """

    # Whether a `jax.checkpoint` stays one. Inlined, it would save no memory in a derivative.
    keeps_checkpoints = False

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return compat.bind(eqn, self.concrete(operands))

    def concrete(self, values: Sequence[Any]) -> list[Any]:
        return list(values)

    def unrolling(self, scan: Scan) -> int:
        return scan.unroll

    def rewritten(self, program: Program) -> Program:
        return compat.trace(
            lambda *args: self.body(program, args), *map(compat.shape_of, program.in_avals)
        )[0]

    def body(self, program: Program, args: Sequence[Any]) -> list[Any]:
        """Each has a pass of its own, since nothing that is made inside a loop or a branch may be
        used outside it.
        """
        inner = type(self)()
        return inner.finish(inner._inlined(program, args))

    def finish(self, results: Sequence[Any]) -> list[Any]:
        return self.concrete(results)

    def _inlined(self, program: Program, args: Sequence[Any]) -> list[Any]:
        values = Values.entering(program, args)
        for eqn in program.jaxpr.eqns:
            with compat.origin(eqn):
                values.write(eqn.outvars, self._results(eqn, values.read(eqn.invars)))
        return values.read(program.jaxpr.outvars)

    def _results(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if self.keeps_checkpoints and eqn.primitive.name == "remat2" and not eqn.effects:
            (inner,) = compat.sub_programs(eqn)
            options = {name: eqn.params[name] for name in ("policy", "prevent_cse")}
            return list(jax.checkpoint(lambda *args: self.body(inner, args), **options)(*operands))
        match compat.structure(eqn):
            case PlainCall(body):
                return self._inlined(body, operands)
            case Cond(branches):
                index, *args = self.finish(operands)
                return list(
                    lax.switch(
                        index,
                        [lambda branch=branch: self.body(branch, args) for branch in branches],
                    )
                )
            case Scan() as scan:
                consts, initial, xs = scan.split(self.finish(operands))

                def iterate(carries: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
                    results = self.body(scan.body, consts + carries + x)
                    return results[: scan.carries], results[scan.carries :]

                final, ys = lax.scan(
                    iterate, initial, xs, scan.length, scan.reverse, self.unrolling(scan)
                )
                return [*final, *ys]
            case While() as loop:
                return self._while(loop, self.finish(operands))
        return self.equation(eqn, operands)

    def _while(self, loop: While, operands: list[Any]) -> list[Any]:
        consts, initial, _ = loop.loop.split(operands[loop.test_consts :])

        def test(carries: list[Any]) -> Any:
            return self.body(loop.test, operands[: loop.test_consts] + carries)[0]

        def step(carries: list[Any]) -> list[Any]:
            return self.body(loop.loop.body, consts + carries)

        def step_of_members(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            flags, carries = state
            axes = tuple(range(flags.ndim))
            carries = [
                lax.select(lax.broadcast_in_dim(flags, new.shape, axes), new, old)
                for new, old in zip(step(carries), carries)
            ]
            return test(carries), carries

        if not loop.is_batched:
            return list(lax.while_loop(test, step, initial))
        return list(
            lax.while_loop(lambda state: state[0].any(), step_of_members, (test(initial), initial))[
                1
            ]
        )


def with_plain_loops(program: Program) -> Program:
    """Every while loop's test gives one flag."""
    loops = (compat.structure(eqn) for eqn in equations(program) if eqn.primitive.name == "while")
    is_plain = not any(isinstance(loop, While) and loop.is_batched for loop in loops)
    return program if is_plain else Rewriter().rewritten(program)
