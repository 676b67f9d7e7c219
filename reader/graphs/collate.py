"""Collate functions that turn root nodes into ego or subgraph batches of a packed graph."""

import abc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, cast

import torch

from ...quantization import ConfigError
from ..batches import DenseFeature, EdgeIndex, EgoBatch, Feature, PackedFeature, SubgraphBatch
from ..batches.container import as_indices, as_tensor, expand_ranges, row_numbers
from ..dequantizer import Dequantizer
from ..store import FeatureStore
from ..tensors import whole_number
from .lookahead import Batch, Lookahead
from .packed_graph import PackedGraph


class _Sampled(NamedTuple):
    """A batch before its features and columns are read. `nodes`, `edge_ids` and `roots` are rows of the tables."""

    edges: EdgeIndex
    nodes: torch.Tensor
    edge_ids: torch.Tensor
    roots: torch.Tensor
    root_positions: torch.Tensor
    node_counts: torch.Tensor
    edge_counts: torch.Tensor


class _Collator(abc.ABC, Generic[Batch]):
    def __init__(
        self,
        graph: PackedGraph,
        hops: int = 2,
        *,
        fanout: int | Sequence[int | None] | None = None,
        edges: str | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        source, name, destination = graph.edge_type(edges)
        if source != destination:
            raise ConfigError(
                f"the edge table {name!r} joins {source!r} to {destination!r}, but these batches hold one node table. "
                "Use PyG's NeighborLoader with featpack.reader.pyg."
            )
        self.hops = whole_number("hops", hops, 1)
        fanouts = list(fanout) if isinstance(fanout, Sequence) else [fanout] * hops
        if len(fanouts) != hops:
            raise ConfigError(f"fanout must be one number or one for each of the {hops} hops, not {fanout}")
        self._fanouts = [limit if limit is None else whole_number("fanout", limit, 1) for limit in fanouts]
        self._nodes, self._edges = graph.nodes[source], graph.edges[name]
        self._decoders = self._nodes.dequantizer(), self._edges.dequantizer()
        self._adjacency = EdgeIndex(graph.edge_index(name)).by_destination(len(self._nodes))
        self._columns = [*filter(None, [self._nodes.label]), *columns]
        clashes = {"n_id", "e_id"} & set(columns) - {self._nodes.label}
        for store, features in ((self._nodes, "x"), (self._edges, "edge_attr")):
            if store.shape[1] and features in (*store.sparse_names, *store.categorical_names):
                clashes.add(features)
        if clashes:
            raise ConfigError(
                f"the column {min(clashes)!r} has a name that these batches use for something else. Rename it in the "
                "input, or leave it out of columns= and read it with store.column."
            )
        for column in self._columns:
            self._nodes.column(column, [])  # An unknown name should fail here, not in a worker.

    def __call__(self, samples: Sequence[Any]) -> Batch:
        return self._finish(self._sample(samples))

    def fetch_ahead(self, loader: Iterable[Any]) -> Lookahead[Batch]:
        """Collate a loader's batches, and read each one's rows from disk while the one before is in use.

        Args:
            loader: Yields the samples of each batch, as `DataLoader(roots, batch_size=512)` does.

        Returns:
            An iterable of batches, with the loader's length.
        """
        return Lookahead(loader, self._start)

    def _start(self, samples: Sequence[Any]) -> Callable[[], Batch]:
        sampled = self._sample(samples)
        self._nodes.prefetch(sampled.nodes)
        self._edges.prefetch(sampled.edge_ids)
        if self._columns:
            self._nodes.prefetch(sampled.roots, self._columns)
        return partial(self._finish, sampled)

    @abc.abstractmethod
    def _finish(self, sampled: _Sampled) -> Batch:
        """Read the rows, and build the batch."""

    def _sample(self, samples: Sequence[Any]) -> _Sampled:
        count = max(len(self._nodes), 1)
        groups = [as_tensor("a sample's roots", sample).reshape(-1) for sample in samples]
        roots = as_indices("roots", torch.cat([*filter(len, groups)] or [torch.zeros(0)]), len(self._nodes))
        sizes = torch.tensor([len(group) for group in groups], dtype=torch.int64)
        # A key is `sample * count + node`, so that samples share no node and sorting groups the nodes by sample.
        root_keys = row_numbers(sizes, len(roots)) * count + roots
        keys, sources, destinations, edge_ids = self._expand(root_keys, count)
        order = destinations.argsort(stable=True)
        sources, destinations, edge_ids = sources[order], destinations[order], edge_ids[order]
        row_ptr = torch.searchsorted(destinations, torch.cat([keys, keys.new_tensor([len(groups) * count])]))
        return _Sampled(
            EdgeIndex.from_csr(
                row_ptr, torch.searchsorted(keys, sources), edge_ids=torch.arange(len(sources)), num_sources=len(keys)
            ),
            nodes=keys % count,
            edge_ids=edge_ids,
            roots=roots,
            root_positions=torch.searchsorted(keys, root_keys),
            node_counts=torch.bincount(keys // count, minlength=len(groups)),
            edge_counts=torch.bincount(destinations // count, minlength=len(groups)),
        )

    def _subgraphs(self, sampled: _Sampled) -> SubgraphBatch:
        columns = {name: self._nodes.batch_column(name, sampled.roots) for name in self._columns}
        extras = {name: values for name, values in columns.items() if isinstance(values, torch.Tensor)}
        payload = {name: values for name, values in columns.items() if name not in extras}
        labels = extras.pop(self._nodes.label or "", None)
        return SubgraphBatch(
            sampled.edges,
            node_features=_features(self._nodes, "x", sampled.nodes, self._decoders[0]),
            edge_features=_features(self._edges, "edge_attr", sampled.edge_ids, self._decoders[1]),
            labels=labels,
            roots=sampled.root_positions,
            extras={**extras, "n_id": sampled.nodes, "e_id": sampled.edge_ids},
            payload=payload or None,
            node_counts=sampled.node_counts,
            edge_counts=sampled.edge_counts,
        )

    def _expand(self, roots: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
        """The sorted keys of all nodes reached, and the source key, destination key and id of each sampled edge."""
        adjacency, hop_edges = self._adjacency, []
        assert adjacency.row_ptr is not None
        frontier = keys = roots.unique()
        for limit in self._fanouts:
            nodes = frontier % count
            starts = adjacency.row_ptr[nodes]
            positions, targets = _sample_edges(starts, adjacency.row_ptr[nodes + 1] - starts, limit)
            sources = (frontier - nodes)[targets] + adjacency.sources[positions]
            hop_edges.append(torch.stack([sources, frontier[targets], adjacency.feature_rows()[positions]]))
            reached = sources.unique()
            frontier = reached[~torch.isin(reached, keys, assume_unique=True)]
            keys = torch.cat([keys, frontier])
        return keys.sort().values, *torch.cat(hop_edges, dim=1)


def _sample_edges(starts: torch.Tensor, degrees: torch.Tensor, limit: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Like `expand_ranges`, but samples at most `limit` of each range. Floyd's algorithm costs no more for a hub."""
    if limit is None or not (hubs := degrees > limit).any():
        return expand_ranges(starts, degrees)
    picks = torch.empty((int(hubs.sum()), limit), dtype=torch.int64)
    for draw in range(limit):
        last = degrees[hubs] - limit + draw
        drawn = (torch.rand(len(last), dtype=torch.float64) * (last + 1)).long()
        picks[:, draw] = torch.where((picks[:, :draw] == drawn[:, None]).any(dim=1), last, drawn)
    positions, ranges = expand_ranges(starts, degrees.clamp(max=limit))
    positions[hubs[ranges]] = (starts[hubs, None] + picks.sort().values).reshape(-1)
    return positions, ranges


def _features(store: FeatureStore, name: str, rows: torch.Tensor, decoder: Dequantizer) -> dict[str, Feature] | None:
    features: dict[str, Feature] = {name: PackedFeature(store.packed(rows), decoder)} if store.shape[1] else {}
    for column in (column for column in store.categorical_names if column != store.label):
        codes = cast(torch.Tensor, store.batch_column(column, rows))
        features[column] = DenseFeature(codes if codes.ndim > 1 else codes[:, None])
    return features | {sparse: store.sparse(sparse, rows) for sparse in store.sparse_names} or None


class SubgraphCollator(_Collator[SubgraphBatch]):
    """A `collate_fn` that samples a `SubgraphBatch`, with its features still packed.

    Each sample is a root's node number, or several. It gets the nodes that reach its roots within `hops` edges.

    Args:
        graph: The graph to sample.
        hops: How many steps to take along incoming edges.
        fanout: The most random edges to keep into each node: one number, or one for each hop from the roots outwards.
            None keeps all.
        edges: The edge table's name. Optional if the graph has only one.
        columns: Columns of the roots to include. Tensors go to `extras`, and lists to `payload`.

    Raises:
        ConfigError: The edge table joins two different node tables, `hops` or `fanout` is invalid, or a column is
            unknown or has a reserved name.
    """

    def _finish(self, sampled: _Sampled) -> SubgraphBatch:
        return self._subgraphs(sampled)


class EgoCollator(_Collator[EgoBatch]):
    """A `collate_fn` that samples an `EgoBatch`, with its features still packed.

    Each sample is a root's node number, or several. It gets the nodes that reach its roots within `hops` edges.

    Args:
        graph: The graph to sample.
        hops: How many steps to take along incoming edges.
        fanout: The most random edges to keep into each node: one number, or one for each hop from the roots outwards.
            None keeps all.
        edges: The edge table's name. Optional if the graph has only one.
        columns: Columns of the roots to include. Tensors go to `extras`, and lists to `payload`.

    Raises:
        ConfigError: The edge table joins two different node tables, `hops` or `fanout` is invalid, or a column is
            unknown or has a reserved name.
    """

    def _finish(self, sampled: _Sampled) -> EgoBatch:
        return self._subgraphs(sampled).to_ego(self.hops)
