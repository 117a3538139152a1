"""The handlers of Python's builtins and its standard library."""
