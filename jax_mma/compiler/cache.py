"""A disk cache that many processes can share. A damaged or unwritable one costs only time."""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from jax_mma import settings

MOST_BYTES = 512 * 2**20
_SUFFIX = ".jax_mma"
_CHECKSUM_BYTES = 32


def read(*key: object) -> bytes | None:
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by this time
    return payload


def write(payload: bytes, *key: object) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A file that a killed process leaves behind has the suffix, and is evicted like an entry.
        descriptor, partial = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(path, payload) + payload)
        Path(partial).replace(path)
    except OSError as error:
        warnings.warn(
            f"jax_mma cannot write to {path.parent} ({error.strerror}), so every process will "
            "compile its kernels anew. Set JAX_MMA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    _evict(path.parent)


def _path(key: tuple[object, ...]) -> Path:
    return settings.cache_directory() / (hashlib.sha256(repr(key).encode()).hexdigest() + _SUFFIX)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _evict(directory: Path) -> None:
    """Removes the entries that have gone unused the longest, until the rest fit."""
    with suppress(OSError):  # another process may be doing the same
        entries = [(path.stat(), path) for path in directory.glob("*" + _SUFFIX)]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MOST_BYTES:
                path.unlink()
