"""Adapters from a packed graph to PyTorch Geometric's loaders. Only this module needs torch_geometric."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch_geometric import data as pyg

from ..quantization.errors import ConfigError, DataError, did_you_mean, listing
from ..storage.access.rowstore import as_rows
from .batches.container import check_range
from .graphs.lookahead import Lookahead
from .graphs.packed_graph import EdgeType, PackedGraph
from .store import FeatureStore
from .tensors import on_host

__all__ = ["FillFeatures", "PackedFeatureStore", "PackedGraphStore", "stores", "structure"]

Source = PackedGraph | str | os.PathLike[str]

# What PyG's loaders and layers read from a batch, or write to it.
_PYG_NAMES = frozenset(
    {"batch", "ptr", "edge_index", "num_nodes", "batch_size", "input_id", "num_sampled_nodes", "num_sampled_edges"}
)


def _open(graph: Source) -> PackedGraph:
    return graph if isinstance(graph, PackedGraph) else PackedGraph(graph)


def _is_hetero(graph: PackedGraph, hetero: bool | None) -> bool:
    if hetero is False and not graph.is_homogeneous:
        raise ConfigError(f"{graph} has several node or edge tables, so it can only be heterogeneous")
    return bool(hetero) or not graph.is_homogeneous


class _Table:
    """One table's attributes under PyG's names. Batches get those in `listed`; `get` serves all in `known`."""

    def __init__(self, store: FeatureStore, is_edge: bool, columns: Sequence[str], packed: bool) -> None:
        self.store, self._packed = store, packed
        self.features, self.id_attr, self._label = ("edge_attr", "e_id", "edge_y") if is_edge else ("x", "n_id", "y")
        self._builtin = [self.id_attr, self.features] if store.shape[1] else [self.id_attr]
        categorical = [name for name in store.categorical_names if name != store.label]
        selected = [name for name in (*categorical, *columns) if name in store.columns]
        if store.label and isinstance(store.batch_column(store.label, []), torch.Tensor):
            self._builtin.append(self._label)
        for name in (name for name in categorical if name in _PYG_NAMES or name in self._builtin):
            raise ConfigError(
                f"the categorical column {name!r} has a name that PyG's batches use for something else. Rename it in "
                "the input, or pack it without --categorical."
            )
        for name in (*store.sparse_names, *selected):
            if name in self._builtin and not name == self._label == store.label:
                raise ConfigError(
                    f"the column {name!r} has a name that PyG's batches use for something else. Rename it in the "
                    "input, or leave it out of columns= and read it with store.column."
                )
        self.listed = list(dict.fromkeys([*self._builtin, *store.sparse_names, *selected]))
        self.known = [*self._builtin, *store.sparse_names, *store.columns]

    def get(self, name: str, rows: Any) -> Any:
        store, rows = self.store, slice(None) if rows is None else rows
        if name not in self.known:
            raise KeyError(f"there is no attribute {name!r}.{did_you_mean(name, self.known)} See {listing(self.known)}")
        if name not in self._builtin:
            return store.sparse(name, rows).to_coo() if name in store.sparse_names else store.batch_column(name, rows)
        if name == self.features:
            return store.packed(rows) if self._packed else store[rows]
        if name == self.id_attr:
            return torch.tensor(as_rows(on_host(rows), len(store))[0])
        return store.batch_column(store.label or "", rows)

    def prefetch(self, names: list[str], rows: torch.Tensor) -> None:
        """Start reading the rows for `get` of these attributes."""
        columns = [name for name in names if name not in self._builtin and name not in self.store.sparse_names]
        if self._label in names and self._label in self._builtin:
            columns.append(self.store.label or "")
        if columns or self.features in names:
            self.store.prefetch(rows, columns)


class _Tables:
    def __init__(self, graph: PackedGraph, columns: Sequence[str], packed: bool) -> None:
        self.graph = graph
        self.nodes = {name: _Table(store, False, columns, packed) for name, store in graph.nodes.items()}
        self.edges = {name: _Table(store, True, columns, packed) for name, store in graph.edges.items()}
        known = {name for store in (graph.nodes | graph.edges).values() for name in store.columns}
        for name in set(columns) - known:
            raise ConfigError(f"no table of the graph has a column {name!r}.{did_you_mean(name, known)}")

    def homogeneous(self) -> tuple[_Table, _Table]:
        """The node and the edge table of a homogeneous graph."""
        _is_hetero(self.graph, False)
        (nodes,), (edges,) = self.nodes.values(), self.edges.values()
        for name in set(nodes.listed) & set(edges.listed):
            raise ConfigError(f"the nodes and the edges both have {name!r}, which one Data cannot. Use hetero=True.")
        return nodes, edges


class PackedFeatureStore(pyg.FeatureStore):
    """A read-only PyG `FeatureStore` of `x`, `y`, `edge_attr`, sparse features and pass-through columns.

    A group is a node table's name or an edge type, or None in a homogeneous graph. Edge attributes are indexed by edge
    id. Loaders add `x`, `y`, sparse and categorical features and `columns` to each batch's nodes;
    use `FillFeatures` for the edges.

    Args:
        graph: A `PackedGraph`, or an output's folder or URL.
        hetero: Whether to use node and edge types. By default, only if there are several node or edge tables.
        columns: Pass-through columns to add to each batch.
        packed: Serve features as uint8 `[rows, bytes_per_row]`, for `FillFeatures` to decode later.

    Raises:
        ConfigError: A column is unknown or has a name that PyG reserves, or `hetero` is False but the graph is
            heterogeneous.
    """

    def __init__(
        self, graph: Source, *, hetero: bool | None = None, columns: Sequence[str] = (), packed: bool = False
    ) -> None:
        super().__init__()
        self.graph = _open(graph)
        self._hetero, self._tables = _is_hetero(self.graph, hetero), _Tables(self.graph, columns, packed)

    def get_all_tensor_attrs(self) -> list[pyg.TensorAttr]:
        """The attributes that loaders add to a batch. In a homogeneous graph, only those of the nodes."""
        if not self._hetero:  # PyG's loaders would index all that is listed by node, so the edges' must stay unlisted.
            return [pyg.TensorAttr(None, name) for name in self._tables.homogeneous()[0].listed]
        edges = [(self.graph.edge_types[name], table) for name, table in self._tables.edges.items()]
        groups: list[tuple[str | EdgeType, _Table]] = [*self._tables.nodes.items(), *edges]
        return [pyg.TensorAttr(group, name) for group, table in groups for name in table.listed]

    def _table(self, attr: pyg.TensorAttr) -> _Table | None:
        group, tables = attr.group_name, self._tables
        if group is None and self.graph.is_homogeneous:
            return next((table for table in tables.homogeneous() if attr.attr_name in table.known), None)
        if isinstance(group, tuple):
            return tables.edges[group[1]] if group in self.graph.edge_types.values() else None
        return tables.nodes.get(group) or tables.edges.get(group)

    def _get_tensor(self, attr: pyg.TensorAttr) -> Any:
        if (table := self._table(attr)) is None:
            raise KeyError(f"{self.graph} has no attribute {attr.attr_name!r} in the group {attr.group_name!r}")
        return table.get(attr.attr_name, attr.index)

    def _get_tensor_size(self, attr: pyg.TensorAttr) -> tuple[int, ...] | None:
        if (table := self._table(attr)) is None or attr.attr_name not in table.known:
            return None
        rows = (len(table.store),) if attr.index is None else as_rows(on_host(attr.index), len(table.store))[1]
        values = table.get(attr.attr_name, [])
        if table.store.categorical_names and getattr(values, "dtype", None) == torch.int64 and values.ndim > 1:
            values = table.get(attr.attr_name, attr.index)  # Lists of categories are as wide as their longest.
        return *rows, *getattr(values, "shape", ())[1:]

    def _put_tensor(self, tensor: Any, attr: pyg.TensorAttr) -> bool:
        raise ConfigError("a PackedFeatureStore is read-only. Pack the values as a column, or index them by n_id.")

    def _remove_tensor(self, attr: pyg.TensorAttr) -> bool:
        return False


class PackedGraphStore(pyg.GraphStore):
    """A read-only PyG `GraphStore`. Edges are COO in table order, so a sampler's `e_id` is a row of the edge table.

    Args:
        graph: A `PackedGraph`, or an output's folder or URL.
        hetero: Whether to use node and edge types. By default, only if there are several node or edge tables.

    Raises:
        ConfigError: `hetero` is False but the graph is heterogeneous.
        UnknownNodeError: An edge refers to a node that its node table lacks.
    """

    def __init__(self, graph: Source, *, hetero: bool | None = None) -> None:
        super().__init__()
        self.graph = _open(graph)
        hetero = _is_hetero(self.graph, hetero)
        self._types = {kind if hetero else None: kind for kind in self.graph.edge_types.values()}
        for name in self.graph.edges:
            self.graph.edge_index(name)  # Built now, so that the workers share it.

    def get_all_edge_attrs(self) -> list[pyg.EdgeAttr]:
        """One COO attribute for each edge type, with the sizes of its node tables."""
        sizes = {name: len(store) for name, store in self.graph.nodes.items()}
        return [pyg.EdgeAttr(key, "coo", size=(sizes[src], sizes[dst])) for key, (src, _, dst) in self._types.items()]

    def _get_edge_index(self, edge_attr: pyg.EdgeAttr) -> tuple[torch.Tensor, ...] | None:
        if edge_attr.edge_type not in self._types or edge_attr.layout.value != "coo":
            return None
        return self.graph.edge_index(self._types[edge_attr.edge_type][1]).unbind()

    def _put_edge_index(self, edge_index: Any, edge_attr: pyg.EdgeAttr) -> bool:
        return False  # Given a stored CSC layout, PyG's samplers would number the edges in its order.

    def _remove_edge_index(self, edge_attr: pyg.EdgeAttr) -> bool:
        return False


def stores(
    graph: Source, *, hetero: bool | None = None, columns: Sequence[str] = (), packed: bool = False
) -> tuple[PackedFeatureStore, PackedGraphStore]:
    """Open the pair of stores that PyG's loaders take in place of a `Data`.

    Args:
        graph: A `PackedGraph`, or an output's folder or URL.
        hetero: Whether to use node and edge types. By default, only if there are several node or edge tables.
        columns: Pass-through columns to add to each batch.
        packed: Serve features as uint8 `[rows, bytes_per_row]`, for `FillFeatures` to decode later.

    Returns:
        The feature store and the graph store.

    Raises:
        ConfigError: A column is unknown or has a name that PyG reserves, or `hetero` is False but the graph is
            heterogeneous.
    """
    graph = _open(graph)
    features = PackedFeatureStore(graph, hetero=hetero, columns=columns, packed=packed)
    return features, PackedGraphStore(graph, hetero=hetero)


def structure(graph: Source, *, hetero: bool | None = None) -> pyg.Data | pyg.HeteroData:
    """The whole graph without features. Split or sample it, and then apply `FillFeatures`.

    Args:
        graph: A `PackedGraph`, or an output's folder or URL.
        hetero: Whether to use node and edge types. By default, only if there are several node or edge tables.

    Returns:
        A `Data` or `HeteroData` with `edge_index`, `num_nodes`, `n_id` and `e_id`.

    Raises:
        ConfigError: `hetero` is False but the graph is heterogeneous.
    """
    graph = _open(graph)
    data = pyg.HeteroData() if (hetero := _is_hetero(graph, hetero)) else pyg.Data()
    for name, store in graph.nodes.items():
        nodes = data[name] if hetero else data
        nodes.num_nodes, nodes.n_id = len(store), torch.arange(len(store))
    for name, store in graph.edges.items():
        edges = data[graph.edge_types[name]] if hetero else data
        edges.edge_index, edges.e_id = graph.edge_index(name), torch.arange(len(store))
    return data


class FillFeatures:
    """Adds `x` and `edge_attr` to a `Data` or `HeteroData`. Use it as a loader's `transform` or `collate_fn`.

    Features, labels, sparse features and `columns` that the batch lacks are fetched by `n_id` and `e_id`. Features that
    it holds as packed bytes are decoded on the device that they are on.

    Args:
        graph: A `PackedGraph`, or an output's folder or URL.
        columns: Pass-through columns to add to each batch.
        packed: Fetch features as bytes and leave them so, for a second `FillFeatures` after `batch.to(device)`.

    Raises:
        ConfigError: A column is unknown or has a name that PyG reserves.
    """

    def __init__(self, graph: Source, *, columns: Sequence[str] = (), packed: bool = False) -> None:
        self.graph, self._packed = _open(graph), packed
        self._tables = _Tables(self.graph, columns, packed)
        self._decoders: dict[tuple[_Table, torch.device], torch.nn.Module] = {}
        for name in self.graph.edges:
            self.graph.edge_index(name)  # Built now, so that the workers share it.

    def __call__(self, batch: Any) -> Any:
        """Add the missing attributes.

        Args:
            batch: A `Data` or `HeteroData`, or a list of them to join into one batch first.

        Returns:
            A shallow copy of the batch with the attributes added.

        Raises:
            DataError: The batch has neither features nor ids, or its `e_id` does not match its edges.
        """
        batch = _joined(batch)
        for table, part, ends in self._parts(batch):
            if ends is not None:
                self._check_edge_ids(table, part, *ends)
            self._fill(table, part)
        return batch

    def fetch_ahead(self, loader: Iterable[Any]) -> Lookahead[Any]:
        """Fill a loader's batches, and read each one's rows from disk while the one before is in use.

        Args:
            loader: Yields batches without features, as a loader over `structure(graph)` with no `transform` does.

        Returns:
            An iterable of filled batches, with the loader's length.
        """
        return Lookahead(loader, self._start)

    def _start(self, batch: Any) -> Callable[[], Any]:
        batch = _joined(batch)
        for table, part, _ in self._parts(batch):
            if table.id_attr in part:
                table.prefetch(_missing_attrs(table, part), part[table.id_attr])
        return partial(self, batch)

    def _parts(self, batch: Any) -> Iterator[tuple[_Table, Any, tuple[str, Any, Any] | None]]:
        """Each table and its part of a batch. For edges, also the table's name and the parts of their endpoints."""
        if not isinstance(batch, pyg.HeteroData):
            nodes, edges = self._tables.homogeneous()
            yield nodes, batch, None
            if "edge_index" in batch or edges.features in batch:
                yield edges, batch, (self.graph.edge_type()[1], batch, batch)
            return
        for name in batch.node_types:
            if name in self._tables.nodes:
                yield self._tables.nodes[name], batch[name], None
        for kind in batch.edge_types:
            # PyG's ToUndirected adds each type's reverse under this name, with the same edge ids.
            reverse = kind[2], kind[1].removeprefix("rev_"), kind[0]
            if edge_type := next(
                (option for option in (kind, reverse) if option in self.graph.edge_types.values()), None
            ):
                yield self._tables.edges[edge_type[1]], batch[kind], (edge_type[1], batch[kind[0]], batch[kind[2]])

    def _check_edge_ids(self, table: _Table, edges: Any, name: str, sources: Any, destinations: Any) -> None:
        checkable = "e_id" in edges and "edge_index" in edges and "n_id" in sources and "n_id" in destinations
        if checkable and _missing_attrs(table, edges):
            ends = torch.stack([sources.n_id[edges.edge_index[0]], destinations.n_id[edges.edge_index[1]]]).cpu()
            check_range("e_id", edges.e_id, len(table.store))
            stored = self.graph.edge_index(name)[:, edges.e_id.cpu()]
            if ends.shape != stored.shape or not ((ends == stored).all(0) | (ends.flip(0) == stored).all(0)).all():
                raise DataError(
                    f"the batch's e_id are not the rows of its edges in the table {name!r}, so they would get other "
                    "edges' features. A transform that adds, merges or reorders edges must keep e_id in step."
                )

    def _fill(self, table: _Table, part: Any) -> None:
        features = getattr(part, table.features, None)
        if not self._packed and isinstance(features, torch.Tensor) and features.dtype == torch.uint8:
            if (table, features.device) not in self._decoders:
                self._decoders[table, features.device] = table.store.dequantizer().to(features.device)
            part[table.features] = self._decoders[table, features.device](features)
        if table.id_attr in part:
            rows = part[table.id_attr]
            for name in _missing_attrs(table, part):
                values = table.get(name, rows)
                part[name] = values if rows.is_cpu or isinstance(values, list) else values.to(rows.device)
        elif features is None and table.store.shape[1]:
            raise DataError(f"the batch has neither {table.features} as bytes nor {table.id_attr} to fetch it by.")


def _joined(batch: Any) -> Any:
    """A shallow copy of a batch, or a list of them as one."""
    return pyg.Batch.from_data_list(list(batch)) if isinstance(batch, list | tuple) else copy.copy(batch)


def _missing_attrs(table: _Table, part: Any) -> list[str]:
    return [name for name in table.listed if name != table.id_attr and name not in part]
