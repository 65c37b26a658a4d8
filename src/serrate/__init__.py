"""Recommendation models with large embedding tables, from a raw click log to a served score.

Names load on first use, so that importing the package costs neither torch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serrate.distributed import shard
    from serrate.embedding import (
        DataType,
        DynamicIds,
        EmbeddingBagCollection,
        EmbeddingBagConfig,
        EmbeddingCollection,
        EmbeddingConfig,
        PoolingType,
        RowCache,
        quantize,
    )
    from serrate.errors import SerrateError
    from serrate.pipeline import TrainPipeline
    from serrate.serving import Predictor
    from serrate.sparse import Batch, JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
    from serrate.training import Hook, Task, Trainer

_HOMES = {
    "Batch": "sparse",
    "DataType": "embedding",
    "DynamicIds": "embedding",
    "EmbeddingBagCollection": "embedding",
    "EmbeddingBagConfig": "embedding",
    "EmbeddingCollection": "embedding",
    "EmbeddingConfig": "embedding",
    "Hook": "training",
    "JaggedTensor": "sparse",
    "KeyedJaggedTensor": "sparse",
    "KeyedTensor": "sparse",
    "PoolingType": "embedding",
    "Predictor": "serving",
    "RowCache": "embedding",
    "SerrateError": "errors",
    "Task": "training",
    "TrainPipeline": "pipeline",
    "Trainer": "training",
    "maybe_td_to_kjt": "sparse",
    "quantize": "embedding",
    "shard": "distributed",
}
_PACKAGES = {
    "checkpoint", "data", "distributed", "export", "metrics", "models", "optim", "shapes",
    "testing", "training", "workflow",
}  # fmt: skip

__all__ = [
    "Batch",
    "DataType",
    "DynamicIds",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "Hook",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "PoolingType",
    "Predictor",
    "RowCache",
    "SerrateError",
    "Task",
    "TrainPipeline",
    "Trainer",
    "maybe_td_to_kjt",
    "quantize",
    "shard",
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"serrate.{name}")
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"serrate.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'serrate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
