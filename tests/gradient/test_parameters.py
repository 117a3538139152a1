"""Parameters as people hold them: records, fixed entries among the floats, and optax's arrays."""

import argparse
import dataclasses
import functools
import math
import runpy
from dataclasses import InitVar, dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI
from support import comm, rank, size

import mpiad
from mpiad import ops

SCALE = 1.0


@dataclass
class Plain:
    kappa: float
    steps: int
    scheme: str
    u: np.ndarray

    def scaled(self):
        return SCALE * self.kappa


@dataclass(frozen=True, slots=True)
class Checked:
    kappa: float
    steps: int
    scheme: str
    u: np.ndarray

    def __post_init__(self):
        assert self.kappa > 0 and self.steps > 0


class Named(NamedTuple):
    kappa: float
    steps: int
    scheme: str
    u: np.ndarray


KINDS = [Plain, Checked, Named, SimpleNamespace, argparse.Namespace]


def make(kind, kappa=0.5, steps=3, scheme="upwind"):
    return kind(kappa=kappa, steps=steps, scheme=scheme, u=np.array([1.0, 2.0]) + rank)


def loss(p):
    sign = -1 if p.scheme == "upwind" else 1
    return comm.allreduce(sign * p.kappa**p.steps * (p.u @ p.u))


def squares():
    return sum((1.0 + r) ** 2 + (2.0 + r) ** 2 for r in range(size))


@pytest.mark.ranks(3)
def test_the_gradient_of_a_record_is_one_of_its_kind():
    for kind in KINDS:
        p = make(kind)
        value, found = mpiad.value_and_grad(loss, replicated="kappa")(p)
        assert type(found) is kind and found.steps is None and found.scheme is None
        np.testing.assert_allclose([value, found.kappa], np.array([-0.125, -0.75]) * squares())
        np.testing.assert_allclose(found.u, -0.25 * p.u)


@pytest.mark.ranks(3)
def test_every_derivative_takes_a_record(tmp_path):
    p, total = make(Checked), squares()
    _, pullback = mpiad.vjp(loss, p, replicated=[(0, "kappa")])
    assert np.isclose(pullback(1.0 / size)[0].kappa, -0.75 * total)
    along = {"kappa": 1.0, "u": np.zeros(2)}
    assert np.isclose(mpiad.jvp(loss, (p,), (along,))[1], -0.75 * total)
    along = dataclasses.replace(p, kappa=1.0, u=np.zeros(2))
    (product,) = mpiad.hvp(loss, (p,), (along,), replicated="kappa")
    np.testing.assert_allclose([product.kappa, *product.u], [-3 * total, *(-1.5 * p.u)])
    assert "passes" in str(mpiad.check(loss, p, replicated="kappa"))
    with pytest.raises(mpiad.Error, match=r"for each of Argument 0\.kappa, Argument 0\.u"):
        mpiad.jvp(loss, (p,), ({"kappa": 1.0},))


@pytest.mark.ranks(3)
def test_a_printed_adjoint_takes_a_record_and_checks_what_is_fixed(tmp_path):
    def kinked(held):
        return loss(held["p"]) + comm.allreduce(np.abs(held["p"].u[held["at"]]).sum())

    def holding(*args):
        return {"p": make(*args), "at": np.array([1]), "log": print}

    for kind in (Checked, Named, SimpleNamespace):
        source = mpiad.adjoint_source(kinked, holding(kind), replicated=[(0, "p", "kappa")])
        source.save(path := tmp_path / f"{rank}.py")
        printed = runpy.run_path(str(path))["value_and_grad"]
        _, found = printed(holding(kind, 2.0))
        assert type(found["p"]) is kind and found["p"].steps is found["at"] is None
        assert np.isclose(found["p"].kappa, -12 * squares())
        np.testing.assert_allclose(found["p"].u, -16 * make(kind).u + [0, 1])
        with pytest.raises(ValueError, match="another value"):
            printed(holding(kind, 2.0, 4))


def test_a_replay_notices_what_is_fixed(monkeypatch):
    gradient = mpiad.grad(loss)
    for kappa, steps, scheme, sign in [
        (0.5, 3, "upwind", -1),
        (2.0, 3, "upwind", -1),
        (2.0, 2, "upwind", -1),
        (2.0, 2, "central", 1),
    ]:
        found = gradient(make(Plain, kappa, steps, scheme))
        assert np.isclose(found.kappa, sign * 5 * steps * kappa ** (steps - 1))
    assert mpiad.stats(gradient).recorded == 3

    gradient, p = (
        mpiad.grad(lambda p: p["w"][p["at"]].sum()),
        {"w": np.ones(2), "at": np.array([0])},
    )
    assert list(gradient(p)["w"]) == [1, 0]
    p["at"][0] = 1
    assert list(gradient(p)["w"]) == [0, 1]

    gradient = mpiad.grad(lambda p: p.scaled())
    assert gradient(make(Plain)).kappa == 1
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    assert gradient(make(Plain)).kappa == 4


def test_dicts_and_lists_keep_their_order_and_their_other_entries():
    def first(p):
        z, *_ = p.values()
        assert p["rest"][1:] == [2, None, True, "a"]
        return z * p["rest"][0] + p[3].w

    found = mpiad.grad(first)(
        {"z": 2.0, "rest": [3.0, 2, None, True, "a"], 3: SimpleNamespace(w=1.0)}
    )
    assert found == {"z": 3, "rest": [2, None, None, None, None], 3: SimpleNamespace(w=1)}
    assert list(found) == ["z", "rest", 3]


@dataclass(frozen=True)
class Derived:
    kappa: float
    length: float = 2
    dt: float = field(init=False)
    area: float = 0.0

    def __post_init__(self):
        object.__setattr__(self, "dt", 1 / self.kappa)
        object.__setattr__(self, "area", self.length**2)

    @functools.cached_property
    def twice(self):
        return 2 * self.kappa


@dataclass
class Solver:
    physics: Derived
    time: float = field(init=False)

    def __post_init__(self):
        self.time = 0.0
        self.matrix = self.physics.dt * scipy.sparse.eye_array(2, format="csr")
        self.flux = lambda: self.physics.twice


def advanced(solver):
    p = solver.physics
    return (solver.matrix @ np.ones(2))[0] * p.area + solver.flux() + solver.time * p.kappa


def test_what_post_init_computes_moves_with_the_fields():
    gradient = mpiad.grad(advanced)
    for kappa, time in [(0.5, 0.0), (4.0, 0.0), (4.0, 3.0)]:
        solver = Solver(Derived(kappa))
        solver.time = time
        advanced(solver)
        found = gradient(solver)
        assert found.physics.dt is found.physics.area is found.matrix is None
        assert found.time == (kappa if time else None)
        assert np.isclose(found.physics.kappa, -4 / kappa**2 + 2 + time)
        assert np.isclose(found.physics.length, 4 / kappa)
    assert "passes" in str(mpiad.check(advanced, solver))
    traced = mpiad.grad(lambda p: jnp.square(p.dt))(Derived(jnp.array(0.5)))
    assert np.isclose(traced.kappa, -16)


def test_a_post_init_that_cannot_run_again_leaves_the_attributes_as_variables():
    @dataclass
    class Angle:
        degrees: float

        def __post_init__(self):
            self.degrees = math.radians(self.degrees)
            self.double = 2 * self.degrees

    @dataclass
    class Scaled:
        degrees: float
        factor: InitVar[float] = 2.0

        def __post_init__(self, factor):
            self.double = factor * self.degrees

    for p in Angle(90.0), Angle(0.0), Scaled(1.5):
        value, found = mpiad.value_and_grad(lambda p: p.degrees * p.double)(p)
        assert (value, found.degrees, found.double) == (p.degrees * p.double, p.double, p.degrees)


def test_a_field_that_post_init_converts_still_moves_what_is_computed_from_it():
    @dataclass
    class Converting:
        w: np.ndarray

        def __post_init__(self):
            self.w = np.array(self.w, float)
            self.total = self.w.sum()

    assert list(mpiad.grad(lambda p: p.total * p.w[0])(Converting([1, 2])).w) == [4, 1]


def test_a_constant_record_has_no_derivative():
    assert mpiad.grad(lambda p: p.kappa * mpiad.constant(p).kappa)(make(Checked)).kappa == 0.5

    class Holder:
        def __init__(self, kappa):
            self.kappa = kappa

    assert mpiad.grad(lambda k: k * mpiad.constant(Holder(k)).kappa)(0.5) == 0.5


def test_what_cannot_be_a_parameter_is_named():
    circle = SimpleNamespace(w=1.0)
    circle.parent = circle
    for argument, said in [
        ({"n": 3}, r"Argument 0\['n'\] has dtype int64"),
        (object(), "Argument 0 is a object"),
        ({"w": 1.0, "m": np.ma.ones(2)}, r"Argument 0\['m'\] is a MaskedArray"),
        (circle, r"Argument 0\.parent leads back"),
    ]:
        with pytest.raises(mpiad.Error, match=said):
            mpiad.grad(lambda p: 1.0)(argument)
    with pytest.raises(mpiad.Error, match="'steps', but argument 0 has no array or float there"):
        mpiad.grad(loss, replicated="steps")(make(Plain))


def in_numpy(p, weights):
    u = np.zeros(2)
    u[:] = math.exp(p["k"]) * p["w"] * weights
    total = np.empty(2)
    comm.Allreduce(u, total)
    return total.sum()


@pytest.mark.ranks(3)
def test_a_numpy_function_takes_jax_arrays_on_any_rank():
    gradient = mpiad.grad(in_numpy, replicated="k")
    for arrays in np, jnp, (jnp if rank == 1 else np):
        p = {"k": arrays.array(0.0, np.float32), "w": arrays.ones(2, np.float32)}
        found = gradient(p, arrays.full(2, 1.0 + rank))
        assert isinstance(found["w"], jax.Array) == (arrays is jnp)
        np.testing.assert_allclose([found["k"], *found["w"]], [12, 1 + rank, 1 + rank])
    assert mpiad.stats(gradient).traced == 0
    _, pullback = mpiad.vjp(in_numpy, {"k": 0.0, "w": jnp.ones(2)}, np.ones(2))
    np.testing.assert_allclose(pullback(jnp.array(1.0))[0]["w"], size)


@pytest.mark.ranks(2)
def test_the_code_says_whether_jax_arrays_are_traced():
    held = jnp.ones(2)

    def helper(x):
        return jnp.sum(x * x)

    def counted(x):
        count = comm.allreduce(len(x))
        return helper(x) * count / 4

    for is_traced, fn in [
        (True, lambda x: (x * x).sum() * np.pi / np.pi),
        (True, lambda x: helper(x * np.ones(2))),
        (True, lambda x: np.sum(x * x * held)),
        (True, lambda x: np.sum(x.at[0].add(0) * x)),
        (True, lambda x: ops.allreduce(np.sum(x * x), MPI.SUM) / 2),
        (True, counted),
        (False, lambda x: np.linalg.norm(x) ** 2),
        (False, lambda x: comm.allreduce(x @ x) / 2),
    ]:
        gradient = mpiad.grad(fn, objective="sum", replicated=())
        np.testing.assert_allclose(gradient(jnp.array([1.0, 2.0])), [2, 4], 1e-6)
        assert mpiad.stats(gradient).traced == is_traced


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


class OwnNamespace(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


@pytest.mark.parametrize("kind", [ByAttribute, OwnNamespace])
def test_a_subclass_of_dict(kind):
    gradient = mpiad.grad(lambda p: p.k**p.n * p["inner"].c)
    for k in (2.0, 3.0):
        found = gradient(kind(k=k, n=2, inner=kind(c=5.0)))
        assert type(found) is kind and (found.k, found.n, found.inner.c) == (10 * k, None, k**2)
