"""A disk cache that many processes can share. A damaged or unwritable one costs only time."""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from jax_mma import settings

MAX_BYTES = 512 * 2**20
_SUFFIX = ".jax_mma"
_CHECKSUM_BYTES = 32


def read(*key: object) -> bytes | None:
    path = _path(key)
    try:
        with path.open("rb") as file:
            owner, entry = os.fstat(file.fileno()).st_uid, file.read()
    except OSError:
        return None
    # An entry is code that will run, and anyone can compute its checksum.
    if owner not in (os.geteuid(), 0):
        _warn(path.parent, "its files belong to another user")
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by this time
    return payload


def write(payload: bytes, *key: object) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A file that a killed process leaves behind has the suffix, and is evicted like an entry.
        descriptor, partial = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(path, payload) + payload)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(path.parent)
    except OSError as error:
        _warn(path.parent, error.strerror)


def _warn(directory: Path, reason: str | None) -> None:
    warnings.warn(
        f"jax_mma cannot keep kernels in {directory} ({reason}), so every process will compile "
        "them anew. Set JAX_MMA_CACHE_DIR to a writable folder of your own.",
        stacklevel=1,
    )


def _path(key: tuple[object, ...]) -> Path:
    return settings.cache_directory() / (hashlib.sha256(repr(key).encode()).hexdigest() + _SUFFIX)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _evict(directory: Path) -> None:
    """Removes the entries that have gone unused the longest, until the rest fit."""
    entries = []
    for path in directory.glob("*" + _SUFFIX):
        with suppress(OSError):  # another process may have renamed or removed it
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            with suppress(OSError):
                path.unlink()
