"""On the model, programs compute what they do on the real MPI."""

import pytest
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
