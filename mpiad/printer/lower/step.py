"""One equation, as the function that lowers it sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from mpiad.printer.graph import OBJECT, Type, Value
from mpiad.printer.lower.builder import Builder


class Unprintable(Exception):
    """The primitive has no text with these parameters. The message, if any, says which."""


def is_of_numpy(dtype: Any) -> bool:
    """Unlike bfloat16 and random keys."""
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "numpy"


class Step(NamedTuple):
    b: Builder
    eqn: JaxprEqn
    args: list[Value]
    number: int | None  # Among the marked equations.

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
    def foreign_dtypes(self) -> list[Any]:
        return [
            dtype
            for _, dtype in (*(arg.type for arg in self.args), *self.types)
            if not is_of_numpy(dtype)
        ]

    def param(self, name: str) -> Any:
        return self.eqn.params[name]

    def compute(self, text: str, args: Sequence[Value] | None = None) -> Value:
        """The only result, by default from all the operands."""
        return self.b.compute(text, self.args if args is None else args, self.type)

    def several(self, text: str, types: Sequence[Type] | None = None) -> list[Value]:
        """The results, from a text that gives a tuple."""
        return self.b.add("call", text, self.args, *(types or self.types))
