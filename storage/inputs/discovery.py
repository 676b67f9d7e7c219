"""From the user's paths to the ordered list of input files."""

import glob
import re
from collections.abc import Sequence

from ...quantization.errors import ConfigError
from .. import files
from .format import InputFile


def natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Orders paths folder by folder, with numbers in names compared as numbers."""
    return [
        ([int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name)
        for name in path.split("/")
    ]


def find_files(paths: Sequence[str], output: str | None = None) -> list[InputFile]:
    """Each path is a file, a folder or a glob. Files below `output` are never input."""
    found: dict[str, files.FileStat] = {}
    for given in paths:
        path = files.absolute(given)
        system = files.filesystem(path)
        matches = []
        for match in glob.glob(glob.escape(path)) or glob.glob(path, recursive=True):
            below = (file for file in system.walk(match) if not re.search(r"/[._]", file.path[len(match) :]))
            matches += [stat] if (stat := system.stat(match)) else below
        matches = [file for file in matches if not file.path.startswith(f"{output}/")]
        if not matches:
            raise ConfigError(f"--input {given}: there are no files there.")
        found.update({file.path: file for file in matches})
    return [InputFile(path, found[path].size, found[path].version) for path in sorted(found, key=natural_key)]
