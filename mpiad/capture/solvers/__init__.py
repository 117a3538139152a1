"""Calls that run unrecorded, and get their derivative from a residual or the user's adjoint.

`unrecorded` makes such a call, and marks as lost whatever else it leaves behind, with the help of
`footprint` and `stores`. `implicit` and `adjoints` put a node on the tape and note it in `nodes`.
Once activity is known, `linking` gives each node its block, and `strays` finds messages that went
from such a call to recorded code.

A residual here is that of an equation, which is zero at the solution.
"""
