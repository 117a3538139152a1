"""A traced gradient as part of a larger JAX program: under `jax.jit`, `jax.vmap` or a loop.

Nothing collective may happen at trace time, because only some ranks may get there. So the steps in
which the ranks agree are ordered callbacks that run on every call. Data still travel in native
calls only.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mpiad import compat, rules, transform
from mpiad.errors import Error, Site, located, user_site
from mpiad.execute import Chain, Staged
from mpiad.gradient import agreement, forgotten, objective
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.embedding import INTEGER, callback, collective_step
from mpiad.gradient.front_ends import private_twins, trace
from mpiad.gradient.special.limit import can_move
from mpiad.gradient.special.review import Gradient, Subject, reviewed
from mpiad.runtime import communicators
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.runtime.tape import MessageTape
from mpiad.transform import Care
from mpiad.transform.adjoint import Split
from mpiad.typing import PyTree

_IN_DOUBT = (
    "The ranks treat the shared result differently, "
    "and under a JAX transformation mpiad cannot confirm that they\n"
    "compute the same function. "
    'Say which number you mean: objective="sum", objective="mean" or objective=RANK.'
)


def value_and_grad(
    comm: MPI.Intracomm,
    invocation: Invocation,
    chosen: Objective,
    options: Options,
    undeclared: Site | None = None,
) -> tuple[jax.Array, object, list[PyTree]]:
    """Stage the objective, the auxiliary data and the gradients, as one primitive.

    Each pass through the sweeps has three callbacks: `begin` makes the ranks agree and opens a
    tape, `turn` checks the forward sweep's messages and result, and `end` closes the tape.
    `undeclared` is the line that made the gradient function, if that did not pass `replicated=`.
    """
    captured = trace(invocation)
    count = len(invocation.leaves)
    site = user_site()
    chain = captured.program
    everyone = communicators.register(comm)
    output = next(iter(captured.outputs), None)
    jaxpr = chain.staged.program
    objective.check_output(captured, chosen, comm.rank)
    is_counted = output is not None and chosen in (None, "sum", "mean", comm.rank)
    is_seeded = is_counted and output is not None and rules.is_differentiable(output.dtype)
    seeded = [is_seeded and not position for position in range(len(jaxpr.out_avals))]
    budget = invocation.budget
    active = [position < count for position in range(len(captured.inputs))]
    local = [not flag for flag in invocation.is_replicated]
    replication = None if output is None else chain.replication(local, everyone.members)[0]
    names = invocation.names
    shared = {name: n for n, name in enumerate(names) if invocation.is_replicated[n]}
    # The setting is read here, since a callback's thread may have another.
    options = options | {"jax_enable_x64": jax.enable_x64.value}
    running: dict[int, tuple[Group, MessageTape, objective.Weights]] = {}

    def everyones_group() -> Group:
        return Group.during_a_program(communicators.lookup(everyone))

    def begin(*inputs: np.ndarray) -> tuple[int, int]:
        group = everyones_group()
        weights = choose(
            group, options, chosen, output is not None, replication, chain, inputs, count, shared
        )
        tape = MessageTape(
            group, private_twins(group, list(dict.fromkeys([everyone, *chain.comms]))), budget
        )
        running[tape.number] = group, tape, weights
        return tape.number, divisor(weights, group)

    def turn(number: np.ndarray, *value: np.ndarray) -> None:
        group, tape, weights = running.pop(int(number))
        tape.settle()
        tape.compare()
        objective.evaluate(group, weights, value[0] if value else None)
        running[int(number)] = group, tape, weights

    def end(number: np.ndarray) -> None:
        running.pop(int(number))[1].settle()

    dtype = output.dtype if is_seeded and output is not None else jnp.result_type(float)

    def one_pass(
        split: Split, constants: Sequence[jax.Array], leaves: list[jax.Array], is_shaken: jax.Array
    ) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        sweep, reverse = split.keeping_arguments(split.forward[0]), split.backward[0]
        inputs = [*leaves, *constants]
        tape, parts = callback(begin, site, [INTEGER] * 2, inputs)
        inputs += [is_shaken] * (len(split.reads) - len(inputs))
        results, kept = sweep(tape, list(inputs))
        callback(turn, site, [], [tape, *results[:is_counted]])
        divisors = jnp.maximum(parts, 1).astype(results[0].dtype if is_seeded else dtype)
        weight = jnp.where(parts > 0, 1 / divisors, 0)
        bars = [jnp.broadcast_to(weight, results[0].shape)] if is_seeded else []
        gradients = reverse(tape, kept, bars)

        def total(x: jax.Array, wide: DTypeLike) -> jax.Array:
            call = rules.Collective("allreduce", (x.size,), (x.size,))
            context = rules.Context(everyone, site, tape, adjoint=True)
            summed = rules.collect(context, x.ravel().astype(wide), call)
            return summed.reshape(x.shape).astype(x.dtype)

        mine = jnp.where(parts > 0, weight * results[0].reshape(()), 0) if is_counted else weight
        value = total(mine, jnp.result_type(float))
        for position in shared.values():
            wide = jnp.promote_types(gradients[position].dtype, np.float32)
            gradients[position] = total(gradients[position], wide)
        callback(end, site, [], [tape])
        return value, cast(list[jax.Array], results), gradients

    def check_shares(*compared: np.ndarray) -> None:
        assert undeclared
        forgotten.check(everyones_group(), undeclared, names, compared[:count], compared[count:])

    def gradient(*inputs: jax.Array) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        def pass_of(program: compat.Program, care: Care) -> Gradient:
            flags = active + [False] * (len(program.in_avals) - len(active))
            split = transform.Adjoint(program, flags, seeded, care, budget).split()
            return functools.partial(one_pass, split, inputs[count:])

        passes = [pass_of(*pair) for pair in _programs(chain.staged, active)]
        if _needs_releasing(chain.staged.program, active):
            # What the program holds fixed may have no derivative. Differences then judge it.
            with contextlib.suppress(Error, NotImplementedError, ValueError):
                released = chain.staged.released().treated(Care.PINNED, active)
                passes = [passes[0], passes[-1], pass_of(released, Care.PINNED)]
        subject = Subject(
            everyones_group,
            site,
            names,
            invocation.is_replicated,
            chain.epsilon,
            chain.staged.shortcut(count),
            can_shake=_has_a_switch(chain.staged, active),
            can_watch=not chain.staged.reports,
            program=chain.staged.program,
        )
        value, results, gradients = reviewed(
            subject, passes, list(inputs[:count]), jaxpr.out_avals, dtype
        )
        # Only a number's gradient is compared, so an array's can stay on its device.
        if undeclared:
            callback(check_shares, site, [], [*inputs[:count], *(x.ravel()[:1] for x in gradients)])
        return value, results, gradients

    program, shapes = compat.trace(gradient, *captured.inputs)
    program = compat.lowered(program)
    results = _WHOLE.bind(
        *captured.inputs, *program.consts, program=compat.with_consts_as_inputs(program)
    )
    value, outputs, gradients = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return value, captured.aux(outputs), invocation.structure.unflatten(gradients)


def _programs(staged: Staged, active: Sequence[bool]) -> list[tuple[compat.Program, Care]]:
    """Return the programs for the first pass and for any other.

    Without kinks, roots and prints, one serves both. The second may have one more input, which
    says whether to shake it, and then has its outcomes as one more result.
    """
    cares = (Care.WATCHFUL, Care.PINNED) if can_move() else ()
    programs = [(staged.treated(care, active), care) for care in cares]
    if programs and _has_a_switch(staged, active):
        pinned = Staged(transform.with_outcomes(staged.program), is_traced=True)
        programs[1] = transform.shaken(pinned.treated(Care.PINNED, active), True), Care.PINNED
    is_plain = all(program is staged.program for program, _ in programs)
    return [(staged.program, Care.PLAIN)] if is_plain else programs


def _needs_releasing(program: compat.Program, active: Sequence[bool]) -> bool:
    """Return whether a review may ask for the released program. See `traced.Judge`."""
    questions = (
        transform.holds_values_fixed,
        transform.has_a_shortcut_in_a_loop,
        transform.may_be_released,
    )
    return can_move() and all(question(program, active) for question in questions)


def _has_a_switch(staged: Staged, active: Sequence[bool]) -> bool:
    """Return whether the second program can be shaken, which takes longer to compile.

    It has to stand in for a watched program that prints, since that may run only once.
    """
    if staged.may_be_patched:
        return True
    is_needed = staged.reports or transform.has_a_tolerance(staged.program)
    return is_needed and staged.treated(Care.WATCHFUL, active) is not staged.program


def choose(
    group: Group,
    options: Options,
    chosen: Objective,
    returns: bool,
    replication: transform.Replication,
    chain: Chain,
    inputs: Sequence[np.ndarray],
    arguments: int,
    shared: dict[str, int],
) -> objective.Weights:
    """Make the ranks agree on the call, and return their weights in the objective. Collective.

    `shared` has the replicated inputs' positions, by name.
    """
    agreement.check_options(
        group, options | {"the front end": "traced (JAX), under a transformation"}
    )
    agreement.check_replicated(group, {name: inputs[position] for name, position in shared.items()})
    weights = objective.choose(group, chosen, returns, replication)
    if weights.must_be_equal and len(set(group.gather(chain.tail(inputs, arguments)))) > 1:
        raise Error(located(_IN_DOUBT))
    return weights


def divisor(weights: objective.Weights, group: Group) -> int:
    """One over this rank's weight, or zero. Unlike the weight, it is exact in any precision."""
    weight = weights.by_rank[group.rank]
    return round(1 / weight) if weight else 0


def _run(*operands: jax.Array, program: compat.Program) -> list[jax.Array]:
    return compat.run(program, *operands)


# One whole gradient, so that each member of a batch has a tape of its own.
_WHOLE = collective_step(
    "mpiad_gradient",
    lambda *operands, program: _run(*operands, program=transform.optimised(program)),
    lambda *avals, program: program.out_avals,
)
_WHOLE.def_impl(
    lambda *operands, program: jax.jit(functools.partial(_run, program=program))(*operands)
)
