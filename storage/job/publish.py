"""The step after the commit: removing scratch files, and giving other projects' readers the names that they look for.

Such a reader knows no manifest, so its files may appear only once they are committed. All of this can be repeated.
"""

import contextlib
import re
from collections.abc import Container

from ..filesystems import files
from ..output.manifest import DEFAULT_TABLE, Manifest
from .folder import job_of
from .scratch import remove_scratch

PUBLISHED_NAME = re.compile(r"(?:[^/]+/)?part-[0-9a-f]{12}-\d+-of-\d+\.tfrecord(?:\.gz|\.deflate)?")
"""Matches what `published_name` returns."""


def table_prefix(table: str) -> str:
    """The subfolder of a table's published files, with its slash. A lone table has none."""
    return "" if table == DEFAULT_TABLE else f"{table}/"


def published_name(table: str, job: str, index: int, count: int, suffix: str) -> str:
    """The name of shard `index` of `count` once committed, relative to the output."""
    return f"{table_prefix(table)}part-{job}-{index:05d}-of-{count:05d}{suffix}"


def _published(manifest: Manifest) -> set[str]:
    shards = {shard.path for table in manifest.tables.values() for shard in table.shards if shard.staged}
    return shards.union(*(table.companions for table in manifest.tables.values()))


def publish(output: str, manifest: Manifest) -> None:
    """Remove what the manifest withdraws, move the staged shards, write the companion files, and remove scratch."""
    system, current = files.filesystem(output), manifest.listed_paths()
    _move(output, [pair for pair in manifest.retired.items() if _is_retirable(*pair, current)])
    files.parallel_map(system.delete, [f"{output}/{path}" for path in manifest.withdrawn if path not in current])
    publish_shards(output, manifest, current)
    for table in manifest.tables.values():
        for path, text in table.companions.items():
            if files.read_if_present(f"{output}/{path}") != text.encode():
                files.write_bytes(f"{output}/{path}", text.encode())
    remove_scratch(output, manifest)


def publish_shards(output: str, manifest: Manifest, staged: Container[str]) -> None:
    """Give their real names to the manifest's shards that may still have one of the `staged` names."""
    shards = (shard for table in manifest.tables.values() for shard in table.shards)
    _move(output, [(shard.staged, shard.path) for shard in shards if shard.staged and shard.staged in staged])


def _move(output: str, sources_and_targets: list[tuple[str, str]]) -> None:
    system = files.filesystem(output)

    def move(pair: tuple[str, str]) -> None:
        if system.stat(f"{output}/{pair[0]}"):
            with contextlib.suppress(FileNotFoundError):  # Another attempt has just moved it.
                system.move(f"{output}/{pair[0]}", f"{output}/{pair[1]}")

    files.parallel_map(move, sources_and_targets)


def _is_retirable(path: str, staged: str, current: set[str]) -> bool:
    return bool(PUBLISHED_NAME.fullmatch(path) and job_of(staged) and current.isdisjoint((path, staged)))


def retired(before: Manifest, after: Manifest) -> dict[str, str]:
    """The published shards that an edit replaces, with their staged names, under which open readers find them too."""
    shards, listed = (shard for table in before.tables.values() for shard in table.shards), after.listed_paths()
    return {shard.path: shard.staged for shard in shards if shard.staged and shard.path not in listed}


def withdrawn(output: str, before: Manifest | None, after: Manifest) -> list[str]:
    """The published files and the merged statistics that `after` no longer lists, and what `--lean` replaces.

    A reader that still has `before` open needs none of them for its rows, and merges the runs' statistics itself.
    """
    if before is None:
        return []
    left = {path for path in before.withdrawn if files.filesystem(output).stat(f"{output}/{path}")}
    merged = {path for table in before.tables.values() for path in table.merged_paths()}
    return sorted((_published(before) | merged | _replaced_by_lean(before, after) | left) - after.listed_paths())


def _replaced_by_lean(before: Manifest, after: Manifest) -> set[str]:
    """The statistics and rejected rows of each table that is now lean, or is gone from an output with a lean table."""
    paths: set[str | None] = set()
    is_any_lean, listed = any(table.lean for table in after.tables.values()), after.listed_paths()
    for name, table in before.tables.items():
        if after.tables[name].lean if name in after.tables else is_any_lean:
            paths.update(path for run in table.runs if not run.lean for path in (run.summaries, *run.rejects))
            if not table.lean and table.summaries not in listed:
                paths.update((table.summaries, table.statistics_pb, table.class_means))
    return {path for path in paths if path and job_of(path)}
