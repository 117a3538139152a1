"""The verifier's time and memory for a halo exchange on a ring. Run it without mpiexec."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HALO = """
import sys
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
u = np.sin(np.arange(66.0) + comm.rank)
for step in range(int(sys.argv[1])):
    requests = [comm.Irecv(u[:1], left), comm.Irecv(u[-1:], right)]
    requests += [comm.Isend(u[-2:-1], right), comm.Isend(u[1:2], left)]
    MPI.Request.Waitall(requests)
    u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
comm.allreduce(u.sum())
"""


def measure(script, ranks, steps):
    """The seconds on the clock and on the CPU, and the peak of memory in megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "mpiad", "verify", script, "-n", str(ranks), "--", str(steps)]
    job = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | {"MPIAD_PROGRESS": "0"}
    )
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


with tempfile.TemporaryDirectory() as folder:
    script = Path(folder, "halo.py")
    script.write_text(HALO)
    print("Ranks  Steps  Messages  Seconds  CPU seconds  CPU microseconds a message  Peak MB")
    for ranks, steps in [(256, 100), (1024, 25), (1024, 100)]:
        seconds, cpu, megabytes = measure(script, ranks, steps)
        messages = 2 * ranks * steps
        costs = f"{seconds:7.1f}  {cpu:11.1f}  {1e6 * cpu / messages:26.0f}  {megabytes:7.0f}"
        print(f"{ranks:5}  {steps:5}  {messages:8}  {costs}", flush=True)
