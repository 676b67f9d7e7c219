"""The node and edge tables of one output, as a graph."""

import copy
import os
from collections.abc import Mapping
from typing import Any, Self

import torch

from ...quantization.errors import ConfigError, did_you_mean, listing
from ...quantization.inputs import Fill, Marks, Method, Names, Normalize
from ...storage import Output
from ...storage.access.edges import edge_rows, endpoint_tables
from ..store import FeatureStore

EdgeType = tuple[str, str, str]


class PackedGraph:
    """The node and edge tables of one output. A node's number and an edge's id are their rows in their tables.

    Args:
        output_dir: An output's folder or URL.
        dtype: The floating-point type of the features.
        fill: What replaces a missing value: "mean", a number, or None to keep NaN.
        threads: The most threads for one large gather on the CPU.
        features: A dict of `FeatureStore`'s `features` by table. A table that it leaves out has all of them.
        normalize: "standard" or "quantile" for every table, or a dict of `FeatureStore`'s `normalize` by table.
        missing_marks: True for every table, or a dict of `FeatureStore`'s `missing_marks` by table.

    Attributes:
        nodes: The `FeatureStore` of each node table, by name.
        edges: The `FeatureStore` of each edge table, by name.

    Raises:
        ManifestError: The folder is not a complete output.
        ConfigError: There is no edge table, one was packed without its nodes, or an option is invalid.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        dtype: torch.dtype = torch.float32,
        fill: Fill = None,
        threads: int = 1,
        features: Mapping[str, Names] | None = None,
        normalize: Method | Mapping[str, Normalize] | None = None,
        missing_marks: bool | Mapping[str, Marks] = False,
    ) -> None:
        output = Output(output_dir)
        options = _by_table(output, features=features, normalize=normalize, missing_marks=missing_marks)
        stores = {
            name: FeatureStore(output, name, dtype=dtype, fill=fill, threads=threads, **options[name])
            for name in output.manifest.tables
        }
        self.nodes = {name: stores.pop(name) for name, table in output.manifest.tables.items() if not table.edges}
        self.edges = stores
        if not self.edges:
            raise ConfigError(f"{output.folder} has no edge table. Give a table `src` and `dst` in the config.")
        ends = {name: endpoint_tables(output, name) for name in self.edges}
        self.edge_types: dict[str, EdgeType] = {name: (src, name, dst) for name, (src, dst) in ends.items()}
        """Each edge table's `(source table, name, destination table)`."""
        self._output = output
        self._edge_index: dict[str, torch.Tensor] = {}

    def __repr__(self) -> str:
        nodes, edges = ({name: len(store) for name, store in part.items()} for part in (self.nodes, self.edges))
        return f"PackedGraph(nodes={nodes}, edges={edges})"

    @property
    def is_homogeneous(self) -> bool:
        """Whether the graph has exactly one node table and one edge table."""
        return len(self.nodes) == len(self.edges) == 1

    def edge_type(self, name: str | None = None) -> EdgeType:
        """An edge table's `(source table, name, destination table)`.

        Args:
            name: The edge table. Optional if the graph has only one.

        Raises:
            ConfigError: The table is unknown or ambiguous.
        """
        if name is None and len(self.edges) == 1:
            (name,) = self.edges
        if name is None or name not in self.edges:
            problem = f"no edge table {name!r}.{did_you_mean(name, self.edges)}" if name else "several: name one."
            raise ConfigError(f"the graph has {problem} Its edge tables are {listing(self.edges)}.")
        return self.edge_types[name]

    def edge_index(self, name: str | None = None) -> torch.Tensor:
        """An edge table's endpoints as node numbers. They are computed once and kept.

        Args:
            name: The edge table. Optional if the graph has only one.

        Returns:
            int64 `[2, edges]` on the CPU. Column e has the source and destination of row e of the table.

        Raises:
            ConfigError: The table is unknown or ambiguous.
            UnknownNodeError: An edge refers to a node that its node table lacks.
        """
        _, name, _ = self.edge_type(name)
        if name not in self._edge_index:
            self._edge_index[name] = torch.from_numpy(edge_rows(self._output, name))
        return self._edge_index[name]

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Self:
        """A new graph with `FeatureStore.to(device, dtype)` applied to every store. Edge indices stay on the CPU."""
        moved = copy.copy(self)
        moved.nodes = {name: store.to(device, dtype) for name, store in self.nodes.items()}
        moved.edges = {name: store.to(device, dtype) for name, store in self.edges.items()}
        return moved


def _by_table(output: Output, **options: Any) -> dict[str, dict[str, Any]]:
    """Each table's options. An option is a dict by table, or one value for all tables if it names no column."""
    tables: dict[str, dict[str, Any]] = {name: {} for name in output.manifest.tables}
    for option, value in options.items():
        if not isinstance(value, Mapping):
            if not (value is None or isinstance(value, str if option == "normalize" else bool)):
                raise ConfigError(f"a graph's {option} must be a dict by table: {listing(tables)}. It is {value!r}.")
            value = dict.fromkeys(tables, value)
        for name, setting in value.items():
            if name not in tables:
                hint = did_you_mean(str(name), tables)
                raise ConfigError(f"{option}: the graph has no table {name!r}.{hint} Its tables are {listing(tables)}.")
            tables[name][option] = setting
    return tables
