"""The hooks that instrumented code calls, and how each finds the handler of an operation."""
