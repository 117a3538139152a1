"""Tracing a program again, equation by equation, so that a pass can replace some of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import Cond, PlainCall, Program, Scan, While
from mpiad.transform.analysis.dataflow import equations
from mpiad.transform.plan import Values
from mpiad.typing import Array


class Rewriter:
    """The base of a pass over a jaxpr, which overrides `equation`. By itself it changes nothing.

    Calls are inlined, and what does not change in a loop is closed over, so constants reach the
    bodies.

    A pass may return objects of its own in the place of arrays. `concrete` turns them into arrays,
    and `finish` does so at the edge of a loop, a branch or the program, where nothing may be
    pending.
    """

    # Whether a `jax.checkpoint` stays one. Inlined, it would save no memory in a derivative.
    keeps_checkpoints = False

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The results of an equation that is no call, loop or branch."""
        return compat.bind(eqn, self.concrete(operands))

    def concrete(self, values: Sequence[Any]) -> list[Any]:
        return list(values)

    def unrolling(self, scan: Scan) -> int:
        return scan.unroll

    def rewritten(self, program: Program) -> Program:
        shapes = map(compat.shape_of, program.in_avals)
        return compat.trace(lambda *args: self.body(program, args), *shapes)[0]

    def body(self, program: Program, args: Sequence[Array]) -> list[Any]:
        """Run a program under a new instance of the pass.

        Nothing that is made inside a loop or a branch may be used outside it, so they share no
        state.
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
                bodies = [partial(self.body, branch, args) for branch in branches]
                return list(lax.switch(index, bodies))
            case Scan() as scan:
                consts, initial, xs = scan.split(self.finish(operands))

                def iterate(
                    carries: list[Array], x: list[Array]
                ) -> tuple[list[Array], list[Array]]:
                    results = self.body(scan.body, consts + carries + x)
                    return results[: scan.carries], results[scan.carries :]

                unroll = self.unrolling(scan)
                final, ys = lax.scan(iterate, initial, xs, scan.length, scan.reverse, unroll)
                return [*final, *ys]
            case While() as loop:
                return self._while(loop, self.finish(operands))
        return self.equation(eqn, operands)

    def _while(self, loop: While, operands: list[Array]) -> list[Array]:
        consts, initial, _ = loop.loop.split(operands[loop.test_consts :])

        def test(carries: list[Array]) -> Array:
            return self.body(loop.test, operands[: loop.test_consts] + carries)[0]

        def step(carries: list[Array]) -> list[Array]:
            return self.body(loop.loop.body, consts + carries)

        def step_of_members(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            """One iteration for a batch. A member keeps its values once its test fails."""
            flags, carries = state
            axes = tuple(range(flags.ndim))
            carries = [
                lax.select(lax.broadcast_in_dim(flags, new.shape, axes), new, old)
                for new, old in zip(step(carries), carries)
            ]
            return test(carries), carries

        if not loop.is_batched:
            return list(lax.while_loop(test, step, initial))
        start = test(initial), initial
        _, final = lax.while_loop(lambda state: state[0].any(), step_of_members, start)
        return list(final)


def with_plain_loops(program: Program) -> Program:
    """The program with one flag as the test of each while loop, where `jax.vmap` made several."""
    loops = (compat.structure(eqn) for eqn in equations(program) if eqn.primitive.name == "while")
    is_plain = not any(isinstance(loop, While) and loop.is_batched for loop in loops)
    return program if is_plain else Rewriter().rewritten(program)
