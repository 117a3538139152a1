"""The native library: loading it, handing it mpi4py's MPI, and its tables."""

import ctypes
import functools
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from mpiad import abi
from mpiad.errors import Error, located
from mpiad.runtime import settings, waiting
from mpiad.runtime.mpi import MPI


class _Library(ctypes.Structure):
    """The MPI that mpi4py loaded, as the native library is told of it."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in abi.MPI_FUNCTIONS),
        *((name, ctypes.c_uint64) for name in abi.MPI_HANDLES),
        *((name, ctypes.c_int32) for name in abi.MPI_INTEGERS),
    )


@functools.cache
def library() -> ctypes.CDLL:
    with resources.as_file(resources.files("mpiad.runtime") / "libmpiad_native.so") as path:
        try:
            loaded = ctypes.CDLL(os.environ.get("MPIAD_NATIVE") or str(path))
        except OSError as error:
            raise Error(
                f"mpiad cannot load its native library: {error}\nInstall mpiad again with pip."
            ) from None
    loaded.mpiad_text.restype = ctypes.c_char_p
    loaded.mpiad_arrays_plan.restype = ctypes.c_void_p
    return loaded


def call(name: str, *args: object) -> int:
    """Call a function of native/exports.cc, and raise its error if it fails.

    Code that may run under the verifier calls `backend.current.call` instead.
    """
    return function(name)(*args)


def function(name: str) -> Callable[..., int]:
    """The function that `call` calls, for a caller that has many calls to make."""
    _start()
    return _checking(name)


def take_error() -> str:
    """The first error that nobody has taken yet, or an empty string."""
    library().mpiad_take_error()
    return text()


def text() -> str:
    """The text that the last call has made, if it is one that makes a text."""
    return str(library().mpiad_text().decode(errors="replace"))


def usage() -> dict[str, int]:
    """How many requests, tapes and communicators the library holds."""
    call("usage")
    return {name: int(count) for name, count in map(str.split, text().splitlines())}


def interrupts() -> int:
    """How often Ctrl-C has been pressed."""
    return int(library().mpiad_interrupts())


def mpi_reaches_gpus() -> bool:
    """Whether MPI may be given addresses on a GPU. Only the user can say.

    `MPIX_Query_cuda_support` cannot: it speaks neither for UCX, nor for whether the batch system
    lets one rank open another's GPU. An MPI that is given an address which it cannot reach crashes.
    """
    return settings.choice("MPIAD_CUDA_MPI", "0", "1") == "1"


def start_departures(comm: MPI.Intracomm) -> None:
    """Have MPI_Finalize call the library.

    mpi4py's own attributes would need a Python that is still running.
    """
    _checking("start_departures")(ctypes.byref(_description()), handle(comm))
    key = ctypes.c_int()
    on_copy, on_delete = library().mpiad_copy_nothing, library().mpiad_depart
    _function("Comm_create_keyval")(on_copy, on_delete, ctypes.byref(key), None)
    _function("Comm_set_attr")(handle(MPI.COMM_SELF), key, None)


def integers(numbers: Sequence[int]) -> tuple[ctypes.Array[ctypes.c_int], int]:
    """An array and its length, as the library takes them."""
    return (ctypes.c_int * len(numbers))(*numbers), len(numbers)


def handle(mpi_object: MPI.Comm | MPI.Datatype | MPI.Op) -> ctypes.c_uint64:
    return ctypes.c_uint64(mpi_object.handle)


def mpi_datatype(dtype: np.dtype) -> MPI.Datatype:
    """The datatype of a message.

    One that MPI has no name for, such as bfloat16, is an integer of its size, or else bytes.
    """
    if dtype.char in "?bhilqBHILQfdFD":
        return MPI.Datatype.fromcode(dtype.char)
    return MPI.UINT16_T if dtype.itemsize == 2 else MPI.BYTE


def is_started() -> bool:
    return _start.cache_info().currsize > 0


@functools.cache
def datatype_number(dtype: np.dtype) -> int:
    """The number under which the library knows a dtype, which is the same on all ranks."""
    datatype = mpi_datatype(dtype)
    number = zlib.crc32(dtype.name.encode()) >> 1
    call("set_datatype", number, handle(datatype), datatype.size)
    return number


@functools.cache
def operator_number(name: str) -> int:
    return call("add_operator", handle(getattr(MPI, name)))


@functools.cache
def _checking(name: str) -> Callable[..., int]:
    pointer = library()[f"mpiad_{name}"]
    pointer.errcheck = _checked  # type: ignore[assignment]
    return pointer


def _checked(result: int, pointer: object, args: object) -> int:
    if result < 0:
        raise Error(take_error())
    return result


@functools.cache
def _start() -> None:
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise Error(
            located(
                "XLA calls MPI from threads of its own, so mpiad needs MPI.THREAD_MULTIPLE.\n"
                "Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults."
            )
        )
    seconds = map(ctypes.c_double, (waiting.REPORT_AFTER_SECONDS, waiting.timeout()))
    _checking("start")(ctypes.byref(_description()), *seconds)
    library().mpiad_set_cuda_lending(mpi_reaches_gpus())


def _description() -> _Library:
    return _Library(
        *(ctypes.cast(_function(name), ctypes.c_void_p) for name in abi.MPI_FUNCTIONS),
        byte=MPI.BYTE.handle,
        uint64=MPI.UINT64_T.handle,
        sum=MPI.SUM.handle,
        handle_size=MPI._sizeof(MPI.Comm),
        status_size=MPI._sizeof(MPI.Status),
        source_offset=_status_offset("source"),
        tag_offset=_status_offset("tag"),
        proc_null=MPI.PROC_NULL,
        any_source=MPI.ANY_SOURCE,
        any_tag=MPI.ANY_TAG,
        tag_bound=MPI.COMM_WORLD.Get_attr(MPI.TAG_UB),
        world_rank=MPI.COMM_WORLD.rank,
    )


def _function(name: str) -> Any:
    """One of MPI's C functions, from the global scope if possible, where a profiler has it."""
    symbol = f"MPI_{name}"
    for scope in (None, MPI.__file__):
        if found := getattr(ctypes.CDLL(scope), symbol, None):
            return found
    raise Error(located(f"The loaded MPI has no {symbol}. mpiad needs MPI 3.0 or later."))


def _status_offset(field: str) -> int:
    """Where MPI_Status has a field, found by setting it, since there is no mpi.h to ask."""
    sentinel, status = 0x1A2B3C4D, MPI.Status()
    setattr(status, field, sentinel)
    return bytes(status.tomemory()).index(sentinel.to_bytes(4, sys.byteorder))
