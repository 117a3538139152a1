"""A later call gives what running the function would, whatever that reads or writes besides its
arguments.

A case returns `weights(x)`, which uses the world, `change()`, which alters it, and `observe()`,
which shows it. The objective is linear and the argument ends at zero, so its value cannot give a
stale replay away.
"""

import argparse
import collections
import contextlib
import copy
import csv
import ctypes
import dataclasses
import enum
import functools
import io
import itertools
import json
import logging
import operator
import os
import pathlib
import pickle
import random
import re
import statistics
import sys
import tempfile
import threading
import time
import types
import warnings
import weakref

import h5py
import matplotlib.path
import numba
import numpy as np
import pytest
import scipy.io
import scipy.io.wavfile
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
import scipy.stats
from mpi4py import MPI

import mpiad

N = 3
SCALE, FIELD, LAST = 2.0, np.ones(N), None
READS, WRITES, RECORDS = {}, {}, {}

pytestmark = pytest.mark.filterwarnings("default::RuntimeWarning")


def case(table):
    return lambda build: table.setdefault(build.__name__, build)


def nothing():
    return None


def aged(path):
    os.utime(path, (time.time() - 10,) * 2)
    return path


class Model:
    kind = 2.0

    def __init__(self):
        self.dt, self.history, self.calls, self.verbose = 0.5, [], 0, False

    @property
    def rate(self):
        return 1 / self.dt

    def __float__(self):
        return self.dt


# These only read, so they are replayed until something changes.


@case(READS)
def a_global(folder):
    globals().update(SCALE=2.0)
    return lambda x: SCALE, lambda: globals().update(SCALE=3.0), nothing


@case(READS)
def an_entry_of_a_global_array(folder):
    FIELD[:] = 1
    return lambda x: FIELD, lambda: FIELD.put(1, 5.0), nothing


@case(READS)
def a_view_of_an_array(folder):
    table = np.ones((4, N))
    row = table[2]
    return lambda x: row, lambda: table.fill(3.0), nothing


@case(READS)
def an_index_array(folder):
    order = np.arange(N)
    return lambda x: np.arange(N)[order] + 1.0, lambda: order.put(0, 2), nothing


@case(READS)
def the_sign_of_zero(folder):
    values = [0.0]
    return lambda x: np.copysign(2.0, values[0]), lambda: values.__setitem__(0, -0.0), nothing


@case(READS)
def a_long_list(folder):
    values = [1.0] * 100
    return lambda x: sum(values), lambda: values.__setitem__(50, 2.0), nothing


@case(READS)
def a_property(folder):
    model = Model()
    return lambda x: model.rate, lambda: setattr(model, "dt", 0.25), nothing


@case(READS)
def a_special_method(folder):
    model = Model()
    return lambda x: float(model), lambda: setattr(model, "dt", 0.25), nothing


@case(READS)
def a_class_attribute(folder):
    class Child(Model):
        pass

    model = Child()
    return lambda x: model.kind, lambda: setattr(Child, "kind", 4.0), nothing


@case(READS)
def a_method_that_is_replaced(folder):
    class Law:
        def slope(self):
            return 2.0

    law = Law()
    return lambda x: law.slope(), lambda: setattr(Law, "slope", lambda self: 5.0), nothing


@case(READS)
def a_slot(folder):
    class Point:
        __slots__ = ("mass",)

    point = Point()
    point.mass = 2.0
    return lambda x: point.mass, lambda: setattr(point, "mass", 3.0), nothing


@case(READS)
def an_attribute_by_a_computed_name(folder):
    model, letter = Model(), "t"
    return lambda x: getattr(model, "d" + letter), lambda: setattr(model, "dt", 0.25), nothing


@case(READS)
def an_attribute_by_a_getter(folder):
    model, getter = Model(), operator.attrgetter("dt")
    return lambda x: getter(model), lambda: setattr(model, "dt", 0.25), nothing


@case(READS)
def all_attributes(folder):
    options = argparse.Namespace(a=1.0, b=2.0)
    return lambda x: sum(vars(options).values()), lambda: setattr(options, "b", 5.0), nothing


@case(READS)
def a_dataclass_in_a_library(folder):
    options = dataclasses.make_dataclass(
        "Options", ["weights"], namespace={"__module__": __name__}
    )([1.0, 2.0])
    return (
        lambda x: sum(dataclasses.astuple(options)[0]),
        lambda: options.weights.append(4.0),
        nothing,
    )


@case(READS)
def a_dataclass_that_is_compared(folder):
    @dataclasses.dataclass
    class Options:
        order: int = 2

    options = Options()
    return lambda x: 2.0 + (options == Options()), lambda: setattr(options, "order", 4), nothing


@case(READS)
def a_pickled_object(folder):
    options = types.SimpleNamespace(name="ab")
    return (
        lambda x: float(len(pickle.dumps(options))),
        lambda: setattr(options, "name", "abcd"),
        nothing,
    )


@case(READS)
def a_copied_object(folder):
    model = Model()
    return lambda x: copy.copy(model).dt, lambda: setattr(model, "dt", 0.25), nothing


@case(READS)
def an_enum(folder):
    class Scheme(enum.Enum):
        EULER, HEUN = 1, 2

    chosen = {"scheme": Scheme.EULER}
    return (
        lambda x: 2.0 if chosen["scheme"] is Scheme.EULER else 3.0,
        lambda: chosen.update(scheme=Scheme.HEUN),
        nothing,
    )


@case(READS)
def a_named_tuple(folder):
    grid = collections.namedtuple("Grid", "widths")(np.ones(N))
    return lambda x: grid.widths, lambda: grid.widths.fill(2.0), nothing


@case(READS)
def a_default_argument(folder):
    widths = np.ones(N)
    return lambda x, widths=widths: widths, lambda: widths.fill(2.0), nothing


@case(READS)
def a_partial(folder):
    widths = np.ones(N)
    scaled = functools.partial(np.multiply, widths)
    return lambda x: scaled(2.0), lambda: widths.fill(2.0), nothing


@case(READS)
def a_decorated_function(folder):
    model = Model()

    @contextlib.contextmanager
    def step():
        yield model.dt

    def weights(x):
        with step() as dt:
            return dt

    return weights, lambda: setattr(model, "dt", 0.25), nothing


@case(READS)
def a_cached_array(folder):
    @functools.cache
    def widths():
        return np.ones(N)

    widths()
    return lambda x: widths(), lambda: widths().fill(2.0), nothing


@case(READS)
def a_sparse_matrix(folder):
    matrix = scipy.sparse.csr_array(np.eye(N))
    return lambda x: matrix @ np.ones(N), lambda: matrix.data.fill(2.0), nothing


@case(READS)
def a_linear_operator(folder):
    widths = np.ones(N)
    matrix = scipy.sparse.linalg.LinearOperator((N, N), lambda v: widths * v)
    return lambda x: matrix @ np.ones(N), lambda: widths.fill(2.0), nothing


@case(READS)
def a_module_that_is_imported_inside(folder):
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    module.DT = 0.5

    def weights(x):
        from settings_of_a_test import DT

        return DT

    return weights, lambda: setattr(module, "DT", 0.25), nothing


@case(READS)
def the_environment(folder):
    os.environ["SCALE_OF_A_TEST"] = "2"
    return (
        lambda x: float(os.environ["SCALE_OF_A_TEST"]),
        lambda: os.environ.update(SCALE_OF_A_TEST="3"),
        nothing,
    )


@case(READS)
def a_variable_of_the_environment(folder):
    os.environ["SCALE_OF_A_TEST"] = "2"
    return (
        lambda x: float(os.getenv("SCALE_OF_A_TEST")),
        lambda: os.environ.update(SCALE_OF_A_TEST="3"),
        nothing,
    )


@case(READS)
def a_file(folder):
    def save(number=1.0):
        np.save(folder / "w.npy", np.full(N, number))
        aged(folder / "w.npy")

    save()
    return lambda x: np.load(folder / "w.npy"), lambda: save(2.0), nothing


@case(READS)
def a_file_that_is_opened(folder):
    def save(number=1.0):
        (folder / "w.json").write_text(json.dumps({"dt": number}))
        aged(folder / "w.json")

    def weights(x):
        with open(folder / "w.json") as file:
            return json.load(file)["dt"]

    save()
    return weights, lambda: save(2.0), nothing


@case(READS)
def whether_a_file_exists(folder):
    return lambda x: 2.0 + (folder / "flag").exists(), lambda: (folder / "flag").touch(), nothing


@case(READS)
def a_seeded_generator(folder):
    seeds = [1]

    def weights(x):
        return (
            np.random.default_rng(seeds[0]).normal(size=N) + np.random.RandomState(seeds[0]).rand()
        )

    return weights, lambda: seeds.insert(0, 2), nothing


@case(READS)
def a_clock_that_nothing_reads(folder):
    def weights(x):
        start = time.perf_counter()
        _ = MPI.Wtime() - start
        return 2.0

    return weights, nothing, nothing


@case(READS)
def a_history_that_only_others_keep(folder):
    model = Model()
    return lambda x: model.dt, nothing, lambda: model.history.append(1) or len(model.history)


@case(READS)
def output_that_is_switched_on(folder):
    model = Model()

    def weights(x):
        if model.verbose:
            print(x.sum())
        return 2.0

    return weights, lambda: setattr(model, "verbose", True), nothing


@case(READS)
def an_error_that_is_raised_and_caught(folder):
    def weights(x):
        try:
            raise KeyError("dt")
        except KeyError:
            return functools.partial(max, 1.0)(2.0)

    return weights, nothing, nothing


@case(READS)
def the_level_of_a_logger(folder):
    log = logging.getLogger(f"level{folder.name}")
    log.setLevel(10)
    return lambda x: float(log.level), lambda: log.setLevel(20), nothing


@case(READS)
def a_variable_of_the_thread(folder):
    local = threading.local()
    local.weights = [1.0, 2.0]
    return lambda x: sum(local.weights), lambda: local.weights.append(4.0), nothing


# These have effects, so they run beside the replay.


@case(WRITES)
def a_history(folder):
    model = Model()

    def weights(x):
        model.history.append(float(x.sum()))
        return model.dt

    return weights, nothing, lambda: model.history


@case(WRITES)
def a_counter_that_paces_output(folder):
    model = Model()

    def weights(x):
        model.calls += 1
        if model.calls % 3 == 0:
            print(f"call {model.calls}: {x.max():.3f}")
        return model.dt

    return weights, lambda: setattr(model, "dt", 0.25), lambda: model.calls


@case(WRITES)
def a_global_that_is_stored(folder):
    def weights(x):
        global LAST
        LAST = x.sum()
        return 2.0

    return weights, lambda: globals().update(LAST=None), lambda: LAST


@case(WRITES)
def a_work_array(folder):
    work = np.zeros(N)

    def weights(x):
        work[:] = 3 * x + 1
        return 2.0 + 0 * work

    return weights, lambda: work.fill(9.0), lambda: work.tolist()


@case(WRITES)
def a_state_that_carries_over(folder):
    state = np.ones(N)

    def weights(x):
        state[:] = 0.5 * state + 1
        return state

    return weights, lambda: state.fill(9.0), lambda: state.tolist()


@case(WRITES)
def a_log(folder):
    log = logging.getLogger(f"outside{folder.name}")
    log.addHandler(logging.StreamHandler(text := io.StringIO()))
    return lambda x: log.warning("mass %.2f", x.sum()) or 2.0, nothing, text.getvalue


@case(WRITES)
def a_table(folder):
    def weights(x):
        with open(folder / "table", "a") as file:
            csv.writer(file).writerow([len(x), x.max()])
        return 2.0

    return weights, nothing, lambda: (folder / "table").read_text()


@case(WRITES)
def an_hdf5_file(folder):
    def weights(x):
        with h5py.File(folder / "fields.h5", "w") as file:
            file.create_dataset("x", data=x).attrs["peak"] = x.max()
        return 2.0

    def saved():
        with h5py.File(folder / "fields.h5") as file:
            return file["x"][:]

    return weights, nothing, saved


@case(WRITES)
def a_log_file(folder):
    def weights(x):
        with open(folder / "log", "a") as file:
            print(json.dumps({"peak": float(x.max())}), file=file)
        return 2.0

    return weights, nothing, lambda: (folder / "log").read_text()


@case(WRITES)
def snapshots(folder):
    def weights(x):
        os.makedirs(folder / "out", exist_ok=True)
        np.save(folder / "out" / "x.npy", x)
        return 2.0

    return (
        weights,
        lambda: os.remove(folder / "out" / "x.npy"),
        lambda: np.load(folder / "out" / "x.npy").tolist(),
    )


@case(WRITES)
def numbered_snapshots(folder):
    def weights(x):
        for step in range(3):
            np.save(pathlib.Path(folder, f"x_{step}").with_suffix(".npy"), step * x)
        return 2.0

    return weights, nothing, lambda: np.load(folder / "x_2.npy").tolist()


@case(WRITES)
def the_global_generator_once_seeded(folder):
    def weights(x):
        np.random.seed(3)
        return np.random.rand(N)

    return weights, nothing, np.random.rand


@case(WRITES)
def a_warning(folder):
    def weights(x):
        warnings.warn("coarse grid", RuntimeWarning, stacklevel=1)
        return 2.0

    return weights, nothing, nothing


@case(WRITES)
def an_attribute_that_is_set_by_a_computed_name(folder):
    model, letter = Model(), "k"
    return lambda x: setattr(model, "pea" + letter, x.max()) or 2.0, nothing, lambda: model.peak


@case(WRITES)
def a_key_that_is_replaced(folder):
    latest = {}

    def weights(x):
        latest.clear()
        latest["n"] = 1
        return 2.0

    return weights, lambda: latest.update(m=latest.pop("n")), lambda: latest


@case(WRITES)
def a_sound(folder):
    def weights(x):
        scipy.io.wavfile.write(folder / "x.wav", 8000, np.ones(N))
        return 2.0

    return weights, lambda: os.remove(folder / "x.wav"), lambda: os.listdir(folder)


@case(WRITES)
def a_library_that_is_given_a_file(folder):
    def weights(x):
        pickle.Pickler(file).dump(N)
        return 2.0

    file = (folder / "x").open("wb")
    weakref.finalize(weights, file.close)
    return weights, nothing, file.tell


@case(WRITES)
def an_optimiser_that_reports(folder):
    return lambda x: scipy.optimize.fmin(lambda t: (t[0] - 2) ** 2, [1.0]), nothing, nothing


# No replay could stand for these.


@case(WRITES)
def a_history_that_is_saved_whole(folder):
    history = []
    note = lambda x: history.append(x.sum())  # noqa: E731

    def weights(x):
        note(x)
        table = np.array(history)
        np.save(folder / "history", table)
        return 2.0

    return weights, nothing, lambda: np.load(folder / "history.npy").tolist()


@case(WRITES)
def a_counter_that_names_files(folder):
    model = Model()

    def weights(x):
        model.calls += 1
        name = f"call_{model.calls}"
        with open(folder / name, "w") as text, h5py.File(folder / "all.h5", "a") as store:
            text.write(name)
            store[name] = x
        return model.dt

    return weights, nothing, lambda: sorted(os.listdir(folder))


@case(WRITES)
def a_diagnostic_that_is_kept_in_a_history(folder):
    model = Model()
    model.energy = 0.0

    def weights(x):
        model.energy = float(x @ x)
        model.history.append({"energy": round(model.energy, 3)})
        return model.dt

    return weights, nothing, lambda: model.history


@case(WRITES)
def counts_that_are_only_printed(folder):
    def weights(x):
        large = np.count_nonzero(x > 1.5)
        if np.any(x > 2.5):
            print(large, np.histogram(x, [0, 1.5, 9])[0], time.strftime("%Y"))
        print(large)
        return 2.0

    return weights, nothing, nothing


@case(WRITES)
def a_dataset_that_grows(folder):
    def weights(x):
        with h5py.File(folder / "x.h5", "w") as file:
            rows = file.create_dataset("x", (0, N), float, maxshape=(None, N))
            for step in range(2):
                rows.resize(rows.shape[0] + 1, axis=0)
                rows[-1] = step * x
        return 2.0

    def observe():
        with h5py.File(folder / "x.h5") as file:
            return file["x"][:].tolist()

    return weights, nothing, observe


@case(WRITES)
def a_temporary_folder(folder):
    def weights(x):
        with tempfile.TemporaryDirectory(dir=folder) as inner:
            np.save(os.path.join(inner, "x"), x)
        return 2.0

    return weights, nothing, nothing


@case(WRITES)
def a_file_of_mpis(folder):
    def weights(x):
        file = MPI.File.Open(MPI.COMM_SELF, str(folder / "x"), MPI.MODE_WRONLY | MPI.MODE_CREATE)
        file.Write_at_all(0, x)
        file.Close()
        return 2.0

    return weights, nothing, lambda: np.fromfile(folder / "x").tolist()


@case(WRITES)
def a_number_that_is_replaced_before_it_is_used(folder):
    model, settings = Model(), {"level": 0.0}

    def weights(x):
        model.dt, settings["level"] = x.sum(), x[0]
        return 2.0 + model.dt - N * settings["level"] - (x.sum() - N * x[0])

    return weights, nothing, lambda: (float(model.dt), float(settings["level"]))


@case(WRITES)
def a_solver_that_makes_its_arrays_anew(folder):
    model = Model()
    model.field = None

    def weights(x):
        model.field, model.dt = 2 * x, x[0]
        return 2.0 + 0 * model.field * model.dt

    return weights, nothing, lambda: model.field.tolist()


@case(RECORDS)
def a_number_that_the_last_call_has_left(folder):
    model = Model()

    def weights(x):
        earlier, model.dt = model.dt, model.dt + x[0] + 1
        return earlier

    return weights, nothing, nothing


def counting(use):
    """A case whose count of calls reaches the weights by way of `use(model)`."""
    model = Model()

    def weights(x):
        model.calls += 1
        print(end="")
        return float(use(model))

    return weights, nothing, nothing


@case(RECORDS)
def a_history_that_another_function_reads(folder):
    def use(model):
        model.history.append(model.calls)
        return last(model)

    def last(model):
        return model.history.pop()

    return counting(use)


@case(RECORDS)
def a_history_with_another_name(folder):
    def use(model):
        attach(model, own := [])
        model.history.append(model.calls)
        return own[0]

    def attach(model, own):
        model.history = own

    return counting(use)


@case(RECORDS)
def a_local_list_with_another_name(folder):
    def use(model):
        own = []
        other = own
        other.append(model.calls)
        return own[0]

    return counting(use)


@case(RECORDS)
def a_view_that_is_changed_in_place(folder):
    def use(model):
        rows = np.zeros((9, 1))
        row = rows[model.calls]
        row += 1
        return rows.argmax()

    return counting(use)


@case(RECORDS)
def an_assignment_that_only_tries(folder):
    def use(model):
        try:
            _ = (1, 2, 3, 4, 5, 6)[model.calls]
        except IndexError:
            return 7
        return 2

    return counting(use)


@case(RECORDS)
def a_generator(folder):
    generator = np.random.default_rng(0)
    return lambda x: generator.normal(size=N), nothing, lambda: generator.bit_generator.state


@case(RECORDS)
def the_global_generator(folder):
    random.seed(0)
    return lambda x: random.random(), nothing, nothing


@case(RECORDS)
def the_global_generator_in_a_library(folder):
    np.random.seed(0)
    return lambda x: scipy.stats.norm.rvs(size=N), nothing, nothing


@case(RECORDS)
def an_iterator(folder):
    batches = itertools.cycle([1.0, 2.0, 3.0])
    return lambda x: next(batches), nothing, nothing


@case(RECORDS)
def a_counter_that_is_used(folder):
    model = Model()

    def weights(x):
        model.calls += 1
        return 1.0 + (model.calls > 5)

    return weights, nothing, lambda: model.calls


@case(RECORDS)
def a_counter_that_goes_to_the_users_own_write(folder):
    class Sink:
        def write(self, number):
            self.last = number

    model, sink = Model(), Sink()

    def weights(x):
        model.calls += 1
        sink.write(model.calls)
        return float(sink.last)

    return weights, nothing, nothing


@case(RECORDS)
def a_counter_through_a_text_buffer(folder):
    model = Model()

    def weights(x):
        model.calls += 1
        print(model.calls, file=(buffer := io.StringIO()))
        return float(buffer.getvalue())

    return weights, nothing, nothing


@case(RECORDS)
def a_deadline(folder):
    deadline = [time.time() + 1000]
    return lambda x: 2.0 + (time.time() > deadline[0]), lambda: deadline.insert(0, 0.0), nothing


@case(RECORDS)
def an_open_file(folder):
    (folder / "numbers").write_text("\n".join("123456789"))
    file = io.StringIO((folder / "numbers").read_text())
    return lambda x: float(file.readline()), nothing, nothing


@case(RECORDS)
def the_files_in_a_folder(folder):
    return lambda x: 2.0 + len(os.listdir(folder)), lambda: (folder / "more").touch(), nothing


@case(RECORDS)
def a_compiled_library(folder):
    library = ctypes.CDLL(None)
    library.srand(1)
    return lambda x: float(library.rand() % 7 + 1), nothing, nothing


@case(RECORDS)
def a_file_that_is_named_without_its_suffix(folder):
    def save(number=1.0):
        scipy.io.savemat(folder / "w.mat", {"w": np.full(N, number)})
        aged(folder / "w.mat")

    save()
    return lambda x: scipy.io.loadmat(str(folder / "w"))["w"][0], lambda: save(2.0), nothing


def numbers_in(folder):
    def save(number=1.0):
        np.savetxt(folder / "w", np.full(N, number))
        aged(folder / "w")

    save()
    return folder / "w", lambda: save(2.0)


@case(RECORDS)
def a_file_that_is_named_last(folder):
    path, change = numbers_in(folder)
    return lambda x: np.loadtxt(dtype=float, fname=path), change, nothing


@case(RECORDS)
def files_that_a_library_reads(folder):
    path, change = numbers_in(folder)
    return lambda x: sum(map(np.loadtxt, [path])), change, nothing


@case(RECORDS)
def a_dataset_that_is_rewritten(folder):
    dataset = h5py.File(folder / "w.h5", "w").create_dataset("w", data=np.ones(N))
    return lambda x: dataset[:], lambda: dataset.write_direct(np.full(N, 2.0)), nothing


@case(RECORDS)
def a_shape_of_a_plotting_library(folder):
    path = matplotlib.path.Path(np.ones((N, 2)))
    return lambda x: path.vertices[:, 0], lambda: path.vertices.fill(2.0), nothing


@case(RECORDS)
def a_function_inside_a_ufunc(folder):
    scales = [2.0]
    scaled = np.frompyfunc(lambda n: scales[0] * n, 1, 1)
    return lambda x: scaled(np.arange(N)).astype(float), lambda: scales.insert(0, 3.0), nothing


def outcomes(build, folder, gradient_of):
    folder.mkdir()
    weights, change, observe = build(folder)
    gradient, seen = gradient_of(weights), []
    for call in range(7):
        if call == 5:
            counts = gradient_of is not plainly and mpiad.stats(gradient)
            change()
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            bar = gradient(np.full(N, max(0.0, 3.0 - call)))
        seen.append((np.round(bar, 12).tolist(), printed.getvalue(), len(warned), repr(observe())))
    return seen, counts


def plainly(weights):
    return lambda x: weights(x) * np.ones(N)


def with_mpiad(weights, **options):
    return mpiad.grad(lambda x: np.sum(weights(x) * x), comm=MPI.COMM_SELF, **options)


@pytest.mark.parametrize("name", [*READS, *WRITES, *RECORDS])
def test_a_call_gives_what_the_function_would(name, tmp_path):
    build = (READS | WRITES | RECORDS)[name]
    seen, counts = outcomes(build, tmp_path / "ours", with_mpiad)
    assert seen == outcomes(build, tmp_path / "plain", plainly)[0]
    served = (
        counts.replayed
        if name in READS
        else counts.replayed_and_run
        if name in WRITES
        else counts.recorded - 2
    )
    assert served >= 3, counts


@pytest.mark.parametrize(
    "name", [*READS, "a_state_that_carries_over", *sorted(RECORDS.keys() - {"a_compiled_library"})]
)
def test_jit_never_gives_a_stale_gradient(name, tmp_path):
    build = (READS | WRITES | RECORDS)[name]
    ours = outcomes(build, tmp_path / "ours", functools.partial(with_mpiad, jit=True))[0]
    assert [bar for bar, *_ in ours] == [
        bar for bar, *_ in outcomes(build, tmp_path / "plain", plainly)[0]
    ]


@pytest.mark.parametrize(
    "name",
    [
        "a_history",
        "a_counter_that_paces_output",
        "a_log",
        "a_log_file",
        "a_table",
        "an_hdf5_file",
        "snapshots",
    ],
)
def test_jit_skips_output(name, tmp_path):
    gradient = with_mpiad(WRITES[name](tmp_path)[0], jit=True)
    for number in range(3):
        gradient(np.full(N, 1.0 + number))
    assert mpiad.stats(gradient).replayed == 2


@pytest.mark.parametrize(
    "test",
    [
        lambda text: text == "2.0",
        lambda text: text != "2.0",
        lambda text: text < "1.5",
        lambda text: "2" in text,
        lambda text: text in ("2.0", "7.0"),
        lambda text: [text] == ["2.0"],
        lambda text: text.startswith("2"),
        lambda text: re.match("2", text),
        lambda text: len(text.split("2")) > 1,
        lambda text: ["2.0"].count(text),
        lambda text: {"2.0": True}.get(text),
        lambda text: text in {"2.0"},
    ],
)
@pytest.mark.parametrize(
    "show", [lambda x: f"{x:.1f}", lambda x: json.dumps(round(float(x), 1))], ids=["format", "json"]
)
def test_a_branch_on_text_is_not_replayed(test, show):
    gradient = with_mpiad(lambda x: 5.0 if test(show(x[0])) else 3.0)
    for value in (1.0, 1.01, 1.02, 2.0):
        assert gradient(np.full(N, value))[1] == (5.0 if test(show(value)) else 3.0)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_without_a_seed_draws_anew(make):
    gradient = with_mpiad(lambda x: make().random())
    assert len({gradient(np.zeros(N))[0] for _ in range(4)}) == 4


def test_a_reduction_with_one_of_mpis_operators_is_replayed():
    gradient = with_mpiad(lambda x: MPI.COMM_SELF.allreduce(x[0], op=MPI.MAX))
    for value in (1.0, 2.0):
        assert gradient(np.full(N, value))[1] == value
    assert mpiad.stats(gradient).replayed == 1


def test_an_integer_that_is_printed_and_read_back_keeps_its_guard():
    def weights(x):
        text = io.StringIO()
        print(np.count_nonzero(x > 1.5), file=text)
        return 1.0 + int(text.getvalue())

    gradient = with_mpiad(weights)
    assert [gradient(np.full(N, x))[0] for x in (1.0, 1.1, 2.0)] == [1, 1, 1 + N]


def updates_an_item(x, model):
    own = np.ones(N)
    fields = {"own": own}
    fields["own"] *= model.factor
    return own


def updates_an_appended_item(x, model):
    own = np.ones(N)
    fields = []
    fields.append(own)
    fields[0] *= model.factor
    return own


def lend(model, own):
    model.history[:] = [own]


def updates_an_item_of_a_store(x, model):
    lend(model, own := np.ones(N))
    model.history[0] *= model.factor
    return own


def writes_by_position(x, model):
    own = np.ones(N)
    _ = np.sqrt(model.factor, own)
    return own


def doubling(own):
    while True:
        own *= 2
        yield


def paces_a_generator(x, model):
    steps = doubling(own := np.ones(N))
    for step, _ in zip(range(int(2 * model.factor)), steps):
        print(step)
    return own


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "weights",
    [
        *(updates_an_item, updates_an_appended_item, updates_an_item_of_a_store),
        *(writes_by_position, paces_a_generator),
    ],
)
def test_a_statement_that_only_seems_to_show_is_compared(weights, jit):
    model, x = Model(), np.ones(N)
    gradient = with_mpiad(lambda x: weights(x, model), jit=jit)
    for model.factor in (0.5, 0.5, 0.5, 4.0):
        np.testing.assert_array_equal(gradient(x), weights(x, model))


@pytest.mark.parametrize("weights", [lambda x: x.view(np.int64) >> 52, lambda x: hash(x[0]) % 7])
def test_the_bits_and_the_hash_of_a_number_are_taken_anew(weights):
    gradient = with_mpiad(weights)
    for x in (np.full(N, 1.1), np.full(N, 3.3), np.full(N, 9.7)):
        np.testing.assert_array_equal(gradient(x), weights(x))


def test_an_array_that_changes_may_be_a_parameter_with_no_derivative():
    orders, x = np.zeros(N), np.arange(1.0, N + 1)
    gradient = mpiad.grad(lambda x: scipy.special.jv(orders, x).sum())
    for orders[:] in (1.0, 2.0, 3.0, 4.0):
        np.testing.assert_allclose(gradient(x), scipy.special.jvp(orders, x))


def test_a_float_that_was_left_behind_may_be_a_parameter_with_no_derivative():
    model = Model()

    def fn(x):
        order, model.order = model.order, float(x[0])
        return scipy.special.jv(order, x).sum()

    model.order, gradient = 0.0, mpiad.grad(fn)
    for order in range(4):
        x = np.full(N, order + 1.0)
        np.testing.assert_allclose(gradient(x), scipy.special.jvp(order, x))


def test_a_class_that_the_function_calls_needs_no_second_recording():
    gradient = with_mpiad(lambda x: Model().dt)
    for _ in range(2):
        assert gradient(np.ones(N))[0] == 0.5
    assert mpiad.stats(gradient).recorded == 1


@pytest.mark.ranks(3)
def test_a_clock_that_all_ranks_reduce_and_only_print_is_replayed():
    comm = MPI.COMM_WORLD

    def fn(x):
        start = MPI.Wtime()
        total = comm.allreduce(x @ x)
        slowest = comm.reduce(MPI.Wtime() - start, MPI.MAX)
        if comm.rank == 0:
            print(slowest)
        return total

    gradient = mpiad.grad(fn)
    for x in (np.arange(3.0) + comm.rank, np.ones(N) + comm.rank):
        np.testing.assert_array_equal(gradient(x), 2 * x)
    assert mpiad.stats(gradient).replayed_and_run == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("jit", [False, True])
def test_what_one_rank_only_prints_may_matter_to_another(jit):
    comm, model = MPI.COMM_WORLD, Model()

    def shows():
        print(comm.allreduce(model.dt))
        return 1.0

    def uses():
        return comm.allreduce(1.0)

    weight = uses if comm.rank else shows
    gradient = mpiad.grad(lambda x: comm.allreduce(weight() * x.sum()), replicated=(), jit=jit)
    for model.dt in (0.5, 0.5, 0.5, 4.0):
        assert gradient(np.zeros(N))[0] == (2 + model.dt if comm.rank else 1)


def test_a_clock_that_is_computed_with_is_read_anew():
    gradient = with_mpiad(lambda x: time.perf_counter())
    assert len({gradient(np.zeros(N))[0] for _ in range(4)}) == 4


@pytest.mark.parametrize("jit", [False, True])
def test_an_error_that_the_function_catches_takes_its_other_path(jit):
    def fn(x):
        try:
            return min(1 / float(x[0]), 5.0) * x[1]
        except ZeroDivisionError:
            return 7.0 * x[1]

    gradient = mpiad.grad(fn, comm=MPI.COMM_SELF, jit=jit)
    assert [gradient(np.array([first, 1.0]))[1] for first in (0.1, 0.1, 0.0)] == [5, 5, 7]


def test_an_assertion_of_numpys_is_checked_on_every_call():
    gradient = with_mpiad(lambda x: np.testing.assert_array_less(x, 2) or 1.0)
    for _ in range(3):
        gradient(np.ones(N))
    with pytest.raises(AssertionError):
        gradient(np.full(N, 3.0))


def test_a_median_that_is_an_integer_is_not_replayed():
    gradient = with_mpiad(lambda x: statistics.median([float(x[0]), 0, 5]))
    assert [gradient(np.array([first, 1.0, 1.0]))[2] for first in (-1.0, -0.5, 0.25, 0.5)] == [
        0,
        0,
        0.25,
        0.5,
    ]


def test_auxiliary_dictionaries_keep_their_order():
    gradient = mpiad.grad(
        lambda x: (x @ x, {"z": x[0], "a": [{"y": x[1], "b": 1}]}), has_aux=True, comm=MPI.COMM_SELF
    )
    assert len({repr(gradient(np.ones(N))[1]) for _ in range(3)}) == 1
    assert mpiad.stats(gradient).replayed == 2


def test_an_overflow_raises_where_the_user_has_asked_for_that():
    gradient = mpiad.grad(lambda x: np.sum(np.minimum(np.exp(x), 1) + x), comm=MPI.COMM_SELF)
    gradient(np.ones(N))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        gradient(np.full(N, 1000.0))


def test_a_change_that_cannot_be_seen_is_an_error_if_the_function_runs_too():
    def fn(x):
        print(end="")
        return np.sum(x) * np.get_printoptions()["precision"]

    gradient = mpiad.grad(fn, comm=MPI.COMM_SELF)
    gradient(np.ones(N))
    with np.printoptions(precision=3):
        with pytest.raises(mpiad.Error, match="MPIAD_REPLAY=0"):
            gradient(np.ones(N))
        assert gradient(np.ones(N))[0] == 3


def test_replays_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("MPIAD_REPLAY", "0")
    gradient = with_mpiad(lambda x: 2.0)
    for _ in range(3):
        gradient(np.ones(N))
    assert mpiad.stats(gradient).recorded == 3


def test_batches_that_are_slices_of_one_array_need_two_recordings():
    data = np.random.default_rng(0).normal(size=(40, N))
    gradient = mpiad.grad(
        lambda w, batch: np.sum(np.tanh(batch[1:] @ w) * batch[0, 0]), comm=MPI.COMM_SELF
    )
    for batch in np.split(data, 8):
        want = batch[0, 0] * batch[1:].T @ (1 - np.tanh(batch[1:].sum(1)) ** 2)
        np.testing.assert_allclose(gradient(np.ones(N), batch), want, rtol=1e-12)
    assert mpiad.stats(gradient).recorded == 2


def test_a_branch_on_a_batch_is_guarded():
    gradient = mpiad.grad(
        lambda w, batch: np.sum(w * batch * (2 if batch[0] > 0 else 3)), comm=MPI.COMM_SELF
    )
    firsts = [gradient(np.ones(N), np.full(N, first))[0] for first in (1.0, 2.0, 3.0, -1.0, -2.0)]
    assert firsts == [2, 4, 6, -3, -6]


@numba.njit
def wrapped(w):
    return np.int8(np.int64(100 * w[0]))


def by_entries(w):
    matrix = scipy.sparse.lil_array((N, N))
    for i in range(N):
        matrix[i, i] = 2 * w[i]
    return matrix.nnz


def resized(w):
    grown = 2 * w
    grown.resize(2 * N, refcheck=False)
    return grown.sum()


@pytest.mark.parametrize(
    "weight",
    [
        lambda w: scipy.sparse.csr_array(np.diag(w)).data.mean(),
        lambda w: len(scipy.sparse.coo_array(np.outer(w, w + 1)).row),
        lambda w: (
            (scipy.sparse.eye_array(N) - np.eye(N)).sum() + scipy.sparse.diags_array(w).tocsr().nnz
        ),
        lambda w: (scipy.sparse.eye_array(N, format="csr") * w).tolil().nnz,
        lambda w: np.polymul(w, [1.0, 2.0])[0],
        by_entries,
        resized,
        wrapped,
    ],
)
def test_a_batch_is_computed_with_as_in_a_plain_run(weight):
    gradient = mpiad.grad(lambda x, w: np.sum(weight(w) * x), comm=MPI.COMM_SELF)
    for first in (1.0, 2.0, 3.0, 0.0):
        w = np.array([first, 0.0, 2.0])
        np.testing.assert_allclose(gradient(np.ones(N), w), weight(w), rtol=1e-12)


def test_a_sparse_matrix_times_a_batch_is_replayed():
    matrix = scipy.sparse.diags_array([1.0, 2.0, 3.0]).tocsr()
    gradient = mpiad.grad(lambda x, w: x @ (matrix @ w), comm=MPI.COMM_SELF)
    for first in (1.0, 2.0, 3.0, 4.0):
        np.testing.assert_array_equal(
            gradient(np.ones(N), np.full(N, first)), first * matrix.diagonal()
        )
    assert mpiad.stats(gradient).recorded == 2


def test_each_shot_has_its_own_recording():
    gradient = mpiad.grad(lambda x, shot: x[shot] ** 2, comm=MPI.COMM_SELF)
    for shot in [*range(N)] * 3:
        np.testing.assert_array_equal(gradient(np.ones(N), shot), 2 * np.eye(N)[shot])
    assert mpiad.stats(gradient).recorded == N


def test_new_gradient_functions_of_new_closures_share_a_recording():
    def misfit(scale):
        return lambda x: np.sum(scale * x**2)

    for scale in (2.0, 2.0, 2.0, 3.0):
        np.testing.assert_array_equal(
            mpiad.grad(misfit(scale), comm=MPI.COMM_SELF)(np.ones(N)), 2 * scale
        )
    assert (mpiad.stats(misfit(0)).recorded, mpiad.stats(misfit(0)).replayed) == (2, 2)


@pytest.mark.parametrize("prints", [False, True])
def test_jvp_and_hvp_are_replayed(prints, capsys):
    def fn(x):
        if prints:
            print("run")
        return np.sum(x**3) * (1 if x[0] > 0 else 2)

    for first, factor in ((1.0, 1), (2.0, 1), (-1.0, 2)):
        x, v = np.array([first, 2.0]), np.array([1.0, -1.0])
        value, slope = mpiad.jvp(fn, (x,), (v,), comm=MPI.COMM_SELF)
        assert (type(value), value, slope) == (
            np.float64,
            factor * np.sum(x**3),
            factor * 3 * x**2 @ v,
        )
        np.testing.assert_allclose(
            mpiad.hvp(fn, (x,), (v,), comm=MPI.COMM_SELF)[0], factor * 6 * x * v
        )
    counts = mpiad.stats(fn)
    assert (counts.recorded, counts.replayed_and_run if prints else counts.replayed) == (4, 2)
    assert capsys.readouterr().out.count("run") == 6 * prints


def test_the_statistics_say_why():
    model = Model()
    gradient = with_mpiad(lambda x: model.dt)
    for model.dt in (0.5, 0.5, 0.25):
        gradient(np.ones(N))
    text = str(mpiad.stats(gradient))
    assert text.startswith("3 calls: 2 recorded, 1 replayed\n")
    assert "1 x `dt` has changed" in text
    assert " s recording" in text
