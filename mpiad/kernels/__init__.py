"""Derivatives of numba kernels, as numba kernels. Importing this imports numba.

`read` brings a kernel and all that it calls into one `form`, with numba's types. `differentiate`
makes its tangent and its adjoint from that, and `write` hands those back to numba as source.
`kernel.Kernel` ties the three together for one set of argument types.
"""

from mpiad.compat import numba as compat_numba
from mpiad.kernels.checks import FAILURES
from mpiad.kernels.form import Unknown
from mpiad.kernels.kernel import CompiledAdjoint, Kernel, Notes, Values
from mpiad.kernels.outlining import KernelPart, in_parts
from mpiad.kernels.read.fields import Assigning
from mpiad.kernels.read.outline import Instance, Leaf, Outline, Pattern
from mpiad.kernels.write.printing import Printed
from mpiad.kernels.write.writing import Source

__all__ = [
    "FAILURES",
    "Assigning",
    "CompiledAdjoint",
    "Instance",
    "Kernel",
    "KernelPart",
    "Leaf",
    "Notes",
    "Outline",
    "Pattern",
    "Printed",
    "Source",
    "Unknown",
    "Values",
    "in_parts",
]

compat_numba.check()
