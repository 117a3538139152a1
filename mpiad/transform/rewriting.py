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
from mpiad.typing import Array, PyTree

State = tuple[PyTree, ...]
_Carried = tuple[list[Array], State]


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
    # Numbers of the pass's own, which go through loops and branches. Their types must not change.
    state: State = ()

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

        Nothing that is made inside a loop or a branch may be used outside it, so they share only
        the `state`.
        """
        inner = type(self)()
        inner.state = self.state
        results = inner.finish(inner._inlined(program, args))
        self.state = inner.state
        return results

    def _from_state(self, program: Program, args: Sequence[Array], state: State) -> _Carried:
        """Run a loop's body or a branch, and return its results and the state after it."""
        self.state = state
        return self.body(program, args), self.state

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
            call = jax.checkpoint(lambda *args: self._from_state(inner, *args), **options)
            results, self.state = call(operands, self.state)
            return list(results)
        match compat.structure(eqn):
            case PlainCall(body):
                return self._inlined(body, operands)
            case Cond(branches):
                index, *args = self.finish(operands)
                bodies = [partial(self._from_state, branch, args) for branch in branches]
                results, self.state = lax.switch(index, bodies, self.state)
                return list(results)
            case Scan() as scan:
                consts, initial, xs = scan.split(self.finish(operands))

                def iterate(carried: _Carried, x: list[Array]) -> tuple[_Carried, list[Array]]:
                    carries, state = carried
                    results, state = self._from_state(scan.body, consts + carries + x, state)
                    return (results[: scan.carries], state), results[scan.carries :]

                (final, self.state), ys = lax.scan(
                    iterate,
                    (initial, self.state),
                    xs,
                    scan.length,
                    scan.reverse,
                    self.unrolling(scan),
                )
                return [*final, *ys]
            case While() as loop:
                return self._while(loop, self.finish(operands))
        return self.equation(eqn, operands)

    def _while(self, loop: While, operands: list[Array]) -> list[Array]:
        consts, initial, _ = loop.loop.split(operands[loop.test_consts :])

        def test(carried: _Carried) -> Array:
            carries, state = carried
            return self._from_state(loop.test, operands[: loop.test_consts] + carries, state)[0][0]

        def step(carried: _Carried) -> _Carried:
            return self._from_state(loop.loop.body, consts + carried[0], carried[1])

        def step_of_members(batch: tuple[Array, _Carried]) -> tuple[Array, _Carried]:
            """One iteration for a batch. A member keeps its values once its test fails."""
            flags, carried = batch
            axes = tuple(range(flags.ndim))
            results, state = step(carried)
            carries: list[Array] = [
                lax.select(lax.broadcast_in_dim(flags, new.shape, axes), new, old)
                for new, old in zip(results, carried[0])
            ]
            return test((carries, state)), (carries, state)

        start = initial, self.state
        if loop.is_batched:
            first = test(start), start
            _, last = lax.while_loop(lambda batch: batch[0].any(), step_of_members, first)
        else:
            last = lax.while_loop(test, step, start)
        final, self.state = last
        return list(final)


def with_plain_loops(program: Program) -> Program:
    """The program with one flag as the test of each while loop, where `jax.vmap` made several."""
    loops = (compat.structure(eqn) for eqn in equations(program) if eqn.primitive.name == "while")
    is_plain = not any(isinstance(loop, While) and loop.is_batched for loop in loops)
    return program if is_plain else Rewriter().rewritten(program)
