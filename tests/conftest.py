"""Runs tests marked `@pytest.mark.ranks(2, 3)` on that many real ranks.

Any other test runs here, on one.

Starting ranks takes seconds, so all selected tests of one size share a job: pytest itself, on every
rank. A failure aborts that job, since the other ranks may be waiting, and the remaining tests get a
new one.
"""

import atexit
import gc
import hashlib
import json
import os
import tempfile
import time
import zlib
from pathlib import Path

import launching
import pytest
from _pytest import main as pytest_main

REPORTS = os.environ.get("MPIAD_TEST_REPORTS")  # Set on the ranks of such a job.
SECONDS_PER_TEST = 300
# Each test of a mixed run gets one of these.
TIERS = "compiled", "fused", "default", "compiled", "fused", "joined"

_outcomes = {}

# A GPU is shared by this process and the jobs that it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = launching.ENVIRONMENT[
    "XLA_PYTHON_CLIENT_PREALLOCATE"
] = "false"

if REPORTS:  # The ranks would clear out each other's folders.
    os.environ["PYTEST_DEBUG_TEMPROOT"] = tempfile.mkdtemp(dir=REPORTS)
else:  # A cache of this run's own, which its jobs share.
    _cache = tempfile.TemporaryDirectory()
    atexit.register(_cache.cleanup)
    os.environ["MPIAD_CACHE"] = launching.ENVIRONMENT["MPIAD_CACHE"] = _cache.name


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run only one test in N")
    parser.addoption(
        "--tier", choices=sorted({"mixed", *TIERS}), default="mixed", help="what runs the blocks"
    )


def pytest_collection_modifyitems(config, items):
    """Whether a test is in the sample depends on its name alone, so new tests displace none."""

    def is_sampled(item):
        if item.get_closest_marker("on_each_mpi"):
            return True
        digest = hashlib.sha256(item.nodeid.encode()).digest()  # Unrelated to its tier.
        return int.from_bytes(digest) % config.getoption("every") == 0

    config.hook.pytest_deselected(items=[item for item in items if not is_sampled(item)])
    items[:] = filter(is_sampled, items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection():
    """Keep the garbage collector off what lives for the whole run, or it takes a sixth of that.

    The tests' modules load later. They must not be frozen, since recording has to find their
    functions.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    import mpiad  # noqa: F401

    gc.freeze()
    atexit.register(gc.freeze)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Run the tests with room on CPython's stack of frames.

    Frames lie in chunks of 16 KiB. A call that does not fit maps a new chunk and its return unmaps
    that, which is costly in the deep recursions of JAX and numba. A frame that is just too large
    for a power of two gets a chunk of twice the size, and leaves half of it free.
    """

    def run():
        return pytest_main.pytest_runtestloop(session)

    run.__code__ = run.__code__.replace(co_stacksize=1 << 15)
    return run()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "ranks(*sizes): run the test under mpiexec, once for each size"
    )
    config.addinivalue_line("markers", "sanitized: `make sanitize` runs the test too")
    config.addinivalue_line("markers", "on_each_mpi: every sample has the test, as Open MPI's does")
    config.addinivalue_line("markers", "tiers: the test is about which blocks are compiled")


@pytest.fixture(autouse=True)
def _size():
    """Parametrised for tests on ranks."""


@pytest.fixture(autouse=True)
def _no_spare_traces(monkeypatch):
    """A new gradient function would take over the recordings of an earlier test's."""
    from mpiad.gradient.replay import cache
    from mpiad.tables import Recent

    monkeypatch.setattr(cache, "_spare", Recent(cache._spare.most))


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    """A pause of the garbage collector must not decide whether a recording is kept."""
    monkeypatch.setattr("mpiad.gradient.replay.cache._QUICK_SECONDS", float("inf"))


@pytest.fixture(autouse=True)
def _tier(request, monkeypatch):
    """Tests are too small for a block to repay being compiled, fused or joined into an array tape,
    so a fixed share of them does each always.
    """
    tier = request.config.getoption("tier")
    if tier == "mixed" and not request.node.get_closest_marker("tiers"):
        tier = TIERS[zlib.crc32(request.node.nodeid.encode()) % len(TIERS)]
    if tier == "compiled":
        monkeypatch.setattr("mpiad.execute.choosing.repays", lambda *_: True)
    elif tier == "fused":
        request.getfixturevalue("all_fused")
    elif tier == "joined":
        request.getfixturevalue("all_joined")


@pytest.fixture
def all_joined(monkeypatch):
    """Even a recording's first sweep runs on array tapes."""
    from mpiad.execute import Chain
    from mpiad.gradient.front_ends import Captured

    def joined(*args, with_program=Captured.with_program):
        captured = with_program(*args)
        if type(captured.program) is Chain:
            constants = dict(enumerate(captured.inputs[captured.given :], captured.given))
            captured.program.join(constants, 1e9)
        return captured

    monkeypatch.setattr(Captured, "with_program", joined)
    monkeypatch.setattr("mpiad.execute.choosing.gain_by_joining", lambda _: (1, 0))
    monkeypatch.setattr("mpiad.execute.choosing.repays_joining", lambda *_: True)


@pytest.fixture
def all_fused(monkeypatch):
    monkeypatch.setattr("mpiad.execute.choosing.repays_fusing", lambda *_: True)
    monkeypatch.setattr("mpiad.execute.interpreter.fused.nesting._FEWEST_MEMBERS", 1)


@pytest.fixture
def compilations():
    import jax

    seen = []

    def note(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("_size", marker.args, ids=[f"n{size}" for size in marker.args])


def size_of(item):
    is_skipped = any(marker.args[0] for marker in item.iter_markers("skipif"))
    return (
        item.callspec.params["_size"]
        if item.get_closest_marker("ranks") and not is_skipped
        else None
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    size = size_of(pyfuncitem)
    if REPORTS or size is None:
        return None
    if pyfuncitem.nodeid not in _outcomes:
        items = pyfuncitem.session.items
        tests = [item.nodeid for item in items[items.index(pyfuncitem) :] if size_of(item) == size]
        launch(size, tests, pyfuncitem.config.getoption("tier"))
    if failure := _outcomes[pyfuncitem.nodeid]:
        pytest.fail(failure, pytrace=False)
    return True


def launch(size, tests, tier):
    """Give an outcome to every test up to the first that does not pass on all ranks."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w") as output:
        arguments = [
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "--keep-duplicates",
            f"--tier={tier}",
            *tests,
        ]
        job = launching.start(
            size, *arguments, output=output, MPIAD_TEST_REPORTS=folder, MPIAD_TIMEOUT="100"
        )
        progress, since = 0, time.monotonic()
        while job.poll() is None:
            time.sleep(0.1)
            if (
                written := sum(path.stat().st_size for path in Path(folder).glob("*.json"))
            ) > progress:
                progress, since = written, time.monotonic()
            elif time.monotonic() - since > SECONDS_PER_TEST:
                launching.stop(job)
        reports = [
            json.loads(line)
            for path in Path(folder).glob("*.json")
            for line in path.read_text().splitlines()
        ]
        died = (
            "The job hung or died, with status"
            f" {job.returncode}:\n{Path(folder, 'output').read_text()[-4000:]}"
        )
    for test in tests:
        failures = [failure for name, failure in reports if name == test]
        is_complete = len(failures) == size and (job.returncode == 0 or test != tests[-1])
        _outcomes[test] = "\n".join(filter(None, failures)) or (None if is_complete else died)
        if _outcomes[test]:
            return


def pytest_runtest_logreport(report):
    if REPORTS and (report.when == "call" or report.failed):
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        failure = None if report.passed else f"On rank {world.rank}:\n{report.longreprtext}"
        with open(Path(REPORTS, f"{world.rank}.json"), "a") as file:
            print(json.dumps([report.nodeid, failure]), file=file)
        if failure:
            time.sleep(1)  # For the other ranks to report theirs.
            world.Abort(1)
            os._exit(1)
        world.Barrier()
