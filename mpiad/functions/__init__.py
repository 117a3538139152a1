"""JAX functions whose first and second derivatives hold at all values, unlike JAX's own.

The recorder stands them in for NumPy's and SciPy's, and the transformer for JAX's. Arguments have
one inexact dtype.
"""

from mpiad.functions.determinant import det
from mpiad.functions.elementary import (
    hypot,
    logaddexp,
    logaddexp2,
    norm,
    rel_entr,
    sech_squared,
    sinc,
    xlog1py,
    xlogy,
)
from mpiad.functions.rule import Tangent, with_tangents
from mpiad.functions.special import (
    betaln,
    dawsn,
    erfcx,
    exp1,
    i0,
    i1,
    log_ndtr,
    ndtr,
    ndtri,
    polygamma,
    scaled_bessel_slope,
)

__all__ = [
    "Tangent",
    "betaln",
    "dawsn",
    "det",
    "erfcx",
    "exp1",
    "hypot",
    "i0",
    "i1",
    "log_ndtr",
    "logaddexp",
    "logaddexp2",
    "ndtr",
    "ndtri",
    "norm",
    "polygamma",
    "rel_entr",
    "scaled_bessel_slope",
    "sech_squared",
    "sinc",
    "with_tangents",
    "xlog1py",
    "xlogy",
]
