"""From the transformed jaxpr to Python that a person can read.

`calling` prepares a call or a script, and `printing` takes it through these stages:

1. `marks` numbers the program's equations and names its variables, in ways that survive the
   transformer. `messages` pairs the posts with their waits.
2. `lower/` turns the transformer's two sweeps into a `graph` of NumPy operations.
3. `write/` turns each rank's graph into statements, and merges those into one module. The module
   gets a copy of what it calls from `support/`, with the long parts in a file beside it.
4. `printing` runs the module, and compares its result with the gradient.

The printer has no rule for any derivative.
"""
