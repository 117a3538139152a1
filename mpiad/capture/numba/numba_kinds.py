"""Recognising numba's functions without importing it."""

from typing import Any


def is_kernel(function: Any) -> bool:
    is_numbas = type(function).__module__.startswith("numba.")
    return is_numbas and (
        "py_func" in getattr(function, "__dict__", ())
        or type(function).__name__ in ("DUFunc", "GUFunc")
    )


def source_of(thing: Any) -> Any:
    """The Python function of a kernel or a stencil. None for anything else."""
    if type(thing).__name__ == "StencilFunc":
        return thing.kernel_ir.func_id.func
    return getattr(thing, "_dispatcher", thing).py_func if is_kernel(thing) else None
