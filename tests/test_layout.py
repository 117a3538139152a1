"""The packages depend on each other in one direction."""

import ast

from launching import ROOT

# Each may import only those before it.
LAYERS = [
    *(
        "errors",
        "thresholds",
        "files",
        "cache",
        "tables",
        "mpi_table",
        "abi",
        "request_model",
        "scripts",
        "typing",
        "compat",
        "functions",
        "rules",
        "transform",
        "runtime",
        "ops",
        "kernels",
        "execute",
        "trace",
        "capture",
    ),
    *(
        "gradient",
        "printer",
        "mpi_model",
        "diagrams",
        "verifier",
        "api",
        "matrices",
        "optimise",
        "public",
        "cli",
        "__init__",
        "__main__",
    ),
]


def imports():
    for path in (ROOT / "mpiad").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = (
                        f"{node.module}.{alias.name}"
                        if isinstance(node, ast.ImportFrom)
                        else alias.name
                    )
                    yield path.relative_to(ROOT / "mpiad"), name


def test_imports_point_downward():
    pairs = {
        (path.parts[0].removesuffix(".py"), name.split(".")[1])
        for path, name in imports()
        if name.startswith("mpiad.")
    }
    assert not {(user, used) for user, used in pairs if LAYERS.index(used) > LAYERS.index(user)}
    assert ("capture", "transform") not in pairs, "the recorder knows nothing of derivatives"


def test_only_one_module_reaches_into_jax():
    assert {str(path) for path, name in imports() if name.startswith("jax._src")} == {
        "compat/jax/internals.py"
    }
