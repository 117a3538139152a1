"""Every program that is differentiated is a chain of pieces, which are called in turn.

A recording starts as many, and NumPy runs each until it is worth compiling. What is compiled then depends only on the
set of pieces, never on their order or number, so a new trip count or branch pattern costs nothing. A traced function is
one `Staged` piece, and so is a recording once it has been rolled up.
"""

from mpiad.pieces.chain import Chain
from mpiad.pieces.interpreted import Interpreted
from mpiad.pieces.kernel import KernelCall, Parameter, inputs_among, lenders_of
from mpiad.pieces.piece import Link, Piece
from mpiad.pieces.scalars import Decision, Load, Scalars, Store
from mpiad.pieces.slots import OPERATIONS
from mpiad.pieces.stack import Stack
from mpiad.pieces.staged import Staged, remembered

__all__ = [
    "OPERATIONS",
    "Chain",
    "Decision",
    "Interpreted",
    "KernelCall",
    "Link",
    "Load",
    "Parameter",
    "Piece",
    "Scalars",
    "Stack",
    "Staged",
    "Store",
    "inputs_among",
    "lenders_of",
    "remembered",
]
