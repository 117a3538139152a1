"""The CUDA handlers: on a GPU where there is one, and otherwise against the stand-in of
cuda_driver.cc.
"""

import ctypes
import subprocess
from importlib import metadata
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import launching
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from support import assert_gradient, comm, left, random, rank, right, score

import mpiad
from mpiad import compat, ops, transform
from mpiad.cli import checkup
from mpiad.rules import FUSED, RULES
from mpiad.runtime import devices, lowering, native

PRIMITIVES = (*RULES, FUSED)
LENGTH = 540_000  # More than one block of pinned memory.


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def cuda_h():
    try:
        return Path(
            metadata.distribution("nvidia-cuda-runtime-cu12").locate_file(
                "nvidia/cuda_runtime/include/cuda.h"
            )
        )
    except metadata.PackageNotFoundError:
        return None


on_a_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")
on_the_stand_in = pytest.mark.skipif(
    has_driver() or not cuda_h(), reason="needs cuda.h, and no real driver"
)


def tour(x):
    """Together with its adjoint, it reaches every handler."""
    y = ops.sendrecv(x[:-3], 2 * x, left, right)
    receiving = ops.irecv(x[:5], left, tag=1)
    sending = ops.isend(y[-4:] ** 2 + ops.allreduce(x[0], MPI.SUM), right, tag=1)
    _, z = ops.waitany([receiving])
    ops.wait(sending)
    ops.free(ops.issend(z, right, tag=2))
    source, tag, count = ops.probe(z.dtype, left, tag=2)
    z = count * jax.vmap(lambda row: ops.recv(row, source, tag=tag))(z[None])[0]
    _, z = lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, ops.allreduce(jnp.sin(s[1]), MPI.SUM)), (0, z)
    )
    return y * z[0], z


def serial_tour(xs):
    """Each rank's results, from each rank's argument."""
    y = np.concatenate([np.roll(xs, 1, 0)[:, :-3], 2 * xs[:, -3:]], 1)
    z = np.concatenate([np.roll(y[:, -4:] ** 2 + xs[:, 0].sum(), 1, 0), xs[:, 4:5]], 1)
    z = 5 * np.roll(z, 1, 0)
    for _ in range(2):
        z = np.broadcast_to(np.sin(z).sum(0), z.shape)
    return y * z[:, :1], z


def assert_tour():
    x, v, bars = random(LENGTH), random(LENGTH, seed=1), (random(LENGTH, seed=2), random(5))
    with jax.enable_x64(True):
        results, pullback = mpiad.vjp(tour, jnp.asarray(x))
        (x_bar,) = pullback(bars)
    xs, vs = np.array(comm.allgather(x)), np.array(comm.allgather(v))
    slope = 0.0
    for result, bar, expected in zip(results, bars, serial_tour(xs + 1e-30j * vs)):
        np.testing.assert_allclose(result, expected[rank].real, rtol=1e-9)
        slope += bar @ expected[rank].imag * 1e30
    np.testing.assert_allclose(
        comm.allreduce(np.asarray(x_bar) @ v), comm.allreduce(slope), rtol=1e-9
    )


class StandIn:
    def __init__(self, folder):
        path = comm.bcast(folder / "libcuda.so.1")
        if rank == 0:
            includes = ["-isystem", cuda_h().parent, "-isystem", jax.ffi.include_dir()]
            command = [
                "c++",
                "-std=c++17",
                "-shared",
                "-fPIC",
                "-Wl,-soname,libcuda.so.1",
                *includes,
                "-o",
                path,
            ]
            environment = launching.ENVIRONMENT | {"LD_PRELOAD": ""}
            subprocess.run(
                [*command, Path(__file__).with_name("cuda_driver.cc")], check=True, env=environment
            )
        comm.Barrier()
        self._library = ctypes.CDLL(str(path))  # From now on, this is what its soname stands for.
        self._library.wrap.restype = ctypes.CFUNCTYPE(None)
        for primitive in PRIMITIVES:
            handler = self._library.wrap(getattr(native.library(), f"{primitive.name}_cuda"))
            jax.ffi.register_ffi_target(self.target(primitive), jax.ffi.pycapsule(handler))

    @staticmethod
    def target(primitive):
        return f"stand_in_{primitive.name}"

    def variable(self, name, kind=ctypes.c_long):
        return kind.in_dll(self._library, name)

    def lend(self, lends):
        native.usage()  # The library's start would set it again.
        native.library().mpiad_set_cuda_lending(lends)
        self.variable("mpi_reaches_device", ctypes.c_bool).value = lends


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("driver")) if launching.is_a_rank() else None


@pytest.fixture
def driver(stand_in, monkeypatch):
    monkeypatch.setattr(lowering, "_target", StandIn.target)
    yield stand_in
    lowering._compiled.cache_clear()


@on_the_stand_in
@pytest.mark.ranks(2)
@pytest.mark.sanitized
def test_every_handler_with_messages_through_the_host_and_then_straight_to_mpi(driver):
    copied = []
    for lends in (False, True):
        driver.lend(lends)
        driver.variable("bytes_to_host").value = 0
        assert_tour()
        copied.append(driver.variable("bytes_to_host").value)
    assert copied[0] - copied[1] == pytest.approx(8 * LENGTH, rel=1e-3)
    # Outside jit, none is fused.
    requests = ops.irecv(jnp.zeros(2), left), ops.isend(jnp.full(1, 1.0 + rank), right)
    assert ops.waitall(requests)[0].tolist() == [1 + left, 0]
    calls = driver.variable("calls", ctypes.c_long * len(PRIMITIVES))
    assert not [primitive for primitive, count in zip(PRIMITIVES, calls) if not count]
    assert (driver.variable("pinned_blocks").value, driver.variable("contexts_pushed").value) == (
        1,
        0,
    )


@on_the_stand_in
@pytest.mark.ranks(2)
def test_the_doctors_message_takes_the_direct_path(driver, monkeypatch):
    monkeypatch.setenv("MPIAD_REPLAY", "0")
    monkeypatch.setattr("mpiad.execute.choosing.repays", lambda *_: True)  # As on a GPU.
    copied = []
    for lends in (False, True):
        driver.lend(lends)
        driver.variable("bytes_to_host").value = 0
        checkup._check_gradients(comm)
        copied.append(driver.variable("bytes_to_host").value)
    assert copied[0] - copied[1] > 1 << 20


@on_the_stand_in
@pytest.mark.ranks(2)
@pytest.mark.sanitized
def test_an_error_of_the_driver_is_raised(driver):
    fails = driver.variable("copies_fail", ctypes.c_bool)
    fails.value = True
    with pytest.raises(
        mpiad.Error, match=rf"rank {rank}, test_cuda.py:\d+: CUDA reports: invalid argument"
    ):
        ops.barrier()
    fails.value = False
    assert driver.variable("contexts_pushed").value == 0


def test_lowering_for_cuda():
    traced, _ = compat.trace(tour, jnp.ones(5000))
    gradient, shapes = transform.Adjoint(
        traced, [True] + [False] * len(traced.consts), [True, True]
    ).joined()
    plain, _ = compat.trace(gradient, *shapes)
    both = jax.jit(
        lambda *args: [
            compat.run(program, *args) for program in (plain, transform.optimised(plain))
        ]
    )
    text = both.trace(*jax.tree.leaves(shapes)).lower(lowering_platforms=("cuda",)).as_text()
    assert not [
        primitive for primitive in PRIMITIVES if f"custom_call @mpiad_{primitive.name}(" not in text
    ]


@pytest.mark.parametrize(
    ("local_rank", "visible", "chosen", "taken", "shares"),
    [
        (2, ["4,5,6,7"] * 4, "all", "2", False),
        (3, ["0,1"] * 4, "all", "1", True),
        (2, ["0,1", "0,1", "2,3", "2,3"], "all", "0", False),
        (1, ["0", "1"], "all", "all", False),
        (0, ["0,1"], "all", "all", False),
        (1, ["0,1"] * 2, "0", "0", False),
        (1, ["-1", ""], "all", "all", False),
    ],
    ids=["one_each", "too_few", "by_socket", "by_the_batch_system", "alone", "by_the_user", "none"],
)
def test_each_rank_takes_a_gpu(local_rank, visible, chosen, taken, shares, monkeypatch):
    monkeypatch.setattr(devices.os, "environ", environment := {})
    lists = [
        environment.update(CUDA_VISIBLE_DEVICES=text) or devices.visible_gpus() for text in visible
    ]
    before = jax.config.read(compat.VISIBLE_GPUS)
    jax.config.update(compat.VISIBLE_GPUS, chosen)
    try:
        devices.take_gpu(local_rank, lists)
        assert jax.config.read(compat.VISIBLE_GPUS) == taken
    finally:
        jax.config.update(compat.VISIBLE_GPUS, before)
    assert (environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false") == shares


def test_only_the_user_lets_mpi_have_device_addresses(monkeypatch):
    monkeypatch.delenv("MPIAD_CUDA_MPI", raising=False)
    with monkeypatch.context() as patch:  # An MPI that says yes to any question.
        patch.setattr(ctypes, "CDLL", lambda path: mock.Mock(MPIX_Query_cuda_support=lambda: 1))
        assert not native.mpi_reaches_gpus()
    for setting in (False, True):
        monkeypatch.setenv("MPIAD_CUDA_MPI", str(int(setting)))
        assert native.mpi_reaches_gpus() is setting
    monkeypatch.setenv("MPIAD_CUDA_MPI", "yes")
    with pytest.raises(mpiad.Error, match=r"MPIAD_CUDA_MPI is 'yes'\. Set it to 0 or 1"):
        native.mpi_reaches_gpus()


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="JAX has a GPU")
def test_asking_for_a_missing_gpu(monkeypatch):
    monkeypatch.setenv("MPIAD_DEVICE", "gpu")
    with pytest.raises(mpiad.Error, match="MPIAD_DEVICE is gpu, but JAX finds none"):
        mpiad.grad(lambda x: (x * x).sum())(np.ones(3))


@on_a_gpu
@pytest.mark.ranks(2, 3)
def test_every_handler_on_a_gpu():
    assert_tour()


@on_a_gpu
@pytest.mark.ranks(3)
@pytest.mark.parametrize("jit", [False, True])
def test_a_recorded_program_on_a_gpu(jit, monkeypatch):
    def fn(x):
        for _ in range(3):
            x = np.sin(x) * comm.sendrecv(x, right, source=left)
        return score(x)

    monkeypatch.setenv("MPIAD_DEVICE", "gpu")
    assert devices.for_recordings().platform == "gpu"
    assert_gradient(fn, random(50_000), jit=jit)
