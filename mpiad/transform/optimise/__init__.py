"""Passes that make a program faster to compile or to run, and keep its meaning."""
