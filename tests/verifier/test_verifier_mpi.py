"""On the model, programs compute what they do on the real MPI."""

import pytest
import random_programs
import simulating
import tour
from support import comm

import mpiad


@pytest.mark.ranks(3)
@pytest.mark.parametrize("program", tour.PROGRAMS)
def test_the_same_results_as_real_mpi(program):
    real, live, simulated = list(map(repr, program())), [], {}
    everyones = comm.allgather(real)

    report = mpiad.verify(lambda: live.append(list(map(repr, program()))))
    assert report.ok, report
    assert live == [real]

    def run():
        simulated[comm.rank] = list(map(repr, program()))

    if comm.rank == 0:
        report = simulating.call(3, run)
        assert report.ok, report
        assert simulated == dict(enumerate(everyones))


def explored(seed):
    """A random program's report, and the outcomes of its runs: what every rank has seen."""
    runs = [{}]

    class Runs(list):
        def append(self, world):
            runs.append({})

    def run():
        runs[-1][comm.rank] = random_programs.run(seed)

    report = simulating.call(3, run, runs=200, worlds=Runs())
    return report, [[run[rank] for rank in range(3)] for run in runs if len(run) == 3]


@pytest.mark.ranks(3)
def test_a_random_program_that_is_called_safe_ends_on_real_mpi_as_in_one_of_its_runs():
    """A wrong "no finding" is a hang or an error here, and a wrong model is an unknown outcome."""
    mine = {seed: explored(seed) for seed in [*range(60), 465][comm.rank :: 3]}
    safe = {seed: outcomes for seed, (report, outcomes) in mine.items() if report.ok}
    safe = dict(sorted(item for items in comm.allgather(safe) for item in items.items()))
    assert 15 < len(safe) < 50 and max(map(len, safe.values())) > 2
    for seed, outcomes in safe.items():
        assert comm.allgather(random_programs.run(seed)) in outcomes, seed
