"""The example and the documentation's programs run, and its tables are those of the code."""

import re
import runpy
import shutil

import launching
import numpy as np
import pytest
from launching import ROOT

from mpiad import mpi_table

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def test_the_halo_example():
    assert "mpiad" not in (ROOT / "examples/halo/heat.py").read_text()
    status, output = launching.run(3, ROOT / "examples/halo/invert.py")
    assert status == 0, output
    assert "is recovered" in output


def test_the_wave_example(tmp_path):
    assert "mpiad" not in (ROOT / "examples/wave/acoustics.py").read_text()
    status, output = launching.run(2, ROOT / "examples/wave/invert.py", tmp_path / "picture.png", 2)
    assert status == 0, output
    assert float(re.search(r"misfit to ([\d.]+)%", output)[1]) < 90
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.ranks(2)
def test_the_burgers_example():
    assert runpy.run_path(f"{ROOT}/examples/burgers/calibrate.py")["found"] == pytest.approx(
        0.25, rel=1e-3
    )


def recipe(monkeypatch, tmp_path, script, *arguments):
    """The variables that a recipe ends with, once it has saved its picture."""
    path, picture = ROOT / "examples" / script, tmp_path / "picture.png"
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr("sys.argv", [path.name, *arguments, str(picture)])
    variables = runpy.run_path(str(path))
    assert variables["comm"].rank or picture.read_bytes().startswith(b"\x89PNG")
    return variables


@pytest.mark.ranks(3)
def test_the_newton_example(monkeypatch, tmp_path):
    assert "mpiad" not in (ROOT / "examples/newton/plate.py").read_text()
    found = recipe(monkeypatch, tmp_path, "newton/calibrate.py", "3")["found"]
    assert found == pytest.approx([0.6, 1.8, 3], rel=1e-3)


@pytest.mark.ranks(3)
def test_the_calibration_and_its_error_bars(monkeypatch, tmp_path):
    assert "mpiad" not in (ROOT / "examples/river/river.py").read_text()
    ended = recipe(monkeypatch, tmp_path, "river/calibrate.py")
    found, errors, residuals = ended["fit"].x, ended["errors"], ended["residuals"]
    assert found == pytest.approx([2, 1.5, 0.12, 0.3], rel=0.05)
    rows = np.array([residuals(found + h) - residuals(found - h) for h in 1e-6 * np.eye(4)]) / 2e-6
    assert errors**2 == pytest.approx(np.diag(np.linalg.inv(rows @ rows.T)), rel=1e-5)


@pytest.mark.ranks(3)
def test_the_field_inversion(monkeypatch, tmp_path):
    ended = recipe(monkeypatch, tmp_path, "river/invert.py")
    assert ended["found"]["decay"] == pytest.approx(0.3, abs=1e-3)
    assert ended["found_inflow"] == pytest.approx(ended["true_inflow"], abs=0.02)


def test_the_pages_programs(tmp_path):
    for page in PAGES:
        (tmp_path / f"{page.name}.py").write_text(
            "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
        )
    shutil.copy(ROOT / "examples/halo/heat.py", tmp_path)
    script = tmp_path / "pages.py"
    script.write_text(
        "import runpy\n"
        + "".join(f"runpy.run_path('{tmp_path / page.name}.py')\n" for page in PAGES)
    )
    status, output = launching.run(3, script)
    assert status == 0, output


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, heading in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            path = page.parent / (target or page.name)
            assert path.exists(), (page.name, target)
            text = path.read_text() if heading else ""
            titles = {
                re.sub(r"[^\w -]", "", title).replace(" ", "-")
                for title in re.findall(r"#+ (.*)", text.lower())
            }
            assert not heading or heading in titles, (page.name, target, heading)


def test_the_table_of_adjoints():
    assert mpi_table.markdown() in (ROOT / "docs/calls.md").read_text(), "run `make docs`"
