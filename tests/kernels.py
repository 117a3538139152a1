"""Kernels as people write them.

Each entry of `CALLS` is a function of a square matrix and a vector.
"""

import cmath
import math
from collections import namedtuple

import numba
import numpy as np
from numba import literal_unroll, njit, prange
from numba.experimental import jitclass
from numba.extending import register_jitable

WEIGHTS, ORDER = np.array([0.25, 0.5, 0.25]), 3
Model = namedtuple("Model", "rate field steps")


@njit(fastmath=True)
def gemm(alpha, c, a, b):
    for i in range(c.shape[0]):
        c[i] *= 0.5
        for k in range(a.shape[1]):
            for j in range(c.shape[1]):
                c[i, j] += alpha * a[i, k] * b[k, j]


@njit
def jacobi(u, rate, steps=3):
    new = u.copy()
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = u[i, j] + rate * u[i, j] * (
                    u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                )
        u, new = new, u
    return u


@njit
def seidel(u):
    n, m = u.shape
    for i in range(1, n - 1):
        for j in range(m - 2, 0, -1):
            u[i, j] = (u[i - 1, j] * u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4


@njit
def lu(a):
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@njit
def cholesky(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        total = a[i, i]
        for k in range(i):
            total -= a[i, k] ** 2
        if total <= 0:
            raise ValueError("not definite")
        a[i, i] = math.sqrt(total)


@njit
def triangular_solve(a, b):
    x = np.empty_like(b)
    for i in range(len(b) - 1, -1, -1):
        x[i] = (b[i] - (a[i, i + 1 :] * x[i + 1 :]).sum()) / a[i, i]
    return x


@njit
def thomas(line, off):
    ratios = np.zeros(len(line))
    for i in range(1, len(line)):
        pivot = 1 + 2 * off - off * ratios[i - 1]
        ratios[i], line[i] = off / pivot, (line[i] + off * line[i - 1]) / pivot
    for i in range(len(line) - 2, -1, -1):
        line[i] += ratios[i] * line[i + 1]


@njit
def adi(u, off):
    for row in u:
        thomas(row, off)
    for j in range(u.shape[1]):
        thomas(u[:, j], off)


@njit
def jumps(a, x):
    total, found = 0, -1
    for i, row in enumerate(a):
        if i == 1:
            continue
        j = 0
        while True:
            total = (
                total * 0.9 + row[j] * x[j] if row[j] > 0.9 and j % 2 else total + math.sin(row[j])
            )
            j += 1
            if j == len(row) or (0.6 < row[j] < 0.8):
                break
            if i == 4 and j == 2:
                return total * x[0], i
        found = j
    return total, found


@njit(parallel=True)
def spread(x, cells, out):
    total = 0.0
    for i in prange(len(x)):
        for k in range(ORDER):
            out[i] += WEIGHTS[k] * x[cells[i] + k - 1] ** 3
        total += np.exp(-out[i])
    return total


@njit
def whole_arrays(a, x):
    y = np.where(x > 1, x, x * x) + a @ x / np.linalg.norm(x)
    b = (a.T * y).sum(axis=0) + np.roll(np.cumsum(x), 1) - np.abs(x - 1).max()
    b[1:] += b[:-1]
    b[b > 40] = 40.0
    for _ in range(2):
        b = np.tanh(b / 30) * x.mean() + np.clip(x, 0.8, 1.2)
    return np.concatenate((b[np.array([2, 0, 2])], np.diff(y), a.reshape(-1)[::7]))


@njit
def waves(x, shift):
    z = np.zeros(len(x), np.complex128)
    for i in range(len(x)):
        z[i] = cmath.exp(1j * x[i]) * z[i - 1].conjugate() + complex(x[i], shift) ** 2 / (
            2 + 1j * shift
        )
    return abs(z[-1]) + z[1].imag, z


@njit
def shifted_product(out, a, b):
    for i in range(len(out)):
        out[i] = a[i] * b[i]


def with_a_closure(power):
    @njit
    def step(model, source=None):
        value = model.rate
        for _ in range(model.steps):
            for weight, x in zip(WEIGHTS, model.field):
                value = max(min(value * x**power, 2.0), weight) + (0 if source is None else source)
        return value

    return step


@numba.vectorize(["f8(f8, f8)"])
def harmonic(a, b):
    return a * b / (a + b) if a > 0.8 else b


@njit("f8(f8[:], i4)")
def declared(x, n):
    return harmonic(x, x[n]).prod()


@jitclass([("stiffness", numba.float64), ("rest", numba.float64[:])])
class Springs:
    def __init__(self, stiffness, rest):
        self.stiffness, self.rest = stiffness, rest

    def stretch(self, x, i):
        return x[i] - self.rest[i]

    def energy(self, x):
        total = 0.0
        for i in range(len(x)):
            total += self.stiffness * self.stretch(x, i) ** 2
        return total


@jitclass(
    [
        ("rate", numba.float64),
        ("u", numba.float64[:]),
        ("old", numba.float64[:]),
        ("steps", numba.int32),
    ]
)
class Solver:
    def __init__(self, rate, u):
        self.rate, self.u, self.old, self.steps = rate / 4, u, np.zeros(len(u)), 0

    def step(self):
        self.old, self.u = self.u, self.u - self.rate * self.u**2 + self.old / 2
        self.steps += 1

    def run(self, count):
        for i in range(count):
            self.step()
            if i:
                self.rate *= self.u[0]


@numba.guvectorize(
    ["void(f4[:], f4, f4[:], f4[:])", "void(f8[:], f8, f8[:], f8[:])"], "(n),()->(n),()"
)
def filtered(x, weight, out, last):
    last[0] = 0
    for i in range(len(x)):
        out[i] = last[0] = last[0] * weight + x[i]


@register_jitable
def squares(items):
    total = 0.0
    for item in literal_unroll(items):
        total += item * item
    return total


@numba.stencil(cval=1.0)
def smoothed(u, rate):
    return u[-1, 0] * u[0, 2] + rate * u[0, 0]


@njit(locals={"whole": numba.int32})
def constructs(rows, a, x):
    def scaled(value, factor=2.0):
        return value * factor * x[2]

    total, whole, found = squares((1, x[4])), 3 * x[0], []
    for at, value in np.ndenumerate(smoothed(a, x[1])):
        total += scaled(value) * at[0] / 9
    for i, j in np.ndindex(2, 3):
        if j in (0, 2):
            found.append(rows[i][j] * whole)
    for value in a.flat:
        if value > 2:
            break
    else:
        total *= x[0]
    # In one statement with the product, numba cannot compile this on Python 3.13.
    weights = np.array([value * x[5] for value in found])
    return total * weights


@njit
def selections(a, x):
    y = np.interp(x, np.linspace(x[0] / 9, 2, 6), a[0])
    y[x > 1] *= x[0]
    return np.hstack((y, np.sort(x), np.convolve(x, np.diag(a, 3))))


@njit
def solved(a, x):
    return np.linalg.solve(a, x)


def through_a_solver(a, x):
    solver = Solver(x[0], a[0])
    solver.old[:] = x
    solver.run(2)
    solver.rate += x[1] / 9
    solver.run(1)
    return solver.u * solver.rate * solver.steps


def after(kernel, array, *args):
    kernel(array, *args)
    return array


def dominant(a):
    return a + len(a) * np.eye(len(a))


def through_gemm(a, x):
    gemm(x[0], c := np.asfortranarray(a * 2), a, a.T)
    return c


def through_prange(a, x):
    total = spread(x, np.array([1, 3, 3, 0, 2, 4]), out := a[:, 2])
    return out * total


def through_waves(a, x):
    size, z = waves(x, a[0, 0])
    return size * (z.real + 2 * z.imag)


def overlapping(a, x):
    shifted_product(x[1:], x[:-1], x[1:])
    shifted_product(a[0], a[0], a[0])
    return a * x


STEP, SPRINGS = with_a_closure(1.5), Springs(3.0, np.arange(6.0))
CALLS = {
    "gemm": through_gemm,
    "jacobi": lambda a, x: jacobi(a, x[0] / 9) + a,
    "seidel": lambda a, x: after(seidel, a * x),
    "lu": lambda a, x: after(lu, dominant(a * x)),
    "cholesky": lambda a, x: after(cholesky, dominant(a @ a.T * x[0])),
    "triangular solve": lambda a, x: triangular_solve(dominant(a), x),
    "adi": lambda a, x: after(adi, a, x[1]),
    "jumps": lambda a, x: math.prod(jumps(a, x)),
    "prange": through_prange,
    "whole arrays": whole_arrays,
    "complex": through_waves,
    "overlapping": overlapping,
    "tuples": lambda a, x: STEP(Model(a[0, 0], x, 2), source=a[1, 1] / 9),
    "vectorize": lambda a, x: harmonic(a, x) + declared(x[::-1], 2),
    "jitclass": lambda a, x: SPRINGS.energy(a[0] * x),
    "fields": through_a_solver,
    "guvectorize": lambda a, x: math.prod(filtered(a, x)),
    "constructs": lambda a, x: constructs([a[0], a[1]], a, x),
    "selections": selections,
    "solve": solved,
}
