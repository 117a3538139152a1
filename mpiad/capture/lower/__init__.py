"""From a pruned tape to a chain of blocks, each with the code that its executor runs."""
