"""Datatypes that do not fit their array's dtype.

That is harmless where it only copies a whole array to one of the same dtype.
"""

from collections.abc import Iterator, Sequence

from mpiad.mpi_model import Fault, Mention, Operation
from mpiad.verifier.mpi.buffers import BufferRegion

_ARITHMETIC = ("SUM", "PROD", "MAX", "MIN")
_FIX = (
    "Leave the datatype out, so that mpi4py takes the array's, or name the one that fits its dtype."
)


def faults(operation: Operation, *sides: Sequence[BufferRegion]) -> Iterator[Fault]:
    for regions in sides:
        if regions and (headline := _harm(operation, regions)):
            remark = f"{regions[0].layout.datatype.name} for an array of {regions[0].memory.dtype}"
            mentions = [Mention.of(operation, remark=remark)]
            yield Fault("type-mismatch", headline, mentions, _FIX, sweep=operation.sweep)


def _harm(operation: Operation, regions: Sequence[BufferRegion]) -> str:
    """The headline of a finding, or nothing.

    Small integers survive as narrower ones, one at a time or in a sum, and many programs that work
    rely on that.
    """
    array, dtype, layout = regions[0].memory, regions[0].dtype, regions[0].layout
    if not dtype or not layout.is_dense or not layout.types:
        return ""
    has_floats = "float" in dtype or "float" in layout.types[0]
    is_arithmetic = operation.share and operation.share.operator in _ARITHMETIC
    if has_floats and is_arithmetic and layout.types != (dtype,):
        return "A reduction takes an array's bytes for numbers of another type."
    is_counted = (
        layout.size < array.itemsize and sum(region.count for region in regions) == array.size
    )
    if is_counted and (has_floats or array.size > 1):
        return (
            "The count is an array's length, but the datatype is narrower than its elements, "
            "so only a part travels."
        )
    return ""
