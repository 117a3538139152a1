"""Settling and checking a derivative at kinks, ties and the exits of solvers."""
