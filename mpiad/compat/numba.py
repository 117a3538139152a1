"""What mpiad reads of numba's objects in memory.

numba is optional and slow to load, so this imports nothing of it, and checks as it reads.
"""

import ctypes
import sys

from mpiad.compat.versions import Installed


def address_of_fields(instance: object) -> int:
    """Where an instance of a jitclass has its fields. Several Python objects may share them."""
    box = sys.modules.get("numba.experimental.jitclass._box")
    offset = getattr(box, "box_dataptr_offset", None)
    if offset is None:
        installed = Installed("numba", sys.modules["numba"].__version__)
        raise installed.misfit("jitclass._box has a box_dataptr_offset")
    return ctypes.c_size_t.from_address(id(instance) + offset).value
