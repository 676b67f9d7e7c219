"""A local cache of files derived from an output. Each is built once, however many processes ask for it."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from ...quantization.errors import ConfigError
from ..filesystems.files import LOCK_SUFFIX, FileStat, checksum, filesystem, is_remote
from ..output.folder import Output
from ..output.manifest import Shard
from .index_plan import plan_index, plan_single_table

CACHE_FOLDER = ".cache"
_ENTRY = re.compile(r"([0-9a-f]{16}\.(?:ids|shapes|shard))(\.tmp)?")


def cache_folders(output: str) -> list[Path]:
    """The folders to search, in order: inside a local output, then in `$FEATPACK_CACHE` or the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "featpack"
    user_cache = Path(os.environ.get("FEATPACK_CACHE") or home, checksum(output.encode()))
    return [user_cache] if is_remote(output) else [Path(output, CACHE_FOLDER), user_cache]


def cache_size() -> int | None:
    """The most bytes of shard copies to keep for one output, from `$FEATPACK_CACHE_SIZE`, or None for no limit."""
    if not (text := os.environ.get("FEATPACK_CACHE_SIZE")):
        return None
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise ConfigError(f"FEATPACK_CACHE_SIZE must be a size such as 500MB or 20GiB, not {text!r}.") from None


def evict_copies(used: Path, size: int) -> None:
    """Mark a copy as just used, and remove the least recently used others until its folder holds `size` bytes."""
    with contextlib.suppress(OSError):  # Another process may have removed it, and the folder may be read-only.
        os.utime(used)
    copies = []
    for path in used.parent.glob("*.shard"):
        if _ENTRY.fullmatch(path.name) and (file := filesystem(str(path)).stat(str(path))):
            copies.append(file)
    total = sum(file.size for file in copies)
    for file in sorted(copies, key=lambda file: file.modified):
        if total > size and file.path != str(used):
            with contextlib.suppress(OSError):
                os.unlink(file.path)
            total -= file.size


def copy_name(shard: Shard, fit_id: str) -> str:
    """The name of a shard's local copy."""
    return f"{checksum(f'{shard.checksum} {shard.tag} {fit_id}'.encode())}.shard"


def cached_paths(output: str, name: str, usable: Callable[[Path], bool]) -> Iterator[Path]:
    """The usable files of this name in the output's cache folders. Readers take the first."""
    return (folder / name for folder in cache_folders(output) if (folder / name).exists() and usable(folder / name))


def cached_file(output: str, name: str, build: Callable[[Path], None], usable: Callable[[Path], bool]) -> Path:
    """The path of a cached file. If no `usable` one exists, `build` writes it under a lock.

    `name` must be determined by the file's content alone.
    """
    from filelock import FileLock

    for path in cached_paths(output, name, usable):
        return path
    folders = cache_folders(output)
    existing = folders[0] if folders[0].exists() else folders[0].parent
    folder = folders[0] if os.access(existing, os.W_OK) else folders[-1]
    folder.mkdir(parents=True, exist_ok=True)
    path, temporary = folder / name, folder / f"{name}.tmp"
    with FileLock(folder / f"{name}{LOCK_SUFFIX}"):
        if not (path.exists() and usable(path)):
            try:
                build(temporary)
                with temporary.open("rb") as file:
                    os.fsync(file.fileno())
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
    return path


def remove_stale(output: Output, committed: float, dry_run: bool) -> list[FileStat]:
    """Remove partial files, copies of unlisted shards, and unused indexes older than the manifest's `committed`."""
    from filelock import FileLock, Timeout

    copies = {copy_name(shard, table.fit_id) for table in output.manifest.tables.values() for shard in table.shards}
    plans = [plan(table) for table in output.manifest.tables.values() for plan in (plan_index, plan_single_table)]
    in_use, removed = copies | {part.name for plan in plans for part in plan.parts}, []
    for folder in map(str, cache_folders(output.folder)):
        for file in list(filesystem(folder).walk(folder)):
            if not (match := _ENTRY.fullmatch(file.path.removeprefix(f"{folder}/"))):
                continue
            name, is_partial = match.groups()
            if is_partial or (name not in in_use and (name.endswith(".shard") or file.modified < committed)):
                with contextlib.suppress(Timeout), FileLock(f"{folder}/{name}{LOCK_SUFFIX}", timeout=0):
                    removed.append(file)
                    if not dry_run:
                        Path(file.path).unlink(missing_ok=True)
    return removed
