"""Simulations of the kinds that people differentiate, in plain mpi4py + NumPy on a ring of ranks.

`costs.py` runs them.

Each function returns an objective and its arguments. Its one parameter sets the length of the run.
"""

import tempfile
from pathlib import Path

import numpy as np
from mpi4py import MPI
from solvers import comm, down, exchange, laplacian, up

INNER = slice(1, -1), slice(1, -1)


def uniform(low, high, *shape):
    return np.random.default_rng([comm.rank, len(shape), *shape]).uniform(low, high, shape)


def small_grid(steps=3000):
    """The Allen-Cahn equation on so few cells that a step is mostly overhead."""

    def energy(start):
        phase = start.copy()
        for _ in range(steps):
            exchange(phase)
            inner = phase[INNER]
            inner += 0.02 * laplacian(phase) + 0.001 * (inner - inner * inner * inner)
        return comm.allreduce(np.sum((1 - phase[INNER] ** 2) ** 2))

    return energy, (uniform(-0.3, 0.7, 26, 42),)


def seismic(steps=601):
    """Damped acoustic waves from a shot on each rank, and their misfit at a column of geophones."""
    rows, columns = 180, 240
    pulse = np.sin(0.15 * np.arange(steps)) * np.exp(-(((np.arange(steps) - 30) / 15) ** 2))
    damping = 1 - 0.04 * np.abs(np.linspace(-1, 1, columns)) ** 6
    geophones, measured = np.arange(3, rows, 5), uniform(-0.01, 0.01, steps, 36)

    def misfit(slowness):
        courant = 0.2 / slowness**2
        before, now = np.zeros((2, rows + 2, columns + 2))
        heard = np.empty_like(measured)
        for step in range(steps):
            exchange(now)
            before[INNER] = damping * (2 * now[INNER] - before[INNER] + courant * laplacian(now))
            before[rows // 3, 40] += pulse[step]
            before, now = now, before
            heard[step] = now[geophones, 44]
        return comm.allreduce(np.sum((heard - measured) ** 2))

    return misfit, (uniform(0.9, 1.1, rows, columns),)


def lattice_boltzmann(steps=200):
    """D2Q9 flow through a porous medium, with the populations along the middle axis."""
    ex, ey = (
        np.array(e)[:, None]
        for e in ([0, 1, 0, -1, 0, 1, -1, -1, 1], [0, 0, 1, 0, -1, 1, 1, -1, -1])
    )
    weights = np.choose(ex**2 + ey**2, [16, 4, 1]) / 36

    def throughput(drag, relaxation):
        f = np.tile(weights, (82, 1, 120))
        for _ in range(steps):
            density = f.sum(axis=1, keepdims=True)
            vx = (1 - drag) * (ex * f).sum(axis=1, keepdims=True) / density + 1e-4
            vy = (1 - drag) * (ey * f).sum(axis=1, keepdims=True) / density
            along = ex * vx + ey * vy
            balance = weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (vx**2 + vy**2))
            f += (balance - f) / relaxation
            exchange(f)
            for k in range(1, 9):
                f[:, k] = np.roll(f[:, k], (ex[k, 0], ey[k, 0]), axis=(0, 1))
        return comm.allreduce(np.sum(vx[1:-1]))

    return throughput, (uniform(0.0, 0.03, 82, 1, 120), 0.8)


def conjugate_gradients(n=150):
    """A screened Poisson problem, solved to a tolerance with Jacobi's preconditioner."""
    source = uniform(-1, 2, n, n)

    def dot(a, b):
        return comm.allreduce(np.sum(a * b))

    def compliance(screening):
        solution, residual, padded = np.zeros((n, n)), source.copy(), np.zeros((n + 2, n + 2))
        direction = residual / (4 + screening)
        size = dot(residual, direction)
        while size > 1e-20:
            padded[INNER] = direction
            exchange(padded)
            image = screening * direction - laplacian(padded)
            length = size / dot(direction, image)
            solution += length * direction
            residual -= length * image
            smoothed = residual / (4 + screening)
            size, old = dot(residual, smoothed), size
            direction = smoothed + size / old * direction
        return dot(solution, source)

    return compliance, (uniform(0.001, 0.005, n, n),)


def shallow_water(duration=60):
    """Lax-Friedrichs fluxes over a bed, with a time step that follows the CFL condition up to a
    final time.
    """
    cells = 16_000

    def swell(level, bed):
        state, time = np.zeros((cells + 2, 2)), 0.0
        state[1:-1, 0] = level - bed
        slope = np.gradient(bed)
        while time < duration:
            exchange(state)
            depth, discharge = state.T
            velocity = discharge / depth
            fastest = comm.allreduce(np.max(np.abs(velocity) + np.sqrt(9.81 * depth)), MPI.MAX)
            dt = min(0.45 / fastest, duration - time)
            flux = np.column_stack([discharge, discharge * velocity + 4.905 * depth**2])
            faces = (flux[:-1] + flux[1:] + fastest * (state[:-1] - state[1:])) / 2
            state[1:-1, 1] -= dt * 9.81 * depth[1:-1] * slope
            state[1:-1] += dt * (faces[:-1] - faces[1:])
            time += dt
        return comm.allreduce(np.sum((state[1:-1, 0] + bed - 1) ** 2))

    return swell, (uniform(1.0, 1.3, cells), 0.1 + 0.05 * np.sin(np.linspace(0, 20 * np.pi, cells)))


def spectral(steps=150):
    """The nonlinear Schroedinger equation by split steps, with a distributed transpose in each 2-D
    transform.
    """
    rows = 192 // comm.size
    n = rows * comm.size
    k = 2 * np.pi * np.fft.fftfreq(n)
    k2 = k[comm.rank * rows : (comm.rank + 1) * rows, None] ** 2 + k**2

    def transposed(a):
        sent = np.ascontiguousarray(a.T)
        arrived = np.empty((comm.size, rows, rows), complex)
        comm.Alltoall(sent, arrived)
        return np.concatenate(arrived, axis=1)

    def focus(potential, coupling):
        psi, drift = np.ones((rows, n), complex), np.exp(-0.05j * k2)
        for _ in range(steps):
            psi = psi * np.exp(-0.1j * (potential + coupling * (psi.real**2 + psi.imag**2)))
            waves = drift * np.fft.fft(transposed(np.fft.fft(psi)))
            psi = np.fft.ifft(transposed(np.fft.ifft(waves)))
        return comm.allreduce(np.sum((psi.real**2 + psi.imag**2) ** 2))

    return focus, (uniform(0.0, 0.5, rows, n), 0.2)


def unstructured(steps=250):
    """Nonlinear diffusion on triangles, assembled through index arrays, with a packed halo."""
    nodes, shared, rng = 12_000, 150, np.random.default_rng(comm.rank)
    corners = (np.arange(2 * nodes)[:, None] // 2 + rng.integers(0, shared, (2 * nodes, 3))).T
    boundary = rng.permutation(nodes)[:shared]

    def unevenness(start, stiffness):
        heat = np.append(start, np.zeros(shared))
        for _ in range(steps):
            comm.Sendrecv(heat[boundary], up, recvbuf=heat[nodes:], source=down)
            local = heat[corners]
            mean = local.mean(axis=0)
            inflow = np.zeros_like(heat)
            np.add.at(inflow, corners.ravel(), (stiffness * (1 + mean**2) * (mean - local)).ravel())
            heat += 0.005 * inflow
        return comm.allreduce(np.var(heat[:nodes]))

    return unevenness, (uniform(0.0, 1.0, nodes), uniform(0.5, 1.0, 2 * nodes))


def particles(steps=120):
    """Grains that a wind carries from rank to rank, so that the arrays' lengths change on nearly
    every step.
    """
    count, nodes = 25_000, 48

    def spread(start, wind):
        grains = np.column_stack([uniform(0.0, 1.0, count), start])
        for _ in range(steps):
            scaled = grains[:, 0] * nodes
            node = np.floor(scaled).astype(int)
            air = wind[node] + (scaled - node) * (wind[node + 1] - wind[node])
            grains[:, 1] += 0.02 * (air - grains[:, 1])
            grains[:, 0] += 0.01 * grains[:, 1]
            stays = grains[:, 0] < 1
            arrivals = comm.sendrecv(grains[~stays] - [1, 0], down, source=up)
            grains = np.vstack([grains[stays], arrivals])
        return comm.allreduce(np.sum(grains[:, 1] ** 2))

    return spread, (
        uniform(0.2, 1.0, count),
        1 + 0.3 * np.cos(np.linspace(0, 4 * np.pi, nodes + 1)),
    )


def plasma(steps=100):
    """Particles in cells. They deposit their charge, are pushed by its field, and go to the rank
    that owns their new place. A line is printed now and then.
    """
    count, cells = 20_000, 128

    def migrated(owners, *arrays):
        order = np.argsort(owners, kind="stable")
        leaving = np.bincount(owners, minlength=comm.size)
        arriving = np.empty_like(leaving)
        comm.Alltoall(leaving, arriving)
        for array in arrays:
            moved = np.empty(arriving.sum())
            comm.Alltoallv([array[order], leaving], [moved, arriving])
            yield moved

    def energy(start, charge):
        places, speeds = (comm.rank + uniform(0.0, 1.0, count)) / comm.size, start.copy()
        for step in range(steps):
            scaled = places * cells
            left = np.floor(scaled).astype(int)
            right, share = (left + 1) % cells, scaled - left
            density = np.bincount(left, 1 - share, cells) + np.bincount(right, share, cells)
            comm.Allreduce(MPI.IN_PLACE, density)
            field = charge * np.cumsum(density / density.mean() - 1) / cells
            field -= field.mean()
            speeds += 0.01 * (field[left] * (1 - share) + field[right] * share)
            places = (places + 0.01 * speeds) % 1.0
            places, speeds = migrated((places * comm.size).astype(int), places, speeds)
            if step % 20 == 0:
                print(f"{step}: {len(places)} particles, energy {np.sum(speeds**2) / 2:.4f}")
        return comm.allreduce(np.sum(speeds**2))

    return energy, (uniform(-1.0, 1.0, count), np.array(0.5))


def training(steps=160):
    """A classifier trained with momentum on each rank's share of the data, and its loss on a
    held-out batch.
    """
    images = uniform(-1, 1, 33, 200, 80)
    classes = np.eye(10)[np.argmax(images[..., :10], axis=2)]

    def predict(batch, first, second):
        features = np.tanh(batch @ first)
        odds = np.exp(features @ second)
        return features, odds / odds.sum(axis=1, keepdims=True)

    def held_out_loss(first, second, rate):
        weights, momenta = [first, second], [np.zeros_like(first), np.zeros_like(second)]
        for step in range(steps):
            batch = images[step % 32]
            features, chances = predict(batch, *weights)
            surprise = (chances - classes[step % 32]) / len(batch)
            slopes = (
                batch.T @ ((1 - features**2) * (surprise @ weights[1].T)),
                features.T @ surprise,
            )
            for layer, slope in enumerate(slopes):
                total = np.empty_like(slope)
                comm.Allreduce(slope, total)
                momenta[layer] = 0.8 * momenta[layer] + total
                weights[layer] = weights[layer] - rate * momenta[layer]
        return comm.allreduce(-np.sum(classes[32] * np.log(predict(images[32], *weights)[1])))

    return held_out_loss, (uniform(-0.1, 0.1, 80, 96), uniform(-0.1, 0.1, 96, 10), 0.01)


def python_loops(sweeps=50):
    """Successive over-relaxation, one cell at a time."""
    rows, columns = 36, 48

    def charge_energy(charge, factor):
        potential = np.zeros((rows + 2, columns + 2))
        for _ in range(sweeps):
            exchange(potential)
            for i in range(1, rows + 1):
                for j in range(1, columns + 1):
                    around = (
                        potential[i - 1, j]
                        + potential[i + 1, j]
                        + potential[i, j - 1]
                        + potential[i, j + 1]
                    )
                    potential[i, j] += factor * (
                        (around + charge[i - 1, j - 1]) / 4 - potential[i, j]
                    )
        return comm.allreduce(np.sum(charge * potential[INNER]))

    return charge_energy, (uniform(-1, 2, rows, columns), 1.3)


def upwind(steps=600):
    """Burgers' equation, whose masks change with every input."""

    def energy(start):
        u = start.copy()
        for _ in range(steps):
            exchange(u)
            c = u[INNER]
            is_forward = c > 0
            across = np.where(is_forward, c - u[1:-1, :-2], u[1:-1, 2:] - c)
            along = np.where(is_forward, c - u[:-2, 1:-1], u[2:, 1:-1] - c)
            c += 0.02 * laplacian(u) - 0.1 * c * (across + along)
        return comm.allreduce(np.sum(u[INNER] ** 2))

    return energy, (uniform(-1, 1, 90, 110),)


def orthogonalising(columns=150):
    """Gram-Schmidt on rows that are spread over the ranks. Every pass has new shapes."""

    def skewness(vectors):
        q = vectors.copy()
        for j in range(columns):
            q[:, j] -= q[:, :j] @ comm.allreduce(q[:, j] @ q[:, :j])
            q[:, j] /= np.sqrt(comm.allreduce(q[:, j] @ q[:, j]))
        return comm.allreduce(np.sum(q**3))

    return skewness, (uniform(-1, 1, 2500, columns),)


def printing(steps=400):
    """Gray-Scott patterns, with a line of diagnostics every 20 steps and a snapshot on disk every
    100.
    """
    folder = tempfile.TemporaryDirectory()

    def yield_of_reaction(seed, feed):
        food, cells = np.ones_like(seed), seed.copy()
        for step in range(steps):
            exchange(food)
            exchange(cells)
            eaten = food[INNER] * cells[INNER] ** 2
            food[INNER] += 0.16 * laplacian(food) - eaten + feed * (1 - food[INNER])
            cells[INNER] += 0.08 * laplacian(cells) + eaten - (feed + 0.05) * cells[INNER]
            if step % 20 == 0:
                peak = comm.allreduce(cells.max(), MPI.MAX)
                if comm.rank == 0:
                    print(f"step {step:4}  peak {peak:.4f}  mean food {food.mean():.4f}")
            if step % 100 == 0:
                np.save(Path(folder.name, f"cells_{step}.npy"), cells)
        return comm.allreduce(np.sum(cells[INNER]))

    return yield_of_reaction, (uniform(0.2, 0.4, 162, 162), 0.04)


class Transport:
    """Advection and diffusion by Heun's method, in work arrays that are made once and kept between
    runs.
    """

    def __init__(self, n):
        self.field, self.trial = np.zeros((2, n + 2, n + 2))
        self.rates, self.scratch = np.zeros((2, n, n)), np.zeros((n, n))
        self.steps_taken = 0

    def rate(self, field, wind, out):
        exchange(field)
        np.subtract(field[:-2, 1:-1], field[INNER], out=self.scratch)
        np.multiply(self.scratch, wind * field[INNER], out=out)
        out += 0.05 * laplacian(field)

    def step(self, wind, dt=0.5):
        self.rate(self.field, wind, self.rates[0])
        self.trial[INNER] = self.field[INNER] + dt * self.rates[0]
        self.rate(self.trial, wind, self.rates[1])
        self.field[INNER] += dt / 2 * (self.rates[0] + self.rates[1])
        self.steps_taken += 1


def solver_object(steps=250):
    solver = Transport(180)

    def remaining(start, wind):
        solver.field[INNER] = start
        for _ in range(steps):
            solver.step(wind)
        return comm.allreduce(np.sum(solver.field[INNER] ** 2))

    return remaining, (uniform(0.5, 1.0, 180, 180), uniform(0.2, 0.6, 180, 180))


PROGRAMS = [
    small_grid,
    seismic,
    lattice_boltzmann,
    conjugate_gradients,
    shallow_water,
    spectral,
    unstructured,
]
PROGRAMS += [particles, plasma, training, python_loops, upwind, orthogonalising]
PROGRAMS += [printing, solver_object]
