"""A library that lacks what mpiad relies on is refused at start-up, by name and version."""

import logging
import platform
import random
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import jax
import mpi4py
import numpy as np
import pytest
from launching import ROOT
from mpi4py import MPI

import mpiad
from mpiad.compat import cpython, versions
from mpiad.compat import mpi4py as of_mpi4py
from mpiad.compat import numba as compat_numba
from mpiad.compat import numpy as of_numpy
from mpiad.compat.jax import internals
from mpiad.compat.numba import address_of_fields

LIBRARIES = {
    "Python": (cpython, platform.python_version(), "3.11 to 3.13"),
    "jax": (internals, jax.__version__, "0.10.2 to 0.12"),
    "mpi4py": (of_mpi4py, mpi4py.__version__, "4.1"),
    "numpy": (of_numpy, np.__version__, "2.0 to 2.5"),
}
GONE = object()


def renamed(*args):
    pass


@pytest.mark.parametrize(
    ("library", "owner", "name", "value", "text"),
    [
        ("Python", cpython, "HEADER_BYTES", 8, "follows its header"),
        ("Python", random, "_urandom", GONE, "_urandom"),
        ("Python", logging.root, "_cache", GONE, "_cache"),
        ("jax", internals.loops, "_hoist_invariants", renamed, "out of a scan"),
        ("jax", internals.ad_checkpoint, "remat_partial_eval", GONE, "remat_partial_eval"),
        ("jax", jax, "linear_transpose", renamed, "linear_transpose"),
        ("jax", internals.pjit, "_pjit_call_impl_python", renamed, "jit runs its programs"),
        ("jax", internals.ad, "backward_pass3", renamed, "backward_pass3"),
        ("jax", jax.nn, "logsumexp", renamed, "logsumexp is defined in"),
        ("mpi4py", of_mpi4py, "replace_methods", renamed, "can be replaced"),
        ("mpi4py", MPI, "_addressof", GONE, "_addressof"),
        ("mpi4py", MPI, "_sizeof", lambda comm: 0, "_sizeof"),
        ("numpy", cpython, "HEADER_BYTES", 8, "follows its header"),
        ("numpy", np.random.mtrand, "_rand", GONE, "_rand"),
        ("numpy", np.random.bit_generator, "randbits", GONE, "randbits"),
    ],
)
def test_a_misfit_names_the_library_and_its_versions(library, owner, name, value, text):
    module, version, supported = LIBRARIES[library]
    with pytest.MonkeyPatch.context() as patch:
        if value is GONE:
            patch.delattr(owner, name)
        else:
            patch.setattr(owner, name, value, raising=False)
        with pytest.raises(mpiad.Error) as caught:
            module.check()
    first, second = str(caught.value).splitlines()
    assert first.startswith(f"mpiad does not fit {library} {version}.") and text in first
    assert second.startswith(f"Use {library} {supported},")
    module.check()


def test_numba_is_checked_when_a_jitclass_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", SimpleNamespace(__version__="0.99.0"))
    monkeypatch.setitem(sys.modules, "numba.experimental.jitclass._box", SimpleNamespace())
    with pytest.raises(mpiad.Error, match=r"(?s)does not fit numba 0\.99\.0.*0\.61 to 0\.68"):
        address_of_fields(object())


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_the_import_fails_if_a_private_name_has_moved():
    done = python(
        "import jax, jax._src.dispatch as dispatch\n"
        "jax.__version__ = '0.99.0'\n"
        "tokens = vars(dispatch).pop('runtime_tokens')\n"
        "try:\n"
        "    import mpiad\n"
        "finally:\n"
        "    dispatch.runtime_tokens = tokens\n"
    )
    assert done.returncode == 1
    assert "mpiad.Error: mpiad does not fit jax 0.99.0." in done.stderr
    assert "Use jax 0.10.2 to 0.12" in done.stderr


def test_the_command_can_patch_python_without_loading_jax_or_mpi():
    done = python(
        "import sys\n"
        "sys.argv = ['mpiad']\n"
        "from mpiad.compat import cpython\n"
        "print('jax' in sys.modules, 'mpi4py.MPI' in sys.modules)\n"
    )
    assert done.stdout == "False False\n"


def test_the_oldest_supported_versions_are_those_that_pip_accepts():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    requirements = [*project["dependencies"], *settings["dependency-groups"]["test"]]
    requirements.append("Python" + project["requires-python"])
    lower_bounds = {requirement.partition(",")[0] for requirement in requirements}
    assert {f"{name}>={oldest}" for name, (oldest, _) in versions.SUPPORTED.items()} <= lower_bounds


def test_numbas_private_names_are_checked(monkeypatch):
    from numba.core.compiler import CompileResult

    compat_numba.check()
    monkeypatch.delattr(CompileResult, "_rebuild")
    with pytest.raises(mpiad.Error, match="does not fit numba"):
        compat_numba.check()
