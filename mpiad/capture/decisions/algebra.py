"""What the tape's last few operations show about a compared number, at any arguments."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from mpiad.capture.numpy import ufunc_table
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Value

_MOST_EXPANDED = 16  # Operations that are looked through.
# By the functions of arrays and those of stretches, the names of NumPy's.
_NAMES = {
    function: ufunc.__name__
    for ufunc in (np.add, np.subtract, np.negative, np.multiply, np.divide, np.sqrt, np.power)
    for function in (ufunc_table.JAX[ufunc], getattr(jnp, ufunc.__name__))
}
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "convert": (1,)}


class Definitions:
    """The operations that made the single real numbers of a linked tape."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    @cached_property
    def _positions(self) -> dict[Value, int]:
        return {
            value: position
            for position, node in enumerate(self._nodes)
            for value in node.outputs
            if not value.type[0] and value.type[1].kind == "f"
        }

    def _of(self, value: Value) -> tuple[str, Sequence[Value]]:
        """Return the name and the operands of the arithmetic that made a value, if any did."""
        if value not in self._positions:
            return "", ()
        node = self._nodes[self._positions[value]]
        if any(x.type[0] or (x.is_active and x.type[1].kind != "f") for x in node.inputs):
            return "", ()
        if node.op.function is tape_ops.convert:
            return "convert", node.inputs
        if node.op.function is tape_ops.elementwise:
            return _NAMES.get(dict(node.op.params)["apply"], ""), node.inputs
        return "", ()

    def cancel(self, a: Value | None, b: Value | None) -> bool:
        """Return whether `a - b` is a sum whose active terms cancel. None is a passive number.

        They do in `t < end` after a last step of `t += end - t`, so that tie holds everywhere.
        """
        terms = Counter[Value]()
        for value, sign in ((a, 1), (b, -1)):
            if value is not None:
                terms[value] += sign
        for _ in range(_MOST_EXPANDED):
            active = [value for value, factor in terms.items() if factor and value.is_active]
            if not active:
                return True
            # Nothing that was made earlier can cancel the latest term.
            latest = max(active, key=lambda value: self._positions.get(value, -1))
            name, operands = self._of(latest)
            if name not in _SIGNS:
                return False
            factor = terms.pop(latest)
            for operand, sign in zip(operands, _SIGNS[name]):
                terms[operand] += sign * factor
        return False

    def is_a_root(self, value: Value) -> bool:
        """Return whether the value is a square root, perhaps scaled. That is no squared norm."""
        for _ in range(_MOST_EXPANDED):
            name, operands = self._of(value)
            active = [x for x in operands if x.is_active]
            if name == "sqrt" or (name == "power" and operands[1].data == 0.5):
                return True
            if name in ("divide", "convert"):
                value = operands[0]
            elif name == "multiply" and len(active) == 1:
                value = active[0]
            else:
                break
        return False
