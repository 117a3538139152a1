"""The NumPy that the recorder follows, against finite differences."""

import cmath
import math

import numpy as np
import pytest
import test_slopes
from cases import Cases, by_name
from interpreting import IS_THOROUGH
from support import assert_gradient, random, weighted

import mpiad
from mpiad.capture.numpy import callbacks, numpy_calls, random_calls, ufuncs
from mpiad.capture.python import math_calls

MASK = np.array([[True, False, True], [False, False, True], [True, True, False]])
PADS_BY_DICT = np.lib.NumpyVersion(np.__version__) >= "2.4.0"
HOLES = np.where(np.eye(3), np.nan, 0)

# For each function of the table, arguments to call it with, from a matrix and a vector. A last dict
# has keywords.
ARGUMENTS = {
    "sum prod mean max min amax amin ptp var std cumsum cumprod median sort argsort":
        lambda a, v: (a, 0),
    "nansum nanprod nanmean nanmax nanmin nanvar nanstd nanmedian nancumsum nancumprod":
        lambda a, v: (a + HOLES, 1),
    "argmax argmin nanargmax nanargmin any all count_nonzero nonzero flatnonzero argwhere":
        lambda a, v: (a,),
    "trace triu tril diag diagflat sinc i0 real angle round around fix isreal iscomplex":
        lambda a, v: (a,),
    "isposinf isneginf diff ediff1d gradient nan_to_num real_if_close cov corrcoef":
        lambda a, v: (a,),
    "unique unique_all unique_counts unique_inverse unique_values":
        lambda a, v: (np.r_[v, a[0], v[1]],),
    "linalg.norm linalg.vector_norm linalg.matrix_norm linalg.cond linalg.inv linalg.det":
        lambda a, v: (a,),
    "linalg.slogdet linalg.trace linalg.diagonal linalg.matrix_transpose linalg.pinv":
        lambda a, v: (a,),
    "linalg.eig linalg.eigvals linalg.eigh linalg.eigvalsh linalg.svd linalg.svdvals linalg.qr":
        lambda a, v: (a,),
    "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft fft.fft2 fft.ifft2 fft.rfft2":
        lambda a, v: (a,),
    "fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn fft.fftshift fft.ifftshift":
        lambda a, v: (a,),
    "ravel squeeze transpose matrix_transpose flip fliplr flipud rot90 diagonal unstack":
        lambda a, v: (a,),
    "atleast_1d atleast_2d atleast_3d broadcast_arrays": lambda a, v: (v[0], a),
    "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite copy":
        lambda a, v: ([v[0], 2],),
    "astype require": lambda a, v: (a, complex),
    "dot outer inner kron cross append isclose allclose array_equal array_equiv trapezoid":
        lambda a, v: (a, v),
    "linalg.solve linalg.matmul linalg.vecdot linalg.cross linalg.tensorsolve copyto":
        lambda a, v: (a, v),
    "vdot convolve correlate polyval polyadd polysub polymul meshgrid linalg.outer":
        lambda a, v: (a[0], v),
    "concatenate stack hstack vstack dstack column_stack":
        lambda a, v: ([a[0], v, [1.0, v[0], 2]],),
    "roll tile pad repeat delete resize partition array_split linalg.matrix_power":
        lambda a, v: (a, 2),
    "split hsplit vsplit expand_dims rollaxis": lambda a, v: (a, 1),
    "cumulative_sum cumulative_prod": lambda a, v: (a, {"axis": 1, "include_initial": True}),
    "percentile quantile nanpercentile nanquantile": lambda a, v: (a, v / 2, 1),
    "swapaxes moveaxis": lambda a, v: (a, 0, 1),
    "linspace logspace geomspace": lambda a, v: (v[0], v[1], 4),
    "polyder polyint vander": lambda a, v: (v, 2),
    "polyfit polynomial.polynomial.polyfit":
        lambda a, v: (a.ravel(), a.T.ravel() ** 2, 2, {"w": np.tile(v, 3)}),
    "polynomial.polynomial.polyval polynomial.chebyshev.chebval polynomial.legendre.legval":
        lambda a, v: (v, a),
    "polynomial.laguerre.lagval polynomial.hermite.hermval": lambda a, v: (a, np.r_[v, 1]),
    "polynomial.hermite_e.hermeval": lambda a, v: (a, np.r_[v, 1]),
    "fft.fftfreq fft.rfftfreq": lambda a, v: (4, v[0]),
    "searchsorted digitize": lambda a, v: (np.sort(v), np.sort(a[0])),
    "place putmask": lambda a, v: (a, MASK, v),
    "full_like fill_diagonal": lambda a, v: (a, v),
    "apply_along_axis": lambda a, v: (lambda x, k: np.outer(x, v[:2]) * k, 0, a, 2.0),
    "apply_over_axes": lambda a, v: (np.sum, a, [0, 1]),
    "arange": lambda a, v: (v[0], 5, v[1]),
    "average": lambda a, v: (a, 1, v, True),
    "bincount": lambda a, v: ([2, 0, 2], v, 5),
    "block": lambda a, v: ([[a, v[:, None]], [v, 1]],),
    "broadcast_to": lambda a, v: (v[0], (2, 3)),
    "choose": lambda a, v: (MASK * [1, 0, 2], [a, v, 1.0]),
    "clip": lambda a, v: (a, 0.8, v + 0.2),
    "compress": lambda a, v: (MASK[0], a, 1),
    "dsplit": lambda a, v: (a[None], 3),
    "einsum": lambda a, v: ("ij,j->i", a, v),
    "extract": lambda a, v: (a > 1, a),
    "fromfunction": lambda a, v: (lambda i, j: i * v + j, (2, 3)),
    "fromiter": lambda a, v: ((x * x for x in a.flat), float, 5),
    "full": lambda a, v: ((2, 3), v),
    "histogram": lambda a, v: (a, 3, {"weights": a**2, "density": True}),
    "histogram2d": lambda a, v: (a[0], a[1], 2, {"weights": v}),
    "imag": lambda a, v: (1j * v[0],),
    "insert": lambda a, v: (a, [1, 1], v, 0),
    "interp": lambda a, v: (a, [0.0, 1.0, 2.0], v),
    "lib.stride_tricks.sliding_window_view": lambda a, v: (v, 2),
    "linalg.cholesky": lambda a, v: (a + 3 * np.eye(3),),
    "linalg.lstsq": lambda a, v: (a[:, :2], v),
    "linalg.multi_dot": lambda a, v: ([v, a, a],),
    "linalg.tensordot": lambda a, v: (a, v, {"axes": 1}),
    "linalg.tensorinv": lambda a, v: (a, 1),
    "piecewise": lambda a, v: (a, [a < 0.8, a > 1.2], [np.sin, v[0], lambda x: x * v[1]]),
    "put": lambda a, v: (a, [0, 4, 0, 11], v, "wrap"),
    "put_along_axis": lambda a, v: (a, np.array([[2], [0], [1]]), v[:, None], 1),
    "reshape": lambda a, v: (a.T, 9),
    "select": lambda a, v: ([MASK, a > 1], [a, v], v[0]),
    "take": lambda a, v: (a, [2, -1, 0], 1),
    "take_along_axis": lambda a, v: (a, np.argsort(a), 1),
    "tensordot": lambda a, v: (a, v, ([0], [0])),
    "unwrap": lambda a, v: (9 * a,),
    "where": lambda a, v: (MASK, a, v),
}  # fmt: skip
FUNCTIONS = Cases(by_name(np, ARGUMENTS), all_modes=True, is_swept=IS_THOROUGH)


def test_every_function_of_the_table_has_a_case():
    assert set(FUNCTIONS) == {
        *numpy_calls.BY_NAME,
        *(function.__name__ for function in callbacks.HANDLERS),
    }


@pytest.mark.filterwarnings("ignore:numpy.fix is deprecated")
@pytest.mark.parametrize("name", list(FUNCTIONS))
def test_function(name):
    FUNCTIONS.check(name)


def elementwise(function):
    name = function.__name__

    def expression(a, v):
        if isinstance(function, np.ufunc):
            return function(v, a) if name == "vecmat" else function(*(a, v)[: function.nin])
        if name in ("dist", "sumprod"):
            return function(a[0], list(v))
        if function.__module__ == "statistics":
            return function(v.tolist())
        return function(a[0, 0])

    return expression


ELEMENTWISE = Cases(
    {  # Those that test_slopes.py leaves out.
        f"{getattr(function, '__module__', 'numpy')}.{function.__name__}": elementwise(function)
        for function in (*ufuncs.HANDLERS, *math_calls.HANDLERS)
        if function not in test_slopes.FUNCTIONS.values()
    }
)


@pytest.mark.parametrize("name", list(ELEMENTWISE))
def test_elementwise(name):
    ELEMENTWISE.check(name)


def method(name):
    arguments = {
        "clip": (0.9, 1.3),
        "take": ([1],),
        "searchsorted": (1.0,),
        "put": ([1], 2.0),
        "reshape": (-1, 1),
    }
    arguments |= {
        "swapaxes": (0, 1),
        "repeat": (2,),
        "astype": (complex,),
        "fill": (1.0,),
        "partition": (1,),
    }
    arguments |= {"dot": (np.arange(3),), "compress": (MASK[0],), "item": (1,), "resize": (9,)}

    def expression(a, v):
        if name == "choose":
            return (MASK * 1).choose([a, v])
        array = (
            v if name == "searchsorted" else v[0] if name in ("__float__", "__complex__") else a * 1
        )
        array = array * 1j if name in ("conj", "conjugate", "__complex__") else array
        return [getattr(array, name)(*arguments.get(name, ())), array]

    return expression


METHODS = Cases({name: method(name) for name in numpy_calls.METHODS})


@pytest.mark.parametrize("name", list(METHODS))
def test_method(name):
    METHODS.check(name)


def drawn(name):
    arguments = {"choice": lambda a, v: (a[0], 4, True, v / v.sum()), "gamma": lambda a, v: (2, v)}
    arguments |= dict.fromkeys(
        ("exponential", "permutation", "rayleigh", "shuffle"), lambda a, v: (a,)
    )
    arguments["multivariate_normal"] = lambda a, v: (v, np.eye(3) + 1, 2)
    make = arguments.get(name, lambda a, v: (a / 4, v[0]))
    return lambda a, v: [
        getattr(np.random.default_rng(0), name)(*make(a, v)),
        getattr(np.random.RandomState(0), name)(*make(a, v)),
        a,
    ]


DRAWS = Cases({name: drawn(name) for name in random_calls.METHODS})


@pytest.mark.parametrize("name", list(DRAWS))
def test_random_numbers(name):
    DRAWS.check(name)


def written(array, key, value):
    array[key] = value
    return array


EXPRESSIONS = {
    "operators": lambda a, v: (
        (-a + v) * a / v - a**2 + 2**v + a**v + a @ v + a % 0.7 + (+v) // 0.3 + abs(1 - a)
    ),
    "scalar_types": lambda a, v: [
        float(v[0]) * 2,
        np.float64(v[1]),
        v[2].item(),
        a.item(4),
        a.item(1, 2),
        v.tolist()[1],
    ],
    "math_and_builtins": lambda a, v: math.sqrt(
        sum(v) + max(v) * min(*v, 3.0) + pow(v[0], 2) + math.fsum(a.flat)
    ),
    "methods": lambda a, v: [
        a.sum(axis=1),
        a.mean(),
        a.std(),
        a.dot(v),
        a.max(0, keepdims=True),
        a.clip(0.9, 1.3),
    ],
    "copies": lambda a, v: [
        a.copy(),
        np.array(a.T),
        a.astype(complex),
        np.asfortranarray(a),
        np.array(v, ndmin=2),
    ],
    "nested_lists": lambda a, v: np.array([[v[0], 1], (2.5, a[1, 1])]) * [v[1], 3],
    "reshapes": lambda a, v: [
        a.T.reshape(9),
        a.flatten("F"),
        a.T[::2].flatten("A"),
        a.T.ravel("K"),
        a[::2].ravel(),
        np.atleast_1d(v[0]),
    ],
    "rearrangements": lambda a, v: [
        np.repeat(v, [1, 0, 2]),
        a.take([2, 2], 1),
        np.delete(v, 1),
        np.rot90(a),
    ],
    "arrays_by_name": lambda a, v: [
        np.array(object=[v[0]]),
        np.repeat(a=v, repeats=2),
        np.unique(ar=v),
    ],
    "rows_that_share_a_value": lambda a, v: np.unique(
        [[1, a[0, 0] - random(3, 3)[0, 0] + 2], [0, 2]], axis=0
    ),
    "split": lambda a, v: np.array_split(a, 2),
    "broadcast_views": lambda a, v: [
        np.broadcast_to(v, (2, 3)),
        np.lib.stride_tricks.sliding_window_view(v, 2),
    ],
    "out": lambda a, v: [
        np.add(a, v, out=a),
        np.multiply(v, v, v),
        np.sum(a, 0, out=np.empty(3)),
        np.floor(a[0], a[1]),
    ],
    "broadcast_into_out": lambda a, v: [
        np.sqrt(v.sum(), out=np.zeros(1)),
        np.take(a, [1, 3, 1], None, v),
    ],
    "where": lambda a, v: [
        np.divide(1, v, out=a, where=MASK),
        np.copyto(v, a[0], where=MASK[0]) or v,
    ],
    "joins": lambda a, v: [
        np.r_[v[-1], v, 1],
        np.c_[a, v],
        np.stack([v * i for i in range(12)], 1),
    ],
    "reduce": lambda a, v: [
        np.add.reduce(a),
        np.maximum.reduce(a, 1),
        a.max(initial=0),
        math.prod(v),
    ],
    "edge_order": lambda a, v: np.gradient(np.outer(a, a) ** 2, 0.5, v[0], edge_order=2),
    "powers": lambda a, v: [
        (v - v)[:, None] ** np.arange(3.0),
        math.log(v[0], 2),
        v * 10**20 / 10**20,
    ],
    "fancy_reads": lambda a, v: [
        a[[0, 0, 2], [1, 1, 0]],
        a[MASK],
        a[:, [2, 0]],
        v[np.argsort(v)],
        a.flat[[1, 7]],
    ],
    "last_write_wins": lambda a, v: written(a, ([0, 1, 0], [1, 2, 1]), v),
    "masks": lambda a, v: [
        written(a.copy(), a > 1, v[0]),
        written(a, MASK, a[MASK] ** 2),
        (v > 1) * v,
    ],
    "into_passive": lambda a, v: [
        written(np.ones((2, 3)), 1, v),
        written(np.zeros(5, complex), slice(0, 5, 2), v),
    ],
    "fill": lambda a, v: [a[0].fill(v[0]) or a, np.copyto(a[1], v) or a, np.full_like(v, a[2, 2])],
    "diagonal": lambda a, v: [np.fill_diagonal(a, v[0]) or a, np.add.at(v, [0, 0], a[1, :2]) or v],
    "complex_parts": lambda a, v: [
        (z := np.exp(1j * a) * v).real,
        z.imag.T,
        z.conj(),
        z[0, 0].imag,
        complex(v[0], v[1]),
    ],
    "write_to_a_part": lambda a, v: [(z := a * (1 + 2j)), written(z.imag, 1, v)],
    "pad_modes": lambda a, v: [
        np.pad(a, 1, "wrap"),
        np.pad(v, (1, 2), mode="edge"),
        np.pad(v, 1, constant_values=a[0, 0]),
    ],
    "keywords": lambda a, v: [
        np.gradient(a, v[0], axis=1),
        np.diff(v, prepend=a[0, 0]),
        np.linalg.norm(a, axis=1),
    ],
    "reduce_any": lambda a, v: [
        np.logaddexp.reduce(a, None, keepdims=True),
        np.subtract.reduce(a, 1, initial=v[0]),
        np.add.reduce(a, where=MASK, out=v),
        np.logical_and.reduce(a),
    ],
    "accumulate": lambda a, v: [
        np.add.accumulate(a, 1),
        np.maximum.accumulate(a),
        np.divide.accumulate(v),
    ],
    "reduceat": lambda a, v: [
        np.add.reduceat(a.ravel(), [0, 4, 2, 8]),
        np.multiply.reduceat(a, [0, 1], 1),
    ],
    "outer": lambda a, v: [
        np.subtract.outer(a, v),
        np.power.outer(v, [1, 2]),
        np.less.outer(v, a[0]) * v,
    ],
    "at": lambda a, v: [
        np.multiply.at(a, ([0, 1, 0], [1, 1, 1]), v),
        np.maximum.at(a[2], [0, 0, 1], v),
        np.subtract.at(a, [0, 0], v),
        np.sin.at(v, [0, 0, 2]),
    ],
    "pairs": lambda a, v: [
        np.divmod(a, v / 3, out=(a * 1, a * 2)),
        np.modf(3 * v, v, a[0]),
        divmod(a[1, 1], 0.3),
    ],
    "masked_steps": lambda a, v: [
        np.floor(3 * v, out=a, where=MASK),
        np.sign(v + 1j),
        np.vecdot(a, a.T, axis=0),
    ],
    "reduction_keywords": lambda a, v: [
        np.var(a, 1, ddof=1, keepdims=True),
        np.std(a, where=MASK, correction=1),
        np.mean(a, (0, 1), where=MASK),
        np.percentile(a, 30, method="nearest"),
        np.cov(a, v[:, None], False, aweights=v),
        np.sort(a, None, kind="stable"),
    ],
    "histograms": lambda a, v: [
        np.histogram(a, [0, 1, 2], weights=a),
        np.histogram(v, 2, (0, 2), weights=v),
    ],
    "einsum_forms": lambda a, v: [
        np.einsum(a, [0, 1], v, [1], [0]),
        np.einsum(a, [..., 1], v, [1]),
        np.einsum("ii", a),
        np.einsum("ij,jk,k", a, a, v, optimize=["einsum_path", (1, 2), (0, 1)], out=np.empty(3)),
        np.einsum("ii->i", a),
    ],
    "more_pad_modes": lambda a, v: [
        *(
            np.pad(a, 2, mode)
            for mode in ("reflect", "symmetric", "mean", "maximum", "linear_ramp")
        ),
        np.pad(v, 1, "reflect", reflect_type="odd"),
        np.pad(a, ((1, 0), (1, 2)), constant_values=(v[0], 2)),
    ],
    "pad_by_axis": lambda a, v: [
        np.pad(a, [[1], [2]]),
        np.pad(a, [[1], [2]], "linear_ramp", end_values=[[3], [4]]),
        np.pad(a, [[1, 2]], "mean", stat_length=[[1], [2]]),
        *(
            [np.pad(a, {-1: (1, 2)}), np.pad(a, mode="wrap", pad_width={1: 2, 0: (0, 1)})]
            if PADS_BY_DICT
            else []
        ),
    ],
    "orders": lambda a, v: [
        a.T[::2].flatten("a"),
        np.broadcast_to(v, (2, 3)).ravel("K"),
        np.broadcast_to(a.T[:, None], (3, 2, 3)).flatten("K"),
    ],
    "uneven_gradient": lambda a, v: np.gradient(a.ravel() ** 2, np.cumsum(a.T), edge_order=2),
    "long_roll": lambda a, v: [np.roll(a, 5), np.roll(a, (4, -7), (0, 1))],
    "in_place": lambda a, v: [np.nan_to_num(z := a + HOLES, copy=False, nan=v[0]), z],
    "fft_keywords": lambda a, v: [
        np.fft.fft(z := a + 1j * v, out=z),
        np.fft.irfft(z, 5, 0, "ortho"),
        np.fft.irfftn(z, (4, 4), (0, 1), out=np.empty((4, 4))),
    ],
    "vectorize": lambda a, v: [
        np.vectorize(lambda x, y: (x * y, math.sin(x)) if x > 1 else (y, x))(a, v),
        np.vectorize(lambda i, p: i * v[0] + p[1], otypes=[float], excluded=["p"])([1, 2], p=v),
        np.vectorize(math.erf)(v),
    ],
    "complex_math": lambda a, v: [
        cmath.exp(v[0]),
        cmath.log(v[1] * 1j, 2),
        math.hypot(*v),
        math.gamma(-v[0]),
    ],
    "matrix_functions": lambda a, v: [
        np.linalg.norm(a, "nuc"),
        np.linalg.matrix_power(a, -2),
        np.linalg.pinv(np.outer(v, a[0])),
        np.linalg.lstsq(a[:2], a[1:], rcond=None)[0],
        np.linalg.cholesky(a + 1j * a.T + 5 * np.eye(3), upper=True),
    ],
}
OTHERS = Cases(
    {name: lambda a, v, name=name: [EXPRESSIONS[name](a, v), a, v] for name in EXPRESSIONS}
)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression(name):
    OTHERS.check(name)


def test_single_precision_follows_numpys_promotion():
    def fn(x):
        return np.sum(np.arange(3) * x**2) + np.sum(0.1 * x)

    x = random(3).astype(np.float32)
    value, gradient = mpiad.value_and_grad(fn)(x)
    assert value == fn(x)
    np.testing.assert_allclose(gradient, 2 * np.arange(3) * x + 0.1, rtol=1e-6)


def test_a_complex_argument_follows_jaxs_convention():
    assert mpiad.grad(lambda z: (z * z.conjugate()).real)(3 + 4j) == 6 - 8j


def random_view(rng, array):
    for _ in range(rng.integers(1, 4)):
        choice = rng.integers(4)
        if choice == 0:
            array = array.transpose(rng.permutation(array.ndim))
        elif choice == 1 and array.flags.c_contiguous:
            array = array.reshape(-1, 2 if array.size % 2 == 0 else 1)
        elif choice == 2 and array.ndim > 1:
            array = array[int(rng.integers(len(array)))]
        else:
            steps = rng.choice([1, 1, 2, -1, -2], array.ndim).tolist()
            array = array[
                tuple(
                    slice(int(rng.integers(n)), None, step) for n, step in zip(array.shape, steps)
                )
            ]
    return array


@pytest.mark.parametrize("seed", range(8))
def test_random_views_alias_as_numpys_do(seed):
    def fn(x):
        rng, x = np.random.default_rng(seed), np.array(x, order="CF"[seed % 2])
        for step in range(4):
            source, target = random_view(rng, x), random_view(rng, x)
            factor = np.arange(source.size).reshape(source.shape) / source.size
            target *= np.arange(target.size).reshape(target.shape) / target.size + np.sin(
                (factor * source).sum() + step
            )
        return weighted(x)

    assert_gradient(fn, random(4, 3, 6))


def test_discarded_infinities_do_not_reach_the_gradient():
    def fn(x):
        with np.errstate(all="ignore"):
            for _ in range(6):
                offset = x[:, None] - x
                force = offset * (1 / np.abs(offset) ** 3)
                np.fill_diagonal(force, 0)
                x = x + 1e-4 * force.sum(1)
            return weighted(np.where(x > 0, x, np.exp(2000 * x)))

    assert_gradient(fn, np.array([1.0, 1.5, 2.5]))


def test_a_gradient_that_does_not_exist_is_an_error():
    with pytest.raises(mpiad.Error, match="no derivative here"):
        mpiad.grad(lambda x: np.sum(np.sqrt(x) * np.cos(x) - np.sqrt(x) / 2))(np.zeros(2))
