"""Embedding tables, as ordinary modules."""

from serrate.embedding.collections import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.configs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from serrate.embedding.quantized import quantize

__all__ = [
    "DataType",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "PoolingType",
    "quantize",
]
