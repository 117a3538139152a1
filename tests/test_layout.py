"""The packages depend on each other in one direction, and the docs name files that exist."""

import ast
import graphlib
import re

import pytest
from launching import ROOT

# Each may import only those before it.
LAYERS = """
    errors thresholds chance files cache tables mpi_table abi request_model typing compat scripts
    functions rules transform runtime ops kernels execute trace capture gradient printer mpi_model
    diagrams verifier api matrices optimise public __init__ cli __main__
""".split()  # noqa: SIM905, RUF100

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mpiad").rglob("*.py")
}


def imported_by(module):
    """All that a module imports, also in its functions and for its annotations."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module


@pytest.fixture(scope="module")
def imports():
    """Only the names are kept. The trees are a million objects, which would slow every test."""
    return {module: set(imported_by(module)) for module in FILES}


@pytest.fixture
def graph(imports):
    return {module: imports[module] & FILES.keys() - {module} for module in FILES}


def layer_of(module):
    return f"{module}.__init__".split(".")[1]


def test_imports_point_downward(graph):
    pairs = {(layer_of(user), layer_of(used)) for user in graph for used in graph[user]}
    assert not {(user, used) for user, used in pairs if LAYERS.index(used) > LAYERS.index(user)}
    assert ("capture", "transform") not in pairs, "the recorder knows nothing of derivatives"


def test_no_modules_import_each_other_in_a_circle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_one_module_reaches_into_jax(imports):
    users = {m for m in FILES if any(name.startswith("jax._src") for name in imports[m])}
    assert users == {"mpiad.compat.jax.internals"}


def test_the_architecture_names_every_package_and_no_missing_file():
    page = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"`([\w/.]+)`", page))
    assert {layer for layer in LAYERS if not {layer, f"{layer}/"} & named} == {
        "__init__",
        "__main__",
    }
    folders = [ROOT / folder for folder in ("mpiad", "native", "tests")]
    paths = [path.as_posix() for folder in folders for path in (folder, *folder.rglob("*"))]
    for name in named:
        if name.endswith(("/", ".py", ".cc", ".h")) and name not in ("mpi.h", "cuda.h"):
            assert any(path.endswith("/" + name.rstrip("/")) for path in paths), name
