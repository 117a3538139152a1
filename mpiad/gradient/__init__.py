"""One call of a public function, from the user's arguments to numbers.

- `arguments` and `replicated` check the call, and flatten it into an `Invocation`. For a whole
  script, `script` and `seeding` do.
- `structure`, `containers` and `derived` take the parameters apart.
- `dialect` tells a NumPy function that is given JAX arrays from a JAX function.
- `front_ends` traces or records the function, and `replay` decides if an earlier recording serves.
- `evaluation` runs the sweeps of a gradient or a pullback, and `forward` those of `jvp` and `hvp`.
- `agreement`, `objective`, `audit` and `forgotten` are the checks on the way, and `special` deals
  with kinks, ties and loops that stop early.
- `staged`, `differentiable` and `embedding` put a gradient inside the user's own JAX program.
- `checking` and `taylor` are `mpiad.check`.

A *leaf* is one number or array in a differentiated argument.
"""
