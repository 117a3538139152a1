"""`mpiad doctor`."""

import os
import re
import subprocess
import sys

import jax
import launching
import pytest
from mpi4py import MPI

from mpiad import api, cli


def doctor(**environment):
    command = [sys.executable, "-m", "mpiad", "doctor"]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=180,
        env=launching.ENVIRONMENT | environment,
    )
    return done.returncode, done.stdout + done.stderr


def test_a_sound_installation_with_another_mpis_launcher_on_the_path(tmp_path):
    vendor, other = MPI.get_vendor()[0], tmp_path / "mpiexec"
    other.write_text(f"#!/bin/sh\necho {'HYDRA' if vendor == 'Open MPI' else 'Open MPI'}\n")
    other.chmod(0o755)
    status, output = doctor(PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert status == 0, output
    for line in (
        rf"MPI: +{vendor} \d.*libmpi",
        rf"Packages: .*jax {jax.__version__}",
        r"Launcher: +/.*mpiexec",
        rf"Warning: +{other}, the first on PATH, belongs to another MPI",
        r"Rank 1: .*recordings use",
        r"Gradient: +right on 2 ranks",
    ):
        assert re.search(f"(?m)^{line}", output), output


def test_with_no_mpi_it_says_what_to_install():
    status, output = doctor(MPI4PY_LIBMPI="libnowhere.so")
    assert status == 1
    assert "pip install mpich" in output
    assert "Traceback" not in output


@pytest.mark.ranks(2)
def test_under_a_launcher_it_finds_a_wrong_gradient(monkeypatch, capfd):
    monkeypatch.setattr(api, "grad", lambda fn: lambda x, *others: x)
    assert cli.main(["doctor"]) == 1
    assert MPI.COMM_WORLD.rank or "program is wrong" in capfd.readouterr().err
