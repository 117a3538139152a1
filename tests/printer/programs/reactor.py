"""Two species that react and diffuse in a tube, as a class."""

import numpy as np
from mpi4py import MPI

CELLS = 30


class Tube:
    """This rank's part of the tube."""

    def __init__(self, comm, diffusivity=0.01, dt=0.02):
        self.comm = comm
        self.diffusivity = diffusivity
        self.dt = dt
        self.dx = 1 / CELLS
        self.x = np.array_split(np.arange(CELLS) * self.dx, comm.size)[comm.rank]
        self.west = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
        self.east = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL

    def exchange(self, field):
        requests = [
            self.comm.Irecv(field[:1], source=self.west, tag=1),
            self.comm.Irecv(field[-1:], source=self.east, tag=2),
            self.comm.Isend(field[1:2], dest=self.west, tag=2),
            self.comm.Isend(field[-2:-1], dest=self.east, tag=1),
        ]
        MPI.Request.Waitall(requests)

    def diffusion(self, field):
        self.exchange(field)
        return self.diffusivity * (field[2:] - 2 * field[1:-1] + field[:-2]) / self.dx**2

    def step(self, rate):
        reaction = rate * self.fuel[1:-1] * self.heat[1:-1]
        self.fuel[1:-1] += self.dt * (self.diffusion(self.fuel) - reaction)
        self.heat[1:-1] += self.dt * (self.diffusion(self.heat) + reaction)

    def burnt(self, fuel, heat, rate):
        self.fuel = np.pad(fuel, 1)
        self.heat = np.pad(heat, 1)
        for _ in range(20):
            self.step(rate)
        return self.comm.allreduce(self.dx * np.sum(self.heat[1:-1] ** 2))


tube = Tube(MPI.COMM_WORLD)
loss = tube.burnt
arguments = 1 + tube.x, np.exp(-20 * tube.x**2), 2.0

if __name__ == "__main__":
    print(loss(*arguments))
