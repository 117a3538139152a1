"""A complete verdict for a master that serves its workers in any order, without trying each.

With 7 workers and 32 tasks there are 7**25 orders and more. Nearly all differ only in who has which
task and which results are in, and in most programs no call of MPI depends on that. So:

1. `demands` reads the script, and finds for each call of MPI which variables, and which aspects of
   them, can decide any later call. `outline` and `rosters` have what it needs to know of names.
2. Whenever the master has a choice, `states` takes just those from every rank, with the messages
   under way. Unless a later call can depend on a worker's number, it sorts the workers too. Two
   runs in equal states can only go on to make the same calls.
3. `reduction` runs the script until each state has been left in each way: by each kind of
   message, by each request that may complete, and by a poll that fails. `graph` keeps what has been
   tried, and `schedules` steers a run to what has not.

What the first step has to assume, the third checks in every run: equal states must lead to equal
states, and whatever an assertion looks at must be the same in all runs. `notes` adds the hooks for
that to the script. If anything cannot be shown, the verdict stays incomplete and says why.
"""
