"""A job's options, from keywords or a YAML file."""

import os
from typing import Any, Self

from pydantic import Field

from ...quantization.errors import ConfigError
from ...storage.planning.config import JobConfig, layered, overridden_keys
from .runner import RunnerOptions
from .yaml_files import read_config


class Config(JobConfig, RunnerOptions):
    """Every option of `featpack run`. In a config with `tables`, the other table options are their defaults."""

    json_output: bool = Field(default=False, title="json")
    """Print the result as JSON."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**{"json_output" if key == "json" else key: value for key, value in values.items()})

    @classmethod
    def from_yaml(cls, *paths: str | os.PathLike[str], **overrides: Any) -> Self:
        """A later file overrides an earlier one, and keywords override all. `beam` options add up."""
        values: dict[str, Any] = {}
        for path in paths:
            loaded = read_config(os.fspath(path))
            try:
                cls(**loaded)
            except ConfigError as error:
                raise ConfigError(f"{os.fspath(path)}: {error}") from None
            values = layered(values, loaded)
        if values.get("tables"):  # A flag also overrides what the file says of one table.
            overridden = overridden_keys(overrides)
            values["tables"] = {
                name: {key: value for key, value in table.items() if key.replace("-", "_") not in overridden}
                for name, table in values["tables"].items()
            }
        return cls(**layered(values, overrides))
