"""A printed adjoint: the module's text, and the files that go with it."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mpiad import files
from mpiad.errors import Error, WrongCall


class AdjointSource:
    """A printed adjoint. `str()` gives the module's text, which is the same on all ranks."""

    def __init__(
        self, text: str, arrays: Mapping[str, np.ndarray], support: Mapping[str, str]
    ) -> None:
        self._text, self._arrays, self._support = text, arrays, support

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module, and beside it the files that it needs.

        Those are an .npz of the same name if it has large constants, and an `adjoint_support_*.py`
        if it checks kinks or keeps a table of requests.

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
            texts = {Path(path).with_name(name): text for name, text in self._support.items()}
            for target, text in (*texts.items(), (Path(path), self._text)):
                with files.replacing(target) as file:
                    file.write(text.encode())
        except OSError as error:
            raise Error(f"Cannot write {path}: {error}") from None


def other_files(source: AdjointSource) -> list[str]:
    """What the text needs beside it in order to run, in words."""
    return ["an .npz of constants"] * bool(source._arrays) + [*source._support]
