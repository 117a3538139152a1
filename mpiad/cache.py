"""Results that are slow to make, kept on disk.

Many ranks may use the folder at once, and it is safe to delete.
"""

import functools
import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from mpiad import files

_MOST_BYTES = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def load(*key: str) -> bytes | None:
    """The entry under this key. None if there is none, or if it is damaged."""
    if (path := _path(key)) is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, value = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return value if hashlib.sha256(value).digest() == digest else None


def save(value: bytes, *key: str) -> None:
    """Store an entry if that is possible. A failure only costs time later."""
    if path := _path(key):
        with suppress(OSError):
            _make_room(path.parent)
            with files.replacing(path, is_durable=False) as file:
                file.write(hashlib.sha256(value).digest() + value)


def _path(key: tuple[str, ...]) -> Path | None:
    """The file of an entry, or None if there is no folder to use.

    Entries are code, so a folder that others could write to is not used.
    """
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("MPIAD_CACHE", os.path.join(caches, "mpiad"))
    if not folder:
        return None
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.stat(folder)
    except OSError:
        return None
    if status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
        return None
    digest = hashlib.sha256(repr(key).encode(errors="backslashreplace"))
    return Path(folder, f"{digest.hexdigest()}.mpiad")


@functools.lru_cache(maxsize=1)
def _make_room(folder: Path) -> None:
    """Delete the oldest entries until the rest fit. A process does so before its first save."""
    entries = [(path.stat(), path) for path in folder.glob("*.mpiad")]
    entries.sort(key=lambda entry: -entry[0].st_mtime)
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
