"""A local cache of files derived from an output. Each is built once, however many processes ask for it."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ...quantization.errors import ConfigError
from ..errors import ManifestError, StoreError
from ..filesystems.files import LOCK_SUFFIX, FileStat, checksum, filesystem, is_remote
from ..output.folder import Output
from ..output.manifest import MANIFEST, Shard
from .index_plan import plan_index, plan_single_table

CACHE_FOLDER = ".cache"
STREAMED = "streamed"
"""The subfolder for copies of shards that are kept only while a stream needs them."""
ENTRY = re.compile(rf"(([0-9a-f]{{16}})(?:\.ids|\.rows|\.shapes|\.shard|-\d+\.keys))(\.tmp|{re.escape(LOCK_SUFFIX)})?")
"""A cached file's name, the hash in it, and the suffix of its partial file or lock."""
_UNWRITABLE = errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT

Build = Callable[[Path], None]
Usable = Callable[[Path], bool]


def cache_folders(output: str) -> list[Path]:
    """The folders to search, in order: inside a local output, then in `$FEATPACK_CACHE` or the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "featpack"
    user_cache = Path(os.environ.get("FEATPACK_CACHE") or home, checksum(output.encode()))
    return [user_cache] if is_remote(output) else [Path(output, CACHE_FOLDER), user_cache]


def writable_folder(output: str, subfolder: str = "") -> Path:
    """The folder for new files, which may not exist yet. Streams prefer the user's cache: it is more often local."""
    folders = cache_folders(output)[:: -1 if subfolder == STREAMED else 1]
    existing = next(folder for folder in (folders[0], *folders[0].absolute().parents) if os.path.exists(folder))
    return (folders[0] if os.access(existing, os.W_OK) else folders[-1]) / subfolder


def copy_name(shard: Shard, fit_id: str) -> str:
    """The name of a shard's local copy."""
    return f"{checksum(f'{shard.checksum} {shard.tag} {fit_id}'.encode())}.shard"


def cached_paths(output: str, name: str, usable: Usable) -> Iterator[Path]:
    """The usable files of this name in the output's cache folders. Readers take the first."""
    paths = (folder / subfolder / name for subfolder in ("", STREAMED) for folder in cache_folders(output))
    return (path for path in paths if path.exists() and usable(path))


def cached_file(output: str, name: str, build: Build, usable: Usable, subfolder: str = "") -> Path:
    """The path of a cached file. If no `usable` one exists, `build` writes it under a lock.

    `name` must be determined by the file's content alone.
    """
    for path in cached_paths(output, name, usable):
        return path
    build_once(path := writable_folder(output, subfolder) / name, build, usable)
    return path


def build_once(path: Path, build: Build, usable: Usable, *, wait: bool = True) -> None:
    """Write a file unless a `usable` one is there. If another process is writing it, `wait` for that or return."""
    temporary = path.with_name(f"{path.name}.tmp")
    with _explaining_failures(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock(path, wait) as is_held:
            if not is_held or (path.exists() and usable(path)):
                return
            try:
                build(temporary)
                with temporary.open("rb") as file:
                    os.fsync(file.fileno())
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _explaining_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = Path(error.filename or folder)
        if error.errno not in _UNWRITABLE or not (folder.is_relative_to(path) or path.is_relative_to(folder)):
            raise
        raise ConfigError(
            f"cannot write to the cache {folder} ({error.strerror}). Make room there, or limit its copies of shards "
            "with FEATPACK_CACHE_SIZE. For a remote or read-only output, FEATPACK_CACHE names another folder."
        ) from None


@contextlib.contextmanager
def _lock(path: Path, wait: bool) -> Iterator[bool]:
    """Yields whether this process holds a file's lock. The holder removes the lock file, and waiters make a new one."""
    from filelock import FileLock, Timeout

    lock = FileLock(f"{path}{LOCK_SUFFIX}")
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=-1 if wait else 0)
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()


def remove_stale(output: Output, committed: float, dry_run: bool) -> list[FileStat]:
    """Remove what no reader of this manifest needs from the cache, except files that are being written.

    That is partial files, locks, copies of unlisted shards, and unused indexes older than the manifest's `committed`.
    """
    copies = {copy_name(shard, table.fit_id) for table in output.manifest.tables.values() for shard in table.shards}
    plans = [plan(table) for table in output.manifest.tables.values() for plan in (plan_index, plan_single_table)]
    indexes, removed = {part.name for plan in plans for part in plan.parts}, []

    def is_stale(file: FileStat, name: str, key: str) -> bool:
        if name.endswith(".shard"):
            return name not in copies
        if name.endswith(".keys"):  # They are merged into the index of the same hash.
            name = f"{key}.ids"
            if Path(file.path).with_name(name).exists():
                return True
        return name not in indexes and file.modified < committed

    for folder in cache_folders(output.folder):
        for file in list(filesystem(str(folder)).walk(str(folder))):
            path = Path(file.path)
            if path.parent not in (folder, folder / STREAMED) or not (match := ENTRY.fullmatch(path.name)):
                continue
            name, key, suffix = match.groups()
            if suffix == LOCK_SUFFIX and dry_run:
                continue
            if suffix or is_stale(file, name, key):
                with _lock(path.with_name(name), wait=False) as is_held:
                    if is_held and suffix != LOCK_SUFFIX:
                        removed.append(file)
                        if not dry_run:
                            path.unlink(missing_ok=True)
    return removed


def prune(folder: str) -> None:
    """`remove_stale` by the output's latest manifest, as far as this process is able and allowed to."""
    with contextlib.suppress(OSError, ManifestError, StoreError):
        if manifest := filesystem(folder).stat(f"{folder}/{MANIFEST}"):
            remove_stale(Output(folder), manifest.modified, dry_run=False)
