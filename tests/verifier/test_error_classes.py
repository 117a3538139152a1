"""Each error class is found, its correct twin is cleared, and that twin runs on real MPI."""

import re

import pytest
from error_classes import CLASSES, variant
from launching import ROOT
from simulating import PRELUDE, kinds, verify
from support import comm

from mpiad.mpi_model import polling

PAIRS = {f"{group}: {name}": pair for group in CLASSES for name, pair in CLASSES[group].items()}


@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_found_and_its_twin_is_cleared(name, tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "_POLLS", 100)
    monkeypatch.setattr(polling, "_ENOUGH_POLLS", 10)
    kind, body = PAIRS[name]
    faulty = verify(tmp_path, 3, variant(body, is_faulty=True))
    assert kinds(faulty) == {kind} and "mpiad itself" not in str(faulty), str(faulty)
    correct = verify(tmp_path, 3, variant(body, is_faulty=False))
    assert correct.ok, str(correct)


@pytest.mark.ranks(3)
def test_the_correct_programs_run_on_real_mpi():
    for name, (_, body) in PAIRS.items():
        exec(compile(PRELUDE + variant(body, is_faulty=False), name, "exec"), {})
        comm.Barrier()
        assert not comm.Iprobe(), name
        comm.Barrier()


def test_the_manual_has_each_class_with_its_programs_and_findings():
    manual = (ROOT / "docs/verifier.md").read_text()
    for group, pairs in CLASSES.items():
        count, found = re.search(rf"^\| {group} \| (\d+) \| (.*?) \|", manual, re.M).groups()
        assert int(count) == len(pairs), group
        assert set(re.findall("`(.*?)`", found)) == {kind for kind, _ in pairs.values()}, group
