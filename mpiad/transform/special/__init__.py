"""Passes that find and handle kinks, singular points and skipped work."""
