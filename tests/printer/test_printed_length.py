"""A printed adjoint's whole file has at most three times the lines of an ordinary program."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from launching import ROOT
from support import comm, random

import mpiad
from mpiad import cli

PROGRAMS = Path(__file__).with_name("programs")


def printed(fn, arguments, folder, *data):
    """The module's text, after a comparison with central differences at other arguments."""
    positions = tuple(range(len(arguments)))
    source = mpiad.adjoint_source(fn, *arguments, *data, argnums=positions)
    source.save(folder / "adjoint.py")
    others = [x * (1 + random(*np.shape(x), seed=1) / 10) for x in arguments]
    dots = [random(*np.shape(x), seed=2) for x in arguments]
    value, bars = runpy.run_path(str(folder / "adjoint.py"))["value_and_grad"](*others, *data)
    at, ahead, behind = (
        fn(*(x + step * dot for x, dot in zip(others, dots)), *data) for step in (0, 1e-6, -1e-6)
    )
    slope = comm.allreduce(sum(map(np.vdot, bars, dots)))
    np.testing.assert_allclose([value, slope], [at, (ahead - behind) / 2e-6], rtol=1e-5)
    return str(source)


def assert_short(text, path):
    assert len(text.splitlines()) <= 3 * len(path.read_text().splitlines())
    assert not re.search(r"\bterm(_bar)?\b|\ndef \w+_2", text)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["burgers", "string_wave", "reactor", "plate", "conjugate"])
def test_the_length_of_the_whole_file(name, tmp_path):
    path = PROGRAMS / f"{name}.py"
    program = runpy.run_path(str(path))
    text = printed(program["loss"], program["arguments"], tmp_path)
    assert_short(text, path)
    assert not list(tmp_path.glob("adjoint_support_*"))


@pytest.mark.ranks(3)
def test_the_wave_example_which_starts_at_rest_and_takes_a_list(tmp_path):
    path = ROOT / "examples/wave/acoustics.py"
    program = runpy.run_path(str(path))
    strip = program["Strip"]()
    strip.shot.__globals__["STEPS"] = 12
    speed = 1 + random(*strip.x.shape) / 10
    observed = [strip.shot(1.1 * speed, source) for source in program["SOURCES"]]
    text = printed(strip.misfit, [speed], tmp_path, observed)
    assert_short(text, path)
    function = runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"]
    with pytest.raises(ValueError, match="observed has another structure"):
        function(speed, observed[comm.rank == 1 :])
    with pytest.raises(ValueError, match=r"On rank 2, observed\[3\] has shape"):
        function(speed, [*observed[:3], observed[3][comm.rank == 2 :]])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("path", "result", "variable", "given"),
    [
        (ROOT / "examples/cg/poisson.py", "compliance", "reaction", 2.0),
        (PROGRAMS / "advection.py", "J", "nu", 0.02),
    ],
    ids=["poisson", "advection"],
)
def test_scripts_whose_state_starts_passive(path, result, variable, given, tmp_path, monkeypatch):
    text = path.read_text().replace("else 24", "else 6").replace("MPI.Finalize()", "pass")
    script = comm.bcast(tmp_path) / path.name
    if comm.rank == 0:
        script.write_text(text)
    comm.Barrier()
    words = ["adjoint", str(script), "--of", result, "--wrt", variable, "-o", str(script.parent)]
    assert cli.main(words) == 0
    comm.Barrier()
    module = script.with_name(f"{path.stem}_adjoint.py")
    assert_short(module.read_text(), path)

    def plain(number):
        names = {}
        exec(text.replace(f"{variable} = {given}", f"{variable} = {number!r}"), names)
        return comm.bcast(names[result])

    monkeypatch.setattr(sys, "argv", [""])
    slope = (plain(given + 1e-6) - plain(given - 1e-6)) / 2e-6
    got = runpy.run_path(str(module))["value_and_grad"](given)
    np.testing.assert_allclose(got, [plain(given), slope], rtol=1e-5)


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
