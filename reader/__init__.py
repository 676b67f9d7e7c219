"""Reading packed features in torch. Needs no Beam. The adapters for PyTorch Geometric are in `featpack.reader.pyg`."""

from .batches import DenseFeature, EdgeIndex, EgoBatch, Feature, FeatureSet, PackedFeature, SparseFeature, SubgraphBatch
from .dataset import PackedDataset
from .dequantizer import Dequantizer
from .embedding import PackedEmbedding, PackedEmbeddingBag
from .gigl.dataset import GiglDataset
from .gigl.dequantizer import GiglDequantizer
from .graphs.collate import EgoCollator, SubgraphCollator
from .graphs.packed_graph import PackedGraph
from .requests import RequestEncoder
from .store import FeatureStore

__all__ = [
    "DenseFeature",
    "Dequantizer",
    "EdgeIndex",
    "EgoBatch",
    "EgoCollator",
    "Feature",
    "FeatureSet",
    "FeatureStore",
    "GiglDataset",
    "GiglDequantizer",
    "PackedDataset",
    "PackedEmbedding",
    "PackedEmbeddingBag",
    "PackedFeature",
    "PackedGraph",
    "RequestEncoder",
    "SparseFeature",
    "SubgraphBatch",
    "SubgraphCollator",
]
