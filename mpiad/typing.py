"""Types that several packages share. Importing this imports JAX."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
Array: TypeAlias = np.ndarray | jax.Array  # On the host, on a device, or a tracer.
TapeNumber: TypeAlias = int | np.int32  # Names the runtime's record of a call's messages.
PyTree: TypeAlias = Any  # Arrays and numbers in nested containers, as `jax.tree` takes them.
UserFunction: TypeAlias = Callable[..., Any]  # Its signature is the user's own.
