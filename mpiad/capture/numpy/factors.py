"""The JAX functions behind decompositions.

Their derivatives stay finite where eigenvalues or singular values meet.

`first` gives, for each eigenvalue, the position of the first that equals it. Within such a cluster
the rules take the vectors not to turn. That is right for the other vectors to first order; with
`refines`, to second order too.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.capture.numpy.numpy_functions import hermitian


def tolerance(dtype: Any) -> float:
    """The relative distance below which two eigenvalues count as one.

    Rounding would swamp their vectors' slopes.
    """
    return float(np.finfo(dtype).eps) ** (2 / 3)


def sorting_key(w: Any) -> Any:
    """An order of complex numbers in which neither conjugates nor opposites tie."""
    return w.real + w.imag / np.e


def adjoint(x: Any) -> Any:
    return x.mT.conj()


def _diagonal(x: Any) -> Any:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def _reciprocal(x: Any, is_zero: Any) -> Any:
    return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))


def _inverse_gaps(w: Any, first: Any) -> Any:
    return _reciprocal(
        w[..., None, :] - w[..., :, None], first[..., None, :] == first[..., :, None]
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eigen(refines: bool, a: Any, first: Any, ranks: Any) -> Any:
    """`ranks` is None for a Hermitian matrix.

    For any other it puts the eigenvalues in the real run's order.
    """
    if ranks is None:
        return tuple(jnp.linalg.eigh(a, symmetrize_input=False))
    w, v = jnp.linalg.eig(a)
    order = jnp.take_along_axis(jnp.argsort(sorting_key(w)), ranks, -1)
    return jnp.take_along_axis(w, order, -1), jnp.take_along_axis(v, order[..., None, :], -1)


@_eigen.defjvp
def _eigen_jvp(refines: bool, primals: Any, tangents: Any) -> Any:
    a, first, ranks = primals
    w, v = _eigen(refines, a, first, ranks)
    inverse = adjoint(v) if ranks is None else jnp.linalg.inv(v)

    def solve(residual: Any) -> tuple[Any, Any]:
        projected = inverse @ residual
        return _diagonal(projected), v @ (_inverse_gaps(w, first) * projected)

    w_dot, v_dot = solve(residual := tangents[0] @ v)
    if refines:
        v_dot += solve(residual + a @ v_dot - v_dot * w[..., None, :] - v * w_dot[..., None, :])[1]
    return (w, v), (w_dot.real if ranks is None else w_dot, v_dot)


def eigh(first: Any, a: Any, b: Any = None, *, lower: bool, refines: bool) -> list[Any]:
    if b is None:
        return list(_eigen(refines, hermitian(a, lower), first, None))
    back = adjoint(jnp.linalg.inv(lax.linalg.cholesky(hermitian(b, lower))))
    w, v = _eigen(refines, adjoint(back) @ hermitian(a, lower) @ back, first, None)
    return [w, back @ v]


def eig(first: Any, ranks: Any, a: Any, *, refines: bool) -> list[Any]:
    w, v = _eigen(refines, a, first, ranks)
    return [w, v / jnp.sqrt(jnp.sum((v * v.conj()).real, -2, keepdims=True))]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _singular(refines: bool, a: Any, first: Any, is_zero: Any) -> Any:
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return s, u, adjoint(vh)


@_singular.defjvp
def _singular_jvp(refines: bool, primals: Any, tangents: Any) -> Any:
    a, first, is_zero = primals
    s, u, v = _singular(refines, a, first, is_zero)
    row, column, inverse = s[..., None, :], s[..., :, None], _reciprocal(s, is_zero)[..., None, :]
    is_same = first[..., None, :] == first[..., :, None]
    weights = _reciprocal(row - column, is_same) * _reciprocal(row + column, is_same)

    def solve(left: Any, right: Any) -> tuple[Any, Any, Any]:
        p, q = adjoint(u) @ left, adjoint(v) @ right
        turn = (
            jnp.eye(s.shape[-1], dtype=s.dtype) * (p - q) * inverse / 4
            if jnp.iscomplexobj(a)
            else None
        )
        u_turn, v_turn = weights * (row * p + column * q), weights * (column * p + row * q)
        u_dot, v_dot = (
            (u @ u_turn, v @ v_turn) if turn is None else (u @ (u_turn + turn), v @ (v_turn - turn))
        )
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


def svd(first: Any, is_zero: Any, a: Any, *, refines: bool) -> list[Any]:
    return list(_singular(refines, a, first, is_zero))


def qr(signs: Any, a: Any) -> list[Any]:
    """Also says whether the signs were those of the real run, and the rank is full."""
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


def settled(w: Any, first: Any, is_zero: Any, slack: Any) -> Any:
    """Makes the members of a cluster equal.

    `slack` is zero, and gets a cotangent unless theirs are equal too.
    """
    is_same = (first[..., None, :] == first[..., :, None]).astype(w.dtype)
    mean = jnp.take_along_axis(
        jnp.sum(is_same * w[..., None, :], -1) / jnp.sum(is_same, -1), first, -1
    )
    leads = jnp.arange(w.shape[-1]) == first
    slack, others = jnp.where(leads & ~is_zero, 0, slack), jnp.where(leads, 0, slack)
    # The leader's share is exactly the opposite of each other member's.
    balance = jnp.sum(is_same * others[..., None, :], -1)
    return jnp.where(
        is_zero, slack + (mean - lax.stop_gradient(mean)), mean + jnp.where(leads, -balance, slack)
    )


def are_apart(w: Any, *, from_zero: bool) -> Any:
    gaps = -jnp.diff(w, append=0) if from_zero else jnp.diff(w)
    return jnp.all(gaps > tolerance(w.dtype) * jnp.max(jnp.abs(w), -1, keepdims=True))


def phases(v: Any, pivots: Any, signs: Any) -> list[Any]:
    """The factors that make one entry of each column real, with the given sign, and whether they
    are all one.
    """
    entries = jnp.take_along_axis(v, pivots[..., None, :], -2)
    entries = jnp.where(entries == 0, 1, entries)
    units = entries.conj() / jnp.abs(entries) if jnp.iscomplexobj(v) else jnp.sign(entries)
    factors = units * signs[..., None, :].astype(v.dtype)
    return [factors, jnp.all(factors.real > 0)]


def columns(x: Any, *, start: int, stop: int) -> Any:
    return x[..., start:stop]


def patched(x: Any, is_undefined: Any, real: Any) -> Any:
    """`x`, widened to the shape of `real`, from which it takes what has no derivative."""
    widths = [(0, wanted - given) for wanted, given in zip(real.shape, x.shape)]
    return jnp.where(is_undefined, real, jnp.pad(x, widths))
