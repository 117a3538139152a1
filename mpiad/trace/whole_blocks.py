"""Nodes that are a block of their own: calls of solvers, kernels and registered adjoints."""

from typing import NoReturn

from mpiad.execute import Block
from mpiad.trace.tape import Node


def as_block(*inputs: object, block: Block | None = None) -> NoReturn:
    """Marks a node that is a block of its own.

    It is never pruned, since other ranks count on it.
    """
    raise AssertionError("an unrecorded call is a block of its own, and is never staged")


def block_of(node: Node) -> Block | None:
    return node.op.params[0][1] if node.op.function is as_block else None
