"""Derivatives of numba kernels, as numba kernels. Importing this imports numba.

`reading` brings a kernel and all that it calls into one `form`, with numba's types. `twins` writes its tangent and
`reversing` its adjoint, and `compiling` hands those back to numba.
"""

from mpiad.kernels.form import Unknown
from mpiad.kernels.kernel import Instance, Kernel, Leaf, Notes

__all__ = ["Instance", "Kernel", "Leaf", "Notes", "Unknown"]
