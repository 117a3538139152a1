"""Recording eigenvalue, singular value and QR decompositions.

LAPACK is free to choose signs, phases and, for `eig`, the order. The replay is given the real run's
choices as integers. What has no derivative, such as a vector of a repeated eigenvalue, is lost: an
error only if it is used. `factors` has the JAX functions.

A *cluster* is a set of eigenvalues or singular values that are equal up to rounding. `first` gives,
for each value, the position of the first in its cluster, and `is_zero` says whether that cluster is
at zero. Names that start with `real` are arrays of the real call, which may well be complex.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import give_up, overwriting, with_parameters
from mpiad.capture.numpy import factors
from mpiad.capture.session import Call, Handler, Session, Unsupported, type_of
from mpiad.trace.tape import Op, Value

KINK = "it has no derivative here, since eigenvalues or singular values are repeated or zero."
_UNDEFINED = (
    "it uses vectors that the matrix does not determine: those of repeated or zero\n"
    "eigenvalues or singular values, or those beyond its rank."
)
_BOOLEAN = ((), np.dtype(bool))


class _Decomposition:
    """Makes the real call, and helps to record its results one by one."""

    def __init__(
        self, session: Session, call: Call, *matrices: ArrayLike, overwrites: bool = False
    ) -> None:
        self.session = session
        given = [session.operand(matrix) for matrix in matrices]
        self.dtype = np.result_type(np.float32, *(value.type[1] for value in given))
        if any(len(value.type[0]) < 2 or 0 in value.type[0] for value in given):
            raise Unsupported
        self.inputs = [session.converted(value, (value.type[0], self.dtype)) for value in given]
        self.shape = given[0].type[0]
        with overwriting(session, call, overwrites):
            self.result = call.run()
        # SciPy's LAPACK drivers are not JAX's, and choose other signs.
        if call.function.__module__.startswith("scipy"):
            session.unguardable(given)

    def constants(self, *arrays: ArrayLike) -> list[Value]:
        return [self.session.tape.constant(np.asarray(array)) for array in arrays]

    def lost(self, real: ndarray, reason: str) -> Value:
        """A value like this array that has no derivative, and raises `reason` if it is used."""
        self.session.unguardable(self.inputs)
        return self.session.operand(self.session.lose(np.array(real), self.inputs, reason))

    def values(
        self, w: Value, real: ndarray, first: ndarray, is_zero: ndarray, is_singular: bool = False
    ) -> Value:
        """The eigenvalues or singular values `w`, with clusters settled or guarded against."""
        tape = self.session.tape
        if _has_clusters(first, is_zero):
            slack = self.lost(np.zeros(*w.type), KINK)
            return tape.emit(
                Op(factors.settled), [w, *self.constants(first, is_zero), slack], w.type
            )
        if real.dtype.kind != "c":
            self.session.guard(
                tape.emit(Op.of(factors.are_apart, from_zero=is_singular), [w], _BOOLEAN), True
            )
        return w

    def phases(self, v: Value, real: ndarray, row: int | None = None) -> tuple[Value, ndarray]:
        """The factors that turn the columns of `v` into the real call's, and where none is known.

        LAPACK makes one entry of a complex column real: the one in `row`, or else the largest.
        """
        pivots = np.argmax(np.abs(real) * np.where(real.imag == 0, 1, 0.5), -2)
        if row is not None and real.dtype.kind == "c":
            pivots[...] = row % real.shape[-2]
        entries = np.take_along_axis(real, pivots[..., None, :], -2)[..., 0, :]
        noise = factors.tolerance(real.dtype)
        scale = np.abs(real).max(-2)
        is_complex = np.abs(entries.imag) > noise * scale
        is_free = (
            is_complex
            | (np.abs(entries.real) < np.sqrt(noise) * scale)
            | (np.abs(entries.real) < np.sqrt(noise) * scale)
        )
        operands = [v, *self.constants(pivots, np.where(entries.real < 0, -1, 1))]
        shape = (*pivots.shape[:-1], 1, pivots.shape[-1])
        node = self.session.tape.add(Op(factors.phases), operands, (shape, v.type[1]), _BOOLEAN)
        turns, are_ones = node.outputs
        self.session.guard(are_ones, True)
        return turns, is_free

    def turned(self, v: Value, turns: Value) -> Value:
        return self.session.tape.emit(Op(jnp.multiply), (v, turns), v.type)

    def patched(self, x: Value, real: ndarray, is_undefined: ndarray) -> Value:
        """`x` in the shape of the real call's array, with its undefined entries lost."""
        if x.type[0] == real.shape and not is_undefined.any():
            return x
        if is_undefined.any():
            filler = self.lost(real, _UNDEFINED)
        else:
            filler = self.constants(np.zeros_like(real))[0]
        operands = x, *self.constants(is_undefined), filler
        return self.session.tape.emit(Op(factors.patched), operands, (real.shape, x.type[1]))

    def vectors(
        self, v: Value, real: ndarray, is_repeated: ndarray, row: int | None = None
    ) -> Value:
        """Eigenvectors with the real call's phases, and lost where they are not determined."""
        turns, is_free = self.phases(v, real, row)
        return self.patched(self.turned(v, turns), real, _widened(is_repeated | is_free, real))

    def assign(self, real: ndarray, value: Value) -> None:
        self.session.assign(real, self.session.converted(value, type_of(real)))


def _clusters(w: ndarray, with_zero: bool = False) -> tuple[ndarray, ndarray]:
    """`first` and `is_zero` for these values. Only `with_zero` is a cluster ever at zero."""
    reach = factors.tolerance(w.dtype) * np.abs(w).max(-1, keepdims=True)
    is_close = np.abs(w[..., :, None] - w[..., None, :]) <= reach[..., None]
    first = np.argmax(is_close, -1)
    while True:  # Closeness is not transitive, so a cluster may be a chain.
        lower = np.where(is_close, first[..., None, :], w.shape[-1]).min(-1)
        if (first == lower).all():
            break
        first = lower
    return first, with_zero & (first == first[..., -1:]) & (np.abs(w[..., -1:]) <= reach)


def _has_clusters(first: ndarray, is_zero: ndarray) -> bool:
    return bool(_is_repeated(first).any() or is_zero.any())


def _is_repeated(first: ndarray) -> ndarray:
    return np.sum(first[..., :, None] == first[..., None, :], -1) > 1


def _widened(is_undefined: ndarray, real: ndarray) -> ndarray:
    """Extend flags for the leading columns to a row for all. The other columns are undefined."""
    extra = np.ones((*is_undefined.shape[:-1], real.shape[-1] - is_undefined.shape[-1]), bool)
    return np.concatenate([is_undefined, extra], -1)[..., None, :]


def _hermitian(
    d: _Decomposition,
    lower: bool,
    spectrum: ndarray | None = None,
    subset: Sequence[int] | None = None,
) -> object:
    """Record the results of `eigh`. If they are a `subset`, `spectrum` has all eigenvalues."""
    real_w, real_v = d.result if isinstance(d.result, tuple) else (d.result, None)
    spectrum = real_w if spectrum is None else spectrum
    tape = d.session.tape
    first, is_zero = _clusters(spectrum)
    op = Op.of(factors.eigh, lower=bool(lower), refines=_has_clusters(first, is_zero))
    types = (d.shape[:-1], np.finfo(d.dtype).dtype), (d.shape, d.dtype)
    w, v = tape.add(op, [*d.constants(first), *d.inputs], *types).outputs
    w = d.values(w, spectrum, first, is_zero)
    is_repeated = _is_repeated(first)
    if subset is not None:
        start = int(subset[0])
        stop = int(subset[1]) + 1
        cut = Op.of(factors.columns, start=start, stop=stop)
        is_repeated = is_repeated[..., start:stop]
        w, v = (tape.emit(cut, [x], ((*x.type[0][:-1], stop - start), x.type[1])) for x in (w, v))
    d.assign(real_w, w)
    if real_v is not None:
        d.assign(real_v, d.vectors(v, real_v, is_repeated, 0 if lower else -1))
    return d.result


def _general(session: Session, call: Call, a: ArrayLike, overwrites: bool = False) -> object:
    """Make and record a call of `eig` or `eigvals`."""
    matrix = np.array(a)
    d = _Decomposition(session, call, a, overwrites=overwrites)
    real_w, real_v = d.result if isinstance(d.result, tuple) else (d.result, None)
    basis = np.linalg.eig(matrix)[1] if real_v is None else real_v
    is_defective = np.linalg.cond(basis) * np.sqrt(factors.tolerance(basis.dtype)) > 1
    if is_defective.any():
        return give_up(session, call, d.result, d.inputs, KINK)
    session.unguardable(d.inputs)
    first, is_zero = _clusters(real_w)
    ranks = np.argsort(np.argsort(factors.sorting_key(real_w)))
    dtype = np.promote_types(d.dtype, np.complex64)
    op = Op.of(factors.eig, refines=_has_clusters(first, is_zero))
    types = (d.shape[:-1], dtype), (d.shape, dtype)
    w, v = session.tape.add(op, [*d.constants(first, ranks), *d.inputs], *types).outputs
    d.assign(real_w, d.values(w, real_w.astype(dtype), first, is_zero))
    if real_v is not None:
        d.assign(real_v, d.vectors(v, real_v, _is_repeated(first)))
    return d.result


def _singular(d: _Decomposition) -> object:
    """Record the results of `svd` or `svdvals`."""
    real_u, real_s, real_vh = d.result if isinstance(d.result, tuple) else (None, d.result, None)
    tape = d.session.tape
    *batch, m, n = d.shape
    k = real_s.shape[-1]
    first, is_zero = _clusters(real_s, with_zero=True)
    types = (
        ((*batch, k), np.finfo(d.dtype).dtype),
        ((*batch, m, k), d.dtype),
        ((*batch, n, k), d.dtype),
    )
    op = Op.of(factors.svd, refines=_has_clusters(first, is_zero))
    s, u, v = tape.add(op, [*d.constants(first, is_zero), *d.inputs], *types).outputs
    d.assign(real_s, d.values(s, real_s, first, is_zero, is_singular=True))
    if real_u is None or real_vh is None:
        return d.result
    real_v = real_vh.mT.conj()
    is_complex = d.dtype.kind == "c"
    shared = None
    if is_complex:
        shared = d.phases(v, real_v[..., :k], 0) if m >= n else d.phases(u, real_u[..., :k], 0)
    made = []
    for x, real in ((u, real_u), (v, real_v)):
        turns, is_free = shared or d.phases(x, real[..., :k])
        # A lone zero still determines its vector on the side that has no other null vectors.
        is_null = is_zero & (is_complex or real.shape[-2] > k)
        is_undefined = _is_repeated(first) | is_free | is_null
        made.append(d.patched(d.turned(x, turns), real, _widened(is_undefined, real)))
    d.assign(real_u, made[0])
    d.assign(real_vh, tape.emit(Op(factors.adjoint), made[1:], (real_vh.shape, d.dtype)))
    return d.result


def _triangular(session: Session, call: Call, a: ArrayLike, overwrites: bool = False) -> object:
    """Make and record a call of `qr`. From the first dependent column on, the factors are lost."""
    _require(np.ndim(a) > 1)
    scales = np.abs(a).max(-2)  # The call may overwrite the matrix.
    d = _Decomposition(session, call, a, overwrites=overwrites)
    *real_q, real_r = d.result if isinstance(d.result, tuple) else [d.result]
    (*batch, m, n), diagonal = d.shape, np.diagonal(real_r, 0, -2, -1).real
    k = min(m, n)
    types = ((*batch, m, k), d.dtype), ((*batch, k, n), d.dtype), _BOOLEAN
    operands = [*d.constants(np.where(diagonal < 0, -1, 1)), *d.inputs]
    q, r, is_as_recorded = session.tape.add(Op(factors.qr), operands, *types).outputs
    session.guard(is_as_recorded, True)
    smallest = factors.tolerance(d.dtype) * scales[..., :k]
    is_undefined = np.logical_or.accumulate(np.abs(diagonal) <= smallest, -1)
    rows = np.zeros((*real_r.shape[:-1], 1), bool)
    rows[..., :k, 0] = is_undefined
    d.assign(real_r, d.patched(r, real_r, rows))
    for real in real_q:
        d.assign(real, d.patched(q, real, _widened(is_undefined, real)))
    return d.result


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


@with_parameters
def _eigh(session: Session, call: Call, a: ArrayLike, UPLO: str = "L") -> object:
    return _hermitian(_Decomposition(session, call, a), UPLO.upper() == "L")


@with_parameters
def _eig(session: Session, call: Call, a: ArrayLike) -> object:
    return _general(session, call, a)


@with_parameters
def _svd(
    session: Session,
    call: Call,
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> object:
    _require(not hermitian)
    return _singular(_Decomposition(session, call, a))


@with_parameters
def _qr(session: Session, call: Call, a: ArrayLike, mode: str = "reduced") -> object:
    _require(mode in ("reduced", "complete", "r"))
    return _triangular(session, call, a)


def _overwrites(options: dict[str, object], *harmless: str) -> bool:
    """Whether SciPy's further keywords let it overwrite its arguments.

    The call is unsupported if a keyword that is neither known nor `harmless` is switched on.
    """
    known = {"check_finite", "overwrite_a", "overwrite_b", *harmless}
    _require(
        all(name in known or option is None or option is False for name, option in options.items())
    )
    return bool(options.get("overwrite_a") or options.get("overwrite_b"))


@with_parameters
def _scipy_eigh(
    session: Session,
    call: Call,
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    subset_by_index: Sequence[int] | None = None,
    **more: object,
) -> object:
    overwrites = _overwrites(more, "eigvals_only", "driver")
    spectrum = None
    if subset_by_index is not None:
        spectrum = call.function(a, b, lower=lower)
        spectrum = spectrum[0] if isinstance(spectrum, tuple) else spectrum
    d = _Decomposition(session, call, *([a] if b is None else [a, b]), overwrites=overwrites)
    return _hermitian(d, lower, spectrum, subset_by_index)


@with_parameters
def _tridiagonal(
    session: Session, call: Call, d: ndarray, e: ndarray, *, eigvals_only: bool = False
) -> object:
    _require(np.ndim(d) == 1 and np.shape(e) == (len(d) - 1,))
    operands = [session.operand(d), session.operand(e)]
    matrix = session.define(np.diag(d) + np.diag(e, -1), Op(_lower_band), operands)
    return _hermitian(_Decomposition(session, call, matrix), True)


def _lower_band(d: jax.Array, e: jax.Array) -> jax.Array:
    return jnp.diag(d) + jnp.diag(e, -1)


@with_parameters
def _scipy_eig(session: Session, call: Call, a: ArrayLike, **more: object) -> object:
    return _general(session, call, a, _overwrites(more, "right"))


@with_parameters
def _scipy_svd(
    session: Session, call: Call, a: ArrayLike, full_matrices: bool = True, **more: object
) -> object:
    _require(call.function.__name__ == "svd" or len(call.args) == 1)
    overwrites = _overwrites(more, "compute_uv", "lapack_driver")
    return _singular(_Decomposition(session, call, a, overwrites=overwrites))


@with_parameters
def _scipy_qr(
    session: Session, call: Call, a: ArrayLike, *, mode: str = "full", **more: object
) -> object:
    _require(mode in ("full", "economic", "r"))
    return _triangular(session, call, a, _overwrites(more, "lwork"))


NUMPY: dict[str, Handler] = {
    **dict.fromkeys(("linalg.eigh", "linalg.eigvalsh"), _eigh),
    **dict.fromkeys(("linalg.eig", "linalg.eigvals"), _eig),
    **dict.fromkeys(("linalg.svd", "linalg.svdvals"), _svd),
    "linalg.qr": _qr,
}
SCIPY: dict[str, Handler] = {
    **dict.fromkeys(("eigh", "eigvalsh"), _scipy_eigh),
    **dict.fromkeys(("eig", "eigvals"), _scipy_eig),
    **dict.fromkeys(("svd", "svdvals"), _scipy_svd),
    **dict.fromkeys(("eigh_tridiagonal", "eigvalsh_tridiagonal"), _tridiagonal),
    "qr": _scipy_qr,
}
