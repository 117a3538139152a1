"""The tape of what a program did, and the passes over it.

`tape` has its nodes and values, and `stretches` its work on single numbers. Once the ranks have
matched their messages, `activity` and `pruning` leave the nodes that matter. `capture/lower` cuts
those into a chain of blocks, or `rolling` turns them into one jaxpr with loops.
"""
