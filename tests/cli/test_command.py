"""`mpiad grad` on whole scripts.

Most tests call it in this process, or on ranks that are running already.
"""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import launching
import numpy as np
import pytest
from support import comm, rank, size

from mpiad import cli, files

SCRIPT = """\
import sys
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
nu = 0.5
u = np.zeros(2)
u[:] = comm.rank + 1
print("working")
total = comm.reduce(nu**2 * np.sum(u**3))
if comm.rank == 0:
    J = total
MPI.Finalize()
sys.exit()
"""
SQUARE = "nu = 3.0\nif nu:\n    J = nu * nu\n"


@pytest.fixture
def grad(tmp_path, capfd, monkeypatch):
    """Gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def grad(source, words, name="model.py"):
        Path(name).write_bytes(
            source if isinstance(source, bytes) else textwrap.dedent(source).encode()
        )
        return cli.main(["grad", name, *words.split()]), *capfd.readouterr()

    return grad


@pytest.mark.ranks(1, 3)
def test_a_result_on_one_rank_as_text_and_in_a_file(grad):
    status, output, _ = grad(SCRIPT, "--of J --wrt nu --wrt u@7 --join u -o out.npz --check")
    assert status == 0
    if rank == 0:
        cubes = 2.0 * np.arange(1, size + 1) ** 3
        assert f"dJ/dnu: {cubes.sum():g}" in output
        assert output.count("working") == output.count("passes the Taylor test") == 1
        with np.load("out.npz") as saved:
            np.testing.assert_allclose([saved["J"], saved["nu"]], [cubes.sum() / 4, cubes.sum()])
            np.testing.assert_allclose([saved[f"nu.rank{r}"] for r in range(size)], cubes)
            np.testing.assert_allclose(saved["u"], 0.75 * np.repeat(np.arange(1, size + 1), 2) ** 2)


@pytest.mark.ranks(3)
def test_a_file_of_the_first_format_opens_and_has_the_same_keys(grad):
    assert grad(SCRIPT, "--of J --wrt nu --wrt u@7 --join u -o out.npz")[0] == 0
    if rank == 0:
        with (
            np.load(launching.ROOT / "tests/data/gradient_format_1.npz") as old,
            np.load("out.npz") as new,
        ):
            assert (old.zip.comment, new.zip.comment) == (b"", b"mpiad grad, format 2")
            np.testing.assert_equal(dict(new), dict(old))


def test_a_result_that_the_script_only_prints_is_no_report(grad):
    source = "a = 0.0\nJ = 3 * a if a != 0 else 0.0\nK = 2 * a\nprint(J, K)\n"
    status, _, errors = grad(source, "--of J --wrt a")
    assert status != 0 and "only at these very arguments" in errors
    assert "dK/da: 2" in grad(source, "--of K --wrt a")[1]


BLOCKS = """\
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
cart = comm.Split(0, -comm.rank).Create_cart([2, 2])
whole = np.arange(35.0).reshape(5, 7)
def block(i, j):
    return np.array_split(np.array_split(whole, 2)[i], 2, axis=1)[j]
strip = np.array_split(whole, 4, 1)[comm.rank]
weights = [block(*cart.coords), block(*divmod(comm.rank, 2)), strip, np.ones((2, 2))]
on_cart, on_grid, columns, unknown = fields = [np.ones_like(w) for w in weights]
wrong = np.ones_like(columns)
J = comm.allreduce(sum(np.sum(w * x) for w, x in zip(weights, fields)) + wrong.sum())
"""


@pytest.mark.ranks(4)
def test_blocks_are_joined_as_the_user_says_and_never_by_guess(grad):
    joins = {"on_cart": "=cart", "on_grid": "=2x2", "columns": "=1xn", "wrong": ""}
    words = [f"--wrt {name} --join {name}{grid}" for name, grid in joins.items()]
    status, _, errors = grad(BLOCKS, f"--of J --wrt unknown {' '.join(words)} -o out.npz")
    assert status == 2
    if rank == 0:
        assert "unknown is saved rank by rank" in errors
        assert "cannot put wrong together: blocks of shapes (5, 2), (5, 1) do not fit" in errors
        with np.load("out.npz") as saved:
            assert {key for key in saved if ".rank" not in key} == {
                "J",
                "on_cart",
                "on_grid",
                "columns",
            }
            for name in ("on_cart", "on_grid", "columns"):
                np.testing.assert_array_equal(saved[name], np.arange(35.0).reshape(5, 7))
            assert saved["unknown.rank3"].shape == (2, 2)


def test_it_starts_its_own_ranks_and_prints_only_json(tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    (folder / "my model.py").write_text(SCRIPT)
    words = "-n 2 --of J --wrt nu --json"
    command = [sys.executable, "-m", "mpiad", "grad", "a folder/my model.py", *words.split()]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=launching.ENVIRONMENT,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "value": 4.5,
        "gradients": {"nu": {"total": 18.0, "by_rank": [2.0, 16.0]}},
    }
    assert done.stderr.count("working") == 2


@pytest.mark.ranks(3)
def test_results_of_their_own_need_an_objective(grad):
    script = "from mpi4py import MPI\nnu = 2.0\nJ = nu * (MPI.COMM_WORLD.rank + 1)\n"
    status, _, errors = grad(script, "--of J --wrt nu")
    assert status == 1
    assert "--objective sum" in comm.bcast(errors)
    assert "dJ/dnu: 2 in total" in comm.bcast(grad(script, "--of J --wrt nu --objective mean")[1])


@pytest.mark.parametrize(
    "source",
    [
        SQUARE.replace("\n", "\r\n").encode(),
        SQUARE.replace("\n", "\r").encode(),
        SQUARE.encode("utf-8-sig"),
        SQUARE.replace("    ", "\t").rstrip().encode(),
        f"# coding: latin-1\nassert len('é') == 1\n{SQUARE}".encode("latin-1"),
        f"\f\n{SQUARE}".replace("J = nu * nu", "größe = nu; J = größe * nu").encode(),
        (
            b"from __future__ import annotations\nnu: float = 3\nif __name__ == '__main__':\n    J"
            b" = nu**2\n"
        ),
    ],
    ids=["crlf", "cr", "bom", "tabs", "coding", "non_ascii", "main_guard"],
)
def test_source_files_as_python_reads_them(grad, source):
    assert grad(source, "--of J --wrt nu")[:2] == (0, "J = 9\ndJ/dnu: 6\n")


def test_arguments_and_modules_beside_the_script(grad):
    Path("physics.py").write_text("def energy(x, power):\n    return x**power\n")
    script = "import sys, physics\nµ = 2.0\nJ = physics.energy(µ, int(sys.argv[1]))\n"
    assert grad(script, "--of J --wrt µ -- 3")[1].endswith(": 12\n")


@pytest.mark.parametrize(
    ("source", "words", "said"),
    [
        ("viscosity = 1.0\nJ = viscosity\n", "--of J --wrt viscocity", "Did you mean viscosity?"),
        (SQUARE, "--of j --wrt nu", "Did you mean J"),
        ("nu = 1.0\nnu = 2.0\nJ = nu\n", "--of J --wrt nu", "--wrt nu@2     nu = 2.0"),
        ("def main():\n    nu = 1.0\nJ = 1.0\n", "--of J --wrt nu", "No rank ran this line"),
        (SQUARE, "--of J --wrt nu@40", "no statement on that line"),
        ("nu = 'a'\nJ = 1.0\n", "--of J --wrt nu", "nu is a str"),
        ("nu = 1.0\nif not nu:\n    J = nu\n", "--of J --wrt nu", "No rank has a J"),
        ("for nu in (1.0, 2.0):\n    J = nu\n", "--of J --wrt nu", "in the head of a block"),
        (
            "import numpy\nnu = 1.0\nu = nu * numpy.ones(3)\n",
            "--of u --wrt nu",
            "--of u: that is an array of shape",
        ),
        (SQUARE, "--of J --wrt nu -o nowhere/out.npz", "nowhere"),
        (SQUARE, "--of J --wrt nu --join u", "none of the --wrt variables"),
        (SQUARE, "--of J --wrt nu --join nu=2,3", "a grid such as 2x3"),
        (SQUARE, "--of J --wrt nu --join nu --replicated nu", "Give one or the other"),
        (SQUARE, "--of J --wrt nu -o model.py", "overwrite the script"),
    ],
)
def test_a_wrong_call_says_what_to_write(grad, source, words, said):
    status, output, errors = grad(source, words)
    assert (status, output) == (2, "")
    assert said in errors


def test_a_dict_stays_the_scripts_own(grad):
    script = """\
        import numpy as np
        w = np.ones(2)
        alias = p = {"z": 2.0, "power": 3, "twice": [w, w]}
        assert list(p) == ["z", "power", "twice"]
        J = alias["z"] ** p["power"] * (p["twice"][0] + p["twice"][1])[0]
        """
    gradients = json.loads(grad(script, "--of J --wrt p --json")[1])["gradients"]
    assert {name: found["by_rank"] for name, found in gradients.items()} == {
        "p['z']": [24],
        "p['twice'][0]": [{"shape": [2], "norm": 16}],
    }


def test_an_array_that_is_filled_later_gets_a_hint(grad):
    assert "you may mean --wrt u@7" in grad(SCRIPT, "--of J --wrt u")[2]


def test_a_lost_derivative_names_the_scripts_line(grad):
    status, _, errors = grad(
        "import struct\nnu = 1.0\n(J,) = struct.unpack('d', struct.pack('d', nu))\n",
        "--of J --wrt nu",
    )
    assert status == 1
    assert "model.py:3" in errors


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "out.npz").write_text("earlier")
    with pytest.raises(OSError, match="full"), files.replacing(str(path)) as file:
        file.write(b"half")
        raise OSError("the disk is full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("out.npz", "earlier")
    ]


@pytest.mark.ranks(3)
def test_the_conjugate_gradient_example(grad):
    script = (launching.ROOT / "examples/cg/poisson.py").read_text()
    words = script[script.index("--of") :].partition("\n")[0]
    status, output, _ = grad(script, f"{words} --check -- 6")
    assert status == 0
    assert "passes the Taylor test" in comm.bcast(output)


def test_a_bisection_that_finds_a_solvers_start(grad):
    source = """
        low, high = 0.0, 4.0
        a = 8.0
        while high - low > 0.3:
            x = (low + high) / 2 + 0.01
            low, high = (x, high) if x**3 < a else (low, x)
        while abs(x**3 - a) > 1e-12:
            x -= (x**3 - a) / (3 * x * x)
        rough = x + low
        """
    assert "dx/da: 0.08333333" in grad(source, "--of x --wrt a")[1]
    assert "as in a bisection" in grad(source, "--of rough --wrt a")[2]
