"""`--wrt` and `--of` for parts of variables, and for variables in functions."""

import json
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import launching
import numpy as np
import pytest
from support import comm, rank, size

from mpiad import cli

MAIN = """\
import argparse
import numpy as np
from mpi4py import MPI

def solve(kappa, u):
    cost = kappa**2 * np.sum(u**2)
    return cost

def main():
    "The model."
    comm = MPI.COMM_WORLD
    parser = argparse.ArgumentParser()
    parser.add_argument("--kappa", type=float, default=1)
    args = parser.parse_args()
    config = {"nu": 2.0, "cells": 2}
    u = np.full(config["cells"], comm.rank + 1.0)
    cost = comm.reduce(config["nu"] * solve(args.kappa, u))
    print(cost)
    return 0

if __name__ == "__main__":
    raise SystemExit(main())
"""
WORDS = ["--of", "cost", "--wrt", "args.kappa", "--wrt", 'config["nu"]', "--wrt", "u"]


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """Gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def command(name, source, *words):
        Path("model.py").write_text(textwrap.dedent(source))
        return cli.main([name, "model.py", *words]), *capfd.readouterr()

    return command


@pytest.fixture
def totals(command):
    def totals(source, words):
        status, output, errors = command("grad", source, "--json", "--check", *words.split())
        assert status == 0, errors
        gradients = json.loads(output)["gradients"]
        return {name: found.get("total", found.get("norm")) for name, found in gradients.items()}

    return totals


@pytest.mark.ranks(3)
def test_options_and_entries_in_main(command):
    status, output, _ = command("grad", MAIN, *WORDS, "--check", "-o", "g.npz", "--", "--kappa=3")
    assert status == 0
    if rank == 0:
        assert "passes the Taylor test" in output and "slope" not in output
        squares = 2 * sum(r**2 for r in range(1, size + 1))
        with np.load("g.npz") as saved:
            found = [saved[key] for key in ("cost", "args.kappa", 'config["nu"]')]
            np.testing.assert_allclose(found, np.array([18, 12, 9]) * squares)
            np.testing.assert_allclose(saved["u.rank2"], [108, 108])


@pytest.mark.ranks(2)
def test_the_printed_adjoint_of_main(command):
    assert command("adjoint", MAIN, *WORDS, "--replicated", "config[nu]", "-o", ".")[0] == 0
    path = comm.bcast(str(Path("model_adjoint.py").absolute()))
    value, (kappa, nu, u) = runpy.run_path(path)["value_and_grad"](3.0, 5.0, np.ones(2))
    # As from `mpiad grad`, a number's gradient is the sum over the ranks, replicated or not.
    np.testing.assert_allclose([value, kappa, nu, *u], [180, 120, 36, 90, 90])


def test_verify_and_explain_take_the_same_names(tmp_path):
    (tmp_path / "model.py").write_text(MAIN)
    for name in ("verify", "explain"):
        words = [sys.executable, "-m", "mpiad", name, "model.py", "-n", "2", *WORDS]
        done = subprocess.run(
            words, capture_output=True, text=True, cwd=tmp_path, env=launching.ENVIRONMENT
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert "adjoint" in done.stdout.lower()


RECORD = """\
from dataclasses import dataclass, field
import numpy as np
@dataclass(frozen=True)
class Config:
    kappa: float
    length: float = 3
    steps: int = 2
    dt: float = field(init=False)
    def __post_init__(self):
        object.__setattr__(self, "dt", 1 / self.kappa)
alias = config = Config(0.5)
J = alias.dt**alias.steps * config.length
"""


@pytest.mark.parametrize(
    ("source", "words", "expected"),
    [
        (RECORD, "--wrt config", {"config.kappa": -48, "config.length": 4}),
        (RECORD, "--wrt config.dt --wrt config.kappa", {"config.dt": 12, "config.kappa": -48}),
        ("p = {}\np['a b'] = 1\np['c'] = 2\nJ = p['c']**3\n", "--wrt p[c]", {"p[c]": 12}),
        ("p = [(1.0, 2.0)]\nJ = p[0][0] * p[0][1]**2\n", "--wrt p[0][-1]", {"p[0][-1]": 4}),
        (
            "import numpy\nw = numpy.array([[1.0, 2.0]])\nJ = (w**3).sum()\n",
            "--wrt w[0,1]",
            {"w[0,1]": 12},
        ),
        (
            "class S:\n    c = 2.0\n    def __init__(self):\n        self.k = 3.0\n"
            "s = S()\nJ = s.k**2 * s.c\n",
            "--wrt self.k --wrt s.c",
            {"self.k": 12, "s.c": 9},
        ),
        ("class C:\n    k = 3.0\nJ = C.k * C().k\n", "--wrt C.k", {"C.k": 6}),
        ("def main(k=3.0):\n    J = k * k\nmain()\n", "--wrt k", {"k": 6}),
        ("k = 3.0\ndef main():\n    x = k\n    J = x * k\nmain()\n", "--wrt k@3", {"k": 3}),
        (
            "def setup():\n    global k\n    k = 3.0\ndef run():\n    J = (lambda: k * k)()\n"
            "setup(); run()\n",
            "--wrt k",
            {"k": 6},
        ),
    ],
)
def test_what_a_name_means(totals, source, words, expected):
    assert totals(source, f"--of J {words}") == pytest.approx(expected)


def test_integers_that_stay_fixed_are_named(command):
    status, _, errors = command("grad", MAIN, "--of", "cost", "--wrt", "config")
    assert status == 0 and "integers stay fixed: config['cells']." in errors


TWO = "def f():\n    a = 1.0\n    J = a\ndef g():\n    a = 2.0\n    J = a * a\nf(); g()\n"


def test_a_line_chooses_among_functions(totals):
    assert totals(TWO, "--of J@4 --wrt a@5") == {"a": 4}


@pytest.mark.parametrize(
    ("source", "words", "said"),
    [
        (TWO, "--of J --wrt a@2", "--of J@4     def g():"),
        (TWO, "--of J@1 --wrt a", "--wrt a@5     a = 2.0"),
        (TWO, "--of J@1 --wrt a@7", "a is a local variable of f"),
        (TWO + "g()\n", "--of J@4 --wrt a@2", "g runs 2 times"),
        (TWO + "g()\n", "--of J@1 --wrt a@5", "runs more than once"),
        (MAIN, "--of cost --wrt nu", "Did you mean \"config['nu']\"?"),
        (MAIN, "--of cost --wrt args.kapa", "Did you mean args.kappa?"),
        (MAIN, "--of cost --wrt config[mu]", "Did you mean config['nu']"),
        (MAIN, "--of cost --wrt config --wrt config[nu]", "Give one or the other"),
        (MAIN, "--of cost --wrt config --replicated config[cells]", "has no floats there"),
        (MAIN, "--of cost --wrt u[1:]", "a variable or a part of one"),
        (MAIN, "--of cost --wrt u[5]", "with no u[5]"),
        (MAIN, "--of args.kappa --wrt u", "add a line that gives it a name"),
        ("p = {'a': 1.0}\np['a'] = 2.0\nJ = p['a']\n", "--of J --wrt p[a]", "--wrt 'p[a]@2'"),
    ],
)
def test_a_wrong_name_says_what_to_write(command, source, words, said):
    status, _, errors = command("grad", source, *words.split())
    assert status == 2 and said in errors


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("a = 0.0\nJ = 3 * a if a != 0 else 0.0\nprint(J)", "only at these very arguments"),
        (
            "a = 8.0\nlow, high = 0.0, 4.0\nwhile high - low > 0.3:\n    x = (low + high) / 2.1\n"
            "    low, high = (x, high) if x**3 < a else (low, x)\nJ = low + 0 * a\nprint(J)",
            "as in a bisection",
        ),
    ],
)
def test_a_result_that_main_only_prints_is_checked_like_any_other(command, body, said):
    source = f"def main():\n{textwrap.indent(body, '    ')}\nmain()\n"
    status, _, errors = command("grad", source, "--of", "J", "--wrt", "a")
    assert status == 1 and said in errors


def test_logging_shows_no_search_for_a_tpu(tmp_path):
    script = (
        "import logging\nlogging.basicConfig(level='INFO')\nlogging.info('hi')\na = 2.0\nJ = a\n"
    )
    (tmp_path / "model.py").write_text(script)
    words = [sys.executable, "-m", "mpiad", "grad", "model.py", "--of", "J", "--wrt", "a"]
    environment = {k: v for k, v in launching.ENVIRONMENT.items() if k != "JAX_PLATFORMS"}
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.stderr == "INFO:root:hi\n"
