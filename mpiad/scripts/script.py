"""A script's source, and the surroundings that `python SCRIPT` would give it."""

import ast
import builtins
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import ModuleType

from mpiad.errors import Error, WrongCall
from mpiad.scripts import siblings


class Script:
    """A Python file that has been read and parsed, with the arguments to run it with."""

    def __init__(self, path: str, arguments: Sequence[str] = ()) -> None:
        self.argv = [path, *arguments]
        self.path = os.path.abspath(path)
        self.name = os.path.basename(path)
        try:
            with open(path, "rb") as file:
                content = file.read()
        except OSError as error:
            raise WrongCall(f"Cannot read the script {path}: {error.strerror}.") from None
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(content, self.path, "exec", dont_inherit=True)
                self.source = decode_source(content)
                self.tree = ast.parse(self.source, self.path)
        except (SyntaxError, ValueError) as error:
            said = "".join(traceback.format_exception_only(error)).rstrip()
            raise Error(f"Python cannot run {path}:\n{said}") from None

    def line(self, number: int) -> str:
        return self.source.split("\n")[number - 1].strip()

    def new_main(self) -> ModuleType:
        main = ModuleType("__main__")
        vars(main).update(
            __file__=self.path, __builtins__=builtins, __cached__=None, __annotations__={}
        )
        main.__loader__ = SourceFileLoader("__main__", self.path)
        return main

    @contextmanager
    def as_main(self) -> Iterator[ModuleType]:
        """A fresh `__main__` to run the script's code in.

        A `sys.exit` with status 0 just ends the block.
        """
        main = self.new_main()
        before = sys.modules["__main__"], sys.argv, sys.path[:], sys.stdout, sys.stderr, os.getcwd()
        sys.modules["__main__"], sys.argv = main, list(self.argv)
        folder = os.path.dirname(os.path.realpath(self.path))
        if not sys.flags.safe_path:
            sys.path[0] = folder
        try:
            with nullcontext() if sys.flags.safe_path else siblings.kept_apart(folder):
                yield main
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        finally:
            sys.modules["__main__"], sys.argv, sys.path[:], sys.stdout, sys.stderr, cwd = before
            os.chdir(cwd)
