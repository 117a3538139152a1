"""Calls that run unrecorded and get their derivative another way: from a residual, or from the
user's own adjoint.

`unrecorded` makes such a call, and marks as lost whatever else it leaves behind, with the help of
`footprint` and `stores`. `implicit` and `adjoints` put a node on the tape, and `linking` gives it
its block once activity is known. `strays` finds their messages to recorded code.
"""
