"""One equation, as the function that lowers it sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from mpiad.printer.graph import OBJECT, GraphValue, Type
from mpiad.printer.lower.builder import Builder
from mpiad.printer.passive import PassiveNames


class Unprintable(Exception):
    """The primitive has no text with these parameters. The message, if any, says which."""


def is_of_numpy(dtype: object) -> bool:
    """Whether NumPy itself has the dtype. It lacks bfloat16 and random keys."""
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "numpy"


class LoweringStep(NamedTuple):
    """An equation, the values of its operands, and the builder that takes its operations."""

    b: Builder
    eqn: JaxprEqn
    args: list[GraphValue]
    number: int | None  # Among the marked equations.
    passive: PassiveNames | None

    @property
    def types(self) -> list[Type]:
        avals: list[Any] = [variable.aval for variable in self.eqn.outvars]
        return [
            Type(aval.shape, aval.dtype) if hasattr(aval, "dtype") else OBJECT for aval in avals
        ]

    @property
    def type(self) -> Type:
        return self.types[0]

    @property
    def foreign_dtypes(self) -> list[np.dtype]:
        types = [arg.type for arg in self.args] + self.types
        return [dtype for _, dtype in types if not is_of_numpy(dtype)]

    def param(self, name: str) -> Any:
        return self.eqn.params[name]

    def compute(self, text: str, args: Sequence[GraphValue] | None = None) -> GraphValue:
        """The only result, by default from all the operands."""
        return self.b.compute(text, self.args if args is None else args, self.type)

    def several(self, text: str, types: Sequence[Type] | None = None) -> list[GraphValue]:
        """The results, from a text that gives a tuple."""
        return self.b.add("call", text, self.args, *(types or self.types))


PrimitiveLowering = Callable[[LoweringStep], GraphValue | Sequence[GraphValue]]
