"""The NumPy functions that the recorder follows, other than the elementwise ones.

`signatures` explains the marks.
"""

import functools

import jax.numpy as jnp
import numpy as np

from mpiad import functions
from mpiad.capture.dispatch.signatures import Entry, find
from mpiad.capture.numpy import numpy_functions as own

# `jax.numpy` has these under the same name.
_SIGNATURES = {
    "$a axis dtype out keepdims $initial #where": "sum prod nansum nanprod",
    "$a axis dtype out keepdims #where": "mean nanmean",
    "$a axis out keepdims $initial #where": "max min amax amin nanmax nanmin",
    "$a axis out keepdims": "ptp argmax argmin nanargmax nanargmin",
    "$a axis out keepdims #where": "any all",
    "$a axis dtype out ddof keepdims #where $mean correction": "var std",
    "$a axis dtype out ddof keepdims #where $mean": "nanvar nanstd",
    "$a axis dtype out": "cumsum cumprod nancumsum nancumprod",
    "$x / axis dtype out include_initial": "cumulative_sum cumulative_prod",
    "$a axis out !overwrite_input keepdims": "median nanmedian",
    "$a axis keepdims": "count_nonzero",
    "$a axis -kind =order -stable": "argsort",
    "$a $b out": "dot outer",
    "$a $b": "vdot inner kron linalg.solve linalg.outer linalg.matmul",
    "$a1 $a2 equal_nan": "array_equal",
    "$a1 $a2": "array_equiv polyadd polysub",
    "$a $b axes": "tensordot linalg.tensorsolve",
    "$x1 $x2 / axes": "linalg.tensordot",
    "$x1 $x2 / axis": "linalg.cross linalg.vecdot",
    "$a $b axisa axisb axisc axis": "cross",
    "$a $b $rtol $atol equal_nan": "isclose allclose",
    "$a $v mode": "convolve correlate",
    "$a offset axis1 axis2 dtype out": "trace",
    "$x / offset dtype": "linalg.trace",
    "$a n axis $prepend $append": "diff",
    "$ary $to_end $to_begin": "ediff1d",
    "$p $discont axis $period": "unwrap",
    "$a #indices axis out mode": "take",
    "$a shift axis": "roll",
    "$a $min $max out": "clip",
    "$A reps": "tile",
    "$v k": "diag diagflat",
    "$m k": "triu tril",
    "$x": "isreal iscomplex isposinf isneginf",
    "$val": "real imag",
    "$z deg": "angle",
    "$p $x": "polyval",
    "$p m": "polyder polyint",
    "$y $x $dx axis": "trapezoid",
    "$a $v side #sorter": "searchsorted",
    "$x $bins right": "digitize",
    "$arr $values axis": "append",
    "$start $stop num endpoint retstep dtype axis": "linspace",
    "$start $stop num endpoint $base dtype axis": "logspace",
    "$start $stop num endpoint dtype axis": "geomspace",
    "#condition $x $y": "where",
    "*arrays axis out dtype -casting": "concatenate stack",
    "*tup dtype -casting": "hstack vstack",
    "*tup": "dstack column_stack",
    "*arrays out": "linalg.multi_dot",
    "$$xi indexing sparse -copy": "meshgrid",
    "subscripts $$operands out -optimize -order -casting -dtype": "einsum",
    "$x ord axis keepdims": "linalg.norm",
    "$x / axis keepdims ord": "linalg.vector_norm",
    "$x / keepdims ord": "linalg.matrix_norm",
    "$x p": "linalg.cond",
    "$a": "linalg.inv linalg.slogdet",
    "$a n": "linalg.matrix_power",
    "$a ind": "linalg.tensorinv",
    "$a n axis norm out": "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft",
    "$a s axes norm out": (
        "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn"
    ),
    "$x axes": "fft.fftshift fft.ifftshift",
}
# See `Entry.is_regular`.
_REGULAR = """
    sum prod mean max min amax amin argmax argmin any all var std cumsum count_nonzero dot outer
    vdot inner diff clip append where concatenate stack hstack vstack column_stack linalg.norm
    argsort sort searchsorted digitize take interp trapezoid einsum cross bincount histogram
    average roll real imag round nan_to_num
"""
# These need a JAX version of their own, or more than a signature.
_OWN = {
    "arange": Entry("$start $stop $step -dtype @shapes", own.arange, lambda *_, **__: True),
    "around": Entry("$a decimals out", jnp.round, is_stepwise=True),
    "average": Entry("$a axis $weights returned keepdims", own.average),
    "bincount": Entry("#x $weights -minlength @shapes", own.bincount),
    "corrcoef": Entry("$x $y rowvar", own.corrcoef),
    "cov": Entry("$m $y rowvar bias ddof #fweights $aweights", own.cov),
    "fft.fftfreq": Entry("n $d", lambda n, d: np.fft.fftfreq(n) / d),
    "fft.rfftfreq": Entry("n $d", lambda n, d: np.fft.rfftfreq(n) / d),
    "fix": Entry("$x out", jnp.trunc, is_stepwise=True),
    "full": Entry("shape $fill_value -dtype -order", own.full),
    "gradient": Entry("$f $$varargs axis edge_order", own.gradient),
    "histogram": Entry("$a ?bins $range density $weights", own.histogram),
    "histogram2d": Entry("$x $y bins $range density $weights", own.histogram2d),
    "i0": Entry("$x", functions.i0),
    "interp": Entry("$x $xp $fp $left $right $period", own.interp),
    "linalg.cholesky": Entry("$a upper", own.cholesky),
    "linalg.det": Entry("$a", functions.det),
    "linalg.lstsq": Entry("$a $b rcond @shapes", own.lstsq, own.fits_with_all_but_noise),
    "linalg.pinv": Entry("$a rcond =hermitian rtol", own.pinv, own.drops_only_noise),
    "nan_to_num": Entry("$x -copy $nan $posinf $neginf", own.nan_to_num),
    "pad": Entry(
        "$array pad_width mode $constant_values end_values stat_length reflect_type", own.pad
    ),
    "polymul": Entry("$a1 $a2", jnp.convolve, lambda *_, **__: True),  # It drops leading zeros.
    "polyfit": Entry("$x $y deg =rcond =full $w", own.polyfit),
    "polynomial.polynomial.polyfit": Entry(
        "$x $y deg =rcond =full $w", lambda *a, **k: own.polyfit(*a, **k)[::-1]
    ),
    "round": Entry("$a decimals out", jnp.round, is_stepwise=True),
    "select": Entry("*condlist *choicelist $default", own.select),
    "sinc": Entry("$x", functions.sinc),
    "sort": Entry("$a axis -kind =order -stable", own.sort),
    "vander": Entry("$x N increasing", own.vander),
    **{
        f"polynomial.{name}": Entry("$x $c tensor", functools.partial(own.series, name))
        for name in own.RECURRENCES
    },
}

# These only select and rearrange the elements of their first argument, and may return a view of it.
_REARRANGEMENTS = """
    reshape ravel squeeze expand_dims transpose swapaxes moveaxis rollaxis flip fliplr flipud rot90
    diagonal broadcast_to atleast_1d atleast_2d atleast_3d split array_split hsplit vsplit dsplit
    take_along_axis repeat delete resize unstack matrix_transpose linalg.matrix_transpose
    linalg.diagonal lib.stride_tricks.sliding_window_view
"""
# These move the elements of the arguments marked `$` or `*`. Those that return nothing write to the
# first.
_MOVES = {
    "*arrays": "block",
    "a *choices =out mode": "choose",
    "condition $a axis =out": "compress",
    "condition $arr": "extract",
    "$arr obj $values axis": "insert",
    "$arr mask $vals": "place",
    "$a ind $v mode": "put",
    "$arr indices $values axis": "put_along_axis",
    "$a mask $values": "putmask",
    "$a $val wrap": "fill_diagonal",
}
# These return their first argument, or a copy that may have another dtype, order or number of
# leading ones.
_COPIES = (
    "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite astype copy"
    " require"
)
# These look at shapes and dtypes, or turn values into text.
_READERS = """
    shape ndim size zeros_like ones_like isscalar iscomplexobj isrealobj isfortran iterable
    result_type common_type shares_memory may_share_memory diag_indices_from tril_indices_from
    triu_indices_from einsum_path array2string array_str array_repr format_float_positional
    format_float_scientific
"""
# The methods of arrays and NumPy's numbers that take the same arguments as the function of their
# name.
_METHODS = """
    sum prod mean max min argmax argmin any all var std cumsum cumprod dot trace round clip argsort
    take searchsorted nonzero put
"""
_REARRANGING_METHODS = "reshape ravel flatten squeeze transpose swapaxes diagonal repeat view"


def _present(names: str) -> dict[str, object]:
    """NumPy's functions of these names, as far as this release has them."""
    return {name: function for name in names.split() if (function := find(np, name))}


ENTRIES: dict[str, Entry] = {
    **{
        name: Entry(spec, find(jnp, name), is_regular=name in _REGULAR.split())
        for spec, names in _SIGNATURES.items()
        for name in _present(names)
    },
    **{
        name: entry._replace(is_regular=name in _REGULAR.split())
        for name, entry in _OWN.items()
        if find(np, name)
    },
}
MOVES = {name: spec for spec, name in _MOVES.items()}
REARRANGEMENTS = _present(_REARRANGEMENTS)
COPIES = _present(_COPIES)
READERS = list(_present(_READERS).values())
METHODS = _METHODS.split()
REARRANGING_METHODS = _REARRANGING_METHODS.split()
