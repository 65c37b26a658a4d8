"""Embedding tables, as ordinary modules."""

from serrate.embedding.collections import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.configs import (
    DataType,
    DynamicIds,
    EmbeddingBagConfig,
    EmbeddingConfig,
    PoolingType,
    RowCache,
)
from serrate.embedding.quantized import quantize

__all__ = [
    "DataType",
    "DynamicIds",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "PoolingType",
    "RowCache",
    "quantize",
]
