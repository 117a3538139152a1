"""Which package a function comes from, and what mpiad assumes of packages that have no rules."""

import sys

import numpy as np

from mpiad.capture.memory.keepers import has_compiled_code


def names(text: str) -> frozenset[str]:
    """The words of a text, for a table that is too long to write as a set."""
    return frozenset(text.split())


# These write only where they are told to and keep nothing for later.
PURE = names(
    """
    numpy scipy math cmath builtins operator _operator statistics itertools functools
    random _random time datetime os posix posixpath sys re decimal fractions
    hashlib _hashlib zlib binascii base64
    pandas xarray sklearn PIL imageio meshio pyevtk tabulate numexpr
    """
)
# The methods of these may store what they are given, but write to no array that exists unless told
# to or named in `unknown`.
TABLES = names("pandas xarray")
STORES = names("h5py netCDF4 zarr")  # Their objects are open files, or arrays in them.
# These write tracked data to files or bytes, and read back what may have been written.
STORAGE = STORES | names("pickle _pickle json _struct csv _csv io _io pathlib yaml")
# The standard modules that may keep a text for a later call. Any other package may.
KEEP_TEXT = names("_sqlite3 sqlite3 dbm shelve _socket socket ctypes _ctypes multiprocessing")
# These keep no array's address. Most are for files, pictures, settings, logs and watching a run.
_KNOWN = names(
    """
    jax jaxlib ml_dtypes mpi4py mpiad numba matplotlib mpl_toolkits
    tables h5netcdf cftime numcodecs pyarrow polars fastparquet adios2 astropy cfgrib
    eccodes pygrib rasterio osgeo fiona segyio nibabel blosc blosc2 lz4 zstandard
    vtk vtkmodules pyvista cartopy contourpy kiwisolver cv2 av plotly bokeh yt
    ruamel tomli orjson ujson simplejson msgpack lxml regex markupsafe pydantic
    pydantic_core google grpc sqlalchemy wrapt tornado zmq IPython ipykernel tqdm
    rich colorama loguru wandb mlflow tensorboard tensorboardX psutil pynvml memray
    threadpoolctl line_profiler pyinstrument coverage setproctitle
    """
).union(PURE, STORAGE)
READ_THE_COMMAND_LINE = names("argparse optparse")


def package_of(function: object) -> str:
    """The top-level package of a function, a method or a class."""
    if type(function).__name__ == "fortran":  # Made by f2py, which may write to any argument.
        return "fortran"
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None)
    if not module:
        module = type(getattr(function, "__self__", function)).__module__
    return str(module).partition(".")[0]


def name_of(function: object) -> str:
    """What to call a function in a message."""
    name: str = getattr(function, "__qualname__", "")
    name = name or getattr(function, "__name__", type(function).__name__)
    package = package_of(function).lstrip("_")
    # A ufunc does not know its package.
    is_foreign_ufunc = isinstance(function, np.ufunc) and not hasattr(np, name)
    if package in ("builtins", "main__", "ctypes") or is_foreign_ufunc:
        return name
    return f"{package}.{name}"


def is_table(thing: object) -> bool:
    """Whether this is an object of pandas or xarray that NumPy takes for an array."""
    kind = type(thing)
    return kind is not np.ndarray and hasattr(kind, "__array__") and package_of(kind) in TABLES


def keeps_nothing(package: str) -> bool:
    """Whether a package is known to write to no array that it has not just been given."""
    is_standard = package in sys.stdlib_module_names and package not in ("ctypes", "_ctypes")
    return is_standard or package in _KNOWN


def is_a_keeper(package: str) -> bool:
    """Whether an installed package has compiled code that may keep an array's address."""
    return package not in _KNOWN and has_compiled_code(package)
