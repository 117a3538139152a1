"""A recorded program as a chain of pieces that are called in turn. NumPy runs each until it is worth compiling.

What is compiled then depends only on the set of pieces, never on their order or number. So a new trip count or branch
pattern costs nothing, where one executable for the whole program would have to be compiled again.
"""

from mpiad.pieces.chain import Chain, Link
from mpiad.pieces.interpreted import Interpreted
from mpiad.pieces.piece import Piece
from mpiad.pieces.scalars import OPERATIONS, Decision, Load, Scalars, Store
from mpiad.pieces.stack import Stack
from mpiad.pieces.staged import Staged

__all__ = [
    "OPERATIONS",
    "Chain",
    "Decision",
    "Interpreted",
    "Link",
    "Load",
    "Piece",
    "Scalars",
    "Stack",
    "Staged",
    "Store",
]
