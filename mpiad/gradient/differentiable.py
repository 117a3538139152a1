"""`mpiad.differentiable`: an objective that both JAX and mpiad can differentiate.

JAX treats the ranks' results as one number, so the ranks agree on one cotangent for it. mpiad sees
the function itself and an allreduce, so `objective=` means around it what it means anywhere else.

The call is the primitive `_OBJECTIVE`. Its rule for JAX's forward mode runs mpiad's whole gradient,
as `_EVALUATED`, and returns the gradient times the tangents through `_SLOPE`. JAX's reverse mode
transposes that product, and `_SLOPE` into `_AGREED`, where the ranks compare their cotangents.

A function that is written for NumPy and mpi4py cannot be traced. It is recorded or replayed when
the primitive runs, from a callback if that is inside a compiled program. Under
mpiad's own recorder there is no primitive: the function and the reduction are recorded.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from mpiad import compat, ops, rules
from mpiad.capture.session import Call
from mpiad.capture.solvers import switching
from mpiad.errors import Error, Site, blaming, located, user_site
from mpiad.gradient import containers, dialect, objective, staged
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.containers import key_of
from mpiad.gradient.dialect import Dialect
from mpiad.gradient.embedding import INTEGER, callback, collective_step
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import Captured, trace
from mpiad.gradient.replay.cache import Traces
from mpiad.gradient.replicated import Item, flags
from mpiad.runtime import backend, communicators
from mpiad.runtime.backend import PerRank
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.tables import Recent
from mpiad.typing import Array, UserFunction

_functions: PerRank[Recent[Hashable, "_TracedObjective"]] = PerRank(
    lambda: Recent(backend.PROGRAMS_KEPT)
)


def call(
    fn: UserFunction,
    args: Sequence[object],
    kwargs: dict[str, object],
    chosen: Objective,
    replicated: Sequence[Item],
    comm: MPI.Comm | None,
) -> jax.Array:
    """Call `fn` as one primitive, and return the objective.

    All that JAX may be differentiating is an operand: the arguments' inexact arrays, and what `fn`
    closes over.
    """
    found = _dialect(fn, args, kwargs)
    if found is not Dialect.JAX and switching.current() and not compat.is_tracing():
        return _recorded(Call(fn, tuple(args), kwargs, user_site()), found, chosen, comm)
    if found is not Dialect.JAX:
        leaves, structure = jax.tree.flatten((list(args), kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        recorded = _RecordedObjective(fn, leaves, structure, found, chosen, replicated, comm)
        return _OBJECTIVE.bind(*operands, np.int32(0), function=recorded, body=recorded.body)[0]
    flat = [jax.tree.flatten(arg) for arg in args]
    arrays = [
        {n: jnp.asarray(x) for n, x in enumerate(leaves) if _is_inexact_array(x)}
        for leaves, _ in flat
    ]

    def of_arrays(*arrays: dict[int, jax.Array]) -> object:
        rebuilt = [
            jax.tree.unflatten(structure, [given.get(n, x) for n, x in enumerate(leaves)])
            for given, (leaves, structure) in zip(arrays, flat)
        ]
        return fn(*rebuilt, **kwargs)

    every = [x for leaves, _ in flat for x in leaves]
    paths = [tuple(map(key_of, path)) for path, _ in jax.tree.flatten_with_path(list(args))[0]]
    is_named = flags(replicated, args, range(len(args)), paths)
    invocation = Invocation.of(of_arrays, arrays, {}, range(len(args)))
    invocation.is_replicated = [flag for flag, x in zip(is_named, every) if _is_inexact_array(x)]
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
    make = functools.partial(
        _TracedObjective, captured, chosen, everyone, comm, dict(shared), local, site
    )
    function = _functions.value.get_or_make(key, make)
    # With no operand at all, JAX could take the call for a constant.
    return _OBJECTIVE.bind(*captured.inputs, np.int32(0), function=function, body=function.body)[0]


def _recorded(call: Call, found: Dialect, chosen: Objective, comm: MPI.Comm | None) -> jax.Array:
    """The objective of a call that is made while mpiad records its caller."""
    follow, everyone = functools.partial(switching.watched, call), communicators.or_world(comm)

    def as_numpy(thing: object) -> object:
        is_converted = found is Dialect.NUMPY and dialect.as_numpy(thing) is not thing
        return follow(operator.getitem)(follow(np.array)(thing), ()) if is_converted else thing

    args, kwargs = containers.mapped(as_numpy, (call.args, call.kwargs))
    output = follow(call.function)(*args, **kwargs)
    group = Group.during_a_program(everyone)
    returns = output is not None
    # If all ranks return a number, the caller's own check shows whether that is one value.
    weights = objective.choose(group, chosen, returns, None)
    if not weights.must_be_equal:
        weight = weights.by_rank[group.rank]
        share = follow(np.multiply)(follow(np.reshape)(output, ()), weight) if weight else 0.0
        output = follow(everyone.allreduce)(share)
    return cast(jax.Array, follow(jnp.array)(follow(np.reshape)(output, ()), float))


def _dialect(fn: UserFunction, args: Sequence[object], kwargs: dict[str, object]) -> Dialect:
    def can_be_traced() -> bool:
        leaves, structure = jax.tree.flatten((args, kwargs))

        def call(arrays: dict[int, jax.Array]) -> None:
            given = [arrays.get(n, leaf) for n, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, given)
            fn(*args, **kwargs)

        arrays = {n: leaf for n, leaf in enumerate(leaves) if _is_inexact_array(leaf)}
        return dialect.can_be_traced(call, arrays)

    return dialect.of(fn, [*args, *kwargs.values()], can_be_traced, prefers_tracing=True)


def _is_inexact_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and rules.is_differentiable(leaf.dtype)


class _Objective(ABC):
    """What the primitives know of a call. It keeps none of the operands' values."""

    body: compat.Program  # What mpiad's own transformer differentiates in place of the primitive.

    def __init__(self, chosen: Objective, everyone: rules.Communicator, site: Site) -> None:
        self.chosen = chosen
        self.everyone = everyone
        self.site = site
        self.options: Options = {
            "the call": "differentiable",
            "objective=": chosen,
            "jax_enable_x64": jax.enable_x64.value,
        }

    def __repr__(self) -> str:
        return f"differentiable at {self.site}"

    def group(self) -> Group:
        return Group.during_a_program(communicators.lookup(self.everyone))

    @abstractmethod
    def evaluate(self, inputs: Sequence[Array], moving: Sequence[int]) -> list[jax.Array]:
        """The value, the askers, and the gradients of the `moving` inputs.

        The *askers* are a flag for each rank: whether JAX is differentiating there. The reverse
        sweep runs even if nothing moves on this rank, since another rank may need it.
        """

    def agree(self, askers: np.ndarray, bar: np.ndarray) -> list[np.ndarray]:
        """The one cotangent of the result. Collective among the `askers`.

        A rank whose cotangent is zero ignores the result, and adopts the others'.
        """
        group, mine = self.group(), np.array(bar, np.float64).reshape(1)
        bars = {int(rank): np.zeros(1) for rank in np.flatnonzero(askers)}
        receives = [(rank, group.comm.Irecv(theirs, rank)) for rank, theirs in bars.items()]
        sends = [(rank, group.comm.Isend(mine, rank)) for rank in bars]
        for rank, request in receives + sends:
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
                message = (
                    f"The result's cotangent is {given[0][1]} on rank {given[0][0]} "
                    f"and {other} on rank {rank}, so the ranks are differentiating\n"
                    "different numbers. Apply the same function to the result "
                    "on every rank that uses it, or move what\n"
                    "differs into the function and pass objective=."
                )
                raise Error(located(message))
        return [given[0][1] if given else bar]


class _TracedObjective(_Objective):
    """The user's function, traced as a function of its operands.

    `local` says for each operand whether it may differ from rank to rank.
    """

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
        super().__init__(chosen, everyone, site)
        self.shared = shared  # The positions of the replicated operands, by name.
        chain, structure, returns = captured.program, captured.structure, bool(captured.outputs)
        program = chain.staged.program
        self._jitted = jax.jit(
            lambda *inputs: jax.tree.unflatten(structure, compat.run(program, *inputs[:-1]))
        )
        is_counted = returns and chosen in (None, "sum", "mean", everyone.rank)

        def weigh(*arrays: np.ndarray) -> list[int]:
            group, inputs = self.group(), arrays[: len(local)]
            replication = None
            if returns and chosen is None:
                replication = chain.replication(local, everyone.members)[0]
            weights = staged.choose(
                group, self.options, chosen, returns, replication, chain, inputs, len(local), shared
            )
            objective.evaluate(group, weights, arrays[-1] if is_counted else None)
            return [staged.divisor(weights, group)]

        def body(*inputs: jax.Array) -> list[jax.Array]:
            outputs = compat.run(program, *inputs[:-1])[:is_counted]
            passive = [
                jax.lax.stop_gradient(x) if _is_inexact_array(x) else x
                for x in (*inputs[:-1], *outputs)
            ]
            (divisor,) = callback(weigh, site, [INTEGER], passive)
            mine = outputs[0].reshape(()).astype(float) if is_counted else jnp.zeros(())
            share = jnp.where(divisor > 0, mine / jnp.maximum(divisor, 1), 0)
            return [ops.allreduce(share, MPI.SUM, comm=comm)]

        traced, _ = compat.trace(body, *map(compat.shape_of, program.in_avals), INTEGER)
        self.body = compat.lowered(traced)

    def evaluate(self, inputs: Sequence[Array], moving: Sequence[int]) -> list[jax.Array]:
        names = {position: name for name, position in self.shared.items()}
        positions = sorted({*moving, *names})
        arrays = list(map(jnp.asarray, inputs))
        invocation = Invocation.of(self._jitted, arrays, {}, positions, list(names))
        invocation.names = [names.get(position, "") for position in positions]
        comm = communicators.lookup(self.everyone)
        with blaming(self.site):
            if compat.is_tracing():
                value, _, gradients = staged.value_and_grad(
                    comm, invocation, self.chosen, self.options
                )
            else:
                evaluation = Evaluation(Group.of(comm), invocation, self.options)
                value, _, gradients = evaluation.value_and_grad(self.chosen)
        flags = jax.ShapeDtypeStruct((len(self.everyone.members),), np.int32)
        (askers,) = callback(lambda: [self.group().gather(bool(moving))], self.site, [flags], [])
        return [
            value.astype(float),
            askers,
            *(gradients[positions.index(position)] for position in moving),
        ]


class _RecordedObjective(_Objective):
    """A function that is written for NumPy, and all of its arguments but JAX's arrays.

    Those are the operands. NumPy's arrays are not, so they keep their precision.
    """

    def __init__(
        self,
        fn: UserFunction,
        leaves: Sequence[object],
        structure: PyTreeDef,
        found: Dialect,
        chosen: Objective,
        replicated: Sequence[Item],
        comm: MPI.Comm | None,
    ) -> None:
        super().__init__(chosen, communicators.register(communicators.or_world(comm)), user_site())
        self.fn, self.structure, self.dialect, self.replicated = fn, structure, found, replicated
        self.avals = {n: jax.typeof(x) for n, x in enumerate(leaves) if isinstance(x, jax.Array)}
        self.others = [None if n in self.avals else leaf for n, leaf in enumerate(leaves)]
        self.has_x64 = jax.enable_x64.value
        # mpiad's own transformer finds only a step that has no derivative.
        self.body, _ = compat.trace(
            lambda *inputs: _EVALUATED.bind(*inputs, function=self, moving=())[:1],
            *map(compat.shape_of, self.avals.values()),
            INTEGER,
        )

    def evaluate(self, inputs: Sequence[Array], moving: Sequence[int]) -> list[jax.Array]:
        shapes = _evaluated_shapes(*map(jax.typeof, inputs), function=self, moving=tuple(moving))
        run = functools.partial(self._run, moving)
        return callback(run, self.site, list(map(compat.shape_of, shapes)), inputs[:-1])

    def _run(self, moving: Sequence[int], *data: np.ndarray) -> list[object]:
        group = Group.of(communicators.lookup(self.everyone))
        with jax.enable_x64(self.has_x64):  # A callback's thread may have another setting.
            arrays = list(map(_as_jax, data, self.avals.values()))
            with group.together():
                invocation, places = self._invocation(arrays, moving)
            use = functools.partial(Evaluation.value_and_grad, chosen=self.chosen)
            traces = Traces.of(self.fn, "differentiable")
            value, _, gradients = traces.evaluate(group, invocation, self.options, use)
        leaves = invocation.structure.flatten_up_to(gradients)
        return [value, group.gather(bool(moving)), *(leaves[place] for place in places)]

    def _invocation(
        self, arrays: Sequence[jax.Array], moving: Sequence[int]
    ) -> tuple[Invocation, list[int]]:
        """The call, and where the moving operands are among its leaves.

        An argument is differentiated if it has one of those, or is replicated: a rank on which JAX
        asks for nothing still has a share in that gradient.
        """
        given = dict(zip(self.avals, arrays))
        leaves = [given.get(n, other) for n, other in enumerate(self.others)]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        wanted = [id(arrays[position]) for position in moving]
        flat = jax.tree.flatten_with_path(args)[0]
        paths = [tuple(map(key_of, path)) for path, _ in flat]
        is_shared = flags(self.replicated, args, (), paths)
        argnums = {
            path[0]
            for path, (_, leaf), flag in zip(paths, flat, is_shared)
            if id(leaf) in wanted or (flag and _is_inexact_array(leaf))
        }
        positions = [n for n in range(len(args)) if n in argnums]
        invocation = Invocation.of(self.fn, args, kwargs, positions, self.replicated)
        places = {id(original): n for n, original in enumerate(invocation.originals)}
        if not all(key in places for key in wanted):
            text = "JAX is differentiating a keyword argument of a NumPy function."
            raise Error(located(f"{text} Pass it by position."))
        return invocation.to_be_recorded(self.dialect), [places[key] for key in wanted]


def _as_jax(data: np.ndarray, aval: jax.core.ShapedArray) -> jax.Array:
    """An operand as it was, from what a callback gets."""
    array = jnp.array(data)
    return jax.random.wrap_key_data(array, dtype=aval.dtype) if rules.is_key(aval) else array


def _value_shape() -> jax.core.ShapedArray:
    return jax.core.ShapedArray((), jnp.result_type(float))


def _evaluated_shapes(
    *avals: jax.core.ShapedArray, function: _Objective, moving: tuple[int, ...]
) -> list[jax.core.ShapedArray]:
    askers = jax.core.ShapedArray((len(function.everyone.members),), np.dtype(np.int32))
    return [
        _value_shape(),
        askers,
        *(jax.core.ShapedArray(avals[n].shape, avals[n].dtype) for n in moving),
    ]


def _objective_jvp(
    operands: Sequence[jax.Array],
    dots: Sequence[jax.Array | None],
    *,
    function: _Objective,
    body: compat.Program,
) -> tuple[list[jax.Array], list[jax.Array]]:
    moving = {
        n: dot
        for n, dot in enumerate(dots)
        if dot is not None and rules.is_differentiable(dot.dtype)
    }
    value, askers, *gradients = _EVALUATED.bind(*operands, function=function, moving=tuple(moving))
    if not moving:
        return [value], [jnp.zeros_like(value)]
    products = (
        jnp.sum(gradient * dot).real.astype(value.dtype)
        for gradient, dot in zip(gradients, moving.values())
    )
    return [value], _SLOPE.bind(askers, functools.reduce(jnp.add, products), function=function)


def _refuse_forward_mode(*operands: jax.Array, function: _Objective) -> NoReturn:
    raise Error(
        located(
            "mpiad.differentiable serves JAX's reverse mode only. Use mpiad.jvp.", function.site
        )
    )


def _refuse_ignoring(*, function: _Objective) -> NoReturn:
    message = (
        "This rank ignores the result inside jax.checkpoint, "
        "so JAX may skip a backward pass that is collective.\n"
        "Add zero times the result to what the checkpoint returns, or move the call out of it."
    )
    raise Error(located(message, function.site))


def _slope_transposed(
    bars: Sequence[jax.Array], askers: jax.Array, slope: object, *, function: _Objective
) -> list[jax.Array | None]:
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
