"""The determinant, whose derivative is the matrix of cofactors at any rank.

That matrix is det(A) inv(A).T wherever both are finite and the determinant is not zero, however
nearly singular A is. Otherwise, and for the second derivative, A = U S V^H reduces the problem to a
diagonal matrix, whose minors are products of its entries. No singular value and no gap between two
is divided by.
"""

import jax.numpy as jnp
from jax import Array, lax

from mpiad.functions.rule import with_tangents


def _diagonalised(a: Array) -> tuple[Array, Array, Array, Array]:
    """L and R such that L A R is diagonal, and the minors of that diagonal matrix.

    The minors are det(A) with each one of the diagonal's entries left out, and with each two. They
    are summed as logarithms, with the zeros counted apart.
    """
    rows = _largest(a, -1)
    # Without this scaling the small singular values would have few digits.
    columns = _largest(a / rows, -2)
    u, s, vh = jnp.linalg.svd(a / rows / columns, full_matrices=False)
    logs = jnp.log(jnp.where(s == 0, 1, s))
    is_zero = (s == 0).astype(s.dtype)
    total = logs.sum(-1) + jnp.log(rows).sum((-2, -1)) + jnp.log(columns).sum((-2, -1))
    zeros = is_zero.sum(-1)
    total = total[..., None] - logs
    zeros = zeros[..., None] - is_zero
    phase = jnp.linalg.det(u @ vh)[..., None]
    singles = phase * jnp.where(zeros > 0, 0, jnp.exp(total))
    is_void = (zeros[..., None] > is_zero[..., None, :]) | jnp.eye(s.shape[-1], dtype=bool)
    pairs = phase[..., None] * jnp.where(is_void, 0, jnp.exp(total[..., None] - logs[..., None, :]))
    return (u.conj() / rows).mT, (vh.conj() / columns).mT, singles, pairs


def _largest(a: Array, axis: int) -> Array:
    largest = jnp.max(jnp.abs(a), axis, keepdims=True)
    return jnp.where(largest > 0, largest, 1)


def _by_singular_values(a: Array) -> Array:
    left, right, singles, _ = _diagonalised(a)
    return ((right * singles[..., None, :]) @ left).mT


def _by_inverse(a: Array) -> Array:
    determinant = jnp.linalg.det(a)[..., None, None]
    cofactors = determinant * jnp.linalg.inv(a).mT
    is_regular = jnp.all(determinant != 0) & jnp.all(jnp.isfinite(cofactors))
    return lax.cond(is_regular, lambda: cofactors, lambda: _by_singular_values(a))


def _cofactors_dot(a_dot: Array, _: Array, a: Array) -> Array:
    left, right, _, pairs = _diagonalised(a)
    change = left @ a_dot @ right
    diagonal = pairs @ jnp.diagonal(change, 0, -2, -1)[..., None]
    return (right @ (diagonal * jnp.eye(a.shape[-1], dtype=a.dtype) - pairs * change) @ left).mT


_large_cofactors = with_tangents(_by_inverse, _cofactors_dot)


def _cofactors(a: Array) -> Array:
    match a.shape[-1]:
        case 0 | 1:
            return jnp.ones_like(a)
        case 2:
            signs = jnp.broadcast_to(jnp.array([[1, -1], [-1, 1]], a.dtype), a.shape)
            return jnp.flip(a, (-2, -1)) * signs
        case 3:
            return jnp.cross(jnp.roll(a, -1, -2), jnp.roll(a, -2, -2))
    return _large_cofactors(a)


det = with_tangents(jnp.linalg.det, lambda dot, _, a: jnp.sum(_cofactors(a) * dot, (-2, -1)))
