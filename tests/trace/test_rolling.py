"""What the recorder makes of loops, names and branches."""

from functools import partial

import jax
import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, random, weighted

from mpiad import compat
from mpiad.capture import forms, recording
from mpiad.capture.session import Session
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import capture
from mpiad.runtime.group import Group
from mpiad.trace import rolling
from mpiad.trace.tape import Tape
from mpiad.transform.analysis.dataflow import equations


def record(fn, x, *rest):
    captured = capture(Group.of(None), Invocation.of(fn, (x, *rest), {}, [0]), "jvp")
    return captured, captured.program.staged.program


def assert_rolled_and_in_blocks(fn, x):
    """The rolled program must be the same function, also away from where it was recorded."""
    assert_gradient(fn, x)
    captured, program = record(fn, x)
    with captured.semantics():
        value, holds = jax.jit(partial(compat.run, program))(x + 0.1, *captured.inputs[1:])
    assert holds
    np.testing.assert_allclose(value, fn(x + 0.1), rtol=1e-12)


def step(u, t):
    for request in [comm.Irecv(u[:1], 0), comm.Isend(u[-1:], 0)]:
        request.Wait()
    return 0.9 * u + 0.1 * np.roll(np.sin(u + t), 1)


def in_place(u, steps):
    for t in range(steps):
        u[:] = step(u, t)
    return weighted(u)


def two_levels_of_history(u, steps):
    old, t = u.copy(), 0
    while t < steps:
        old, u = u, 0.7 * step(u, t) + 0.2 * old
        t += 1
    return weighted(u, old)


def observed_now_and_then(u, steps):
    misfit, trace, snapshots = 0.0, [], []
    for t in range(steps):
        u = step(u, t)
        trace.append(u[t % 4])
        if t % 5 == 0:
            misfit += np.sum((u - np.cos(t)) ** 2)
            snapshots.append(u.copy())
    return misfit + weighted(np.array(trace)) + sum(snapshot @ snapshot for snapshot in snapshots)


def nested_with_a_break(u, steps):
    for t in range(10 * steps):
        for i in range(1, 7):
            u[i] = 0.5 * u[i] + 0.4 * np.cos(u[i - 1] + t)
        if t == steps:
            break
    return weighted(u)


def from_a_generator(u, steps):
    def states(u):
        for t in range(steps):
            yield (u := step(u, t))

    return sum(state[2] for state in states(u))


LOOPS = pytest.mark.parametrize(
    "fn",
    [in_place, two_levels_of_history, observed_now_and_then, nested_with_a_break, from_a_generator],
    ids=lambda fn: fn.__name__,
)


@LOOPS
def test_the_jaxpr_does_not_grow_with_the_steps(fn):
    short, long = (
        len(list(equations(record(fn, random(7), steps)[1])))
        for steps in (50, 5000 if fn is in_place else 500)
    )
    assert long == short < 400


@LOOPS
def test_gradient(fn):
    assert_rolled_and_in_blocks(lambda u: fn(u, 50), random(7))


@pytest.mark.parametrize("seed", range(10))
def test_random_loops(seed):
    """Variables are overwritten, swapped and saved in a pattern with a period, or with none."""

    def fn(x):
        rng = np.random.default_rng(seed)
        variables, saved = [x[0], x[1], x[2], 0.5], []
        moves = rng.integers(4, size=(3, 2, 4)).tolist()
        for t in range(40):
            for action, a, b, c in moves[t % (1 + seed % 3) if seed < 7 else int(rng.integers(3))]:
                if action == 0:
                    variables[a], variables[b] = variables[b], variables[a]
                elif action == 1:
                    saved.append(variables[a])
                variables[c] = 0.9 * variables[a] + 0.1 * np.sin(variables[b] + t) + 0.01 * x[t % 3]
        return weighted(np.array(variables + saved))

    assert_rolled_and_in_blocks(fn, random(3))


def limited_by_the_fastest_wave(u, steps):
    t = 0.0
    while t < 0.2 * steps:
        dt = min(0.2 + 0.01 / comm.allreduce(np.abs(u).max(), op=MPI.MAX), 0.2 * steps - t)
        u = u + dt * (step(u, 0) - u)
        t += dt
    return weighted(u)


def with_stages_between_the_tests(u, steps):
    t = 0.0
    while t < 0.2 * steps:
        for weight in (0.25, 0.5):
            dt = max(0.1, 0.1 + 0.01 * u[0])
            u = u + weight * dt * (step(u, 0) - u)
        t += 2 * dt
    return weighted(u)


def checked_and_reported(u, steps):
    log = []
    for t in range(steps):
        u = step(u, t)
        if np.isnan(energy := float(u @ u)) or energy > 1e6:
            raise FloatingPointError
        if t % 7 == 0:
            log.append(f"{t} {np.sqrt(comm.allreduce(energy)):.3f} {u.min():.3f}")
    return weighted(u)


def rolled_with_guards(monkeypatch, fn, x, *rest):
    """As one jaxpr, though it was recorded for blocks."""

    def whole(recorder, pruned, *_):
        assert rolling.can_be_staged(pruned.entries)
        return pruned.chained(forms.as_one_block, rolling.roll(Tape(), pruned.entries))

    with monkeypatch.context() as patch:
        patch.setattr(recording.Recorder, "_recording", whole)
        patch.setattr(
            recording, "Session", lambda in_blocks, *_, **__: Session(in_blocks, keeps_guards=True)
        )
        captured = capture(Group.of(None), Invocation.of(fn, (x, *rest), {}, [0]), "grad")
    return captured, captured.program.staged.program


@pytest.mark.parametrize(
    "fn", [limited_by_the_fastest_wave, with_stages_between_the_tests, checked_and_reported]
)
def test_tests_on_single_numbers_roll_up_with_their_loop(monkeypatch, fn):
    x = random(7)
    (captured, short), (_, long) = (
        rolled_with_guards(monkeypatch, fn, x, steps) for steps in (50, 500)
    )
    assert len(list(equations(long))) < 1.5 * len(list(equations(short)))
    with captured.semantics():
        replay = jax.jit(partial(compat.run, short))
        (value, holds), (_, holds_far_away) = (
            replay(moved, *captured.inputs[1:]) for moved in (x + 1e-6, 1e4 * x)
        )
    assert holds and not holds_far_away
    np.testing.assert_allclose(value, fn(x + 1e-6, 50), rtol=1e-12)


def test_a_new_input_or_new_passive_data_needs_no_new_program():
    def fn(u, measured):
        return np.sum((in_place(u, 8) - measured) ** 2)

    first, second = (
        record(fn, random(7, seed=seed), random(3, seed=seed))[0].program.staged for seed in (0, 1)
    )
    assert first == second


def test_equations_carry_the_users_variables_and_lines():
    def fn(x):
        flux = np.exp(x)
        return flux.sum()

    (exp,) = [eqn for eqn in equations(record(fn, random(2))[1]) if eqn.primitive.name == "exp"]
    assert f"test_rolling.py:{fn.__code__.co_firstlineno + 1}:flux" in str(
        exp.source_info.name_stack
    )


@pytest.mark.parametrize(
    "decide",
    [
        lambda s: s > 1,
        lambda s: int(s),
        lambda s: max(s, 1.0) is s,
        lambda s: 1 if np.maximum(s - 1, 0) else 0,
    ],
    ids=["comparison", "int", "max", "truth"],
)
def test_a_guard_fails_when_a_branch_would_go_the_other_way(decide):
    def fn(x):
        for i in range(8):
            x[i] = 2 * x[i] if decide(x[i]) else x[i]
        return x.sum()

    captured, program = record(fn, np.full(8, 1.5))
    with captured.semantics():
        for sixth, holds in ((1.25, True), (0.5, False)):
            x = np.where(np.arange(8) == 5, sixth, 1.75)
            assert compat.run(program, x, *captured.inputs[1:])[-1] == holds
