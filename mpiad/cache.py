"""Results that are slow to make, kept on disk.

Many ranks may use the folder at once, and it is safe to delete.
"""

import functools
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from mpiad import files

_MOST_BYTES = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def load(*key: str) -> bytes | None:
    """None if there is no such entry, or if it is damaged."""
    if (path := _path(key)) is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, value = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return value if hashlib.sha256(value).digest() == digest else None


def save(value: bytes, *key: str) -> None:
    if path := _path(key):
        with suppress(OSError):
            _make_room(path.parent)
            with files.replacing(path, is_durable=False) as file:
                file.write(hashlib.sha256(value).digest() + value)


def _path(key: tuple[str, ...]) -> Path | None:
    """Entries are code, so a folder that others could write to is not used."""
    default = os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mpiad"
    )
    if not (folder := os.environ.get("MPIAD_CACHE", default)):
        return None
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.stat(folder)
    except OSError:
        return None
    if status.st_uid != os.getuid() or status.st_mode & 0o002:
        return None
    return Path(
        folder, hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest() + ".mpiad"
    )


@functools.cache
def _make_room(folder: Path) -> None:
    """Once a process. The oldest entries go."""
    entries = sorted(
        ((path.stat(), path) for path in folder.glob("*.mpiad")),
        key=lambda entry: -entry[0].st_mtime,
    )
    total = 0
    for status, path in entries:
        if (total := total + status.st_size) > _MOST_BYTES:
            path.unlink(missing_ok=True)
