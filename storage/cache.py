"""Local files derived from an output, each built once however many processes ask for it."""

import os
from collections.abc import Callable
from pathlib import Path

from .files import LOCK_SUFFIX, is_remote

CACHE_FOLDER = ".cache"


def cache_folders(output: str) -> list[Path]:
    """Where to look, in order: inside a local output, then `$FEATPACK_CACHE` or the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "featpack"
    own = Path(os.environ.get("FEATPACK_CACHE") or home)
    return [own] if is_remote(output) else [Path(output, CACHE_FOLDER), own]


def cached_file(output: str, name: str, build: Callable[[Path], None], usable: Callable[[Path], bool]) -> Path:
    """The file `name`, which must depend on its content alone. `build` writes it if no `usable` one exists."""
    from filelock import FileLock

    folders = cache_folders(output)
    for folder in folders:
        if (folder / name).exists() and usable(folder / name):
            return folder / name
    inside = folders[0] if folders[0].exists() else folders[0].parent
    folder = folders[0] if os.access(inside, os.W_OK) else folders[-1]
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
