"""The options of `pack` and `WritePacked`."""

import os
from collections.abc import Mapping
from typing import Any

from ...quantization.errors import ConfigError, listing
from ..filesystems import files
from ..output.manifest import DEFAULT_TABLE
from ..planning.config import AccessOptions, JobConfig
from ..sources import InputOptions

_FOR_STORED_INPUT = {"input", "fit_rows", *InputOptions.model_fields} - {"bfloat16", "missing"}


class DirectConfig(JobConfig, AccessOptions):
    """A job's options, without those that say where the input is or how to parse it."""


def direct_config(output: str | os.PathLike[str], options: Mapping[str, Any]) -> DirectConfig:
    """Validate the keywords, and make their paths absolute, since a worker has another working directory."""
    fit = options.get("fit")
    if fit is not None and not isinstance(fit, str | os.PathLike):
        raise ConfigError(
            f"fit takes the folder of an earlier output, not a {type(fit).__name__}. The folder also holds the figures "
            "that drift is judged by. To make one from a sample, use pack(sample, folder)."
        )
    config = DirectConfig(**{**options, "output": output})
    for table in (config, *config.tables.values()):
        if unusable := sorted(table.model_fields_set & _FOR_STORED_INPUT):
            raise ConfigError(f"{listing(unusable)}: only `featpack run` takes this, for input that it reads itself.")
        if table.fit:
            table.fit = files.absolute(table.fit)
        if table.statistics:
            table.statistics = list(map(files.absolute, table.statistics))
    config.output = files.absolute(str(config.output))
    return config


def checked_workers(workers: object) -> int:
    """Raise `ConfigError` unless this is a number of workers."""
    if not isinstance(workers, int) or not 1 <= workers <= 4096:
        raise ConfigError(f"workers must be a whole number from 1 to 4,096, not {workers!r}")
    return workers


def by_table(config: JobConfig, data: Any) -> dict[str, Any]:
    """Each table's data by its name."""
    if not config.tables:
        return {DEFAULT_TABLE: data}
    if not isinstance(data, Mapping) or set(data) != set(config.tables):
        raise ConfigError(f"with `tables`, pass a dict that has the rows of each: {listing(config.tables)}.")
    return {name: data[name] for name in config.tables}
