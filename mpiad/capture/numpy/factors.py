"""The JAX functions behind decompositions, with finite derivatives where values meet.

`first` gives, for each eigenvalue or singular value, the position of the first that equals it.
Within such a cluster the rules take the vectors not to turn. That is right for the other vectors to
first order. With `refines` the tangent's equation is solved once more, on what the first solution
leaves of it, which makes it right to second order too.
"""

from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpiad.capture.numpy.numpy_functions import hermitian

A = TypeVar("A", np.ndarray, Array)


def tolerance(dtype: np.dtype) -> float:
    """The relative distance below which two eigenvalues count as one.

    Closer than that, rounding would swamp their vectors' slopes.
    """
    return float(np.finfo(dtype).eps) ** (2 / 3)


def sorting_key(w: A) -> A:
    """An order of complex numbers in which neither conjugates nor opposites tie."""
    return w.real + w.imag / np.e


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def _diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def _reciprocal(x: Array, is_zero: Array) -> Array:
    return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))


def _inverse_gaps(w: Array, first: Array) -> Array:
    is_same = first[..., None, :] == first[..., :, None]
    return _reciprocal(w[..., None, :] - w[..., :, None], is_same)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eigen(refines: bool, a: Array, first: Array, ranks: Array | None) -> tuple[Array, ...]:
    """The eigenvalues and eigenvectors of `a`.

    `ranks` is None for a Hermitian matrix. For any other it puts the eigenvalues in the real run's
    order.
    """
    if ranks is None:
        return tuple(jnp.linalg.eigh(a, symmetrize_input=False))
    w, v = jnp.linalg.eig(a)
    order = jnp.take_along_axis(jnp.argsort(sorting_key(w)), ranks, -1)
    return jnp.take_along_axis(w, order, -1), jnp.take_along_axis(v, order[..., None, :], -1)


@_eigen.defjvp
def _eigen_jvp(
    refines: bool, primals: tuple[Array, Array, Array | None], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    a, first, ranks = primals
    w, v = _eigen(refines, a, first, ranks)
    inverse = adjoint(v) if ranks is None else jnp.linalg.inv(v)

    def solve(residual: Array) -> tuple[Array, Array]:
        projected = inverse @ residual
        return _diagonal(projected), v @ (_inverse_gaps(w, first) * projected)

    residual = tangents[0] @ v
    w_dot, v_dot = solve(residual)
    if refines:
        v_dot += solve(residual + a @ v_dot - v_dot * w[..., None, :] - v * w_dot[..., None, :])[1]
    return (w, v), (w_dot.real if ranks is None else w_dot, v_dot)


def eigh(
    first: Array, a: Array, b: Array | None = None, *, lower: bool, refines: bool
) -> list[Array]:
    """The eigenvalues and eigenvectors of a Hermitian matrix, or of the pair `a` and `b`."""
    if b is None:
        return list(_eigen(refines, hermitian(a, lower), first, None))
    back = adjoint(jnp.linalg.inv(lax.linalg.cholesky(hermitian(b, lower))))
    w, v = _eigen(refines, adjoint(back) @ hermitian(a, lower) @ back, first, None)
    return [w, back @ v]


def eig(first: Array, ranks: Array, a: Array, *, refines: bool) -> list[Array]:
    w, v = _eigen(refines, a, first, ranks)
    return [w, v / jnp.sqrt(jnp.sum((v * v.conj()).real, -2, keepdims=True))]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _singular(refines: bool, a: Array, first: Array, is_zero: Array) -> tuple[Array, ...]:
    """The singular values of `a`, and its left and right singular vectors as columns."""
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return s, u, adjoint(vh)


@_singular.defjvp
def _singular_jvp(
    refines: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    a, first, is_zero = primals
    s, u, v = _singular(refines, a, first, is_zero)
    row = s[..., None, :]
    column = s[..., :, None]
    inverse = _reciprocal(s, is_zero)[..., None, :]
    is_same = first[..., None, :] == first[..., :, None]
    weights = _reciprocal(row - column, is_same) * _reciprocal(row + column, is_same)

    def solve(left: Array, right: Array) -> tuple[Array, Array, Array]:
        p, q = adjoint(u) @ left, adjoint(v) @ right
        u_turn = weights * (row * p + column * q)
        v_turn = weights * (column * p + row * q)
        if jnp.iscomplexobj(a):  # The two sides share the change of each pair's phase.
            turn = jnp.eye(s.shape[-1], dtype=s.dtype) * (p - q) * inverse / 4
            u_turn, v_turn = u_turn + turn, v_turn - turn
        u_dot, v_dot = u @ u_turn, v @ v_turn
        if a.shape[-2] > a.shape[-1]:
            u_dot += (left - u @ p) * inverse
        if a.shape[-2] < a.shape[-1]:
            v_dot += (right - v @ q) * inverse
        return _diagonal(p).real, u_dot, v_dot

    left, right = tangents[0] @ v, adjoint(tangents[0]) @ u
    s_dot, u_dot, v_dot = solve(left, right)
    if refines:
        _, u_more, v_more = solve(
            left + a @ v_dot - u_dot * row - u * s_dot[..., None, :],
            right + adjoint(a) @ u_dot - v_dot * row - v * s_dot[..., None, :],
        )
        u_dot, v_dot = u_dot + u_more, v_dot + v_more
    return (s, u, v), (s_dot, u_dot, v_dot)


def svd(first: Array, is_zero: Array, a: Array, *, refines: bool) -> list[Array]:
    return list(_singular(refines, a, first, is_zero))


def qr(signs: Array, a: Array) -> list[Array]:
    """Q and R with these signs on R's diagonal, and whether no sign was flipped at full rank."""
    k = min(a.shape[-2:])
    q, r = jnp.linalg.qr(a[..., :k])
    diagonal = _diagonal(r).real
    flips = (jnp.where(diagonal < 0, -1, 1) * signs).astype(a.dtype)
    q, r = q * flips[..., None, :], r * flips[..., :, None]
    is_regular = jnp.abs(diagonal) > tolerance(a.dtype) * jnp.max(jnp.abs(a[..., :k]), -2)
    return [
        q,
        jnp.concatenate([r, adjoint(q) @ a[..., k:]], -1),
        jnp.all((flips == 1) & is_regular),
    ]


def settled(w: Array, first: Array, is_zero: Array, slack: Array) -> Array:
    """The values `w`, with the members of each cluster made equal.

    `slack` is zero, and is a lost value. It gets a cotangent, and so raises an error, unless the
    members' cotangents are equal too.
    """
    is_same = (first[..., None, :] == first[..., :, None]).astype(w.dtype)
    means = jnp.sum(is_same * w[..., None, :], -1) / jnp.sum(is_same, -1)
    mean = jnp.take_along_axis(means, first, -1)
    leads = jnp.arange(w.shape[-1]) == first
    slack, others = jnp.where(leads & ~is_zero, 0, slack), jnp.where(leads, 0, slack)
    # The leader's share is exactly the opposite of each other member's.
    balance = jnp.sum(is_same * others[..., None, :], -1)
    at_zero = slack + (mean - lax.stop_gradient(mean))
    return jnp.where(is_zero, at_zero, mean + jnp.where(leads, -balance, slack))


def are_apart(w: Array, *, from_zero: bool) -> Array:
    """Whether sorted values form no cluster. Singular values must also be apart `from_zero`."""
    gaps = -jnp.diff(w, append=0) if from_zero else jnp.diff(w)
    return jnp.all(gaps > tolerance(w.dtype) * jnp.max(jnp.abs(w), -1, keepdims=True))


def phases(v: Array, pivots: Array, signs: Array) -> list[Array]:
    """Factors that make each column's pivot real, with the given sign, and whether all are one."""
    entries = jnp.take_along_axis(v, pivots[..., None, :], -2)
    entries = jnp.where(entries == 0, 1, entries)
    units = entries.conj() / jnp.abs(entries) if jnp.iscomplexobj(v) else jnp.sign(entries)
    factors = units * signs[..., None, :].astype(v.dtype)
    return [factors, jnp.all(factors.real > 0)]


def columns(x: Array, *, start: int, stop: int) -> Array:
    return x[..., start:stop]


def patched(x: Array, is_undefined: Array, real: Array) -> Array:
    """`x`, widened to the shape of `real`, from which it takes what has no derivative."""
    widths = [(0, wanted - given) for wanted, given in zip(real.shape, x.shape)]
    return jnp.where(is_undefined, real, jnp.pad(x, widths))
