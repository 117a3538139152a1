"""How printed adjoints read: the user's functions, names and loops, and nothing that is not needed.

Each module is also compared with central differences, at other arguments than it was printed for.
"""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import comm, random, rank, size

import mpiad
from mpiad import ops

CELLS = 24
h = 1 / CELLS
dt = 0.2 * h**2
west, east = (rank - 1) % size, (rank + 1) % size


@pytest.fixture
def printed(tmp_path):
    def printed(fn, *shapes, convert=lambda x: x):
        def draw(seed):
            return [random(*shape, seed=seed + n) for n, shape in enumerate(shapes)]

        options = {"argnums": tuple(range(len(shapes))), "replicated": ()}
        source = mpiad.adjoint_source(fn, *map(convert, draw(0)), **options)
        source.save(tmp_path / "adjoint.py")
        args, dots = draw(10), draw(20)
        value, bars = runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"](*args)
        at, ahead, behind = (
            float(fn(*(convert(x + step * dot) for x, dot in zip(args, dots))))
            for step in (0, 1e-6, -1e-6)
        )
        slope = comm.allreduce(sum(map(np.vdot, bars, dots)))
        np.testing.assert_allclose([value, slope], [at, (ahead - behind) / 2e-6], rtol=1e-6)
        return str(source)

    return printed


def functions(text):
    """The code of each function that is not one of the module's helpers, without its comments."""
    own = ast.parse(text.partition("\ndef checked(")[0]).body
    return {node.name: ast.unparse(node) for node in own if isinstance(node, ast.FunctionDef)}


def exchange(u):
    comm.Sendrecv(u[-2:-1], east, recvbuf=u[:1], source=west)
    comm.Sendrecv(u[1:2], west, recvbuf=u[-1:], source=east)


def rate(u, nu):
    exchange(u)
    return nu * (u[2:] - 2 * u[1:-1] + u[:-2]) / h**2 - u[1:-1] * (u[2:] - u[:-2]) / (2 * h)


def burgers(u, nu):
    half = u.copy()
    for step in range(30):
        half[1:-1] = u[1:-1] + dt / 2 * rate(u, nu)
        u[1:-1] += dt * rate(half, nu)
        if step % 10 == 0:
            peak = comm.reduce(np.abs(u).max(), op=MPI.MAX)
            mean = comm.allreduce(u.mean()) / size
            print(f"step {step}: mean {mean:.3f}, peak {peak}")
    return comm.allreduce((rank + 1) * np.sum(u[1:-1] ** 2))


@pytest.mark.ranks(3)
def test_functions_names_and_the_time_loop_survive(printed):
    text = printed(burgers, (8,), ())
    found = functions(text)
    assert list(found)[2:] == ["exchange", "exchange_adjoint", "rate", "rate_adjoint"]
    assert re.findall(r"range\(\d+\)", found["sweeps"]) == ["range(30)"] * 2
    assert found["sweeps"].count("rate_adjoint(") == 2
    assert "\nCELLS = 24\nh = 1 / CELLS\ndt = 0.2 * h**2\n" in text
    assert "/ h ** 2" in found["rate_adjoint"] and "dt / 2 *" in found["sweeps"]
    assert "dest=west" in found["exchange_adjoint"]
    assert "west = (comm.rank - 1) % comm.size" in text
    assert not re.search(r"\d\.\d{6}|peak|MAX|Nearby", text)
    assert found["sweeps"].count("comm.allreduce(") == 2
    if rank == 0 and (ruff := Path(sys.executable).with_name("ruff")).exists():
        command = [ruff, "check", "--isolated", "--no-cache", "--select=F", "-"]
        assert subprocess.run(command, input=text, text=True).returncode == 0


class Line:
    """Its methods leave messages open, change their arguments, and return views of those."""

    def __init__(self):
        self.weight = 1 / rank if rank else 0.5

    def begin(self, u):
        self.inbox = np.empty(1)
        return [comm.Irecv(self.inbox, west), comm.Isend(u[-1:].copy(), east)]

    def end(self, u, requests):
        MPI.Request.Waitall(requests)
        u[:1] *= np.cos(self.inbox)

    def smooth(self, u, rounds, omega):
        for _ in range(rounds):
            u[1:] += omega * np.sin(u[:-1] * u[1:])
        return u[1:]

    def kick(self, u, position, owner):
        if rank == owner:
            u[position] *= self.weight * u[0]
        u *= np.cos(u[::-1] / 3)

    def loss(self, u):
        total = 0
        for _ in range(6):
            before = u.copy()
            requests = self.begin(u)
            total += self.smooth(u, 5, 0.1) @ before[1:]
            self.end(u, requests)
            total += self.smooth(before, 7, 0.2) @ u[1:]
        for position in (1, 2, 3):
            self.kick(u, position, position - 1)
        return comm.allreduce(total + u @ u)


@pytest.mark.ranks(3)
def test_calls_that_differ_in_numbers_share_a_function(printed):
    found = functions(printed(Line().loss, (5,)))
    for name in ("begin", "smooth", "end"):
        assert [other for other in found if other.startswith(name)] == [name, f"{name}_adjoint"]
    assert found["sweeps"].count("smooth(") == 2 and "omega * np.sin" in found["smooth"]


def cycle(u, depth):
    if not depth:
        return np.sin(u)
    u = u + np.repeat(cycle(u[::2] * u[1::2], depth - 1), 2) / 4
    return u * u[::-1]


def both(a, b):
    a[0] *= b[1]
    return a * b, b


def terms(u):
    for n in range(3):
        u = np.tanh(u) + n
        yield u


def irregular(u, v):
    w = v
    for step in range(24):
        u, w = both(w, u) if step % 2 else both(u, u + v)
        u = np.tanh(u)
    return np.sum(cycle(u, 2) * w) + sum(term @ v for term in terms(u))


def test_recursion_generators_and_branches_that_alternate(printed):
    assert {"cycle", "cycle_adjoint", "both", "both_adjoint"} <= {
        *functions(printed(irregular, (8,), (8,)))
    }


def swapping(start):
    u, new, total = start, start, 0
    for _ in range(9):
        new = np.sin(2 * u) * new
        total += new @ u
        u = np.cos(new)  # Nothing reads the last one.
    return total


def test_first_and_last_iterations_stay_in_their_loop(printed):
    sweeps = functions(printed(swapping, (4,)))["sweeps"]
    assert sweeps.count("in range(9)") == sweeps.count("total += ") == 1


def test_a_name_is_printed_only_for_its_own_number(printed):
    dx = dy = 0.5
    np_, constants = 3.0, {"two words": 7.0}

    def scaled(x, dx):
        return np.sin(x * dx)

    def fn(x):
        factor = x[0] * 0 + 0.25  # It is active, though it equals the number below.
        x = factor * x * 0.25 + x**2 / dx + x**3 / dy
        for weight in (0.3, 0.7):
            x = x * weight + np_
        return np.sum(scaled(x, dx / 3) * constants["two words"] + scaled(x, 0.9) / dx)

    text = printed(fn, (3,))
    assert "x**2 / dx + x**3 / dy" in text and "\ntwo_words = 7.0\n" in text
    assert not re.search(r"(?m)^(factor|weight)\w* = ", text)


def flux(u):
    return u**2 / 2 - ops.sendrecv(u, u, west, east) * h


@jax.jit
def limiter(u):
    return jnp.tanh(u) * u[::-1]


def traced(u):
    u = jax.lax.fori_loop(0, 6, lambda _, u: limiter(u - flux(u) / 4), flux(u))
    return ops.allreduce(jnp.sum(u**2) * (rank + 1), MPI.SUM)


@pytest.mark.ranks(3)
def test_a_traced_program_keeps_its_functions(printed):
    with jax.enable_x64():
        text = printed(traced, (4,), convert=jnp.asarray)
    assert list(functions(text))[2:] == ["flux", "flux_adjoint", "limiter", "limiter_adjoint"]
    assert "\nh = 1 / CELLS\n" in text
