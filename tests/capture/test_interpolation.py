"""SciPy's tables and B-splines, in their points, their values and their sites."""

import numpy as np
import pytest
from scipy import interpolate as si
from support import random

import mpiad

X, Y = np.linspace(0, 2, 7) ** 1.2, np.linspace(0, 2, 6)
Z = np.sin(X[:, None] + Y**2)
PASSIVE = si.RegularGridInterpolator((X, Y), Z)


def wide(p):
    return 3 * p - 2


def stretched(z):
    return X * (1 + 0.1 * z[0, 1])


# Each takes some points, and a table of values.
CASES = {
    "made_before": lambda p, z: PASSIVE(np.column_stack([p, p**2 / 2])) * z[0, 1],
    "descending": lambda p, z: si.RegularGridInterpolator((stretched(z)[::-1], Y), z)(
        (p[:, None], p)
    ),
    "filled": lambda p, z: si.interpn([X], z, wide(p), bounds_error=False, fill_value=z[1, 1]),
    "extrapolated": lambda p, z: si.interpn((X, Y), z, [wide(p[0]), -p[1]], "linear", False, None),
    "nearest": lambda p, z: si.interpn((X, Y), z, np.c_[p, p], "nearest") * p,
    "surface": lambda p, z: si.RectBivariateSpline(stretched(z), Y, z, ky=2).ev(wide(p), p, dx=1),
    "surface_grid": lambda p, z: si.RectBivariateSpline(X, Y, z)(np.sort(p), p[0]),
    "bspline": lambda p, z: si.BSpline(np.arange(9.0) / 3, z, 2, "periodic", 1)(wide(p), 1),
    "fitted": lambda p, z: si.make_interp_spline(stretched(z), z, 2)(wide(p)),
    "linear": lambda p, z: si.make_interp_spline(X, z, 1)(p),
    "ends": lambda p, z: si.make_interp_spline(X, z[:, 0], bc_type=([(1, z[0, 1])], "natural"))(p),
    "periodic": lambda p, z: si.make_interp_spline(X, z[[0, 1, 2, 3, 4, 5, 0]], bc_type="periodic")(
        wide(p)
    ),
    "derivative": lambda p, z: si.make_interp_spline(Y, z, axis=1).derivative()(p),
    "antiderivative": lambda p, z: si.make_interp_spline(stretched(z), z).antiderivative()(p),
    "integrate": lambda p, z: si.make_interp_spline(stretched(z), z).integrate(p[2], wide(p[0])),
    "integrate_inside": lambda p, z: si.make_interp_spline(X, z[:, 0]).integrate(-1, p[1], False),
    "integral": lambda p, z: si.UnivariateSpline(stretched(z), z[:, 0], s=0).integral(p[0], 9),
    "volume": lambda p, z: si.RectBivariateSpline(X, Y, z, kx=2).integral(p[0], 9, p[2], p[1]),
    "slope": lambda p, z: si.UnivariateSpline(stretched(z), z[:, 0], s=0).derivative(2)(p),
    "least_squares": lambda p, z: si.make_lsq_spline(
        X, z, [0, 0, 0, p[1], 3, 3, 3], 2, 2 + z[:, 0]
    )(p),
    "splev": lambda p, z: si.splev(wide(p), si.splrep(X, z[:, 2]), ext=3),
    "splev_slope": lambda p, z: si.splev(wide(p), si.splrep(X, z[:, 2], k=4), 1, 3),
    "univariate": lambda p, z: si.InterpolatedUnivariateSpline(stretched(z), z[:, 1], ext=1)(
        wide(p)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_interpolation(name):
    def fn(p, z):
        return np.sum(np.sin(CASES[name](p, z)))

    differentiated = mpiad.grad(fn, (0, 1))
    # A second call is a replay, with points in other intervals.
    for seed in (1, 2) if name in ("made_before", "filled", "splev") else (1,):
        args = np.array([0.6, 0.95, 1.49]) - 0.17 * seed, Z + 0.1 * random(7, 6, seed=seed)
        for position, gradient in enumerate(differentiated(*args)):
            step = 1e-5 * random(*gradient.shape, seed=3)
            ahead, behind = (
                fn(*(x + sign * step if n == position else x for n, x in enumerate(args)))
                for sign in (1, -1)
            )
            np.testing.assert_allclose(np.sum(gradient * step), (ahead - behind) / 2, 1e-6)


def test_a_cubic_table_has_the_derivative_of_its_spline():
    def table(p, z):
        return si.RegularGridInterpolator((X, Y), z, "cubic")((p, p), nu=(0, 1)).sum()

    def spline(p, z):
        return si.RectBivariateSpline(X, Y, z).ev(p, p, dy=1).sum()

    found, wanted = (mpiad.grad(fn, (0, 1))(random(3), Z) for fn in (table, spline))
    for a, b in zip(found, wanted):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)


def test_a_replay_does_not_leave_the_table():
    gradient = mpiad.grad(lambda p: PASSIVE(p).sum())
    gradient(np.array([0.5, 0.7]))
    with pytest.raises(ValueError, match="out of bounds"):
        gradient(np.array([0.5, 2.7]))


@pytest.mark.parametrize(
    ("text", "fn"),
    [
        ("smoothing", lambda z: si.UnivariateSpline(X, z[:, 0])(1.0)),
        ("smoothing", lambda z: si.RectBivariateSpline(X, Y, z, s=0.1).ev(1.0, 1.0)),
        ("this method", lambda z: si.RegularGridInterpolator((X, Y), z, "pchip")((1.0, 1.0))),
        ("roots", lambda z: si.UnivariateSpline(X, z[:, 0] - 0.5, s=0).roots()[0]),
    ],
)
def test_what_has_no_rule(text, fn):
    with pytest.raises(mpiad.LostDerivative, match=text):
        mpiad.grad(lambda z: float(fn(z)))(Z)
