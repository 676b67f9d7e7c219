"""Immutable containers for graph batches. They hold plain tensors, and expand them only on request."""

from .edges import EdgeIndex
from .features import DenseFeature, Feature, FeatureSet, PackedFeature, SparseFeature
from .graphs import EgoBatch, SubgraphBatch

__all__ = [
    "DenseFeature",
    "EdgeIndex",
    "EgoBatch",
    "Feature",
    "FeatureSet",
    "PackedFeature",
    "SparseFeature",
    "SubgraphBatch",
]
