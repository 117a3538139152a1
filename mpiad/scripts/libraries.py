"""Telling the user's files from installed ones."""

import functools
import os
import site
import sysconfig

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.lru_cache(maxsize=1 << 14)
def is_library(filename: str) -> bool:
    """Whether a file is Python's, mpiad's or an installed package's.

    The answers are remembered, since the first recording asks about every file that is loaded.
    """
    if filename.startswith(("<frozen", _OWN)):
        return True
    is_plain = os.path.isabs(filename) and not os.path.islink(filename)
    return _is_installed(os.path.dirname(filename if is_plain else os.path.realpath(filename)))


@functools.lru_cache(maxsize=1 << 12)
def _is_installed(folder: str) -> bool:
    path = os.path.realpath(folder) + os.sep
    has_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return has_packages or path.startswith(_roots())


@functools.cache
def _roots() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    roots = [
        paths["stdlib"],
        paths["purelib"],
        paths["platlib"],
        *site.getsitepackages(),
        site.getusersitepackages(),
    ]
    return tuple(os.path.realpath(root) + os.sep for root in roots)
