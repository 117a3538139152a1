"""Every program that is differentiated is a chain of blocks, which are called in turn.

A recording starts as many, and NumPy runs each until it is worth compiling. What is compiled then
depends only on the set of blocks, never on their order or number, so a new trip count or branch
pattern costs nothing. A traced function is one `Staged` block, and so is a recording once it has
been rolled up.
"""

from mpiad.execute.block import Block, Link
from mpiad.execute.chain import Chain
from mpiad.execute.interpreted import Interpreted
from mpiad.execute.kernel import KernelCall, KernelParameter, inputs_among, lenders_of
from mpiad.execute.resized import Template
from mpiad.execute.scalars import Decision, Load, Scalars, Store
from mpiad.execute.stack import Stack
from mpiad.execute.staged import Staged

__all__ = [
    "Block",
    "Chain",
    "Decision",
    "Interpreted",
    "KernelCall",
    "KernelParameter",
    "Link",
    "Load",
    "Scalars",
    "Stack",
    "Staged",
    "Store",
    "Template",
    "inputs_among",
    "lenders_of",
]
