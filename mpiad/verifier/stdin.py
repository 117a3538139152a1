"""Standard input, which rank 0 reads anew in each run."""

import io
import sys
from typing import Any


class TypedInput:
    """The lines that have been read so far."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._source = sys.stdin

    def again(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BufferedReader(_Reader(self)), "utf-8", "surrogateescape")

    def line(self, number: int) -> bytes:
        """A line, which is read only when a run asks for it, since a person may be typing it."""
        if number == len(self._lines):
            self._lines.append(self._source.readline())
        return self._lines[number].encode("utf-8", "surrogateescape")


class _Reader(io.RawIOBase):
    def __init__(self, typed: TypedInput) -> None:
        self._typed = typed
        self._number = 0  # Of the next line.
        self._rest = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._rest.readinto(buffer):
            return count
        self._rest = io.BytesIO(self._typed.line(self._number))
        self._number += 1
        return self._rest.readinto(buffer)
