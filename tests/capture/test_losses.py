"""No derivative is lost in silence: each of these gives a plausible number if a net has a hole."""

import array
import ctypes
import ctypes.util
import itertools
import os
import pickle
import struct
import subprocess
import sys
import sysconfig
import threading
import types

import numpy as np
import pytest
import scipy
from leaking import assert_each_is_lost, assert_refused
from matplotlib.lines import Line2D
from mpi4py import MPI
from PIL import Image
from support import assert_gradient, comm, left, line_of, random, rank, right, weighted

import mpiad

cbrt = ctypes.CDLL(ctypes.util.find_library("m")).cbrt
cbrt.restype, cbrt.argtypes = ctypes.c_double, [ctypes.c_double]


def library(source, package="library"):
    """A function with no source, which is not instrumented."""
    return eval(source, {"np": np, "ctypes": ctypes, "__name__": package})


def library_class(name, package, **methods):
    members = {key: library(source, package) for key, source in methods.items()}
    for key, member in members.items():
        member.__name__, member.__qualname__ = key, f"{name}.{key}"
    properties = {
        key[4:]: property(member) for key, member in members.items() if key.startswith("get_")
    }
    return type(name, (), {"__module__": package, **members, **properties})


# Stands in for h5py's.
Dataset = library_class(
    "Dataset",
    "h5py",
    __init__="lambda self, path: setattr(self, 'filename', path)",
    __setitem__="lambda self, key, x: x.tofile(self.filename)",
    __getitem__="lambda self, key: np.fromfile(self.filename)[key]",
)
# A table that shares the memory of its array, as xarray's does.
Series = library_class(
    "Series",
    "pandas",
    __init__="lambda self, values: setattr(self, 'values', values)",
    __array__="lambda self, dtype=None, copy=None: self.values",
    __iter__="lambda self: iter(self.values.tolist())",
    mean="lambda self: self.values.mean()",
    get_doubled="lambda self: 2 * self.values",
    eval="lambda self, name: 2 * __import__('sys')._getframe(1).f_locals[name]",
)
# Lends memory that nothing connects with the object, as PETSc's does.
Vec = library_class(
    "Vec",
    "solver",
    __init__="lambda self, interface: setattr(self, 'interface', interface)",
    get_array=(
        "lambda self: np.asarray(type('Lender', (), {'__array_interface__': self.interface})())"
    ),
    sum="lambda self: self.array.sum()",
)


def compiled_code(x, folder):
    return cbrt(x[0])  # <-


def numpy_with_no_rule(x, folder):
    return np.nextafter.outer(x, x, dtype=float)  # <-


def positional_out(x, folder):
    np.add(x, x, y := np.zeros(3), signature="dd->d")  # <-
    return y


def in_place_method(x, folder):
    x.setfield(2 * x, float)  # <-
    return x


def callback(x, folder):
    return scipy.optimize.fminbound(lambda t: (t - x[0]) ** 2, 0, 2)  # <-


def iterator_that_computes_ahead(x, folder):
    return list(itertools.islice(itertools.count(x[0], x[1]), 2))[1]  # <-


def fine_rounding(x, folder):
    return round(x[0], 10)  # <-


def dropped_coefficient(x, folder):
    return np.poly1d(x - random(3))(2.0)  # <-


def library_property(x, folder):
    table = np.ma.array(y := np.zeros(3))
    y[:] = x
    return table.flat[1]  # <-


def opaque_object(x, folder):
    held = array.array("d", x)
    return held[1]  # <-


def pickled(x, folder):
    data = pickle.dumps(x)
    return pickle.loads(data)  # <-


def packed(x, folder):
    return struct.unpack("d", struct.pack("d", x[0]))[0]  # <-


def through_a_file(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy")  # <-


def read_by_a_library(x, folder):
    np.savetxt(folder / "x.txt", x)
    read = library("lambda path: [float(line) for line in path.read_text().split()]")
    return read(folder / "x.txt")[0]  # <-


def saved_under_another_name(x, folder):
    scipy.io.mmwrite(folder / "x.mtx", x[None])
    return scipy.io.mmread(folder / "x.mtx")  # <-


def items_of_a_file(x, folder):
    (path := folder / "x.h5").touch()
    Dataset(path)[:] = x
    return Dataset(path)[0]  # <-


def buffer_of_bytes(x, folder):
    return np.ndarray(3, float, x.tobytes())  # <-


def by_address(x, folder):
    y = np.zeros(3)
    ctypes.memmove(y.ctypes.data, x.ctypes.data, x.nbytes)  # <-
    return y


def memory_view(x, folder):
    return memoryview(x)[0]  # <-


def structured(x, folder):
    particles = np.zeros(3, [("mass", float), ("radius", np.float32)])
    particles["mass"] = x
    return particles["mass"] * 2  # <-


def masked(x, folder):
    return np.ma.masked_less(x, 0).sum()  # <-


def evaluated(x, folder):
    return eval("x * 2")  # <-


def callable_object(x, folder):
    return scipy.interpolate.NearestNDInterpolator(np.eye(3), x)([1, 0, 0])  # <-


def iterator_object(x, folder):
    y = np.zeros(3)
    for source, target in np.nditer([x, y], op_flags=[["readonly"], ["writeonly"]]):  # <-
        target[...] = source
    return y


def doubling():
    x = 0.0
    while True:
        x = yield 2 * x


def old_generator(x, folder, generator=doubling()):  # noqa: B008, RUF100
    next(generator)
    return generator.send(x)  # <-


class Length(float):
    pass


def float_subclass(x, folder):
    length = Length(x[0])
    return length * x  # <-


def record_array(x, folder):
    particles = np.zeros(3, [("mass", float)]).view(np.recarray)
    particles.mass = x
    return particles.mass * 2  # <-


def whole_archive(x, folder):
    np.savez(folder / "x.npz", x=x)
    with np.load(folder / "x.npz") as archive:
        return dict(archive)["x"]  # <-


def archive_as_keywords(x, folder):
    np.savez(folder / "x.npz", x=x)
    with np.load(folder / "x.npz") as archive:
        return {**archive}["x"]  # <-


def kept_by_a_callback(x, folder):
    tried = []
    scipy.optimize.fminbound(lambda t: tried.append(t) or (t - x[0]) ** 2, 0, 2)  # <-
    return tried[-1]


def compiled_field(x, folder):
    number = ctypes.c_double()
    number.value = x[1]
    return number.value  # <-


def shared(x):
    table = Series(y := np.zeros(3))
    y[:] = x
    return table


def property_of_a_table(x, folder):
    return shared(x).doubled  # <-


def items_of_a_table(x, folder):
    return sum(shared(x))  # <-


def variable_in_a_string(x, folder):
    return Series(np.zeros(3)).eval("x")  # <-


def lent_memory(x, folder, memory=np.zeros(3)):  # noqa: B008, RUF100
    vector = Vec(library("lambda memory: memory.__array_interface__")(memory))
    vector.array[:] = x
    return vector.sum()  # <-


def read_from_a_plot(x, folder):
    return Line2D(range(3), x).get_ydata()  # <-


def array_of_cythons(x, folder):
    return scipy.spatial.transform.Rotation.from_rotvec(x).apply(x[::-1])  # <-


def joined_bytes(x, folder):
    return np.frombuffer(x.tobytes() + x.tobytes())  # <-


def field_of_a_record(x, folder):
    particles = np.zeros(3, [("mass", float)]).view(np.recarray)
    particles[1].mass = x[1]
    return particles["mass"] * 2  # <-


def items_of_a_buffer(x, folder):
    np.frombuffer(held := array.array("d", range(3)))[:] = x
    return sum(held)  # <-


LEAKS = [
    compiled_code,
    numpy_with_no_rule,
    positional_out,
    in_place_method,
    callback,
    fine_rounding,
]
LEAKS += [iterator_that_computes_ahead, dropped_coefficient, library_property]
LEAKS += [opaque_object, pickled, packed, through_a_file, by_address, memory_view]
LEAKS += [
    structured,
    masked,
    evaluated,
    callable_object,
    iterator_object,
    old_generator,
    float_subclass,
]
LEAKS += [
    record_array,
    read_by_a_library,
    saved_under_another_name,
    items_of_a_file,
    buffer_of_bytes,
]
LEAKS += [
    whole_archive,
    archive_as_keywords,
    kept_by_a_callback,
    compiled_field,
    property_of_a_table,
    items_of_a_table,
]
LEAKS += [variable_in_a_string, lent_memory, read_from_a_plot, array_of_cythons]
LEAKS += [joined_bytes, field_of_a_record, items_of_a_buffer]


@pytest.mark.parametrize("leak", LEAKS, ids=lambda leak: leak.__name__)
def test_a_loss_that_feeds_the_objective_names_its_line(leak, tmp_path):
    with pytest.raises(mpiad.LostDerivative, match=f"(?s)rank 0, {line_of(leak)}"):
        mpiad.grad(lambda x: weighted(leak(x, tmp_path)) + x[0])(random(3))


def test_a_loss_that_does_not_is_harmless(tmp_path):
    def fn(x):
        for step in range(6):
            x = np.sin(x)
            np.savetxt(tmp_path / f"{step}.txt", x)
            report = np.array([cbrt(x[1]), x[0]])
        return weighted(x, report[1])

    assert_gradient(fn, random(3))


@pytest.mark.ranks(2)
def test_tables_may_be_summarised_and_sent(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", types.SimpleNamespace(Series=Series))

    def harmless(x):
        measured = comm.bcast(Series(np.arange(3.0)))
        comm.gather((Series(x), Series(x).mean()))
        return comm.allreduce(np.dot(x**2, measured))

    def used(x):
        return comm.sendrecv(Series(x), right, source=left).values[0] * x[1]  # <-

    assert_gradient(harmless, random(3))
    with pytest.raises(mpiad.LostDerivative, match=line_of(used)):
        mpiad.grad(used, objective="sum")(random(3))


def test_an_old_file_can_be_read_after_active_data_was_saved(tmp_path):
    def fn(x):
        np.save(tmp_path / "state", x)
        return x * np.load(tmp_path / "measured.npy")

    np.save(tmp_path / "measured", 3.0)
    os.utime(tmp_path / "measured.npy", (0, 0))
    assert mpiad.grad(fn)(1.0) == 3


def test_constant_is_a_remedy():
    assert mpiad.grad(lambda x: x * cbrt(mpiad.constant(x)))(8.0) == 2


def test_a_loss_in_one_iteration_of_a_rolled_loop():
    def fn(x):
        for _ in range(50):
            x = 0.5 * x + cbrt(x)  # <-
        return x

    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.grad(fn)(1.0)


@pytest.mark.ranks(3)
def test_a_loss_on_one_rank_is_raised_on_all():
    def fn(x):
        theirs = comm.sendrecv(x, right, source=left)
        return comm.allreduce(cbrt(theirs) if rank == 2 else x)  # <-

    with pytest.raises(mpiad.LostDerivative, match=f"rank 2, {line_of(fn)}"):
        mpiad.grad(fn)(1.0)


@pytest.mark.parametrize(
    ("overlay", "read"),
    [
        (
            lambda array: ctypes.c_double.from_address(array.ctypes.data),
            lambda number: number.value,
        ),
        (
            lambda array: ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_double)),
            lambda pointer: pointer[1],
        ),
        (
            lambda array: (ctypes.c_double * 2).from_address(array.ctypes.data),
            lambda numbers: sum(numbers),
        ),
    ],
    ids=["number", "pointer", "array"],
)
def test_an_object_of_ctypes_over_an_array_from_before_the_call(overlay, read):
    work = np.zeros(2)
    other = overlay(work)

    def fn(x):
        work[:] = x
        return x[0] * read(other)

    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(fn)(np.ones(2))


@pytest.mark.parametrize(
    "point",
    [
        lambda address: ctypes.cast(address, ctypes.POINTER(ctypes.c_double)),
        lambda address: ctypes.byref(ctypes.c_double.from_address(address)),
    ],
    ids=["pointer", "reference"],
)
def test_a_write_through_a_pointer_from_before_the_call(point):
    work = np.zeros(2)
    pointer = point(work.ctypes.data)

    def fn(x):
        work[:] = x
        ctypes.memset(pointer, 0, 8)  # <-
        return work.sum()

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*bare address"):
        mpiad.grad(fn)(np.zeros(2))


def test_a_library_of_the_users_that_has_kept_an_address(tmp_path):
    source = (
        'double *u; extern "C" { void keep(double *p) { u = p; } double first() { return *u; } }'
    )
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "own.so"]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    own, work = ctypes.CDLL(str(tmp_path / "own.so")), np.full(2, 3.0)
    own.first.restype = ctypes.c_double
    own.keep(work.ctypes.data_as(ctypes.c_void_p))

    def fn(x, fixed=lambda number: number):
        work[:] = x
        return x[0] * fixed(own.first())  # <-

    assert mpiad.grad(lambda x: np.sum(x * own.first()))(np.ones(2)).tolist() == [3, 3]
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*kept the address"):
        mpiad.grad(fn)(np.ones(2))
    assert mpiad.grad(fn)(np.full(2, 2.0), mpiad.constant).tolist() == [2, 0]


def test_a_library_that_writes_the_values_which_an_array_holds_already(tmp_path):
    source = """double *u, *v; extern "C" { void keep(double *p, double *q) { u = p; v = q; }
        void square() { *v = *u * *u; } void triple(double a) { *v = 3 * a; }
        void relax() { *u = u[1]; } void tick() {} }"""
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "own.so"]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    own, u, v = ctypes.CDLL(str(tmp_path / "own.so")), np.zeros(2), np.zeros(1)
    own.keep(*(array.ctypes.data_as(ctypes.c_void_p) for array in (u, v)))
    own.triple.argtypes = [ctypes.c_double]

    def by_state(x, step):
        u[:] = x
        step()  # <-
        return u[0] + v[0]

    def by_a_number(x, step):
        step(x[0])  # <-
        return x[0] + v[0]

    for fn, step in ((by_state, own.square), (by_state, own.relax), (by_a_number, own.triple)):
        fn(np.ones(2), step)
        with pytest.raises(
            mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*kept the address.*reads_only=True"
        ):
            mpiad.grad(fn)(np.ones(2), step)
    mpiad.register(own.tick, reads_only=True)
    assert mpiad.grad(by_state)(np.ones(2), own.tick).tolist() == [1, 0]


class Field:
    """Its array is found only through a method."""

    def fill(self, x):
        WORK[:] = x


WORK = np.full(2, 3.0)
EXTENSION = """
#include <Python.h>
static double *kept;
static double *data(PyObject *array) {
  Py_buffer view;
  PyObject_GetBuffer(array, &view, PyBUF_SIMPLE);
  PyBuffer_Release(&view);
  return (double *)view.buf;
}
static PyObject *keep(PyObject *, PyObject *array) { kept = data(array); Py_RETURN_NONE; }
static PyObject *first(PyObject *, PyObject *) { return PyFloat_FromDouble(*kept); }
static PyObject *fetch(PyObject *, PyObject *array) { *data(array) = *kept; Py_RETURN_NONE; }
static PyMethodDef methods[] = {
    {"keep", keep, METH_O}, {"first", first, METH_NOARGS}, {"fetch", fetch, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "meshes._core", nullptr, -1, methods};
PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&module); }
"""
MESHES = """
from meshes._core import fetch, first, keep
class Mesh:
    def __init__(self, points): self.points, self.middles = points, points[1:] / 2 + points[:-1] / 2
    def draw(self, labels): pass
    energy = property(lambda self: first())
"""


@pytest.fixture(scope="module")
def meshes(tmp_path_factory):
    """An installed package."""
    (folder := tmp_path_factory.mktemp("keeper") / "site-packages/meshes").mkdir(parents=True)
    (folder / "__init__.py").write_text(MESHES)
    command = [
        "c++",
        "-shared",
        "-fPIC",
        "-I",
        sysconfig.get_path("include"),
        "-xc++",
        "-",
        "-o",
        folder / "_core.so",
    ]
    subprocess.run(command, input=EXTENSION, text=True, check=True, timeout=60)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        yield __import__("meshes")


def test_an_installed_package_that_has_kept_an_address(meshes):
    field, grid, mesh = Field(), np.array([1.0, 2.0]), meshes.Mesh(np.ones(2))

    def fetched(start):
        meshes.fetch(out := np.full(1, start))
        return out[0]

    def given_in_the_call(x):
        meshes.keep(work := np.ones(2))
        work[:] = x
        return x[0] * meshes.first()

    def reading(read):
        return lambda x: (field.fill(x), x[1] * read())[1]

    def only_drawn(x):
        field.fill(x)
        mesh.draw(grid)
        return grid @ WORK

    def stored_anew(x):
        field.u = 2 * x
        return meshes.Mesh(grid).middles[0] * field.u[0]

    with pytest.raises(mpiad.LostDerivative, match="kept the address"):
        mpiad.grad(given_in_the_call)(np.ones(2))
    meshes.keep(WORK)
    for read in (
        lambda: meshes.first(),
        lambda: fetched(7.0),
        lambda: fetched(0.0),
        lambda: mesh.energy,
    ):
        with pytest.raises(mpiad.LostDerivative, match="kept the address"):
            mpiad.grad(reading(read))(np.array([0.0, 1.0]))
    assert mpiad.grad(reading(lambda: mpiad.constant(meshes.first())))(
        np.full(2, 5.0)
    ).tolist() == [0, 5]
    with pytest.raises(mpiad.LostDerivative, match="reads_only=True"):
        mpiad.grad(only_drawn)(np.ones(2))
    mpiad.register(meshes.Mesh.draw, reads_only=True)
    assert mpiad.grad(only_drawn)(np.ones(2)).tolist() == [1, 2]
    assert mpiad.grad(stored_anew)(np.ones(2)).tolist() == [3, 0]
    middle = reading(lambda: meshes.Mesh(grid).middles[0])
    with pytest.raises(mpiad.LostDerivative, match="reads_only=True"):
        mpiad.grad(middle)(np.ones(2))
    mpiad.register(meshes.Mesh, reads_only=True)
    assert mpiad.grad(middle)(np.ones(2)).tolist() == [0, 1.5]


def test_fortran_and_functions_with_no_source_that_have_kept_an_address():
    work, out = np.zeros(2), np.zeros(1)
    peek = library(f"lambda: ctypes.c_double.from_address({work.ctypes.data}).value")
    move = library(f"lambda: ctypes.memmove({out.ctypes.data}, {work.ctypes.data}, 8)")
    routine = type(
        "fortran", (), {"__module__": "builtins", "__call__": np.ndarray.item.__get__(work[:1])}
    )()

    def reading(read):
        def fn(x):
            work[:] = x
            return x[0] * read()

        return mpiad.grad(fn)(np.full(2, 2.0))

    for read in (lambda: (move(), out[0])[1], peek, routine):
        with pytest.raises(mpiad.LostDerivative):
            reading(read)
    assert reading(library("lambda: np.sqrt(9.0)")).tolist() == [3, 0]
    assert reading(lambda: scipy.linalg.lapack.dlamch("B")).tolist() == [2, 0]


def test_an_address_from_before_the_call():
    work = np.zeros(2)
    address = work.ctypes.data
    kept = library(f"lambda: ctypes.memset({address}, 0, 8)")

    def passed(x):
        work[:] = x
        ctypes.memset(address, 0, 8)  # <-
        return work.sum()

    def hidden(x):
        work[:] = x
        kept()
        return work.sum()

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(passed)}.*bare address"):
        mpiad.grad(passed)(np.ones(2))
    with pytest.raises(mpiad.LostDerivative, match="kept the address"):
        mpiad.grad(hidden)(np.ones(2))
    mpiad.register(kept, reads_only=True)
    with pytest.raises(mpiad.Error, match="behind the recorder's back"):
        mpiad.grad(hidden)(np.ones(2))


def test_rounding_at_a_minimum_of_zero_is_no_such_write():
    def simulate(x):
        for _ in range(30):
            x = 0.3 * x + 0.7 * np.sin(x) * x + 0.1
        return x

    x = random(50)
    measured = simulate(x)
    value, gradient = mpiad.value_and_grad(lambda x: np.sum((simulate(x) - measured) ** 2))(x)
    assert value == 0
    assert np.abs(gradient).max() < 1e-9


def test_a_second_thread_is_refused():
    def fn(x):
        results = []
        thread = threading.Thread(target=lambda: results.append(np.sum(x)))  # <-
        thread.start()
        thread.join()
        return results[0]

    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.grad(fn)(random(2))


@pytest.mark.ranks(2)
def test_a_file_that_another_rank_wrote(tmp_path):
    path = comm.bcast(tmp_path) / "part.npy"

    def fn(x):
        if rank == 1:
            np.save(path, x)
        comm.Barrier()
        return np.load(path).sum() if rank == 0 else None  # <-

    with pytest.raises(mpiad.LostDerivative, match=f"rank 0, {line_of(fn)}"):
        mpiad.grad(fn)(random(2))


class Wrapped:
    def __init__(self, data):
        self.data = data

    def __getstate__(self):
        return self.data.copy()

    def __setstate__(self, data):
        self.data = data


def test_messages_that_hide_their_data():
    def own_pickling(x):
        return comm.sendrecv((Wrapped(x), x), 0)[0].data.sum()  # <-

    def bare_address(x):
        memory = MPI.buffer.fromaddress(x.ctypes.data, 16)  # <-
        comm.Sendrecv([memory, MPI.DOUBLE], 0, 0, y := np.zeros(2))
        return y.sum()

    def as_bytes(x):
        return np.frombuffer(comm.sendrecv([x.tobytes()], 0)[0]).sum()  # <-

    for fn in (own_pickling, bare_address, as_bytes):
        with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
            mpiad.grad(fn)(random(2))


def test_operators_on_bits_of_a_librarys_class():
    Scale = library_class(
        "Scale",
        "units",
        __ror__="lambda self, x: 2 * x",
        __lshift__="lambda self, x: 3 * x",
        __init__="lambda self: None",
    )

    def piped(x):
        return float(x[0]) | Scale()

    def shifted(x):
        result = Scale()
        result <<= x
        return result

    assert_each_is_lost([piped, shifted])


def test_a_pattern_that_reads_a_librarys_property():
    def fn(x):
        match shared(x):
            case Series(doubled=y):
                return y

    assert_refused(fn, text="pattern")


def test_an_object_that_writes_into_another():
    def fn(x):
        pixels = (image := Image.new("F", (1, 1))).load()
        pixels[0, 0] = x[0]
        return np.asarray(image)

    assert_refused(fn, text="compiled object")


def test_jvp_sees_a_lost_derivative_in_outputs_that_cancel():
    def fn(x):
        y = scipy.optimize.fminbound(lambda t: (t - x[0]) ** 2, -9, 9) + x[0]
        return y, -y

    with pytest.raises(mpiad.LostDerivative, match="fminbound"):
        mpiad.jvp(fn, (np.array([2.0]),), (np.ones(1),))
