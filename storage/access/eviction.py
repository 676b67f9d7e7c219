"""Bounds the disk space that the cache's copies of shards take."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from ...quantization.errors import ConfigError
from ..filesystems.files import FileStat, filesystem
from .cache import ENTRY

if sys.platform == "linux":
    import fcntl


def cache_size() -> int | None:
    """The most bytes of shard copies to keep for one output, from `$FEATPACK_CACHE_SIZE`, or None for no limit."""
    if not (text := os.environ.get("FEATPACK_CACHE_SIZE")):
        return None
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise ConfigError(f"FEATPACK_CACHE_SIZE must be a size such as 500MB or 20GiB, not {text!r}.") from None


def mark_in_use(descriptor: int) -> None:
    """Mark a copy that is being mapped. Linux keeps this lock until the mapping ends, even if the process is killed."""
    with contextlib.suppress(OSError):  # The copy may be another user's.
        os.utime(descriptor)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The file system may have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def evict_copies(used: Path, size: int) -> None:
    """Remove the least recently used copies other than `used` until its folder holds `size` bytes."""
    copies = _copies(used.parent)
    _remove((file for file in copies if file.path != str(used)), sum(file.size for file in copies) - size)


def evict_idle_copies(folder: Path, size: int) -> None:
    """Remove the least recently used of the copies that no process has mapped, until those take `size` bytes."""
    idle = [file for file in _copies(folder) if not _is_in_use(file.path)]
    _remove(idle, sum(file.size for file in idle) - size)


def _copies(folder: Path) -> list[FileStat]:
    """The least recently used comes first."""
    paths = (str(path) for path in folder.glob("*.shard") if ENTRY.fullmatch(path.name))
    return sorted(filter(None, map(filesystem(str(folder)).stat, paths)), key=lambda file: file.modified)


def _remove(copies: Iterable[FileStat], excess: int) -> None:
    for file in copies:
        if excess <= 0:
            break
        with contextlib.suppress(OSError):  # Another process may have removed it, and the folder may be read-only.
            os.unlink(file.path)
        excess -= file.size


def _is_in_use(path: str) -> bool:
    if sys.platform == "linux":
        try:
            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
