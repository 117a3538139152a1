"""The handlers of numba's kernels. Nothing here imports numba before the program has.

`numba_calls` decides what becomes of a call. Mostly that is one node with generated derivatives
(`kernel_nodes`), or a series of such nodes and messages (`kernel_messages`). A kernel that has no
translation is recorded as Python (`fallback`, `message_fallback`).
"""
