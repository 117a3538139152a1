"""Decisions that may hold only at the very point where they were made.

A recording follows one path through the program. Its derivative is the program's only if that path
is also taken nearby, which is in doubt after `if a != 0` at zero, or after a solver that found
itself converged. `log` notes such decisions while the program runs. `statements`, `brackets`,
`starts` and `choices` tell from the source what each is for, and `probe` computes the compared
quantities again at moved arguments. `ties` and `convergence` in `gradient/special` judge them.
"""
