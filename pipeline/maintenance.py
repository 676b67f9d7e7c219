"""The Python API for changing an output's packed rows: deleting them, compacting them, and dry runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import ByteSize, TypeAdapter, ValidationError

from ..quantization.errors import ConfigError, FeatpackError
from ..storage import Output
from ..storage.filesystems.buckets import using
from ..storage.job.edit import Outcome, TableChange
from ..storage.planning.append_preview import foresee_append
from ..storage.planning.config import ShardFormatName
from ..storage.planning.edits import PendingEdit, plan_compaction, plan_delete_ids, plan_delete_runs
from ..storage.planning.setup import open_base
from ..storage.sources import InputOptions
from .config.job import Config
from .config.runner import RunnerOptions
from .driver import complete
from .runners import check_runner, waits
from .runners.logs import filter_beam_log

ID_FILE_OPTIONS = ("input_format", "no_header", "has_header", "skip_rows", "delimiter", "encoding", "quote", "escape")
"""The input options that a file of ids takes."""
RUNNER_OPTIONS = tuple(name for name in RunnerOptions.model_fields if name != "no_wait")
FULL_SHARD = "128MB"


@dataclass(frozen=True)
class Change:
    """What a delete, a compaction or an upsert did to an output, or in a dry run would do."""

    output: str
    """The output's absolute path or URL."""
    dry_run: bool
    tables: dict[str, TableChange]
    """Each of the output's tables, by name."""
    not_found: list[Any]
    """The ids that were to be deleted, and that no row had."""
    warnings: list[str]

    @property
    def rows(self) -> int:
        """The rows of all tables afterwards."""
        return sum(table.rows for table in self.tables.values())

    @property
    def added_rows(self) -> int:
        """The rows that an upsert or an append adds."""
        return sum(table.added_rows for table in self.tables.values())

    @property
    def removed_rows(self) -> int:
        """The rows that were deleted, superseded or replaced."""
        return sum(table.removed_rows for table in self.tables.values())

    @property
    def shards_replaced(self) -> int:
        """The earlier shards that the output no longer lists."""
        return sum(table.shards_replaced for table in self.tables.values())

    @property
    def shards_written(self) -> int:
        """The shards that were written in their place."""
        return sum(table.shards_written for table in self.tables.values())


def delete(
    output: str | os.PathLike[str],
    *,
    ids: Any = None,
    runs: str | Sequence[str] = (),
    table: str | None = None,
    id: str | None = None,
    with_edges: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    **options: Any,
) -> Change:
    """Remove rows by id, or whole runs, and commit. Other rows keep their bytes and their order.

    The old shards stay in the folder, for open readers, until `featpack clean`.

    Args:
        output: The output's folder or URL.
        ids: The ids, as a list or an array. Or a file, folder or glob of them, as for `id_file`.
        runs: In place of `ids`, the names or globs of the runs to drop.
        table: The table to delete from. By default the only one with ids, or all that have the runs.
        id: The column with the ids, if the file has several and none has the name of the output's id column.
        with_edges: Also delete the edges of deleted nodes.
        dry_run: Only find out what would change.
        progress: Whether to show progress on stderr.
        **options: Where to run, such as `workers`, `runner` and `beam`, and how to read a text file of ids, such as
            `no_header`.

    Returns:
        What changed, and the ids that were not found.

    Raises:
        ConfigError: An option is invalid, or a node to delete has edges and `with_edges` is not set.
        DataError: The ids cannot be read, or a shard is damaged.
        FeatpackError: Another job changed the output meanwhile, or another failure. Nothing was committed.
    """
    runs = [runs] if isinstance(runs, str) else list(runs)
    if (ids is None) == (not runs):
        raise ConfigError("give either --ids or --run.")
    reading = InputOptions(**{name: options.pop(name) for name in ID_FILE_OPTIONS if name in options})

    def plan(base: Output) -> PendingEdit:
        if runs:
            return plan_delete_runs(base, table, runs, with_edges)
        return plan_delete_ids(base, table, ids, id, reading, with_edges)

    return _carry_out(output, plan, dry_run, progress, options)


def compact(
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    lean: bool = False,
    shard_size: int | str = FULL_SHARD,
    table: str | None = None,
    dry_run: bool = False,
    progress: bool = False,
    **options: Any,
) -> Change:
    """Merge small shards into full-sized ones, and commit. The rows keep their bytes, their order and their runs.

    Args:
        output: The output's folder or URL.
        format: Another format for all the shards, as for a job.
        lean: Also remove the statistics and the rejected rows, as if every job had had `lean`.
        shard_size: The size to merge up to, in bytes or as text such as "64MB". A shard of half that is left alone.
        table: The one table to compact. By default all.
        dry_run: Only find out what would change.
        progress: Whether to show progress on stderr.
        **options: Where to run, such as `workers`, `runner` and `beam`.

    Returns:
        What changed.

    Raises:
        ConfigError: An option is invalid, or the format cannot hold a column.
        DataError: A shard is damaged.
        FeatpackError: Another job changed the output meanwhile, or another failure. Nothing was committed.
    """
    if format not in (None, *get_args(ShardFormatName)):
        raise ConfigError(f"--format must be one of {', '.join(get_args(ShardFormatName))}, not {format!r}.")
    try:
        size = int(TypeAdapter(ByteSize).validate_python(shard_size))
    except ValidationError:
        size = 0
    if size < 1:
        raise ConfigError(f"--shard-size must be a size such as {FULL_SHARD}, not {shard_size!r}.")
    return _carry_out(output, lambda base: plan_compaction(base, table, size, format, lean), dry_run, progress, options)


def dry_run(config: Config) -> Change:
    """Find out what an upsert or an append would change. It reads only the input's ids, and writes nothing.

    Args:
        config: As for `run`, with `upsert` or `append`.

    Returns:
        What would change. Rows that the job would skip as bad count as added.

    Raises:
        ConfigError: The options are invalid.
        DataError: The job would refuse the input, for instance because an id repeats in an upsert.
    """
    with using(config.access):
        output, _, base = open_base(config)
        return _change(output, base, foresee_append(config, config.workers or 1), [], is_dry=True)


def _carry_out(
    output: str | os.PathLike[str],
    plan: Callable[[Output], PendingEdit],
    is_dry: bool,
    progress: bool,
    options: dict[str, Any],
) -> Change:
    config = Config(output=output, **RunnerOptions(**options).to_plain())
    with filter_beam_log(config.verbose), using(config.access):
        if not waits(config):
            raise ConfigError("a delete or a compaction is always waited for. To change nothing, use --dry-run.")
        target, pending = check_runner(config), plan(base := Output(output))
        if not is_dry:
            pending.finish_last_commit()
        if is_dry or not pending.edit.tables:
            outcome = pending.foresee()
        else:
            job = pending.save()
            complete(job, target, config, progress)
            if (content := job.plan.folder.read(job.plan.folder.outcome)) is None:
                raise FeatpackError("the job has ended, but its record has been cleaned away. Run the command again.")
            outcome = Outcome.model_validate_json(content)
    not_found = pending.ids.values.take(outcome.not_found).to_pylist() if pending.ids and outcome.not_found else []
    return _change(base.folder, base, outcome, not_found, is_dry)


def _change(output: str, base: Output | None, outcome: Outcome, not_found: list[Any], is_dry: bool) -> Change:
    before = {name: TableChange(rows=entry.rows) for name, entry in (base.manifest.tables if base else {}).items()}
    return Change(output, is_dry, before | outcome.tables, not_found, outcome.warnings)
