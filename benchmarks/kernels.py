"""Short textbook kernels in NumPy, for one rank. `costs.py` runs them.

Each function returns an objective and its arguments. Its one parameter sets the size.
"""

import numpy as np


def uniform(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape)


def dominant(n):
    """A symmetric matrix that needs no pivoting."""
    return (uniform(n, n) + uniform(n, n).T) / n + 3 * np.eye(n)


def cholesky(n=400):
    def objective(matrix):
        a = matrix.copy()
        for j in range(n):
            a[j, j] = np.sqrt(a[j, j] - a[j, :j] @ a[j, :j])
            a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]
        return np.sum(np.tril(a))

    return objective, (dominant(n),)


def lu(n=300):
    def objective(matrix):
        a = matrix.copy()
        for k in range(n - 1):
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return np.sum(a**2)

    return objective, (dominant(n),)


def covariance(n=300):
    def objective(samples):
        centred, result = samples - samples.mean(axis=0), np.zeros((n, n))
        for i in range(n):
            result[i, i:] = result[i:, i] = centred[:, i] @ centred[:, i:] / (len(samples) - 1)
        return np.sum(result**2)

    return objective, (uniform(2 * n, n),)


def forward_substitution(n=2000):
    def objective(lower, b):
        x = np.zeros(n)
        for i in range(n):
            x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
        return x @ x

    return objective, (np.tril(dominant(n)), uniform(n))


def two_products(n=3000):
    def objective(a, x):
        return np.sum((a @ x) @ a)

    return objective, (uniform(n, n) / n, uniform(n))


def three_point_stencil(steps=1500):
    def objective(start):
        a, b = start.copy(), start.copy()
        for _ in range(steps):
            b[1:-1] = (a[:-2] + a[1:-1] + a[2:]) / 3
            a, b = b, a
        return a @ a

    return objective, (uniform(4000),)


def gram_schmidt(n=200):
    def objective(columns):
        q, r = columns.copy(), np.zeros((n, n))
        for k in range(n):
            r[k, k] = np.linalg.norm(q[:, k])
            q[:, k] /= r[k, k]
            r[k, k + 1 :] = q[:, k] @ q[:, k + 1 :]
            q[:, k + 1 :] -= q[:, k, None] * r[k, k + 1 :]
        return np.sum(r) + np.sum(q**3)

    return objective, (uniform(2 * n, n),)


def jacobi_2d(steps=120):
    def objective(start):
        u = start.copy()
        for _ in range(steps):
            u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return np.sum(u**2)

    return objective, (uniform(300, 300),)


def softmax(n=4000):
    def objective(scores):
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.sum((odds / odds.sum(axis=1, keepdims=True)) ** 2)

    return objective, (3 * uniform(n, 500),)


def tridiagonal(n=300):
    """Thomas's algorithm, for many right-hand sides at once."""

    def objective(diagonal, sides):
        d, x = diagonal.copy(), sides.copy()
        for i in range(1, n):
            d[i] -= 1 / d[i - 1]
            x[i] += x[i - 1] / d[i - 1]
        x[-1] /= d[-1]
        for i in range(n - 2, -1, -1):
            x[i] = (x[i] + x[i + 1]) / d[i]
        return np.sum(x**2)

    return objective, (2 + uniform(n), uniform(n, 2000))


def matrix_chain(n=500):
    def objective(a, b, c):
        return np.sum((1.5 * a @ b @ c + 1.2 * c) ** 2)

    return objective, (uniform(n, n) / n, dominant(n), uniform(n, n + 1))


PROGRAMS = [
    cholesky,
    lu,
    covariance,
    forward_substitution,
    two_products,
    three_point_stencil,
    gram_schmidt,
    jacobi_2d,
]
PROGRAMS += [softmax, tridiagonal, matrix_chain]
