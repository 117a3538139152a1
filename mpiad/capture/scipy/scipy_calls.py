"""Finding the handler of a SciPy call.

mpiad looks only into those parts of SciPy that the program has imported.
"""

import sys

from mpiad.capture.dispatch.signatures import find, handler_of
from mpiad.capture.numpy import decompositions, numpy_calls
from mpiad.capture.scipy import (
    grid_calls,
    iterative,
    lsoda,
    quadrature,
    roots,
    sparse_calls,
    sparse_solves,
    spectral,
    spline_calls,
)
from mpiad.capture.session import Handler

PARTS = (
    "special",
    "linalg",
    "linalg.blas",
    "fft",
    "fftpack",
    "ndimage",
    "signal",
    "integrate",
    "interpolate",
    "interpolate._ppoly",
    "optimize",
    "optimize.elementwise",
    "linalg.lapack",
    "spatial.distance",
    "sparse",
    "sparse.linalg",
)
_pending = list(PARTS)  # The parts whose functions are not yet in `_handlers`.
_handlers: dict[int, Handler] = {}  # By the identity of functions that their modules keep alive.


def by_name(part: str) -> dict[str, Handler]:
    """The handlers of the functions in `scipy.<part>`. A method is named with its class."""
    if part == "interpolate":
        return spline_calls.FUNCTIONS | grid_calls.FUNCTIONS
    if part in roots.FUNCTIONS:
        return roots.FUNCTIONS[part]
    if part == "sparse":
        return sparse_calls.FUNCTIONS
    if part == "sparse.linalg":
        return sparse_solves.FUNCTIONS | iterative.FUNCTIONS | spectral.FUNCTIONS
    from mpiad.capture.scipy import scipy_table

    handlers = {name: handler_of(entry) for name, entry in scipy_table.ENTRIES[part].items()}
    if part == "linalg":
        handlers |= decompositions.SCIPY
        handlers["norm"] = numpy_calls.smooth(handlers["norm"], numpy_calls.norm_orders)
        for name in ("cho_factor", "cholesky"):
            handlers[name] = numpy_calls.definite(handlers[name])
    elif part == "integrate":
        handlers |= lsoda.FUNCTIONS | {"quad": quadrature.quad}
    return handlers


def find_handler(function: object) -> Handler | None:
    for part in [part for part in _pending if f"scipy.{part}" in sys.modules]:
        _pending.remove(part)
        for name, handler in by_name(part).items():
            if found := find(sys.modules[f"scipy.{part}"], name):
                _handlers[id(found)] = handler
    return _handlers.get(id(function))
