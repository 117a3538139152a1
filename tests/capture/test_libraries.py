"""Library code that is recorded through its source, arrays of other classes, numba, and
`mpiad.register`.
"""

import argparse
import collections
import ctypes
import ctypes.util
import hashlib
import heapq
import itertools
import math
import operator
import random as python_random

import jax.numpy as jnp
import numba
import numpy as np
import pytest
import scipy
from cases import Cases
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, right, score

import mpiad

PARTICLE = np.dtype([("id", int), ("position", float, 2), ("mass", float)])


class Field(np.ndarray):
    def energy(self):
        return (self * self).sum()


class Vector(list):
    def __array__(self, dtype=None, copy=None):
        return np.array(list(self))


# Stands in for the library's class, whose code is not instrumented.
tqdm = type(
    "tqdm",
    (itertools.chain,),
    {"__module__": "tqdm", "__new__": eval("lambda cls, iterable: iter(iterable)")},
)


def matrices(a, v):
    m = np.matrix(a)
    m[:, 0] = m * m[1].T
    m *= 2 * m.I + m
    return [m**2, m @ v, v * m, m.sum(0), np.mean(m, 1), m[[0, 2], 1], m[0, 1], m.A1]


def particles(a, v):
    found = np.zeros(3, PARTICLE)
    found["id"], found["position"], found["mass"] = [-1, 7, 3], a[:, :2], v
    found[0]["mass"] *= found[1]["position"][0]
    return found


def records(a, v):
    found = particles(a, v)
    found[:2] = found[[2, 0]]
    found = np.concatenate([found.copy(), found[found["id"] < 0]])
    found["mass"][3] += 1
    found.sort(order="mass")
    return [found["position"], [particle["mass"] for particle in found]]


def containers(a, v):
    counter, options, boxes = (
        collections.Counter(x=v[0]),
        argparse.Namespace(a=a),
        np.empty(2, object),
    )
    counter.update(x=v[1])
    boxes[0] = a * 2
    return [
        counter.total(),
        options.a,
        boxes[0],
        heapq.nsmallest(2, v),
        operator.itemgetter(2, 0)(v),
    ]


@numba.njit
def kernel(x, out):
    for i in numba.prange(len(x)):
        out[i] += math.sin(x[i]) * x[i - 1]
    return out


@numba.vectorize(["f8(f8, f8)"])
def product(x, y):
    return x * y


CASES = Cases(
    {
        "matrices": matrices,
        "records": records,
        "containers": containers,
        "subclasses": lambda a, v: [(a.view(Field) + v).energy(), np.sin(Vector(v))],
        "iterators": lambda a, v: [
            *itertools.accumulate(v),
            next(a.T.flat),
            *itertools.starmap(math.hypot, a[:, :2]),
            *(key for key, _ in itertools.groupby(-v, abs)),
        ],
        "filled_from_arrays": lambda a, v: [
            *sorted(frozenset().symmetric_difference(v)),
            *collections.defaultdict(float, a[:, :2]).values(),
            collections.defaultdict(a.sum).default_factory(),
        ],
        "digests": lambda a, v: hashlib.sha1(v).hexdigest() and v,
        "progress_bars": lambda a, v: [*tqdm(iterable=v)],
        "ranges": lambda a, v: [np.mgrid[: v[0] : 3j, v[1] : 3 : 2j], np.r_[v[0] : v[1] : 3j]],
        "polynomials": lambda a, v: [
            np.poly1d(v).deriv()(a),
            np.polynomial.Chebyshev(v, [0, 3])(a),
        ],
        "random": lambda a, v: python_random.Random(0).gauss(v[0], v[1]),
        "interpolation": lambda a, v: scipy.interpolate.CubicSpline(range(9), a.ravel())(v),
        "numba": lambda a, v: [kernel(v, a[0]), product(a[1], v)],
    }
)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", list(CASES))
def test_expression(name):
    CASES.check(name)


def test_an_ode_solver_its_event_and_a_loss_inside_one():
    def fn(rate, events):
        solution = scipy.integrate.solve_ivp(
            lambda t, y: -rate * y, (0, 0.1), [1.0], "RK23", first_step=0.1, events=events
        )
        return solution.t_events[0][0] if events else solution.y[0, -1]

    def stepped(rate):
        solver = scipy.integrate.LSODA(lambda t, y: -rate * y, 0, [1.0], 0.1)
        solver.step()  # <-
        return solver.y[0]

    np.testing.assert_allclose(mpiad.grad(fn)(0.5, None), -0.1 * np.exp(-0.05), rtol=1e-4)
    slope = mpiad.grad(fn)(0.5, lambda t, y: y[0] - 0.98)
    np.testing.assert_allclose(slope, np.log(0.98) / 0.25, rtol=1e-3)
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(stepped)}.*step"):
        mpiad.grad(stepped)(0.5)


@pytest.mark.ranks(3)
def test_records_in_messages():
    def fn(a, v):
        pickled, raw = comm.sendrecv(particles(a, v)[1:], right, source=left), np.zeros(2, PARTICLE)
        comm.Sendrecv([pickled, MPI.BYTE], right, 0, [raw, MPI.BYTE], left)
        return score(raw["position"], raw["mass"] * raw["id"])

    assert_gradient(fn, random(3, 3), random(3))


@pytest.fixture
def libm(monkeypatch):
    monkeypatch.setattr("mpiad.capture.dispatch.registry.RULES", {})
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    library.cbrt.restype, library.cbrt.argtypes = ctypes.c_double, [ctypes.c_double]
    return library


def test_a_jax_version_gives_the_derivative(libm):
    mpiad.register(libm.cbrt, jnp.cbrt)
    np.testing.assert_allclose(mpiad.grad(lambda x: libm.cbrt(x))(8.0), 1 / 12)


@pytest.mark.parametrize(
    ("jax_version", "text"),
    [(jnp.sqrt, "gives 2.82"), (np.cbrt, "raised"), (lambda x: [x, x], "shapes")],
)
def test_a_jax_version_that_differs_is_refused(libm, jax_version, text):
    def fn(x):
        return libm.cbrt(x)  # <-

    mpiad.register(libm.cbrt, jax_version)
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*{text}"):
        mpiad.grad(fn)(8.0)


def test_a_function_that_only_reads(libm):
    look, clear = eval("lambda x: None"), eval("lambda x: x.fill(0)")

    def fn(x, function):
        function(x)
        return x @ x

    with pytest.raises(mpiad.LostDerivative, match="reads_only"):
        mpiad.grad(fn)(np.ones(2), look)
    mpiad.register(look, reads_only=True)
    np.testing.assert_array_equal(mpiad.grad(fn)(np.ones(2), look), [2, 2])
    mpiad.register(clear, reads_only=True)
    with pytest.raises(mpiad.LostDerivative, match="has written to it"):
        mpiad.grad(lambda x: clear(x) or x.sum())(np.ones(2))


@pytest.mark.parametrize(
    ("args", "options", "text"),
    [
        ((2.0, jnp.sin), {}, "Do not call it"),
        ((abs,), {}, "Write either"),
        ((abs, jnp.abs), {"reads_only": True}, "Write either"),
        ((abs, 1.0), {}, "written with JAX"),
        ((MPI.Comm.Send,), {"reads_only": True}, "rules are fixed"),
    ],
)
def test_misuse_of_register(args, options, text):
    with pytest.raises(mpiad.Error, match=text):
        mpiad.register(*args, **options)
