"""Observations in masked arrays, in the tables of pandas and xarray, and in HDF5 files."""

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import assert_gradient, comm, line_of, random, rank

import mpiad

GAPPY = np.array([[0.1, np.nan, 0.3], [0.7, np.nan, np.nan], [0.2, np.nan, 0.9], [0.4, 0.5, 0.6]])
MASKED = np.ma.masked_invalid(GAPPY)
FRAME = pd.DataFrame(GAPPY, index=[3, 1, 4, 2], columns=["u", "v", "w"])
FIELD = xr.DataArray(GAPPY, {"t": [0.0, 1.0, 2.0, 3.0], "x": [5, 6, 7]}, ("t", "x"))
WEIGHTS = xr.DataArray([1.0, 2.0], {"x": [7, 5]}, "x")
SITES = FRAME[["u", "w"]].assign(site=list("abba"))
STATIONS = {"t": xr.DataArray([0.2, 1.9], dims="n"), "x": xr.DataArray([6.5, 5.1], dims="n")}


def updated(x, observed):
    misfit = x - observed
    misfit *= misfit
    misfit /= 2
    return float(np.sum(np.sum(misfit)))


def with_a_column(x):
    table = FRAME.copy()
    table["model"] = x[:, 0]
    table["misfit"] = table["model"] - table["w"]
    return (table.misfit**2).mean()


def printed(x):
    misfit = x - FIELD
    print(misfit, misfit.max(), misfit.to_dataframe("misfit").describe())
    return float((misfit**2).sum())


CASES = {
    "masked": lambda x: np.sum((x - MASKED) ** 2),
    "masked_mean": lambda x: np.abs(MASKED[:3] / x[:3] - 9).mean(axis=0).sum(),
    "masked_functions": lambda x: np.ma.sum(np.ma.sqrt(1 + np.square(x * MASKED))),
    "masked_model": lambda x: (np.ma.array(x, mask=MASKED.mask) * x[0, 0]).mean(),
    "masked_by_value": lambda x: np.ma.log(x - 1).sum(),
    "masked_where": lambda x: np.sum(np.ma.masked_where(MASKED.mask, x**2)[1:]),
    "compressed": lambda x: np.linalg.norm((x - MASKED).compressed()),
    "filled": lambda x: np.sum((x - MASKED).filled(2.0) * x),
    "under_the_mask": lambda x: np.sum((x - MASKED).data ** 2),
    "masked_entries": lambda x: sum(v * v for v in x[0] - MASKED[0] if v is not np.ma.masked),
    "masked_selected": lambda x: np.sum(np.where(MASKED.mask, 0, x - MASKED) ** 2),
    "masked_in_place": lambda x: updated(x, MASKED),
    "series": lambda x: ((x[:, 0] - FRAME.w) ** 2).sum(),
    "series_aligned": lambda x: np.mean((pd.Series(x[:, 1], range(4)) - FRAME["u"]) ** 2),
    "series_methods": lambda x: FRAME.w.sub(x[:, 2]).abs().pow(3).dropna().to_numpy().sum(),
    "series_as_array": lambda x: np.dot(x[:, 1] - FRAME.u, x[:, 0]),
    "frame": lambda x: ((FRAME - x) ** 2).mean(axis=1).sum(),
    "frame_by_column": lambda x: np.nansum((FRAME * pd.Series(x[0], ["w", "u", "v"])) ** 2),
    "frame_in_place": lambda x: updated(x, FRAME),
    "frame_as_array": lambda x: np.linalg.norm(np.nan_to_num(x - FRAME)),
    "columns": lambda x: (pd.DataFrame({"model": x[:, 0] ** 2, "w": FRAME.w}) ** 2).sum().sum(),
    "column": with_a_column,
    "field": lambda x: float(((x - FIELD) ** 2).mean()),
    "field_aligned": lambda x: (WEIGHTS * (FIELD - x) ** 2).sum("t").sum().item(),
    "field_labelled": lambda x: np.sum(
        ((xr.DataArray(x.T, dims=("x", "t")) - FIELD).sel(x=7).fillna(0.0) ** 2).values
    ),
    "field_in_place": lambda x: updated(x, FIELD),
    "printed": printed,
    "masked_spread": lambda x: (x - MASKED).std() + np.var(x * MASKED, axis=1, ddof=1).sum(),
    "masked_extremes": lambda x: np.abs(x - MASKED).max() * np.min(x - MASKED, 1).sum(),
    "masked_median": lambda x: np.ma.median(x - MASKED),
    "masked_dot": lambda x: float(np.ma.dot(r := (x - MASKED).ravel(), r) + r.dot(x.ravel())),
    "masked_average": lambda x: np.ma.average((x - MASKED) ** 2, 0, [1, 2, 3, 4]).sum(),
    "masked_huber": lambda x: np.ma.where((r := x - MASKED) > 0.7, r, r * r).sum(),
    "masked_steps": lambda x: (np.ma.diff(x - MASKED) ** 2).sum() + (x * MASKED).cumsum(0).std(),
    "masked_clip": lambda x: (np.clip(x - MASKED, 0.3, 0.9).astype(float) ** 2).sum(),
    "series_statistics": lambda x: (r := x[:, 0] - FRAME.w).std() + np.std(r) * r.median(),
    "series_dot": lambda x: (r := (x[:, 0] - FRAME.w).dropna()) @ r,
    "series_steps": lambda x: ((r := x[:, 0] * FRAME.u).diff() * r.shift(1) + r.cumsum()).max(),
    "frame_spread": lambda x: (FRAME - x).clip(upper=-0.5).var().sum(),
    "series_chosen": lambda x: ((r := x[:, 0] - FRAME.w)[r > 0.5] ** 2).sum() + r[r.notna()].sum(),
    "field_chosen": lambda x: float((r := x - FIELD).where(r > 0.7).sum()),
    "rows_dropped": lambda x: ((t := SITES.assign(m=x[:, 0]).dropna()).m * t.w - t.m**2).sum(),
    "rows_chosen": lambda x: ((t := SITES.assign(m=x[:, 0]))[t.site == "b"].m ** 2).sum(),
    "field_statistics": lambda x: float((x - FIELD).std("t").sum() + abs(x - FIELD).max()),
    "field_weighted": lambda x: float(((x - FIELD) ** 2).weighted(FIELD.x - 4).mean("x").sum()),
    "field_huber": lambda x: float(xr.where((r := x - FIELD) > 0.7, r, r * r).sum()),
    "field_steps": lambda x: float(((x - FIELD).diff("t") ** 2).cumsum("x").sum()),
    "field_dot": lambda x: float(xr.dot(r := (x - FIELD).fillna(0.0), r)),
    "field_between": lambda x: float((FIELD.copy(data=x).interp(t=[0.3, 2.5, 9]) ** 2).sum()),
    "field_at_stations": lambda x: float((FIELD.copy(data=x).interp(STATIONS) ** 2).sum()),
}


@pytest.mark.parametrize("fn", CASES.values(), ids=CASES)
def test_a_misfit(fn):
    gradient = mpiad.grad(fn)
    for seed in (1, 2):
        x, step = random(4, 3, seed=seed), 1e-6 * random(4, 3, seed=3)
        wanted = (fn(x + step) - fn(x - step)) / 2
        np.testing.assert_allclose(np.sum(gradient(x) * step), wanted, 1e-6)


@pytest.mark.parametrize("wrap", [np.ma.masked_invalid, pd.Series, xr.DataArray])
def test_observations_that_change_between_calls(wrap):
    observed = wrap(np.array([1.0, np.nan, 3.0]))
    gradient = mpiad.grad(lambda x: float(((x - observed) ** 2).sum()))
    np.testing.assert_allclose(gradient(np.zeros(3)), [-2, 0, -6])
    for number in (1.0, 2.0, 3.0):
        observed[0] = number
        np.testing.assert_allclose(gradient(np.zeros(3)), [-2 * number, 0, -6])
    observed[1] = 5.0
    np.testing.assert_allclose(gradient(np.zeros(3)), [-6, -10, -6])


def test_observations_in_hdf5_can_be_read_after_output_was_saved(tmp_path):
    def fn(x, name):
        with h5py.File(tmp_path / "output.h5", "w") as file:
            file.create_dataset("u", data=x)
        with h5py.File(tmp_path / name) as file:
            return x @ file["u"][:]  # <-

    with h5py.File(tmp_path / "observed.h5", "w") as file:
        file["u"] = [1.0, 2.0]
    np.testing.assert_allclose(mpiad.grad(fn)(np.ones(2), "observed.h5"), [1, 2])
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*read from a file"):
        mpiad.grad(fn)(np.ones(2), "output.h5")


def test_a_lazy_array_is_lost_only_if_its_file_has_active_data(tmp_path):
    def fn(x, name):
        xr.Dataset({"u": (("t", "x"), x)}).to_netcdf(tmp_path / "output.nc", engine="scipy")
        with xr.open_dataset(tmp_path / name, engine="scipy", mmap=False) as file:
            observed = file["u"]
            print(observed * 2)
            return float((x * observed).sum())

    FIELD.to_dataset(name="u").to_netcdf(tmp_path / "observed.nc", engine="scipy")
    np.testing.assert_allclose(mpiad.grad(fn)(random(4, 3), "observed.nc"), np.nan_to_num(GAPPY))
    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(fn)(random(4, 3), "output.nc")


@pytest.mark.ranks(3)
def test_each_rank_has_its_own_observations():
    def fn(x):
        return comm.allreduce(np.sum((x - MASKED[rank]) ** 2) + float((x * FIELD[rank]).mean()))

    assert_gradient(fn, random(3), replicated=())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.square(np.ma.array(x, mask=MASKED.mask)).data.sum(),
        lambda x: (x - MASKED).prod(),
        # Uniform values would hide that the labels are not in order.
        lambda x: float((x - x + FIELD[[0, 2, 1, 3]].fillna(0) * 0).interp(t=[0.5]).sum()),
        lambda x: (x[:, 0] - FRAME.u).rolling(2).mean().sum(),
        lambda x: float((x - FIELD).cumprod("t").sum()),
        lambda x: float((xr.DataArray(x[0], {"x": x[1]}, "x") * 2).x.sum()),
    ],
)
def test_what_has_no_rule(fn):
    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(fn)(random(4, 3))


def test_a_model_and_masked_observations_in_single_precision():
    x, observed = random(4, 3).astype(np.float32), MASKED.astype(np.float32)
    gradient = mpiad.grad(lambda x: (0.3 * (x - observed) ** 2).sum())(x)
    np.testing.assert_allclose(gradient, 0.6 * (x - observed).filled(0), 1e-6)
