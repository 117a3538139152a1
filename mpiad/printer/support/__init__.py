"""What a printed adjoint may call.

A printed adjoint runs without mpiad, so it gets a copy of each function and class of `MODULES` that
it uses, without annotations. Those definitions therefore refer to each other by bare names, and
import only what `printer/write/module.py` knows how to import.
"""

from mpiad import request_model
from mpiad.gradient.special import closer, offsets, rounding
from mpiad.printer import kernel_support
from mpiad.printer.support import arguments, arrays, nearby, requests, shaking

# These take hundreds of lines and say nothing of the program, so their copies get a file of their
# own. Most of `arguments` then goes there too.
APART = (nearby, request_model, requests, shaking, rounding, closer, offsets)
# In the order in which a file has their definitions.
MODULES = (arguments, arrays, kernel_support, *APART)
