"""Derivatives of numba kernels, as numba kernels. Importing this imports numba.

`reading` brings a kernel and all that it calls into one `form`, with numba's types. `twins` writes
its tangent and `reversing` its adjoint, and `compiling` hands those back to numba.
"""

from mpiad.kernels.form import Unknown
from mpiad.kernels.kernel import Instance, Kernel, Leaf, Notes, Outline, in_parts, read
from mpiad.kernels.outlining import Part
from mpiad.kernels.read.fields import Assigning
from mpiad.kernels.write.printing import Printed
from mpiad.kernels.write.writing import Source

__all__ = [
    "Assigning",
    "Instance",
    "Kernel",
    "Leaf",
    "Notes",
    "Outline",
    "Part",
    "Printed",
    "Source",
    "Unknown",
    "in_parts",
    "read",
]
