"""An error that a compiled program raises, for what only its data can show."""

import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import located
from mpiad.rules.rule import Context, Rule, integer


def require(context: Context, condition: ArrayLike, text: str) -> None:
    """End the program with an `Error` unless the condition holds."""
    _REQUIRE.bind(context, np.uint8, integer(condition), text=located(text, context.site))


_REQUIRE = Rule("require", shape=lambda condition, **params: [])
