"""The handlers of mpi4py's calls, and the log of messages that the ranks compare."""
