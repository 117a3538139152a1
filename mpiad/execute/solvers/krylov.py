"""Solving a distributed linear system of which only products are known, in bounded memory.

One short cycle of GMRES settles a well-conditioned system, and one that has a good preconditioner.
For any other, a few random products show whether it is symmetric and how its equations are scaled.
A symmetric one goes to conjugate gradients. Whatever is left goes to flexible GCROT (de Sturler;
Hicken and Zingg): restarted GMRES that keeps the corrections of its last cycles, and so does not
stall where a plain restart would. Every stage starts from the best iterate so far, which is judged
by its true residual.

That residual says nothing of equations that are far smaller than others. If it is large once they
are all brought to one size, the search goes on in the system that is scaled so.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.execute.solvers.vectors import Ranks
from mpiad.runtime.mpi import MPI

Operator = Callable[[ndarray], ndarray]

_SHORT_CYCLE, _LONGEST_CYCLE = 30, 1000
# A cycle is longer than the short one only if its basis has no more numbers than this.
_BASIS_ENTRIES = 1 << 21
_CORRECTIONS_KEPT = 20
# The most iterations in which the residual need not halve. A small system gets fewer.
_LONGEST_PLATEAU = 50_000
_SLOW = 0.9  # A cycle that leaves this much of the residual is followed by a longer one.
_STALLED = 1 - 1e-5  # A cycle that leaves this much of the residual is the last.
_PROBES, _FEW_PROBES = 8, 2
_BADLY_SCALED = 30  # The ratio of the largest equation's size to the smallest's.


class Accuracy(NamedTuple):
    """Relative residuals."""

    wanted: float
    enough: float  # Where progress is slow.


class Outcome(NamedTuple):
    x: ndarray
    # Relative to the right-hand side. It is NaN if that or a product is not finite.
    residual: float
    products: int


def solve(
    ranks: Ranks,
    apply: Operator,
    b: ndarray,
    accuracy: Accuracy,
    precondition: Operator | None = None,
    may_scale: bool = True,
) -> Outcome:
    """Solve `apply(x) = b`. It is collective.

    With no preconditioner and no scaling, `x` is a polynomial in the operator, applied to `b`.
    """
    if not np.isfinite(scale := ranks.largest(b)):
        return Outcome(np.full_like(b, np.nan), np.nan, 0)
    if scale == 0:
        return Outcome(np.zeros_like(b), 0.0, 0)

    # An operator that conjugates, or takes real parts, is linear only over pairs of real numbers.
    b = b / scale
    dtype = np.dtype(float)
    if b.dtype.kind == "c":
        image = apply(b)
        if ranks.norm(apply(1j * b) - 1j * image) <= accuracy.wanted * ranks.norm(image):
            dtype = b.dtype

    def viewed(operator: Operator) -> Operator:
        return lambda x: np.ascontiguousarray(operator(x.view(b.dtype)), b.dtype).view(dtype)

    search = _Search(ranks, viewed(apply), b.view(dtype), accuracy)
    try:
        precondition = precondition and viewed(precondition)
        search.run(precondition, may_scale)
        residual = search.balance(precondition) if may_scale else search.residual / search.initial
    except _NotFinite:
        return Outcome(np.full_like(b, np.nan), np.nan, search.products)
    return Outcome(search.x.view(b.dtype) * scale, residual, search.products)


class _NotFinite(Exception):
    """Raised on all ranks."""


class _Search:
    """The best iterate so far, `x`, with its true residual, and the methods that improve it."""

    def __init__(self, ranks: Ranks, apply: Operator, b: ndarray, accuracy: Accuracy) -> None:
        self._ranks = ranks
        self._operator = apply
        self._b = b
        self.x = np.zeros_like(b)
        self._r = b
        self.products = 0
        self.initial = self.residual = ranks.norm(b)
        self._wanted, self._enough = (self.initial * ratio for ratio in accuracy)

    def run(self, precondition: Operator | None, may_scale: bool) -> None:
        if precondition:
            self._gcrot(precondition, _SHORT_CYCLE, patience=3 * _SHORT_CYCLE)
        else:
            self._gcrot(None, _SHORT_CYCLE, patience=0)
        if self._is_done(is_slow=bool(precondition)):
            return
        is_symmetric, weights = self._survey(_PROBES)
        weights = weights if may_scale else None
        size = int(self._ranks.sum(len(self._b)))
        patience = min(10 * size, _LONGEST_PLATEAU)
        if is_symmetric:
            self._conjugate_gradients(weights, patience)
        affordable = _BASIS_ENTRIES // self._ranks.max(len(self._b))
        length = int(np.clip(affordable, _SHORT_CYCLE, _LONGEST_CYCLE))
        if weights is not None and not self._is_done(is_symmetric):
            self._gcrot(lambda v: weights * v, min(length, size), patience)
        if not self._is_done(is_symmetric or weights is not None):
            self._gcrot(None, min(length, size), patience)

    def balance(self, precondition: Operator | None) -> float:
        """Resolve the small equations too.

        Returns the relative residual by which to judge the result.
        """
        norm = self._ranks.norm
        plain = self.residual / self.initial
        enough = self._enough / self.initial
        for probes in (_FEW_PROBES, _PROBES):
            weights = self._survey(probes)[1]
            if weights is None:
                return plain
            left, size = norm(weights * self._r), norm(weights * self._b)
            if left <= enough * size:
                return plain
        assert weights is not None
        accuracy = Accuracy(self._wanted / self.initial * size / left, enough * size / left)
        scaled = _Search(
            self._ranks, lambda x: weights * self._apply(x), weights * self._r, accuracy
        )
        scaled.run(precondition and (lambda v: precondition(v / weights)), may_scale=False)
        self.x = self.x + scaled.x
        return scaled.residual / size

    def _is_done(self, is_slow: bool) -> bool:
        return self.residual <= (self._enough if is_slow else self._wanted)

    def _apply(self, x: ndarray) -> ndarray:
        self.products += 1
        return self._operator(x)

    def _offer(self, x: ndarray) -> None:
        """Take an iterate if its true residual is the smallest so far."""
        r = self._b - self._apply(x)
        if (residual := self._ranks.norm(r)) < self.residual:
            self.x, self._r, self.residual = x, r, residual

    def _survey(self, probes: int) -> tuple[bool, ndarray | None]:
        """Whether the operator is symmetric, and weights if its rows differ much in size."""
        ranks = self._ranks
        generator = np.random.default_rng(MPI.COMM_WORLD.rank)
        squares = np.zeros(len(self._b))
        pairs = deque[tuple[ndarray, ndarray]](maxlen=2)
        for _ in range(probes):
            probe = generator.standard_normal(len(squares)).astype(self._b.dtype)
            pairs.append((probe, self._apply(probe)))
            squares += np.abs(pairs[-1][1]) ** 2
        (x, ax), (y, ay) = pairs
        asymmetry = abs(ranks.sum(x @ ay - y @ ax))
        is_symmetric = bool(asymmetry <= 100 * self._wanted / self.initial * ranks.norm(ax))
        sizes = np.sqrt(squares)
        extremes = [sizes.max(initial=0), -sizes[sizes > 0].min(initial=np.inf)]
        largest, smallest = ranks.max(extremes) * [1, -1]
        if largest > _BADLY_SCALED * smallest:
            return is_symmetric, 1 / np.where(sizes > 0, sizes, largest)
        return is_symmetric, None

    def _conjugate_gradients(self, weights: ndarray | None, patience: int) -> None:
        """Conjugate gradients, until the residual has not halved in `patience` iterations.

        Its products conjugate nothing, so it also serves a complex symmetric system.
        """
        ranks = self._ranks
        x, r, p = self.x.copy(), self._r.copy(), np.zeros_like(self.x)
        best, best_x = self.residual, self.x
        mark, waited = self.residual, 0  # The residual at its last halving, and the steps since.
        previous = 1.0
        while waited < patience:
            z = r if weights is None else weights * r
            product, squared = ranks.sum([r @ z, np.vdot(r, r)])
            if (residual := np.sqrt(squared.real)) < best:
                best, best_x = residual, x.copy()
            mark, waited = (residual, 0) if residual < mark / 2 else (mark, waited + 1)
            if not self._wanted / 2 < residual < 1e8 * best:
                break
            p = z + product / previous * p
            q = self._apply(p)
            previous = product
            if not (curvature := ranks.sum(p @ q)):
                break
            x += product / curvature * p
            r -= product / curvature * q
        self._offer(best_x)

    def _gcrot(self, precondition: Operator | None, longest: int, patience: int) -> None:
        """Flexible GCROT, with cycles of up to the `longest` length.

        The operator maps each of `corrections` to its row of `images`, which are orthonormal.
        """
        ranks = self._ranks
        mark, deadline = self.residual, self.products + patience
        length = min(longest, _SHORT_CYCLE)
        corrections = images = np.empty((0, len(self._b)), self._b.dtype)
        while not self._is_done(False):
            shares = ranks.sum(images @ self._r.conj()).conj()
            x = self.x + shares @ corrections
            r = self._r - shares @ images
            before = self.residual
            correction, image = self._cycle(r, corrections, images, precondition, length)
            self._offer(x + correction)
            size = ranks.norm(image)
            if patience and self.residual < mark / 2:
                mark, deadline = self.residual, self.products + patience
            is_stuck = (
                self.products >= deadline
                or not size
                or (self.residual >= _STALLED * before and length == longest)
            )
            if is_stuck or self._is_done(is_slow=self.residual > before / 2):
                return
            length = min(longest, 2 * length) if self.residual > _SLOW * before else length
            corrections = np.vstack([corrections[1 - _CORRECTIONS_KEPT :], correction / size])
            images = np.vstack([images[1 - _CORRECTIONS_KEPT :], image / size])

    def _cycle(
        self,
        r: ndarray,
        corrections: ndarray,
        images: ndarray,
        precondition: Operator | None,
        length: int,
    ) -> tuple[ndarray, ndarray]:
        """One cycle of GMRES, orthogonal to the images.

        Returns the correction, and the operator's product with it.
        """
        ranks, kept = self._ranks, len(images)
        if not (start := ranks.norm(r)):
            return r, r
        basis = np.empty((kept + length + 1, len(r)), r.dtype)
        directions: list[ndarray] = []
        basis[:kept], basis[kept] = images, r / start
        # The residual is `start` over the norm of `null`, which is at right angles to the
        # Hessenberg matrix's columns.
        null = np.eye(1, length + 1, dtype=r.dtype)[0]
        columns = np.zeros((kept + length + 1, length), r.dtype)
        for step in range(length):
            known = basis[: kept + step + 1]
            directions.append(precondition(known[-1]) if precondition else known[-1])
            w = self._apply(directions[-1])
            for _ in range(2):
                shares = ranks.sum(known @ w.conj()).conj()
                w = w - shares @ known
                columns[: len(known), step] += shares
            if not np.isfinite(size := ranks.norm(w)):
                if precondition:
                    return np.zeros_like(r), np.zeros_like(r)
                raise _NotFinite
            if size <= 1e-14 * np.linalg.norm(columns[:, step]):  # The space is exhausted.
                basis[len(known)] = 0
                break
            basis[len(known)] = w / size
            columns[len(known), step] = size
            null[step + 1] = -(null @ columns[kept:, step]) / size
            if start <= self._wanted / 2 * np.linalg.norm(null):
                break
        columns = columns[: kept + len(directions) + 1, : len(directions)]
        hessenberg, sizes = columns[kept:], np.linalg.norm(columns, axis=0)
        sizes[sizes == 0] = 1
        target = start * np.eye(len(hessenberg))[0]
        y = np.linalg.lstsq(hessenberg / sizes, target, rcond=1e-14)[0] / sizes
        correction = -(columns[:kept] @ y) @ corrections
        for weight, direction in zip(y, directions):
            correction += weight * direction
        return correction, (hessenberg @ y) @ basis[kept : len(columns)]
