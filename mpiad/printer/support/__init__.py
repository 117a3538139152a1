"""What a printed adjoint may call.

A printed module stands alone, so it gets a copy of each function and class of `MODULES` that it
uses, without annotations. Those definitions therefore refer to each other by bare names, and import
only what `printer/write/module.py` knows how to import.
"""

from mpiad import request_model
from mpiad.gradient.special import cancellation
from mpiad.printer import kernel_support
from mpiad.printer.support import arguments, arrays, nearby, requests, shaking

# In the order in which a printed module has their definitions.
MODULES = (
    arguments,
    nearby,
    request_model,
    requests,
    arrays,
    kernel_support,
    shaking,
    cancellation,
)
