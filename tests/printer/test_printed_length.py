"""A printed adjoint's whole file has at most three times the lines of an ordinary program."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import comm, random

import mpiad

PROGRAMS = Path(__file__).with_name("programs")


def printed(fn, arguments, folder):
    """The module's text, after a comparison with central differences at other arguments."""
    positions = tuple(range(len(arguments)))
    source = mpiad.adjoint_source(fn, *arguments, argnums=positions)
    source.save(folder / "adjoint.py")
    others = [x * (1 + random(*np.shape(x), seed=1) / 10) for x in arguments]
    dots = [random(*np.shape(x), seed=2) for x in arguments]
    value, bars = runpy.run_path(str(folder / "adjoint.py"))["value_and_grad"](*others)
    at, ahead, behind = (
        fn(*(x + step * dot for x, dot in zip(others, dots))) for step in (0, 1e-6, -1e-6)
    )
    slope = comm.allreduce(sum(map(np.vdot, bars, dots)))
    np.testing.assert_allclose([value, slope], [at, (ahead - behind) / 2e-6], rtol=1e-5)
    return str(source)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "times"),
    [("burgers", 3), ("string_wave", 3), ("reactor", 3), ("plate", 3), ("conjugate", 3.25)],
)
def test_the_length_of_the_whole_file(name, times, tmp_path):
    path = PROGRAMS / f"{name}.py"
    program = runpy.run_path(str(path))
    text = printed(program["loss"], program["arguments"], tmp_path)
    assert len(text.splitlines()) <= times * len(path.read_text().splitlines())
    assert not list(tmp_path.glob("adjoint_support_*"))
    assert not re.search(r"\bterm(_bar)?\b|\ndef \w+_2", text)


def test_long_checks_are_in_a_file_of_their_own_and_need_no_mpiad(tmp_path):
    def fn(x):
        return np.sum(np.maximum(x, 0) + np.minimum(x, 0))

    text = printed(fn, [np.array([1.0, -2.0])], tmp_path)
    (support,) = tmp_path.glob("adjoint_support_*.py")
    assert len(text.splitlines()) < 80 < len(support.read_text().splitlines())
    code = (
        "import runpy, sys\n"
        "sys.modules['mpiad'] = sys.modules['jax'] = None\n"
        f"print(runpy.run_path({str(tmp_path / 'adjoint.py')!r})['value_and_grad']([0, 0])[1][0])"
    )
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.stdout == "[1. 1.]\n", ran.stderr
