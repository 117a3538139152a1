"""The tape of what a program did, and the passes that turn it into a chain of blocks."""
