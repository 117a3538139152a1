"""The recorder's short ways, at sites whose operands change from visit to visit."""

import gc
from collections import Counter

import numpy as np
import pytest
from mpi4py import MPI
from support import comm, random

import mpiad
from mpiad.capture import Recorder
from mpiad.capture.dispatch import indexing, signatures
from mpiad.capture.lower import cutting
from mpiad.capture.memory import shadow
from mpiad.capture.mpi import mpi_collectives
from mpiad.capture.numpy import moves, ufuncs
from mpiad.capture.session import Session
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import capture
from mpiad.runtime import backend
from mpiad.runtime.group import Group
from mpiad.trace import tape
from mpiad.trace.stretches import stretch_of

# Programs still do.
pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape on a NumPy array")

N = 6
PASSIVE = np.linspace(0.5, 1.5, N * N).reshape(N, N)


def reshaped_in_place(u):
    flat = u.ravel() * 1.0
    flat.shape = N, N
    return flat


def overwritten(u):
    v = u * 1.0
    v[2] = 0.75
    return v


# Each makes an operand that broadcasts with any other.
ARRAYS = [
    lambda u: u,
    lambda u: u.T,
    lambda u: u[::-1],
    lambda u: u[1],
    lambda u: u[4],
    lambda u: u[:, 2],
    lambda u: u[:, 3, None],
    lambda u: u.ravel()[3 : 3 + 2 * N : 2],
    lambda u: u.diagonal(),
    lambda u: np.asfortranarray(u),
    lambda u: (u * (1 + 0.5j)).imag,
    lambda u: u.astype(np.float32),
    lambda u: u[0] * 1.0,
    reshaped_in_place,
    overwritten,
    lambda u: PASSIVE,
    lambda u: PASSIVE[:, 1],
    lambda u: np.arange(1, N + 1),
]
NUMBERS = [
    lambda u: u[1, 2],
    lambda u: float(u[3, 3]),
    lambda u: u[2, 2, ...],
    lambda u: 1.5,
    lambda u: 2,
]


def updated(a, b):
    c = np.ones((N, N)) * a
    c[1:] *= (b * np.ones((N, N)))[1:]
    c += b
    c[:, ::2] = c[:, 1::2]
    c[0] = np.roll(a * np.ones((N, N)), np.array([1, -2]), axis=(0, 1))[1]
    return c


def selected(a, b, rng):
    row = (a * b * np.ones((N, N)))[2]
    row = row.copy() if rng.random() < 0.7 else row[::-1]
    return row[rng.random(N) < 0.5].sum() + 2 * row[rng.integers(-N * rng.integers(2), N, 4)].sum()


def reduced(a, b):
    sent = np.ascontiguousarray(a * b)
    received = np.empty_like(sent)
    comm.Allreduce(sent, received)
    comm.Allreduce(MPI.IN_PLACE, sent)
    return received * sent + comm.allreduce(np.sum(sent))


SITES = [
    lambda a, b, rng: a + b,
    lambda a, b, rng: b * a,
    lambda a, b, rng: b / a,
    lambda a, b, rng: -a * np.sin(b),
    lambda a, b, rng: a**b,
    lambda a, b, rng: a ** [2, 3.0, 0.5][rng.integers(3)],
    lambda a, b, rng: np.hypot(b, a),
    lambda a, b, rng: a.sum(axis=[None, 0, -1][rng.integers(3)]) * b,
    lambda a, b, rng: (
        np.concatenate([a, a * a][: rng.integers(1, 3)], axis=-rng.integers(2).item()).prod()
        ** 0.01
    ),
    lambda a, b, rng: np.where(PASSIVE > 1, a, b),
    lambda a, b, rng: (
        a.flatten("CFAK"[rng.integers(4)])[1:4] * np.ravel(a)[:3] * np.repeat(a, 2)[:3]
    ),
    lambda a, b, rng: updated(a, b),
    lambda a, b, rng: reduced(a, b),
    selected,
]


def visits(u, seed):
    rng, total = np.random.default_rng(seed), 0.0
    for site in SITES:
        for _ in range(8):
            a, b = (
                ARRAYS[rng.integers(len(ARRAYS))],
                [*ARRAYS, *NUMBERS][rng.integers(len(ARRAYS) + len(NUMBERS))],
            )
            result = np.asarray(site(a(u), b(u), rng), float)
            total = total + (result * rng.uniform(size=result.shape)).mean()
    return total


# As text, since functions that have a source would be instrumented.
LONG_WAYS = """
def define(self, array, op, operands):
    if is_inexact := array.dtype in shadow.TRACKED_DTYPES:
        self.write(array, self.tape.emit(op, operands, (array.shape, array.dtype)))
    return is_inexact

def selected(self, offset, shape, strides, key):
    positions = self.positions(offset, shape, strides)
    return self.tape.constant(np.asarray(positions if key is None else positions[key]))

replace(ufuncs, "_FUSSY", ufuncs.DIRECT)
replace(ufuncs, "_is_direct", lambda *_: False)
replace(indexing, "store_in_view", lambda *_: False)
replace(shadow, "is_all_of", lambda *_: False)
replace(shadow.Shadow, "value_of", lambda *_: None)
replace(shadow.Shadow, "define", define)
replace(shadow.Views, "selected", selected)
replace(signatures, "form_of", lambda call: (None, []))
replace(moves, "form_of", lambda call: (None, []))
replace(mpi_collectives, "_plain", lambda *_: None)
"""


def take_the_long_ways(monkeypatch):
    modules = {
        x.__name__.rpartition(".")[2]: x
        for x in (indexing, moves, mpi_collectives, shadow, signatures, ufuncs)
    }
    exec(LONG_WAYS, modules | {"np": np, "replace": monkeypatch.setattr})


def recorded(u, seed):
    """A hash of the expression behind each value, so that the order on the tape does not count."""
    recorder = Recorder(in_blocks=True)
    with Group.of(None).together():
        recorder.output(recorder.run(visits, [recorder.seed(u), seed], {}))
    names, lines = {}, Counter()

    def name(value):
        return names.get(value) or (
            value.type,
            None if value.data is None else value.data.tobytes(),
        )

    for node in recorder._session.tape.flattened():
        for number, value in enumerate(node.outputs if type(node) is tape.Node else ()):
            op = stretch.code.tobytes() if (stretch := stretch_of(node)) else node.op
            names[value] = hash((op, number, value.type, *map(name, node.inputs)))
            lines[node.site.line, node.op.function.__name__, names[value]] += 1
    return lines


@pytest.mark.parametrize("seed", range(3))
def test_they_record_what_the_long_ways_do(seed, monkeypatch):
    u = PASSIVE[::-1] + 0.1 * np.random.default_rng(seed).random((N, N))
    short = recorded(u, seed)
    take_the_long_ways(monkeypatch)
    long = recorded(u, seed)
    assert list(short - long)[:3] == list(long - short)[:3] == []


@pytest.mark.parametrize("seed", range(2))
def test_the_gradient_is_that_of_differences(seed):
    rng = np.random.default_rng(seed)
    u, step = rng.uniform(0.8, 1.2, (N, N)), 1e-3 * rng.uniform(-1, 1, (N, N))
    slope = (visits(u + step, seed) - visits(u - step, seed)) / 2
    np.testing.assert_allclose(np.vdot(mpiad.grad(visits)(u, seed), step), slope, rtol=2e-3)


def test_a_function_that_is_registered_after_its_first_call_gets_its_rule(monkeypatch):
    monkeypatch.setattr("mpiad.capture.dispatch.registry.RULES", {})
    monkeypatch.setenv("MPIAD_REPLAY", "0")

    def fn(x):
        return np.sin(x).sum()

    np.testing.assert_allclose(mpiad.grad(fn)(x := random(3)), np.cos(x))
    mpiad.register(np.sin, adjoint=lambda bar, result, x: (7 * bar,))
    np.testing.assert_allclose(mpiad.grad(fn)(x), 7)


def test_a_passive_array_in_the_place_of_a_dead_temporary_is_passive():
    def fn(x):
        total = 0.0
        for _ in range(20):
            total = total + (x * x).sum()
            total = total + (np.ones(3) * 2.0).sum()
        return total

    np.testing.assert_allclose(mpiad.grad(fn)(x := random(3)), 40 * x)


def migrating(x, steps):
    for step in range(steps):
        leaving = x > 0.7
        gone, kept = comm.sendrecv((x[leaving], x[~leaving]), 0, source=0)
        x = np.concatenate([kept * 1.2, gone * 0.5, np.full(1, 0.001 * step)])
    return (x * x).sum()


def test_many_new_bodies_are_kept_only_once_they_come_back(monkeypatch):
    invocation, counts = Invocation.of(migrating, (random(141), 100), {}, [0]), []
    monkeypatch.setattr(backend.current, "_kept", {})
    blocks = backend.current.kept(cutting.BlockCache).blocks
    for _ in range(3):
        before = blocks.misses
        capture(Group.of(None), invocation, "grad")
        counts.append(blocks.misses - before)
    assert counts == [0, 101, 0]


def test_a_mask_or_an_index_array_is_captured_once():
    def fn(x):
        mask, cells = x > 0.5, (x * 1000).astype(int)
        return (x[mask] * (2 * x)[mask]).sum() + (x[cells] * (x - cells) * (2 * x)[cells]).sum()

    x = np.random.default_rng(0).random(3000)
    captured = capture(Group.of(None), Invocation.of(fn, (x,), {}, [0]), "grad").inputs[1:]
    assert sorted(array.size for array in captured if array.size > 100) == [np.sum(x > 0.5), 3000]


def test_a_tape_is_freed_without_the_collector(monkeypatch):
    monkeypatch.setenv("MPIAD_REPLAY", "0")
    gradient = mpiad.grad(migrating)
    gc.collect()
    gc.disable()
    try:
        gradient(random(41), 2)
        assert not [x for x in gc.get_objects(0) if type(x) in (tape.Tape, tape.Node, Session)]
    finally:
        gc.enable()
