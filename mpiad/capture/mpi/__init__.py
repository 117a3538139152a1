"""The handlers of mpi4py's calls, and the log of messages that the ranks compare.

`mpi_calls` picks a call's handler from one of the other `mpi_` modules. The handler lets the real
call run as it is, finds the elements that travel (`payloads`, `pickles`), and adds posts and waits
to the tape through the log (`messages`). When the function has returned, the ranks match their logs
to learn which messages are active (`linking`). A call that cannot be replayed goes to `opaque`.
Accesses to windows and files become messages only then, in `remote`.
"""
