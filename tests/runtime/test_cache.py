"""The cache on disk saves work, and nothing that happens to it changes a result."""

import launching
import pytest

from mpiad import cache

PROGRAM = """\
import jax, numpy as np
import mpiad
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
gradient = mpiad.grad(lambda x: np.sum(np.cumprod(x) ** 3), objective="sum")(np.array([2.0]))
print((gradient, any(event.endswith("backend_compile_duration") for event in compiled)))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPIAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_job_compiles_nothing(tmp_path, folder):
    (script := tmp_path / "job.py").write_text(PROGRAM)
    for is_first in (True, False):
        assert launching.run(1, script, MPIAD_CACHE=str(folder)) == (
            0,
            f"(array([12.]), {is_first})\n",
        )


def test_a_damaged_entry_is_a_miss(folder):
    cache.save(b"value", "key")
    assert (cache.load("key"), cache.load("other")) == (b"value", None)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.load("key") is None


def test_a_folder_that_anyone_can_write_to_is_not_trusted(folder):
    cache.save(b"value", "key")
    folder.chmod(0o777)
    assert cache.load("key") is None


@pytest.mark.parametrize("place", ["", "/dev/null/cache"], ids=["off", "unwritable"])
def test_without_a_folder_nothing_is_kept(place, monkeypatch):
    monkeypatch.setenv("MPIAD_CACHE", place)
    cache.save(b"value", "key")
    assert cache.load("key") is None
