"""The dense SciPy functions that the recorder follows. `signatures` explains the marks.

This module is loaded only once the program has called SciPy.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.scipy import linalg, special
from numpy.typing import ArrayLike

from mpiad import functions
from mpiad.capture.dispatch.signatures import Entry
from mpiad.capture.numpy import numpy_functions
from mpiad.capture.scipy import scipy_functions as own
from mpiad.typing import Shape

# `jax.scipy.special` has these under the same name.
_SPECIAL = {
    "$x out": "erf erfc erfinv gamma gammaln digamma expit logit entr i0e i1e",
    "~a $x out": "gammainc gammaincc",
    "~a ~b $x out": "betainc",
}
# And `mpiad.functions` these.
_FUNCTIONS = {
    "$x out": "dawsn erfcx exp1 i0 i1 log_ndtr ndtr ndtri",
    "$x $y out": "betaln rel_entr xlog1py xlogy",
    "~n $x": "polygamma",
}
_FAMILIES = {
    "chebyt": "chebyshev.chebval",
    "hermite": "hermite.hermval",
    "laguerre": "laguerre.lagval",
    "legendre": "legendre.legval",
}
_FFT = "$x n axis norm !overwrite_x -workers"
_FFTN = "$x s axes norm !overwrite_x -workers"
_FILTER = "out mode $cval origin"
# Whether each is a sine transform, and whether it is an inverse.
_TRANSFORMS = {
    "dct": (False, False),
    "idct": (False, True),
    "dst": (True, False),
    "idst": (True, True),
}


def _fftpack_nd(
    function: Callable[..., Array], x: Array, shape: Shape | None = None, axes: Shape | None = None
) -> Array:
    return function(x, shape, **({} if axes is None else {"axes": axes}))


def _fits(a: ArrayLike, b: ArrayLike, cond: float | None = None, *_: object, **__: object) -> bool:
    return numpy_functions.fits_with_all_but_noise(a, b, -1 if cond is None else cond)


# By the part of SciPy, and then by name.
ENTRIES: dict[str, dict[str, Entry]] = {
    "special": {
        **{
            name: Entry(spec, getattr(module, name))
            for module, table in ((special, _SPECIAL), (functions, _FUNCTIONS))
            for spec, names in table.items()
            for name in names.split()
        },
        **{f"{kind}v": Entry("~v $z out", own.bessel(f"{kind}v")) for kind in "jyik"},
        **{f"{kind}n": Entry("~v $z out", own.bessel(f"{kind}v")) for kind in "yk"},
        **{
            f"{kind}{order}": Entry("$x out", own.bessel(f"{kind}v", order))
            for kind in "jyk"
            for order in (0, 1)
        },
        **{
            name: Entry("$x out", getattr(jnp, name)) for name in ("cbrt", "exp2", "expm1", "log1p")
        },
        **{
            f"eval_{name}": Entry("n $x out", partial(own.orthogonal, family))
            for name, family in _FAMILIES.items()
        },
        "beta": Entry("$x $y out", own.beta),
        "erfcinv": Entry("$x out", lambda x: -functions.ndtri(x / 2) / 2**0.5),
        "kl_div": Entry("$x $y out", lambda x, y: functions.rel_entr(x, y) - x + y),
        "log_expit": Entry("$x out", lambda x: -functions.logaddexp(jnp.zeros((), x.dtype), -x)),
        "log_softmax": Entry("$x axis", lambda x, axis=None: special.log_softmax(x, axis=axis)),
        "logsumexp": Entry("$a axis $b keepdims", own.logsumexp),
        "softmax": Entry("$x axis", lambda x, axis=None: special.softmax(x, axis=axis)),
    },
    "linalg": {
        "block_diag": Entry("$$arrs", linalg.block_diag),
        "cho_factor": Entry("$a lower !overwrite_a -check_finite", own.cho_factor),
        "cho_solve": Entry("*c_and_lower $b !overwrite_b -check_finite", own.cho_solve),
        "cholesky": Entry("$a lower !overwrite_a -check_finite", own.cholesky),
        "circulant": Entry("$c", linalg.circulant),
        "det": Entry("$a !overwrite_a -check_finite", functions.det),
        "expm": Entry("$A", partial(linalg.expm, max_squarings=32)),
        "inv": Entry("$a !overwrite_a -check_finite", jnp.linalg.inv),
        "lstsq": Entry(
            "$a $b cond !overwrite_a !overwrite_b -check_finite -lapack_driver @shapes",
            own.lstsq,
            _fits,
        ),
        "lu": Entry("$a permute_l !overwrite_a -check_finite", linalg.lu),
        "lu_factor": Entry("$a !overwrite_a -check_finite", linalg.lu_factor),
        "lu_solve": Entry("*lu_and_piv $b trans !overwrite_b -check_finite", own.lu_solve),
        "norm": Entry("$a ord axis keepdims -check_finite", own.norm),
        "pinv": Entry(
            "$a =atol rtol -check_finite",
            lambda a, rtol=None: numpy_functions.pinv(a, rtol=rtol),
            lambda a, rtol=None, **_: numpy_functions.drops_only_noise(a, rtol=rtol),
        ),
        "solve": Entry(
            "$a $b lower !overwrite_a !overwrite_b -check_finite assume_a transposed", own.solve
        ),
        "solve_banded": Entry(
            "l_and_u $ab $b !overwrite_ab !overwrite_b -check_finite", own.solve_banded
        ),
        "solve_triangular": Entry(
            "$a $b trans lower unit_diagonal !overwrite_b -check_finite", linalg.solve_triangular
        ),
        "solveh_banded": Entry(
            "$ab $b !overwrite_ab !overwrite_b lower -check_finite", own.solveh_banded
        ),
        "toeplitz": Entry("$c $r", linalg.toeplitz),
    },
    "fft": {
        **{
            name: Entry(_FFT, getattr(jnp.fft, name))
            for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        },
        **{
            name + rank: Entry(_FFTN, getattr(jnp.fft, name + rank))
            for name in ("fft", "ifft", "rfft", "irfft")
            for rank in "2n"
        },
        **{
            name: Entry(
                "$x type n axis norm !overwrite_x -workers", partial(own.trigonometric, *kind)
            )
            for name, kind in _TRANSFORMS.items()
        },
        **{
            f"{name}n": Entry(
                "$x type s axes norm !overwrite_x -workers",
                partial(own.along_axes, partial(own.trigonometric, *kind)),
            )
            for name, kind in _TRANSFORMS.items()
        },
        **{name: Entry("$x axes", getattr(jnp.fft, name)) for name in ("fftshift", "ifftshift")},
    },
    "fftpack": {
        **{
            name: Entry("$x n axis !overwrite_x", getattr(jnp.fft, name))
            for name in ("fft", "ifft")
        },
        **{
            name: Entry("$x shape axes !overwrite_x", partial(_fftpack_nd, getattr(jnp.fft, name)))
            for name in ("fft2", "ifft2", "fftn", "ifftn")
        },
        **{
            name: Entry("$x type n axis norm !overwrite_x", partial(own.unscaled, *kind))
            for name, kind in _TRANSFORMS.items()
        },
        **{
            f"{name}n": Entry(
                "$x type =shape axes norm !overwrite_x",
                partial(own.along_axes, partial(own.unscaled, *kind)),
            )
            for name, kind in _TRANSFORMS.items()
        },
    },
    "ndimage": {
        "convolve": Entry(f"$input $weights {_FILTER}", partial(own.filtered, True)),
        "convolve1d": Entry(f"$input $weights axis {_FILTER}", partial(own.filtered1d, True)),
        "correlate": Entry(f"$input $weights {_FILTER}", partial(own.filtered, False)),
        "correlate1d": Entry(f"$input $weights axis {_FILTER}", partial(own.filtered1d, False)),
        "gaussian_filter": Entry(
            "$input sigma =order out mode $cval truncate radius",
            lambda input, sigma, **options: own.separable(
                own.gaussian_filter1d, input, sigma, **options
            ),
        ),
        "gaussian_filter1d": Entry(
            "$input sigma axis =order out mode $cval truncate radius", own.gaussian_filter1d
        ),
        "laplace": Entry("$input out mode $cval", own.laplace),
        "map_coordinates": Entry(
            "$input $coordinates out order mode $cval -prefilter", own.map_coordinates
        ),
        "sobel": Entry("$input axis out mode $cval", own.sobel),
        "uniform_filter": Entry(
            f"$input size {_FILTER}", partial(own.separable, own.uniform_filter1d)
        ),
        "uniform_filter1d": Entry(f"$input size axis {_FILTER}", own.uniform_filter1d),
    },
    "signal": {
        "convolve": Entry("$in1 $in2 mode -method", own.convolve),
        "convolve2d": Entry("$in1 $in2 mode boundary $fillvalue", own.convolve),
        "correlate": Entry("$in1 $in2 mode -method", own.correlate),
        "correlate2d": Entry("$in1 $in2 mode boundary $fillvalue", own.correlate2d),
        "fftconvolve": Entry("$in1 $in2 mode =axes", own.convolve),
        "lfilter": Entry("$b $a $x axis $zi", own.lfilter),
    },
    "linalg.blas": {
        "ddot": Entry("$x $y", jnp.vdot),
        "dgemm": Entry("$alpha $a $b $beta $c trans_a trans_b !overwrite_c", own.gemm),
        "dgemv": Entry("$alpha $a $x $beta $y / trans !overwrite_y", own.gemv),
        "dnrm2": Entry("$x", functions.norm),
    },
    # The rotations of gmres, whose other work is recorded through its source.
    "linalg.lapack": {"dlartg": Entry("$f $g", own.givens)},
    "spatial.distance": {
        "cdist": Entry("$XA $XB metric out", own.cdist),
        "pdist": Entry("$X metric out", own.pdist),
        "squareform": Entry("$X -force -checks @shapes", own.squareform),
    },
    # The compiled kernel of CubicSpline and its kin, whose other work is recorded through their
    # source.
    "interpolate._ppoly": {
        "evaluate": Entry("$c $x $xp dx extrapolate out", own.piecewise_polynomial)
    },
    "integrate": {
        "cumulative_trapezoid": Entry("$y $x $dx axis initial", own.cumulative_trapezoid),
        "simpson": Entry("$y $x $dx axis", own.simpson),
        "trapezoid": Entry("$y $x $dx axis", jnp.trapezoid),
    },
}
