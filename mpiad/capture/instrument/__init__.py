"""Giving the user's functions code that calls a hook for every operation."""
