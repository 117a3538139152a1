"""Writing a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from mpiad.errors import WrongCall


def check_writable(path: str) -> None:
    """Refuse a path that cannot be written. Call this before the work, so that none is lost."""
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or path.endswith(os.sep):
        raise WrongCall(f"Cannot write {path}: it is a folder. Name a file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise WrongCall(f"Cannot write {path}: it is not an ordinary file. Name another.")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
        raise WrongCall(
            f"Cannot write {path}: the folder {folder} does not exist or is not writable."
        )


@contextmanager
def replacing(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has succeeded.

    A durable file survives a power cut.
    """
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".mpiad-{os.urandom(8).hex()}.part")
    try:
        with open(temporary, "xb") as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary)
