"""A printed adjoint: the module's text, and its large constants."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mpiad import files
from mpiad.errors import Error, WrongCall


class AdjointSource:
    """A printed adjoint. `str()` gives the module's text, which is the same on all ranks."""

    def __init__(self, text: str, arrays: Mapping[str, np.ndarray]) -> None:
        self._text, self._arrays = text, arrays

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module, and beside it an .npz of the same name if it has large constants.

        This is not collective. Each file is replaced atomically, so all ranks may save to the same
        path.
        """
        constants = Path(path).with_suffix(".npz") if Path(path).name else Path(path)
        if constants == Path(path) and not os.path.isdir(path):
            problem = f"Cannot write the module to {path}: that is the name of its constants."
            raise WrongCall(f"{problem} End it in .py.")
        files.check_writable(os.fspath(path))
        try:
            if self._arrays:
                with files.replacing(constants) as file:
                    np.savez(file, **self._arrays)  # type: ignore[arg-type]
            with files.replacing(path) as file:
                file.write(self._text.encode())
        except OSError as error:
            raise Error(f"Cannot write {path}: {error}") from None


def needs_constants(source: AdjointSource) -> bool:
    """Whether the text runs only beside its .npz."""
    return bool(source._arrays)
