"""From a kernel's form to its adjoint and its tangent."""
