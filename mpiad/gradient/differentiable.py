"""An objective that both JAX and mpiad can differentiate.

JAX treats the ranks' results as one number, so the ranks agree on one cotangent for it. mpiad sees
the function itself and an allreduce, so `objective=` means around it what it means anywhere else.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import compat, ops, rules
from mpiad.errors import Error, Site, blaming, located, user_site
from mpiad.gradient import objective, staged
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.embedding import INTEGER, callback, collective_step
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import Captured, trace
from mpiad.gradient.replicated import Item, flags
from mpiad.runtime import backend, communicators
from mpiad.runtime.backend import PerRank
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.tables import Recent

_functions: PerRank[Recent[Hashable, "_Function"]] = PerRank(lambda: Recent(backend.PROGRAMS_KEPT))


def call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    chosen: Objective,
    replicated: Sequence[Item],
    comm: MPI.Comm | None,
) -> jax.Array:
    """All that JAX may be differentiating is an operand: the arguments' inexact arrays, and what
    `fn` closes over.
    """
    flat = [jax.tree.flatten(arg) for arg in args]
    arrays = [
        {n: jnp.asarray(x) for n, x in enumerate(leaves) if _is_inexact_array(x)}
        for leaves, _ in flat
    ]

    def of_arrays(*arrays: dict[int, Any]) -> Any:
        merged = (
            [given.get(n, x) for n, x in enumerate(leaves)]
            for given, (leaves, _) in zip(arrays, flat)
        )
        return fn(
            *(jax.tree.unflatten(tree, leaves) for leaves, (_, tree) in zip(merged, flat)), **kwargs
        )

    every = [x for leaves, _ in flat for x in leaves]
    named = [
        flag
        for flag, x in zip(flags(replicated, args, range(len(args))), every)
        if _is_inexact_array(x)
    ]
    invocation = dataclasses.replace(
        Invocation.of(of_arrays, arrays, {}, range(len(args))), is_replicated=named
    )
    captured, count = trace(invocation), len(invocation.leaves)
    shared = tuple(
        (name, n) for n, name in enumerate(invocation.names) if invocation.is_replicated[n]
    )
    local = (
        *(not flag for flag in invocation.is_replicated),
        *(isinstance(x, jax.core.Tracer) and _is_inexact_array(x) for x in captured.inputs[count:]),
    )
    everyone, site = communicators.register(communicators.or_world(comm)), user_site()
    key = captured.program.staged, captured.structure, chosen, everyone, shared, local, site
    make = functools.partial(_Function, captured, chosen, everyone, comm, dict(shared), local, site)
    function = _functions.value.get_or_make(key, make)
    # With no operand at all, JAX could take the call for a constant.
    return _OBJECTIVE.bind(*captured.inputs, np.int32(0), function=function, body=function.body)[0]


def _is_inexact_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and rules.is_differentiable(leaf.dtype)


class _Function:
    """The user's function of its operands. It keeps none of their values."""

    def __init__(
        self,
        captured: Captured,
        chosen: Objective,
        everyone: rules.Communicator,
        comm: MPI.Comm | None,
        shared: dict[str, int],
        local: Sequence[bool],
        site: Site,
    ) -> None:
        objective.check_output(captured, chosen, everyone.rank)
        self.chosen, self.everyone, self.shared, self.site = chosen, everyone, shared, site
        self.options = {
            "the call": "differentiable",
            "objective=": chosen,
            "jax_enable_x64": jax.enable_x64.value,
        }
        chain, structure, returns = captured.program, captured.structure, bool(captured.outputs)
        program = chain.staged.program
        self._jitted = jax.jit(
            lambda *inputs: jax.tree.unflatten(structure, compat.run(program, *inputs[:-1]))
        )
        is_counted = returns and chosen in (None, "sum", "mean", everyone.rank)

        def weigh(*arrays: np.ndarray) -> list[int]:
            group, inputs = self.group(), arrays[: len(local)]
            sharing = (
                chain.sharing(local, everyone.members)[0] if returns and chosen is None else None
            )
            weights = staged.choose(
                group, self.options, chosen, returns, sharing, chain, inputs, len(local), shared
            )
            objective.evaluate(group, weights, arrays[-1] if is_counted else None)
            return [staged.divisor(weights, group)]

        def body(*inputs: Any) -> list[jax.Array]:
            outputs = compat.run(program, *inputs[:-1])[:is_counted]
            passive = [
                jax.lax.stop_gradient(x) if _is_inexact_array(x) else x
                for x in (*inputs[:-1], *outputs)
            ]
            (divisor,) = callback(weigh, site, [INTEGER], passive)
            mine = outputs[0].reshape(()).astype(float) if is_counted else jnp.zeros(())
            return [
                ops.allreduce(
                    jnp.where(divisor > 0, mine / jnp.maximum(divisor, 1), 0), MPI.SUM, comm=comm
                )
            ]

        self.body = compat.lowered(
            compat.trace(body, *map(compat.shape_of, program.in_avals), INTEGER)[0]
        )

    def __repr__(self) -> str:
        return f"differentiable at {self.site}"

    def group(self) -> Group:
        return Group.during_a_program(communicators.lookup(self.everyone))

    def evaluate(self, inputs: Sequence[Any], moving: Sequence[int]) -> list[Any]:
        """The value, which ranks JAX is differentiating, and the gradients of the inputs at the
        `moving` positions.

        The reverse sweep runs even with none, since another rank may need it.
        """
        names = {position: name for name, position in self.shared.items()}
        positions = sorted({*moving, *names})
        invocation = Invocation.of(
            self._jitted, list(map(jnp.asarray, inputs)), {}, positions, list(names)
        )
        invocation = dataclasses.replace(
            invocation, names=[names.get(position, "") for position in positions]
        )
        comm = communicators.lookup(self.everyone)
        with blaming(self.site):
            if compat.is_tracing():
                value, _, gradients = staged.value_and_grad(
                    comm, invocation, self.chosen, self.options
                )
            else:
                value, _, gradients = Evaluation(
                    Group.of(comm), invocation, self.options
                ).value_and_grad(self.chosen)
        flags = jax.ShapeDtypeStruct((len(self.everyone.members),), np.int32)
        (askers,) = callback(lambda: [self.group().gather(bool(moving))], self.site, [flags], [])
        return [
            value.astype(float),
            askers,
            *(gradients[positions.index(position)] for position in moving),
        ]

    def agree(self, askers: np.ndarray, bar: np.ndarray) -> list[np.ndarray]:
        """Collective among the `askers`.

        A rank whose cotangent is zero ignores the result, and adopts the others'.
        """
        group, mine = self.group(), np.array(bar, np.float64).reshape(1)
        bars = {int(rank): np.zeros(1) for rank in np.flatnonzero(askers)}
        requests = [group.comm.Irecv(theirs, rank) for rank, theirs in bars.items()]
        for rank, request in zip(
            [*bars, *bars], [*requests, *[group.comm.Isend(mine, rank) for rank in bars]]
        ):
            absentee = functools.partial(group.company.gone_peer, rank)
            backend.current.wait(
                request, "the backward pass of this call, which is collective", absentee
            )
        given = [
            (group.members[rank], theirs[0].astype(bar.dtype))
            for rank, theirs in bars.items()
            if theirs[0] != 0
        ]
        for rank, other in given:
            if not objective.nearly_equal(given[0][1], other):
                raise Error(
                    located(
                        f"The result's cotangent is {given[0][1]} on rank {given[0][0]} and {other}"
                        f" on rank {rank}, so the ranks are differentiating\ndifferent numbers."
                        " Apply the same function to the result on every rank that uses it, or"
                        " move what\ndiffers into the function and pass objective=."
                    )
                )
        return [given[0][1] if given else bar]


def _value_shape() -> jax.core.ShapedArray:
    return jax.core.ShapedArray((), jnp.result_type(float))


def _evaluated_shapes(
    *avals: Any, function: _Function, moving: tuple[int, ...]
) -> list[jax.core.ShapedArray]:
    askers = jax.core.ShapedArray((len(function.everyone.members),), np.dtype(np.int32))
    return [
        _value_shape(),
        askers,
        *(jax.core.ShapedArray(avals[n].shape, avals[n].dtype) for n in moving),
    ]


def _objective_jvp(
    operands: Sequence[Any], dots: Sequence[Any], *, function: _Function, body: Any
) -> Any:
    moving = tuple(
        n for n, dot in enumerate(dots) if dot is not None and rules.is_differentiable(dot.dtype)
    )
    value, askers, *gradients = _EVALUATED.bind(*operands, function=function, moving=moving)
    products = (
        jnp.sum(gradient * dots[n]).real.astype(value.dtype)
        for gradient, n in zip(gradients, moving)
    )
    slope = functools.reduce(jnp.add, products) if moving else None
    return [value], (
        [jnp.zeros_like(value)] if slope is None else _SLOPE.bind(askers, slope, function=function)
    )


def _refuse_forward_mode(*operands: Any, function: _Function) -> NoReturn:
    raise Error(
        located(
            "mpiad.differentiable serves JAX's reverse mode only. Use mpiad.jvp.", function.site
        )
    )


def _refuse_ignoring(*, function: _Function) -> NoReturn:
    raise Error(
        located(
            "This rank ignores the result inside jax.checkpoint, so JAX may skip a backward pass"
            " that is collective.\nAdd zero times the result to what the checkpoint returns, or"
            " move the call out of it.",
            function.site,
        )
    )


def _slope_transposed(
    bars: Sequence[Any], askers: Any, slope: Any, *, function: _Function
) -> list[Any]:
    return [None, *_AGREED.bind(askers, compat.instantiated(bars[0]), function=function)]


_OBJECTIVE = collective_step(
    "mpiad_objective",
    lambda *operands, function, body: function.evaluate(operands, ())[:1],
    lambda *avals, function, body: body.out_avals,
)
_EVALUATED = collective_step(
    "mpiad_evaluated",
    lambda *operands, function, moving: function.evaluate(operands, moving),
    _evaluated_shapes,
)
# This rank's share of the tangent. Its effect makes JAX transpose it even where the cotangent is
# known to be zero.
_SLOPE = collective_step(
    "mpiad_slope", _refuse_forward_mode, lambda askers, slope, function: [slope]
)
_AGREED = collective_step(
    "mpiad_agreed",
    lambda askers, bar, function: callback(
        function.agree, function.site, [compat.shape_of(jax.typeof(bar))], [askers, bar]
    ),
    lambda askers, bar, function: [jax.core.ShapedArray(bar.shape, bar.dtype)],
)
compat.set_jvp(_OBJECTIVE, _objective_jvp)
compat.set_transposition(_SLOPE, _slope_transposed)
compat.refuse_dropping(_SLOPE, _refuse_ignoring)
