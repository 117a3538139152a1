"""Python as people write it."""

import ast
import contextlib
import copy
import functools
import importlib.util
import itertools
import linecache
import logging
import operator
import sys
import traceback
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from matplotlib.figure import Figure
from mpi4py import MPI
from support import assert_gradient, random, weighted

import mpiad
from mpiad.capture import Recorder

WORK = np.zeros(4)
RATE = 0.0


@dataclass
class Field:
    values: np.ndarray

    def __add__(self, other):
        return Field(self.values + other.values)

    def __rmul__(self, factor):
        return Field(factor * self.values)

    def __float__(self):
        return float(self.values[0])

    @property
    def energy(self):
        return self.values @ self.values


class Damped(Field):
    def __init__(self, values):
        super().__init__(values / 2)
        self.__calls = 0.0

    def __call__(self, x):
        self.__calls += x
        return self.__calls


class Pair(NamedTuple):
    first: float
    second: float


def classes(x):
    damped = Damped(x)
    field = x[0] * damped + Field(x)
    field.values *= damped(x[1]) + damped(x[2])
    return copy.deepcopy(field).energy + float(field) + Pair(*x[:2])._replace(first=x[3]).first


def module_state(x):
    global RATE
    RATE = x[0]
    np.multiply(x, RATE, out=WORK)
    return weighted(WORK)


def closures_and_generators(x):
    total = 0.0

    def doubled():
        nonlocal total
        for value in x:
            total += value
            yield 2 * value
        yield from x

    return weighted(np.array([v * v for v in doubled() if v > 0.6]), total)


def unpacking(x):
    (a, b), (c, *rest) = x.reshape(2, 2)
    whole = e, *_, f = x
    items = [*x]
    items += x.flat
    items[1:2] = x
    for i, (g, h) in enumerate(x.reshape(2, 2)):
        items.append(i * g / h)
    rest += x
    return weighted(np.array([a, b, c, *rest, e, f, *items]), whole)


def iterators(x):
    products = [a * b for a, b in zip(reversed(x), itertools.chain(x[1:], x))]
    folded = functools.reduce(operator.mul, map(np.sin, sorted(x)), x)
    return weighted(np.array([*products, deque(x)[-1], next(iter(x)), *map(float, x)]), folded)


def a_loop_that_writes_ahead(x):
    y = np.ones(4)
    for i, value in enumerate(y):
        y[(i + 1) % 4] = value * x[i]
    return weighted(y)


def branches(x):
    y = x[0] if 0 < x[1] < 2 * x[2] + 1 else x[3]
    while y < 5 and x[0]:
        y *= 1 + x[1]
    return (not x[2]) or y * int(10 * x[3])


def readers(x):
    print(x, f"{x[0]:.3f} {x[1] + 1 = }", "%.2f" % x[2], len(x), np.shape(x))  # noqa: RUF100, UP031
    np.testing.assert_allclose(x, x)
    return weighted(x) if isinstance(x, np.ndarray) and np.isfinite(x).all() else None


def passive_arrays_that_change(x):
    rng, noise = np.random.default_rng(0), np.empty(4)
    for _ in range(6):
        rng.random(out=noise)
        x = x + noise * np.cos(x)
    return weighted(x)


class Solver:
    def __init__(self, u):
        self.u = u

    def __iter__(self):
        return self.u.flat

    @contextlib.contextmanager
    def timed(self):
        yield self.u[:2]

    @functools.cache  # noqa: B019, RUF100
    def weights(self):
        return np.arange(4)

    @np.errstate(all="ignore")
    def step(self):
        with self.timed() as (a, b):
            self.u *= a / b + self.weights()


def decorators_and_protocols(x):
    solver = Solver(x)
    solver.step()
    table = dict(x.reshape(2, 2))
    return weighted(np.array([*solver, *table.values(), *(v * i for (i,), v in np.ndenumerate(x))]))


class Mask(NamedTuple):
    weight: float

    def __or__(self, other):
        return Mask(self.weight * other)


def patterns_and_bits(x):
    total = np.array([None, "2.5"], float)
    total[0] = (Mask(x[0]) | x[1]).weight
    total[1] *= x[(x > 0.7) & ~(x > 1.4)].sum() * (1 << 2 | 1)
    for item in complex(x[0], x[1]), [x[2], {"rate": x[3]}], Pair(x[1], 3.0), 2:
        match item:
            case complex(real=a, imag=b) | [float(a), {"rate": b}] if a > 0:
                total += a * b**2
            case Pair(first, 3.0):
                total *= first
            case other:
                total *= other
    return weighted(total)


PROGRAMS = [
    classes,
    module_state,
    closures_and_generators,
    unpacking,
    iterators,
    a_loop_that_writes_ahead,
    branches,
]


@pytest.mark.parametrize(
    "fn",
    [*PROGRAMS, decorators_and_protocols, patterns_and_bits, readers, passive_arrays_that_change],
    ids=lambda fn: fn.__name__,
)
def test_gradient(fn):
    assert_gradient(fn, random(4))


def test_partials_methods_and_callable_objects():
    assert mpiad.grad(functools.partial(pow, 2.0))(0.0) == np.log(2)
    assert mpiad.grad(Damped(np.ones(1)))(1.0) == 1
    assert mpiad.grad(Damped(np.ones(1)).__call__)(1.0) == 1


def test_numbers_that_come_out_of_arrays_stay_on_one_flat_tape():
    def fn(x):
        rows = [[value * x.item(i), sum(x[:i]), max(x[i:].tolist())] for i, value in enumerate(x)]
        return np.array(rows).sum()

    def entries(count):
        recorder = Recorder(in_blocks=True)
        recorder.run(fn, [recorder.seed(random(count))], {})
        return recorder._session.tape.position()

    x = np.arange(1.0, 31)
    np.testing.assert_allclose(mpiad.grad(fn)(x), 2 * x + (30 - x) + 30 * (x == 30))
    assert entries(30) == entries(10)


def test_mpi_outlives_a_function_that_finalizes_it():
    def fn(x, finalize=MPI.Finalize):
        MPI.Finalize()
        finalize()
        return x * x

    assert mpiad.grad(fn)(3.0) == 6
    assert not MPI.Is_finalized()


def test_a_function_from_a_notebook_cell(monkeypatch):
    cell, name, namespace = (
        "import math\ndef fn(x):\n    return math.sin(x)\n",
        "<ipython-input-1>",
        {},
    )
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    assert mpiad.grad(namespace["fn"])(0.0) == 1


def test_plots_and_logging_change_nothing(caplog):
    def fn(x):
        figure = Figure()
        figure.add_subplot(title=f"{x[0]:.2f}").plot(x, x**2)
        logging.getLogger().warning("%s %g", x, x[1])
        return x[0] * x[1]

    np.testing.assert_array_equal(mpiad.grad(fn)(np.array([2.0, 3.0])), [3, 2])
    assert caplog.messages == ["[2. 3.] 3"]


def test_code_is_put_back_and_closures_made_meanwhile_still_work():
    def fn(x):
        return x, lambda y: [2 * v for v in y[:2]]

    before = classes.__code__
    _, closure = mpiad.grad(fn, has_aux=True)(1.0)
    assert classes.__code__ is before
    assert closure(np.ones(3)) == [2, 2]


def test_a_traceback_has_the_users_lines_and_nothing_of_the_recorder():
    def fn(x):
        return np.sum(
            x
            + np.ones(3)
        )  # fmt: skip

    with pytest.raises(ValueError, match="broadcast") as caught:
        mpiad.grad(fn)(np.ones(2))
    frames = traceback.extract_tb(caught.tb)
    assert (frames[-1].name, frames[-1].line) == ("fn", "x")
    assert not any("mpiad/capture" in frame.filename for frame in frames)


@pytest.fixture
def make_module(tmp_path, monkeypatch):
    def make(text):
        (tmp_path / "solver_module.py").write_bytes(text)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield make
    sys.modules.pop("solver_module", None)


@pytest.mark.parametrize(
    "text",
    [
        b"def f(x):\n    return-x*-x",
        b"\xef\xbb\xbfdef f(x):\r\n\treturn (x *  # a remark\r\n\t\tx)\r\n",
        "# coding: latin-1\ndef f(é):\n    é *= \\\n  é; return é\n".encode("latin-1"),
        b"def f(x):\n    return " + b" + ".join([b"x * x / 150"] * 150),
    ],
    ids=["tight", "bom_crlf_tabs", "latin_1", "long_formula"],
)
def test_a_module_that_is_imported_late(make_module, text):
    def fn(x):
        import solver_module

        return solver_module.f(x)

    make_module(text)
    np.testing.assert_allclose(mpiad.grad(fn)(3.0), 6)


def imported():
    import solver_module

    return solver_module


def executed():
    spec = importlib.util.find_spec("solver_module")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    "load",
    [imported, executed, lambda: importlib.reload(imported())],
    ids=["import", "exec", "reload"],
)
def test_a_module_that_reads_active_data_as_it_loads(make_module, load):
    def fn(x):
        WORK[0] = x
        return (module := load()).square, module

    make_module(
        b"import test_python\nsquare = test_python.WORK[0] ** 2\ndef f(): return 1 + square\n"
    )
    gradient, module = mpiad.grad(fn, has_aux=True)(3.0)
    assert gradient == 6
    assert "__mpiad__" not in module.f.__code__.co_names


def test_source_in_a_string_that_imports_active_data():
    def fn(x):
        WORK[0] = x
        exec("import test_python\nsquares = [test_python.WORK[0] ** 2 for _ in 'a']", scope := {})
        return scope["squares"][0]

    with pytest.raises(mpiad.LostDerivative, match="exec"):
        mpiad.grad(fn)(3.0)


def test_source_that_changed_after_its_import_is_not_used(make_module):
    make_module(b"def f(x):\n    return 2 * x\n")
    import solver_module

    make_module(b"def f(x):\n    return 33 * x\n")
    with pytest.raises(mpiad.Error, match="changed since it was loaded"):
        mpiad.grad(solver_module.f)(1.0)


def test_only_a_temporary_is_reused_for_a_result():
    def fn(x):
        named, items, fixed = 2 * x, [x + 1], np.ones(x.shape)
        chained = (named * x - items[0] / named + (fixed + 1) * x) / 3 + x[::-1] * 2 - fixed * x
        return weighted(
            chained, named, items[0], fixed * x, (x + x) * np.ones((2, 1)), (x + 1) * 1j
        )

    assert_gradient(fn, random(40_000))
