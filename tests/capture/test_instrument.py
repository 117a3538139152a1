"""Instrumented source keeps its positions and its meaning."""

import ast
import fractions
import importlib.util
import inspect
import statistics
import textwrap

import numpy as np
import pytest

import mpiad
from mpiad.capture.instrument import sources
from mpiad.capture.instrument.rewriting import HOOKS, instrument


def statement_positions(tree):
    return {(node.lineno, node.col_offset) for node in ast.walk(tree) if isinstance(node, ast.stmt)}


def loaded(path, content):
    path.write_bytes(content)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    "module", [fractions, textwrap, sources], ids=lambda module: module.__name__
)
def test_every_statement_stays_in_its_place(module):
    source = inspect.getsource(module)
    changed = instrument(ast.parse(source), lambda line, variable: line)
    assert HOOKS in ast.unparse(changed)
    assert statement_positions(changed) == statement_positions(ast.parse(source))


def test_a_module_of_the_standard_library_computes_the_same_while_it_is_recorded(tmp_path):
    """A copy of it counts as the user's own code."""
    own = loaded(tmp_path / "own_statistics.py", inspect.getsource(statistics).encode())

    def fn(x, module):
        data = x.tolist()
        line, normal = module.linear_regression(range(5), data), module.NormalDist(*data[:2])
        return np.array(
            [
                *module.quantiles(data),
                module.median(data),
                *line,
                normal.cdf(2),
                normal.pdf(data[2]),
            ]
        )

    x, direction, h = np.array([1.5, 2.25, 7.0, 3.5, 2.75]), np.sin(np.arange(5.0) + 1), 1e-6
    value, slope = mpiad.jvp(lambda x: fn(x, own), (x,), (direction,))
    ahead, behind = (fn(x + step * direction, statistics) for step in (h, -h))
    np.testing.assert_array_equal(value, fn(x, statistics))
    np.testing.assert_allclose(slope, (ahead - behind) / (2 * h), rtol=1e-6)


def test_source_as_editors_and_generators_write_it(tmp_path):
    terms = "".join(f" {'+-'[n % 3 == 0]} order({n}) * x * x" for n in range(1, 2001))
    contents = [
        b"def f(x):\n\x0c    for _ in range(1):\n        x = x * x\n\x0c\n    return x\n",
        b"def f(x):\r    return (x *\r        x)",
        "def f(x):\n    '''\u2028 \x85 \x1c'''\n    return x * x\n".encode(),
        b"def f(x):\n    return " + b"(0 + 1 * " * 150 + b"x * x" + b")" * 150,
        b"seen = [0]\ndef order(n):\n    assert seen[-1] == n - 1\n    seen.append(n)\n   "
        b" return 1\n" + f"def f(x):\n    return (0{terms}) / {2000 - 2 * 666}\n".encode(),
    ]
    (folder := tmp_path / "my solvers é").mkdir()
    modules = [
        loaded(folder / f"solver_{number}.py", content) for number, content in enumerate(contents)
    ]
    gradient = mpiad.grad(lambda x: sum(module.f(v) for module, v in zip(modules, x)))(
        x := np.arange(1.0, 6)
    )
    np.testing.assert_allclose(gradient, 2 * x)
