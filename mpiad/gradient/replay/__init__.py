"""Keeping recordings, and deciding when one may stand for a later call."""
