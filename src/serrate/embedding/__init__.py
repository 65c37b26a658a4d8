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
from serrate.embedding.scoring import table_softmax_loss, table_top_k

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
    "table_softmax_loss",
    "table_top_k",
]
