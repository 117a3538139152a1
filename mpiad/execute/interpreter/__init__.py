"""Running and reversing a block in NumPy, which compiles nothing and so does not mind new shapes.

`code` is the form of a program, `sweeps` runs it, and `flows` analyses it. `fused` rewrites it to
run faster, with the `windows` of its arrays. Each of the other modules adds one family of
instructions, with derivatives that behave as the transformer's do for every degree of `Care`.
"""

from mpiad.execute.interpreter.code import Code, NoRule, Variable

__all__ = ["Code", "NoRule", "Variable"]
