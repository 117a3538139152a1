"""Array tapes: a run of blocks as one list of loops, which the native library runs and reverses.

Each pass of a loop over a triangle has new shapes, so nothing that is compiled for one serves the
next. On short arrays NumPy spends its time being called, and copies each slice that it keeps. On an
array tape an operation costs some tens of nanoseconds beside its elements, a slice costs nothing,
and nothing is compiled.

`joining` picks the runs of a replayed chain. Their blocks are run once on windows in place of
arrays, which `writing` turns into rows. `instructions` does that for the interpreter's code, with
`complex_numbers`. `tape` is the resulting block, whose sweeps `native/array_plan.cc` plans.
"""
